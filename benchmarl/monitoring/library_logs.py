"""Hide routine log messages of other libraries, only for as long as our code causes them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

# TorchRL logs these in ordinary runs, and they call for no action.
_ROUTINE_TORCHRL_MESSAGES = ("Initialized LazyTensorStorage", "Entropy not implemented for")


class _RoutineMessageFilter(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_ROUTINE_TORCHRL_MESSAGES)


@contextlib.contextmanager
def hide_routine_torchrl_messages() -> Iterator[None]:
    """Drop two routine TorchRL messages. Each use has its own filter, so runs may overlap."""
    logger, message_filter = logging.getLogger("torchrl"), _RoutineMessageFilter()
    logger.addFilter(message_filter)
    try:
        yield
    finally:
        logger.removeFilter(message_filter)
