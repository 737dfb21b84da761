"""Write a run's evaluations in marl-eval's JSON format."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarl.main_metric import SUMMED_RETURN, sum_over_agents
from benchmarl.rollout.episode_metrics import average_over_groups
from benchmarl.storage.atomic_write import write_text
from benchmarl.storage.growing_file import GrowingFile

EpisodeLists = Mapping[str, list[float]]  # Each metric's values, one per episode.

_RUN_INDENT = " " * 8
_CLOSING_BRACES = f"\n{_RUN_INDENT}}}\n      }}\n    }}\n  }}\n}}\n"


def to_episode_lists(
    returns: Mapping[str, Tensor], extra_metrics: EpisodeLists | None = None
) -> EpisodeLists:
    """Return one evaluation's metrics as lists: `<group>_return`, `return` and the extra ones."""
    by_group = {f"{group}_return": values.tolist() for group, values in returns.items()}
    return {**(extra_metrics or {}), **by_group, "return": average_over_groups(returns).tolist()}


class JsonWriter:
    """Writes one run's evaluations to a JSON file, which is valid at every moment.

    The file nests environment, task, algorithm and seed. Adding an evaluation appends to the file,
    so its cost does not grow with the length of the run.

    Args:
        folder: The folder of the file.
        name: The name of the file.
        algorithm_name: The key of the algorithm.
        task_name: The key of the task.
        environment_name: The key of the environment.
        seed: The run's seed, whose key is `seed_<seed>`.

    Attributes:
        path: The path of the file.
        data: The content of the file.
        run_data: The innermost part of `data`, with a `step_<k>` entry for each evaluation.
    """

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
        self._file = GrowingFile(self.path, _CLOSING_BRACES.encode())
        self._n_entries_written = 0

    def add_evaluation(
        self,
        step: int,
        frames: int,
        returns: Mapping[str, Tensor],
        extra_metrics: EpisodeLists | None = None,
    ) -> None:
        """Add an evaluation to the file, unless the last one has the same frame count.

        Args:
            step: The k in the key `step_<k>`. If it is not above the last key's, as after an extra
                evaluation or a change of the interval, the next free number is used.
            frames: The number of frames that have been collected.
            returns: The episode returns by group, shaped [episodes].
            extra_metrics: Other metrics, with one value per episode.
        """
        last = next((key for key in reversed(self.run_data) if key.startswith("step_")), None)
        if last is not None:
            if self.run_data[last]["step_count"] == frames:
                return
            step = max(step, int(last.removeprefix("step_")) + 1)
        key = f"step_{step}"
        can_append = 0 < self._n_entries_written == len(self.run_data)
        self.run_data[key] = {"step_count": frames, **to_episode_lists(returns, extra_metrics)}
        if can_append:
            entry = json.dumps({key: self.run_data[key]}, indent=2)[2:-2]  # Drop the outer braces.
            self._file.append(f",\n{textwrap.indent(entry, _RUN_INDENT)}".encode())
            self._n_entries_written += 1
        else:
            self.write()

    def add_absolute(
        self, returns: Mapping[str, Tensor], extra_metrics: EpisodeLists | None = None
    ) -> None:
        """Set `absolute_metrics`: the results of the best policy on fresh episodes.

        Args:
            returns: The episode returns by group, shaped [episodes].
            extra_metrics: Other metrics, with one value per episode.
        """
        self.run_data["absolute_metrics"] = to_episode_lists(returns, extra_metrics)
        self.write()

    def fill_in_summed_returns(self, n_agents: Mapping[str, int]) -> None:
        """Add the summed return to the evaluations from before it was the task's main metric.

        Tools for this format expect every evaluation to have the same metrics.
        """
        for entry in self.run_data.values():
            if SUMMED_RETURN not in entry:
                names = {group: f"{group}_return" for group in n_agents}
                returns = {
                    g: torch.tensor(entry[name]) for g, name in names.items() if name in entry
                }
                entry[SUMMED_RETURN] = sum_over_agents(returns, n_agents).tolist()
                self._n_entries_written = 0  # The next evaluation rewrites the file.

    def write(self) -> None:
        """Rewrite the whole file. Call this after changing `run_data` yourself."""
        text = json.dumps(self.data, indent=2) + "\n"
        if self.run_data:
            self._file.write(text.removesuffix(_CLOSING_BRACES).encode())
        else:
            write_text(self.path, text)
        self._n_entries_written = len(self.run_data)

    def close(self) -> None:
        """Remove the temporary files that appending uses."""
        if self._n_entries_written:  # A run that was only opened must not change its folder.
            self._file.close()
