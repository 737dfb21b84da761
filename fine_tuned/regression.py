"""Train a few presets, and fail if a return falls below its reference band.

    python -m benchmarl.fine_tuned.regression [algorithm=qmix] [seed=4]

The seed differs from those of the references, so this tests learning rather than exact numbers,
and works on any machine.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence

from benchmarl.reporting.reference import load_reference_runs
from benchmarl.reporting.sources import Run

from .remake import train

GRID = {
    "algorithm": "mappo,masac,maddpg,qmix",
    "task": "vmas/balance",
    "seed": "3",
    "preset": "tuned",
}
# How far a return may fall below the worst reference, as a fraction of what the references gained
# by learning. The range of three seeds alone would be too narrow.
MARGIN = 0.2
# The mean detects slower learning, and the last value detects a collapse.
STATISTICS = {"mean of its evaluations": statistics.fmean, "last": lambda returns: returns[-1]}


def compute_floor(references: Sequence[Run], statistic: Callable[..., float]) -> float:
    """Return the lowest acceptable value of a statistic of the evaluation returns."""
    curves = [run.evaluations.values[run.main_metric] for run in references]
    values, start = list(map(statistic, curves)), statistics.fmean(curve[0] for curve in curves)
    return min(values) - MARGIN * abs(statistics.fmean(values) - start)


def judge_run(run: Run, references: Sequence[Run]) -> tuple[bool, str]:
    """Return whether a run learned about as well as its references, and a line that says so."""
    name, returns = f"{run.algorithm} on {run.task}", run.evaluations.values[run.main_metric]
    key = run.algorithm, run.task, run.preset
    matching = [each for each in references if (each.algorithm, each.task, each.preset) == key]
    if not matching:
        return False, f"FAIL {name}: there is no reference."
    checks = [
        (label, statistic(returns), compute_floor(matching, statistic))
        for label, statistic in STATISTICS.items()
    ]
    passes = all(value >= floor for _, value, floor in checks)
    details = "; ".join(f"{label} {value:.3g}, needs {floor:.3g}" for label, value, floor in checks)
    return passes, f"{'ok  ' if passes else 'FAIL'} {name}: {details}."


def main(arguments: Sequence[str] | None = None) -> None:
    """Train the grid, print a verdict for each run, and exit with status 1 if any fails."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=A,B", help="changes to the grid")
    overrides, references = parser.parse_args(arguments).overrides, load_reference_runs()
    verdicts = [judge_run(run, references) for run in train(GRID, overrides)]
    print(*(line for _, line in verdicts), sep="\n")
    if not all(passes for passes, _ in verdicts):
        sys.exit(1)


if __name__ == "__main__":
    main()
