"""A study trains real runs exactly, survives faults, and ends with a preset and a page."""

import dataclasses
import os
import shutil
import signal
import statistics
from pathlib import Path

import pytest

from benchmarl.algorithms import IppoConfig, MappoLagrangianConfig, QmixConfig
from benchmarl.cli.commands import main
from benchmarl.environments import GamesTask, VmasTask, from_functional
from benchmarl.errors import BenchmarlError, ConfigError, RecordError
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from benchmarl.storage.status_files import Finding, Status, read_record
from benchmarl.storage.tuning_record import read_tuning
from benchmarl.tuning import tune
from benchmarl.tuning.record import StudyRecord
from support.browser import needs_browser, open_page
from support.cost_toys import WEAR, Engines
from support.helpers import assert_same, contents, json_points, outcome
from support.sweeps import TEST, TOY, InProcessPool, disturb_on_ray, held_workers, start, wait_for
from support.tiers import parametrize_tiered

SIZES = {
    "max_n_frames": 36,
    "on_policy_n_envs_per_worker": 4,
    "on_policy_collected_frames_per_batch": 4,
    "on_policy_minibatch_size": 4,
    "on_policy_n_minibatch_iters": 1,
    "off_policy_n_envs_per_worker": 2,
    "off_policy_collected_frames_per_batch": 4,
    "off_policy_train_batch_size": 4,
    "off_policy_n_optimizer_steps": 1,
    "evaluation_episodes": 4,
}
RATES = {"experiment.lr": "tag(log,interval(1e-3,1e-1))"}
COMMAND = ["algorithm=ippo", "task=games/bandit", *(w for w in TOY if "lr=" not in w)]


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr("benchmarl.benchmark.sweep.LocalPool", InProcessPool)


def small(algorithm=None, tasks=GamesTask.BANDIT, settings=(), **options):
    """Run a study of two trials on one seed, unless `options` ask for more."""
    config = ExperimentConfig(**SIZES | dict(settings))
    options = {"trials": 2, "seeds": 1, "space": RATES, "model_config": MlpConfig([4])} | options
    return tune(algorithm or IppoConfig(), tasks, config, **options)


def find_run(results, trial, seed=100_000):
    (folder,) = results.folder.glob(f"trials/trial{trial.number:03}_*_seed{seed}")
    return folder


class Troubled(Callback):
    """Raises `error` in the runs whose learning rate is 1, while the file `trouble` exists."""

    def __init__(self, error):
        self.error = error

    def on_batch_collected(self, batch):
        if self.experiment.config.lr == 1 and Path("trouble").exists():
            raise {"disk": OSError("No space left."), "markup": ValueError("<b>&_%")}[self.error]


@parametrize_tiered(
    ("algorithm", "task", "compile"),
    [
        (IppoConfig, GamesTask.BANDIT, "never"),
        (QmixConfig, GamesTask.TWO_STEP, "never"),
        (IppoConfig, GamesTask.MEETING, "always"),
    ],
    fast=lambda case: case[1] is GamesTask.BANDIT,
)
def test_a_promoted_trial_has_the_bits_of_a_straight_run_of_its_preset(
    in_process, algorithm, task, compile, capsys
):
    settings = {"lr": 0, "lr_schedule": "linear", "compile": compile}
    results = small(algorithm(), task, settings, trials=2, rungs=3)
    # With a rate of 0, trial 0 would show nothing about schedules.
    trial = next(trial for trial in results.trials[1:] if trial.state == "finished")
    config = ExperimentConfig(preset=results.preset, run_name="straight", evaluation_interval=4)
    config.lr, config.render = trial.settings["experiment.lr"], False
    run = Experiment(task.get_from_yaml(), algorithm(), None, 100_000, config)
    while run.frames_left:
        run.step()
    run.close()
    assert "Seed 100000 was used to tune" in capsys.readouterr().err
    straight = outcome("straight")
    assert_same(outcome(find_run(results, trial)), straight)
    means = [mean for _, mean in straight["csv"]["eval_reward_episode_reward_mean"]]
    expected = [means[0], statistics.fmean(means[1:3]), statistics.fmean(means[5:])]
    assert [rung[0][0] for rung in trial.scores] == pytest.approx(expected, abs=1e-6)
    tuning = read_tuning(read_record(Path("straight/config.yaml")), run.algorithm_name, "games/x")
    assert (tuning.trials, tuning.frames) == (2, results.frames)
    assert tuning.seeds == (100_000, 100_001, 100_002)


