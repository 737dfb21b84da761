"""COMA's critic, its targets and its counterfactual advantage."""

import math

import pytest
import torch

from benchmarl.algorithms import ComaConfig
from benchmarl.algorithms.loss_utils import call_network
from benchmarl.models import GruConfig, MlpConfig
from support.helpers import tiny
from support.loss_checks import GAMMA, GROUP, close, gather_taken, prepare_loss
from support.toy_learning import gap_closed, seeds, start_game

ACTION, Q = (GROUP, "action"), (GROUP, "action_value")


def set_outputs(network, outputs):
    """Make a network ignore its input, and return the bias that holds its outputs."""
    *_, weight, bias = network.parameters()
    weight.data.zero_()
    bias.data.copy_(torch.tensor(outputs))
    return bias


def test_the_loss_has_hand_worked_values():
    run = tiny("games/matrix", ComaConfig(entropy_coef=0.5), task_config={"payoff": [[0] * 2] * 2})
    loss = run.losses[GROUP]
    set_outputs(loss.actor_network, [math.log(0.25), math.log(0.75)])
    critic_bias = set_outputs(loss.critic_network, [8.0, 4.0])
    data = run.algorithm.process_batch(GROUP, run.collector.collect())[0, :1]
    data[ACTION] = torch.tensor([[0, 1]])
    data[GROUP, "value_target"] = torch.tensor([[[5.0], [5.0]]])
    losses = loss(data)

    # The baseline is 0.25 * 8 + 0.75 * 4 = 5, so the advantages are 3 and -1.
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    expected = -(3 * math.log(0.25) - math.log(0.75)) / 2 - 0.5 * entropy
    assert losses["loss_objective"].item() == pytest.approx(expected)
    assert losses["loss_critic"].item() == pytest.approx((3**2 + 1**2) / 2)
    assert torch.autograd.grad(losses["loss_objective"], critic_bias, allow_unused=True) == (None,)


def test_an_agents_values_depend_on_the_others_actions_and_not_on_its_own():
    _, loss, data, _ = prepare_loss(ComaConfig())
    before = loss.critic_network(data.clone())[Q]
    data[ACTION][:, 0] = (data[ACTION][:, 0] + 1) % before.shape[-1]
    after = loss.critic_network(data.clone())[Q]
    assert (before != after).any(-1).all(0).tolist() == [False, True, True]
    assert torch.equal(before[:, 0], after[:, 0])


@pytest.mark.parametrize("model", [MlpConfig([8]), GruConfig(8, mlp_num_cells=[])])
def test_the_target_bootstraps_from_the_target_critic_at_the_policys_next_actions(model):
    settings = {"gamma": GAMMA, "task_config": {"max_steps": 20}, "critic": MlpConfig([8])}
    run = tiny("simple_spread", ComaConfig(n_step=2), model=model, **settings)
    run.step()
    *_, weight, _ = run.policy.parameters()
    weight.data *= 1e5  # A deterministic policy draws the next actions that it then took.
    batch = run.algorithm.process_batch(GROUP, run.collector.collect())
    assert len(batch[ACTION].unique()) > 1
    weights = run.algorithm._get_target_critic(GROUP).weights
    delayed = call_network(run.losses[GROUP].critic_network, weights, batch)[Q]
    taken, reward = gather_taken(delayed, batch[ACTION]), batch["next", GROUP, "reward"][..., 0]
    expected = reward[:, :-2] + GAMMA * reward[:, 1:-1] + GAMMA**2 * taken[:, 2:]
    close(batch[GROUP, "value_target"][:, :-2, :, 0], expected)


@pytest.mark.slow
@seeds
def test_a_recurrent_actor_solves_the_memory_game(seed):
    run = start_game("memory", ComaConfig(), seed, GruConfig(16, mlp_num_cells=[]), lr=0.003)
    assert gap_closed(run, 30) >= 0.95
