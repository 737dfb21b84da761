# The multi-agent particle environments, tuned on Speaker-Listener (tables 12 to 28).

- task: {max_cycles: 25, max_steps: 25}
  notice: >-
    The paper used another implementation of MPE, with other rewards and with pretrained opponents,
    so its returns cannot be compared with these.

# Unlike the other families, VMAS reports its time limit as a termination by default.
- algorithms: [ia2c, maa2c, coma, ippo, mappo]
  if_task: {max_cycles: null}
  experiment: {bootstrap_time_limit: true}

- algorithms: [iql]
  experiment: {lr: 0.0005, soft_target_update: true, exploration_anneal_frames: 200_000}
  algorithm: {evaluation_epsilon: 0.0}
  model: {name: mlp, num_cells: [128, 128]}

- algorithms: [ia2c]
  experiment: {lr: 0.0005, soft_target_update: true}
  algorithm: {entropy_coef: 0.01, n_step: 5}
  model: {name: gru, hidden_size: 64}
  critic_model: {num_cells: [64, 64]}

- algorithms: [ippo]
  experiment: {lr: 0.0003, soft_target_update: true}
  algorithm: {entropy_coef: 0.01, n_step: 5}
  model: {name: gru, hidden_size: 64}
  critic_model: {num_cells: [64, 64]}

- algorithms: [maddpg]
  experiment: {lr: 0.0005, soft_target_update: false}
  model: {name: gru, hidden_size: 128}
  critic_model: {num_cells: [128, 128]}

- algorithms: [coma]
  experiment: {lr: 0.0003, soft_target_update: false}
  algorithm: {entropy_coef: 0.001, n_step: 10}
  model: {name: gru, hidden_size: 64}
  critic_model: {num_cells: [64, 64]}

- algorithms: [maa2c]
  experiment: {lr: 0.0005, soft_target_update: true}
  algorithm: {entropy_coef: 0.01, n_step: 5}
  model: {name: gru, hidden_size: 128}
  critic_model: {num_cells: [128, 128]}

- algorithms: [mappo]
  experiment: {lr: 0.0005, soft_target_update: true}
  algorithm: {entropy_coef: 0.01, n_step: 5}
  model: {name: mlp, num_cells: [64, 64]}
  critic_model: {num_cells: [64, 64]}

- algorithms: [vdn]
  experiment: {lr: 0.0005, soft_target_update: false, exploration_anneal_frames: 50_000}
  algorithm: {evaluation_epsilon: 0.0}
  model: {name: mlp, num_cells: [128, 128]}

- algorithms: [qmix]
  experiment: {lr: 0.0005, soft_target_update: true, exploration_anneal_frames: 200_000}
  algorithm: {evaluation_epsilon: 0.0}
  model: {name: gru, hidden_size: 64}
