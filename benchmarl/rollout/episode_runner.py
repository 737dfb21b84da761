"""Playing one whole episode in each environment of a batch, and scoring it."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from benchmarl.compilation.api import Compiler
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.environments.builder import EnvBuilder
from benchmarl.environments.costs import check_finite, read_costs, warn_if_negative
from benchmarl.environments.infos import list_numbers, read_infos
from benchmarl.environments.simulator import Simulator
from benchmarl.main_metric import EPISODE_COST, SUMMED_RETURN, sum_over_agents
from benchmarl.policies.opponent_policies import JointPolicy
from benchmarl.rng import RandomStream, derive_seed
from benchmarl.rollout.episode_metrics import get_group_reward, has_own_log_info, measure_rollouts
from benchmarl.rollout.evaluation_result import (
    Evaluation,
    StepStore,
    add_highest_cost,
    count_steps_that_fit,
)
from benchmarl.rollout.stepper import Rollout, Stepper
from benchmarl.utils import eval_mode

StepCallback = Callable[[TensorDictBase], None]


class EpisodeRunner:
    """Plays evaluation episodes.

    Each environment contributes exactly one episode, so that short episodes are not favored. The
    episodes' randomness follows from the run's seed and a `seed_key` alone.

    Args:
        builder: Provides the task and the run's seed.
        config: Provides the `evaluation_*` options.
        groups: The groups that are scored, each with the names of its agents.
        max_steps: The number of steps after which an episode is truncated.
        opponents: Policies that act after the evaluated one, and overwrite their groups' actions.
    """

    def __init__(
        self,
        builder: EnvBuilder,
        config: ExperimentConfig,
        groups: dict[str, list[str]],
        max_steps: int,
        opponents: JointPolicy,
    ):
        self._builder, self._config = builder, config
        self._groups, self._max_steps = groups, max_steps
        # The evaluated policy is added under "policy". Compiled steps are guarded on this module.
        self._policies = nn.ModuleDict({"opponents": opponents})

    def make_stepper(self, simulator: Simulator, compiler: Compiler) -> Stepper:
        """Return a stepper for `simulator` that can be passed to `play` and `play_and_measure`."""
        return Stepper(simulator, self._policies, self._act, compiler)

    def _act(self, current: TensorDictBase) -> TensorDictBase:
        return self._policies["opponents"](self._policies["policy"](current.copy()))

    def play_and_measure(
        self,
        stepper: Stepper,
        policy: nn.Module,
        seed_key: int | str | None,
        record_frame: StepCallback | None = None,
        *,
        keep_steps: bool = False,
    ) -> Evaluation:
        """Play the episodes, and add the metrics that `config.evaluation_metrics` asks for."""
        wanted, task = self._config.evaluation_metrics, self._builder.task
        log_info = task.log_info if "info" in wanted and has_own_log_info(task) else None
        agents = self._groups if "agent_returns" in wanted else {}
        # A user's `log_info` may read any entry of a step.
        steps = StepStore(keep_all=keep_steps or log_info is not None, keep_outcomes=bool(agents))
        evaluation = self.play(stepper, policy, seed_key, steps, record_frame)
        if log_info is not None or agents:
            evaluation.extra_metrics |= measure_rollouts(evaluation.rollouts, log_info, agents)
        if not keep_steps:
            evaluation.release_steps()
        return evaluation

    def play(
        self,
        stepper: Stepper,
        policy: nn.Module,
        seed_key: int | str | None,
        steps: StepStore,
        record_frame: StepCallback | None = None,
    ) -> Evaluation:
        """Play the episodes, adding each step to `steps`, and return their results.

        `record_frame` is called after each step of the first environment's episode, while the
        simulator is in the state that the step left.
        """
        self._policies["policy"] = policy
        simulator, seed = stepper.simulator, self._builder.seed
        env = simulator.env
        deterministic = self._config.evaluation_deterministic_actions
        running = torch.ones(env.batch_size, dtype=torch.bool, device=env.device)
        lengths = torch.zeros_like(running, dtype=torch.long)
        returns = {group: torch.zeros(env.batch_size, device=env.device) for group in self._groups}
        final_infos: dict[str, Tensor] = {}
        costs: dict[str, Tensor] = {}

        with (
            RandomStream(seed, "evaluation actions", seed_key).active(),
            simulator.active(),
            eval_mode(policy),
            torch.no_grad(),
            set_exploration_type(
                ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
            ),
        ):
            env.set_seed(derive_seed(seed, "evaluation", seed_key))
            rollout = self._start_rollout(stepper)
            rollout.single_step = record_frame is not None
            for step in (step for chunk in rollout for step in chunk.to_steps()):
                steps.add(step)
                if record_frame is not None and running[0]:
                    record_frame(step)
                for group, total in returns.items():
                    total += torch.where(running, get_group_reward(step, group), 0.0)
                if self._config.cost.info is not None:
                    for group, cost in read_costs(step, self._groups, self._config.cost).items():
                        costs[group] = costs.get(group, 0) + cost.where(running.cpu(), 0.0)
                lengths += running
                ending = running & step["next", "done"].squeeze(-1)
                if ending.any():
                    _keep_infos(step, ending, final_infos)
                    running &= ~ending
                if not running.any():
                    break
                rollout.single_step = rollout.single_step and bool(running[0])

        if running.any():
            _keep_infos(step, running, final_infos)
            warnings.warn(
                f"Evaluation cut episodes short after {self._max_steps} steps, the task's "
                "max_steps. If they are meant to be longer, raise max_steps: their returns "
                "lack the later rewards.",
                stacklevel=1,
            )
        metrics, main_metric = self._measure(returns, final_infos), self._builder.task.main_metric
        for group, totals in costs.items():
            check_finite(totals, self._config.cost)
            warn_if_negative(totals.mean().item(), self._config.cost)
            metrics[f"{group}_{EPISODE_COST}" if len(costs) > 1 else EPISODE_COST] = totals.tolist()
        add_highest_cost(metrics, costs)
        return Evaluation(returns, lengths, metrics, seed_key, main_metric, _steps=steps)

    def _measure(
        self, returns: dict[str, Tensor], final_infos: dict[str, Tensor]
    ) -> dict[str, list[float]]:
        """Return the task's metrics, each with the values of the episodes that have one."""
        task = self._builder.task
        metrics = dict(task.measure_episodes(final_infos))
        if task.main_metric == SUMMED_RETURN:
            n_agents = {group: len(agents) for group, agents in self._groups.items()}
            metrics[SUMMED_RETURN] = sum_over_agents(returns, n_agents)
        lists = {name: list_numbers(values) for name, values in metrics.items()}
        return {name: values for name, values in lists.items() if values}

    def _start_rollout(self, stepper: Stepper) -> Rollout:
        simulator = stepper.simulator
        first_input = simulator.env.reset()
        return Rollout(
            stepper,
            first_input,
            self._max_steps,
            reset=None if simulator.may_step_past_end else simulator.env.maybe_reset,
            buffer_steps=count_steps_that_fit(first_input),
        )


def _keep_infos(step: TensorDictBase, selected: Tensor, kept: dict[str, Tensor]) -> None:
    """Copy the step's infos into `kept`, for the selected environments."""
    for name, values in read_infos(step.get("next")).items():
        kept[name] = torch.where(selected.reshape(-1, 1), values.float(), kept.get(name, torch.nan))
