"""`ExperimentConfig`: the settings of a run that belong to no algorithm, task or model.

After changing a field, run `python -m benchmarl.cli.write_defaults` to update `conf/`.
"""

import copy
import math
import os
import warnings
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from benchmarl.configuration.field_roles import DEVICE_FIELDS, is_runtime_only
from benchmarl.configuration.fields import (
    Config,
    ConfigT,
    NestedConfig,
    PathLike,
    TracksExplicitFields,
    check_value,
    is_folder_name,
    nested,
    option,
    read_yaml,
)
from benchmarl.configuration.presets import PRESETS, is_preset_path
from benchmarl.configuration.registry import LOGGERS
from benchmarl.configuration.server import ServerSettings
from benchmarl.errors import ConfigError, ConflictError, require, suggest_nearest
from benchmarl.gpu_memory import is_out_of_gpu_memory
from benchmarl.utils import SCHEDULES

# `compile=auto` compiles a run with at least this many environment steps and updates. Each takes
# about 6 ms less when compiled, and compiling with an empty cache takes about half a minute.
MIN_CALLS_TO_COMPILE = 5_000
# For that choice, an iteration of whole episodes counts as this many steps.
SHORT_EPISODE_STEPS = 25
# A run of whole episodes may have 100,000 iterations, which are too many to log one by one.
EPISODES_LOG_INTERVAL = 10_000

# The names of the rules in `monitoring/health_rules.py`.
HEALTH_CHECKS = (
    "one_step_episodes",
    "constant_rewards",
    "identical_agents",
    "exploding_kl",
    "collapsed_entropy",
    "no_actor_gradient",
    "useless_critic",
    "collapsed_return",
    "over_budget",
)
FAULTY_RESET = "faulty_reset"  # This one is found before training, in a VMAS scenario.

_ENSEMBLE_HINT = (
    "To give a group its own algorithm or model, use EnsembleAlgorithmConfig or "
    "EnsembleModelConfig."
)

# The sections under which the fields are documented.
_DEVICES = "Devices and speed"
_LENGTH = "Length of the run"
_POLICIES = "Policies, observations and rewards"
_OPTIMIZER = "Optimizer"
_TARGETS = "Target networks"
_EXPLORATION = "Exploration"
_ON_POLICY = "On-policy algorithms, such as MAPPO"
_OFF_POLICY = "Off-policy algorithms, such as MASAC and QMIX"
_EPISODES = "Whole episodes"
_RECURRENT = "Recurrent models"
_EVALUATION = "Evaluation"
_LOGGING = "Logging"
_CHECKPOINTS = "Checkpoints and resuming"
_GROUPS = "Presets, groups and warm starts"
_OPPONENTS = "Opponents and self-play"
_RECORDING = "Recording and offline data"
_EXTERNAL = "Training from outside"


@dataclass
class ResumeConfig(Config):
    """Ways to continue a run that cannot be resumed exactly. Checkpoints do not store them."""

    accept_changes: bool = option(
        False,
        "Resume although your code, objects or callbacks have changed since the checkpoint. "
        "Reports mention the change.",
    )
    accept_unsaved_state: bool = option(
        False, "Resume although the run had state that the checkpoint could not store."
    )
    retrain: bool = option(
        False,
        "Train a named run again from the start if it has changed, and move its old results to a "
        "superseded_* folder.",
    )


@dataclass
class RewardsConfig(NestedConfig):
    """How the rewards that are learned from differ from the task's. Logs keep the true rewards."""

    team_sum: bool = option(
        False,
        "Train every agent on the sum of its group's rewards. If false, each learns from its own, "
        "and value decomposition from their mean.",
    )
    shaping_frames: int | None = option(
        None,
        "Add the task's info shaped_reward, with a weight that falls linearly from 1 to 0 over "
        "this many frames. null adds nothing.",
        at_least=1,
    )
    scale: float = option(1.0, "Factor on the rewards.", above=0)
    standardize: str | None = option(
        None,
        "Subtract the rewards' mean and divide by their standard deviation: batch takes those of "
        "each collected batch (on-policy) or sample (off-policy), and running those of all rewards "
        "so far. null does neither.",
        choices=("batch", "running"),
    )
    end_at_time_limit: bool = option(
        False,
        "Learn every truncation as a termination, so that no value is bootstrapped after it.",
    )


@dataclass
class CostConfig(NestedConfig):
    """A cost, which evaluations measure beside the return, and which safe RL keeps in a budget."""

    info: str | None = option(
        None,
        "Name of the task's info that holds the cost of a step. An episode's cost is the sum over "
        "its steps, and the mean over the agents. null measures no cost.",
    )
    scale: float = option(1.0, "Factor on that info. Use -1 if it is a penalty, which is negative.")
    budget: float | None = option(
        None,
        "What an episode may cost on average. mappo_lagrangian trains for it, and reports mark "
        "any method that exceeds it. null sets none.",
        at_least=0,
    )

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if self.scale == 0:
            raise ConfigError(
                f"{where}.scale is 0, so nothing would cost anything. Use 1, or -1 for a penalty."
            )
        if self.info is None and (self.budget is not None or self.scale != 1):
            raise ConfigError(
                f"{where}.info is not set, so there is no cost to scale or to keep in a budget. "
                "Set it to the name of one of the task's infos."
            )


