"""Exported policies act as the original does, without this package."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from benchmarl import load_policy
from benchmarl.cli import commands
from benchmarl.environments import from_pettingzoo
from benchmarl.errors import ExportError
from benchmarl.models import MlpConfig
from support.env_toys import WaitsByMask
from support.helpers import LEARNERS, python, trained
from support.policy_toys import EVERYTHING, GRU, Branching, run_with

# This script knows only policy.json, and feeds the model the steps in a .npz file.
STANDALONE_SCRIPT = """
import json, sys
sys.modules["torch"] = sys.modules["benchmarl"] = None
import numpy as np, onnxruntime

for group, about in json.load(open("out/policy.json"))["groups"].items():
    session = onnxruntime.InferenceSession("out/" + about["file"])
    steps, actions = np.load(f"{group}.npz"), []
    rows = steps["observation"].shape[1]
    state = {
        port["name"]: np.zeros([rows, *port["shape"][1:]], port["dtype"])
        for port in about["inputs"] if port["name"] in about["state"]
    }
    for t in range(len(steps["observation"])):
        results = session.run(None, {name: steps[name][t] for name in steps} | state)
        results = dict(zip([port["name"] for port in about["outputs"]], results))
        state = {name: results[following] for name, following in about["state"].items()}
        actions.append(results["action"])
    np.save(f"{group}_actions.npy", actions)
"""


def assert_onnx_runtime_agrees(run):
    commands.main(["export", str(run.folder_name), "--format", "onnx", "--out", "out"])
    episodes = torch.stack(run.results.last_evaluation.rollouts, 1)
    for group, about in json.loads(Path("out/policy.json").read_text())["groups"].items():
        names = [port["name"] for port in about["inputs"] if port["name"] not in about["state"]]
        np.savez(group, **{name: episodes[group, name].numpy() for name in names})
    python("-c", STANDALONE_SCRIPT)
    for group in run.group_map:
        found = np.load(f"{group}_actions.npy")
        np.testing.assert_allclose(found, episodes[group, "action"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "model", "settings"),
    [
        ("masac", "gru", EVERYTHING),
        pytest.param("mappo", "mlp", {}, marks=pytest.mark.slow),
        pytest.param("maddpg", "lstm", {"share_policy_params": False}, marks=pytest.mark.slow),
        pytest.param("ippo", "cnn", {"normalize_observations": True}, marks=pytest.mark.slow),
        pytest.param("mat", "mlp", {}, marks=pytest.mark.slow),
        pytest.param("rainbow", "mlp", {"share_policy_params": False}, marks=pytest.mark.slow),
        pytest.param("iqn", "mlp", {}, marks=pytest.mark.slow),
        *(
            pytest.param(algorithm, "gru", {}, marks=pytest.mark.exhaustive)
            for algorithm in LEARNERS
        ),
        *(
            pytest.param(algorithm, model, {}, marks=pytest.mark.exhaustive)
            for algorithm in ("mappo", "iql")
            for model in ("deepsets", "gnn", "transformer", "communication", "sequence")
        ),
    ],
)
def test_onnx_runtime_matches_a_whole_episode_without_torch(algorithm, model, settings):
    assert_onnx_runtime_agrees(run_with(algorithm, model, **settings))


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param("mappo", marks=pytest.mark.slow),
        pytest.param("qmix", marks=pytest.mark.slow),
        pytest.param("mat", marks=pytest.mark.slow),
        pytest.param("sable", marks=pytest.mark.exhaustive),
    ],
)
def test_action_masks_and_active_masks_are_inputs(algorithm):
    assert_onnx_runtime_agrees(
        trained(from_pettingzoo(WaitsByMask), algorithm, model=GRU, **EVERYTHING)
    )


@pytest.mark.slow
def test_pt2_has_a_model_for_each_group_and_needs_only_torch():
    run = trained("simple_tag", model=GRU, max_n_iters=1, prefer_continuous_actions=False)
    about = json.loads(load_policy(run.folder_name).export("ö ut", "PT2").read_text())["groups"]
    assert about["agent"]["inputs"] == [
        {"name": "observation", "shape": ["batch", 1, 14], "dtype": "float32"},
        {"name": "hidden_gru_0", "shape": ["batch", 1, 1, 4], "dtype": "float32"},
    ]
    episode = run.results.last_evaluation.rollouts[0]
    torch.save({g: (episode[g, "observation"], episode[g, "action"]) for g in about}, "steps.pt")
    python(
        "-c",
        "import sys; sys.modules.update(benchmarl=None, torchrl=None, tensordict=None)\n"
        "import torch\n"
        "for group, (seen, actions) in torch.load('steps.pt').items():\n"
        "    model = torch.export.load(f'ö ut/{group}.pt2').module()\n"
        "    state = torch.zeros(1, seen.shape[1], 1, 4)\n"
        "    for now, expected in zip(seen.split(1), actions.split(1)):\n"
        "        action, state = model(now, state)\n"
        "        assert torch.equal(action, expected)\n",
    )


def test_the_description_has_a_version_and_one_without_it_can_be_replaced():
    policy = load_policy(trained("games/masked", "iql", max_n_iters=1).folder_name)
    path = policy.export("out", "pt2")
    description = json.loads(path.read_text())
    assert (description["format_version"], description["format"]) == (1, "pt2")
    group = description["groups"]["agents"]
    assert [port["name"] for port in group["inputs"]] == ["observation", "action_mask"]
    assert group["outputs"] == [{"name": "action", "shape": ["batch", 2], "dtype": "int64"}]
    assert (group["file"], group["action"], group["state"]) == ("agents.pt2", {"count": 4}, {})

    del description["format_version"]
    Path("old").mkdir()
    Path("old/policy.json").write_text(json.dumps(description, indent=2) + "\n")
    assert "format_version" in json.loads(policy.export("old", "pt2").read_text())


class Noisy(nn.Tanh):
    def forward(self, x):
        return x + torch.randn_like(x)


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (Noisy, "differs from the policy's"),
        pytest.param(Branching, "must not branch", marks=pytest.mark.slow),
    ],
)
def test_an_export_that_acts_differently_is_not_written(activation, message):
    run = trained(model=MlpConfig([8], activation_class=activation), max_n_iters=1)
    with pytest.raises(ExportError, match=message):
        load_policy(run.folder_name).export("out", "pt2")
    assert not Path("out").exists()
