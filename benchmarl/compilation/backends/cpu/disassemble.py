"""A plan as readable text, for `BENCHMARL_DEBUG=plan`."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from benchmarl.compilation.backends.cpu.encode import CpuPlan
from benchmarl.compilation.ir.graph import Graph
from benchmarl.compilation.lanes.dense_layers import ACTIVATIONS
from benchmarl.compilation.lanes.ir import BROADCAST, CONTIGUOUS
from benchmarl.compilation.lanes.library import Library

# The number of operands of each arithmetic instruction that has more than one.
_ARITY = {
    **dict.fromkeys(("add", "sub", "mul", "div", "max", "min", "lt", "le", "eq", "ne"), 2),
    **dict.fromkeys(("fmod", "atan2", "pow", "add_square", "pair", "require"), 2),
    **dict.fromkeys(("tanh_backward", "sigmoid_backward"), 2),
    **dict.fromkeys(("where", "lerp"), 3),
}
# The number of words before the registers in a `Dense` and an `Outer` table of products.h.
_DENSE_HEADER, _OUTER_HEADER = 10, 4


def format_plan(plan: CpuPlan, graph: Graph, library: Library) -> str:
    """List a plan's fused loops, their instructions, and the operations that are left to torch.

    In the listing, `r3` is a register and `b2` is a buffer.
    """
    torch_steps = [step for step in plan["steps"] if step[0] != "loops"]
    inputs = (f"b{buffer}={graph.inputs[index]!r}" for index, buffer in plan["inputs"].items())
    outputs = (f"b{b}={value!r}" for b, value in zip(plan["outputs"], graph.results, strict=True))
    lines = [
        f"fused loops: {len(plan['loops'])}, instructions: {len(plan['code'])}, "
        f"left to torch: {len(torch_steps)}, lanes per vector: {library.width}",
        f"inputs: {' '.join(inputs)}",
        f"outputs: {' '.join(outputs)}",
    ]
    for name, *detail in plan["steps"]:
        if name == "loops":
            lines += _format_loops(plan, range(*detail), library)
        elif name == "gather":
            lines.append(f"left to torch: gather from b{detail[0]} into b{detail[-1]}")
        else:
            lines.append(f"left to torch: {graph.operations[detail[0]].function}")
    return "\n".join(lines)


def _format_loops(plan: CpuPlan, numbers: range, library: Library) -> Iterator[str]:
    names, tables = list(library.opcodes), plan["tables"].tolist()
    for number in numbers:
        lanes, first, _, end, is_parallel, *_ = plan["loops"][number].tolist()
        threads = "all threads" if is_parallel else "one thread"
        yield f"fused loop {number} (lanes: {lanes}, instructions: {end - first}, {threads})"
        for opcode, *words in plan["code"][first:end].tolist():
            yield f"  {_format_instruction(names[opcode], words, tables, library.width)}"


def _format_instruction(name: str, words: list[int], tables: list[int], width: int) -> str:
    """Decode the four words that `_PlanEncoder._encode` wrote after the opcode."""
    out, a, b, c = words
    kind = name.partition("_")[0]
    if kind in ("load", "store"):
        registers = _format_registers(tables[out : out + width] if name.endswith("run") else [out])
        lane_offset = {BROADCAST: "", CONTIGUOUS: " + lane"}.get(c, f" + table{c}[lane]")
        address = f"b{a}[{b}{lane_offset}]"
        if kind == "load":
            return f"{registers} = {name} {address}"
        return f"{address} = {name} {registers}"
    if kind == "spill":
        return f"b{a}[slot {b}] = spill r{out}"
    if kind == "reload":
        return f"r{out} = reload b{a}[slot {b}]"
    if kind == "constant":
        return f"r{out} = constant {struct.unpack('f', struct.pack('i', a))[0]:g}"
    if kind == "reduce":
        return f"accumulator{out} = {name} r{a}"
    if kind == "total":
        target = f"b{a}" if name == "total_outer" else f"b{a}[{b}]"
        return f"{target} = {name} accumulator{out}"
    if kind == "dense":
        n_inputs, n_outputs, weights = tables[a : a + 3]
        activation, start = ACTIVATIONS[tables[a + _DENSE_HEADER - 1]], a + _DENSE_HEADER
        text = f"{name} {_format_registers(tables[start : start + n_inputs])} @ b{weights}"
        start += n_inputs
        if activation != "identity":
            text += f", then {activation}"
        if activation == "tanh_backward":
            text += f" {_format_registers(tables[start : start + n_outputs])}"
            start += n_outputs
        return f"{_format_registers(tables[start : start + n_outputs])} = {text}"
    if kind == "outer":
        rows, columns, accumulator = tables[a : a + 3]
        start = a + _OUTER_HEADER + rows
        left, right = tables[start - rows : start], tables[start : start + columns]
        operands = f"{_format_registers(left)} {_format_registers(right)}"
        return f"accumulator{accumulator} = {name} {operands}"
    return f"r{out} = {name} " + " ".join(f"r{n}" for n in words[1 : 1 + _ARITY.get(name, 1)])


def _format_registers(numbers: Sequence[int]) -> str:
    names = " ".join(f"r{number}" for number in numbers)
    return names if len(numbers) == 1 else f"({names})"
