"""If-conversion: always running the body of an `if` on a tensor, with its writes masked.

That needs no guard, but is correct only for a body that does nothing except write into tensors.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import tokenize
from types import CodeType, FrameType
from typing import Any

from benchmarl.compilation.trace.bytecode import find_names_by_line
from benchmarl.compilation.trace.dispatch_recorder import Condition
from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.unobserved import unobserved


class Branch:
    """The body of one converted `if`, in one running call.

    Attributes:
        python_state: The objects on entry. The body must leave them as they are.
        changes_variables: Whether the body has changed a variable's object, as `pop` does a list.
    """

    def __init__(self, frame: FrameType, lines: range, condition: Condition, python_state: object):
        self.frame, self.lines = frame, lines
        self.condition, self.python_state = condition, python_state
        self.changes_variables = self._has_ended = False
        if frame.f_trace is not None:  # The observer follows the user's code line by line.
            self._watch_for_the_end(frame.f_trace)

    def is_running(self) -> bool:
        """Return whether the interpreter is still inside this body."""
        return not self._has_ended and is_running(self.frame, self.lines)

    @unobserved
    def _watch_for_the_end(self, hook: Any) -> None:
        """Notice when the body is left, since a loop may enter it again with no tensor's test."""
        names = find_names_by_line(self.frame.f_code)
        used = {name for line in self.lines if line in names for name in names[line].variables}
        values = (value for name, value in self.frame.f_locals.items() if name in used)
        held = [getattr(x, "__self__", x) if inspect.isroutine(x) else x for x in values]
        before = ObjectGraph(held).nodes

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal hook
            hook = hook(frame, event, argument) or hook
            if event != "return" and frame.f_lineno in self.lines:
                return on_event
            self._has_ended, self.changes_variables = True, ObjectGraph(held).nodes != before
            return hook

        self.frame.f_trace = on_event


def is_running(frame: FrameType, lines: range) -> bool:
    """Return whether `frame` has not returned yet, and is at one of these lines."""
    each = inspect.currentframe()
    while each is not None and each is not frame:
        each = each.f_back
    return each is not None and each.f_lineno in lines


def is_testing_for_jump(frame: FrameType) -> bool:
    """Return whether the interpreter, and not a call of `bool`, asks for a value's truth."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("POP_JUMP", "TO_BOOL"))


@unobserved
def find_maskable_body(frame: FrameType) -> range | None:
    """Return the lines of the `if` body that `frame` is testing, if it can be converted."""
    if not is_testing_for_jump(frame) or (function := parse_function(frame.f_code)) is None:
        return None
    return _find_maskable_body_at(function, frame.f_lineno)


@functools.lru_cache(maxsize=64)
def _find_maskable_body_at(function: ast.FunctionDef, line: int) -> range | None:
    for node in ast.walk(function):
        if isinstance(node, ast.If) and line in get_lines(node, node.test):
            body = get_lines(node.body[0], node.body[-1])
            return body if line not in body and _is_maskable(node, function) else None
    return None


def parse_function(code: CodeType) -> ast.FunctionDef | None:
    """Return the `def` statement of `code` with its file's line numbers, if there is one."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    function = _parse_first_statement(tuple(lines), code.co_firstlineno) if lines else None
    is_found = isinstance(function, ast.FunctionDef) and function.name == code.co_name
    return function if is_found else None  # type: ignore[return-value]


@functools.lru_cache(maxsize=256)
def _parse_first_statement(lines: tuple[str, ...], first_line: int) -> ast.stmt | None:
    """Parse no more of a file than that, because a simulator's whole file takes 0.1 s."""
    opening = "if True:\n" if lines[0][0] in " \t" else ""
    padding = "\n" * (first_line - 1 - bool(opening))
    try:
        statement = ast.parse("".join([padding, opening, *inspect.getblock(list(lines))])).body[0]
    except (SyntaxError, IndexError, tokenize.TokenError):
        return None
    return statement.body[0] if opening and isinstance(statement, ast.If) else statement


def get_lines(first: ast.stmt, last: ast.stmt | ast.expr) -> range:
    """Return the source lines from the start of `first` to the end of `last`."""
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


def is_tested_as_a_whole(test: ast.expr) -> bool:
    """Return whether the tensor that `bool()` is called on is the whole test, and not a part."""
    partial = ast.BoolOp | ast.IfExp | ast.Not | ast.comprehension
    return not any(
        isinstance(node, partial) or (isinstance(node, ast.Compare) and len(node.ops) > 1)
        for node in ast.walk(test)
    )


def _is_maskable(branch: ast.If, function: ast.FunctionDef) -> bool:
    """Return whether the body only assigns to elements of attributes and to its own locals."""
    if branch.orelse or not is_tested_as_a_whole(branch.test):
        return False
    inside = {node for statement in branch.body for node in ast.walk(statement)}
    outside = [node for node in ast.walk(function) if node not in inside]
    if any(isinstance(node, ast.Global | ast.Nonlocal) for node in outside):
        return False
    names_outside = {node.id for node in outside if isinstance(node, ast.Name)}
    for node in inside:
        if isinstance(node, ast.stmt) and not isinstance(node, ast.Assign | ast.AugAssign | ast.If):
            return False
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        if isinstance(node, ast.Name) and node.id in names_outside:
            return False
        # In `x[i] = ...`, a local `x` could be a list. The tracer notices changes to attributes.
        if isinstance(node, ast.Subscript) and not isinstance(node.value, ast.Attribute):
            return False
        if isinstance(node, ast.Attribute):
            return False
    return True
