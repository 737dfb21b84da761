"""The toy games as tasks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

from torch import Tensor
from torchrl.envs import EnvBase

from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.games.game import OPTIMAL, GameEnv, Rules
from benchmarl.environments.games.rules import Bandit, Masked, Matrix, Meeting, Memory, TwoStep
from benchmarl.environments.grouped import GroupedTask
from benchmarl.utils import DEVICE_TYPING

RULES: dict[str, type[Rules]] = {
    "BANDIT": Bandit,
    "MASKED": Masked,
    "MATRIX": Matrix,
    "MEETING": Meeting,
    "MEMORY": Memory,
    "TWO_STEP": TwoStep,
}


class GamesClass(GroupedTask):
    """A toy game as a task. Options that `config` lacks take their defaults."""

    def _make_rules(self) -> Rules:
        return RULES[self.name].from_mapping(self.config, "task")

    @property
    def random_return(self) -> float:
        """The expected return of uniformly random legal actions, averaged over the agents."""
        return self._make_rules().random_return()

    @property
    def optimal_return(self) -> float:
        """The expected return of the best joint policy, averaged over the agents."""
        return self._make_rules().optimal_return()

    def check_config(self) -> None:
        self.config.update(dataclasses.asdict(self._make_rules()))

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        return functools.partial(GameEnv, self._make_rules(), num_envs, seed, device)

    def supports_continuous_actions(self) -> bool:
        return RULES[self.name].continuous

    def supports_discrete_actions(self) -> bool:
        return not RULES[self.name].continuous

    def has_render(self, env: EnvBase) -> bool:
        return False

    def max_steps(self, env: EnvBase) -> int:
        return env.sizes.steps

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
    TWO_STEP = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return GamesClass
