"""Learned communication: its formulas, who hears whom, and a game that needs it."""

import math

import pytest
import torch
from torchrl.data import Composite, Unbounded

from benchmarl.algorithms import MasacConfig
from benchmarl.environments import from_pettingzoo
from benchmarl.errors import ConfigError
from benchmarl.experiment import Experiment
from benchmarl.models import (
    CommunicationConfig,
    GnnConfig,
    GruConfig,
    MlpConfig,
    SequenceModelConfig,
    TransformerConfig,
)
from benchmarl.models.communication import AttentionChannel, MeanChannel
from support.env_toys import ComeAndGo
from support.helpers import LEARNERS, assert_same, outcome, tiny, trained
from support.model_toys import seeing
from support.restoring import check_split_equals_straight
from support.toy_learning import gap_closed, seeds, start_game

aggregations = pytest.mark.parametrize("aggregation", ["mean", "attention"])
# The first agent hears the other two, the second hears the third, and the third hears no one.
HEARS = torch.ones(3, 3, dtype=torch.bool).triu(1)


def small(**fields):
    sizes = {"hidden_size": 16, "encoder_num_cells": [], "message_size": 8, "key_size": 4}
    return CommunicationConfig(**sizes | fields)


def fill_with_ones(module):
    for name, parameter in module.named_parameters():
        parameter.data.fill_(name.endswith("weight"))
    return module


def build_model(*, centralised=False, shared=True, **fields):
    """Return a model of three agents, and data in which they stand at 0, 1 and 2."""
    inputs = Composite(g=Composite(pos=Unbounded(1), seen=Unbounded(1)).expand(3))
    outputs = Composite(out=Unbounded(1))
    outputs = outputs if centralised and shared else Composite(g=outputs.expand(3))
    torch.manual_seed(0)
    model = small(**fields).get_model(
        inputs, outputs, "g", True, 3, centralised, shared, "cpu", None
    )
    return model, inputs.zero([1]).set(("g", "pos"), torch.arange(3.0).view(1, 3, 1))


def find_influence(model, data):
    """Return for each output which agents' observations it depends on."""

    def run(seen):
        return model(data.clone().set(("g", "seen"), seen.view(1, 3, 1)))[model.out_key].flatten()

    return (torch.autograd.functional.jacobian(run, torch.ones(3)) != 0).int().tolist()


def test_commnet_receives_the_mean_of_what_it_hears():
    received = fill_with_ones(MeanChannel(1, 1))(torch.tensor([[1.0], [2.0], [6.0]]), HEARS)
    assert received.flatten().tolist() == [4, 6, 0]


def test_tarmac_weights_its_own_message_and_those_it_hears_by_attention():
    # A query and a key are four copies of h, so a score is 4 h_i h_j / sqrt(4).
    half_log_3 = math.log(3) / 2
    hidden = torch.tensor([[0.0], [1.0], [1 + half_log_3]])
    received = fill_with_ones(AttentionChannel(1, 1, 4))(hidden, HEARS)
    # The weights are (1/3, 1/3, 1/3), (0, 1/4, 3/4) and (0, 0, 1).
    expected = [(2 + half_log_3) / 3, 1 + 0.75 * half_log_3, 1 + half_log_3]
    assert received.flatten().tolist() == pytest.approx(expected)


def test_a_round_joins_an_agents_hidden_vector_with_what_it_receives():
    model, data = build_model(aggregation="mean", hidden_size=1, message_size=1)
    one, two = math.tanh(1), math.tanh(2)
    expected = [math.tanh(x) for x in ((one + two) / 2, one + two / 2, two + one / 2)]
    assert fill_with_ones(model)(data)["g", "out"].flatten().tolist() == pytest.approx(expected)


