"""An extension adds a loss, a reward and logged values to any algorithm."""

import dataclasses
import re
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn

from benchmarl.algorithms import (
    EnsembleAlgorithmConfig,
    Extension,
    IppoConfig,
    Mappo,
    MappoConfig,
    algorithm_config_registry,
)
from benchmarl.environments import from_functional, from_pettingzoo
from benchmarl.environments.functional import FunctionalEnv, Group, Observation, Transition
from benchmarl.errors import ConfigError, DivergedError
from benchmarl.models import GruConfig, MlpConfig, SequenceModelConfig
from support.algorithm_toys import Batches
from support.compiling import assert_trains_like_eager, slow
from support.env_toys import ComeAndGo, Relay
from support.extension_toys import Surprise, SurpriseFields, extend
from support.helpers import LEARNERS, assert_differ, assert_same, scalars, tiny, trained, weights
from support.manual_pages import read_blocks
from support.processes import python
from support.restore_cases import WHOLE_EPISODES
from support.restoring import train_and_restore
from support.tiers import parametrize_tiered
from support.toy_learning import SIZES, greedy_return, start_game

EXAMPLE = next(block.code for block in read_blocks("docs/methods.md") if block.file_name)
QUIET = {"evaluation": False, "compile": "never"}


def small_gru():
    return GruConfig(5, mlp_num_cells=[8])


def make_extension(**hooks):
    return type("Probe", (Extension,), hooks)


def own_weights(run):
    return {
        "agents": [p.detach().clone() for p in run.extensions["agents"]["surprise"].parameters()]
    }


class Time(Extension):
    """Pays the time that `Toy` shows, times 100, and logs it."""

    def intrinsic_reward(self, batch):
        return 100 * batch[self.group, "observation"][..., 0]

    def logged_values(self, minibatch):
        return {"time": minibatch[self.group, "observation"][..., 0]}


@parametrize_tiered("name", LEARNERS, fast=["mappo", "qmix"])
def test_every_algorithm_trains_an_extension_and_is_unchanged_by_a_bonus_of_zero(name):
    plain, zero = (
        trained("balance", a, **QUIET) for a in (name, extend(name, Surprise, bonus=0.0))
    )
    assert_same(weights(plain), weights(zero))

    run = tiny("balance", extend(name, Surprise), **QUIET)
    before = own_weights(run)
    run.run()
    assert_differ(weights(plain), weights(run))
    assert not any(map(torch.equal, before["agents"], own_weights(run)["agents"]))
    assert run.algorithm_name == f"extended_{name}"
    names = ("loss_surprise", "reward_surprise", "target_error", "grad_norm_loss_surprise")
    logs = scalars(run.folder_name)
    assert all(logs[f"train_agents_{name}"][-1][1] > 0 for name in names)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("mappo", None),
        *(slow(*case) for case in [("masac", None), ("mappo", small_gru), ("qmix", small_gru)]),
        *(
            pytest.param(name, None, marks=pytest.mark.exhaustive)
            for name in LEARNERS
            if name not in ("mappo", "masac")
        ),
    ],
)
def test_every_hook_compiles_and_agrees_with_eager(name, model):
    # Sable's group norm and Adam magnify rounding, also between two eager runs.
    settings = {"lr": 1e-4, "adam_eps": 1e-4} if name == "sable" else {"lr": 1e-3}
    run = assert_trains_like_eager(
        lambda: {"algorithm": extend(name, Surprise), "model": model and model(), **settings}
    )
    report = run.compile_report()
    assert "The update of agents: compiled" in report and "eager" not in report
    assert "The surprise reward of agents: compiled" in report


@pytest.mark.parametrize("name", ["ippo", "iql", "vdn"])
def test_the_reward_is_learned_from_only_where_agents_act_and_is_in_no_return(name):
    def run_once(algorithm):
        run = tiny(from_pettingzoo(ComeAndGo), algorithm, callbacks=[Batches()], **QUIET)
        run.step()
        (buffer,) = run.replay_buffers.values()
        return run.callbacks[0].seen[0], buffer[: len(buffer)], run.mean_return

    seen, stored, mean_return = run_once(name)
    seen_too, with_bonus, same_return = run_once(extend(name, Time))
    assert_same(seen.to_dict(), seen_too.to_dict())
    assert mean_return == same_return
    agents = with_bonus["agent"]
    expected = (100 * agents["observation"][..., 0] * agents["mask"]).unsqueeze(-1)
    assert expected.any() and not agents["mask"].all()
    key = ("next", "reward") if name == "vdn" else ("next", "agent", "reward")
    expected = expected.mean(-2) if name == "vdn" else expected
    torch.testing.assert_close(with_bonus[key] - stored[key], expected)


