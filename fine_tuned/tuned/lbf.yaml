# Level-Based Foraging.

- algorithms: [mappo]
  experiment:
    # With 0.99, agents that bootstrap at the time limit are in no hurry, and leave food behind.
    gamma: 0.95
    rewards: {team_sum: true}
    on_policy_n_envs_per_worker: 512
    on_policy_collected_frames_per_batch: 16_384
    on_policy_minibatch_size: 2048
    max_n_frames: 4_915_200
    evaluation_interval: 245_760
  algorithm: {lmbda: 0.9}

# Agents that see only two cells away have to remember where they have been.
- tasks: [foraging_8x8_2p_2f_coop_2s, foraging_10x10_3p_3f_2s]
  experiment: {observe_last_action: true}
  model: {name: gru}

- tasks: [foraging_10x10_3p_3f_2s]
  experiment: {max_n_frames: 7_372_800}

- tasks: [foraging_15x15_3p_5f, foraging_15x15_4p_5f]
  experiment: {max_n_frames: 14_745_600}
