"""A stand-in for an environment's index, which lets one trace serve every environment."""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor

from benchmarl.compilation.ir.graph import GraphBreak, find_instances
from benchmarl.compilation.trace import purity
from benchmarl.compilation.trace.source_lines import locate_caller

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")


class RowIndex:
    """Acts as the number `row` in `tensor[index]` and `tensor[index, ...]`, and nowhere else.

    Code that can learn nothing else about its index does the same for every row. So any other use,
    such as `index % 2` or `some_list[index]`, is a graph break.

    Args:
        row: The example that is traced.
        on_select: Receives each `tensor[index]`.

    Attributes:
        misuse: The first other use. It is kept because the traced code may catch the exception.
    """

    def __init__(self, row: int, on_select: Callable[[Tensor], object]):
        self.misuse: str | None = None
        self._row, self._on_select = row, on_select

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(index, int)` true, so that code takes the path of a real index."""
        return int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self, *others = find_instances(cls, [args, list((kwargs or {}).values())])
        if others or func not in (Tensor.__getitem__, Tensor.__setitem__):
            self._refuse()
        first, *rest = args[1] if isinstance(args[1], tuple) else [args[1]]
        if first is not self:
            self._refuse()
        row = args[0].select(0, self._row)
        self._on_select(row)
        return func(row, tuple(rest) or ..., *args[2:])

    def watch(self, frame: FrameType) -> None:
        """Note as a misuse that the user's function in `frame` could call `type()` on the index.

        That call would reveal the stand-in, and no hook sees it.
        """
        code = frame.f_code
        if self.misuse or purity.origin_of_code(code, frame.f_globals) is not purity.Origin.USER:
            return
        aliases = {name for name in code.co_names if frame.f_globals.get(name) is type}
        aliases |= {name for name, value in frame.f_locals.items() if value is type}
        if "type" not in code.co_names and not aliases:
            return
        for load, argument in itertools.pairwise(dis.get_instructions(code)):
            is_type = load.opname in _VARIABLE_LOADS and load.argval in {"type", *aliases}
            if is_type and argument.argval != "self":
                self.misuse = f"{code.co_name}() calls type(), where isinstance() would compile"

    def __eq__(self, other: object) -> bool:
        return False if other is None else self._refuse()

    def __ge__(self, other: int) -> bool:
        return self._read_to_check_bounds() >= other

    def __lt__(self, other: int) -> bool:
        return self._read_to_check_bounds() < other

    def _read_to_check_bounds(self) -> int:
        """Return the row to a trusted library, which compares it only to validate it."""
        caller = sys._getframe(2)
        if purity.origin_of_code(caller.f_code, caller.f_globals) is not purity.Origin.LIBRARY:
            self._refuse()
        return self._row

    def _refuse(self, *_: Any) -> NoReturn:
        self.misuse = self.misuse or (
            f"{locate_caller()} uses the environment's index other than in tensor[index]"
        )
        raise GraphBreak(self.misuse)

    __bool__ = __hash__ = __index__ = __repr__ = __format__ = _refuse
    __gt__ = __le__ = __neg__ = __add__ = __sub__ = __mul__ = __mod__ = __and__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __truediv__ = __floordiv__ = __divmod__ = _refuse
