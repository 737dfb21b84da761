"""Watch a run for signs of sickness, and say each one once.

`health_evidence.py` gathers what each group shows, and `health_rules.py` judges it. Both run only
in *sampled* iterations, the first of each span of frames (see `traces.py`), so that the findings
depend neither on the logs nor on the time. Nothing here changes the run or draws a random number.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from benchmarl.configuration.experiment import FAULTY_RESET
from benchmarl.formatting import log_message
from benchmarl.monitoring.health_evidence import GroupObserver, describe_setting
from benchmarl.monitoring.health_rules import diagnose
from benchmarl.monitoring.traces import find_span
from benchmarl.policies.construction import RunPolicies
from benchmarl.progress import Progress
from benchmarl.rollout.opponents import Opponents
from benchmarl.run_spec import RunSpec
from benchmarl.storage.status_files import Finding, Status
from benchmarl.training.learner import Learner

# A finding on the left explains those on the right, which are then not worth a line of their own.
_EXPLAINS = {
    "one_step_episodes": ("useless_critic",),
    "constant_rewards": ("useless_critic", "no_actor_gradient"),
    "collapsed_entropy": ("no_actor_gradient",),
}
_ZERO_SUM_TOLERANCE = 1e-6  # Relative to the range of the groups' returns.


class HealthMonitor:
    """Checks each trained group as the run goes on, and prints what it finds.

    Attributes:
        is_sampling: Whether the current iteration is sampled.
    """

    def __init__(
        self,
        spec: RunSpec,
        progress: Progress,
        policies: RunPolicies,
        learners: Mapping[str, Learner],
        opponents: Opponents,
        reset_faults: Sequence[str],
    ):
        self.is_sampling = False
        self._config, self._progress, self._opponents = spec.config, progress, opponents
        specs, n_envs = policies.inputs.specs, spec.config.n_envs_per_worker(spec.on_policy)
        self._observers = {
            group: GroupObserver(
                group,
                describe_setting(spec, policies, group),
                policies.by_group[group],
                learner,
                n_agents=len(specs.group_map[group]),
                n_envs=n_envs,
            )
            for group, learner in learners.items()
        }
        self._found: list[Finding] = []
        self._reward_range: list[float] = []  # Of the mean over all groups.
        # These are not state: a run that is resumed or extended finds them again, if they hold.
        self._found_at_end: list[Finding] = []
        self._printed_before: list[Finding] = []
        self._found_at_start = [Finding(FAULTY_RESET, "", 0, text) for text in reset_faults]

    @property
    def findings(self) -> list[Finding]:
        """What has been found, oldest first."""
        frames, config = self._progress.total_frames, self._config.health
        # After a kill, the status file must remember these until the run has caught up.
        ahead = [each for each in self._printed_before if each.frames > frames]
        at_end = [each for each in self._found_at_end if each.frames == frames]
        found = [*self._found_at_start, *self._found, *at_end, *ahead]
        unique = {(f.check, f.group): f for f in reversed(found)}
        shown = [f for f in reversed(unique.values()) if f.check not in config.ignore]
        return shown if config.enabled else []

    def start_iteration(self, frames_before: int) -> None:
        """Decide whether this iteration is sampled. Call it once its frames are counted."""
        self.is_sampling = find_span(self._progress.total_frames) != find_span(frames_before)
        if not self._config.health.enabled:
            return
        is_first = self._progress.n_iters_performed == 0 and self._config.init_from is None
        for observer in self._observers.values():
            if observer.evidence.frames == 0:
                observer.evidence.began_untrained = is_first

    def observe_batch(
        self, batch: TensorDictBase, metrics: Mapping[str, float], episodes: int
    ) -> None:
        """Take in a collected batch, its metrics, and the number of episodes that end in it."""
        if not self._config.health.enabled:
            return
        for observer in self._observers.values():
            observer.add_batch(batch, metrics, episodes)
            if self.is_sampling:
                observer.sample_batch(batch, metrics)
        if self.is_sampling:
            seen = [metrics[f"collection/reward/reward_{name}"] for name in ("min", "max")]
            self._reward_range = [f(seen + self._reward_range) for f in (min, max)]

    def observe_offline(self, frames: int, evaluation_metrics: Mapping[str, float]) -> None:
        """Take in an iteration that collected nothing, and its evaluation if it had one."""
        for observer in self._observers.values() if self._config.health.enabled else ():
            observer.evidence.frames += frames
            observer.evidence.began_untrained = False  # The first evaluation follows some updates.
            if evaluation_metrics:
                observer.add_evaluation(evaluation_metrics, self._config.evaluation_episodes)

    def end_iteration(self, trained: Collection[str], metrics: Mapping[str, float]) -> bool:
        """Take in the `trained` groups' values, and return whether something new was found."""
        if not self._config.health.enabled:
            return False
        for group in trained:
            self._observers[group].evidence.iterations += 1
            if self.is_sampling:
                self._observers[group].sample_updates(metrics)
        if not self.is_sampling:
            return False
        is_moving = self._config.self_play or self._opponents.copies_a_group or self._is_zero_sum()
        for observer in self._observers.values():
            observer.evidence.has_moving_opponents = is_moving
        self._found += (new := self._find_new(is_final=False))
        return bool(new)

    def conclude(self) -> None:
        """Judge a run that is ending on less evidence, since no more will come.

        This changes no state, so a run that is extended continues as if it had not ended.
        """
        if self._config.health.enabled:
            self._found_at_end = self._find_new(is_final=True)
            self._printed_before += self._found_at_end

    def recall_printed(self, folder: Path) -> None:
        """Remember what the run printed after its checkpoint, before it was killed or ended."""
        self._printed_before = Status.read_or_failed(folder).findings

    def state_dict(self) -> dict[str, Any]:
        return {
            "groups": {group: each.state_dict() for group, each in self._observers.items()},
            "found": [dataclasses.asdict(finding) for finding in self._found],
            "reward_range": list(self._reward_range),
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Load a state. None stands for a checkpoint of a release that had no health checks."""
        state = state or {"groups": {}, "found": [], "reward_range": []}
        for group, observer in self._observers.items():
            observer.load_state_dict(state["groups"].get(group))
        self._printed_before += self._found  # A callback may be rolling the run back.
        self._found = [Finding(**fields) for fields in state["found"]]
        self._reward_range = list(state["reward_range"])

    def _find_new(self, *, is_final: bool) -> list[Finding]:
        """Return what has not been found before, and print it unless that was done already."""
        trained = {group: o for group, o in self._observers.items() if o.evidence.iterations}
        cases = {group: (each.evidence, each.setting) for group, each in trained.items()}
        new: list[Finding] = []
        for check, group, text in diagnose(cases, is_final=is_final):
            earlier = [each.check for each in (*self._found, *new) if each.group in (group, "")]
            is_covered = any(check in (name, *_EXPLAINS.get(name, ())) for name in earlier)
            if not is_covered and check not in self._config.health.ignore:
                finding = Finding(check, group, self._progress.total_frames, text)
                if not any((f.check, f.group) == (check, group) for f in self._printed_before):
                    log_message(str(finding))
                new.append(finding)
        return new

    def _is_zero_sum(self) -> bool:
        """Return whether agents' rewards vary, while their mean over all groups does not."""
        evidence = [each.evidence for each in self._observers.values()]
        if not self._reward_range or any(each.constant_reward is not None for each in evidence):
            return False
        # Against fixed opponents, the mean is that of the trained groups alone, and so it varies.
        scale = max(1.0, *(each.best_return - each.worst_return for each in evidence))
        return self._reward_range[1] - self._reward_range[0] <= _ZERO_SUM_TOLERANCE * scale
