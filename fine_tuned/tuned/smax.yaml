# SMAX. These were chosen on 2s3z.

- algorithms: [mappo]
  experiment:
    gamma: 0.99
    adam_eps: 1.0e-5
    clip_grad_val: 0.5
    on_policy_n_envs_per_worker: 128
    on_policy_collected_frames_per_batch: 4096
    on_policy_minibatch_size: 1024
    max_n_frames: 4_915_200
    evaluation_interval: 122_880
    evaluation_episodes: 128

- tasks: [3m, 2s3z]
  experiment: {max_n_frames: 983_040}
