- task: {max_cycles: 25, max_steps: 25}
  notice: JaxMARL has its own implementation of MPE, so its returns may differ from these.

# 16 environments for 128 steps, in 4 minibatches.
- algorithms: [ippo, mappo]
  experiment:
    on_policy_n_envs_per_worker: 16
    on_policy_collected_frames_per_batch: 2048
    on_policy_minibatch_size: 512
- algorithms: [ippo]
  experiment: {lr: 0.00025}
  model: &mlp {name: mlp, num_cells: [64, 64], activation_class: torch.nn.Tanh}
  critic_model: *mlp
- algorithms: [mappo]
  experiment: {lr: 0.002}
  model: &gru {name: gru, hidden_size: 128, mlp_num_cells: [128]}
  critic_model: *gru

# 8 environments for 26 steps. Replay holds 5,000 such sequences, and an update takes 32.
- algorithms: [iql, vdn, qmix]
  experiment:
    gamma: 0.9
    lr: 0.005
    clip_grad_val: 25.0
    observe_agent_id: true
    off_policy_n_envs_per_worker: 8
    off_policy_collected_frames_per_batch: 208
    off_policy_memory_size: 130_000
    off_policy_train_batch_size: 832
    off_policy_n_optimizer_steps: 1
    off_policy_init_random_frames: 10_000
    hard_target_update_frequency: 200
    log_interval: 10_000
  algorithm: {double_q: true}
  model: {name: gru, hidden_size: 64, mlp_num_cells: []}
- algorithms: [vdn, qmix]
  experiment:
    rewards: {team_sum: true}
- algorithms: [qmix]
  algorithm: {mixing_embed_dim: 32, hypernet_hidden_dim: 128}
