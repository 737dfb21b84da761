# Generated from RainbowConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - rainbow_config
  - _self_

# Compute TD targets with a target network, which is a delayed copy of the Q-network.
delay_value: true

# Loss on the TD error, used only if categorical is false: l2 (squared error), l1 (absolute error)
# or smooth_l1 (Huber). Allowed: l1, l2, smooth_l1.
loss_function: l2

# Double Q-learning: the trained network chooses the next action, and the target network evaluates
# it.
double_q: true

# Dueling network: a Q-value is a state value plus the action's advantage minus the mean advantage.
dueling: true

# n-step returns: the number of rewards in a TD target before it bootstraps. Allowed: at least 1.
n_step: 3

# Probability of a random action in evaluation. Giving one turns
# experiment.evaluation_deterministic_actions off. With null, evaluation is greedy, or else explores
# as training does. Allowed: at least 0, at most 1.
evaluation_epsilon: null

# For offline data: the weight of conservative Q-learning's penalty on actions that the data lacks.
# 0 turns it off. Start with 1. A lower weight strays further from the data. Allowed: at least 0.
cql_weight: 0.0

# Learn a categorical distribution of returns (C51). If false, learn their mean.
categorical: true

# Number of atoms in the distribution's support. Allowed: at least 2.
n_atoms: 51

# Lowest discounted return in the support.
v_min: -10.0

# Highest discounted return in the support.
v_max: 10.0

# Explore with noisy linear layers (NoisyNet) in the head.
noisy: true

# Initial scale sigma_0 of the layers' noise. Allowed: at least 0.
noise_init: 0.5

# Size of the model's output, and of the hidden layer in the head after it. Allowed: at least 1.
hidden_size: 128
