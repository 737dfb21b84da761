experiment:
  gamma: 0.98
  lr: 0.0026
  lr_schedule: linear
  lr_end: 5.0e-05
  evaluation_episodes: 200
  render: false
  compile: always
  max_n_frames: 2400000
  on_policy_n_envs_per_worker: 500
  on_policy_collected_frames_per_batch: 10000
  on_policy_n_minibatch_iters: 8
  on_policy_minibatch_size: 1000
  normalize_observations: true
  observe_agent_id: false
algorithm:
  lmbda: 0.95
  clip_epsilon: 0.3
  scale_mapping: biased_softplus_2.0
  use_tanh_normal: false
  normalize_advantages: true
  normalize_values: true
model:
  num_cells:
  - 64
  - 64
critic_model:
  num_cells:
  - 64
  - 64