@parametrize_tiered(
    ("name", "task", "settings"),
    [
        ("ippo", ComeAndGo, {}),
        ("iql", ComeAndGo, {"model": small_gru, "sequence_length": 4, "burn_in": 1}),
        ("ippo", ComeAndGo, WHOLE_EPISODES),
        ("qmix", ComeAndGo, {"model": small_gru, **WHOLE_EPISODES}),
        ("ippo", Relay, {}),
    ],
    fast=[],
)
def test_what_is_masked_reaches_no_mean(name, task, settings):
    class Poison(Extension):
        def __init__(self, algorithm, group):
            super().__init__(algorithm, group)
            self.weight = nn.Parameter(torch.ones(()))

        def find_ones(self, minibatch):
            steps = minibatch.get(("collector", "mask"), torch.ones(minibatch.shape, dtype=bool))
            return torch.where(minibatch[self.group, "mask"] & steps.unsqueeze(-1), 1.0, 1e6)

        def extra_loss(self, minibatch):
            return self.find_ones(minibatch) * (1 + self.weight - self.weight.detach())

        def logged_values(self, minibatch):
            return {"one": self.find_ones(minibatch), "team": self.find_ones(minibatch).amin(-1)}

    settings = settings | {"model": settings.get("model", lambda: None)()}
    run = trained(from_pettingzoo(task, max_steps=12), extend(name, Poison), **QUIET, **settings)
    logs = scalars(run.folder_name)
    for group in run.extensions:
        for key in ("loss_poison", "grad_norm_loss_poison", "one", "team"):
            assert logs[f"train_{group}_{key}"][-1][1] == pytest.approx(1)


def test_a_mean_leaves_out_absent_agents():
    run = tiny(
        from_pettingzoo(ComeAndGo), extend("ippo", Time), on_policy_minibatch_size=12, **QUIET
    )
    run.step()
    run.close()
    # In the first six steps, the three agents act at the times 1 to 6, 1 to 3, and 5 to 6.
    logs = scalars(run.folder_name)
    assert logs["train_agent_time"][0][1] == pytest.approx((21 + 6 + 11) / 11)
    assert logs["train_agent_reward_time"][0][1] == pytest.approx(100 * (21 + 6 + 11) / 11)


class PaysArmZero(Extension):
    def intrinsic_reward(self, batch):
        return 2.0 * (batch[self.group, "action"] == 0)


class PaysArmZeroAtReplay(PaysArmZero):
    rewards_at_replay = True


class ImitatesArmZero(Extension):
    def extra_loss(self, minibatch):
        zeros = torch.zeros_like(minibatch[self.group, "action"])
        return -10 * self.get_distribution(minibatch).log_prob(zeros)


@pytest.mark.parametrize(
    ("name", "extension"),
    [
        ("ippo", PaysArmZero),
        ("ippo", ImitatesArmZero),
        ("iql", PaysArmZero),
        ("vdn", PaysArmZeroAtReplay),
    ],
)
def test_a_reward_or_a_loss_steers_the_policy_away_from_the_best_arm(name, extension):
    run = start_game("bandit", extend(name, extension), seed=0)
    for _ in range(8):
        run.step()
    rollouts = run.evaluator.play(run.policy, run.total_frames).rollouts
    assert all((rollout["agents", "action"] == 0).all() for rollout in rollouts[:5])


def test_a_reward_at_replay_is_not_stored_and_is_refused_where_rewards_are_summed():
    run = trained("games/bandit", extend("iql", PaysArmZeroAtReplay), **QUIET)
    assert run.replay_buffers["agents"][:30]["next", "agents", "reward"].max() < 1.9
    with pytest.raises(ConfigError, match=r"rewards_at_replay is set, but algorithm\.n_step"):
        tiny("games/bandit", extend("iql", PaysArmZeroAtReplay, n_step=2))


