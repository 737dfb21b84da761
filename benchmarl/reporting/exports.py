"""Build the CSV tables, LaTeX tables and figures of an analysis."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarl.main_metric import spell_out
from benchmarl.reporting import figures, tables
from benchmarl.reporting.analysis import Analysis
from benchmarl.reporting.costs import Column, tabulate_costs
from benchmarl.reporting.curves import Curve
from benchmarl.reporting.estimators import AGGREGATES, Estimate
from benchmarl.reporting.figures import Panel
from benchmarl.reporting.logged_metrics import MAX_POINTS
from benchmarl.reporting.report_warnings import natural_sort_key
from benchmarl.reporting.run_selection import describe_accepted_changes
from benchmarl.reporting.sources import Run

_AXES = {"frames": "frames", "seconds": "wall time"}
_MAX_PANELS = 24  # More would not fit on a page.
_MAX_PAIRS_DRAWN = 21
# Users' scripts read these files, so the method's column keeps the name "entry", and the
# aggregates' metric keeps the spelling "normalised".
_SUMMARY_COLUMNS = (
    "entry task metric statistic score low high runs seeds "
    "final_score final_low final_high collapsed"
)
_RUNS_COLUMNS = (
    "entry task seed counted state frames seconds metric score file "
    "final_score collapsed accepted_changes sick tuning"
)


class Drawing(NamedTuple):
    """A rendered figure.

    Attributes:
        name: The file name, without its suffix.
        caption: The caption on the HTML page.
        task: The task that it shows, or None if it covers all ranked tasks.
        files: The encoded figure by suffix, "png" and "pdf".
        width: The width in inches.
        is_repeat: Whether another file shows the same, so that the page leaves this one out.
    """

    name: str
    caption: str
    task: str | None
    files: dict[str, bytes]
    width: float = 0
    is_repeat: bool = False


class Plot(NamedTuple):
    """A logged metric with its axis label, and its curves by task and group, and by method."""

    metric: str
    label: str
    curves: Mapping[tuple[str, str], Mapping[str, Curve]]


@dataclasses.dataclass
class FigureOptions:
    """How to draw a report's figures, and which logged metrics to add."""

    styles: Mapping[str, figures.Style]
    paper: figures.PaperFormat
    plots: Sequence[Plot]


def format_summary_csv(analysis: Analysis) -> str:
    """Return `summary.csv`. It has no times or paths, so a repeated sweep gives the same file."""
    final = analysis.final
    rows: list[Sequence[object]] = [_SUMMARY_COLUMNS.split()]
    collapsed = collections.Counter((each.method, each.task) for each in analysis.collapses)
    for method, aggregates in analysis.ranking.items():
        n_runs = sum(len(analysis.cells[method, task]) for task in analysis.ranked_tasks)
        n_collapsed = sum(collapsed[method, task] for task in analysis.ranked_tasks)
        metric = f"normalised {_name_ranked_metric(analysis)}"
        for name, estimate in aggregates.items():
            statistic = name.lower().replace(" ", "_")
            row = method, "all", metric, statistic, *map(float, estimate), n_runs, ""
            rows.append((*row, *map(float, final.ranking[method][name]), n_collapsed))
    for (method, task), runs in analysis.cells.items():
        for metric in analysis.metrics_by_task[task]:
            score, final_score = (
                map(float, each.estimate_on_task(method, task, metric) or ())
                for each in (analysis, final)
            )
            seeds = " ".join(run.seed for run in runs)
            row = method, task, metric, "mean", *score, len(runs), seeds
            rows.append((*row, *final_score, collapsed[method, task]))
    return tables.format_csv(rows)


def format_runs_csv(analysis: Analysis, all_runs: Sequence[Run]) -> str:
    """Return `runs.csv`, which also lists the runs that were not counted."""
    rows: list[Sequence[object]] = [_RUNS_COLUMNS.split()]
    counted = set(analysis.runs)
    collapsed = {(each.method, each.task, each.seed) for each in analysis.collapses}
    for run in all_runs:
        key, is_counted = (run.method, run.task_variant, run.seed), run in counted
        for metric in analysis.metrics_by_task.get(
            run.task_variant, [analysis.options.metric or run.main_metric]
        ):
            score, final_score = (
                each.get_score(run, metric) if is_counted else ""
                for each in (analysis, analysis.final)
            )
            row = *key, is_counted, run.state, run.frames, run.seconds, metric, score, str(run.path)
            has_collapsed = is_counted and key in collapsed
            checks = " ".join(dict.fromkeys(each.check for each in run.status.findings))
            history = describe_accepted_changes(run), checks, str(run.tuning)
            rows.append((*row, final_score, has_collapsed, *history))
    return tables.format_csv(rows)


