# JaxMARL's networks read the kitchen as an image. If the task flattens it, MLPs stand in for them.
- task: {flatten: false, shaping: 0.0}
  experiment:
    max_n_frames: 5_000_000
    evaluation_interval: 250_000
    rewards: {shaping_frames: 2_500_000}
  model: &mlp {name: mlp, num_cells: [64, 64], mlp_num_cells: [64, 64]}
  critic_model: *mlp
- if_task: {flatten: false}
  model: {name: cnn}
  critic_model: {name: cnn}

# 64 environments for 256 steps, in 16 minibatches.
- algorithms: [ippo]
  experiment:
    lr: 0.0005
    on_policy_n_envs_per_worker: 64
    on_policy_collected_frames_per_batch: 16_384
    on_policy_minibatch_size: 1024

# 64 environments for 16 steps, in 16 minibatches.
- algorithms: [pqn_vdn]
  experiment:
    lr: 0.000075
    clip_grad_val: 10.0
    on_policy_n_envs_per_worker: 64
    on_policy_collected_frames_per_batch: 1024
    on_policy_minibatch_size: 64
    on_policy_n_minibatch_iters: 4
    exploration_eps_end: 0.2
    evaluation_interval: 50_000
  algorithm: {lmbda: 0.5}
  model: {num_cells: [512, 512], mlp_num_cells: [512, 512]}

# 32 environments for one step, and then 4 updates.
- algorithms: [iql, vdn]
  experiment:
    lr: 0.00007
    clip_grad_val: 1.0
    off_policy_n_envs_per_worker: 32
    off_policy_collected_frames_per_batch: 32
    off_policy_memory_size: 100_000
    off_policy_train_batch_size: 128
    off_policy_n_optimizer_steps: 4
    off_policy_init_random_frames: 1000
    hard_target_update_frequency: 40 # Every 10 iterations.
    exploration_anneal_frames: 500_000
    log_interval: 10_000
