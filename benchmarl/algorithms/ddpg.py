"""Deep deterministic policy gradient (Lillicrap et al. 2016), for a group of agents.

`DdpgLoss.forward` is the loss. MADDPG and IDDPG differ only in what the critic sees.

Departures from the paper: with continuous actions there is no target actor, so the TD target takes
its actions from the trained one. Exploration adds Gaussian noise, not Ornstein-Uhlenbeck noise. All
agents' actions are improved together. `action_penalty` is not in the paper, but in the code of
MADDPG's authors (openai/maddpg).
"""

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import Bounded
from torchrl.modules import TanhModule
from torchrl.objectives import DDPGLoss, LossModule, ValueEstimators
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.common import SIGNALS, ExperimentView
from benchmarl.algorithms.components.exploration import GaussianNoise
from benchmarl.algorithms.components.fixed_actions import FixComponents, has_fixed_components
from benchmarl.algorithms.loss_utils import (
    average_loss,
    call_network,
    compute_td_target,
    get_agent_mask,
    hide_masked,
    list_parameters,
    make_group_keys,
    select_inputs,
)
from benchmarl.algorithms.networks import build_actor_network
from benchmarl.algorithms.off_policy import OffPolicy, OffPolicyConfig
from benchmarl.algorithms.options import distance_option, shared_critic_option, tanh_option
from benchmarl.configuration.fields import keyword_only, option
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig

ACTOR_OUTPUT = "param"  # The name of a continuous action before the tanh.


def compute_action_penalty(step: TensorDictBase, group: str) -> Tensor:
    """Return each agent's mean squared action before the tanh, [..., n_agents].

    Unlike the critic's gradient, its own does not vanish in the flat part of the tanh.
    """
    if (output := step.get((group, ACTOR_OUTPUT), None)) is None:
        raise ConfigError(
            f"algorithm.action_penalty needs the policy of {group} to write its action before the "
            f"tanh under {(group, ACTOR_OUTPUT)}. Do that, or set algorithm.action_penalty=0."
        )
    return output.square().mean(-1)


