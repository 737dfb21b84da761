"""The registries of tasks. Importing this module loads every built-in suite, and so torch."""

import dataclasses
from collections import UserDict
from typing import Any

from benchmarl.configuration.fields import option
from benchmarl.environments.bsuite.common import BsuiteClass, BsuiteTask
from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.external.task import ExternalClass, ExternalTask
from benchmarl.environments.functional.task import OwnFunctionalTask, from_functional
from benchmarl.environments.games.common import GamesClass, GamesTask
from benchmarl.environments.gymnasium.common import (
    GymnasiumClass,
    GymnasiumTask,
    OwnGymnasiumTask,
    from_gymnasium,
)
from benchmarl.environments.gymnasium.suites import (
    AtariClass,
    AtariTask,
    LbfClass,
    LbfTask,
    RwareClass,
    RwareTask,
)
from benchmarl.environments.jaxmarl.common import (
    OvercookedClass,
    OvercookedTask,
    SmaxClass,
    SmaxTask,
)
from benchmarl.environments.magent.common import MAgentClass, MAgentTask
from benchmarl.environments.meltingpot.common import MeltingPotClass, MeltingPotTask
from benchmarl.environments.pettingzoo.common import (
    OwnPettingZooTask,
    PettingZooClass,
    PettingZooTask,
    from_pettingzoo,
)
from benchmarl.environments.pettingzoo.mamujoco import MaMuJoCoClass, MaMuJoCoTask
from benchmarl.environments.smacv2.common import Smacv2Class, Smacv2Task
from benchmarl.environments.vmas.common import OwnVmasTask, VmasClass, VmasTask, from_vmas

__all__ = [
    "AtariClass",
    "AtariTask",
    "BsuiteClass",
    "BsuiteTask",
    "ExternalClass",
    "ExternalTask",
    "GamesClass",
    "GamesTask",
    "GymnasiumClass",
    "GymnasiumTask",
    "LbfClass",
    "LbfTask",
    "MAgentClass",
    "MAgentTask",
    "MaMuJoCoClass",
    "MaMuJoCoTask",
    "MeltingPotClass",
    "MeltingPotTask",
    "OvercookedClass",
    "OvercookedTask",
    "OwnFunctionalTask",
    "OwnGymnasiumTask",
    "OwnPettingZooTask",
    "OwnVmasTask",
    "PettingZooClass",
    "PettingZooTask",
    "RwareClass",
    "RwareTask",
    "Smacv2Class",
    "Smacv2Task",
    "SmaxClass",
    "SmaxTask",
    "Task",
    "TaskClass",
    "VmasClass",
    "VmasTask",
    "from_functional",
    "from_gymnasium",
    "from_pettingzoo",
    "from_vmas",
    "task_config_registry",
    "task_schema_registry",
    "tasks",
]

#: The `Task` enum of each suite.
tasks: list[type[Task]] = [
    VmasTask,
    OwnVmasTask,
    GamesTask,
    OwnFunctionalTask,
    PettingZooTask,
    OwnPettingZooTask,
    MAgentTask,
    MaMuJoCoTask,
    GymnasiumTask,
    OwnGymnasiumTask,
    LbfTask,
    RwareTask,
    AtariTask,
    BsuiteTask,
    SmaxTask,
    OvercookedTask,
    MeltingPotTask,
    Smacv2Task,
    ExternalTask,
]

#: Every task by its name on the command line, such as "vmas/balance". Add your own here: a
#: member of a `Task` enum, or a task such as `from_vmas` returns.
task_config_registry: dict[str, Any] = {
    f"{suite.env_name()}/{task.name.lower()}": task for suite in tasks for task in suite
}


class _TaskSchemas(UserDict):
    """A dict of dataclasses. A `Task` entry turns into a dataclass of its YAML when it is read."""

    def __getitem__(self, name: str) -> type:
        entry = self.data[name]
        if isinstance(entry, Task):
            fields = [
                (key, Any if default is None else type(default), option(default, key))
                for key, default in entry.get_from_yaml().config.items()
            ]
            entry = self.data[name] = dataclasses.make_dataclass("TaskConfig", fields)
        return entry


#: The dataclass that Hydra checks a task's config against, by a name such as "vmas_balance".
task_schema_registry = _TaskSchemas(
    {name.replace("/", "_"): task for name, task in task_config_registry.items()}
)
_task_class_registry = task_schema_registry  # BenchMARL's name for the same object.
