defaults: [off_policy, _self_]

settings:
  algorithm:
    alpha_init: ???
  critic_model:
    num_cells: ["${width}", "${width}"]
    activation_class: torch.nn.ReLU

hydra:
  sweeper:
    params:
      settings.algorithm.alpha_init: tag(log, interval(0.003, 0.1))
