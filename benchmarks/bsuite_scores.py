"""Keep the scores of the sweep in docs/bsuite.md, and draw that page's radar plot from them.

    python benchmarks/bsuite_scores.py [FOLDER]

FOLDER holds the sweep. Only the settings that both models have finished are scored. Without it,
the plot is drawn again from the results file.
"""

from pathlib import Path

from result_files import ROOT, ResultWriter, make_parser, read_measurements

from benchmarl.reporting import figures
from benchmarl.reporting.bsuite_results import BsuiteResults, Score, score_runs
from benchmarl.reporting.bsuite_scores import list_experiments
from benchmarl.reporting.grouping import group_by, label_runs
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Sources

METHODS = {"mlp": "iql model=mlp", "gru": "iql model=gru"}


def record_scores(folder: Path, writer: ResultWriter) -> None:
    runs = Sources([folder], ReportWarnings()).bsuite_runs
    label_runs(runs)
    finished = (run for run in runs if run.state == "finished")
    pairs = group_by(finished, lambda run: (run.task, run.settings["task.setting"]))
    pairs = {key: pair for key, pair in pairs.items() if len(pair) == len(METHODS)}
    kept = [run for pair in pairs.values() for run in pair]
    scores = score_runs(kept, list(METHODS.values()), ReportWarnings()).experiments
    for name, experiment in list_experiments().items():
        if not (settings := sorted(index for task, index in pairs if task == f"bsuite/{name}")):
            continue
        total = len(experiment.settings)
        listed = ", ".join(map(str, settings))
        writer.add(
            f"`{name}`",
            **{model: scores[method][name].value for model, method in METHODS.items()},
            episodes=experiment.episodes,
            settings=settings,
            coverage=f"All {total}"
            if len(settings) == total
            else f"**Incomplete:** {len(settings)} of {total} ({listed})",
        )


def draw_radar() -> None:
    rows = read_measurements("bsuite")[0].rows
    scores = {f"IQL with {model.upper()}": {} for model in METHODS}
    for name, experiment in list_experiments().items():
        row = rows.get(f"`{name}`", {"settings": []})
        for model, by_name in zip(METHODS, scores.values(), strict=True):
            by_name[name] = Score(row.get(model), len(row["settings"]), len(experiment.settings))
    styles = figures.assign_styles(dict.fromkeys(scores, ""))
    drawing = BsuiteResults.from_experiments(scores).draw_radar(styles, figures.Size(4.6, 9))
    (ROOT / "docs" / "bsuite_radar.png").write_bytes(drawing.files["png"])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="the folder of the sweep")
    arguments = parser.parse_args()
    if arguments.folder:
        record_scores(arguments.folder, ResultWriter("bsuite", save=arguments.save))
    if arguments.save:
        draw_radar()


if __name__ == "__main__":
    main()
