"""Collecting batches of whole episodes, for `experiment.episodes`."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from benchmarl.rollout.collector import Collector, concatenate_chunks
from benchmarl.rollout.stepper import Rollout
from benchmarl.tensordict_utils import FlatTensors, TensorDictBuilder, unflatten_tensors


class EpisodeCollector(Collector):
    """Plays one whole episode in each environment, of at most `steps` steps.

    A batch is shaped [1, frames], and holds the episodes one after another in the order of their
    environments. An environment whose episode has ended steps on until all have, but those steps
    are dropped, so a batch has no padding.
    """

    plays_whole_episodes = True
    _keys: list[Any] | None = None  # The keys of the batches that `_batch_builder` builds.

    def _play(self, first_input: TensorDictBase) -> tuple[list[FlatTensors], TensorDictBase]:
        self.resets.begin(first_input, n_steps=0)  # No graph is needed for partial resets.
        may_step_past_end = self._simulator.may_step_past_end
        reset = None if may_step_past_end else self.env.maybe_reset
        rollout = Rollout(self.stepper, first_input, self._steps, reset=reset)
        chunks: list[FlatTensors] = []
        has_ended = np.zeros(self.env.batch_size[0], dtype=bool)
        with self._trace_failure(chunks):
            for chunk in rollout:
                chunks.append(chunk.to_tensors())
                has_ended |= chunks[-1]["next", "done"].numpy(force=True).any((1, 2))
                if has_ended.all():
                    break
        if not self.stepper.traces_the_simulator:
            return chunks, self.env.reset()
        current = rollout.current
        if not has_ended.all():
            current = current.copy().set("done", torch.ones_like(current["done"]))
        return chunks, self.resets(current)

    def _assemble_batch(self, chunks: list[FlatTensors]) -> TensorDictBase:
        steps = chunks[0] if len(chunks) == 1 else concatenate_chunks(chunks)
        done = steps["next", "done"].numpy(force=True)[..., 0]
        has_ended = done.any(1)
        lengths = np.where(has_ended, done.argmax(1) + 1, done.shape[1])
        envs, times = (np.arange(done.shape[1]) < lengths[:, None]).nonzero()
        device = steps["next", "done"].device
        index = tuple(torch.from_numpy(each[None]).to(device) for each in (envs, times))
        tensors = {key: tensor[index] for key, tensor in steps.items()}
        if not has_ended.all():
            self._truncate(tensors, torch.from_numpy(lengths.cumsum()[~has_ended] - 1))

        ids = torch.from_numpy(self._episode_ids[envs][None])
        tensors["collector", "traj_ids"] = ids.to(device)
        self._episode_ids = self._episode_ids + len(lengths)
        self.episode_starts = torch.from_numpy((times == 0)[None])
        if self._batch_builder is not None and self._keys == list(tensors):
            return self._batch_builder.build(tensors, ids.shape)
        batch = unflatten_tensors(tensors, self.env, steps=len(times), n_envs=1)
        self._batch_builder, self._keys = TensorDictBuilder(batch), list(tensors)
        return batch

    def _truncate(self, tensors: FlatTensors, last_frames: torch.Tensor) -> None:
        """End the episodes that were still running at these frames, as a time limit would."""
        warnings.warn(
            f"Collection cut episodes short after {self._steps} steps, the task's max_steps. If "
            "they are meant to be longer, raise max_steps.",
            stacklevel=1,
        )
        for key, tensor in tensors.items():
            if key[0] == "next" and key[-1] in ("done", "truncated"):
                tensor[0, last_frames] = True
