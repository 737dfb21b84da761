"""Finds a VMAS `reset_world_at(env_index)` that changes other environments, or not its own.

Such a reset raises no error. It corrupts the running episodes whenever another one ends early.

The check plays a few random steps in a spare batch, resets some of its environments, and compares
all that the scenario and the world hold. Scenarios often compute a value anew for all environments,
which is harmless. So a tensor counts only if its values change, and if the next step reads it.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import EnvBase, VmasWrapper
from vmas.simulator.environment import Environment

from benchmarl.compilation.trace.dispatch_recorder import get_address, mutates_values
from benchmarl.compilation.trace.source_lines import locate_error
from benchmarl.environments.builder import EnvBuilder
from benchmarl.environments.vmas.internals import JOINT_PREFIX
from benchmarl.environments.vmas.resets import defines_done
from benchmarl.environments.vmas.side_effects import undo_side_effects
from benchmarl.environments.vmas.simulator import VmasSimulator
from benchmarl.provenance import is_user_code
from benchmarl.torch_internals import FastDispatchMode
from benchmarl.torchrl_internals import get_wrapped_env

# Few other dimensions have this size, so a tensor's shape shows which one is that of the batch.
N_ENVS = 13
# The first environment is not reset, since a mistaken `batch_index=0` would then go unnoticed.
_RESET, _OTHERS = [1, 4, 7, 10], [0, 2, 3, 5, 6, 8, 9, 11, 12]
_STEPS_BEFORE = 3
_MAX_NAMES = 4
_OVERWRITES = {torch.ops.aten.copy_, torch.ops.aten.fill_, torch.ops.aten.zero_}


@dataclasses.dataclass
class ResetFindings:
    """What is wrong with a scenario's reset of one environment.

    Attributes:
        faults: A sentence or two for each mistake.
        is_used: Whether a run makes such resets, as it does if the scenario defines `done`.
        raises: Whether such a reset ends in an exception.
    """

    faults: list[str]
    is_used: bool
    raises: bool = False


def check_resets(envs: EnvBuilder) -> ResetFindings | None:
    """Try the resets of a spare batch. Return None if the task is not a VMAS scenario."""
    simulator = envs.build(N_ENVS, "reset check")
    with contextlib.closing(simulator.env):
        if not isinstance(simulator, VmasSimulator):
            return None
        is_used = simulator.traceable_resets().may_end_early
        with simulator.active(), torch.no_grad():
            trial = _Trial(simulator)
            if error := trial.find_error():
                return ResetFindings([error], is_used, raises=True)
            return ResetFindings(trial.find_faults(), is_used)


def warn_of_faulty_resets(envs: EnvBuilder, sample: EnvBase) -> list[str]:
    """Check the scenario of `sample`, if it is a user's and can end early. Return the faults."""
    base_env = getattr(sample, "base_env", sample)
    scenario = get_wrapped_env(base_env).scenario if isinstance(base_env, VmasWrapper) else None
    if scenario is None or not (is_user_code(scenario) and defines_done(scenario)):
        return []
    findings, spare = None, dataclasses.replace(envs, task=copy.copy(envs.task), device="cpu")
    # The run itself reports whatever goes wrong, if that also happens in its own environments.
    with (
        undo_side_effects(type(scenario), type(envs.task)) as is_possible,
        contextlib.suppress(Exception),
    ):
        findings = check_resets(spare) if is_possible else None
    faults = findings.faults if findings else []
    for fault in faults:
        warnings.warn(fault, stacklevel=1)
    return faults


