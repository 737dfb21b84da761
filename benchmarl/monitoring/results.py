"""Evaluate a run's policy, and report the results during training and at its end."""

from __future__ import annotations

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.callbacks import CallbackDispatcher
from benchmarl.configuration.experiment import HEALTH_CHECKS
from benchmarl.environments.external import NO_SIMULATOR
from benchmarl.errors import ConfigError, DivergedError
from benchmarl.formatting import log_message
from benchmarl.main_metric import (
    RETURN,
    SUMMED_RETURN,
    describe_cost,
    format_result,
    spell_out,
    sum_over_agents,
)
from benchmarl.monitoring.diagnostics import render_diagnostics
from benchmarl.monitoring.health import HealthMonitor
from benchmarl.monitoring.logger import Logger
from benchmarl.monitoring.marl_eval_json import EpisodeLists, JsonWriter, to_episode_lists
from benchmarl.monitoring.plots import History, draw_curve
from benchmarl.monitoring.status import StatusWriter
from benchmarl.monitoring.video import VideoRecorder
from benchmarl.progress import Progress
from benchmarl.rng import RandomStream
from benchmarl.rollout import episode_metrics
from benchmarl.rollout.collector import Collector
from benchmarl.rollout.episode_metrics import Metrics
from benchmarl.rollout.evaluation_result import Evaluation
from benchmarl.rollout.evaluator import Evaluator
from benchmarl.rollout.opponents import Opponents
from benchmarl.rollout.recorder import EpisodeRecorder
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs.run_location import RunLocation
from benchmarl.storage.atomic_write import atomic_replace, write_text
from benchmarl.storage.fingerprint_record import summarize
from benchmarl.storage.status_files import CURVE, DIAGNOSTICS, Finding, sign_page


