defaults:
  - qplex_config
  - _self_

# Whether targets come from a delayed copy of the networks.
delay_value: true
# The loss of the error in value.
loss_function: l2
# The trained network picks the next action, and the delayed one values it.
double_q: true
# An action's value is the observation's value plus the action's centred advantage.
dueling: false
# Rewards that a target sums before it bootstraps.
n_step: 1
# Units in each hidden layer of the mixer.
mixing_embed_dim: 64
# Heads of the attention that weighs the advantages.
n_heads: 4
