"""Agents that die, join late or wait for their turn."""

import pytest
import torch

from benchmarl.algorithms import IppoConfig, IqlConfig, MasacConfig, algorithm_config_registry
from benchmarl.environments import from_pettingzoo
from benchmarl.errors import ConfigError
from benchmarl.experiment import Experiment
from benchmarl.models import GruConfig, LstmConfig
from support.env_toys import ComeAndGo, Relay, WaitsByMask
from support.helpers import LEARNERS, assert_same, outcome, tiny, trained
from support.tiers import parametrize_tiered

GRU = GruConfig(hidden_size=4, mlp_num_cells=[4])


def test_the_mask_follows_the_agents_and_is_no_input():
    run = tiny(from_pettingzoo(ComeAndGo), on_policy_collected_frames_per_batch=18)
    batch = run.collector.collect()[0]
    assert batch["agent", "mask"].T.int().tolist() == [
        [1, 1, 1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 0, 0, 0, 0, 0, 1],
        [0, 0, 0, 0, 1, 1, 1, 1, 0],
    ]
    assert batch["next", "agent", "terminated"][:4, 1, 0].tolist() == [0, 0, 1, 1]
    assert batch["next", "done"].flatten().nonzero().tolist() == [[7]]
    assert not batch["agent", "observation"][~batch["agent", "mask"]].any()
    assert list(run.observation_spec.keys(True, True)) == [("agent", "observation")]


def train_once(task, algorithm, spoil, **config):
    """Return the weights after an iteration. `spoil` changes the absent agents' data first."""
    run = tiny(task, algorithm, share_policy_params=False, **config)
    batch = run.collector.collect()
    if spoil:
        absent, action = ~batch["agent", "mask"], batch["agent", "action"]
        action[absent] = -action[absent] if action.is_floating_point() else (action[absent] + 1) % 3
        if "log_prob" in batch["agent"]:
            batch["agent", "log_prob"][absent] -= 0.5
        # A team's reward is the mean of all.
        if algorithm not in ("qmix", "vdn", "qplex", "pqn_vdn", "wqmix", "facmac", "hasac"):
            batch["next", "agent", "reward"][absent] += 100
    torch.manual_seed(0)
    run.learners["agent"].train(batch, None)
    return run.losses["agent"].state_dict()


# Another case in the fast tier runs the same masking code as each of these.
SIBLINGS = [
    *((name, continuous) for name in ("ippo", "ia2c", "isac") for continuous in (False, True)),
    *((name, True) for name in ("maa2c", "happo", "mat", "sable", "iddpg")),
    ("vdn", False),
]


@parametrize_tiered(
    ("algorithm", "continuous"),
    [
        (name, continuous)
        for name, config in algorithm_config_registry.items()
        if name in LEARNERS
        for continuous in (False, True)
        if (config.supports_discrete_actions, config.supports_continuous_actions)[continuous]()
    ]
    + [(MasacConfig(coupled_discrete_values=False), False)]
    + [(IppoConfig(normalize_advantages=True, normalize_values=True), False)],
    ids=lambda value: str(value)[:12],
    fast=lambda case: case not in SIBLINGS,
)
def test_absent_agents_add_nothing_to_any_loss(algorithm, continuous):
    task = from_pettingzoo(ComeAndGo, continuous=continuous)
    assert_same(*(train_once(task, algorithm, spoil) for spoil in (False, True)))


def test_absent_agents_add_nothing_to_the_rewards_scale_or_to_the_divergence():
    task, algorithm = from_pettingzoo(ComeAndGo), IppoConfig(target_kl=0.01)
    config = {"normalize_rewards": True, "lr": 1e-3}
    assert_same(*(train_once(task, algorithm, spoil, **config) for spoil in (False, True)))


@parametrize_tiered(
    "algorithm", ["mappo", "maddpg", "qmix", "iql", "happo", "rainbow"], fast=["mappo", "qmix"]
)
@pytest.mark.parametrize("model", [None, GRU], ids=["mlp", "gru"])
def test_an_agent_that_never_plays_keeps_its_weights(algorithm, model):
    task = from_pettingzoo(ComeAndGo, length=3, continuous=algorithm == "maddpg")
    run = tiny(
        task, algorithm, model=model, share_policy_params=False, max_n_iters=2, evaluation=False
    )
    before = {name: p.clone() for name, p in run.policy.named_parameters()}
    run.run()
    for name, weights in run.policy.named_parameters():
        if "weight" in name:
            assert torch.equal(weights, before[name]) == ("networks.2." in name), name