@dataclass
class EpisodesConfig(NestedConfig):
    """Batches of whole episodes, in place of a fixed number of frames."""

    enabled: bool = option(
        False,
        "Play one whole episode in each environment in every iteration. An on-policy epoch is then "
        "one update on all of them, and off-policy replay samples whole episodes.",
    )
    batch_size: int = option(
        32,
        "Episodes sampled from the replay buffer for one optimizer step. Updates begin once it "
        "holds that many.",
        at_least=1,
    )
    buffer_size: int = option(
        5000,
        "Episodes that the replay buffer holds, as far as they fit off_policy_memory_size.",
        at_least=1,
    )


@dataclass
class TuningConfig(NestedConfig):
    """How much tuning the settings had, for reports to show. It has no effect on training."""

    trials: int = option(0, "Settings that were tried. 0 records nothing.", at_least=0)
    seeds: list[int] = option([], "Seeds that they were tried on, which are unfit for tests.")
    frames: int = option(0, "Frames that all trials trained for together.", at_least=0)
    algorithm: str | None = option(None, "The algorithm that was tuned. null means the run's.")
    tasks: list[str] = option([], "The tasks that it was tuned on.")
    started_from: str | None = option(None, "The packaged preset that the tuning started from.")
    overrides: list[str] = option([], "Your overrides of a preset file. The run fills this in.")


@dataclass
class HealthConfig(NestedConfig):
    """The checks that say when a run is sick. They never change what is learned."""

    enabled: bool = option(True, "Check the run's health, and print one line for each finding.")
    ignore: list[str] = option(
        [], "Checks that stay silent.", choices=(*HEALTH_CHECKS, FAULTY_RESET)
    )
    page: bool = option(
        True, "Write diagnostics.html, with the findings and a chart of each logged value."
    )
    stop_on_nan: bool = option(
        True,
        "Stop as soon as a collected batch, or a weight that is to be saved, holds a NaN or an "
        "infinity. If false, only a loss or a gradient that is not finite stops the run.",
    )


@dataclass
class ExternalConfig(NestedConfig):
    """The server whose clients play `task=external/own`, and what is learned from them."""

    host: str = option(
        ServerSettings.host,
        "Address that the server listens on. The default admits only this machine.",
    )
    port: int = option(
        ServerSettings.port, "Port of the server. 0 takes a free one.", at_least=0, at_most=65535
    )
    require_token: bool = option(
        ServerSettings.require_token, "Refuse requests that lack the server's token."
    )
    episode_timeout: float = option(
        ServerSettings.episode_timeout,
        "Seconds without a request after which an episode counts as abandoned.",
        above=0,
    )
    max_open_episodes: int = option(
        ServerSettings.max_open_episodes, "Episodes that may be open at once.", at_least=1
    )
    max_request_bytes: int = option(
        ServerSettings.max_request_bytes, "Largest size of a request.", at_least=1
    )
    max_backlog: int | None = option(
        None,
        "Steps of finished episodes that may be unread before clients are told to wait. null "
        "allows one batch.",
        at_least=1,
    )
    max_policy_lag: int = option(
        3,
        "PPO learns an episode from its first step whose policy is at most this many iterations "
        "old. Earlier steps are left out. Off-policy algorithms use all steps.",
        at_least=0,
    )
    journal: str | None = option(
        None, "Train on this journal, or that of this run folder, and start no server."
    )

    def check_fields(self, where: str) -> None:
        if isinstance(self.journal, str | os.PathLike):  # The run may be resumed from elsewhere.
            vars(self)["journal"] = os.path.abspath(os.path.expanduser(self.journal))
        super().check_fields(where)


