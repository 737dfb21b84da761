defaults:
  - base_experiment
  - _self_

max_n_iters: 4
lr: 0.003
gamma: 0.5
exploration_eps_end: 0.2
on_policy_n_envs_per_worker: 100
on_policy_collected_frames_per_batch: 500
on_policy_n_minibatch_iters: 4
off_policy_n_envs_per_worker: 100
off_policy_collected_frames_per_batch: 500
off_policy_n_optimizer_steps: 30
off_policy_memory_size: 2000
