"""Evaluations in marl-eval's format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarl.experiment.metrics import over_groups
from benchmarl.storage.files import write_text

Lists = Mapping[str, list[float]]


def episode_lists(returns: Mapping[str, Tensor], further: Lists | None = None) -> Lists:
    lists = {f"{group}_return": values.tolist() for group, values in returns.items()}
    return {**(further or {}), **lists, "return": over_groups(returns).tolist()}


class JsonWriter:
    """The file nests environment, task, algorithm and seed, and then `run_data`."""

    def __init__(
        self,
        folder: str | Path,
        name: str,
        algorithm_name: str,
        task_name: str,
        environment_name: str,
        seed: int,
    ):
        self.path = Path(folder, name)
        self.run_data: dict[str, Any] = {}
        self.data = {
            environment_name: {task_name: {algorithm_name: {f"seed_{seed}": self.run_data}}}
        }

    def add_evaluation(
        self, step: int, frames: int, returns: Mapping[str, Tensor], further: Lists | None = None
    ) -> None:
        """Goes under `step`, or the next number if an interval was changed or one was extra."""
        points = {int(k[5:]): point for k, point in self.run_data.items() if k.startswith("step_")}
        if all(point["step_count"] != frames for point in points.values()):
            step = max(step, max(points, default=-1) + 1)
            self.run_data[f"step_{step}"] = {
                "step_count": frames,
                **episode_lists(returns, further),
            }
        self.write()

    def add_absolute(self, returns: Mapping[str, Tensor], further: Lists | None = None) -> None:
        self.run_data["absolute_metrics"] = episode_lists(returns, further)
        self.write()

    def write(self) -> None:
        write_text(self.path, json.dumps(self.data, indent=2) + "\n")
