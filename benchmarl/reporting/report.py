"""Write a report from folders of runs: the entry point of `benchmarl.reporting`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarl.configuration.fields import PathLike, check_value
from benchmarl.errors import ConfigError, RecordError
from benchmarl.formatting import format_table
from benchmarl.main_metric import EPISODE_COST, RETURN, SUMMED_RETURN, spell_out
from benchmarl.reporting import exports, results_table
from benchmarl.reporting.analysis import Analysis, AnalysisOptions, Comparison
from benchmarl.reporting.arrangement import arrange
from benchmarl.reporting.bsuite_results import BsuiteResults, BsuiteSection, score_runs
from benchmarl.reporting.collapses import Collapse
from benchmarl.reporting.costs import tabulate_costs
from benchmarl.reporting.estimators import RESAMPLES, Estimate
from benchmarl.reporting.figures import Style, assign_styles
from benchmarl.reporting.folder import FIGURES, PAGE, write_files
from benchmarl.reporting.grouping import group_by, label_runs
from benchmarl.reporting.layout import Entry, Layout, load_layout, write_template
from benchmarl.reporting.logged_metrics import compute_logged_curves, explain_missing_metric
from benchmarl.reporting.main_metrics import choose_main_metrics
from benchmarl.reporting.page import Content, render_bsuite_page, render_page
from benchmarl.reporting.published import PublishedRow, format_published_table, list_published_rows
from benchmarl.reporting.rate_scales import match_scales
from benchmarl.reporting.reference import select_references
from benchmarl.reporting.report_warnings import ReportWarning, ReportWarnings, natural_sort_key
from benchmarl.reporting.results_table import ResultsTable
from benchmarl.reporting.run_selection import count_lost_seeds, select_runs, truncate_runs
from benchmarl.reporting.sources import Run, Sources
from benchmarl.reporting.summary import (
    describe_score,
    describe_tuning,
    format_tuning,
    summarize_significance,
    warn_of_collapses,
    warn_of_identical_results,
    warn_of_sick_runs,
    warn_of_unfair_tuning,
)
from benchmarl.reporting.tables import format_estimate
from benchmarl.storage.outputs import FileInTheWayError


@dataclasses.dataclass
class Report:
    """The results that a report's page shows. Printing it gives the ranking and the warnings.

    A *method* is an algorithm together with its settings, such as "mappo lr=0.001".

    Attributes:
        page: The path of `report.html`.
        ranking: The aggregates of normalized scores, by method (best first) and by statistic:
            "IQM", "Mean", "Median" or "Optimality gap". Each has `value`, `low` and `high`.
        comparisons: The significance test of each pair of methods.
        verdicts: The significance summary: sentences that state which differences are
            significant, and with which caveats.
        scores: The unnormalized scores, by `(method, task, metric)` and then by seed.
        notes: The warnings, each with a `kind` and a `text`.
        basis: The sentence that defines a score in this report.
        score: Which policy of each run the fields above describe, "best" or "final".
        final_ranking: The `ranking` of the final policies.
        final_comparisons: The `comparisons` of the final policies.
        final_scores: The `scores` of the final policies.
        collapses: The runs whose final policy lost most of what their best one had learned.
        published: With `reference`, the published figures on the tasks, beside each method's.
        table: The table of tasks by methods. `table.get_bold(task)` lists a task's best methods.
        tuning: How much tuning each method had, in words.
        overview: The ranking as it is printed. With one task, it has the raw scores.
        bsuite: The scores of the bsuite runs, if there are any. The other fields leave them out.
    """

    page: Path
    ranking: dict[str, dict[str, Estimate]] = dataclasses.field(default_factory=dict)
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    verdicts: list[str] = dataclasses.field(default_factory=list)
    scores: dict[tuple[str, str, str], dict[str, float]] = dataclasses.field(default_factory=dict)
    notes: list[ReportWarning] = dataclasses.field(default_factory=list)
    basis: str = ""
    score: str = ""
    final_ranking: dict[str, dict[str, Estimate]] = dataclasses.field(default_factory=dict)
    final_comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    final_scores: dict[tuple[str, str, str], dict[str, float]] = dataclasses.field(
        default_factory=dict
    )
    collapses: list[Collapse] = dataclasses.field(default_factory=list)
    published: list[PublishedRow] = dataclasses.field(default_factory=list)
    table: ResultsTable = dataclasses.field(default_factory=lambda: ResultsTable([], [], ""))
    tuning: dict[str, str] = dataclasses.field(default_factory=dict)
    overview: str = ""
    bsuite: BsuiteResults | None = None

    def __str__(self) -> str:
        table = [self.overview] if self.ranking else []
        results = [self.basis] if self.basis else []
        results += [*table, *self.verdicts, *format_published_table(self.published)]
        results += [str(self.bsuite)] if self.bsuite else []
        return "\n".join([*results, *map(str, self.notes), f"Report: {self.page}"])


def write_report(
    *sources: PathLike,
    metric: str | None = None,
    lower_is_better: bool = False,
    score: str | None = None,
    frames: int | None = None,
    resamples: int = RESAMPLES,
    output: PathLike | None = None,
    reference: bool = False,
    layout: PathLike | Mapping[str, Any] | None = None,
    plots: str | Sequence[str] = (),
    columns: int | None = None,
) -> Report:
    """Rank and compare runs, and write an HTML page, CSV and LaTeX tables, and figures.

    Args:
        *sources: Folders that are searched for runs, or JSON files in marl-eval's format.
        metric: The metric to rank by, such as "return" or "adversary_return". By default it is
            each task's main metric, such as "summed_return" on LBF or "win_rate" on SMAX.
        lower_is_better: Whether a lower value of the metric is better, as for an error. For
            "episode_cost" it always is.
        score: "best" scores each run's best policy, and "final" its last evaluation. By default
            it is "best" if every run has such a score and chose its best policy by the metric,
            and none has a cost budget.
        frames: Score each run by its last evaluation up to this many frames, and ignore the rest.
        resamples: The number of bootstrap resamples, at least 100.
        output: The folder to write to. By default it is the first folder among `sources`.
        reference: Whether to add the packaged reference results on the same tasks, and to show
            the published figures.
        layout: A YAML file, or a dict with the same keys, that renames, orders and colors the
            methods and tasks, and chooses a baseline. By default it is the `report.yaml` that you
            have edited in the output folder, or else in the first folder among `sources`.
        plots: Logged metrics to plot against frames, such as "entropy", besides the layout's.
        columns: The number of a paper's columns that each figure spans, 1 or 2. By default the
            layout decides.

    Returns:
        The ranking, the comparisons, the scores and the warnings.

    Raises:
        ConfigError: An argument or the layout is invalid, or no run logged one of `plots`.
        RecordError: A source does not exist, no run has a score, the runs use different scales
            for a rate, or writing the report would replace a file of yours.
    """
    metric = None if metric is None else check_value("metric", metric, str, {}).strip().lower()
    options = AnalysisOptions(
        metric,
        lower_is_better or (metric or "").endswith(EPISODE_COST),
        check_value("score", score, str | None, {"choices": ("best", "final")}),
        check_value("resamples", resamples, int, {"at_least": 100}),
        check_value("frames", frames, int | None, {"at_least": 1}),
    )
    if options.frames is not None and options.score == "best":
        raise ConfigError(
            "frames cannot be combined with score=best, because a run's best policy is chosen "
            "over its whole length. Omit one of the two."
        )
    paths = [Path(source).expanduser() for source in sources]
    if not paths:
        raise ConfigError("A report needs at least one source: a folder of runs, or a JSON file.")

    columns = check_value("columns", columns, int | None, {"choices": (1, 2)})
    first_folder = next((path for path in paths if path.is_dir()), paths[0].parent)
    folder = (first_folder if output is None else Path(output).expanduser()).resolve()
    users_layout = load_layout(layout, [folder, first_folder])
    chosen = users_layout or Layout()

    warnings = ReportWarnings()
    found = Sources(paths, warnings)
    bsuite = _report_on_bsuite(found, chosen, warnings) if found.bsuite_runs else None
    if bsuite is not None and not found.runs:
        page = render_bsuite_page(bsuite, warnings).encode("utf-8")
        write_files(folder, bsuite.list_files() | {PAGE: page})
        return Report(folder / PAGE, notes=warnings, bsuite=bsuite.results)
    if reference:
        found.runs += select_references(found.runs, options.metric, warnings)
    label_runs(found.runs)
    choose_main_metrics(found.runs, options.metric, warnings)
    for name, alike in group_by(found.runs, lambda run: options.metric or run.main_metric).items():
        match_scales(alike, name, warnings)
    arrangement = arrange(found.runs, chosen, warnings)
    if options.frames is not None:
        truncate_runs(found.runs, options.frames)
    runs = select_runs(found, options.metric, options.score, warnings)
    if not runs:
        where = ", ".join(map(str, paths))
        raise RecordError("\n".join([f"No run in {where} has a score.", *map(str, warnings)]))

    analysis = Analysis(runs, options, warnings, arrangement)
    warn_of_collapses(analysis, warnings)
    warn_of_sick_runs(analysis, warnings)
    warn_of_unfair_tuning(analysis, warnings)
    warn_of_identical_results(analysis, warnings)
    summary = summarize_significance(analysis, found)
    published = list_published_rows(runs, warnings) if reference else []
    table = results_table.build_results_table(analysis, count_lost_seeds(found, runs))
    figure_options = exports.FigureOptions(
        _choose_styles(analysis),
        dataclasses.replace(chosen.paper, columns=columns or chosen.paper.columns),
        _read_plots(analysis, chosen, [plots] if isinstance(plots, str) else plots, warnings),
    )
    # The user has just edited the layout, and looks for its effect first.
    warnings.sort(key=lambda warning: warning.kind != "Layout")

    content = Content(analysis, summary, table, warnings, published, users_layout, bsuite)
    files = _render_files(content, found.runs, figure_options)
    write_files(folder, files | (bsuite.list_files() if bsuite else {}))
    if users_layout is None:
        write_template(folder, analysis.methods, analysis.tasks)
    return Report(
        page=folder / PAGE,
        ranking=analysis.ranking,
        comparisons=analysis.comparisons,
        verdicts=summary,
        scores=_collect_scores(analysis),
        notes=warnings,
        basis=describe_score(analysis),
        score=analysis.score,
        final_ranking=analysis.final.ranking,
        final_comparisons=analysis.final.comparisons,
        final_scores=_collect_scores(analysis.final),
        collapses=analysis.collapses,
        published=published,
        table=table,
        tuning=describe_tuning(analysis),
        overview=_format_overview(analysis),
        bsuite=None if bsuite is None else bsuite.results,
    )


def write_sweep_report(folder: Path) -> Report:
    """Report on a sweep. If a user's file is in the way, write into a subfolder `report_<n>`."""
    try:
        return write_report(folder)
    except FileInTheWayError as error:
        names = ", ".join(str(path) for path in error.paths)
    for number in itertools.count(1):
        with contextlib.suppress(FileInTheWayError):
            report = write_report(folder, output=folder / f"report_{number}")
            break
    text = (
        f"{names} would have been replaced, so this report is in {report.page.parent}. "
        "Any older report in the sweep's folder is out of date."
    )
    report.notes.append(ReportWarning("Your files", text))
    return report


