"""Reads the packaged presets in `fine_tuned/`. Importing this module does not import torch.

A preset's folder has a file for each family of tasks, and may have a `shared.yaml` that comes
before each of them. A file is a list of *blocks*, of which a later one overrides an earlier one:

```yaml
- algorithms: [ippo, mappo]    # Each of these three limits the block, and may be left out.
  tasks: [tiny_4ag]
  if_task: {flatten: false}
  experiment: {lr: 0.001}      # Values, also under algorithm, model and critic_model.
  model: {name: gru}           # The model to use, if the user has not chosen one.
  task: {max_steps: 25}        # What the task should have. A preset never changes the task.
  notice: A line to print.
```

A preset *covers* the algorithms that a family's own file names for the task. The VMAS presets are
simpler: each file is one block, which for `tuned` is the result of an algorithm's study.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

PRESET_KEY = "experiment.preset"
TUNED, BENCHMARL_VMAS = "tuned", "benchmarl_vmas"
# These have values only for the algorithms and families that their authors ran.
PUBLISHED = ("papoudakis2021", "jaxmarl")
PRESETS = (TUNED, BENCHMARL_VMAS, *PUBLISHED)
PRESET_FILE = "preset.yaml"  # In a study's folder.
FROM_FILE = "from_file"  # A run has this in place of the path, once it has read a preset file.
VMAS = "vmas"
MODEL_SECTIONS = ("model", "critic_model")
_SECTIONS = ("experiment", "algorithm", *MODEL_SECTIONS, "task")
# On VMAS, these algorithms were tuned with continuous actions, and not with discrete ones.
_TUNED_WITH_CONTINUOUS_ACTIONS = ("mappo", "ippo", "masac")
# These settings rely on VMAS's cheap batches, short episodes and simultaneous moves, so other task
# families that borrow from it keep their defaults.
_ONLY_FOR_VMAS = (
    "on_policy_n_envs_per_worker",
    "off_policy_n_envs_per_worker",
    "gamma",
    "n_step",
    "max_n_frames",
    "exploration_anneal_frames",
    "evaluation_episodes",
    "evaluation_interval",
    "compile",
)

Block = dict[str, Any]


def fine_tuned_folder() -> Path:
    """Return the folder of the presets and the reference results."""
    return Path(str(resources.files("benchmarl.fine_tuned")))


def is_preset_path(preset: str | None) -> bool:
    """Return whether a value of `experiment.preset` is a path, which has yet to be read."""
    return preset not in (None, FROM_FILE, *PRESETS)


def list_families(preset: str) -> list[str]:
    """Return the families of tasks that have a file of blocks in a preset."""
    files = (fine_tuned_folder() / preset).glob("*.yaml")
    return sorted(file.stem for file in files if file.stem != "shared")


@dataclasses.dataclass(frozen=True)
class TaskPreset:
    """What a preset has for one task.

    Attributes:
        preset: One of `PRESETS`.
        task: The task's name, such as `vmas/balance`.
        task_config: The task's settings.
    """

    preset: str
    task: str
    task_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def family(self) -> str:
        """The task's family. The particle environments are `mpe`, except where tuned on VMAS."""
        family, _, name = self.task.partition("/")
        sources = ("pettingzoo", VMAS) if self.preset in PUBLISHED else ("pettingzoo",)
        return "mpe" if family in sources and name.startswith("simple_") else family

    def list_algorithms(self) -> list[str]:
        """Return the algorithms that the preset covers on this task."""
        if (self.preset, self.family) == (TUNED, VMAS):
            return sorted(file.stem for file in (fine_tuned_folder() / TUNED / VMAS).glob("*.yaml"))
        blocks = self._select(self.family)
        return sorted({name for block in blocks for name in block.get("algorithms", ())})

    def read(self, algorithm: str) -> dict[str, Any]:
        """Return the values by dotted name, such as `experiment.lr`, `model.name` or `notice.0`.

        If `tuned` does not cover `algorithm` on this task, they are borrowed from VMAS.
        """
        is_borrowed = False
        if self.preset == BENCHMARL_VMAS:
            blocks = _read_blocks(self.preset)
        elif self.family != VMAS and algorithm in self.list_algorithms():
            blocks = [*self._select("shared"), *self._select(self.family)]
        else:
            blocks, is_borrowed = _read_blocks(f"{TUNED}/{VMAS}/{algorithm}"), self.family != VMAS
        values: dict[str, Any] = {}
        for number, block in enumerate(blocks):
            if algorithm in block.get("algorithms", [algorithm]):
                values |= flatten_block(block)
                if "notice" in block:
                    values[f"notice.{number}"] = block["notice"]
        return {
            key: pkgutil.resolve_name(value) if key.endswith("_class") and value else value
            for key, value in copy.deepcopy(values).items()
            if not (is_borrowed and key.partition(".")[2] in _ONLY_FOR_VMAS)
        }

    def list_task_specific_keys(self) -> set[str]:
        """Return the dotted names whose values differ between the tasks of this family."""
        if self.preset not in PRESETS or self.family not in list_families(self.preset):
            return set()  # A report passes on names from any file.
        blocks = _read_blocks(f"{self.preset}/{self.family}")
        return {key for block in blocks if "tasks" in block for key in flatten_block(block)}

    def _select(self, file: str) -> list[Block]:
        """Return the blocks of a file that apply to this task."""
        name = self.task.partition("/")[2]
        return [
            block
            for block in _read_blocks(f"{self.preset}/{file}")
            if name in block.get("tasks", [name])
            and all(self.task_config.get(k) == v for k, v in block.get("if_task", {}).items())
        ]


def is_tuned(
    algorithm: str,
    task: str = VMAS,
    models: Sequence[str] = (),
    *,
    prefers_continuous: bool = True,
) -> bool:
    """Return whether `preset=tuned` was tuned for this setup, rather than for a similar one.

    Args:
        algorithm: The algorithm's name, such as `mappo`.
        task: The task, such as `vmas/balance`, or only its family.
        models: The class names of the actor's and the critic's configs, such as `MlpConfig`.
        prefers_continuous: The value of `experiment.prefer_continuous_actions`.
    """
    preset = TaskPreset(TUNED, task)
    if algorithm not in preset.list_algorithms():
        return False
    needs_continuous = preset.family == VMAS and algorithm in _TUNED_WITH_CONTINUOUS_ACTIONS
    if needs_continuous and not prefers_continuous:
        return False
    values = preset.read(algorithm)
    return all(
        model.lower() == f"{values.get(f'{section}.name', 'mlp')}config"
        for section, model in zip(MODEL_SECTIONS, models, strict=False)
    )


def flatten_block(block: Block) -> dict[str, Any]:
    """Return a block's values by dotted name."""
    return {key: value for name in _SECTIONS for key, value in _flatten(name, block.get(name, {}))}


def _flatten(prefix: str, fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict) and not name.endswith("_kwargs"):  # A nested config.
            yield from _flatten(f"{prefix}.{name}", value)
        else:
            yield f"{prefix}.{name}", value


@functools.cache
def _read_blocks(name: str) -> list[Block]:
    """Return the blocks in `fine_tuned/<name>.yaml`, or none if there is no such file."""
    file = fine_tuned_folder() / f"{name}.yaml"
    content: Any = OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else []
    return content if isinstance(content, list) else [content]
