from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from benchmarl.errors import ConfigError
from support.journals import declare, external_task

FILE = """\
groups:
  arms:
    agents: [left, right]
    observation:
      type: Dict
      spaces:
        joints: {type: Box, shape: [2], low: [-1e3, -.inf], high: 4}
        camera: {type: Box, shape: [4, 4, 3], low: 0, high: 255, dtype: uint8}
        tool: {type: Tuple, spaces: [{type: Discrete, n: 3, start: 1}, {type: MultiBinary, n: 2}]}
    action: {type: MultiDiscrete, nvec: [2, 3]}
    action_mask: true
state: {type: Box, shape: [5]}
"""


@pytest.mark.parametrize("content", [FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_spaces_file_gives_the_specs_of_the_task(content):
    Path("spaces.yaml").write_bytes(content)
    task = external_task("spaces.yaml")
    task.check_config()
    Path("spaces.yaml").unlink()
    env = task.get_env_fun(1, False, 0, "cpu")()
    assert task.group_map(env) == {"arms": ["left", "right"]}
    shapes = {key[2:]: spec.shape for key, spec in task.observation_spec(env).items(True, True)}
    assert shapes == {
        ("joints",): (2, 2),
        ("camera",): (2, 4, 4, 3),
        ("tool", "0"): (2, 3),
        ("tool", "1"): (2, 2),
    }
    assert task.action_mask_spec(env)["arms", "action_mask"].shape == (2, 6)
    assert task.state_spec(env)["state"].shape == (5,)
    leaves = {leaf.key[-1]: leaf.space for leaf in env.env_spec.groups[0].leaves}
    assert leaves["joints"] == spaces.Box(np.float32([-1000, -np.inf]), np.float32([4, 4]))


def box(**fields):
    return declare(action={"type": "Box", "shape": [2], **fields})


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ("missing.yaml", "missing.yaml cannot be read"),
        ({"group": {}}, "no key 'group'. Did you mean"),
        ({"groups": {}}, "at least one group"),
        ({"groups": {"next": {}}}, "cannot be called 'next'"),
        ({"groups": {"team": {"agents": ["a"]}}}, "team lacks observation and action"),
        (declare(["a", "a"]), "the agent 'a' twice"),
        (declare([]), "must be a list of names"),
        (declare(action={"type": "discrete"}), "agent.action must be a space"),
        (declare(action={"type": "Discrete", "n": 0}), "action.n is 0"),
        (declare(size=10**9), "between 1 and 10,000,000 values"),
        (box(shape=3), "a list of positive integers"),
        (box(low=[0, 0, 0]), r"an array of shape \[2\]"),
        (box(low=1, high=0), "must not be above"),
        (box(dtype="uint8"), "needs low and high"),
        (box(dtype="uint8", low=0, high=256), "values of uint8"),
        (declare(action={"type": "Box", "shape": [1]}, action_mask=True), "only discrete actions"),
        (declare() | {"state": {"type": "Discrete", "n": 2}}, "state must be a Box"),
    ],
)
def test_a_mistake_in_the_spaces_is_named(declared, message):
    with pytest.raises(ConfigError, match=message):
        external_task(declared).check_config()
