# A preset for MAPPO on the CartPole of cartpole_client.py.
experiment:
  max_n_frames: 80000
  on_policy_n_envs_per_worker: 1
  on_policy_collected_frames_per_batch: 2000
  on_policy_minibatch_size: 250
  on_policy_n_minibatch_iters: 8
  lr: 0.002
  lr_schedule: linear
  normalize_observations: true
  evaluation_interval: 4000
algorithm: {name: mappo, lmbda: 0.95, normalize_advantages: true, normalize_values: true}
model: {name: mlp, num_cells: [64, 64]}
critic_model: {name: mlp, num_cells: [64, 64]}
