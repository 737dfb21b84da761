"""A user's losses, models and optimizers give the eager results in a compiled run."""

import dataclasses

import pytest
import torch
from torch import nn

import benchmarl
from benchmarl import provenance
from benchmarl.algorithms import Mappo, MappoConfig
from benchmarl.compilation import api
from benchmarl.compilation.trace.python_guards import Guards
from benchmarl.environments import task_config_registry
from benchmarl.experiment import Callback
from benchmarl.models import MlpConfig
from benchmarl.reporting import write_report
from support.compiling import (
    ChangeAfterIterations,
    assert_trains_like_eager,
    find_source_line,
    make_faulty_backend,
    slow,
)
from support.helpers import assert_same, outcome, trained, weights
from support.toys import Reach, ScenarioTask

SCALE = {"value": 1.0}


def make_weighted_mappo(weight):
    """Return a MAPPO config whose objective is multiplied by `weight(algorithm)`."""

    class Weighted(Mappo):
        def process_loss_vals(self, group, loss_vals):
            return loss_vals.set("loss_objective", weight(self) * loss_vals["loss_objective"])

    @dataclasses.dataclass
    class WeightedConfig(MappoConfig):
        @staticmethod
        def associated_class():
            return Weighted

    return WeightedConfig()


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_updates")
@pytest.mark.parametrize(
    "weight",
    [
        lambda algorithm: 1 if algorithm.experiment.collector._frames < 40 else -1,
        lambda algorithm: (
            200 * algorithm.experiment.optimizers["agents"]["loss_critic"].param_groups[0]["lr"] - 1
        ),
    ],
    ids=["the collector", "an optimizer"],
)
def test_a_loss_may_read_any_part_of_the_experiment(weight):
    run = assert_trains_like_eager(
        lambda: {"task": "games/bandit", "algorithm": make_weighted_mappo(weight)},
        lr_schedule="linear",
    )
    assert run.learners["agents"].compiler.active


def test_a_loss_that_reads_nothing_that_changes_is_traced_once(monkeypatch):
    parts, trace = [], api.Compiler.trace
    monkeypatch.setattr(
        api.Compiler,
        "trace",
        lambda self, *rest: parts.append(self.part) or trace(self, *rest),
    )
    algorithm = make_weighted_mappo(lambda algorithm: algorithm.experiment.config.gamma)
    trained("games/bandit", algorithm, compile="always", max_n_iters=6, evaluation=False)
    assert parts.count("The update of agents") == 1
    assert parts.count("Collection") <= 2


@pytest.mark.usefixtures("compile_only_updates")
def test_a_value_that_changes_at_every_update_ends_tracing(monkeypatch):
    class Counts(Callback):
        def on_train_step(self, batch, group):
            SCALE["value"] += 1

    monkeypatch.setattr(api, "INITIAL_RECOMPILE_LIMIT", 2)
    monkeypatch.setitem(SCALE, "value", 0)
    algorithm = make_weighted_mappo(lambda _: SCALE["value"] < 1000)
    run = trained("games/bandit", algorithm, callbacks=[Counts()], compile="always", max_n_iters=1)
    assert "keeps changing" in run.learners["agents"].compiler.graph_break_reason


class SignFlipper(torch.optim.SGD):
    def step(self):
        super().step()
        SCALE["value"] = -SCALE["value"]


@pytest.mark.usefixtures("compile_only_updates")
def test_what_an_optimizer_changes_between_updates_is_seen(monkeypatch):
    def replace(run):
        parameters = run.optimizers["agents"]["loss_critic"].param_groups[0]["params"]
        flipper = SignFlipper(parameters, lr=0.01)
        run.optimizers["agents"]["loss_critic"] = flipper

    def make():
        monkeypatch.setitem(SCALE, "value", 1.0)
        algorithm = make_weighted_mappo(lambda _: SCALE["value"])
        return {
            "task": "games/bandit",
            "algorithm": algorithm,
            "callbacks": [ChangeAfterIterations([5], replace)],
        }

    assert assert_trains_like_eager(make).learners["agents"].compiler.active


def test_a_built_in_run_has_no_user_code_to_guard_at_every_call():
    run = trained("balance", compile="always", max_n_iters=1, evaluation=False)
    traced = [*run.learners["agents"].update.compute_gradients._specializations.values()]
    traced += run.collector.stepper._compiled_loop._traces.values()
    assert len(traced) > 1
    assert not any(each.guards.saw_user_code for each in traced)


