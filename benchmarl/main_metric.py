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
EPISODE_COST = "episode_cost"  # What `experiment.cost` measures.


def sum_over_agents(returns: Mapping[str, Any], n_agents: Mapping[str, int]) -> Any:
    """Return the summed return, from each group's mean over its agents: a number or an array."""
    first, *others = (n_agents[group] * value for group, value in returns.items())
    return sum(others, first)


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
