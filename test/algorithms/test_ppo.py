"""PPO's advantages and losses are those of the paper, and its options work."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value.functional import generalized_advantage_estimate

from benchmarl.algorithms import (
    IppoConfig,
    MappoConfig,
)
from benchmarl.algorithms.actor_critic import compute_gae
from benchmarl.errors import DivergedError
from benchmarl.experiment import Callback
from benchmarl.models import MlpConfig
from support.algorithm_toys import FarAway
from support.helpers import assert_same, scalars, tiny, trained, weights
from support.tiers import parametrize_tiered
from support.toys import DoorsTask, Reach, ScenarioTask


def test_a_seed_gives_the_first_weights_that_torch_gives_for_it():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        layers = [torch.nn.Linear(*size) for size in ((16, 8), (8, 4), (64, 8), (8, 1))]
    assert_same(
        weights(tiny(seed=7))["agents"], [p for layer in layers for p in layer.parameters()]
    )


@pytest.mark.parametrize("in_chunks", [False, True])
def test_advantages_and_losses_equal_the_formulas(in_chunks):
    config = MappoConfig(
        entropy_coef=0.1, critic_coef=0.5, lmbda=0.8, minibatch_advantage=in_chunks
    )
    run = tiny(
        "simple_spread",
        config,
        task_config={"max_steps": 4},
        gamma=0.9,
        prefer_continuous_actions=False,
    )
    batch = run.algorithm.process_batch("agents", run.collector.collect())
    loss, now, then = run.losses["agents"], batch["agents"], batch["next", "agents"]

    def value(data):
        return loss.critic_network(data.select(("agents", "observation")))["agents", "state_value"]

    values, next_values = value(batch), value(batch["next"])
    advantage, advantages = 0, []
    for t in reversed(range(6)):
        goes_on = 0.0 if t == 3 else 1.0
        delta = then["reward"][:, t] + 0.9 * goes_on * next_values[:, t] - values[:, t]
        advantage = delta + 0.9 * 0.8 * goes_on * advantage
        advantages.insert(0, advantage)
    advantages = torch.stack(advantages, dim=1)
    torch.testing.assert_close(now["advantage"], advantages)

    shift = torch.linspace(-0.5, 0.5, 36).view(2, 6, 3)
    now["log_prob"] = now["log_prob"] - shift
    ratio = shift.exp().unsqueeze(-1)
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    entropy = -(now["logits"].softmax(-1) * now["logits"].log_softmax(-1)).sum(-1).mean()
    result = run.algorithm.process_loss_vals("agents", loss(batch.reshape(-1)))
    torch.testing.assert_close(result["loss_objective"], -gain - 0.1 * entropy)
    torch.testing.assert_close(result["loss_critic"], 0.5 * advantages.square().mean())


def test_gae_equals_torchrls_exactly():
    torch.manual_seed(0)
    value, next_value, reward, ends = torch.randn(4, 3, 20, 2, 1)
    signals, factors = (reward, ends > 0.5, ends > 1), (torch.tensor(0.9), torch.tensor(0.8))
    expected, _ = generalized_advantage_estimate(*factors, value, next_value, *signals, time_dim=1)
    assert torch.equal(compute_gae(value, next_value, *signals, *factors), expected)


@pytest.mark.parametrize("compile", ["never", pytest.param("always", marks=pytest.mark.slow)])
def test_changes_to_the_value_estimator_take_effect(compile):
    run = tiny("simple_spread", task_config={"max_steps": 4}, compile=compile)
    loss, collected = run.losses["agents"], run.collector.collect()
    for change in (
        lambda: None,
        lambda: loss.value_estimator.gamma.fill_(0.5),
        lambda: setattr(loss.value_estimator, "lmbda", torch.tensor(0.1)),
        lambda: setattr(loss.value_estimator, "average_gae", True),
        lambda: loss.make_value_estimator(ValueEstimators.TD0, gamma=0.7, deactivate_vmap=True),
    ):
        change()
        batch = run.algorithm.process_batch("agents", collected.clone())
        expected = loss.value_estimator(batch.clone())
        for key in ("advantage", "value_target"):
            assert_close(batch["agents", key], expected["agents", key])
    assert run.learners["agents"].value_pass.compiler.calls == (5 if compile == "always" else 0)


@pytest.mark.parametrize("is_on_the_class", [False, True])
def test_a_patched_value_estimator_is_called(is_on_the_class, monkeypatch):
    run, key = tiny("games/bandit"), ("agents", "advantage")
    estimator, collected = run.losses["agents"].value_estimator, run.collector.collect()
    expected = -run.algorithm.process_batch("agents", collected.clone())[key]
    owner = type(estimator) if is_on_the_class else estimator
    forward = owner.forward

    def negate(*args, **kwargs):
        batch = forward(*args, **kwargs)
        return batch.set(key, -batch[key])

    monkeypatch.setattr(owner, "forward", negate)
    assert_close(run.algorithm.process_batch("agents", collected)[key], expected)


@pytest.mark.parametrize(("algorithm", "sees_others"), [("mappo", True), ("ippo", False)])
def test_only_a_centralized_critic_sees_the_other_agents(algorithm, sees_others):
    run = tiny(algorithm=algorithm)
    critic, data = run.losses["agents"].critic_network, run.test_env.reset()
    before = critic(data.clone())["agents", "state_value"][:, 0]
    data["agents", "observation"][:, 1] += 1
    assert (critic(data)["agents", "state_value"][:, 0] != before).all() == sees_others


@pytest.mark.parametrize("shared", [True, False])
def test_agents_act_alike_only_with_shared_weights(shared):
    run = tiny(share_policy_params=shared)
    data = run.test_env.reset()
    data["agents", "observation"].fill_(1)
    means = run.policy(data)["agents", "loc"]
    assert torch.allclose(means[:, 0], means[:, 1]) == shared


@pytest.mark.parametrize(("by_norm", "measure"), [(True, 2), (False, torch.inf)])
def test_gradients_are_clipped(by_norm, measure):
    run = tiny(clip_grad_norm=by_norm, clip_grad_val=1e-3)
    optimizer, sizes = run.optimizers["agents"]["loss_critic"], []
    parameters = optimizer.param_groups[0]["params"]
    optimizer.register_step_pre_hook(
        lambda *_: sizes.append(torch.cat([p.grad.flatten() for p in parameters]).norm(measure))
    )
    run.step()
    assert sizes == pytest.approx([1e-3] * 4, rel=1e-3)


@parametrize_tiered(
    ("envs", "agents", "steps", "hidden"), [(1, 1, 1, 1), (3, 5, 7, 11)], fast=[(3, 5, 7, 11)]
)
@pytest.mark.parametrize("continuous", [True, False])
@parametrize_tiered("shared", [True, False], fast=[False])
def test_no_dimension_is_dropped_or_broadcast(envs, agents, steps, hidden, continuous, shared):
    run = tiny(
        ScenarioTask(Reach, n_agents=agents),
        MappoConfig(share_param_critic=shared),
        model=MlpConfig([hidden]),
        on_policy_n_envs_per_worker=envs,
        on_policy_collected_frames_per_batch=envs * steps,
        evaluation_episodes=envs,
        prefer_continuous_actions=continuous,
        share_policy_params=shared,
    )
    run.run()
    stored = run.replay_buffers["agents"][:]["agents"]
    assert stored["advantage"].shape == (envs * steps, agents, 1)
    assert stored["log_prob"].shape == (envs * steps, agents)
    assert stored["action"].shape == (envs * steps, agents, 2)[: 2 + continuous]


@parametrize_tiered("mode", ["never", "always"], fast=["never"])
def test_a_loss_that_is_not_finite_stops_before_it_harms(mode):
    class Poison(Callback):
        def on_batch_collected(self, batch):
            self.weights = weights(self.experiment)
            if self.experiment.n_iters_performed == 2:
                batch["next", "agents", "reward"].fill_(torch.nan)

    poison = Poison()
    run = tiny(callbacks=[poison], checkpoint_interval=12, keep_checkpoints_num=1, compile=mode)
    with pytest.raises(DivergedError, match="loss_objective of group 'agents' is nan"):
        run.run()
    assert_same(poison.weights, weights(run))
    restored = tiny(restore_file=run.folder_name, callbacks=[Poison()])
    assert_same(poison.weights, weights(restored))


def test_an_action_on_its_bound_keeps_the_weights_finite():
    run = tiny()
    *_, bias = run.policy.parameters()
    bias.data[:2] = 30
    run.step()
    assert run.replay_buffers["agents"][:]["agents", "action"].min() > 0.9999
    assert all(p.isfinite().all() for p in weights(run)["agents"])


def test_a_masked_action_is_never_taken_and_the_critic_reads_the_state():
    run = tiny(DoorsTask())
    *_, bias = run.policy.parameters()
    bias.data[:] = torch.tensor([0.0, 5, 50])
    run.step()
    assert run.replay_buffers["agents"][:]["agents", "action"].max() == 1
    assert run.results.last_evaluation.mean_return == 4
    assert run.losses["agents"].critic_network.in_keys == ["state"]


def test_normalizing_leaves_ppos_first_ratio_at_one():
    run = trained(ScenarioTask(FarAway), normalize_observations=True, lr=0)
    for _, ratio in scalars(run.folder_name)["train_agents_max_ratio"]:
        assert ratio == pytest.approx(1, abs=1e-3)


def test_each_agents_advantages_are_standardized():
    run = tiny(ScenarioTask(Reach), MappoConfig(normalize_advantages=True), gamma=0)
    for parameter in run.losses["agents"].critic_network.parameters():
        parameter.data.zero_()
    batch = run.collector.collect()[:1, :2]
    batch["next", "agents", "reward"] = torch.tensor([[100.0, 0], [200, -1]]).view(1, 2, 2, 1)
    advantages = run.algorithm.process_batch("agents", batch)["agents", "advantage"]
    assert advantages.view(2, 2).tolist() == [[-1, 1], [1, -1]]


@pytest.mark.parametrize("clip", [None, 0.2])
def test_a_critic_learns_in_normalized_units_and_may_be_clipped(clip):
    run = tiny(ScenarioTask(FarAway), IppoConfig(normalize_values=True, clip_value=clip))
    loss, raw = run.losses["agents"], run.collector.collect()
    batch = run.algorithm.process_batch("agents", raw).reshape(-1)
    targets = batch["agents", "value_target"]
    targets = (targets - targets.mean()) / targets.std(correction=0)
    model = loss.critic_network[0]
    old = model(batch.clone())["agents", "state_value"].detach()
    list(model.parameters())[-1].data += 1
    errors = (old + 1 - targets).square()
    if clip:
        errors = errors.maximum((old + clip - targets).square())
    assert_close(loss(batch)["loss_critic"], errors.mean())


def test_a_kl_stop_ends_the_updates_and_drops_the_last():
    runs = [
        tiny(algorithm=MappoConfig(target_kl=kl), lr=0.1, on_policy_n_minibatch_iters=5)
        for kl in (1e-4, 1e9)
    ]
    for run, updates in zip(runs, (1, 10), strict=True):
        run.step()
        state = run.optimizers["agents"]["loss_objective"].state
        assert {int(entry["step"]) for entry in state.values()} == {updates}


@pytest.mark.parametrize("own", [False, True])
def test_a_shared_central_critic_can_give_each_agent_its_value(own):
    class Unfair(Reach):
        def reward(self, agent):
            return torch.full([self.world.batch_dim], float(agent is self.world.agents[0]))

    run = tiny(
        ScenarioTask(Unfair), MappoConfig(value_per_agent=own), gamma=0, lr=0.03, evaluation=False
    )
    for _ in range(8):
        run.step()
    values = run.replay_buffers["agents"][:]["agents", "state_value"].mean(0).flatten()
    assert values.tolist() == pytest.approx([1, 0] if own else [0.5, 0.5], abs=0.2)


@pytest.mark.parametrize("sees", [False, True])
def test_a_central_critic_can_see_the_other_groups(sees):
    run = trained(
        "simple_tag",
        MappoConfig(critic_sees_all_groups=sees),
        normalize_observations=True,
        evaluation=False,
    )
    critic, data = run.losses["agent"].critic_network, run.replay_buffers["agent"][:]
    before = critic(data.clone())["agent", "state_value"]
    assert ("adversary" in data) == sees
    data["adversary", "observation"] = torch.rand(12, 3, 16)
    assert (critic(data)["agent", "state_value"] != before).all() == sees