def test_a_loss_on_the_features_trains_the_encoder_and_not_the_last_model():
    class Shrink(Extension):
        def extra_loss(self, minibatch):
            features = self.compute_features(minibatch)
            assert features.shape[-1] == self.feature_size == 7
            return features.square().mean(-1)

    def step_once(algorithm):
        model = SequenceModelConfig([small_gru(), MlpConfig([8])], [7])
        sizes = {"on_policy_minibatch_size": 12, "on_policy_n_minibatch_iters": 1}
        run = tiny("balance", algorithm, model=model, clip_grad_val=None, **sizes, **QUIET)
        run.step()
        return dict(run.group_policies["agents"].named_parameters())

    plain, extended = step_once("ippo"), step_once(extend("ippo", Shrink))
    changed = {name for name in plain if not torch.equal(plain[name], extended[name])}
    assert changed and all(".models.0." in name for name in changed)
    with pytest.raises(ConfigError, match="model=sequence"):
        trained("balance", extend("ippo", Shrink), **QUIET)


@parametrize_tiered(
    ("name", "settings"), [("ippo", {}), ("iql", {}), ("qmix", WHOLE_EPISODES)], fast=[("ippo", {})]
)
def test_a_recurrent_actor_remembers_the_steps_before_next(name, settings):
    output = "logits" if name == "ippo" else "action_value"

    class Compare(Extension):
        n_compared = 0

        def intrinsic_reward(self, data):
            goes_on = ~data["next", "done"][:, :-1, 0]
            for call in (self.compute_features, lambda d: self.call_policy(d)[self.group, output]):
                now, following = call(data), call(data["next"])
                torch.testing.assert_close(following[:, :-1][goes_on], now[:, 1:][goes_on])
            self.n_compared += int(goes_on.sum())
            return torch.zeros(data.shape)

        def logged_values(self, minibatch):
            return {"zero": self.intrinsic_reward(minibatch)}

    model = SequenceModelConfig([small_gru(), MlpConfig([8])], [7])
    run = trained("balance", extend(name, Compare), model=model, **settings, **QUIET)
    assert run.extensions["agents"]["compare"].n_compared > 50


def test_a_default_or_a_network_that_would_be_ignored_is_named():
    class Undecorated(type(extend("ippo", Surprise))):
        bonus: float = 5.0

    @dataclasses.dataclass
    class Unannotated(IppoConfig):
        target_kl = 0.1

    for config, text in ((Undecorated, "bonus to 5.0"), (Unannotated, "target_kl to 0.1")):
        with pytest.raises(ConfigError, match=f"sets {text}, but algorithm"):
            tiny("games/bandit", config())
    tiny("games/bandit", Undecorated(bonus=0.5))
    with pytest.warns(UserWarning, match="nothing trains its networks"):
        tiny("games/bandit", extend("ippo", make_extension(**keep("net", lambda: nn.Linear(1, 1)))))


def test_the_reward_and_the_loss_see_the_same_normalized_observations_and_the_infos():
    class Watch(Extension):
        def intrinsic_reward(self, batch):
            self.collected = batch[self.group, "observation"].sum()
            return batch["next", self.group, "info", "pos_rew"]

        def logged_values(self, minibatch):
            self.sampled = minibatch[self.group, "observation"].sum()
            return {"info": minibatch["next", self.group, "info", "pos_rew"]}

    settings = {"normalize_observations": True, "on_policy_minibatch_size": 12}
    watch = trained("balance", extend("ippo", Watch), **settings, **QUIET).extensions["agents"][
        "watch"
    ]
    torch.testing.assert_close(watch.collected, watch.sampled, atol=1e-4, rtol=1e-4)


def test_an_own_learning_rate_follows_the_schedule():
    schedule = {"lr_schedule": "linear", "schedule_frames": 48}
    optimizers = trained("balance", extend("ippo", Surprise), **schedule, **QUIET).optimizers[
        "agents"
    ]
    rates = [optimizers[name].param_groups[0]["lr"] for name in ("loss_critic", "loss_surprise")]
    assert rates == pytest.approx([0.01 / 4, 0.02 / 4])


class Counts(Extension):
    """A count-based bonus, with state in a buffer, in a dict and in the global generator."""

    def __init__(self, algorithm, group):
        super().__init__(algorithm, group)
        self.register_buffer("frames", torch.zeros(()))
        self.visits = {}

    def intrinsic_reward(self, batch):
        self.frames += batch.numel()
        cells = batch[self.group, "observation"][..., 0].mul(4).long()
        for cell in cells.flatten().tolist():
            self.visits[cell] = self.visits.get(cell, 0) + 1
        return cells.apply_(self.visits.get).rsqrt() * torch.rand(cells.shape)


