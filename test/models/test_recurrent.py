"""Recurrent models remember their own episode, in collection and in every loss."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import Composite, Unbounded

from benchmarl.algorithms import IqlConfig, MappoConfig, actor_critic
from benchmarl.algorithms.components.recurrent import add_history
from benchmarl.data.replay.sequences import Sequences
from benchmarl.errors import ConfigError
from benchmarl.experiment import Callback
from benchmarl.models import (
    GruConfig,
    LstmConfig,
    MlpConfig,
    SequenceModelConfig,
)
from benchmarl.models.recurrent import STEP_MASK
from support.helpers import LEARNERS, assert_differ, tiny, trained, weights
from support.model_toys import LeakyConfig
from support.tiers import parametrize_tiered
from support.toys import Clocked, DoorsTask, ScenarioTask

kinds = pytest.mark.parametrize("kind", [GruConfig, LstmConfig])
gru_in_fast_tier = parametrize_tiered("kind", [GruConfig, LstmConfig], fast=[GruConfig])


def small_rnn(kind=GruConfig, **fields):
    return kind(**{"hidden_size": 11, "mlp_num_cells": [4], **fields})


def build_model(config, *, centralised=False, shared=True):
    output = Composite(y=Unbounded(2))
    return config.get_model(
        Composite(g=Composite(x=Unbounded((5, 4)), shape=(5,))),
        output if centralised and shared else Composite(g=output.expand(5)),
        "g",
        True,
        5,
        centralised,
        shared,
        "cpu",
        Composite(),
    )


def make_sequences(is_init):
    inputs = TensorDict(x=torch.rand(3, 7, 5, 4), batch_size=[3, 7, 5])
    return TensorDict(g=inputs, is_init=is_init, batch_size=[3, 7])


@pytest.mark.parametrize(("kind", "reference"), [(GruConfig, nn.GRU), (LstmConfig, nn.LSTM)])
def test_the_layers_are_those_of_torch(kind, reference):
    model, data = (
        build_model(small_rnn(kind, n_layers=2)),
        make_sequences(torch.zeros(3, 7, 1).bool()),
    )
    layers = reference(4, 11, 2, batch_first=True)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.rnn.parameters()), layers.parameters()
    )
    expected = model.mlp.networks[0](layers(data["g", "x"][:, :, 2])[0])
    assert_close(model(data)["g", "y"][:, :, 2], expected)


def test_an_input_layer_comes_before_the_cells():
    model = build_model(
        GruConfig(11, mlp_num_cells=[], mlp_activation_class=nn.ReLU, input_layer=True)
    )
    data, (layers,) = make_sequences(torch.zeros(3, 7, 1).bool()), model.rnn.networks
    hidden = None
    for observation in data["g", "x"][:, :, 2].unbind(1):
        hidden = layers.cells[0](layers.input_layer[0](observation).relu(), hidden)
    assert_close(model(data)["g", "y"][:, -1, 2], model.mlp.networks[0](hidden))


@kinds
@pytest.mark.parametrize("centralised", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_steps_agree_with_the_sequence_and_only_the_ended_one_resets(kind, centralised, shared):
    model = build_model(small_rnn(kind, n_layers=2), centralised=centralised, shared=shared)
    is_init = torch.zeros(3, 7, 1).bool()
    is_init[1, 4] = True
    data = make_sequences(is_init)
    whole = model(data.clone())[model.out_key]
    states = {key: torch.zeros(*whole[:, 0].shape[:-1], 2, 11) for key in model.state_keys}
    for t in range(7):
        step = model(data[:, t].clone().update(states))
        assert_close(step[model.out_key], whole[:, t])
        states = {key: step["next", key] for key in states}
    is_fresh = torch.isclose(model(data[:, 4:].clone())[model.out_key], whole[:, 4:], atol=1e-6)
    assert is_fresh.flatten(1).all(1).tolist() == [False, True, False]


class EndsAlone(Clocked):
    """The second environment's episodes take three steps."""

    def done(self):
        return (self.clock == 3) & (torch.arange(len(self.clock)) == 1)


def three_environments(algorithm, model, **config):
    sizes = {
        f"{side}_policy_{name}": value
        for side in ("on", "off")
        for name, value in (("n_envs_per_worker", 3), ("collected_frames_per_batch", 21))
    }
    task = ScenarioTask(EndsAlone, max_steps=50)
    config["evaluation"] = False
    return tiny(task, algorithm, model=model, off_policy_memory_size=100, **sizes, **config)


