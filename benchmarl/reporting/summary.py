"""Write the significance summary: the conclusions of an analysis, in sentences."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from benchmarl.formatting import format_count
from benchmarl.reporting.analysis import Analysis
from benchmarl.reporting.collapses import Collapse
from benchmarl.reporting.costs import describe_costs
from benchmarl.reporting.grouping import group_by
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import SHORT_RUN_FRACTION, Run, Sources


def describe_score(analysis: Analysis) -> str:
    """Return the sentence that defines a run's score in this analysis."""
    direction = ", and lower is better" if analysis.options.lower_is_better else ""
    names = sorted(set(analysis.task_metrics.values()))
    metric = names[0] if len(names) == 1 else f"task's main metric ({' or '.join(names)})"
    text = f"A score is the {metric} of a run's {analysis.scored_policy}{direction}."
    if analysis.options.score is None and any(run.cost_budget is not None for run in analysis.runs):
        text += " Best policies are not scored, since a run has a cost budget."
    return text


def summarize_significance(analysis: Analysis, sources: Sources) -> list[str]:
    """Return sentences that state the significant differences, the collapses and the caveats.

    If the final policies lead to other conclusions than the best ones, both are stated.
    """
    lines = _describe_differences(analysis)
    caveats = list(_describe_caveats(analysis, sources)) if lines else []
    if _find_significant_pairs(analysis.final) != _find_significant_pairs(analysis):
        final_lines = _describe_differences(analysis.final)
        lines = [
            *(f"By best policies: {line}" for line in lines if line not in final_lines),
            *(f"By final policies: {line}" for line in final_lines if line not in lines),
            *(line for line in lines if line in final_lines),
        ]
    if analysis.final.ranks != analysis.ranks:
        lines.append(f"By final policies the order is: {_format_order(analysis.final.ranks)}.")
    return [*lines, *describe_costs(analysis), *_describe_collapses(analysis), *caveats]


def warn_of_collapses(analysis: Analysis, warnings: ReportWarnings) -> None:
    """Add a warning for each of the user's cells with a collapse that the summary does not name."""
    for (method, task), collapses in _group_by_cell(analysis.collapses).items():
        if method not in analysis.references and not _is_summarized(analysis, collapses):
            best = ", ".join(f"{each.best:.4g}" for each in collapses)
            final = ", ".join(f"{each.final:.4g}" for each in collapses)
            text = f"its {collapses[0].metric} was {best} at best, and {final} at the end"
            seeds = [each.seed for each in collapses]
            warnings.add_for_seeds("Collapse", f"{method} on {task}", seeds, text)


def warn_of_sick_runs(analysis: Analysis, warnings: ReportWarnings) -> None:
    """Add one warning for each health check that a counted run failed, with one run's finding."""
    collapsed = {(each.method, each.task, each.seed) for each in analysis.collapses}
    texts: dict[str, str] = {}
    for (method, task), runs in analysis.cells.items():
        seeds_by_check = collections.defaultdict(set)
        for run in runs:
            for finding in run.status.findings:
                if finding.check != "collapsed_return" or (method, task, run.seed) not in collapsed:
                    seeds_by_check[finding.check].add(run.seed)
                    text = f"{finding.check}. The first run found: {finding.text}"
                    texts.setdefault(finding.check, text)
        for check, seeds in seeds_by_check.items():
            warnings.add_for_seeds("Sick", f"{method} on {task}", seeds, texts[check])


def describe_tuning(analysis: Analysis) -> dict[str, str]:
    """Return how much tuning each method had. If that differs between its tasks, name them."""
    descriptions = {}
    runs_by_method = group_by(analysis.runs, lambda run: run.method)
    for method in analysis.methods:
        efforts = group_by(runs_by_method[method], lambda run: str(run.tuning))
        texts = [
            f"{text} on {', '.join(dict.fromkeys(run.task_variant for run in runs))}"
            for text, runs in efforts.items()
        ]
        descriptions[method] = "; ".join(texts if len(efforts) > 1 else efforts)
    return descriptions


def format_tuning(descriptions: Mapping[str, str]) -> str:
    """Return a sentence for each amount of tuning, with the methods that had it."""
    methods_by_text = collections.defaultdict(list)
    for method, text in descriptions.items():
        methods_by_text[text].append(method)
    return " ".join(f"{'; '.join(names)}: {text}." for text, names in methods_by_text.items())


