"""The games as tasks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from tensordict import NestedKey, TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.games.game import GROUP, OPTIMAL, Game, Rules
from benchmarl.environments.games.rules import Bandit, Masked, Matrix, Meeting, Memory, TwoStep
from benchmarl.utils import DEVICE_TYPING

RULES: dict[str, type[Rules]] = {
    "BANDIT": Bandit,
    "MASKED": Masked,
    "MATRIX": Matrix,
    "MEETING": Meeting,
    "MEMORY": Memory,
    "TWO_STEP": TwoStep,
}


class GamesClass(TaskClass):
    """A toy game. Keys that the config lacks take their defaults."""

    def _rules(self) -> Rules:
        return RULES[self.name].from_mapping(self.config, "task")

    @property
    def random_return(self) -> float:
        """The expected return, as a mean over agents, of uniformly random allowed actions."""
        return self._rules().random_return()

    @property
    def optimal_return(self) -> float:
        """The same of the best policy."""
        return self._rules().optimal_return()

    def check_config(self) -> None:
        self.config.update(dataclasses.asdict(self._rules()))

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        return functools.partial(Game, self._rules(), num_envs, seed, device)

    def supports_continuous_actions(self) -> bool:
        return RULES[self.name].continuous

    def supports_discrete_actions(self) -> bool:
        return not RULES[self.name].continuous

    def has_render(self, env: EnvBase) -> bool:
        return False

    def max_steps(self, env: EnvBase) -> int:
        return env.sizes.steps

    def group_map(self, env: EnvBase) -> dict[str, list[str]]:
        return env.group_map

    def observation_spec(self, env: EnvBase) -> Composite:
        return _observed(env, (GROUP, "observation"))

    def action_spec(self, env: EnvBase) -> Composite:
        return env.full_action_spec_unbatched

    def state_spec(self, env: EnvBase) -> Composite | None:
        return _observed(env, "state")

    def info_spec(self, env: EnvBase) -> Composite | None:
        return _observed(env, OPTIMAL)

    def action_mask_spec(self, env: EnvBase) -> Composite | None:
        return _observed(env, (GROUP, "action_mask"))

    @staticmethod
    def log_info(batch: TensorDictBase) -> dict[str, float]:
        """The share of the ended episodes that every agent played optimally."""
        ended = batch["next", "done"].squeeze(-1)
        if not ended.any():
            return {}
        return {"collection/info/success": batch["next", OPTIMAL][ended].amin(-2).mean().item()}

    @staticmethod
    def env_name() -> str:
        return "games"


def _observed(env: EnvBase, key: NestedKey) -> Composite | None:
    spec = env.full_observation_spec_unbatched
    if key not in spec.keys(True):
        return None
    selected = Composite(device=spec.device)
    if key != "state":
        selected[GROUP] = Composite(shape=spec[GROUP].shape, device=spec.device)
    selected[key] = spec[key].clone()
    return selected


class GamesTask(Task):
    """Their defaults are in `conf/task/games`."""

    BANDIT = None
    MASKED = None
    MATRIX = None
    MEETING = None
    MEMORY = None
    TWO_STEP = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return GamesClass
