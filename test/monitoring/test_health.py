"""A sick run names its sickness once, a healthy one says nothing, and neither learns otherwise."""

import shutil
from pathlib import Path

import pytest
import torch

from benchmarl.algorithms import Extension, Maa2cConfig, MappoConfig
from benchmarl.benchmark import Benchmark
from benchmarl.callbacks import Callback
from benchmarl.configuration.experiment import HEALTH_CHECKS
from benchmarl.environments import GamesTask, from_functional
from benchmarl.errors import BenchmarlError, ConfigError, DivergedError
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from benchmarl.monitoring.health_rules import RULES
from benchmarl.reporting.status import format_status_table
from benchmarl.storage.checkpoint import read_checkpoint, write_checkpoint
from benchmarl.storage.status_files import FINDING_PREFIX, Status
from support import sick_runs
from support.cost_toys import WEAR, Engines
from support.helpers import TINY, assert_same, newest_checkpoint, tiny, weights
from support.sick_runs import SMALL, UNSTABLE, scenario, small
from support.sweeps import InProcessPool
from support.toys import Reach

slow = pytest.mark.slow


def list_checks(run):
    return [finding.check for finding in Status.read(run.folder_name).findings]


def list_lines(capsys):
    lines = capsys.readouterr().err.splitlines()
    return [line for line in lines if line.startswith(FINDING_PREFIX)]


def sick(check, advice, make, *marks):
    return pytest.param(check, advice, make, id=f"{check}: {advice}", marks=marks)


SICK = [
    # With a bonus, the actor has a gradient, but none from the objective.
    sick(
        "no_actor_gradient",
        "detach()",
        lambda: small("games/bandit", sick_runs.DetachedConfig(entropy_coef=0.01), max_n_iters=6),
    ),
    sick(
        "no_actor_gradient",
        "detach",
        lambda: small("games/bandit", sick_runs.DetachedConfig(), compile="always"),
        slow,
    ),
    sick(
        "no_actor_gradient",
        "an optimizer has",
        lambda: small("games/bandit", sick_runs.ActorLeftOutConfig(), max_n_iters=3),
    ),
    sick(
        "no_actor_gradient",
        "saturated",
        lambda: small("balance", "maddpg", lr=10, max_n_iters=20),
        slow,
    ),
    sick("exploding_kl", "experiment.lr", lambda: small(**UNSTABLE, max_n_iters=6)),
    sick("exploding_kl", "target_kl", lambda: small("games/masked", lr=1), slow),
    sick(
        "collapsed_entropy",
        "algorithm.entropy_coef",
        lambda: small("games/memory", MappoConfig(entropy_coef=-1), lr=0.03),
    ),
    sick(
        "useless_critic",
        "algorithm.normalize_values",
        lambda: small(
            scenario(sick_runs.Reach, max_steps=20),
            rewards={"scale": 1e6},
            lr=1e-4,
            on_policy_n_envs_per_worker=500,
            on_policy_collected_frames_per_batch=1000,
            on_policy_n_minibatch_iters=6,
        ),
    ),
    sick(
        "constant_rewards",
        "reward function",
        lambda: small(scenario(sick_runs.ShapedByNothing), "iql", max_n_iters=5),
    ),
    sick(
        "one_step_episodes",
        "termination condition",
        lambda: tiny(scenario(sick_runs.DoneAtOnce), "masac"),
    ),
    sick("one_step_episodes", "task.max_steps", lambda: tiny(task_config={"max_steps": 1}), slow),
    sick(
        "identical_agents",
        "experiment.observe_agent_id",
        lambda: small(scenario(sick_runs.GlobalView), max_n_iters=5),
    ),
    sick(
        "identical_agents",
        "experiment.share_policy_params",
        lambda: small(scenario(sick_runs.GlobalView), "qmix", normalize_observations=True),
        slow,
    ),
    sick(
        "collapsed_return",
        "experiment.lr",
        lambda: small("games/bandit", callbacks=[sick_runs.WrongSchedule()], max_n_iters=30),
    ),
    sick(
        "over_budget",
        "algorithm.multiplier_lr",
        lambda: small(
            from_functional(Engines),
            "mappo_lagrangian",
            cost=WEAR | {"budget": 0.1},
            lr=1e-6,
            max_n_iters=20,
        ),
    ),
]


@pytest.mark.parametrize(("check", "advice", "make"), SICK)
def test_a_sickness_is_named_once_with_what_to_change(check, advice, make, capsys):
    run = make()
    run.run()
    (line,) = (line for line in list_lines(capsys) if f"({check}" in line)
    assert advice in line
    assert list_checks(run).count(check) == 1
    assert run.results.findings == Status.read(run.folder_name).findings


