"""`Benchmark`: a grid of algorithms, tasks and seeds."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Iterator, Sequence

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.algorithms.common import algorithm_name
from benchmarl.benchmark.isolation import InitialState
from benchmarl.benchmark.jobs import Job
from benchmarl.benchmark.sweep import SweepResults, sweep
from benchmarl.configuration.fields import PathLike
from benchmarl.configuration.limits import MAX_RUNS, check_run_count
from benchmarl.environments import Task, TaskClass
from benchmarl.errors import ConfigError
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.validation import check_configs
from benchmarl.formatting import log_message
from benchmarl.models import MlpConfig, ModelConfig

_AXES = ("algorithm_configs", "tasks", "seeds")


class Benchmark:
    """One experiment for each combination of an algorithm, a task and a seed.

    `run` trains them as a sweep: in parallel, safe to repeat, and ending in a report.
    `run_sequential` trains them one after another in this process.

    Args:
        algorithm_configs: The algorithms to compare.
        model_config: The actor's model, for all runs. None leaves it to the preset, or is an MLP.
        tasks: The tasks, such as `VmasTask.BALANCE.get_from_yaml()`.
        seeds: The seeds with which each algorithm is trained on each task.
        experiment_config: The settings that all runs share.
        critic_model_config: The critic's model. By default, a copy of `model_config`.
    """

    def __init__(
        self,
        algorithm_configs: Sequence[AlgorithmConfig],
        model_config: ModelConfig | None,
        tasks: Sequence[TaskClass | Task],
        seeds: Collection[int],
        experiment_config: ExperimentConfig,
        critic_model_config: ModelConfig | None = None,
    ):
        self.algorithm_configs = algorithm_configs
        self.model_config = MlpConfig().mark_placeholder() if model_config is None else model_config
        self.tasks = tasks
        self.seeds = seeds
        self.experiment_config = experiment_config
        self.critic_model_config = critic_model_config or copy.deepcopy(self.model_config)

    @property
    def n_experiments(self) -> int:
        """The number of runs in the grid."""
        return len(self.algorithm_configs) * len(self.tasks) * len(self.seeds)

    def get_experiments(self) -> Iterator[Experiment]:
        """Check all configs, and then build each experiment when it is asked for.

        Yields:
            The experiments, with seeds varying fastest and algorithms slowest.

        Raises:
            ConfigError: If the config of any run is not valid.
        """
        self._check_configs()
        names: list[str] = []
        for algorithm, task, seed in self._iterate_grid():
            config = copy.deepcopy(self.experiment_config)
            if config.run_name is not None:
                kind = f"{algorithm_name(algorithm)}_{task.name}".lower()
                name = f"{config.run_name}_{kind}_seed{seed}"
                names.append(name)
                # One algorithm or task may be listed twice, with different settings.
                config.run_name = name if names.count(name) == 1 else f"{name}_{names.count(name)}"
            yield Experiment(
                task, algorithm, self.model_config, seed, config, self.critic_model_config
            )

    def run(
        self,
        workers: int | None = None,
        *,
        folder: PathLike | None = None,
        ray_address: str | None = None,
        gpus_per_run: float | None = None,
        together: int | None = None,
    ) -> SweepResults:
        """Train the runs that `folder` still lacks, in worker processes, and write a report.

        Finished runs are skipped and unfinished ones are resumed. A run that fails does not raise
        an error: it is listed in the result's `failed`, and the others continue.

        Args:
            workers: How many processes train. By default, as many as the cores or GPUs allow.
            folder: The sweep's folder. By default, the config's `save_folder` joined with its
                `run_name`, or `sweep` if neither is set.
            ray_address: The `HOST:PORT` of a running Ray cluster that shares the folder.
            gpus_per_run: The fraction of a GPU for each worker on a `cuda` device. By default 1.
            together: How many seeds of an algorithm and a task one worker trains in lockstep. Each
                has the bits that it has alone. By default as many as fit a GPU, and 1 on the CPU.

        Returns:
            Each run's folder and returns, and the report.

        Raises:
            ConfigError: If a config is not valid, or the folder holds runs with different code.
        """
        self._check_axes()
        jobs = [
            Job(
                task.get_from_yaml() if isinstance(task, Task) else task,
                algorithm,
                self.model_config,
                seed,
                self.experiment_config,
                self.critic_model_config,
            )
            for algorithm, task, seed in self._iterate_grid()
        ]
        return sweep(jobs, folder, workers, ray_address, gpus_per_run, together)

    def run_sequential(self) -> None:
        """Train one run after another in this process.

        Global variables and class attributes that a run changes are reset before the next. The
        runs can be resumed only if `experiment_config.run_name` is set.

        Raises:
            ConfigError: If a config is not valid, or a run changes what cannot be reset.
        """
        self._check_configs()
        configs = self.model_config, self.critic_model_config, self.experiment_config
        initial_state = InitialState([*self.tasks, *self.algorithm_configs, *configs])
        for number, experiment in enumerate(self.get_experiments(), start=1):
            log_message(f"Experiment {number} of {self.n_experiments}: {experiment.name}")
            try:
                experiment.run()
            finally:
                unrestorable = initial_state.restore()
            if unrestorable and number < self.n_experiments:
                raise ConfigError(
                    f"{experiment.name} has changed {', '.join(unrestorable)}, which cannot be "
                    "reset, so the next run would depend on it. Create it anew for each run, or "
                    "use run(), which gives each run a clean process."
                )

    def _iterate_grid(self) -> Iterator[tuple[AlgorithmConfig, TaskClass | Task, int]]:
        return itertools.product(self.algorithm_configs, self.tasks, self.seeds)

    def _check_axes(self) -> None:
        """Check that the algorithms, tasks and seeds are collections, and not too many."""
        for name in _AXES:
            if not isinstance(getattr(self, name), Collection):
                raise ConfigError(f"{name} is {getattr(self, name)!r}, but must be a list.")
        # A range may be too long for `len`.
        heads = {name: itertools.islice(getattr(self, name), MAX_RUNS + 1) for name in _AXES}
        check_run_count({name: len(list(head)) for name, head in heads.items()})

    def _check_configs(self) -> None:
        self._check_axes()
        for algorithm, task, seed in self._iterate_grid():
            task = task.get_from_yaml() if isinstance(task, Task) else task
            check_configs(
                task,
                algorithm,
                self.model_config,
                seed,
                self.experiment_config,
                self.critic_model_config,
            )
        if self.experiment_config.restore_file is not None and self.n_experiments > 1:
            raise ConfigError(
                f"experiment.restore_file is {self.experiment_config.restore_file!r}, which holds "
                "only one run. To resume a benchmark, set experiment.run_name from the start."
            )