@pytest.mark.parametrize("mode", ["never", pytest.param("always", marks=pytest.mark.slow)])
def test_a_reward_with_state_sees_each_batch_once_and_restores(mode):
    run = train_and_restore(
        "balance", extend("iql", Counts, Surprise), compile=mode, schedule_frames=48
    )
    counts = run.extensions["agents"]["counts"]
    assert counts.frames == 48 and sum(counts.visits.values()) == 48 * 4


@pytest.mark.slow
def test_each_group_has_its_own_instance_and_its_own_options():
    overrides = {"adversary": {"bonus": 2.0}}
    run = trained("simple_tag", extend("mappo", Surprise), group_overrides=overrides, **QUIET)
    bonuses = {group: each["surprise"].config.bonus for group, each in run.extensions.items()}
    assert bonuses == {"adversary": 2.0, "agent": 0.5}
    ensemble = EnsembleAlgorithmConfig(
        {"adversary": extend("mappo", Surprise), "agent": IppoConfig()}
    )
    run = trained("simple_tag", ensemble, **QUIET)
    assert {g: list(e) for g, e in run.extensions.items()} == {
        "adversary": ["surprise"],
        "agent": [],
    }


def test_an_own_algorithm_gets_the_fields_that_it_asks_for():
    class Tempered(Mappo):
        def __init__(self, tau, **kwargs):
            super().__init__(**kwargs)
            self.tau = tau

    @dataclasses.dataclass
    class TemperedConfig(SurpriseFields, MappoConfig):
        tau: float = 0.3
        associated_class = staticmethod(lambda: Tempered)

    run = tiny("balance", TemperedConfig())
    assert run.algorithm.tau == 0.3 and list(run.extensions["agents"]) == ["surprise"]


def observations(self, data):
    return data[self.group, "observation"]


def keep(name, make):
    def __init__(self, algorithm, group):
        Extension.__init__(self, algorithm, group)
        setattr(self, name, make())

    return {"__init__": __init__, "after_update": lambda self: None}


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({}, "Probe does nothing"),
        ({"intrinsic_reward": observations}, "has the shape [2, 6, 4, 16], but must have"),
        ({"intrinsic_reward": lambda self, batch: None}, "intrinsic_reward has None"),
        ({"extra_loss": lambda self, data: observations(self, data).mean()}, "has the shape []"),
        ({"extra_loss": lambda self, data: data[self.group, "log_prob"]}, "has no gradient"),
        ({"logged_values": lambda self, data: {"entropy": 1.0}}, "'entropy', which is logged"),
        ({"logged_values": observations}, "must return a dict"),
        (keep("nets", lambda: [nn.Linear(1, 1)]), "Probe.nets keeps networks in a plain list"),
        (keep("net", lambda: nn.LazyLinear(1)), "has a lazy layer"),
    ],
)
def test_a_mistake_is_named(hooks, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        trained("balance", extend("ippo", make_extension(**hooks)), **QUIET)


def test_a_reward_that_is_not_finite_is_named():
    extension = make_extension(intrinsic_reward=lambda self, batch: torch.ones(batch.shape) / 0)
    with pytest.raises(DivergedError, match=r"Probe\.intrinsic_reward returned inf"):
        trained("games/bandit", extend("iql", extension), **QUIET)


def test_extensions_are_not_lost_between_two_bases_or_by_a_misspelling():
    class Other:
        extensions = (Time,)

    @dataclasses.dataclass
    class Both(Other, SurpriseFields, MappoConfig):
        pass

    with pytest.raises(ConfigError, match="from both Other and SurpriseFields"):
        tiny("games/bandit", Both())
    misspelled = type("Typo", (Time,), {"extra_losses": observations, "__module__": __name__})
    with pytest.warns(UserWarning, match="Did you mean extra_loss"):
        tiny("games/bandit", extend("ippo", misspelled))


def test_a_config_that_would_lose_its_extensions_is_refused(monkeypatch):
    @dataclasses.dataclass
    class Annotated(MappoConfig):
        extensions: tuple = (Time,)

    class Singular(MappoConfig):
        extension = (Time,)

    class Off(type(extend("mappo", Surprise))):
        extensions = ()

    for config in (Annotated, Singular, Off):
        monkeypatch.setitem(algorithm_config_registry, config.__name__, config)
    for config in (Annotated, Singular):
        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(ConfigError, match=re.escape("Write `extensions = (Time,)`")),
        ):
            tiny("games/bandit", config())
    with pytest.warns(UserWarning, match="bonus has no effect"):
        assert tiny("games/bandit", Off()).extensions == {"agents": {}}


