"""The steps that the losses have in common: calling networks, TD targets, entropy, and averaging.

Our losses subclass TorchRL's, which hold the networks and name their parameters in a checkpoint:
a network `x_network` has the parameters `x_network_params`, and a delayed copy of them in
`target_x_network_params`. Each `forward` is written out in the algorithm's own file.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.distributions import Distribution
from torchrl.modules.distributions.utils import has_analytic_entropy, sample_and_log_prob
from torchrl.objectives import LossModule
from torchrl.objectives.value import TD0Estimator

from benchmarl.errors import ConfigError
from benchmarl.models.recurrent import STEP_MASK

# The name of a discrete action as MADDPG's critic reads it, shaped [..., n_agents, n_actions].
ONE_HOT = "one_hot_action"
Divide = Callable[[Tensor, Tensor], Tensor]
# It is set while a rank computes the loss of its share of a minibatch.
_DIVIDE = contextvars.ContextVar[Divide | None]("divide", default=None)


def list_parameters(*trees: TensorDictBase) -> list[Tensor]:
    """Return the tensors in one or more of a loss's `*_network_params`."""
    return [leaf for tree in trees for leaf in tree.values(True, True)]


def make_group_keys(group: str, *names: str) -> dict[str, NestedKey]:
    """Return `{name: (group, name)}`, the keyword arguments of a loss's `set_keys`."""
    return {name: (group, name) for name in names}


def select_inputs(network: TensorDictModuleBase, data: TensorDictBase) -> TensorDictBase:
    """Return the entries of `data` that `network` declares as its inputs."""
    return data.select(*network.in_keys, strict=False)


def call_network(
    network: TensorDictModuleBase, parameters: TensorDictBase, data: TensorDictBase
) -> TensorDictBase:
    """Run a network with the given parameters, such as those of its target network.

    Returns:
        A shallow copy of `data`, with the network's outputs.
    """
    with parameters.to_module(network, preserve_module_state=False):
        return network(data.copy())


def call_critics(
    loss: LossModule, parameters: TensorDictBase, data: TensorDictBase, key: NestedKey
) -> Tensor:
    """Run each of SAC's critics, from stacked parameters. Return [n_critics, ..., n_agents, k]."""
    critics = parameters.unbind(0)
    return torch.stack([call_network(loss.qvalue_network, own, data)[key] for own in critics])


def get_policy_distribution(loss: LossModule, data: TensorDictBase) -> Any:
    """Return the distribution pi(. | o) of the loss's actor, with batch shape [..., n_agents]."""
    with loss.actor_network_params.to_module(loss.actor_network, preserve_module_state=False):
        return loss.actor_network.get_dist(data.copy())


def compute_entropy(policy: Distribution, n_samples: int = 1) -> Tensor:
    """Return the entropy of each agent's policy, shaped [..., n_agents, 1].

    Where there is no finite closed form, as for a Gaussian squashed by tanh, the result is the
    Monte Carlo estimate -log pi(a) over `n_samples` new actions a.
    """
    if has_analytic_entropy(policy):
        entropy = policy.entropy()
        if entropy.isfinite().all():
            return entropy.unsqueeze(-1)
    _, log_prob = sample_and_log_prob(policy, (n_samples,), reparameterize=policy.has_rsample)
    return -log_prob.mean(0).unsqueeze(-1)


def compute_td_target(loss: LossModule, minibatch: TensorDictBase, next_value: Tensor) -> Tensor:
    """Return the TD target y = r + gamma^n * (1 - terminated) * V(s').

    A truncated episode is not terminated, so its target bootstraps. n is 1 unless the minibatch
    holds n-step transitions.

    Args:
        loss: The loss, whose value estimator holds gamma and the keys.
        minibatch: The transitions.
        next_value: V(s'), shaped like the reward: [..., n_agents, 1], or [..., 1] for a team.

    Returns:
        The targets, without that last dimension.
    """
    estimator = loss.value_estimator
    if type(estimator) is not TD0Estimator or estimator.average_rewards:  # A user has chosen it.
        return estimator.value_estimate(minibatch.copy(), next_value=next_value).squeeze(-1)
    keys = estimator.tensor_keys
    reward, terminated = minibatch["next", keys.reward], minibatch["next", keys.terminated]
    if not next_value.shape == reward.shape == terminated.shape:
        raise ConfigError(
            f"The next value has the shape {list(next_value.shape)}, the reward "
            f"{list(reward.shape)} and terminated {list(terminated.shape)}, but all three must be "
            "equal. Check the output of the critic or mixer, and process_batch."
        )
    n = minibatch.get(keys.steps_to_next_obs, None)
    discount = estimator.gamma if n is None else estimator.gamma ** n.view_as(reward)
    return (reward + discount * (~terminated).int() * next_value).squeeze(-1)