class _Trial:
    """A batch in the middle of its episodes, on which resets are tried and then undone."""

    def __init__(self, simulator: VmasSimulator):
        self._simulator = simulator
        self._vmas: Environment = get_wrapped_env(simulator.env.base_env)
        self._method = f"{type(self._vmas.scenario).__name__}.reset_world_at"
        self._actions = self._vmas.get_random_actions()
        for _ in range(_STEPS_BEFORE):
            self._step()

    def find_error(self) -> str | None:
        try:
            self._try(self._reset_some)
        except Exception as error:
            return (
                f"{self._method}(env_index) raises {type(error).__name__} at {locate_error(error)} "
                f"({error}). With an index, it has to set the values of that one environment."
            )
        return None

    def find_faults(self) -> list[str]:
        read, written = self._watch_step()
        self._raise_quiet_flags(read & written)
        before, after = self._copy_values(), self._try(self._reset_some)
        after_full = self._try(self._vmas.reset)
        tensors = [
            name
            for name in before
            if name in read
            and not name.startswith(JOINT_PREFIX)
            and _have_rows(before[name], after.get(name), after_full.get(name))
        ]
        touched = [name for name in tensors if _differ(before[name], after[name], _OTHERS)]
        shared = [
            n for n in before if not _have_rows(before[n]) and _differ(before[n], after.get(n))
        ]
        if shared and not touched and self._disturbs_others():
            # A count of resets is the culprit only if nothing else can be.
            touched = [n for n in shared if not _is_count(before[n], after.get(n), len(_RESET))]
            touched = touched or shared
        # Python's values are the same for all environments, so a count of steps cannot be right.
        stepped = self._try(self._step)
        touched += [
            n for n in shared if n not in touched and _is_count(before[n], stepped.get(n), 1)
        ]

        unreset = [
            name
            for name in tensors
            if (
                name in written
                and not _differ(before[name], after[name], _RESET)
                and _differ(before[name], after_full[name], _RESET)
            )
            # VMAS itself moves each entity to the origin, before the scenario places it.
            or (
                name.endswith(".state.pos")
                and not _get_rows(after[name], _RESET).any()
                and _get_rows(after_full[name], _RESET).any()
            )
        ]
        faults = []
        if touched:
            faults.append(
                f"{self._method}(env_index) changes {_list(touched)} in other environments, and so "
                "corrupts their episodes. Write only tensor[env_index], pass "
                "batch_index=env_index, and keep values in tensors with a row for each environment."
            )
        if unreset:
            faults.append(
                f"{self._method}(env_index) does not set {_list(unreset)} in that environment, "
                "although reset_world_at(None) does. Set them in both cases."
            )
        return faults

    def _step(self) -> Any:
        return self._vmas.step([action.clone() for action in self._actions])

    def _reset_some(self) -> None:
        for index in _RESET:
            self._vmas.reset_at(index, return_observations=False)

    def _try(self, *actions: Any) -> dict[str, Any]:
        """Return the values that the calls would leave."""
        with self._simulator.rollback_on_exit():
            for action in actions:
                action()
            return self._copy_values()

    def _watch_step(self) -> tuple[set[str], set[str]]:
        """Return the names of the tensors whose values a step uses, and of those that it sets."""
        with self._simulator.rollback_on_exit():
            tensors = {k: v for k, v in self._list_values() if isinstance(v, Tensor)}
            with _MemoryUse() as use:
                self._step()
            now = dict(self._list_values())
            read = {name for name, old in tensors.items() if use.is_read.get(get_address(old))}
            written = {
                name
                for name, old in tensors.items()
                if now.get(name) is not old or get_address(old) in use.written
            }
        return read, written

    def _raise_quiet_flags(self, names: set[str]) -> None:
        """Change the flags and counts that random play has left at 0, so that a wipe shows."""
        quiet = [
            name
            for name, value in self._list_values()
            if name in names and ".state." not in name and _have_rows(value) and not value.any()
        ]
        for name in quiet:

            def fill(name: str = name) -> None:
                dict(self._list_values())[name].fill_(1)

            # One that a step computes afresh has no memory. And 1 may be out of range, as an index.
            with contextlib.suppress(RuntimeError, IndexError, AssertionError):
                if _differ(self._try(self._step)[name], self._try(fill, self._step)[name]):
                    fill()
        self._step()  # This updates whatever is derived from them.

    def _disturbs_others(self) -> bool:
        """Return whether resets change the other environments' next observations or rewards."""
        outcomes = []
        for is_reset in (False, True):
            with self._simulator.rollback_on_exit():
                with self._simulator.repeat_draws():
                    if is_reset:
                        self._reset_some()
                outcomes.append(list(_find_tensors(self._step()[:3])))
        # VMAS computes a contact in all environments or in none, which couples them a little.
        return any(_differ(a, b, _OTHERS, 1e-2) for a, b in zip(*outcomes, strict=True))

    def _copy_values(self) -> dict[str, Any]:
        return {k: v.clone() if isinstance(v, Tensor) else v for k, v in self._list_values()}

    def _list_values(self) -> Iterator[tuple[str, Any]]:
        """Yield what the entities, the scenario and the world hold, by name."""
        graph, world = self._simulator.objects(), self._vmas.world
        roots = {id(entity): entity.name for entity in world.entities}
        roots |= {id(self._vmas.scenario): "self", id(world): "world"}
        numbers = {id(each): number for number, each in enumerate(graph.objects)}
        queue = [(numbers[key], name) for key, name in roots.items()]
        seen = {numbers[id(self._vmas)], *(number for number, _ in queue)}
        for number, owner in queue:
            kind, _, entries = graph.nodes[number]
            if kind == "object":
                codes = [(f"{owner}.{key.lstrip('_')}", code) for key, code in entries]
            else:
                items = entries if kind == "dict" else enumerate(entries)
                codes = [(f"{owner}[{key!r}]", code) for key, code in items]
            for name, code in codes:
                tag = code[0] if isinstance(code, tuple) and code else None
                if tag == "tuple":
                    codes += [(f"{name}[{i}]", item) for i, item in enumerate(code[1])]
                elif tag == "node" and code[1] not in seen:
                    seen.add(code[1])
                    queue.append((code[1], name))
                elif tag == "node":  # A reference, as to the landmark that is now the goal.
                    yield name, roots.get(id(graph.objects[code[1]]))
                elif not str(tag).endswith("generator"):
                    yield name, graph.tensors[code[1]] if tag == "tensor" else code


