"""Gymnasium's classic control tasks, and `from_gymnasium` for any other of its environments."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from benchmarl.configuration.fields import check_value
from benchmarl.environments.common import Factory, Task, TaskClass
from benchmarl.environments.vector.adapters import AdapterFactory, adapt_gymnasium
from benchmarl.environments.vector.custom_task import CustomEnvTask
from benchmarl.environments.vector.factories import make_registered
from benchmarl.environments.vector.task import VectorEnvTask
from benchmarl.errors import ConfigError

_GYMNASIUM_IDS = {
    "ACROBOT": "Acrobot-v1",
    "CARTPOLE": "CartPole-v1",
    "MOUNTAIN_CAR": "MountainCar-v0",
    "PENDULUM": "Pendulum-v1",
}


def _adapt_gymnasium_factory(
    make_env: Callable[..., Any], kwargs: dict[str, Any]
) -> AdapterFactory:
    n_agents = kwargs.pop("independent_agents", 1)
    n_agents = check_value("task.independent_agents", n_agents, int, {"at_least": 1})
    return functools.partial(adapt_gymnasium, functools.partial(make_env, **kwargs), n_agents)


class GymnasiumClass(VectorEnvTask):
    """A classic control task of Gymnasium. Its agents form the group "agent"."""

    def make_adapter_factory(self, kwargs: dict[str, Any]) -> AdapterFactory:
        make_env = functools.partial(make_registered, gymnasium.spec(_GYMNASIUM_IDS[self.name]))
        return _adapt_gymnasium_factory(make_env, kwargs)

    @staticmethod
    def env_name() -> str:
        return "gymnasium"


class OwnGymnasium(CustomEnvTask):
    """Any Gymnasium environment as a task. `from_gymnasium` creates it."""

    env_name = staticmethod(GymnasiumClass.env_name)
    adapt_factory = staticmethod(_adapt_gymnasium_factory)

    def resolve(self, path: str) -> Callable[..., Any]:
        """Return the factory for a Gymnasium id, with an optional "module:", or a dotted path."""
        module, _, name = path.rpartition(":")
        if "." in name or (module and name.isidentifier()):
            return super().resolve(path)
        if module:
            self._import(module)  # That registers the id.
        registered = {key.lower(): spec for key, spec in gymnasium.registry.items()}
        if name.lower() not in registered:
            similar = [
                registered[key].id for key in difflib.get_close_matches(name.lower(), registered)
            ]
            hint = f"Did you mean {' or '.join(similar)}? " if similar else ""
            raise ConfigError(
                f"Gymnasium has no environment {name!r}. {hint}"
                f"If a module registers it, write module:{name}."
            )
        return functools.partial(make_registered, registered[name.lower()])


def from_gymnasium(
    make_env_or_id: Factory,
    *,
    name: str | None = None,
    max_steps: int | None = None,
    group_map: Mapping[str, Sequence[str]] | None = None,
    flatten: bool = False,
    independent_agents: int = 1,
    main_metric: str | None = None,
    **keywords: Any,
) -> TaskClass:
    """Create a task from a Gymnasium id, or from a Gymnasium environment of your own.

    An ordinary environment becomes the group "agent", with the one agent "agent_0". It has several
    agents instead if it has an attribute `n_agents`, and both of its spaces are `Tuple`s of that
    length. An "action_mask" in the observation or the info is obeyed, and numbers in the info are
    logged. This function takes up to 1,000 random steps in the environment, to read its spaces and
    to report mistakes before training starts.

    A restore replays the running episodes from their seeds and actions, so `reset(seed=...)` has to
    determine the episode. A checkpoint never calls the factory by itself: pass it again, as in
    `Experiment.reload_from_file(folder, factory=make_env_or_id)`.

    Args:
        make_env_or_id: A registered id such as "CartPole-v1", "my_module:MyEnv-v0" for an id that
            a module registers, a function or class that returns a new environment on each call,
            or the dotted path of one.
        name: The task's name in results. By default it is the environment's own. If a built-in
            task has that name, it gets the prefix "own_".
        max_steps: The number of steps after which an episode is truncated. With None,
            only the environment ends episodes. If it shows no limit of its own either, an
            evaluation episode stops after 10,000 steps.
        group_map: The agents of each group, such as `{"a": ["agent_0"], "b": ["agent_1"]}`. By
            default, agents with equal spaces share a group.
        flatten: Whether to flatten images and other arrays into vectors, so that an MLP can read
            them.
        independent_agents: The number of agents, for a single-agent environment. Each gets an
            environment of its own, and the episode is done when all of them are.
        main_metric: What policies are judged by: "summed_return", or the name of an info, such
            as "success". The default is "return", the mean over agents.
        **keywords: Passed to the factory, and saved in the task's `config`. If one has the same
            name as an argument above, bind it with `functools.partial` instead.

    Returns:
        A task to pass to `Experiment` or `Benchmark`.

    Raises:
        ConfigError: If the factory, the environment's results, its spaces or `group_map` are
            invalid. The message names the mistake.

    Example:
        >>> from benchmarl.environments import from_gymnasium
        >>> from_gymnasium("CartPole-v1", max_steps=200).name
        'CARTPOLE_V1'
    """
    options = {"name": name, "max_steps": max_steps, "group_map": group_map, "flatten": flatten}
    return OwnGymnasium.from_factory(
        make_env_or_id, main_metric, **options, independent_agents=independent_agents, **keywords
    )


class GymnasiumTask(Task):
    """Gymnasium's built-in tasks. Their default options are in `conf/task/gymnasium`."""

    ACROBOT = None
    CARTPOLE = None
    MOUNTAIN_CAR = None
    PENDULUM = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return GymnasiumClass


class OwnGymnasiumTask(Task):
    """The entry `task=gymnasium/own`, whose `factory` option is an id or names a factory."""

    OWN = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return OwnGymnasium