def test_a_field_that_nothing_reads_and_n_step_transitions_are_warned_of():
    @dataclasses.dataclass
    class Mistyped(SurpriseFields, MappoConfig):
        entropy_coeff: float = 0.5

    with pytest.warns(
        UserWarning, match=r"entropy_coeff has no effect.*mean entropy_coef\?"
    ) as found:
        tiny("games/bandit", Mistyped())
    assert not any("bonus" in str(warning.message) for warning in found)
    with pytest.warns(UserWarning, match="lies up to 3 steps ahead"):
        tiny("games/bandit", extend("iql", Surprise, n_step=3))


def test_weights_that_are_not_finite_are_not_saved():
    run = tiny("games/bandit", extend("ippo", Surprise), **QUIET)
    run.extensions["agents"]["surprise"].model[0].bias.data.fill_(torch.nan)
    with pytest.raises(DivergedError, match=r"surprise\.model\.0\.bias became nan"):
        run.save_checkpoint()


@parametrize_tiered("name", LEARNERS, fast=["qmix"])
def test_an_extra_loss_reaches_the_actor_of_every_algorithm(name):
    class Shrink(Extension):
        def extra_loss(self, minibatch):
            outputs = self.call_policy(minibatch)[self.group].values(True, True)
            learned = (each for each in outputs if each.requires_grad)
            return sum(each.reshape(*minibatch.shape, -1).square().mean(-1) for each in learned)

    plain, extended = (
        trained("balance", each, max_n_iters=2, **QUIET).policy.state_dict()
        for each in (name, extend(name, Shrink))
    )
    assert any(not torch.equal(plain[key], extended[key]) for key in plain if "weight" in key)


@dataclasses.dataclass
class Lock(FunctionalEnv):
    """Twelve right actions in a row pay 1. A wrong one leads back to the start."""

    max_steps: int = 12

    def get_groups(self):
        return {"agents": Group(1, Discrete(3))}

    def reset(self, n_envs):
        return {"depth": torch.zeros(n_envs, 1, dtype=torch.int64)}

    def step(self, state, actions):
        depth = torch.where(actions["agents"] == state["depth"] % 3, state["depth"] + 1, 0)
        return Transition(changes={"depth": depth}, reward={"agents": (depth == 12).float()})

    def observe(self, state):
        return Observation({"agents": (state["depth"].unsqueeze(-1) == torch.arange(13)).float()})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_example_is_short_and_opens_a_lock_that_mappo_does_not(seed, monkeypatch):
    assert len(EXAMPLE.splitlines()[1:]) < 30
    monkeypatch.setitem(algorithm_config_registry, "curious_mappo", None)
    Path("curiosity.py").write_text(EXAMPLE)
    module = types.ModuleType("curiosity")
    monkeypatch.setitem(sys.modules, "curiosity", module)
    exec(compile(EXAMPLE, Path("curiosity.py").absolute(), "exec"), vars(module))
    sizes = SIZES | {"on_policy_collected_frames_per_batch": 1200, "on_policy_minibatch_size": 600}
    returns = []
    for bonus in (0.0, 30.0):
        algorithm = module.CuriousMappoConfig(
            bonus=bonus, entropy_coef=0.01, normalize_advantages=True
        )
        run = tiny(
            from_functional(Lock),
            algorithm,
            model=MlpConfig([32]),
            seed=seed,
            **sizes | {"lr": 3e-3},
        )
        for _ in range(60):
            run.step()
        returns.append(greedy_return(run))
    assert returns == [0, 1]


@pytest.mark.slow
def test_the_example_has_its_own_name_and_is_not_resumed_after_an_edit():
    command = [
        *("-m", "benchmarl", "run", "--import", "curiosity", "algorithm=curious_mappo"),
        *("task=games/bandit", "experiment.run_name=job", "experiment.save_folder=."),
        *("experiment.on_policy_collected_frames_per_batch=400", "experiment.evaluation=false"),
    ]
    Path("curiosity.py").write_text(EXAMPLE)
    first = python(*command, "experiment.max_n_iters=1")
    assert "Training curious_mappo on" in first.stdout + first.stderr
    Path("curiosity.py").write_text(EXAMPLE.replace("square()", "abs()"))
    result = python(*command, "experiment.max_n_iters=2", check=False)
    assert result.returncode and "Curiosity" in result.stderr
