"""Plot confidence intervals and curves, giving each method the same style in every figure."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Collection, Iterator, Mapping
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
# These algorithms have the same color in every report.
_FIXED_COLOR_ORDER = ("mappo", "ippo", "qmix", "masac", "maddpg", "iql", "vdn", "isac", "iddpg")
_MARKERS, _LINE_STYLES = "os^DvPX<>*", ("-", "--", "-.")
_RC_PARAMS = {
    "text.parse_math": False,  # Labels are the user's text, in which $ is just a character.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Conferences reject Type 3 fonts.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
}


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
            kwargs |= {"linestyle": "--", "linewidth": 1, "fillstyle": "none", "zorder": 1.5}
        return kwargs


def assign_styles(
    algorithms: Mapping[str, str], references: Collection[str] = ()
) -> dict[str, Style]:
    """Return a style for each method.

    An algorithm's first method and its reference result get that algorithm's fixed color.

    Args:
        algorithms: The name of each method's algorithm.
        references: The methods that are reference results.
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
        method: Style(COLORS[i % 10], _MARKERS[(i + i // 10) % 10], _LINE_STYLES[i // 10 % 3])
        for method, i in indices.items()
    }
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
    files = {}
    for suffix, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        figure.savefig(file := io.BytesIO(), format=suffix, dpi=130, metadata=metadata)
        figure.set_layout_engine("none")  # A second layout would take as long as the drawing.
        files[suffix] = file.getvalue()
    return files


@_use_report_style()
def plot_intervals(
    panels: Mapping[str, Mapping[str, Estimate]],
    styles: Mapping[str, Style],
    x_label: str,
    *,
    reference: float | None = None,
) -> Figure:
    """Plot estimates as horizontal bars, in two columns of panels.

    Args:
        panels: The estimates by panel title and row label. All panels have the same rows.
        styles: The style of each row.
        x_label: The label under all panels.
        reference: The position of a vertical reference line, if there is to be one.
    """
    rows = list(next(iter(panels.values())))
    labels = [textwrap.fill(row, 34) for row in rows]
    lines_per_label = max(label.count("\n") for label in labels) + 1
    n_columns = min(len(panels), 2)
    n_rows = math.ceil(len(panels) / n_columns)
    height = (len(rows) * (0.12 + 0.16 * lines_per_label) + 0.7) * n_rows + 0.3
    figure = Figure(figsize=(7, height), layout="constrained")
    grid = figure.subplots(n_rows, n_columns, sharey=True, squeeze=False)
    for axes, (title, estimates) in zip(grid.flat, panels.items(), strict=False):
        for y, (row, (value, low, high)) in enumerate(estimates.items()):
            axes.barh(y, high - low, 0.6, low, color=styles[row].color, alpha=0.45)
            axes.plot(value, y, styles[row].marker, color=styles[row].color, markeredgecolor="k")
        if reference is not None:
            axes.axvline(reference, color="gray", linewidth=1)
        axes.use_sticky_edges = False
        axes.set(title=title, ylim=(len(rows) - 0.4, -0.6))
        axes.set_yticks(range(len(rows)), labels)
        axes.grid(axis="x")
    figure.supxlabel(x_label, fontsize="medium")
    return figure


@_use_report_style()
def plot_curves(
    panels: Mapping[str, Mapping[str, Curve]],
    styles: Mapping[str, Style],
    x_label: str,
    title: str = "",
) -> Figure:
    """Plot curves with confidence bands, in panels that are stacked vertically.

    Args:
        panels: The curves by the panel's y label and by method.
        styles: The style of each method.
        x_label: The label of the shared x axis.
        title: The title above the first panel.
    """
    methods = list(dict.fromkeys(method for curves in panels.values() for method in curves))
    labels = [textwrap.fill(method, 64) for method in methods]
    legend_columns = min(max(64 // (max(map(len, labels)) + 7), 1), len(labels))
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / legend_columns)
    height = 2.7 * len(panels) + 0.7 + 0.22 * legend_lines
    figure = Figure(figsize=(6, height), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (y_label, curves) in zip(grid, panels.items(), strict=True):
        for method, (x, y, remainders) in curves.items():
            style, marker_spacing = styles[method], max(len(x) // 8, 1)
            color, alpha = style.color, 0.06 if style.is_faint else 0.16
            axes.plot(x, y.value, **style.to_line_kwargs(), markevery=marker_spacing, markersize=4)
            if np.isfinite(y.low).any():
                axes.fill_between(x, y.low, y.high, color=color, alpha=alpha, linewidth=0)
            for series in remainders:
                axes.plot(*series, ":", color=color, linewidth=1, marker=".", markevery=[-1])
        _limit_y_range(axes)
        axes.set_ylabel(textwrap.fill(y_label, 32))
        axes.grid()
    grid[0].set_title(textwrap.fill(title, 60))
    grid[-1].set_xlabel(x_label)
    if grid[-1].get_xlim()[1] >= 10_000:
        grid[-1].xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    handles = [Line2D([], [], **styles[method].to_line_kwargs()) for method in methods]
    figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def _limit_y_range(axes: Axes) -> None:
    """Crop the y axis near the lines. A band over two seeds can be tall enough to flatten them."""
    values = np.concatenate([[], *(np.asarray(line.get_ydata()) for line in axes.lines)])
    if values.size and (margin := np.ptp(values) / 2) > 0:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, values.min() - margin), min(high, values.max() + margin))
