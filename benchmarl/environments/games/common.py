"""The toy games as tasks."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.functional.task import FunctionalTask
from benchmarl.environments.games.game import OPTIMAL, Game
from benchmarl.environments.games.rules import (
    Bandit,
    Masked,
    Matrix,
    Meeting,
    Memory,
    Signal,
    TwoStep,
)

RULES: dict[str, type[Game]] = {
    "BANDIT": Bandit,
    "MASKED": Masked,
    "MATRIX": Matrix,
    "MEETING": Meeting,
    "MEMORY": Memory,
    "SIGNAL": Signal,
    "TWO_STEP": TwoStep,
}


class GamesClass(FunctionalTask):
    """A toy game as a task. Options that `config` lacks take their defaults."""

    def make_rules(self) -> Game:
        return RULES[self.name].from_mapping(self.config, "task")

    @property
    def random_return(self) -> float:
        """The expected return of uniformly random legal actions, averaged over the agents."""
        return self.make_rules().random_return()

    @property
    def optimal_return(self) -> float:
        """The expected return of the best joint policy, averaged over the agents."""
        return self.make_rules().optimal_return()

    def check_config(self) -> None:
        self.config.update(dataclasses.asdict(self.make_rules()))

    @staticmethod
    def measure_episodes(infos: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Count an episode as a success if every agent played optimally."""
        return {"success": infos[OPTIMAL[-1]].amin(-1)}

    @staticmethod
    def env_name() -> str:
        return "games"


class GamesTask(Task):
    """The toy games. Their default options are in `conf/task/games`."""

    BANDIT = None
    MASKED = None
    MATRIX = None
    MEETING = None
    MEMORY = None
    SIGNAL = None
    TWO_STEP = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return GamesClass
