"""HASAC's losses have hand-worked values, and its agents are updated one after another."""

import math

import pytest
import torch

from benchmarl.algorithms import HasacConfig
from benchmarl.algorithms.hasac import choose_agent
from benchmarl.environments import from_pettingzoo
from benchmarl.experiment import Callback
from benchmarl.models import MlpConfig
from support.env_toys import ComeAndGo
from support.hand_set import make_transitions, set_layers
from support.helpers import tiny
from support.loss_checks import close
from support.model_toys import LeakyConfig
from support.tiers import parametrize_tiered


def prepare(game, action, q, target_q):
    """Return a loss whose two critics give constants, and a step with the mean reward 2."""
    run = tiny(f"games/{game}", HasacConfig(alpha_init=0.5), model=MlpConfig([]), gamma=0.5)
    loss = run.losses["agents"]
    for tree, values in (
        (loss.qvalue_network_params, q),
        (loss.target_qvalue_network_params, target_q),
    ):
        for key, parameter in tree.items(True, True):
            parameter.data.copy_(torch.tensor(values if key[-1] == "bias" else 0))
    return loss, make_transitions(run, action=[action], reward=[[1.0, 3.0]], terminated=[False])


def test_the_continuous_losses_have_hand_worked_values():
    loss, data = prepare("meeting", [[0.0, 0.0]] * 2, q=[[3], [2]], target_q=[[5], [4]])
    log_probs = torch.tensor([[-1.0, -2.0]], requires_grad=True)
    loss.sample_action = lambda _: (torch.zeros(1, 2, 2), log_probs)
    losses = loss(data)

    # The joint log-probability is -3, so y = 2 + 0.5 * (4 + 0.5 * 3) = 4.75.
    close(losses["loss_qvalue"].item(), (3 - 4.75) ** 2 + (2 - 4.75) ** 2)
    close(losses["loss_actor"].item(), 0.5 * -3 - 2)
    # Each agent weighs its own entropy by alpha against the team's whole value.
    close(torch.autograd.grad(losses["loss_actor"], log_probs)[0], torch.full((1, 2), 0.5))
    # The temperature compares each agent's entropy with the target of one agent, -2.
    close(losses["loss_alpha"].item(), -math.log(0.5) * (-1.5 - 2))


def test_the_discrete_losses_have_hand_worked_values():
    loss, data = prepare(
        "matrix", [0, 1], q=[[2, 0, 1], [1, 0, 1]], target_q=[[6, 0, 0], [7, 0, 0]]
    )
    # The policies are (1/2, 1/4, 1/4) and uniform.
    set_layers(loss.actor_network, (0.0, [math.log(2), 0, 0]), (0.0, 0.0))
    entropy = 1.5 * math.log(2) + math.log(3)
    losses = loss(data)

    # The agents expect the target values 6/2 and 6/3. Both count both entropies.
    y = [2 + 0.5 * (value + 0.5 * entropy) for value in (3, 2)]
    close(losses["loss_qvalue"].item(), ((2 - y[0]) ** 2 + (1 - y[0]) ** 2 + 2 * y[1] ** 2) / 2)
    close(losses["loss_actor"].item(), (-0.5 * entropy - 3 / 4 - 2 / 3) / 2)


def test_an_absent_agent_adds_no_entropy():
    run = tiny(from_pettingzoo(ComeAndGo, continuous=True), "hasac")
    step = run.collector.collect()[0, :1]
    assert step["agent", "mask"].tolist() == [[True, True, False]]
    joint = run.losses["agent"].get_soft_log_probs(torch.tensor([[1.0, 2.0, 4.0]]), step)
    assert joint.tolist() == [[3, 3, 3]]


def test_an_agent_that_leaves_bootstraps_from_the_values_of_those_that_remain():
    loss = tiny(from_pettingzoo(ComeAndGo), "hasac").losses["agent"]
    present = torch.tensor([[True, False, True], [False, False, False]])
    values = loss.get_next_values(torch.tensor([[[2.0], [9], [4]]] * 2), {loss.mask_key: present})
    assert values.squeeze(-1).tolist() == [[2, 3, 4], [2, 9, 4]]


@parametrize_tiered("continuous", [False, True], fast=[False])
def test_no_target_reads_the_value_of_an_absent_agent(continuous):
    config = HasacConfig(share_param_critic=False)
    run = tiny(from_pettingzoo(ComeAndGo, continuous=continuous), config, model=MlpConfig([]))
    run.learners["agent"].store(run.collector.collect())
    loss, steps = run.losses["agent"], run.replay_buffers["agent"].storage[:3].clone()
    assert steps["next", "agent", "mask"][:, 1].tolist() == [True, True, False]

    def compute_errors():
        torch.manual_seed(0)
        loss(data := steps.copy())
        return data["agent", "td_error"][:, 1]

    before = compute_errors()
    for key, parameter in loss.target_qvalue_network_params.items(True, True):
        if key[-3:] == ("1", "0", "bias") or key[-2:] == ("1", "bias"):  # The second agent's.
            parameter.data += 100
    assert (compute_errors() != before).tolist() == [True, True, False]


def test_each_sweep_has_every_agent_once_and_every_order_is_as_likely():
    orders = [tuple(choose_agent(3 * sweep + turn, 3) for turn in range(3)) for sweep in range(600)]
    assert all(sorted(order) == [0, 1, 2] for order in orders)
    assert len(set(orders)) == 6
    assert all(70 < orders.count(order) < 130 for order in set(orders))


class Movers(Callback):
    """Notes for each update the agents whose weights it has changed."""

    def on_setup(self):
        self.before, self.moved = self.read_weights(), []

    def read_weights(self):
        policy = self.experiment.algorithm.get_policy_for_loss("agents")
        named = list(policy.named_parameters())
        return [
            torch.cat([p.detach().flatten() for name, p in named if f"networks.{agent}." in name])
            for agent in range(3)
        ]

    def on_train_step(self, batch, group):
        pairs = zip(self.before, now := self.read_weights(), strict=True)
        self.moved.append([agent for agent, pair in enumerate(pairs) if not torch.equal(*pair)])
        self.before = now


@parametrize_tiered("compile", ["never", "always"], fast=["never"])
def test_an_update_moves_only_the_agent_whose_turn_it_is(compile):
    movers = Movers()
    run = tiny(
        "games/meeting", "hasac", task_config={"n_agents": 3}, callbacks=[movers], compile=compile
    )
    run.run()
    assert movers.moved == [[choose_agent(update, 3)] for update in range(8)]


def test_hasac_warns_of_a_model_whose_weights_it_cannot_tell_apart():
    with pytest.warns(UserWarning, match="HASAC cannot tell the weights of agents apart"):
        tiny("balance", "hasac", model=LeakyConfig(), critic=MlpConfig([4])).close()
