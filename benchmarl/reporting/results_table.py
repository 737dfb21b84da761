"""Build the table of tasks by methods, in which the best results are bold, as LaTeX and as CSV."""

from __future__ import annotations

import dataclasses
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarl.formatting import format_count
from benchmarl.main_metric import EPISODE_COST, spell_out
from benchmarl.reporting import tables, welch
from benchmarl.reporting.analysis import SIGNIFICANCE, Analysis
from benchmarl.reporting.estimators import Estimate, estimate_mean
from benchmarl.reporting.sources import SHORT_RUN_FRACTION

FLOAT, TABULAR, CSV = "results_table.tex", "results_tabular.tex", "results_table.csv"
CSV_COLUMNS = "task", "metric", "statistic"
BETTER, WORSE, LOST, OVER_BUDGET = "↑", "↓", "†", "‡"
_CHARACTER_WIDTH = 4.4 / 72  # In inches, on average, in a table of 9 points.
_HEADER_WIDTH = 14  # In characters. Longer names are broken between words.


class Cell(NamedTuple):
    """The result of one method on one task.

    Attributes:
        estimate: The mean score over seeds, with its 95% confidence interval.
        n_seeds: The number of seeds.
        is_bold: Whether the mean is the best, or was tested and is not significantly worse.
        p_against_best: The corrected p-value against the best method, or NaN if there is no test.
        p_against_baseline: The same against the baseline.
        n_lost: The number of further seeds that failed, or have no score for another reason.
        arrow: An arrow if the method is significantly better or worse than the baseline.
        is_over_budget: Whether the method's mean cost exceeds its budget. It is then never bold.
    """

    estimate: Estimate
    n_seeds: int
    is_bold: bool = False
    p_against_best: float = math.nan
    p_against_baseline: float = math.nan
    n_lost: int = 0
    arrow: str = ""
    is_over_budget: bool = False

    @property
    def mark(self) -> str:
        """The arrow, a dagger if seeds were lost, and a double one if over the cost budget."""
        return self.arrow + LOST * bool(self.n_lost) + OVER_BUDGET * self.is_over_budget


@dataclasses.dataclass
class Row:
    """One task of the table, or one group of a task whose groups earn different returns.

    Attributes:
        task: The task's name.
        metric: The metric of the scores.
        label: The text in the first column.
        cells: The results of the methods that ran on the task.
    """

    task: str
    metric: str
    label: str
    cells: dict[str, Cell]

    def format_cell(self, method: str) -> tuple[str, str]:
        """Return a mean and the half-width of its interval, which is empty with one seed."""
        value, _, high = self.cells[method].estimate
        decimals = self._choose_decimals()
        return f"{value:z.{decimals}f}", f"{high - value:.{decimals}f}" if high >= value else ""

    def _choose_decimals(self) -> int:
        """Show about three digits, or more if a bold mean would look like a plain one."""
        largest = max(abs(cell.estimate.value) for cell in self.cells.values())
        usual = 0 if largest >= 1000 else 1 if largest >= 10 else tables.choose_decimals(largest)
        for decimals in range(usual, usual + 4):
            cells = (cell for cell in self.cells.values() if not cell.is_over_budget)
            shown = {(round(cell.estimate.value, decimals), cell.is_bold) for cell in cells}
            if len(shown) == len(dict(shown)):
                break
        return decimals


@dataclasses.dataclass
class ResultsTable:
    """The scores of every method on every task.

    Attributes:
        methods: The columns, in their order.
        rows: The tasks, in their order.
        caption: What the numbers, the bold type and the marks mean.
    """

    methods: list[str]
    rows: list[Row]
    caption: str

    def get_bold(self, task: str) -> list[str]:
        """Return the best method on a task, and those that cannot be told from it."""
        rows = (row for row in self.rows if row.task == task)
        return [method for row in rows for method, cell in row.cells.items() if cell.is_bold]


def build_results_table(analysis: Analysis, lost: Mapping[tuple[str, str], int]) -> ResultsTable:
    """Score and test the methods on each task. `lost` counts lost seeds by method and task."""
    rows = []
    for task in analysis.tasks:
        for metric in analysis.list_scored_metrics(task):
            is_plain = metric == analysis.metric
            label = task if is_plain else f"{task} ({spell_out(metric)})"
            cells = {
                method: cell._replace(
                    n_lost=lost[method, task], is_over_budget=analysis.exceeds_budget(method, task)
                )
                for method, cell in _compute_cells(analysis, task, metric).items()
            }
            rows.append(Row(task, metric, label, cells))
    rows = [row for row in rows if row.cells]
    return ResultsTable(analysis.methods, rows, " ".join(_write_caption(analysis, rows)))


