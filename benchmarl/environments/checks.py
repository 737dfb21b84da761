"""Checks that a task's environment matches what the task declares."""

from __future__ import annotations

from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, OneHot
from torchrl.envs import EnvBase

from benchmarl.environments.common import TaskClass
from benchmarl.environments.infos import read_infos
from benchmarl.errors import ConfigError
from benchmarl.main_metric import RETURN, SUMMED_RETURN
from benchmarl.torchrl_internals import wrap_step


def check_task(task: TaskClass, env: EnvBase, *, continuous_actions: bool) -> None:
    """Check the task's groups, actions and observations against an environment.

    Args:
        task: The task to check.
        env: A spare environment of the task. It is reset, and may be stepped.
        continuous_actions: Whether `env` was created with continuous actions.

    Raises:
        ConfigError: If the environment and the task's specs disagree.
    """
    _check_action_specs(task, env, continuous_actions)
    _check_shapes("observation", env.reset(), env.observation_spec)
    _check_main_metric(task, env)
    task.check_env(env)


def _check_main_metric(task: TaskClass, env: EnvBase) -> None:
    if task.main_metric in (RETURN, SUMMED_RETURN):
        return
    infos = read_infos(env.full_observation_spec.zero())
    names = [
        RETURN,
        SUMMED_RETURN,
        *task.measure_episodes({k: v.float() for k, v in infos.items()}),
    ]
    if task.main_metric not in names:
        raise ConfigError(
            f"The task's main_metric is {task.main_metric!r}, but its metrics are "
            f"{', '.join(names)}. Name one of them, or return a number of that name in the info."
        )


def find_intermittent_groups(task: TaskClass, env: EnvBase) -> set[str]:
    """Return the groups whose agents may sit out a step, because they die, join or take turns.

    Such a group has a boolean `(group, "mask")` of shape `[n_agents]` that marks the active
    agents. A "mask" in the task's `observation_spec` is an ordinary policy input instead.
    """
    masks = {
        key[0]: spec
        for key, spec in env.full_observation_spec_unbatched.items(True, True)
        if key[1:] == ("mask",) and key not in task.observation_spec(env).keys(True, True)
    }
    return {
        group
        for group, agents in task.group_map(env).items()
        if group in masks
        and (masks[group].shape, masks[group].dtype) == ((len(agents),), torch.bool)
    }


def add_reward_check(env: EnvBase) -> None:
    """Wrap the step of `env`, so that it raises `ConfigError` for a missing or misshapen reward.

    Otherwise the first transform that reads the reward would fail with an obscure error.
    """

    def add_check(step: Callable[..., TensorDictBase]) -> Callable[..., TensorDictBase]:
        def checked_step(data: TensorDictBase) -> TensorDictBase:
            result = step(data)
            _check_shapes("reward", result, env.full_reward_spec)
            return result

        return checked_step

    wrap_step(env, add_check)


def _check_action_specs(task: TaskClass, env: EnvBase, continuous_actions: bool) -> None:
    actions = task.action_spec(env)
    for group, agents in task.group_map(env).items():
        spec = actions.get((group, "action"), None) if group in actions else None
        if spec is None or spec.shape[:1] != (len(agents),):
            shapes = {key: list(leaf.shape) for key, leaf in actions.items(True, True)}
            raise ConfigError(
                f"The task's group_map gives {group!r} {len(agents)} agents, so its action_spec "
                f"needs ({group!r}, 'action') of shape [{len(agents)}, ...], but has {shapes}."
            )
        is_discrete = isinstance(spec, Categorical | OneHot)
        if continuous_actions and is_discrete and not task.supports_discrete_actions():
            raise ConfigError(
                f"The task says that its actions are continuous, but {group!r} has "
                f"{type(spec).__name__} ones. Correct its supports_continuous_actions."
            )


def _check_shapes(kind: str, data: TensorDictBase, specs: Composite) -> None:
    for key, spec in specs.items(True, True):
        value = data.get(key, None)
        # TorchRL adds a last dimension of size 1 to a reward at the root, so that may be missing.
        squeezed = spec.shape[:-1] if kind == "reward" and isinstance(key, str) else None
        if value is None or value.shape not in (spec.shape, squeezed):
            actual = "missing" if value is None else f"of shape {list(value.shape)}"
            raise ConfigError(
                f"The task's {kind} {key} is {actual}, but its spec has shape "
                f"{list(spec.shape)}. Correct the spec or the environment."
            )
