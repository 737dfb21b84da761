# What the families with discrete actions share. It comes from exploratory runs on seeds 100 and 101.

- experiment:
    prefer_continuous_actions: false
    normalize_observations: true
    observe_agent_id: true
    lr_schedule: linear
    evaluation_episodes: 200
    render: false
    compile: always
  model:
    name: mlp
    num_cells: [128, 128]
    activation_class: torch.nn.ReLU
    # These apply where a family or the user chooses a GRU.
    hidden_size: 64
    input_layer: true
    mlp_num_cells: []
    mlp_activation_class: torch.nn.ReLU
  critic_model: {name: mlp, num_cells: [128, 128], activation_class: torch.nn.ReLU}

- algorithms: [mappo, mat, sable]
  experiment:
    lr: 0.002
    on_policy_n_minibatch_iters: 2
    # Greedy agents get stuck in loops.
    evaluation_deterministic_actions: false
  algorithm: {entropy_coef: 0.01, lmbda: 0.95, normalize_advantages: true, normalize_values: true}
