"""Making batches of the episodes that clients have played."""

from __future__ import annotations

import time
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import expand_right

from benchmarl.algorithms import Algorithm
from benchmarl.algorithms.networks import get_input_spec
from benchmarl.data.external.journal import JournalError
from benchmarl.environments.external.playback import PLAYED_ACTION, PLAYED_LOG_PROB, PLAYED_RETURN
from benchmarl.environments.simulator import Simulator
from benchmarl.environments.transforms import LastAction
from benchmarl.environments.vector.buffers import Key
from benchmarl.formatting import log_message
from benchmarl.models.recurrent import carried_key
from benchmarl.policies.construction import RunPolicies
from benchmarl.progress import Progress
from benchmarl.rollout.collector import Collector
from benchmarl.rollout.external.carried_state import can_cut_episodes
from benchmarl.rollout.external.exchange import Exchange
from benchmarl.rollout.external.feed import EpisodeFeed
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs.run_location import RunLocation
from benchmarl.tensordict_utils import FlatTensors

_POLL_SECONDS = 0.02
_PLAYED = (PLAYED_ACTION, PLAYED_LOG_PROB, PLAYED_RETURN)


class JournalCollector(Collector):
    """Collects batches from playback environments, with the actions that the clients took.

    The present policy still runs over the episodes. That gives a batch its hidden states, and all
    other entries that it has in a simulator. A piece of an episode begins with the state that the
    server had there.

    Args:
        simulator: The playback environments.
        policy: The policy that the algorithm built for collection.
        spec: The run's task, configs and seed.
        policies: The run's algorithm and policies.
        progress: The run's counters.
        location: The run's folder.
        **options: The other arguments of `Collector`.

    Attributes:
        feed: Fills the environments from the journal.
        exchange: Keeps the server running, and up to date.
    """

    def __init__(
        self,
        simulator: Simulator,
        policy: TensorDictModuleBase,
        *,
        spec: RunSpec,
        policies: RunPolicies,
        progress: Progress,
        location: RunLocation,
        **options: Any,
    ):
        config, self._progress = spec.config, progress
        self._groups, self._on_policy = list(policies.by_group), spec.on_policy
        super().__init__(simulator, policy, **options)
        playback = simulator.env.base_env.vector_env
        # Of what only the playback has, a batch keeps the carried hidden states, for the models.
        merged: list[Key] = [(group, name) for group in self._groups for name in _PLAYED]
        merged += [carried_key(group, LastAction.name) for group in self._groups]
        self._left_out = {*merged, *(("next", *key) for key in [*merged, *playback.carried])}
        self.exchange = Exchange(spec, policies, location)
        self.feed = EpisodeFeed(
            self.exchange.reader,
            playback,
            steps=self._steps,
            max_lag=config.external.max_policy_lag if spec.on_policy else None,
            can_cut=can_cut_episodes(policies),
            valued_by_state=[g for g in self._groups if _reads_state(policies.algorithm, g)],
            n_scored=config.evaluation_episodes,
        )

    def wait_for_batch(self) -> bool:
        """Read what the journal has for the next batch, and return whether that is enough."""
        progress = self._progress
        self.exchange.update(self._iterations, progress.total_frames, self.policies.assigned)
        is_ready = self.feed.fill(self._iterations)
        self.exchange.report_progress()
        if is_ready:
            return True
        if self.exchange.is_live:
            time.sleep(_POLL_SECONDS)
        elif not progress.total_frames:
            raise JournalError(self._describe_end())
        else:
            self.is_exhausted = True
            log_message(self._describe_end())
        return False

    def collect(self, *, is_counted: bool = True) -> TensorDictBase:
        """Wait until the clients have played enough, and return the next batch."""
        while not self.wait_for_batch():
            if self.is_exhausted:
                raise JournalError(self._describe_end())
        return super().collect(is_counted=is_counted)

    def get_counters(self) -> dict[str, float]:
        return {f"counters/client_{name}": count for name, count in self.feed.counts.items()}

    def _describe_end(self) -> str:
        return (
            f"{self.feed.reader.path} has too few steps for a batch after "
            f"{self._progress.total_frames:,} frames, so training ends there."
        )

    def _act(self, current: TensorDictBase) -> TensorDictBase:
        current = current.copy()
        for group in self._groups:
            # A reset has made the last action zero, and the carried one is zero at other steps.
            if (carried := current.get(carried_key(group, LastAction.name), None)) is not None:
                current[group, LastAction.name] = current[group, LastAction.name] + carried
        step = super()._act(current)
        names = {"action": PLAYED_ACTION} | (
            {"log_prob": PLAYED_LOG_PROB} if self._on_policy else {}
        )
        for group in self._groups:
            # An absent agent keeps the policy's action, which is valid input for any loss.
            for name, played in names.items():
                own = step[group, name]
                acts = expand_right(step[group, "mask"], own.shape)
                step[group, name] = torch.where(acts, step[group, played].to(own.dtype), own)
        return step

    def _assemble_batch(self, chunks: list[FlatTensors]) -> TensorDictBase:
        for chunk in chunks:
            for group in self._groups:
                chunk["next", group, "episode_reward"] = chunk["next", group, PLAYED_RETURN]
        kept = [{k: v for k, v in chunk.items() if k not in self._left_out} for chunk in chunks]
        return super()._assemble_batch(kept)

    def state_dict(self) -> dict[str, Any]:
        self.exchange.sync()
        return {**super().state_dict(), "feed": self.feed.state_dict()}

    def load_state_dict(self, state: dict[str, Any], *, same_environments: bool = True) -> bool:
        if "feed" in state:  # A run may go on from one that was trained in a simulator.
            self.feed.load_state_dict(state["feed"])
        return super().load_state_dict(state, same_environments=same_environments)


def _reads_state(algorithm: Algorithm, group: str) -> bool:
    """Return whether the critic of `group` reads the global state, and not the observations."""
    own = algorithm.of_group(group)
    inputs = get_input_spec(
        own, group, own.critic_model_config, centralised=own.has_centralized_critic
    )
    return group not in inputs
