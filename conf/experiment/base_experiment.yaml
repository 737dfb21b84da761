# Generated from ExperimentConfig by `python -m benchmarl.cli.write_defaults`.
defaults:
  - experiment_config
  - _self_

# ---- Devices and speed ----

# Device on which the environments step and the policy acts, such as cpu or cuda.
sampling_device: cpu

# Device on which the networks are trained.
train_device: cpu

# Device that holds the off-policy replay buffer. The value disk keeps it in files in the run's
# folder.
buffer_device: cpu

# Step unbatched environments, such as those of PettingZoo and Gymnasium, in num_threads worker
# processes.
parallel_collection: false

# Whether to trace and compile collection and updates. auto compiles if the run is long enough to
# repay the time that compiling takes; never runs in eager mode. Allowed: auto, always, never.
compile: auto

# Precision of the networks' matrix products during updates. tf32 needs a GPU. Weights, losses,
# acting and the simulator always use float32. Allowed: float32, tf32, bfloat16.
precision: float32

# Number of CPU threads that torch uses. With null, a resumed run keeps its number, a sweep uses 1,
# and any other run takes torch's default. Allowed: at least 1.
num_threads: null

# Device for the whole run, such as cuda or cuda:1. It fills each of sampling_device, train_device
# and buffer_device that you leave unset.
device: null

# ---- Policies, observations and rewards ----

# Use one policy network for all agents of a group (parameter sharing). If false, each agent has its
# own weights.
share_policy_params: true

# Use continuous actions if the task and the algorithm support both kinds. If false, use discrete
# actions.
prefer_continuous_actions: true

# Keep the autograd graph during collection, so that a callback's on_batch_collected can
# differentiate through the policy and the simulator.
collect_with_grad: false

# Discount factor per step. Allowed: at least 0, at most 1.
gamma: 0.99

# Treat VMAS's time limit as a truncation, so that value targets bootstrap from the last
# observation. If false, it is a termination. Other simulators report truncation themselves.
bootstrap_time_limit: false

# Standardize observations with their running mean and standard deviation.
normalize_observations: false

# Divide the rewards used for training by the running standard deviation of the discounted return.
# Logs keep the true rewards.
normalize_rewards: false

# Clip the rewards used for training to [-reward_clip, reward_clip]. Logs keep the true rewards.
# null disables clipping. Allowed: above 0.
reward_clip: null

# Append a one-hot encoding of each agent's index to its observation.
observe_agent_id: false

# Append each agent's previous action to its observation.
observe_last_action: false

# Changes to the rewards that are learned from.
rewards:
  # Train every agent on the sum of its group's rewards. If false, each learns from its own, and
  # value decomposition from their mean.
  team_sum: false
  # Add the task's info shaped_reward, with a weight that falls linearly from 1 to 0 over this many
  # frames. null adds nothing. Allowed: at least 1.
  shaping_frames: null
  # Factor on the rewards. Allowed: above 0.
  scale: 1.0
  # Subtract the rewards' mean and divide by their standard deviation: batch takes those of each
  # collected batch (on-policy) or sample (off-policy), and running those of all rewards so far.
  # null does neither. Allowed: batch, running.
  standardize: null
  # Learn every truncation as a termination, so that no value is bootstrapped after it.
  end_at_time_limit: false

# A cost, and its budget.
cost:
  # Name of the task's info that holds the cost of a step. An episode's cost is the sum over its
  # steps, and the mean over the agents. null measures no cost.
  info: null
  # Factor on that info. Use -1 if it is a penalty, which is negative.
  scale: 1.0
  # What an episode may cost on average. mappo_lagrangian trains for it, and reports mark any method
  # that exceeds it. null sets none. Allowed: at least 0.
  budget: null

# ---- Optimizer ----

# Learning rate. With an lr_schedule, this is its initial value. Allowed: at least 0.
lr: 5.0e-05

# The epsilon that Adam and AdamW add to the denominator for numerical stability. Allowed: above 0.
adam_eps: 1.0e-06

# Further keyword arguments of Adam and AdamW, such as betas or weight_decay.
adam_extra_kwargs: {}

