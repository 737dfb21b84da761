"""Which line of a user's code changes a Python value."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from benchmarl.compilation.graph import Untraceable
from benchmarl.compilation.recorder import is_library
from benchmarl.compilation.tracing import python_streams
from benchmarl.compilation.watching import fingerprint, generator_states

MAX_LINES = 2000


def with_line(
    error: Untraceable, call: Callable[[], object], values: list[Any], known: Iterable[Any] = ()
) -> Untraceable:
    """`error`, with the first line of `call` that draws, or changes something under `values`."""
    lines: list[str] = []
    followed = 0

    def picture() -> Any:
        plain = [item for item in fingerprint(values, known) if not isinstance(item, tuple)]
        streams = pickle.dumps(python_streams())
        return plain, streams, generator_states(values, known)

    def follow(frame: FrameType, *_: Any) -> Any:
        file = frame.f_code.co_filename
        if is_library(file) or frame.f_globals.get("__name__") in sys.stdlib_module_names:
            return None
        line, before = frame.f_lineno, picture()

        def after_a_line(frame: FrameType, *_: Any) -> Any:
            nonlocal line, followed
            followed += 1
            if picture() != before:
                lines.append(f"{Path(file).name}:{line}")
            if lines or followed > MAX_LINES:
                sys.settrace(None)
            line = frame.f_lineno
            return after_a_line

        return after_a_line

    debugger = sys.gettrace()
    sys.settrace(follow)
    try:
        call()
    finally:
        sys.settrace(debugger)
    return Untraceable(f"{error} (see {lines[0]})") if lines else error
