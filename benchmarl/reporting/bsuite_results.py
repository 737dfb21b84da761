"""The part of a report on bsuite runs: scores by experiment and capability, and the radar plot."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarl.errors import RecordError
from benchmarl.formatting import format_count, format_table
from benchmarl.reporting import figures, tables
from benchmarl.reporting.bsuite_scores import Log, list_experiments, score_experiment
from benchmarl.reporting.exports import Drawing
from benchmarl.reporting.folder import FIGURES
from benchmarl.reporting.grouping import group_by
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Run
from benchmarl.storage import bsuite_logs

CSV = "bsuite.csv"
EXPLANATION = (
    "bsuite scores run from 0 to 1, and come from the episodes of training. * marks an incomplete "
    "score, which cannot be compared with published ones. Its brackets count an experiment's "
    "finished runs, or a capability's complete experiments."
)


class Score(NamedTuple):
    """A method's score on an experiment, or on a capability.

    Attributes:
        value: The score, or None if no run has finished.
        done: For an experiment, the runs that had their whole budget. For a capability, its
            complete experiments.
        needed: How many a complete score takes: one run for each setting and seed, or all of the
            capability's experiments.
        seeds: The number of seeds that an experiment's score is the mean of.
    """

    value: float | None
    done: int
    needed: int
    seeds: int | None = None

    @property
    def is_complete(self) -> bool:
        """Whether nothing is missing from the score."""
        return self.done == self.needed

    def __str__(self) -> str:
        value = "none" if self.value is None else f"{self.value:.2f}"
        return value if self.is_complete else f"{value}* ({self.done} of {self.needed})"


@dataclasses.dataclass
class BsuiteResults:
    """bsuite's scores. Printing them gives the two tables.

    Attributes:
        experiments: The scores by method, and then by experiment. Each method has all of them.
        capabilities: The means of the experiments' scores, by method and then by capability.
    """

    experiments: dict[str, dict[str, Score]]
    capabilities: dict[str, dict[str, Score]]

    @classmethod
    def from_experiments(cls, experiments: dict[str, dict[str, Score]]) -> BsuiteResults:
        """Add the capabilities to the scores by method and experiment."""
        return cls(experiments, {m: _score_capabilities(each) for m, each in experiments.items()})

    def tabulate(self) -> list[list[list[str]]]:
        """Return a table of the capabilities and one of the experiments, each with a header."""
        result = []
        for title, scores in (("Capability", self.capabilities), ("Experiment", self.experiments)):
            rows = [[title, *scores]]
            for name in next(iter(scores.values())):
                cells = [each[name] for each in scores.values()]
                if any(cell.value is not None for cell in cells):
                    rows.append([name, *map(str, cells)])
            result.append(rows)
        return result

    def format_csv(self) -> str:
        """Return `bsuite.csv`, which also lists the experiments that were not run."""
        rows: list[Sequence[object]] = ["entry kind name score complete done needed seeds".split()]  # noqa: SIM905
        for kind, scores in (("capability", self.capabilities), ("experiment", self.experiments)):
            for method, by_name in scores.items():
                for name, score in by_name.items():
                    value = "" if score.value is None else score.value
                    counts = score.done, score.needed, score.seeds or ""
                    rows.append((method, kind, name, value, score.is_complete, *counts))
        return tables.format_csv(rows)

    def draw_radar(self, styles: Mapping[str, figures.Style], size: figures.Size) -> Drawing:
        """Return the radar plot of the capabilities."""
        points = {
            method: {name.replace("_", " "): (s.value, s.is_complete) for name, s in scores.items()}
            for method, scores in self.capabilities.items()
        }
        caption = "bsuite scores by capability. A hollow marker is an incomplete score."
        files = figures.encode(figures.plot_radar(points, styles, size))
        return Drawing("bsuite_radar", caption, None, files, size.width)

    def __str__(self) -> str:
        return "\n".join([EXPLANATION, *map(format_table, self.tabulate())])


class BsuiteSection(NamedTuple):
    """What a report's page and folder get from its bsuite runs."""

    results: BsuiteResults
    radar: Drawing
    explanation: str = EXPLANATION

    def list_files(self) -> dict[str, bytes]:
        """Return the content of the table's and the figure's files, by path."""
        name = f"{FIGURES}/{self.radar.name}"
        pictures = {f"{name}.{suffix}": content for suffix, content in self.radar.files.items()}
        return pictures | {CSV: self.results.format_csv().encode("utf-8")}


