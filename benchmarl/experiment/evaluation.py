"""Playing whole episodes with a policy, apart from training."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensordict
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from benchmarl.compilation.compiler import Compiler
from benchmarl.environments.building import EnvBuilder
from benchmarl.environments.simulator import Simulator, TensorSimulator
from benchmarl.experiment.config import ExperimentConfig
from benchmarl.experiment.leaves import from_leaves
from benchmarl.experiment.metrics import episode_metrics, group_value, over_groups
from benchmarl.experiment.stepping import Stepper
from benchmarl.experiment.transition import Transition
from benchmarl.policies.players import Lineup
from benchmarl.utils import RandomStream, derive_seed, eval_mode

# The protocol of Gorsane et al. 2022 plays the best policy for ten times the episodes.
ABSOLUTE_FACTOR = 10


@dataclasses.dataclass
class Evaluation:
    """One value for each episode. A group's return is the mean over its agents."""

    returns: dict[str, Tensor]
    lengths: Tensor
    _steps: list[TensorDictBase]  # Of all episodes, if they were kept. `rollouts` takes them over.
    further: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def rollouts(self) -> list[TensorDictBase]:
        """Made on demand, since cutting them can take longer than playing them."""
        if not self._steps:
            return []
        steps, self._steps = self._steps, []  # Or they would be in memory twice.
        episodes = tensordict.stack(steps, dim=1).refine_names(..., "time").unbind(0)
        return [e[:n] for e, n in zip(episodes, self.lengths.tolist(), strict=True)]

    @property
    def mean_returns(self) -> dict[str, float]:
        return {group: values.mean().item() for group, values in self.returns.items()}

    @property
    def mean_return(self) -> float:
        return over_groups(self.returns).mean().item()


