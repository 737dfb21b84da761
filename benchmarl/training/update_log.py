"""The values that a round of updates logs, with a row for each update."""

from __future__ import annotations

import torch
from tensordict import NestedKey
from torch import Tensor

from benchmarl.tensordict_utils import FlatTensors
from benchmarl.torch_internals import clone_tensors


class UpdateLog:
    """Copies each update's values into one tensor for each key.

    Keeping the updates' own tensors would fragment the heap.

    Attributes:
        n_updates: The number of updates in the round, unless the algorithm stops it early.
        count: The number of updates that have been added.
    """

    def __init__(self, n_updates: int):
        self.n_updates, self.count = n_updates, 0
        self._columns: FlatTensors = {}

    def add(self, values: FlatTensors) -> None:
        """Add the values of one update."""
        for key, value in values.items():
            self._write(key, self.count, value)
        self.count += 1

    def add_rows(self, rows: FlatTensors, count: int) -> None:
        """Add `count` updates, whose values are the first rows of `rows`."""
        if count == self.n_updates == next(iter(rows.values())).shape[0]:
            dtype = torch.get_default_dtype()
            copies = zip(rows, clone_tensors([*rows.values()]), strict=True)
            self._columns = {k: v if v.dtype is dtype else v.to(dtype) for k, v in copies}
            self.count = count
            return
        for key, values in rows.items():
            if count and key not in self._columns:
                self._write(key, self.count, values[0])
            if count and self._columns[key].shape[1:] == values.shape[1:]:
                self._columns[key][self.count : self.count + count] = values[:count]
            else:
                for number in range(count):
                    self._write(key, self.count + number, values[number])
        self.count += count

    def get_values(self) -> FlatTensors:
        """Return the values so far, shaped [count, ...]."""
        if self.count == self.n_updates:
            return self._columns
        return {key: column[: self.count] for key, column in self._columns.items()}

    def _write(self, key: NestedKey, number: int, value: Tensor) -> None:
        if (
            column := self._columns.get(key)
        ) is None:  # NaN stays where a callback returns nothing.
            shape = self.n_updates, *value.shape
            column = self._columns[key] = torch.full(shape, torch.nan, device=value.device)
        # A value for each frame has another shape in a short minibatch.
        column[number] = value if value.shape == column.shape[1:] else value.float().mean()


def concatenate_rounds(rounds: list[UpdateLog]) -> FlatTensors:
    """Return the values of all rounds' updates, with NaN where a round has none for a key."""
    values = [log.get_values() for log in rounds]
    if len(values) == 1:
        return values[0]
    examples = {key: column for each in values for key, column in each.items()}
    return {
        key: torch.cat(
            [
                each[key] if key in each else like.new_full((log.count, *like.shape[1:]), torch.nan)
                for log, each in zip(rounds, values, strict=True)
            ]
        )
        for key, like in examples.items()
    }