# Clip gradients by their total L2 norm. If false, clip each element by value.
clip_grad_norm: true

# Largest gradient norm, or largest element if clip_grad_norm is false. null disables gradient
# clipping. Allowed: above 0.
clip_grad_val: 5.0

# Class of the optimizer, such as torch.optim.RMSprop. null uses Adam. Allowed: a subclass of
# Optimizer.
optimizer_class: null

# Keyword arguments of the optimizer, other than lr. They take precedence over adam_eps and
# adam_extra_kwargs.
optimizer_kwargs: {}

# How the learning rate anneals from lr to lr_end over schedule_frames. Allowed: constant, linear,
# cosine.
lr_schedule: constant

# Final learning rate of a linear or cosine lr_schedule. Allowed: at least 0.
lr_end: 0.0

# Length of the learning rate and entropy schedules, in frames. null uses the length that the run
# had when it first started. Allowed: at least 1.
schedule_frames: null

# ---- Target networks ----

# Update target networks by Polyak averaging after each optimizer step. If false, copy the weights
# every hard_target_update_frequency steps. For an on-policy algorithm's target critic, a step is an
# iteration.
soft_target_update: true

# Polyak coefficient: target = (1 - tau) * target + tau * online. Allowed: above 0, at most 1.
polyak_tau: 0.005

# Optimizer steps between copies to the target networks, if soft_target_update is false. Allowed: at
# least 1.
hard_target_update_frequency: 5

# ---- Exploration ----

# Initial exploration: the epsilon of epsilon-greedy for Q-learning, or the standard deviation of
# the action noise for DDPG and TD3. Allowed: at least 0.
exploration_eps_init: 0.8

# Final value of that epsilon or standard deviation. Allowed: at least 0.
exploration_eps_end: 0.01

# Frames over which exploration anneals linearly from exploration_eps_init to exploration_eps_end.
# null uses a third of the run's length. Allowed: at least 1.
exploration_anneal_frames: null

# ---- Length of the run ----

# Stop after this many iterations. An iteration collects one batch and trains on it. If max_n_frames
# is also set, the run stops at whichever comes first. Allowed: at least 0.
max_n_iters: null

# Stop after this many frames (total timesteps). A frame is one step of one environment, whatever
# the number of agents. null leaves the limit to max_n_iters. Allowed: at least 0.
max_n_frames: 3000000

# ---- On-policy algorithms, such as MAPPO ----

# Frames collected in each iteration, summed over all environments. It is rounded up to a multiple
# of their number. Allowed: at least 1.
on_policy_collected_frames_per_batch: 6000

# Number of environments that collect in parallel. Allowed: at least 1.
on_policy_n_envs_per_worker: 10

# Number of epochs: passes over the collected batch in each iteration. Allowed: at least 1.
on_policy_n_minibatch_iters: 45

# Frames in the minibatch of one optimizer step. Allowed: at least 1.
on_policy_minibatch_size: 400

# ---- Off-policy algorithms, such as MASAC and QMIX ----

# Frames added to the replay buffer in each iteration, summed over all environments. It is rounded
# up to a multiple of their number. Allowed: at least 1.
off_policy_collected_frames_per_batch: 6000

# Number of environments that collect in parallel. Allowed: at least 1.
off_policy_n_envs_per_worker: 10

# Optimizer steps in each iteration. Allowed: at least 1.
off_policy_n_optimizer_steps: 1000

# Frames sampled from the replay buffer for one optimizer step. Allowed: at least 1.
off_policy_train_batch_size: 128

# Capacity of each group's replay buffer, in frames. Allowed: at least 1.
off_policy_memory_size: 1000000

# Frames collected with random actions at the start of the run, before the policy acts. Allowed: at
# least 0.
off_policy_init_random_frames: 0

# Use prioritized experience replay, which samples frames with a large TD error more often.
off_policy_use_prioritized_replay_buffer: false

# Priority exponent (alpha) of prioritized replay. 0 samples uniformly. Allowed: at least 0.
off_policy_prb_alpha: 0.6

