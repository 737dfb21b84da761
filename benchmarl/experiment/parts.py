"""The parts of a run."""

from __future__ import annotations

import dataclasses

from benchmarl.callbacks import CallbackDispatcher
from benchmarl.collective import Collective
from benchmarl.monitoring.health import HealthMonitor
from benchmarl.monitoring.logger import Logger
from benchmarl.policies.construction import RunPolicies
from benchmarl.progress import Progress
from benchmarl.rng import RandomStream
from benchmarl.rollout.collector import Collector
from benchmarl.rollout.evaluator import Evaluator
from benchmarl.rollout.offline_mixer import OfflineData
from benchmarl.rollout.opponents import Opponents
from benchmarl.rollout.recorder import EpisodeRecorder
from benchmarl.stateful import Stateful, StatefulDict
from benchmarl.training.learner import Learner


@dataclasses.dataclass(frozen=True)
class RunParts:
    """The objects that do a run's work. `Trainer` calls them, and `Checkpointer` saves them."""

    progress: Progress
    hooks: CallbackDispatcher
    policies: RunPolicies
    collector: Collector
    evaluator: Evaluator
    learners: dict[str, Learner]  # By group.
    opponents: Opponents
    offline_data: OfflineData
    recorder: EpisodeRecorder
    logger: Logger
    health: HealthMonitor
    random_streams: dict[str, RandomStream]  # By role: "training" and "callbacks".
    collective: Collective

    def get_stateful_parts(self) -> dict[str, Stateful]:
        """Return everything that a checkpoint holds, by name, in the order of restoring.

        To add state to a run, add its owner here. The name is its key in the checkpoint.
        """
        return {
            "progress": self.progress,
            "collector": self.collector,
            "evaluator": self.evaluator,
            "learners": StatefulDict(self.learners),
            "logger": self.logger,
            "random_streams": StatefulDict(self.random_streams),
            "opponents": self.opponents,
            "recorder": self.recorder,
            "offline_data": self.offline_data,
            "health": self.health,
        }
