"""The report of `benchmarl check` describes a task, and how it runs under random actions."""

from benchmarl.environments import from_pettingzoo
from benchmarl.evaluation.check_task import inspect_task
from benchmarl.experiment import ExperimentConfig
from support.env_toys import WaitsByMask


def test_the_report_has_the_spaces_the_random_return_and_what_is_supported():
    report = inspect_task(from_pettingzoo(WaitsByMask), ExperimentConfig())
    assert [" ".join(line.split()) for line in report.lines["Group agent"].splitlines()] == [
        "3 agents: agent_0, agent_1, agent_2",
        "observes observation [3] float32",
        "acts discrete, 3, masked",
    ]
    assert "qmix" in report.lines["Algorithms"]
    assert "iddpg" not in report.lines["Algorithms"]
    assert report.lines["Models"] == "mlp gnn gru lstm communication"
    # An agent earns 1 + ... + 8, and its actions, which are 1/2 on average.
    assert report.lines["Random play"].startswith(("return 36.", "return 37."))
    assert report.lines["Compiled"] == "all but the simulator itself"
    assert (report.lines["Exact restore"], report.faults) == ("yes", [])
