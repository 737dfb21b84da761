"""Run a policy on the steps of many episodes at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from benchmarl.errors import ObservationError
from benchmarl.models.recurrent import carried_key
from benchmarl.policies.actor import ACTION_MASK, ACTIVE_MASK, Actor
from benchmarl.policies.traced_actor import TracedActor, set_deterministic
from benchmarl.serving.encoding import Arrays

# A batch is padded to one of these sizes, because each size needs a trace of its own.
BATCH_SIZES = (1, 4, 16, 64)


class BatchedPolicy:
    """Acts for a list of steps. It has no state: each step brings that of its episode.

    Args:
        actors: Each group's actor, on the CPU.
        deterministic: Whether to take the most likely actions, instead of sampling and exploring.
        traced: Whether to trace the actors, which makes them faster but takes a moment now.
    """

    def __init__(self, actors: dict[str, Actor], *, deterministic: bool, traced: bool = True):
        self._actors, self._deterministic = actors, deterministic
        self._traced = {name: TracedActor(actor) for name, actor in actors.items() if traced}
        self._initial_states = {
            name: {
                carried_key(name, port.name): part[0].numpy()
                for port, part in zip(actor.state, actor.initial_state(1), strict=True)
            }
            for name, actor in actors.items()
        }
        for name in self._traced:
            for size in BATCH_SIZES:
                self._run(name, [self._make_example(name)] * size)

    def act(self, steps: Sequence[Arrays]) -> list[Arrays | Exception]:
        """Return the actions, the next state and any log-probabilities for each step.

        A step holds observations and its episode's state. If it holds actions too, those stay, and
        only the state advances. A step that the policy fails on gets an exception instead.
        """
        results: list[Arrays | Exception] = [{} for _ in steps]
        for name, actor in self._actors.items():
            rows = [
                row
                for row, step in enumerate(steps)
                if (name, ACTIVE_MASK) in step and (actor.state or (name, "action") not in step)
            ]
            for start in range(0, len(rows), BATCH_SIZES[-1]):
                chunk = rows[start : start + BATCH_SIZES[-1]]
                outputs = self._run_apart_on_error(name, [steps[row] for row in chunk])
                for row, output in zip(chunk, outputs, strict=True):
                    if isinstance(before := results[row], dict):
                        results[row] = before | output if isinstance(output, dict) else output
        return results

    def _run_apart_on_error(self, name: str, steps: list[Arrays]) -> list[Arrays | Exception]:
        """Keep one client's extreme values from failing the steps of the others."""
        try:
            return [*self._run(name, steps)]
        except Exception as error:  # A user's model may raise anything.
            if len(steps) > 1:
                return [self._run_apart_on_error(name, [step])[0] for step in steps]
            cause = str(error).partition("\n")[0][:200]
            return [ObservationError(f"The policy of {name} fails on these observations: {cause}")]

    def _run(self, name: str, steps: list[Arrays]) -> list[Arrays]:
        actor, initial = self._actors[name], self._initial_states[name]
        size = next(size for size in BATCH_SIZES if size >= len(steps))
        padded = steps + steps[:1] * (size - len(steps))
        columns = [[step[name, *port.path] for step in padded] for port in actor.inputs]
        columns += [[step.get(key, zeros) for step in padded] for key, zeros in initial.items()]
        tensors = [torch.from_numpy(np.array(column)) for column in columns]
        if name in self._traced:
            outputs = self._traced[name](tensors, self._deterministic)
        else:
            with torch.no_grad(), set_deterministic(self._deterministic):
                outputs = actor(*tensors)
        keys = [(name, "action"), *initial, *[(name, "log_prob")] * actor.returns_log_prob]
        arrays = dict(zip(keys, (output.numpy() for output in outputs), strict=True))
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("its output is not finite.")
        # Copies, because a row would keep its whole batch in memory while its episode is open.
        results = [{key: a[row].copy() for key, a in arrays.items()} for row in range(len(steps))]
        for step, result in zip(steps, results, strict=True):
            if (name, "action") in step:
                self._follow_logged_action(name, step, result)
        return results

    def _follow_logged_action(self, name: str, step: Arrays, result: Arrays) -> None:
        """Put the step's own action in place of the policy's, also as the last action."""
        actor, initial = self._actors[name], self._initial_states[name]
        action = result[name, "action"] = step[name, "action"].reshape(actor.action.shape)
        last_actions = actor.make_last_actions(
            torch.tensor(action),
            torch.tensor(step[name, ACTIVE_MASK]),
            [torch.tensor(step.get(key, zeros)) for key, zeros in initial.items()],
        )
        for key, value in zip(reversed(initial), reversed(last_actions), strict=False):
            result[key] = value.numpy()

    def _make_example(self, name: str) -> Arrays:
        """Return a step to trace with. Zeros could hide a difference from the eager policy."""
        generator, step = torch.Generator().manual_seed(0), {}
        for port in self._actors[name].inputs:
            value = torch.rand(port.shape, generator=generator)
            is_mask = port.path[-1] in (ACTION_MASK, ACTIVE_MASK) or port.path[-1].endswith("_mask")
            step[name, *port.path] = (value.ceil() if is_mask else value).to(port.dtype).numpy()
        return step
