"""Tasks, and the simulators behind them."""

import dataclasses
from collections import UserDict

from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.games.common import GamesClass, GamesTask
from benchmarl.environments.vmas.common import VmasClass, VmasTask, from_vmas
from benchmarl.options import option

__all__ = [
    "GamesClass",
    "GamesTask",
    "Task",
    "TaskClass",
    "VmasClass",
    "VmasTask",
    "from_vmas",
    "task_config_registry",
    "tasks",
]

tasks: list[type[Task]] = [VmasTask, GamesTask]

task_config_registry: dict[str, Task] = {
    f"{family.env_name()}/{task.name.lower()}": task for family in tasks for task in family
}


class _TaskSchemas(UserDict):
    """A dataclass for each task, made from its YAML when it is first asked for."""

    def __getitem__(self, name: str) -> type:
        entry = self.data[name]
        if isinstance(entry, Task):
            fields = [(k, type(v), option(v, k)) for k, v in entry.get_from_yaml().config.items()]
            entry = self.data[name] = dataclasses.make_dataclass("TaskConfig", fields)
        return entry


_task_class_registry = _TaskSchemas(
    {name.replace("/", "_"): task for name, task in task_config_registry.items()}
)
