"""One iteration of training: collect a batch, update each group, evaluate and log."""

from __future__ import annotations

import time
from collections.abc import Callable

from tensordict import TensorDict, TensorDictBase

from benchmarl.errors import DivergedError
from benchmarl.experiment.parts import RunParts
from benchmarl.gpu_memory import note_phase
from benchmarl.monitoring.results import Results
from benchmarl.rollout import episode_metrics
from benchmarl.rollout.batch_source import BatchSource
from benchmarl.rollout.episode_metrics import Metrics
from benchmarl.rollout.non_finite import BatchCheck, explain_batch, explain_weights
from benchmarl.rollout.offline_mixer import OfflineSource
from benchmarl.rollout.opponents import SelfPlaySource
from benchmarl.rollout.recorder import RecordingSource
from benchmarl.run_spec import RunSpec
from benchmarl.subnormals import flush_subnormals
from benchmarl.tensordict_utils import FlatTensors, detach_if_needed, get_tensors


class Trainer:
    """Runs an iteration by calling the run's parts in order. It has no state to checkpoint."""

    def __init__(self, spec: RunSpec, parts: RunParts, results: Results, *, first_budget: int):
        self._task, self._config, self._on_policy = spec.task, spec.config, spec.on_policy
        self._parts, self._progress, self._results = parts, parts.progress, results
        self._first_budget = first_budget
        self._has_recorder = spec.config.record_to is not None
        self._collection_metrics: Metrics = {}
        self._collected_at = 0.0

    def run_iteration(self) -> None:
        """Run one iteration. `Experiment.step` calls this, and then saves if that is due."""
        parts, progress, config = self._parts, self._progress, self._config
        self._refill_buffers()
        start, frames_before = time.perf_counter(), progress.total_frames

        # Collect a batch, shaped [envs, time]. This advances `progress.total_frames`.
        batch = self.make_batch_source().collect()
        metrics, collected = dict(self._collection_metrics), self._collected_at
        is_logged = self._is_logged(frames_before)

        # Update each group's networks.
        trained_groups = []
        with parts.random_streams["training"].active(), note_phase("training"):
            for group in list(progress.train_group_map):
                if values := self._train_group(group, detach_if_needed(batch)):
                    trained_groups.append(group)
                if is_logged or parts.hooks.callbacks or parts.health.is_sampling:
                    metrics |= episode_metrics.average_metrics(f"train/{group}", values)
        if parts.opponents.pools and self.has_crossed(config.self_play_interval, frames_before):
            parts.opponents.add_snapshots()
        trained = time.perf_counter()

        # Evaluate, after the first iteration and at every multiple of the interval.
        is_due = frames_before == 0 or self.has_crossed(config.evaluation_interval, frames_before)
        evaluates = is_due and self._results.evaluates
        with note_phase("evaluating"):
            evaluation_metrics = self._results.evaluate_in_training() if evaluates else {}

        # Check the run's health.
        if not parts.offline_data.live_envs:
            parts.health.observe_offline(progress.total_frames - frames_before, evaluation_metrics)
        if parts.health.is_sampling:
            parts.logger.traces.add(progress.total_frames, metrics)
        if parts.health.end_iteration(trained_groups, metrics):
            self._results.write_status()
            self._results.write_diagnostics()

        # Log.
        metrics |= self._advance_clock(start, collected, trained) | self._read_counters(batch)
        if evaluates and config.create_json and parts.logger.has_files:
            parts.logger.log_seconds(self._results.get_nominal_frames(), progress.total_time)
        if is_logged:
            parts.logger.log(metrics, step=progress.n_iters_performed)
        if parts.hooks.callbacks:
            with parts.random_streams["callbacks"].active():
                parts.hooks.call("on_iteration_end", metrics | evaluation_metrics)
        parts.logger.commit()
        progress.n_iters_performed += 1

    def make_batch_source(self) -> BatchSource:
        """Wrap the collector for self-play, recording and offline data, where they are enabled.

        This is done in every iteration, since a callback may switch self-play or recording.
        """
        parts, config = self._parts, self._config
        training_stream = parts.random_streams["training"]
        if not parts.offline_data.live_envs:
            recorded = OfflineSource(None, parts.offline_data, training_stream)
            return _ObservedSource(recorded, self._count_frames)

        source: BatchSource = parts.collector
        if config.self_play or parts.opponents.copies_a_group:
            source = SelfPlaySource(source, parts.opponents, self_play=config.self_play)
        if self._has_recorder:
            is_on = config.record_to is not None and "training" in config.record_episodes
            source = RecordingSource(source, parts.collector, parts.recorder, is_on=is_on)
        # The logs and the callbacks see the simulator's frames, before recorded ones are mixed in.
        source = _ObservedSource(source, self._observe_collected_batch)
        if parts.offline_data.has_data:
            source = OfflineSource(source, parts.offline_data, training_stream)
        return source

    def require_finite_weights(self) -> None:
        """Raise `DivergedError` if a checkpoint would hold weights that are of no use."""
        if not self._config.health.stop_on_nan:
            return
        for group, learner in self._parts.learners.items():
            weights = explain_weights(learner.loss) or explain_weights(learner.extensions.modules)
            if weights:
                raise DivergedError(
                    f"In group {group!r}, {weights}. No checkpoint was written, and the earlier "
                    "ones are intact. Lower experiment.lr."
                )

    def has_crossed(self, interval: int, frames_before: int) -> bool:
        """Return whether the frame count has passed a multiple of `interval`, which 0 disables."""
        return interval > 0 and frames_before // interval < self._progress.total_frames // interval

    def _is_logged(self, frames_before: int) -> bool:
        interval = self._config.get_log_interval()
        # Without an interval of the user's own, a short run must not go unlogged.
        is_early = frames_before < (1 if self._config.log_interval else interval)
        return is_early or interval == 0 or self.has_crossed(interval, frames_before)

    def _train_group(self, group: str, batch: TensorDictBase) -> FlatTensors:
        """Train a group, and return the values of its updates, shaped [updates, ...]."""
        learner, hooks = self._parts.learners[group], self._parts.hooks
        if group in self._list_snapshot_groups():
            learner.batches.skip_batch()
            learner.anneal_exploration(batch.numel())
            return {}

        def after_update(minibatch: TensorDictBase) -> list[TensorDictBase | None]:
            with flush_subnormals(was_flushing):
                return hooks.call("on_train_step", minibatch, group)

        self._config.copy_edits_to(learner.algorithm.experiment_config, group)
        learner.follow_schedules(self._progress.total_frames - batch.numel(), self._first_budget)
        has_step_hook = bool(hooks.callbacks) and hooks.has_hook("on_train_step")
        with flush_subnormals() as was_flushing:
            values = learner.train(batch, after_update if has_step_hook else None)
        if hooks.callbacks and values:
            n_updates = len(next(iter(values.values())))
            hooks.call("on_train_end", TensorDict(values, n_updates), group)
        learner.anneal_exploration(batch.numel())
        return values

    def _observe_collected_batch(self, batch: TensorDictBase, is_counted: bool) -> None:
        parts, first_frame = self._parts, self._progress.total_frames
        check = BatchCheck(batch) if self._config.health.stop_on_nan else None
        self._count_frames(batch, is_counted)
        if is_counted:
            self._collection_metrics = self._summarize_episodes(detach_if_needed(batch))
        if parts.hooks.callbacks:
            with parts.random_streams["callbacks"].active():
                starts, is_one_row = parts.collector.episode_starts, self._config.episodes.enabled
                parts.hooks.call_episode_hooks(batch, starts, is_one_row=is_one_row)
                parts.hooks.call("on_batch_collected", batch)
        # This comes last, since a callback may have replaced the values. And without the metrics,
        # nothing has waited for the check's result.
        if check is not None and (not is_counted or check.may_be_faulty):
            self._require_finite(batch, first_frame)

    def _require_finite(self, batch: TensorDictBase, first_frame: int) -> None:
        """Stop before a NaN or an infinity reaches a normalizer, a buffer or a checkpoint."""
        collector, config = self._parts.collector, self._config
        if text := explain_batch(
            get_tensors(batch),
            first_frame,
            self._parts.policies.algorithm.group_map,
            policy=collector.policy,
            episode_starts=collector.episode_starts if config.episodes.enabled else None,
            clips_rewards=config.reward_clip is not None,
        ):
            raise DivergedError(f"{text} Nothing was learned from this batch.")

    def _count_frames(self, batch: TensorDictBase, is_counted: bool) -> None:
        frames_before = self._progress.total_frames
        if is_counted and self._config.episodes.enabled:
            self._progress.total_frames += batch.numel()
        elif is_counted:  # Use the configured size, since offline frames may be added to the batch.
            self._progress.total_frames += self._config.frames_per_batch(self._on_policy)
        if is_counted:
            self._parts.health.start_iteration(frames_before)
        self._collected_at = time.perf_counter()  # Callbacks' time counts as training time.

    def _summarize_episodes(self, batch: TensorDictBase) -> Metrics:
        """Return the metrics of a collected batch, and note its returns for the learning curve."""
        frozen = self._list_snapshot_groups()
        groups = [group for group in self._parts.policies.by_group if group not in frozen]
        returns = episode_metrics.get_finished_returns(batch, groups)
        metrics = episode_metrics.summarize_batch(batch, groups)
        metrics |= episode_metrics.summarize_returns("collection", returns)
        metrics |= episode_metrics.summarize_infos(batch, self._task)
        self._parts.health.observe_batch(batch, metrics, len(returns[groups[0]]) if returns else 0)
        if returns:
            self._progress.mean_return = metrics["collection/reward/episode_reward_mean"]
        if self._config.episodes.enabled:  # An iteration has few episodes, so a log pools them.
            metrics["collection/reward/episode_len_mean"] = batch.numel() / len(returns[groups[0]])
            self._progress.pool_metrics(metrics)
            if not self._is_logged(self._progress.total_frames - batch.numel()):
                return metrics
            metrics = self._progress.take_pooled_metrics()
        if returns:
            metrics |= self._results.note_collected_episodes(metrics, list(returns))
        return metrics

    def _list_snapshot_groups(self) -> list[str]:
        return self._parts.opponents.snapshot_groups if self._config.self_play else []

    def _advance_clock(self, start: float, collected: float, trained: float) -> Metrics:
        seconds = time.perf_counter() - start
        self._progress.total_time += seconds
        return {
            "timers/collection_time": collected - start,
            "timers/training_time": trained - collected,
            "timers/iteration_time": seconds,
            "timers/total_time": self._progress.total_time,
        }

    def _read_counters(self, batch: TensorDictBase) -> Metrics:
        return {
            "counters/current_frames": batch.numel(),
            "counters/total_frames": self._progress.total_frames,
            "counters/iter": self._progress.n_iters_performed,
            **self._parts.collector.get_counters(),
        }

    def _refill_buffers(self) -> None:
        """Refill the replay buffers after a restore from a checkpoint that left them out."""
        parts = self._parts
        processors = [parts.learners[group].batches for group in self._progress.train_group_map]
        while short := [processor for processor in processors if processor.needs_refill]:
            batch = self.make_batch_source().collect(is_counted=False)
            with parts.random_streams["training"].active(), note_phase("storing"):
                for processor in short:
                    processor.store(batch.detach())


class _ObservedSource:
    """A `BatchSource` that calls `observe` on each batch before returning it."""

    def __init__(self, source: BatchSource, observe: Callable[[TensorDictBase, bool], None]):
        self._source, self._observe = source, observe

    def collect(self, *, is_counted: bool = True) -> TensorDictBase:
        batch = self._source.collect(is_counted=is_counted)
        self._observe(batch, is_counted)
        return batch
