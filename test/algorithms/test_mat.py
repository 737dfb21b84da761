"""MAT decodes its agents' actions autoregressively, and trains them with PPO's loss."""

import itertools

import pytest
import torch

from benchmarl.algorithms import MatConfig, SableConfig
from support.helpers import tiny
from support.loss_checks import GROUP, clipped_objective, close, prepare_loss
from support.toy_learning import seeds, start_game


@pytest.mark.parametrize("continuous", [False, True])
def test_mats_agents_see_the_actions_before_theirs_and_no_others(continuous):
    run, _, data, _ = prepare_loss(
        MatConfig(embed_dim=8, n_heads=2), prefer_continuous_actions=continuous
    )
    policy, actions = run.group_policies[GROUP].get_dist(data.copy()), data[GROUP, "action"]
    close(policy.log_prob(actions), data[GROUP, "log_prob"])
    other = actions.clone()
    other[:, 1] = -other[:, 1] if continuous else (other[:, 1] + 1) % 9
    before, after = (policy.condition_on(given).log_prob(actions) for given in (actions, other))
    assert (before != after).any(0).tolist() == [False, False, True]


@pytest.mark.parametrize("kind", [MatConfig, SableConfig])
def test_the_policy_starts_uniform_and_the_values_near_0(kind):
    run = tiny("simple_spread", kind(normalize_values=False), prefer_continuous_actions=False)
    batch = run.algorithm.process_batch(GROUP, run.collector.collect())
    assert (batch[GROUP, "log_prob"].exp() - 1 / 9).abs().max() < 0.01
    assert batch[GROUP, "state_value"].abs().max() < 0.05


def test_mats_loss_equals_the_formula():
    run, loss, data, _ = prepare_loss(MatConfig(embed_dim=8))
    policy = run.group_policies[GROUP].get_dist(data[:1].copy())
    every = torch.tensor([*itertools.product(range(9), repeat=3)]).view(-1, 1, 3)
    joint = torch.stack([policy.log_prob(actions).sum().exp() for actions in every]).view(9, 9, 9)
    close(joint.sum(), torch.tensor(1.0))
    a, b, c = data[GROUP, "action"][0]
    chained = torch.stack([joint.sum(), joint[a].sum(), joint[a, b].sum(), joint[a, b, c]])
    data[GROUP, "log_prob"] += torch.tensor([-0.5, 0.1, 0.5])
    ratios = chained[1:] / chained[:-1] / data[GROUP, "log_prob"][0].exp()
    gain = clipped_objective(ratios, data[GROUP, "advantage"][0, :, 0])
    close(loss(data[:1])["loss_objective"], -gain.mean())


@pytest.mark.slow
@seeds
def test_mats_second_agent_answers_the_first_ones_draw(seed):
    """The first agent acts randomly, so the second can match it only by seeing its action."""
    payoff = {"payoff": [[1.0, 0.0], [0.0, 1.0]]}
    config = MatConfig(
        embed_dim=16, entropy_coef=0.2, normalize_advantages=False, normalize_values=False
    )
    run = start_game("matrix", config, seed, task_config=payoff, lr=0.003)
    for _ in range(12):
        run.step()
    policy = run.group_policies[GROUP].get_dist(run.collector.collect()[:2, 0])
    answers = policy.condition_on(torch.tensor([[0, 0], [1, 0]])).probs[:, 1]
    assert answers.diagonal().min() > 0.9
