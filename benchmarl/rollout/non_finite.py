"""Traces a NaN or an infinity in collected data to the entry that first held it.

Within a step, causes come in the order: observation and state, action, next observation and state,
reward. The usual cost is one sum for each of these. All else happens only once a sum is not finite.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_right
from torch import Tensor, nn

from benchmarl.environments.vector.observations import mask_name
from benchmarl.errors import DivergedError
from benchmarl.tensordict_utils import FlatTensors, get_tensors
from benchmarl.utils import key_as_tuple

# The kinds of entry, in causal order. The first item says whether the entry is under "next".
_CAUSAL_ORDER = (
    (False, "observation"),
    (False, "state"),
    (False, "action"),
    (True, "observation"),
    (True, "state"),
    (True, "reward"),
)
# What simulators and distributions raise when they are given a NaN.
REFUSALS = (AssertionError, RuntimeError, ValueError)
_UNREAD = {"info", "collector"}
_TASK_ADVICE = (
    "Look in the task for a division by zero, such as by a distance, or for the logarithm, root or "
    "arc cosine of a value that is out of range."
)
_POLICY_ADVICE = "Lower experiment.lr, or set experiment.normalize_observations=true."
# Inputs of this size can overflow when they are squared or summed.
_HUGE = 1e15


@dataclasses.dataclass(frozen=True)
class Holder:
    """One value that is not finite, in an entry shaped [envs, time, ...]."""

    key: tuple[str, ...]
    index: tuple[int, ...]
    value: float

    def describe(
        self, group_map: Mapping[str, list[str]] | None = None, batch_dims: int = 2
    ) -> str:
        """Return, for example, "the reward of agent_1 (group 'agents') is nan"."""
        path, index = self.key[self.key[0] == "next" :], self.index[batch_dims:]
        name = ".".join(path)
        if len(path) > 1 and path[0] != "state" and index:
            agents = (group_map or {}).get(path[0], ())
            agent = agents[index[0]] if index[0] < len(agents) else f"agent {index[0]}"
            name, index = f"{'.'.join(path[1:])} of {agent} (group {path[0]!r})", index[1:]
        component = ", ".join(map(str, index)) if path[-1] != "reward" else ""
        return f"the {name} is {self.value:g}" + (component and f" in component {component}")


class BatchCheck:
    """Checks a collected batch, in two stages so that the host need not wait for a GPU.

    The constructor starts a copy of one number to the host. The caller has to read something else
    from the batch's device before `may_be_faulty`, as computing the batch's metrics does.
    """

    def __init__(self, batch: TensorDictBase):
        sums = [tensor.detach().sum() for _, tensor in list_causes(get_tensors(batch))]
        self._total = torch.stack(sums or [torch.zeros(())]).sum().to("cpu", non_blocking=True)

    @property
    def may_be_faulty(self) -> bool:
        """Whether a value is not finite, or finite ones have overflowed the sum."""
        return not math.isfinite(self._total.item())


def list_causes(tensors: FlatTensors) -> list[tuple[tuple[str, ...], Tensor]]:
    """Return the observations, states, actions and rewards that are floats, in causal order.

    The padding of a set of entities may hold anything, and so is replaced by zeros.
    """
    ranked = []
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and (rank := _get_rank(key)) is not None:
            path = key_as_tuple(key)
            mask = tensors.get((*path[:-1], mask_name(path[-1])))
            if mask is not None and mask.shape == tensor.shape[: mask.ndim]:
                tensor = torch.where(expand_right(mask.bool(), tensor.shape), tensor, 0)
            ranked.append((rank, path, tensor))
    return [entry[1:] for entry in sorted(ranked, key=lambda entry: entry[:2])]


@functools.lru_cache(maxsize=1024)
def _get_rank(key: NestedKey) -> int | None:
    path = key_as_tuple(key)
    is_next = path[0] == "next"
    if _UNREAD.isdisjoint(path):
        for rank, (is_outcome, kind) in enumerate(_CAUSAL_ORDER):
            if is_outcome == is_next and kind in path:
                return rank
    return None


def find_holder(key: NestedKey, tensor: Tensor, time_dim: int = 0) -> Holder | None:
    """Return a tensor's first value that is not finite, going along `time_dim` first."""
    places = (~tensor.isfinite()).nonzero()
    if not len(places):
        return None
    index = tuple(places[places[:, time_dim].argmin() if tensor.ndim else 0].tolist())
    return Holder(key_as_tuple(key), index, tensor[index].item())