@gru_in_fast_tier
@pytest.mark.parametrize(
    "cut", [{}, {"sequence_length": 3}, {"sequence_length": 2, "burn_in": 2}], ids=str
)
def test_training_starts_from_the_stored_state(kind, cut):
    model = SequenceModelConfig([MlpConfig([4]), small_rnn(kind)], [3])
    run = three_environments("mappo", model, lr=0, **cut)
    run.step(), run.step()
    stored, loss = run.replay_buffers["agents"][:], run.losses["agents"]
    assert stored["is_init"][:, 0].sum() < len(stored)
    values = stored["agents", "state_value"]
    assert_close(loss.critic_network(stored.clone())["agents", "state_value"], values)
    result = loss(stored)
    assert_close((result["max_ratio"], result["mean_ratio"]), (torch.tensor(1.0),) * 2)


@pytest.mark.slow
def test_a_recurrent_critics_pass_needs_one_graph_for_all_batches():
    run = trained("games/bandit", "mappo", critic=small_rnn(), compile="always", max_n_iters=2)
    assert "batch of agents: compiled (1 graph(s)" in run.compile_report()


@pytest.mark.parametrize("frames_at_once", [1, 100])
def test_a_critics_state_goes_on_from_batch_to_batch(frames_at_once, monkeypatch):
    monkeypatch.setattr(actor_critic, "FRAMES_AT_ONCE", frames_at_once)
    run = three_environments("mappo", MlpConfig([4]), critic=small_rnn())
    first, second = (run.algorithm.process_batch("agents", run.collector.collect()) for _ in "12")
    whole = torch.cat([b.select("is_init", ("agents", "observation")) for b in (first, second)], 1)
    values = run.losses["agents"].critic_network(whole)["agents", "state_value"]
    assert_close(second["agents", "state_value"], values[:, 7:])
    goes_on = ~first["next", "done"].squeeze(-1)
    assert_close(first["next", "agents", "state_value"][goes_on], values[:, 1:8][goes_on])


@gru_in_fast_tier
@pytest.mark.parametrize(("name", "n_step"), [("iql", 1), ("iql", 3), ("maddpg", 1), ("isac", 1)])
def test_a_target_remembers_what_the_network_will_at_that_step(name, n_step, kind):
    algorithm = IqlConfig(n_step=n_step) if name == "iql" else name
    run = three_environments(algorithm, small_rnn(kind), lr=0)
    run.step(), run.step()
    data, loss = add_history(run.replay_buffers["agents"][3:]), run.losses["agents"]
    network = loss.qvalue_network if name == "isac" else loss.value_network
    key = ("agents", "action_value" if name == "iql" else "state_action_value")
    later = torch.arange(7) + data.get("steps_to_next_obs", torch.ones(3, 7, 1).long()).squeeze(-1)
    known = (later < 7) & ~data["next", "agents", "done"][:, :, 0, 0]
    rows, later = torch.arange(3).unsqueeze(1), later.clamp(max=6)
    data["next", "agents", "action"] = data["agents", "action"][rows, later]
    now = network(data.copy())[key]
    assert_close(now, network(data.exclude("up_to_now"))[key])
    assert_close(network(data["next"])[key][known], now[rows, later][known])


def test_a_critic_remembers_the_actions_that_were_taken():
    run = three_environments("iddpg", small_rnn())
    run.step()
    data, critic = add_history(run.replay_buffers["agents"][:]), run.losses["agents"].value_network
    other = data.copy().set(("agents", "action"), data["agents", "action"].clone())
    other["agents", "action"][:, 0] += 1
    values = [critic(d)["agents", "state_action_value"] for d in (data, other)]
    assert (values[0] != values[1]).flatten(2).any(2)[0].tolist() == [True] + [False] * 6


def test_a_time_limit_bootstraps_from_the_last_observation_and_the_state_resets():
    run = tiny(model=small_rnn(), task_config={"max_steps": 4}, bootstrap_time_limit=True)
    batch = run.algorithm.process_batch("agents", run.collector.collect())
    episode = batch[:, :5].select("is_init", ("agents", "observation")).clone()
    episode["agents", "observation"][:, 4] = batch["next", "agents", "observation"][:, 3]
    episode["is_init"][:, 4] = False
    last = run.losses["agents"].critic_network(episode)["agents", "state_value"][:, 4]
    assert_close(
        batch["agents", "value_target"][:, 3], batch["next", "agents", "reward"][:, 3] + 0.99 * last
    )
    assert batch["agents", "hidden_gru_0"].flatten(2).any(2)[0].tolist() == [0, 1, 1, 1, 0, 1]
    assert not any(key[-1].startswith("_") for key in batch.keys(True, True) if type(key) is tuple)


