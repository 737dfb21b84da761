"""Sable's retention, in the recurrent form that acts and the chunkwise form that is trained."""

import pytest
import torch
from torchrl.envs.utils import ExplorationType, set_exploration_type

from benchmarl import load_policy
from benchmarl.algorithms import EnsembleAlgorithmConfig, IppoConfig, SableConfig
from benchmarl.algorithms.components.retention import ChunkwiseMemory, RecurrentMemory, Retention
from benchmarl.environments import from_pettingzoo
from benchmarl.errors import ConfigError
from benchmarl.models import GruConfig, MlpConfig
from support.env_toys import ComeAndGo, WaitsByMask
from support.helpers import tiny, trained, weights
from support.loss_checks import GROUP, close
from support.model_toys import LeakyConfig
from support.tiers import parametrize_tiered
from support.toy_learning import gap_closed, seeds, start_game

slow = pytest.mark.slow


def small(**fields):
    return SableConfig(**{"embed_dim": 8, "n_heads": 2} | fields)


def retain_step_by_step(initial, decay, writes, q, k, v, causal):
    """Run the recurrent form over [batch, time, ...], and return the outputs and the states."""
    outputs, states = [], [initial]
    for t in range(q.shape[1]):
        memory = RecurrentMemory(states[-1:], decay[:, t], writes[:, t], causal=causal)
        outputs.append(memory.retain(0, q[:, t], k[:, t], v[:, t]))
        states += memory.states
    return torch.stack(outputs, 1), torch.stack(states[1:], 1)


def retain_in_chunks(initial, decay, writes, q, k, v, causal):
    memory = ChunkwiseMemory([initial], decay, writes, causal=causal)
    return memory.retain(0, q, k, v), memory.states[0]


@pytest.mark.parametrize("retain", [retain_step_by_step, retain_in_chunks])
@pytest.mark.parametrize(
    ("causal", "expected"), [(False, [12, 24, 11, 22, 3, 6]), (True, [6, 24, 11, 22, 1, 6])]
)
def test_retention_equals_hand_worked_values(retain, causal, expected):
    # S: 8/2 + 1*2 + 2*3 = 12. Then 12/2 + 1*5 = 11, as one agent is absent. Then 0 + 1*1 + 2*1 = 3.
    q, k, v = (
        torch.tensor(each).view(1, 3, 1, 2, 1).float()
        for each in ([1, 2] * 3, [1, 2] * 3, [2, 3, 5, 7, 1, 1])
    )
    writes = torch.tensor([[[True, True], [True, False], [True, True]]])
    decay, initial = torch.tensor([0.5, 0.5, 0]).view(1, 3, 1), torch.full((1, 1, 1, 1), 8.0)
    outputs, states = retain(initial, decay, writes, q, k, v, causal)
    assert outputs.flatten().tolist() == expected
    assert states.flatten().tolist() == [12, 11, 3]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("n_agents", [1, 5, 71])
def test_the_chunkwise_form_has_the_recurrent_forms_values_and_gradients(n_agents, causal):
    torch.manual_seed(0)
    qkv = [torch.randn(3, 6, 2, n_agents, 4, dtype=torch.double).requires_grad_() for _ in range(3)]
    decay = torch.tensor([0.7, 0.9]).double() * (torch.rand(3, 6, 1) > 0.3)
    given = torch.randn(3, 2, 4, 4).double(), decay, torch.rand(3, 6, n_agents) > 0.2, *qkv, causal
    results = [
        (outputs, states, *torch.autograd.grad(outputs.sin().sum(), qkv))
        for outputs, states in (retain_in_chunks(*given), retain_step_by_step(*given))
    ]
    torch.testing.assert_close(*results)


def test_the_retention_layer_has_a_hand_worked_value():
    layer, x = Retention(2, n_heads=1), torch.tensor([[1.0, 3.0]])
    for linear in (layer.query, layer.key, layer.value, layer.gate, layer.out):
        torch.nn.init.eye_(linear.weight)
    memory = RecurrentMemory([torch.zeros(1, 2, 2)], torch.ones(1), None, causal=False)
    # Retention gives (1 + 9) * x, the group norm (-1, 1), and the gate silu(x) = (0.7311, 2.8577).
    total = torch.tensor([[1 - 0.731059, 3 + 2.857722]])
    close(layer(x, x, memory), total / total.square().mean().sqrt())


def test_the_heads_decays_range_from_1_32nd_to_1_512th():
    policy = tiny("games/memory", small(embed_dim=6, n_heads=3)).group_policies[GROUP]
    close(policy.kappa, 0.8 * torch.tensor([31 / 32, 127 / 128, 511 / 512]))


def test_no_gradient_flows_into_the_burn_in():
    q, k, v = (torch.ones(1, 3, 1, 2, 1, requires_grad=True) for _ in range(3))
    learns = torch.tensor([[False, True, True]])
    memory = ChunkwiseMemory(
        [torch.zeros(1, 1, 1, 1)], torch.ones(1, 3, 1), None, causal=True, learns=learns
    )
    for gradient in torch.autograd.grad(memory.retain(0, q, k, v)[:, -1].sum(), [k, v]):
        assert (gradient.flatten(2) != 0).any(2).tolist() == learns.tolist()


CASES = {
    "discrete": lambda: {"task": "simple_spread", "prefer_continuous_actions": False},
    "continuous, unshared": lambda: {"task": "simple_spread", "share_policy_params": False},
    "absent agents": lambda: {"task": from_pettingzoo(ComeAndGo)},
    "turns": lambda: {"task": from_pettingzoo(WaitsByMask), "model": GruConfig(4)},
    "several chunks of agents": lambda: {"task": "games/masked", "task_config": {"n_agents": 35}},
}


