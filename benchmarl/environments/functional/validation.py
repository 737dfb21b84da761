"""Checks of what a `FunctionalEnv` returns, with messages that name the author's mistake."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from benchmarl.configuration.fields import check_value
from benchmarl.environments.functional.interface import (
    FunctionalEnv,
    Group,
    Observation,
    State,
    Transition,
)
from benchmarl.environments.vector.specs import check_group_name
from benchmarl.errors import ConfigError, suggest_nearest
from benchmarl.rng import local_seed
from benchmarl.torch_internals import get_version

# These batch sizes are unlikely to equal another dimension, which could hide a missing one.
_BATCH_SIZES = (1, 7)


def check_functional_env(env: FunctionalEnv) -> None:
    """Reset, observe and step `env` once, and raise `ConfigError` if it breaks its interface."""
    name = type(env).__name__
    if getattr(env, "max_steps", None) is None:
        raise ConfigError(f"{name} has no max_steps. Set it to the length of the longest episode.")
    check_value(f"{name}.max_steps", env.max_steps, int, {"at_least": 1})
    groups = env.get_groups()
    _check_groups(f"{name}.get_groups", groups)
    with local_seed():
        torch.manual_seed(0)
        for n_envs in _BATCH_SIZES:
            _Checker(env, groups, n_envs).check()


def choose_first_actions(
    groups: Mapping[str, Group], observed: Observation, n_envs: int
) -> dict[str, Tensor]:
    """Return each agent's first legal action, or its continuous action that is nearest to zero."""
    actions = {}
    for name, (n_agents, space) in groups.items():
        device = observed.observation[name].device
        if isinstance(space, spaces.Box):
            action = torch.tensor(np.clip(0, space.low, space.high), dtype=torch.float32)
            actions[name] = action.to(device).repeat(n_envs, n_agents, 1)
        elif name in (masks := observed.action_mask or {}):
            actions[name] = masks[name].byte().argmax(-1)
        else:
            actions[name] = torch.zeros(n_envs, n_agents, dtype=torch.long, device=device)
    return actions


def describe_paid_dead(group: str) -> str:
    """Return what is wrong with a reward for an agent that is not alive, and what to do."""
    return (
        f"pays agents of {group} that are not alive, which would count in the return but never be "
        "learned from. Give each agent its own reward, which is 0 once it is dead. Or, for the "
        "dead to share the team's rewards, leave out `alive` and mask their actions down to one"
    )


def _check_groups(where: str, groups: Any) -> None:
    is_valid = isinstance(groups, Mapping) and all(isinstance(g, Group) for g in groups.values())
    if not is_valid or not groups:
        raise ConfigError(f"{where} must return a dict such as {{'agents': Group(...)}}.")
    for name, (n_agents, space) in groups.items():
        check_group_name(name, "get_groups")
        check_value(f"The n_agents of the group {name}", n_agents, int, {"at_least": 1})
        is_index = isinstance(space, spaces.Discrete) and space.start == 0
        is_box = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
        if not (is_index or (is_box and len(space.shape) == 1)):
            raise ConfigError(
                f"The action space of the group {name} is {space!r}. Use Gymnasium's Discrete(n), "
                "or its Box of floats with one dimension."
            )


