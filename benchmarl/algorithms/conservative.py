"""Conservative Q-learning, or CQL (Kumar et al. 2020), which `algorithm.cql_weight` turns on.

A penalty joins the TD loss. It lowers the values of all actions, and raises the recorded one's:

    cql_weight * (log sum_a exp Q(s, a) - Q(s, a_recorded))

A value of the joint action would need a sum over exponentially many. There, as in counterfactual
CQL (Shao et al. 2023), the sum runs over one agent's actions, and the others keep their recorded
ones.

Departures from the papers: the weight is fixed, and is not tuned by a Lagrange multiplier. The one
agent is drawn uniformly for each transition, where Shao et al. take a weighted mean over all
agents. SAC's TD target keeps its entropy term. For continuous actions, the sum runs over the
recorded action and some drawn ones, without the paper's importance weights. With those the penalty
has no lower bound, and on a deterministic policy's recordings the values drift. No actions are
drawn at the next observation. Weighted QMIX's Q* has no penalty. The formulas were checked against
the authors' code (aviralkumar2907/CQL, which has both sums, and thu-rllab/CFCQL), and not against
the papers' texts.
"""

import abc

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded

from benchmarl.algorithms.common import AGENT_MASK, Algorithm
from benchmarl.algorithms.extension import Extension
from benchmarl.algorithms.loss_utils import call_critics, call_network, select_inputs
from benchmarl.algorithms.q import MIXED_ACTION, gather_action_values

# The number of continuous actions that are drawn from the policy, and the number of uniform ones.
N_SAMPLES = 10


def compute_gap(values: Tensor, actions: Tensor, allowed: Tensor | None) -> Tensor:
    """Return log sum_a exp Q(a) - Q(a_recorded), shaped [...], with a sum over the allowed actions.

    Args:
        values: The values of all actions, shaped [..., n_actions].
        actions: The recorded actions, shaped [...].
        allowed: The action mask in the shape of `values`, or None if there is none.
    """
    if allowed is not None:  # Minus infinity would give NaN for an agent that may do nothing.
        values = values.where(allowed, -1e9)
    return values.logsumexp(-1) - gather_action_values(values, actions).squeeze(-1)


class Cql(Extension, abc.ABC):
    """The base class of CQL's penalties."""

    def extra_loss(self, minibatch: TensorDictBase) -> Tensor:
        return self.config.cql_weight * self.compute_penalty(minibatch)

    @abc.abstractmethod
    def compute_penalty(self, minibatch: TensorDictBase) -> Tensor:
        """Return the unweighted penalty of each agent, [..., n_agents], or of the team, [...]."""

    def draw_agent(self, minibatch: TensorDictBase) -> Tensor:
        """Draw one present agent for each transition, as a mask shaped [..., n_agents]."""
        scores = torch.rand(minibatch[self.group].shape, device=self.algorithm.device)
        if (present := minibatch.get((self.group, AGENT_MASK), None)) is not None:
            scores = scores.where(present, -1)
        return scores.argmax(-1, keepdim=True) == torch.arange(self.n_agents, device=scores.device)


class IndependentCql(Cql):
    """The penalty on each agent's own Q-values, for IQL, Rainbow and IQN."""

    def compute_penalty(self, minibatch: TensorDictBase) -> Tensor:
        agents, values = minibatch[self.group], self.call_policy(minibatch)[self.group]
        return compute_gap(values["action_value"], agents["action"], agents.get("action_mask"))


class TeamCql(Cql):
    """The penalty on a mixer's Q_tot, as one agent tries each of its actions."""

    def compute_penalty(self, minibatch: TensorDictBase) -> Tensor:
        loss, agents, n_actions = self.algorithm_loss, minibatch[self.group], self.action_size
        recorded, deviates = agents["action"], self.draw_agent(minibatch)
        joint_actions = [recorded.masked_fill(deviates, action) for action in range(n_actions)]

        greedy = (self.group, "action"), (self.group, "chosen_action_value")
        step = self.call_policy(minibatch).select(
            *loss.mixer_network.in_keys, *greedy, strict=False
        )
        steps = _repeat(step, n_actions).set(MIXED_ACTION, torch.cat(joint_actions))
        q_tot = call_network(loss.mixer_network, loss.mixer_network_params, steps)
        values = q_tot[loss.tensor_keys.global_value].reshape(n_actions, *minibatch.shape)

        if (allowed := agents.get("action_mask")) is not None:
            allowed = (allowed & deviates.unsqueeze(-1)).any(-2)
        return compute_gap(values.movedim(0, -1), (recorded * deviates).sum(-1), allowed)


class DiscreteSacCql(Cql):
    """The penalty on each of SAC's critics, for discrete actions."""

    def compute_penalty(self, minibatch: TensorDictBase) -> Tensor:
        loss, agents = self.algorithm_loss, minibatch[self.group]
        inputs, key = select_inputs(loss.qvalue_network, minibatch), (self.group, "action_value")
        values = call_critics(loss, loss.qvalue_network_params, inputs, key)
        actions = agents["action"].expand(values.shape[:-1])
        return compute_gap(values, actions, agents.get("action_mask")).sum(0)


class ContinuousSacCql(Cql):
    """The penalty on each of SAC's critics, over the recorded action and some drawn ones."""

    def __init__(self, algorithm: Algorithm, group: str):
        super().__init__(algorithm, group)
        spec = algorithm.action_spec[group, "action"].to(algorithm.device)
        self.bounds = (spec.space.low, spec.space.high) if isinstance(spec, Bounded) else None

    def compute_penalty(self, minibatch: TensorDictBase) -> Tensor:
        loss, recorded = self.algorithm_loss, minibatch[self.group, "action"]
        actions = self.draw_actions(minibatch)
        if self.algorithm.has_centralized_critic:  # Each agent's value depends on all actions.
            actions = actions.where(self.draw_agent(minibatch).unsqueeze(-1), recorded)
        actions = torch.cat([recorded.unsqueeze(0), actions])

        steps = _repeat(select_inputs(loss.qvalue_network, minibatch), len(actions))
        steps[self.group, "action"] = actions.flatten(0, 1)
        key = self.group, "state_action_value"
        q = call_critics(loss, loss.qvalue_network_params, steps, key).squeeze(-1)
        q = q.unflatten(1, (len(actions), -1))  # [n_critics, n_actions, ..., n_agents]
        return (q.logsumexp(1) - q[:, 0]).sum(0)

    @torch.no_grad()
    def draw_actions(self, minibatch: TensorDictBase) -> Tensor:
        """Draw actions from the policy and, if they have bounds, as many uniformly.

        Returns:
            A tensor shaped [n_draws, ..., n_agents, action_size].
        """
        actions = self.get_distribution(minibatch).rsample((N_SAMPLES,))
        if self.bounds is None:
            return actions
        low, high = self.bounds
        return torch.cat([actions, low + (high - low) * torch.rand_like(actions)])


def _repeat(data: TensorDictBase, times: int) -> TensorDictBase:
    """Join copies of `data` along the batch, since a recurrent model takes only [batch, time]."""
    return data.expand(times, *data.shape).flatten(0, 1)
