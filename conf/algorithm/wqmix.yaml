# Generated from WqmixConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - wqmix_config
  - _self_

# Size of the mixing network's hidden layer. Allowed: at least 1.
mixing_embed_dim: 32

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

# Size of a hidden layer in the hypernetworks that compute the mixer's weights. null makes them
# linear. Allowed: at least 1.
hypernet_hidden_dim: null

# Which joint actions get the full weight: optimistic (OW-QMIX), those that Q_tot underestimates;
# central (CW-QMIX), the greedy one and those that seem better than it. Allowed: optimistic,
# central.
weighting: optimistic

# Weight of the other joint actions' errors. Allowed: above 0, at most 1.
alpha: 0.1

# Size of the hidden layers in the unrestricted mixer of Q*. Allowed: at least 1.
central_embed_dim: 64
