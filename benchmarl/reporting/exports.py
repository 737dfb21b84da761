"""Build the CSV tables, LaTeX tables and figures of an analysis."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarl.reporting import figures, tables
from benchmarl.reporting.analysis import Analysis
from benchmarl.reporting.estimators import AGGREGATES
from benchmarl.reporting.run_selection import describe_accepted_changes
from benchmarl.reporting.sources import Run

_X_LABELS = {"frames": "Frames", "seconds": "Seconds of training"}
_MAX_PAIRS_DRAWN = 21
# Users' scripts read these files, so the method's column keeps the name "entry", and the
# aggregates' metric keeps the spelling "normalised".
_SUMMARY_COLUMNS = (
    "entry task metric statistic score low high runs seeds "
    "final_score final_low final_high collapsed"
)
_RUNS_COLUMNS = (
    "entry task seed counted state frames seconds metric score file "
    "final_score collapsed accepted_changes"
)


class Drawing(NamedTuple):
    """A rendered figure.

    Attributes:
        name: The file name, without its suffix.
        caption: The caption on the HTML page.
        task: The task that it shows, or None if it covers all ranked tasks.
        files: The encoded figure by suffix, "png" and "pdf".
    """

    name: str
    caption: str
    task: str | None
    files: dict[str, bytes]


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
            rows.append((*row, final_score, has_collapsed, describe_accepted_changes(run)))
    return tables.format_csv(rows)


def format_latex_tables(analysis: Analysis, remarks: Sequence[str]) -> dict[str, str]:
    """Return the LaTeX files by name. `remarks` become comments, to help write the caption."""
    ranking_header = ["Algorithm", *AGGREGATES]
    task_header = ["Task", "Metric", "Algorithm", "Mean"]
    finals = []
    if analysis.final is not analysis:
        finals.append(analysis.final)
        ranking_header.append("Final IQM")
        task_header.append("Final mean")
    ranking_rows: list[Any] = [
        (method, *aggregates.values(), *(final.ranking[method]["IQM"] for final in finals))
        for method, aggregates in analysis.ranking.items()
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
    return {
        "summary.tex": tables.format_latex_comments([scale, *remarks])
        + tables.format_latex_table(ranking_header, ranking_rows),
        "tasks.tex": tables.format_latex_comments(remarks)
        + tables.format_latex_table(task_header, task_rows, n_text_columns=3),
    }


def draw_figures(analysis: Analysis, styles: Mapping[str, figures.Style]) -> Iterator[Drawing]:
    """Yield the figures over all ranked tasks, and then each task's learning curves."""
    if analysis.ranking:
        yield _draw_aggregates(analysis, styles)
        if analysis.comparisons:
            yield _draw_comparisons(analysis, styles)
        yield from _draw_overall_curves(analysis, styles)
    name_counts: collections.Counter[str] = collections.Counter()
    for task in analysis.tasks:
        name = re.sub(r"[^a-z0-9]+", "_", task.lower())[:80].strip("_")
        name_counts[name] += 1
        if name_counts[name] > 1:
            name += f"-{name_counts[name]}"
        yield from _draw_task_curves(analysis, styles, task, name)


def _draw_aggregates(analysis: Analysis, styles: Mapping[str, figures.Style]) -> Drawing:
    ranking = analysis.ranking
    panels = {name: {method: ranking[method][name] for method in ranking} for name in AGGREGATES}
    if analysis.final is not analysis:
        final = analysis.final.ranking
        for name in ("IQM", "Mean"):
            panels[f"{name} of final policies"] = {
                method: final[method][name] for method in ranking
            }
    figure = figures.plot_intervals(panels, styles, f"Normalized {_name_ranked_metric(analysis)}")
    return Drawing("aggregates", "Scores over all ranked tasks.", None, figures.encode(figure))


def _draw_comparisons(analysis: Analysis, styles: Mapping[str, figures.Style]) -> Drawing:
    pairs = analysis.comparisons
    caption = "The probability that a run of the first method beats a run of the second."
    if len(pairs) > _MAX_PAIRS_DRAWN:
        leader = next(iter(analysis.ranking))
        pairs = [pair for pair in pairs if leader in (pair.ahead, pair.behind)]
        is_tied = list(analysis.ranks.values()).count(1) > 1
        which = f"{leader}, which is tied for first," if is_tied else "the top-ranked method"
        caption += f" Only the pairs with {which} are drawn."
    rows = {f"{pair.ahead} over {pair.behind}": pair for pair in pairs}
    figure = figures.plot_intervals(
        {"": {row: pair.probability for row, pair in rows.items()}},
        {row: styles[pair.ahead] for row, pair in rows.items()},
        "Probability of improvement",
        reference=0.5,
    )
    return Drawing("improvement", caption, None, figures.encode(figure))


def _draw_overall_curves(
    analysis: Analysis, styles: Mapping[str, figures.Style]
) -> Iterator[Drawing]:
    """Yield the performance profiles and the sample-efficiency curves."""
    metric = _name_ranked_metric(analysis)
    profiles = {figures.PROFILE_LABEL: analysis.compute_profiles()}
    figure = figures.plot_curves(profiles, styles, f"Normalized {metric}")
    yield Drawing("profiles", "Performance profiles.", None, figures.encode(figure))
    for axis, x_label in _X_LABELS.items():
        if curves := analysis.compute_overall_curves(axis):
            figure = figures.plot_curves({f"IQM of normalized {metric}": curves}, styles, x_label)
            remark = _describe_missing([m for m in analysis.ranking if m not in curves], axis)
            caption = f"All ranked tasks against {axis}, as far as all runs reach.{remark}"
            yield Drawing(f"overall_{axis}", caption, None, figures.encode(figure))


def _draw_task_curves(
    analysis: Analysis, styles: Mapping[str, figures.Style], task: str, name: str
) -> Iterator[Drawing]:
    methods = [method for method in analysis.methods if (method, task) in analysis.cells]
    for axis, x_label in _X_LABELS.items():
        panels = {
            metric: analysis.compute_task_curves(task, metric, axis)
            for metric in analysis.metrics_by_task[task]
        }
        if any(panels.values()):
            files = figures.encode(figures.plot_curves(panels, styles, x_label, task))
            missing = [m for m in methods if not any(m in curves for curves in panels.values())]
            caption = f"{task} against {axis}.{_describe_missing(missing, axis)}"
            yield Drawing(f"task_{name}_{axis}", caption, task, files)


def _name_ranked_metric(analysis: Analysis) -> str:
    return f"negative {analysis.metric}" if analysis.options.lower_is_better else analysis.metric


def _describe_missing(methods: Sequence[str], axis: str) -> str:
    return f" There is no curve against {axis} for {', '.join(methods)}." if methods else ""