class _Checker:
    """Checks one reset and one step of a batch of `n_envs` episodes."""

    def __init__(self, env: FunctionalEnv, groups: Mapping[str, Group], n_envs: int):
        self._env, self._groups, self._n_envs = env, groups, n_envs

    def check(self) -> None:
        state = self._check_reset()
        with self._require_unchanged("observe", state) as (given, _):
            observed = self._check_observe(given)
        actions = choose_first_actions(self._groups, observed, self._n_envs)
        with self._require_unchanged("step", state) as (given, returned):
            transition = self._env.step(given, actions)
            self._check_transition(transition, state)
            returned.update(transition.changes)
        for name in observed.alive or ():
            if transition.reward[name].ndim == 1:
                raise self._error("step", describe_paid_dead(name))

    def _check_reset(self) -> State:
        state = self._env.reset(self._n_envs)
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise self._error("reset", "must return a dict of tensors, by name")
        if "step" in state:
            raise self._error("reset", "returns 'step', which is counted for you. Leave it out")
        for key, value in state.items():
            self._check_tensor("reset", repr(key), value, (self._n_envs, ...))
        return {**state, "step": torch.zeros(self._n_envs, dtype=torch.long)}

    def _check_observe(self, state: State) -> Observation:
        rng_state = torch.get_rng_state()
        observed = self._env.observe(state)
        if not torch.equal(rng_state, torch.get_rng_state()):
            raise self._error(
                "observe", "draws random numbers. Draw them in reset and step, into the state"
            )
        if not isinstance(observed, Observation):
            raise self._error("observe", "must return an Observation")
        self._check_group_keys("observe", "observation", observed.observation, self._groups)
        for field in ("action_mask", "alive", "acting"):
            if (values := getattr(observed, field)) is not None:
                self._check_group_keys("observe", field, values, required=())
        for name, (n_agents, space) in self._groups.items():
            agents = self._n_envs, n_agents
            value = observed.observation[name]
            self._check_tensor("observe", f"the observation of {name}", value, (*agents, ...))
            if value.ndim == 2:
                raise self._error("observe", f"gives {name} no features. Add .unsqueeze(-1)")
            shapes: dict[str, tuple] = {"alive": agents, "acting": agents}
            if isinstance(space, spaces.Discrete):
                shapes["action_mask"] = (*agents, int(space.n))
            elif name in (observed.action_mask or {}):
                raise self._error("observe", f"masks the actions of {name}, which are continuous")
            for field, shape in shapes.items():
                if name in (values := getattr(observed, field) or {}):
                    what = f"the {field} of {name}"
                    self._check_tensor("observe", what, values[name], shape, torch.bool)
        if observed.state is not None:
            self._check_tensor("observe", "the state", observed.state, (self._n_envs, ...))
            if observed.state.ndim == 1:
                raise self._error("observe", "gives the state no features. Add .unsqueeze(-1)")
        for key, info in (observed.info or {}).items():
            self._check_info(key, info)
        return observed

    def _check_info(self, key: str, info: Any) -> None:
        if not isinstance(info, Mapping):
            self._check_tensor("observe", f"the info {key!r}", info, (self._n_envs,))
            return
        self._check_group_keys("observe", "nested info", {key: info}, required=())
        shape = self._n_envs, self._groups[key].n_agents
        for name, value in info.items():
            self._check_tensor("observe", f"the info {name!r} of {key}", value, shape)

    def _check_transition(self, transition: Any, state: State) -> None:
        if not isinstance(transition, Transition) or not isinstance(transition.changes, Mapping):
            raise self._error("step", "must return a Transition(changes, reward, ...)")
        for key, value in transition.changes.items():
            if key not in state:
                hint = suggest_nearest(str(key), state).rstrip(".")
                raise self._error("step", f"changes {key!r}, which reset does not return. {hint}")
            if key == "step" and value is not state[key]:
                raise self._error("step", "changes 'step', which is counted for you")
            self._check_tensor("step", repr(key), value, state[key].shape, state[key].dtype)
        self._check_group_keys("step", "reward", transition.reward, self._groups)
        for name, reward in transition.reward.items():
            is_shared = isinstance(reward, Tensor) and reward.ndim == 1
            shape = (self._n_envs,) if is_shared else (self._n_envs, self._groups[name].n_agents)
            self._check_tensor("step", f"the reward of {name}", reward, shape)
        for field in ("terminated", "truncated"):
            if (flags := getattr(transition, field)) is not None:
                self._check_tensor("step", field, flags, (self._n_envs,), torch.bool)

    def _check_group_keys(
        self, method: str, field: str, values: Any, required: Collection[str]
    ) -> None:
        if not isinstance(values, Mapping):
            example = f"{{{next(iter(self._groups))!r}: ...}}"
            raise self._error(method, f"must give the {field} by group, as in {example}")
        for name in values.keys() - self._groups.keys():
            hint = suggest_nearest(str(name), self._groups).rstrip(".")
            raise self._error(method, f"gives the {field} of {name!r}, which is no group. {hint}")
        for name in required:
            if name not in values:
                raise self._error(method, f"gives no {field} for the group {name}")

    def _check_tensor(
        self, method: str, what: str, value: Any, shape: tuple, dtype: torch.dtype | None = None
    ) -> None:
        """Check a tensor against `shape`, which may end in `...`, and against `dtype`."""
        if not isinstance(value, Tensor):
            raise self._error(method, f"returns {what} as a {type(value).__name__}, not a tensor")
        actual = (*value.shape[: len(shape) - 1], ...) if shape[-1] is ... else value.shape
        if actual != shape:
            expected = str(list(shape)).replace("Ellipsis", "...")
            raise self._error(
                method,
                f"returns {what} with shape {list(value.shape)}, but with n_envs={self._n_envs} "
                f"it must be {expected}",
            )
        if dtype not in (None, value.dtype):
            raise self._error(method, f"returns {what} as {value.dtype}, but it must be {dtype}")

    @contextlib.contextmanager
    def _require_unchanged(self, method: str, state: State) -> Iterator[tuple[State, State]]:
        """Yield the dict to pass to `method`, and one for the changes that it returns.

        A change is noticed even if this one step happens to leave the values as they were.
        """
        given, versions = dict(state), {key: get_version(value) for key, value in state.items()}
        returned: State = {}
        yield given, returned
        for key, value in given.items():
            if key in state and get_version(state[key]) != versions[key]:
                problem = f"changes state[{key!r}] in place. Compute a new tensor, and return it"
            elif value is not state.get(key) and key not in returned:
                problem = f"assigns state[{key!r}], which has no effect. Return the new tensor"
            else:
                continue
            raise self._error(method, f"{problem} among the changes of step")

    def _error(self, method: str, problem: str) -> ConfigError:
        ending = "" if problem.endswith("?") else "."
        return ConfigError(f"{type(self._env).__name__}.{method} {problem}{ending}")
