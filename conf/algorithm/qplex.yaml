# Generated from QplexConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - qplex_config
  - _self_

# Compute TD targets with a target network, which is a delayed copy of the Q-network.
delay_value: true

# Loss on the TD error: l2 (squared error), l1 (absolute error) or smooth_l1 (Huber). Allowed: l1,
# l2, smooth_l1.
loss_function: l2

# Double Q-learning: the trained network chooses the next action, and the target network evaluates
# it.
double_q: true

# Dueling network: a Q-value is a state value plus the action's advantage minus the mean advantage.
dueling: false

# n-step returns: the number of rewards in a TD target before it bootstraps. Allowed: at least 1.
n_step: 1

# Probability of a random action in evaluation. Giving one turns
# experiment.evaluation_deterministic_actions off. With null, evaluation is greedy, or else explores
# as training does. Allowed: at least 0, at most 1.
evaluation_epsilon: null

# For offline data: the weight of conservative Q-learning's penalty on actions that the data lacks.
# 0 turns it off. Start with 1. A lower weight strays further from the data. Allowed: at least 0.
cql_weight: 0.0

# Size of the hidden layer in each of the mixer's networks. Allowed: at least 1.
mixing_embed_dim: 64

# Number of attention heads that compute the weights of the advantages. Allowed: at least 1.
n_heads: 4
