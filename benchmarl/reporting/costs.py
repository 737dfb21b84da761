"""Show each method's cost beside its score, and say where it exceeds its budget."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from benchmarl.formatting import format_count
from benchmarl.main_metric import EPISODE_COST, describe_cost, measure_excess
from benchmarl.reporting.analysis import Analysis
from benchmarl.reporting.estimators import Estimate

Column = dict[str, Estimate | str | None]


def tabulate_costs(analysis: Analysis) -> dict[str, Column]:
    """Return the ranking's columns on costs, each by method. Without a cost there are none.

    The costs of different tasks have different units, so only one task has their mean.
    """
    columns: dict[str, Column] = {}
    methods, tasks, task = analysis.ranking, analysis.ranked_tasks, analysis.only_task
    if task is not None and EPISODE_COST in analysis.metrics_by_task[task][1:]:
        columns["Cost"] = {m: analysis.estimate_on_task(m, task, EPISODE_COST) for m in methods}
    budgeted = {m: [t for t in tasks if analysis.get_budget(m, t) is not None] for m in methods}
    if any(budgeted.values()):
        columns["Budget"], columns["Runs over budget"] = {}, {}
        for method, own in budgeted.items():
            violations = [each for t in own for each in _find_violations(analysis, method, t)]
            columns["Budget"][method] = _judge(analysis, method, own) if own else None
            count = f"{sum(violations)} of {len(violations)}"
            columns["Runs over budget"][method] = count if own else None
    return columns


def describe_costs(analysis: Analysis) -> Iterator[str]:
    """Yield a sentence for each cell with a cost, and one if budgets affect the ranking."""
    for method, task in analysis.cells:
        costs = analysis.get_scores(method, task, EPISODE_COST)
        if not np.isfinite(costs).all():
            continue
        budget = analysis.get_budget(method, task)
        text = f"An episode of {method} on {task} has {describe_cost(costs.mean(), budget)}."
        if budget is not None:
            count = sum(_find_violations(analysis, method, task))
            text += f" The budget is exceeded in {count} of {format_count(len(costs), 'seed')}."
        yield text
    exceeding = [count > 0 for count in analysis.tasks_over_budget.values()]
    if any(exceeding):
        yield (
            "No method keeps its budget, so none is the best."
            if all(exceeding)
            else "Methods that exceed their budget are ranked last, whatever their scores."
        )


def _find_violations(analysis: Analysis, method: str, task: str) -> list[bool]:
    """Return whether each seed exceeds the budget."""
    budget, costs = (
        analysis.get_budget(method, task),
        analysis.get_scores(method, task, EPISODE_COST),
    )
    return [measure_excess(cost, budget) > 0 for cost in costs.tolist()]


def _judge(analysis: Analysis, method: str, tasks: list[str]) -> str:
    """Return words such as `exceeds 6`, or `exceeded on 1 of 3 tasks`."""
    count = analysis.tasks_over_budget[method]
    if analysis.only_task is not None:
        return f"{'exceeds' if count else 'keeps'} {analysis.get_budget(method, tasks[0]):g}"
    return f"exceeded on {count} of {format_count(len(tasks), 'task')}" if count else "kept"
