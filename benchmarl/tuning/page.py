"""Show a study's result: as a few lines of text, and as one HTML file with no scripts."""

from __future__ import annotations

import base64
import dataclasses
import functools
import io
import statistics
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np

import benchmarl
from benchmarl.formatting import format_count, format_table
from benchmarl.main_metric import describe_cost, format_cost, spell_out
from benchmarl.reporting.page import load_template
from benchmarl.tuning.record import StudyRecord, Trial
from benchmarl.tuning.sampling import estimate_importances
from benchmarl.tuning.search import N_PARTS, Schedule, describe_parts
from benchmarl.tuning.space import Choice, Interval, Space, format_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PAGE = "study.html"
_RUNG_COLORS, _WINNER_COLOR = ("#b5b5bd", "#56b4e9", "#0072b2"), "#d55e00"
# A value is at an end of its range if it is within this fraction of the range from it.
_EDGE = 0.05


@dataclasses.dataclass
class StudyView:
    """A study that has ended, with what is needed to describe it.

    Attributes:
        tasks: The label of each task.
        metrics: The main metric of each task.
        preset: The text of `preset.yaml`.
        findings: What the health checks have found in the winner's runs.
    """

    record: StudyRecord
    space: Space
    schedule: Schedule
    algorithm: str
    tasks: Sequence[str]
    metrics: Sequence[str]
    preset: str
    findings: Sequence[str]

    @functools.cached_property
    def winner(self) -> Trial:
        return self.record.find_winner()

    @functools.cached_property
    def importances(self) -> dict[str, float]:
        return estimate_importances(self.space, self.record)

    @property
    def settings(self) -> list[str]:
        """The searched settings, the most important first."""
        return sorted(self.space, key=lambda key: -self.importances.get(key, 0))

    @property
    def score_name(self) -> str:
        return spell_out(self.metrics[0]) if len(self.tasks) == 1 else "normalized score"

    @property
    def verdict(self) -> str:
        """How the winner compares with the untuned settings, and what both cost."""
        winner, start = self.winner, self.record.trials[0]
        if (budget := self.record.cost_budget) is None:
            return self._compare_scores()
        trials = {"The winner has": winner}
        if start is not winner and start.costs:
            trials["The starting settings have"] = start
        texts = [self._compare_scores(), "Trials are ranked first by their excess over the budget."]
        for subject, trial in trials.items():
            for task, costs in zip(self.tasks, trial.latest_costs, strict=True):
                where = f", on {task}" if len(self.tasks) > 1 else ""
                texts.append(f"{subject} {describe_cost(statistics.fmean(costs), budget)}{where}.")
        return " ".join(texts)

    def format_costs(self, trial: Trial) -> str:
        """Return a trial's latest mean cost on each task."""
        budget = self.record.cost_budget
        return ", ".join(format_cost(statistics.fmean(row), budget) for row in trial.latest_costs)

    def _compare_scores(self) -> str:
        """Compare the winner with the untuned settings, on the seeds that both had."""
        winner, start = self.winner, self.record.trials[0]
        seeds = format_count(len(winner.latest_scores[0]), "tuning seed")
        score = f"{self.score_name} of {self.format_score(winner.latest_scores)} on {seeds}"
        if winner is start:
            return f"No trial beat the settings that the study started from, with a {score}."
        won = f"Trial {winner.number} won, with a {score}."
        if start.state == "failed":
            return f"{won} The starting settings failed."
        shared = min(len(trial.latest_scores[0]) for trial in (winner, start))
        own, before = (
            self.format_score([row[:shared] for row in trial.latest_scores])
            for trial in (winner, start)
        )
        if shared == len(winner.latest_scores[0]):
            return f"{won} The starting settings had {before}."
        both = format_count(shared, "seed")
        return (
            f"{won} On the {both} that both had, it had {own} and the starting settings {before}."
        )

    def format_score(self, scores: list[list[float]]) -> str:
        return f"{self.record.combine(scores):.4g}"

    def list_doubts(self) -> list[str]:
        """Return the reasons for which another study might do better, or this one mislead."""
        doubts = [*self.record.notes, *self.findings]
        if failed := [trial for trial in self.record.trials if trial.state == "failed"]:
            first = f"Trial {failed[0].number}: {failed[0].error}"
            doubts.append(f"{format_count(len(failed), 'trial')} failed. {first}")
        finals = {self.record.combine(t.scores[-1]) for t in self.record.trials if t.scores}
        if len(finals) == 1:
            return [*doubts, "All trials scored the same. The budget may be too small to learn in."]
        for key, kind in self.space.items():
            value = self.winner.settings[key]
            matters = self.importances.get(key, 0) >= 1 / len(self.space)
            if matters and isinstance(kind, Interval) and value in kind:
                scale = np.log if kind.is_log else np.asarray
                low, middle, high = scale([kind.low, value, kind.high])
                if min(middle - low, high - middle) < _EDGE * (high - low):
                    doubts.append(f"The winner's {key} is at an end of its range, {kind}.")
        return doubts

    def summarize(self) -> str:
        """Return the text that a study prints at its end."""
        rows = [["Setting", "Start", "Winner", "Importance"]]
        rows += [[key, *self.format_values(key), self.format_share(key)] for key in self.settings]
        effort = f"{format_count(len(self.record.trials), 'trial')}, {self.record.frames:,} frames."
        doubts = [f"Note: {text}" for text in self.list_doubts() if text not in self.record.notes]
        return "\n".join([f"{effort} {self.verdict}", "", format_table(rows), "", *doubts])

    def format_values(self, key: str) -> list[str]:
        """Return a setting's value at the start, and in the winner."""
        return [format_value(trial.settings[key]) for trial in (self.record.trials[0], self.winner)]

    def format_share(self, key: str) -> str:
        return f"{self.importances[key]:.0%}" if key in self.importances else "unknown"

    def render_page(self) -> str:
        """Fill the template `page.html`. Figures are embedded as data URLs."""
        return load_template("benchmarl.tuning").render(
            view=self,
            record=self.record,
            style=resources.files("benchmarl.reporting").joinpath("page.css").read_text("utf-8"),
            finalists=self.record.list_finalists(),
            figures={key: self._draw(key) for key in self.settings},
            rungs=[describe_parts(parts) for parts in self.schedule.parts],
            version=benchmarl.__version__,
            format_value=format_value,
            spell_out=spell_out,
            mean=statistics.fmean,
        )

    def _draw(self, key: str) -> str:
        """Return a data URL of each trial's last score against one setting."""
        import matplotlib
        from matplotlib.figure import Figure

        # A user's names and values are not formulas, and an unchanged study keeps its bytes.
        with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "benchmarl"}):
            figure = Figure(figsize=(4.6, 3.4), layout="constrained")
            self._plot(figure.subplots(), key)
            figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=8)
            figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"

    def _plot(self, axes: Axes, key: str) -> None:
        kind = self.space[key]
        trials = [trial for trial in self.record.trials if trial.settings[key] in kind]

        def place(trial: Trial) -> float:
            if isinstance(kind, Choice):  # Spread out, so that equal values can be counted.
                return kind.values.index(trial.settings[key]) + (trial.number % 7 - 3) / 25
            return trial.settings[key]

        def scatter(members: list[Trial], label: str, **style: Any) -> None:
            if members:
                scores = [self.record.combine(trial.scores[-1]) for trial in members]
                axes.scatter(list(map(place, members)), scores, label=label, **style)

        scored = [trial for trial in trials if trial.state != "failed"]
        colors = _RUNG_COLORS[-self.schedule.rungs :]
        for rung, (parts, color) in enumerate(zip(self.schedule.parts, colors, strict=True)):
            label = "finished" if parts == N_PARTS else f"stopped at 1/{N_PARTS // parts}"
            scatter([t for t in scored if len(t.scores) == rung + 1], label, color=color)
        ring = {"s": 160, "facecolors": "none", "edgecolors": _WINNER_COLOR, "linewidths": 2}
        scatter([trial for trial in scored if trial is self.winner], "winner", **ring)
        if failed := [place(trial) for trial in trials if trial.state == "failed"]:
            bottom: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(failed, [0] * len(failed), "kx", label="failed", **bottom)
        if isinstance(kind, Choice):
            axes.set_xticks(range(len(kind.values)), list(map(format_value, kind.values)))
        elif kind.is_log:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("{x:g}" if kind.high < 10 * kind.low else "")
        axes.set(xlabel=key, ylabel=self.score_name)
        axes.spines[["top", "right"]].set_visible(False)
