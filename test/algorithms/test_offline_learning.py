"""CQL and TD3+BC equal their formulas, and learn from data on which the plain learners collapse."""

import math
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.algorithms.conservative import compute_gap
from benchmarl.data.offline.format import find_parts
from benchmarl.environments import from_functional, from_pettingzoo
from benchmarl.models import MlpConfig
from support.cliff import BEST, RECORDED, record_cliff
from support.compiling import assert_trains_like_eager
from support.env_toys import ComeAndGo
from support.functional_toys import Glide
from support.helpers import assert_differ, assert_same, tiny, trained, weights
from support.loss_checks import GROUP, close
from support.policy_toys import GRU
from support.restoring import check_split_equals_straight
from support.tiers import parametrize_tiered
from support.toy_learning import SIZES, greedy_return, seeds

DDPG_FAMILY = "iddpg", "maddpg", "matd3", "facmac"
# One algorithm for each penalty and each kind of critic, with whether its actions are continuous.
KINDS = [
    *((name, False) for name in ("iql", "qmix", "qplex", "wqmix", "masac", "hasac", "maddpg")),
    *((name, True) for name in ("isac", "masac", "hasac", "matd3", "facmac")),
]
Q_VALUES = torch.tensor([1.0, 2.0, 5.0]).log()  # Their logsumexp is log 8.


def make_config(name, weight=1.0, **fields):
    field = "bc_weight" if name in DDPG_FAMILY else "cql_weight"
    return algorithm_config_registry[name](**{field: weight}, **fields)


def prepare(task, config, actions, **settings):
    """Return the loss, the extension and a minibatch of a run whose networks are linear and 0."""
    run = tiny(task, config, model=MlpConfig([]), **settings)
    run.learners[GROUP].batches.store(run.collector.collect())
    minibatch = run.replay_buffers[GROUP].storage[: len(actions)].clone()
    minibatch[GROUP, "action"] = torch.tensor(actions)
    for parameter in run.losses[GROUP].parameters():
        parameter.data.zero_()
    (extension,) = run.extensions[GROUP].values()
    return run.losses[GROUP], extension, minibatch


def find(parameters, name):
    (leaf,) = (leaf for key, leaf in parameters.items(True, True) if key[-1] == name)
    return leaf.data


def always_draw(extension, *agents):
    mask = torch.tensor(agents).unsqueeze(-1) == torch.arange(2)
    extension.draw_agent = lambda minibatch: mask


def logs(values):
    return torch.tensor(values).log()


def test_the_gap_leaves_out_forbidden_actions():
    allowed = torch.tensor([[True, True, True], [True, True, False], [False, False, False]])
    gaps = compute_gap(Q_VALUES.expand(3, 3), torch.tensor([2, 1, 0]), allowed)
    close(gaps[:2], logs([8 / 5, 3 / 2]))
    assert gaps[2].isfinite()


def test_iqls_penalty_is_each_agents_weighted_gap():
    loss, cql, minibatch = prepare("games/matrix", make_config("iql", 3.0), [[0, 1], [2, 2]])
    find(loss.value_network_params, "bias").copy_(Q_VALUES)
    close(cql.extra_loss(minibatch), 3 * logs([[8, 4], [1.6, 1.6]]))


def test_a_mixers_penalty_is_the_gap_of_the_team_value_as_one_agent_deviates():
    config = make_config("qmix", mixing_embed_dim=1)
    loss, cql, minibatch = prepare("games/matrix", config, [[0, 1], [0, 1], [2, 1]])
    find(loss.local_value_network_params, "bias").copy_(Q_VALUES)
    mixer = next(part for part in loss.mixer_network.modules() if hasattr(part, "hyper_w_1"))
    mixer.hyper_w_1.bias.data.copy_(torch.tensor([1.0, 2.0]))  # Q_tot = Q_1 + 2 * Q_2.
    mixer.hyper_w_final.bias.data.fill_(1)
    always_draw(cql, 0, 1, 0)
    close(cql.extra_loss(minibatch), logs([8 / 1, (1 + 4 + 25) / 4, 8 / 5]))


