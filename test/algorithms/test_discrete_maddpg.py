"""MADDPG on discrete actions, by the straight-through Gumbel-softmax."""

import math

import pytest
import torch

from benchmarl.algorithms import EnsembleAlgorithmConfig, IsacConfig, Maddpg, MaddpgConfig
from benchmarl.algorithms.maddpg import ONE_HOT
from benchmarl.errors import ConfigError
from benchmarl.models import MlpConfig
from support.helpers import tiny

GROUP = "agents"


def test_discrete_actions_are_used_only_on_request_where_there_are_continuous_ones():
    ensemble = EnsembleAlgorithmConfig({"adversary": MaddpgConfig(), "agent": IsacConfig()})
    assert tiny("simple_tag", ensemble, prefer_continuous_actions=False).continuous_actions
    assert tiny("balance", "maddpg", prefer_continuous_actions=False).continuous_actions
    assert not tiny("balance", MaddpgConfig(gumbel_softmax=True)).continuous_actions


def test_a_subclasss_continuous_loss_is_not_dropped_in_silence(monkeypatch):
    class Variant(Maddpg):
        def make_loss(self, **kwargs):
            return super().make_loss(**kwargs)

    monkeypatch.setattr(MaddpgConfig, "associated_class", staticmethod(lambda: Variant))
    with pytest.raises(ConfigError, match="Override make_discrete_loss too"):
        tiny("games/bandit", "maddpg")


def test_the_losses_have_hand_worked_values(monkeypatch):
    linear, game = MlpConfig([]), {"payoff": [[1] * 2] * 2}
    run = tiny("games/matrix", MaddpgConfig(logit_penalty=0.5), task_config=game, model=linear)
    loss = run.losses[GROUP]

    def fill(parameters, name, values):
        (tensor,) = (v for k, v in parameters.items(True, True) if k[-1] == name)
        tensor.data.zero_().view(-1)[-len(values) :] = torch.tensor(values)
        return tensor

    # Q is 8 for each agent that takes action 1, and the target critic's is 2. The actor prefers
    # action 1, with probability 0.75, and the target actor action 0.
    # The critic reads the observation and the action of each agent in turn.
    for parameters, weights, bias in (
        (loss.actor_network_params, [0.0], [0, math.log(3)]),
        (loss.target_actor_network_params, [0.0], [1.0, 0]),
        (loss.value_network_params, [0.0, 0, 0, 8] * 2, [0.0]),
        (loss.target_value_network_params, [0.0, 0, 2, 0] * 2, [0.0]),
    ):
        fill(parameters, "weight", weights)
        fill(parameters, "bias", bias)
    batch = run.collector.collect()
    batch[GROUP, "action"][:] = torch.tensor([0, 1])
    data = run.algorithm.process_batch(GROUP, batch)[0, :1]
    assert data[GROUP, ONE_HOT].tolist() == [[[1, 0], [0, 1]]]
    data["next", GROUP, "terminated"] = torch.zeros_like(data["next", GROUP, "terminated"])
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.5))  # Equal noise.
    losses = loss(data)

    assert losses["loss_value"].item() == pytest.approx((8 - (1 + 0.99 * 4)) ** 2)
    assert losses["loss_actor"].item() == pytest.approx(-16 + 0.5 * math.log(3) ** 2 / 2)
    *_, bias = loss.actor_network.parameters()
    (gradient,) = torch.autograd.grad(losses["loss_actor"], bias)
    through_softmax = 2 * 8 * 0.75 * 0.25
    expected = [through_softmax, -through_softmax + 0.5 * math.log(3)]
    assert gradient.tolist() == pytest.approx(expected)
