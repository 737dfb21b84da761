"""Plot confidence intervals and curves, giving each method the same style in every figure."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import math
import re
import statistics
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarl.reporting.curves import Curve
from benchmarl.reporting.estimators import Estimate

# These are Paul Tol's "muted" scheme and black, which color-blind readers can distinguish.
COLORS = "#332288 #CC6677 #117733 #88CCEE #882255 #999933 #44AA99 #AA4499 #DDCC77 #000000".split()  # noqa: SIM905
PROFILE_LABEL = "Fraction of runs above this score"
BANDS = "confidence", "standard_error"
# These algorithms have the same color in every report.
_FIXED_COLOR_ORDER = ("mappo", "ippo", "qmix", "masac", "maddpg", "iql", "vdn", "isac", "iddpg")
_BASELINE_COLOR = "#555555"
# Markers and dashes tell the lines apart in grayscale. Dots are kept for single seeds.
_MARKERS = "os^DvPX<>*"
_LINE_STYLES = ("-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (2, 1)), (0, (6, 1, 1, 1, 1, 1)))
_CHARACTER_WIDTH = 0.58 / 72  # In inches for each point of the font's size, on average.
_MIN_PANEL_WIDTH = 1.6  # In inches.
_SHORTEST_REMAINDER = 0.05  # As a fraction of the x axis. A shorter one would only be clutter.
_RC_PARAMS = {
    "text.parse_math": False,  # Labels are the user's text, in which $ is just a character.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Conferences reject Type 3 fonts.
    "savefig.bbox": "standard",  # Cropping would change the width, and so the size of the text.
    "font.size": 10,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 5),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
}


class Size(NamedTuple):
    """The width of a figure in inches, and the size of its text in points."""

    width: float
    font_size: float

    def count_characters(self, inches: float) -> int:
        """Return about how many characters fit in a length."""
        return max(int(inches / self.font_size / _CHARACTER_WIDTH), 8)


SCREEN = Size(6.5, 10)


@dataclasses.dataclass(frozen=True)
class PaperFormat:
    """The measures of the paper that the figures are for, so that they need no scaling.

    Attributes:
        column_width: The width of one column, in inches.
        page_width: The width of both columns.
        font_size: The size of the text, in points.
        columns: The number of columns that every figure spans, or None to choose for each.
        bands: What the bands around a task's curves show, one of `BANDS`.
    """

    column_width: float = 3.25
    page_width: float = 6.75
    font_size: float = 8
    columns: int | None = None
    bands: str = "confidence"

    def choose_size(self, n_panels: int = 1) -> Size:
        """Return the size of a figure. By default, several panels span both columns."""
        is_wide = n_panels > 1 if self.columns is None else self.columns == 2
        return Size(self.page_width if is_wide else self.column_width, self.font_size)


class Panel(NamedTuple):
    """One set of axes, with a curve for each method."""

    title: str
    y_label: str
    curves: Mapping[str, Curve]


class Style(NamedTuple):
    """How one method is drawn. Reference results are faint: thin, dashed and in the background."""

    color: str
    marker: str
    line_style: Any
    is_faint: bool = False

    def to_line_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments for a Matplotlib line."""
        kwargs = {"color": self.color, "marker": self.marker, "linestyle": self.line_style}
        if self.is_faint:
            kwargs |= {"linestyle": "--", "linewidth": 0.7, "fillstyle": "none", "zorder": 1.5}
        return kwargs


