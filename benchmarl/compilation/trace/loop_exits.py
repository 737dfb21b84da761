"""Recognizing the test with which a loop ends, and the variables that outlive the loop.

This reads only the source code. `loop_unrolling` uses the result while the loop runs.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from benchmarl.compilation.trace.if_conversion import (
    get_lines,
    is_tested_as_a_whole,
    is_testing_for_jump,
    parse_function,
)
from benchmarl.compilation.trace.unobserved import unobserved

Loop = ast.While | ast.For
# With these, control can leave a loop or return to it, or read a variable, in ways not followed.
_UNSUPPORTED = ast.Try | ast.Global | ast.Nonlocal | ast.Yield | ast.YieldFrom | ast.Delete
_ENDS = ("RETURN", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


class LoopExit(NamedTuple):
    """A test that decides whether a loop goes on."""

    lines: range  # The whole loop.
    stays_if: bool  # The loop goes on if `bool()` of the tested tensor is this.
    returned: str | None  # The variable that the exit returns, unless it only leaves the loop.
    assigned: frozenset[str]  # The variables that the loop assigns.
    results: frozenset[str]  # Those of them that may be read after the exit.


@unobserved
def find_loop_exit(frame: FrameType) -> LoopExit | None:
    """Describe the test that `frame` is making, if it ends a loop that could be unrolled."""
    if not is_testing_for_jump(frame) or (function := parse_function(frame.f_code)) is None:
        return None
    return _find_loop_exit_at(function, frame.f_code, frame.f_lineno)


@functools.lru_cache(maxsize=256)
def _find_loop_exit_at(function: ast.FunctionDef, code: CodeType, line: int) -> LoopExit | None:
    if {"locals", "vars"} & {*code.co_names}:
        return None
    for node, loops in _walk_with_loops(function, []):
        if isinstance(node, ast.If | ast.While) and loops and line in get_lines(node, node.test):
            return _describe_exit(node, loops, code)
    return None


def _walk_with_loops(node: ast.AST, loops: list[Loop]) -> Iterator[tuple[ast.stmt, list[Loop]]]:
    """Yield a function's statements, each with the loops that it is part of, outermost first."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.expr):
            inner = [*loops, child] if isinstance(child, Loop) else loops
            if isinstance(child, ast.stmt):
                yield child, inner
            yield from _walk_with_loops(child, inner)


def _describe_exit(node: ast.If | ast.While, loops: list[Loop], code: CodeType) -> LoopExit | None:
    loop, test = loops[-1], node.test
    inside = list(ast.walk(loop))
    if any(each.orelse for each in loops) or any(isinstance(x, _UNSUPPORTED) for x in inside):
        return None
    leaves: ast.stmt | None = None
    stays_if = True
    if isinstance(node, ast.If):
        stays_if = not _only_leaves(node.body)
        if not _only_leaves(branch := node.orelse if stays_if else node.body):
            return None
        leaves = branch[0]
    # A statement on the same line could be what tests the tensor.
    if node.body[0] is not leaves and node.body[0].lineno in get_lines(node, test):
        return None

    # Each operand of `a and b` alone can end a `while` loop, as can each of `if a or b: break`.
    is_compound = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == stays_if
    operands = test.values if isinstance(test, ast.BoolOp) and is_compound else [test]
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        operands, stays_if = [test.operand], not stays_if
    if not all(map(is_tested_as_a_whole, operands)):
        return None

    # An outer loop could start this one again before the tracer has seen it end in another way.
    exits = [x for x in inside if isinstance(x, ast.Break) and x is not leaves]
    is_endless = isinstance(loop, ast.While) and (
        loop is node or (isinstance(loop.test, ast.Constant) and bool(loop.test.value))
    )
    if len(loops) > 1 and (exits or is_compound or not is_endless):
        return None

    lines = get_lines(loop, loop)
    names = (x for x in inside if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
    assigned = frozenset(name.id for name in names)
    returned = leaves.value.id if isinstance(leaves, ast.Return) else None  # type: ignore[union-attr]
    results = (name for name in assigned if name == returned or _is_read_after(code, lines, name))
    return LoopExit(lines, stays_if, returned, assigned, frozenset(results))


def _only_leaves(branch: list[ast.stmt]) -> bool:
    """Return whether the branch is `break` or `return variable`."""
    match branch:
        case [ast.Break() | ast.Return(value=ast.Name())]:
            return True
    return False


def _is_read_after(code: CodeType, lines: range, name: str) -> bool:
    """Return whether any path that leaves `lines` reads the variable before it assigns it."""
    if name in code.co_cellvars or code.co_flags & inspect.CO_GENERATOR:
        return True
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    index_at = {each.offset: i for i, each in enumerate(instructions)}

    def list_successors(i: int) -> list[int]:
        each = instructions[i]
        following = [] if each.opname.startswith(_ENDS) else [i + 1]
        return following + ([index_at[each.argval]] if each.opcode in dis.hasjrel else [])

    numbers = (getattr(each.positions, "lineno", None) for each in instructions)
    inside = {i for i, number in enumerate(numbers) if number is not None and number in lines}
    pending = [j for i in inside for j in list_successors(i) if j not in inside]
    pending += [index_at[handler.target] for handler in bytecode.exception_entries]  # type: ignore[attr-defined]
    seen = set()
    while pending:
        if (i := pending.pop()) in seen or i == len(instructions):
            continue
        seen.add(i)
        each = instructions[i]
        names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        if each.opcode in dis.haslocal and name in names and "LOAD" in each.opname:
            return True
        if (each.opname, each.argval) != ("STORE_FAST", name):
            pending += list_successors(i)
    return False
