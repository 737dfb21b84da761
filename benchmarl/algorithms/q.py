"""Deep Q-learning (Mnih et al. 2015) for a group of agents: the policy, and the common options.

Each agent acts greedily on its own Q-values, and explores by epsilon-greedy. The loss of
independent learners is in `iql.py`, and that of VDN, QMIX and QPLEX in `mixing.py`.

Departures from the paper: by default the loss is the squared error, and the target network follows
by Polyak averaging (see `experiment.soft_target_update`).
"""

from dataclasses import dataclass
from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import QValueModule

from benchmarl.algorithms.common import AlgorithmConfig, ExperimentView
from benchmarl.algorithms.components.exploration import EpsilonGreedy
from benchmarl.algorithms.components.recurrent import FOLLOWS_HISTORY
from benchmarl.algorithms.networks import build_actor_network
from benchmarl.algorithms.off_policy import OffPolicy, OffPolicyConfig
from benchmarl.algorithms.options import cql_option, distance_option
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import keyword_only, option
from benchmarl.data.replay.n_step import n_step_transitions
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig

# The key of the joint action [..., n_agents] that a mixer evaluates. Without it, the mixer
# evaluates the greedy one.
MIXED_ACTION = "mixed_action"


@dataclass(eq=False, repr=False)
class QFields:
    """The hyperparameters of Q-learning."""

    delay_value: bool = option(
        True, "Compute TD targets with a target network, which is a delayed copy of the Q-network."
    )
    loss_function: str = distance_option("Loss on the TD error")

    double_q: bool = option(
        False,
        "Double Q-learning: the trained network chooses the next action, and the target network "
        "evaluates it.",
    )
    dueling: bool = option(
        False,
        "Dueling network: a Q-value is a state value plus the action's advantage minus the mean "
        "advantage.",
    )
    n_step: int = option(
        1, "n-step returns: the number of rewards in a TD target before it bootstraps.", at_least=1
    )
    evaluation_epsilon: float | None = keyword_only(
        option(
            None,
            "Probability of a random action in evaluation. Giving one turns "
            "experiment.evaluation_deterministic_actions off. With null, evaluation is greedy, or "
            "else explores as training does.",
            at_least=0,
            at_most=1,
        )
    )
    cql_weight: float = cql_option()


class Greedy(OffPolicy):
    """The base class of the algorithms whose policy takes the action with the highest Q-value."""

    dueling: bool
    evaluation_epsilon: float | None = None

    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        q_key = group, "action_value"
        return TensorDictSequential(
            *self._build_q_network(group, model_config),
            QValueModule(
                action_space="categorical",
                action_value_key=q_key,
                action_mask_key=(group, "action_mask") if self.has_action_mask(group) else None,
                out_keys=[(group, "action"), q_key, (group, "chosen_action_value")],
            ),
        )

    def _build_q_network(self, group: str, config: ModelConfig) -> list[TensorDictModuleBase]:
        """Return the modules that write `(group, "action_value")`, [..., n_agents, n_actions]."""
        q_key, n_actions = (group, "action_value"), self.action_spec[group, "action"].space.n
        size = n_actions + 1 if self.dueling else n_actions
        modules = [build_actor_network(self, group, config, output="action_value", size=size)]
        if self.dueling:
            modules.append(TensorDictModule(Dueling(), [q_key], [q_key]))
        return modules

    def _get_policy_for_collection(
        self, policy_for_loss: TensorDictModule, group: str, continuous: bool
    ) -> TensorDictModule:
        spec, is_masked = self.action_spec[group, "action"], self.has_action_mask(group)
        exploration = EpsilonGreedy(group, spec, self.experiment_config, is_masked=is_masked)
        exploration.evaluation_eps = self.evaluation_epsilon
        return TensorDictSequential(*policy_for_loss, exploration.to(self.device))


class QLearner(Greedy, QFields):
    """The base class of the Q-learners that use replay. A subclass builds the loss.

    It takes the fields of `QFields` as arguments, and has them as attributes.
    """

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment)
        QFields.__init__(self, *args, **fields)

    def process_minibatch(self, group: str, minibatch: TensorDictBase) -> TensorDictBase:
        """Add the history of a recurrent network, and say whether its Q-values can be shifted."""
        minibatch, config = super().process_minibatch(group, minibatch), self.experiment_config
        # If each episode is whole and ends in a termination, no target needs its last observation.
        needs_no_last = config.episodes.enabled and config.rewards.end_at_time_limit
        is_one_step = self.n_step == 1 and not self.is_intermittent(group)
        if needs_no_last and is_one_step and self.get_sequences(group) is not None:
            minibatch.set(("next", FOLLOWS_HISTORY), minibatch["is_init"])
        return minibatch

    def _make_n_step(self, group: str, batch: TensorDictBase, reward: NestedKey) -> TensorDictBase:
        """Turn a batch into n-step transitions, summing the rewards under the key `reward`."""
        if self.n_step == 1:
            return batch
        # A recurrent target needs the hidden state at its last step, so that step must lie in the
        # same sequence.
        sequences = self.get_sequences(group)
        segment_length = batch.shape[1] if sequences is None else sequences.length
        breaks, done = None, batch.get(("next", group, "done"), None)
        if self.is_intermittent(group) and done is not None:  # One agent's end stops the sum.
            breaks = (batch[group, "mask"] & done.squeeze(-1)).any(-1)
        return n_step_transitions(
            batch,
            n=self.n_step,
            gamma=self.experiment_config.gamma,
            rewards=[reward],
            segment_length=segment_length,
            breaks=breaks,
        )


class Dueling(nn.Module):
    """The dueling head (Wang et al. 2016): Q(a) = V + A(a) - mean(A).

    It maps [..., n_actions + 1] to [..., n_actions]. The last input is V, and the others are A.
    """

    def forward(self, outputs: Tensor) -> Tensor:
        advantages, value = outputs[..., :-1], outputs[..., -1:]
        return value + advantages - advantages.mean(-1, keepdim=True)


def gather_action_values(action_values: Tensor, actions: Tensor) -> Tensor:
    """Return Q(o, a), shaped [..., 1], given all Q-values [..., n_actions] and actions [...]."""
    return action_values.gather(-1, actions.unsqueeze(-1))


@dataclass
class GreedyConfig(AlgorithmConfig):
    """The base class of the configs of algorithms that take only discrete actions."""

    @staticmethod
    def supports_continuous_actions() -> bool:
        return False

    @staticmethod
    def supports_discrete_actions() -> bool:
        return True


@dataclass
class QConfig(QFields, GreedyConfig, OffPolicyConfig):
    """The base class of the configs of the Q-learners that use replay."""

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if self.double_q and not self.delay_value:
            raise ConfigError(f"{where}.double_q needs a target network. Set delay_value=true.")

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend evaluations that may explore, if they have an epsilon."""
        explores = {"experiment.evaluation_deterministic_actions": False}
        return explores if self.evaluation_epsilon else {}
