"""The metric by which a task's policies are judged, which `TaskClass.main_metric` names.

A metric's name fixes its meaning, on every task and in every stored result. In particular, "return"
is always a mean over agents, so a mean and a sum never share a name.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from benchmarl.formatting import format_returns

RETURN = "return"  # The mean over a group's agents, and then over the groups.
SUMMED_RETURN = "summed_return"  # The sum over all agents.
EPISODE_COST = "episode_cost"  # What `experiment.cost` measures, for the group that costs most.


def sum_over_agents(returns: Mapping[str, Any], n_agents: Mapping[str, int]) -> Any:
    """Return the summed return, from each group's mean over its agents: a number or an array."""
    first, *others = (n_agents[group] * value for group, value in returns.items())
    return sum(others, first)


def measure_excess(cost: float, budget: float | None) -> float:
    """Return by how much a mean cost exceeds a budget. A policy with less excess is better."""
    return cost - budget if budget is not None and cost > budget else 0.0


def format_cost(cost: float, budget: float | None) -> str:
    """Format a mean cost, with as many digits as it takes to show that it exceeds the budget."""
    digits = 3
    while measure_excess(cost, budget) and not measure_excess(float(f"{cost:.{digits}g}"), budget):
        digits += 1
    return f"{float(f'{cost:.{digits}g}'):.{max(digits, 6)}g}"


def describe_cost(cost: float, budget: float | None) -> str:
    """Return words such as `a cost of 8, which exceeds the budget of 6`."""
    text = f"a cost of {format_cost(cost, budget)}"
    if budget is None:
        return text
    if cost < 0:
        return f"{text}, which is negative: check the sign of experiment.cost.scale"
    verb = "exceeds" if measure_excess(cost, budget) else "keeps"
    return f"{text}, which {verb} the budget of {budget:g}"


def spell_out(metric: str) -> str:
    """Return a metric's name as words, such as "win rate"."""
    return metric.replace("_", " ")


def format_result(metric: str, score: float | None, returns: Mapping[str, float]) -> str:
    """Format the main metric's value, as in `summed return 0.85` or `win rate 0.90, return 1.72`.

    Args:
        metric: The name of the main metric.
        score: Its value, or None if there is none yet.
        returns: Each group's mean return.
    """
    plain = f"return {format_returns(returns)}"
    if metric == RETURN or score is None:
        return plain
    main = f"{spell_out(metric)} {score:.2f}"
    return main if metric == SUMMED_RETURN else f"{main}, {plain}"
