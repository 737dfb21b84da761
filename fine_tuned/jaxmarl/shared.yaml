# The baselines of JaxMARL (Rutherford et al. 2024), from the files in its repository's baselines/
# folder in July 2026. Where the paper's tables differ from those files, these follow the files.

- experiment:
    gamma: 0.99
    max_n_frames: 10_000_000
    evaluation_interval: 500_000
    evaluation_episodes: 512
    render: false
    lr_schedule: linear
    prefer_continuous_actions: false
    rewards: {end_at_time_limit: true}
  model: &layers
    activation_class: torch.nn.ReLU
    mlp_activation_class: torch.nn.ReLU
    cnn_activation_class: torch.nn.ReLU
    input_layer: true
    cnn_kernel_sizes: [5, 3, 3]
    cnn_paddings: [2, 1, 1]
  critic_model: *layers

- algorithms: [ippo, mappo]
  experiment:
    adam_eps: 1.0e-5
    clip_grad_val: 0.5
    on_policy_n_minibatch_iters: 4
    evaluation_deterministic_actions: false # JaxMARL reports the returns of training.
  algorithm:
    lmbda: 0.95
    clip_epsilon: 0.2
    clip_value: 0.2
    entropy_coef: 0.01
    critic_coef: 0.25 # A weight of 0.5 on half the squared error.
    normalize_advantages: true

- algorithms: [iql, vdn, qmix, pqn_vdn]
  experiment:
    optimizer_class: torch.optim.RAdam
    exploration_eps_init: 1.0
    exploration_eps_end: 0.05
    exploration_anneal_frames: 1_000_000
- algorithms: [iql, vdn, qmix]
  experiment: {soft_target_update: false}
