"""FACMAC's losses have hand-worked values, and its critic mixes the agents that are present."""

import pytest
import torch

from benchmarl.algorithms import FacmacConfig
from benchmarl.environments import from_pettingzoo
from benchmarl.models import MlpConfig
from support.env_toys import ComeAndGo
from support.hand_set import copy_to_targets, make_transitions, set_layers
from support.helpers import assert_same, tiny


def test_the_losses_have_hand_worked_values():
    config = FacmacConfig(mixing_embed_dim=1, hypernet_hidden_dim=None, use_tanh_mapping=False)
    run = tiny("games/meeting", config, model=MlpConfig([]), gamma=0.5)
    loss, zero = run.losses["agents"], (0.0, 0.0)

    def set_networks(gain, state_value):
        """Let mu(o) = gain * o, Q_i = o_i + 2 a_i, and Q_tot = (Q_1 + |-2| Q_2) / 2 + V."""
        set_layers(loss.actor_network, ([gain, 0, 0, 0], 0.0))
        mixer = (0.0, [1, -2]), (0.0, 0.5), zero, zero, (0.0, state_value)
        set_layers(loss.value_network, ([1, 0, 0, 0, 2, 0], 0.0), *mixer)

    set_networks(0.25, 2)
    copy_to_targets(loss, "actor_network", "value_network")
    set_networks(0.5, 1)
    data = make_transitions(
        run, action=[[[0.5, 0], [-0.5, 0]]] * 2, reward=[[1.0, 3.0]] * 2, terminated=[False, True]
    )
    data["agents", "observation"][..., 0] = torch.tensor([1, 2])
    data["next", "agents", "observation"][..., 0] = torch.tensor([3, 1])
    losses = loss(data)

    # Q is (2, 1), so Q_tot is 3. The targets' Q' is (4.5, 1.5), so Q_tot' is 5.75. The reward is 2.
    assert losses["target_value"].tolist() == [[4.875, 4.875], [2, 2]]
    assert losses["loss_value"].item() == (1.875**2 + 1**2) / 2
    # The actors put out 0.5 and 1, each twice. Their Q is (2, 4), so Q_tot is 6. Its gradient runs
    # through both agents' actions, (2 + 2 * 2) / 2. The penalty's is 0.01 * 0.75.
    assert losses["loss_actor"].item() == pytest.approx(-6 + 0.01 * (0.5**2 + 1**2) / 2)
    (gradient,) = torch.autograd.grad(losses["loss_actor"], [*loss.actor_network.parameters()][-1])
    assert gradient.tolist() == pytest.approx([-3 + 0.0075, 0.0075])


def test_an_absent_agents_value_does_not_enter_the_mixer():
    run = tiny(from_pettingzoo(ComeAndGo, continuous=True), "facmac")
    step, critic = run.collector.collect()[0, :1], run.losses["agent"].value_network
    assert step["agent", "mask"].tolist() == [[True, True, False]]
    last_bias = [*critic[0].parameters()][-1]
    step["agent", "mask"][:] = False
    (gradient,) = torch.autograd.grad(critic(step)["agent", "state_action_value"].sum(), last_bias)
    assert not gradient.any()


def test_the_collected_batch_keeps_each_agents_own_reward():
    run = tiny("navigation", "facmac", task_config={"shared_rew": False})
    batch = run.collector.collect()
    rewards = batch["next", "agents", "reward"].clone()
    assert rewards.std(-2).all()
    run.learners["agents"].store(batch)
    assert_same(batch["next", "agents", "reward"], rewards)
