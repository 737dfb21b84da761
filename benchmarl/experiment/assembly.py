"""Building the parts of an experiment, in the order in which they need each other."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from tensordict.nn import TensorDictSequential
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, Transform

from benchmarl.algorithms import EnsembleAlgorithm
from benchmarl.algorithms.exploration import RandomActions
from benchmarl.compilation.compiler import Compiler
from benchmarl.environments import TaskClass
from benchmarl.environments.building import EnvBuilder, check_observations
from benchmarl.environments.transforms import AgentId, FurtherInput, LastAction, recurrent_state
from benchmarl.errors import ConfigError, nearest
from benchmarl.experiment.collection import Collector
from benchmarl.experiment.console import say
from benchmarl.experiment.evaluation import Evaluator
from benchmarl.experiment.experience import Experience
from benchmarl.experiment.learner import Learner
from benchmarl.experiment.normalisation import NormalisedPolicy
from benchmarl.models import Model
from benchmarl.replay.room import bytes_of, require_room
from benchmarl.replay.transitions import Transitions
from benchmarl.utils import RandomStream


def evaluation_task(task: TaskClass, overrides: dict[str, Any]) -> TaskClass:
    if not overrides:
        return task
    variant = copy.copy(task)
    variant.config = copy.deepcopy({**task.config, **overrides})
    with _blaming_overrides():
        variant.check_config()
    return variant


@contextlib.contextmanager
def _blaming_overrides() -> Any:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"With experiment.evaluation_task_overrides: {error}") from error


class Assembly:
    """Sets the attributes of `run`, an `Experiment`. `cleanup` gets what must be closed."""

    def __init__(self, run: Any, cleanup: contextlib.ExitStack, *, compiled: bool):
        self._run, self._cleanup, self._compiled = run, cleanup, compiled
        config = run.config
        self._builder = EnvBuilder(
            run.task,
            run.continuous_actions,
            config.sampling_device,
            run.seed,
            config.parallel_collection,
            bootstrap_time_limit=config.bootstrap_time_limit,
        )
        self.has_render = False

    def build(self) -> None:
        run = self._run
        # The algorithm needs the specs, and may then wrap the environments that are used.
        self._read_task()
        evaluation_builder, evaluation_steps = self._evaluation_variant()
        self._build_algorithm()
        self._check_batch_fits()
        run.policy = run.algorithm.get_policy_for_collection()
        run.group_policies = {g: run.algorithm.get_group_policy(g) for g in run.group_map}

        for builder in (self._builder, evaluation_builder):
            builder.process_env_fun = run.algorithm.process_env_fun
            builder.transforms = self._transforms()
        run.evaluator = Evaluator(evaluation_builder, run.config, run.group_map, evaluation_steps)
        run.test_env = run.evaluator.simulator.env
        self._cleanup.callback(run.test_env.close, raise_if_closed=False)
        self._build_learners()
        self._check_replay_fits()
        self._build_collector()

    def _read_task(self) -> None:
        run, task = self._run, self._run.task
        with self._builder.sample() as env:
            run.max_steps, run.group_map = task.max_steps(env), task.group_map(env)
            run.observation_spec = task.observation_spec(env)
            run.action_spec, run.action_mask_spec = (
                task.action_spec(env),
                task.action_mask_spec(env),
            )
            run.state_spec, run.info_spec = task.state_spec(env), task.info_spec(env)
            self.has_render = task.has_render(env)
            self._shapes = _checked_shapes(task, env)
        run.train_group_map = copy.deepcopy(run.group_map)
        for group in run.config.group_overrides.keys() - run.group_map.keys():
            raise ConfigError(
                f"experiment.group_overrides names {group!r}, which is no group of the task. "
                f"{nearest(group, run.group_map)}"
            )
        if further := self._further_inputs():
            run.observation_spec = run.observation_spec.clone()
            for part in further:
                run.observation_spec[part.key] = Unbounded(part.shape)

    def _evaluation_variant(self) -> tuple[EnvBuilder, int]:
        run = self._run
        task = evaluation_task(run.task, run.config.evaluation_task_overrides)
        if task is run.task:
            return self._builder, run.max_steps
        builder = dataclasses.replace(self._builder, task=task)
        with _blaming_overrides(), builder.sample() as env:
            shapes = _checked_shapes(task, env)
            for key in {**self._shapes, **shapes}:
                if shapes.get(key) != self._shapes.get(key):
                    raise ConfigError(
                        f"{key} has shape {shapes.get(key)}, but the policy is built for "
                        f"{self._shapes.get(key)}. Change only what keeps the shapes."
                    )
            return builder, task.max_steps(env)

    def _build_algorithm(self) -> None:
        run, config = self._run, self._run.algorithm_config
        if run.config.group_overrides and not issubclass(
            config.associated_class(), EnsembleAlgorithm
        ):
            run.algorithm = EnsembleAlgorithm(dict.fromkeys(run.group_map, config), run)
        else:
            run.algorithm = config.get_algorithm(run)

    def _further_inputs(self) -> list[FurtherInput]:
        run, parts = self._run, list[FurtherInput]()
        for group, agents in run.group_map.items():
            config = run.config.of_group(group)
            parts += [AgentId(group, len(agents))] * config.observe_agent_id
            if config.observe_last_action:
                parts.append(LastAction(group, run.action_spec[group, "action"]))
        return parts

    def _states(self) -> dict[str, Composite]:
        run = self._run
        return {
            group: run.model_config.of_group(group).get_model_state_spec().expand(len(agents))
            for group, agents in run.group_map.items()
        }

    def _transforms(self) -> Callable[[], list[Transform]]:
        """Each environment needs its own. A worker process gets them without the experiment."""
        transforms: list[Transform] = [*self._further_inputs()]
        if self._run.algorithm.has_rnn:
            transforms += recurrent_state(self._states())
        return lambda: copy.deepcopy(transforms)

    def _build_learners(self) -> None:
        run, has_hook = self._run, self._run._has_hook("on_train_step")
        run.learners = {}
        for group in run.group_map:
            algorithm = run.algorithm.of_group(group)
            loss, _ = algorithm.get_loss_and_updater(group)
            experience = Experience(
                group,
                algorithm,
                run.task.get_replay_buffer_transforms(run.test_env, group),
                keep_all=has_hook or _has_a_users_model(loss),
            )
            self._cleanup.callback(experience.close)
            compiler = self._compiler(f"The update of {group}")
            run.learners[group] = Learner(group, algorithm, experience, compiler)
            if experience.observations is not None:
                policy = run.group_policies[group]
                run.group_policies[group] = NormalisedPolicy(policy, experience.observations)
                run.policy = TensorDictSequential(*run.group_policies.values())
        run.losses = {g: learner.loss for g, learner in run.learners.items()}
        run.optimizers = {g: learner.optimizers for g, learner in run.learners.items()}
        run.replay_buffers = {g: learner.buffer for g, learner in run.learners.items()}
        run.target_updaters = {g: learner.target_updater for g, learner in run.learners.items()}

    def _build_collector(self) -> None:
        run, config = self._run, self._run.config
        n_envs = config.n_envs_per_worker(run.on_policy)
        run.env_func = self._builder.env_fun(n_envs, "training")
        simulator = self._builder.build(n_envs, "training")
        self._cleanup.callback(simulator.env.close, raise_if_closed=False)
        random_frames = 0 if run.on_policy else config.off_policy_init_random_frames
        is_masked = run.action_mask_spec is not None
        run.collector = Collector(
            simulator,
            run.policy,
            steps=config.steps_per_batch(run.on_policy),
            acts_on=None
            if config.sampling_device == config.train_device
            else config.sampling_device,
            stream=RandomStream(run.seed, "exploration"),
            compiler=self._compiler("Collection"),
            random_frames=random_frames,
            random_actions=[
                RandomActions(group, run.action_spec[group, "action"], is_masked=is_masked, eps=1)
                for group in (run.group_map if random_frames else ())
            ],
            with_grad=config.collect_with_grad,
        )
        if config.collect_with_grad:
            run.rollout_env = simulator.env

    def _compiler(self, part: str) -> Compiler:
        insist = self._run.config.compile == "always"
        return Compiler(part, enabled=self._compiled, insist=insist, say=say)

    def _check_batch_fits(self) -> None:
        run = self._run
        frames = run.config.frames_per_batch(run.on_policy)
        # Each is there now and next. Stacking the steps holds the batch twice.
        frame = 2 * bytes_of(run.observation_spec, run.state_spec, run.info_spec)
        frame += bytes_of(run.action_spec, *self._states().values())
        field = f"{'on' if run.on_policy else 'off'}_policy_collected_frames_per_batch"
        for device in {run.config.sampling_device, run.config.train_device}:
            require_room(
                2 * frames * frame,
                device,
                what=f"A batch of {frames:,} frames",
                remedy=f"Lower experiment.{field}.",
            )

    def _check_replay_fits(self) -> None:
        run, size = self._run, 0
        specs = (run.observation_spec, run.state_spec, run.action_spec, run.action_mask_spec)
        for group, learner in run.learners.items():
            if isinstance(storage := learner.buffer.storage, Transitions):
                read = learner.experience.keys_kept
                others = run.group_map.keys() - {group}
                own = [
                    leaf
                    for spec in specs
                    if spec is not None
                    for key, leaf in spec.items(True, True)
                    if (key[0] not in others if read is None else key in read)
                ]
                # Each agent's reward and two ends, and the link to the next observation.
                frame = bytes_of(*own) + 6 * len(run.group_map[group]) + 4
                sequences = run.algorithm.of_group(group).sequences
                width = 1 if sequences is None else sequences.width
                size += storage.max_size * (width * frame + bytes_of(self._states()[group]))
        on_disk = run.config.buffer_device == "disk"
        if size:
            require_room(
                size,
                run.folder_name if on_disk else run.config.buffer_device,
                what=f"Replay of {run.config.off_policy_memory_size:,} frames",
                remedy="Lower experiment.off_policy_memory_size, or set "
                + (
                    "another experiment.save_folder."
                    if on_disk
                    else "experiment.buffer_device=disk."
                ),
            )


def _checked_shapes(task: TaskClass, env: EnvBase) -> dict[Any, list[int]]:
    check_observations(env)
    task.check_env(env)
    specs = (task.observation_spec(env), task.action_spec(env))
    return {key: list(leaf.shape) for spec in specs for key, leaf in spec.items(True, True)}


def _has_a_users_model(loss: Any) -> bool:
    """It may read keys that it does not declare."""
    networks = (value for value in vars(loss).values() if hasattr(value, "modules"))
    models = (part for network in networks for part in network.modules() if isinstance(part, Model))
    return any(not type(model).__module__.startswith("benchmarl.") for model in models)
