"""Building the parts of an experiment, in the order in which they need each other."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, Transform

from benchmarl.algorithms import EnsembleAlgorithm
from benchmarl.algorithms.exploration import RandomActions
from benchmarl.compilation.compiler import Compiler
from benchmarl.environments import TaskClass
from benchmarl.environments.building import EnvBuilder
from benchmarl.environments.checks import check_task, intermittent_groups
from benchmarl.environments.transforms import AgentId, FurtherInput, LastAction, recurrent_state
from benchmarl.errors import ConfigError, nearest
from benchmarl.experiment.action_types import check_action_types
from benchmarl.experiment.capacity import check_batch_fits, check_replay_fits
from benchmarl.experiment.collection import Collector
from benchmarl.experiment.console import say
from benchmarl.experiment.evaluation import Evaluator
from benchmarl.experiment.experience import Experience
from benchmarl.experiment.idle_options import warn_of_idle_options, warn_of_slow_bfloat16
from benchmarl.experiment.learner import Learner
from benchmarl.experiment.normalisation import NormalisedPolicy
from benchmarl.models import Model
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
        check_action_types(run)
        check_batch_fits(run, self._states())
        run.policy = run.algorithm.get_policy_for_collection()
        run.group_policies = {g: run.algorithm.get_group_policy(g) for g in run.group_map}

        for builder in (self._builder, evaluation_builder):
            builder.process_env_fun = run.algorithm.process_env_fun
            builder.transforms = self._transforms()
        run.evaluator = Evaluator(
            evaluation_builder,
            run.config,
            run.group_map,
            evaluation_steps,
            self._compiler("Evaluation"),
        )
        run.test_env = run.evaluator.simulator.env
        self._cleanup.callback(run.test_env.close, raise_if_closed=False)
        self._build_learners()
        self._normalise_policies()
        check_replay_fits(run, self._states())
        warn_of_idle_options(run)
        warn_of_slow_bfloat16(run)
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
            run.action_choices = task.action_choices(env)
            run.intermittent_groups = intermittent_groups(task, env)
            self.has_render = task.has_render(env)
            self._shapes = self._checked_shapes(task, env)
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
            shapes = self._checked_shapes(task, env)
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
                spec, may_wait = run.action_spec[group, "action"], group in run.intermittent_groups
                parts.append(LastAction(group, spec, is_intermittent=may_wait))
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
        run.losses = {g: learner.loss for g, learner in run.learners.items()}
        run.optimizers = {g: learner.optimizers for g, learner in run.learners.items()}
        run.replay_buffers = {g: learner.buffer for g, learner in run.learners.items()}
        run.target_updaters = {g: learner.target_updater for g, learner in run.learners.items()}

    def _normalise_policies(self) -> None:
        run, wrapped = self._run, set()
        for group, learner in run.learners.items():
            if (normaliser := learner.experience.observations) is not None:
                run.group_policies[group] = NormalisedPolicy(run.group_policies[group], normaliser)
                run.algorithm.of_group(group).set_group_policy(group, run.group_policies[group])
                wrapped.add(run.group_policies[group])
        if wrapped:
            run.policy = run.algorithm.get_policy_for_collection()
            if not wrapped <= set(run.policy.modules()):
                raise ConfigError(
                    "With experiment.normalize_observations, an algorithm's "
                    "get_policy_for_collection must build on super()'s, or on get_group_policy."
                )

    def _build_collector(self) -> None:
        run, config = self._run, self._run.config
        n_envs = config.n_envs_per_worker(run.on_policy)
        run.env_func = self._builder.env_fun(n_envs, "training")
        simulator = self._builder.build(n_envs, "training")
        self._cleanup.callback(simulator.env.close, raise_if_closed=False)
        random_frames = 0 if run.on_policy else config.off_policy_init_random_frames
        has_mask = run.algorithm.has_action_mask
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
                RandomActions(g, run.action_spec[g, "action"], is_masked=has_mask(g), eps=1)
                for g in (run.group_map if random_frames else ())
            ],
            with_grad=config.collect_with_grad,
        )
        if config.collect_with_grad:
            run.rollout_env = simulator.env

    def _compiler(self, part: str) -> Compiler:
        insist = self._run.config.compile == "always"
        return Compiler(part, enabled=self._compiled, insist=insist, say=say)

    def _checked_shapes(self, task: TaskClass, env: EnvBase) -> dict[Any, list[int]]:
        check_task(task, env, continuous_actions=self._run.continuous_actions)
        specs = (task.observation_spec(env), task.action_spec(env))
        return {key: list(leaf.shape) for spec in specs for key, leaf in spec.items(True, True)}


def _has_a_users_model(loss: Any) -> bool:
    """It may read keys that it does not declare."""
    networks = (value for value in vars(loss).values() if hasattr(value, "modules"))
    models = (part for network in networks for part in network.modules() if isinstance(part, Model))
    return any(not type(model).__module__.startswith("benchmarl.") for model in models)