# Importance-sampling exponent (beta) of prioritized replay. 1 corrects the bias fully. Allowed: at
# least 0.
off_policy_prb_beta: 0.4

# ---- Evaluation ----

# Evaluate the policy during training, in separate environments.
evaluation: true

# Record a video of the first episode of each evaluation.
render: true

# Training frames between evaluations. Allowed: at least 1.
evaluation_interval: 120000

# Number of episodes in each evaluation. They run in parallel. Allowed: at least 1.
evaluation_episodes: 10

# Evaluate with deterministic actions. If false, sample and explore as in training.
evaluation_deterministic_actions: true

# Seed every evaluation alike, so that each one starts from the same states.
evaluation_static: false

# Task settings that differ in evaluation, such as {package_mass: 10}. They must keep the shapes of
# observations and actions.
evaluation_task_overrides: {}

# Further metrics to record for each evaluation episode. info adds the values of a log_info that the
# task overrides; agent_returns adds each agent's return. Allowed: info, agent_returns.
evaluation_metrics: []

# ---- Logging ----

# Where to write metrics. Allowed: csv, tensorboard, wandb, mlflow.
loggers: [csv]

# Name of the wandb project or the MLflow experiment.
project_name: benchmarl

# Further keyword arguments of the wandb logger, such as entity or tags.
wandb_extra_kwargs: {}

# Write the evaluation results to a JSON file in marl-eval's format, which reports read.
create_json: true

# Frames between iterations whose training metrics are logged. 0 logs every iteration, or with
# episodes.enabled every 10,000 frames after the first 10,000. Evaluations are always logged.
# Allowed: at least 0.
log_interval: 0

# Health checks, and the page of diagnostics.
health:
  # Check the run's health, and print one line for each finding.
  enabled: true
  # Checks that stay silent. Allowed: one_step_episodes, constant_rewards, identical_agents,
  # exploding_kl, collapsed_entropy, no_actor_gradient, useless_critic, collapsed_return,
  # over_budget, faulty_reset.
  ignore: []
  # Write diagnostics.html, with the findings and a chart of each logged value.
  page: true
  # Stop as soon as a collected batch, or a weight that is to be saved, holds a NaN or an infinity.
  # If false, only a loss or a gradient that is not finite stops the run.
  stop_on_nan: true

# ---- Checkpoints and resuming ----

# Folder in which the run's own folder is created. null uses Hydra's output folder, or the working
# directory from Python and for a run with a run_name.
save_folder: null

# Checkpoint to resume from, or a run folder to resume from its newest checkpoint.
restore_file: null

# Has no effect, and is accepted only for compatibility with BenchMARL. Each part is restored to the
# device that is configured for it.
restore_map_location: null

# Frames between checkpoints. 0 disables saving by frame count. Allowed: at least 0.
checkpoint_interval: 0

# Save a checkpoint when training ends.
checkpoint_at_end: true

# Number of the newest checkpoints to keep; older ones are deleted. null keeps all. Allowed: at
# least 1.
keep_checkpoints_num: 3

# Leave the off-policy replay buffer out of checkpoints. They are then much smaller, but resuming is
# no longer exact.
exclude_buffer_from_checkpoint: false

# Name of the run's folder. Repeating the command with the same name resumes the run. null makes a
# new unique name.
run_name: null

# Seconds between checkpoints. 0 or null disables saving by time. Allowed: at least 0.
checkpoint_seconds: 600.0

# What to do when a run cannot be resumed exactly.
resume:
  # Resume although your code, objects or callbacks have changed since the checkpoint. Reports
  # mention the change.
  accept_changes: false
  # Resume although the run had state that the checkpoint could not store.
  accept_unsaved_state: false
  # Train a named run again from the start if it has changed, and move its old results to a
  # superseded_* folder.
  retrain: false

# ---- Recurrent models ----

# Steps in each training sequence, over which gradients flow back through time. null uses all of one
# environment's steps in a batch. Allowed: at least 1.
sequence_length: null

# Steps before each training sequence that only warm up the hidden state, with no loss and no
# gradient. Allowed: at least 0.
burn_in: 0

