"""Limits on the number of parallel environments."""

from __future__ import annotations

from benchmarl.configuration import limits
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.limits import Size
from benchmarl.environments import TaskClass
from benchmarl.environments.vector.task import VectorEnvTask
from benchmarl.errors import ConfigError


def check_episodes(task: TaskClass, config: ExperimentConfig) -> None:
    """Raise `ConfigError` if `evaluation_episodes` needs too many parallel environments."""
    episodes = limits.get_experiment_sizes(config, on_policy=True)["episodes"]
    limits.require_within_limits([episodes])
    if isinstance(task, VectorEnvTask) and task.is_unbatched:
        check_unbatched_count(episodes)


def check_unbatched_count(size: Size) -> None:
    """Raise `ConfigError` if `size` is too many environments for an unbatched simulator."""
    if size.value > limits.MAX_UNBATCHED_ENVS:
        raise ConfigError(
            f"{size.name} is {size.value:,}, but the limit is {limits.MAX_UNBATCHED_ENVS:,} for a "
            "simulator that is not batched, and so needs a separate instance for each environment."
        )