def warn_of_unfair_tuning(analysis: Analysis, warnings: ReportWarnings) -> None:
    """Warn if the user's methods had unequal tuning, or were tested on seeds that tuned them."""
    runs = [run for run in analysis.runs if not run.is_reference]
    trials = (
        {run.tuning.own_trials for run in members}
        for members in group_by(runs, lambda run: run.task_variant).values()
    )
    if any(len(counts) > 1 for counts in trials):
        own = {
            m: text for m, text in describe_tuning(analysis).items() if m not in analysis.references
        }
        warnings.add("Unequal tuning", format_tuning(own))
    for (method, task), members in analysis.cells.items():
        if seeds := [run.seed for run in members if run.seed in map(str, run.tuning.seeds)]:
            text = "the settings were chosen on the same seeds, which flatters them"
            warnings.add_for_seeds("Tuning seeds", f"{method} on {task}", seeds, text)


def warn_of_identical_results(analysis: Analysis, warnings: ReportWarnings) -> None:
    """Add a warning for the user's methods that agree at every evaluation of every seed."""
    methods_by_results = collections.defaultdict(list)
    for task, method in itertools.product(analysis.tasks, analysis.methods):
        if (method, task) in analysis.cells and method not in analysis.references:
            metrics = analysis.metrics_by_task[task]
            results = frozenset(_encode_results(r, metrics) for r in analysis.cells[method, task])
            methods_by_results[task, results].append(method)
    tasks_by_methods = collections.defaultdict(list)
    for (task, _), methods in methods_by_results.items():
        if len(methods) > 1:
            tasks_by_methods["; ".join(methods)].append(task)
    for names, tasks in tasks_by_methods.items():
        warnings.add(
            "Identical",
            f"{names} have the same results on every seed of {'; '.join(tasks)}. What differs "
            "between them is probably not active, or the task is too easy to show it.",
        )


def _encode_results(run: Run, metrics: Sequence[str]) -> str:
    """Return a text that is equal for runs with the same seed and results, even if some are NaN."""
    evaluations = run.evaluations
    curves = [np.asarray(evaluations.values.get(metric, ())).tolist() for metric in metrics]
    best = [evaluations.best.get(metric) for metric in metrics]
    return repr((run.seed, evaluations.frames.tolist(), curves, best))


def _format_order(ranks: Mapping[str, int]) -> str:
    """Return the methods from best to worst, as in "a; b tied with c; d"."""
    places = itertools.groupby(ranks, key=ranks.__getitem__)
    return "; ".join(" tied with ".join(methods) for _, methods in places)


def _group_by_cell(collapses: Sequence[Collapse]) -> dict[tuple[str, str], list[Collapse]]:
    cells = collections.defaultdict(list)
    for collapse in collapses:
        cells[collapse.method, collapse.task].append(collapse)
    return cells


def _is_summarized(analysis: Analysis, collapses: Sequence[Collapse]) -> bool:
    """Return whether one cell's collapses belong in the summary, rather than among the warnings.

    Final scores already reflect a collapse, so with those a minority of seeds gets only a warning.
    """
    n_seeds = len(analysis.cells[collapses[0].method, collapses[0].task])
    return analysis.score == "best" or 2 * len(collapses) >= n_seeds


def _describe_collapses(analysis: Analysis) -> Iterator[str]:
    """Yield a sentence for each cell with collapses."""
    remark = ", which its best-policy score hides" if analysis.score == "best" else ""
    for (method, task), collapses in _group_by_cell(analysis.collapses).items():
        if _is_summarized(analysis, collapses):
            n_seeds = len(analysis.cells[method, task])
            seeds = f"{len(collapses)} of {format_count(n_seeds, 'seed')}"
            if len(collapses) < n_seeds:
                seeds += f" ({', '.join(each.seed for each in collapses)})"
            best = statistics.fmean(each.best for each in collapses)
            final = statistics.fmean(each.final for each in collapses)
            yield (
                f"{method} collapsed on {task} in {seeds}, from {best:.4g} to {final:.4g} "
                f"at the end{remark}."
            )


