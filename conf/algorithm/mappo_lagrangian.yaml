# Generated from MappoLagrangianConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - mappo_lagrangian_config
  - _self_

# Share one critic among a group's agents. If false, each has its own.
share_param_critic: true

# Clipping range epsilon: the probability ratio is clipped to [1 - epsilon, 1 + epsilon]. Allowed:
# above 0, below 1.
clip_epsilon: 0.2

# Coefficient of the entropy bonus in the actor's loss.
entropy_coef: 0.01

# Coefficient of the value loss. Allowed: above 0.
critic_coef: 1.0

# Value loss: l2 (squared error), l1 (absolute error) or smooth_l1 (Huber). Allowed: l1, l2,
# smooth_l1.
loss_critic_type: l2

# Lambda of generalized advantage estimation (GAE). 0 gives one-step TD errors, and 1 Monte Carlo
# returns. Allowed: at least 0, at most 1.
lmbda: 0.9

# Function that turns the actor's output into a Gaussian policy's standard deviation: softplus, exp,
# relu, or biased_softplus_X, a softplus whose value at 0 is X.
scale_mapping: biased_softplus_1.0

# Squash continuous actions into their bounds with tanh.
use_tanh_normal: true

# Evaluate the critic for GAE in chunks of the minibatch size, to save memory. If false, a chunk has
# about 8,192 frames.
minibatch_advantage: false

# Normalize each agent's advantages in a batch to mean 0 and standard deviation 1.
normalize_advantages: true

# Value normalization: train the critic on returns that are normalized by their running mean and
# standard deviation.
normalize_values: true

# Value clipping range, in the critic's own units. null disables it. Allowed: above 0.
clip_value: null

# Stop an iteration's updates early when the approximate KL divergence from the old policy exceeds
# this. null never stops. Allowed: above 0.
target_kl: null

# Schedule that anneals entropy_coef to entropy_coef_end: constant, linear or cosine. Allowed:
# constant, linear, cosine.
entropy_schedule: constant

# Entropy coefficient at the end of entropy_schedule, after experiment.schedule_frames.
entropy_coef_end: 0.0

# Use n-step returns in place of GAE: the number of rewards in a value target before it bootstraps
# from a target critic, which moves once in each iteration. null uses GAE. Allowed: at least 1, at
# most 100.
n_step: null

# In each update, take the value target minus the critic's present value as the advantage. If false,
# advantages are computed once for each batch.
recompute_advantages: false

# Give a shared critic one output for each agent, and not one for the group. Use this when the
# agents get different rewards.
value_per_agent: false

# Give the critic the observations of all groups, and the global state if there is one, as one flat
# vector.
critic_sees_all_groups: false

# Learning rate of the Lagrange multiplier: its step in each iteration, times the fraction by which
# the cost exceeds the budget. It grows up to 16-fold while a violation lasts. Allowed: above 0.
multiplier_lr: 0.05

# Proportional gain: the weight with which the latest violation and its trend are added to the
# multiplier. 0 leaves plain gradient ascent, which oscillates more. Allowed: at least 0.
multiplier_gain: 1.0
