"""`RunBuilder` builds the parts of a run: its collector, learners, evaluator and logger."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensordict import NestedKey
from torch import nn
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform

from benchmarl.algorithms.components.exploration import RandomActions
from benchmarl.callbacks import CallbackDispatcher
from benchmarl.collective import Collective
from benchmarl.compilation.api import Compiler, RecheckSchedule
from benchmarl.data.replay.storage import TransitionStorage
from benchmarl.environments import ExternalClass, TaskClass
from benchmarl.environments.builder import EnvBuilder
from benchmarl.environments.checks import check_task
from benchmarl.environments.transforms import make_recurrent_transforms
from benchmarl.errors import ConfigError
from benchmarl.experiment.memory_checks import check_sample_fits
from benchmarl.experiment.validation import make_evaluation_task, prefix_evaluation_errors
from benchmarl.formatting import log_message
from benchmarl.models import Model
from benchmarl.monitoring.logger import Logger
from benchmarl.policies.construction import RunPolicies
from benchmarl.policies.opponent_policies import JointPolicy
from benchmarl.policies.specs import TaskSpecs
from benchmarl.progress import Progress
from benchmarl.provenance import is_shipped
from benchmarl.rng import RandomStream, derive_seed, local_seed, name_role
from benchmarl.rollout.collector import Collector
from benchmarl.rollout.episode_collector import EpisodeCollector
from benchmarl.rollout.evaluator import Evaluator
from benchmarl.rollout.opponent_specs import OpponentResolver
from benchmarl.rollout.opponents import Opponents, list_scored_groups
from benchmarl.rollout.recorder import EpisodeRecorder, describe_recording
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import config_io
from benchmarl.saved_runs.run_location import RunLocation
from benchmarl.storage.run_identity import get_non_default_settings, to_canonical_json
from benchmarl.training.batch_processor import BatchProcessor
from benchmarl.training.extensions import GroupExtensions
from benchmarl.training.learner import Learner


class TaskFacts(NamedTuple):
    """The specs and properties of a task, read from one sample environment."""

    specs: TaskSpecs
    info_spec: Composite | None
    has_render: bool
    evaluation_envs: EnvBuilder  # For the task with `evaluation_task_overrides`.
    evaluation_max_steps: int
    reset_faults: list[str]  # What is wrong with a user's reset of one environment.


class RunBuilder:
    """Builds the parts of a run.

    Args:
        spec: The run's task, configs and seed.
        progress: The run's counters.
        hooks: The run's callbacks.
        cleanup: Receives whatever must be closed when the run ends.
        continuous_actions: Whether the environments take continuous actions.
        compiled: Whether the parts are compiled.
        saved: This package's section of the checkpoint, if the run is restored.
        collective: The ranks, among which the environments and the minibatches are divided.
    """

    def __init__(
        self,
        spec: RunSpec,
        progress: Progress,
        hooks: CallbackDispatcher,
        cleanup: contextlib.ExitStack,
        *,
        continuous_actions: bool,
        compiled: bool,
        saved: Mapping[str, Any] | None,
        collective: Collective,
    ):
        self._collective = collective
        self._spec, self._progress, self._hooks, self._cleanup = spec, progress, hooks, cleanup
        self._continuous_actions, self._compiled, self._saved = continuous_actions, compiled, saved
        config, on_policy = spec.config, spec.on_policy
        self._envs = EnvBuilder(
            spec.task,
            continuous_actions,
            config.sampling_device,
            spec.seed,
            config.parallel_collection,
            bootstrap_time_limit=config.bootstrap_time_limit,
        )
        self._rechecks = RecheckSchedule(
            config.steps_per_batch(on_policy) + config.updates_per_iteration(on_policy),
            config.frames_per_batch(on_policy),
            iterations_done=functools.partial(getattr, progress, "n_iters_performed"),
            total_iterations=functools.partial(config.get_max_n_iters, on_policy),
        )

    def read_task(self) -> TaskFacts:
        """Check the task and its evaluation variant, and read their specs."""
        task = self._spec.task
        with self._envs.sample() as env:
            check_sample_fits(self._spec, env)
            specs = TaskSpecs.read(task, env, continuous_actions=self._continuous_actions)
            if self._saved is not None:
                _keep_stacked_actions(specs, env, self._saved["shapes"])
            info_spec, has_render = task.info_spec(env), task.has_render(env)
            shapes = self._check_and_read_shapes(task, env)
        faults = []
        if "vmas" in sys.modules:  # A task of another kind need not wait for its import.
            from benchmarl.environments.reset_check import warn_of_faulty_resets

            faults = warn_of_faulty_resets(self._envs, env)

        if self._spec.config.episodes.enabled:
            self._schedule_episode_rechecks(specs.max_steps)

        variant = make_evaluation_task(task, self._spec.config)
        if variant is task:
            return TaskFacts(specs, info_spec, has_render, self._envs, specs.max_steps, faults)
        envs = dataclasses.replace(self._envs, task=variant)
        with prefix_evaluation_errors(), envs.sample() as env:
            _require_same_shapes(self._check_and_read_shapes(variant, env), shapes)
            return TaskFacts(specs, info_spec, has_render, envs, variant.max_steps(env), faults)

    @local_seed()
    def build_opponents(self, policies: RunPolicies) -> Opponents:
        """Build the policies of the groups that opponents play in training or in evaluation."""
        records = {} if self._saved is None else self._saved["opponents"]["records"]
        resolver = OpponentResolver(self._envs, policies.inputs.specs, records)
        return Opponents(self._spec, policies, resolver, self._progress, self._hooks)

    def build_evaluator(
        self, facts: TaskFacts, policies: RunPolicies, opponents: Opponents
    ) -> Evaluator:
        """Build the evaluator and its environments."""
        config = self._spec.config
        scored = list_scored_groups(config, list(policies.by_group))
        evaluator_class = Evaluator
        if isinstance(self._spec.task, ExternalClass):
            from benchmarl.rollout.external.checks import check_method
            from benchmarl.rollout.external.evaluator import ClientEvaluator

            check_method(policies, self._hooks)
            evaluator_class = ClientEvaluator
        evaluator = evaluator_class(
            _add_transforms(facts.evaluation_envs, policies, opponents.evaluation),
            config,
            {group: facts.specs.group_map[group] for group in scored},
            facts.evaluation_max_steps,
            self._make_compiler("Evaluation"),
            opponents.evaluation,
            learns_from_cost=policies.learns_from_cost,
        )
        self._cleanup.callback(evaluator.simulator.env.close, raise_if_closed=False)
        return evaluator

    def build_learner(self, group: str, policies: RunPolicies, env: EnvBase) -> Learner:
        """Build the learner of `group`. `env` is passed to the task's replay buffer transforms."""
        algorithm = policies.algorithm.of_group(group)
        loss, _ = algorithm.get_loss_and_updater(group)
        compiler = self._make_compiler(f"The update of {group}")
        batches = BatchProcessor(
            group,
            algorithm,
            self._spec.task.get_replay_buffer_transforms(env, group),
            progress=self._progress,
            extensions=GroupExtensions(group, algorithm, seed=self._spec.seed, compiler=compiler),
            keep_all=self._hooks.has_hook("on_train_step") or _has_user_model(loss),
            observations=policies.normalizers.get(group),
        )
        self._cleanup.callback(batches.close)
        if self._collective.size == 1:
            return Learner(group, algorithm, batches, compiler)
        from benchmarl.distributed.update import DividedUpdate

        storage, rank = batches.buffer.storage, self._collective.rank
        if rank and isinstance(storage, TransitionStorage) and storage.folder is not None:
            storage.folder = storage.folder.with_name(f"{storage.folder.name}_rank{rank}")
        make_update = functools.partial(
            DividedUpdate,
            collective=self._collective,
            progress=self._progress,
            seed=self._spec.seed,
        )
        return Learner(group, algorithm, batches, compiler, make_update)

    def build_collector(
        self,
        policies: RunPolicies,
        opponents: Opponents,
        live_envs: int,
        evaluator: Evaluator,
        location: RunLocation,
    ) -> tuple[Collector, Callable[[], EnvBase]]:
        """Return the collector, and a function that makes environments like its own.

        `live_envs` is the number of environments of all ranks, or 0 if all data is recorded.
        """
        spec, config, specs = self._spec, self._spec.config, policies.inputs.specs
        envs = _add_transforms(self._envs, policies, opponents.training)
        if isinstance(spec.task, ExternalClass):
            from benchmarl.rollout.external.carried_state import list_carried_state

            task = spec.task.with_carried_state(list_carried_state(policies))
            envs = dataclasses.replace(envs, task=task)
        has_episodes, ranks = config.episodes.enabled, self._collective
        make_collector: Callable[..., Collector] = EpisodeCollector if has_episodes else Collector
        if ranks.size > 1 and live_envs:
            from benchmarl.distributed import collection

            kind = (
                collection.GatheringEpisodeCollector
                if has_episodes
                else collection.GatheringCollector
            )
            make_collector = functools.partial(kind, collective=ranks)
        n_envs, role = max(live_envs // ranks.size, 1), name_role("training", ranks.rank)
        make_env, simulator = envs.env_fun(n_envs, role), envs.build(n_envs, role)
        self._cleanup.callback(simulator.env.close, raise_if_closed=False)
        random_frames = 0 if spec.on_policy else config.off_policy_init_random_frames
        random_actions = [
            RandomActions(
                group,
                specs.action_spec[group, "action"],
                is_masked=policies.algorithm.has_action_mask(group),
                eps=1,
                choices=specs.action_choices.get(group, []),
            )
            for group in (self._progress.train_group_map if random_frames else ())
        ]
        has_one_device = config.sampling_device == config.train_device
        if isinstance(spec.task, ExternalClass):
            make_collector = functools.partial(
                self._build_journal_collector, policies, evaluator, location
            )
        collector = make_collector(
            simulator,
            policies.joint,
            steps=specs.max_steps if has_episodes else config.steps_per_batch(spec.on_policy),
            sampling_device=None if has_one_device else config.sampling_device,
            stream=RandomStream(spec.seed, name_role("exploration", ranks.rank)),
            compiler=self._make_compiler("Collection"),
            random_frames=random_frames,
            random_actions=random_actions,
            with_grad=config.collect_with_grad,
            opponents=opponents.training,
        )
        return collector, make_env

    def _build_journal_collector(
        self,
        policies: RunPolicies,
        evaluator: Any,
        location: RunLocation,
        *args: Any,
        **options: Any,
    ) -> Collector:
        """Build the collector of clients' episodes, which `evaluator` reports on too."""
        from benchmarl.rollout.external.collector import JournalCollector

        collector = JournalCollector(
            *args,
            spec=self._spec,
            policies=policies,
            progress=self._progress,
            location=location,
            **options,
        )
        self._cleanup.callback(collector.exchange.close)
        evaluator.feed, evaluator.can_score = collector.feed, collector.exchange.is_own_journal
        return collector

    def build_recorder(self, run_name: str, specs: TaskSpecs) -> EpisodeRecorder:
        """Build the recorder that writes episodes to `experiment.record_to`."""
        spec, config = self._spec, self._spec.config
        # The runs of a sweep may share a name and a recording folder, so their settings count too.
        settings = to_canonical_json(get_non_default_settings(config_io.serialize_configs(spec)))
        name = f"{run_name}_{derive_seed(spec.seed, settings):08x}"
        description = describe_recording(spec.task, specs.group_map, spec.seed)
        recorder = EpisodeRecorder(config.record_to, name, config.record_fraction, description)
        recorder.has_files = self._collective.rank == 0
        return recorder

    def build_logger(self, location: RunLocation, frames_left: Callable[[], int]) -> Logger:
        """Build the logger. It writes nothing until it is started."""
        spec, names = self._spec, self._spec.names
        logger = Logger(
            name=location.name,
            run_id=location.run_id,
            folder=location.folder.path,
            config=spec.config,
            algorithm_name=names["algorithm_name"],
            environment_name=names["environment_name"],
            task_name=names["task_name"],
            seed=spec.seed,
            iteration=lambda: self._progress.n_iters_performed,
            frames=lambda: self._progress.total_frames,
            frames_left=frames_left,
            has_files=self._collective.rank == 0,
        )
        self._cleanup.callback(logger.finish)
        if logger.json_writer is not None:
            self._cleanup.callback(logger.json_writer.close)
        return logger

    def _schedule_episode_rechecks(self, max_steps: int) -> None:
        """Adapt the rechecks to iterations of whole episodes, whose lengths are not known ahead."""
        config, on_policy, progress = self._spec.config, self._spec.on_policy, self._progress
        most_frames = config.n_envs_per_worker(on_policy) * max_steps

        def count_iterations() -> int:
            """Count each iteration that may be the last as the last, so that none is missed."""
            if config.get_max_n_frames(on_policy) - progress.total_frames <= most_frames:
                return progress.n_iters_performed + 1
            return config.get_max_n_iters(on_policy)

        self._rechecks.calls_per_iteration = max_steps + config.updates_per_iteration(on_policy)
        self._rechecks.frames_per_iteration, self._rechecks.total_iterations = (
            None,
            count_iterations,
        )

    def _make_compiler(self, part: str) -> Compiler:
        return Compiler(
            part,
            enabled=self._compiled,
            retry_unavailable=self._spec.config.compile == "always",
            log=log_message,
            rechecks=self._rechecks,
        )

    def _check_and_read_shapes(self, task: TaskClass, env: EnvBase) -> dict[NestedKey, list[int]]:
        check_task(task, env, continuous_actions=self._continuous_actions)
        specs = (task.observation_spec(env), task.action_spec(env))
        return {key: list(leaf.shape) for spec in specs for key, leaf in spec.items(True, True)}


def _add_transforms(envs: EnvBuilder, policies: RunPolicies, opponents: JointPolicy) -> EnvBuilder:
    """Add the transforms that provide agent ids, last actions and hidden states to policies."""
    inputs = policies.inputs
    transforms: list[Transform] = [*inputs.make_augmentations()]
    if policies.algorithm.has_rnn:
        transforms += make_recurrent_transforms(inputs.make_hidden_state_specs(policies.by_group))
    transforms += opponents.make_transforms(inputs.specs)
    return dataclasses.replace(
        envs,
        process_env_fun=policies.algorithm.process_env_fun,
        # Each environment needs its own copy. The closure must not hold the experiment, since it
        # is sent to worker processes.
        transforms=lambda: copy.deepcopy(transforms),
    )


def _require_same_shapes(
    shapes: Mapping[NestedKey, list[int]], expected: Mapping[NestedKey, list[int]]
) -> None:
    for key in {**expected, **shapes}:
        if shapes.get(key) != expected.get(key):
            raise ConfigError(
                f"{key} has shape {shapes.get(key)}, but the policy is built for "
                f"{expected.get(key)}. Override only settings that keep these shapes."
            )


def _keep_stacked_actions(specs: TaskSpecs, env: EnvBase, saved: Mapping[str, list[int]]) -> None:
    """Give a restored run the action spec that it was trained with.

    Before checkpoint format 5, a VMAS group with an agent that cannot move kept TorchRL's stack of
    its agents' specs, whose shape differs from that of the joined spec that is now used.
    """
    for group in specs.group_map:
        shape = saved.get(f"{group}.action")
        if shape != list(specs.action_spec[group, "action"].shape):
            stacked = env.full_action_spec_unbatched.get((group, "action"), None)
            if stacked is not None and shape == list(stacked.shape):
                specs.action_spec[group] = env.full_action_spec_unbatched[group]


def _has_user_model(loss: nn.Module) -> bool:
    """Return whether the loss has a user's model, which may read keys that it does not declare."""
    networks = (value for value in vars(loss).values() if hasattr(value, "modules"))
    models = (part for network in networks for part in network.modules() if isinstance(part, Model))
    return any(not is_shipped(type(model)) for model in models)
