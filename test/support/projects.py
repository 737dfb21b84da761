"""A small project of a user's, with a package and a script, to be written into a test's folder."""

import importlib
import sys
from pathlib import Path

from benchmarl.algorithms import algorithm_config_registry
from support.helpers import TINY

BANDIT_COMMAND = [
    "algorithm=mappo",
    "task=games/bandit",
    *(f"experiment.{name}={value}" for name, value in (TINY | {"max_n_iters": 2}).items()),
]
PROJECT = {
    "lab/__init__.py": "",
    "lab/scale.py": "def scale(value):\n    return 3 * value\n",
    "lab/secrets.py": "KEY = 'key-in-the-project'\n",
    "lab/plots.py": "COLOR = 'red'\n",
    "lab/method.py": """
from dataclasses import dataclass, field

from vmas.scenarios.balance import Scenario

from benchmarl.algorithms import MappoConfig, algorithm_config_registry


@dataclass(frozen=True)
class Shaping:
    weight: float = 1.0
    steps: int = 2


@dataclass
class ShapedConfig(MappoConfig):
    shaping: Shaping = field(default_factory=Shaping)


class Heavy(Scenario):
    pass


algorithm_config_registry["shaped"] = ShapedConfig
""",
    "lab/bonus.py": """
import contextlib

from benchmarl.experiment import Callback

from .scale import scale

with contextlib.suppress(ImportError):
    from . import secrets


class Bonus(Callback):
    def __init__(self, weight=1.0):
        self.weight = weight

    def on_batch_collected(self, batch):
        batch["next", "agents", "reward"] *= scale(self.weight)
""",
}
SCRIPT = f"""
from dataclasses import dataclass

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import task_config_registry
from benchmarl.experiment import Experiment, ExperimentConfig
from lab.bonus import Bonus


@dataclass
class OwnConfig(MappoConfig):
    pass


if __name__ == "__main__":
    task = task_config_registry["games/bandit"].get_from_yaml()
    config = ExperimentConfig(run_name="old", **{TINY})
    Experiment(task, OwnConfig(), None, 0, config, callbacks=[Bonus(2.0)]).run()
"""


def write_project():
    for name, text in PROJECT.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    importlib.invalidate_caches()


def forget_project():
    """Unload the project's modules, as if a new process had started."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]
    algorithm_config_registry.pop("shaped", None)
