"""Refuse the algorithms and options that cannot work on the episodes of outside clients."""

from __future__ import annotations

from benchmarl.algorithms import Algorithm
from benchmarl.algorithms.ppo import Ppo
from benchmarl.callbacks import CallbackDispatcher
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.server import SERVER_PACKAGES
from benchmarl.errors import ConfigError, require
from benchmarl.policies.construction import RunPolicies

_NEEDS_SIMULATOR = "it needs a simulator"
_IS_UP_TO_CLIENTS = "clients choose their opponents, and report those actions with log_action"


def check_options(config: ExperimentConfig, *, on_policy: bool) -> None:
    """Raise for an option that needs a simulator, or if the server's packages are missing."""
    if config.external.journal is None:
        require(SERVER_PACKAGES, "The task external/own")
    records_evaluation = config.record_to is not None and "evaluation" in config.record_episodes
    for name, is_used, reason in (
        ("collect_with_grad", config.collect_with_grad, _NEEDS_SIMULATOR),
        ("evaluation_task_overrides", config.evaluation_task_overrides, _NEEDS_SIMULATOR),
        ("evaluation_metrics", config.evaluation_metrics, _NEEDS_SIMULATOR),
        ("record_episodes=evaluation", records_evaluation, _NEEDS_SIMULATOR),
        ("opponents", config.opponents, _IS_UP_TO_CLIENTS),
        ("evaluation_opponents", config.evaluation_opponents, _IS_UP_TO_CLIENTS),
        ("self_play", config.self_play, _IS_UP_TO_CLIENTS),
        ("episodes.enabled", config.episodes.enabled, "its batches have a fixed number of frames"),
        ("offline_data", config.offline_data, "clients report recorded actions with log_action"),
        (
            "off_policy_init_random_frames",
            config.off_policy_init_random_frames and not on_policy,
            "a client that wants random actions reports them with log_action",
        ),
        (
            "exclude_buffer_from_checkpoint",
            config.exclude_buffer_from_checkpoint and not on_policy,
            "a resumed run cannot play episodes to refill the buffer",
        ),
    ):
        if is_used:
            raise ConfigError(
                f"The task external/own does not take experiment.{name}, since {reason}."
            )


def check_method(policies: RunPolicies, hooks: CallbackDispatcher) -> None:
    """Raise `ConfigError` for an algorithm or a callback that cannot work without a simulator."""
    for group in policies.by_group:
        algorithm = policies.algorithm.of_group(group)
        name = type(algorithm).__name__
        if algorithm.on_policy and not isinstance(algorithm, Ppo):
            raise ConfigError(
                f"{name} needs the actions of its present policy, but clients play with earlier "
                "ones. Use PPO, such as algorithm=mappo, or an off-policy algorithm."
            )
        n_agents = len(algorithm.group_map[group])
        if not algorithm.experiment.algorithm_config.get_policy_state_spec(n_agents).is_empty():
            raise ConfigError(
                f"{name} has a memory of its own, which may hold the actions that it chose, but "
                "clients play those of earlier policies. For memory, use a recurrent model, as "
                "with algorithm=mat."
            )
        if type(algorithm).process_env_fun is not Algorithm.process_env_fun:
            raise ConfigError(
                f"{name}.process_env_fun wraps the environment, which the task external/own does "
                "not have. Make its changes in the client."
            )
    if hooks.has_hook("on_evaluation_end"):
        raise ConfigError(
            "The task external/own plays no evaluation episodes to pass to a callback's "
            "on_evaluation_end. Use on_batch_collected."
        )
