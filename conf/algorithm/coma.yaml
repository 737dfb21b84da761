# Generated from ComaConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - coma_config
  - _self_

# Share one critic among a group's agents. If false, each has its own.
share_param_critic: true

# Coefficient of the entropy bonus in the actor's loss.
entropy_coef: 0.01

# Loss on the critic's error: l2 (squared error), l1 (absolute error) or smooth_l1 (Huber). Allowed:
# l1, l2, smooth_l1.
loss_critic_type: l2

# n-step returns: the number of rewards in the critic's target before it bootstraps from the target
# critic, which moves once in each iteration. Allowed: at least 1, at most 100.
n_step: 5
