defaults:
  - pqn_vdn_config
  - _self_

# The lambda of the returns.
lmbda: 0.85
# The loss of the error in value.
loss_function: l2
# An action's value is the observation's value plus the action's centred advantage.
dueling: false