class DdpgLoss(DDPGLoss):
    """DDPG's losses of the critic Q and the actor mu. It takes the arguments of TorchRL's.

    Attributes:
        action_penalty: The weight of `compute_action_penalty`. The algorithm sets it.
    """

    action_penalty: float = 0.0

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Compute the losses, and write each agent's squared TD error into `minibatch`.

        Args:
            minibatch: Transitions shaped [batch], or sequences shaped [batch, time].

        Returns:
            The scalars "loss_value" and "loss_actor", and Q-values and targets to log.
        """
        actor, critic = self.actor_network, self.value_network
        q_key = self.tensor_keys.state_action_value

        # Critic: (Q(s, a) - y)^2, with the target y = r + gamma * Q'(s', mu(o')).
        inputs = select_inputs(critic, minibatch)
        q = call_network(critic, self.value_network_params, inputs)[q_key].squeeze(-1)
        with torch.no_grad():
            next_step = self.act(self.target_actor_network_params, minibatch["next"])
            next_q = call_network(critic, self.target_value_network_params, next_step)[q_key]
            y = compute_td_target(self, minibatch, next_q)
        critic_loss = distance_loss(q, y, self.loss_function)
        td_error = (q.detach() - y).pow(2)
        minibatch.set(self.tensor_keys.priority, td_error)

        # Actor: -Q(s, mu(o)).
        inputs = minibatch.select(*actor.in_keys, *critic.in_keys, strict=False)
        step = self.act(self.actor_network_params, inputs)
        actor_loss = self.compute_actor_loss(step)
        if self.action_penalty:
            actor_loss = actor_loss + self.action_penalty * compute_action_penalty(step, q_key[0])

        mask = get_agent_mask(self, minibatch)
        td_error, q, y = (hide_masked(values, mask) for values in (td_error, q, y))
        return TensorDict(
            loss_value=average_loss(self, critic_loss, minibatch),
            loss_actor=average_loss(self, actor_loss, minibatch),
            td_error=td_error,
            pred_value=q,
            pred_value_max=q.max(),
            target_value=y,
            target_value_max=y.max(),
        )

    def act(self, parameters: TensorDictBase, data: TensorDictBase) -> TensorDictBase:
        """Return a copy of `data` with the actions mu(o) of the actor with these `parameters`."""
        return call_network(self.actor_network, parameters, data)

    def compute_actor_loss(self, step: TensorDictBase) -> Tensor:
        """Return -Q(s, a), [..., n_agents]. Its gradient does not train the critic."""
        values = call_network(self.value_network, self.value_network_params.detach(), step)
        return -values[self.tensor_keys.state_action_value].squeeze(-1)


@dataclass(eq=False, repr=False)
class DdpgFields:
    """The hyperparameters of DDPG."""

    share_param_critic: bool = shared_critic_option()
    loss_function: str = distance_option("Loss on the critic's TD error")
    delay_value: bool = option(
        True, "Compute TD targets with a target network, which is a delayed copy of the critic."
    )
    use_tanh_mapping: bool = tanh_option()
    bc_weight: float = keyword_only(
        option(
            0.0,
            "For offline data: the weight of TD3+BC's term that keeps the actor near the recorded "
            "actions. 0 turns it off. It is 1 / alpha, so the paper's is 0.4.",
            at_least=0,
        )
    )
    action_penalty: float = keyword_only(
        option(
            0.0,
            "With continuous actions, the weight in the actor's loss of its mean squared output "
            "before the tanh. It keeps actions from sticking at their bounds. MADDPG's "
            "authors use 0.001.",
            at_least=0,
        )
    )


class Ddpg(OffPolicy, DdpgFields):
    """The base class of MADDPG, IDDPG, MATD3 and FACMAC. A subclass implements `get_value_module`.

    It takes the fields of `DdpgFields` as arguments, and has them as attributes.
    """

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment)
        DdpgFields.__init__(self, *args, **fields)

    @abc.abstractmethod
    def get_value_module(self, group: str) -> TensorDictModule:
        """Build the critic Q(s, a) of `group`.

        Returns:
            A module that writes `(group, "state_action_value")`, shaped [..., n_agents, 1].
        """

    def make_loss(self, **kwargs: Any) -> LossModule:
        """Construct the loss of one group. Override this to use a subclass of `DdpgLoss`."""
        return DdpgLoss(**kwargs)

    def _construct_loss(self, group: str, **kwargs: Any) -> LossModule:
        return self.make_loss(**kwargs)

    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        spec = self.action_spec[group, "action"].to(self.device)
        size, in_keys, out_keys = spec.shape[-1], [(group, ACTOR_OUTPUT)], [(group, "action")]
        network = build_actor_network(self, group, model_config, output=ACTOR_OUTPUT, size=size)
        if self.use_tanh_mapping and isinstance(spec, Bounded):
            low, high = spec.space.low.clone(), spec.space.high.clone()
            return TensorDictSequential(network, TanhModule(in_keys, out_keys, low=low, high=high))
        last = FixComponents(spec) if has_fixed_components(spec) else nn.Identity()
        return TensorDictSequential(network, TensorDictModule(last, in_keys, out_keys))

    def _get_policy_for_collection(
        self, policy_for_loss: TensorDictModule, group: str, continuous: bool
    ) -> TensorDictModule:
        noise = GaussianNoise(group, self.action_spec[group, "action"], self.experiment_config)
        return TensorDictSequential(*policy_for_loss, noise.to(self.device))

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        loss = self._construct_loss(
            group,
            actor_network=policy_for_loss,
            value_network=self.get_value_module(group),
            delay_value=self.delay_value,
            loss_function=self.loss_function,
        )
        loss.action_penalty = self.action_penalty if continuous else 0.0
        keys = make_group_keys(group, *SIGNALS, "state_action_value")
        loss.set_keys(**keys, priority=(group, "td_error"))
        loss.make_value_estimator(ValueEstimators.TD0, gamma=self.experiment_config.gamma)
        return loss, self.delay_value

    def choose_extensions(self, group: str) -> list[type]:
        """Add the behavior cloning term of TD3+BC, if `bc_weight` asks for it."""
        if not self.bc_weight:
            return []
        from benchmarl.algorithms.td3_bc import BehaviorCloning

        return [BehaviorCloning]

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        return {
            "loss_actor": list_parameters(loss.actor_network_params),
            "loss_value": list_parameters(loss.value_network_params),
        }


@dataclass
class DdpgConfig(DdpgFields, OffPolicyConfig):
    """The base class of the DDPG algorithms' configs."""

    @staticmethod
    def supports_continuous_actions() -> bool:
        return True

    @staticmethod
    def supports_discrete_actions() -> bool:
        return False
