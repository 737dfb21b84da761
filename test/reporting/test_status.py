"""`benchmarl status` lists every planned or existing run with its state."""

import contextlib
import re
import sys
from pathlib import Path

import pytest

from benchmarl.cli.commands import main
from benchmarl.errors import RecordError
from benchmarl.reporting.status import estimate_times_left, format_status_table, read_snapshot
from benchmarl.storage.lock import lock_run_folder, mark_sweeping
from benchmarl.storage.status_files import Finding, PlannedRun, Status, SweepPlan
from support.results import points, write_run


def test_the_table_lists_runs_by_seed_with_their_progress_and_errors():
    write_run("out/a", 10, points([0, 1]), returns={"agents": 1.5}, seconds=30)
    Status(frames=100, error="No memory").write(Path("out/b"))
    seeds = {"a": 10, "b": 2, "c": 3}
    runs = {name: PlannedRun("mappo on vmas/balance", seed, 200) for name, seed in seeds.items()}
    SweepPlan(runs).write(Path("out"))
    _, *rows, remark, totals = format_status_table("out").splitlines()
    cells = [re.split(r" {2,}", row)[1:] for row in rows]
    assert [row[:3] for row in cells[:2]] == [["2", "failed", "100/200"], ["3", "waiting", "0/200"]]
    assert cells[2] == ["10", "finished", "200/200", "1.50", "30 s", "a"]
    assert (remark, totals) == ("Failed: b. No memory", "1 failed, 1 waiting, 1 finished")


def test_a_folder_without_runs_is_an_error():
    with pytest.raises(RecordError, match="holds no sweep and no run"):
        format_status_table(".")


def write_sweep(statuses, pairs=()):
    """Plan a run of 1,000 frames for each status, by the name of its folder."""
    pairs = dict.fromkeys(statuses, "mappo on a") | dict(pairs)
    runs = {name: PlannedRun(pairs[name], seed, 1000) for seed, name in enumerate(statuses)}
    SweepPlan(runs).write(Path("out"))
    for name, status in statuses.items():
        if status is not None:
            status.write(Path("out", name))


FINISHED = Status(frames=1000, budget=1000, seconds=100, is_concluded=True)


def test_a_finding_of_several_runs_has_one_line():
    status = Status(findings=[Finding("exploding_kl", "a<b", 1200, "It is bad.")])
    write_sweep({"a": status, "b": status, "c": FINISHED})
    line = "Sick: a. It is bad. (exploding_kl in a<b, at 1,200 frames) Also in b."
    assert format_status_table("out").splitlines()[-2] == line


def test_times_left_follow_the_present_pace_the_likest_runs_and_the_free_workers():
    write_sweep(
        {
            "done": FINISHED,
            # It has spent 30 s on compiling, and now takes 0.1 s for a frame.
            "fast": Status(frames=100, budget=1000, seconds=40, seconds_per_frame=0.1),
            "slow": Status(frames=500, budget=1000, seconds=200),
            "next": None,
            "last": None,
            "broken": Status(error="No memory"),
        },
        {"slow": "qmix on a", "last": "qmix on a"},
    )
    with lock_run_folder(Path("out/fast")) as fast, lock_run_folder(Path("out/slow")) as slow:
        with mark_sweeping(Path("out")):
            left, total = estimate_times_left(read_snapshot("out"))
            table = format_status_table("out")
        # A sweep that was killed starts no more runs.
        assert estimate_times_left(read_snapshot("out"))[1] == 200
    fast.release(), slow.release()
    by_name = {folder.name: seconds for folder, seconds in left.items()}
    assert by_name == pytest.approx({"fast": 90, "slow": 200, "next": 115, "last": 400})
    assert total == pytest.approx(200 + 400)  # The other worker is busy for 90 + 115 s.
    assert re.search(r"running +100/1,000 +40 s +90 s +fast", table)
    assert "Time left: about 10 min" in table and "left" not in format_status_table("out").lower()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_watching_ends_with_the_sweep_and_not_between_its_runs(is_terminal, monkeypatch, capsys):
    write_sweep(dict.fromkeys(f"run{i}" for i in range(30)))
    sweep = contextlib.ExitStack()
    sweep.enter_context(mark_sweeping(Path("out")))
    idle = [lambda: None] * 3
    events = [*idle, lambda: FINISHED.write(Path("out/run0")), *idle, sweep.close, idle[0]]
    monkeypatch.setattr("time.sleep", lambda seconds: seconds < 1 or events.pop(0)())
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    for name, value in {"TERM": "xterm", "LINES": "10", "COLUMNS": "40"}.items():
        monkeypatch.setenv(name, value)
    main(["status", "out", "--watch"])
    printed = capsys.readouterr().out
    assert not events and printed.endswith(format_status_table("out") + "\n")
    if is_terminal:
        screens = printed.partition("\x1b[?1049l")[0].split("\x1b[H\x1b[J")[1:]
        assert len(screens) == 8
        assert {len(screen.splitlines()) for screen in screens} == {10}
        assert max(len(line) for screen in screens for line in screen.splitlines()) == 40
    else:  # The first table, the one with news, and the last.
        assert "\x1b" not in printed and printed.count("Seed") == 3


def test_watching_a_sweep_that_has_ended_prints_one_table(capsys):
    write_sweep({"a": FINISHED, "b": None})
    Path("out/.sweeping_killed.lock").touch()
    main(["status", "out", "--watch"])
    assert capsys.readouterr().out == format_status_table("out") + "\n"
