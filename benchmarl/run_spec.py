"""What defines a run: a task, an algorithm, models, settings and a seed."""

from __future__ import annotations

import dataclasses

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.algorithms.common import algorithm_name
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.environments import TaskClass
from benchmarl.models import ModelConfig
from benchmarl.models.common import model_name


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """The arguments of an `Experiment`, after the preset and recommended settings are applied.

    The configs are the user's own objects, so a callback's edits to them show here.
    """

    task: TaskClass
    algorithm_config: AlgorithmConfig
    model_config: ModelConfig
    critic_model_config: ModelConfig
    config: ExperimentConfig
    seed: int

    @property
    def on_policy(self) -> bool:
        return self.algorithm_config.on_policy()

    @property
    def names(self) -> dict[str, str]:
        """The lower-case names of the run's components, as logs and folder names have them."""
        return {
            "environment_name": self.task.env_name().lower(),
            "task_name": self.task.name.lower(),
            "algorithm_name": algorithm_name(self.algorithm_config),
            "model_name": model_name(self.model_config),
            "critic_model_name": model_name(self.critic_model_config),
        }
