# The multi-robot warehouse, tuned on Tiny 4p (tables 12 to 28).

- algorithms: [ia2c, maa2c, coma, ippo, mappo]
  experiment: {max_n_frames: 40_000_000, evaluation_interval: 1_000_000}
- algorithms: [iql, vdn, qmix, maddpg]
  experiment: {max_n_frames: 4_000_000, evaluation_interval: 100_000}

- algorithms: [iql]
  experiment: {lr: 0.0005, soft_target_update: true, exploration_anneal_frames: 50_000}
  algorithm: {evaluation_epsilon: 0.05}
  model: {name: mlp, num_cells: [64, 64]}

- algorithms: [ia2c]
  experiment: {lr: 0.0005, soft_target_update: true}
  algorithm: {entropy_coef: 0.01, n_step: 5}
  model: {name: mlp, num_cells: [64, 64]}
  critic_model: {num_cells: [64, 64]}

- algorithms: [ippo]
  experiment: {lr: 0.0005, soft_target_update: true, rewards: {standardize: null}}
  algorithm: {entropy_coef: 0.001, n_step: 10}
  model: {name: gru, hidden_size: 128}
  critic_model: {num_cells: [128, 128]}

- algorithms: [maddpg]
  experiment: {lr: 0.0005, soft_target_update: true, rewards: {standardize: null}}
  model: {name: mlp, num_cells: [64, 64]}
  critic_model: {num_cells: [64, 64]}

- algorithms: [coma]
  experiment: {lr: 0.0005, soft_target_update: true}
  algorithm: {entropy_coef: 0.01, n_step: 5}
  model: {name: mlp, num_cells: [64, 64]}
  critic_model: {num_cells: [64, 64]}

- algorithms: [maa2c]
  experiment: {lr: 0.0005, soft_target_update: true}
  algorithm: {entropy_coef: 0.01, n_step: 5}
  model: {name: mlp, num_cells: [64, 64]}
  critic_model: {num_cells: [64, 64]}

- algorithms: [mappo]
  experiment: {lr: 0.0005, soft_target_update: true, rewards: {standardize: null}}
  algorithm: {entropy_coef: 0.001, n_step: 10}
  model: {name: mlp, num_cells: [128, 128]}
  critic_model: {num_cells: [128, 128]}

- algorithms: [vdn]
  experiment: {lr: 0.0005, soft_target_update: true, exploration_anneal_frames: 50_000}
  algorithm: {evaluation_epsilon: 0.05}
  model: {name: mlp, num_cells: [64, 64]}

- algorithms: [qmix]
  experiment: {lr: 0.0005, soft_target_update: true, exploration_anneal_frames: 50_000}
  algorithm: {evaluation_epsilon: 0.05}
  model: {name: mlp, num_cells: [64, 64]}
