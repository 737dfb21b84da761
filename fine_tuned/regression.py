"""Train a few presets, and fail if a return falls below its reference band.

    python -m benchmarl.fine_tuned.regression [algorithm=qmix] [seed=4]

Its seed is not among the references', so it judges learning and not bits, on any machine.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence

from benchmarl.reporting.reference import reference_runs
from benchmarl.reporting.sources import Run

from .remake import train

GRID = {
    "algorithm": "mappo,masac,qmix",
    "task": "vmas/balance",
    "seed": "3",
    "preset": "tuned",
}
# Of what the references gained by learning. The range of three seeds alone would be too narrow.
MARGIN = 0.25


def floor_of(references: Sequence[Run]) -> float:
    best = [run.evaluations.best["return"] for run in references]
    start = statistics.fmean(run.evaluations.values["return"][0] for run in references)
    return min(best) - MARGIN * abs(statistics.fmean(best) - start)


def verdict(run: Run, references: Sequence[Run]) -> tuple[bool, str]:
    """Whether it passes, and a line that says so."""
    name, value = f"{run.algorithm} on {run.task}", run.evaluations.best["return"]
    own = [each for each in references if (each.algorithm, each.task) == (run.algorithm, run.task)]
    if not own:
        return False, f"FAIL {name}: there is no reference."
    passes = value >= (floor := floor_of(own))
    return passes, f"{'ok  ' if passes else 'FAIL'} {name}: {value:.3g}, and needs {floor:.3g}."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=A,B")
    overrides, references = parser.parse_args(arguments).overrides, reference_runs()
    # A folder that was kept would have runs of older code, which a sweep takes as finished.
    with tempfile.TemporaryDirectory() as folder:
        verdicts = [verdict(run, references) for run in train(GRID, overrides, folder)]
    print(*(line for _, line in verdicts), sep="\n")
    if not all(passes for passes, _ in verdicts):
        sys.exit(1)


if __name__ == "__main__":
    main()
