"""BenchMARL's names for reading and plotting marl-eval's JSON, on our own statistics.

`benchmarl.reporting.write_report` does all of this in one call, and checks the runs.
"""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure

from benchmarl.errors import RecordError
from benchmarl.options import PathLike
from benchmarl.reporting import estimates, figures, marl_eval, matrices, tables
from benchmarl.reporting.analysis import THRESHOLDS
from benchmarl.reporting.curves import Curve, mean_curve
from benchmarl.reporting.sources import folders_below
from benchmarl.storage.files import write_text

Data = dict[str, Any]
Names = Mapping[str, str] | None
_RETURN = ("return",)


def get_raw_dict_from_multirun_folder(multirun_folder: PathLike) -> Data:
    """All results below the folder, merged."""
    if not Path(multirun_folder).is_dir():
        raise RecordError(f"{multirun_folder} is not a folder.")
    return load_and_merge_json_dicts(
        folder / name
        for folder, files in folders_below(Path(multirun_folder))
        for name in files
        if name.lower().endswith(".json") and "wandb" not in name
    )


def load_and_merge_json_dicts(
    json_input_files: Iterable[PathLike], json_output_file: PathLike | None = None
) -> Data:
    """A deep merge in which later files win. A run that stands in two is warned of."""
    merged: Data = {}
    seen: set[tuple[str, ...]] = set()
    for path in map(Path, json_input_files):
        if not isinstance(data := marl_eval.read_json(path), dict):
            warnings.warn(f"{path} holds no results, and is skipped.", stacklevel=2)
            continue
        runs = {names for names, node in marl_eval.branches(data) if marl_eval.is_run(node)}
        for names in sorted(runs & seen):
            warnings.warn(f"{path} overwrites an earlier {'/'.join(names)}.", stacklevel=2)
        seen |= runs
        _merge(merged, data)
    if json_output_file is not None:
        write_text(Path(json_output_file), json.dumps(merged, indent=2) + "\n")
    return merged


def _merge(into: Data, other: Data) -> None:
    for name, value in other.items():
        if isinstance(value, dict) and isinstance(into.get(name), dict):
            _merge(into[name], value)
        else:
            into[name] = value


