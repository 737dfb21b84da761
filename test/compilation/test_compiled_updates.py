"""An iteration's updates in one call equal the same updates one by one, and the eager ones."""

import copy
import dataclasses

import pytest
import torch
from torch import optim

from benchmarl.algorithms import (
    HappoConfig,
    Iql,
    IqlConfig,
    Mappo,
    MappoConfig,
    MasacConfig,
    Matd3Config,
)
from benchmarl.compilation.api import INITIAL_RECOMPILE_LIMIT, Compiler
from benchmarl.errors import DivergedError
from benchmarl.experiment import Callback
from benchmarl.models import GruConfig, MlpConfig
from benchmarl.training import compiled_step, minibatches
from benchmarl.training.compiled_step import OPTIMIZERS
from benchmarl.training.optimizers import step_optimizers
from benchmarl.training.update import Update
from support.compiling import ChangeAfterIterations, find_source_line, slow, split_tiers
from support.helpers import LEARNERS, assert_same, tiny, trained

pytestmark = pytest.mark.usefixtures("compile_only_updates")

SETTINGS = {"evaluation": False, "off_policy_n_optimizer_steps": 5, "lr_schedule": "linear"}
IN_ONE_CALL = "in one call, with the optimizer."


class Records(Callback):
    """Keeps what `on_train_end` gets."""

    def __init__(self):
        super().__init__()
        self.values = []

    def on_train_end(self, training_td, group):
        self.values.append(dict(training_td.items(True, True)))


class Watches(Callback):
    def on_train_step(self, batch, group):
        return None


def train(task, algorithm, *, compile="always", callbacks=(), **settings):
    """Return a trained run, and everything that its updates have produced."""
    records = Records()
    callbacks = [*copy.deepcopy(callbacks), records]
    settings = {**SETTINGS, **settings, "compile": compile, "callbacks": callbacks}
    run = trained(task, copy.deepcopy(algorithm), **settings)
    results = {"values": records.values}
    for group, learner in run.learners.items():
        state = learner.state_dict()
        results[group] = {
            "tensors": {k: v for k, v in state["loss"].items() if torch.is_tensor(v)},
            "optimizers": {name: each["state"] for name, each in state["optimizers"].items()},
            "counts": [state["algorithm"].get("updates", 0)],
        }
        results[group]["counts"].append((state["target_updater"] or {}).get("counter", 0))
    return run, results


@pytest.fixture
def check(monkeypatch):
    """Compare the three ways. Return the report, and how many updates went through Python."""
    in_python, call = [], Update.__call__
    monkeypatch.setattr(Update, "__call__", lambda *args: in_python.append(1) or call(*args))

    def check(task, algorithm, *, callbacks=(), **settings):
        run, in_one_call = train(task, algorithm, callbacks=callbacks, **settings)
        count = len(in_python)
        watched, one_by_one = train(task, algorithm, callbacks=[*callbacks, Watches()], **settings)
        assert "one by one, because a callback defines on_train_step" in watched.compile_report()
        assert_same(in_one_call, one_by_one)
        _, eager = train(task, algorithm, callbacks=callbacks, compile="never", **settings)
        torch.testing.assert_close(in_one_call, eager, rtol=2e-3, atol=2e-4)
        return describe(run), count

    return check


def describe(run):
    return next(iter(run.learners.values())).report()[1].partition(": ")[2]