class _MemoryUse(FastDispatchMode):
    """Records, by address, whether memory is read before it is overwritten, and what is written."""

    def __init__(self) -> None:
        super().__init__()
        self.is_read: dict[int, bool] = {}
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            if mutates_values(func) and isinstance(args[0], Tensor):
                self.written.add(get_address(args[0]))
                # A write under a mask keeps the other values, as does one into a part.
                is_whole = args[0].nbytes == args[0].untyped_storage().nbytes()
                if func.overloadpacket in _OVERWRITES and is_whole:
                    self.is_read.setdefault(get_address(args[0]), False)
            for tensor in _find_tensors(args):
                self.is_read.setdefault(get_address(tensor), True)
        return func(*args, **(kwargs or {}))


def _find_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_tensors(item)


def _have_rows(*values: Any) -> bool:
    """Return whether these are tensors of one shape, with a dimension for the environments."""
    return all(
        isinstance(value, Tensor) and N_ENVS in value.shape and value.shape == values[0].shape
        for value in values
    )


def _get_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor.movedim(tensor.shape.index(N_ENVS), 0)[rows]


def _differ(a: Any, b: Any, rows: list[int] | None = None, tolerance: float = 1e-4) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is not type(b) or repr(a) != repr(b)
    if rows is not None:
        a, b = _get_rows(a, rows), _get_rows(b, rows)
    return a.shape != b.shape or not torch.allclose(
        a.double(), b.double(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def _is_count(before: Any, after: Any, n_calls: int) -> bool:
    return type(before) is type(after) is int and abs(after - before) == n_calls


def _list(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(sorted(names)[:_MAX_NAMES]) + more
