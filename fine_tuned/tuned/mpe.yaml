# PettingZoo's particle environments. Their simulator takes most of the time, so each batch is used
# more often. These were chosen on simple_spread.

- algorithms: [mappo]
  experiment:
    gamma: 0.9
    on_policy_n_envs_per_worker: 40
    on_policy_collected_frames_per_batch: 2000
    on_policy_minibatch_size: 500
    on_policy_n_minibatch_iters: 8
    max_n_frames: 600_000
    evaluation_interval: 60_000
    evaluation_episodes: 40
  algorithm: {lmbda: 0.9}
