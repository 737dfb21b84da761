"""`report.yaml` renames, orders and colors a report, and is never lost."""

import itertools
from pathlib import Path

import pytest

from benchmarl.cli import main
from benchmarl.errors import ConfigError
from benchmarl.reporting import write_report
from benchmarl.reporting.report import write_sweep_report
from benchmarl.storage.run_identity import round_settings
from support.results import get_warnings, grid, points, read_csv, write_json, write_run


def write_ablation(coefficients=(0, 0.1 * 0.003), epsilons=(0.1, 0.2)):
    for coefficient, epsilon in itertools.product(coefficients, epsilons):
        changes = {"algorithm.entropy_coef": coefficient, "algorithm.clip_epsilon": epsilon}
        write_run(f"out/{coefficient}_{epsilon}", 0, points([0, coefficient + epsilon]), changes)


def report_with(text):
    write_json("out/r.json", grid({"mappo": 1, "ippo": 2, "qmix": 3}, seeds=[0]))
    Path("out/report.yaml").write_bytes(text.encode())
    return write_report("out")


def test_an_ablation_has_four_readable_labels_that_the_template_lists():
    write_ablation()
    labels = write_report("out").table.methods
    assert labels == [
        f"mappo clip_epsilon={epsilon} entropy_coef={coefficient}"
        for epsilon in ("0.1", "0.2")
        for coefficient in ("0", "0.0003")
    ]
    file = Path("out/report.yaml")
    file.write_text(file.read_text().replace(f"name: {labels[3]}", "name: Both"))
    report = write_report("out")
    assert report.table.methods == [*labels[:3], "Both"]
    assert not get_warnings(report, "Layout")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.1 * 0.003, 0.00031234567891234], [0.0003, 0.000312]),
        ([0.00031231111, 0.00031244444, 5], [0.0003123, 0.0003124, 5]),
        ([0.9995, 0.99971234567, 0.99], [0.9995, 0.9997, 0.99]),
        ([0.3, 0.1 + 0.2], [0.3, 0.1 + 0.2]),
        ([[0.123456789, 64], None, 1234567.0], [[0.123, 64], None, 1234567]),
    ],
)
def test_labels_round_their_numbers_and_keep_them_distinct(values, expected):
    assert [each["x"] for each in round_settings([{"x": value} for value in values])] == expected


def test_the_template_follows_the_runs_until_it_is_edited_and_then_keeps_its_effect():
    file = Path("out/report.yaml")
    write_ablation([0], [0.1])
    write_report("out")
    write_ablation([0, 0.01], [0.1])
    write_report("out")
    text = file.read_text().replace("name: mappo entropy_coef=0.01", "name: Bonus")
    file.write_text(text)
    assert write_sweep_report(Path("out")).table.methods == ["mappo entropy_coef=0", "Bonus"]
    write_ablation([0, 0.01], [0.1, 0.2])
    report = write_sweep_report(Path("out"))
    assert report.table.methods[2:] == ["Bonus clip_epsilon=0.1", "Bonus clip_epsilon=0.2"]
    assert (file.read_text(), report.page.parent.name) == (text, "out")
    assert write_report("out", output="elsewhere").table.methods == report.table.methods


def test_a_key_selects_by_settings_in_any_order_and_spelling():
    write_ablation()
    methods = {
        "MAPPO": "Rest",
        "mappo algorithm.entropy_coef=3e-4 clip_epsilon=.2 gamma=0.99": "Both",
        "mappo entropy_coef=0 clip_epsilon=0.1": "Plain",
        "mappo gamma=0.5": "Absent",
    }
    report = write_report("out", layout={"methods": methods, "baseline": "mappo clip_epsilon=0.2"})
    assert report.table.methods == [
        "Rest clip_epsilon=0.1 entropy_coef=0.0003",
        "Rest clip_epsilon=0.2 entropy_coef=0",
        "Both",
        "Plain",
    ]
    absent, baseline = get_warnings(report, "Layout")
    assert "'mappo gamma=0.5', which no run has" in absent
    assert "could be Rest clip_epsilon=0.2 entropy_coef=0 or Both" in baseline


def test_names_order_and_colors_reach_every_file_and_change_no_number(capsys):
    write_json("out/r.json", grid({"mappo": 1, "ippo": 2, "qmix": 3}))
    plain = write_report("out", resamples=100)
    Path("mine.yaml").write_bytes(
        "\ufeffmethods:\r\n  qmix: {name: No, color: '#FF0000'}\r\n  mappo: 1.10 # A version.\r\n"
        "tasks:\r\n  - vmas/b: Zwölf\r\n  - vmas/a\r\nbaseline: mappo\r\n".encode()
    )
    main(["report", "out", "--layout", "mine.yaml", "--resamples", "100"])
    assert "No beats" in capsys.readouterr().out
    rows = read_csv("out/results_table.csv")
    assert (list(rows[0])[3:], rows[0]["task"]) == (["No", "1.10", "ippo"], "Zwölf")
    assert 'background: #ff0000"></span>No<' in Path("out/report.html").read_text()
    latex = Path("out/summary.tex").read_text()
    assert latex.index("\nNo &") < latex.index("\n1.10 &") < latex.index("\nippo &")
    assert "worse than 1.10." in Path("out/results_table.tex").read_text()
    renamed = write_report("out", layout="mine.yaml", resamples=100)
    assert renamed.ranking["No"] == plain.ranking["qmix"]
    assert [c.p_value for c in renamed.comparisons] == [c.p_value for c in plain.comparisons]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method:\n  mappo: A", "Did you mean methods"),
        ("methods:\n  mappo: {colour: red}", "Did you mean color"),
        ("methods:\n  mappo: {color: crimsen}", "Did you mean crimson"),
        ("methods:\n  mappo:\n    color: #ff0000\n", 'line 3: .* as in "#ff0000"'),
        ("methods:\n  mappo: {name: A, color: #f00}\n", 'line 2: .* as in "#f00"'),
        ("methods:\n  mappo: Run #2\n", "reads #2 as a comment"),
        ("methods:\n  mappo: A\n  ippo: A", "'mappo' and 'ippo' would both be called 'A'"),
        ("methods:\n  mappo: ippo", "would both be called 'ippo'"),
        ("tasks: {vmas/a: T, vmas/b: T}", "would both be called 'T'"),
        ("methods:\n  mappo: A\n  mappo: B", "'mappo' is listed twice"),
        ("methods:\n  mappo: [ours]", "quote it"),
        ("methods:\n\tmappo: A", "Indent with spaces"),
        ("- mappo", "must have `key: value` lines"),
        ("column_width: 240", "column_width"),
        ("columns: 3", "auto"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(text, message):
    with pytest.raises(ConfigError, match=f"(?s)report.yaml.*{message}"):
        report_with(text)
    assert not Path("out/report.html").exists()


def test_a_mistyped_entry_gets_the_nearest_name_at_the_top_of_the_warnings():
    report = report_with("methods: [qmx]\ntasks: [vmas/aa]\nbaseline: mapo\nplots: retrun")
    assert [note.kind for note in report.notes[:4]] == ["Layout"] * 4
    for note, name in zip(report.notes, ["qmix", "vmas/a", "mappo", "return"], strict=False):
        assert f"Did you mean {name}" in note.text


def test_an_empty_file_changes_nothing_and_a_missing_one_is_an_error():
    assert report_with("# Nothing yet.\n").table.methods == ["ippo", "mappo", "qmix"]
    with pytest.raises(ConfigError, match=r"absent\.yaml cannot be read"):
        write_report("out", layout="absent.yaml")