def test_the_list_of_shipped_files_is_complete():
    """A source file that is missing from `shipped_files.txt` counts as the user's code."""
    files = {path.relative_to(provenance.PACKAGE) for path in provenance.PACKAGE.rglob("*.py")}
    assert set(provenance.MANIFEST.read_text().split()) == set(map(str, files))
    assert provenance.is_shipped(Mappo)
    assert provenance.is_user_file(str(provenance.PACKAGE / "algorithms" / "mine.py"))
    assert not provenance.is_user_code(nn.Linear)


class KeepsItsInput(nn.Linear):
    def forward(self, x):
        self.last_input = x.detach()
        return super().forward(x)


def test_the_line_that_keeps_a_tensor_on_a_model_is_named():
    model = MlpConfig([8], layer_class=KeepsItsInput)
    run = trained("games/bandit", model=model, compile="always", max_n_iters=1, evaluation=False)
    for part in (run.collector, run.learners["agents"]):
        assert "self.last_input =" in find_source_line(part.compiler.graph_break_reason)


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE["value"]


def test_a_loaded_policy_follows_a_global(monkeypatch):
    run = trained(ScenarioTask(Reach), model=MlpConfig([8], layer_class=Scaled), max_n_iters=1)
    policy, seen = benchmarl.load_policy(run.folder_name), {"agents": torch.ones(1, 2, 2)}
    assert policy.act(seen)["agents"].any()
    monkeypatch.setitem(SCALE, "value", 0.0)
    assert not policy.act(seen)["agents"].any()


class ReadsTheScale(Reach):
    def reward(self, agent):
        return super().reward(agent) + SCALE["value"]


@pytest.fixture
def rechecks_every_third_iteration(monkeypatch):
    monkeypatch.setattr(api, "CALLS_BETWEEN_RECHECKS", 30)
    monkeypatch.setitem(SCALE, "value", 1.0)


@pytest.mark.usefixtures("rechecks_every_third_iteration")
@pytest.mark.parametrize(
    ("part", "make"),
    [
        slow("Collection", lambda: {"task": ScenarioTask(ReadsTheScale)}),
        (
            "The update of agents",
            lambda: {
                "task": "games/bandit",
                "algorithm": make_weighted_mappo(lambda _: SCALE["value"]),
            },
        ),
    ],
)
def test_a_recheck_finds_a_value_that_the_guards_miss(part, make, monkeypatch, capsys):
    monkeypatch.setattr(Guards, "hold", lambda *_: True)
    change = ChangeAfterIterations([3], lambda _: SCALE.update(value=2.0))
    settings = {"compile": "always", "evaluation_interval": 96}
    run = trained(**make(), callbacks=[change], **settings, max_n_iters=8)
    stderr = capsys.readouterr().err
    assert f"at 60 frames disagreed with compiled code ({part}:" in stderr
    assert stderr.count("results after frame 24 are in doubt") == 1
    assert "compiled (" not in run.compile_report()
    SCALE["value"] = 1.0
    trained(**make(), callbacks=[change], **settings, max_n_iters=9, restore_file=run.folder_name)
    notes = write_report(run.folder_name, resamples=100).notes
    assert [note.kind for note in notes if "after frame 24" in note.text] == ["In doubt"]


@pytest.mark.slow
@pytest.mark.usefixtures("rechecks_every_third_iteration")
def test_a_recheck_finds_a_back_end_that_goes_wrong_late(monkeypatch, capsys):
    monkeypatch.setattr(api, "select_backend", make_faulty_backend(lambda: SCALE["value"]))
    change = ChangeAfterIterations([1], lambda _: SCALE.update(value=1.05))
    trained(ScenarioTask(Reach), callbacks=[change], compile="always", evaluation=False)
    assert "at 24 frames disagreed with compiled code (Collection:" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["games/bandit", slow("navigation"), slow("gymnasium/cartpole")])