@pytest.mark.slow
def test_a_study_maximizes_and_keeps_only_the_finalists_checkpoints(in_process):
    sizes = {f"on_policy_{name}": 64 for name in ("n_envs_per_worker", "minibatch_size")}
    sizes |= {"on_policy_collected_frames_per_batch": 64, "max_n_frames": 64 * 18, "lr": 0}
    space = {"experiment.lr": [1e-9, 1e-8, 1e-7, 0.1]}
    results = small(settings=sizes, space=space, trials=5, seeds=2, rungs=2)
    assert results.winner.settings == {"experiment.lr": 0.1}
    assert statistics.fmean(results.winner.retest[0]) > 0.8
    saved = {path.parents[1].name for path in results.folder.glob("trials/*/checkpoints/*")}
    finalists = StudyRecord.read(results.folder).list_finalists()
    assert saved == {name for trial in finalists for name in trial.frames}
    assert len(saved) < len(list(results.folder.glob("trials/trial*")))


@pytest.mark.slow
def test_a_mean_over_groups_is_doubted_unless_the_others_are_opponents(in_process, capsys):
    task = VmasTask.SIMPLE_TAG.get_from_yaml()
    task.config["max_steps"] = 2
    for folder, opponents in (("both", {}), ("one", {"agent": "random"})):
        small(tasks=task, settings={"max_n_frames": 4, "opponents": opponents}, folder=folder)
        assert ("If they compete" in capsys.readouterr().err) == (not opponents)


@pytest.mark.slow
def test_a_run_that_a_callback_ends_keeps_its_final_score(in_process):
    class Stop(Callback):
        def on_batch_collected(self, batch):
            if self.experiment.total_frames == 8:
                self.experiment.stop()

    results = small(callbacks=[Stop], rungs=2)
    start = results.trials[0]
    assert set(start.frames.values()) == {8}
    assert start.scores[-1] == [[pytest.approx(Status.read(find_run(results, start)).latest_score)]]


@pytest.mark.slow
def test_a_sick_winner_is_named(in_process, capsys):
    results = small(settings={"max_n_frames": 4}, rungs=1)
    run = find_run(results, results.winner)
    findings = [Finding("exploding_kl", "agents", 4, "The KL is large.")]
    dataclasses.replace(Status.read(run), findings=findings).write(run)
    small(settings={"max_n_frames": 4}, rungs=1)
    assert f"Sick: {run.name}. The KL is large." in capsys.readouterr().out
    assert "Sick: trial" in results.page.read_text()


def test_a_diverged_trial_fails_alone(in_process):
    results = small(space={"experiment.rewards.scale": [1e38]}, rungs=1)
    assert [trial.state for trial in results.trials] == ["finished", "failed"]
    assert "finite" in results.trials[1].error
    assert "rewards.scale" not in results.preset.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("rungs", [1, 3])
def test_a_study_whose_trials_all_failed_starts_afresh_with_the_mended_code(in_process, rungs):
    class Bonus(Callback):
        is_broken = True

        def on_batch_collected(self, batch):
            if self.is_broken:
                batch["next", "agents", "reward"] *= -1
                if self.experiment.task.name == "MATRIX":
                    raise ValueError("A bug.")

    def study(folder):
        tasks, settings = [GamesTask.BANDIT, GamesTask.MATRIX], {"max_n_frames": 12}
        return small(tasks=tasks, settings=settings, callbacks=[Bonus], rungs=rungs, folder=folder)

    with pytest.raises(BenchmarlError, match=r"Every trial has failed.*A bug"):
        study("mended")
    failed = contents("mended/trials")
    Bonus.is_broken = False
    mended, fresh = study("mended"), study("fresh")
    assert mended.trials == fresh.trials
    for name in mended.trials[0].frames:
        assert_same(outcome(f"mended/trials/{name}"), outcome(f"fresh/trials/{name}"))
    (kept,) = Path("mended").glob("superseded_*/trials")
    assert sorted(contents(kept).values()) == sorted(failed.values())


