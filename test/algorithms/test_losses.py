"""Each off-policy family's loss, worked out from its paper with the networks' raw weights."""

import math

import pytest
import torch
from torch.testing import assert_close

from benchmarl.algorithms import (
    IddpgConfig,
    IqlConfig,
    IsacConfig,
    MaddpgConfig,
    MasacConfig,
    QmixConfig,
    VdnConfig,
)
from support.helpers import tiny
from support.loss_checks import (
    gather_taken,
)
from support.toys import Reach, ScenarioTask

GAMMA = 0.9


def prepare_loss(algorithm, task=None, **config):
    """Return a loss whose target networks differ, and twelve frames in which episodes end."""
    run = tiny(task or ScenarioTask(Reach, max_steps=4), algorithm, gamma=GAMMA, **config)
    loss = run.losses["agents"]
    generator = torch.Generator().manual_seed(0)
    for name, tensor in loss.state_dict().items():
        if name.startswith("target_") and name.endswith(("weight", "bias")):
            tensor += 0.3 * torch.randn(tensor.shape, generator=generator)
    (group,) = run.group_map
    batch = run.algorithm.process_batch(group, run.collector.collect()).reshape(-1)
    goes_on = GAMMA * ~batch["next", "terminated"]
    assert 0 < goes_on.count_nonzero() < 12
    return loss, batch, batch[group], batch["next", group], goes_on


def mlp(parameters, inputs, member=...):
    w1, b1, w2, b2 = (
        value[member]
        for key, value in parameters.items(True, True)
        if key[-1] in ("weight", "bias")
    )
    return torch.tanh(inputs @ w1.T + b1) @ w2.T + b2


def action_values(parameters, data, dueling):
    values = mlp(parameters, data["observation"])
    if dueling:
        values = values[..., -1:] + values[..., :-1] - values[..., :-1].mean(-1, keepdim=True)
    return values.masked_fill(~data["action_mask"], -torch.inf) if "action_mask" in data else values


def now_and_next(online, target, now, then, config):
    taken = gather_taken(action_values(online, now, config.dueling), now["action"])
    choice = action_values(online if config.double_q else target, then, config.dueling).argmax(-1)
    return taken, gather_taken(action_values(target, then, config.dueling), choice)


q_options = pytest.mark.parametrize("options", [{}, {"double_q": True}, {"dueling": True}], ids=str)


tasks = pytest.mark.parametrize("task", [None, "games/masked"])


@tasks
@q_options
def test_the_loss_of_iql_equals_the_formula(options, task):
    config = IqlConfig(**options)
    loss, batch, now, then, goes_on = prepare_loss(config, task)
    networks = loss.value_network_params, loss.target_value_network_params
    taken, best = now_and_next(*networks, now, then, config)
    errors = taken - then["reward"].squeeze(-1) - goes_on * best
    assert_close(loss(batch)["loss"], errors.square().mean())


def qmix(parameters, values, state):
    layers = {".".join(key[-3:]): value for key, value in parameters.items(True, True)}

    def linear(name, x):
        weight, bias = (
            next(v for k, v in layers.items() if k.endswith(f"{name}.{part}"))
            for part in ("weight", "bias")
        )
        return x @ weight.T + bias

    def hypernetwork(name):
        if any(f"{name}.0." in key for key in layers):
            return linear(f"{name}.2", linear(f"{name}.0", state).relu())
        return linear(name, state)

    first = hypernetwork("hyper_w_1").abs().view(len(state), values.shape[-1], -1)
    hidden = torch.nn.functional.elu(
        (values.unsqueeze(-1) * first).sum(1) + linear("hyper_b_1", state)
    )
    bias = linear("V.2", linear("V.0", state).relu()).squeeze(-1)
    return (hidden * hypernetwork("hyper_w_final").abs()).sum(-1) + bias


@tasks
@q_options
@pytest.mark.parametrize("kind", [VdnConfig, QmixConfig])
def test_the_loss_of_mixers_equals_the_formula(kind, options, task):
    config = kind(**options)
    loss, batch, now, then, goes_on = prepare_loss(config, task)
    networks = loss.local_value_network_params, loss.target_local_value_network_params
    taken, best = now_and_next(*networks, now, then, config)
    if kind is VdnConfig:
        taken, best = taken.sum(-1), best.sum(-1)
    else:
        taken = qmix(loss.mixer_network_params, taken, now["observation"].flatten(1))
        best = qmix(loss.target_mixer_network_params, best, then["observation"].flatten(1))
    errors = taken - then["reward"].mean((1, 2)) - goes_on.squeeze(-1) * best
    assert_close(loss(batch)["loss"], errors.square().mean())
    batch["priority_weight"] = weights = torch.linspace(0.1, 1, 12)
    assert_close(loss(batch)["loss"], (weights * errors.square()).sum() / weights.sum())


def test_qmixs_hypernetworks_can_have_a_hidden_layer():
    config = QmixConfig(hypernet_hidden_dim=7)
    loss, batch, now, then, goes_on = prepare_loss(config)
    shapes = [tuple(p.shape) for p in loss.mixer_network.parameters()]
    assert shapes.count((7,)) == 2
    networks = loss.local_value_network_params, loss.target_local_value_network_params
    taken, best = now_and_next(*networks, now, then, config)
    taken = qmix(loss.mixer_network_params, taken, now["observation"].flatten(1))
    best = qmix(loss.target_mixer_network_params, best, then["observation"].flatten(1))
    errors = taken - then["reward"].mean((1, 2)) - goes_on.squeeze(-1) * best
    assert_close(loss(batch)["loss"], errors.square().mean())


