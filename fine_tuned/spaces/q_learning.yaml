defaults: [off_policy, _self_]

settings:
  experiment: {exploration_anneal_frames: 100000, exploration_eps_end: 0.05}
  algorithm:
    double_q: true
    dueling: true
    n_step: ???
  model:
    num_cells: ["${width}", "${width}"]

hydra:
  sweeper:
    params:
      settings.algorithm.n_step: choice(1, 3, 5)