def assign_styles(
    algorithms: Mapping[str, str],
    references: Collection[str] = (),
    colors: Mapping[str, str] | None = None,
    baseline: str | None = None,
) -> dict[str, Style]:
    """Return a style for each method.

    An algorithm's first method and its reference result get that algorithm's fixed color.

    Args:
        algorithms: The name of each method's algorithm.
        references: The methods that are reference results.
        colors: The colors that the user chose for some methods.
        baseline: The method that is gray, unless it has a color of the user's.
    """
    indices: dict[str, int] = {}
    for method, algorithm in sorted(algorithms.items(), key=lambda item: item[0] in references):
        if algorithm in _FIXED_COLOR_ORDER:
            index = _FIXED_COLOR_ORDER.index(algorithm)
            if method in references or index not in indices.values():
                indices[method] = index
    unused = (index for index in itertools.count() if index not in indices.values())
    indices |= {method: next(unused) for method in algorithms if method not in indices}
    styles = {
        method: Style(COLORS[i % 10], _MARKERS[(i + i // 10) % 10], _LINE_STYLES[i % 5])
        for method, i in indices.items()
    }
    chosen = {**({baseline: _BASELINE_COLOR} if baseline else {}), **(colors or {})}
    styles |= {m: style._replace(color=chosen[m]) for m, style in styles.items() if m in chosen}
    return styles | {method: styles[method]._replace(is_faint=True) for method in references}


@contextlib.contextmanager
def _use_report_style() -> Iterator[None]:
    with rc_context(_RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        # A name that the font cannot show is still readable in the page's tables.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@_use_report_style()
def encode(figure: Figure) -> dict[str, bytes]:
    """Return the figure as a PNG file and a PDF file, by suffix."""
    files, dpi = {}, 260 if figure.get_figwidth() < 4.5 else 180
    for suffix, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        figure.savefig(file := io.BytesIO(), format=suffix, dpi=dpi, metadata=metadata)
        figure.set_layout_engine("none")  # A second layout would take as long as the drawing.
        files[suffix] = file.getvalue()
    return files


def _use_size(size: Size) -> contextlib.AbstractContextManager[None]:
    """Scale the text and the lines. Tick labels and legends are one point smaller than the rest."""
    small, scale = size.font_size - 1, size.font_size / 10
    params: dict[Any, Any] = {
        "font.size": size.font_size,
        "axes.titlesize": size.font_size,
        "axes.labelsize": size.font_size,
        "figure.labelsize": size.font_size,
        "legend.fontsize": small,
        "axes.titlepad": 5 * scale,
        "axes.labelpad": 3 * scale,
        "lines.linewidth": 1.5 * scale,
        "lines.markersize": 4.5 * scale,
        "lines.markeredgewidth": 0.6 * scale,
        "axes.linewidth": 0.7 * scale,
        "grid.linewidth": 0.6 * scale,
    }
    for tick in ("xtick", "ytick"):
        params |= {f"{tick}.labelsize": small, f"{tick}.major.width": 0.7 * scale}
        params |= {f"{tick}.major.size": 3 * scale, f"{tick}.major.pad": 2.5 * scale}
    return rc_context(params)


def _choose_grid(n_panels: int, width: float) -> tuple[int, int]:
    """Return the numbers of rows and columns that fit, with the fewest empty places."""
    n_rows = math.ceil(n_panels / max(int(width / _MIN_PANEL_WIDTH), 1))
    return n_rows, math.ceil(n_panels / n_rows)


def _wrap(text: str, n_characters: int) -> str:
    """Break a text into lines between words. A long word breaks after a slash or an underscore."""
    lines = [""]
    for word in re.findall(r"\S+\s*", text):
        is_long = len(word.rstrip()) > n_characters
        for piece in re.findall(rf"[^/_=]{{0,{n_characters - 1}}}.", word) if is_long else [word]:
            if lines[-1] and len((lines[-1] + piece).rstrip()) > n_characters:
                lines.append("")
            lines[-1] += piece
    return "\n".join(line.strip() for line in lines)


@_use_report_style()
def plot_intervals(
    panels: Mapping[str, Mapping[str, Estimate]],
    styles: Mapping[str, Style],
    x_label: str,
    *,
    reference: float | None = None,
    size: Size = SCREEN,
) -> Figure:
    """Plot estimates as horizontal bars, in a grid of panels.

    Args:
        panels: The estimates by panel title and row label. All panels have the same rows.
        styles: The style of each row.
        x_label: The label under all panels.
        reference: The position of a vertical reference line, if there is to be one.
        size: The figure's width and font size.
    """
    rows = list(next(iter(panels.values())))
    labels = [_wrap(row, size.count_characters(min(size.width / 2, 2.2))) for row in rows]
    lines = [line for label in labels for line in label.split("\n")]
    label_width = max(map(len, lines), default=0) * size.font_size * _CHARACTER_WIDTH
    n_rows, n_columns = _choose_grid(len(panels), (size.width - label_width) * 1.3)
    title_room = size.count_characters((size.width - label_width) / n_columns)
    lines_per_label = max(label.count("\n") for label in labels) + 1
    lines_per_panel = len(rows) * (0.7 + 1.1 * lines_per_label) + (4.5 if any(panels) else 2.5)
    x_label = _wrap(x_label, size.count_characters(size.width))
    height = (lines_per_panel * n_rows + 2 + 1.2 * x_label.count("\n")) * size.font_size / 72
    with _use_size(size):
        figure = Figure(figsize=(size.width, height), layout="constrained")
        grid = figure.subplots(n_rows, n_columns, sharey=True, squeeze=False)
        for axes, (title, estimates) in zip(grid.flat, panels.items(), strict=False):
            for y, row in enumerate(rows):
                (value, low, high), style = estimates[row], styles[row]
                axes.barh(y, high - low, 0.6, low, color=style.color, alpha=0.45)
                axes.plot(value, y, style.marker, color=style.color, markeredgecolor="k")
            if reference is not None:
                axes.axvline(reference, color="gray", linewidth=0.8)
            axes.use_sticky_edges = False
            axes.set(title=_wrap(title, title_room), ylim=(len(rows) - 0.4, -0.6))
            axes.set_yticks(range(len(rows)), labels)
            axes.locator_params(axis="x", nbins=3 if n_columns > 1 else 5)
            axes.grid(axis="x")
        for axes in grid.flat[len(panels) :]:
            axes.remove()
        figure.supxlabel(x_label)
    return figure


def plot_curves(
    panels: Mapping[str, Mapping[str, Curve]],
    styles: Mapping[str, Style],
    x_label: str,
    title: str = "",
) -> Figure:
    """Plot curves for the screen, from the curves by each panel's y label and by method."""
    return plot_panels([Panel(title, *item) for item in panels.items()], styles, x_label, SCREEN)


@_use_report_style()
def plot_panels(
    panels: Sequence[Panel], styles: Mapping[str, Style], x_label: str, size: Size
) -> Figure:
    """Plot curves with confidence bands in a grid, under one legend in the order of `styles`."""
    methods = [method for method in styles if any(method in panel.curves for panel in panels)]
    n_rows, n_columns = _choose_grid(len(panels), size.width if len(panels) > 3 else size.width - 1)
    panel_width = size.width / n_columns
    panel_height = min(max(0.62 * panel_width, 1.45), 3.2)
    labels, legend_columns, legend_height = _plan_legend(methods, size)
    height = panel_height * n_rows + legend_height + 2 * size.font_size / 72
    has_one_y_label = len({panel.y_label for panel in panels}) == 1
    with _use_size(size):
        figure = Figure(figsize=(size.width, height), layout="constrained")
        for i, panel in enumerate(panels):
            axes = figure.add_subplot(n_rows, n_columns, i + 1)
            _draw_curves(axes, panel.curves, {method: styles[method] for method in methods})
            axes.set_title(_wrap(panel.title, size.count_characters(panel_width - 0.3)))
            if i % n_columns == 0 or not has_one_y_label:
                axes.set_ylabel(_wrap(panel.y_label, size.count_characters(panel_height)))
            if i + n_columns >= len(panels):
                axes.set_xlabel(x_label)
            axes.locator_params("x", nbins=4 if panel_width < 2.5 else 7, steps=[1, 2, 5, 10])
            axes.locator_params("y", nbins=5 if panel_height < 2 else 7, steps=[1, 2, 2.5, 5, 10])
        _add_legend(figure, [styles[method] for method in methods], labels, legend_columns)
    return figure


@_use_report_style()
def plot_radar(
    points: Mapping[str, Mapping[str, tuple[float | None, bool]]],
    styles: Mapping[str, Style],
    size: Size = SCREEN,
) -> Figure:
    """Plot scores from 0 to 1 on one spoke each.

    Args:
        points: By method and spoke, a score and whether it is complete. An incomplete one gets a
            hollow marker, and None leaves a gap.
        styles: The style of each method.
        size: The figure's width and font size.
    """
    spokes = list(next(iter(points.values())))
    angles = np.linspace(0, 2 * np.pi, len(spokes), endpoint=False)
    labels, legend_columns, legend_height = _plan_legend(list(points), size)
    with _use_size(size):
        figure = Figure((size.width, 0.8 * size.width + legend_height), layout="constrained")
        axes = figure.add_subplot(polar=True, theta_offset=np.pi / 2, theta_direction=-1)
        for method, scores in points.items():
            style = styles[method].to_line_kwargs()
            style.update(clip_on=False, zorder=3)
            values = np.array([value for value, _ in scores.values()], dtype=float)
            is_complete = np.array([flag for _, flag in scores.values()])
            axes.plot([*angles, angles[0]], [*values, values[0]], **style, markerfacecolor="white")
            style["linestyle"] = "none"
            axes.plot(angles[is_complete], values[is_complete], **style)
        axes.set_ylim(0, 1)
        axes.set_yticks([0.25, 0.5, 0.75, 1], ["", "0.5", "", "1"])
        axes.set_xticks(angles, [_label_spoke(name, points.values()) for name in spokes])
        for label, side in zip(axes.get_xticklabels(), np.sin(angles).round(3), strict=True):
            label.set_horizontalalignment("left" if side > 0 else "right" if side < 0 else "center")
        axes.tick_params("x", pad=0)
        _add_legend(figure, [styles[method] for method in points], labels, legend_columns)
    return figure


def _label_spoke(name: str, methods: Collection[Mapping[str, tuple[float | None, bool]]]) -> str:
    label = name.replace(" ", "\n")
    if all(scores[name][0] is None for scores in methods):
        return f"{label}\n(not run)"
    return label if all(scores[name][1] for scores in methods) else f"{label}\n(incomplete)"


def _add_legend(figure: Figure, styles: Sequence[Style], labels: list[str], n_columns: int) -> None:
    handles = [Line2D([], [], **style.to_line_kwargs()) for style in styles]
    legend = figure.legend(
        handles,
        ["-"] * len(labels),  # Matplotlib would drop a label that begins with an underscore.
        loc="outside upper center",
        ncols=n_columns,
        frameon=False,
        handlelength=3.2,
        handletextpad=0.5,
        columnspacing=1.3,
        labelspacing=0.3,
        borderpad=0,
        borderaxespad=0.3,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _plan_legend(methods: Sequence[str], size: Size) -> tuple[list[str], int, float]:
    """Return the wrapped labels, the number of columns that fit, and the height in inches."""
    room, handle = Size(size.width, size.font_size - 1).count_characters(size.width), 9
    labels = [_wrap(method, max(room - handle, 8)) for method in methods]
    for n_rows in range(1, len(labels) + 1):
        n_columns = math.ceil(len(labels) / n_rows)
        columns = np.array_split(np.array(labels, dtype=object), n_columns)
        # Capitals, of which many algorithms' names consist, are wider than the average.
        widths = [max(len(x) + sum(map(str.isupper, x)) / 4 for x in column) for column in columns]
        if sum(widths) + handle * n_columns <= room:
            break
    n_lines = max(sum(label.count("\n") + 1 for label in column) for column in columns)
    return labels, n_columns, n_lines * 1.3 * size.font_size / 72


def _draw_curves(axes: Axes, curves: Mapping[str, Curve], styles: Mapping[str, Style]) -> None:
    end = max(
        (series[0][-1] for curve in curves.values() for series in curve.remainders), default=0
    )
    for number, (method, style) in enumerate(styles.items()):
        if method not in curves:
            continue
        x, y, remainders, _ = curves[method]
        # The methods' markers take turns, so that equal curves do not hide each other.
        spacing = max(len(x) // 5, 1)
        markers = (number * spacing // len(styles), spacing)
        axes.plot(x, y.value, **style.to_line_kwargs(), markevery=markers)
        if np.isfinite(y.low).any():
            alpha = 0.06 if style.is_faint else 0.16 if len(curves) < 4 else 0.11
            axes.fill_between(x, y.low, y.high, color=style.color, alpha=alpha, linewidth=0)
        for series in remainders:
            if not len(x) or np.ptp(series[0]) > _SHORTEST_REMAINDER * end:
                axes.plot(*series, ":", color=style.color, lw=0.8, marker=".", markevery=[-1])
    _limit_y_range(axes, curves.values())
    axes.margins(x=0.02)
    axes.grid()
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def _limit_y_range(axes: Axes, curves: Collection[Curve]) -> None:
    """Crop the y axis near the lines. A band over two seeds can be tall enough to flatten them.

    A band of the usual height stays whole, or else it would look like the background.
    """
    values = np.concatenate([[], *(np.asarray(line.get_ydata()) for line in axes.lines)])
    heights = [h for curve in curves for h in curve.y.high - curve.y.value if np.isfinite(h)]
    usual = 1.3 * statistics.median_low(heights or [0])
    if values.size and (margin := max(np.ptp(values) / 2, usual)) > 0:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, values.min() - margin), min(high, values.max() + margin))