def test_rechecks_change_no_bit(task, monkeypatch):
    def run():
        chosen = task_config_registry[task].get_from_yaml() if "/" in task else task
        return trained(chosen, compile="always", evaluation=task != "games/bandit")

    rarely, mismatches = run(), []
    record = api.Compiler.record_recheck

    def record_and_note(compiler, mismatch):
        # Resets are rechecked only in the iterations that have one.
        if mismatch or not compiler.part.startswith("Resets"):
            mismatches.append(mismatch)
        record(compiler, mismatch)

    monkeypatch.setattr(api, "CALLS_BETWEEN_RECHECKS", 1)
    monkeypatch.setattr(api.Compiler, "record_recheck", record_and_note)
    often = run()
    assert_same(weights(rarely), weights(often))
    # Five parts are rechecked in each of four iterations, and so is each of three evaluations.
    assert mismatches == [None] * (4 * 5 + (3 if often.config.evaluation else 0))
    if often.config.evaluation:
        assert_same(outcome(rarely.folder_name), outcome(often.folder_name))


class CountingLinear(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        MlpConfig([8], layer_class=CountingLinear),
        MlpConfig([8], norm_class=nn.BatchNorm1d, norm_kwargs={"num_features": 8}),
    ],
)
def test_a_model_with_side_effects_runs_eagerly(model):
    run = trained(ScenarioTask(Reach), model=model, compile="always")
    assert not run.collector.compiler.active
    assert not run.learners["agents"].compiler.active


class Annealed(Mappo):
    def process_loss_vals(self, group, loss_vals):
        weight = 1 if self.experiment.n_iters_performed < 3 else -1
        return loss_vals.set("loss_objective", weight * loss_vals["loss_objective"])


class AnnealedConfig(MappoConfig):
    @staticmethod
    def associated_class():
        return Annealed


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_updates")
def test_a_users_loss_may_read_the_experiment():
    run = assert_trains_like_eager(
        lambda: {"task": ScenarioTask(Reach), "algorithm": AnnealedConfig()}
    )
    assert run.learners["agents"].compiler.active


class Counting(Mappo):
    updates = 0

    def process_loss_vals(self, group, loss_vals):
        self.updates += 1
        return loss_vals.set("loss_objective", (-1) ** self.updates * loss_vals["loss_objective"])


class CountingConfig(MappoConfig):
    @staticmethod
    def associated_class():
        return Counting


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_updates")
def test_a_counter_in_a_users_loss_counts_the_updates_and_is_named():
    run = assert_trains_like_eager(
        lambda: {"task": ScenarioTask(Reach), "algorithm": CountingConfig()}
    )
    assert run.algorithm.updates == 8 * 4
    assert "self.updates += 1" in find_source_line(
        run.learners["agents"].compiler.graph_break_reason
    )


class Fading(Mappo):
    def after_update(self, group):
        loss, _ = self.get_loss_and_updater(group)
        loss.loss_critic_type = "l1" if loss.loss_critic_type == "l2" else "l2"


class FadingConfig(MappoConfig):
    @staticmethod
    def associated_class():
        return Fading


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_updates")
def test_what_an_algorithm_changes_after_each_update_is_seen():
    run = assert_trains_like_eager(
        lambda: {"task": ScenarioTask(Reach), "algorithm": FadingConfig()}
    )
    assert run.learners["agents"].compiler.active


@pytest.mark.usefixtures("compile_only_updates")
def test_a_hook_that_a_callback_puts_on_a_gradient_is_called():
    def mask(run):
        next(run.policy.parameters()).register_hook(lambda gradient: 0 * gradient)

    run = assert_trains_like_eager(
        lambda: {"task": ScenarioTask(Reach), "callbacks": [ChangeAfterIterations([2], mask)]}
    )
    assert "has a hook" in run.learners["agents"].compiler.graph_break_reason


@pytest.mark.usefixtures("compile_only_updates")
def test_early_stopping_on_kl_ends_after_the_same_update():
    algorithm = MappoConfig(target_kl=1e-3)
    run = assert_trains_like_eager(lambda: {"task": ScenarioTask(Reach), "algorithm": algorithm})
    assert run.learners["agents"].compiler.active
    assert 8 < run.learners["agents"].compiler.calls < 8 * 4


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_updates")
def test_a_change_after_each_update_is_seen():
    class Flip(Callback):
        def on_train_step(self, batch, group):
            loss = self.experiment.losses[group]
            loss.loss_critic_type = "l1" if loss.loss_critic_type == "l2" else "l2"

    run = assert_trains_like_eager(lambda: {"task": ScenarioTask(Reach), "callbacks": [Flip()]})
    assert run.learners["agents"].compiler.active
