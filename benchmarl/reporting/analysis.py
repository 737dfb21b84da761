"""Score the selected runs, rank and compare the methods, and compute their learning curves."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmarl.main_metric import EPISODE_COST, RETURN, SUMMED_RETURN, measure_excess
from benchmarl.reporting import estimators
from benchmarl.reporting.arrangement import Arrangement
from benchmarl.reporting.collapses import Collapse, find_collapses
from benchmarl.reporting.curves import Curve, align_tasks, average_over_seeds
from benchmarl.reporting.estimators import Estimate
from benchmarl.reporting.grouping import group_by
from benchmarl.reporting.rank_test import RankTest, compute_holm_levels
from benchmarl.reporting.report_warnings import ReportWarnings, natural_sort_key
from benchmarl.reporting.sources import OURS, Run

SIGNIFICANCE = 0.05
PROFILE_THRESHOLDS = np.linspace(0, 1, 101)
_TIE_TOLERANCE = 1e-12  # Normalized scores that are this close differ only by rounding.


class Comparison(NamedTuple):
    """The result of a significance test between two methods.

    The interval and the p-value come from the same test, so the interval lies above one half
    exactly when the difference is significant.

    Attributes:
        ahead: The method whose runs win more often.
        behind: The other method.
        probability: The probability that a run of `ahead` beats a run of `behind`.
        p_value: The two-sided p-value, after Holm's correction for the number of comparisons.
    """

    ahead: str
    behind: str
    probability: Estimate
    p_value: float

    @property
    def is_supported(self) -> bool:
        """Whether the difference is significant at the 5% level."""
        return self.p_value < SIGNIFICANCE


@dataclasses.dataclass
class AnalysisOptions:
    """The arguments of `write_report` that affect the statistics."""

    metric: str | None
    lower_is_better: bool
    score: str | None
    resamples: int
    frames: int | None


class Analysis:
    """The statistics of a set of labeled runs.

    Attributes:
        score: Which policy of a run is scored, "best" or "final".
        cells: The runs by method and task.
        arrangement: The user's order, colors and baseline.
        references: The methods that are packaged reference results.
        task_metrics: Each task's metric: the requested one, or else its main metric.
        metric: The name of that metric if it is the same on all tasks, and otherwise "score".
        metrics_by_task: The metrics that are shown for each task. This is its metric, with the
            return beside a main metric such as a win rate, or one return per group if the groups
            earn different returns. Any cost comes last.
        ranked_tasks: The tasks on which every ranked method has a score.
        only_task: The ranked task if there is just one. Its raw scores are then shown.
        ranked_by: The aggregate that orders the methods: "IQM", or "Mean" on a single task.
        ranking: The aggregates of normalized scores, by method (best first) and statistic.
            Methods that exceed their cost budget on fewer tasks come first.
        tasks_over_budget: For each ranked method, the number of ranked tasks where it does so.
        ranks: The rank of each method in `ranking`, from 1. Tied methods share a rank.
        comparisons: The significance tests between pairs of ranked methods.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        options: AnalysisOptions,
        warnings: ReportWarnings,
        arrangement: Arrangement | None = None,
    ):
        self.options = options
        self.arrangement = arrangement or Arrangement()
        self.score = options.score or _choose_score(runs, options, warnings)
        self.runs = runs
        self.cells = group_by(runs, lambda run: (run.method, run.task_variant))
        self.methods = _order({method for method, _ in self.cells}, self.arrangement.methods)
        self.references = {run.method for run in runs if run.is_reference}
        self.tasks = _order({task for _, task in self.cells}, self.arrangement.tasks)
        self._runs_by_task = group_by(runs, lambda run: run.task_variant)
        self.task_metrics = {
            task: options.metric or self._runs_by_task[task][0].main_metric for task in self.tasks
        }
        names = set(self.task_metrics.values())
        self.metric = names.pop() if len(names) == 1 else "score"
        self.metrics_by_task = {task: self._choose_metrics(task, warnings) for task in self.tasks}
        for task, metrics in self.metrics_by_task.items():
            measured = (EPISODE_COST in run.evaluations.values for run in self._runs_by_task[task])
            if EPISODE_COST not in metrics and any(measured):
                metrics.append(EPISODE_COST)
        # Only tasks with a single score per run have a range, and only they can be ranked.
        self._ranges = {
            task: self._find_range(task)
            for task in self.tasks
            if self.task_metrics[task] in self.metrics_by_task[task]
        }
        ranked_methods, self.ranked_tasks = self._choose_ranked(warnings)
        self._normalized_scores = {
            method: [self._normalize(self.get_scores(method, t), t) for t in self.ranked_tasks]
            for method in ranked_methods
        }
        ranking = {
            method: {name: self._bootstrap(f, scores) for name, f in estimators.AGGREGATES.items()}
            for method, scores in self._normalized_scores.items()
        }
        self.only_task = self.ranked_tasks[0] if len(self.ranked_tasks) == 1 else None
        self.ranked_by = "IQM" if self.only_task is None else "Mean"
        values = {method: ranking[method][self.ranked_by].value for method in ranking}
        self.tasks_over_budget = {
            method: sum(self.exceeds_budget(method, task) for task in self.ranked_tasks)
            for method in ranking
        }
        keys = {method: (self.tasks_over_budget[method], -values[method]) for method in ranking}
        self.ranking = dict(sorted(ranking.items(), key=lambda item: keys[item[0]]))
        self.ranks = {
            method: 1 + sum(bool(key < (count, loss - _TIE_TOLERANCE)) for key in keys.values())
            for method in self.ranking
            for count, loss in [keys[method]]
        }
        # The two families are corrected separately, so that adding the reference results changes
        # no conclusion about the user's own methods.
        self.comparisons = [*self._compare(n_references=0), *self._compare(n_references=1)]

    @functools.cached_property
    def final(self) -> Analysis:
        """The analysis of the same runs' final policies, which may be this object."""
        if self.score == "final":
            return self
        options = dataclasses.replace(self.options, score="final")
        return Analysis(self.runs, options, ReportWarnings(), self.arrangement)

    @property
    def scored_policy(self) -> str:
        """The policy of a run that is scored, as in "best policy"."""
        frames = self.options.frames
        return f"{self.score} policy" if frames is None else f"last policy by {frames:,} frames"

    @property
    def presented(self) -> list[str]:
        """The ranked methods in the user's order, and then from best to worst."""
        listed = [method for method in self.arrangement.methods if method in self.ranking]
        return list(dict.fromkeys([*listed, *self.ranking]))

    @functools.cached_property
    def collapses(self) -> list[Collapse]:
        """The runs whose performance collapsed.

        Tasks with competing groups are skipped, since a group's return also falls when its
        opponent learns. So are runs that train for a cost budget, for which they give up return.
        """
        return [
            collapse
            for task in self._ranges
            for collapse in find_collapses(
                [run for run in self._runs_by_task[task] if not run.status.trains_for_budget],
                self.task_metrics[task],
                lower_is_better=self.options.lower_is_better,
            )
        ]

    def get_scores(self, method: str, task: str, metric: str | None = None) -> np.ndarray:
        """Return a cell's unnormalized scores, shaped [seeds]."""
        return np.array([self.get_score(run, metric) for run in self.cells[method, task]])

    def get_score(self, run: Run, metric: str | None = None) -> float:
        """Return the unnormalized score of a run's best or final policy, or NaN if it has none."""
        evaluations, metric = run.evaluations, metric or self.task_metrics[run.task_variant]
        if self.score == "best":
            return evaluations.best.get(metric, np.nan)
        return float(evaluations.values.get(metric, [np.nan])[-1])

    def get_budget(self, method: str, task: str) -> float | None:
        """Return a cell's cost budget, if it has one."""
        return self.cells[method, task][0].cost_budget

    def exceeds_budget(self, method: str, task: str) -> bool:
        """Return whether the scored policies' mean cost over seeds exceeds a cell's budget."""
        cost = float(self.get_scores(method, task, EPISODE_COST).mean())
        return measure_excess(cost, self.get_budget(method, task)) > 0

    def estimate_on_task(self, method: str, task: str, metric: str) -> Estimate | None:
        """Return a cell's mean score over seeds, or None if the method did not run on the task."""
        if (method, task) not in self.cells:
            return None
        return estimators.estimate_mean(self.get_scores(method, task, metric))

    def estimate_overall(self, method: str) -> Estimate:
        """Return what a method is ranked by: its IQM, or its raw mean if there is one task."""
        if self.only_task is None:
            return self.ranking[method]["IQM"]
        return estimators.estimate_mean(self.get_scores(method, self.only_task))

    def list_scored_metrics(self, task: str) -> list[str]:
        """Return a task's metric, or each group's return if the task has no single score.

        The cost follows, if it was measured.
        """
        shown, scored = self.metrics_by_task[task], (self.task_metrics[task], EPISODE_COST)
        return [metric for metric in shown if metric in scored] if task in self._ranges else shown

    def list_other_metrics(self, task: str) -> list[str]:
        """Return the further metrics that our runs recorded on a task, such as its infos."""
        runs = [run for run in self._runs_by_task[task] if run.origin == OURS]
        returns = {RETURN, SUMMED_RETURN, *(f"{g}_return" for run in runs for g in run.groups)}
        names = {name for run in runs for name in run.evaluations.values}
        return sorted(names - returns - set(self.metrics_by_task[task]))

    def list_pairs(self, n_references: int) -> list[tuple[str, str]]:
        """Return the pairs of ranked methods of which exactly `n_references` are references."""
        pairs = itertools.combinations(self.ranking, 2)
        return [pair for pair in pairs if len(self.references.intersection(pair)) == n_references]

    def lacks_seeds(self, n_references: int = 0) -> bool:
        """Return whether no such pair could differ significantly, even if one side always won."""
        pairs, scores = self.list_pairs(n_references), self._normalized_scores
        return bool(pairs) and all(
            estimators.smallest_p_value(scores[a], scores[b]) >= SIGNIFICANCE / len(pairs)
            for a, b in pairs
        )

    def compute_profiles(self) -> dict[str, Curve]:
        """Return each ranked method's performance profile, over raw scores if there is one task."""
        profile = functools.partial(estimators.performance_profile, thresholds=PROFILE_THRESHOLDS)
        x = PROFILE_THRESHOLDS
        if self.only_task is not None:
            low, high = self._ranges[self.only_task]
            x = high - x * (high - low) if self.options.lower_is_better else low + x * (high - low)
        return {
            method: Curve(x, self._bootstrap(profile, self._normalized_scores[method]))
            for method in self.ranking
        }

    def compute_task_curves(self, task: str, metric: str, axis: str) -> dict[str, Curve]:
        """Return each method's learning curve on a task, against "frames" or "seconds".

        A method is left out if one of its runs has no values for that axis.
        """
        series = {method: self._get_series(method, task, metric, axis) for method in self.methods}
        return {method: average_over_seeds(seeds) for method, seeds in series.items() if seeds}

    def compute_overall_curves(self, axis: str) -> dict[str, Curve]:
        """Return each method's IQM over the ranked tasks, as far as all of its runs reach."""
        curves = {}
        for method in self.ranking:
            series = [
                self._get_series(method, t, self.task_metrics[t], axis) for t in self.ranked_tasks
            ]
            if all(series) and (aligned := align_tasks(series)):
                points, values = aligned
                scores = list(map(self._normalize, values, self.ranked_tasks))
                curves[method] = Curve(points, self._bootstrap(estimators.iqm, scores))
        return curves

    def _get_series(self, method: str, task: str, metric: str, axis: str) -> list[np.ndarray]:
        """Return the finite points of each run in a cell, or nothing if a run has none."""
        series = []
        for run in self.cells.get((method, task), ()):
            x = getattr(run.evaluations, axis)
            points = np.stack([x, run.evaluations.values.get(metric, x * np.nan)])
            series.append(points[:, np.isfinite(points).all(0)])
        return series if all(points.size for points in series) else []

    def _bootstrap(self, statistic: estimators.Statistic, *samples: estimators.Scores) -> Estimate:
        return estimators.bootstrap(statistic, *samples, resamples=self.options.resamples)

    def _choose_metrics(self, task: str, warnings: ReportWarnings) -> list[str]:
        """Return the metrics to show for a task.

        Groups that earn different returns may be opponents, and then their mean means nothing.
        """
        runs = self._runs_by_task[task]
        groups = list(dict.fromkeys(group for run in runs for group in run.groups))
        metric, has_differing_groups = (
            self.task_metrics[task],
            any(map(_has_differing_groups, runs)),
        )
        if self.options.metric is None and metric not in (RETURN, SUMMED_RETURN):
            return [metric] if has_differing_groups else [metric, RETURN]
        if metric != RETURN or not has_differing_groups:
            return [metric]
        warnings.add_about(
            "Not ranked",
            task,
            f"its groups ({', '.join(groups)}) earn different returns, so they are shown "
            f"separately. To rank by one group, pass --metric {groups[0]}_return",
        )
        return [f"{group}_return" for group in groups]

    def _find_range(self, task: str) -> tuple[float, float]:
        """Return the lowest and the highest value of any run on a task, at any evaluation."""
        runs = self._runs_by_task[task]
        metric = self.task_metrics[task]
        values = np.concatenate(
            [[*run.evaluations.values[metric], self.get_score(run)] for run in runs]
        )
        values = values[np.isfinite(values)]
        return values.min(), values.max()

    def _normalize(self, values: np.ndarray, task: str) -> np.ndarray:
        """Scale values so that the task's worst is 0 and its best is 1."""
        low, high = self._ranges[task]
        gain = high - values if self.options.lower_is_better else values - low
        return gain / ((high - low) or 1)

    def _choose_ranked(self, warnings: ReportWarnings) -> tuple[list[str], list[str]]:
        """Return the methods and the tasks of the largest block in which no cell is empty.

        Methods can only be compared on the same tasks. The user's own cells count first.
        """
        tasks_of = {
            method: frozenset(task for task in self._ranges if (method, task) in self.cells)
            for method in self.methods
        }
        task_sets = set(tasks_of.values())
        candidates = {a & b for a in task_sets for b in task_sets}
        candidates.add(frozenset(self._ranges).intersection(*task_sets))

        def find_methods(tasks: frozenset[str]) -> list[str]:
            return [method for method in self.methods if tasks and tasks <= tasks_of[method]]

        def rate_candidate(tasks: frozenset[str]) -> tuple:
            methods = find_methods(tasks)
            counts = len(set(methods) - self.references), len(methods)
            sizes = [(n * len(tasks) if n > 1 else 0, n) for n in counts]  # One compares nothing.
            return sizes, len(tasks), sorted(tasks)

        tasks = max(candidates, key=rate_candidate)
        for task in self._ranges:
            if task not in tasks:
                warnings.add_about("Not ranked", task, "not every ranked method has a score there")
        for method in self.methods:
            if missing := ", ".join(sorted(tasks - tasks_of[method])):
                warnings.add_about("Not ranked", method, f"no score on {missing}")
        return find_methods(tasks), [task for task in self.tasks if task in tasks]

    def _compare(self, n_references: int) -> list[Comparison]:
        """Test one family of pairs, with Holm's correction within that family."""
        scores: Mapping[str, estimators.Scores] = self._normalized_scores
        pairs = [
            (a, b) if estimators.probability_of_improvement(scores[a], scores[b]) >= 0.5 else (b, a)
            for a, b in self.list_pairs(n_references)
        ]
        tests = [RankTest.compute(scores[a], scores[b]) for a, b in pairs]
        p_values = [test.p_value for test in tests]
        corrected = estimators.apply_holm_correction(p_values).tolist()
        levels = compute_holm_levels(corrected, p_values, SIGNIFICANCE)
        return [
            Comparison(a, b, Estimate(test.probability, *test.compute_interval(level)), p)
            for (a, b), test, level, p in zip(pairs, tests, levels, corrected, strict=True)
        ]