def _find_significant_pairs(analysis: Analysis) -> set[tuple[str, str]]:
    return {(pair.ahead, pair.behind) for pair in analysis.comparisons if pair.is_supported}


def _describe_differences(analysis: Analysis) -> list[str]:
    """Say which method beats which, and why the other pairs are undecided."""
    significant = [pair for pair in analysis.comparisons if pair.is_supported]
    ranks, lines = analysis.ranks, []
    statistic = "IQM" if analysis.only_task is None else "mean"
    for method, rank in ranks.items():
        beaten = [pair.behind for pair in significant if pair.ahead == method]
        if beaten and analysis.tasks_over_budget[method]:
            lines.append(
                f"{method} scores better than {'; '.join(beaten)}, but exceeds its budget."
            )
            continue
        below = [name for name in ranks if ranks[name] > rank]
        names = [
            name
            if name in below
            else f"{name} (which has the {'same' if ranks[name] == rank else 'higher'} {statistic})"
            for name in beaten
        ]
        if len(below) > 2 and set(below) <= set(beaten):
            names = ["every method below it", *(name for name in names if name not in below)]
        if names:
            lines.append(f"{method} beats {'; '.join(names)} more often than not.")

    undecided = [pair for pair in analysis.comparisons if not pair.is_supported]
    untestable = []
    for n_references, what in enumerate(("the methods apart", "a method from a reference")):
        family = set(map(frozenset, analysis.list_pairs(n_references)))
        in_family = [pair for pair in undecided if {pair.ahead, pair.behind} in family]
        if len(in_family) == len(family) and analysis.lacks_seeds(n_references):
            untestable.append(what)
            undecided = [pair for pair in undecided if pair not in in_family]
    if untestable:
        what = " or ".join(untestable)
        lines.append(
            f"There are too few seeds to tell {what} by a rank test, whatever their scores."
        )
    if undecided:
        subject = "No other difference" if significant else "No difference"
        lines.append(f"{subject} between the methods is statistically significant.")
    return lines


def _describe_caveats(analysis: Analysis, sources: Sources) -> Iterator[str]:
    """Yield what limits the comparison: unequal training, changed code, omitted tasks and runs."""
    for task in analysis.ranked_tasks:
        frames = [max(r.frames for r in analysis.cells[m, task]) for m in analysis.ranking]
        if min(frames) < SHORT_RUN_FRACTION * max(frames):
            remedy = "No evaluation is common to all: give them the same evaluation_interval."
            if common := _find_last_common_evaluation(analysis):
                remedy = f"--frames {common} compares them at the same point."
            yield (
                f"The methods are scored after unequal training, on {task} from {min(frames):,} "
                f"to {max(frames):,} frames. {remedy}"
            )
            break
    changed = dict.fromkeys(run.method for run in analysis.runs if run.accepted_changes)
    if changed:
        yield f"Code or settings changed during the runs of {'; '.join(changed)}."
    n_tasks = len({run.task_variant for run in sources.runs})
    if len(analysis.ranked_tasks) < n_tasks:
        yield f"The comparison covers {len(analysis.ranked_tasks)} of the {n_tasks} tasks."
    found, counted = (
        {(run.method, run.task_variant, run.seed) for run in runs}
        for runs in (sources.runs, analysis.runs)
    )
    omitted = collections.Counter(method for method, _, _ in found - counted)
    omitted.update(run.pair for run in sources.absent)
    if omitted:
        names = "; ".join(f"{format_count(n, 'run')} of {m}" for m, n in sorted(omitted.items()))
        yield f"Runs without a score are left out, which may favor their method: {names}."


def _find_last_common_evaluation(analysis: Analysis) -> int:
    """Return the most frames at which, or just before which, every ranked run was evaluated.

    The result is 0 if there is no such point.
    """
    cells = itertools.product(analysis.ranking, analysis.ranked_tasks)
    frames_by_run = [run.evaluations.frames for cell in cells for run in analysis.cells[cell]]
    points = np.unique(np.concatenate(frames_by_run))
    for frames in frames_by_run:
        latest = np.append(0, frames)[np.searchsorted(frames, points, side="right")]
        points = points[latest >= SHORT_RUN_FRACTION * points]
    return int(points.max(initial=0))