@dataclass
class ExperimentConfig(TracksExplicitFields):
    """The settings of a run that belong to no algorithm, task or model.

    A *frame* is one step of one environment. An *iteration* collects one batch of frames and
    trains on it. A *group* is a set of agents that are trained together.

    On the command line, write a field as `experiment.lr=3e-4`. Most methods take `on_policy`,
    which chooses between the `on_policy_*` and the `off_policy_*` fields.
    """

    # The order is that of the positional arguments: BenchMARL's fields, and then ours. Add a new
    # field at the end. The YAML file and the manual group the fields by `section`.
    sampling_device: str = option(
        "cpu",
        "Device on which the environments step and the policy acts, such as cpu or cuda.",
        section=_DEVICES,
    )
    train_device: str = option("cpu", "Device on which the networks are trained.", section=_DEVICES)
    buffer_device: str = option(
        "cpu",
        "Device that holds the off-policy replay buffer. The value disk keeps it in files in the "
        "run's folder.",
        section=_DEVICES,
    )
    share_policy_params: bool = option(
        True,
        "Use one policy network for all agents of a group (parameter sharing). If false, each "
        "agent has its own weights.",
        section=_POLICIES,
    )
    prefer_continuous_actions: bool = option(
        True,
        "Use continuous actions if the task and the algorithm support both kinds. If false, use "
        "discrete actions.",
        same_for_all_groups=True,
        section=_POLICIES,
    )
    collect_with_grad: bool = option(
        False,
        "Keep the autograd graph during collection, so that a callback's on_batch_collected can "
        "differentiate through the policy and the simulator.",
        same_for_all_groups=True,
        section=_POLICIES,
    )
    parallel_collection: bool = option(
        False,
        "Step unbatched environments, such as those of PettingZoo and Gymnasium, in num_threads "
        "worker processes.",
        section=_DEVICES,
    )
    gamma: float = option(
        0.99, "Discount factor per step.", at_least=0, at_most=1, section=_POLICIES
    )
    lr: float = option(
        5e-5,
        "Learning rate. With an lr_schedule, this is its initial value.",
        at_least=0,
        section=_OPTIMIZER,
    )
    adam_eps: float = option(
        1e-6,
        "The epsilon that Adam and AdamW add to the denominator for numerical stability.",
        above=0,
        section=_OPTIMIZER,
    )
    adam_extra_kwargs: dict[str, Any] = option(
        {},
        "Further keyword arguments of Adam and AdamW, such as betas or weight_decay.",
        section=_OPTIMIZER,
    )
    clip_grad_norm: bool = option(
        True,
        "Clip gradients by their total L2 norm. If false, clip each element by value.",
        section=_OPTIMIZER,
    )
    clip_grad_val: float | None = option(
        5.0,
        "Largest gradient norm, or largest element if clip_grad_norm is false. null disables "
        "gradient clipping.",
        above=0,
        section=_OPTIMIZER,
    )
    soft_target_update: bool = option(
        True,
        "Update target networks by Polyak averaging after each optimizer step. If false, copy the "
        "weights every hard_target_update_frequency steps. For an on-policy algorithm's target "
        "critic, a step is an iteration.",
        section=_TARGETS,
    )
    polyak_tau: float = option(
        0.005,
        "Polyak coefficient: target = (1 - tau) * target + tau * online.",
        above=0,
        at_most=1,
        section=_TARGETS,
    )
    hard_target_update_frequency: int = option(
        5,
        "Optimizer steps between copies to the target networks, if soft_target_update is false.",
        at_least=1,
        section=_TARGETS,
    )
    exploration_eps_init: float = option(
        0.8,
        "Initial exploration: the epsilon of epsilon-greedy for Q-learning, or the standard "
        "deviation of the action noise for DDPG and TD3.",
        at_least=0,
        section=_EXPLORATION,
    )
    exploration_eps_end: float = option(
        0.01, "Final value of that epsilon or standard deviation.", at_least=0, section=_EXPLORATION
    )
    exploration_anneal_frames: int | None = option(
        None,
        "Frames over which exploration anneals linearly from exploration_eps_init to "
        "exploration_eps_end. null uses a third of the run's length.",
        at_least=1,
        section=_EXPLORATION,
    )
    max_n_iters: int | None = option(
        None,
        "Stop after this many iterations. An iteration collects one batch and trains on it. If "
        "max_n_frames is also set, the run stops at whichever comes first.",
        at_least=0,
        section=_LENGTH,
    )
    max_n_frames: int | None = option(
        3_000_000,
        "Stop after this many frames (total timesteps). A frame is one step of one environment, "
        "whatever the number of agents. null leaves the limit to max_n_iters.",
        at_least=0,
        section=_LENGTH,
    )
    on_policy_collected_frames_per_batch: int = option(
        6000,
        "Frames collected in each iteration, summed over all environments. It is rounded up to a "
        "multiple of their number.",
        at_least=1,
        same_for_all_groups=True,
        section=_ON_POLICY,
    )
    on_policy_n_envs_per_worker: int = option(
        10,
        "Number of environments that collect in parallel.",
        at_least=1,
        same_for_all_groups=True,
        section=_ON_POLICY,
    )
    on_policy_n_minibatch_iters: int = option(
        45,
        "Number of epochs: passes over the collected batch in each iteration.",
        at_least=1,
        section=_ON_POLICY,
    )
    on_policy_minibatch_size: int = option(
        400, "Frames in the minibatch of one optimizer step.", at_least=1, section=_ON_POLICY
    )
    off_policy_collected_frames_per_batch: int = option(
        6000,
        "Frames added to the replay buffer in each iteration, summed over all environments. It is "
        "rounded up to a multiple of their number.",
        at_least=1,
        same_for_all_groups=True,
        section=_OFF_POLICY,
    )
    off_policy_n_envs_per_worker: int = option(
        10,
        "Number of environments that collect in parallel.",
        at_least=1,
        same_for_all_groups=True,
        section=_OFF_POLICY,
    )
    off_policy_n_optimizer_steps: int = option(
        1000, "Optimizer steps in each iteration.", at_least=1, section=_OFF_POLICY
    )
    off_policy_train_batch_size: int = option(
        128,
        "Frames sampled from the replay buffer for one optimizer step.",
        at_least=1,
        section=_OFF_POLICY,
    )
    off_policy_memory_size: int = option(
        1_000_000,
        "Capacity of each group's replay buffer, in frames.",
        at_least=1,
        section=_OFF_POLICY,
    )
    off_policy_init_random_frames: int = option(
        0,
        "Frames collected with random actions at the start of the run, before the policy acts.",
        at_least=0,
        same_for_all_groups=True,
        section=_OFF_POLICY,
    )
    off_policy_use_prioritized_replay_buffer: bool = option(
        False,
        "Use prioritized experience replay, which samples frames with a large TD error more often.",
        section=_OFF_POLICY,
    )
    off_policy_prb_alpha: float = option(
        0.6,
        "Priority exponent (alpha) of prioritized replay. 0 samples uniformly.",
        at_least=0,
        section=_OFF_POLICY,
    )
    off_policy_prb_beta: float = option(
        0.4,
        "Importance-sampling exponent (beta) of prioritized replay. 1 corrects the bias fully.",
        at_least=0,
        section=_OFF_POLICY,
    )
    evaluation: bool = option(
        True, "Evaluate the policy during training, in separate environments.", section=_EVALUATION
    )
    render: bool = option(
        True, "Record a video of the first episode of each evaluation.", section=_EVALUATION
    )
    evaluation_interval: int = option(
        120_000, "Training frames between evaluations.", at_least=1, section=_EVALUATION
    )
    evaluation_episodes: int = option(
        10,
        "Number of episodes in each evaluation. They run in parallel.",
        at_least=1,
        section=_EVALUATION,
    )
    evaluation_deterministic_actions: bool = option(
        True,
        "Evaluate with deterministic actions. If false, sample and explore as in training.",
        section=_EVALUATION,
    )
    evaluation_static: bool = option(
        False,
        "Seed every evaluation alike, so that each one starts from the same states.",
        section=_EVALUATION,
    )
    loggers: list[str] = option(
        ["csv"], "Where to write metrics.", choices=LOGGERS, section=_LOGGING
    )
    project_name: str = option(
        "benchmarl", "Name of the wandb project or the MLflow experiment.", section=_LOGGING
    )
    wandb_extra_kwargs: dict[str, Any] = option(
        {},
        "Further keyword arguments of the wandb logger, such as entity or tags.",
        section=_LOGGING,
    )
    create_json: bool = option(
        True,
        "Write the evaluation results to a JSON file in marl-eval's format, which reports read.",
        section=_LOGGING,
    )
    save_folder: str | None = option(
        None,
        "Folder in which the run's own folder is created. null uses Hydra's output folder, or the "
        "working directory from Python and for a run with a run_name.",
        section=_CHECKPOINTS,
    )
    restore_file: str | None = option(
        None,
        "Checkpoint to resume from, or a run folder to resume from its newest checkpoint.",
        section=_CHECKPOINTS,
    )
    restore_map_location: Any = option(
        None,
        "Has no effect, and is accepted only for compatibility with BenchMARL. Each part is "
        "restored to the device that is configured for it.",
        section=_CHECKPOINTS,
    )
    checkpoint_interval: int = option(
        0,
        "Frames between checkpoints. 0 disables saving by frame count.",
        at_least=0,
        section=_CHECKPOINTS,
    )
    checkpoint_at_end: bool = option(
        True, "Save a checkpoint when training ends.", section=_CHECKPOINTS
    )
    keep_checkpoints_num: int | None = option(
        3,
        "Number of the newest checkpoints to keep; older ones are deleted. null keeps all.",
        at_least=1,
        section=_CHECKPOINTS,
    )
    exclude_buffer_from_checkpoint: bool = option(
        False,
        "Leave the off-policy replay buffer out of checkpoints. They are then much smaller, but "
        "resuming is no longer exact.",
        section=_CHECKPOINTS,
    )
    run_name: str | None = option(
        None,
        "Name of the run's folder. Repeating the command with the same name resumes the run. null "
        "makes a new unique name.",
        section=_CHECKPOINTS,
    )
    checkpoint_seconds: float | None = option(
        600.0,
        "Seconds between checkpoints. 0 or null disables saving by time.",
        at_least=0,
        section=_CHECKPOINTS,
    )
    log_interval: int = option(
        0,
        "Frames between iterations whose training metrics are logged. 0 logs every iteration, or "
        "with episodes.enabled every 10,000 frames after the first 10,000. Evaluations are "
        "always logged.",
        at_least=0,
        section=_LOGGING,
    )
    compile: str = option(
        "auto",
        "Whether to trace and compile collection and updates. auto compiles if the run is long "
        "enough to repay the time that compiling takes; never runs in eager mode.",
        choices=("auto", "always", "never"),
        section=_DEVICES,
    )
    precision: str = option(
        "float32",
        "Precision of the networks' matrix products during updates. tf32 needs a GPU. Weights, "
        "losses, acting and the simulator always use float32.",
        choices=("float32", "tf32", "bfloat16"),
        section=_DEVICES,
    )
    num_threads: int | None = option(
        None,
        "Number of CPU threads that torch uses. With null, a resumed run keeps its number, a "
        "sweep uses 1, and any other run takes torch's default.",
        at_least=1,
        section=_DEVICES,
    )
    sequence_length: int | None = option(
        None,
        "Steps in each training sequence, over which gradients flow back through time. null uses "
        "all of one environment's steps in a batch.",
        at_least=1,
        section=_RECURRENT,
    )
    burn_in: int = option(
        0,
        "Steps before each training sequence that only warm up the hidden state, with no loss and "
        "no gradient.",
        at_least=0,
        section=_RECURRENT,
    )
    bootstrap_time_limit: bool = option(
        False,
        "Treat VMAS's time limit as a truncation, so that value targets bootstrap from the last "
        "observation. If false, it is a termination. Other simulators report truncation "
        "themselves.",
        same_for_all_groups=True,
        section=_POLICIES,
    )
    normalize_observations: bool = option(
        False,
        "Standardize observations with their running mean and standard deviation.",
        section=_POLICIES,
    )
    normalize_rewards: bool = option(
        False,
        "Divide the rewards used for training by the running standard deviation of the discounted "
        "return. Logs keep the true rewards.",
        section=_POLICIES,
    )
    reward_clip: float | None = option(
        None,
        "Clip the rewards used for training to [-reward_clip, reward_clip]. Logs keep the true "
        "rewards. null disables clipping.",
        above=0,
        section=_POLICIES,
    )
    observe_agent_id: bool = option(
        False,
        "Append a one-hot encoding of each agent's index to its observation.",
        section=_POLICIES,
    )
    observe_last_action: bool = option(
        False, "Append each agent's previous action to its observation.", section=_POLICIES
    )
    optimizer_class: Any = option(
        None,
        "Class of the optimizer, such as torch.optim.RMSprop. null uses Adam.",
        subclass_of=torch.optim.Optimizer,
        section=_OPTIMIZER,
    )
    optimizer_kwargs: dict[str, Any] = option(
        {},
        "Keyword arguments of the optimizer, other than lr. They take precedence over adam_eps "
        "and adam_extra_kwargs.",
        section=_OPTIMIZER,
    )
    lr_schedule: str = option(
        "constant",
        "How the learning rate anneals from lr to lr_end over schedule_frames.",
        choices=SCHEDULES,
        section=_OPTIMIZER,
    )
    lr_end: float = option(
        0.0,
        "Final learning rate of a linear or cosine lr_schedule.",
        at_least=0,
        section=_OPTIMIZER,
    )
    schedule_frames: int | None = option(
        None,
        "Length of the learning rate and entropy schedules, in frames. null uses the length that "
        "the run had when it first started.",
        at_least=1,
        section=_OPTIMIZER,
    )
    group_overrides: dict[str, Any] = option(
        {},
        "Values of experiment or algorithm fields that differ for one group of agents, such as "
        "{adversary: {gamma: 0.9}}.",
        same_for_all_groups=True,
        section=_GROUPS,
    )
    evaluation_task_overrides: dict[str, Any] = option(
        {},
        "Task settings that differ in evaluation, such as {package_mass: 10}. They must keep the "
        "shapes of observations and actions.",
        section=_EVALUATION,
    )
    evaluation_metrics: list[str] = option(
        [],
        "Further metrics to record for each evaluation episode. info adds the values of a "
        "log_info that the task overrides; agent_returns adds each agent's return.",
        choices=("info", "agent_returns"),
        section=_EVALUATION,
    )
    init_from: Any = option(
        None,
        "Checkpoint or run folder whose weights initialize a new run, or a mapping with one for "
        "each group. The frame count, optimizer and replay buffer start afresh.",
        same_for_all_groups=True,
        section=_GROUPS,
    )
    frozen_groups: list[str] = option(
        [], "Groups that act but are not trained.", same_for_all_groups=True, section=_GROUPS
    )
    opponents: dict[str, Any] = option(
        {},
        "Groups that are played by an opponent instead of being trained, such as {adversary: "
        "random}. An opponent is random, heuristic, a checkpoint or run folder, a function, or "
        "the name of a group that learns, whose snapshots then play.",
        same_for_all_groups=True,
        section=_OPPONENTS,
    )
    evaluation_opponents: dict[str, Any] = option(
        {}, "Opponents by group, as in opponents, that play in evaluation only.", section=_OPPONENTS
    )
    self_play: bool = option(
        False,
        "Train one group in each iteration, against snapshots of the other groups.",
        same_for_all_groups=True,
        section=_OPPONENTS,
    )
    self_play_interval: int = option(
        60_000,
        "Frames between the policy snapshots that are added to the pool of opponents.",
        at_least=1,
        same_for_all_groups=True,
        section=_OPPONENTS,
    )
    self_play_pool_size: int = option(
        10,
        "Number of the newest snapshots that the pool keeps.",
        at_least=1,
        same_for_all_groups=True,
        section=_OPPONENTS,
    )
    self_play_latest: float = option(
        0.5,
        "Probability that an iteration's opponent has the current weights rather than those of a "
        "snapshot.",
        at_least=0,
        at_most=1,
        same_for_all_groups=True,
        section=_OPPONENTS,
    )
    record_to: str | None = option(
        None,
        "Folder in which to record episodes, for later use as offline_data. null records nothing.",
        section=_RECORDING,
    )
    record_episodes: list[str] = option(
        ["training"],
        "Which episodes to record.",
        choices=("training", "evaluation"),
        section=_RECORDING,
    )
    record_fraction: float = option(
        1.0,
        "Fraction of those episodes to record, chosen at random.",
        above=0,
        at_most=1,
        section=_RECORDING,
    )
    offline_data: Any = option(
        None,
        "Recorded episodes for an off-policy algorithm to learn from: a folder, a list of "
        "folders, or sources with weights, such as {expert: 3, simulator: 1}, where simulator "
        "means live collection.",
        same_for_all_groups=True,
        section=_RECORDING,
    )
    preset: str | None = option(
        None,
        "A set of values for the fields that you leave unset. tuned is tuned for return against "
        "time on a laptop. benchmarl_vmas, papoudakis2021 and jaxmarl are published settings. "
        "Anything else is the path of a preset file, of a study, or of a folder of studies.",
        same_for_all_groups=True,
        section=_GROUPS,
    )
    resume: ResumeConfig = field(
        default_factory=ResumeConfig,
        metadata={
            "help": "What to do when a run cannot be resumed exactly.",
            "section": _CHECKPOINTS,
        },
    )
    rewards: RewardsConfig = nested(
        RewardsConfig, "Changes to the rewards that are learned from.", section=_POLICIES
    )
    episodes: EpisodesConfig = nested(
        EpisodesConfig, "Collect and train on whole episodes.", section=_EPISODES
    )
    device: str | None = option(
        None,
        "Device for the whole run, such as cuda or cuda:1. It fills each of sampling_device, "
        "train_device and buffer_device that you leave unset.",
        section=_DEVICES,
    )
    tuning: TuningConfig = nested(
        TuningConfig,
        "How much tuning the settings had. A study's preset fills this in.",
        section=_GROUPS,
    )
    health: HealthConfig = nested(
        HealthConfig, "Health checks, and the page of diagnostics.", section=_LOGGING
    )
    external: ExternalConfig = nested(
        ExternalConfig, "The server and the journal of task=external/own.", section=_EXTERNAL
    )
    cost: CostConfig = nested(CostConfig, "A cost, and its budget.", section=_POLICIES)

    @classmethod
    def get_from_yaml(cls, path: PathLike | None = None) -> Self:
        """Read a config from a YAML file.

        Args:
            path: Your own file, in which missing fields take their defaults. None reads the
                packaged defaults.

        Returns:
            The checked config.

        Raises:
            ConfigError: If the file cannot be read, or has an unknown field or a bad value.
        """
        config = cls.from_mapping(read_yaml(path, "experiment/base_experiment"), "experiment")
        return config.mark_read_from(path)

    def get_devices(self) -> dict[str, str]:
        """Return the three devices by field name, with `device` for each that is not set."""
        return {
            name: getattr(self, name) if self.device is None or self.is_set(name) else self.device
            for name in DEVICE_FIELDS
        }

    def collected_frames_per_batch(self, on_policy: bool) -> int:
        """Return the frames to collect in each iteration, as configured and before rounding.

        With whole episodes the number varies, and this is the least: one for each environment.
        """
        if self.episodes.enabled:
            return self.n_envs_per_worker(on_policy)
        if on_policy:
            return self.on_policy_collected_frames_per_batch
        return self.off_policy_collected_frames_per_batch

    def n_envs_per_worker(self, on_policy: bool) -> int:
        """Return the number of environments that collect in parallel."""
        return self.on_policy_n_envs_per_worker if on_policy else self.off_policy_n_envs_per_worker

    def steps_per_batch(self, on_policy: bool) -> int:
        """Return the steps that each environment takes in one iteration, rounded up."""
        return math.ceil(
            self.collected_frames_per_batch(on_policy) / self.n_envs_per_worker(on_policy)
        )

    def frames_per_batch(self, on_policy: bool) -> int:
        """Return the frames that one iteration really collects: environments times steps."""
        return self.steps_per_batch(on_policy) * self.n_envs_per_worker(on_policy)

    def train_batch_size(self, on_policy: bool) -> int:
        """Return the frames in one epoch (on-policy), or in one sample of replay (off-policy)."""
        return (
            self.collected_frames_per_batch(True) if on_policy else self.off_policy_train_batch_size
        )

    def train_minibatch_size(self, on_policy: bool) -> int:
        """Return the frames in the minibatch of one optimizer step."""
        return self.on_policy_minibatch_size if on_policy else self.off_policy_train_batch_size

    def n_optimizer_steps(self, on_policy: bool) -> int:
        """Return the epochs (on-policy) or the optimizer steps (off-policy) of one iteration."""
        return self.on_policy_n_minibatch_iters if on_policy else self.off_policy_n_optimizer_steps

    def updates_per_iteration(self, on_policy: bool) -> int:
        """Return the optimizer steps of one iteration, over all epochs and minibatches."""
        if self.episodes.enabled:
            return self.n_optimizer_steps(on_policy)
        minibatches = self.train_batch_size(on_policy) / self.train_minibatch_size(on_policy)
        return self.n_optimizer_steps(on_policy) * math.ceil(minibatches)

    def replay_buffer_memory_size(self, on_policy: bool) -> int:
        """Return the buffer's capacity in frames. An on-policy buffer holds one batch."""
        return self.collected_frames_per_batch(True) if on_policy else self.off_policy_memory_size

    def get_max_n_frames(self, on_policy: bool) -> int:
        """Return the length of the run in frames: the smaller of the two limits.

        With whole episodes it is `max_n_frames`, although `max_n_iters` may end the run sooner.

        Args:
            on_policy: Whether the algorithm is on-policy.

        Raises:
            ConfigError: If `max_n_frames` and `max_n_iters` are both None.
        """
        if self.episodes.enabled:
            if self.max_n_frames is None:
                raise ConfigError(
                    "With experiment.episodes.enabled, iterations differ in length, so schedules "
                    "need experiment.max_n_frames. Set it; max_n_iters can still end the run."
                )
            return self.max_n_frames
        budgets = [] if self.max_n_frames is None else [self.max_n_frames]
        if self.max_n_iters is not None:
            budgets.append(self.max_n_iters * self.collected_frames_per_batch(on_policy))
        if not budgets:
            raise ConfigError(
                "experiment.max_n_frames and experiment.max_n_iters are both null. Set one of them."
            )
        return min(budgets)

    def frames_at_end(self, on_policy: bool) -> int:
        """Return the frame count at which the run ends, which is a whole number of batches.

        A run of whole episodes ends with the iteration that reaches this count.
        """
        if self.episodes.enabled:
            return self.get_max_n_frames(on_policy)
        batch = self.frames_per_batch(on_policy)
        by_frames = None if self.max_n_frames is None else math.ceil(self.max_n_frames / batch)
        return batch * min(n for n in (by_frames, self.max_n_iters) if n is not None)

    def get_max_n_iters(self, on_policy: bool) -> int:
        """Return the length of the run in iterations, or with whole episodes an upper bound."""
        count = self.get_max_n_frames(on_policy) / self.collected_frames_per_batch(on_policy)
        return math.ceil(count if self.max_n_iters is None else min(count, self.max_n_iters))

    def get_log_interval(self) -> int:
        """Return the frames between iterations that are logged. 0 means all of them."""
        return self.log_interval or (EPISODES_LOG_INTERVAL if self.episodes.enabled else 0)

    def get_exploration_anneal_frames(self, on_policy: bool) -> int:
        """Return the frames over which exploration anneals, by default a third of the run."""
        return self.exploration_anneal_frames or self.get_max_n_frames(on_policy) // 3

    def is_worth_compiling(self, on_policy: bool) -> bool:
        """Return whether the run is long enough for `compile=auto` to compile it."""
        if self.episodes.enabled:
            steps = self.get_max_n_frames(on_policy) / self.n_envs_per_worker(on_policy)
            by_iterations = self.get_max_n_iters(on_policy) * SHORT_EPISODE_STEPS
            return min(steps, by_iterations) >= MIN_CALLS_TO_COMPILE
        calls = self.steps_per_batch(on_policy) + self.updates_per_iteration(on_policy)
        return self.get_max_n_iters(on_policy) * calls >= MIN_CALLS_TO_COMPILE

    def of_group(self, group: str) -> Self:
        """Return this config with a group's overrides applied, or itself if the group has none."""
        overrides = self.group_overrides.get(group, {})
        return _copy_with(
            self, {k: v for k, v in overrides.items() if k in self.__dataclass_fields__}, group
        )

    def copy_edits_to(self, group_config: Self, group: str) -> None:
        """Update a result of `of_group` with the fields that were assigned here since then."""
        if group_config is not self:
            overrides = self.group_overrides.get(group, {})
            vars(group_config).update({k: v for k, v in vars(self).items() if k not in overrides})

    def algorithm_of_group(self, group: str, algorithm: ConfigT) -> ConfigT:
        """Return the config `algorithm` with a group's overrides of its fields applied."""
        overrides = self.group_overrides.get(group, {})
        rest = {k: v for k, v in overrides.items() if k not in self.__dataclass_fields__}
        for name in rest.keys() - algorithm.__dataclass_fields__.keys():
            known = [*self.__dataclass_fields__, *algorithm.__dataclass_fields__]
            is_ensemble = name in ("algorithm", "model")
            hint = _ENSEMBLE_HINT if is_ensemble else suggest_nearest(str(name), known)
            raise ConfigError(
                f"experiment.group_overrides.{group}.{name} is a field of neither the experiment "
                f"nor {type(algorithm).__name__}. {hint}"
            )
        return _copy_with(algorithm, rest, group)

    def check_fields(self, where: str) -> None:
        """Check each field, after converting paths, devices and single names to their types."""
        for name in ("save_folder", "restore_file", "record_to"):
            if isinstance(getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(getattr(self, name)))
        for name in DEVICE_FIELDS if self.device is None else (*DEVICE_FIELDS, "device"):
            device = str(getattr(self, name)).lower()
            # An assignment would count as the user's choice, which `device` does not override.
            vars(self)[name] = f"cuda:{device}" if device.isdecimal() else device
        for name in ("frozen_groups", "record_episodes"):
            if isinstance(getattr(self, name), str):
                setattr(self, name, [getattr(self, name)])
        if not isinstance(self.resume, ResumeConfig):
            values = check_value(f"{where}.resume", self.resume, dict, {})
            self.resume = ResumeConfig.from_mapping(values, f"{where}.resume")
        self.resume.check_fields(f"{where}.resume")
        if self.resume.accept_changes and self.resume.retrain:
            raise ConfigError(f"Set only one of {where}.resume.accept_changes and retrain.")
        self._check_preset(where)
        super().check_fields(where)

    def validate(self, on_policy: bool) -> None:
        """Check that a run can start with this config on this machine.

        Args:
            on_policy: Whether the algorithm is on-policy.

        Raises:
            ConfigError: If a value is not allowed, fields conflict, or a device is missing.
            MissingPackageError: If a logger's package is not installed.
        """
        self.check_fields("experiment")
        self.get_max_n_frames(on_policy)
        self._check_devices(on_policy)
        self._check_collect_with_grad(on_policy)
        self._check_group_overrides()
        for config in (self, *map(self.of_group, self.group_overrides)):
            config._check_optimizer()
            config._check_burn_in(on_policy)
            config._check_episodes(on_policy)
            if config.normalize_rewards and config.rewards.standardize:
                raise ConflictError(
                    "Set only one of experiment.normalize_rewards and rewards.standardize."
                )
        if self.run_name is not None and not is_folder_name(self.run_name):
            raise ConfigError(
                f"experiment.run_name is {self.run_name!r}, but must be one folder's name. "
                "Put the rest of the path in experiment.save_folder."
            )
        if self.wandb_extra_kwargs.get("project", self.project_name) != self.project_name:
            raise ConfigError(
                f"experiment.wandb_extra_kwargs.project is {self.wandb_extra_kwargs['project']!r}, "
                f"but experiment.project_name is {self.project_name!r}. Set only project_name."
            )
        if self.restore_map_location is not None:
            warnings.warn(
                "experiment.restore_map_location has no effect. To restore a run on another "
                "device, set experiment.device.",
                stacklevel=1,
            )
        for logger in self.loggers:
            if logger != "csv":
                require(logger, f"experiment.loggers=[{logger}]")

    def make_optimizer(self, parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
        """Build the configured optimizer for `parameters`."""
        kind, keywords = self.optimizer_class or torch.optim.Adam, self.optimizer_kwargs
        if kind in (torch.optim.Adam, torch.optim.AdamW):
            keywords = dict(eps=self.adam_eps, **self.adam_extra_kwargs) | keywords
            # The fused kernel is several times as fast, but cannot be combined with these keywords.
            if not {"foreach", "differentiable"} & keywords.keys():
                keywords.setdefault("fused", True)
        return kind(parameters, lr=self.lr, **keywords)

    def _check_preset(self, where: str) -> None:
        """Tell a packaged preset's name, in any case, from a path and from a typing error."""
        if isinstance(self.preset, os.PathLike):
            vars(self)["preset"] = os.path.abspath(os.path.expanduser(self.preset))
        preset = check_value(f"{where}.preset", self.preset, str | None, {})
        if is_preset_path(preset) and preset.lower() in PRESETS:
            vars(self)["preset"] = preset.lower()
        elif is_preset_path(preset) and not ({"/", "."} & set(preset) or os.path.exists(preset)):
            raise ConfigError(
                f"{where}.preset is {preset!r}. {suggest_nearest(preset, PRESETS)} There is no "
                "file or folder of that name either."
            )

    def _check_devices(self, on_policy: bool) -> None:
        if self.device is not None:
            check_device("experiment.device", self.device)
        hint = " `benchmarl resume RUN experiment.device=cpu` moves the whole run."
        for name, device in self.get_devices().items():
            if name != "buffer_device" or not (on_policy or device == "disk"):
                check_device(f"experiment.{name}", device, hint if self.restore_file else "")

    def _check_optimizer(self) -> None:
        """Take one step on a dummy weight, since some bad keywords fail only then."""
        weight = torch.nn.Parameter(torch.ones(2))
        weight.grad = torch.ones(2)
        try:
            self.make_optimizer([weight]).step()
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            name = (self.optimizer_class or torch.optim.Adam).__name__
            raise ConfigError(
                f"experiment.adam_extra_kwargs is {self.adam_extra_kwargs} and optimizer_kwargs "
                f"{self.optimizer_kwargs}, with which {name} cannot take a step ({error}). "
                f"See {name}'s documentation for its keywords."
            ) from error

    def _check_burn_in(self, on_policy: bool) -> None:
        steps = self.steps_per_batch(on_policy)
        if self.burn_in and not self.episodes.enabled and (self.sequence_length or steps) >= steps:
            raise ConfigError(
                f"experiment.burn_in is {self.burn_in}, but a sequence takes all {steps} steps "
                "of a batch. Set a shorter experiment.sequence_length."
            )

    def _check_episodes(self, on_policy: bool) -> None:
        if on_policy or not self.episodes.enabled:
            return
        for name in ("off_policy_use_prioritized_replay_buffer", "offline_data"):
            if getattr(self, name):
                raise ConflictError(
                    f"experiment.{name} works on frames or sequences, and not on whole episodes. "
                    "Leave it out, or set experiment.episodes.enabled=false."
                )
        if self.episodes.batch_size > self.episodes.buffer_size:
            raise ConfigError(
                f"experiment.episodes.batch_size is {self.episodes.batch_size}, but the buffer "
                f"holds only experiment.episodes.buffer_size={self.episodes.buffer_size} episodes."
            )

    def _check_collect_with_grad(self, on_policy: bool) -> None:
        if self.collect_with_grad and not on_policy and self.off_policy_init_random_frames:
            raise ConflictError(
                "Random actions have no gradient. With experiment.collect_with_grad, set "
                "experiment.off_policy_init_random_frames=0."
            )
        devices = self.get_devices()
        if self.collect_with_grad and devices["sampling_device"] != devices["train_device"]:
            raise ConflictError(
                "With experiment.collect_with_grad, set experiment.sampling_device to the "
                "train_device. A copy of the policy on another device would get the gradients."
            )

    def _check_group_overrides(self) -> None:
        for group, overrides in self.group_overrides.items():
            where = f"experiment.group_overrides.{group}"
            if not isinstance(overrides, dict):
                raise ConfigError(
                    f"{where} is {overrides!r}. Give fields by group: {{agents: {{lr: 0.001}}}}."
                )
            for name in overrides.keys() & self.__dataclass_fields__.keys():
                if (
                    is_runtime_only(f"experiment.{name}")
                    or "same_for_all_groups" in self.__dataclass_fields__[name].metadata
                ):
                    raise ConfigError(
                        f"{where}.{name} cannot differ by group. Set experiment.{name}."
                    )
            # Store the values as their declared types, so that 1e-3 and "1e-3" are the same run.
            checked = self.of_group(group)
            typed = {name: getattr(checked, name) for name in overrides if hasattr(checked, name)}
            self.group_overrides = {**self.group_overrides, group: overrides | typed}


def _copy_with(config: ConfigT, values: dict[str, Any], group: str) -> ConfigT:
    """Return a checked copy of `config` with a group's `values`, or `config` if there are none."""
    if not values:
        return config
    config = copy.copy(config)
    vars(config).update(values)
    config.check_fields(f"experiment.group_overrides.{group}")
    return config


def check_device(name: str, device: str, hint: str = "") -> None:
    """Raise `ConfigError` unless torch can make a tensor on `device`, the value of field `name`."""
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # Each backend fails in its own way.
        if is_out_of_gpu_memory(error):
            raise ConfigError(
                f"{name} is {device!r}, which has no free memory. See nvidia-smi for what holds "
                "it, or choose another device."
            ) from error
        if "gpu" in device:
            raise ConfigError(
                f"{name} is {device!r}. A GPU is named cuda, or by its number, as in cuda:1. "
                f"Set {name}=cpu to use none."
            ) from error
        if device.startswith("cuda") and (count := torch.cuda.device_count()):
            hint = f" The GPUs are numbered from cuda:0 to cuda:{count - 1}.{hint}"
        raise ConfigError(
            f"{name} is {device!r}, and this machine has no such device "
            f"({str(error).splitlines()[0].partition('. ')[0]}). Set {name}=cpu"
            f"{', or disk' if name.endswith('buffer_device') else ''}.{hint}"
        ) from error
