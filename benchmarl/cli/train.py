"""The `benchmarl run` command, which Hydra parses and launches.

Going through `@hydra.main` gives users Hydra's own flags, `--multirun`, and its launcher and
sweeper plugins. torch is imported only when Hydra reads a schema, after parsing the arguments.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from benchmarl.collective import refuse_under_torchrun
from benchmarl.configuration.composition import FILE_ERRORS, compose_chosen_files, compose_config
from benchmarl.configuration.hydra_errors import translate_hydra_errors
from benchmarl.configuration.overrides import MULTIRUN_FLAGS, expand_overrides, normalize_overrides
from benchmarl.configuration.registry import IMPORTS_VARIABLE, preload_schemas, repeat_user_imports
from benchmarl.errors import BenchmarlError, ConfigError
from benchmarl.ranks import count_ranks, get_rank
from benchmarl.saved_runs.command_line import declare_command, list_job_arguments
from benchmarl.startup import preload
from benchmarl.storage.status_files import Status

if TYPE_CHECKING:
    from benchmarl.experiment import Experiment


def launch(arguments: Sequence[str], config_dir: Path | None, modules: Sequence[str]) -> None:
    """Train the run, or the Hydra multirun, that the arguments describe.

    Args:
        arguments: Overrides and Hydra's flags, as the user typed them.
        config_dir: The folder given to `--config-dir`.
        modules: The modules given to `--import`.
    """
    if MULTIRUN_FLAGS & set(arguments):
        refuse_under_torchrun("A --multirun")
    # A config of the user's may choose Hydra's folder itself.
    if count_ranks() > 1 and config_dir is None and not any(a.startswith("-") for a in arguments):
        arguments = [*arguments, *_share_output_folder(arguments)]
    arguments = normalize_overrides(arguments)
    flags = [] if config_dir is None else [f"--config-dir={config_dir}"]
    variables = {
        "HYDRA_FULL_ERROR": "1",  # Hydra then raises its errors, instead of printing and exiting.
        "HYDRA_MAIN_MODULE": "benchmarl.run",  # Hydra names the job and its log file after this.
        IMPORTS_VARIABLE: " ".join(modules),
    }
    with _set_command_line(["run", *flags, *arguments], variables):
        try:
            with translate_hydra_errors(arguments, config_dir), preload_schemas():
                check_sweep(arguments, config_dir)
                hydra_experiment()
        except BenchmarlError:
            raise
        except FILE_ERRORS:
            # This raises a clear error if a YAML file is at fault. If not, training has failed.
            compose_chosen_files(arguments, config_dir)
            raise


def _share_output_folder(arguments: Sequence[str]) -> list[str]:
    """Return the overrides that give all ranks of torchrun, and all its restarts, one folder."""
    import psutil

    launched = time.localtime(psutil.Process(os.getppid()).create_time())
    overrides = {"hydra.run.dir": time.strftime("outputs/%Y-%m-%d/%H-%M-%S", launched)}
    if get_rank() > 0:
        overrides["hydra.output_subdir"] = "null"
    given = {argument.partition("=")[0] for argument in arguments}
    return [f"{key}={value}" for key, value in overrides.items() if key not in given]


@contextlib.contextmanager
def _set_command_line(argv: list[str], variables: dict[str, str]) -> Iterator[None]:
    """Set `sys.argv` and environment variables for the block. `@hydra.main` has no other input."""
    original_argv, original_variables = sys.argv, dict(os.environ)
    sys.argv = argv
    os.environ.update(variables)
    try:
        yield
    finally:
        sys.argv = original_argv
        os.environ.clear()
        os.environ.update(original_variables)


@hydra.main(version_base=None, config_path="pkg://benchmarl.conf", config_name="config")
def hydra_experiment(cfg: DictConfig) -> float | None:
    """Train one run. This is Hydra's entry point.

    Args:
        cfg: The config that Hydra has composed.

    Returns:
        The mean return of the final evaluation, which sweepers such as Optuna optimize, or None
        if the run was not evaluated.
    """
    try:
        if (arguments := list_job_arguments()) is None:
            return _train(cfg)
        imports = (f"--import={name}" for name in os.environ.get(IMPORTS_VARIABLE, "").split())
        with declare_command(["benchmarl", "run", *arguments, *imports]):
            return _train(cfg)
    except BenchmarlError as error:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise  # Hydra continues with the other jobs.
        sys.exit(f"Error: {error}")  # Hydra would first list every override.


def _train(cfg: DictConfig) -> float | None:
    preload("benchmarl.hydra_config")
    from benchmarl.hydra_config import load_callbacks_from_hydra, load_experiment_from_hydra

    repeat_user_imports()
    callbacks = load_callbacks_from_hydra(cfg.get("callbacks"))
    task_name = HydraConfig.get().runtime.choices["task"]
    experiment = load_experiment_from_hydra(cfg, task_name, callbacks)
    announce(experiment)
    experiment.run()
    if experiment.rank > 0:
        return None
    if evaluation := experiment.results.last_evaluation:
        return evaluation.mean_return
    # A run that had already finished is not evaluated again, so its result is read from its folder.
    returns = Status.read(experiment.folder_name).final_evaluation.get("return")
    return statistics.fmean(returns) if returns else None


def announce(experiment: Experiment) -> None:
    """Print what is about to be trained, and where."""
    if experiment.rank > 0:
        return
    task = f"{experiment.environment_name}/{experiment.task_name}"
    frames = experiment.config.frames_at_end(experiment.on_policy)
    ranks = f", on {experiment.n_ranks} ranks" if experiment.n_ranks > 1 else ""
    print(
        f"Training {experiment.algorithm_name} on {task} with seed {experiment.seed}, "
        f"for {frames:,} frames{ranks}.\nWriting to {experiment.folder_name}",
        flush=True,
    )


def check_sweep(arguments: Sequence[str], config_dir: Path | None) -> None:
    """Check every value of a `--multirun`, so that a bad one is found before any run trains.

    Nothing is checked without that flag, or if another of Hydra's flags is given as well.

    Raises:
        ConfigError: If a value is not allowed, or two runs would share a folder.
    """
    flags = {argument for argument in arguments if argument.startswith("-")}
    if not flags or not flags <= MULTIRUN_FLAGS:
        return
    preload("benchmarl.hydra_config")
    from benchmarl.experiment.validation import check_configs
    from benchmarl.hydra_config import load_experiment_arguments, resolve_callbacks

    folders: list[tuple[str | None, str | None]] = []
    axes = expand_overrides([argument for argument in arguments if argument not in flags])
    for overrides in _vary_one_at_a_time(axes):
        cfg = compose_config(overrides, config_dir)
        if "${hydra" in " ".join(overrides):
            continue  # The value may refer to the job's number, which is not known yet.
        check_configs(**load_experiment_arguments(cfg, cfg.hydra.runtime.choices["task"]))
        resolve_callbacks(cfg.get("callbacks"))
        folder = cfg.experiment.save_folder, cfg.experiment.run_name
        if cfg.experiment.run_name is not None and folder in folders:
            raise ConfigError(
                f"experiment.run_name is {cfg.experiment.run_name!r} for several runs of "
                "the sweep. Number them: 'experiment.run_name=run${hydra:job.num}'."
            )
        folders.append(folder)


def _vary_one_at_a_time(axes: list[list[str]]) -> Iterator[list[str]]:
    """Yield the grid's first point, and each point that differs from it on one axis."""
    first = [axis[0] for axis in axes]
    yield first
    for i, axis in enumerate(axes):
        yield from ([*first[:i], value, *first[i + 1 :]] for value in axis[1:])
