"""SMACv2 (Ellis et al. 2023). Experimental: it needs StarCraft II, and has never been run."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping

from torch import Tensor
from torchrl.envs import EnvBase, SMACv2Env

from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.grouped import GroupedTask
from benchmarl.utils import DEVICE_TYPING


class Smacv2Class(GroupedTask):
    """A SMACv2 scenario as a task, with masked discrete actions and a global state."""

    main_metric = "win_rate"

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        config = copy.deepcopy(self.config)
        return functools.partial(
            SMACv2Env, categorical_actions=True, seed=seed, device=device, **config
        )

    def supports_continuous_actions(self) -> bool:
        return False

    def supports_discrete_actions(self) -> bool:
        return True

    def has_render(self, env: EnvBase) -> bool:
        return True

    def max_steps(self, env: EnvBase) -> int:
        return env.episode_limit

    @staticmethod
    def measure_episodes(infos: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            "win_rate": infos["battle_won"][:, 0],
            "episode_limit_rate": infos["episode_limit"][:, 0],
        }

    @staticmethod
    def env_name() -> str:
        return "smacv2"


class Smacv2Task(Task):
    """The SMACv2 scenarios, named `<race>_<allies>_VS_<enemies>`.

    They are experimental: they need StarCraft II, and have never been run with this package. Their
    default options are in `conf/task/smacv2`.
    """

    PROTOSS_5_VS_5 = None
    PROTOSS_10_VS_10 = None
    PROTOSS_10_VS_11 = None
    PROTOSS_20_VS_20 = None
    PROTOSS_20_VS_23 = None
    TERRAN_5_VS_5 = None
    TERRAN_10_VS_10 = None
    TERRAN_10_VS_11 = None
    TERRAN_20_VS_20 = None
    TERRAN_20_VS_23 = None
    ZERG_5_VS_5 = None
    ZERG_10_VS_10 = None
    ZERG_10_VS_11 = None
    ZERG_20_VS_20 = None
    ZERG_20_VS_23 = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return Smacv2Class