class Results:
    """Runs the evaluations of a run, and sends their results to logs, videos and callbacks.

    Args:
        n_agents: The number of agents in each group.
        collects: Whether the run collects episodes, which purely offline training does not.
        render: A function that draws one frame of the evaluation environment, or None if the task
            cannot be rendered.

    Attributes:
        last_evaluation: The most recent evaluation, or None before the first one.
    """

    def __init__(
        self,
        spec: RunSpec,
        progress: Progress,
        hooks: CallbackDispatcher,
        location: RunLocation,
        logger: Logger,
        status: StatusWriter,
        collector: Collector,
        evaluator: Evaluator,
        opponents: Opponents,
        recorder: EpisodeRecorder,
        health: HealthMonitor,
        *,
        n_agents: Mapping[str, int],
        collects: bool,
        render: Callable[[TensorDictBase], Tensor] | None,
    ):
        self.last_evaluation: Evaluation | None = None
        self._evaluated_at: int | None = None
        self._spec, self._config, self._progress, self._hooks = spec, spec.config, progress, hooks
        self._location, self._logger, self._status = location, logger, status
        self._collector, self._evaluator = collector, evaluator
        self._opponents, self._recorder, self._collects = opponents, recorder, collects
        self._n_agents, self._health = n_agents, health
        self._title = "{algorithm_name} on {environment_name}/{task_name}".format(**spec.names)
        self._title += f", seed {spec.seed}"
        self._finalized_at: int | None = None
        records_video = spec.config.render and render is not None and bool(spec.config.loggers)
        records_video = records_video and logger.has_files
        self._video = VideoRecorder(lambda data: render and render(data), enabled=records_video)
        if records_video and self.evaluates:
            self._try_rendering()

    @property
    def evaluates(self) -> bool:
        """Whether evaluation is on, and has a logger or the JSON file to report to."""
        config = self._config
        is_reported = bool(config.loggers or config.create_json)
        return config.evaluation and is_reported and self._evaluator.can_score

    @property
    def latest_returns(self) -> dict[str, float]:
        """Each group's latest mean return in collection, or in evaluation if offline."""
        curves = self._logger.history[self._latest_source]
        return {group: points[-1][1] for group, points in curves.items()}

    @property
    def latest_score(self) -> float | None:
        """The main metric's value beside `latest_returns`. It is None if that is the return."""
        metric = self._spec.task.main_metric
        if metric == SUMMED_RETURN and (returns := self.latest_returns):
            return sum_over_agents(returns, self._n_agents)
        points = self._logger.history.get(f"{self._latest_source}_scores", {}).get(metric)
        return points[-1][1] if points else None

    @property
    def findings(self) -> list[Finding]:
        """What the run's health checks have found, oldest first."""
        return self._health.findings

    @property
    def _latest_source(self) -> str:
        return "collection" if self._collects else "evaluation"

    def format_latest(self) -> str:
        """Return the progress bar's text for the latest episodes."""
        if not (returns := self.latest_returns):
            return "no episode has ended yet"
        text = format_result(self._spec.task.main_metric, self.latest_score, returns)
        return text if self._evaluator.plays_episodes else f"{text} in clients' episodes"

    def write_status(self, final_evaluation: EpisodeLists | None = None) -> None:
        """Write the status file. A `final_evaluation` marks the run as ended."""
        if not self._logger.has_files:
            return
        self._spec.task.write_results(self._collector.env, self._location.folder.path)
        self._status.write(
            self.latest_returns, self.latest_score, final_evaluation=final_evaluation
        )

    def write_diagnostics(
        self, state: str = "The run was still training.", history: History | None = None
    ) -> None:
        """Write the page of diagnostics. `history` replaces the logger's learning curves."""
        config, frames = self._config.health, self._progress.total_frames
        if not (config.page and self._logger.has_files):
            return
        page = render_diagnostics(
            title=self._title,
            state=f"{frames:,} frames. {state}",
            frames=frames,
            groups=self._n_agents,
            findings=self._health.findings,
            unchecked=config.ignore if config.enabled else HEALTH_CHECKS,
            history=history or self._logger.history,
            traces=self._logger.traces.points,
        )
        self._location.keep_users_files(DIAGNOSTICS)
        write_text(self._location.folder.path / DIAGNOSTICS, sign_page(page))

    def close(self, *, has_ended: bool) -> None:
        """Leave the findings and the page of a run that is closed without `finalize`."""
        frames, error = self._progress.total_frames, sys.exception()
        is_ours = self._logger.is_writing and self._location.folder.is_claimed
        if not is_ours or not frames or self._finalized_at == frames:
            return
        state = "The run has ended." if has_ended else "The run was stopped."
        if isinstance(error, Exception):
            state = f"The run ended with {type(error).__name__}: {error}"
        known = self._health.findings
        if has_ended or isinstance(error, DivergedError):
            self._health.conclude()
        with contextlib.suppress(OSError):  # A full disk may be what has ended the run.
            if self._location.folder.path.is_dir():
                if isinstance(error, DivergedError):
                    self._status.write(self.latest_returns, self.latest_score, error=str(error))
                elif self._health.findings != known:
                    self.write_status()
                self.write_diagnostics(state)

    def note_collected_episodes(self, metrics: Metrics, groups: list[str]) -> Metrics:
        """Add a batch's episodes to the learning curve, and return any further metrics to log."""
        metric = self._spec.task.main_metric
        returns = {g: metrics[f"collection/{g}/reward/episode_reward_mean"] for g in groups}
        self._add_curve_points("collection", returns, metrics.get(f"collection/info/{metric}"))
        if metric == SUMMED_RETURN:
            return {f"collection/{metric}": sum_over_agents(returns, self._n_agents)}
        return {}

    def log_settings(self, configs: Mapping[str, Any], *, continuous_actions: bool) -> None:
        """Log the serialized `configs` as the run's hyperparameters."""
        sections = ("task", "algorithm", "model", "critic_model", "experiment")
        self._logger.log_hparams(
            **{f"{section}_config": configs[section]["fields"] for section in sections},
            **self._spec.names,
            seed=self._spec.seed,
            on_policy=self._spec.on_policy,
            continuous_actions=continuous_actions,
        )

    def get_nominal_frames(self) -> int:
        """Return the frame count under which a periodic evaluation is recorded now.

        Whole episodes overshoot the interval by an amount that depends on the seed. It is left
        out, so that the evaluations of all seeds line up.
        """
        frames, config = self._progress.total_frames, self._config
        return frames - frames % config.evaluation_interval if config.episodes.enabled else frames

    def evaluate_in_training(self) -> Metrics:
        """Run a periodic evaluation, log it, and keep the policy if it is the best so far."""
        config = self._config
        is_recorded = config.record_to is not None and "evaluation" in config.record_episodes
        evaluation, metrics = self._evaluate_and_log(self.get_nominal_frames(), is_recorded)
        # This comes before the callbacks, which may change the task or the policy.
        self._evaluator.keep_if_best(self._collector.policies.current, evaluation)
        self._call_hooks(evaluation)
        if is_recorded:
            self._recorder.add_rollouts(evaluation.rollouts, self._evaluator.simulator.env)
        evaluation.release_steps()
        self._add_curve_points("evaluation", evaluation.mean_returns, evaluation.score)
        return metrics

    def evaluate_on_request(self, code_changes: list[str]) -> None:
        """Evaluate the policy for `Experiment.evaluate`, and print the return.

        During training the result goes to the logs. Otherwise it goes to the folder `evaluations`,
        together with `code_changes`: the edits to the user's code since the checkpoint.
        """
        if not (self._evaluator.plays_episodes or self._logger.is_writing):
            raise ConfigError(NO_SIMULATOR)
        if self._logger.is_writing:
            evaluation, _ = self._evaluate_and_log(self._progress.total_frames)
            self._call_hooks(evaluation)
            self._logger.commit()
        else:
            evaluation, video = self._play(keep=self._hooks.has_hook("on_evaluation_end"))
            self._call_hooks(evaluation)
            if self._logger.has_files:
                self._save_outside_logs(evaluation, video, code_changes)
        evaluation.release_steps()
        name = spell_out(evaluation.main_metric).capitalize()
        if self._logger.has_files:
            summary = _describe(evaluation, self._config.cost.budget)
            print(f"{name} at {self._progress.total_frames:,} frames: {summary}")

    def finalize(self) -> None:
        """Write the final scores and the learning curve, and print where they are.

        This changes no state, so a run that is extended continues as if it had not ended.
        """
        frames, metric = self._progress.total_frames, self._spec.task.main_metric
        history = self._logger.state_dict()["history"]
        final_metrics: EpisodeLists = {}
        if self.evaluates and self._evaluated_at != frames:
            self._play(keep=False, with_video=False)
        if not self._logger.has_files:
            return
        if self.evaluates:
            final = self.last_evaluation
            assert final is not None
            last = {"evaluation": final.mean_returns, "evaluation_scores": {metric: final.score}}
            for source, values in last.items():
                for name, value in values.items():
                    points = history.setdefault(source, {}).setdefault(name, [])
                    if not points or points[-1][0] != frames:
                        points.append((frames, value))
            summary = _describe(final, self._config.cost.budget)
            final_metrics = to_episode_lists(final.returns, final.extra_metrics)
            if (json_writer := self._prepare_json()) and self._evaluator.plays_episodes:
                best = self._evaluator.play_best(self._collector.policies.current, final)
                json_writer.add_absolute(best.returns, best.extra_metrics)
        elif not self._evaluator.can_score:
            summary = "not measured, since other policies have played the journal's episodes"
        elif self.latest_returns:
            latest = _format_values(metric, self.latest_score, self.latest_returns)
            summary = f"{latest} (in collection, while exploring)"
        else:
            summary = "no episode has ended"
        folder = self._location.folder.path
        self._health.conclude()
        self.write_status(final_metrics)
        self._finalized_at = frames
        self.write_diagnostics("The run has finished.", history)
        self._location.keep_users_files(CURVE)
        curves = self._select_curves(history)
        draw_curve(curves, self._title, folder / CURVE, metric)
        print(f"Final {spell_out(metric)}:".ljust(15), summary)
        print(f"Run folder:     {folder}")
        print(f"Learning curve: {folder / CURVE}")
        if self._config.health.page:
            print(f"Diagnostics:    {folder / DIAGNOSTICS}")

    def _add_curve_points(
        self, source: str, returns: Mapping[str, float], score: float | None
    ) -> None:
        frames, metric = self._progress.total_frames, self._spec.task.main_metric
        self._logger.add_curve_point(source, frames, returns)
        if metric not in (RETURN, SUMMED_RETURN) and score is not None:
            self._logger.add_curve_point(f"{source}_scores", frames, {metric: score})

    def _select_curves(self, history: History) -> History:
        """Return the main metric's curves in collection and in evaluation."""
        metric, selected = self._spec.task.main_metric, {}
        for source in ("collection", "evaluation"):
            if metric == RETURN:
                selected[source] = history[source]
                continue
            points = history.get(f"{source}_scores", {}).get(metric, [])
            if metric == SUMMED_RETURN:
                returns: dict[int, dict[str, float]] = {}
                for group, curve in history[source].items():
                    for frames, value in curve:
                        returns.setdefault(frames, {})[group] = value
                points = [(x, sum_over_agents(returns[x], self._n_agents)) for x in sorted(returns)]
            selected[source] = {spell_out(metric): points} if points else {}
        return selected

    def _prepare_json(self) -> JsonWriter | None:
        """Return the JSON file's writer, if there is one, with its earlier entries completed."""
        writer = self._logger.json_writer
        if writer is not None and self._spec.task.main_metric == SUMMED_RETURN:
            writer.fill_in_summed_returns(self._n_agents)
        return writer

    def _try_rendering(self) -> None:
        """Record one frame, so that a broken display or encoder is reported at the start."""
        simulator = self._evaluator.simulator
        with (
            self._evaluator.using_environment(),
            simulator.active(),
            self._video.record() as (record_frame, _),
        ):
            assert record_frame is not None
            record_frame(simulator.env.reset())

    def _play(self, *, keep: bool, with_video: bool = True) -> tuple[Evaluation, bytes]:
        """Play the evaluation episodes. With `keep`, their steps stay in memory."""
        frames, policy = self._progress.total_frames, self._collector.policies.current
        self._collector.update_policy_weights_()
        self._opponents.before_evaluation()
        with self._video.record(with_video) as (record_frame, video):
            evaluation = self._evaluator.play(policy, frames, record_frame, keep=keep)
        self.last_evaluation, self._evaluated_at = evaluation, frames
        return evaluation, video.getvalue()

    def _evaluate_and_log(
        self, frames: int, is_recorded: bool = False
    ) -> tuple[Evaluation, Metrics]:
        """Evaluate, and write the metrics, the video and the JSON entry, which is at `frames`."""
        start, logger, progress = time.perf_counter(), self._logger, self._progress
        keep = is_recorded or self._hooks.has_hook("on_evaluation_end")
        evaluation, video = self._play(keep=keep)
        metrics = {
            **episode_metrics.summarize_returns("eval", evaluation.returns),
            **{f"eval/{name}": statistics.fmean(v) for name, v in evaluation.extra_metrics.items()},
            "eval/reward/episode_len_mean": evaluation.lengths.float().mean().item(),
            "timers/evaluation_time": time.perf_counter() - start,
        }
        logger.log(metrics, step=progress.n_iters_performed)
        if video:
            logger.log_video(video, progress.n_iters_performed)
        if (json_writer := self._prepare_json()) is not None:
            step = progress.total_frames // self._config.evaluation_interval
            json_writer.add_evaluation(step, frames, evaluation.returns, evaluation.extra_metrics)
        return evaluation, metrics

    def _call_hooks(self, evaluation: Evaluation) -> None:
        if self._hooks.has_hook("on_evaluation_end"):
            stream = RandomStream(self._spec.seed, "after evaluation", self._progress.total_frames)
            with stream.active():
                self._hooks.call("on_evaluation_end", evaluation.rollouts)

    def _save_outside_logs(
        self, evaluation: Evaluation, video: bytes, code_changes: list[str]
    ) -> None:
        """Save an evaluation of a loaded run, without changing the files of its training."""
        frames = self._progress.total_frames
        # The suffix is not .json, because tools that gather marl-eval files would pick that up.
        path = self._location.find_evaluations() / f"evaluation_{frames}.jsonl"
        record: dict[str, Any] = {
            "step_count": frames,
            **to_episode_lists(evaluation.returns, evaluation.extra_metrics),
        }
        if code_changes:
            record["changed_code"] = code_changes
            log_message(f"The code has changed since the run was saved: {summarize(code_changes)}.")
        try:
            earlier = path.read_text(encoding="utf-8") if path.exists() else ""
            write_text(path, f"{earlier}{json.dumps(record)}\n")
            if video:
                with atomic_replace(path.with_suffix(".mp4")) as file:
                    file.write(video)
        except OSError as error:
            log_message(f"The evaluation is not saved: {error}.")
        else:
            log_message(f"The evaluation is saved in {path.parent}.")


def _describe(evaluation: Evaluation, budget: float | None) -> str:
    values = _format_values(evaluation.main_metric, evaluation.score, evaluation.mean_returns)
    if (cost := evaluation.mean_cost) is not None:
        values += f", at {describe_cost(cost, budget)}"
    if evaluation.is_of_clients:
        return f"{values} (mean of the clients' last {len(evaluation.lengths)} episodes, exploring)"
    return f"{values} (mean of {len(evaluation.lengths)} evaluation episodes)"


def _format_values(metric: str, score: float | None, returns: Mapping[str, float]) -> str:
    """Format a result for a line that already names the main metric."""
    return format_result(metric, score, returns).removeprefix(f"{spell_out(metric)} ")
