defaults:
  - experiment: short
  - algorithm: dqn
  - task: corridor/middle
  - model: layers/residual
  - model@critic_model: layers/mlp
  - _self_

hydra:
  searchpath:
    - pkg://benchmarl/conf

seed: 0
callbacks:
  - _target_: my_callback.BestReward
    group: walkers
