"""The result of an evaluation, and how many of its steps stay in memory."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable

import tensordict
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from benchmarl.errors import BenchmarlError
from benchmarl.main_metric import EPISODE_COST, RETURN
from benchmarl.rollout.episode_metrics import average_over_groups

# Steps that nothing has asked for are kept up to this size, so that a user can inspect them.
SPARE_BYTES = 16_000_000
_TENSOR_OVERHEAD_BYTES = 500
_OUTCOME_NAMES = ("reward", "episode_reward", "done", "terminated", "truncated", "mask")


@dataclasses.dataclass
class Evaluation:
    """The result of evaluating a policy for a number of episodes.

    Attributes:
        returns: For each scored group, the undiscounted return of each episode, shaped
            [episodes]. A group's return is the mean over its agents.
        lengths: The number of steps in each episode, shaped [episodes].
        extra_metrics: The task's metrics, such as "success" or "summed_return", and those that
            `experiment.evaluation_metrics` asks for. Each has a list of the episodes' values.
        seed_key: The value that, with the run's seed, determined the episodes' randomness.
        main_metric: The name of the metric by which the task is judged.
        is_of_clients: Whether outside clients played the episodes, during training.
    """

    returns: dict[str, Tensor]
    lengths: Tensor
    extra_metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    seed_key: int | str | None = None
    main_metric: str = RETURN
    _steps: StepStore | None = None
    is_of_clients: bool = False

    @property
    def mean_returns(self) -> dict[str, float]:
        """Each group's mean return over the episodes."""
        return {group: values.mean().item() for group, values in self.returns.items()}

    @property
    def mean_return(self) -> float:
        """The mean return over all scored groups and episodes."""
        return average_over_groups(self.returns).mean().item()

    @property
    def score(self) -> float:
        """The mean of the task's main metric over the episodes, or NaN if none has a value."""
        if self.main_metric == RETURN:
            return self.mean_return
        return statistics.fmean(self.extra_metrics.get(self.main_metric, [math.nan]))

    @property
    def mean_cost(self) -> float | None:
        """The mean episode cost of the group that costs most, or None if none was measured."""
        costs = self.extra_metrics.get(EPISODE_COST)
        return statistics.fmean(costs) if costs else None

    @functools.cached_property
    def rollouts(self) -> list[TensorDictBase]:
        """The episodes, each a TensorDict shaped [time].

        They are assembled on first use, since that can take longer than playing them.

        Raises:
            BenchmarlError: If the steps were too large to be kept.
        """
        if self.is_of_clients:
            raise BenchmarlError("The steps of clients' episodes are only in the run's journal.")
        if self._steps is None:
            raise BenchmarlError(
                f"This evaluation's steps were not kept, since they take more than "
                f"{SPARE_BYTES // 10**6} MB. Read them in a callback's on_evaluation_end, "
                "or record them with experiment.record_to."
            )
        return self._steps.take_episodes(self.lengths.tolist())

    def release_steps(self) -> None:
        """Free the steps unless they are small. Call this when all readers are done with them."""
        if self._steps is not None and not self._steps.is_small(int(self.lengths.max())):
            self._steps = None
            vars(self).pop("rollouts", None)


def add_highest_cost(metrics: dict[str, list[float]], groups: Iterable[str]) -> None:
    """Make `episode_cost` that of the group with the highest mean, if groups have their own.

    The budget holds for each group, so a mean over them could hide a violation.
    """
    if costs := [metrics[name] for g in groups if (name := f"{g}_{EPISODE_COST}") in metrics]:
        metrics[EPISODE_COST] = max(costs, key=statistics.fmean).copy()


class StepStore:
    """Accumulates the steps of an evaluation. Beyond `SPARE_BYTES`, it keeps only what is needed.

    Args:
        keep_all: Whether every entry of every step is needed.
        keep_outcomes: Whether the rewards, done flags and active masks are needed.
    """

    def __init__(self, *, keep_all: bool, keep_outcomes: bool):
        self._keep_all, self._keep_outcomes = keep_all, keep_outcomes
        self._is_complete = True  # Nothing has been dropped so far.
        self._steps: list[TensorDictBase] = []
        self._step_bytes = 0

    def add(self, step: TensorDictBase) -> None:
        """Append a step shaped [envs]."""
        self._step_bytes = self._step_bytes or estimate_bytes(step)
        if self._is_complete:
            self._steps.append(step.copy())
            if not self._keep_all and len(self._steps) * self._step_bytes > SPARE_BYTES:
                self._is_complete = False
                kept = self._steps if self._keep_outcomes else []
                self._steps = [_select_outcomes(each) for each in kept]
        elif self._keep_outcomes:
            self._steps.append(_select_outcomes(step))

    def take_episodes(self, lengths: list[int]) -> list[TensorDictBase]:
        """Return each environment's episode, and empty the store so that nothing is held twice."""
        steps, self._steps = self._steps, []
        episodes = tensordict.stack(steps, dim=1).refine_names(..., "time").unbind(0)
        return [episode[:length] for episode, length in zip(episodes, lengths, strict=True)]

    def is_small(self, n_steps: int) -> bool:
        """Return whether nothing was dropped, and `n_steps` steps fit into `SPARE_BYTES`."""
        return self._is_complete and n_steps * self._step_bytes <= SPARE_BYTES


def estimate_bytes(data: TensorDictBase) -> int:
    """Return the memory that `data` takes, including Python's overhead for each tensor."""
    tensors = [value for value in data.values(True, True) if isinstance(value, Tensor)]
    return sum(tensor.nbytes + _TENSOR_OVERHEAD_BYTES for tensor in tensors)


def count_steps_that_fit(step_input: TensorDictBase) -> int:
    """Return how many steps with this input fit into `SPARE_BYTES`, but at least one."""
    # A step holds its input twice: once as it is, and once under "next".
    return max(SPARE_BYTES // (2 * estimate_bytes(step_input)), 1)


def _select_outcomes(step: TensorDictBase) -> TensorDictBase:
    # A view would keep a whole chunk of compiled steps alive, so this clones.
    return step.select(*filter(_is_outcome, step.keys(True, True))).clone()


def _is_outcome(key: NestedKey) -> bool:
    return key[0] == "next" and key[-1] in _OUTCOME_NAMES
