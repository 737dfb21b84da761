"""Write a run's page of diagnostics: its findings, and a chart of each value against frames.

The page is one file without scripts. Its charts are SVG from a template, which takes milliseconds,
where Matplotlib would take seconds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jinja2

from benchmarl.main_metric import RETURN, SUMMED_RETURN, spell_out
from benchmarl.monitoring.plots import COLORS, Axis, History
from benchmarl.storage.status_files import Finding

Points = Sequence[tuple[int, float]]

# The edges of a chart's plotting area, in the units of the template's viewBox.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 350, 8, 158
_MAX_POINTS = 500
_MAX_MARKED_POINTS = 30
_MIN_RATIO_FOR_LOG_SCALE = 100
_VITAL_SIGNS = ("kl_approx", "entropy", "explained_variance")


class Line(NamedTuple):
    """One series of a chart, with its points in the chart's coordinates."""

    label: str
    color: str
    points: str
    is_marked: bool
    last: float


class Chart(NamedTuple):
    """A chart, ready for the template. Ticks and marks are given by their coordinates."""

    title: str
    lines: list[Line]
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    is_logarithmic: bool
    marks: list[float]  # Where the findings were made.


def render_diagnostics(
    *,
    title: str,
    state: str,
    frames: int,
    groups: Iterable[str],
    findings: Sequence[Finding],
    unchecked: Sequence[str],
    history: History,
    traces: Mapping[str, Points],
) -> str:
    """Return the page's HTML.

    Args:
        title: The run's algorithm, task and seed.
        state: A sentence on how far the run has come, or on how it ended.
        frames: The frame count, up to which the charts reach.
        groups: The groups that have a learner.
        findings: What the health checks have found.
        unchecked: The checks that are switched off.
        history: The learning curves.
        traces: The other logged values, by name.
    """
    x_axis = Axis.around([0, max(frames, 1)], min_step=1)
    marks = [round(x_axis.locate(each.frames, _LEFT, _RIGHT), 1) for each in findings]
    sections = {
        heading: charts
        for heading, series in _sort_into_sections(groups, history, traces).items()
        if (charts := [c for n in series if (c := _make_chart(n, series[n], x_axis, marks))])
    }
    return _load_template().render(
        title=title,
        state=state,
        findings=findings,
        unchecked=unchecked,
        sections=sections,
        left=_LEFT,
        right=_RIGHT,
        top=_TOP,
        bottom=_BOTTOM,
    )


def _sort_into_sections(
    groups: Iterable[str], history: History, traces: Mapping[str, Points]
) -> dict[str, dict[str, dict[str, Points]]]:
    """Return the points by the section's heading, the chart's title and the line's label."""
    returns: dict[str, dict[str, Points]] = {}
    for source, curves in history.items():
        for name, points in curves.items():
            if not source.endswith("_scores"):
                returns.setdefault(f"return of {name}", {})[source] = points
            elif name not in (RETURN, SUMMED_RETURN):  # These follow from the groups' returns.
                returns.setdefault(spell_out(name), {})[source.removesuffix("_scores")] = points
    sections, rest = {"Returns": returns}, dict(traces)
    for group in groups:
        prefix = f"train/{group}/"
        names = [name.removeprefix(prefix) for name in rest if name.startswith(prefix)]
        sections[f"Training of {group}"] = {
            name: {"": rest.pop(prefix + name)} for name in sorted(names, key=_rank)
        }
    rewards = {s: rest.pop(f"collection/reward/reward_{s}", []) for s in ("mean", "min", "max")}
    names = sorted(name for name in rest if name.startswith(("collection/", "eval/")))
    episodes = {name: {"": rest.pop(name)} for name in names}
    return sections | {
        "Your values": {name: {"": points} for name, points in sorted(rest.items())},
        "Episodes": {"reward of one step": rewards, **episodes},
    }


def _rank(name: str) -> tuple[bool, ...]:
    """Order a group's values: its vital signs, its losses, its gradient norms, and the others."""
    return name not in _VITAL_SIGNS, not name.startswith("loss"), not name.startswith("grad_norm")


def _make_chart(
    title: str, series: Mapping[str, Points], x_axis: Axis, marks: list[float]
) -> Chart | None:
    """Lay out the chart of some lines, or return None if they have no finite point."""
    series = {label: thin for label, points in series.items() if (thin := _thin(points))}
    values = [value for points in series.values() for _, value in points]
    if not values:
        return None
    is_logarithmic = title.startswith(("loss", "grad_norm", "kl")) and min(values) > 0
    is_logarithmic &= max(values) > _MIN_RATIO_FOR_LOG_SCALE * min(values)
    scale = math.log10 if is_logarithmic else float
    y_axis = Axis.around([*map(scale, values)], min_step=int(is_logarithmic))
    lines = []
    for number, (label, points) in enumerate(series.items()):
        coordinates = " ".join(
            f"{x_axis.locate(x, _LEFT, _RIGHT):.1f},{y_axis.locate(scale(y), _BOTTOM, _TOP):.1f}"
            for x, y in points
        )
        is_marked = len(points) <= _MAX_MARKED_POINTS
        lines.append(Line(label, COLORS[number], coordinates, is_marked, points[-1][1]))
    x_ticks = {round(x_axis.locate(x, _LEFT, _RIGHT), 1): _shorten(x) for x in x_axis.ticks}
    y_ticks = {
        round(y_axis.locate(y, _BOTTOM, _TOP), 1): f"1e{y:.0f}" if is_logarithmic else f"{y:.6g}"
        for y in y_axis.ticks
    }
    return Chart(title, lines, x_ticks, y_ticks, is_logarithmic, marks)


def _thin(points: Points) -> Points:
    """Return at most `_MAX_POINTS` evenly spaced points that can be drawn, including the last."""
    stride = math.ceil(len(points) / _MAX_POINTS) or 1
    # An axis can span neither more nor less than a float can hold.
    return [(x, y * (abs(y) > 1e-100)) for x, y in points[::-stride][::-1] if abs(y) < 1e100]


def _shorten(frames: float) -> str:
    unit, letter = (1e6, "M") if frames >= 1e6 else (1e3, "k") if frames >= 1e3 else (1, "")
    return f"{frames / unit:g}{letter}"


@functools.cache
def _load_template() -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("benchmarl.monitoring", "", encoding="utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template("diagnostics.html")
