"""Counterfactual multi-agent policy gradients (Foerster et al. 2018).

A centralized critic gives Q(s, u) for each of one agent's actions, with the other agents' actions
held fixed. The agent's advantage compares the action that it took with the mean under its policy.

Departures from the paper, which follow Papoudakis et al. 2021: the critic's targets are n-step
returns and not TD(lambda), it takes one step on each batch, and an entropy bonus takes the place of
the epsilon floor. Each agent learns from its own reward, unless `experiment.rewards.team_sum`.
"""

from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import A2CLoss, LossModule
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.a2c import A2cFields, recommend_one_update
from benchmarl.algorithms.actor_critic import ActorCritic, CriticPass
from benchmarl.algorithms.common import SIGNALS, Algorithm, AlgorithmConfig, ExperimentView
from benchmarl.algorithms.components.recurrent import add_history
from benchmarl.algorithms.loss_utils import (
    average_loss,
    call_network,
    compute_entropy,
    get_agent_mask,
    get_policy_distribution,
    make_group_keys,
    mean_for_logging,
)
from benchmarl.algorithms.networks import build_counterfactual_critic
from benchmarl.algorithms.options import MAX_N_STEP, distance_option, shared_critic_option
from benchmarl.algorithms.q import gather_action_values
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import option, override_default


class ComaLoss(A2CLoss):
    """The counterfactual policy gradient and the critic's loss. It takes `A2CLoss`'s arguments."""

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Return the scalars "loss_objective", "loss_critic" and "entropy" of a minibatch."""
        keys, group = self.tensor_keys, self.tensor_keys.action[0]
        pi = get_policy_distribution(self, minibatch)

        # Critic: (Q(s, u) - y)^2, where y is the n-step return of the target critic.
        values = call_network(self.critic_network, self.critic_network_params, minibatch)
        all_q, q = values[group, "action_value"], values[keys.value]
        critic_loss = distance_loss(minibatch[keys.value_target], q, self.loss_critic_type)

        # Equation 4: A^a(s, u) = Q(s, u) - sum_u' pi^a(u' | tau^a) * Q(s, (u^-a, u')).
        advantage = (q - (pi.probs * all_q).sum(-1, keepdim=True)).detach()

        # Actor: -log pi^a(u^a | tau^a) * A^a, and the entropy bonus.
        log_prob, entropy = pi.log_prob(minibatch[keys.action]).unsqueeze(-1), compute_entropy(pi)
        actor_loss = -log_prob * advantage - self.entropy_coeff * entropy

        return TensorDict(
            loss_objective=average_loss(self, actor_loss, minibatch),
            loss_critic=average_loss(self, critic_loss, minibatch),
            entropy=mean_for_logging(entropy, get_agent_mask(self, minibatch)),
        )


@dataclass(eq=False, repr=False)
class ComaFields:
    """The hyperparameters of COMA."""

    share_param_critic: bool = shared_critic_option()
    entropy_coef: float = override_default(A2cFields, "entropy_coef", 0.01)
    loss_critic_type: str = distance_option("Loss on the critic's error")
    n_step: int = option(
        5,
        "n-step returns: the number of rewards in the critic's target before it bootstraps from "
        "the target critic, which moves once in each iteration.",
        at_least=1,
        at_most=MAX_N_STEP,
    )


class Coma(ActorCritic, ComaFields):
    """COMA. It has the fields of `ComaConfig` as arguments and attributes."""

    n_step: int
    takes_factored_actions = False
    # It has neither GAE nor continuous actions.
    lmbda, normalize_advantages, scale_mapping, use_tanh_normal = 1.0, False, "softplus", False

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment)
        ComaFields.__init__(self, *args, **fields)

    def get_critic(self, group: str) -> TensorDictModule:
        """Build Q(s, (u^-a, .)) as `(group, "action_value")`, and Q(s, u) as "state_value"."""
        critic = build_counterfactual_critic(self, group, share_params=self.share_param_critic)
        inputs = [(group, "action_value"), (group, "action")]
        taken = TensorDictModule(gather_action_values, inputs, [(group, "state_value")])
        return TensorDictSequential(critic, taken)

    def make_loss(self, **kwargs: Any) -> LossModule:
        """Construct the loss of one group. Override this to use a subclass of `ComaLoss`."""
        return ComaLoss(**kwargs)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        critic = self.get_critic(group)
        loss = self.make_loss(
            actor_network=policy_for_loss,
            critic_network=critic,
            entropy_coeff=self.entropy_coef,
            loss_critic_type=self.loss_critic_type,
        )
        keys = make_group_keys(group, *SIGNALS, "action", "advantage", "value_target")
        loss.set_keys(**keys, value=(group, "state_value"))
        self._attach_gae(loss, critic)
        return loss, False

    def _make_critic_pass(self, group: str, loss: LossModule) -> CriticPass:
        return _SarsaPass(loss, group)


class _SarsaPass(CriticPass):
    """Bootstraps from Q(s', u'). It draws u' anew, since a batch's last step has no next action."""

    reads_actor_states = True

    def __init__(self, loss: LossModule, group: str):
        super().__init__(loss, group)
        self.actor = loss.actor_network

    def get_next_step(self, batch: TensorDictBase) -> TensorDictBase:
        with set_exploration_type(ExplorationType.RANDOM):
            action = self.actor(add_history(batch.copy())["next"])[self.group, "action"]
        return super().get_next_step(batch).set((self.group, "action"), action)


@dataclass
class ComaConfig(ComaFields, AlgorithmConfig):
    """The config of `Coma` (`algorithm=coma`)."""

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Coma

    @staticmethod
    def on_policy() -> bool:
        return True

    @staticmethod
    def supports_continuous_actions() -> bool:
        return False

    @staticmethod
    def supports_discrete_actions() -> bool:
        return True

    @staticmethod
    def has_centralized_critic() -> bool:
        return True

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend one update on each short batch, a learning rate, and the target's speed."""
        rates = {"experiment.lr": 5e-4, "experiment.polyak_tau": 0.01}
        return recommend_one_update(experiment, is_short=True) | rates
