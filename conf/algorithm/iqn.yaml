# Generated from IqnConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - iqn_config
  - _self_

# Compute TD targets with a target network, which is a delayed copy of the Q-network.
delay_value: true

# Quantile regression loss: smooth_l1 (the quantile Huber loss) or l1 (the pinball loss). Allowed:
# smooth_l1, l1.
loss_function: smooth_l1

# Double Q-learning: the trained network chooses the next action, and the target network evaluates
# it.
double_q: false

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

# Number of quantiles sampled for a prediction, a target or an action. Allowed: at least 1.
n_quantiles: 8

# Size of the cosine embedding of a quantile level. Allowed: at least 1.
n_cosines: 64

# Size of the model's output, and of the hidden layer in the head after it. Allowed: at least 1.
hidden_size: 128
