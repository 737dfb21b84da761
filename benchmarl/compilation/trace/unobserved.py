"""Pausing the interpreter's hooks, so that the tracer's own work runs at full speed."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Unlike `sys.setprofile(None)`, these do not make Python 3.12 instrument every function again.
_get_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_pause_hooks, _resume_hooks = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, ctypes.pythonapi))
    for name in ("PyThreadState_EnterTracing", "PyThreadState_LeaveTracing")
)


def unobserved(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hide a function's calls from the `Observer`. It must run nothing that eager code would."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        thread = _get_thread_state()
        _pause_hooks(thread)
        try:
            return function(*args, **kwargs)
        finally:
            _resume_hooks(thread)

    return call