def list_stored_moves(run, batches):
    """Return each player's stored moves: observation, reward, next observation, terminated."""
    experience = run.learners["player"].batches
    for _ in range(batches):
        experience.store(run.collector.collect())
    stored = experience.buffer.storage[: len(experience.buffer)]
    keys = [("player", "observation")]
    keys += [("next", "player", name) for name in ("reward", "observation", "terminated")]
    table = torch.cat([stored[key].float() for key in keys], -1)
    return [table[:, i][stored["player", "counts"][:, i]].tolist() for i in range(2)]


@pytest.mark.parametrize("steps", [1, 2, 3, 7, 42])
def test_a_transition_runs_from_move_to_move_whatever_the_batches(steps):
    sizes = {"n_envs_per_worker": 1, "collected_frames_per_batch": steps, "memory_size": 100}
    run = tiny(from_pettingzoo(Relay), "iql", **{f"off_policy_{k}": v for k, v in sizes.items()})
    first, second = list_stored_moves(run, 42 // steps)
    assert first == [[1, 1 + 2 + 3, 4, 0], [4, 4 + 5, 0, 1]] * 8
    assert second == [[2, 20, 3, 0], [3, 30 + 40, 5, 0], [5, 50, 0, 1]] * 8


def test_a_player_who_waits_at_a_truncation_sees_where_it_stands():
    sizes = {"n_envs_per_worker": 1, "collected_frames_per_batch": 2}
    task = from_pettingzoo(Relay, max_steps=2)
    run = tiny(task, "iql", **{f"off_policy_{k}": v for k, v in sizes.items()})
    assert list_stored_moves(run, 1) == [[[1, 1 + 2, 3, 0]], [[2, 20, 3, 0]]]


def test_rounds_are_no_limit_on_moves():
    class InRounds(Relay):
        def __init__(self, max_cycles):
            self.max_cycles = max_cycles

    run = tiny(from_pettingzoo(InRounds, max_cycles=3))
    assert run.evaluator.play(run.policy, 0).lengths.tolist() == [5, 5]


def test_a_wait_that_is_longer_than_a_batch_is_warned_of():
    sizes = {"on_policy_collected_frames_per_batch": 2, "on_policy_minibatch_size": 2}
    with pytest.warns(UserWarning, match="waited for longer than a batch"):
        trained(from_pettingzoo(Relay), **sizes)


def test_the_last_action_is_the_agents_own_last_move():
    batch = tiny(from_pettingzoo(Relay), observe_last_action=True).collector.collect()[0]
    last, actions = batch["player", "last_action"], batch["player", "action"]
    assert last[:5].sum(-1).T.tolist() == [[0, 1, 1, 1, 1], [0, 0, 1, 1, 1]]
    assert last[1:4, 0].argmax(-1).tolist() == [actions[0, 0]] * 3


def test_n_steps_stop_where_an_agent_dies():
    run = tiny(from_pettingzoo(ComeAndGo), IqlConfig(n_step=3), gamma=1.0)
    experience, batch = run.learners["agent"].batches, run.collector.collect()
    experience.store(batch)
    stored, rewards = experience.buffer.storage[:3], batch["next", "agent", "reward"][0, :3, 1]
    assert stored["next", "agent", "terminated"][:, 1].all()
    expected = rewards.flip(0).cumsum(0).flip(0)
    assert torch.equal(stored["next", "agent", "reward"][:, 1], expected)


def test_advantages_skip_the_waits():
    config = {"gamma": 0.5, "on_policy_collected_frames_per_batch": 10}
    run = tiny(from_pettingzoo(Relay), IppoConfig(lmbda=1.0), **config)
    experience = run.learners["player"].batches
    experience.store(run.collector.collect())
    targets = experience.buffer.storage[:5]["player", "value_target"].squeeze(-1).T
    expected = [[6 + 9 / 2, 0, 0, 9, 0], [0, 20 + 70 / 2 + 50 / 4, 70 + 50 / 2, 0, 50]]
    torch.testing.assert_close(targets, torch.tensor(expected))


def test_a_target_critics_returns_skip_the_waits():
    config = {"gamma": 0.5, "on_policy_collected_frames_per_batch": 10}
    run = tiny(from_pettingzoo(Relay), IppoConfig(n_step=2), **config)
    *_, weight, bias = run.losses["player"].critic_network.parameters()
    weight.data.zero_()
    bias.data.fill_(4)
    experience = run.learners["player"].batches
    experience.store(run.collector.collect())
    targets = experience.buffer.storage[:5]["player", "value_target"].squeeze(-1).T
    assert targets.tolist() == [[6 + 9 / 2, 0, 0, 9, 0], [0, 20 + 35 + 1, 70 + 25, 0, 50]]


def test_a_recurrent_state_waits_with_its_agent_and_the_first_ratio_is_1():
    model = LstmConfig(hidden_size=4, mlp_num_cells=[4])
    run = tiny(from_pettingzoo(Relay), "mappo", model=model, lr=0.0, sequence_length=4, burn_in=1)
    for _ in range(3):
        batch = run.collector.collect()
        values = run.learners["player"].train(batch, None)
        torch.testing.assert_close(values["max_ratio"].min(), torch.tensor(1.0))
    states = tiny(from_pettingzoo(Relay), model=model).collector.collect()[0]
    states = states["player", "hidden_lstm_h_0"][:, 0]
    assert [torch.equal(states[t], states[t + 1]) for t in range(4)] == [False, True, True, False]


@parametrize_tiered(
    "algorithm",
    ["mappo", "masac", "qmix", "iql", "qplex", "pqn_vdn", "coma", "maddpg", "wqmix", "hasac"],
    fast=["masac", "iql"],
)
def test_a_mask_that_is_all_false_is_a_wait_and_a_forbidden_action_is_never_taken(algorithm):
    run = tiny(from_pettingzoo(WaitsByMask), algorithm, off_policy_init_random_frames=12)
    with torch.no_grad():
        [*run.policy.parameters()][-1][2] = 1000  # The forbidden action's bias.
    run.run()  # The environment checks which agent acts, and that its action is legal.
    assert all(weights.isfinite().all() for weights in run.losses["agent"].parameters())
    if algorithm == "iql":
        stored = run.replay_buffers["agent"].storage[:30]
        assert run.losses["agent"](stored)["loss"] < 100**2  # Its Q-value would be 1000.


@parametrize_tiered("algorithm", ["ia2c", "maa2c", "happo", "mat", "rainbow", "iqn"], fast=["mat"])
def test_the_other_learners_wait_and_keep_to_the_mask_too(algorithm):
    config = algorithm_config_registry[algorithm]()
    if algorithm == "rainbow":
        config.n_step = 1
    run = trained(from_pettingzoo(WaitsByMask), config)  # The environment checks each action.
    assert all(weights.isfinite().all() for weights in run.losses["agent"].parameters())


def test_n_steps_are_refused_where_agents_wait():
    with pytest.raises(ConfigError, match=r"Set algorithm\.n_step=1"):
        trained(from_pettingzoo(Relay), IqlConfig(n_step=3))


@parametrize_tiered(
    ("make", "algorithm", "settings"),
    [
        (Relay, "mappo", {"model": GRU, "normalize_observations": True}),
        (Relay, "qmix", {"off_policy_use_prioritized_replay_buffer": True}),
        (WaitsByMask, "ippo", {"compile": "always"}),
        (ComeAndGo, "isac", {"compile": "always", "model": GRU}),
    ],
    fast=lambda case: case[1] == "qmix",
)
def test_held_moves_and_compiled_steps_are_restored(make, algorithm, settings):
    whole, half = (
        trained(from_pettingzoo(make), algorithm, max_n_iters=n, **settings) for n in (4, 2)
    )
    Experiment.reload_from_file(half.folder_name, {"max_n_iters": 4}, factory=make).run()
    assert_same(outcome(whole.folder_name), outcome(half.folder_name))
    assert ("eager" in whole.compile_report()) == ("compile" not in settings)
