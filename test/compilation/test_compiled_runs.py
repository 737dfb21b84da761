"""Whole compiled runs of the built-in algorithms and tasks agree with eager ones."""

import pytest
import torch

from benchmarl.environments import from_vmas
from benchmarl.models import GruConfig, MlpConfig
from benchmarl.tensordict_utils import Minibatch
from support.compiling import (
    CountsInPython,
    check_steps_agree,
    find_source_line,
    slow,
)
from support.helpers import assert_same, contents, outcome, python, tiny, trained, weights
from support.restoring import RESUME_ALL

# A batch has twenty steps and an episode thirty. A task's tests share two compiled graphs.
SIZES = {
    "on_policy_n_envs_per_worker": 8,
    "on_policy_collected_frames_per_batch": 160,
    "on_policy_minibatch_size": 80,
    "evaluation_interval": 480,
}
CASES = {
    "balance": {"task_config": {"max_steps": 30}},
    "navigation": {
        "task_config": {"max_steps": 30, "agent_radius": 0.15},
        "share_policy_params": False,
    },
    "simple_spread": {
        "task_config": {"max_steps": 30},
        "algorithm": "ippo",
        "prefer_continuous_actions": False,
    },
}


def check_gradients_agree(run):
    learner = run.learners["agents"]
    minibatch = Minibatch(learner.buffer.storage[:], torch.arange(0, 160, 2))
    with torch.random.fork_rng():
        compiled = learner.update.compute_gradients.call_compiled(minibatch)
    eager = learner.update.eager_gradients(minibatch.gather())
    assert eager.values["clip_fraction"] > 0
    assert_gradients_close(compiled, eager)


def assert_gradients_close(compiled, eager):
    torch.testing.assert_close(compiled.values, eager.values, rtol=1e-4, atol=1e-5)
    for actual, expected in zip(compiled.gradients, eager.gradients, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("task", CASES)
def test_compiled_agrees_with_eager_and_restores_in_a_new_process(task):
    settings = {**SIZES, **CASES[task], "compile": "always", "lr": 0.03}
    straight, half = trained(task, **settings), trained(task, **settings, max_n_iters=2)
    for compiler in (straight.collector.compiler, straight.learners["agents"].compiler):
        assert compiler.active
        assert len(compiler.state_dict()["trusted"]) == 1

    # The new process has no C++ compiler, so it has to find the code in the cache.
    stderr = python("-c", RESUME_ALL, half.folder_name, env={"CXX": "none"}).stderr
    assert "runs eagerly" not in stderr
    assert_same(outcome(straight.folder_name), outcome(half.folder_name))

    check_gradients_agree(straight)
    rows = check_steps_agree(straight, 120, is_strict=True)
    if task == "navigation":
        assert rows["next", "agents", "info", "agent_collisions"].any()


@pytest.mark.usefixtures("compile_only_updates")
@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        slow("masac", MlpConfig([8])),
        slow("maddpg", MlpConfig([8])),
        ("qmix", GruConfig(4, mlp_num_cells=[])),
    ],
    ids=["masac", "maddpg", "qmix with a gru"],
)
def test_off_policy_updates_agree_with_eager_ones_and_restore(algorithm, model):
    def run(iterations, **more):
        settings = {"off_policy_use_prioritized_replay_buffer": True, "compile": "always"}
        experiment = tiny("simple_spread", algorithm, model=model, **settings, **more)
        for _ in range(iterations):
            experiment.step()
        return experiment

    straight = run(4)
    assert_same(weights(straight), weights(run(2, restore_file=run(2).save_checkpoint())))
    learner = straight.learners["agents"]
    minibatch = next(learner.minibatches)
    with torch.random.fork_rng():
        compiled = learner.update.compute_gradients.call_compiled(minibatch)
    assert_gradients_close(compiled, learner.update.eager_gradients(minibatch.gather()))


def test_compiled_steps_and_gradients_agree_with_eager_ones_through_contacts():
    """Balance has boxes, lines and spheres. The slow tier has longer rollouts of more tasks."""
    run = tiny("balance", **SIZES, **CASES["balance"], compile="always", lr=0.03, evaluation=False)
    run.step()
    check_gradients_agree(run)
    check_steps_agree(run, 30, is_strict=True)


@pytest.mark.usefixtures("compile_only_steps")
def test_compiled_collection_follows_the_weights():
    run = tiny("simple_spread", **SIZES, **CASES["simple_spread"], compile="always")
    run.collector.collect()
    *_, weight, bias = run.policy.parameters()
    weight.data.zero_()
    bias.data.copy_(100 * torch.eye(9)[4])
    assert (run.collector.collect()["agents", "action"] == 4).all()
    assert run.collector.compiler.active


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_updates")
def test_large_layers_agree_too():
    run = tiny("simple_spread", **SIZES, model=MlpConfig([128, 128]), compile="always", lr=0.003)
    run.step()
    check_gradients_agree(run)


@pytest.mark.usefixtures("compile_only_steps")
def test_evaluation_is_compiled_and_agrees():
    eager, compiled = (
        tiny("balance", task_config={"max_steps": 30}, compile=mode) for mode in ("never", "always")
    )
    expected, actual = (run.evaluator.play(run.policy, 0) for run in (eager, compiled))
    torch.testing.assert_close(actual.returns, expected.returns, rtol=1e-3, atol=1e-2)
    assert actual.lengths.tolist() == expected.lengths.tolist()
    assert compiled.evaluator.stepper.compiler.calls >= 28


@pytest.mark.slow
def test_explain_says_what_a_run_compiled_and_which_line_prevented_the_rest():
    folder = trained(from_vmas(CountsInPython, max_steps=8), compile="always").folder_name
    before = contents(folder)
    lines = python("-m", "benchmarl", "explain", folder, "--import", "support.compiling").stdout
    collection, physics, update, *_ = lines.splitlines()
    assert "self.count += 1" in find_source_line(collection)
    assert physics.startswith("Collection's physics: compiled")
    assert update == "The update of agents: compiled (1 graph(s), 16 calls)."
    assert contents(folder) == before


def test_without_a_compiler_the_run_is_eager_and_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BENCHMARL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    wanted, eager = trained(compile="always"), trained(compile="never")
    assert (
        "Collection runs eagerly, not compiled: there is no C++ compiler" in capsys.readouterr().err
    )
    assert_same(outcome(wanted.folder_name)["csv"], outcome(eager.folder_name)["csv"])


@pytest.mark.parametrize(("frames", "compiled"), [(3_000, False), (3_000_000, True)])
def test_auto_compiles_only_long_runs(frames, compiled):
    assert tiny(max_n_iters=None, max_n_frames=frames).collector.compiler.enabled == compiled
