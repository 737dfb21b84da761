"""Transitions for turn-based games, which run from an agent's action to its next turn."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.tensordict_utils import FlatTensors


class TurnBasedTransitions:
    """Rewrites a group's batches so that each transition ends at the acting agent's next turn.

    An action gets the "next" of the step after which its agent is active again, or its episode
    ends, and the sum of the rewards up to that step.

    If an agent is still waiting at the end of a batch, its action and all later steps are pending:
    they are held back and open the next batch. The batch keeps its shape because it is padded at
    the front with steps whose active mask is false. Later batches lag by the same `delay`, and so
    need no more padding.
    """

    def __init__(self, group: str):
        self._group = group
        self._mask_key = group, "mask"
        self._pending: FlatTensors = {}

    @property
    def delay(self) -> int:
        """The number of steps that are held back."""
        return self._pending[self._mask_key].shape[1] if self._pending else 0

    def has_waits(self, batch: TensorDictBase) -> bool:
        """Return whether any agent acts in `batch` and then has to wait for its next turn."""
        return bool((batch[self._mask_key] & ~self._find_wait_ends(batch)).any())

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Return the rewritten batch, which has the same shape [envs, time] as `batch`."""
        n_steps, tensors = batch.shape[1], dict(batch.items(True, True))
        if self._continues_pending(tensors):
            tensors = {
                key: torch.cat([self._pending[key].to(tensor.device), tensor], 1)
                for key, tensor in tensors.items()
            }
        elif not self.has_waits(batch):
            self._pending = {}
            return batch

        active = tensors[self._mask_key]  # [envs, time, agents]
        length = active.shape[1]
        time = torch.arange(length, device=active.device).view(1, -1, 1)
        # The step at which each wait ends, or `length` if it has not ended yet.
        wait_end = torch.where(self._find_wait_ends(tensors), time, length)
        wait_end = wait_end.flip(1).cummin(1).values.flip(1)
        first_pending = int(torch.where(active & (wait_end == length), time, length).min())
        n_ready = min(first_pending, n_steps)
        self._pending = {key: tensor[:, n_ready:].clone() for key, tensor in tensors.items()}

        # Entries without an agent dimension, such as the state, follow the first active agent.
        first_agent_end = wait_end.gather(2, active.byte().argmax(2, keepdim=True))
        step_end = torch.where(active.any(2, keepdim=True), first_agent_end, time)
        step_end = step_end.clamp(max=length - 1)
        agent_end = torch.where(active, wait_end.clamp(max=length - 1), step_end)

        # Negative indices are the padding.
        kept_steps = torch.arange(n_ready - n_steps, n_ready, device=active.device)
        result = batch.copy()
        for key, tensor in tensors.items():
            if isinstance(key, tuple) and key[0] == "next":
                end = agent_end if key[1] == self._group else step_end.squeeze(2)
                is_reward = key[1:] in (("reward",), (self._group, "reward"), (self._group, "cost"))
                tensor = _sum_rewards(tensor, end) if is_reward else _gather_steps(tensor, end)
            result.set(key, tensor[:, kept_steps.clamp(min=0)])
        # At a truncation every agent gets a final observation, but a mixer must count only the
        # agent that acted.
        result["next", *self._mask_key] &= result[self._mask_key] | ~result["next", "done"]
        is_real = (kept_steps >= 0).view(1, -1, 1)
        return result.set(self._mask_key, result[self._mask_key] & is_real)

    def _find_wait_ends(self, data: TensorDictBase | FlatTensors) -> Tensor:
        """Return a mask [envs, time, agents] of who is active or done after each step."""
        ends = data["next", *self._mask_key] | data["next", "done"]
        agent_done = data.get(("next", self._group, "done"), None)
        return ends if agent_done is None else ends | agent_done.squeeze(-1)

    def _continues_pending(self, tensors: FlatTensors) -> bool:
        """Return whether a batch follows the pending steps. A restore may restart the episodes."""
        pending, id_key = self._pending, ("collector", "traj_ids")
        if pending.keys() != tensors.keys() or len(pending[id_key]) != len(tensors[id_key]):
            return False
        if not pending[id_key].shape[1]:
            return False
        is_same_episode = pending[id_key][:, -1].cpu() == tensors[id_key][:, 0].cpu()
        return bool((is_same_episode | pending["next", "done"][:, -1, 0].cpu()).all())

    def state_dict(self) -> FlatTensors:
        return dict(self._pending)

    def load_state_dict(self, state: FlatTensors) -> None:
        self._pending = dict(state)


def _gather_steps(tensor: Tensor, steps: Tensor) -> Tensor:
    """Index the time dimension of `tensor` with `steps`, which may lack its last dimensions."""
    index = steps.view(*steps.shape, *[1] * (tensor.ndim - steps.ndim))
    return tensor.gather(1, index.expand_as(tensor))


def _sum_rewards(rewards: Tensor, last: Tensor) -> Tensor:
    """Sum the rewards from each step up to and including the step `last`."""
    totals = rewards.double().cumsum(1)
    return (_gather_steps(totals, last) - totals + rewards).to(rewards.dtype)
