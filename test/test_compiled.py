"""The compiled path, through Inductor, against the plain one."""

import pytest
import torch
from helpers import assert_same, outcome, python, tiny, trained, weights
from test_exact_restore import RESUME_ALL

from benchmarl.experiment.gradients import Minibatch
from benchmarl.experiment.leaves import leaves_of
from benchmarl.models import GruConfig, MlpConfig

# Twenty steps a batch and thirty an episode. A task's tests share two compiled graphs.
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


def check_steps_agree(run, n_steps):
    """Each time from the same state and noise. Returns the plain rows."""
    collector = run.collector
    simulator, compiled = collector._simulator, collector._compiled
    current, rows, off, total = collector._current, [], 0, 0

    def bodies():
        states = [entity.state for entity in simulator._vmas.world.entities]
        return torch.cat([t for s in states for t in (s.pos, s.vel, s.rot, s.ang_vel)], dim=-1)

    with simulator.active(), torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        for _ in range(n_steps):
            compiled.begin_batch()
            with simulator.rehearsal(), torch.random.fork_rng():
                made, _ = compiled.run(current, 1)
                state = bodies()
            plain, current = collector._transition(current)
            if made:
                rows.append(plain)
                assert made[0].keys() == leaves_of(plain).keys()
                torch.testing.assert_close(state, bodies(), rtol=1e-5, atol=1e-5)
                for key, value in made[0].items():
                    if "observation" in key:  # A lidar's ray may graze a body.
                        off += (~torch.isclose(value, plain[key], 1e-5, 1e-5)).sum()
                        total += value.numel()
                    else:
                        torch.testing.assert_close(value, plain[key], rtol=1e-5, atol=1e-3)
            current = collector.env.maybe_reset(current)
    assert len(rows) >= 0.9 * n_steps
    assert off < 0.001 * total
    return torch.stack(rows)


def check_gradients_agree(run):
    learner = run.learners["agents"]
    minibatch = Minibatch(learner.buffer.storage[:], torch.arange(0, 160, 2))
    with torch.random.fork_rng():
        compiled = learner._compiled(minibatch)
    plain = learner._objective(minibatch)
    assert plain.values["clip_fraction"] > 0
    assert_gradients_close(compiled, plain)


def assert_gradients_close(compiled, plain):
    torch.testing.assert_close(compiled.values, plain.values, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(compiled.gradients, plain.gradients, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize("task", CASES)
def test_compiled_agrees_with_plain_and_restores_in_a_new_process(task):
    settings = {**SIZES, **CASES[task], "compile": "always", "lr": 0.03}
    straight, half = trained(task, **settings), trained(task, **settings, max_n_iters=2)
    for compiler in (straight.collector.compiler, straight.learners["agents"].compiler):
        assert compiler.active
        assert len(compiler.state_dict()["trusted"]) == 1

    # With no compiler at hand, so that it has to find the cached code.
    said = python("-c", RESUME_ALL, half.folder_name, env={"CXX": "none"}).stderr
    assert "runs plain" not in said
    assert_same(outcome(straight.folder_name), outcome(half.folder_name))

    check_gradients_agree(straight)
    rows = check_steps_agree(straight, 120)
    if task == "navigation":
        assert rows["next", "agents", "info", "agent_collisions"].any()


@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        ("masac", MlpConfig([8])),
        pytest.param("maddpg", MlpConfig([8]), marks=pytest.mark.exhaustive),
        pytest.param("qmix", GruConfig(4, mlp_num_cells=[]), marks=pytest.mark.exhaustive),
    ],
    ids=["masac", "maddpg", "qmix with a gru"],
)
def test_off_policy_updates_agree_with_plain_ones_and_restore(algorithm, model):
    def run(iterations, **more):
        settings = {"off_policy_use_prioritized_replay_buffer": True, "compile": "always"}
        experiment = tiny("simple_spread", algorithm, model=model, **settings, **more)
        experiment.collector.compiler.enabled = False
        for _ in range(iterations):
            experiment.step()
        return experiment

    straight = run(4)
    assert_same(weights(straight), weights(run(2, restore_file=run(2).save_checkpoint())))
    learner = straight.learners["agents"]
    minibatch = next(learner.experience.minibatches())
    with torch.random.fork_rng():
        compiled = learner._compiled(minibatch)
    assert_gradients_close(compiled, learner._objective(minibatch))


def test_compiled_collection_follows_the_weights():
    run = tiny("simple_spread", **SIZES, **CASES["simple_spread"], compile="always")
    run.collector.collect()
    *_, weight, bias = run.policy.parameters()
    weight.data.zero_()
    bias.data.copy_(100 * torch.eye(9)[4])
    assert (run.collector.collect()["agents", "action"] == 4).all()
    assert run.collector.compiler.active


def test_large_layers_agree_too():
    """These take other kernels on some processors."""
    run = tiny("simple_spread", **SIZES, model=MlpConfig([128, 128]), compile="always", lr=0.003)
    run.collector.compiler.enabled = False
    run.step()
    check_gradients_agree(run)


def test_without_a_compiler_the_run_is_plain_and_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BENCHMARL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    wanted, plain = trained(compile="always"), trained(compile="never")
    assert (
        "Collection runs plain, not compiled: there is no C++ compiler" in capsys.readouterr().err
    )
    assert_same(outcome(wanted.folder_name)["csv"], outcome(plain.folder_name)["csv"])


@pytest.mark.parametrize(("frames", "compiled"), [(12_000, False), (3_000_000, True)])
def test_auto_compiles_when_the_budget_repays_it(frames, compiled):
    assert tiny(max_n_iters=None, max_n_frames=frames).collector.compiler.enabled == compiled
