"""A `FunctionalEnv` as a batched TorchRL environment."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase

from benchmarl.compilation.trace.random_draws import NoiseStream, draw_from, make_device_stream
from benchmarl.environments.functional.interface import FunctionalEnv, Observation, State
from benchmarl.environments.functional.validation import choose_first_actions, describe_paid_dead
from benchmarl.environments.vector.actions import ActionCodec
from benchmarl.environments.vector.torchrl_env import infer_spec, make_action_spec
from benchmarl.errors import SimulatorError
from benchmarl.rng import derive_seed
from benchmarl.utils import DEVICE_TYPING


class FunctionalEnvWrapper(EnvBase):
    """Plays a batch of episodes. One that has ended keeps its state and flags, and pays nothing.

    A group whose agents may die or wait gets a "mask" and its own done flags, with the meaning that
    they have in a `VectorEnvWrapper`.

    Attributes:
        rules: The environment that is played.
        state: The current state of all episodes.
        generator: The source of all of the environment's randomness.
        may_end_early: Whether an episode can end before `rules.max_steps`.
        recorder: While a step or a reset is traced, the trace's recorder.
    """

    def __init__(
        self, rules: FunctionalEnv, n_envs: int, seed: int | None, device: DEVICE_TYPING = "cpu"
    ):
        super().__init__(device=torch.device(device), batch_size=[n_envs])
        self.rules, self._longest = rules, rules.max_steps
        self._groups = rules.get_groups()
        self.group_map = {
            name: [f"{'agent' if len(self._groups) == 1 else name}_{i}" for i in range(n_agents)]
            for name, (n_agents, _) in self._groups.items()
        }
        # A reset draws on the CPU, so that an eager one gives the same starts on every device.
        self.generator = NoiseStream()
        self.generator.on_device = make_device_stream(self.device)
        self.recorder: Any = None
        self.state = self._make_state()
        self._make_specs()
        self._set_seed(seed)

    def _make_specs(self) -> None:
        """Find out from one step, which is discarded, what the environment returns."""
        observed = self.rules.observe(self.state)
        actions = choose_first_actions(self._groups, observed, self.batch_size[0])
        with self._own_random_stream():
            transition = self.rules.step(dict(self.state), actions)
        ends = transition.terminated, transition.truncated, observed.alive
        self.may_end_early = any(each is not None for each in ends)
        self._can_truncate = (
            transition.truncated is not None or not self.rules.time_limit_terminates
        )

        output = self._make_first_output()
        done_keys = [key for key in ("done", "terminated", "truncated") if key in output]
        self.full_observation_spec = infer_spec(output.exclude(*done_keys), self.device)
        self.full_done_spec = infer_spec(output.select(*done_keys), self.device)
        action_specs, reward_specs = {}, {}
        self._bounds: dict[str, tuple[Tensor, Tensor]] = {}
        for name, (_, space) in self._groups.items():
            shape, codec = output[name].shape, ActionCodec(space, name)
            spec = make_action_spec(codec).to(self.device).expand(*shape, *codec.shape)
            action_specs[name] = Composite(action=spec, shape=shape, device=self.device)
            reward = TensorDict({"reward": torch.zeros(*shape, 1)}, shape)
            reward_specs[name] = infer_spec(reward, self.device)
            if isinstance(space, spaces.Box):
                low, high = (torch.tensor(b, device=self.device) for b in (codec.low, codec.high))
                self._bounds[name] = low, high
        self.full_action_spec = Composite(action_specs, shape=self.batch_size, device=self.device)
        self.full_reward_spec = Composite(reward_specs, shape=self.batch_size, device=self.device)

    def _set_seed(self, seed: int | None) -> None:
        if seed is None:
            self.generator.seed()
        else:
            # With the global generator's seed, random actions would correlate with the episodes.
            self.generator.manual_seed(derive_seed(seed, "game"))
        if self.generator.on_device is not None:
            self.generator.on_device.manual_seed(derive_seed(self.generator.initial_seed(), "GPU"))

    @contextlib.contextmanager
    def _own_random_stream(self) -> Iterator[None]:
        """Make torch draw from `generator`. A trace only records that it has to."""
        if self.recorder is None:
            with draw_from(self.generator):
                yield
            return
        outer_stream, self.recorder.stream = self.recorder.stream, self.generator
        try:
            yield
        finally:
            self.recorder.stream = outer_stream

    def _make_state(self) -> State:
        (n_envs,) = self.batch_size
        with self._own_random_stream():
            state = {**self.rules.reset(n_envs), "step": torch.zeros(n_envs, dtype=torch.long)}
        # Each entry gets its own memory, even if it is a view of another or of an option.
        options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        return {name: value.to(self.device, **options) for name, value in state.items()}

    def _reset(self, tensordict: TensorDictBase | None = None, **_: object) -> TensorDictBase:
        state = self._make_state()
        reset_mask = None if tensordict is None else tensordict.get("_reset", None)
        if reset_mask is not None and not reset_mask.all():
            state = {name: _where(reset_mask, new, self.state[name]) for name, new in state.items()}
        self.state.update(state)
        return self._make_first_output()

    def _make_first_output(self) -> TensorDictBase:
        flags = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)
        return self._make_output(self.rules.observe(dict(self.state)), flags, flags, rewards=None)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        rules, state = self.rules, self.state
        if rules.max_steps > self._longest:
            raise SimulatorError(
                f"max_steps has risen from {self._longest} to {rules.max_steps}, but the run was "
                "built for the first. Start with the largest value, and lower it in on_setup."
            )
        was_done = tensordict["done"].view(-1) if "done" in tensordict else None
        was_terminated = tensordict["terminated"].view(-1) if was_done is not None else None
        is_running = state["step"] < rules.max_steps
        if self.may_end_early and was_done is not None:
            is_running = is_running & ~was_done

        actions = {name: tensordict.get((name, "action")) for name in self._groups}
        actions |= {name: actions[name].clamp(*bounds) for name, bounds in self._bounds.items()}
        with self._own_random_stream():
            changes, rewards, terminated, truncated = rules.step(dict(state), actions)
        state.update({name: _where(is_running, new, state[name]) for name, new in changes.items()})
        state["step"] = state["step"] + is_running
        observed = rules.observe(dict(state))

        is_at_limit = state["step"] >= rules.max_steps
        terminated = torch.zeros_like(is_at_limit) if terminated is None else terminated
        if rules.time_limit_terminates:
            terminated = terminated | is_at_limit
        if observed.alive is not None and observed.alive.keys() == self._groups.keys():
            terminated = terminated | ~torch.cat(list(observed.alive.values()), 1).any(1)
        if self.may_end_early and was_terminated is not None:
            terminated = torch.where(is_running, terminated, was_terminated)
        is_cut = is_at_limit | ~is_running
        truncated = (is_cut if truncated is None else is_cut | truncated) & ~terminated
        rewards = {name: _where(is_running, reward.float(), 0) for name, reward in rewards.items()}
        for name in observed.alive or ():
            was_dead = tensordict.get((name, "terminated"), None)
            if was_dead is not None and (was_dead.squeeze(-1) & (rewards[name] != 0)).any():
                raise SimulatorError(f"{type(rules).__name__}.step {describe_paid_dead(name)}.")
        return self._make_output(observed, terminated, truncated, rewards)

    def _make_output(
        self,
        observed: Observation,
        terminated: Tensor,
        truncated: Tensor,
        rewards: Mapping[str, Tensor] | None,
    ) -> TensorDictBase:
        """Return the output of a step, or without `rewards` that of a reset.

        It holds copies, so that an in-place edit of a batch cannot reach the state.
        """
        output: dict[str, Any] = _make_done_flags(terminated, truncated)
        if not self._can_truncate:
            del output["truncated"]
        if observed.state is not None:
            output["state"] = _copy_as_input(observed.state)
        infos = observed.info or {}
        if shared_infos := {name: v for name, v in infos.items() if isinstance(v, Tensor)}:
            output["info"] = _copy_infos(shared_infos)
        for name, (n_agents, _) in self._groups.items():
            shape = (*self.batch_size, n_agents)
            agents: dict[str, Any] = {"observation": _copy_as_input(observed.observation[name])}
            if isinstance(group_infos := infos.get(name), Mapping):
                agents["info"] = _copy_infos(group_infos)
            if name in (masks := observed.action_mask or {}):
                agents["action_mask"] = masks[name].clone()
            alive, acting = ((each or {}).get(name) for each in (observed.alive, observed.acting))
            if alive is not None or acting is not None:
                agents |= _mark_absent_agents(agents, alive, acting, terminated, truncated)
            if rewards is not None:
                agents["reward"] = rewards[name].view(shape[0], -1, 1).expand(*shape, 1).clone()
            output[name] = TensorDict(agents, shape, device=self.device)
        return TensorDict(output, self.batch_size, device=self.device)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write actions that are uniformly random among the legal ones."""
        tensordict = super().rand_action(tensordict)
        for name, is_legal in (self.rules.observe(dict(self.state)).action_mask or {}).items():
            scores = torch.rand(is_legal.shape, device=self.device) + is_legal
            tensordict.set((name, "action"), scores.argmax(-1))
        return tensordict

    def render(self, **_: Any) -> Any:
        """Return an RGB image of the first episode."""
        return self.rules.render(
            {name: rows[0].detach().cpu() for name, rows in self.state.items()}
        )