class Plotting:
    """`legend_map` renames algorithms. Figures are pyplot's, so `pyplot.show()` shows them."""

    METRICS_TO_NORMALIZE: ClassVar[list[str]] = ["return"]
    METRIC_TO_PLOT = "return"

    @staticmethod
    def process_data(raw_data: Data, metrics_to_normalize: Sequence[str] = _RETURN) -> Data:
        return matrices.processed(raw_data, metrics_to_normalize)

    @staticmethod
    def create_matrices(
        processed_data: Data, env_name: str, metrics_to_normalize: Sequence[str] = _RETURN
    ) -> tuple[Data, Data]:
        """By metric and algorithm: arrays shaped [runs, tasks], and [runs, tasks, evaluations]."""
        return matrices.of_environment(processed_data, env_name, metrics_to_normalize)

    @staticmethod
    def performance_profile_figure(
        environment_comparison_matrix: Data,
        metric_name: str = "return",
        metrics_to_normalize: Sequence[str] = _RETURN,
        legend_map: Names = None,
    ) -> Figure:
        key = matrices.key_of(metric_name, metrics_to_normalize)
        scores = _scores(environment_comparison_matrix, key)
        values = np.concatenate([task for own in scores.values() for task in own])
        steps = THRESHOLDS if "norm_" in key else np.linspace(values.min(), values.max(), 101)
        above = functools.partial(estimates.profile, thresholds=steps)
        curves = {name: Curve(steps, estimates.bootstrap(above, s)) for name, s in scores.items()}
        return _curves(curves, legend_map, _title(key), "Share of runs above it")

    @staticmethod
    def aggregate_scores(
        environment_comparison_matrix: Data,
        metric_name: str = "return",
        metrics_to_normalize: Sequence[str] = _RETURN,
        save_tabular_as_latex: bool = True,
        rounding_decimals: int = 2,
        tabular_results_file_path: PathLike = "./aggregated_score",
        legend_map: Names = None,
    ) -> tuple[Figure, Data, Data]:
        """The figure, and by algorithm and statistic the values and their intervals."""
        key = matrices.key_of(metric_name, metrics_to_normalize)
        scores = _scores(environment_comparison_matrix, key)
        styles, names = _styles(scores, legend_map), _names(scores, legend_map)
        statistics = {
            "Median": estimates.median,
            "IQM": estimates.iqm,
            "Mean": estimates.mean,
            "Optimality Gap": estimates.optimality_gap,
        }
        found = {
            names[name]: {title: estimates.bootstrap(f, own) for title, f in statistics.items()}
            for name, own in scores.items()
        }
        stem, header = f"{tabular_results_file_path}_{metric_name}", ["Algorithm", *statistics]
        rows = [
            [name, *(" ".join(tables.in_words(e, rounding_decimals)).strip() for e in own.values())]
            for name, own in found.items()
        ]
        write_text(Path(f"{stem}.csv"), tables.as_csv([header, *rows]))
        if save_tabular_as_latex:
            write_text(Path(f"{stem}_latex.txt"), tables.as_latex(header, rows))
        panels = {title: {name: own[title] for name, own in found.items()} for title in statistics}
        return (
            _shown(figures.interval_figure(panels, styles, _title(key))),
            {name: {t: float(e.value) for t, e in own.items()} for name, own in found.items()},
            {name: {t: np.array(e[1:]) for t, e in own.items()} for name, own in found.items()},
        )

    @staticmethod
    def probability_of_improvement(
        environment_comparison_matrix: Data,
        algorithms_to_compare: Sequence[Sequence[str]],
        metric_name: str = "return",
        metrics_to_normalize: Sequence[str] = _RETURN,
        legend_map: Names = None,
    ) -> Figure:
        key = matrices.key_of(metric_name, metrics_to_normalize)
        scores = _scores(environment_comparison_matrix, key)
        styles, names = _styles(scores, legend_map), _names(scores, legend_map)
        rows, row_styles = {}, {}
        for a, b in ([name.lower() for name in pair] for pair in algorithms_to_compare):
            pair = [matrices.find(scores, name, "algorithm") for name in (a, b)]
            rows[row := f"{names[a]} over {names[b]}"] = estimates.bootstrap(
                estimates.improvement, *pair
            )
            row_styles[row] = styles[names[a]]
        label = "Probability of improvement"
        return _shown(figures.interval_figure({"": rows}, row_styles, label, reference=0.5))

    @staticmethod
    def environemnt_sample_efficiency_curves(
        sample_effeciency_matrix: Data,
        metric_name: str = "return",
        metrics_to_normalize: Sequence[str] = _RETURN,
        legend_map: Names = None,
        xlabel: str = "Frames",
    ) -> tuple[Figure, Data, Data]:
        """The figure, and by algorithm the IQM at each evaluation and its intervals."""
        key = matrices.key_of(metric_name, metrics_to_normalize)
        frames = np.array(sample_effeciency_matrix["extra"]["step_counts"])
        curves = {
            name: Curve(frames, estimates.bootstrap(estimates.iqm, scores))
            for name, scores in _scores(sample_effeciency_matrix, key).items()
        }
        names = _names(curves, legend_map)
        return (
            _curves(curves, legend_map, xlabel, f"IQM of {_title(key).lower()}"),
            {names[name]: curve.y.value for name, curve in curves.items()},
            {names[name]: np.array(curve.y[1:]) for name, curve in curves.items()},
        )

    @staticmethod
    def task_sample_efficiency_curves(
        processed_data: Data,
        task: str,
        env: str,
        metric_name: str = "return",
        metrics_to_normalize: Sequence[str] = _RETURN,
        xlabel: str = "Frames",
        legend_map: Names = None,
        run_times: Mapping[str, float] | None = None,
    ) -> Figure:
        """With `run_times`, each algorithm's seconds, the curves are against minutes."""
        key = matrices.key_of(metric_name, metrics_to_normalize)
        algorithms = matrices.find(matrices.find(processed_data, env, "environment"), task, "task")
        seconds = {name.lower(): value for name, value in (run_times or {}).items()}
        curves = {}
        for name, runs in algorithms.items():
            series = [matrices.series_of(run, key) for run in runs.values()]
            for points in series if seconds else ():
                points[0] *= matrices.find(seconds, name, "run time") / 60 / points[0, -1]
            curves[name] = mean_curve(series)
        x_label = "Minutes" if seconds and xlabel == "Frames" else xlabel
        return _curves(curves, legend_map, x_label, _title(key), task)


def _scores(matrix: Data, key: str) -> dict[str, list[np.ndarray]]:
    """Tasks first and runs last. NaN marks a run that a task lacks."""
    found = {}
    for name, array in matrices.find(matrix, key, "metric").items():
        tasks = np.moveaxis(array, 0, -1)
        found[name.lower()] = [t[..., ~np.isnan(t).reshape(-1, t.shape[-1]).any(0)] for t in tasks]
    return found


def _title(key: str) -> str:
    return key.removeprefix("mean_").replace("norm_", "normalised ").capitalize()


def _names(algorithms: Iterable[str], legend_map: Names) -> dict[str, str]:
    given = {name.lower(): label for name, label in (legend_map or {}).items()}
    return {name: given.get(name, name.upper()) for name in algorithms}


def _styles(algorithms: Iterable[str], legend_map: Names) -> dict[str, figures.Style]:
    return figures.styles_of(
        {label: a for a, label in sorted(_names(algorithms, legend_map).items())}
    )


def _curves(
    curves: Mapping[str, Curve], legend_map: Names, x_label: str, y_label: str, title: str = ""
) -> Figure:
    names = _names(curves, legend_map)
    panels = {y_label: {names[name]: curve for name, curve in curves.items()}}
    return _shown(figures.curve_figure(panels, _styles(curves, legend_map), x_label, title))


def _shown(figure: Figure) -> Figure:
    return pyplot.figure(figure)