@pytest.mark.parametrize("steps", range(1, 12, 2))
@pytest.mark.parametrize("burn_in", [0, 1, 4])
def test_each_frame_is_learned_from_once_after_its_burn_in(steps, burn_in):
    batch = TensorDict(t=torch.arange(2 * steps).view(2, steps), batch_size=[2, steps])
    for length in range(1, steps + 1):
        cut = Sequences(steps, length, burn_in).cut(batch)
        learned = cut.get(STEP_MASK, torch.ones(cut.shape).bool())
        assert cut["t"][learned].tolist() == list(range(2 * steps))
        assert (cut["t"].diff() == 1).all()
        for times, mask in zip(cut["t"] % steps, learned, strict=True):
            assert mask.int().argmax() >= min(burn_in, times[mask][0])


@parametrize_tiered(
    "name",
    LEARNERS,
    fast=["happo", "masac", "qmix", "pqn_vdn", "iqn"],
)
def test_a_burn_in_warms_the_state_and_is_not_learned_from(name):
    run = three_environments(name, small_rnn(), sequence_length=2, burn_in=2)
    run.step()
    data = run.replay_buffers["agents"][2:3].clone()
    assert data[STEP_MASK].tolist() == [[False, False, True, True]]

    def total(data):
        with torch.random.fork_rng():
            losses = run.losses["agents"](run.algorithm.process_minibatch("agents", data.copy()))
        return sum(losses[key] for key in run.optimizers["agents"])

    spoilt = data.clone()
    for key, value in spoilt.items(True, True):
        if {"reward", "advantage", "value_target"} & set(key):
            value[:, :2] = 1000
    assert total(spoilt) == total(data)
    spoilt["agents", "observation"][:, 1] += 1
    assert total(spoilt) != total(data)


def test_no_gradient_flows_into_the_burn_in():
    model, data = build_model(small_rnn()), make_sequences(torch.zeros(3, 7, 1).bool())
    data[STEP_MASK] = (torch.arange(7) >= 2).expand(3, 7)
    inputs = data["g", "x"].requires_grad_()
    model(data)["g", "y"][:, -1].sum().backward()
    assert inputs.grad[0].flatten(1).any(1).tolist() == [False] * 2 + [True] * 5


@pytest.mark.slow
def test_a_long_batch_is_trained_on_in_short_sequences():
    class Shapes(Callback):
        def on_train_step(self, batch, group):
            shapes.add(tuple(batch.shape))

    shapes = set()
    tiny(
        "games/memory",
        model=small_rnn(LstmConfig),
        callbacks=[Shapes()],
        on_policy_n_envs_per_worker=1,
        on_policy_collected_frames_per_batch=2000,
        on_policy_minibatch_size=390,
        on_policy_n_minibatch_iters=1,
        sequence_length=20,
    ).step()
    assert shapes == {(20, 20)}


def test_a_burn_in_needs_a_sequence_length():
    with pytest.raises(ConfigError, match="sequence_length"):
        tiny(model=small_rnn(), burn_in=2)


@parametrize_tiered(
    "name", ["mappo", "ippo", "maddpg", "iddpg", "masac", "isac"], fast=["mappo", "isac"]
)
def test_a_recurrent_critic_learns_under_a_feed_forward_actor(name):
    run = tiny(algorithm=name, critic=small_rnn(LstmConfig))
    recurrent = {k: p for k, p in run.losses["agents"].named_parameters() if "weight_hh" in k}
    before = {k: p.clone() for k, p in recurrent.items()}
    run.step()
    assert recurrent
    assert all((before[k] != p).any() for k, p in recurrent.items() if p.requires_grad)


@pytest.mark.parametrize("algorithm", [MappoConfig(minibatch_advantage=True), "qmix"])
def test_unbatched_environments_carry_the_state(algorithm):
    run = trained(DoorsTask(), algorithm, model=small_rnn(), observe_last_action=True)
    batch = run.env_func().rollout(4, run.policy)
    assert batch["agents", "_hidden_gru_0"].flatten(1).any(1).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("algorithm", ["ippo", "qmix"])
def test_a_users_recurrent_model_trains(algorithm):
    run = tiny(algorithm=algorithm, model=LeakyConfig(), evaluation=False)
    before = weights(run)
    run.run()
    assert_differ(before, weights(run))


def test_dropout_acts_between_recurrent_layers_only():
    def differs_from_eval_mode(n_layers):
        model = build_model(small_rnn(n_layers=n_layers, dropout=0.5))
        data = make_sequences(torch.zeros(3, 7, 1).bool())
        in_training = model(data.clone())["g", "y"]
        return not torch.equal(in_training, model.eval()(data.clone())["g", "y"])

    assert (differs_from_eval_mode(1), differs_from_eval_mode(2)) == (False, True)
