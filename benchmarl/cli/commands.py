"""The entry point of the `benchmarl` command, and one function for each of its subcommands.

Each function imports what it needs itself, so that `--help`, `list`, `status` and `report` do
not wait for torch.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import gc
import importlib
import os
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarl.cli import train
from benchmarl.cli.parser import parse_arguments
from benchmarl.cli.repeat import FROM, SAVED_CODE, repeat_run
from benchmarl.collective import refuse_under_torchrun
from benchmarl.configuration.hydra_errors import translate_hydra_errors
from benchmarl.configuration.overrides import (
    GROUP_KEYS,
    extract_flag,
    parse_experiment_patch,
    parse_value,
)
from benchmarl.configuration.presets import PRESETS
from benchmarl.configuration.registry import LOGGERS, SIMULATORS, list_choices, list_registered
from benchmarl.configuration.server import SERVER_PACKAGES, ServerSettings
from benchmarl.errors import (
    BenchmarlError,
    ConfigError,
    install_command,
    one_line_warnings,
    require,
)
from benchmarl.main_metric import EPISODE_COST
from benchmarl.saved_runs.command_line import declare_command
from benchmarl.startup import pause_garbage_collection, preload

if TYPE_CHECKING:
    from benchmarl.experiment import Experiment


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `benchmarl` command.

    Args:
        arguments: The words after `benchmarl`. None takes them from `sys.argv`.

    Raises:
        SystemExit: With a one-line message on bad input, or with status 130 on Ctrl-C.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with one_line_warnings(), declare_command(["benchmarl", *map(str, arguments)]):
            _dispatch(arguments)
    except BenchmarlError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(arguments: Sequence[str]) -> None:
    modules, arguments = extract_flag(arguments, "--import")
    command, rest = arguments[0] if arguments else None, arguments[1:]
    if command in _COMMANDS and command not in ("run", "resume"):
        refuse_under_torchrun(f"`benchmarl {command}`")
    if command in ("run", "sweep", "tune", "check"):
        _reject_keys_as_flags(rest)

    def import_modules() -> None:
        if modules or any(map(_may_name_a_module, arguments)):
            _import_user_modules(modules)

    if command == "run" and {FROM, SAVED_CODE} & {word.partition("=")[0] for word in rest}:
        repeat_run(*extract_flag(rest, FROM), import_modules)  # It may choose where they come from.
        return
    import_modules()
    # Hydra parses `run`. We answer --help, since Hydra's fails without an algorithm and a task.
    if command == "run" and rest not in (["-h"], ["--help"]):
        _run(rest, modules)
    else:
        parsed = parse_arguments(arguments)
        _COMMANDS[parsed.command](parsed)


def _run(arguments: list[str], modules: Sequence[str]) -> None:
    folders, arguments = extract_flag(arguments, "--config-dir", "-cd")
    if len(folders) > 1:
        raise ConfigError("Give one --config-dir, and others as hydra.searchpath=[file://FOLDER].")
    train.launch(arguments, _resolve_config_dir(folders[0] if folders else None), modules)


def _sweep(parsed: Namespace) -> None:
    preload("benchmarl.benchmark.sweep")
    from benchmarl.benchmark.sweep import sweep
    from benchmarl.hydra_config import compose_jobs

    config_dir = _resolve_config_dir(parsed.config_dir)
    with translate_hydra_errors(parsed.overrides, config_dir):
        jobs = list(compose_jobs(parsed.overrides, config_dir))
    options = parsed.workers, parsed.ray_address, parsed.gpus_per_run, parsed.together
    results = sweep(jobs, parsed.folder, *options)
    if results.failed:
        sys.exit(1)


def _tune(parsed: Namespace) -> None:
    preload("benchmarl.tuning.study")
    from benchmarl.cli.tune import tune_from_command

    tune_from_command(parsed, _resolve_config_dir(parsed.config_dir))


def _status(parsed: Namespace) -> None:
    from benchmarl.reporting.status import format_status_table, watch_status

    if parsed.watch:
        watch_status(parsed.folder)
    else:
        print(format_status_table(parsed.folder))


def _report(parsed: Namespace) -> None:
    from benchmarl.reporting import write_report

    report = write_report(
        *parsed.sources,
        metric=parsed.metric,
        lower_is_better=parsed.lower_is_better,
        score=parsed.score,
        frames=parsed.frames,
        resamples=parsed.resamples,
        output=parsed.out,
        reference=parsed.reference,
        layout=parsed.layout,
        plots=parsed.plot,
        columns=parsed.columns,
    )
    print(report)


def _resume(parsed: Namespace) -> None:
    _reload_experiment(parsed).run()


def _evaluate(parsed: Namespace) -> None:
    """Evaluate the saved policy alone if anything differs from the run, and else the whole run."""
    changes = _parse_evaluation_changes(parsed.changes)
    options = {"best": parsed.best, "video": parsed.video, "record": parsed.record}
    is_variant = changes["task_overrides"] or changes["seed"] is not None or any(options.values())
    has_callbacks = any(map(_names_callbacks, parsed.changes))
    if is_variant and has_callbacks:
        raise ConfigError(
            "Callbacks need the run as it was trained. Leave out callbacks=..., or else "
            "task.KEY, seed, --best, --video and --record."
        )
    preload("benchmarl.evaluation.evaluate_checkpoint")
    from benchmarl.evaluation.evaluate_checkpoint import (
        evaluate_checkpoint,
        needs_standalone_evaluation,
    )
    from benchmarl.reporting.crossplay_matrix import (
        format_metric_with_interval,
        format_returns_with_intervals,
    )

    has_opponents = any("opponents" in key for key in changes["experiment_patch"])
    is_standalone = not has_callbacks and (
        is_variant
        or has_opponents
        or needs_standalone_evaluation(parsed.checkpoint, parsed.episodes)
    )
    if is_standalone:
        evaluation = evaluate_checkpoint(parsed.checkpoint, parsed.episodes, **changes, **options)
    else:
        # Nothing is logged, so the run's own loggers need not be installed.
        settings: dict[str, Any] = {"loggers": ["csv"], "evaluation": True}
        if parsed.episodes is not None:
            settings["evaluation_episodes"] = parsed.episodes
        with contextlib.closing(_reload_experiment(parsed, **settings)) as experiment:
            experiment.evaluate()
        assert experiment.results.last_evaluation is not None
        evaluation = experiment.results.last_evaluation
    if values := evaluation.extra_metrics.get(evaluation.main_metric):
        print(format_metric_with_interval(evaluation.main_metric, values))
    returns = {group: each.cpu().numpy() for group, each in evaluation.returns.items()}
    print(format_returns_with_intervals(returns))
    if costs := evaluation.extra_metrics.get(EPISODE_COST):
        print(format_metric_with_interval(EPISODE_COST, costs))


def _crossplay(parsed: Namespace) -> None:
    is_override = re.compile(r"\+*((task|experiment)\.[\w.]+|seed)=").match
    runs = [word for word in parsed.sources if not is_override(word)]
    changes = _parse_evaluation_changes(list(filter(is_override, parsed.sources)))
    preload("benchmarl.crossplay")
    from benchmarl.crossplay import crossplay
    from benchmarl.reporting.crossplay_matrix import CrossplayMatrix

    CrossplayMatrix.check_folder(parsed.out)
    rows = parsed.rows and parsed.rows.split(",")
    matrix = crossplay(*runs, episodes=parsed.episodes, rows=rows, best=parsed.best, **changes)
    print(matrix, f"Figure: {matrix.write(parsed.out)}", sep="\n\n")


def _export(parsed: Namespace) -> None:
    preload("benchmarl.saved_runs.loading")
    from benchmarl.policies.policy import COST_CAVEAT
    from benchmarl.saved_runs.loading import load_policy

    policy = load_policy(parsed.checkpoint, best=parsed.best, deterministic=parsed.deterministic)
    description = policy.export(parsed.out, parsed.format)
    files = ", ".join(f"{group}.{parsed.format}" for group in policy.actors)
    print(f"Exported and verified: {files}. Names and shapes: {description}")
    if policy.needs_sampling:
        print(f"Warning: {COST_CAVEAT}")


def _serve(parsed: Namespace) -> None:
    require(SERVER_PACKAGES, "benchmarl serve")
    names = (field.name for field in dataclasses.fields(ServerSettings))
    settings = ServerSettings(**{name: getattr(parsed, name) for name in names})
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Idle threads would spin on the clients' cores.
    preload("benchmarl.serving.server")
    from benchmarl.serving.server import Server, load_service

    options = {"best": parsed.best, "deterministic": False if parsed.sample else None}
    service = load_service(parsed.checkpoint, settings, **options)
    server = Server(service, settings, Path(parsed.token_file))
    token = f"The token is in {server.token_source}." if server.token_source else ""
    print(f"Serving at {server.url}, as {server.url}/docs describes. {token}".strip(), flush=True)
    server.run()


def _explain(parsed: Namespace) -> None:
    # The report is in the checkpoint, so a run of a GPU needs none here.
    defaults = {"loggers": [], "evaluation": False, "device": "cpu"}
    with contextlib.closing(_reload_experiment(parsed, **defaults)) as experiment:
        print(experiment.compile_report())


def _check(parsed: Namespace) -> None:
    preload("benchmarl.hydra_config")
    from benchmarl.evaluation.check_task import inspect_task
    from benchmarl.hydra_config import compose_run, compose_task_and_config

    config_dir = _resolve_config_dir(parsed.config_dir)
    if any(word.startswith("algorithm=") for word in parsed.overrides):
        run = compose_run(parsed.overrides, config_dir)
        findings = inspect_task(run["task"], run["config"], run)
    else:
        findings = inspect_task(*compose_task_and_config(parsed.overrides, config_dir))
    print(findings)
    if findings.faults:
        sys.exit(1)


def _list(parsed: Namespace) -> None:
    config_dir = _resolve_config_dir(parsed.config_dir)
    algorithms, models, tasks = (
        sorted({*list_choices(group, config_dir), *list_registered(group)})
        for group in ("algorithm", "model", "task")
    )
    _print_section("Algorithms (algorithm=...)", algorithms)
    _print_section("Models (model=..., model@critic_model=...)", models)
    _print_section("Presets (preset=...)", PRESETS)
    for family in sorted({task.partition("/")[0] for task in tasks}):
        members = [task for task in tasks if task.partition("/")[0] == family]
        _print_section(
            f"Tasks of {family} (task=...), {_describe_family(family, members)}", members
        )
    print("Loggers (experiment.loggers=[...])")
    for logger in LOGGERS:
        print(f"  {logger}: {_describe_installation(logger)}")


_COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "sweep": _sweep,
    "tune": _tune,
    "status": _status,
    "report": _report,
    "resume": _resume,
    "evaluate": _evaluate,
    "crossplay": _crossplay,
    "export": _export,
    "serve": _serve,
    "explain": _explain,
    "check": _check,
    "list": _list,
}


def _print_section(title: str, names: Sequence[str]) -> None:
    print(title, textwrap.indent(textwrap.fill(" ".join(names), 86), "  "), "", sep="\n")


def _describe_family(family: str, tasks: Sequence[str]) -> str:
    """Say where a family of tasks comes from, and whether its simulator is installed."""
    if not set(tasks) & set(list_choices("task")):
        return "your own"
    if family in ("games", "functional"):
        return "built in"
    if family in ("lbf", "rware"):
        return f"built in; for task.backend=original {_describe_installation(family)}"
    if family == "smacv2":
        return f"experimental (never run with StarCraft II), {_describe_installation(family)}"
    return _describe_installation(family)


def _describe_installation(name: str) -> str:
    command = install_command(SIMULATORS.get(name, name))
    return "installed" if command is None else f"not installed: {command}"


def _reload_experiment(parsed: Namespace, **defaults: Any) -> Experiment:
    """Load the checkpoint's run, with the user's changes on top of the experiment `defaults`."""
    patch = parse_experiment_patch([word for word in parsed.changes if not _names_code(word)])
    factories = [str(parse_value(word)) for word in parsed.changes if _names_factory(word)]
    callback_lists = [parse_value(word) for word in parsed.changes if _names_callbacks(word)]
    preload("benchmarl.hydra_config")
    from benchmarl.experiment import Experiment
    from benchmarl.hydra_config import load_callbacks_from_hydra

    # As in Hydra, the last of several overrides of a key wins.
    callbacks = load_callbacks_from_hydra(callback_lists[-1] if callback_lists else [])
    factory = _import_scenario(parsed.changes) or (factories[-1] if factories else None)
    return Experiment.reload_from_file(parsed.checkpoint, defaults | patch, callbacks, factory)


def _parse_evaluation_changes(arguments: Sequence[str]) -> dict[str, Any]:
    """Return overrides as keyword arguments of `evaluate_checkpoint` and `crossplay`."""
    seed, task_overrides, others = None, {}, []
    for argument in (word.lstrip("+") for word in arguments if not _names_callbacks(word)):
        if argument.startswith("seed="):
            seed = parse_value(argument)
        elif argument.startswith("task."):
            task_overrides[argument.partition("=")[0].removeprefix("task.")] = parse_value(argument)
        else:
            others.append(argument)
    factory = str(task_overrides.pop("factory")) if "factory" in task_overrides else None
    if scenario := _import_scenario(arguments):
        task_overrides["scenario"] = scenario
    return {
        "factory": factory,
        "task_overrides": task_overrides,
        "seed": seed,
        "experiment_patch": parse_experiment_patch(others),
    }


def _names_callbacks(argument: str) -> bool:
    return argument.lstrip("+").startswith("callbacks=")


def _names_factory(argument: str) -> bool:
    return argument.lstrip("+").startswith("task.factory=")


def _names_scenario(argument: str) -> bool:
    return argument.lstrip("+").startswith("task.scenario=")


def _import_scenario(arguments: Sequence[str]) -> type | None:
    """Return the class of `task.scenario=...`, if it is given. A checkpoint can then use it."""
    if not (paths := [parse_value(word) for word in arguments if _names_scenario(word)]):
        return None
    preload("benchmarl.hydra_config")
    from benchmarl.environments.vmas.common import resolve_scenario

    return resolve_scenario(paths[-1])


def _names_code(argument: str) -> bool:
    return _names_callbacks(argument) or _names_factory(argument) or _names_scenario(argument)


def _may_name_a_module(argument: str) -> bool:
    return _names_code(argument) or "opponents" in argument.partition("=")[0]


def _import_user_modules(modules: list[str]) -> None:
    """Make the working directory importable, as it is for a script, and import `modules`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for module in modules:
        if module.endswith(".py") or not all(map(str.isidentifier, module.split("."))):
            raise ConfigError(f"--import takes a name such as my_package.models, not {module!r}.")
        # Objects that are exempt from collection are not finalized, such as a user's open file.
        atexit.register(gc.unfreeze)
        try:
            with pause_garbage_collection():
                importlib.import_module(module)
        except ImportError as error:
            raise ConfigError(f"--import {module} failed: {error}. Check PYTHONPATH.") from error


def _reject_keys_as_flags(arguments: Sequence[str]) -> None:
    """Correct `--preset tuned`, which Hydra would answer with the list of its own flags."""
    for key in (*GROUP_KEYS, "critic_model", "preset", "seed"):
        values, _ = extract_flag(arguments, f"--{key}")
        if values:
            raise ConfigError(f"--{key} is not a flag. Write {key}={values[0]}.")


def _resolve_config_dir(path: str | None) -> Path | None:
    if path is None:
        return None
    if not (folder := Path(path).expanduser()).is_dir():
        raise ConfigError(f"--config-dir {path} is not a folder.")
    return folder.resolve()
