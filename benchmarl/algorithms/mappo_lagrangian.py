"""MAPPO-Lagrangian (Gu et al. 2023): MAPPO that keeps an episode's expected cost within a budget.

The critic estimates the cost as well as the return, and PPO's loss gets the advantage

    A = (A_reward - lambda * A_cost) / (1 + lambda)

The Lagrange multiplier lambda rises while episodes cost more than the budget, and falls while they
cost less. `experiment.cost` says what the cost and the budget are.

Departures from the paper: the agents are updated together as in MAPPO, and not in turn. A group has
one constraint, on the mean of its agents' undiscounted costs. The two values are outputs of one
critic. The multiplier follows the measured cost of the latest steps, and not the critic's estimate,
and has proportional and derivative terms that damp its oscillation (Stooke et al. 2020). Its steps
grow while a violation lasts, which is our own addition. The division by 1 + lambda keeps the size
of the updates. Each advantage is measured in standard deviations of its value targets, and only
their combination is normalized by batch. The formula was checked against the authors' code
(chauncygu/Multi-Agent-Constrained-Policy-Optimisation), and not against the papers.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.objectives import LossModule

from benchmarl.algorithms.common import SIGNALS, Algorithm, ExperimentView, expand_team_signals
from benchmarl.algorithms.mappo import Mappo, MappoConfig, MappoFields
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import option, override_default
from benchmarl.errors import ConfigError

# The weight of the newest cost in the running mean that violations are measured against.
SCALE_RATE = 0.1
# The cost answers late, so the proportional term extrapolates it by this many iterations.
LOOKAHEAD = 3
# The controller's boost grows by this factor while a violation keeps its sign, up to a limit.
BOOST_GROWTH, MAX_BOOST = 1.1, 16
# Beyond this the reward hardly counts, and a larger integral would only take longer to unwind.
MAX_INTEGRAL = 100


class Multiplier(nn.Module):
    """The Lagrange multiplier, as a PID controller of the episodes' cost.

    Gains that suit a slow learner make a fast one oscillate. So they are multiplied by a boost,
    which grows while the cost stays on one side of the budget, and is halved when it crosses.

    Attributes:
        value: The multiplier lambda.
        episode_cost: The cost that it was last updated with.
    """

    value: Tensor
    episode_cost: Tensor
    integral: Tensor
    usual_cost: Tensor
    violation: Tensor
    boost: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("value", "episode_cost", "integral", "usual_cost", "violation"):
            self.register_buffer(name, torch.zeros(1))
        self.register_buffer("boost", torch.ones(1))

    def update(self, cost: float, *, budget: float, lr: float, gain: float) -> None:
        """Move lambda by the violation (cost - budget) / max(budget, usual cost).

        As a fraction, the violation lets `lr` and `gain` suit costs of any size.
        """
        usual = self.usual_cost.item() or abs(cost)
        usual += SCALE_RATE * (abs(cost) - usual)
        violation = (cost - budget) / (max(budget, usual) or 1)
        previous, boost = self.violation.item(), self.boost.item()
        if violation * previous < 0:
            boost = max(boost / 2, 1)
        elif previous and (violation > 0 or self.value.item() > 0):  # Else nothing is to be done.
            boost = min(boost * BOOST_GROWTH, MAX_BOOST)
        change = violation - previous if previous else 0
        integral = min(max(self.integral.item() + boost * lr * violation, 0), MAX_INTEGRAL)
        self.value.fill_(max(integral + gain * (boost * violation + LOOKAHEAD * change), 0))
        self.integral.fill_(integral)
        self.usual_cost.fill_(usual)
        self.violation.fill_(violation)
        self.boost.fill_(boost)
        self.episode_cost.fill_(cost)


@dataclass(eq=False, repr=False)
class MappoLagrangianFields(MappoFields):
    """The hyperparameters of MAPPO-Lagrangian: those of MAPPO, and two for the multiplier."""

    multiplier_lr: float = option(
        0.05,
        "Learning rate of the Lagrange multiplier: its step in each iteration, times the fraction "
        "by which the cost exceeds the budget. It grows up to 16-fold while a violation lasts.",
        above=0,
    )
    multiplier_gain: float = option(
        1.0,
        "Proportional gain: the weight with which the latest violation and its trend are added to "
        "the multiplier. 0 leaves plain gradient ascent, which oscillates more.",
        at_least=0,
    )


class MappoLagrangian(Mappo, MappoLagrangianFields):
    """MAPPO-Lagrangian. It has the fields of its config as arguments and attributes."""

    name_in_results = "mappo_lagrangian"
    needs_cost = True
    n_values = 2  # That of the reward, and that of the cost.

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        MappoLagrangianFields.__init__(self, *args, **fields)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        if self.experiment_config.cost.budget is None:
            raise ConfigError(
                "mappo_lagrangian needs a cost and a budget. Set experiment.cost.info to the name "
                "of an info of the task, and experiment.cost.budget to what an episode may cost."
            )
        loss, has_targets = super()._get_loss(group, policy_for_loss, continuous)
        loss.multiplier = Multiplier().to(self.device)  # It is saved with the loss.
        return loss, has_targets

    def note_episode_cost(self, group: str, cost: float) -> None:
        """Update the multiplier."""
        budget, lr, gain = (
            self.experiment_config.cost.budget,
            self.multiplier_lr,
            self.multiplier_gain,
        )
        assert budget is not None
        self._get_multiplier(group).update(cost, budget=budget, lr=lr, gain=gain)

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Run GAE on the reward and the cost side by side.

        Returns:
            The batch with the two values and value targets, each shaped [n_envs, time, n_agents,
            2], and with one advantage.
        """
        outcome = expand_team_signals(batch, group)["next", group]
        signals = outcome.select(*SIGNALS)
        outcome["reward"] = torch.cat([outcome["reward"], outcome["cost"]], -1)
        for name in ("done", "terminated"):
            outcome[name] = torch.cat([outcome[name]] * 2, -1)
        batch = super().process_batch(group, batch)
        batch["next", group].update(signals)
        return batch

    def combine_advantages(self, group: str, advantages: Tensor) -> Tensor:
        """Return (A_reward - lambda * A_cost) / (1 + lambda)."""
        loss, _ = self.get_loss_and_updater(group)
        if self.normalize_values:
            # Running statistics free lambda of units. Those of each batch would hide how the
            # trade-off changes with the policy, and the cost would oscillate.
            advantages = advantages / loss.critic_network[-1].moments.scale()
        (of_reward, of_cost), lam = advantages.split(1, -1), loss.multiplier.value
        return (of_reward - lam * of_cost) / (1 + lam)

    def process_loss_vals(self, group: str, loss_vals: TensorDictBase) -> TensorDictBase:
        """Also log the "multiplier", and the "episode_cost" that it follows."""
        multiplier = self._get_multiplier(group)
        logs = {"multiplier": multiplier.value.sum(), "episode_cost": multiplier.episode_cost.sum()}
        return super().process_loss_vals(group, loss_vals).update(logs)

    def _get_multiplier(self, group: str) -> Multiplier:
        return self.get_loss_and_updater(group)[0].multiplier


@dataclass
class MappoLagrangianConfig(MappoLagrangianFields, MappoConfig):
    """The config of `MappoLagrangian` (`algorithm=mappo_lagrangian`)."""

    # A policy that has stopped exploring cannot follow the multiplier.
    entropy_coef: float = override_default(MappoConfig, "entropy_coef", 0.01)
    normalize_advantages: bool = override_default(MappoConfig, "normalize_advantages", True)
    normalize_values: bool = override_default(MappoConfig, "normalize_values", True)

    def check_fields(self, where: str) -> None:
        if self.recompute_advantages:
            raise ConfigError(
                "MAPPO-Lagrangian combines the batch's advantages. "
                f"Set {where}.recompute_advantages=false."
            )
        super().check_fields(where)

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return MappoLagrangian

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend evaluations that sample their actions, since the budget holds for those."""
        return {"experiment.evaluation_deterministic_actions": False}
