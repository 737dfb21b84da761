defaults:
  - vdn_config
  - _self_

# Whether targets come from a delayed copy of the networks.
delay_value: true
# The loss of the error in value.
loss_function: l2
# The trained network picks the next action, and the delayed one values it.
double_q: false
# An action's value is the observation's value plus the action's centred advantage.
dueling: false
# Rewards that a target sums before it bootstraps.
n_step: 1
