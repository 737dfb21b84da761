"""Present the result of cross-play as text, JSON and a heat map."""

from __future__ import annotations

import dataclasses
import io
import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarl.configuration.fields import PathLike
from benchmarl.formatting import format_count, format_table
from benchmarl.main_metric import spell_out
from benchmarl.reporting.estimators import CONFIDENCE, estimate_mean
from benchmarl.storage.outputs import Output

_FIGURE_FILE, _JSON_FILE = "crossplay.png", "crossplay.json"
_MAX_HEADER_NAME_LENGTH = 16


@dataclasses.dataclass
class CrossplayMatrix:
    """The returns of every pairing of two lists of policies. Printing it gives one table per group.

    Attributes:
        task: The name of the task.
        rows_play: The agents that the rows' policies control.
        columns_play: The agents that the columns' policies control.
        rows: The name of each row's policy.
        columns: The name of each column's policy.
        returns: The episode returns by group, shaped [rows, columns, episodes].
        checkpoints: The checkpoint's path, by the name of each trained run.
    """

    task: str
    rows_play: str
    columns_play: str
    rows: list[str]
    columns: list[str]
    returns: dict[str, np.ndarray]
    checkpoints: dict[str, str]

    def __str__(self) -> str:
        parts = [f"Rows play {self.rows_play}, and columns {self.columns_play}."]
        for group, returns in self.returns.items():
            header = ["", *(f"[{self._get_number(n)}] {_abbreviate(n)}" for n in self.columns)]
            table = [
                [f"[{self._get_number(name)}] {name}", *map(_format_mean, row)]
                for name, row in zip(self.rows, returns, strict=True)
            ]
            episodes = format_count(returns.shape[-1], "episode")
            title = f"Return of {group} (mean of {episodes}, {CONFIDENCE:.0%} interval):"
            lines = [title, format_table([header, *table])]
            if (means := self.compare_self_play(group)) is not None:
                lines.append(f"A run with itself: {means[0]:.2f}. With another: {means[1]:.2f}.")
            parts.append("\n".join(lines))
        # A long name that only a column has would otherwise appear nowhere.
        unnamed = [name for name in self.columns if name not in self.rows and not _abbreviate(name)]
        parts += [f"[{self._get_number(name)}] {name}" for name in unnamed]
        return "\n\n".join(parts)

    def compare_self_play(self, group: str) -> tuple[float, float] | None:
        """Compare policies that were trained together with policies from different runs.

        Args:
            group: The group whose return is compared.

        Returns:
            The mean self-play return and the mean cross-play return, or None if fewer than two
            trained runs are in both the rows and the columns.
        """
        runs = [name for name in self.checkpoints if name in self.rows and name in self.columns]
        if len(runs) < 2:
            return None
        block = np.ix_([self.rows.index(n) for n in runs], [self.columns.index(n) for n in runs])
        means, diagonal = self.returns[group].mean(-1)[block], np.eye(len(runs), dtype=bool)
        return means[diagonal].mean(), means[~diagonal].mean()

    @staticmethod
    def check_folder(folder: PathLike) -> None:
        """Raise the error that `write` would raise for a folder, before any episode is played."""
        _make_output(folder).check([_JSON_FILE])

    def write(self, folder: PathLike) -> Path:
        """Write `crossplay.json` and `crossplay.png`.

        Args:
            folder: The folder to write to. It is created if needed.

        Returns:
            The path of the figure.

        Raises:
            RecordError: Writing would replace a file of yours.
        """
        data = vars(self) | {"returns": {g: values.tolist() for g, values in self.returns.items()}}
        with rc_context({"text.parse_math": False, "text.usetex": False}):
            self._plot().savefig(png := io.BytesIO(), format="png", dpi=150, bbox_inches="tight")
        output = _make_output(folder)
        output.write({_JSON_FILE: _encode_json(data), _FIGURE_FILE: png.getvalue()})
        return output.path

    def _get_number(self, name: str) -> int:
        return list(dict.fromkeys([*self.rows, *self.columns])).index(name) + 1

    def _plot(self) -> Figure:
        width, height = 0.8 * len(self.columns) + 3.5, 0.6 * len(self.rows) + 3
        figure = Figure(figsize=(width * len(self.returns), height), layout="constrained")
        panels = figure.subplots(1, len(self.returns), squeeze=False)[0]
        for axes, (group, returns) in zip(panels, self.returns.items(), strict=True):
            mean, low, _ = estimate_mean(returns)
            image = axes.imshow(mean, cmap="viridis", aspect="auto")
            for (i, j), value in np.ndenumerate(mean):
                text = f"{value:.3g}"
                if returns.shape[-1] > 1:
                    text += f"\n±{value - low[i, j]:.2g}"
                color = "black" if image.norm(value) > 0.6 else "white"
                axes.text(j, i, text, ha="center", va="center", color=color, size=8)
            rows, columns = ([textwrap.fill(n, 24) for n in s] for s in (self.rows, self.columns))
            axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right", size=8)
            axes.set_yticks(range(len(rows)), rows, size=8)
            axes.set(title=f"Return of {group}", xlabel=self.columns_play, ylabel=self.rows_play)
        figure.suptitle(self.task)
        return figure


def format_returns_with_intervals(returns: Mapping[str, np.ndarray]) -> str:
    """Return a table of each group's mean return, from episode returns shaped [episodes]."""
    episodes = format_count(len(next(iter(returns.values()))), "episode")
    rows = [[f"  {group}", _format_mean(values)] for group, values in returns.items()]
    return f"Mean return of {episodes}, with its {CONFIDENCE:.0%} interval:\n{format_table(rows)}"


def format_metric_with_interval(metric: str, values: Sequence[float]) -> str:
    """Return a line with the mean of a metric, from its value in each episode."""
    title = f"{spell_out(metric).capitalize()} of {format_count(len(values), 'episode')}"
    return f"{title}, with its {CONFIDENCE:.0%} interval: {_format_mean(np.array(values))}"


def _format_mean(returns: np.ndarray) -> str:
    """Format the mean over episodes, with Student's t interval if there are several."""
    mean, low, high = estimate_mean(returns)
    return f"{mean:.2f} ({low:.2f} to {high:.2f})" if len(returns) > 1 else f"{mean:.2f}"


def _abbreviate(name: str) -> str:
    """Return the name for a column's header. A long name is left out, and its number remains."""
    return name if len(name) <= _MAX_HEADER_NAME_LENGTH else ""


def _encode_json(data: dict) -> bytes:
    return (json.dumps(data, ensure_ascii=False) + "\n").encode("utf-8")


def _make_output(folder: PathLike) -> Output:
    remedy = "choose another folder (--out)"
    return Output(Path(folder).expanduser(), _FIGURE_FILE, remedy, _has_our_layout)


def _has_our_layout(path: Path) -> bool:
    """Return whether a file without a recorded digest looks like an earlier cross-play's."""
    text = path.with_name(_JSON_FILE).read_bytes()
    data, fields = json.loads(text), [field.name for field in dataclasses.fields(CrossplayMatrix)]
    is_our_json = list(data) == fields and _encode_json(data) == text
    return is_our_json and (path.name == _JSON_FILE or b"Matplotlib" in path.read_bytes())