def test_only_the_first_updates_and_a_recheck_go_through_python(check):
    # The first creates the optimizer's state, and the second compiles its step.
    assert check("games/bandit", "mappo") == (IN_ONE_CALL, 3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("algorithm", LEARNERS)
def test_every_algorithm_runs_in_one_call(algorithm, check):
    # Attention has gradients near 0, whose rounding Adam magnifies.
    settings = {"adam_eps": 1e-4} if algorithm in ("mat", "sable") else {}
    if algorithm == "sable":  # At 0.01, even two eager runs that differ by a rounding diverge.
        settings["lr"] = 1e-4
    way, in_python = check("simple_spread", algorithm, **settings)
    assert way == IN_ONE_CALL or (algorithm == "rainbow" and "prioritized" in way)
    assert in_python <= 12 or algorithm == "rainbow"


HARD = {"soft_target_update": False, "hard_target_update_frequency": 3}
CASES = {
    "hard targets": ("games/bandit", "iql", HARD),
    "a delayed actor": ("simple_spread", Matd3Config(), HARD),
    "a smaller last minibatch": ("games/bandit", "ippo", {"on_policy_minibatch_size": 5}),
    "noise between epochs": ("simple_spread", MappoConfig(entropy_coef=0.1), {}),
    "the KL stop": (
        "games/bandit",
        MappoConfig(target_kl=1e-3),
        {"on_policy_n_minibatch_iters": 4},
    ),
    "rounds": ("games/bandit", HappoConfig(target_kl=1e-3), {}),
    "a clamped temperature": ("games/bandit", MasacConfig(min_alpha=0.95, max_alpha=1.02), {}),
    "normalized replay": (
        "simple_spread",
        "qmix",
        {"normalize_observations": True, "normalize_rewards": True},
    ),
    "sequences": ("simple_spread", "vdn", {"model": GruConfig(4), "sequence_length": 4}),
    "n-step returns": ("simple_spread", IqlConfig(n_step=3), {}),
}


@pytest.mark.parametrize("case", split_tiers(CASES, "hard targets", "the KL stop"))
def test_what_differs_between_updates_stays_in_the_call(case, check, monkeypatch):
    monkeypatch.setattr(minibatches, "MAX_SAMPLED_ELEMENTS", 6 * 42 * 2)
    task, algorithm, settings = CASES[case]
    way, in_python = check(task, algorithm, **settings)
    assert way == IN_ONE_CALL
    assert in_python < (16 if case == "rounds" else 8)


KEYWORDS = [
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True, "eps": 1e-3}),
]


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        *(slow(*case) for case in KEYWORDS),
        *(pytest.param(kind, {}, marks=pytest.mark.exhaustive) for kind in OPTIMIZERS),
    ],
)
def test_each_optimizer_keeps_its_own_formula_and_state(kind, keywords, check):
    settings = {"optimizer_class": kind, "optimizer_kwargs": keywords, "model": MlpConfig([40])}
    assert check("games/bandit", "iql", **settings)[0] == IN_ONE_CALL


def test_a_learning_rate_needs_no_new_graph_and_may_be_zero():
    run = tiny("games/bandit", "iql", compile="always", **SETTINGS)
    run.step()
    run.step()
    run.config.lr_schedule, (optimizer,) = "constant", run.optimizers["agents"].values()
    optimizer.param_groups[0]["lr"] = 0
    before = copy.deepcopy(optimizer.param_groups[0]["params"])
    run.step()
    assert_same(before, optimizer.param_groups[0]["params"])
    compiler = run.learners["agents"].update.compilers["optimizer step"]
    assert (len(compiler.state_dict()["trusted"]), compiler.calls) == (1, 14)


def test_adams_bias_correction_is_as_precise_as_torchs():
    weights = [torch.zeros(40, requires_grad=True) for _ in range(2)]
    eager, compiled = (optim.Adam([weight], lr=1, fused=True) for weight in weights)
    compiler = Compiler("The update", enabled=True, retry_unavailable=False, log=print)
    step, gradients = compiled_step.CompiledStep({"": compiled}, None, compiler), [torch.ones(40)]
    step_optimizers([eager, compiled], 2 * gradients, ())
    step_optimizers([eager], gradients, ())
    assert step.run(gradients, frozenset())
    torch.testing.assert_close(*weights, rtol=5e-7, atol=0)


def reload_state(run):
    for optimizer in run.optimizers["agents"].values():
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def clear_state(run):
    for optimizer in run.optimizers["agents"].values():
        optimizer.state.clear()


def change_settings(run):
    run.optimizers["agents"]["loss"].param_groups[0]["betas"] = 0.5, 0.6
    run.target_updaters["agents"].eps = 0.5


