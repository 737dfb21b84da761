"""Deal the journal's episodes to the playback environments, until they have enough for a batch."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from benchmarl.data.external.episode import ClientEpisode
from benchmarl.data.external.journal import JournalError
from benchmarl.data.external.reader import JournalReader
from benchmarl.environments.external.playback import Playback

_COUNTS = ("episodes", "abandoned_episodes", "steps", "logged_steps", "stale_steps")
# The share of stale steps is judged once this many batches' worth have been read.
_BATCHES_BEFORE_WARNING = 5


class EpisodeFeed:
    """Gives each episode to the environment that has the fewest steps left.

    The result depends on the journal alone, and not on how much of it exists at each call.

    Args:
        reader: The journal.
        playback: The environments.
        steps: The number of steps that each environment contributes to a batch.
        max_lag: An episode is used from its first step whose policy is at most this many iterations
            old when the episode's turn comes. None, for off-policy algorithms, uses every step.
        can_cut: Whether the policy can begin in the middle of an episode. If not, an episode is
            used whole, or not at all.
        valued_by_state: The groups whose critic reads the global state.
        n_scored: The number of the latest episodes whose results are kept.

    Attributes:
        counts: The totals of all that has been read.
    """

    def __init__(
        self,
        reader: JournalReader,
        playback: Playback,
        *,
        steps: int,
        max_lag: int | None,
        can_cut: bool,
        valued_by_state: Collection[str],
        n_scored: int,
    ):
        self.reader, self.counts = reader, dict.fromkeys(_COUNTS, 0)
        self._playback, self._steps = playback, steps
        self._max_lag, self._can_cut, self._valued_by_state = max_lag, can_cut, valued_by_state
        self._results = {
            name: collections.deque[dict[str, Any]](maxlen=n_scored)
            for name in ("finished", "abandoned")
        }
        self._has_warned = False

    @property
    def latest_results(self) -> list[dict[str, Any]]:
        """The latest episodes' results. Abandoned ones count only if no other has ended."""
        return list(self._results["finished"] or self._results["abandoned"])

    def fill(self, iteration: int) -> bool:
        """Read as much as the batch of `iteration` needs, and return whether it is complete."""
        # One more step is needed, since an episode's end is followed at once by the next reset.
        steps_left = self._playback.count_steps_left()
        if min(steps_left) > self._steps:
            return True
        for records in self.reader.read_episodes():
            episode = ClientEpisode(self._playback.spec, records, self._playback.carried)
            self._count(episode, self._deal(episode, iteration, steps_left))
            if min(steps_left) > self._steps:
                return True
        return False

    def _deal(self, episode: ClientEpisode, iteration: int, steps_left: list[int]) -> int:
        """Queue an episode's usable steps, add them to `steps_left`, and return their number."""
        first = start = self._find_start(episode, iteration + min(steps_left) // self._steps)
        while start < len(episode.versions):
            index = steps_left.index(min(steps_left))
            length = self._measure_piece(episode.versions[start:], iteration, sorted(steps_left))
            rows = episode.make_rows(start, start + length, self._valued_by_state)
            self._playback.add_episode(index, rows)
            steps_left[index] += length
            start += length
        return start - first

    def _find_start(self, episode: ClientEpisode, turn: int) -> int:
        """Return the first step to use, if training reaches the episode in the iteration `turn`."""
        if self._max_lag is None:
            return 0
        if None in episode.versions or not episode.has_log_probs:
            raise JournalError(
                f"{self.reader.path} has actions without their probabilities, such as those of "
                "log_action. PPO cannot learn from them. Use an off-policy algorithm."
            )
        is_recent = abs(turn - np.array(episode.versions)) <= self._max_lag
        if not is_recent.any():
            return len(is_recent)
        return int(is_recent.argmax()) if self._can_cut else 0

    def _measure_piece(self, versions: list[int | None], iteration: int, waits: list[int]) -> int:
        """Return how many steps go to the environment with the first of the sorted `waits`.

        The piece ends at a step that is too old by then, if the next environment reaches it sooner.
        """
        if self._max_lag is None or not self._can_cut or len(waits) == 1:
            return len(versions)
        trained_at = iteration + (waits[0] + np.arange(len(versions))) // self._steps
        is_late = trained_at - np.array(versions) > self._max_lag
        is_sooner_there = iteration + waits[1] // self._steps < trained_at
        return int(np.append(is_late & is_sooner_there, True).argmax())

    def _count(self, episode: ClientEpisode, n_used: int) -> None:
        counts, length, n_logged = self.counts, len(episode.versions), episode.versions.count(None)
        values = 1, episode.is_abandoned, length, n_logged, length - n_used
        for name, value in zip(_COUNTS, values, strict=True):
            counts[name] += value
        if length:
            result = {"returns": episode.returns, "length": length, "logged": n_logged / length}
            self._results["abandoned" if episode.is_abandoned else "finished"].append(result)
        enough = _BATCHES_BEFORE_WARNING * self._steps * len(self._playback.outputs.rows)
        if not self._has_warned and 2 * counts["stale_steps"] > counts["steps"] >= enough:
            self._has_warned = True
            warnings.warn(
                f"{counts['stale_steps']:,} of the clients' {counts['steps']:,} steps came from a "
                "policy that was too old for PPO, and were left out. Raise "
                "experiment.on_policy_collected_frames_per_batch, or lower "
                "experiment.on_policy_n_envs_per_worker or the number of clients.",
                stacklevel=1,
            )

    def state_dict(self) -> dict[str, Any]:
        results = {name: list(each) for name, each in self._results.items()}
        return {"reader": self.reader.state_dict(), "counts": dict(self.counts), "results": results}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reader.load_state_dict(state["reader"])
        self.counts = dict(state["counts"])
        for name, results in self._results.items():
            results.clear()
            results.extend(state["results"][name])
