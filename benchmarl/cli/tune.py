"""The `benchmarl tune` command: tells the ranges on a command line from its fixed settings."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from benchmarl.benchmark.sweep import WorkerOptions
from benchmarl.configuration.hydra_errors import translate_hydra_errors
from benchmarl.configuration.overrides import has_several_values
from benchmarl.errors import ConfigError
from benchmarl.hydra_config import compose_jobs
from benchmarl.tuning import study
from benchmarl.tuning.search import Schedule

_REMEDIES = {
    "seed": "A study has tuning seeds of its own, whose number is --seeds.",
    "preset": "A study starts from one preset.",
}


def tune_from_command(parsed: Namespace, config_dir: Path | None) -> None:
    """Run the study that the parsed arguments of `benchmarl tune` describe."""
    overrides, ranges = _split_off_ranges(parsed.overrides)
    with translate_hydra_errors(overrides, config_dir):
        jobs = list(compose_jobs(overrides, config_dir))
    fixed = [_get_key(argument) for argument in overrides]
    request = study.SpaceRequest({} if parsed.space == "none" else parsed.space, ranges, fixed)
    schedule = Schedule(parsed.seeds, parsed.rungs, parsed.round_size, jobs[0].seed)
    options = WorkerOptions(
        parsed.workers, parsed.ray_address, parsed.gpus_per_run, parsed.together
    )
    study.run_study(jobs, parsed.folder, parsed.trials, request, schedule, options)


def _split_off_ranges(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the overrides that choose the tasks and the fixed settings, and the ranges."""
    overrides, ranges = [], {}
    for argument in arguments:
        key = _get_key(argument)
        if key.partition(".")[0] == "task" or not has_several_values(argument):
            overrides.append(argument)
        elif "." in key and "@" not in key:
            ranges[key] = argument.partition("=")[2]
        else:
            remedy = _REMEDIES.get(key, "Tune each in a folder of its own.")
            raise ConfigError(f"{argument} has several values. {remedy}")
    return overrides, ranges


def _get_key(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")