def tabulate_ranking(analysis: Analysis) -> dict[str, Column]:
    """Return the columns of the ranking, each by method. One task has its raw means instead."""
    columns: dict[str, Column] = {}
    if analysis.only_task is None:
        for name in AGGREGATES:
            columns[name] = {method: each[name] for method, each in analysis.ranking.items()}
    else:
        title = f"Mean {spell_out(analysis.task_metrics[analysis.only_task])}"
        columns[title] = {method: analysis.estimate_overall(method) for method in analysis.ranking}
    columns |= tabulate_costs(analysis)
    if analysis.final is not analysis:
        title = "Final IQM" if analysis.only_task is None else "Final mean"
        columns[title] = {m: analysis.final.estimate_overall(m) for m in analysis.ranking}
    return columns


def format_latex_tables(analysis: Analysis, remarks: Sequence[str]) -> dict[str, str]:
    """Return the LaTeX files by name. `remarks` become comments, to help write the caption."""
    columns = tabulate_ranking(analysis)
    task_header = ["Task", "Metric", "Algorithm", "Mean"]
    finals = []
    if analysis.final is not analysis:
        finals.append(analysis.final)
        task_header.append("Final mean")
    ranking_rows: list[Any] = [
        (method, *(column[method] for column in columns.values())) for method in analysis.presented
    ]
    task_rows = [
        (
            task,
            metric,
            method,
            *(a.estimate_on_task(method, task, metric) for a in (analysis, *finals)),
        )
        for task in analysis.tasks
        for metric in analysis.metrics_by_task[task]
        for method in analysis.methods
        if (method, task) in analysis.cells
    ]
    scale = f"Scores are normalized so that 1 is best, on {'; '.join(analysis.ranked_tasks)}."
    if analysis.only_task is not None:
        scale = f"Scores are those on {analysis.only_task}, and are not normalized."
    summary = tables.format_latex_table(["Algorithm", *columns], ranking_rows)
    tasks = tables.format_latex_table(task_header, task_rows, n_text_columns=3)
    return {
        "summary.tex": tables.format_latex_file([scale, *remarks], summary),
        "tasks.tex": tables.format_latex_file(remarks, tasks),
    }


def draw_figures(analysis: Analysis, options: FigureOptions) -> Iterator[Drawing]:
    """Yield the figures over all tasks, each task's learning curves, and the logged metrics."""
    labels = [analysis.arrangement.task_labels.get(task, task) for task in analysis.tasks]
    by_task = {
        (task, axis): drawing
        for task, name in zip(analysis.tasks, _name_files(labels), strict=True)
        for axis in _AXES
        if (drawing := _draw_task_curves(analysis, options, task, axis, name))
    }

    def repeat(name: str, task: str, axis: str) -> list[Drawing]:
        """Return a task's figure under the name that it would have among more tasks."""
        found = by_task.get((task, axis))
        return [found._replace(name=f"{name}_{axis}", is_repeat=True)] if found else []

    if analysis.ranking:
        yield _draw_aggregates(analysis, options)
        if analysis.comparisons:
            yield _draw_comparisons(analysis, options)
        yield _draw_profiles(analysis, options)
    for axis in _AXES:
        if analysis.only_task is None:
            yield from _draw_overall_curves(analysis, options, axis)
        else:
            yield from repeat("overall", analysis.only_task, axis)
    for axis in _AXES:
        if len(analysis.tasks) > 1:
            yield from _draw_all_tasks(analysis, options, axis)
        else:
            yield from repeat("tasks", analysis.tasks[0], axis)
    yield from by_task.values()
    names = _name_files([plot.metric for plot in options.plots])
    for plot, name in zip(options.plots, names, strict=True):
        yield from _draw_plot(analysis, options, plot, name)


def _name_files(labels: Sequence[str]) -> list[str]:
    """Return a distinct file name for each label, which does not depend on their order."""
    names: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    for label in sorted(labels, key=natural_sort_key):
        name = re.sub(r"[^a-z0-9]+", "_", label.lower())[:80].strip("_")
        counts[name] += 1
        names[label] = name if counts[name] == 1 else f"{name}-{counts[name]}"
    return [names[label] for label in labels]


