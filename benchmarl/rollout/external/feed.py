"""Deal the journal's episodes to the playback environments, until they have enough for a batch."""

from __future__ import annotations

import collections
import warnings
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
        max_lag: The number of iterations by which the policy that chose an action may differ from
            the one that is trained on it. None, for off-policy algorithms, uses every step.
        needs_whole_history: Whether the policy has a state, so that an episode is of no use
            without its first steps.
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
        needs_whole_history: bool,
        n_scored: int,
    ):
        self.reader, self.counts = reader, dict.fromkeys(_COUNTS, 0)
        self._playback, self._steps = playback, steps
        self._max_lag, self._needs_whole_history = max_lag, needs_whole_history
        self._results = {
            name: collections.deque[dict[str, Any]](maxlen=n_scored)
            for name in ("finished", "abandoned")
        }
        self._has_warned = self._has_lost_an_end = False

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
            episode = ClientEpisode(self._playback.spec, records)
            self._count(episode, self._deal(episode, iteration, steps_left))
            if min(steps_left) > self._steps:
                return True
        return False

    def _deal(self, episode: ClientEpisode, iteration: int, steps_left: list[int]) -> int:
        """Queue an episode's usable steps, add them to `steps_left`, and return their number.

        What one environment would reach too late goes to the next. Otherwise PPO would never see
        how a long episode ends.
        """
        n_used = first = 0
        while first < len(episode.versions):
            index = steps_left.index(min(steps_left))
            start, stop = self._select_steps(episode, first, iteration, steps_left[index])
            if start == stop:
                if n_used:
                    self._warn_of_lost_end()
                break
            self._playback.add_episode(index, episode.make_rows(start, stop))
            steps_left[index] += stop - start
            n_used, first = n_used + stop - start, stop
        return n_used

    def _warn_of_lost_end(self) -> None:
        if not self._has_lost_an_end:
            self._has_lost_an_end = True
            warnings.warn(
                "The end of an episode was left out with its rewards, because PPO would have "
                "reached it too late. Raise experiment.on_policy_collected_frames_per_batch, or "
                "lower experiment.on_policy_n_envs_per_worker.",
                stacklevel=1,
            )

    def _select_steps(
        self, episode: ClientEpisode, first: int, iteration: int, wait: int
    ) -> tuple[int, int]:
        """Return the next range from `first` on to train on, if it begins in `wait` steps."""
        if self._max_lag is None:
            return first, len(episode.versions)
        if None in episode.versions or not episode.has_log_probs:
            raise JournalError(
                f"{self.reader.path} has actions without their probabilities, such as those of "
                "log_action. PPO cannot learn from them. Use an off-policy algorithm."
            )
        versions = np.array(episode.versions[first:])
        trained_at = iteration + (wait + np.arange(len(versions))) // self._steps
        start = int((abs(trained_at[0] - versions) <= self._max_lag).argmax())
        if first + start and self._needs_whole_history:
            return 0, 0
        is_stale = abs(trained_at[: len(versions) - start] - versions[start:]) > self._max_lag
        return first + start, first + start + int(np.append(is_stale, True).argmax())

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