def _where(condition: Tensor, value: Tensor, other: Tensor | float) -> Tensor:
    """Call `torch.where` with a condition that has only the leading dimensions of `value`."""
    if condition.shape[1:] == (1,):
        condition = condition.squeeze(1)
    condition = condition.reshape(*condition.shape, *[1] * (value.ndim - condition.ndim))
    return torch.where(condition, value, other).contiguous()


def _copy_as_input(value: Tensor) -> Tensor:
    """Return a copy for a model to read. Images stay bytes, and all else becomes float32."""
    dtype = torch.uint8 if value.dtype == torch.uint8 else torch.float32
    return value.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _copy_infos(infos: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.to(torch.float32, copy=True).unsqueeze(-1) for name, value in infos.items()}


def _make_done_flags(terminated: Tensor, truncated: Tensor) -> dict[str, Tensor]:
    flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
    return {name: value.unsqueeze(-1).clone() for name, value in flags.items()}


def _mark_absent_agents(
    agents: Mapping[str, Tensor],
    alive: Tensor | None,
    acting: Tensor | None,
    terminated: Tensor,
    truncated: Tensor,
) -> dict[str, Tensor]:
    """Return a group's "mask" and done flags, and what its inactive agents see."""
    observation, action_mask = agents["observation"], agents.get("action_mask")
    everyone = torch.ones_like(alive if acting is None else acting)  # type: ignore[arg-type]
    alive = everyone if alive is None else alive
    acts = alive & (everyone if acting is None else acting) & ~terminated.unsqueeze(1)
    if action_mask is not None:
        acts = acts & action_mask.any(-1)
    # A truncated agent gets its last observation, for its value to bootstrap from.
    is_truncated = alive & truncated.unsqueeze(1)
    mask = acts | is_truncated
    entries = _make_done_flags(~alive | terminated.unsqueeze(1), is_truncated)
    entries |= {"mask": mask, "observation": _where(mask, observation, 0)}
    if action_mask is not None:  # The policy would give NaN for an agent without a legal action.
        entries["action_mask"] = action_mask | ~acts.unsqueeze(-1)
    return entries
