"""Train the reference runs again, and say for each whether its numbers are the same.

    python -m benchmarl.fine_tuned.remake [algorithm=mappo] [task=vmas/balance] [seed=0] [--out DIR]

The command fails if a run differs, unless --out asks for new reference files. With --folder it
can be interrupted and resumed. The default grid is that of preset=tuned on VMAS, and any other is
given by its values, as in `preset=papoudakis2021 algorithm=mappo task=rware/tiny_4ag`. With
`--from FOLDER`, finished runs are read instead of trained. A run whose health checks have found
anything always fails the command, and no file is written.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarl.benchmark.sweep import sweep
from benchmarl.configuration.presets import TUNED
from benchmarl.errors import BenchmarlError
from benchmarl.hydra_config import compose_jobs
from benchmarl.reporting.grouping import group_by
from benchmarl.reporting.reference import extract_results, format_reference, load_reference_runs
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import OURS, Run, Sources
from benchmarl.reporting.status import format_findings
from benchmarl.storage.atomic_write import write_text

GRID = {
    "algorithm": "mappo,ippo,masac,maddpg,qmix,iql,facmac,hasac,wqmix",
    "task": "vmas/balance,vmas/navigation,vmas/sampling",
    "seed": "0,1,2",
    "preset": "tuned",
}


def train(grid: dict[str, str], overrides: Sequence[str], folder: str | None = None) -> list[Run]:
    """Sweep over `grid`, in which each override replaces the values of its key."""
    if folder is None:
        # A used folder could have runs of older code, which a sweep takes as finished.
        Path("outputs").mkdir(exist_ok=True)
        folder = tempfile.mkdtemp(prefix="presets_", dir="outputs")
    keys = {override.partition("=")[0] for override in overrides}
    arguments = [
        *(f"{key}={values}" for key, values in grid.items() if key not in keys),
        *overrides,
    ]
    try:
        results = sweep(list(compose_jobs(arguments)), folder, None, None, None)
    except BenchmarlError as error:
        sys.exit(f"Error: {error}")
    if results.failed:
        sys.exit(1)
    return Sources([run.folder for run in results.runs], ReportWarnings()).runs


def read_finished(folders: Sequence[Path]) -> list[Run]:
    """Return the runs in `folders`, or exit if one of them cannot become a reference result."""
    warnings = ReportWarnings()
    try:
        runs = Sources(folders, warnings).runs
    except BenchmarlError as error:
        sys.exit(f"Error: {error}")
    problems = [str(warning) for warning in warnings if warning.kind != "Skipped"]
    for run in runs:
        if run.origin != OURS or run.state != "finished" or not run.has_best(run.main_metric):
            problems.append(f"{run.path} is not in the folder of a finished run.")
        elif run.preset is None:
            problems.append(f"{run.path} was trained without a preset.")
    if problems or not runs:
        sys.exit("\n".join(["Error: these folders give no reference results.", *problems]))
    return runs


def format_run_name(run: Run) -> str:
    """Return the name of a run's reference file, such as `mappo_balance_seed0`.

    It also names the family unless that is VMAS, and the preset unless that is `tuned`.
    """
    task = run.task.removeprefix("vmas/").replace("/", "_")
    preset = "" if run.preset == TUNED else f"_{run.preset}"
    return f"{run.algorithm}_{task}{preset}_seed{run.seed}"


def format_tables(runs: Sequence[Run]) -> str:
    """Return a table for each preset and family of tasks, under a title."""
    return "\n\n".join(
        f"preset={preset} on {family}, {metric}:\n\n{format_table(alike)}"
        for (preset, family, metric), alike in group_by(
            runs, lambda run: (run.preset, run.family, run.main_metric)
        ).items()
    )


def format_table(runs: Sequence[Run]) -> str:
    """Return a Markdown table of the best policies' main metric: the mean, and each seed's."""
    tasks = sorted({run.task for run in runs})
    rows = [["Algorithm", "Frames", *(f"`{task}`" for task in tasks)], ["---"] * (2 + len(tasks))]
    for algorithm, its_runs in group_by(runs, lambda run: run.algorithm).items():
        frames = [max(run.frames for run in its_runs if run.task == each.task) for each in its_runs]
        span = " to ".join(dict.fromkeys(f"{pick(frames):,}" for pick in (min, max)))
        rows.append([f"`{algorithm}`", span])
        for task in tasks:
            values = [r.evaluations.best[r.main_metric] for r in its_runs if r.task == task]
            by_seed = ", ".join(f"{value:.3g}" for value in values)
            rows[-1].append(f"{statistics.fmean(values):.3g} ({by_seed})" if values else "")
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments: Sequence[str] | None = None) -> None:
    """Train the grid, and either write its results or compare them with the references."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=A,B", help="values that replace those of the grid"
    )
    parser.add_argument("--folder", help="a sweep folder; only the runs that it lacks are trained")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write new reference files to this folder"
    )
    parser.add_argument(
        "--from",
        dest="finished",
        type=Path,
        action="append",
        metavar="FOLDER",
        help="read the finished runs in this folder, and train nothing; can be repeated",
    )
    parsed = parser.parse_intermixed_args(arguments)
    if parsed.finished and (parsed.overrides or parsed.folder):
        parser.error("--from trains nothing, so it takes no KEY=A,B and no --folder")
    if parsed.finished:
        runs = read_finished(parsed.finished)
    else:
        runs = train(GRID, parsed.overrides, parsed.folder)
    runs.sort(key=format_run_name)
    for name, alike in group_by(runs, format_run_name).items():
        if len(alike) > 1:
            sys.exit(f"Error: {alike[0].path} and {alike[1].path} would both be {name}. Keep one.")
    print(format_tables(runs))
    findings = [(format_run_name(run), each) for run in runs for each in run.status.findings]
    if findings:
        sys.exit("\n".join(["Error: a reference run must be healthy.", *format_findings(findings)]))
    if parsed.out is not None:
        for run in runs:
            write_text(parsed.out / f"{format_run_name(run)}.json", format_reference(run))
        return
    known = {format_run_name(run): run for run in load_reference_runs()}
    differences = {
        format_run_name(run): _describe_difference(run, known.get(format_run_name(run)))
        for run in runs
    }
    for name, difference in differences.items():
        print(f"{name}: {difference or 'the same numbers'}.")
    if any(differences.values()):
        sys.exit(1)


def _describe_difference(run: Run, reference: Run | None) -> str:
    """Say how a run differs from its reference, or return an empty string if it does not."""
    if reference is None:
        return "there is no reference"
    if extract_results(run) == extract_results(reference):
        return ""
    now = run.status.platform
    changes = [f"{k} was {v}" for k, v in reference.status.platform.items() if now.get(k) != v]
    return f"other numbers, {'where ' + ', '.join(changes) if changes else 'on the same platform'}"


if __name__ == "__main__":
    main()
