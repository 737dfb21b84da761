"""`Experiment` is the public interface of one run: it builds, trains, saves and resumes it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.data import Composite, ReplayBuffer
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from benchmarl.algorithms import Algorithm, AlgorithmConfig, Extension
from benchmarl.callbacks import Callback, CallbackNotifier
from benchmarl.collective import Collective
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import PathLike
from benchmarl.cuda_flags import use_cuda_flags
from benchmarl.environments import Task, TaskClass
from benchmarl.environments.common import Factory
from benchmarl.errors import BenchmarlError
from benchmarl.experiment import memory_checks
from benchmarl.experiment.builder import RunBuilder, TaskFacts
from benchmarl.experiment.checkpointer import Checkpointer
from benchmarl.experiment.dotted_fields import Configs
from benchmarl.experiment.fixed_settings import FixedSettings
from benchmarl.experiment.from_benchmarl import restore_benchmarl_run
from benchmarl.experiment.idle_gpu import mention_idle_gpu
from benchmarl.experiment.out_of_memory import explain_full_gpu
from benchmarl.experiment.parts import RunParts
from benchmarl.experiment.preset_files import describe_seed_reuse
from benchmarl.experiment.private_overrides import refuse_assignment, refuse_ignored_overrides
from benchmarl.experiment.recommended_settings import apply_recommended_settings
from benchmarl.experiment.requeue import JobRecord
from benchmarl.experiment.restorer import Restorer, find_config_changes
from benchmarl.experiment.run_state import RunState
from benchmarl.experiment.signals import SUBMITIT_VARIABLE, StopRequest, save_before_requeue
from benchmarl.experiment.trainer import Trainer
from benchmarl.experiment.unused_options import warn_of_unused_options
from benchmarl.experiment.validation import check_configs
from benchmarl.experiment.warm_start import warm_start
from benchmarl.formatting import log_message
from benchmarl.gpu_memory import Phase, note_phase
from benchmarl.models import MlpConfig, ModelConfig
from benchmarl.monitoring.console import ProgressBar, format_resume_command
from benchmarl.monitoring.health import HealthMonitor
from benchmarl.monitoring.library_logs import hide_routine_torchrl_messages
from benchmarl.monitoring.logger import Logger
from benchmarl.monitoring.results import Results
from benchmarl.monitoring.status import StatusWriter
from benchmarl.policies.action_types import choose_action_type
from benchmarl.policies.construction import PolicyInputs, build_algorithm, build_policies
from benchmarl.progress import Progress
from benchmarl.ranks import count_ranks
from benchmarl.rng import RandomStream
from benchmarl.rollout.collector import Collector
from benchmarl.rollout.offline_mixer import OfflineData
from benchmarl.rollout.opponents import list_policy_groups
from benchmarl.rollout.recorder import Owner
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import benchmarl_checkpoints, config_io
from benchmarl.saved_runs.lineage import Launch, Lineage
from benchmarl.storage.checkpoint import OWN_SECTION
from benchmarl.storage.run_folder import open_checkpoint

if TYPE_CHECKING:
    from benchmarl.distributed.agreement import Agreement

__all__ = ["Experiment", "ExperimentConfig"]


def _progress_property(name: str, doc: str) -> Any:
    """Make an attribute of the run's `Progress` an attribute of the experiment."""

    def assign(experiment: Experiment, value: Any) -> None:
        # A subclass may assign it before it calls `super().__init__`.
        setattr(vars(experiment).setdefault("_run_progress", Progress()), name, value)

    return property(lambda experiment: getattr(experiment._run_progress, name), assign, doc=doc)


