# Generated from Ia2cConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - ia2c_config
  - _self_

# Share one critic among a group's agents. If false, each has its own.
share_param_critic: true

# Use the critic as a baseline. If false, no critic is trained, which is REINFORCE.
baseline: true

# Coefficient of the entropy bonus in the actor's loss.
entropy_coef: 0.01

# Coefficient of the value loss. Allowed: above 0.
critic_coef: 0.5

# Value loss: l2 (squared error), l1 (absolute error) or smooth_l1 (Huber). Allowed: l1, l2,
# smooth_l1.
loss_critic_type: l2

# Lambda of generalized advantage estimation (GAE). 1 gives the paper's n-step returns. Allowed: at
# least 0, at most 1.
lmbda: 1.0

# Normalize each agent's advantages in a batch to mean 0 and standard deviation 1.
normalize_advantages: false

# Function that turns the actor's output into a Gaussian policy's standard deviation: softplus, exp,
# relu, or biased_softplus_X, a softplus whose value at 0 is X.
scale_mapping: biased_softplus_1.0

# Squash continuous actions into their bounds with tanh.
use_tanh_normal: true

# Use n-step returns in place of GAE: the number of rewards in a value target before it bootstraps
# from a target critic, which moves once in each iteration. null uses GAE. Allowed: at least 1, at
# most 100.
n_step: null
