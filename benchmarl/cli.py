"""The `benchmarl` command: parse, call, print."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any
from unittest import mock

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from benchmarl import __version__, overrides
from benchmarl.catalog import choices
from benchmarl.errors import BenchmarlError, ConfigError, is_installed


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with mock.patch.object(warnings, "formatwarning", _one_line):
            if arguments[:1] == ["run"]:  # Hydra has its own flags.
                _run(arguments[1:])
            else:
                parsed = _parser().parse_args(arguments)
                parsed.action(parsed)
    except BenchmarlError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
    except KeyboardInterrupt:
        sys.exit(130)


def _one_line(message: Any, *_: Any) -> str:
    return f"Warning: {message}\n"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("benchmarl", description="Multi-agent RL benchmarks.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="train, as in: run algorithm=mappo task=vmas/balance")
    for name, action, meaning in (
        ("resume", _resume, "continue a run from its checkpoint"),
        ("evaluate", _evaluate, "play a checkpoint's policy, and print its return"),
    ):
        command = commands.add_parser(name, help=meaning, description=meaning)
        command.add_argument("checkpoint", help="a checkpoint, or a run folder for its newest")
        command.add_argument("changes", nargs="*", metavar="experiment.FIELD=VALUE")
        command.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module that defines classes which the run uses",
        )
        command.set_defaults(action=action)
    commands.add_parser("list", help="show algorithms, tasks and models").set_defaults(action=_list)
    return parser


def _run(arguments: list[str]) -> None:
    from benchmarl.run import hydra_experiment

    arguments = overrides.as_meant(arguments)
    # With this variable Hydra raises its errors, where it would print them and exit.
    with (
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        mock.patch.object(sys, "argv", ["run", *arguments]),
    ):
        try:
            overrides.check_sweep(arguments)
            hydra_experiment()
        except (HydraException, OmegaConfBaseException) as error:
            raise overrides.explain(error, arguments) from error


def _reload(parsed: argparse.Namespace, **fixed: Any) -> Any:
    patch = overrides.experiment_patch(parsed.changes)
    if parsed.modules:
        sys.path.append(os.getcwd())
    for module in parsed.modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ConfigError(f"--import {module} failed: {error}. Check PYTHONPATH.") from error
    from benchmarl.experiment import Experiment

    return Experiment.reload_from_file(parsed.checkpoint, {**fixed, **patch})


def _resume(parsed: argparse.Namespace) -> None:
    _reload(parsed).run()


def _evaluate(parsed: argparse.Namespace) -> None:
    # Nothing is logged, so the run's own loggers need not be installed.
    experiment = _reload(parsed, loggers=["csv"], evaluation=True)
    try:
        experiment.evaluate()
    finally:
        experiment.close()


def _list(_: argparse.Namespace) -> None:
    def section(title: str, names: Sequence[str]) -> None:
        print(title, textwrap.indent(textwrap.fill(" ".join(names), 86), "  "), "", sep="\n")

    def status(package: str) -> str:
        return "installed" if is_installed(package) else f"not installed: pip install {package}"

    section("Algorithms (algorithm=...)", choices("algorithm"))
    section("Models (model=..., model@critic_model=...)", choices("model"))
    tasks = choices("task")
    for family in sorted({task.partition("/")[0] for task in tasks}):
        members = [task for task in tasks if task.startswith(f"{family}/")]
        needs = "built in" if family == "games" else status(family)
        section(f"Tasks of {family} (task=...), {needs}", members)
    print("Loggers (experiment.loggers=[...])")
    for logger in ("csv", "tensorboard", "wandb", "mlflow"):
        print(f"  {logger}: {status(logger)}")