def score_runs(
    runs: Sequence[Run], methods: Sequence[str], warnings: ReportWarnings
) -> BsuiteResults:
    """Score labeled bsuite runs, and warn of all that is missing. `methods` gives their order."""
    cells = group_by(runs, lambda run: (run.method, run.task.partition("/")[2]))
    scores = {
        method: {
            name: _score_cell(name, cells.get((method, name), []), warnings)
            for name in list_experiments()
        }
        for method in methods
    }
    for method, by_name in scores.items():
        if partial := [n for n, s in by_name.items() if s.seeds and not s.is_complete]:
            text = "some settings have no finished run, so the score covers only the others"
            warnings.add_about("Incomplete", f"{method} on bsuite's {', '.join(partial)}", text)
        if absent := [name for name, score in by_name.items() if not score.seeds]:
            count = format_count(len(absent), "experiment")
            text = f"no run has finished on {count} of bsuite: {', '.join(absent)}"
            warnings.add_about("Incomplete", method, text)
    return BsuiteResults.from_experiments(scores)


def _score_cell(name: str, runs: Sequence[Run], warnings: ReportWarnings) -> Score:
    """Score each seed's finished runs of one method on one experiment, and average the seeds."""
    seeds, values, done = group_by(runs, lambda run: run.seed), [], 0
    for members in seeds.values():
        logs: dict[int, Log] = {}
        for run in members:
            index = (run.settings or {}).get("task.setting") or 0
            if (log := _read_finished_log(name, index, run, warnings)) is None:
                continue
            if logs.setdefault(index, log) is not log:
                text = "another run has the same settings and seed, and only that one is scored"
                warnings.add_about("Duplicate", str(run.path.parent), text)
        if logs:
            values.append(score_experiment(name, [logs[index] for index in sorted(logs)]))
            done += len(logs)
    needed = len(list_experiments()[name].settings) * max(len(seeds), 1)
    return Score(statistics.fmean(values) if values else None, done, needed, len(values))


def _read_finished_log(name: str, index: int, run: Run, warnings: ReportWarnings) -> Log | None:
    """Return a run's log, if it has exactly the budget's episodes and can be scored."""
    experiment, path = (
        list_experiments()[name],
        bsuite_logs.find_log(run.path.parent, f"{name}/{index}"),
    )
    if run.state == "failed":
        warnings.add_for_seeds(
            "Failed", f"{run.method} on {run.task_variant}", [run.seed], str(run.status.error)
        )
    try:
        log = Log(experiment.settings[index], bsuite_logs.read_log(path))
        if not log.rows or log.rows[-1]["episode"] != experiment.episodes:
            return None
        score_experiment(name, [log])
    except RecordError as error:
        warnings.add("Not read", str(error))
        return None
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        warnings.add("Not read", f"{path} does not fit its experiment ({error!r}).")
        return None
    return log


def _score_capabilities(scores: Mapping[str, Score]) -> dict[str, Score]:
    members = collections.defaultdict(list)
    for name, experiment in list_experiments().items():
        for capability in experiment.capabilities:
            members[capability].append(scores[name])
    result = {}
    for capability, each in sorted(members.items()):
        values = [score.value for score in each if score.value is not None]
        done = sum(score.is_complete for score in each)
        result[capability] = Score(statistics.fmean(values) if values else None, done, len(each))
    return result