def move_weights(run):
    for parameter in run.optimizers["agents"]["loss"].param_groups[0]["params"]:
        parameter.data = 2 * parameter.data


@pytest.mark.parametrize(
    "change",
    split_tiers([change_settings, reload_state, clear_state, move_weights], change_settings),
)
def test_what_a_callback_does_to_an_optimizer_is_seen(change, check):
    callbacks = [ChangeAfterIterations([2], change)]
    assert check("games/bandit", "iql", callbacks=callbacks)[0] == IN_ONE_CALL


def freeze_like_layers_in_turn(run):
    parameters = run.optimizers["agents"]["loss"].param_groups[0]["params"]
    first, second = (p for p in parameters if p.shape[-2:] == (8, 8))
    first.requires_grad_(run.n_iters_performed % 2 == 0)
    second.requires_grad_(not first.requires_grad)


def move_the_border_between_groups(run):
    optimizer = run.optimizers["agents"]["loss"]
    if len(optimizer.param_groups) == 1:
        optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0})
    else:
        optimizer.param_groups[1]["params"].insert(0, optimizer.param_groups[0]["params"].pop())


@pytest.mark.slow
@pytest.mark.parametrize("change", [freeze_like_layers_in_turn, move_the_border_between_groups])
def test_each_gradient_and_learning_rate_reaches_its_own_parameter(change, check):
    settings = {"model": MlpConfig([8, 8, 8]), "lr_schedule": "constant", "lr": 0.01}
    callbacks = [ChangeAfterIterations([0, 1, 2], change)]
    assert check("games/bandit", "iql", callbacks=callbacks, **settings)[0] == IN_ONE_CALL


def test_a_tensor_as_the_rate_of_the_targets_is_left_to_torchrl():
    run = tiny("games/bandit", "iql", compile="always", **SETTINGS)
    run.target_updaters["agents"].eps = torch.tensor(0.5)
    assert "eps is a tensor" in run.learners["agents"].update.step.find_obstacle()


def subclass_mappo(**methods):
    algorithm = type("Own", (Mappo,), methods)

    @dataclasses.dataclass
    class OwnConfig(MappoConfig):
        @staticmethod
        def associated_class():
            return algorithm

    return OwnConfig()


def get_weight(algorithm):
    return next(algorithm.get_policy_for_loss("agents").parameters())


def shrink(self, group):
    get_weight(self).data.mul_(0.9 if self.experiment.n_iters_performed < 2 else 1.1)


def shrink_if_large(self, group):
    if get_weight(self).sum() * 200 % 2 > 1:
        get_weight(self).data.mul_(0.9)


def stop_on_clipping(self, group, loss_vals):
    return loss_vals["kl_approx"].abs() > 0.01


def branch_in_the_loss(self, group, loss_vals):
    if loss_vals["loss_objective"] > 0:
        loss_vals["loss_critic"] = 2 * loss_vals["loss_critic"]
    return loss_vals


@pytest.mark.filterwarnings("ignore:The algorithm stopped")
@pytest.mark.parametrize(
    "methods",
    [
        {"after_update": shrink},
        slow({"after_update": shrink_if_large}),
        slow({"stops_updating": stop_on_clipping}),
        slow({"process_loss_vals": branch_in_the_loss}),
    ],
    ids=lambda methods: next(iter(methods.values())).__name__,
)
def test_a_users_hook_joins_if_it_can_be_traced(methods, check):
    way, in_python = check("games/bandit", subclass_mappo(**methods))
    assert way == IN_ONE_CALL
    assert in_python < 16


def count_in_python(self, group):
    self.count = getattr(self, "count", 0) + 1
    get_weight(self).data.mul_(1 - 0.01 * self.count)


def stop_on_a_number(self, group, loss_vals):
    return loss_vals["kl_approx"].item() > 0.01


def log_more(self, group, loss_vals):
    loss_vals["twice"] = 2 * loss_vals["kl_approx"]
    return False


def add_noise(self, group):
    get_weight(self).data.add_(0.01 * torch.randn_like(get_weight(self)))


