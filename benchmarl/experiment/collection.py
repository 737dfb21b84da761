"""Acting in the training environments."""

from __future__ import annotations

import copy
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import ExplorationType, set_exploration_type

from benchmarl.compilation.compiler import Compiler
from benchmarl.environments.simulator import Simulator, TensorSimulator, explaining_nan
from benchmarl.experiment.compiled_steps import CompiledSteps
from benchmarl.experiment.console import say
from benchmarl.experiment.leaves import Leaves, from_leaves, leaves_of
from benchmarl.utils import RandomStream


class Collector:
    """Collects batches shaped [envs, time]. Episodes go on from one batch to the next."""

    def __init__(
        self,
        simulator: Simulator,
        policy: TensorDictModuleBase,
        *,
        steps: int,
        acts_on: str | None,
        stream: RandomStream,
        compiler: Compiler,
    ):
        """`acts_on` is the environments' device, if the policy is trained on another."""
        self.env = simulator.env
        self.policy = policy if acts_on is None else _copy_to(policy, acts_on)
        self.compiler = compiler
        self._simulator = simulator
        self._trained_policy = policy
        self._steps = steps
        self._stream = stream
        self._current: TensorDictBase | None = None
        self._episode_ids = torch.arange(self.env.batch_size[0])
        self._frames = self._iterations = 0
        self._compiled: CompiledSteps | None = None
        if isinstance(simulator, TensorSimulator):
            self._compiled = CompiledSteps(simulator, self.policy, self._transition, compiler)
        elif compiler.active:
            compiler.refuse("only VMAS environments are traced")

    def collect(self) -> TensorDictBase:
        self.update_policy_weights_()
        with (
            self._stream.active(),
            self._simulator.active(),
            torch.no_grad(),
            set_exploration_type(ExplorationType.RANDOM),
        ):
            rows = self._rollout()
        columns = {key: torch.stack([row[key] for row in rows], dim=1) for key in rows[0]}
        batch = from_leaves(columns, self.env, steps=self._steps)
        batch["collector"] = TensorDict(
            traj_ids=self._number_episodes(batch), batch_size=batch.shape
        )
        self._frames += batch.numel()
        self._iterations += 1
        return batch

    def update_policy_weights_(self) -> None:
        if self.policy is not self._trained_policy:
            self.policy.load_state_dict(self._trained_policy.state_dict())

    def _rollout(self) -> list[Leaves]:
        current = self.env.reset() if self._current is None else self._current
        if self._compiled is not None:
            self._compiled.begin_batch()
        rows: list[Leaves] = []
        while len(rows) < self._steps:
            made: list[Leaves] = []
            if self._compiled is not None and self.compiler.active:
                made, current = self._compiled.run(current, self._steps - len(rows))
            if not made:
                with explaining_nan(current):
                    row, current = self._transition(current)
                made = [leaves_of(row)]
            rows += made
            current = self.env.maybe_reset(current)
        self._current = current
        return rows

    def _transition(self, current: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """One row of the batch, and the next step's input. The compiled step is its trace."""
        row = self.env.step(self.policy(current.copy()))
        return row, self.env.step_mdp(row)

    def _number_episodes(self, batch: TensorDictBase) -> torch.Tensor:
        # Environment i of n has the episodes i, i + n, i + 2n and so on.
        ends = batch["next", "done"].squeeze(-1).cpu().long() * len(self._episode_ids)
        ids = self._episode_ids.unsqueeze(1) + ends.cumsum(1) - ends
        self._episode_ids = self._episode_ids + ends.sum(1)
        return ids

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy_state_dict": copy.deepcopy(self._trained_policy.state_dict()),
            "env_state_dict": self._simulator.state_dict(),
            "frames": self._frames,
            "iter": self._iterations,
            "current": None if self._current is None else leaves_of(self._current.clone()),
            "episode_ids": self._episode_ids,
            "stream": self._stream.state_dict(),
            "compiler": self.compiler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], *, same_environments: bool = True) -> bool:
        """Returns whether the episodes go on. If not, they restart."""
        self._trained_policy.load_state_dict(state["policy_state_dict"])
        self._frames, self._iterations = state["frames"], state["iter"]
        self._stream.load_state_dict(state["stream"])
        self.compiler.load_state_dict(state["compiler"])
        self._current = None
        if same_environments:
            self._simulator.load_state_dict(state["env_state_dict"])
        if not (same_environments and isinstance(self._simulator, TensorSimulator)):
            first_unused = state["episode_ids"].max().cpu() + 1
            self._episode_ids = torch.arange(len(self._episode_ids)) + first_unused
            return False
        self._episode_ids = state["episode_ids"].cpu()
        if unsaved := self._simulator.objects().unreadable:
            say(f"The scenario's {unsaved[0]} cannot be saved, and starts afresh.")
        if state["current"] is not None:
            self._current = from_leaves(state["current"], self.env).clone()
        return True


def _copy_to(policy: TensorDictModuleBase, device: str) -> TensorDictModuleBase:
    policy = copy.deepcopy(policy).to(device)
    for module in policy.modules():
        # `to` misses the bounds of a distribution.
        keywords = getattr(module, "distribution_kwargs", {})
        keywords.update({k: v.to(device) for k, v in keywords.items() if torch.is_tensor(v)})
    return policy
