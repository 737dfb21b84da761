# Generated from HasacConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - hasac_config
  - _self_

# Share one critic among a group's agents. If false, each has its own.
share_param_critic: true

# Number of Q-networks. Targets and the actor use their minimum. Allowed: at least 1.
num_qvalue_nets: 2

# Loss on the critics' TD error: l2 (squared error), l1 (absolute error) or smooth_l1 (Huber).
# Allowed: l1, l2, smooth_l1.
loss_function: l2

# Compute TD targets with target networks, which are delayed copies of the critics.
delay_qvalue: true

# Entropy of each agent's policy, in nats, that the temperature is tuned to reach. auto is minus the
# action's size for continuous actions, and for discrete ones discrete_target_entropy_weight *
# log(number of actions).
target_entropy: auto

# With discrete actions and target_entropy=auto, the target as a fraction of a uniform policy's
# entropy. Allowed: at least 0.
discrete_target_entropy_weight: 0.2

# Initial temperature alpha, the coefficient of the entropy. Allowed: above 0.
alpha_init: 0.1

# Lower bound on the temperature. null sets none. Allowed: at least 0.
min_alpha: null

# Upper bound on the temperature. null sets none. Allowed: above 0.
max_alpha: null

# Keep the temperature at alpha_init, and do not learn it.
fixed_alpha: false

# Function that turns the actor's output into a Gaussian policy's standard deviation: softplus, exp,
# relu, or biased_softplus_X, a softplus whose value at 0 is X.
scale_mapping: biased_softplus_1.0

# Squash continuous actions into their bounds with tanh.
use_tanh_normal: true

# For offline data: the weight of conservative Q-learning's penalty on actions that the data lacks.
# 0 turns it off. Start with 1. A lower weight strays further from the data. Allowed: at least 0.
cql_weight: 0.0
