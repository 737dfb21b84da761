"""Keep a run's `status.yaml` up to date, for `benchmarl status` and the report."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarl.compilation.api import Compiler
from benchmarl.formatting import log_message
from benchmarl.monitoring.health import HealthMonitor
from benchmarl.monitoring.marl_eval_json import EpisodeLists
from benchmarl.progress import Progress
from benchmarl.run_spec import RunSpec
from benchmarl.storage.status_files import Status
from benchmarl.training.learner import Learner

SECONDS_BETWEEN_WRITES = 2


class StatusWriter:
    """Writes a run's progress and latest returns to its status file.

    Args:
        n_agents: The number of agents in each group.
        platform: The library versions and hardware, and whether the run is compiled.
        first_budget: The number of frames that the run was started with, before any extension.

    Attributes:
        due_at: The value of `time.monotonic()` at which the file should be written again.
    """

    def __init__(
        self,
        spec: RunSpec,
        progress: Progress,
        folder: Path,
        learners: Mapping[str, Learner],
        compiler: Compiler,
        health: HealthMonitor,
        *,
        n_agents: Mapping[str, int],
        platform: Mapping[str, Any],
        first_budget: int,
    ):
        self.due_at = 0.0
        self._first_writes: list[tuple[int, float]] = []  # Their frames and seconds.
        self._task, self._config, self._on_policy = spec.task, spec.config, spec.on_policy
        self._progress, self._folder, self._learners = progress, folder, learners
        self._compiler, self._n_agents, self._first_budget = compiler, n_agents, first_budget
        self._health, self._platform = health, dict(platform)
        if torch.device(device := spec.config.train_device).type == "cuda":
            self._platform["gpu"] = torch.cuda.get_device_name(device)

    def write(
        self,
        returns: dict[str, float],
        score: float | None,
        *,
        final_evaluation: EpisodeLists | None = None,
        error: str | None = None,
    ) -> None:
        """Write the file, with the latest returns and score. A `final_evaluation` ends the run."""
        is_extended = self._first_budget != self._config.get_max_n_frames(self._on_policy)
        frames, budget = self._progress.total_frames, self._config.frames_at_end(self._on_policy)
        if self._config.episodes.enabled:  # The last episodes overshoot, differently for each seed.
            frames = min(frames, budget)
        Status(
            frames=frames,
            budget=budget,
            seconds=round(self._progress.total_time, 3),
            is_concluded=final_evaluation is not None,
            returns=returns,
            main_metric=self._task.main_metric,
            score=score,
            final_evaluation=dict(final_evaluation or {}),
            groups=list(self._n_agents),
            n_agents=dict(self._n_agents),
            platform=self._platform,
            first_budget=self._first_budget,
            unlike_fresh=self._list_budget_dependent_settings() if is_extended else [],
            error=error,
            doubt=self._compiler.doubt,
            findings=self._health.findings,
            seconds_per_frame=self._measure_pace(),
            trains_for_budget=self._config.cost.budget is not None
            and any(learner.algorithm.needs_cost for learner in self._learners.values()),
        ).write(self._folder)
        self.due_at = time.monotonic() + SECONDS_BETWEEN_WRITES

    def warn_if_past_schedule(self) -> None:
        """Tell the user if the run was extended beyond the end of its learning rate schedule."""
        config, first_budget = self._config, self._first_budget
        is_longer = config.get_max_n_frames(self._on_policy) > first_budget
        has_schedule = is_longer and "lr_schedule" in self._list_budget_dependent_settings()
        if has_schedule and config.lr_end > 0:
            log_message(
                f"The learning rate stays at lr_end after the first budget of {first_budget:,} "
                "frames. To stretch its schedule, set experiment.schedule_frames."
            )

    def _measure_pace(self) -> float | None:
        """Return the seconds per frame since the first write after this process began to train."""
        frames, seconds = self._progress.total_frames, self._progress.total_time
        writes = self._first_writes
        if len(writes) < 2 and (not writes or frames != writes[0][0]):
            writes.append((frames, seconds))
        frames_before, seconds_before = writes[-1]
        if frames <= frames_before:
            return None
        return float(f"{(seconds - seconds_before) / (frames - frames_before):.3g}")

    def _list_budget_dependent_settings(self) -> list[str]:
        """Name the settings that the first budget fixed, which a fresh run would not share."""
        config, names = self._config, []
        for group, learner in self._learners.items():
            names += learner.list_budget_schedules()
            has_default_length = config.of_group(group).exploration_anneal_frames is None
            if learner.anneals_exploration and has_default_length:
                names.append("exploration")
        would_compile = config.is_worth_compiling(self._on_policy)
        if config.compile == "auto" and would_compile != self._platform["compiled"]:
            names.append("choice to compile")
        return list(dict.fromkeys(names))