def _finish(figure: Figure, name: str, caption: str, task: str | None = None) -> Drawing:
    return Drawing(name, caption, task, figures.encode(figure), figure.get_figwidth())


def _draw_aggregates(analysis: Analysis, options: FigureOptions) -> Drawing:
    methods, final = analysis.presented, analysis.final
    if analysis.only_task is None:
        panels = {name: {m: analysis.ranking[m][name] for m in methods} for name in AGGREGATES}
        if final is not analysis:
            for name in ("IQM", "Mean"):
                panels[f"Final {name.replace('Mean', 'mean')}"] = {
                    method: final.ranking[method][name] for method in methods
                }
        x_label = f"Normalized {spell_out(_name_ranked_metric(analysis))}"
        caption = "Scores over all ranked tasks."
    else:
        panels = {analysis.only_task: {m: analysis.estimate_overall(m) for m in methods}}
        x_label = _title(analysis.task_metrics[analysis.only_task])
        caption = f"The mean over seeds of each run's {analysis.scored_policy}."
    size = options.paper.choose_size(len(panels))
    figure = figures.plot_intervals(panels, options.styles, x_label, size=size)
    return _finish(figure, "aggregates", caption)


def _draw_comparisons(analysis: Analysis, options: FigureOptions) -> Drawing:
    pairs, baseline = analysis.comparisons, analysis.arrangement.baseline
    against = {pair.ahead: pair.probability for pair in pairs if pair.behind == baseline}
    for pair in (pair for pair in pairs if pair.ahead == baseline):
        value, low, high = pair.probability
        against[pair.behind] = Estimate(1 - value, 1 - high, 1 - low)
    if against:
        caption = f"The probability that a run of the method beats a run of {baseline}."
        x_label = f"Probability of improvement over {baseline}"
        rows = {method: against[method] for method in analysis.presented if method in against}
        styles = options.styles
    else:
        caption = "The probability that a run of the first method beats a run of the second."
        x_label = "Probability of improvement"
        if len(pairs) > _MAX_PAIRS_DRAWN:
            leader = next(iter(analysis.ranking))
            pairs = [pair for pair in pairs if leader in (pair.ahead, pair.behind)]
            is_tied = list(analysis.ranks.values()).count(1) > 1
            which = f"{leader}, which is tied for first," if is_tied else "the top-ranked method"
            caption += f" Only the pairs with {which} are drawn."
        named = {f"{pair.ahead} over {pair.behind}": pair for pair in pairs}
        rows = {row: pair.probability for row, pair in named.items()}
        styles = {row: options.styles[pair.ahead] for row, pair in named.items()}
    size = options.paper.choose_size()
    figure = figures.plot_intervals({"": rows}, styles, x_label, reference=0.5, size=size)
    return _finish(figure, "improvement", caption)


def _draw_profiles(analysis: Analysis, options: FigureOptions) -> Drawing:
    x_label, y_label = (
        f"Normalized {spell_out(_name_ranked_metric(analysis))}",
        figures.PROFILE_LABEL,
    )
    if analysis.only_task is not None:
        x_label = _title(analysis.task_metrics[analysis.only_task])
        if analysis.options.lower_is_better:
            y_label = y_label.replace("above", "below")
    panels = [Panel("", y_label, analysis.compute_profiles())]
    figure = figures.plot_panels(panels, options.styles, x_label, options.paper.choose_size())
    return _finish(figure, "profiles", "Performance profiles.")


def _draw_overall_curves(
    analysis: Analysis, options: FigureOptions, axis: str
) -> Iterator[Drawing]:
    if curves := analysis.compute_overall_curves(axis):
        y_label = f"IQM of normalized {spell_out(_name_ranked_metric(analysis))}"
        figure = _plot_against(
            axis, [Panel("", y_label, curves)], options, options.paper.choose_size()
        )
        remark = _describe_gaps(analysis, list(analysis.ranking), [curves], axis)
        caption = f"All ranked tasks against {_AXES[axis]}, as far as all runs reach.{remark}"
        yield _finish(figure, f"overall_{axis}", caption)