def _compute_cells(analysis: Analysis, task: str, metric: str) -> dict[str, Cell]:
    methods = (method for method in analysis.methods if (method, task) in analysis.cells)
    scores = {method: analysis.get_scores(method, task, metric) for method in methods}
    cells = {
        method: Cell(Estimate(*map(float, estimate_mean(seeds))), len(seeds))
        for method, seeds in scores.items()
        if math.isfinite(seeds.mean())
    }
    # A group's return depends on its opponents as much as on itself, so none of those is the best.
    if metric != analysis.task_metrics[task] or len(cells) < 2:
        return cells
    sign = -1 if analysis.options.lower_is_better else 1
    means = {method: sign * cell.estimate.value for method, cell in cells.items()}
    p_values = welch.compare_all_pairs({method: scores[method] for method in cells})
    eligible = {m: mean for m, mean in means.items() if not analysis.exceeds_budget(m, task)}
    leaders = [m for m, mean in eligible.items() if welch.is_tie(mean, max(eligible.values()))]
    baseline = analysis.arrangement.baseline or ""
    for method, cell in cells.items():
        # Among tied leaders, the order of the columns must not decide.
        tests = (p_values.get(frozenset((method, leader))) for leader in leaders)
        against_best = min((p for p in tests if p is not None), default=math.nan)
        against_baseline = p_values.get(frozenset((method, baseline)), math.nan)
        arrow = ""
        if against_baseline < SIGNIFICANCE:
            arrow = BETTER if means[method] > means[baseline] else WORSE
            if (method if arrow == BETTER else baseline) not in eligible:
                arrow = ""  # A score that exceeds the budget is better than no other.
        # Without a test the p-value is NaN. Having too few seeds must not earn bold type.
        is_bold = method in leaders or (method in eligible and against_best >= SIGNIFICANCE)
        cells[method] = Cell(*cell[:2], is_bold, against_best, against_baseline, arrow=arrow)
    return cells


def _write_caption(analysis: Analysis, rows: Sequence[Row]) -> Iterator[str]:
    cells = [cell for row in rows for cell in row.cells.values()]
    counts = sorted({cell.n_seeds for cell in cells}) or [0]
    seeds = format_count(counts[-1], "seed")
    if len(counts) > 1:
        seeds = f"{counts[0]} to {seeds}"
    what = f"{spell_out(analysis.metric)} of each run's {analysis.scored_policy}"
    direction = "lower" if analysis.options.lower_is_better else "higher"
    spread = f"mean ± 95% confidence interval over {seeds}" if counts[-1] > 1 else seeds
    yield f"{what[0].upper()}{what[1:]} ({spread}; {direction} is better)."
    if any(cell.is_bold for cell in cells):
        yield (
            "Bold marks the best mean on each task, and all that are not significantly worse "
            f"(two-sided Welch's t-test at the {SIGNIFICANCE:.0%} level, with Holm's correction "
            "over the task's pairs of methods)."
        )
        if counts[0] < welch.MIN_SEEDS:
            yield (
                f"No test is made with a result of fewer than {welch.MIN_SEEDS} seeds, and without "
                "a test only the best mean is bold."
            )
        if any(_count_constant_cells(analysis, row) > 1 for row in rows):
            yield "Two results without variance are tested as outcomes of one coin instead."
        if (baseline := analysis.arrangement.baseline) in analysis.methods:
            if any(cell.arrow for cell in cells):
                yield f"{BETTER} / {WORSE}: significantly better / worse than {baseline}."
            elif not any(cell.p_against_baseline < SIGNIFICANCE for cell in cells):
                yield f"No result differs significantly from {baseline}."
    if any(cell.n_lost for cell in cells):
        yield (
            f"{LOST}: seeds that failed or did not finish are left out, which may favor the method."
        )
    if any(cell.is_over_budget for cell in cells):
        yield (
            f"{OVER_BUDGET}: the mean cost exceeds the method's budget, so its result does not "
            "count as the best, or as better than another."
        )
    if any(_has_unequal_training(analysis, row) for row in rows):
        yield "The methods were trained for different numbers of frames."
    others = {row.metric for row in rows if row.metric != analysis.task_metrics[row.task]}
    if others - {EPISODE_COST}:
        yield "The returns of single groups are not compared."
    if EPISODE_COST in others:
        yield "A lower cost is better. Costs are not compared."


def _count_constant_cells(analysis: Analysis, row: Row) -> int:
    scores = (analysis.get_scores(method, row.task, row.metric) for method in row.cells)
    return sum(len(seeds) >= welch.MIN_SEEDS and welch.is_constant(seeds) for seeds in scores)


