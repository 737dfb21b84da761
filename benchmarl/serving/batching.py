"""Do the work of concurrent requests together."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Calls `process` once for all items that are submitted in one pass of the event loop.

    No item waits for company. `process` blocks the loop, so the requests that arrive meanwhile
    form the next batch, and batches grow with the load.

    Args:
        process: Returns a result for each item, or an exception that only this item gets.
    """

    def __init__(self, process: Callable[[list[Item]], Sequence[Result | Exception]]):
        self._process = process
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []

    def submit(self, item: Item) -> asyncio.Future[Result]:
        """Add an item to the next batch, and return its future result."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        self._waiting.append((item, future := loop.create_future()))
        return future

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        try:
            results = self._process([item for item, _ in waiting])
        except Exception as error:
            results = [error] * len(waiting)
        for (_, future), result in zip(waiting, results, strict=True):
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
