"""Evaluating any combination of policies on a saved run's task, or on a variant of it."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarl.compilation.api import Compiler
from benchmarl.configuration.experiment import check_device
from benchmarl.configuration.fields import check_value
from benchmarl.cuda_flags import use_cuda_flags
from benchmarl.environments.builder import EnvBuilder
from benchmarl.environments.checks import check_task
from benchmarl.environments.common import Factory
from benchmarl.errors import CheckpointError, ConfigError
from benchmarl.experiment.validation import override_task
from benchmarl.formatting import log_message
from benchmarl.monitoring.video import VideoRecorder
from benchmarl.policies.opponent_policies import (
    ActorOpponent,
    JointPolicy,
    NoPolicy,
    OpponentPolicy,
)
from benchmarl.policies.specs import TaskSpecs
from benchmarl.python_state.restoration import Overlay
from benchmarl.rollout.evaluation_result import Evaluation
from benchmarl.rollout.evaluator import Evaluator
from benchmarl.rollout.opponent_specs import OpponentResolver
from benchmarl.rollout.recorder import EpisodeRecorder
from benchmarl.saved_runs.curriculum import Curriculum
from benchmarl.saved_runs.loading import SavedRun
from benchmarl.storage.checkpoint import OWN_SECTION, read_checkpoint
from benchmarl.storage.outputs import make_file_output


class Match:
    """Plays evaluation episodes with the task, seed and evaluation options of a saved run.

    Every call of `play` has the same episodes, so that policies are compared on equal terms.

    Args:
        saved_run: The run that provides the task and the config.
        task_overrides: Keys of the task's config to change.
        patch: Fields of the `ExperimentConfig` to change.
        factory: The function that makes the environment, if the run trained on a custom one.
        checkpoint: The run's checkpoint, if it has been read already.
        seed: The seed of the episodes. The default is the run's.

    Attributes:
        resolver: Makes the policies that are not the run's, such as "random".
    """

    def __init__(
        self,
        saved_run: SavedRun,
        task_overrides: Mapping[str, Any],
        patch: Mapping[str, Any],
        factory: Factory | None = None,
        checkpoint: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ):
        arguments = saved_run.deserialize_configs({"device": "cpu", **patch})
        self.config, self.total_frames = arguments["config"], saved_run.frames
        field = "sampling_device" if "sampling_device" in patch else "device"
        check_device(f"experiment.{field}", self.config.sampling_device)
        section = (checkpoint or read_checkpoint(Path(saved_run.path))).get(OWN_SECTION)
        self.seed = check_value("seed", arguments["seed"] if seed is None else seed, int, {})
        overrides = {**self.config.evaluation_task_overrides, **task_overrides}
        self.task = override_task(saved_run.build_task(factory), overrides)
        self.task.check_simulator()
        continuous, device = saved_run.specs["continuous_actions"], self.config.sampling_device
        self._builder = EnvBuilder(
            self.task,
            continuous,
            device,
            self.seed,
            self.config.parallel_collection,
            bootstrap_time_limit=self.config.bootstrap_time_limit,
        )
        self._builder.process_env_fun = saved_run.load().policies.algorithm.process_env_fun
        self._curriculum = (
            None if section is None else self._read_curriculum(saved_run, factory, section)
        )
        self._overridden = {*task_overrides, *patch.get("evaluation_task_overrides", ())}
        with self._builder.sample() as env:
            check_task(self.task, env, continuous_actions=continuous)
            self.specs = TaskSpecs.read(self.task, env, continuous_actions=continuous)
            self._has_render = self.task.has_render(env)
        self.group_map = self.specs.group_map
        records = {} if section is None else section["opponents"]["records"]
        self.resolver = OpponentResolver(self._builder, self.specs, records)

    def _read_curriculum(
        self, saved_run: SavedRun, factory: Factory | None, section: Mapping[str, Any]
    ) -> Curriculum | None:
        """Return what the run's code changed in its evaluation environments, if anything."""
        if section["task_values"] is None and "objects" not in section["evaluator"]["simulator"]:
            return None
        arguments = saved_run.deserialize_configs({})
        config = arguments["config"]
        task = override_task(saved_run.build_task(factory), config.evaluation_task_overrides)
        builder = dataclasses.replace(self._builder, task=task, seed=arguments["seed"])
        simulator = builder.build(config.evaluation_episodes, "evaluation")
        try:
            return Curriculum(task, simulator, section)
        except CheckpointError as error:
            log_message(
                f"The run's changes to the task cannot be restored, so it is played as its code "
                f"builds it now. {error}"
            )
            return None
        finally:
            simulator.env.close(raise_if_closed=False)

    def load_policy(
        self, saved_run: SavedRun, source_group: str, group: str, *, explores: bool = False
    ) -> OpponentPolicy:
        """Return the policy that `saved_run` trained for `source_group`, to play `group` here.

        With `explores`, it keeps the epsilon or action noise that the run had reached.
        """
        if missing := saved_run.load().describe_missing():
            raise CheckpointError(
                f"The policy of {saved_run.path} would lack {missing}. Evaluate it with its "
                "callbacks: benchmarl evaluate RUN callbacks=[...], or "
                "Experiment.reload_from_file(RUN, callbacks=...).evaluate()."
            )
        actor = saved_run.build_actor(source_group, self.specs, group, self.config.sampling_device)
        return ActorOpponent(group, actor, explores=explores)

    def play(
        self,
        policies: Iterable[OpponentPolicy],
        scored_groups: Iterable[str],
        video: Path | None = None,
        recorder: EpisodeRecorder | None = None,
    ) -> Evaluation:
        """Evaluate `policies` together, in newly built environments.

        Args:
            policies: They act in this order, and must cover every group.
            scored_groups: The groups whose returns are reported.
            video: The path to which a video of the first episode is written.
            recorder: Records the episodes.
        """
        if video is not None:
            self._check_video_path(video)
        joint_policy = JointPolicy(policies)
        self._builder.transforms = functools.partial(
            copy.deepcopy, joint_policy.make_transforms(self.specs)
        )
        compiler = Compiler("Evaluation", enabled=False, retry_unavailable=False, log=log_message)
        groups = {group: self.group_map[group] for group in scored_groups}
        evaluator = Evaluator(
            self._builder, self.config, groups, self.specs.max_steps, compiler, joint_policy
        )
        # A task's `render_callback` gets this object in place of an experiment.
        env = self.test_env = evaluator.simulator.env
        video_recorder = VideoRecorder(
            lambda data: self.task.render_callback(self, env, data), enabled=bool(video)
        )
        overlay = Overlay(self._curriculum.overlay.writes if self._curriculum else ())
        try:
            if self._curriculum is not None:
                self._curriculum.apply(self.task, evaluator.simulator, self._overridden)
            with (
                use_cuda_flags([self.config.sampling_device]),
                overlay.active(),
                video_recorder.record() as (record_frame, video_data),
            ):
                keep = recorder is not None
                evaluation = evaluator.play(NoPolicy(), self.total_frames, record_frame, keep=keep)
            if recorder is not None:
                recorder.add_rollouts(evaluation.rollouts, env)
        finally:
            env.close(raise_if_closed=False)
        if video is not None and video_data.getvalue():
            make_file_output(video).write({video.name: video_data.getvalue()})
            log_message(f"The first episode's video is {video}.")
        return evaluation

    def _check_video_path(self, video: Path) -> None:
        if video.suffix.lower() != ".mp4":
            raise ConfigError(f"The video's path is {video}, but its name must end in .mp4.")
        if not self._has_render:
            raise ConfigError(f"{self.task.name.lower()} cannot be rendered, so there is no video.")
        make_file_output(video).check()
