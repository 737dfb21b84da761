# A preset for IQL on the CartPole of cartpole_client.py.
experiment:
  max_n_frames: 60000
  off_policy_n_envs_per_worker: 1
  off_policy_collected_frames_per_batch: 250
  off_policy_n_optimizer_steps: 125
  off_policy_train_batch_size: 128
  lr: 0.001
  lr_schedule: linear
  polyak_tau: 0.01
  exploration_anneal_frames: 10000
  normalize_observations: true
  evaluation_interval: 5000
algorithm: {name: iql, double_q: true, n_step: 3}
model: {name: mlp, num_cells: [64, 64]}
