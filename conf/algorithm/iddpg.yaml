# Generated from IddpgConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - iddpg_config
  - _self_

# Share one critic among a group's agents. If false, each has its own.
share_param_critic: true

# Loss on the critic's TD error: l2 (squared error), l1 (absolute error) or smooth_l1 (Huber).
# Allowed: l1, l2, smooth_l1.
loss_function: l2

# Compute TD targets with a target network, which is a delayed copy of the critic.
delay_value: true

# Squash continuous actions into their bounds with tanh.
use_tanh_mapping: true

# For offline data: the weight of TD3+BC's term that keeps the actor near the recorded actions. 0
# turns it off. It is 1 / alpha, so the paper's is 0.4. Allowed: at least 0.
bc_weight: 0.0

# With continuous actions, the weight in the actor's loss of its mean squared output before the
# tanh. It keeps actions from sticking at their bounds. MADDPG's authors use 0.001. Allowed: at
# least 0.
action_penalty: 0.0
