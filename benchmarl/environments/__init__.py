"""Tasks, and the simulators behind them.

Pick a built-in task from an enum such as `VmasTask`, wrap your own environment with
`from_functional`, `from_vmas`, `from_pettingzoo` or `from_gymnasium`, or subclass `TaskClass` for
any TorchRL environment.

The names below load on first use. Worker processes import `benchmarl.environments.vector`, and
would otherwise have to wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarl.environments.registry import (
        AtariClass,
        AtariTask,
        BsuiteClass,
        BsuiteTask,
        ExternalClass,
        ExternalTask,
        GamesClass,
        GamesTask,
        GymnasiumClass,
        GymnasiumTask,
        LbfClass,
        LbfTask,
        MAgentClass,
        MAgentTask,
        MaMuJoCoClass,
        MaMuJoCoTask,
        MeltingPotClass,
        MeltingPotTask,
        OvercookedClass,
        OvercookedTask,
        OwnFunctionalTask,
        OwnGymnasiumTask,
        OwnPettingZooTask,
        OwnVmasTask,
        PettingZooClass,
        PettingZooTask,
        RwareClass,
        RwareTask,
        Smacv2Class,
        Smacv2Task,
        SmaxClass,
        SmaxTask,
        Task,
        TaskClass,
        VmasClass,
        VmasTask,
        from_functional,
        from_gymnasium,
        from_pettingzoo,
        from_vmas,
        task_config_registry,
        task_schema_registry,
        tasks,
    )
    from benchmarl.environments.registry import _task_class_registry as _task_class_registry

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

# These are attributes too once the registry has imported them, as in `environments.vmas.common`.
_SUBMODULES = {
    *("bsuite", "common", "functional", "games", "gymnasium", "jaxmarl", "magent"),
    *("meltingpot", "pettingzoo", "smacv2", "vmas"),
}

if not TYPE_CHECKING:  # A type checker would accept any misspelled name.

    def __getattr__(name: str) -> Any:
        if name not in {*__all__, *_SUBMODULES, "_task_class_registry"}:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # This loads every suite. A checkpoint can only name a task class that is already loaded.
        registry = importlib.import_module(f"{__name__}.registry")
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        globals()[name] = getattr(registry, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
