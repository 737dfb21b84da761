defaults: [off_policy, _self_]

settings:
  experiment:
    exploration_anneal_frames: 100000
    exploration_eps_end: ???
  critic_model:
    num_cells: ["${width}", "${width}"]
    activation_class: torch.nn.ReLU

hydra:
  sweeper:
    params:
      settings.experiment.exploration_eps_end: interval(0.1, 0.6)
