"""EPyMARL's Sacred folders are read, and stand beside our runs on the same scale."""

import json
from pathlib import Path

import pytest

from benchmarl.reporting import write_report
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Sources
from support.results import get_warnings, points, read_csv, write_family_run

LBF_KEY, LBF = "lbforaging:Foraging-2s-10x10-3p-3f-v2", "lbf/foraging_10x10_3p_3f_2s"


def write_sacred(number, statistics, key=LBF_KEY, status="COMPLETED", file="metrics", **config):
    """Write a run whose tests are at uneven steps, 10 seconds apart."""
    config = {
        "name": "qmix",
        "env": "gymma",
        "env_args": {"key": key, "time_limit": 50, "pretrained_wrapper": None},
        "seed": 1000 + number,
        "lr": 0.0005,
        "t_max": 250,
        "test_interval": 100,
        "use_cuda": number % 2 == 0,
    } | config
    metrics, info = {}, {}
    for name, values in statistics.items():
        steps = [1 + number + 100 * i for i in range(len(values))]
        times = [f"2024-05-01T12:00:{i + 1}0.500000" for i in range(len(values))]
        metrics[name] = {"steps": steps, "timestamps": times, "values": values}
        info[f"{name}_T"] = steps
        info[name] = [
            {"dtype": "float64", "py/object": "numpy.float64", "value": v} for v in values
        ]
    run = {"status": status, "start_time": "2024-05-01T12:00:00.500000"}
    if status == "FAILED":
        run["fail_trace"] = ["Traceback (most recent call last):\n", "RuntimeError: No memory\n"]
    folder = Path("sacred", config["name"], key, str(number))
    folder.mkdir(parents=True)
    files = {"config": config, "run": run, file: metrics if file == "metrics" else info}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def read_runs():
    return Sources([Path("sacred")], ReportWarnings()).runs


def test_every_kind_of_return_is_ranked_with_ours_as_a_sum():
    write_family_run("ours/run", LBF, 0, points([0, 0.1]))
    write_sacred(0, {"test_return_mean": [0, 0.3, 0.9], "return_mean": [5, 5, 5]})
    write_sacred(1, {"test_return_mean": [0, 0.3, 0.6]}, file="info")
    write_sacred(2, {"test_return_mean": [0, 0, 0.25]}, name="iql", reward_scalarisation="mean")
    own = {f"test_agent_{i}_return_mean": [0, 0, 0.2 * i] for i in range(3)}
    write_sacred(3, own | {"test_total_return_mean": [0, 0, 0.6]}, name="ia2c", common_reward=False)
    report = write_report("ours", "sacred", resamples=100)
    assert {key[:2]: seeds for key, seeds in report.scores.items() if key[2] != "return"} == {
        ("mappo", LBF): {"0": pytest.approx(0.3)},
        ("qmix (EPyMARL)", LBF): {"1000": 0.9, "1001": 0.6},
        ("iql (EPyMARL)", LBF): {"1002": 0.75},
        ("ia2c (EPyMARL)", LBF): {"1003": 0.6},
    }
    assert report.scores["qmix (EPyMARL)", LBF, "return"]["1000"] == pytest.approx(0.3)
    assert not get_warnings(report, "Skipped") + get_warnings(report, "Not read")


@pytest.mark.parametrize(
    ("task", "changes", "arguments", "is_same"),
    [
        (LBF, {}, {"key": LBF_KEY, "time_limit": 25}, False),
        (LBF, {}, {"key": LBF_KEY.replace("v2", "v3"), "time_limit": 50}, False),
        (LBF, {"task.rules": "v3"}, {"key": LBF_KEY.replace("v2", "v3"), "time_limit": 100}, True),
        ("lbf/foraging_8x8_2p_2f_coop_2s", {}, {"key": "Foraging-2s-8x8-2p-2f-coop-v3"}, True),
        ("rware/tiny_4ag", {}, {"key": "rware:rware-tiny-4ag-v2", "time_limit": 500}, True),
        ("pettingzoo/simple_spread", {}, {"key": "pz-mpe-simple-spread-v3"}, False),
        (
            "pettingzoo/simple_spread",
            {"task.max_cycles": 25},
            {"key": "pz-mpe-simple-spread-v3", "time_limit": 25},
            True,
        ),
    ],
)
def test_a_task_is_ours_only_if_its_options_are(task, changes, arguments, is_same):
    write_family_run("ours/run", task, 0, points([0, 0.1]), changes)
    write_sacred(0, {"test_return_mean": [0, 0, 3]}, env_args=arguments)
    rows = write_report("ours", "sacred", resamples=100).table.rows
    assert [len(row.cells) for row in rows] == ([2] if is_same else [1, 1])
    assert all(row.task.startswith(task) for row in rows)
    if is_same and "spread" in task:
        assert rows[0].cells["qmix (EPyMARL)"].estimate.value == 1  # The mean of three agents.


