experiment:
  gamma: 0.96
  lr: 0.0017
  lr_schedule: linear
  lr_end: 5.0e-05
  evaluation_episodes: 200
  render: false
  compile: always
  max_n_frames: 720000
  evaluation_interval: 60000
  off_policy_n_envs_per_worker: 400
  off_policy_collected_frames_per_batch: 4000
  off_policy_n_optimizer_steps: 96
  off_policy_train_batch_size: 256
  polyak_tau: 0.026
  normalize_observations: true
  normalize_rewards: true
  exploration_anneal_frames: 100000
  exploration_eps_end: 0.26
model:
  num_cells:
  - 64
  - 64
  activation_class: torch.nn.ReLU
critic_model:
  num_cells:
  - 128
  - 128
  activation_class: torch.nn.ReLU
