"""The page, tables and figures of a report are complete, and show users' names as text."""

import base64
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarl.reporting import figures, tables, write_report
from benchmarl.reporting.curves import average_over_seeds
from benchmarl.reporting.estimators import Estimate
from support.helpers import python
from support.results import Page, grid, points, read_csv, write_json, write_run


def test_a_wide_band_does_not_flatten_its_curve():
    curve = average_over_seeds([np.array([[0, 1], [0, 0.0]]), np.array([[0, 1], [0, 2.0]])])
    figure = figures.plot_curves({"y": {"x": curve}}, figures.assign_styles({"x": "x"}), "Frames")
    assert figure.axes[0].get_ylim() == (-0.5, 1.5)


def test_an_algorithm_keeps_its_color_and_no_two_methods_look_alike():
    alone = figures.assign_styles({"qmix": "qmix"})
    many = figures.assign_styles({f"own {i}": "mappo" for i in range(25)} | {"qmix": "qmix"})
    assert alone["qmix"] == many["qmix"]
    assert len(set(many.values())) == 26


NAMES = ["<script>alert(1)</script>", '=cmd|"x",y', r"_50% $a^{b$ \input{x} & #~", "[x]*"]


@pytest.mark.draws_figures
def test_the_command_writes_every_file_without_torch_and_names_stay_text():
    write_json("out/r.json", grid(dict(zip(NAMES, range(4), strict=True)), ["../<b>$"]))
    Path("out/figures").mkdir()
    Path("out/figures/.written").write_text("old.png")
    for name in ("old.png", "mine.png"):
        Path("out/figures", name).touch()
    script = "import sys; from benchmarl.cli import main; main(['report', 'out']); "
    printed = python("-c", f"{script}assert 'torch' not in sys.modules", cold=True)
    assert all(name in printed.stdout for name in NAMES)
    assert printed.stderr == ""

    page = Page("out/report.html")
    assert all(name in page.text for name in NAMES)
    assert "script" not in page.tags
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert {row["entry"] for row in read_csv("out/summary.csv")} == {*NAMES, f"'{NAMES[1]}"} - {
        NAMES[1]
    }
    latex = Path("out/summary.tex").read_text()
    assert r"\_50\% \$a\textasciicircum{}\{b\$ \textbackslash{}input\{x\} \& \#" in latex
    assert "\n{[}x{]}{*} &" in latex

    names = ["aggregates", "improvement", "profiles", "task_vmas_b_frames"]
    assert page.tags.count("img") == len(names)
    for name in [*names, "overall_frames", "tasks_frames"]:
        assert Path(f"out/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Path(f"out/figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    assert [Path("out/figures", name).exists() for name in ("old.png", "mine.png")] == [False, True]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_tables_compile():
    names = [*NAMES, "q(λ) " + "".join(tables._GREEK), "two\nlines \\end{document}"]
    write_report(write_json("r.json", grid(dict.fromkeys(names, 1))))
    body = r"\begin{document}\input{summary}\input{tasks}\end{document}"
    Path("paper.tex").write_text(r"\documentclass{article}\usepackage{booktabs}" + body)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, capture_output=True)
    assert Path("paper.pdf").exists()


def test_the_page_embeds_the_first_seeds_last_video_if_it_is_in_the_run_folder(monkeypatch):
    for seed in range(2):
        write_run(f"out/r{seed}", seed, points([0, seed]))
        (videos := Path(f"out/r{seed}/r{seed}/videos")).mkdir(parents=True)
        for step in (9, 10):
            (videos / f"eval_video_{step}.mp4").write_text(f"seed {seed}, step {step}")
    Path("elsewhere.mp4").write_text("not of this run")
    Path("out/r0/r0/videos/eval_video_11.mp4").symlink_to(Path("elsewhere.mp4").absolute())
    links = Page(write_report("out").page).links
    embedded = [link.partition(",")[2] for link in links if link.startswith("data:video")]
    assert list(map(base64.b64decode, embedded)) == [b"seed 0, step 10"]
    monkeypatch.setattr("benchmarl.reporting.page.MAX_VIDEO_MEGABYTES", 1e-6)
    assert "1 more video would make this page too large" in Page(write_report("out").page).text


def test_estimates_have_two_decimals_or_two_significant_digits():
    assert tables.format_estimate(Estimate(12.345, -0.001, 20)) == ("12.35", "[0.00, 20.00]")
    assert tables.format_estimate(Estimate(0.00123, math.nan, math.nan)) == ("0.0012", "")
