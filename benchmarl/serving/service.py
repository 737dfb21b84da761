"""The open episodes of a server, and the answer to each request."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import uuid
from typing import Any, NamedTuple

from benchmarl.configuration.server import ServerSettings
from benchmarl.data.external.journal import Record
from benchmarl.models.recurrent import CARRIED
from benchmarl.policies.actor import ACTIVE_MASK
from benchmarl.serving.acting import BatchedPolicy
from benchmarl.serving.batching import Batcher
from benchmarl.serving.encoding import Arrays, TaskEncoding
from benchmarl.serving.messages import (
    EndEpisode,
    EpisodeRequest,
    GetAction,
    LogAction,
    LogReturns,
    Refused,
    StartEpisode,
)

# The seconds between two calls of `PolicyService.tick`.
TICK = 0.05
# An ended episode is remembered for `episode_timeout`, for a retry, unless this many end sooner.
_MAX_ENDED = 10_000


class LastRequest(NamedTuple):
    """What is needed to recognize the retry of a request, and to answer it again."""

    number: int
    digest: str
    answer: dict[str, Any]


@dataclasses.dataclass
class Episode:
    """What a server knows of an episode.

    Attributes:
        last_seen: The service's clock at its last request.
        steps: The number of its steps.
        state: The hidden states and last actions that it carries to its next step.
        acting: The agents that acted in its last step.
        terminated: The agents that are finished.
        last_request: Its last request that was not refused.
        lock: Is held while a request is answered, so that a retry waits for the original.
    """

    last_seen: float
    steps: int = 0
    state: Arrays = dataclasses.field(default_factory=dict)
    acting: list[str] = dataclasses.field(default_factory=list)
    terminated: set[str] = dataclasses.field(default_factory=set)
    last_request: LastRequest | None = None
    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


class PolicyService:
    """Answers the requests of many episodes with one policy.

    Each accepted request becomes a `Record`, and only `_apply` changes episodes, from records. So
    a subclass that keeps the records can rebuild the episodes from them.
    """

    def __init__(self, policy: BatchedPolicy, encoding: TaskEncoding, settings: ServerSettings):
        self._policy, self._encoding, self._settings = policy, encoding, settings
        self._open: dict[str, Episode] = {}
        self._ended: collections.OrderedDict[str, Episode] = collections.OrderedDict()
        self._steps, self._version = Batcher(self._act), 0
        # It counts ticks, so that no episode times out because the server itself was held up.
        self._clock = 0.0

    def describe(self) -> dict[str, Any]:
        """Return the spaces and the limits."""
        names = ("episode_timeout", "max_open_episodes", "max_request_bytes")
        limits = {name: getattr(self._settings, name) for name in names}
        return self._encoding.describe() | {"training": False, "limits": limits}

    async def start(self, request: StartEpisode) -> dict[str, Any]:
        """Open an episode."""
        name = request.episode or uuid.uuid4().hex
        if (episode := self._open.get(name) or self._ended.get(name)) is None:
            self._admit(request)
            if len(self._open) >= (limit := self._settings.max_open_episodes):
                raise Refused(429, f"{limit} episodes are open, which is the limit. End one first.")
            self._accept(Record("start", name))
        elif episode.last_request is not None or name in self._ended:
            raise Refused(409, f"The id {name} belongs to another episode. Choose a new one.")
        await self._wait_until_stored()
        return {"episode": name}

    async def answer(self, name: str, request: EpisodeRequest, digest: str) -> dict[str, Any]:
        """Answer a request within an episode. `digest` identifies its content."""
        if (episode := self._open.get(name) or self._ended.get(name)) is None:
            raise self._make_not_open_error()
        async with episode.lock:
            if (last := episode.last_request) and (request.request, digest) == last[:2]:
                return last.answer
            if self._open.get(name) is not episode:
                raise self._make_not_open_error()
            episode.last_seen = self._clock
            if last and request.request <= last.number:
                raise Refused(
                    409,
                    f"This episode has had request {last.number}. Give a new request a larger "
                    "number, and send a retry unchanged.",
                )
            self._admit(request)
            kind, fields, arrays = await self._read(episode, request)
            fields |= {"request": request.request, "digest": digest}
            self._accept(Record(kind, name, fields, arrays))
            await self._wait_until_stored()
            assert episode.last_request is not None
            return episode.last_request.answer

    def tick(self) -> None:
        """End the episodes that have timed out, and forget those that ended long ago."""
        self._clock += TICK
        deadline = self._clock - self._settings.episode_timeout
        for name, episode in list(self._open.items()):
            if episode.last_seen < deadline and not episode.lock.locked():
                self._accept(Record("end", name, {"reason": "abandoned", "steps": episode.steps}))
        while self._ended and next(iter(self._ended.values())).last_seen < deadline:
            self._ended.popitem(last=False)

    def _admit(self, request: StartEpisode | EpisodeRequest) -> None:
        """Raise `Refused` if this kind of request cannot be taken now."""

    def _check_step(self, episode: Episode, observed: Arrays) -> None:
        """Raise `Refused` if the episode cannot have this step."""
        acting = self._encoding.list_agents(observed, ACTIVE_MASK)
        if not acting:
            raise Refused(422, "No agent has both an observation and a legal action.")
        for agent in episode.terminated.intersection(acting):
            raise Refused(422, f"{agent} has terminated. Leave out its observation.")

    def _accept(self, record: Record) -> None:
        self._apply(record)

    async def _wait_until_stored(self) -> None:
        """Return when all accepted records may be acknowledged."""

    def _act(self, steps: list[Arrays]) -> list[tuple[Arrays, int] | Exception]:
        results = self._policy.act(steps)
        return [(each, self._version) if isinstance(each, dict) else each for each in results]

    async def _read(
        self, episode: Episode, request: EpisodeRequest
    ) -> tuple[str, dict[str, Any], Arrays]:
        """Check a request, and return the kind, fields and arrays of its record."""
        if isinstance(request, LogReturns):
            if not episode.steps:
                raise Refused(409, "Rewards belong to the last step, and this episode has none.")
            return "returns", {}, self._encoding.read_returns(request)
        if isinstance(request, EndEpisode):
            reason = "truncated" if request.truncated else "terminated"
            return (
                "end",
                {"reason": reason, "steps": episode.steps},
                self._read_end(episode, request),
            )
        assert isinstance(request, GetAction)
        arrays = self._encoding.read_observations(request)
        self._check_step(episode, arrays)
        if is_logged := isinstance(request, LogAction):
            arrays |= self._encoding.read_actions(request.actions, arrays)
        outputs, version = await self._steps.submit(arrays | episode.state)
        return "step", {"version": None if is_logged else version}, arrays | outputs

    def _read_end(self, episode: Episode, request: EndEpisode) -> Arrays:
        observations = {
            agent: value
            for agent, value in request.observations.items()
            if agent not in episode.terminated  # Simulators give them one more observation.
        }
        request = request.model_copy(update={"observations": observations})
        return self._encoding.read_observations(request)

    def _apply(self, record: Record) -> None:
        """Change an episode as a record says."""
        kind, name, fields, arrays = record
        if kind == "start":
            self._ended.pop(name, None)
            self._open[name] = Episode(self._clock)
            return
        answer: dict[str, Any] = {}
        if kind == "end":
            episode = self._ended[name] = self._open.pop(name, Episode(self._clock))
            episode.last_seen, episode.state, episode.last_request = self._clock, {}, None
            if len(self._ended) > _MAX_ENDED:
                self._ended.popitem(last=False)
        elif name not in self._open:  # A recovery has begun after this episode's start.
            return
        elif kind == "returns":
            episode = self._open[name]
            episode.terminated.update(self._encoding.list_agents(arrays, "terminated"))
        else:
            episode = self._open[name]
            episode.steps += 1
            episode.acting = self._encoding.list_agents(arrays, ACTIVE_MASK)
            episode.state |= {key: array for key, array in arrays.items() if CARRIED in key[1:2]}
            if fields["version"] is not None:
                answer = {"actions": self._encoding.write_actions(arrays)}
        if "request" in fields:
            episode.last_request = LastRequest(fields["request"], fields["digest"], answer)

    def _make_not_open_error(self) -> Refused:
        return Refused(
            404,
            "This episode is not open. It was never started, has ended, or has timed out after "
            f"{self._settings.episode_timeout:g} s without a request. Start a new one.",
        )
