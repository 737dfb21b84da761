"""What the plans of all back ends share: their buffers, their calls to torch, and the cache."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from benchmarl.compilation.backends.memory import place_buffers
from benchmarl.compilation.cache import load_or_build
from benchmarl.compilation.lanes.ir import BufferView, Instruction
from benchmarl.compilation.lanes.lowering import Lowering
from benchmarl.provenance import PACKAGE


class Plan(TypedDict):
    """A compiled graph as serializable data, which is what the cache stores.

    Beside a back end's own steps, `steps` may have these:

    ("call", index, operands, results)    Have torch run that operation of the graph.
    ("gather", *buffers)                  Have torch copy scattered elements.
    """

    steps: list[tuple]
    buffers: list[tuple[int, torch.dtype]]
    # The temporary buffers share one block of memory, in which each starts at this byte.
    offsets: dict[int, int]
    shared_bytes: int
    contents: dict[int, Tensor]  # The values of the constant buffers.
    inputs: dict[int, int]  # Maps the index of each input that is read to its buffer.
    outputs: list[int]


class PlanBuilder:
    """Accumulates the steps of a `Plan`, and numbers the buffers that they use."""

    def __init__(self, lowering: Lowering):
        self.lowering = lowering
        self.steps: list[tuple] = []
        self._buffers: dict[int, int] = {}

    def buffer(self, number: int) -> int:
        """Return the plan's number for a buffer of the lane program."""
        return self._buffers.setdefault(number, len(self._buffers))

    def add_torch_call(self, instruction: Instruction) -> None:
        if instruction.name == "gather":
            buffers = map(self.buffer, (*instruction.reads, *instruction.writes))
            self.steps.append(("gather", *buffers))
        else:
            place, *sides = instruction.detail
            views = ([(self.buffer(number), *rest) for number, *rest in side] for side in sides)
            self.steps.append((instruction.name, place, *views))

    def finish(self, lifetimes: Mapping[int, range]) -> Plan:
        """Return the plan. The temporary buffers that have a lifetime share their memory."""
        lowering, program, used = self.lowering, self.lowering.program, self._buffers
        outputs = list(map(self.buffer, lowering.outputs))
        outside = {*lowering.inputs, *lowering.outputs, *program.contents}
        sizes = {
            n: program.instructions[n].detail[0] * program.dtype(n).itemsize
            for n in sorted((used.keys() & lifetimes.keys()) - outside)
        }
        places = place_buffers(sizes, lifetimes)
        return Plan(
            steps=self.steps,
            buffers=[program.instructions[number].detail for number in used],
            offsets={used[n]: place.start for n, place in places.items()},
            shared_bytes=max((place.stop for place in places.values()), default=0),
            contents={used[n]: content for n, content in program.contents.items() if n in used},
            inputs={place: used[n] for place, n in enumerate(lowering.inputs) if n in used},
            outputs=outputs,
        )


def allocate_buffers(plan: Plan, bound: Mapping[int, Tensor], device: torch.device) -> list[Tensor]:
    """Return each buffer in one dimension. `bound` has those that are not temporary."""
    shared = torch.zeros(plan["shared_bytes"], dtype=torch.uint8, device=device)
    return [
        bound[i].as_strided([size], [1])
        if i in bound
        else shared[plan["offsets"][i] :][: size * dtype.itemsize].view(dtype)
        for i, (size, dtype) in enumerate(plan["buffers"])
    ]


def view_buffers(buffers: Sequence[Tensor], views: Sequence[BufferView]) -> list[Tensor]:
    """Return the tensors that `views` describe."""
    return [
        buffers[number].as_strided(shape, stride, buffers[number].storage_offset() + offset)
        for number, shape, stride, offset in views
    ]


def load_or_make_plan(backend: str, identity: object, make: Callable[[], Plan]) -> Any:
    """Return the cached plan of this identity, from the back end in the folder of that name."""

    def write(path: Path) -> None:
        with torch.no_grad():
            plan = make()
        with path.open("wb") as file:
            torch.save(plan, file)

    read = functools.partial(torch.load, weights_only=True)
    return load_or_build((identity, _hash_planner_source(backend)), write, read)


@functools.cache
def _hash_planner_source(backend: str) -> str:
    """Hash the code that makes and reads plans, so that editing it invalidates the cache."""
    here = Path(__file__).parent
    folders = [here, here / backend, PACKAGE / "compilation" / "lanes"]
    files = sorted(path for folder in folders for path in folder.iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