def average_loss(loss: LossModule, values: Tensor, minibatch: TensorDictBase) -> Tensor:
    """Average a per-agent loss over the part of a minibatch that is learned from.

    That leaves out absent agents, and the padding and burn-in of sequences. With prioritized
    replay, the mean is weighted by the importance weights.

    Args:
        loss: The loss module, whose `loss_mask_key` says where the mask is.
        values: The loss of each sample and agent, shaped [..., n_agents] or [..., n_agents, 1].
        minibatch: The minibatch that `values` were computed from.
    """
    refuse_torchrl_options(loss, reduction="mean")
    key = STEP_MASK if loss.loss_mask_key == "auto" else loss.loss_mask_key
    mask = None if key is None else minibatch.get(key, None)
    return masked_mean(values, mask, get_importance_weights(loss, minibatch))


def get_importance_weights(loss: LossModule, minibatch: TensorDictBase) -> Tensor | None:
    """Return the importance weights of prioritized replay, or None if there are none."""
    is_used = getattr(loss, "use_prioritized_weights", True)
    return minibatch.get("priority_weight", None) if is_used else None


def get_agent_mask(loss: LossModule, minibatch: TensorDictBase) -> Tensor | None:
    """Return the loss mask [..., n_agents], or None if every agent is learned from."""
    return None if loss.loss_mask_key in ("auto", None) else minibatch[loss.loss_mask_key]


def masked_mean(values: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> Tensor:
    """Return the mean of `values` where `mask` is true, weighted by `weights`; 0 if it never is.

    `mask` and `weights` are optional, and cover the leading dimensions of `values`.
    """
    if mask is not None:
        mask = expand_like(mask, values)
        values = torch.where(mask, values, 0)  # A product with the mask would let NaN through.
    if weights is None:
        return values.mean() if mask is None else divide_by_total(values.sum(), mask.sum(), 1)
    weights = expand_like(weights, values)
    if mask is None:
        return divide_by_total((values * weights).sum(), weights.sum(), None)
    weights = weights * mask
    return divide_by_total((values * weights).sum(), weights.sum(), torch.finfo(weights.dtype).tiny)


def divide_by_total(numerator: Tensor, total: Tensor, at_least: float | None) -> Tensor:
    """Return the ratio of two sums, or two means, over the samples of a minibatch.

    If the minibatch is divided among ranks, `total` is replaced by its mean over the ranks. The
    mean of their results is then the ratio of the whole minibatch.
    """
    if (divide := _DIVIDE.get()) is not None:
        return divide(numerator, total)
    return numerator / (total if at_least is None else total.clamp(min=at_least))


@contextlib.contextmanager
def share_denominators(divide: Divide | None) -> Iterator[None]:
    """Let `divide` do the work of `divide_by_total` in the block. None keeps a rank's own total."""
    token = _DIVIDE.set(divide)
    try:
        yield
    finally:
        _DIVIDE.reset(token)


def mean_for_logging(values: Tensor, agent_mask: Tensor | None) -> Tensor:
    """Return the detached mean of `values` over the agents that are present."""
    return hide_masked(values, agent_mask).mean()


def hide_masked(values: Tensor, agent_mask: Tensor | None) -> Tensor:
    """Detach `values`, and put the others' mean where the mask is false, for use in logs."""
    values = values.detach()
    if agent_mask is None:
        return values
    with share_denominators(None):
        return torch.where(expand_like(agent_mask, values), values, masked_mean(values, agent_mask))


def expand_like(tensor: Tensor, other: Tensor) -> Tensor:
    """Expand `tensor` to the shape of `other`, aligning their leading dimensions."""
    padded_shape = (*tensor.shape, *(1 for _ in other.shape))
    return tensor.reshape(padded_shape[: other.ndim]).expand_as(other)


def refuse_torchrl_options(loss: LossModule, **defaults: Any) -> None:
    """Raise `ConfigError` if an option of TorchRL's base class is set that our `forward` ignores.

    Args:
        loss: The loss.
        **defaults: The value that each such attribute must keep.
    """
    for name, default in defaults.items():
        if getattr(loss, name) != default:
            raise ConfigError(
                f"{type(loss).__name__}.{name} is {getattr(loss, name)!r}, but this loss does not "
                f"implement that option of TorchRL's. Leave it at {default!r}, or return TorchRL's "
                "own loss from the algorithm's make_loss."
            )