def _report_on_bsuite(found: Sources, layout: Layout, warnings: ReportWarnings) -> BsuiteSection:
    """Score the bsuite runs. They have bsuite's own measure, and are not ranked with the others."""
    runs = found.bsuite_runs
    label_runs(runs)
    # Keys of the layout that select no bsuite run may be meant for the other runs.
    arrangement = arrange(runs, layout, ReportWarnings() if found.runs else warnings)
    algorithms = {run.method: run.algorithm for run in runs}
    methods = [*dict.fromkeys([*arrangement.methods, *sorted(algorithms, key=natural_sort_key)])]
    results = score_runs(runs, methods, warnings)
    styles = assign_styles(
        {method: algorithms[method] for method in methods},
        colors=arrangement.colors,
        baseline=arrangement.baseline,
    )
    return BsuiteSection(results, results.draw_radar(styles, layout.paper.choose_size()))


def _choose_styles(analysis: Analysis) -> dict[str, Style]:
    """Return each method's style, in the methods' order. Renaming and ordering change no style."""
    arrangement = analysis.arrangement
    labels = {method: arrangement.method_labels[method] for method in analysis.methods}
    runs = sorted(analysis.runs, key=lambda run: natural_sort_key(labels[run.method]))
    algorithms = {run.method: run.algorithm for run in runs}
    styles = assign_styles(
        algorithms, analysis.references, arrangement.colors, arrangement.baseline
    )
    return {method: styles[method] for method in analysis.methods}