# ---- Presets, groups and warm starts ----

# Values of experiment or algorithm fields that differ for one group of agents, such as {adversary:
# {gamma: 0.9}}.
group_overrides: {}

# Checkpoint or run folder whose weights initialize a new run, or a mapping with one for each group.
# The frame count, optimizer and replay buffer start afresh.
init_from: null

# Groups that act but are not trained.
frozen_groups: []

# A set of values for the fields that you leave unset. tuned is tuned for return against time on a
# laptop. benchmarl_vmas, papoudakis2021 and jaxmarl are published settings. Anything else is the
# path of a preset file, of a study, or of a folder of studies.
preset: null

# How much tuning the settings had. A study's preset fills this in.
tuning:
  # Settings that were tried. 0 records nothing. Allowed: at least 0.
  trials: 0
  # Seeds that they were tried on, which are unfit for tests.
  seeds: []
  # Frames that all trials trained for together. Allowed: at least 0.
  frames: 0
  # The algorithm that was tuned. null means the run's.
  algorithm: null
  # The tasks that it was tuned on.
  tasks: []
  # The packaged preset that the tuning started from.
  started_from: null
  # Your overrides of a preset file. The run fills this in.
  overrides: []

# ---- Opponents and self-play ----

# Groups that are played by an opponent instead of being trained, such as {adversary: random}. An
# opponent is random, heuristic, a checkpoint or run folder, a function, or the name of a group that
# learns, whose snapshots then play.
opponents: {}

# Opponents by group, as in opponents, that play in evaluation only.
evaluation_opponents: {}

# Train one group in each iteration, against snapshots of the other groups.
self_play: false

# Frames between the policy snapshots that are added to the pool of opponents. Allowed: at least 1.
self_play_interval: 60000

# Number of the newest snapshots that the pool keeps. Allowed: at least 1.
self_play_pool_size: 10

# Probability that an iteration's opponent has the current weights rather than those of a snapshot.
# Allowed: at least 0, at most 1.
self_play_latest: 0.5

# ---- Recording and offline data ----

# Folder in which to record episodes, for later use as offline_data. null records nothing.
record_to: null

# Which episodes to record. Allowed: training, evaluation.
record_episodes: [training]

# Fraction of those episodes to record, chosen at random. Allowed: above 0, at most 1.
record_fraction: 1.0

# Recorded episodes for an off-policy algorithm to learn from: a folder, a list of folders, or
# sources with weights, such as {expert: 3, simulator: 1}, where simulator means live collection.
offline_data: null

# ---- Whole episodes ----

# Collect and train on whole episodes.
episodes:
  # Play one whole episode in each environment in every iteration. An on-policy epoch is then one
  # update on all of them, and off-policy replay samples whole episodes.
  enabled: false
  # Episodes sampled from the replay buffer for one optimizer step. Updates begin once it holds that
  # many. Allowed: at least 1.
  batch_size: 32
  # Episodes that the replay buffer holds, as far as they fit off_policy_memory_size. Allowed: at
  # least 1.
  buffer_size: 5000

# ---- Training from outside ----

# The server and the journal of task=external/own.
external:
  # Address that the server listens on. The default admits only this machine.
  host: 127.0.0.1
  # Port of the server. 0 takes a free one. Allowed: at least 0, at most 65535.
  port: 8765
  # Refuse requests that lack the server's token.
  require_token: true
  # Seconds without a request after which an episode counts as abandoned. Allowed: above 0.
  episode_timeout: 60.0
  # Episodes that may be open at once. Allowed: at least 1.
  max_open_episodes: 1024
  # Largest size of a request. Allowed: at least 1.
  max_request_bytes: 1048576
  # Steps of finished episodes that may be unread before clients are told to wait. null allows one
  # batch. Allowed: at least 1.
  max_backlog: null
  # PPO learns an episode from its first step whose policy is at most this many iterations old.
  # Earlier steps are left out. Off-policy algorithms use all steps. Allowed: at least 0.
  max_policy_lag: 3
  # Train on this journal, or that of this run folder, and start no server.
  journal: null
