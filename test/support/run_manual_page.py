"""Follows a page of the manual as a reader would, in the working directory.

    python test/support/run_manual_page.py docs/tutorial.md [--full-size]

The page's Python blocks share one namespace, and its commands run in this process. Every run is
shrunk to a few dozen frames. With `--full-size` nothing is shrunk, and what is printed is the
output that belongs on the page.
"""

import contextlib
import functools
import io
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

from hydra.core.hydra_config import HydraConfig

import benchmarl.benchmark.benchmark as benchmark_module
import benchmarl.benchmark.sweep as sweep_module
import benchmarl.tuning.study as study_module
from benchmarl.cli.commands import main
from benchmarl.experiment import ExperimentConfig
from support.manual_pages import ROOT, read_blocks

# The tests' environment is already installed.
SKIPPED_PROGRAMS = ("make", "pip", "source", "sudo")
MOST_TRIALS = 3
LARGEST_VALUES = {
    "max_n_iters": 2,
    "on_policy_n_envs_per_worker": 2,
    "on_policy_collected_frames_per_batch": 12,
    "on_policy_minibatch_size": 12,
    "on_policy_n_minibatch_iters": 1,
    "off_policy_n_envs_per_worker": 2,
    "off_policy_collected_frames_per_batch": 12,
    "off_policy_train_batch_size": 12,
    "off_policy_n_optimizer_steps": 1,
    "off_policy_memory_size": 100,
}


def shrink(config):
    for name, largest in LARGEST_VALUES.items():
        is_in_frames = name.endswith(("frames_per_batch", "_size"))
        if (getattr(config, name) or 0) > largest and not (
            is_in_frames and config.episodes.enabled
        ):
            setattr(config, name, largest)
    if (config.max_n_frames or 0) > 1000:
        # One more iteration for each doubling, so that a larger budget still extends a run.
        config.max_n_frames = 12 * max(1, round(math.log2(config.max_n_frames / 6000)))
    if config.evaluation_episodes == ExperimentConfig.evaluation_episodes:
        config.evaluation_episodes = 2
    if config.compile == "auto":
        config.compile = "never"
    config.render = False


def shrink_every_run():
    """Make each experiment config tiny when it is checked, which happens before every run."""
    check_fields, sweep = ExperimentConfig.check_fields, sweep_module.sweep

    def check_and_shrink(config, where):
        check_fields(config, where)
        shrink(config)

    def shrink_and_call(function, jobs, *arguments):
        for job in jobs:
            shrink(job.config)
        # The workers lack the patch, so the sweep would refuse it as a difference in code.
        with mock.patch.object(ExperimentConfig, "check_fields", check_fields):
            return function(jobs, *arguments)

    def shrink_study(jobs, folder, trials, *arguments):
        return shrink_and_call(run_study, jobs, folder, min(trials, MOST_TRIALS), *arguments)

    run_study, study_module.run_study = study_module.run_study, shrink_study
    ExperimentConfig.check_fields = check_and_shrink
    sweep_module.sweep = benchmark_module.sweep = functools.partial(shrink_and_call, sweep)


def run_command(words):
    program, *arguments = words
    if program == "benchmarl":
        main(arguments)
        HydraConfig.instance().cfg = None  # A reader's next command would be a new process.
    elif program == "python" and arguments[:2] != ["-m", "venv"]:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    elif program == "pdflatex":
        if shutil.which(program):
            subprocess.run([program, "-halt-on-error", *arguments], check=True, capture_output=True)
    elif program == "mkdir":
        os.mkdir(*arguments)
    elif program == "cd":
        os.chdir(*arguments)
        sys.path[0] = os.getcwd()
    else:
        assert program in (*SKIPPED_PROGRAMS, "python"), f"Mark the block of {words} as a fragment."


def run_block(block, namespace):
    if block.file_name:
        Path(block.file_name).parent.mkdir(parents=True, exist_ok=True)
        Path(block.file_name).write_text(block.code, encoding="utf-8")
    elif block.language == "python":
        exec(compile(block.code, block.place, "exec"), namespace)
    elif block.language == "sh":
        for words in block.split_commands():
            run_command(words)


def capture_block(block, namespace):
    """Run a block, and return what it printed."""
    printed, failure = io.StringIO(), None
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            run_block(block, namespace)
    except SystemExit as stop:
        failure = stop.code
    finally:
        print(f"==== {block.place}\n{printed.getvalue()}{failure or ''}", flush=True)
    assert bool(failure) == (block.marker == "fails"), f"{block.place}: exit status {failure}"
    return f"{printed.getvalue()}{failure or ''}"


def check_output(block, printed):
    """Check that each line of the page was printed. Numbers may differ, and ... is any text."""

    def normalize(text):
        return " ".join(re.sub(r"-?\d[\d.,]*(?<![.,])(e-?\d+)?", "0", text).split())

    for line in block.code.splitlines():
        pattern = ".*".join(re.escape(normalize(part)) for part in line.split("..."))
        assert re.search(pattern, normalize(printed)), f"{block.place} was not printed: {line}"


def follow(page, is_full_size):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("outputs"))
    sys.path[0] = os.getcwd()
    script = sys.modules["reader"] = types.ModuleType("reader")
    printed = ""
    for block in read_blocks(page):
        if block.marker == "output" or (block.marker == "output at full size" and is_full_size):
            check_output(block, printed)
        elif block.marker in ("", "fails") and block.language in ("python", "sh", "yaml", "latex"):
            printed = capture_block(block, vars(script))


if __name__ == "__main__":
    if "--full-size" not in sys.argv:
        shrink_every_run()
    follow(sys.argv[1], is_full_size="--full-size" in sys.argv)
