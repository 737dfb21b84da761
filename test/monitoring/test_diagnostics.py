"""Each run leaves a page of diagnostics, which is right however the run ended."""

import html
import math
import re
import shutil
from pathlib import Path

import pytest
import torch

from benchmarl.callbacks import Callback
from benchmarl.errors import DivergedError
from benchmarl.experiment import Experiment
from benchmarl.monitoring.diagnostics import render_diagnostics
from benchmarl.storage.status_files import DIAGNOSTICS, Finding, Status
from support.browser import needs_browser, open_page
from support.helpers import tiny, trained
from support.sick_runs import UNSTABLE, small

NAMES = ["<img src=x>", "R&D &amp; 5%", "=a_b", '"><script>document.write(1)<\\/script>']


class LogsNames(Callback):
    def on_iteration_end(self, metrics):
        self.experiment.logger.log(dict.fromkeys(NAMES, self.experiment.total_frames))


def read_page(run):
    return (run.folder_name / DIAGNOSTICS).read_text(encoding="utf-8")


def list_titles(page):
    return list(map(html.unescape, re.findall("<b>(.*?)</b>", page)))


def render(traces, **fields):
    defaults = {"title": "t", "state": "", "frames": 100, "groups": [], "findings": []}
    return render_diagnostics(**defaults | fields, unchecked=[], history={}, traces=traces)


def test_the_page_has_a_chart_of_each_value_without_any_logger(capsys):
    run = trained("games/meeting", loggers=[], callbacks=[LogsNames()])
    titles = list_titles(read_page(run))
    assert titles[:4] == ["return of agents", "entropy", "explained_variance", "kl_approx"]
    assert {"loss_critic", "grad_norm_loss_objective", *NAMES} < set(titles)
    assert "48 frames. The run has finished." in read_page(run)
    assert str(run.folder_name / DIAGNOSTICS) in capsys.readouterr().out


def test_points_lie_where_the_axes_say():
    page = render({"a": [(0, 0.0), (50, 10.0), (100, 5.0)]})
    x_ticks = {label: x for x, label in re.findall(r'<text x="([\d.]+)" y="171">(\d+)<', page)}
    y_ticks = {label: y for y, label in re.findall(r'y="([\d.]+)" dy="3">(\d+)<', page)}
    first, second, third = re.search(r'points="(.*?)"', page)[1].split()
    assert first == f"{x_ticks['0']},{y_ticks['0']}"
    assert (second.split(",")[1], third.split(",")[0]) == (y_ticks["10"], x_ticks["100"])


@pytest.mark.parametrize(
    "values", [[0.0], [1e-45, 0.0], [5e-324], [1e308, -1e308, 1.0], [1e-30, 1e30], [math.nan, 1.0]]
)
def test_any_number_can_be_drawn(values):
    page = render({"train/g/loss": list(enumerate(values))}, groups=["g"])
    assert list_titles(page) == ["loss"] and not re.search(r"\b(nan|inf)\b", page)


def test_a_resumed_run_has_the_page_of_one_that_never_stopped():
    straight = tiny("games/meeting", max_n_iters=6)
    for _ in range(2):
        straight.step()
    straight.save_checkpoint()
    assert "24 frames. The run was still training." in read_page(straight)
    straight.step()
    folder = shutil.copytree(straight.folder_name, Path("killed", straight.name))
    straight.run()
    resumed = Experiment.reload_from_file(folder)
    resumed.run()
    assert read_page(resumed) == read_page(straight)
    assert not list(folder.glob("superseded_*"))


def test_a_stopped_and_a_diverged_run_have_a_page():
    stopped, diverged = tiny("games/bandit"), tiny("games/bandit")
    stopped.step()
    stopped.close()
    assert "12 frames. The run was stopped." in read_page(stopped)
    diverged.step()
    diverged.losses["agents"].critic_coeff.fill_(torch.nan)
    with pytest.raises(DivergedError):
        diverged.run()
    assert "The run ended with DivergedError" in read_page(diverged)
    assert "loss_critic" in list_titles(read_page(diverged))


def test_an_edited_page_is_kept():
    run = trained("games/bandit")
    edited = read_page(run).replace("<h2>", "<p>My note</p><h2>", 1)
    (run.folder_name / DIAGNOSTICS).write_text(edited, encoding="utf-8")
    Experiment.reload_from_file(run.folder_name, {"max_n_iters": 5}).run()
    (kept,) = run.folder_name.glob(f"superseded_*/{DIAGNOSTICS}")
    assert kept.read_text(encoding="utf-8") == edited != read_page(run)


@needs_browser
@pytest.mark.slow
def test_a_browser_shows_the_findings_first_and_names_as_text():
    run = small(**UNSTABLE, callbacks=[LogsNames()])
    run.run()
    page = open_page(run.folder_name / DIAGNOSTICS)
    assert page.texts("h2")[:2] == ["Findings", "Returns"]
    assert page.texts("li")[0].startswith("The KL divergence is exploding")
    assert set(NAMES) < set(page.texts("b"))
    assert len(page.texts("svg")) == len(page.texts("b")) <= len(page.texts("polyline"))

    name = " ".join(NAMES)
    text = render(
        {f"train/{name}/{name}": [(1, 1.0)]},
        title=name,
        state=name,
        groups=[name],
        findings=[Finding("exploding_kl", name, 1, name)],
    )
    Path("names.html").write_text(text, encoding="utf-8")
    for each in (page, named := open_page("names.html")):
        assert not each.texts("img") and not each.texts("script")
    assert named.text.count(name) == 6


def test_a_tasks_info_that_is_no_scalar_is_left_off_the_page():
    run = tiny("games/bandit")
    run.task.log_info = lambda batch: {"collection/info/row": torch.ones(3), "collection/info/x": 2}
    run.run()
    assert "collection/info/x" in run.logger.traces.points
    assert "collection/info/row" not in run.logger.traces.points


def test_a_run_that_diverges_outside_a_sweep_is_shown_as_failed():
    class Poison(Callback):
        def on_batch_collected(self, batch):
            if self.experiment.n_iters_performed == 2:
                batch["next", "agents", "reward"].fill_(math.inf)

    run = tiny("games/bandit", callbacks=[Poison()])
    with pytest.raises(DivergedError) as raised:
        run.run()
    status = Status.read(run.folder_name)
    assert (status.state(run.folder_name), status.error) == ("failed", str(raised.value))