@pytest.mark.slow
def test_a_full_disk_is_not_held_against_a_trial(in_process):
    options = {"callbacks": [(Troubled, {"error": "disk"})], "space": {"experiment.lr": [1]}}
    Path("trouble").touch()
    with pytest.raises(BenchmarlError, match=r"No space left.*Repeat the command"):
        small(**options)
    Path("trouble").unlink()
    assert [trial.state for trial in small(**options).trials] == ["finished"] * 2


def test_a_folder_is_refused_to_another_study_and_a_repeat_changes_nothing(in_process):
    def study(**options):
        return small(**{"rungs": 1, "settings": {"max_n_frames": 4}} | options)

    study()
    before = contents("study")
    for options, message in [
        ({"settings": {"max_n_frames": 8}}, "the budget was 4, and is now 8"),
        ({"seeds": 2}, "seeds was 1, and is now 2"),
        ({"algorithm": IppoConfig(lmbda=0.5)}, "algorithm.lmbda was not given"),
        ({"ranges": {"experiment.lr": [1, 2]}}, "the range of experiment.lr was"),
        ({"folder": "study/trials"}, "holds runs, but no study"),
    ]:
        with pytest.raises(ConfigError, match=message):
            study(**options)
    study(workers=1, round_size=4)
    assert contents("study") == before
    Path("mine").mkdir()
    Path("mine/study.yaml").write_text("notes: mine")
    with pytest.raises(RecordError, match="not written by a study"):
        study(folder="mine")
    Path("study/preset.yaml").write_text("experiment: {lr: 1}")
    with pytest.raises(RecordError, match="was changed after"):
        study(trials=3)


@pytest.mark.slow
def test_a_study_of_a_scripts_class_searches_its_field_and_notices_an_edit(in_process):
    @dataclasses.dataclass
    class ScaledConfig(IppoConfig):
        scale: float = 1.0
        offset = 0

        def get_algorithm(self, experiment):
            return IppoConfig(critic_coef=self.scale + self.offset).get_algorithm(experiment)

    options = {"space": None, "ranges": {"algorithm.scale": "interval(2,3)"}, "rungs": 1}
    results = small(ScaledConfig(), **options)
    assert {"algorithm.scale", "algorithm.clip_epsilon"} <= results.trials[1].settings.keys()
    fields = read_record(find_run(results, results.trials[1]) / "config.yaml")["algorithm"][
        "fields"
    ]
    assert 2 <= fields["scale"] == results.trials[1].settings["algorithm.scale"] <= 3
    ScaledConfig.offset = 1
    with pytest.raises(ConfigError, match=r"other code: .*offset"):
        small(ScaledConfig(), trials=3, **options)
    accepted = {"resume": {"accept_changes": True}}
    results = small(ScaledConfig(), settings=accepted, trials=3, **options)
    assert "Trials up to 1 began before this edit" in results.page.read_text()


@needs_browser
@pytest.mark.slow
def test_the_page_of_two_tasks_shows_users_text_as_text(in_process):
    Path("trouble").touch()
    space = {"experiment.lr": [1, 0.01, 0.1], "experiment.adam_extra_kwargs": [{}]}
    tasks, callbacks = [GamesTask.BANDIT, GamesTask.MATRIX], [(Troubled, {"error": "markup"})]
    results = small(tasks=tasks, space=space, callbacks=callbacks, trials=4, rungs=1)
    page = open_page(results.page)
    assert "ValueError: <b>&_%" in page.text
    assert not page.texts("b") and not page.texts("script")
    score = StudyRecord.read(results.folder).combine(results.winner.latest_scores)
    assert f"normalized score of {score:.4g}" in page.text
    assert len(page.texts("table[@id='trials']//tr")) == 5
    assert {"games/bandit", "games/matrix"} <= set(page.texts("table[@id='final']//td"))
    assert [img.get("src")[:19] for img in page.root.iter("img")] == ["data:image/svg+xml;"] * 2


