"""Actions with equal bounds, and masks for each part of an action."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal
from torchrl.modules import TanhNormal
from vmas.simulator.core import Agent

from benchmarl import load_policy
from benchmarl.algorithms import algorithm_config_registry
from benchmarl.algorithms.components.fixed_actions import PartlyFixedNormal
from benchmarl.environments import from_gymnasium, from_vmas
from benchmarl.environments.vector.actions import ActionCodec
from benchmarl.environments.vmas import common as vmas_tasks
from benchmarl.errors import ConfigError
from benchmarl.evaluation.check_task import inspect_task
from benchmarl.experiment import ExperimentConfig
from support.algorithm_toys import HIGH, LOW, SEEN, Parts, Stuck
from support.helpers import LEARNERS, assert_same, tiny, trained, weights
from support.restoring import BOTH_WAYS, train_and_restore
from support.tiers import parametrize_tiered
from support.toys import Reach


def check_fixed_components(run):
    before = weights(run)["agent"]
    for _ in range(2):
        run.step()
    after = weights(run)["agent"]
    assert all(weight.isfinite().all() for weight in after)
    assert not all(map(torch.equal, before, after))
    actions = run.collector.collect()["agent", "action"]
    assert (actions[..., -2:] == torch.tensor([3, 0])).all()
    seen = np.tile(SEEN, (len(run.group_map["agent"]), 1))
    chosen = load_policy(run.save_checkpoint()).act({"agent": seen})["agent"]
    assert chosen[0, -2:].tolist() == [3, 0]


CONTINUOUS = [
    name
    for name, config in algorithm_config_registry.items()
    if config.supports_continuous_actions() and name in LEARNERS
]


@parametrize_tiered("algorithm", CONTINUOUS, fast=["masac", "iddpg"])
@pytest.mark.parametrize("squashes", [True, False])
def test_every_algorithm_trains_an_action_with_equal_bounds(algorithm, squashes):
    config = algorithm_config_registry[algorithm]()
    name = "use_tanh_normal" if hasattr(config, "use_tanh_normal") else "use_tanh_mapping"
    setattr(config, name, squashes)
    task = from_gymnasium(Stuck, max_steps=4, independent_agents=2)
    check_fixed_components(tiny(task, config, off_policy_init_random_frames=12, evaluation=False))


@pytest.mark.parametrize("keywords", [{"first": 1}, {"has_choice": True}])
def test_equal_bounds_may_be_all_of_an_action_or_stand_beside_a_choice(keywords):
    check_fixed_components(tiny(from_gymnasium(Stuck, max_steps=4, **keywords), "ippo"))


class OneCannotTurn(Reach):
    def make_world(self, batch_dim, device):
        world = super().make_world(batch_dim, device, n_agents=1)
        world.add_agent(Agent("agent_1", collide=False, u_range=[1.0, 0.0]))
        return world


@BOTH_WAYS
def test_one_agent_of_a_vmas_group_may_have_equal_bounds(compile):
    run = tiny(from_vmas(OneCannotTurn, 8), "masac", compile=compile)
    run.step()
    assert run.losses["agents"].target_entropy == -1.5
    is_zero = run.collector.collect()["agents", "action"] == 0
    assert (is_zero == torch.tensor([[False, False], [False, True]])).all()
    chosen = load_policy(run.save_checkpoint()).act({"agents": torch.ones(2, 2)})["agents"]
    assert (chosen == 0).tolist() == [[False, False], [False, True]]


def test_cloning_learns_from_actions_with_equal_bounds():
    task = from_gymnasium(Stuck, max_steps=4)
    trained(task, "ippo", record_to="episodes")
    config = algorithm_config_registry["bc"](continuous_loss="likelihood")
    run = trained(task, config, offline_data="episodes")
    assert all(weight.isfinite().all() for weight in weights(run)["agent"])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ippo", "isac"])
def test_equal_bounds_compile_restore_and_export(algorithm):
    run = train_and_restore(from_gymnasium(Stuck, max_steps=8), algorithm, compile="always")
    load_policy(run.folder_name).export("exported", "pt2")
    (action,) = torch.export.load("exported/agent.pt2").module()(torch.zeros(2, 1, 2))
    assert action[0, 0, 1:].tolist() == [3, 0]


def test_the_target_entropy_counts_only_free_components():
    assert tiny(from_gymnasium(Stuck), "isac").losses["agent"].target_entropy == -1


@pytest.mark.parametrize("squash", [True, False])
def test_fixed_components_add_nothing_to_a_log_probability(squash):
    torch.manual_seed(0)
    loc, scale = torch.randn(5, 3), torch.rand(5, 3) + 0.1
    whole = PartlyFixedNormal(loc, scale, torch.tensor(LOW), torch.tensor(HIGH), squash)
    sample, log_prob = whole.rsample_and_log_prob()
    if squash:
        expected = TanhNormal(loc[:, :1], scale[:, :1], low=-1, high=2).log_prob(sample[:, :1])
    else:
        expected = Normal(loc[:, 0], scale[:, 0]).log_prob(sample[:, 0])
        torch.testing.assert_close(whole.entropy(), Normal(loc[:, 0], scale[:, 0]).entropy())
    torch.testing.assert_close(log_prob, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(whole.log_prob(sample), expected)


@BOTH_WAYS
@parametrize_tiered(
    ("algorithm", "keywords"),
    [
        ("iql", {"sizes": [3, 4], "joined": True}),
        ("ippo", {"sizes": [30, 40]}),
        ("maa2c", {"sizes": [100] * 6, "joined": True, "in_info": False}),
    ],
    fast=lambda case: case[0] == "ippo",
)
def test_masks_of_parts_hold_in_training_restoring_and_loading(algorithm, keywords, compile):
    task = from_gymnasium(Parts, max_steps=8, **keywords)
    settings = {"off_policy_init_random_frames": 12, "evaluation_deterministic_actions": False}
    run = train_and_restore(task, algorithm, compile=compile, **settings)
    policy, env = load_policy(run.folder_name), Parts(**keywords)
    seen, info = env.reset(seed=0)
    for step in range(10):
        actions = policy.act({"agent_0": seen}, {"agent_0": info}, deterministic=step % 2 == 0)
        seen, *_, info = env.step(actions["agent_0"])


def test_a_log_probability_counts_only_the_allowed_options():
    batch = tiny(from_gymnasium(Parts, sizes=[30, 40]), "happo").collector.collect()["agent"]
    logits = batch["logits"].masked_fill(~batch["action_mask"], -torch.inf).split([30, 40], -1)
    chosen = batch["action"].long().split(1, -1)
    terms = [part.log_softmax(-1).gather(-1, i) for part, i in zip(logits, chosen, strict=True)]
    torch.testing.assert_close(batch["log_prob"], sum(terms).squeeze(-1))


@pytest.mark.slow
def test_an_export_keeps_to_the_masks_of_parts():
    run = trained(from_gymnasium(Parts, max_steps=4, sizes=[30, 40]), "ippo", max_n_iters=1)
    load_policy(run.folder_name).export("exported")
    mask = np.isin(np.arange(70), [7, 30 + 33]).reshape(1, 1, 70)
    given = {"observation": SEEN.reshape(1, 1, 2), "action_mask": mask}
    (action,) = onnxruntime.InferenceSession("exported/agent.onnx").run(None, given)
    assert action.tolist() == [[[7, 33]]]


def test_random_play_keeps_to_the_masks_of_parts():
    task = from_gymnasium(Parts, max_steps=4, sizes=[30, 40])
    findings = inspect_task(task, ExperimentConfig(on_policy_n_envs_per_worker=2))
    assert "choices of [30, 40], masked" in findings.lines["Group agent"]
    assert findings.lines["Exact restore"] == "yes"
    assert task.get_env_fun(2, False, 0, "cpu")().rollout(4).shape == (2, 4)


HYBRID = spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 1), c=spaces.Discrete(2))


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (HYBRID, {"a": ([0, 1], [1, 0, 1]), "b": None, "c": [1, 0]}, "01 101 10"),
        (HYBRID, {"a": [0, 1, 1, 0, 1]}, "01 101 11"),
        (HYBRID, [[0, 1], [1, 0, 1], [1, 0]], "01 101 10"),
        (HYBRID, ([0, 1], [0, 0, 0], [0, 1]), "01 100 01"),
        (HYBRID, np.zeros(7), "00 000 00"),
        (spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1)]), ([0, 1, 1], None), "011"),
        (spaces.MultiDiscrete([2, 3]), (None, [0, 1, 0]), "010 010"),
        (spaces.MultiDiscrete([3, 3]), np.array([[0, 1, 0], [1, 0, 1]]), "000 101 000"),
        (spaces.MultiDiscrete([2, 2]), ([0, 1], [1, 1]), "00 11"),
        (spaces.MultiDiscrete([2, 3]), [1, 0, 0, 0, 0, 1], "100 001"),
        (spaces.Discrete(3), (True, False, True), "101"),
    ],
)
def test_each_form_of_a_mask_is_read(space, mask, expected):
    flags = ActionCodec(space, "agent").convert_mask(mask, "agent")
    assert flags.tolist() == [digit == "1" for digit in expected.replace(" ", "")]


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.MultiDiscrete([2, 2]), np.ones(4), r"ambiguous.*tuple.*Discrete\(4\)"),
        (spaces.MultiDiscrete([1, 2, 3]), np.ones(6), "ambiguous"),
        (spaces.MultiDiscrete([30, 40]), (np.ones(40), np.ones(30)), r"sizes \[30, 40\]"),
        (spaces.MultiDiscrete([30, 40]), np.ones(1200), "70 entries end to end"),
        (spaces.Box(0, 1, (2,)), np.ones(2), "Only discrete"),
    ],
)
def test_a_mask_that_cannot_be_read_is_refused_with_its_cause(space, mask, message):
    with pytest.raises(ConfigError, match=message):
        ActionCodec(space, "agent").convert_mask(mask, "agent")


def test_a_stored_run_keeps_its_stacked_action_spec(monkeypatch):
    def run(**settings):
        return trained(from_vmas(OneCannotTurn, 8), "ippo", **settings, evaluation=False)

    with monkeypatch.context() as before_format_5:
        before_format_5.setattr(vmas_tasks, "_join_partly_fixed", lambda _: None)
        straight, half = run(), run(max_n_iters=2)
    assert_same(weights(straight), weights(run(restore_file=half.folder_name)))