def _make_task_panels(
    analysis: Analysis, task: str, metrics: Sequence[str], axis: str
) -> list[Panel]:
    panels = (Panel(task, _title(m), analysis.compute_task_curves(task, m, axis)) for m in metrics)
    return [panel for panel in panels if panel.curves]


def _draw_task_curves(
    analysis: Analysis, options: FigureOptions, task: str, axis: str, name: str
) -> Drawing | None:
    panels = _make_task_panels(analysis, task, analysis.metrics_by_task[task], axis)
    if not panels:
        return None
    figure = _plot_against(axis, panels, options, options.paper.choose_size())
    methods = [method for method in analysis.methods if (method, task) in analysis.cells]
    remark = _describe_gaps(analysis, methods, [panel.curves for panel in panels], axis)
    return _finish(figure, f"task_{name}_{axis}", f"{task} against {_AXES[axis]}.{remark}", task)


def _draw_all_tasks(analysis: Analysis, options: FigureOptions, axis: str) -> Iterator[Drawing]:
    panels = []
    for task in analysis.tasks:
        panels += _make_task_panels(analysis, task, analysis.list_scored_metrics(task), axis)
    remark = _describe_gaps(analysis, analysis.methods, [panel.curves for panel in panels], axis)
    caption = f"Each task against {_AXES[axis]}.{remark}"
    yield from _draw_pages(axis, panels, options, f"tasks_{axis}", caption)


def _draw_plot(
    analysis: Analysis, options: FigureOptions, plot: Plot, name: str
) -> Iterator[Drawing]:
    panels = [
        Panel(f"{task} ({group})" if group else task, plot.label, curves)
        for (task, group), curves in plot.curves.items()
    ]
    caption = (
        f"{plot.metric} against frames. A run with more than {MAX_POINTS} values is averaged "
        f"within {MAX_POINTS} windows."
    ) + _describe_gaps(analysis, analysis.methods, list(plot.curves.values()), "frames")
    yield from _draw_pages("frames", panels, options, f"metric_{name}", caption)


def _draw_pages(
    axis: str, panels: Sequence[Panel], options: FigureOptions, name: str, caption: str
) -> Iterator[Drawing]:
    """Yield a grid of panels, or several if one would not fit on a page."""
    size = options.paper.choose_size(len(panels))
    count = _MAX_PANELS if size.width == options.paper.page_width else _MAX_PANELS // 2
    for page, start in enumerate(range(0, len(panels), count), start=1):
        figure = _plot_against(axis, panels[start : start + count], options, size)
        yield _finish(figure, name if page == 1 else f"{name}-page{page}", caption)


def _plot_against(
    axis: str, panels: Sequence[Panel], options: FigureOptions, size: figures.Size
) -> Figure:
    """Plot against frames, or against wall time in the unit that suits the longest curve."""
    if options.paper.bands == "standard_error":
        panels = _map_curves(panels, Curve.with_standard_error)
    if axis == "frames":
        return figures.plot_panels(panels, options.styles, "Frames", size)
    longest = max(curve.x.max(initial=0) for panel in panels for curve in panel.curves.values())
    unit, seconds = ("s", 1) if longest < 600 else ("min", 60) if longest < 10_800 else ("h", 3600)
    scaled = _map_curves(panels, lambda curve: curve.divide_x(seconds))
    return figures.plot_panels(scaled, options.styles, f"Wall time ({unit})", size)


def _map_curves(panels: Sequence[Panel], change: Callable[[Curve], Curve]) -> list[Panel]:
    return [
        panel._replace(curves={method: change(curve) for method, curve in panel.curves.items()})
        for panel in panels
    ]


def _title(metric: str) -> str:
    text = spell_out(metric)
    return text[:1].upper() + text[1:]


def _name_ranked_metric(analysis: Analysis) -> str:
    return f"negative {analysis.metric}" if analysis.options.lower_is_better else analysis.metric


def _describe_gaps(
    analysis: Analysis, methods: Sequence[str], panels: Sequence[Mapping[str, Curve]], axis: str
) -> str:
    """Name the methods that have no curve, and say if the times are from different machines."""
    missing = [method for method in methods if not any(method in curves for curves in panels)]
    text = f" There is no curve for {', '.join(missing)}." if missing else ""
    runs = (run for run in analysis.runs if run.method in set(methods) - set(missing))
    if axis == "seconds" and len({repr(run.hardware) for run in runs}) > 1:
        text += " The runs' hardware differs, or is unknown."
    return text
