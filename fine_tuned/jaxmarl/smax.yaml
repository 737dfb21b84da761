- task: {see_enemy_actions: true, walls_cause_death: true, attack_mode: closest}

# 128 environments for 128 steps, in 4 minibatches.
- algorithms: [ippo, mappo]
  experiment:
    on_policy_n_envs_per_worker: 128
    on_policy_collected_frames_per_batch: 16_384
    on_policy_minibatch_size: 4096
    clip_grad_val: 0.25
  model: &gru {name: gru, hidden_size: 128, mlp_num_cells: [128]}
  critic_model: *gru
- algorithms: [mappo]
  experiment: {lr: 0.002}
  algorithm: {entropy_coef: 0.0}
- algorithms: [ippo]
  experiment: {lr: 0.004}
  algorithm: {clip_epsilon: 0.05, clip_value: 0.05}

- algorithms: [iql, vdn, qmix, pqn_vdn]
  experiment:
    observe_agent_id: true
    rewards: {scale: 10.0}
  model: {name: gru, hidden_size: 512, mlp_num_cells: []}

# 16 environments for 128 steps. Replay holds 5,000 such sequences, and an update takes 32.
- algorithms: [iql, vdn, qmix]
  experiment:
    lr: 0.00005
    lr_schedule: constant
    clip_grad_val: 10.0
    off_policy_n_envs_per_worker: 16
    off_policy_collected_frames_per_batch: 2048
    off_policy_memory_size: 640_000
    off_policy_train_batch_size: 4096
    off_policy_n_optimizer_steps: 8
    off_policy_init_random_frames: 10_000
    hard_target_update_frequency: 80 # Every 10 iterations.
  algorithm: {double_q: true}
- algorithms: [qmix]
  algorithm: {mixing_embed_dim: 64, hypernet_hidden_dim: 256}

# 128 environments for 128 steps, in 16 minibatches.
- algorithms: [pqn_vdn]
  experiment:
    lr: 0.00025
    clip_grad_val: 1.0
    on_policy_n_envs_per_worker: 128
    on_policy_collected_frames_per_batch: 16_384
    on_policy_minibatch_size: 1024
    on_policy_n_minibatch_iters: 4
    exploration_eps_end: 0.01
    normalize_observations: true
    evaluation_episodes: 128
  algorithm: {lmbda: 0.85}
  model: {mlp_num_cells: [512], mlp_norm_class: torch.nn.LayerNorm}
  notice: JaxMARL's PQN has two layers with batch norm before its GRU. Ours has layer norm after it.