@aggregations
@pytest.mark.parametrize("shared", [True, False])
def test_a_message_goes_as_far_as_the_range_in_each_round_and_absent_agents_send_none(
    aggregation, shared
):
    def influence(radius, n_rounds=1, present=(True, True, True)):
        fields = {"aggregation": aggregation, "radius": radius, "n_rounds": n_rounds}
        model, data = build_model(shared=shared, position_key="pos", **fields)
        return find_influence(model, data.set(("g", "mask"), torch.tensor([present])))

    assert influence(None) == influence(1.0, n_rounds=2) == [[1, 1, 1]] * 3
    assert influence(1.0) == [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    assert influence(0.99, n_rounds=2) == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    # The absent agent neither speaks nor relays.
    assert influence(None, 2, (True, False, True))[::2] == [[1, 0, 1], [1, 0, 1]]
    assert influence(1.0, 2, (True, False, True))[::2] == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("shared", [True, False])
def test_a_centralized_model_reads_the_agents_that_are_present(shared):
    model, data = build_model(centralised=True, shared=shared)
    assert find_influence(model, data)[0] == [1, 1, 1]
    data["g", "mask"] = torch.tensor([[True, False, True]])
    assert find_influence(model, data)[0] == [1, 0, 1]


def test_a_range_needs_positions():
    with pytest.raises(ConfigError, match=r"Set model\.position_key"):
        tiny("games/signal", model=small(radius=1.0))
    with pytest.raises(ConfigError, match="none of its inputs' keys ends in it"):
        tiny("games/signal", model=small(radius=1.0, position_key="pos"))


@seeds
@pytest.mark.parametrize(
    ("algorithm", "aggregation"),
    [
        *(("ippo", each) for each in ("mean", "attention", None)),
        *(pytest.param("qmix", each, marks=pytest.mark.slow) for each in ("mean", "attention")),
        pytest.param("happo", "mean", marks=pytest.mark.slow),
    ],
)
def test_only_agents_that_communicate_name_a_goal_that_one_of_them_sees(
    aggregation, algorithm, seed
):
    model = small(aggregation=aggregation) if aggregation else MlpConfig([32])
    run = start_game("signal", algorithm, seed, model, task_config={"n_agents": 3})
    closed = gap_closed(run, 8)
    assert closed >= 0.95 if aggregation else abs(closed) < 0.1


@pytest.mark.parametrize(
    ("algorithm", "critic"),
    [
        ("coma", small()),
        ("hasac", SequenceModelConfig([MlpConfig([]), small()], [4])),
        ("coma", GnnConfig()),
        (MasacConfig(coupled_discrete_values=False), TransformerConfig(over_agents=True)),
    ],
)
def test_a_counterfactual_critic_refuses_a_model_that_would_tell_an_agent_its_action(
    algorithm, critic
):
    with pytest.raises(ConfigError, match="must not tell an agent its own action"):
        tiny("games/signal", algorithm, critic=critic)


@pytest.mark.slow
def test_every_algorithm_trains_the_messages():
    models = {"model": small(), "critic": MlpConfig([4])}
    for name in LEARNERS:
        continuous = name in ("iddpg", "matd3", "facmac")
        run = tiny("games/meeting" if continuous else "games/signal", name, **models)
        channel = next(m for m in run.policy.modules() if isinstance(m, MeanChannel))
        before = channel.value.weight.detach().clone()
        for _ in range(2):
            run.step()
        assert not torch.equal(channel.value.weight, before), name
        run.close()


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "continuous"), [("qmix", False), ("maddpg", True)])
def test_it_restores_with_memory_and_absent_agents(algorithm, continuous):
    model = SequenceModelConfig([GruConfig(4, mlp_num_cells=[]), small()], [4])
    task = from_pettingzoo(ComeAndGo, continuous=continuous)
    whole, half = (trained(task, algorithm, model=model, max_n_iters=n) for n in (4, 2))
    Experiment.reload_from_file(half.folder_name, {"max_n_iters": 4}, factory=ComeAndGo).run()
    assert_same(outcome(whole.folder_name), outcome(half.folder_name))
    stored = whole.replay_buffers["agent"].storage[:]
    assert not stored["agent", "mask"].all()
    assert not stored["next", "agent", "mask"].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "aggregation", ["attention", pytest.param("mean", marks=pytest.mark.exhaustive)]
)
def test_it_compiles_whole_with_a_range_and_restores(aggregation):
    model = small(aggregation=aggregation, n_rounds=2, radius=1.0, position_key="pos")
    case = {"task": seeing("geometry"), "model": model, "compile": "always"}
    (run,) = check_split_equals_straight({aggregation: case}).values()
    assert run.collector.compiler.active
    assert run.learners["agents"].compiler.active
