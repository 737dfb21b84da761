"""The tasks of Level-Based Foraging, the Multi-Robot Warehouse and Atari.

Each task is defined entirely by its YAML file, and not by a registered Gymnasium id. The first two
run on `gridworlds/` by default. Their classes are here because stored runs name this module.
"""

from __future__ import annotations

import functools
from typing import Any

from benchmarl.configuration.fields import check_value
from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.gridworlds.backends import TwoBackendTask
from benchmarl.environments.gridworlds.foraging import FOOD_RULES, Foraging
from benchmarl.environments.gridworlds.warehouse import Warehouse
from benchmarl.environments.vector import factories
from benchmarl.environments.vector.adapters import AdapterFactory
from benchmarl.environments.vector.task import VectorEnvTask
from benchmarl.main_metric import RETURN, SUMMED_RETURN


class LbfClass(TwoBackendTask):
    """A Level-Based Foraging task (Christianos et al. 2020). Its step limit is a truncation."""

    rules_class = Foraging
    make_original = factories.make_foraging
    optional_keys = ("normalize_reward", "observe_agent_levels")
    main_metric = SUMMED_RETURN

    def check_config(self) -> None:
        rules, choices = self.config.get("rules", Foraging.rules), {"choices": FOOD_RULES}
        self.config["rules"] = check_value("task.rules", rules, str, choices)
        super().check_config()

    @staticmethod
    def env_name() -> str:
        return "lbf"


class RwareClass(TwoBackendTask):
    """A Multi-Robot Warehouse task (Christianos et al. 2020). Its step limit is a truncation."""

    rules_class = Warehouse
    make_original = factories.make_warehouse
    optional_keys = ("layout", "normalised_coordinates")

    @property
    def main_metric(self) -> str:  # type: ignore[override]
        """The metric that counts each delivery once. A global reward goes to every robot."""
        return RETURN if str(self.config.get("reward_type")).lower() == "global" else SUMMED_RETURN

    @staticmethod
    def env_name() -> str:
        return "rware"


class AtariClass(VectorEnvTask):
    """An Atari game with one agent. Its observations are stacked frames, so it needs a CNN."""

    def make_adapter_factory(self, kwargs: dict[str, Any]) -> AdapterFactory:
        return functools.partial(factories.adapt_atari, **kwargs)

    @staticmethod
    def env_name() -> str:
        return "atari"


class LbfTask(Task):
    """The Level-Based Foraging tasks of Papoudakis et al. 2021.

    A name gives the size of the field, the number of players and of food items, COOP if all players
    must load the food together, and 2S if they see only two cells away. The default options are in
    `conf/task/lbf`.
    """

    FORAGING_8X8_2P_2F_COOP = None
    FORAGING_8X8_2P_2F_COOP_2S = None
    FORAGING_10X10_3P_3F = None
    FORAGING_10X10_3P_3F_2S = None
    FORAGING_15X15_3P_5F = None
    FORAGING_15X15_4P_3F = None
    FORAGING_15X15_4P_5F = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return LbfClass


class RwareTask(Task):
    """The RWARE tasks, named by the warehouse's size and its agents. See `conf/task/rware`."""

    SMALL_4AG = None
    TINY_2AG = None
    TINY_4AG = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return RwareClass


class AtariTask(Task):
    """Pong, Breakout and the Atari-5 games of Aitchison et al. 2023.

    The option `game` selects any other. The default options are in `conf/task/atari`.
    """

    BATTLE_ZONE = None
    BREAKOUT = None
    DOUBLE_DUNK = None
    NAME_THIS_GAME = None
    PHOENIX = None
    PONG = None
    QBERT = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return AtariClass