@slow
@pytest.mark.parametrize(("algorithm", "budget"), [("mappo", None), ("mappo_lagrangian", 1)])
def test_only_a_run_that_trains_for_its_budget_is_judged_by_it(algorithm, budget):
    run = tiny(from_functional(Engines), algorithm, cost=WEAR)
    assert run._parts.health._observers["agents"].setting.budget == budget


def test_each_check_has_a_rule_and_is_planted():
    assert tuple(RULES) == HEALTH_CHECKS
    assert {case.values[0] for case in SICK if not case.marks} == set(HEALTH_CHECKS)


def test_a_loss_without_any_gradient_is_an_error_that_says_so():
    run = tiny("games/bandit")
    for layer in run.losses["agents"].actor_network.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda layer, inputs, output: output.detach())
    with pytest.raises(BenchmarlError, match="No gradient reaches the weights that loss_objective"):
        run.run()


class FrozenActor(Callback):
    """Warms the critic up, while the actor stays as it is."""

    def on_setup(self):
        for weight in self.experiment.policy.parameters():
            weight.requires_grad_(False)


class Novelty(Extension):
    def intrinsic_reward(self, batch):
        return batch["next", self.group, "observation"][..., 0]


class ExploringConfig(MappoConfig):
    extensions = (Novelty,)


HEALTHY = {
    "a solved one-step game": lambda: small("games/bandit", lr=0.03, max_n_iters=20),
    "a zero-sum game": lambda: small(scenario(sick_runs.Tug), max_n_iters=6),
    "agents with ids": lambda: small(
        scenario(sick_runs.GlobalView), max_n_iters=5, observe_agent_id=True
    ),
    "a smoke test": lambda: tiny(scenario(sick_runs.ShapedByNothing), lr=1),
    "a frozen actor": lambda: small("games/bandit", callbacks=[FrozenActor()], max_n_iters=6),
}
HEALTHY_AND_SLOW = {
    "a noisy solved game": lambda: small(
        "games/bandit", lr=0.03, task_config={"noise": 1.0}, max_n_iters=60
    ),
    "a solved game with masks": lambda: small("games/masked", lr=0.02, max_n_iters=90),
    "a solved continuous game": lambda: small("games/meeting", lr=0.02, max_n_iters=90),
    "a local optimum": lambda: small("games/matrix", "maa2c", lr=0.1, max_n_iters=40),
    "separate weights": lambda: small(scenario(sick_runs.GlobalView), share_policy_params=False),
    "agents that act in turn": lambda: small(scenario(sick_runs.GlobalView), "mat"),
    "rounds of updates": lambda: small("games/meeting", "happo"),
    "delayed actor updates": lambda: small(
        "games/meeting", "matd3", off_policy_n_optimizer_steps=1
    ),
    "a frozen group": lambda: small("simple_tag", frozen_groups=["agent"]),
    "self-play": lambda: small("simple_tag", self_play=True),
    "an intrinsic reward alone": lambda: small(
        scenario(sick_runs.ShapedByNothing), ExploringConfig()
    ),
    "a sparse reward that is not found yet": lambda: small(
        "games/matrix",
        Maa2cConfig(baseline=False, entropy_coef=0),
        task_config={"payoff": [[float(i == j == 0) for j in range(200)] for i in range(200)]},
        max_n_iters=8,
    ),
}


@pytest.mark.parametrize(
    "name", [*HEALTHY, *(pytest.param(name, marks=slow) for name in HEALTHY_AND_SLOW)]
)
def test_this_is_no_sickness(name, capsys):
    run = (HEALTHY | HEALTHY_AND_SLOW)[name]()
    run.run()
    assert (list_lines(capsys), list_checks(run)) == ([], [])


def test_the_checks_change_nothing_and_depend_on_no_log():
    plain = small(**UNSTABLE, max_n_iters=6)
    unlogged = small(**UNSTABLE, max_n_iters=6, log_interval=10**6, loggers=[], evaluation=False)
    off = small(**UNSTABLE, max_n_iters=6, health={"enabled": False, "page": False})
    for run in (plain, unlogged, off):
        run.run()
    assert_same(weights(plain), weights(off))
    assert_same(*(run.state_dict()["benchmarl"]["health"] for run in (plain, unlogged)))
    assert list_checks(plain) and not list_checks(off)
    assert not (off.folder_name / "diagnostics.html").exists()


