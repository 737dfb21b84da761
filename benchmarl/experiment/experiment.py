"""One run. Its parts each own their state; this file orders their work."""

from __future__ import annotations

import contextlib
import copy
import math
import signal
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tensordict import TensorDictBase
from torchrl.checkpoint import StopOnSignal

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.compilation.compiler import Compiler
from benchmarl.environments import Task, TaskClass
from benchmarl.environments.building import EnvBuilder, check_observations
from benchmarl.errors import BenchmarlError, ConfigError
from benchmarl.experiment import metrics, settings
from benchmarl.experiment.callback import Callback, CallbackNotifier
from benchmarl.experiment.checkpointing import Checkpointer
from benchmarl.experiment.collection import Collector
from benchmarl.experiment.config import ExperimentConfig
from benchmarl.experiment.console import ProgressBar, announce_stop, resume_command, say
from benchmarl.experiment.evaluation import Evaluator
from benchmarl.experiment.learner import Learner
from benchmarl.experiment.logger import Logger
from benchmarl.experiment.origin import find_origin
from benchmarl.experiment.results import Results
from benchmarl.models import ModelConfig
from benchmarl.options import PathLike, checked
from benchmarl.storage.checkpoint import OWN
from benchmarl.storage.run_folder import open_checkpoint
from benchmarl.utils import RandomStream, crossed

__all__ = ["Experiment", "ExperimentConfig"]


def check_configs(
    task: TaskClass,
    algorithm_config: AlgorithmConfig,
    model_config: ModelConfig,
    seed: int,
    config: ExperimentConfig,
    critic_model_config: ModelConfig,
) -> None:
    """Raise `ConfigError` for what can be found without building anything."""
    for name, value, kind, example in (
        ("task", task, TaskClass, "VmasTask.BALANCE.get_from_yaml()"),
        ("algorithm_config", algorithm_config, AlgorithmConfig, "MappoConfig()"),
        ("model_config", model_config, ModelConfig, "MlpConfig()"),
        ("config", config, ExperimentConfig, "ExperimentConfig()"),
        ("critic_model_config", critic_model_config, ModelConfig, "MlpConfig()"),
    ):
        if not isinstance(value, kind):
            raise ConfigError(f"{name} is {value!r}, but must be like {example}.")
    checked("seed", seed, int, {})
    config.validate(algorithm_config.on_policy())
    algorithm_config.check_fields("algorithm")
    model_config.check_fields("model")
    critic_model_config.check_fields("critic_model")
    task.check_config()


