"""Every VMAS task is compiled whole, and takes the same steps as it does eagerly."""

import pytest
import torch

from support.compiling import (
    check_steps_agree,
    slow,
)
from support.helpers import tiny
from support.restore_cases import TASKS
from support.restoring import check_split_equals_straight

STIFF = {"ball_trajectory", "buzz_wire"}  # Light bodies on joints.
SIZES = {
    "on_policy_n_envs_per_worker": 10,
    "on_policy_collected_frames_per_batch": 370,
    "on_policy_minibatch_size": 370,
    "evaluation_interval": 1480,
}
# The slow tier has one task for each feature of VMAS that `test_compiled_runs.py` lacks: joints,
# stiff joints, goals that are Python references, and a rejection loop.
BY_FEATURE = {"joint_passage", "buzz_wire", "simple_reference", "discovery"}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("task", "continuous"),
    [
        (slow if continuous and task in BY_FEATURE else exhaustive)(task, continuous)
        for task in TASKS
        for continuous in (True, False)
    ],
)
def test_long_rollouts_agree_with_the_eager_step_and_restore(task, continuous):
    """With this learning rate, the agents soon push hard into each other and the walls."""
    settings = {**SIZES, "task_config": {"max_steps": 100}, "lr": 0.03, "compile": "always"}
    settings["prefer_continuous_actions"] = continuous
    straight = check_split_equals_straight({task: {"task": task, **settings}})[task]

    assert straight.collector.compiler.active
    assert all(learner.compiler.active for learner in straight.learners.values())
    check_steps_agree(straight, 60, is_stiff=task in STIFF)


@pytest.mark.usefixtures("compile_only_steps")
@pytest.mark.parametrize(
    "task",
    [
        slow("simple_reference"),
        *map(exhaustive, ("simple_adversary", "simple_speaker_listener", "ball_passage")),
    ],
)
def test_one_trace_serves_whatever_the_resets_choose_in_python(task):
    """These resets run eagerly, so with the same seed the episodes start alike."""

    def collect(mode):
        sizes = {**SIZES, "on_policy_collected_frames_per_batch": 1110, "evaluation": False}
        run = tiny(task, task_config={"max_steps": 3}, compile=mode, **sizes)
        batch = run.collector.collect()
        keys = [
            ("next", group, key) for group in run.group_map for key in ("observation", "reward")
        ]
        return run.collector.compiler, {key: batch[key] for key in keys}

    (compiler, compiled), (_, eager) = collect("always"), collect("never")
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-2)
    assert "compiled (1 graph(s), 11" in compiler.report()
    assert len(compiler.extra_state["forms"]) <= 2  # The very first step may set attributes.


@pytest.mark.exhaustive
@pytest.mark.usefixtures("compile_only_steps")
@pytest.mark.parametrize("seed", [0, 2, 12])
def test_stiff_joints_pass_verification_in_only_two_environments(seed):
    run = tiny("buzz_wire", seed=seed, compile="always", evaluation=False)
    run.collector.collect()
    assert run.collector.compiler.active
