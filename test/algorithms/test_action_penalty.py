"""The DDPG family's penalty on the action before the tanh frees an action from its bound."""

import pytest
import torch

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.models import MlpConfig
from support.hand_set import make_transitions, set_layers
from support.helpers import assert_same, tiny, trained, weights


@pytest.mark.parametrize(
    ("name", "fields", "weight"),
    [
        ("maddpg", {}, 0),
        ("maddpg", {"action_penalty": 0.5}, 0.5),
        ("matd3", {"action_penalty": 0.1}, 0.1),
        ("facmac", {}, 0.01),
    ],
)
def test_only_the_penalty_gives_a_saturated_action_a_gradient(name, fields, weight):
    run = tiny("games/meeting", algorithm_config_registry[name](**fields), model=MlpConfig([]))
    loss = run.losses["agents"]
    set_layers(loss.actor_network, (0.0, [20, -30]))
    data = make_transitions(run, action=[[[0.0, 0.0]] * 2], reward=[[0.0, 0.0]], terminated=[False])
    (gradient,) = torch.autograd.grad(
        loss(data)["loss_actor"], [*loss.actor_network.parameters()][-1]
    )
    # The derivative of weight * (z_1^2 + z_2^2) / 2.
    assert gradient.tolist() == pytest.approx([20 * weight, -30 * weight])


def test_discrete_actions_have_only_their_logit_penalty():
    configs = (algorithm_config_registry["maddpg"](action_penalty=each) for each in (0, 1))
    assert_same(*(weights(trained("games/matrix", config, max_n_iters=1)) for config in configs))