def explain_batch(
    tensors: FlatTensors,
    first_frame: int,
    group_map: Mapping[str, list[str]] | None = None,
    *,
    policy: nn.Module | None = None,
    episode_starts: Tensor | None = None,
    clips_rewards: bool = False,
) -> str | None:
    """Say which entry first held a value that is not finite, or return None if none does.

    Args:
        tensors: The entries of a batch, shaped [envs, time, ...].
        first_frame: The number of frames that were collected before the batch.
        group_map: The names of each group's agents.
        policy: What chose the actions. Its weights are searched if an action is the first holder.
        episode_starts: For a batch of whole episodes, shaped [1, frames], where each begins.
        clips_rewards: Whether an infinite reward is harmless.
    """
    holders = []
    for key, tensor in list_causes(tensors):
        is_clipped = clips_rewards and key[-1] == "reward"
        if holder := find_holder(key, tensor.clamp(-1, 1) if is_clipped else tensor, time_dim=1):
            holders.append(holder)
    if not holders:
        return None
    first = min(holders, key=lambda holder: holder.index[1])  # Ties keep their causal order.
    env, step = first.index[:2]
    n_envs = len(next(iter(tensors.values())))
    frame = first_frame + step * n_envs + env + 1
    place = f"its step {first_frame // n_envs + step + 1:,}"
    if episode_starts is not None:
        starts = episode_starts[0, : step + 1].nonzero().flatten().tolist()
        env, place = len(starts) - 1, f"step {step - starts[-1] + 1} of its episode"
    is_start = first.key[0] != "next" and first.key[-1] != "action"
    when = f"{'before' if is_start else 'at'} {place} (frame {frame:,})"
    text = f"In environment {env}, {when}, {first.describe(group_map)}."
    if first.key[-1] == "action":
        return f"{text} {_explain_action(tensors, policy)}"
    if is_start:
        return f"{text} It comes from a reset. {_TASK_ADVICE}"
    also = [h for h in holders if h.index[1] == first.index[1] and h.key[-1] == "reward"]
    reward = " So is a reward of that step." if also and first not in also else ""
    return f"{text}{reward} All that came before was finite. {_TASK_ADVICE}"


def _explain_action(tensors: FlatTensors, policy: nn.Module | None) -> str:
    if policy is not None and (weights := explain_weights(policy)):
        return f"Before that, {weights}. {_POLICY_ADVICE}"
    cause = describe_huge_input(tensors) or "If the model is your own, look there"
    return f"The policy computed it from finite observations and weights. {cause}. {_POLICY_ADVICE}"


def explain_weights(module: nn.Module) -> str | None:
    """Name the first trained weight that is not finite, or return None."""
    for name, weight in module.named_parameters():
        if weight.requires_grad and (holder := find_holder(name, weight.detach())):
            return f"the weight {name} became {holder.value:g}"
    return None


def describe_huge_input(tensors: FlatTensors) -> str | None:
    """Name the first entry whose finite values are large enough to overflow, or return None."""
    for key, tensor in list_causes(tensors):
        if tensor.numel() and (size := tensor.nan_to_num(0, 0, 0).abs().max().item()) > _HUGE:
            return f"The {'.'.join(key[key[0] == 'next' :])} reaches {size:.3g}, which can overflow"
    return None


def join_causes(chunks: Sequence[FlatTensors]) -> FlatTensors:
    """Join the entries of `list_causes` along time. The last chunk may lack some of them."""
    return {
        key: torch.cat([chunk[key] for chunk in chunks if key in chunk], 1)
        for key in chunks[0]
        if _get_rank(key) is not None
    }


class FailedStepError(DivergedError):
    """A step has failed on a value that is not finite.

    Attributes:
        chunks: The steps that its caller has not seen, each shaped [envs, time, ...]. The last is
            the failed step's input, with the actions if they are known.
    """

    chunks: list[FlatTensors]


@contextlib.contextmanager
def explain_failed_step(
    part: str,
    current: TensorDictBase,
    policy: nn.Module,
    act: Callable[[TensorDictBase], TensorDictBase],
    group_map: Mapping[str, list[str]] | None,
) -> Iterator[None]:
    """If a step fails because a value is not finite, name that value instead.

    Simulators and distributions refuse a NaN with an error that does not say where it came from.
    `part` is "Collection" or "Evaluation", and `act` adds the actions to the input `current`.
    """
    try:
        yield
    except REFUSALS as error:
        inputs = current
        with contextlib.suppress(*REFUSALS), torch.no_grad():
            inputs = act(current)
        tensors = {key: tensor.unsqueeze(1) for key, tensor in get_tensors(inputs).items()}
        holders = (find_holder(key, tensor) for key, tensor in list_causes(tensors))
        if first := next(filter(None, holders), None):
            is_action = first.key[-1] == "action"
            cause = _explain_action(tensors, policy) if is_action else _TASK_ADVICE
            what = first.describe(group_map)
            text = f"{part} failed in environment {first.index[0]}: {what}. {cause}"
        elif weights := explain_weights(policy):
            text = f"{part} failed, since {weights}. {_POLICY_ADVICE}"
        else:
            raise
        failure = FailedStepError(text)
        failure.chunks = [tensors]
        raise failure from error