def _read_plots(
    analysis: Analysis, layout: Layout, requested: Sequence[str], warnings: ReportWarnings
) -> list[exports.Plot]:
    """Read the metrics to plot. A layout may serve several reports, so it may list absent ones."""
    plots = []
    for name, entry in (dict.fromkeys(requested, Entry()) | layout.plots).items():
        if curves := compute_logged_curves(analysis, name):
            plots.append(exports.Plot(name, entry.name or name, curves))
        elif name in requested:
            raise ConfigError(explain_missing_metric(analysis.runs, name))
        else:
            warnings.add("Layout", explain_missing_metric(analysis.runs, name))
    return plots


def _format_overview(analysis: Analysis) -> str:
    """Return the terminal's table: what the methods are ranked by, for best and final policies."""
    header = ["Method", "IQM of normalized scores", "IQM of final policies", "Final rank"]
    if (task := analysis.only_task) is not None:
        metric = spell_out(analysis.task_metrics[task])
        header[1:3] = f"Mean {metric} on {task}", "Of final policies"
    costs = tabulate_costs(analysis)
    rows = [[*header[:2], *costs, *header[2:]]]
    for method in analysis.ranking:
        own, final = (each.estimate_overall(method) for each in (analysis, analysis.final))
        cells = own, *(column[method] for column in costs.values()), final
        texts = (
            " ".join(format_estimate(c)) if isinstance(c, Estimate) else c or "" for c in cells
        )
        rows.append([method, *texts, str(analysis.final.ranks[method])])
    return format_table([row[:-2] for row in rows] if analysis.final is analysis else rows)


