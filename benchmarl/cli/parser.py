"""Declares the commands of `benchmarl`, with their arguments and help texts."""

from __future__ import annotations

import argparse
from argparse import ArgumentParser
from collections.abc import Sequence

from benchmarl import __version__
from benchmarl.configuration.server import TOKEN_FILE, ServerSettings

# The arguments that take any number of words. A command has at most one of them.
_LIST_ARGUMENTS = ("overrides", "sources", "changes")


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, in which flags and overrides may come in any order."""
    parser = build_parser()
    parsed, rest = parser.parse_known_args(arguments)
    # argparse ends a list at the first flag, and leaves the words after the flag unparsed.
    lists = [name for name in _LIST_ARGUMENTS if hasattr(parsed, name)]
    unknown_flags = [word for word in rest if word.startswith("-")]
    if unknown_flags or (rest and not lists):
        parser.error(f"unrecognized arguments: {' '.join(unknown_flags or rest)}")
    for name in lists:
        getattr(parsed, name).extend(rest)
    return parsed


def build_parser() -> ArgumentParser:
    """Return the parser of the `benchmarl` command. It stores the subcommand as `command`."""
    parser = ArgumentParser(
        "benchmarl",
        description="Train, evaluate and compare multi-agent reinforcement learning algorithms.",
        epilog="Run `benchmarl COMMAND --help` for a command's arguments.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, declare in (
        ("run", "train one algorithm on one task", _declare_run),
        ("sweep", "train a grid of runs in parallel, and write a report", _declare_sweep),
        ("tune", "search for an algorithm's best settings, and write a preset", _declare_tune),
        ("status", "show the progress of each run of a sweep", _declare_status),
        ("report", "compare runs, with confidence intervals and figures", _declare_report),
        ("resume", "continue a run from its checkpoint", _declare_resume),
        ("evaluate", "play a trained policy, and print its returns", _declare_evaluate),
        ("crossplay", "play trained policies against and with each other", _declare_crossplay),
        ("export", "save a trained policy as ONNX or torch.export models", _declare_export),
        ("serve", "let other programs call a trained policy over HTTP", _declare_serve),
        (
            "explain",
            "show which parts of a run are compiled, and why others are not",
            _declare_explain,
        ),
        ("check", "test a task's environment with random actions", _declare_check),
        ("list", "list the algorithms, models, presets, tasks and loggers", _declare_list),
    ):
        description = f"{summary[0].upper()}{summary[1:]}."
        declare(
            commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        )
    return parser


def _declare_run(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Example: benchmarl run algorithm=mappo task=vmas/balance preset=tuned. Hydra's flags "
        "work too: `--cfg job` prints every setting, and `-m` trains each value of KEY=A,B."
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="algorithm=NAME and task=NAME, and any other settings, such as seed=1, preset=tuned "
        "or experiment.lr=3e-4",
    )
    parser.add_argument(
        "--from",
        metavar="RUN",
        help="train this run folder or checkpoint again from the start, in a new folder, with its "
        "settings and any KEY=VALUE on top",
    )
    parser.add_argument(
        "--saved-code",
        action="store_true",
        help="with --from, import the copy of the source files in the run's folder; this runs "
        "them, so use it only for a run that you trust",
    )
    _add_import(parser)
    _add_config_dir(parser)


def _declare_sweep(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Example: benchmarl sweep algorithm=mappo,ippo task=vmas/balance seed=0,1,2. Repeating "
        "the command skips finished runs and resumes the others."
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=A,B",
        help="settings as for `run`; every combination of the listed values is trained",
    )
    parser.add_argument(
        "--folder",
        help="folder for the runs and the report (default: experiment.save_folder and "
        "experiment.run_name if they are set, or else sweep)",
    )
    _add_workers(parser)
    _add_import(parser)
    _add_config_dir(parser)


def _declare_tune(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Example: benchmarl tune algorithm=mappo task=vmas/balance --trials 27 --folder study. "
        "Repeating the command continues the study. preset=study then uses its result."
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="settings as for `run`, with one task or several; a setting is searched if it has "
        'several values or a range, as in "experiment.lr=tag(log,interval(1e-4,1e-2))"',
    )
    parser.add_argument(
        "--trials",
        type=int,
        default=27,
        metavar="N",
        help="number of settings to try in all; a larger number extends a study (default: 27)",
    )
    parser.add_argument(
        "--folder", default="study", help="folder for the trials and the result (default: study)"
    )
    parser.add_argument(
        "--space",
        metavar="FILE",
        help="YAML file of ranges that replace the algorithm's default ones, or none to search "
        "only the ranges on the command line",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        default=1,
        metavar="N",
        help="number of seeds of every trial; the finalists are averaged over three times as many "
        "(default: 1)",
    )
    parser.add_argument(
        "--rungs",
        type=int,
        default=2,
        metavar="N",
        help="2 stops poor trials at a third of the budget, 3 also at a ninth, and 1 never "
        "(default: 2)",
    )
    parser.add_argument(
        "--round-size",
        type=int,
        default=4,
        metavar="N",
        help="number of trials that train at the same time, after the first round (default: 4)",
    )
    _add_workers(parser)
    _add_import(parser)
    _add_config_dir(parser)


def _add_workers(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="number of processes that train (default: as many as the cores or GPUs allow)",
    )
    parser.add_argument(
        "--together",
        type=int,
        metavar="N",
        help="number of runs that each process trains in lockstep, if they differ only in seeds "
        "and real-valued settings (default: as many as fit a GPU, and 1 on the CPU)",
    )
    parser.add_argument(
        "--ray-address",
        metavar="ADDRESS",
        help="train on the running Ray cluster at HOST:PORT, whose machines share the folder",
    )
    parser.add_argument(
        "--gpus-per-run",
        type=float,
        metavar="SHARE",
        help="fraction of a GPU for each worker on a cuda device; 0.5 puts two on each "
        "(default: 1)",
    )


def _declare_status(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default="sweep", help="the sweep's folder (default: sweep)"
    )
    parser.add_argument(
        "--watch", action="store_true", help="keep the table up to date until the sweep ends"
    )


def _declare_report(parser: ArgumentParser) -> None:
    parser.epilog = "Example: benchmarl report sweep --metric success"
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="FOLDER_OR_JSON",
        help="folders of runs or sweeps, EPyMARL's results, and JSON files in marl-eval's format",
    )
    parser.add_argument(
        "--metric", help="evaluation metric to rank by (default: each task's main metric)"
    )
    parser.add_argument(
        "--lower-is-better",
        action="store_true",
        help="rank lower values first, as for an error or a time",
    )
    parser.add_argument(
        "--score",
        choices=("best", "final"),
        help="score each run by its best evaluated policy or by its final one (default: best, "
        "where the runs have recorded it and have no cost budget)",
    )
    parser.add_argument(
        "--frames",
        type=int,
        metavar="N",
        help="score each run by its last evaluation up to N frames, to compare unequal lengths",
    )
    parser.add_argument(
        "--resamples",
        type=int,
        default=2000,
        metavar="N",
        help="number of bootstrap resamples for the confidence intervals (default: 2000)",
    )
    parser.add_argument(
        "--reference",
        action="store_true",
        help="add the packaged reference results on the same tasks, and published figures",
    )
    parser.add_argument(
        "--layout",
        metavar="FILE",
        help="YAML file that renames, orders and colors methods and tasks, and chooses a baseline "
        "(default: the folder's report.yaml, which the first report writes for you to edit)",
    )
    parser.add_argument(
        "--plot",
        action="append",
        default=[],
        metavar="METRIC",
        help="plot a logged metric against frames, such as entropy; may be repeated",
    )
    parser.add_argument(
        "--columns",
        type=int,
        choices=(1, 2),
        help="size every figure for one or two columns of a paper (default: two for a figure "
        "with several panels)",
    )
    parser.add_argument(
        "--out",
        "--output",
        metavar="FOLDER",
        help="folder for the report (default: the first source folder)",
    )


def _declare_resume(parser: ArgumentParser) -> None:
    parser.epilog = "Example: benchmarl resume RUN experiment.max_n_frames=6e6"
    _add_checkpoint(parser)
    _add_changes(parser)
    _add_import(parser)


def _declare_evaluate(parser: ArgumentParser) -> None:
    parser.epilog = "Example: benchmarl evaluate RUN --episodes 100 task.package_mass=10"
    _add_checkpoint(parser)
    parser.add_argument(
        "changes",
        nargs="*",
        default=[],  # Without one, argparse calls them required if the checkpoint is missing.
        metavar="KEY=VALUE",
        help="settings for this evaluation: experiment.FIELD=VALUE, task.KEY=VALUE, seed=N or "
        "callbacks=[...]",
    )
    parser.add_argument(
        "--episodes",
        type=int,
        metavar="N",
        help="number of episodes (default: the run's experiment.evaluation_episodes)",
    )
    _add_best(parser)
    parser.add_argument("--video", metavar="FILE.mp4", help="save a video of the first episode")
    parser.add_argument(
        "--record", metavar="FOLDER", help="save the episodes, for use as experiment.offline_data"
    )
    _add_import(parser)


def _declare_crossplay(parser: ArgumentParser) -> None:
    parser.epilog = "Example: benchmarl crossplay RUN1 RUN2 random"
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="RUN",
        help="the policies: checkpoints, run folders, folders of runs, random or heuristic; "
        "task.KEY=VALUE, experiment.FIELD=VALUE and seed=N may be added",
    )
    parser.add_argument(
        "--episodes",
        type=int,
        default=100,
        metavar="N",
        help="number of episodes for each pair of policies (default: 100)",
    )
    parser.add_argument(
        "--rows",
        metavar="GROUP,...",
        help="groups that the policy of a row of the matrix plays; the column's policy plays the "
        "others (default: the first group)",
    )
    _add_best(parser)
    parser.add_argument(
        "--out",
        "--output",
        default="crossplay",
        metavar="FOLDER",
        help="folder for the figure and the JSON file (default: crossplay)",
    )
    _add_import(parser)


def _declare_export(parser: ArgumentParser) -> None:
    parser.epilog = "Example: benchmarl export RUN --out policy"
    _add_checkpoint(parser)
    parser.add_argument(
        "--out",
        "--output",
        required=True,
        metavar="FOLDER",
        help="folder for each group's model, and for policy.json, which describes their inputs",
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("onnx", "pt2"),
        default="onnx",
        help="ONNX, or pt2 for torch.export (default: onnx)",
    )
    parser.add_argument(
        "--deterministic",
        action="store_true",
        default=None,
        help="export a policy that keeps its cost budget by sampling, although an export cannot",
    )
    _add_best(parser)
    _add_import(parser)


def _declare_serve(parser: ArgumentParser) -> None:
    parser.epilog = "Example: benchmarl serve RUN --best. The page /docs describes the requests."
    _add_checkpoint(parser)
    _add_best(parser)
    parser.add_argument(
        "--sample",
        action="store_true",
        help="sample and explore as in collection, instead of taking the most likely actions "
        "(a run that learned from a cost acts as it was evaluated)",
    )
    for name, metavar, text in (
        ("host", "ADDRESS", "address to listen on; 0.0.0.0 lets other machines in"),
        ("port", "N", "port to listen on; 0 takes any free one"),
        ("episode_timeout", "SECONDS", "time without a request after which an episode is closed"),
        ("max_open_episodes", "N", "number of episodes that may be open at once"),
        ("max_request_bytes", "N", "size of the largest request"),
    ):
        default = getattr(ServerSettings, name)
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            default=default,
            metavar=metavar,
            help=f"{text} (default: {default})",
        )
    parser.add_argument(
        "--token-file",
        default=TOKEN_FILE,
        metavar="FILE",
        help="file with the token that clients need, unless the variable BENCHMARL_TOKEN holds it; "
        "it is created if needed (default: %(default)s)",
    )
    parser.add_argument(
        "--no-token",
        dest="require_token",
        action="store_false",
        help="let every program and user of this machine call the policy; only on loopback",
    )
    _add_import(parser)


def _declare_explain(parser: ArgumentParser) -> None:
    _add_checkpoint(parser)
    _add_changes(parser)
    _add_import(parser)


def _declare_check(parser: ArgumentParser) -> None:
    parser.epilog = "Example: benchmarl check task=pettingzoo/simple_spread"
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="task=NAME, and any settings of the task or the experiment, as for `run`. With "
        "algorithm=NAME, two short iterations of training are tried too",
    )
    _add_import(parser)
    _add_config_dir(parser)


def _declare_list(parser: ArgumentParser) -> None:
    _add_import(parser)
    _add_config_dir(parser)


def _add_checkpoint(parser: ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", help="a checkpoint file, or a run folder to use its newest checkpoint"
    )


def _add_changes(parser: ArgumentParser) -> None:
    parser.add_argument(
        "changes",
        nargs="*",
        default=[],  # Without one, argparse calls them required if the checkpoint is missing.
        metavar="experiment.FIELD=VALUE",
        help="settings to change; also callbacks=[...], task.factory=PATH and task.scenario=PATH, "
        "to name the run's own code",
    )


def _add_best(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--best",
        action="store_true",
        help="use the policy with the best evaluation return, instead of the last one",
    )


def _add_import(parser: ArgumentParser) -> None:
    """Declare `--import` for the help. `main` handles it before parsing, since `run` needs it."""
    parser.add_argument(
        "--import",
        metavar="MODULE",
        help="import a module of yours that defines or registers classes; may be repeated",
    )


def _add_config_dir(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir",
        "-cd",
        metavar="FOLDER",
        help="folder of your own YAML files, laid out like the package's conf/",
    )