def critic(parameters, data, actions, centralised, member=...):
    inputs = torch.cat([data["observation"], actions], dim=-1)
    if centralised:
        return mlp(parameters, inputs.flatten(1), member).expand(-1, 2)
    return mlp(parameters, inputs, member).squeeze(-1)


@pytest.mark.parametrize("kind", [MaddpgConfig, IddpgConfig])
def test_the_loss_of_ddpg_equals_the_formula(kind):
    loss, batch, now, then, goes_on = prepare_loss(kind())

    def value(parameters, data, actions=None):
        if actions is None:
            actions = mlp(loss.actor_network_params, data["observation"]).tanh()
        return critic(parameters, data, actions, kind is MaddpgConfig)

    target = then["reward"].squeeze(-1) + goes_on * value(loss.target_value_network_params, then)
    errors = value(loss.value_network_params, now, now["action"]) - target
    result = loss(batch)
    assert_close(result["loss_value"], errors.square().mean())
    assert_close(result["loss_actor"], -value(loss.value_network_params, now).mean())


@pytest.mark.parametrize("kind", [MasacConfig, IsacConfig])
def test_the_loss_of_continuous_sac_equals_the_formula(kind):
    loss, batch, now, then, goes_on = prepare_loss(kind(alpha_init=0.5, scale_mapping="exp"))

    def act(data):
        mean, log_deviation = mlp(loss.actor_network_params, data["observation"]).chunk(2, -1)
        noise = torch.randn(mean.shape)
        actions = (mean + noise * log_deviation.exp()).tanh()
        density = -noise.square() / 2 - log_deviation - math.log(2 * math.pi) / 2
        return actions, (density - (1 - actions.square()).log()).sum(-1)

    def values(parameters, data, actions):
        return torch.stack(
            [critic(parameters, data, actions, kind is MasacConfig, i) for i in (0, 1)]
        )

    with torch.random.fork_rng():
        torch.manual_seed(0)
        result = loss(batch.clone())
        torch.manual_seed(0)
        (next_actions, next_log_prob), (actions, log_prob) = act(then), act(now)
    soft = (
        values(loss.target_qvalue_network_params, then, next_actions).amin(0) - 0.5 * next_log_prob
    )
    target = then["reward"].squeeze(-1) + goes_on * soft
    errors = values(loss.qvalue_network_params, now, now["action"]) - target
    lowest = values(loss.qvalue_network_params, now, actions).amin(0)
    close = {"rtol": 1e-4, "atol": 1e-4}
    assert_close(result["loss_qvalue"], errors.square().sum(0).mean(), **close)
    assert_close(result["loss_actor"], (0.5 * log_prob - lowest).mean(), **close)
    assert_close(result["loss_alpha"], -math.log(0.5) * (log_prob - 2).mean(), **close)


@tasks
@pytest.mark.parametrize("kind", [MasacConfig, IsacConfig])
def test_the_loss_of_discrete_sac_equals_the_formula(kind, task):
    loss, batch, now, then, goes_on = prepare_loss(
        kind(alpha_init=0.5), task, prefer_continuous_actions=False
    )

    def values(parameters, data):
        inputs = data["observation"].flatten(1) if kind is MasacConfig else data["observation"]
        return torch.stack([mlp(parameters, inputs, i).view(12, 2, -1) for i in (0, 1)])

    def soft_value(parameters, data):
        chances = action_values(loss.actor_network_params, data, False).softmax(-1)
        entropy = torch.special.entr(chances).sum(-1)
        return (chances * values(parameters, data).amin(0)).sum(-1) + 0.5 * entropy, entropy

    result = loss(batch.clone())
    following, _ = soft_value(loss.target_qvalue_network_params, then)
    every = values(loss.qvalue_network_params, now)
    errors = (
        gather_taken(every, now["action"].expand(2, -1, -1))
        - then["reward"].squeeze(-1)
        - goes_on * following
    )
    value, entropy = soft_value(loss.qvalue_network_params, now)
    aim = 0.2 * math.log(every.shape[-1])
    assert_close(result["loss_qvalue"], errors.square().sum(0).mean())
    assert_close(result["loss_actor"], -value.mean())
    assert_close(result["loss_alpha"], -math.log(0.5) * (aim - entropy).mean())


def test_a_decoupled_critic_sees_the_others_actions_and_not_its_own():
    run = tiny("games/bandit", MasacConfig(coupled_discrete_values=False))
    network, data = run.losses["agents"].qvalue_network, run.collector.collect()
    before = network(data.clone())["agents", "action_value"]
    data["agents", "action"][..., 0] = (data["agents", "action"][..., 0] + 1) % 4
    changed = network(data)["agents", "action_value"] != before
    assert not changed[:, :, 0].any()
    assert changed[:, :, 1].all()


@pytest.mark.parametrize("agents", [1, 3, 5])
@pytest.mark.parametrize("algorithm", ["masac", "isac"])
def test_the_automatic_entropy_target_is_for_one_agent(algorithm, agents):
    run = tiny(ScenarioTask(Reach, n_agents=agents), algorithm)
    assert run.losses["agents"].target_entropy == -2


def test_the_temperature_keeps_its_bounds_or_its_value():
    bounded, fixed = (
        tiny(algorithm=IsacConfig(**options), lr=0.5)
        for options in ({"min_alpha": 0.9, "max_alpha": 1.0}, {"fixed_alpha": True})
    )
    bounded.step(), fixed.step()
    assert bounded.losses["agents"].log_alpha.exp().item() == pytest.approx(0.9)
    assert fixed.losses["agents"].log_alpha == 0
    assert list(fixed.optimizers["agents"]) == ["loss_actor", "loss_qvalue"]
