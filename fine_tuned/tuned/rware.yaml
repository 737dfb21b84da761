# The Multi-Robot Warehouse.

- algorithms: [mappo, mat, sable]
  experiment:
    gamma: 0.99
    rewards: {team_sum: true}
    on_policy_n_envs_per_worker: 256
    on_policy_collected_frames_per_batch: 16_384
    on_policy_minibatch_size: 2048
    max_n_frames: 7_372_800
    evaluation_interval: 491_520
    evaluation_episodes: 100

# These have MAPPO's settings and budget. Half their default width makes them much faster.
- algorithms: [mat, sable]
  algorithm: {embed_dim: 32}
  model: {num_cells: []}
  critic_model: {num_cells: []}