@pytest.mark.slow
def test_a_killed_study_loses_no_run_and_ends_like_one_that_had_other_workers(in_process):
    command = [*COMMAND, "callbacks=[support.sweep_callbacks.Gate]", "--trials", "11"]
    main(["tune", *command, "--folder", "whole", "--together", "2"])

    def kill_at(gate):
        Path(gate).touch()
        process = start(*command, "--folder", "killed", "--workers", "2", command="tune")
        wait_for(held_workers, process)
        with pytest.raises(SystemExit, match="Another process is running the study"):
            main(["tune", *command, "--folder", "killed"])
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        Path(gate).unlink()
        return {path: path.stat().st_mtime_ns for path in Path("killed").glob("trials/*/log.txt")}

    kill_at("gate_100000_4")  # Between the two rungs of the first round.
    logs = kill_at("gate_100001_3")  # In the final.
    assert {trial.state for trial in StudyRecord.read(Path("killed")).trials} == {
        "stopped",
        "finished",
    }
    main(["tune", *command, "--folder", "killed"])
    assert StudyRecord.read(Path("killed")) == StudyRecord.read(Path("whole"))
    assert Path("killed/preset.yaml").read_text() == Path("whole/preset.yaml").read_text()
    searched = {path: time for path, time in logs.items() if path.parent.name.endswith("100000")}
    assert len(searched) == 11
    assert {path: path.stat().st_mtime_ns for path in searched} == searched


@pytest.mark.slow
def test_a_sweep_gives_each_algorithm_its_own_study_and_survives_a_move(in_process, capsys):
    for name in ("ippo", "iql"):
        command = [*COMMAND, f"algorithm={name}", "--trials", "2", "--rungs", "1", "--seeds", "1"]
        main(["tune", *command[1:], "--folder", f"studies/{name}"])
    sweep = ["sweep", "algorithm=ippo,iql", "task=games/bandit", "seed=0,100001"]
    capsys.readouterr()
    main([*sweep, "preset=studies"])
    assert "Seed 100001 was used to tune" in capsys.readouterr().err
    for name in ("ippo", "iql"):
        (file,) = Path("sweep").glob(f"{name}_*_seed0/config.yaml")
        fields = read_record(file)["experiment"]["fields"]
        winner = StudyRecord.read(Path("studies", name)).find_winner()
        assert (fields["lr"], fields["tuning.algorithm"]) == (
            winner.settings["experiment.lr"],
            name,
        )
    Path("studies").rename("é, moved")
    main([*sweep, "preset='é, moved'"])
    assert "4 finished, 0 to resume, 0 new" in capsys.readouterr().err
    shutil.rmtree("é, moved")
    main(["resume", str(file.parent), "experiment.max_n_iters=7"])


@pytest.mark.exhaustive
def test_on_ray_a_killed_worker_and_ctrl_c_change_no_trial(in_process):
    command = ["tune", *COMMAND, "callbacks=[support.sweep_callbacks.Gate]", "--trials", "2"]
    command += ["--seeds", "1", "--rungs", "2"]
    disturb_on_ray(*command, "--folder", "ray", "--workers", "1")
    main([*command, "--folder", "local"])
    assert StudyRecord.read(Path("ray")) == StudyRecord.read(Path("local"))


def test_a_stored_study_is_recognized_and_gives_its_preset(capsys):
    shutil.copytree(TEST / "fixtures" / "study_1", "study")
    stored = Path("study/preset.yaml").read_text()
    Path("study/preset.yaml").unlink()
    config = ExperimentConfig(max_n_frames=24, on_policy_collected_frames_per_batch=10)
    results = tune(IppoConfig(), GamesTask.BANDIT, config, trials=3)
    assert "of which 3 have ended" in capsys.readouterr().err
    assert results.preset.read_text() == stored
    assert not Path("study/trials").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_a_study_of_an_algorithm_that_learns_from_a_cost_goes_by_its_budget():
    task, settings = from_functional(Engines), {"cost": WEAR}
    results = small(MappoLagrangianConfig(), task, settings, space=None)
    assert {"algorithm.multiplier_lr", "algorithm.multiplier_gain"} < results.winner.settings.keys()
    assert StudyRecord.read(results.folder).cost_budget == 1
    for trial in results.trials:
        run = json_points(find_run(results, trial))
        last_third = [statistics.fmean(run[f"step_{i}"]["episode_cost"]) for i in range(6, 10)]
        assert trial.costs[-1] == [[pytest.approx(statistics.fmean(last_third))]]
    cost = statistics.fmean(results.winner.latest_costs[0])
    assert f"The winner has a cost of {cost:.3g}" in results.page.read_text()

    assert not small(IppoConfig(), task, settings, folder="plain").winner.costs
    with pytest.raises(ConfigError, match="cannot be searched"):
        small(MappoLagrangianConfig(), task, settings, space={"experiment.cost.budget": [1, 2]})
