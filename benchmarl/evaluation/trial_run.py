"""Trains for a moment, for `benchmarl check algorithm=...`, and keeps none of the results."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

from benchmarl.experiment import Experiment

# A graph is the same however often it runs, so an iteration needs only a few updates.
_SETTINGS: dict[str, Any] = {
    "on_policy_n_minibatch_iters": 2,
    "off_policy_n_optimizer_steps": 4,
    "compile": "always",
    "evaluation": False,
    "loggers": [],
    "create_json": False,
    "checkpoint_interval": 0,
    "checkpoint_at_end": False,
    "restore_file": None,
    "run_name": None,
    "record_to": None,
}
_MIN_ITERATIONS = 2
# With whole episodes, updates begin only once the buffer has enough of them.
_MAX_ITERATIONS = 40


def try_training(arguments: Mapping[str, Any]) -> list[str]:
    """Train a few iterations, and return a line for each part that says whether it is compiled.

    Args:
        arguments: The keyword arguments of `Experiment`.

    Raises:
        DivergedError: If a value is not finite.
    """
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\w+\.reset_world_at")  # The report has these as faults.
        config = dataclasses.replace(arguments["config"], save_folder=folder, **_SETTINGS)
        with contextlib.closing(Experiment(**{**arguments, "config": config})) as run:
            learners = [run.learners[group] for group in run.train_group_map]
            for number in range(1, _MAX_ITERATIONS + 1):
                run.step()
                if number >= _MIN_ITERATIONS and all(each.batches.can_sample for each in learners):
                    break
            lines = run.compile_report().splitlines()
    return [line for line in lines if not line.startswith("Evaluation")]
