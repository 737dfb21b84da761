"""A cost is judged for each group, and a bad one does not pass silently."""

import math
from typing import ClassVar

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from benchmarl.environments import from_pettingzoo
from benchmarl.environments.costs import read_costs
from benchmarl.errors import ConfigError, SimulatorError
from benchmarl.experiment import CostConfig
from benchmarl.main_metric import describe_cost
from benchmarl.rollout.evaluation_result import Evaluation
from benchmarl.rollout.evaluator import _concatenate
from support.env_toys import Toy
from support.helpers import tiny, trained

slow = pytest.mark.slow
INFOS = {
    "by group": lambda agent, time: {"cost": 0.625 if agent.startswith("a") else 1},
    "sparse": lambda agent, time: {"cost": 2} if time == 3 else {},
    "nan": lambda agent, time: {"cost": math.nan if time == 3 else 1},
    "inf": lambda agent, time: {"cost": math.inf if time == 3 else 1},
    "negative": lambda agent, time: {"cost": -1},
    "array": lambda agent, time: {"cost": np.ones(1)},
}
COST = {"info": "cost", "budget": 7}


class Costly(Toy):
    possible_agents: ClassVar = ["a_0", "a_1", "b_0"]

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def step(self, actions):
        *results, infos = super().step(actions)
        return *results, {agent: INFOS[self.kind](agent, self.time) for agent in infos}


def start(kind, algorithm="mappo"):
    return tiny(from_pettingzoo(Costly, kind=kind, max_steps=8), algorithm, cost=COST)


def measure(kind, where):
    """Read the costs as an evaluation does, or as training does."""
    if where == "evaluation":
        run = start(kind)
        return run.evaluator.play(run.policy, 0).mean_cost
    run = start(kind, "mappo_lagrangian")
    for _ in range(2):
        run.learners["a"].store(run.collector.collect())
    return run.losses["a"].multiplier.episode_cost.item()


@slow
def test_a_run_has_the_cost_of_its_costliest_group(capsys):
    run = trained(from_pettingzoo(Costly, kind="by group", max_steps=8), cost=COST)
    metrics = run.results.last_evaluation.extra_metrics
    assert [metrics[f"{g}episode_cost"] for g in ("a_", "b_", "")] == [[5, 5], [8, 8], [8, 8]]
    assert "at a cost of 8, which exceeds the budget of 7 (mean" in capsys.readouterr().out


def test_the_costliest_group_is_chosen_over_all_rounds_of_episodes():
    returns = dict.fromkeys("ab", torch.zeros(1))
    rounds = [
        Evaluation(returns, torch.ones(1), {"a_episode_cost": [a], "b_episode_cost": [b]})
        for a, b in ((9, 4), (0, 6))
    ]
    assert _concatenate(rounds).mean_cost == 5


@pytest.mark.parametrize("where", ["evaluation", pytest.param("training", marks=slow)])
def test_a_cost_that_is_not_reported_is_0_but_one_that_is_nan_is_an_error(where):
    assert measure("sparse", where) == 2
    with pytest.raises(SimulatorError, match="'cost', which is the cost, was NaN"):
        measure("nan", where)


def test_only_an_absent_agents_nan_counts_as_0():
    costs = torch.tensor([[2, math.nan], [2, math.nan]])
    steps = TensorDict(
        {"a": TensorDict({"mask": torch.tensor([[True, False], [True, True]])}, [2, 2])}, [2]
    )
    steps["next", "a"] = TensorDict({"info": {"cost": costs.unsqueeze(-1)}}, [2, 2])
    with_absent, with_present = read_costs(steps, ["a"], CostConfig("cost"))["a"].tolist()
    assert with_absent == 1
    assert math.isnan(with_present)


@slow
@pytest.mark.parametrize("where", ["evaluation", "training"])
def test_a_cost_of_another_kind_is_named(where):
    with pytest.raises(SimulatorError, match="NaN or infinite"):
        measure("inf", where)
    with pytest.raises(ConfigError, match=r"not an array, even one of shape \(1,\)"):
        measure("array", where)
    with pytest.warns(UserWarning, match=r"negative cost.*set experiment.cost.scale=-1\.$"):
        assert measure("negative", where) == -8


@pytest.mark.parametrize(
    ("cost", "budget", "text"),
    [
        (1234.5, None, "1230"),
        (6, 6, "6, which keeps the budget of 6"),
        (6.00123, 6, "6.001, which exceeds the budget of 6"),
        (-5, 2, "-5, which is negative: check the sign of experiment.cost.scale"),
    ],
)
def test_a_cost_is_described_beside_its_budget(cost, budget, text):
    assert describe_cost(cost, budget) == f"a cost of {text}"
