"""Collecting batches of training data by running the policy in the training environments."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import ExplorationType, set_exploration_type

from benchmarl.algorithms.components.exploration import RandomActions
from benchmarl.compilation.api import Compiler
from benchmarl.environments.dtypes import conform_saved_input
from benchmarl.environments.simulator import Simulator
from benchmarl.errors import DivergedError
from benchmarl.models.recurrent import stored_key
from benchmarl.policies.opponent_policies import JointPolicy
from benchmarl.rng import RandomStream
from benchmarl.rollout.non_finite import FailedStepError, explain_batch, join_causes
from benchmarl.rollout.policy_holder import PolicyHolder
from benchmarl.rollout.resetter import Resetter
from benchmarl.rollout.stepper import Rollout, Stepper
from benchmarl.tensordict_utils import (
    FlatTensors,
    TensorDictBuilder,
    detach_if_needed,
    flatten_tensors,
    unflatten_tensors,
)


class Collector:
    """Collects batches shaped [envs, time]. Episodes continue from one batch to the next.

    Unlike TorchRL's collector, its state includes the simulator and the current observation, so a
    restored run continues in the middle of its episodes.

    Args:
        simulator: The training environments.
        policy: The policy that the algorithm built for collection.
        steps: The number of steps that each environment contributes to a batch.
        sampling_device: The environments' device, if the policy is trained on another one. A
            copy of the policy then acts there.
        stream: The random number stream for exploration.
        compiler: Compiles the step of policy and simulator.
        random_frames: Batches that begin before this many frames use `random_actions`.
        random_actions: Modules that replace the policy's actions with uniformly random ones.
        with_grad: Whether a batch keeps its autograd graph through the simulator.
        opponents: Policies that act after `policy`, and overwrite their groups' actions.

    Attributes:
        env: The training environments, as one batched TorchRL environment.
        episode_starts: Booleans shaped [envs, time] that mark the first step of each episode in
            the latest batch.
        is_exhausted: Whether no further batch will come, as at the end of a journal.
    """

    plays_whole_episodes: ClassVar[bool] = False
    is_exhausted = False

    def __init__(
        self,
        simulator: Simulator,
        policy: TensorDictModuleBase,
        *,
        steps: int,
        sampling_device: str | None,
        stream: RandomStream,
        compiler: Compiler,
        random_frames: int = 0,
        random_actions: Sequence[RandomActions] = (),
        with_grad: bool = False,
        opponents: JointPolicy | None = None,
    ):
        self.env = simulator.env
        self.policies = PolicyHolder(policy, sampling_device)
        self.compiler = compiler
        self.episode_starts = torch.zeros(0, dtype=torch.bool)
        self._simulator = simulator
        self._steps = steps
        self._stream = stream
        self._random_frames, self._random_actions = random_frames, random_actions
        self._with_grad = with_grad
        self._opponents = opponents or JointPolicy()

        self._frames = self._iterations = 0
        self._current: TensorDictBase | None = None  # The input of the next step.
        self._episode_ids = np.arange(self.env.batch_size[0])
        self._is_episode_start = np.ones(self.env.batch_size[0], dtype=bool)
        self._batch_builder: TensorDictBuilder | None = None

        all_policies = torch.nn.ModuleList([self.policies.current, self._opponents])
        self.stepper = Stepper(
            simulator,
            all_policies,
            self._act,
            compiler,
            _rename_hidden_states,
            waits_for_all=self.plays_whole_episodes and simulator.may_step_past_end,
        )
        self.resets = Resetter(simulator, compiler)
        if with_grad:
            simulator.allow_gradients()
            self.stepper.physics_compiler.enabled = False
            if compiler.active:
                compiler.fall_back_to_eager("experiment.collect_with_grad needs the autograd graph")

    @property
    def policy(self) -> torch.nn.Module:
        """The policy that acts in collection and evaluation. A callback may assign another."""
        return self.policies.current.module

    @policy.setter
    def policy(self, policy: torch.nn.Module) -> None:
        self.policies.replace(policy)

    def wait_for_batch(self) -> bool:
        """Wait briefly, and return whether `collect` can run without waiting for clients."""
        return True

    def get_counters(self) -> dict[str, float]:
        """Return further totals to log."""
        return {}

    def collect(self, *, is_counted: bool = True) -> TensorDictBase:
        """Collect the next batch.

        Args:
            is_counted: Whether the batch counts toward the run's frames. One that only refills a
                replay buffer after a restore does not.

        Returns:
            A TensorDict shaped [envs, time]. Each group's entries are nested under its name, with
            the shape [envs, time, agents, ...]. The results of a step are under "next", and
            `("collector", "traj_ids")` numbers the episodes.
        """
        self.update_policy_weights_()
        for random_actions in self._random_actions:
            # Switching with a tensor lets one compiled graph serve the whole run.
            random_actions.eps.fill_(self._frames < self._random_frames)

        with (
            self._stream.active(),
            self._simulator.active(),
            torch.set_grad_enabled(self._with_grad),
            set_exploration_type(ExplorationType.RANDOM),
        ):
            first_input = self.env.reset() if self._current is None else self._current
            chunks, next_input = self._play(first_input)
            if self._with_grad:
                self._simulator.detach_state()
            self._current = detach_if_needed(next_input)

        batch = self._assemble_batch(chunks)
        if is_counted:
            self._frames += batch.numel()
            self._iterations += 1
        return batch

    def update_policy_weights_(self) -> None:
        """Copy the trained weights to the sampling device, if that is a different one."""
        if self.policies.device_copies:
            self.policies.update_device_copies()

    def count_from(self, frames: int, iterations: int) -> None:
        """Set the counters, for a checkpoint that has no state of this collector."""
        self._frames, self._iterations = frames, iterations

    def _play(self, first_input: TensorDictBase) -> tuple[list[FlatTensors], TensorDictBase]:
        """Return the steps of a batch in chunks shaped [envs, time], and the next step's input."""
        self.resets.begin(first_input, self._steps)
        rollout = Rollout(self.stepper, first_input, self._steps, reset=self.resets)
        chunks: list[FlatTensors] = []
        with self._trace_failure(chunks):
            chunks.extend(chunk.to_tensors() for chunk in rollout)
        return chunks, rollout.current

    @contextlib.contextmanager
    def _trace_failure(self, chunks: list[FlatTensors]) -> Iterator[None]:
        """If a step fails on a value that is not finite, look for its origin in `chunks`."""
        try:
            yield
        except FailedStepError as error:
            tensors = join_causes([*chunks, *error.chunks])
            names = self.stepper.agent_names
            text = explain_batch(tensors, self._frames, names, policy=self.policy)
            raise DivergedError(text or str(error)) from error.__cause__

    def _act(self, current: TensorDictBase) -> TensorDictBase:
        current_policy = self.policies.current
        policy = current_policy if current_policy.is_replaced else current_policy.built
        with_actions = policy(current.copy())
        for random_actions in self._random_actions:
            with_actions = random_actions(with_actions)
        return self._opponents(with_actions)

    def _assemble_batch(self, chunks: list[FlatTensors]) -> TensorDictBase:
        """Copy the chunks into a new batch, which a callback may keep."""
        tensors = concatenate_chunks(chunks)
        tensors["collector", "traj_ids"] = self._number_episodes(tensors["next", "done"])
        if self._batch_builder is not None and self._batch_builder.fits(tensors):
            return self._batch_builder.build(tensors)
        batch = unflatten_tensors(tensors, self.env, steps=self._steps)
        self._batch_builder = TensorDictBuilder(batch)
        return batch

    def _number_episodes(self, done: torch.Tensor) -> torch.Tensor:
        """Return each step's episode number, given `done`, and update `episode_starts`."""
        # NumPy is several times as fast as torch on so few values. Both arrays get one more step,
        # which is the first of the next batch.
        starts = np.concatenate(
            [self._is_episode_start[:, None], done.numpy(force=True)[..., 0]], 1
        )
        self._is_episode_start = starts[:, -1]
        self.episode_starts = torch.from_numpy(starts[:, :-1].copy())
        # Environment i of n has the episodes i, i + n, i + 2n and so on.
        if done.is_cuda:  # A batch may have millions of steps, so the GPU numbers them.
            first = torch.from_numpy(self._episode_ids[:, None]).to(done.device, non_blocking=True)
            self._episode_ids = self._episode_ids + len(starts) * starts[:, 1:].sum(1)
            ends = done[..., 0].long()
            return first + len(starts) * (ends.cumsum(1) - ends)
        ids = len(starts) * starts.astype(np.int64)
        ids[:, 0] = self._episode_ids
        ids = ids.cumsum(1)
        self._episode_ids = ids[:, -1]
        return torch.from_numpy(ids[:, :-1].copy()).to(done.device)

    def state_dict(self) -> dict[str, Any]:
        """Return the policy's weights and all that the running episodes need to continue."""
        return {
            **self.policies.state_dict(),
            "env_state_dict": self._simulator.state_dict(),
            "frames": self._frames,
            "iter": self._iterations,
            "current": None if self._current is None else flatten_tensors(self._current.clone()),
            "episode_ids": torch.tensor(self._episode_ids),
            "is_new": torch.tensor(self._is_episode_start),
            "stream": self._stream.state_dict(),
            "resets": self.resets.state_dict(),
            **self.stepper.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], *, same_environments: bool = True) -> bool:
        """Load a state, and return whether its episodes continue. If not, they restart.

        They restart if the simulator cannot be restored, or if `same_environments` is false
        because the task or the number of environments has changed.
        """
        self.policies.load_state_dict(state)
        self._frames, self._iterations = state["frames"], state["iter"]
        self._stream.load_state_dict(state["stream"])
        self.stepper.load_state_dict(state)
        self.resets.load_state_dict(state.get("resets", {}))
        self._current = None
        if same_environments:
            self._simulator.load_state_dict(state["env_state_dict"])
        if not same_environments or self._simulator.why_unrestored:
            first_unused = int(state["episode_ids"].max()) + 1
            self._episode_ids = np.arange(len(self._episode_ids)) + first_unused
            self._is_episode_start = np.ones_like(self._is_episode_start)
            return False
        self._episode_ids = np.array(state["episode_ids"].tolist())
        self._is_episode_start = np.array(state["is_new"].tolist())
        if state["current"] is not None:
            self._current = unflatten_tensors(state["current"], self.env).clone()
            self._current = conform_saved_input(self._current, self.env)
        return True


def concatenate_chunks(chunks: list[FlatTensors]) -> FlatTensors:
    """Join chunks shaped [envs, time, ...] along time, in new memory."""
    if len(chunks) == 1:
        return {key: t.clone(memory_format=torch.contiguous_format) for key, t in chunks[0].items()}
    return {key: torch.cat([chunk[key] for chunk in chunks], 1).contiguous() for key in chunks[0]}


def _rename_hidden_states(step: TensorDictBase) -> TensorDictBase:
    """Drop the entries whose names begin with "_", but keep hidden states under a public name.

    A recurrent model that finds its hidden state under the private name takes a single step,
    whereas in training it has to run over a whole sequence.
    """
    private_keys = [
        key
        for key in step.keys(True, True)
        if (key if isinstance(key, str) else key[-1]).startswith("_")
    ]
    if not private_keys:
        return step
    hidden_states = {stored_key(key): step[key] for key in private_keys if ("next", key) in step}
    return step.exclude(*private_keys).update(hidden_states)