def test_a_check_can_be_silenced_even_when_resuming(capsys):
    run = small(**UNSTABLE, max_n_iters=6, health={"ignore": ["collapsed_entropy"]})
    run.run()
    assert list_checks(run) == ["exploding_kl"]
    patch = {"max_n_iters": 7, "health": {"ignore": ["exploding_kl"]}}
    resumed = Experiment.reload_from_file(run.folder_name, patch)
    resumed.run()
    assert (resumed.folder_name, list_checks(run)) == (run.folder_name, ["collapsed_entropy"])
    with pytest.raises(ConfigError, match="Did you mean exploding_kl"):
        tiny("games/bandit", health={"ignore": ["exploding_k"]})


@pytest.mark.parametrize("saved_at", [2, pytest.param(6, marks=slow)])
def test_a_finding_is_printed_once_although_the_run_is_killed_twice(saved_at, capsys):
    straight = small(**UNSTABLE, max_n_iters=8)
    for iteration in range(1, 8):
        straight.step()
        if iteration == saved_at:
            straight.save_checkpoint()
    folder = shutil.copytree(straight.folder_name, Path("first", straight.name))
    straight.run()
    assert len(list_lines(capsys)) == len(list_checks(straight)) == 2
    Experiment.reload_from_file(folder).step()
    resumed = Experiment.reload_from_file(shutil.copytree(folder, Path("second", straight.name)))
    resumed.run()
    assert list_lines(capsys) == []
    assert Status.read(resumed.folder_name).findings == Status.read(straight.folder_name).findings


def test_what_a_short_run_says_at_its_end_is_taken_back_if_it_goes_on_to_find_a_reward():
    class Late(Reach):
        def reward(self, agent):
            return super().reward(agent) * self.scale

    def make(iterations, scale):
        run = small(scenario(Late), max_n_iters=iterations, run_name="run")
        run.collector.env.base_env._env.scenario.scale = scale
        run.run()
        return list_checks(run)

    assert (make(5, scale=0.0), make(6, scale=1.0)) == (["constant_rewards"], [])


def test_a_checkpoint_from_before_the_checks_continues_and_is_not_taken_for_untrained():
    run = small("games/bandit", lr=0.05)
    run.run()
    checkpoint = read_checkpoint(path := newest_checkpoint(run.folder_name))
    del checkpoint["benchmarl"]["health"], checkpoint["benchmarl"]["logger"]["traces"]
    write_checkpoint(checkpoint, path)
    resumed = Experiment.reload_from_file(run.folder_name, {"max_n_iters": 17})
    resumed.run()
    assert resumed.logger.traces.points["train/agents/entropy"][0][1] < 0.04
    assert list_checks(resumed) == []


def test_a_run_that_continues_with_a_new_setting_starts_without_findings():
    run = small(**UNSTABLE, max_n_iters=5)
    run.run()
    fork = Experiment.reload_from_file(run.folder_name, {"lr": 1e-9, "max_n_iters": 6})
    fork.run()
    assert fork.folder_name != run.folder_name
    assert list_checks(run) and not list_checks(fork)


def test_a_run_that_diverges_says_what_it_had_seen():
    run = small("games/bandit", sick_runs.DetachedConfig())
    run.step()
    run.losses["agents"].critic_coeff.fill_(torch.nan)
    with pytest.raises(DivergedError):
        run.run()
    assert list_checks(run) == ["no_actor_gradient"]


@slow
@pytest.mark.parametrize("evaluation", [True, False])
def test_a_sweep_says_at_its_end_what_its_workers_have_found(evaluation, monkeypatch, capsys):
    monkeypatch.setattr("benchmarl.benchmark.sweep.LocalPool", InProcessPool)
    config = ExperimentConfig(**TINY | SMALL | {"lr": 0.5, "evaluation": evaluation})
    task = GamesTask.MEETING.get_from_yaml()
    results = Benchmark([MappoConfig()], MlpConfig([32]), [task], [0, 1], config).run(folder="out")
    assert all("exploding_kl" in [each.check for each in run.findings] for run in results.runs)
    assert "".join(capsys.readouterr()).count("The KL divergence is exploding") == 1
    assert format_status_table("out").count("The KL divergence is exploding") == 1
    config.health.ignore = ["exploding_kl"]  # These are the same runs, and so none is trained.
    again = Benchmark([MappoConfig()], MlpConfig([32]), [task], [0, 1], config).run(folder="out")
    assert again.runs == results.runs