def _has_unequal_training(analysis: Analysis, row: Row) -> bool:
    frames = [max(run.frames for run in analysis.cells[method, row.task]) for method in row.cells]
    return min(frames) < SHORT_RUN_FRACTION * max(frames)


def format_results_csv(table: ResultsTable) -> str:
    """Return one column for each method, and one line for each task and statistic."""
    statistics = ["mean", "low", "high", "seeds", "bold"]
    statistics += ["p_against_best", "p_against_baseline", "lost_seeds"]
    has_violations = any(cell.is_over_budget for row in table.rows for cell in row.cells.values())
    statistics += ["over_budget"] * has_violations
    lines: list[Sequence[object]] = [(*CSV_COLUMNS, *table.methods)]
    for row in table.rows:
        values = {m: (*c.estimate, *c[1:6], c.is_over_budget) for m, c in row.cells.items()}
        for i, statistic in enumerate(statistics):
            entries = (values[method][i] if method in values else "" for method in table.methods)
            lines.append((row.task, row.metric, statistic, *entries))
    return tables.format_csv(lines)


def format_results_latex(
    table: ResultsTable, remarks: Sequence[str], column_width: float
) -> dict[str, str]:
    """Return the table as a float with its caption, and as a bare `tabular`, by file name.

    A table that is wider than `column_width` inches gets a row for each method if it then fits.
    Otherwise it spans both columns of the page.
    """
    labels = [row.label for row in table.rows]
    texts = [[_format_latex_cell(row, method) for method in table.methods] for row in table.rows]
    tabular, width = _format_tabular("Task", table.methods, labels, texts)
    if width > column_width and texts:
        turned = _format_tabular("Method", labels, table.methods, list(zip(*texts, strict=True)))
        tabular, width = turned if turned[1] <= column_width else (tabular, width)
    environment = "table*" if width > column_width else "table"
    lines = [
        rf"\begin{{{environment}}}[t]",
        r"\centering",
        rf"\caption{{{tables.escape_latex(table.caption)}}}",
        r"\label{tab:results}",
        r"\medskip\small\setlength{\tabcolsep}{4pt}",
        r"\providecommand{\resizebox}[3]{#3}% With graphicx, a table that is too wide shrinks.",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        f"{tabular.rstrip()}}}",
        rf"\end{{{environment}}}",
    ]
    return {
        FLOAT: tables.format_latex_file(remarks, "\n".join(lines) + "\n"),
        TABULAR: tables.format_latex_file([table.caption, *remarks], tabular),
    }


def _format_tabular(
    corner: str,
    headers: Sequence[str],
    labels: Sequence[str],
    cells: Sequence[Sequence[tuple[str, int]]],
) -> tuple[str, float]:
    """Return a `tabular` and about its width in inches, from each cell's LaTeX and its length."""
    wrapped = [
        textwrap.wrap(header, _HEADER_WIDTH, break_long_words=False, break_on_hyphens=False)
        for header in headers
    ]
    body = [
        [tables.escape_latex(label), *(text for text, _ in row)]
        for label, row in zip(labels, cells, strict=True)
    ]
    lengths = [max(map(len, [corner, *labels]))]
    for i, lines in enumerate(wrapped):
        lengths.append(max([0, *map(len, lines), *(row[i][1] for row in cells)]))
    # The means and their intervals have a column each, so that they line up.
    header = [corner, *(rf"\multicolumn{{2}}{{c}}{{{_stack(lines)}}}" for lines in wrapped)]
    tabular = tables.format_booktabs(header, body, "l" + r"r@{\,}l" * len(headers))
    return tabular, sum(length + 2 for length in lengths) * _CHARACTER_WIDTH


def _format_latex_cell(row: Row, method: str) -> tuple[str, int]:
    """Return a cell's LaTeX, and the number of characters that it prints."""
    if method not in row.cells:
        return r"\multicolumn{2}{c}{--}", 1
    cell, (mean, half_width) = row.cells[method], row.format_cell(method)
    bold, spread = r"\boldmath" * cell.is_bold, rf"$\pm{half_width}$" if half_width else ""
    text = rf"{bold}${mean}$ & \scriptsize{spread}{tables.escape_latex(cell.mark)}"
    return text, len(f"{mean}±{half_width}{cell.mark}")


def _stack(lines: Sequence[str]) -> str:
    text = r"\\".join(map(tables.escape_latex, lines))
    return text if len(lines) < 2 else rf"\begin{{tabular}}[b]{{@{{}}c@{{}}}}{text}\end{{tabular}}"
