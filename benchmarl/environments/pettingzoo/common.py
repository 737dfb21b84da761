"""PettingZoo's built-in tasks, and `from_pettingzoo` for an environment of your own."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarl.configuration.registry import SIMULATORS
from benchmarl.environments.common import Factory, Task, TaskClass
from benchmarl.environments.vector.adapters import AdapterFactory, adapt_pettingzoo
from benchmarl.environments.vector.custom_task import CustomEnvTask
from benchmarl.environments.vector.factories import MpeAdapter
from benchmarl.environments.vector.task import VectorEnvTask
from benchmarl.errors import ConfigError, MissingPackageError

# The module that each package of environments needs, apart from PettingZoo itself.
_REQUIRED_MODULES = {"mpe2": "mpe2", "pettingzoo.classic": "pygame", "pettingzoo.sisl": "Box2D"}


def import_installed_version(package: str, name: str) -> Any:
    """Import the module of an environment, such as `simple_spread_v4`, or return None."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    versions = [module.name for module in modules if re.fullmatch(rf"{name}_v\d+", module.name)]
    return importlib.import_module(f"{package}.{versions[-1]}") if versions else None


def adapt_pettingzoo_factory(
    make_env: Callable[..., Any], kwargs: dict[str, Any]
) -> AdapterFactory:
    """Return a factory that adapts the environments made by `make_env(**kwargs)`."""
    return functools.partial(adapt_pettingzoo, functools.partial(make_env, **kwargs))


class PettingZooClass(VectorEnvTask):
    """A particle (MPE), SISL or board game of PettingZoo, in whichever version is installed.

    `config` holds the environment's keyword arguments. Only the particle games have a global state,
    and both continuous and discrete actions.
    """

    @property
    def _package(self) -> str:
        if self.name in ("TICTACTOE", "CONNECT_FOUR"):
            return "pettingzoo.classic"
        return "mpe2" if self.name.startswith("SIMPLE") else "pettingzoo.sisl"

    @property
    def has_state(self) -> bool:  # type: ignore[override]
        return self._package == "mpe2"

    has_both_action_types = has_state  # Both hold for the particle games alone.

    def get_required_packages(self) -> dict[str, str]:
        return {
            name: SIMULATORS["pettingzoo"][name]
            for name in ("pettingzoo", _REQUIRED_MODULES[self._package])
        }

    def make_adapter_factory(self, kwargs: dict[str, Any]) -> AdapterFactory:
        name = self.name.lower()
        given = str(kwargs.pop("task", name))  # BenchMARL's configs repeat the name and a version.
        if re.sub(r"_v\d+$", "", given).lower() != name:
            raise ConfigError(
                f"task.task is {given!r}, but the task is pettingzoo/{name}. For another "
                "environment, write task=pettingzoo/own task.factory=..."
            )
        if (module := import_installed_version(self._package, name)) is None:
            raise MissingPackageError(
                f"The installed PettingZoo has no {name}. Waterworld was last in 1.25. "
                "Run: pip install 'pettingzoo[sisl]==1.25.0' 'pymunk<7'"
            )
        make_env = getattr(module, "parallel_env", module.env)
        kwargs.setdefault("render_mode", "rgb_array")
        if self._package == "mpe2":
            return functools.partial(MpeAdapter, make_env, **kwargs)
        return adapt_pettingzoo_factory(make_env, kwargs)

    @staticmethod
    def env_name() -> str:
        return "pettingzoo"


class OwnPettingZoo(CustomEnvTask):
    """A user's own PettingZoo environment as a task. `from_pettingzoo` creates it."""

    adapt_factory = staticmethod(adapt_pettingzoo_factory)
    env_name = staticmethod(PettingZooClass.env_name)

    def get_required_packages(self) -> dict[str, str]:
        return {"pettingzoo": "pettingzoo"}


def from_pettingzoo(
    make_env: Factory,
    *,
    name: str | None = None,
    max_steps: int | None = None,
    group_map: Mapping[str, Sequence[str]] | None = None,
    flatten: bool = False,
    main_metric: str | None = None,
    **keywords: Any,
) -> TaskClass:
    """Create a task from a PettingZoo environment of your own.

    Both `ParallelEnv` and `AECEnv` work. Agents may join, die and take turns. An "action_mask" in
    the observation or the info is obeyed, `state()` goes to centralized critics, and numbers in the
    info are logged. This function takes up to 1,000 random steps in the environment, to read its
    spaces and to report mistakes before training starts.

    A restore replays the running episodes from their seeds and actions, so `reset(seed=...)` has to
    determine the episode. A checkpoint never calls the factory by itself: pass it again, as in
    `Experiment.reload_from_file(folder, factory=make_env)`.

    Args:
        make_env: A function or class that returns a new environment on each call, or its dotted
            path, such as "my_module.make_env".
        name: The task's name in results. By default it is the environment's own. If a built-in
            task has that name, it gets the prefix "own_".
        max_steps: The number of steps after which an episode is truncated. In a turn-based
            game, a step is one move. With None, only the environment ends episodes. If it shows no
            limit of its own either, an evaluation episode stops after 10,000 steps.
        group_map: The agents of each group, such as `{"red": ["red_0", "red_1"]}`. The agents of
            a group must have equal spaces. By default, `<name>_<number>` is in the group `<name>`.
        flatten: Whether to flatten images and other arrays into vectors, so that an MLP can read
            them.
        main_metric: What policies are judged by: "summed_return", or the name of an info, such
            as "success". The default is "return", the mean over agents.
        **keywords: Passed to the factory, and saved in the task's `config`. If one has the same
            name as an argument above, bind it with `functools.partial` instead.

    Returns:
        A task to pass to `Experiment` or `Benchmark`.

    Raises:
        ConfigError: If the factory, the environment's results, its spaces or `group_map` are
            invalid. The message names the mistake.
        MissingPackageError: If PettingZoo is not installed.

    Example:
        >>> from mpe2.simple_spread_v4 import parallel_env
        >>> from benchmarl.environments import from_pettingzoo
        >>> from_pettingzoo(parallel_env, name="two_spreaders", N=2).name
        'TWO_SPREADERS'
    """
    options = {"name": name, "max_steps": max_steps, "group_map": group_map, "flatten": flatten}
    return OwnPettingZoo.from_factory(make_env, main_metric, **options, **keywords)


class PettingZooTask(Task):
    """PettingZoo's built-in tasks. Their default options are in `conf/task/pettingzoo`."""

    CONNECT_FOUR = None
    MULTIWALKER = None
    PURSUIT = None
    SIMPLE_ADVERSARY = None
    SIMPLE_CRYPTO = None
    SIMPLE_PUSH = None
    SIMPLE_REFERENCE = None
    SIMPLE_SPEAKER_LISTENER = None
    SIMPLE_SPREAD = None
    SIMPLE_TAG = None
    SIMPLE_WORLD_COMM = None
    TICTACTOE = None
    WATERWORLD = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return PettingZooClass


class OwnPettingZooTask(Task):
    """The entry `task=pettingzoo/own`, whose `factory` option names an environment of your own."""

    OWN = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return OwnPettingZoo