@parametrize_tiered("case", CASES, fast=["continuous, unshared", "turns"])
def test_training_reproduces_the_probabilities_that_acting_had(case):
    """The second batch begins in mid-episode, and has the start of another episode."""
    torch.manual_seed(0)
    run = tiny(algorithm=small(n_blocks=2), evaluation=False, **CASES[case]())
    ((group, policy),) = run.group_policies.items()
    for layer in policy.modules():  # The initial weights leave the memory little effect.
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()
    run.collector.collect()
    batch = run.collector.collect()[:, 1:]
    assert batch["is_init"].any() and not batch["is_init"][:, 0].any()
    actions, acted = batch[group, "action"], batch[group, "log_prob"]
    close(policy.get_dist(batch.copy()).log_prob(actions), acted)
    for name in ("hidden_encoder", "hidden_decoder"):
        forgetful = policy.get_dist(batch.exclude((group, name))).log_prob(actions)
        assert (forgetful - acted).abs().max() > 1e-3


def test_new_actions_in_a_sequence_follow_on_from_those_that_were_taken():
    run = tiny("simple_spread", small())
    batch, policy = run.collector.collect(), run.group_policies[GROUP]
    steps = batch.clone()
    for name in ("hidden_encoder", "hidden_decoder"):
        steps.rename_key_((GROUP, name), (GROUP, f"_{name}"))
    close(policy.get_dist(steps.copy()).log_prob(batch[GROUP, "action"]), batch[GROUP, "log_prob"])
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        close(policy(batch.copy())[GROUP, "action"], policy(steps)[GROUP, "action"])


def test_an_agent_sees_earlier_steps_and_earlier_agents_but_no_absent_one():
    run = tiny(from_pettingzoo(ComeAndGo), small())
    batch, policy = run.collector.collect()[:1], run.group_policies["agent"]
    actions, present = batch["agent", "action"], batch["agent", "mask"]

    def find_changes(name, where):
        """Return for each step and agent whether a change of one input alters its policy."""
        other = batch.clone()
        other["agent", name][where] = 1 - other["agent", name][where].sign()
        pis = (policy.get_dist(d.copy()).condition_on(d["agent", "action"]) for d in (batch, other))
        return torch.ne(*(pi.log_prob(actions) for pi in pis))[0] & present[0]

    assert present[0, :3].tolist() == [[True, True, False]] * 3
    assert find_changes("action", (0, 1, 0))[:3, :2].int().tolist() == [[0, 0], [0, 1], [1, 1]]
    assert find_changes("observation", (0, 1, 1))[:3, :2].int().tolist() == [[0, 0], [1, 1], [1, 1]]
    assert not find_changes("action", ~present).any()
    assert not find_changes("observation", ~present).any()


def test_the_critic_carries_its_memory_from_batch_to_batch():
    run = tiny("simple_spread", small(normalize_values=False))
    batches = [run.collector.collect() for _ in range(2)]
    whole = run.losses[GROUP].critic_network(torch.cat(batches, 1))[GROUP, "state_value"]
    parts = torch.cat([run.algorithm.process_batch(GROUP, batch) for batch in batches], 1)
    close(parts[GROUP, "state_value"], whole)
    close(parts["next", GROUP, "state_value"][:, :7], whole[:, 1:8])


def test_the_size_of_a_teams_memory_does_not_grow_with_the_team():
    for n_agents in (2, 32):
        batch = tiny(
            "games/memory", small(), task_config={"n_agents": n_agents}
        ).collector.collect()
        assert batch[GROUP, "hidden_encoder"][0, 0].numel() == 2 * 4 * 4


@slow
def test_it_trains_256_agents():
    run = tiny("games/meeting", small(), task_config={"n_agents": 256}, evaluation=False)
    before = weights(run)
    run.step()
    for old, new in zip(before[GROUP], weights(run)[GROUP], strict=True):
        assert new.isfinite().all() and not torch.equal(old, new)


def test_a_users_recurrent_critic_is_refused():
    with pytest.raises(ConfigError, match="your own recurrent critic_model"):
        tiny("games/memory", small(), critic=LeakyConfig(), observe_agent_id=False)


@slow
def test_it_is_a_member_of_an_ensemble_with_overrides_and_is_loaded_with_its_memory():
    members = EnsembleAlgorithmConfig({"adversary": small(), "agent": IppoConfig()})
    run = trained("simple_tag", members, group_overrides={"adversary": {"n_heads": 1}})
    assert run.algorithm.of_group("agent").get_sequences("agent") is None
    policy = load_policy(run.folder_name)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        episode = run.test_env.rollout(5, run.policy)["adversary"]
    for t in range(5):
        action = policy.act({"adversary": episode["observation"][:, t]})["adversary"]
        close(torch.as_tensor(action), episode["action"][:, t])


@slow
@seeds
@pytest.mark.parametrize(
    ("decay_scale", "remembers"),
    [(0.8, True), pytest.param(0.0, False, marks=pytest.mark.exhaustive)],
)
def test_retention_alone_solves_the_memory_game(decay_scale, remembers, seed):
    config = SableConfig(embed_dim=32, decay_scale=decay_scale)
    run = start_game("memory", config, seed, MlpConfig([]), lr=5e-4)
    closed = gap_closed(run, 25)
    assert closed >= 0.95 if remembers else abs(closed) < 0.1
