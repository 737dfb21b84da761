"""Factories of the built-in suites' environments.

Worker processes import these by name. They stand apart from the task classes, whose modules
import torch.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec

from benchmarl.environments.vector.adapters import (
    Adapter,
    Agent,
    ParallelAdapter,
    SingleAgentAdapter,
    StepResult,
)
from benchmarl.errors import ConfigError, suggest_nearest

# These draw with pygame, which needs no display, so they can render by default.
_PYGAME_PACKAGES = tuple(
    f"gymnasium.envs.{name}" for name in ("classic_control", "box2d", "toy_text")
)


def make_registered(spec: EnvSpec, **kwargs: Any) -> gymnasium.Env:
    """Call `gymnasium.make`, also in a worker process in which the id was never registered."""
    if str(spec.entry_point).startswith(_PYGAME_PACKAGES):
        kwargs.setdefault("render_mode", importlib.util.find_spec("pygame") and "rgb_array")
    return gymnasium.make(spec.id if spec.id in gymnasium.registry else spec, **kwargs)


class MpeAdapter(ParallelAdapter):
    """Adapts a Multi-Agent Particle Environment, with two shortcuts for speed.

    Its state is the concatenated observations, which its own `state()` would compute again. And
    it never draws from Python's or torch's global generator.
    """

    may_use_slow_rngs = False

    def __init__(self, make_env: Callable[..., Any], **kwargs: Any):
        super().__init__(make_env(**kwargs))

    def reset(self, seed: int) -> StepResult:
        self._last_step = super().reset(seed)
        return self._last_step

    def step(self, actions: dict[Agent, Any]) -> StepResult:
        self._last_step = super().step(actions)
        return self._last_step

    def get_state(self) -> np.ndarray:
        observations = self._last_step.observations
        return np.concatenate([observations[agent] for agent in self.agents], axis=None)


def make_foraging(rules: str = "paper", **kwargs: Any) -> gymnasium.Env:
    """Create a Level-Based Foraging environment whose episodes do not depend on each other."""
    from lbforaging.foraging import ForagingEnv

    class Foraging(ForagingEnv):
        def reset(self, seed: int | None = None, options: Any = None) -> Any:
            # The base class keeps players off the last episode's cells, which no replay can repeat.
            for player in self.players:
                player.position = None
            return super().reset(seed, options)

        def spawn_food(self, max_num_food: int, min_levels: Any, max_levels: Any) -> None:
            if rules == "paper" and self.max_food_level is None and not self.force_coop:
                max_levels = np.maximum(max_levels - 1, min_levels)
            super().spawn_food(max_num_food, min_levels, max_levels)

    # Its own step limit is a termination. The task's `max_steps` truncates instead.
    return Foraging(**{"max_episode_steps": np.inf, **kwargs})


def make_warehouse(reward_type: str, **kwargs: Any) -> gymnasium.Env:
    """Create a Multi-Robot Warehouse (RWARE) environment without a step limit of its own."""
    from rware.warehouse import RewardType, Warehouse

    if (member := RewardType.__members__.get(str(reward_type).upper())) is None:
        hint = suggest_nearest(str(reward_type), map(str.lower, RewardType.__members__))
        raise ConfigError(f"task.reward_type is {reward_type!r}, which RWARE lacks. {hint}")
    return Warehouse(reward_type=member, max_steps=None, **kwargs)


def adapt_mamujoco(**kwargs: Any) -> Adapter:
    """Create a MaMuJoCo environment, and return its adapter."""
    with contextlib.redirect_stderr(io.StringIO()):  # The import prints an unrelated notice.
        from gymnasium_robotics import mamujoco_v1

    return ParallelAdapter(mamujoco_v1.parallel_env(**kwargs))


class LifeLossAdapter(SingleAgentAdapter):
    """Adapts an Atari game so that no value bootstraps across a lost life (Mnih et al. 2015).

    The game goes on, so an episode and its return are still those of the whole game.
    """

    def reset(self, seed: int) -> StepResult:
        step = super().reset(seed)
        self._lives = {agent: info["lives"] for agent, info in step.infos.items()}
        return step

    def step(self, actions: dict[Agent, Any]) -> StepResult:
        step = super().step(actions)
        before, self._lives = self._lives, {a: info["lives"] for a, info in step.infos.items()}
        return step._replace(lost_lives=[a for a in step.alive if self._lives[a] < before[a]])


def adapt_atari(terminal_on_life_loss: bool, **kwargs: Any) -> Adapter:
    """Create an Atari environment with `make_atari`, and return its adapter."""
    adapter_class = LifeLossAdapter if terminal_on_life_loss else SingleAgentAdapter
    return adapter_class([make_atari(**kwargs)])


def make_atari(
    game: str,
    repeat_action_probability: float,
    frame_skip: int,
    screen_size: int,
    frame_stack: int,
    noop_max: int,
    full_action_space: bool,
) -> gymnasium.Env:
    """Create an Atari environment with the preprocessing of Machado et al. 2018.

    The arguments are explained in `conf/task/atari`. An observation is `{"frames": stack}`, where
    the stack is uint8 of shape `[screen_size, screen_size, frame_stack]`, with the newest last.
    """
    import ale_py
    from ale_py.roms import get_all_rom_ids

    if (game := str(game).lower()) not in get_all_rom_ids():
        hint = suggest_nearest(game, get_all_rom_ids())
        raise ConfigError(f"task.game is {game!r}, which is not an Atari game. {hint}")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env: gymnasium.Env = ale_py.AtariEnv(
        game,
        obs_type="grayscale",
        frameskip=1,
        repeat_action_probability=repeat_action_probability,
        full_action_space=full_action_space,
        render_mode="rgb_array",
    )
    env = wrappers.AtariPreprocessing(env, noop_max, frame_skip, screen_size)
    env = wrappers.FrameStackObservation(env, frame_stack)
    stack = spaces.Box(0, 255, (screen_size, screen_size, frame_stack), np.uint8)
    return wrappers.TransformObservation(
        env, lambda frames: {"frames": np.moveaxis(frames, 0, -1)}, spaces.Dict(frames=stack)
    )