def _render_files(
    content: Content, all_runs: Sequence[Run], options: exports.FigureOptions
) -> dict[str, bytes]:
    """Return the content of every file of the report, by its path in the output folder."""
    analysis = content.analysis
    drawings = list(exports.draw_figures(analysis, options))
    remarks = [describe_score(analysis), *content.summary, *map(str, content.warnings)]
    if all(warning.kind != "Unequal tuning" for warning in content.warnings):
        remarks.append(f"Tuning of {format_tuning(describe_tuning(analysis))}")
    texts = {
        "summary.csv": exports.format_summary_csv(analysis),
        "runs.csv": exports.format_runs_csv(analysis, all_runs),
        results_table.CSV: results_table.format_results_csv(content.table),
        **exports.format_latex_tables(analysis, remarks),
        **results_table.format_results_latex(content.table, remarks, options.paper.column_width),
        PAGE: render_page(content, drawings, options),
    }
    figures = {
        f"{FIGURES}/{drawing.name}.{suffix}": content
        for drawing in drawings
        for suffix, content in drawing.files.items()
    }
    return figures | {name: text.encode("utf-8") for name, text in texts.items()}


def _collect_scores(analysis: Analysis) -> dict[tuple[str, str, str], dict[str, float]]:
    def list_metrics(task: str) -> list[str]:
        shown = analysis.metrics_by_task[task]
        has_default_sum = analysis.options.metric is None and shown == [SUMMED_RETURN]
        return [*shown, RETURN] if has_default_sum else shown

    return {
        (method, task, metric): {run.seed: analysis.get_score(run, metric) for run in runs}
        for (method, task), runs in analysis.cells.items()
        for metric in list_metrics(task)
    }
