"""The behavior cloning term of TD3+BC (Fujimoto and Gu 2021), which `algorithm.bc_weight` turns on.

It keeps the actor near the recorded actions, where the critic can be trusted. The actor's loss is

    -Q(s, mu(o)) + bc_weight * mean|Q| * (mu(o) - a_recorded)^2

The mean is over the minibatch, and has no gradient. It makes the weight independent of the scale of
the rewards.

Departures from the paper: this is the paper's loss times mean|Q| / alpha, with bc_weight = 1 /
alpha. Actions are measured in halves of their range, as if it were the paper's [-1, 1]. For
discrete actions, the negative log-likelihood takes the place of the squared error. Observations are
normalized only with `experiment.normalize_observations`. The formula was checked against the
authors' code (sfujim/TD3_BC), and not against the paper's text.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded

from benchmarl.algorithms.common import AGENT_MASK, Algorithm
from benchmarl.algorithms.extension import Extension
from benchmarl.algorithms.loss_utils import ONE_HOT, call_network, masked_mean
from benchmarl.models.recurrent import STEP_MASK


class BehaviorCloning(Extension):
    """The term of TD3+BC for any algorithm of the DDPG family."""

    def __init__(self, algorithm: Algorithm, group: str):
        super().__init__(algorithm, group)
        spec = algorithm.action_spec[group, "action"].to(algorithm.device)
        self.half_range: Tensor | float = 1.0
        if isinstance(spec, Bounded):  # A component may be fixed, and then has no error.
            low, high = spec.space.low, spec.space.high
            self.half_range = ((high - low) / 2).where(high > low, 1)

    def extra_loss(self, minibatch: TensorDictBase) -> Tensor:
        loss, recorded = self.algorithm_loss, minibatch[self.group]
        if ONE_HOT in recorded:  # The replay buffer keeps a discrete action only in this form.
            step = loss.act(loss.actor_network_params, minibatch)
            error = -self.get_distribution(minibatch).log_prob(recorded[ONE_HOT].argmax(-1))
        else:
            step = self.call_policy(minibatch)
            distance = (step[self.group, "action"] - recorded["action"]) / self.half_range
            error = distance.square().mean(-1)

        with torch.no_grad():
            step = call_network(loss.value_network, loss.value_network_params, step)
            mask = minibatch.get((self.group, AGENT_MASK), minibatch.get(STEP_MASK, None))
            scale = masked_mean(step[self.group, "state_action_value"].abs(), mask)
        return self.config.bc_weight * scale * error