def _order(names: Collection[str], listed: Sequence[str]) -> list[str]:
    """Return the names that the user listed in that order, and then the others alphabetically."""
    first = [name for name in listed if name in names]
    return first + sorted(set(names) - set(first), key=natural_sort_key)


def _choose_score(runs: Sequence[Run], options: AnalysisOptions, warnings: ReportWarnings) -> str:
    """Return "best" if the runs' best policies can be scored, and otherwise "final".

    A run selects its best policy by one metric, and that policy is the best one for no other.
    With a cost budget, it may be one that exceeds the budget, or one that has learned nothing.
    """
    if any(run.cost_budget is not None for run in runs):
        return "final"
    metrics = {run: options.metric or run.main_metric for run in runs}
    if options.lower_is_better or not all(run.chose_best_by(metrics[run]) for run in runs):
        return "final"
    if any(metrics[run] == RETURN and _has_differing_groups(run) for run in runs):
        return "final"
    without_best = [run for run in runs if not run.has_best(metrics[run])]
    if 0 < len(without_best) < len(runs):
        methods = ", ".join(group_by(without_best, lambda run: run.method))
        warnings.add(
            "Scores",
            f"every run is scored by its final policy, because runs of {methods} have no "
            "evaluation of their best policy.",
        )
    return "final" if without_best else "best"


def _has_differing_groups(run: Run) -> bool:
    """Return whether the run's groups earn different returns."""
    values, best = run.evaluations.values, run.evaluations.best
    names = [name for group in run.groups if (name := f"{group}_return") in values]
    curves = [np.append(values[name], best.get(name, np.nan)) for name in names]
    return any(not np.allclose(curves[0], curve, rtol=1e-4, equal_nan=True) for curve in curves[1:])