def test_starcraft_is_ranked_by_its_win_rate_and_times_come_from_the_timestamps():
    statistics = {"test_return_mean": [1, 9, 18], "test_battle_won_mean": [0, 0.25, 0.75]}
    folder = write_sacred(0, statistics, "3m", env="sc2", env_args={"map_name": "3m"})
    assert write_report(folder / "metrics.json", output="out").scores == {
        ("qmix", "smac/3m", "win_rate"): {"1000": 0.75},
        ("qmix", "smac/3m", "return"): {"1000": 18},
    }
    (run,) = read_runs()
    assert (run.evaluations.frames.tolist(), run.evaluations.seconds.tolist()) == (
        [1, 101, 201],
        [10, 20, 30],
    )


def test_failed_unfinished_and_damaged_runs_are_named_and_left_out():
    full = {"test_return_mean": [0, 0.5, 1]}
    write_sacred(0, full)
    write_sacred(1, full, status="RUNNING")  # PyMARL never tells Sacred that it has ended.
    write_sacred(2, {"test_return_mean": [0, 1]}, status="RUNNING")
    write_sacred(3, {"test_return_mean": [0, 1]}, status="FAILED")
    write_sacred(4, {}, status="FAILED")
    (write_sacred(5, full) / "metrics.json").write_text('{"test_return_mean": {"steps": [1,')
    (write_sacred(6, full) / "metrics.json").write_text('{"test_return_mean": [1]}')
    report = write_report("sacred", resamples=100)
    assert list(report.scores["qmix", LBF, "summed_return"]) == ["1000", "1001"]
    assert "seed 1002: running at 103 of 250 frames; left out" in str(report)
    assert [text.count("RuntimeError: No memory") for text in get_warnings(report, "Failed")] == [
        1,
        1,
    ]
    assert len(get_warnings(report, "Not read")) == 2


def test_seeds_that_end_at_uneven_steps_share_one_notice():
    write_family_run("ours/run", LBF, 0, points([0, 0.1], interval=1000))
    for number in range(2):
        write_sacred(number, {"test_return_mean": [0, 0.5, 1]})
    (notice,) = get_warnings(write_report("ours", "sacred", resamples=100), "Short")
    assert "seeds 1000, 1001: ended at 201 to 202 frames of 2,000" in notice


def test_settings_separate_methods_only_if_they_differ_on_one_task():
    returns = {"test_return_mean": [0, 0.5, 1]}
    write_sacred(0, returns)
    write_sacred(1, returns, "rware:rware-tiny-2ag-v2", lr=0.01)
    assert write_report("sacred").table.methods == ["qmix"]
    write_sacred(2, returns, lr=0.01)
    assert write_report("sacred").table.methods == ["qmix lr=0.01", "qmix lr=0.0005"]
    assert {row["state"] for row in read_csv("sacred/runs.csv")} == {"finished"}


def test_a_pickled_object_is_a_gap_and_is_never_rebuilt():
    folder = write_sacred(0, {"test_return_mean": [0, 0.5, 1]}, file="info")
    info = json.loads((folder / "info.json").read_text())
    info["test_return_mean"][1] = {
        "py/reduce": [{"py/function": "os.mkdir"}, {"py/tuple": ["ran"]}]
    }
    (folder / "info.json").write_text(json.dumps(info))
    assert "skipped 1 evaluation" in get_warnings(write_report("sacred"), "Gaps")[0]
    assert not Path("ran").exists()
