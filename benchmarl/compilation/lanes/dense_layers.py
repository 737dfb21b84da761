"""Rewrites of a fused loop's dense layers, which depend on how their outputs are used."""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple

from benchmarl.compilation.lanes.ir import BufferView, ScheduledInstruction

# What a dense layer can apply to its outputs, in the order of `Activation` in products.h.
ACTIVATIONS = ("identity", "tanh", "tanh_backward")


class DenseLayer(NamedTuple):
    """The `detail` of a dense instruction.

    Its operands are the inputs. For "tanh_backward", the results of the forward pass follow them.
    """

    weights: BufferView  # Shaped [inputs, outputs].
    bias: BufferView
    activation: str = "identity"


def simplify_dense_layers(loop: list[ScheduledInstruction]) -> list[ScheduledInstruction]:
    """Drop the layers' outputs that nothing reads, and merge each activation into its layer."""
    if not any(each.instruction.name.startswith("dense") for each in loop):
        return loop
    readers: dict[int, list[int]] = collections.defaultdict(list)
    for position, (_, operands, _) in enumerate(loop):
        for operand in operands:
            readers[operand].append(position)
    simplified, merged, available = [], set[int](), set[int]()
    for position, step in enumerate(loop):
        if position in merged:
            continue
        if step.instruction.name.startswith("dense"):
            step = _drop_unread_outputs(step, readers)
            positions = [reader for result in step.results for reader in readers[result]]
            if fused := _merge_activation(step, [loop[i] for i in positions], available):
                step = fused
                merged.update(positions)
        simplified.append(step)
        available.update(step.results)
    return simplified


def _drop_unread_outputs(
    dense: ScheduledInstruction, readers: dict[int, list[int]]
) -> ScheduledInstruction:
    """Narrow the layer, as when only the action's part of a critic's input needs a gradient."""
    read = [i for i, result in enumerate(dense.results) if readers[result]]
    first, end = read[0], read[-1] + 1

    def narrow(view: BufferView) -> BufferView:
        offset = view.offset + first * view.stride[-1]
        return view._replace(shape=(*view.shape[:-1], end - first), offset=offset)

    layer = dense.instruction.detail
    layer = DenseLayer(narrow(layer.weights), narrow(layer.bias))
    instruction = dataclasses.replace(dense.instruction, detail=layer)
    return ScheduledInstruction(instruction, dense.operands, dense.results[first:end])


def _merge_activation(
    dense: ScheduledInstruction, readers: list[ScheduledInstruction], available: set[int]
) -> ScheduledInstruction | None:
    """Return one instruction for the layer and its `readers`, if they are just an activation."""
    name = readers[0].instruction.name
    if name not in ACTIVATIONS or any(reader.instruction.name != name for reader in readers):
        return None
    others = [operand for reader in readers for operand in reader.operands[1:]]
    firsts = [reader.operands[0] for reader in readers]
    if firsts != list(dense.results) or not available.issuperset(others):
        return None
    layer = dense.instruction.detail._replace(activation=name)
    return ScheduledInstruction(
        dataclasses.replace(dense.instruction, detail=layer),
        [*dense.operands, *others],
        [reader.results[0] for reader in readers],
    )
