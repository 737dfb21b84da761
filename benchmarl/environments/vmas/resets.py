"""Tracing VMAS's resets: that of all environments, and that of a single one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import VmasWrapper
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils

from benchmarl.compilation.ir.graph import GraphBreak, PythonStateChange
from benchmarl.compilation.trace.random_draws import draw_on_device_from
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.environments.simulator import TensorSimulator, TraceableResets
from benchmarl.environments.vmas import row_by_row
from benchmarl.environments.vmas.internals import override_attributes, snapshot_untraceable_rngs
from benchmarl.environments.vmas.spawning import patch_spawning
from benchmarl.rng import RngState
from benchmarl.torchrl_internals import get_wrapped_env, overrides_reset, wrap_reset_temporarily

# A longer reset, such as one that loops over a grid in Python, would take minutes to compile.
MAX_RESET_OPERATIONS = 5000


def defines_done(scenario: BaseScenario) -> bool:
    """Return whether a scenario's episodes can end before the time limit."""
    return type(scenario).done is not BaseScenario.done


class VmasResets(TraceableResets):
    """TorchRL calls `reset()` if all episodes have ended, and else `reset_at(i)` for each of them.

    Args:
        simulator: The environments.
        rng: The random stream that VMAS draws from.
    """

    resets_rows_singly = True

    def __init__(self, simulator: TensorSimulator, rng: RngState):
        self._simulator, self._wrapper, self._rng = simulator, simulator.env.base_env, rng
        self._vmas = get_wrapped_env(self._wrapper)

    @property
    def may_end_early(self) -> bool:
        return defines_done(self._vmas.scenario)

    def guarded_objects(self) -> list[Any]:
        return [self._wrapper, ScenarioUtils]

    def speed_up_full_reset(self, notes: dict[str, Any]) -> contextlib.AbstractContextManager:
        simulator, vmas = self._simulator, self._vmas
        if notes.get("row_by_row", True) and row_by_row.may_reset_row_by_row(simulator, vmas):
            if "row_by_row" not in notes:
                notes["row_by_row"] = row_by_row.is_row_by_row_better(simulator, vmas)
            if notes["row_by_row"]:
                reset = functools.partial(row_by_row.reset_row_by_row, vmas)
                return override_attributes(vmas, reset=reset)
        return contextlib.nullcontext()

    def reset_row(self, index: int) -> None:
        with self.keep_sharing(index), draw_on_device_from(self._rng):
            self._vmas.reset_at(index, return_observations=False)

    @contextlib.contextmanager
    def keep_sharing(self, rows: int | slice = slice(None)) -> Iterator[None]:
        """Keep an agent's message one tensor in its action and its state, if `rows` stay equal.

        No step can tell, because acting replaces the action's tensor before anything reads it.
        """
        agents = self._vmas.world.policy_agents
        speakers = [a for a in agents if a.state.c is not None and a.state.c is a.action.c]
        yield
        for agent in speakers:
            said, heard = agent.action.c, agent.state.c
            if said is not heard and (said[rows] == heard[rows]).all():
                agent.action.c = heard

    @contextlib.contextmanager
    def replace_row_resets(self, reset_rows: Callable[[Tensor], None]) -> Iterator[None]:
        if overrides_reset(self._wrapper, VmasWrapper):
            raise GraphBreak(f"{type(self._wrapper).__name__} has a _reset of its own")

        def reset(own: Callable, request: TensorDictBase, **kwargs: Any) -> TensorDictBase:
            reset_rows(request["_reset"].reshape(-1))
            # The wrapper is left to read the observations.
            with override_attributes(self._vmas, reset=lambda **_: None):
                return own(None, **kwargs)

        with wrap_reset_temporarily(self._wrapper, lambda own: functools.partial(reset, own)):
            yield

    @contextlib.contextmanager
    def patch(self, tracer: Tracer | None) -> Iterator[None]:
        """Make spawning traceable, and record the random draws as coming from VMAS."""
        methods = {}
        if tracer is not None:
            limits = {"reset": MAX_RESET_OPERATIONS, "reset_at": MAX_RESET_OPERATIONS}
            methods = {
                name: functools.partial(self._trace, tracer, getattr(self._vmas, name), limit)
                for name, limit in {**limits, "get_from_scenario": None}.items()
            }
        with patch_spawning(tracer), override_attributes(self._vmas, **methods):
            yield

    def _trace(
        self, tracer: Tracer, method: Callable, limit: int | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a method of VMAS's that may record `limit` operations."""
        recorder, before = tracer.recorder, snapshot_untraceable_rngs()
        max_operations = limit or recorder.max_operations
        with override_attributes(recorder, stream=self._rng, max_operations=max_operations):
            result = method(*args, **kwargs)
        if snapshot_untraceable_rngs() != before:
            raise PythonStateChange("the scenario draws from Python's or NumPy's random stream")
        return result
