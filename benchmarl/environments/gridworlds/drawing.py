"""The frames of the grid worlds' videos. Drawing them needs no display."""

from __future__ import annotations

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from benchmarl.environments.functional import State
from benchmarl.environments.gridworlds.floor_plan import FloorPlan

CELL_PIXELS = 32
_FOOD, _AGENT, _LOADED, _GOAL = "#2e8b57", "#e8890c", "#c0392b", "#404040"
_SHELF_COLORS = {1: "#8f9bb3", 2: "#1aa6a0"}  # An ordinary shelf, and a requested one.
_HEADINGS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # Up, down, left and right.


def draw_foraging(field_size: Sequence[int], state: State) -> Image.Image:
    """Draw food as green squares and players as orange discs, each with its level."""
    image, canvas = _draw_grid(*field_size)
    font = ImageFont.load_default(CELL_PIXELS // 2)
    kinds = (
        (state["food"], state["food_levels"], canvas.rectangle, _FOOD),
        (state["players"], state["player_levels"], canvas.ellipse, _AGENT),
    )
    for cells, levels, draw_shape, color in kinds:
        for cell, level in zip(cells.tolist(), levels.tolist(), strict=True):
            if level:
                draw_shape(_get_box(cell, 0.4), fill=color)
                canvas.text(_get_center(cell), f"{level:.0f}", "white", font, anchor="mm")
    return image


def draw_warehouse(plan: FloorPlan, state: State) -> Image.Image:
    """Draw goals in black, shelves in gray or if requested in teal, and robots with a heading."""
    image, canvas = _draw_grid(plan.n_rows, plan.n_columns)
    robots, loads = state["robots"].tolist(), state["loads"].tolist()
    for goal in plan.goals:
        canvas.rectangle(_get_box(goal, 0.5), fill=_GOAL)
    for cell, shelf in zip([*plan.racks, *robots], state["racks"].tolist() + loads, strict=True):
        if shelf:
            canvas.rectangle(_get_box(cell, 0.44), fill=_SHELF_COLORS[shelf])
    for (row, column), load, direction in zip(robots, loads, state["directions"], strict=True):
        down, right = _HEADINGS[int(direction)]
        canvas.ellipse(_get_box((row, column), 0.34), fill=_LOADED if load else _AGENT)
        tip = row + 0.34 * down, column + 0.34 * right
        canvas.line([_get_center((row, column)), _get_center(tip)], "black", 3)
    return image


def _draw_grid(n_rows: int, n_columns: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (n_columns * CELL_PIXELS, n_rows * CELL_PIXELS), "white")
    canvas = ImageDraw.Draw(image)
    for y in range(CELL_PIXELS, image.height, CELL_PIXELS):
        canvas.line([(0, y), (image.width, y)], "lightgray")
    for x in range(CELL_PIXELS, image.width, CELL_PIXELS):
        canvas.line([(x, 0), (x, image.height)], "lightgray")
    return image, canvas


def _get_center(cell: Sequence[float]) -> tuple[float, float]:
    return (cell[1] + 0.5) * CELL_PIXELS, (cell[0] + 0.5) * CELL_PIXELS


def _get_box(cell: Sequence[float], radius: float) -> tuple[float, float, float, float]:
    (x, y), size = _get_center(cell), radius * CELL_PIXELS
    return x - size, y - size, x + size, y + size
