"""The floor plan of a warehouse: where its shelves stand, and where they are delivered."""

from __future__ import annotations

from typing import NamedTuple

from benchmarl.errors import ConfigError

Cell = tuple[int, int]  # A row and a column.


class FloorPlan(NamedTuple):
    """A warehouse's cells. Those that are no racks are highways, on which no shelf is put down.

    Attributes:
        n_rows: The height of the grid.
        n_columns: The width of the grid.
        racks: The cells on which the shelves start, in row order.
        goals: The cells to which shelves are delivered.
    """

    n_rows: int
    n_columns: int
    racks: list[Cell]
    goals: list[Cell]

    @classmethod
    def from_blocks(cls, shelf_rows: int, shelf_columns: int, column_height: int) -> FloorPlan:
        """Lay out blocks of two shelves' width, and leave out the one in front of the goals."""
        n_rows, n_columns = (column_height + 1) * shelf_rows + 2, 3 * shelf_columns + 1
        middle = n_columns // 2 - 1, n_columns // 2
        racks = [
            (row, column)
            for row in range(n_rows - 1)
            for column in range(n_columns)
            if row % (column_height + 1) and column % 3
            if not (column in middle and row >= n_rows - column_height - 2)
        ]
        return cls(n_rows, n_columns, racks, [(n_rows - 1, column) for column in middle])

    @classmethod
    def from_text(cls, text: str, option_name: str) -> FloorPlan:
        """Read a line for each row, in which "x" is a rack, "g" a goal and "." a highway."""
        lines = text.lower().replace(" ", "").strip().splitlines()
        marks = {(i, j): mark for i, line in enumerate(lines) for j, mark in enumerate(line)}
        racks, goals = ([cell for cell in marks if marks[cell] == kind] for kind in "xg")
        if len(set(map(len, lines))) != 1 or not goals or not set(marks.values()) <= set("xg."):
            raise ConfigError(
                f"{option_name} must be lines of equal length, made of x for a shelf, . for a "
                "highway, and at least one g for a goal."
            )
        return cls(len(lines), len(lines[0]), racks, goals)
