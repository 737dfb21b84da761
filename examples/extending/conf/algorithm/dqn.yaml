defaults:
  - dqn_config
  - _self_

loss_function: smooth_l1