@pytest.mark.filterwarnings("ignore:The algorithm stopped")
@pytest.mark.parametrize(
    ("methods", "reason"),
    [
        slow({"after_update": count_in_python}, "self.count ="),
        slow({"after_update": add_noise}, "draws random numbers"),
        slow({"stops_updating": stop_on_a_number}, "into a Python number"),
        slow({"stops_updating": log_more}, "changes the values"),
        slow({"resting_parameters": lambda self, group: [get_weight(self)]}, "resting_parameters"),
    ],
)
def test_any_other_hook_runs_between_the_updates(methods, reason, check):
    way, in_python = check("games/bandit", subclass_mappo(**methods))
    assert way.startswith("one by one")
    assert reason in way or reason in find_source_line(way)
    assert in_python > 4


class ReadsTheCounter(Iql):
    def process_loss_vals(self, group, loss_vals):
        counter = self.get_loss_and_updater(group)[1].counter
        return loss_vals.set("loss", (1 + counter) * loss_vals["loss"])


class ReadsTheCounterConfig(IqlConfig):
    @staticmethod
    def associated_class():
        return ReadsTheCounter


@pytest.mark.slow
def test_a_loss_may_read_a_count_that_the_updates_advance(check):
    settings = {**HARD, "hard_target_update_frequency": 2, "max_n_iters": 2}
    check("games/bandit", ReadsTheCounterConfig(), **settings)


@pytest.mark.slow
def test_a_callback_that_watches_does_not_use_up_the_recompile_limit():
    settings = {**HARD, "hard_target_update_frequency": 2, "max_n_iters": 2}
    settings["off_policy_n_optimizer_steps"] = INITIAL_RECOMPILE_LIMIT + 1
    alone, watched = (
        train("games/bandit", ReadsTheCounterConfig(), callbacks=callbacks, **settings)
        for callbacks in ([], [Watches()])
    )
    assert watched[0].learners["agents"].compiler.active
    assert_same(alone[1], watched[1])


def test_a_step_clears_the_gradients_and_marks_the_weights_as_changed():
    run = tiny("games/bandit", "iql", compile="always", **SETTINGS)
    run.step()
    weight = get_weight(run.algorithm)
    weight.sum().backward()
    outdated = weight.square().sum()
    run.step()
    assert weight.grad is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outdated.backward()


def add_step_hook(run):
    def halve(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data.mul_(0.5)

    run.optimizers["agents"]["loss"].register_step_post_hook(halve)


def patch_the_updater(run):
    run.target_updaters["agents"].step = lambda: None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"), [(add_step_hook, "step hook"), (patch_the_updater, "target updater")]
)
def test_a_step_that_is_patched_later_is_called(change, reason, check):
    way, _ = check("games/bandit", "iql", callbacks=[ChangeAfterIterations([2], change)])
    assert reason in way


@pytest.mark.parametrize("algorithm", split_tiers(["masac", "iql"], "iql"))
def test_replaying_torchs_step_where_it_is_not_compiled_changes_no_bit(algorithm, monkeypatch):
    monkeypatch.setattr(compiled_step, "MAX_WEIGHTS", 0)
    run, replayed = train("games/bandit", algorithm)
    assert run.learners["agents"].update.optimizer_replay.kernels.is_complete
    monkeypatch.setattr(Update, "has_standard_optimizers", lambda _: False)
    assert_same(replayed, train("games/bandit", algorithm)[1])


def test_a_gradient_that_is_not_finite_is_never_applied():
    run = tiny("games/bandit", "iql", compile="always", **SETTINGS)
    run.step()
    learner = run.learners["agents"]
    learner.buffer.storage.list_columns()["next", "agents", "reward"].source[0] = torch.inf
    with pytest.raises(DivergedError, match="loss of group 'agents' is inf"):
        run.step()
    state = learner.state_dict()
    steps = {each["step"].item() for each in state["optimizers"]["loss"]["state"].values()}
    assert steps == {learner.compiler.calls - 1}
    assert all(parameter.isfinite().all() for parameter in learner.loss.parameters())