class Evaluator:
    """Each environment plays one episode to its end, so short ones are not favoured.

    An evaluation's randomness follows from the seed and the frame count alone.
    """

    def __init__(
        self,
        builder: EnvBuilder,
        config: ExperimentConfig,
        groups: dict[str, list[str]],
        max_steps: int,
        compiler: Compiler,
        opponents: Lineup | None = None,
    ):
        """`groups` are those that are scored."""
        self.simulator = builder.build(config.evaluation_episodes, "evaluation")
        self.best_return = -math.inf
        self._best_weights: dict[str, Tensor] | None = None
        self._builder = builder
        self._config = config
        self._groups = groups
        self._max_steps = max_steps
        # It also holds the policy that is being evaluated.
        self._player = nn.ModuleDict({"opponents": opponents or Lineup()})
        self.stepper = self._stepper(self.simulator, compiler)

    def play(
        self,
        policy: nn.Module,
        frames: int,
        film: Callable[[TensorDictBase], None] | None = None,
    ) -> Evaluation:
        """`film` is called at each step of the first episode."""
        occasion = 0 if self._config.evaluation_static else frames
        evaluation = self._episodes(self.stepper, policy, occasion, film, keep=True)
        evaluation.further = self._further([evaluation])
        return evaluation

    def keep_if_best(self, policy: nn.Module, evaluation: Evaluation) -> None:
        if self._best_weights is None or evaluation.mean_return > self.best_return:
            self.best_return = evaluation.mean_return
            self._best_weights = copy.deepcopy(policy.state_dict())

    def play_best(self, policy: nn.Module) -> Evaluation:
        """The best evaluated weights, on episodes that did not choose them."""
        assert self._best_weights is not None
        # Tensors make ten times the environments cost little more than one time.
        rounds = 1 if isinstance(self.simulator, TensorSimulator) else ABSOLUTE_FACTOR
        n_envs = self._config.evaluation_episodes * ABSOLUTE_FACTOR // rounds
        simulator = self._builder.build(n_envs, "absolute")
        # Compiling would take longer than these few steps.
        stepper = self._stepper(simulator, self.stepper.compiler.for_part("", enabled=False))
        present = copy.deepcopy(policy.state_dict())
        policy.load_state_dict(self._best_weights)
        try:
            keep = bool(self._config.evaluation_metrics)
            played = [
                self._episodes(stepper, policy, f"absolute {i}", None, keep=keep)
                for i in range(rounds)
            ]
        finally:
            policy.load_state_dict(present)
            simulator.env.close(raise_if_closed=False)
        returns = {g: torch.cat([part.returns[g] for part in played]) for g in self._groups}
        lengths = torch.cat([part.lengths for part in played])
        return Evaluation(returns, lengths, [], self._further(played))

    def _further(self, played: list[Evaluation]) -> dict[str, list[float]]:
        wanted = self._config.evaluation_metrics
        rollouts = [rollout for part in played if wanted for rollout in part.rollouts]
        log_info = self._builder.task.log_info if "info" in wanted else None
        return episode_metrics(
            rollouts, log_info, self._groups if "agent_returns" in wanted else {}
        )

    def _stepper(self, simulator: Simulator, compiler: Compiler) -> Stepper:
        def follow(acted: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
            row = simulator.env.step(acted)
            return row, simulator.env.step_mdp(row)

        def act(current: TensorDictBase) -> TensorDictBase:
            return self._player["opponents"](self._player["policy"](current.copy()))

        return Stepper(simulator, self._player, Transition(act, follow), compiler)

    def _rows(self, stepper: Stepper, is_filmed: Callable[[], bool]) -> Iterator[TensorDictBase]:
        """While it `is_filmed`, the simulator is in the state after the row that is yielded."""
        env, left = stepper.simulator.env, self._max_steps
        current = env.reset()
        stepper.begin()
        while left:
            if made := stepper.compiled(current, 1 if is_filmed() else left):
                leaves = {key: leaf.clone() for key, leaf in made[0].items()}
                steps, current = leaves["next", "done"].shape[1], made[1]
                yield from from_leaves(leaves, env, steps).unbind(1)
            else:
                steps, (row, current) = 1, stepper.plain(current)
                yield row
            left -= steps
            if not stepper.simulator.may_step_past_end:
                current = env.maybe_reset(current)

    def _episodes(
        self,
        stepper: Stepper,
        policy: nn.Module,
        occasion: object,
        film: Callable[[TensorDictBase], None] | None,
        *,
        keep: bool,
    ) -> Evaluation:
        simulator, self._player["policy"] = stepper.simulator, policy
        env, seed = simulator.env, self._builder.seed
        deterministic = self._config.evaluation_deterministic_actions
        running = torch.ones(env.batch_size, dtype=torch.bool, device=env.device)
        lengths = torch.zeros_like(running, dtype=torch.long)
        returns = {g: torch.zeros(env.batch_size, device=env.device) for g in self._groups}
        rows = []

        def is_filmed() -> bool:
            return film is not None and bool(running[0])

        with (
            RandomStream(seed, "evaluation actions", occasion).active(),
            simulator.active(),
            eval_mode(policy),
            torch.no_grad(),
            set_exploration_type(
                ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
            ),
        ):
            env.set_seed(derive_seed(seed, "evaluation", occasion))
            for row in self._rows(stepper, is_filmed):
                if keep:
                    rows.append(row.copy())
                if film is not None and is_filmed():
                    film(row)
                for group, total in returns.items():
                    total += torch.where(running, group_value(row, group, "reward"), 0.0)
                lengths += running
                running &= ~row["next", "done"].squeeze(-1)
                if not running.any():
                    break
        if running.any():
            warnings.warn(
                f"Evaluation cut episodes short after {self._max_steps} steps, the task's "
                "max_steps. If they are meant to be longer, their returns are too low.",
                stacklevel=1,
            )
        return Evaluation(returns, lengths, rows)

    def forget_best(self) -> None:
        self.best_return, self._best_weights = -math.inf, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_return": self.best_return,
            "best_weights": self._best_weights,
            # A scenario may carry values from one episode to the next.
            "simulator": self.simulator.state_dict(),
            **self.stepper.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], *, same_environments: bool = True) -> None:
        self.best_return, self._best_weights = state["best_return"], state["best_weights"]
        self.stepper.load_state_dict(state)
        if same_environments:
            self.simulator.load_state_dict(state["simulator"])
