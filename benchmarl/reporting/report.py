"""Write a report from folders of runs: the entry point of `benchmarl.reporting`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from benchmarl.configuration.fields import PathLike, check_value
from benchmarl.errors import ConfigError, RecordError
from benchmarl.formatting import format_table
from benchmarl.main_metric import RETURN, SUMMED_RETURN
from benchmarl.reporting import exports
from benchmarl.reporting.analysis import Analysis, AnalysisOptions, Comparison, compute_ranks
from benchmarl.reporting.collapses import Collapse
from benchmarl.reporting.estimators import RESAMPLES, Estimate
from benchmarl.reporting.figures import assign_styles
from benchmarl.reporting.folder import FIGURES, PAGE, write_files
from benchmarl.reporting.grouping import group_by, label_runs
from benchmarl.reporting.main_metrics import choose_main_metrics
from benchmarl.reporting.page import render_page
from benchmarl.reporting.published import PublishedRow, format_published_table, list_published_rows
from benchmarl.reporting.rate_scales import match_scales
from benchmarl.reporting.reference import select_references
from benchmarl.reporting.report_warnings import ReportWarning, ReportWarnings
from benchmarl.reporting.run_selection import select_runs, truncate_runs
from benchmarl.reporting.sources import Run, Sources
from benchmarl.reporting.summary import (
    describe_score,
    summarize_significance,
    warn_of_collapses,
    warn_of_identical_results,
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
    """

    page: Path
    ranking: dict[str, dict[str, Estimate]]
    comparisons: list[Comparison]
    verdicts: list[str]
    scores: dict[tuple[str, str, str], dict[str, float]]
    notes: list[ReportWarning]
    basis: str
    score: str
    final_ranking: dict[str, dict[str, Estimate]]
    final_comparisons: list[Comparison]
    final_scores: dict[tuple[str, str, str], dict[str, float]]
    collapses: list[Collapse]
    published: list[PublishedRow]

    def __str__(self) -> str:
        rows = [["Method", "IQM of normalized scores"]]
        if self.score != "final":
            rows[0] += ["IQM of final policies", "Final rank"]
        final_ranks = compute_ranks(self.final_ranking)
        for method, aggregates in self.ranking.items():
            rows.append([method, " ".join(format_estimate(aggregates["IQM"]))])
            if self.score != "final":
                final_iqm = " ".join(format_estimate(self.final_ranking[method]["IQM"]))
                rows[-1] += [final_iqm, str(final_ranks[method])]
        table = [format_table(rows)] if self.ranking else []
        results = [self.basis, *table, *self.verdicts, *format_published_table(self.published)]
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
) -> Report:
    """Rank and compare runs, and write an HTML page, CSV and LaTeX tables, and figures.

    Args:
        *sources: Folders that are searched for runs, or JSON files in marl-eval's format.
        metric: The metric to rank by, such as "return" or "adversary_return". By default it is
            each task's main metric, such as "summed_return" on LBF or "win_rate" on SMAX.
        lower_is_better: Whether a lower value of the metric is better, as for an error.
        score: "best" scores each run's best policy, and "final" its last evaluation. By default
            it is "best" if every run has such a score and chose its best policy by the metric.
        frames: Score each run by its last evaluation up to this many frames, and ignore the rest.
        resamples: The number of bootstrap resamples, at least 100.
        output: The folder to write to. By default it is the first folder among `sources`.
        reference: Whether to add the packaged reference results on the same tasks, and to show
            the published figures.

    Returns:
        The ranking, the comparisons, the scores and the warnings.

    Raises:
        ConfigError: An argument is invalid.
        RecordError: A source does not exist, no run has a score, the runs use different scales
            for a rate, or writing the report would replace a file of yours.
    """
    options = AnalysisOptions(
        None if metric is None else check_value("metric", metric, str, {}).strip().lower(),
        lower_is_better,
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

    warnings = ReportWarnings()
    found = Sources(paths, warnings)
    if reference:
        found.runs += select_references(found.runs, options.metric, warnings)
    label_runs(found.runs)
    choose_main_metrics(found.runs, options.metric, warnings)
    for name, alike in group_by(found.runs, lambda run: options.metric or run.main_metric).items():
        match_scales(alike, name, warnings)
    if options.frames is not None:
        truncate_runs(found.runs, options.frames)
    runs = select_runs(found, options.metric, options.score, warnings)
    if not runs:
        where = ", ".join(map(str, paths))
        raise RecordError("\n".join([f"No run in {where} has a score.", *map(str, warnings)]))

    analysis = Analysis(runs, options, warnings)
    warn_of_collapses(analysis, warnings)
    warn_of_identical_results(analysis, warnings)
    summary = summarize_significance(analysis, found)
    published = list_published_rows(runs, warnings) if reference else []

    first_folder = next((path for path in paths if path.is_dir()), paths[0].parent)
    folder = (first_folder if output is None else Path(output).expanduser()).resolve()
    write_files(folder, _render_files(analysis, found.runs, summary, warnings, published))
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


def _render_files(
    analysis: Analysis,
    all_runs: Sequence[Run],
    summary: Sequence[str],
    warnings: ReportWarnings,
    published: Sequence[PublishedRow],
) -> dict[str, bytes]:
    """Return the content of every file of the report, by its path in the output folder."""
    styles = assign_styles(
        {run.method: run.algorithm for run in analysis.runs}, analysis.references
    )
    drawings = list(exports.draw_figures(analysis, styles))
    remarks = [describe_score(analysis), *summary, *map(str, warnings)]
    texts = {
        "summary.csv": exports.format_summary_csv(analysis),
        "runs.csv": exports.format_runs_csv(analysis, all_runs),
        **exports.format_latex_tables(analysis, remarks),
        PAGE: render_page(analysis, summary, drawings, styles, warnings, published),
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