class Experiment(CallbackNotifier):
    """One training run: an algorithm, a task, models and a seed.

    The constructor checks the configs, builds the environments, networks and optimizers, and loads
    the checkpoint that `config.restore_file` or `config.run_name` points to. It does not train.

    Args:
        task: The task, such as `VmasTask.BALANCE.get_from_yaml()`.
        algorithm_config: The algorithm and its hyperparameters, such as `MappoConfig()`.
        model_config: The policy's network, such as `MlpConfig()`. None leaves the choice to the
            preset, and is an MLP without one.
        seed: The seed from which every random number of the run is derived.
        config: The run's length, batch sizes, optimizer, evaluation, logging and checkpoints.
        critic_model_config: The critic's network. The default is a copy of `model_config`.
        callbacks: Hooks into the run.

    Raises:
        ConfigError: If a config is invalid, or does not fit the task or the checkpoint.

    Attributes:
        name: The run's name.
        folder_name: The run folder, which holds its logs and checkpoints.
        group_map: The names of the agents in each group.
        continuous_actions: Whether the run uses continuous actions.
        max_steps: The maximum number of steps in an episode.
        observation_spec: The observations, with one entry for each group, shaped `[n_agents, ...]`.
        action_spec: The actions, with one entry for each group, shaped `[n_agents, ...]`.
        state_spec: The global state, or None.
        info_spec: The values that the task reports besides observations, or None.
        action_mask_spec: The masks of the available actions, or None.
        algorithm: The `Algorithm`.
        group_policies: Each group's policy, with exploration.
        losses: Each group's loss module, which holds its networks.
        optimizers: Each group's optimizers, by the name of the loss term that each minimizes.
        replay_buffers: Each group's buffer.
        target_updaters: Each group's updater of target networks, or None.
        extensions: Each group's instances of the algorithm's extensions, by name.
        collector: The collector. `collector.env` is the training environment.
        test_env: The evaluation environment.
        env_func: A function that makes an environment like the training environment.
        logger: The `Logger`. `logger.log({"name": value})` adds values of your own.
    """

    name: str
    folder_name: Path
    group_map: dict[str, list[str]]
    continuous_actions: bool
    max_steps: int
    observation_spec: Composite
    action_spec: Composite
    state_spec: Composite | None
    info_spec: Composite | None
    action_mask_spec: Composite | None
    action_choices: dict[str, list[int]]
    intermittent_groups: set[str]  # The groups with a `mask` that says which agents act.
    algorithm: Algorithm
    group_policies: dict[str, TensorDictModuleBase]
    losses: dict[str, LossModule]
    optimizers: dict[str, dict[str, torch.optim.Optimizer]]
    replay_buffers: dict[str, ReplayBuffer]
    target_updaters: dict[str, TargetNetUpdater | None]
    extensions: dict[str, dict[str, Extension]]
    collector: Collector
    test_env: EnvBase
    env_func: Callable[[], EnvBase]
    logger: Logger
    algorithm_name: str
    model_name: str
    critic_model_name: str
    environment_name: str
    task_name: str

    total_frames: int = _progress_property("total_frames", "The frames collected so far.")
    n_iters_performed: int = _progress_property("n_iters_performed", "The iterations so far.")
    total_time: float = _progress_property("total_time", "The training time so far, in seconds.")
    mean_return: float = _progress_property(
        "mean_return", "The mean return of the last collected batch in which an episode ended."
    )
    train_group_map: dict[str, list[str]] = _progress_property(
        "train_group_map", "The groups that are trained. Deleting a group freezes it."
    )

    _launch = Launch()
    _is_following = False  # Whether a rank other than the first has begun to train.

    def __init__(
        self,
        task: TaskClass | Task,
        algorithm_config: AlgorithmConfig,
        model_config: ModelConfig | None,
        seed: int,
        config: ExperimentConfig,
        critic_model_config: ModelConfig | None = None,
        callbacks: Iterable[Callback] | None = None,
    ):
        refuse_ignored_overrides(self)
        super().__init__(self, callbacks)
        given = task, algorithm_config, model_config, seed, config, critic_model_config
        spec = _make_spec(*given, is_complete=self._launch.repeated is not None)
        self._set_spec(spec)
        self.continuous_actions = choose_action_type(spec.task, spec.algorithm_config, spec.config)
        self._run_progress = Progress()
        self._is_closed = self._is_stepping = False
        self._cleanup = contextlib.ExitStack()

        self._agreement = _join_ranks()
        self._collective = Collective() if self._agreement is None else self._agreement.collective

        stem = f"{self.algorithm_name}_{self.task_name}_{self.model_name}"
        self._job = JobRecord(spec.config, f"{stem} {spec.seed}")
        self._lineage = Lineage(spec, self._callback_dispatcher, self._launch, type(self))
        if self._agreement is None:
            self._run_location, checkpoint = self._lineage.find_location(self._job.locate(), stem)
        else:
            found = self._agreement.find_location(spec, self._lineage, self._job.locate(), stem)
            self._run_location, checkpoint = found
        self.name, self.folder_name = self._run_location.name, self._run_location.folder.path
        saved = None if checkpoint is None else checkpoint.get(OWN_SECTION)
        if saved is not None:
            self._follow_saved_config(saved["config"])
        self._fixed_settings = FixedSettings.decide(self._run_spec, saved or self._launch.repeated)

        self._lineage.watch.open()
        self._cleanup.callback(self._lineage.watch.close)
        self._cleanup.callback(self._run_location.folder.release)
        try:
            # Seeding with the run's seed itself gives the same initial weights as BenchMARL.
            with self._working_on("building"), RandomStream(self.seed).active():
                self._build(saved)
                if self._agreement is not None:
                    platform = self._fixed_settings.describe_platform(self._run_spec)
                    self._agreement.check_run(
                        self.collector.env, self.learners, self.offline_data.live_envs, platform
                    )
                self._start(checkpoint)
        except BaseException:
            self.close()
            raise
        finally:
            self._lineage.watch.note_changes()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_is_stepping":  # Each iteration sets this one, and it needs no check.
            refuse_assignment(self, name, value, is_built="_run_trainer" in vars(self))
        super().__setattr__(name, value)

    @property
    def policy(self) -> Any:
        """The policy of all groups, with exploration. A callback may assign another."""
        is_built = hasattr(self, "collector")
        return self.collector.policies.assigned if is_built else self.algorithm_policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if hasattr(self, "collector"):
            self.collector.policy = policy
        else:  # A subclass may assign it before it calls `super().__init__`.
            self.algorithm_policy = policy

    @property
    def on_policy(self) -> bool:
        """Whether the algorithm is on-policy."""
        return self.algorithm_config.on_policy()

    @property
    def rank(self) -> int:
        """This process's number under torchrun, and otherwise 0. Rank 0 writes the run folder."""
        return self._collective.rank

    @property
    def n_ranks(self) -> int:
        """The number of processes that train this run together under torchrun, and otherwise 1."""
        return self._collective.size

    @property
    def frames_left(self) -> int:
        """The number of frames that remain to be collected, rounded up to whole batches.

        With whole episodes, it is the frames up to `max_n_frames`, or 0 after `max_n_iters`.
        """
        if self._run_progress.stopped_with == self.config.get_max_n_frames(self.on_policy):
            return 0
        batches = max(min(self._count_batches_left().values()), 0)
        if batches and self.config.episodes.enabled:
            return self.config.get_max_n_frames(self.on_policy) - self.total_frames
        return batches * self.config.frames_per_batch(self.on_policy)

    def run(self) -> None:
        """Train to `max_n_frames` or `max_n_iters`, write the final results, and close.

        On SIGINT or SIGTERM, the run finishes its iteration and saves. It then raises
        `KeyboardInterrupt` or `SystemExit`, so that a script does not continue as if the run had
        ended. If the program has its own handler for the signal, as a submitit job has, that
        handler is called after the save instead.
        """
        with contextlib.closing(self):
            refuse_ignored_overrides(self)  # A class may be patched after construction.
            if self.frames_left:
                self._train_to_budget()
            elif self._collective.rank == 0 and (
                not self.logger.is_writing or self.total_frames == 0
            ):
                log_message(self._explain_why_finished())
                if self.total_frames == 0 or self._run_location.is_concluded(self.total_frames):
                    return
                self._start_writing()
            self._lineage.watch.has_run = True
            with self._working_on("evaluating"):
                self.results.finalize()

    def step(self) -> None:
        """Run one iteration: collect a batch, train each group, evaluate, log, and save if due.

        Use it in a loop of your own, such as `while experiment.frames_left: experiment.step()`.
        """
        self._start_writing()
        self._lineage.watch.has_run = True
        with contextlib.ExitStack() as context:
            if SUBMITIT_VARIABLE in os.environ:
                context.enter_context(save_before_requeue(self.save_checkpoint, self._collective))
            context.enter_context(self._collective.watch())
            context.enter_context(self.logger.track_iteration())
            frames_before = self.total_frames
            self._is_stepping = True
            try:
                with self._working_on("collecting"):
                    self._run_trainer.run_iteration()
            finally:
                self._is_stepping = False
            if self._agreement is not None:
                self._agree_after_iteration(self._agreement)
            if self._collective.any(self._is_checkpoint_due(frames_before)):
                self.save_checkpoint()
            elif time.monotonic() >= self._status.due_at:
                self.results.write_status()

    def step_if_ready(self) -> bool:
        """Call `step`, unless that would wait for outside clients. Return whether it was called.

        This waits only for a moment, so a loop over it can do other things meanwhile. If a journal
        that was given has no further batch, the run is stopped.
        """
        self._start_writing()
        if self.collector.wait_for_batch():
            self.step()
            return True
        if self.collector.is_exhausted:
            self.stop()
            if self.config.checkpoint_at_end:
                self.save_checkpoint()
        elif time.monotonic() >= self._status.due_at:
            self.results.write_status()
        return False

    def stop(self) -> None:
        """End the run after this iteration, as if it had reached `max_n_frames`.

        To continue training later, resume it with a different `max_n_frames` or `max_n_iters`.
        """
        self._run_progress.stopped_with = self.config.get_max_n_frames(self.on_policy)

    def evaluate(self) -> None:
        """Evaluate the policy once, and print its return.

        During training, the result goes to the logs. Otherwise it goes to `evaluations/` in the
        run folder.
        """
        with self._working_on("evaluating"):
            self.results.evaluate_on_request(self._lineage.edits)
        self._lineage.watch.note_changes()

    def compile_report(self) -> str:
        """Return one line for each part of the run: whether it is compiled, and if not, why."""
        updates = [line for learner in self.learners.values() for line in learner.report()]
        collection = [*self.collector.stepper.report(), *self.collector.resets.report()]
        return "\n".join([*collection, *updates, *self.evaluator.stepper.report()])

    def save_checkpoint(self) -> Path:
        """Write a checkpoint. From a callback, it is written at the end of the iteration.

        Returns:
            The path of the checkpoint file.
        """
        if self._is_stepping:
            self._checkpointer.is_requested = True
            return self._run_location.folder.checkpoint_path(self.total_frames)
        self._run_trainer.require_finite_weights()
        if self._agreement is not None:
            self._agreement.compare_replicas(self.learners, self._parts.random_streams["training"])
        self._start_writing()
        with explain_full_gpu(self._run_spec, self._run_location.folder, "saving"):
            path = self._checkpointer.save(self.state_dict)
        self.results.write_status()
        self.results.write_diagnostics()
        self._collective.any(False)  # The other ranks wait here until the file exists.
        return path

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the run's whole state, as a checkpoint file holds it."""
        self._lineage.watch.note_changes()
        checkpoint = self._checkpointer.gather()
        self._lineage.add_to_checkpoint(checkpoint)
        with RandomStream(self.seed, "saving").active():
            self._callback_dispatcher.add_checkpoint_entries(checkpoint)
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the run to a state that `state_dict` returned.

        Raises:
            ConfigError: If the state does not fit this experiment's task or networks.
        """
        self._restorer.restore(
            state_dict,
            lambda: self._callback_dispatcher.call("on_load_state_dict", state_dict),
            is_rollback=self._is_stepping,
        )
        self.collector.policies.finish_restore(accept_loss=self.config.resume.accept_unsaved_state)

    def close(self) -> None:
        """Release the environments, the loggers and the run folder."""
        self._is_closed = True
        self._cleanup.close()

    @staticmethod
    def reload_from_file(
        restore_file: PathLike,
        experiment_patch: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] | None = None,
        factory: Factory | None = None,
    ) -> Experiment:
        """Rebuild a run from its checkpoint.

        Args:
            restore_file: A checkpoint, or a run folder, whose newest checkpoint is taken.
            experiment_patch: New values for fields of `ExperimentConfig`, such as `max_n_frames`.
                The run continues in the checkpoint's folder, unless these name another one.
            callbacks: The run's callbacks, which a checkpoint cannot hold.
            factory: The function that makes the environment, if it is a custom one.

        Returns:
            The experiment, ready for `run()` or `evaluate()`.
        """
        path, checkpoint = open_checkpoint(Path(restore_file).expanduser().resolve(), log_message)
        patch = {"save_folder": None, "run_name": None, **(experiment_patch or {})}
        patch["restore_file"] = path
        if OWN_SECTION in checkpoint:
            saved = checkpoint[OWN_SECTION]["config"]
        else:
            saved = benchmarl_checkpoints.read_hydra_config(path)
        arguments = config_io.deserialize_arguments(saved, patch, factory)
        return launch_experiment(Launch(is_reloaded=True), **arguments, callbacks=callbacks)

    # Construction.

    def _set_spec(self, spec: RunSpec) -> None:
        self._run_spec, self.seed, self.task, self.config = spec, spec.seed, spec.task, spec.config
        self.algorithm_config = spec.algorithm_config
        self.model_config, self.critic_model_config = spec.model_config, spec.critic_model_config
        vars(self).update(spec.names)

    def _follow_saved_config(self, saved: Mapping[str, Any]) -> None:
        """Reject settings that a resumed run may not change, and adopt the checkpoint's seed."""
        find_config_changes(saved, config_io.serialize_configs(self._run_spec), self._run_location)
        if (seed := saved["seed"]) != self.seed:
            log_message(f"The restored run keeps its seed, {seed}, and ignores {self.seed}.")
            self._set_spec(dataclasses.replace(self._run_spec, seed=seed))

    def _build(self, saved: Mapping[str, Any] | None) -> None:
        spec, fixed, location = self._run_spec, self._fixed_settings, self._run_location
        initial_configs = config_io.serialize_configs(spec)
        builder = RunBuilder(
            spec,
            self._run_progress,
            self._callback_dispatcher,
            self._cleanup,
            continuous_actions=self.continuous_actions,
            compiled=fixed.compiled,
            saved=saved,
            collective=self._collective,
        )
        with _fix_exploration_length(spec.config, fixed), memory_checks.enforce_build_limits(spec):
            facts = builder.read_task()
            parts = self._parts = self._build_parts(builder, facts, saved)
        n_agents = {group: len(agents) for group, agents in self.group_map.items()}
        self._status = StatusWriter(
            spec,
            parts.progress,
            self.folder_name,
            parts.learners,
            parts.collector.compiler,
            parts.health,
            n_agents=n_agents,
            platform=fixed.describe_platform(spec),
            first_budget=fixed.first_budget,
        )
        self.results = Results(
            spec,
            parts.progress,
            parts.hooks,
            location,
            parts.logger,
            self._status,
            parts.collector,
            parts.evaluator,
            parts.opponents,
            parts.recorder,
            parts.health,
            n_agents=n_agents,
            collects=bool(parts.offline_data.live_envs),
            render=self._render if facts.has_render else None,
        )
        self._cleanup.callback(lambda: self.results.close(has_ended=not self.frames_left))
        self._checkpointer = Checkpointer(spec, parts, location, fixed, initial_configs)
        self._restorer = Restorer(spec, parts, location, self._checkpointer, vars(self))
        self._run_trainer = Trainer(spec, parts, self.results, first_budget=fixed.first_budget)

    def _build_parts(
        self, builder: RunBuilder, facts: TaskFacts, saved: Mapping[str, Any] | None
    ) -> RunParts:
        """Build the parts in order. Each is exposed at once, for a user's algorithm to read."""
        spec, specs = self._run_spec, facts.specs
        inputs = PolicyInputs(specs, spec.config, spec.model_config, spec.algorithm_config)
        vars(self).update(inputs.get_public_specs(), specs=specs, info_spec=facts.info_spec)
        groups = list_policy_groups(spec.config, specs.group_map)
        self.train_group_map = {group: list(specs.group_map[group]) for group in groups}
        memory_checks.check_batch_fits(spec, inputs, facts.info_spec, groups)

        self.algorithm = build_algorithm(self)
        policies = build_policies(self.algorithm, inputs, groups)
        self.algorithm_policy, self.group_policies = policies.joint, policies.by_group
        self.opponents = builder.build_opponents(policies)
        self.evaluator = builder.build_evaluator(facts, policies, self.opponents)
        self.test_env = self.evaluator.simulator.env
        self.offline_data = OfflineData(
            spec, policies, self.test_env, saved and saved["offline_data"]
        )

        learners = {g: builder.build_learner(g, policies, self.test_env) for g in groups}
        self.learners = learners
        self.losses = {group: each.loss for group, each in learners.items()}
        self.optimizers = {group: each.optimizers for group, each in learners.items()}
        self.extensions = {group: each.extensions.by_name for group, each in learners.items()}
        self.replay_buffers = {group: each.buffer for group, each in learners.items()}
        self.target_updaters = {group: each.target_updater for group, each in learners.items()}
        self.opponents.freeze()
        memory_checks.check_replay_fits(spec.config, inputs, learners, self.folder_name)
        warn_of_unused_options(spec.config, learners, collects=bool(self.offline_data.live_envs))

        self.collector, self.env_func = builder.build_collector(
            policies,
            self.opponents,
            self.offline_data.live_envs,
            self.evaluator,
            self._run_location,
        )
        if spec.config.collect_with_grad:
            self.rollout_env = self.collector.env  # BenchMARL's name for it in this mode.
        self.recorder = builder.build_recorder(self.name, specs)
        self.logger = builder.build_logger(self._run_location, lambda: self.frames_left)
        streams = {role: RandomStream(spec.seed, role) for role in ("training", "callbacks")}
        return RunParts(
            progress=self._run_progress,
            hooks=self._callback_dispatcher,
            policies=policies,
            collector=self.collector,
            evaluator=self.evaluator,
            learners=learners,
            opponents=self.opponents,
            offline_data=self.offline_data,
            recorder=self.recorder,
            logger=self.logger,
            health=HealthMonitor(
                spec, self._run_progress, policies, learners, self.opponents, facts.reset_faults
            ),
            random_streams=streams,
            collective=self._collective,
        )

    def _start(self, checkpoint: dict[str, Any] | None) -> None:
        """Call `on_setup`, and load the checkpoint or the weights that `init_from` names."""
        location, is_ours = self._run_location, checkpoint is not None and OWN_SECTION in checkpoint
        self._lineage.finish_build(
            location, checkpoint if is_ours else None, self.collector.stepper.simulator
        )
        if checkpoint is None:
            warm_start(self._run_spec, self.group_policies, self.losses)
            self._start_writing()
        elif is_ours:
            self._restorer.check(checkpoint)
        else:
            restore_benchmarl_run(self._parts, checkpoint, location)

        self._callback_dispatcher.call("on_setup")
        python_state = RunState(self._run_spec, self._parts, location, self)
        self._cleanup.callback(python_state.remember_leftovers)
        self._checkpointer.track_python_state(python_state)

        if checkpoint is not None and is_ours:
            if location.is_fork:  # The source's logged points are not this run's.
                checkpoint[OWN_SECTION]["logger"] = self.logger.state_dict()
                checkpoint[OWN_SECTION]["health"] = None
            elif not location.is_branch:
                self._parts.health.recall_printed(self.folder_name)
            with note_phase("restoring"):
                self.load_state_dict(checkpoint)
            if location.is_fork or self._lineage.is_task_changed:
                self.evaluator.forget_best()
            log_message(f"Restored {location.path}, at {self.total_frames:,} frames.")
        elif checkpoint is not None:
            self._callback_dispatcher.call("on_load_state_dict", checkpoint)

    def _render(self, data: Any) -> torch.Tensor:
        return self.task.render_callback(self, self.test_env, data)

    # Running.

    def _start_writing(self) -> None:
        """Lock the run folder and open the logs, once. Evaluation alone needs neither."""
        if self._is_closed:
            raise BenchmarlError(
                "This experiment is closed. To continue the run, call "
                f"Experiment.reload_from_file({str(self.folder_name)!r})."
            )
        if self.logger.is_writing:
            if not self._run_location.folder.is_claimed:
                raise BenchmarlError(
                    f"A newer Experiment has taken over {self.folder_name}. Use that one instead."
                )
            return
        if self._is_following:
            return
        refuse_ignored_overrides(self)
        self._restorer.check_can_train()
        self._lineage.start_training(self._run_location)
        self._job.remember(self.folder_name)  # On every rank, since a restart may renumber them.
        if self._collective.rank > 0:
            self._is_following = True
            # On the first rank, the logger does this.
            self._cleanup.enter_context(hide_routine_torchrl_messages())
            return
        configs = self._checkpointer.serialize_configs()
        self._run_location.prepare_folder(self.total_frames, configs | self._lineage.serialize())
        platform = self._fixed_settings.describe_platform(self._run_spec)
        self._lineage.record_start(self._run_location, self.total_frames, platform)
        self.results.write_status()
        self._status.warn_if_past_schedule()
        self.recorder.start(Owner.from_run(self.folder_name, self._lineage.watch.fingerprint))
        self.logger.start(self._run_location.earlier_logs)
        self._run_location.earlier_logs = None
        if self.total_frames:
            self.results.write_diagnostics()
        self.results.log_settings(configs, continuous_actions=self.continuous_actions)

    def _train_to_budget(self) -> None:
        self._start_writing()
        if self.total_frames == 0:
            mention_idle_gpu(self._run_spec, self._parts)
        with StopRequest(collective=self._collective) as stop:
            total = self.total_frames + self.frames_left
            summary = self.results.format_latest()
            with ProgressBar(self.total_frames, total, summary) as bar:
                while self.frames_left and not stop.is_final:
                    if self.step_if_ready():
                        bar.show(self.total_frames, self.results.format_latest())
                    stop.handle_pending(self.save_checkpoint)
            stop.handle_pending(self.save_checkpoint)
            if not stop.is_final:
                return
        modules = config_io.list_class_modules(self._checkpointer.serialize_configs())
        command = format_resume_command(
            self.folder_name, has_callbacks=bool(self.callbacks), modules=modules
        )
        log_message(f"Stopped and saved at {self.total_frames:,} frames. To continue:\n  {command}")
        stop.exit()

    def _agree_after_iteration(self, agreement: Agreement) -> None:
        """Stop if a callback has stopped any rank, and now and then compare the ranks' weights."""
        if self._collective.any(not self.frames_left) and self.frames_left:
            self.stop()
        if not self.frames_left or agreement.is_comparison_due(self.n_iters_performed):
            agreement.compare_replicas(self.learners, self._parts.random_streams["training"])

    def _is_checkpoint_due(self, frames_before: int) -> bool:
        config, seconds = self.config, self.config.checkpoint_seconds
        return bool(
            self._checkpointer.is_requested
            or (config.checkpoint_at_end and not self.frames_left)
            or self._run_trainer.has_crossed(config.checkpoint_interval, frames_before)
            or (seconds and time.monotonic() - self._checkpointer.saved_at >= seconds)
        )

    def _count_batches_left(self) -> dict[str, int]:
        """Return the iterations that remain under each budget field that is set."""
        config, left = self.config, {}
        if config.max_n_iters is not None:
            left["max_n_iters"] = config.max_n_iters - self.n_iters_performed
        if config.max_n_frames is not None:
            frames = config.max_n_frames - self.total_frames
            left["max_n_frames"] = math.ceil(frames / config.frames_per_batch(self.on_policy))
        return left

    def _explain_why_finished(self) -> str:
        spent = [name for name, left in self._count_batches_left().items() if left <= 0]
        if not spent:
            return (
                "A callback has stopped this run. To continue, change max_n_frames or max_n_iters."
            )
        limits = (f"experiment.{name}={getattr(self.config, name)}" for name in spent)
        return f"The budget is spent: {' and '.join(limits)}. Raise it to continue training."

    @contextlib.contextmanager
    def _working_on(self, phase: Phase) -> Iterator[None]:
        """Use the run's threads and GPU flags in the block, and explain a lack of GPU memory."""
        before = torch.get_num_threads()
        torch.set_num_threads(self._fixed_settings.threads)
        try:
            with (
                use_cuda_flags([self.config.sampling_device, self.config.train_device]),
                explain_full_gpu(self._run_spec, self._run_location.folder, phase),
            ):
                yield
        finally:
            torch.set_num_threads(before)


