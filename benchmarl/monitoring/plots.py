"""Plot the learning curve of one run.

The figure is drawn with Pillow, because importing Matplotlib for it would add half a second and
20 MB to every run.
"""

from __future__ import annotations

import importlib.util
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageColor, ImageDraw, ImageFont, PngImagePlugin

from benchmarl.main_metric import RETURN, spell_out
from benchmarl.storage.atomic_write import atomic_replace
from benchmarl.storage.status_files import CURVE_SIGNATURE

# The (frames, value) points, by source ("collection" or "evaluation") and by the curve's name.
History = dict[str, dict[str, list[tuple[int, float]]]]
_Point = tuple[float, float]

# Lengths are pixels of a canvas that is shrunk at the end, which smooths its lines.
_SHRINK = 2
_WIDTH, _TOP, _RIGHT, _BOTTOM, _LEGEND_TOP = 1820, 66, 1730, 880, 1030
_FONT_SIZE, _LINE_HEIGHT, _TICK = 36, 56, 12
COLORS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"]
COLORS += ["#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"]


class Axis(NamedTuple):
    """The range of values that an axis shows, and the labels of its ticks by value."""

    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def around(cls, values: Sequence[float], *, min_step: float = 0) -> Axis:
        """Return an axis that shows all `values`, with up to 8 ticks at round numbers."""
        low, high = min(values, default=0), max(values, default=1)
        size = max(abs(low), abs(high))
        margin = (high - low if high - low > 1e-6 * size else size or 1) / 20
        low, high = low - margin, high + margin
        least = max((high - low) / (7 if size < 1e7 else 5), min_step)  # Long labels need room.
        power = 10.0 ** math.floor(math.log10(least))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
        decimals = max(-math.floor(math.log10(step)), 0)
        style = f",.{decimals}f" if size < 1e12 and decimals < 9 else ".8g"
        ticks = [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return cls(low, high, {tick: format(tick, style) for tick in ticks})

    def locate(self, value: float, start: float, end: float) -> float:
        """Return the pixel of `value`, on an axis that runs from pixel `start` to `end`."""
        return start + (end - start) * (value - self.low) / (self.high - self.low)


def draw_curve(history: History, title: str, path: Path, metric: str = RETURN) -> None:
    """Write a PNG of the curves of `metric` against frames, in collection and in evaluation."""
    groups = list({group: None for curves in history.values() for group in curves})
    curves = [(source, *curve) for source, curves in history.items() for curve in curves.items()]
    finite = [point for *_, points in curves for point in points if math.isfinite(point[1])]
    x_axis = Axis.around([frames for frames, _ in finite], min_step=1)
    y_axis = Axis.around([value for _, value in finite])
    canvas = _Canvas(x_axis, y_axis, legend_rows=math.ceil(len(curves) / 2))
    averaged = "agents and episodes" if metric == RETURN else "episodes"
    canvas.draw_axes(title, "frames", f"{spell_out(metric)} (mean over {averaged})")
    for place, (source, group, points) in enumerate(curves):
        color = COLORS[groups.index(group) % len(COLORS)]
        canvas.draw_series(points, f"{group}, {source}", color, source == "evaluation", place)
    if not groups:
        canvas.write((_WIDTH / 2, _BOTTOM / 2), "No episode has ended", "mm")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", CURVE_SIGNATURE)
    with atomic_replace(path) as file:
        canvas.image.reduce(_SHRINK).save(file, format="png", pnginfo=metadata)


class _Canvas:
    """An image of one pair of axes, with a legend of two columns below them."""

    def __init__(self, x_axis: Axis, y_axis: Axis, legend_rows: int):
        self.image = Image.new("RGB", (_WIDTH, _LEGEND_TOP + legend_rows * _LINE_HEIGHT), "white")
        self._pen, self._font = ImageDraw.Draw(self.image), _load_font()
        self._x_axis, self._y_axis, self._legend_rows = x_axis, y_axis, legend_rows
        label_width = max(map(self._font.getlength, y_axis.ticks.values()), default=0)
        self._left = _LINE_HEIGHT + round(label_width) + 3 * _TICK

    def write(self, position: _Point, text: str, anchor: str) -> None:
        self._pen.text(position, " ".join(text.split()), "black", self._font, anchor)

    def draw_axes(self, title: str, x_label: str, y_label: str) -> None:
        """Draw the frame, the grid and their labels."""
        pen, left = self._pen, self._left
        for value, label in self._x_axis.ticks.items():
            x = self._x_axis.locate(value, left, _RIGHT)
            pen.line([(x, _TOP), (x, _BOTTOM + _TICK)], "#e0e0e0", 2)
            self.write((x, _BOTTOM + _TICK), label, "ma")
        for value, label in self._y_axis.ticks.items():
            y = self._y_axis.locate(value, _BOTTOM, _TOP)
            pen.line([(left - _TICK, y), (_RIGHT, y)], "#e0e0e0", 2)
            self.write((left - 2 * _TICK, y), label, "rm")
        pen.rectangle((left, _TOP, _RIGHT, _BOTTOM), outline="black", width=2)
        self.write(((left + _RIGHT) / 2, _TOP / 2), title, "mm")
        self.write(((left + _RIGHT) / 2, _BOTTOM + _TICK + _LINE_HEIGHT), x_label, "ma")
        strip = Image.new("RGB", (_BOTTOM - _TOP, _LINE_HEIGHT), "white")
        middle = strip.width / 2, strip.height / 2
        ImageDraw.Draw(strip).text(middle, y_label, "black", self._font, "mm")
        self.image.paste(strip.rotate(90, expand=True), (0, _TOP))

    def draw_series(
        self, points: Sequence[_Point], label: str, color: str, is_marked: bool, place: int
    ) -> None:
        """Draw a line, which is pale unless it has markers, and its entry in the legend."""
        column, row = divmod(place, self._legend_rows)
        x, y = _WIDTH * (0.17 + 0.38 * column), _LEGEND_TOP + row * _LINE_HEIGHT
        self.write((x + 100, y), label, "lm")
        lines: list[list[_Point]] = [[(x, y), (x + 70, y)]]
        markers: list[_Point] = [(x + 35, y)]
        # A return that is not finite leaves a gap.
        for is_finite, run in itertools.groupby(points, lambda point: math.isfinite(point[1])):
            if is_finite:
                lines.append(list(map(self._locate, run)))
        ink = ImageColor.getrgb(color)
        if is_marked:
            markers += itertools.chain(*lines[1:])
        else:
            red, green, blue, *_ = (round(0.45 * part + 0.55 * 255) for part in ink)
            ink, markers = (red, green, blue), [line[0] for line in lines if len(line) == 1]
        for line in lines:
            self._pen.line(line, ink, 5)
        for left, top in ((x - _TICK, y - _TICK) for x, y in markers):
            self._pen.ellipse((left, top, left + 2 * _TICK, top + 2 * _TICK), ink)

    def _locate(self, point: _Point) -> _Point:
        x = self._x_axis.locate(point[0], self._left, _RIGHT)
        return x, self._y_axis.locate(point[1], _BOTTOM, _TOP)


def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return the font that Matplotlib ships, which has more letters than Pillow's own."""
    spec = importlib.util.find_spec("matplotlib")
    if spec and spec.origin:
        path = Path(spec.origin).with_name("mpl-data") / "fonts" / "ttf" / "DejaVuSans.ttf"
        if path.exists():
            return ImageFont.truetype(path, _FONT_SIZE)
    return ImageFont.load_default(_FONT_SIZE)