def test_each_present_agent_is_drawn_equally_often():
    _, cql, _ = prepare("games/matrix", make_config("vdn"), [[0, 0]])
    present = torch.tensor([[True, True], [False, True]]).repeat(1000, 1)
    torch.manual_seed(0)
    drawn = cql.draw_agent(TensorDict({GROUP: TensorDict({"counts": present}, [2000, 2])}, [2000]))
    assert drawn[1::2].tolist() == [[False, True]] * 1000
    assert drawn[::2].sum(0).tolist() == pytest.approx([500, 500], abs=60)


def test_discrete_sacs_penalty_is_the_sum_of_its_critics_gaps():
    loss, cql, minibatch = prepare("games/matrix", make_config("isac"), [[0, 1]])
    find(loss.qvalue_network_params, "bias")[0] = Q_VALUES  # The other critic's gap is log 3.
    close(cql.extra_loss(minibatch), logs([[8 * 3, 4 * 3]]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("isac", [(2 + 2 + 4) / 2, (4 + 3 + 1) / 4]),
        ("masac", [(8 + 6 + 2) / 8] * 2),  # Only the second agent deviates.
    ],
)
def test_continuous_sacs_penalty_sums_over_the_recorded_and_the_drawn_actions(name, expected):
    """Q is the sum of the actions that a critic reads, and each action is a logarithm."""
    recorded = logs([[[2.0, 1], [4, 1]]]).tolist()
    loss, cql, minibatch = prepare("games/meeting", make_config(name), recorded)
    is_action = torch.tensor([0.0, 0, 0, 0, 1, 1])
    matrices = find(loss.qvalue_network_params, "weight")
    matrices.copy_(is_action.repeat(matrices.shape[-1] // 6))
    actions = logs([[[[2.0, 1], [3, 1]]], [[[2, 2], [1, 1]]]])
    cql.draw_actions = lambda minibatch: actions
    always_draw(cql, 1)
    close(cql.extra_loss(minibatch), 2 * logs([expected]))  # There are two critics.


def test_actions_are_drawn_from_the_policy_and_uniformly_within_the_bounds():
    loss, cql, minibatch = prepare(from_functional(Glide), make_config("isac"), [[[0.0]]] * 12)
    find(loss.actor_network_params, "bias")[1] = -20  # The policy takes 0.5, with its least noise.
    torch.manual_seed(0)
    actions = cql.draw_actions(minibatch)
    assert actions[:10].flatten().tolist() == pytest.approx([0.5] * 120, abs=0.08)
    assert [actions[10:].min(), actions[10:].max()] == pytest.approx([-1, 2], abs=0.15)


def test_the_cloning_term_is_the_squared_error_times_the_mean_absolute_value():
    """The actions lie in [-1, 2]. The actor's is 0.5, whose Q-values are -4 and 2."""
    config, task = make_config("iddpg", 0.4), from_functional(Glide)
    loss, cloning, minibatch = prepare(task, config, [[[2.0]], [[-0.25]]])
    minibatch[GROUP, "observation"] = torch.tensor([[[-5.0]], [[1.0]]])
    find(loss.value_network_params, "weight").copy_(torch.tensor([1.0, 2.0]))
    term = cloning.extra_loss(minibatch)
    close(term, 0.4 * 3 * torch.tensor([[1.0], [0.25]]))
    term.sum().backward()
    assert all(weight.grad is None for weight in loss.value_network_params.values(True, True))


def test_the_cloning_term_of_discrete_actions_is_their_negative_log_likelihood():
    loss, cloning, minibatch = prepare("games/matrix", make_config("maddpg", 0.5), [[0, 1]])
    del minibatch[GROUP, "action"]  # The buffer has only its one-hot form.
    minibatch[GROUP, "one_hot_action"] = torch.eye(3)[None, :2]
    find(loss.actor_network_params, "bias").copy_(Q_VALUES)
    find(loss.value_network_params, "bias").fill_(-6)
    close(cloning.extra_loss(minibatch), 0.5 * 6 * logs([[8.0, 4]]))


def test_every_learner_reads_recorded_actions_clipped_to_their_bounds():
    task = from_functional(Glide)
    trained(task, record_to="data", max_n_iters=4, evaluation=False)
    for part in find_parts(Path("data")):
        actions = TensorDict.load_memmap(part)[GROUP, "action"].view(-1)
        actions.copy_(torch.tensor([-4, 0.5, 3]).repeat(len(actions))[: len(actions)])
    run = tiny(task, "iddpg", offline_data="data")
    run.step()
    assert run.replay_buffers[GROUP].storage[:12][GROUP, "action"].unique().tolist() == [-1, 0.5, 2]


def test_an_option_stores_no_more_in_the_replay_buffer_and_can_be_turned_off_on_resuming():
    plain, run = tiny("games/masked", "vdn"), trained("games/masked", make_config("vdn", n_step=2))
    assert not plain.extensions[GROUP]
    assert run.learners[GROUP].batches.stored_keys == plain.learners[GROUP].batches.stored_keys
    rest = tiny(
        "games/masked",
        make_config("vdn", 0.0, n_step=2),
        restore_file=run.folder_name,
        max_n_iters=5,
    )
    rest.run()
    assert_differ(weights(run), weights(rest))


@parametrize_tiered(("name", "continuous"), KINDS, fast=[("qmix", False)])
def test_absent_agents_add_nothing_with_recurrent_models(name, continuous):
    def train(weight, spoil):
        task = from_pettingzoo(ComeAndGo, continuous=continuous)
        run = tiny(task, make_config(name, weight), model=GRU)
        batch = run.collector.collect()
        if spoil:
            absent, action = ~batch["agent", "mask"], batch["agent", "action"]
            action[absent] = -action[absent] if continuous else (action[absent] + 1) % 3
        torch.manual_seed(0)
        run.learners["agent"].train(batch, None)
        return weights(run)

    assert_same(clean := train(1.0, spoil=False), train(1.0, spoil=True))
    assert_differ(clean, train(0.0, spoil=False))


@parametrize_tiered(("name", "continuous"), KINDS, fast=[("maddpg", False)])
def test_each_term_trains_on_what_the_replay_buffer_stores(name, continuous):
    task = "games/meeting" if continuous else "games/masked"
    assert_differ(*(weights(trained(task, make_config(name, w), max_n_iters=1)) for w in (0, 1)))


@pytest.mark.parametrize("name", ["rainbow", "iqn"])
def test_the_distributional_learners_penalize_their_mean_values(name):
    run = tiny("games/masked", make_config(name, 100.0), max_n_iters=1)
    run.step()
    (cql,), minibatch = run.extensions[GROUP].values(), run.replay_buffers[GROUP].storage[:12]
    assert cql.extra_loss(minibatch).requires_grad
    assert 0 < cql.compute_penalty(minibatch).mean() < math.log(4)


@pytest.mark.slow
@parametrize_tiered(
    ("name", "continuous"),
    KINDS,
    fast=[("qmix", False), ("masac", True), ("matd3", True)],
    rest=pytest.mark.exhaustive,
)
def test_the_update_compiles_whole_and_is_restored_exactly(name, continuous):
    task = "games/meeting" if continuous else "games/masked"
    trained(task, record_to="data")
    arguments = {"task": task, "algorithm": make_config(name), "offline_data": "data"}
    compiled = assert_trains_like_eager(lambda: arguments)
    assert "in one call" in compiled.learners[GROUP].report()[1]
    check_split_equals_straight({name: arguments | {"compile": "always"}})


def learn_from_data(task, config, seed):
    sizes = SIZES | {"off_policy_n_optimizer_steps": 100, "lr": 0.003, "compile": "always"}
    run = tiny(task, config, model=MlpConfig([32]), seed=seed, offline_data="data", **sizes)
    for _ in range(15):
        run.step()
    return greedy_return(run)


@pytest.mark.slow
@seeds
@parametrize_tiered(
    ("name", "continuous", "weight"),
    [
        *((name, False, 1.0) for name in ("iql", "vdn", "qmix", "qplex", "wqmix")),
        *((name, False, 1.0) for name in ("isac", "masac", "hasac")),
        ("isac", True, 0.2),
        ("masac", True, 0.1),
        *((name, True, 5.0) for name in ("iddpg", "maddpg", "matd3")),
        ("facmac", True, 10.0),
    ],
    fast=lambda case: case[:2] in [("qmix", False), ("masac", True), ("matd3", True)],
    rest=pytest.mark.exhaustive,
)
def test_only_the_offline_learner_improves_on_a_narrow_recording(name, continuous, weight, seed):
    task = record_cliff(continuous)
    plain, offline = (learn_from_data(task, make_config(name, w), seed) for w in (0.0, weight))
    assert plain < -20
    assert RECORDED + 0.5 < offline <= BEST
