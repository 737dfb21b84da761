"""Figures and tables go into a paper as they are, and names stay text in all of them."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarl.errors import ConfigError
from benchmarl.reporting import exports, figures, write_report
from benchmarl.reporting.curves import average_over_seeds
from benchmarl.storage.status_files import Finding
from support.browser import needs_browser, open_page
from support.results import get_warnings, grid, points, read_csv, write_json, write_run

NAMES = ["<b>a</b> & b", "=1+1", "_50% $x^2$ #1", r"\alpha {Łódź} ę--ß λ", "Жук 火"]
TASK = "<i>$t_1$ & 5%"


def report_with_names():
    write_json("r.json", grid(dict(zip("vwxyz", range(5), strict=True)), seeds=range(3)))
    methods = dict(zip("vwxyz", NAMES, strict=True))
    layout = {"methods": methods, "tasks": {"vmas/a": TASK}, "baseline": NAMES[2]}
    return write_report("r.json", layout=layout, resamples=100)


def capture_figure_options(monkeypatch):
    captured = []
    monkeypatch.setattr(exports, "draw_figures", lambda _, options: captured.append(options) or [])
    return captured


def write_logs(folder, **files):
    (scalars := Path(folder, Path(folder).name, "scalars")).mkdir(parents=True)
    for name, text in files.items():
        (scalars / f"{name}.csv").write_text(text)


@needs_browser
def test_names_stay_text_in_a_browser_and_in_the_csv():
    page = open_page(report_with_names().page)
    assert page.texts("table[@id='results']//th") == ["Task", *NAMES, TASK, "vmas/b"]
    assert page.texts("table[@id='results']//b") == ["4.10", "4.10"]
    assert page.texts("p[@id='caption']")[0].endswith(f"worse than {NAMES[2]}.")
    assert not page.texts("i")
    header = list(read_csv("results_table.csv")[0])[3:]
    assert header == [f"'{name}" if name == "=1+1" else name for name in NAMES]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize(
    "package", ["", pytest.param("graphicx", marks=[pytest.mark.slow, pytest.mark.draws_figures])]
)
def test_a_page_of_two_columns_compiles(package):
    report_with_names()
    body = r"Text.\input{results_table}"
    if package:
        body += r"\begin{figure*}\includegraphics{figures/tasks_frames}\end{figure*}"
        body += r"\begin{figure}\includegraphics{figures/task_vmas_a_frames}\end{figure}"
    else:
        body += r"\input{results_tabular}\input{summary}\input{tasks}"
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\textwidth=6.76in\columnsep=0.25in"
        rf"\usepackage{{booktabs,{package}}}\begin{{document}}{body}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, capture_output=True)
    log = Path("paper.log").read_text(encoding="latin-1")
    assert "Missing character" not in log
    assert not package or "Overfull" not in log


@pytest.mark.parametrize(("columns", "points_wide"), [(1, 234), (2, 486)])
def test_a_figure_has_the_papers_width_and_all_its_text_fits(columns, points_wide):
    names = [*NAMES[:4], "mappo share_param_critic=false entropy_coef=0.0003 clip_epsilon=0.2"]
    curve = average_over_seeds([np.array([[0, 1e6], [0, 1.0]])])
    panels = [figures.Panel(TASK, "Return", dict.fromkeys(names, curve))] * 4
    styles = figures.assign_styles({name: name for name in names})
    size = figures.PaperFormat(columns=columns).choose_size()
    figure = figures.plot_panels(panels, styles, "Frames", size)
    pdf = figures.encode(figure)["pdf"]
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == points_wide
    assert b"/Type3" not in pdf
    assert b"/Subtype /Image" not in pdf

    texts = figure.legends[0].get_texts()
    assert [" ".join(text.get_text().split()) for text in texts] == names
    texts += [figure.axes[0].title, *figure.axes[0].get_xticklabels()]
    assert min(text.get_fontsize() for text in texts) >= 7
    assert not any(text.get_parse_math() for text in texts[:6])
    box = figure.get_tightbbox()
    assert 0 <= box.x0 < box.x1 <= size.width
    assert len({style.marker for style in styles.values()}) == 5
    assert len({style.line_style for style in styles.values()}) == 5


def test_a_band_that_is_wide_throughout_stays_whole():
    curve = average_over_seeds([np.array([[0, 1], [offset, offset + 0.1]]) for offset in range(3)])
    figure = figures.plot_curves({"y": {"x": curve}}, figures.assign_styles({"x": "x"}), "Frames")
    low, high = figure.axes[0].get_ylim()
    assert low < curve.y.low.min() < curve.y.high.max() < high


def test_a_band_of_one_standard_error():
    curve = average_over_seeds([np.array([[0.0], [value]]) for value in (0, 2)])
    assert [each.tolist() for each in curve.with_standard_error().y] == [[1], [0], [2]]


def test_a_logged_metric_is_plotted_against_frames_under_any_of_its_names(monkeypatch):
    for seed in range(2):
        write_run(f"out/r{seed}", seed, points([0, 1]), groups=["red", "blue"])
        write_logs(
            f"out/r{seed}",
            counters_total_frames="0,100.0\n1,200.0\n2,300.0\n3,400.0\n",
            train_red_entropy=f"0,{seed}.0\n1,nan\n2,{3 * seed}e-01\n3,7",
            train_blue_entropy="0,5.0\n",
            train_red_loss_entropy="0,9.0\n",
        )
    captured = capture_figure_options(monkeypatch)
    write_report("out", plots="entropy", layout={"plots": {"train/red/entropy": "Red"}})
    both, red = captured[0].plots
    assert list(both.curves) == [("vmas/balance", "red"), ("vmas/balance", "blue")]
    assert red.label == "Red"
    for curves in (both.curves["vmas/balance", "red"], red.curves["vmas/balance", ""]):
        x, y, *_ = curves["mappo"]
        assert (x.tolist(), y.value.tolist()) == ([100, 300], [0.5, 0.15])
    with pytest.raises(ConfigError, match="Did you mean entropy"):
        write_report("out", plots=["entropie"])


def test_a_long_series_is_averaged_and_not_sampled(monkeypatch):
    write_run("out/r", 0, points([0, 1]))
    steps = range(200)
    write_logs(
        "out/r",
        counters_total_frames="".join(f"{i},{i + 1}.0\n" for i in steps),
        timers_iteration_time="".join(f"{i},{i % 2}.0\n" for i in steps),
    )
    captured = capture_figure_options(monkeypatch)
    write_report("out", plots="iteration_time")
    assert captured[0].plots[0].curves["vmas/balance", ""]["mappo"].y.value.tolist() == [0.5] * 100


def test_each_notice_appears_once_however_many_runs_it_concerns():
    for lr, seed in [(0.1, 0), (0.1, 1), (0.2, 0), (0.2, 1), (0.3, 0)]:
        findings = [Finding("exploding_kl", "agents", 100, f"The KL is {lr + seed}.")] * (lr > 0.1)
        run = points([0, lr + seed])
        write_run(
            f"out/{lr}_{seed}", seed, run, {"experiment.lr": lr}, findings=findings, doubt="X"
        )
    report = write_report("out", resamples=100)
    kinds = [note.kind for note in report.notes]
    assert len(set(kinds)) == len(kinds)
    assert {"Sick", "In doubt", "Too few seeds"} <= set(kinds)
    assert get_warnings(report, "Sick") == [
        "mappo lr=0.2 on vmas/balance, seeds 0, 1; mappo lr=0.3 on vmas/balance, seed 0: "
        "exploding_kl. The first run found: The KL is 0.2."
    ]
    assert [row["sick"] for row in read_csv("out/runs.csv")] == ["", "", *["exploding_kl"] * 3]
