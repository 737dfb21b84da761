"""On-policy n-step returns, their target critic, and advantages that are recomputed."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from benchmarl.algorithms import HappoConfig, Ia2cConfig, IppoConfig, Maa2cConfig, MappoConfig
from benchmarl.algorithms.components.n_step_targets import TargetCritic, compute_n_step_returns
from benchmarl.algorithms.loss_utils import call_network
from benchmarl.errors import ConfigError
from benchmarl.experiment import ExperimentConfig
from benchmarl.models import GruConfig
from support.helpers import tiny
from support.loss_checks import GAMMA, GROUP, close, prepare_loss, run_with_parameters

VALUE = GROUP, "state_value"


@pytest.mark.parametrize(
    ("n", "expected"),
    [
        (1, [6, 12, 4, 28, 41, 62]),
        (2, [7, 4, 4, 28, 47, 62]),
        (9, [3, 4, 4, 28, 47, 62]),
    ],
)
def test_n_step_returns_stop_at_a_termination_a_truncation_and_the_batchs_end(n, expected):
    rewards = torch.tensor([[1.0, 2, 4, 8, 16, 32]])
    next_values = torch.tensor([[10.0, 20, 30, 40, 50, 60]])
    done, terminated = (torch.tensor([x]).bool() for x in ([0, 0, 1, 1, 0, 0], [0, 0, 1, 0, 0, 0]))
    returns = compute_n_step_returns(next_values, rewards, done, terminated, torch.tensor(0.5), n)
    assert returns[0].tolist() == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"polyak_tau": 0.5}, [8, 12, 18, 25]),
        ({"soft_target_update": False, "hard_target_update_frequency": 3}, [8, 8, 8, 32]),
    ],
)
def test_the_target_critic_starts_as_a_copy_and_then_follows(settings, expected):
    weight = nn.Parameter(torch.tensor(0.0))
    target, seen = TargetCritic(TensorDict(weight=weight)), []
    for _ in range(4):
        weight.data += 8
        target.update(ExperimentConfig(**settings))
        seen.append(target.weights["weight"].item())
    assert seen == expected


@pytest.mark.parametrize("config", [MappoConfig(n_step=2), Ia2cConfig(n_step=2)])
def test_targets_bootstrap_from_the_target_critic_and_advantages_use_the_trained_one(config):
    run, loss, data, batch = prepare_loss(config, polyak_tau=0.25)
    weights = run.algorithm._get_target_critic(GROUP).weights
    delayed = call_network(loss.critic_network, weights, batch["next"])[VALUE]
    assert not torch.allclose(
        delayed, run_with_parameters(loss, "critic_network", batch["next"])[VALUE]
    )
    reward = batch["next", GROUP, "reward"]
    # An episode has four steps, so the batch's steps 2 and 3 are in the middle of one.
    target = reward[:, 2] + GAMMA * reward[:, 3] + GAMMA**2 * delayed[:, 3]
    stored = data.reshape(2, 6)[:, 2]
    close(stored[GROUP, "value_target"], target)
    value = run_with_parameters(loss, "critic_network", batch)[VALUE][:, 2]
    close(stored[GROUP, "advantage"], target - value)


def test_a_recurrent_target_critic_has_its_own_hidden_states():
    critic, hard = GruConfig(4, mlp_num_cells=[]), {"soft_target_update": False}
    run = tiny(
        "simple_spread", IppoConfig(n_step=1), task_config={"max_steps": 6}, critic=critic, **hard
    )
    run.step()
    batch = run.algorithm.process_batch(GROUP, run.collector.collect())
    weights = run.algorithm._get_target_critic(GROUP).weights
    delayed = call_network(run.losses[GROUP].critic_network, weights, batch)[VALUE]
    close(batch["next", *VALUE][:, :-1], delayed[:, 1:])
    assert not torch.allclose(batch[VALUE], delayed)


def test_recomputed_advantages_follow_the_critic():
    _, loss, data, _ = prepare_loss(MappoConfig(recompute_advantages=True))
    before = loss(data)["loss_objective"]
    close(before, -data[GROUP, "advantage"].mean())
    *_, bias = loss.critic_network.parameters()
    bias.data += 3
    close(loss(data)["loss_objective"], before + 3)
    assert torch.autograd.grad(loss(data)["loss_objective"], bias, allow_unused=True) == (None,)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Maa2cConfig(n_step=2, baseline=False), "needs a critic"),
        (MappoConfig(recompute_advantages=True, normalize_advantages=True), "normalized"),
        (HappoConfig(recompute_advantages=True), "HAPPO weights"),
    ],
)
def test_options_that_conflict_are_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        config.check_fields("algorithm")


def test_lambda_is_said_to_have_no_effect_on_n_step_returns():
    with pytest.warns(UserWarning, match="lmbda has no effect"):
        tiny("games/bandit", MappoConfig(n_step=2, lmbda=0.5))
