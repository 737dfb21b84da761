"""Evaluating a run's policy during training, and keeping track of the best one."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarl.compilation.api import Compiler
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.limits import is_built_in
from benchmarl.environments.builder import EnvBuilder
from benchmarl.environments.simulator import Simulator, TensorSimulator
from benchmarl.main_metric import EPISODE_COST, RETURN, measure_excess
from benchmarl.policies.current import can_load
from benchmarl.policies.opponent_policies import JointPolicy
from benchmarl.policies.policy_state import capture_values, plan_restore
from benchmarl.provenance import is_shipped
from benchmarl.python_state.restoration import Overlay, Write
from benchmarl.rollout.env_limits import check_episodes
from benchmarl.rollout.episode_runner import EpisodeRunner, StepCallback
from benchmarl.rollout.evaluation_result import Evaluation, StepStore, add_highest_cost
from benchmarl.rollout.stepper import Stepper
from benchmarl.rollout.task_watch import TaskSnapshot

# The "absolute metric" of Gorsane et al. 2022 plays the best policy for ten times the episodes.
ABSOLUTE_FACTOR = 10
# At most this many of those episodes are played in one batch of environments.
MAX_ABSOLUTE_ENVS = 100_000


class Evaluator:
    """Evaluates policies in environments of its own, and remembers the best policy so far.

    An evaluation's randomness follows from the seed and the frame count alone, so evaluating never
    changes what is learned. The user may change the environments between evaluations, as a
    curriculum does. The best policy is then evaluated again, so that it is always the best on the
    task as it is now. It has the highest value of the task's main metric, and among equals, as with
    win rates of 0 or 1, the highest return. If the run learns from a cost, it is first of all the
    policy that exceeds the budget least.

    Args:
        builder: Builds the evaluation environments, one for each episode.
        config: Provides the `evaluation_*` options.
        groups: The groups that are scored, each with the names of its agents.
        max_steps: The number of steps after which an episode is truncated.
        compiler: Compiles the step of policy and simulator.
        opponents: Policies that act after the evaluated one, and overwrite their groups' actions.
        learns_from_cost: Whether a group's algorithm has `needs_cost`. Any other may keep a budget
            only before it has learned anything.

    Attributes:
        simulator: The evaluation environments.
        best_return: The best policy's mean return, or -inf before the first evaluation.
        plays_episodes: Whether the episodes are its own, and not those of outside clients.
        can_score: False if the only episodes are those that another run's policies have played.
    """

    plays_episodes = can_score = True

    def __init__(
        self,
        builder: EnvBuilder,
        config: ExperimentConfig,
        groups: dict[str, list[str]],
        max_steps: int,
        compiler: Compiler,
        opponents: JointPolicy | None = None,
        *,
        learns_from_cost: bool = False,
    ):
        check_episodes(builder.task, config)
        self._learns_from_cost = learns_from_cost
        self._builder, self._config = builder, config
        self.simulator = builder.build(config.evaluation_episodes, "evaluation")

        self.best_return = -math.inf
        self._best_scores: dict[str, float] = {}  # By name, since a task's main metric can change.
        self._best_weights: dict[str, Tensor] | None = None
        self._best_values: dict[str, Any] | None = None  # What its state dict leaves out.
        self._best_seed_key: int | str | None = None
        self._is_best_stale = False  # Whether `best_return` was earned before the task changed.

        self._was_task_changed = False
        self._env_snapshot = TaskSnapshot(self.simulator.env)
        self._task_config_snapshot = TaskSnapshot(builder.task.config)

        self._runner = EpisodeRunner(builder, config, groups, max_steps, opponents or JointPolicy())
        self.stepper = self._runner.make_stepper(self.simulator, compiler)

    def play(
        self,
        policy: nn.Module,
        frames: int,
        record_frame: StepCallback | None = None,
        *,
        keep: bool = True,
    ) -> Evaluation:
        """Evaluate `policy` for one episode in each environment.

        Args:
            policy: A module that adds actions to a TensorDict shaped [envs].
            frames: The run's frame count, which seeds the episodes unless
                `config.evaluation_static` is set.
            record_frame: Is called after each step of the first episode, to record a video.
            keep: Whether the result must have `rollouts`. If not, it has them only if they are
                small.
        """
        seed_key = 0 if self._config.evaluation_static else frames
        with self.using_environment():
            return self._runner.play_and_measure(
                self.stepper, policy, seed_key, record_frame, keep_steps=keep
            )

    def keep_if_best(self, policy: nn.Module, evaluation: Evaluation) -> None:
        """Remember `policy` if `evaluation`, its result on the present task, is the best so far."""
        # The best policy may have been a callback's replacement that the run no longer has.
        has_best = self._best_weights is not None and can_load(policy, self._best_weights)
        metric = evaluation.main_metric
        if has_best and (self._is_best_stale or metric not in (RETURN, *self._best_scores)):
            with self._load_best_temporarily(policy):
                self._note_best_result(self._reevaluate(policy, self._best_seed_key))
        self._is_best_stale = False
        rank = self._rank(metric, _read_scores(evaluation), evaluation.mean_return)
        if not has_best or rank > self._rank(metric, self._best_scores, self.best_return):
            self._note_best_result(evaluation)
            self._best_seed_key = evaluation.seed_key
            self._best_weights = copy.deepcopy(policy.state_dict())
            self._best_values = capture_values(policy)

    def _rank(self, metric: str, scores: dict[str, float], mean_return: float) -> tuple[float, ...]:
        """Return a key that is higher for a better policy."""
        budget = self._config.cost.budget if self._learns_from_cost else None
        excess = measure_excess(scores.get(EPISODE_COST, math.inf), budget)
        return -excess, scores.get(metric, 0), mean_return

    def _note_best_result(self, evaluation: Evaluation) -> None:
        self.best_return, self._best_scores = evaluation.mean_return, _read_scores(evaluation)

    def play_best(self, policy: nn.Module, final: Evaluation) -> Evaluation:
        """Evaluate the best policy on `ABSOLUTE_FACTOR` times as many episodes, all of them new.

        Args:
            policy: The run's present policy. It is left as it is.
            final: The run's last evaluation, which was of `policy`.
        """
        if self._detect_task_change():
            final = self._reevaluate(policy, final.seed_key)
        can_rebuild = self._can_rebuild_task()
        # A task can also change undetected, as when a scenario counts its own episodes.
        self._is_best_stale |= not can_rebuild
        self.keep_if_best(policy, final)
        n_episodes = self._config.evaluation_episodes * ABSOLUTE_FACTOR
        with self._load_best_temporarily(policy):
            if can_rebuild and n_episodes <= MAX_ABSOLUTE_ENVS:
                return _concatenate([self._play_in_one_batch(policy, n_episodes)])
            return _concatenate(self._play_in_rounds(policy))

    def forget_best(self) -> None:
        """Discard the best policy, because its return is not comparable with later ones."""
        self.best_return, self._best_scores, self._best_weights = -math.inf, {}, None
        self._best_values = self._best_seed_key = None

    @contextlib.contextmanager
    def using_environment(self) -> Iterator[None]:
        """Mark a use of the environments, whose effects do not count as a change of the task."""
        self._detect_task_change()
        try:
            yield
        finally:
            self._env_snapshot = TaskSnapshot(self.simulator.env)

    def _detect_task_change(self) -> bool:
        """Record and return whether something changed the environments since their last use."""
        snapshot = TaskSnapshot(self.simulator.env)
        has_changed, self._env_snapshot = snapshot.differs_from(self._env_snapshot), snapshot
        self._was_task_changed |= has_changed
        self._is_best_stale |= has_changed
        return has_changed

    def _can_rebuild_task(self) -> bool:
        """Return whether the simulator is vectorized, and a new one is sure to be the same task."""
        builder = self._builder
        return (
            isinstance(self.simulator, TensorSimulator)
            and not self._was_task_changed
            and self._env_snapshot.is_complete
            and not self._env_snapshot.has_user_code
            and is_built_in(builder.task)
            and is_shipped(builder.process_env_fun)
            and not TaskSnapshot(builder.task.config).differs_from(self._task_config_snapshot)
        )

    def _play_in_one_batch(self, policy: nn.Module, n_episodes: int) -> Evaluation:
        """Play all episodes in a new, larger simulator, which costs little more than one round."""
        simulator = self._builder.build(n_episodes, "absolute")
        try:
            stepper = self._make_eager_stepper(simulator)
            return self._runner.play_and_measure(stepper, policy, "absolute 0")
        finally:
            simulator.env.close(raise_if_closed=False)

    def _play_in_rounds(self, policy: nn.Module) -> list[Evaluation]:
        """Play `ABSOLUTE_FACTOR` evaluations in the evaluation environments."""
        is_vectorized = isinstance(self.simulator, TensorSimulator)
        stepper = self.stepper if is_vectorized else self._make_eager_stepper(self.simulator)
        with self._rollback_on_exit():
            return [
                self._runner.play_and_measure(stepper, policy, f"absolute {i}")
                for i in range(ABSOLUTE_FACTOR)
            ]

    def _reevaluate(self, policy: nn.Module, seed_key: int | str | None) -> Evaluation:
        """Repeat an earlier evaluation's episodes on the task as it is now."""
        with self._rollback_on_exit():
            steps = StepStore(keep_all=False, keep_outcomes=False)
            return self._runner.play(self.stepper, policy, seed_key, steps)

    def _make_eager_stepper(self, simulator: Simulator) -> Stepper:
        # Compiling would take longer than these few steps.
        compiler = self.stepper.compiler.for_part("", enabled=False)
        return self._runner.make_stepper(simulator, compiler)

    @contextlib.contextmanager
    def _rollback_on_exit(self) -> Iterator[None]:
        """Restore the environments afterwards, so that later evaluations are not affected."""
        with self.using_environment(), contextlib.ExitStack() as stack:
            if isinstance(self.simulator, TensorSimulator):
                stack.enter_context(self.simulator.rollback_on_exit())
            else:
                stack.callback(self.simulator.load_state_dict, self.simulator.state_dict())
            yield

    @contextlib.contextmanager
    def _load_best_temporarily(self, policy: nn.Module) -> Iterator[None]:
        """Give `policy` the best policy's weights and Python values within the context."""
        assert self._best_weights is not None
        present_weights = copy.deepcopy(policy.state_dict())
        try:
            # The values go first, since they remove any layers that were added since.
            with self._make_best_overlay(policy).active():
                policy.load_state_dict(self._best_weights)
                yield
        finally:
            policy.load_state_dict(present_weights)

    def _make_best_overlay(self, policy: nn.Module) -> Overlay:
        """Return the best policy's Python values, except for globals that the task reads too."""
        writes = plan_restore(policy, self._best_values).writes
        return Overlay([w for w in writes if not (w.record.is_shared and self._changes_task(w))])

    def _changes_task(self, write: Write) -> bool:
        before = TaskSnapshot(self.simulator.env)
        with Overlay([write]).active():
            return TaskSnapshot(self.simulator.env).differs_from(before)

    def state_dict(self) -> dict[str, Any]:
        """Return the best policy and the state of the evaluation environments."""
        has_changed = TaskSnapshot(self.simulator.env).differs_from(self._env_snapshot)
        return {
            "best_return": self.best_return,
            "best_scores": self._best_scores,
            "best_weights": self._best_weights,
            "best_values": self._best_values,
            "best_occasion": self._best_seed_key,
            "is_best_stale": self._is_best_stale or has_changed,
            "was_changed": self._was_task_changed or has_changed,
            # A scenario may carry values from one episode to the next.
            "simulator": self.simulator.state_dict(),
            **self.stepper.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], *, same_environments: bool = True) -> None:
        """Load a state. Unless `same_environments`, the environments stay as they were built."""
        self.best_return, self._best_weights = state["best_return"], state["best_weights"]
        self._best_scores = dict(state.get("best_scores", {}))  # Without one, it is measured anew.
        self._best_values = state["best_values"]
        self._best_seed_key = state["best_occasion"]
        self.stepper.load_state_dict(state)
        with self.using_environment():
            if same_environments:
                self.simulator.load_state_dict(state["simulator"])
        self._was_task_changed |= state["was_changed"]
        self._is_best_stale = state["is_best_stale"] or not same_environments


def _read_scores(evaluation: Evaluation) -> dict[str, float]:
    """Return any cost, and the main metric unless it is the return, by name."""
    scores = {} if (cost := evaluation.mean_cost) is None else {EPISODE_COST: cost}
    if evaluation.main_metric != RETURN:  # A missing value is the worst.
        score = evaluation.score
        scores[evaluation.main_metric] = -math.inf if math.isnan(score) else score
    return scores


def _concatenate(evaluations: list[Evaluation]) -> Evaluation:
    """Join the episodes of several evaluations, without their steps."""
    returns = {
        group: torch.cat([evaluation.returns[group] for evaluation in evaluations])
        for group in evaluations[0].returns
    }
    lengths = torch.cat([evaluation.lengths for evaluation in evaluations])
    extra_metrics: dict[str, list[float]] = {}
    for evaluation in evaluations:
        for name, values in evaluation.extra_metrics.items():
            extra_metrics.setdefault(name, []).extend(values)
    add_highest_cost(extra_metrics, returns)
    return Evaluation(returns, lengths, extra_metrics, main_metric=evaluations[0].main_metric)