class Experiment(CallbackNotifier):
    """An algorithm, a task, models and a seed.

    Construction checks the configs, builds every part, and loads the checkpoint that
    `config.restore_file` or `config.run_name` points to. It steps no environment.
    """

    def __init__(
        self,
        task: TaskClass | Task,
        algorithm_config: AlgorithmConfig,
        model_config: ModelConfig,
        seed: int,
        config: ExperimentConfig,
        critic_model_config: ModelConfig | None = None,
        callbacks: Iterable[Callback] | None = None,
    ):
        super().__init__(self, callbacks)
        if isinstance(task, Task):
            warnings.warn(
                f"Taking the defaults of {task}; say {task}.get_from_yaml().", stacklevel=2
            )
            task = task.get_from_yaml()
        self.task = task
        self.algorithm_config = algorithm_config
        self.model_config = model_config
        # A copy, because the caller may use one config for both.
        self.critic_model_config = copy.deepcopy(critic_model_config or model_config)
        self.config = config
        check_configs(task, algorithm_config, model_config, seed, config, self.critic_model_config)
        self.seed = int(seed)
        self.critic_model_config.is_critic = True

        self.algorithm_name = algorithm_config.associated_class().__name__.lower()
        self.model_name = model_config.associated_class().__name__.lower()
        self.critic_model_name = self.critic_model_config.associated_class().__name__.lower()
        self.environment_name = task.env_name().lower()
        self.task_name = task.name.lower()
        self.continuous_actions = self._choose_action_type()
        self.total_frames = self.n_iters_performed = 0
        self.total_time = self.mean_return = 0.0

        self._origin, checkpoint = find_origin(
            config, f"{self.algorithm_name}_{self.task_name}_{self.model_name}"
        )
        self.name, self.folder_name = self._origin.name, self._origin.folder.path
        self._checkpointer = Checkpointer(self, self._origin, checkpoint)
        self._streams = {role: RandomStream(self.seed, role) for role in ("training", "callbacks")}
        self._cleanup = contextlib.ExitStack()
        self._is_closed = self._is_stepping = False
        try:
            # The seed's own stream gives the first weights that BenchMARL has for that seed.
            with self._own_threads(), RandomStream(self.seed).active():
                self._build()
                if checkpoint is None:
                    self._start_writing()
                else:
                    self._checkpointer.check(checkpoint)
                self._notify("on_setup")
                if checkpoint is not None:
                    self.load_state_dict(checkpoint)
                    say(f"Restored {self._origin.path}, at {self.total_frames:,} frames.")
        except BaseException:
            self.close()
            raise

    @property
    def on_policy(self) -> bool:
        return self.algorithm_config.on_policy()

    @property
    def frames_left(self) -> int:
        """Of the budget, in whole batches."""
        return max(min(self._batches_left().values()), 0) * self.config.frames_per_batch(
            self.on_policy
        )

    def run(self) -> None:
        """Train until the budget is spent, write the final results, and close.

        SIGINT and SIGTERM finish the iteration and save. They then raise `KeyboardInterrupt`
        and `SystemExit`, so that a script does not go on as if the run had ended.
        """
        with contextlib.closing(self):
            if self.frames_left:
                self._train_to_budget()
            elif not self.logger.is_writing or self.total_frames == 0:
                spent = [name for name, left in self._batches_left().items() if left <= 0]
                limits = (f"experiment.{name}={getattr(self.config, name)}" for name in spent)
                say(f"The budget is spent: {' and '.join(limits)}. Raise it to go on.")
                if self.total_frames == 0 or self._origin.is_concluded(self.total_frames):
                    return
                self._start_writing()
            with self._own_threads():
                self.results.conclude()

    def step(self) -> None:
        """One iteration: collect, train each group, evaluate, log and save."""
        self._start_writing()
        start, frames_before = time.perf_counter(), self.total_frames
        with self._own_threads(), mock.patch.object(self, "_is_stepping", True):
            batch = self.collector.collect()
            self.total_frames += batch.numel()
            logged = self.results.of_collection(batch)
            collected = time.perf_counter()
            with self._streams["callbacks"].active():
                self._notify("on_batch_collected", batch)
            with self._streams["training"].active():
                for group in list(self.train_group_map):
                    logged |= self._train(group, batch)
            trained = time.perf_counter()
            if self.results.are_evaluated and (
                frames_before == 0
                or crossed(self.config.evaluation_interval, frames_before, self.total_frames)
            ):
                self.results.evaluate_in_training()

        seconds = time.perf_counter() - start
        self.total_time += seconds
        interval = self.config.log_interval
        if (
            frames_before == 0
            or interval == 0
            or crossed(interval, frames_before, self.total_frames)
        ):
            logged |= {
                "timers/collection_time": collected - start,
                "timers/training_time": trained - collected,
                "timers/iteration_time": seconds,
                "timers/total_time": self.total_time,
                "counters/current_frames": batch.numel(),
                "counters/total_frames": self.total_frames,
                "counters/iter": self.n_iters_performed,
            }
            self.logger.log(logged, step=self.n_iters_performed)
        self.logger.commit()
        self.n_iters_performed += 1
        if self._checkpointer.is_due(frames_before):
            self.save_checkpoint()

    def evaluate(self) -> None:
        """One logged evaluation. Outside training it goes to `evaluations/`, not to the logs."""
        with self._own_threads():
            self.results.evaluate_on_request()

    def save_checkpoint(self) -> Path:
        """From a callback, the file is written when the iteration is whole."""
        if self._is_stepping:
            self._checkpointer.is_requested = True
            return self._origin.folder.checkpoint_path(self.total_frames)
        self._start_writing()
        return self._checkpointer.save()

    def state_dict(self) -> dict[str, Any]:
        state = self._checkpointer.gather()
        with RandomStream(self.seed, "saving").active():
            self._add_callbacks_entries(state)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._checkpointer.scatter(state_dict)
        self._notify("on_load_state_dict", state_dict)

    def close(self) -> None:
        """Release the environments, the loggers and the folder."""
        self._is_closed = True
        self._cleanup.close()

    @staticmethod
    def reload_from_file(
        restore_file: PathLike,
        experiment_patch: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] | None = None,
    ) -> Experiment:
        """The run of a checkpoint or run folder, with these `ExperimentConfig` fields changed.

        It goes on where the checkpoint now lies, unless the patch names a folder.
        """
        patch = {"save_folder": None, "run_name": None, **(experiment_patch or {})}
        source = Path(restore_file).expanduser().resolve()
        path, checkpoint = open_checkpoint(source, say)
        arguments = settings.from_plain(checkpoint[OWN]["config"], {**patch, "restore_file": path})
        return Experiment(**arguments, callbacks=callbacks)

    def _batches_left(self) -> dict[str, int]:
        config, left = self.config, {}
        if config.max_n_iters is not None:
            left["max_n_iters"] = config.max_n_iters - self.n_iters_performed
        if config.max_n_frames is not None:
            frames = config.max_n_frames - self.total_frames
            left["max_n_frames"] = math.ceil(frames / config.frames_per_batch(self.on_policy))
        return left

    def _choose_action_type(self) -> bool:
        sides = (self.task, self.algorithm_config)
        continuous = all(side.supports_continuous_actions() for side in sides)
        discrete = all(side.supports_discrete_actions() for side in sides)
        if not (continuous or discrete):
            raise ConfigError(
                f"{self.algorithm_name} and {self.task_name} have no action type in common. "
                "Choose another algorithm."
            )
        return continuous and (self.config.prefer_continuous_actions or not discrete)

    def _build(self) -> None:
        config, task = self.config, self.task
        builder = EnvBuilder(
            task,
            self.continuous_actions,
            config.sampling_device,
            self.seed,
            config.parallel_collection,
        )
        # The algorithm needs the specs, and may then wrap the environments that are used.
        with builder.sample() as env:
            self.max_steps, self.group_map = task.max_steps(env), task.group_map(env)
            self.observation_spec, self.action_spec = (
                task.observation_spec(env),
                task.action_spec(env),
            )
            self.state_spec, self.info_spec = task.state_spec(env), task.info_spec(env)
            self.action_mask_spec = task.action_mask_spec(env)
            has_render = task.has_render(env)
            check_observations(env)
            task.check_env(env)
        self.train_group_map = copy.deepcopy(self.group_map)

        self.algorithm = self.algorithm_config.get_algorithm(self)
        builder.process_env_fun = self.algorithm.process_env_fun
        self.policy = self.algorithm.get_policy_for_collection()
        self.group_policies = {g: self.algorithm.get_group_policy(g) for g in self.group_map}

        n_envs = config.n_envs_per_worker(self.on_policy)
        self.env_func = builder.env_fun(n_envs, "training")
        simulator = builder.build(n_envs, "training")
        self._cleanup.callback(simulator.env.close, raise_if_closed=False)
        self.collector = Collector(
            simulator,
            self.policy,
            steps=config.steps_per_batch(self.on_policy),
            acts_on=None
            if config.sampling_device == config.train_device
            else config.sampling_device,
            stream=RandomStream(self.seed, "exploration"),
            compiler=self._compiler("Collection"),
        )
        self.evaluator = Evaluator(builder, config, list(self.group_map), self.max_steps)
        self.test_env = self.evaluator.simulator.env
        self._cleanup.callback(self.test_env.close, raise_if_closed=False)

        self.learners = {
            group: Learner(
                group,
                self.algorithm,
                config,
                buffer_transforms=task.get_replay_buffer_transforms(self.test_env, group),
                compiler=self._compiler(f"The update of {group}"),
            )
            for group in self.group_map
        }
        self.losses = {g: learner.loss for g, learner in self.learners.items()}
        self.optimizers = {g: learner.optimizers for g, learner in self.learners.items()}
        self.replay_buffers = {g: learner.buffer for g, learner in self.learners.items()}
        self.target_updaters = {g: learner.target_updater for g, learner in self.learners.items()}

        self.logger = Logger(
            name=self.name,
            folder=self.folder_name,
            config=config,
            algorithm_name=self.algorithm_name,
            environment_name=self.environment_name,
            task_name=self.task_name,
            seed=self.seed,
        )
        self._cleanup.callback(self._origin.folder.release)
        self._cleanup.callback(self.logger.finish)
        self.results = Results(self, has_render=has_render)

    def _compiler(self, part: str) -> Compiler:
        insist = self.config.compile == "always"
        return Compiler(part, enabled=self._checkpointer.compiled, insist=insist, say=say)

    def _start_writing(self) -> None:
        if self._is_closed:
            raise BenchmarlError(
                "This experiment is closed. Go on with "
                f"Experiment.reload_from_file({str(self.folder_name)!r})."
            )
        if self.logger.is_writing and not self._origin.folder.is_claimed:
            raise BenchmarlError(f"A newer experiment has taken over {self.folder_name}.")
        if not self.logger.is_writing:
            self._origin.occupy(self.total_frames, self._checkpointer.saved_config())
            self.logger.start(self._origin.earlier_logs)
            self._origin.earlier_logs = None
            self.results.log_settings()

    def _train(self, group: str, batch: TensorDictBase) -> metrics.Metrics:
        def after_update(minibatch: TensorDictBase) -> list[TensorDictBase | None]:
            return self._notify("on_train_step", minibatch, group)

        has_hook = self._has_hook("on_train_step")
        values = self.learners[group].train(batch, after_update if has_hook else None)
        logged = metrics.mean_metrics(f"train/{group}", values)
        self._notify("on_train_end", values, group)
        policy = self.group_policies[group]
        explorer = policy[-1] if hasattr(policy, "__getitem__") else policy
        if hasattr(explorer, "step"):
            explorer.step(batch.numel())
        return logged

    def _train_to_budget(self) -> None:
        self._start_writing()
        with StopOnSignal(on_request=announce_stop) as stop:
            total = self.total_frames + self.frames_left
            with ProgressBar(self.total_frames, total, self.results.latest_returns) as bar:
                while self.frames_left and not stop.requested:
                    self.step()
                    bar.show(self.total_frames, self.results.latest_returns)
            if not stop.requested:
                return
            self.save_checkpoint()
        command = resume_command(self.folder_name, has_callbacks=bool(self.callbacks))
        say(f"Stopped and saved at {self.total_frames:,} frames. To continue:\n  {command}")
        raise (
            KeyboardInterrupt if stop.signal_name == "SIGINT" else SystemExit(128 + signal.SIGTERM)
        )

    @contextlib.contextmanager
    def _own_threads(self) -> Iterator[None]:
        others = torch.get_num_threads()
        torch.set_num_threads(self._checkpointer.threads)
        try:
            yield
        finally:
            torch.set_num_threads(others)