def launch_experiment(launch: Launch, **arguments: Any) -> Experiment:
    """Build an `Experiment` with a `Launch`, which its public constructor does not accept."""
    experiment = Experiment.__new__(Experiment)
    experiment._launch = launch
    Experiment.__init__(experiment, **arguments)
    return experiment


def _join_ranks() -> Agreement | None:
    """Connect to the other processes, if torchrun has started several."""
    if count_ranks() == 1:
        return None
    from benchmarl.distributed.agreement import Agreement
    from benchmarl.distributed.process_group import join_ranks

    return Agreement(join_ranks())


def _make_spec(
    task: TaskClass | Task,
    algorithm_config: AlgorithmConfig,
    model_config: ModelConfig | None,
    seed: int,
    config: ExperimentConfig,
    critic_model_config: ModelConfig | None,
    *,
    is_complete: bool,
) -> RunSpec:
    """Check the arguments. Unless `is_complete`, fill in the preset and recommended settings."""
    if isinstance(task, Task):
        warnings.warn(
            f"Using the default config of {task}. Pass {task}.get_from_yaml() instead.",
            stacklevel=3,
        )
        task = task.get_from_yaml()
    model_config = MlpConfig().mark_placeholder() if model_config is None else model_config
    # A copy, because the caller may use one config for both networks.
    critic = copy.deepcopy(critic_model_config or model_config)
    check_configs(task, algorithm_config, model_config, seed, config, critic)
    given = Configs(algorithm_config, config, model_config, critic)
    (algorithm_config, config, model_config, critic), lines = (
        (given, []) if is_complete else apply_recommended_settings(given, task)
    )
    lines += describe_seed_reuse(config, seed)
    if lines:
        log_message("\n".join(lines))
        check_configs(task, algorithm_config, model_config, seed, config, critic)
    critic.is_critic = True
    return RunSpec(task, algorithm_config, model_config, critic, config, int(seed))


@contextlib.contextmanager
def _fix_exploration_length(config: ExperimentConfig, fixed: FixedSettings) -> Iterator[None]:
    """While the policies are built, derive the exploration schedule from the run's first budget.

    Algorithms, including users' own, read its length from the config, where the default is a third
    of the current budget. A resumed run with a larger budget would then explore differently.
    """
    configured = config.exploration_anneal_frames
    vars(config)["exploration_anneal_frames"] = configured or max(fixed.first_budget // 3, 1)
    try:
        yield
    finally:
        vars(config)["exploration_anneal_frames"] = configured
