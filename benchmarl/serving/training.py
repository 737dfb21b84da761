"""The server of a run that trains on its clients' episodes.

The run starts `python -m benchmarl.serving.training FOLDER`, and writes the settings to its
standard input as a line of JSON. The server ends when that input does, so it never outlives the
run. The two share only files in the folder: the server writes the journal, and the run writes its
newest policy and how far it has read.
"""

from __future__ import annotations

import collections
import dataclasses
import gc
import importlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any, cast

import torch

from benchmarl.configuration.server import ADDRESS_FILE, TOKEN_FILE, ServerSettings
from benchmarl.data.external.journal import JOURNAL, JournalWriter, Record
from benchmarl.data.external.progress import read_progress
from benchmarl.environments.external.task import ExternalClass
from benchmarl.errors import BenchmarlError
from benchmarl.policies.actor import ACTIVE_MASK
from benchmarl.policies.policy_state import reaches_user_code
from benchmarl.policies.specs import TaskSpecs
from benchmarl.rng import derive_seed
from benchmarl.saved_runs.published import POLICY, Published, read_published
from benchmarl.serving.acting import BatchedPolicy
from benchmarl.serving.batching import Batcher
from benchmarl.serving.encoding import Arrays, TaskEncoding
from benchmarl.serving.messages import (
    EndEpisode,
    EpisodeRequest,
    GetAction,
    LogAction,
    Refused,
    StartEpisode,
)
from benchmarl.serving.server import Server
from benchmarl.serving.service import Episode, PolicyService
from benchmarl.storage.atomic_write import write_text

# It has the offset in the journal from which the next server can rebuild this one's episodes.
RECOVERY = "recovery.json"
_RECOVERY_INTERVAL = 5.0
_RETRY_AFTER = 0.1


@dataclasses.dataclass(frozen=True)
class TrainingSettings(ServerSettings):
    """The settings that a run gives to its server.

    Attributes:
        max_backlog: Clients wait while the ended episodes that are unread have more steps.
        on_policy: Whether training needs log-probabilities, and so takes no logged actions.
        agents_may_wait: Whether an agent may skip a step, which n-step replay cannot learn from.
        seed: The seed of exploration.
        imports: The modules that define the user's classes.
    """

    max_backlog: int = 4000
    on_policy: bool = False
    agents_may_wait: bool = True
    seed: int = 0
    imports: list[str] = dataclasses.field(default_factory=list)


class TrainingService(PolicyService):
    """Explores with a run's newest policy, and acknowledges a request once the journal has it.

    Args:
        folder: The folder that is shared with the run. It must hold a published policy.
        settings: The run's settings.
    """

    _settings: TrainingSettings

    def __init__(self, folder: Path, settings: TrainingSettings):
        self._folder, self._settings = folder, settings
        self._policy_stamp = self._read_policy_stamp()
        published = read_published(folder)
        self._specs = TaskSpecs.deserialize(published.run.specs)
        self._groups = published.run.groups
        state = None
        if self._specs.state_spec is not None:  # Only the spaces file has its bounds.
            state = cast(ExternalClass, published.run.build_task()).make_spec().state
        encoding = TaskEncoding(self._specs, self._groups, for_training=True, state=state)
        super().__init__(self._build_policy(published), encoding, settings)
        self._version = published.version

        # The end offset and the steps of each ended episode that training has not read.
        self._unread: collections.deque[tuple[int, int]] = collections.deque()
        self._backlog, self._read_position = 0, read_progress(folder)
        # The offset of the earliest record that is needed to rebuild each remembered episode.
        self._first_offsets: dict[str, int] = {}
        self._end = self._committed = min(self._read_position, self._read_recovery_offset())
        self._journal = JournalWriter(folder / JOURNAL, self._end, self._follow)
        self._commits, self._committed = Batcher(self._commit), self._end
        self._next_recovery_note = _RECOVERY_INTERVAL
        # With the same seed, a restarted server would repeat its predecessor's exploration.
        torch.manual_seed(derive_seed(settings.seed, "served exploration", str(self._end)))

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        description["limits"]["max_steps"] = self._specs.max_steps
        return description | {
            "training": True,
            "takes_logged_actions": not self._settings.on_policy,
        }

    def tick(self) -> None:
        """Take over the run's newest policy and progress, and journal the timeouts."""
        self._read_position = read_progress(self._folder)
        if (stamp := self._read_policy_stamp()) != self._policy_stamp:
            self._policy_stamp = stamp
            self._update_policy(read_published(self._folder))
        while self._unread and self._unread[0][0] <= self._read_position:
            self._backlog -= self._unread.popleft()[1]
        if not self._is_behind():  # Clients that have to wait have not abandoned their episodes.
            super().tick()
        self._commit([])
        if self._clock >= self._next_recovery_note:
            self._next_recovery_note = self._clock + _RECOVERY_INTERVAL
            self._write_recovery_offset()

    def close(self) -> None:
        """Release the journal."""
        self._journal.close()

    def _is_behind(self) -> bool:
        return self._backlog > self._settings.max_backlog

    def _admit(self, request: StartEpisode | EpisodeRequest) -> None:
        if isinstance(request, LogAction) and self._settings.on_policy:
            raise Refused(
                422,
                "This run's algorithm is on-policy, so it cannot learn from logged actions. Use "
                "get_action, or train an off-policy algorithm such as iql or masac.",
            )
        if isinstance(request, StartEpisode | GetAction) and self._is_behind():
            raise Refused(429, "Training is behind. Send the request again later.", _RETRY_AFTER)

    def _check_step(self, episode: Episode, observed: Arrays) -> None:
        super()._check_step(episode, observed)
        if episode.steps >= self._specs.max_steps:
            raise Refused(
                409,
                f"This episode has {episode.steps} steps, which is the task's max_steps. End it as "
                "truncated.",
            )
        for group in self._groups:
            if (
                group not in self._specs.intermittent_groups
                and (group, ACTIVE_MASK) not in observed
            ):
                raise Refused(422, f"{group} has no observations, but it acts in every step.")
        self._check_waits(episode, observed)

    def _check_waits(self, episode: Episode, observed: Arrays) -> None:
        """Refuse what would otherwise stay in the journal, and end the run at each resume."""
        if self._settings.agents_may_wait:
            return
        if acting := self._encoding.list_agents(observed, ACTIVE_MASK):
            for agent in sorted({*episode.acting} - {*acting} - episode.terminated):
                raise Refused(
                    422,
                    f"{agent} has not terminated, so it needs an observation and a legal action. "
                    "Agents can wait for their turn only in a run with algorithm.n_step=1.",
                )

    def _read_end(self, episode: Episode, request: EndEpisode) -> Arrays:
        agents = (agent for group in self._groups for agent in self._specs.group_map[group])
        is_cut_off = (
            request.truncated and episode.steps and not episode.terminated.issuperset(agents)
        )
        if is_cut_off and not request.observations:
            raise Refused(
                422, "A truncated episode needs its final observations to bootstrap from."
            )
        observed = super()._read_end(episode, request)
        if is_cut_off:
            self._check_waits(episode, observed)
        return observed

    def _accept(self, record: Record) -> None:
        self._follow(record, self._journal.append(record))

    def _follow(self, record: Record, end: int) -> None:
        """Apply a record that has just been appended, or that an earlier server has left."""
        self._apply(record)
        if record.kind in ("start", "end"):
            self._first_offsets[record.episode] = self._end
        if record.kind == "end" and end > self._read_position:
            self._unread.append((end, record.fields["steps"]))
            self._backlog += record.fields["steps"]
        self._end = end

    async def _wait_until_stored(self) -> None:
        await self._commits.submit(None)

    def _commit(self, waiting: list[None]) -> list[None]:
        try:
            self._committed = self._journal.commit()
        except OSError as error:
            # The episodes in memory are now ahead of the disk, so nothing more may be answered.
            print(f"Error: the journal cannot be written: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        return waiting

    def _read_recovery_offset(self) -> int:
        try:
            return json.loads((self._folder / RECOVERY).read_bytes())["offset"]
        except FileNotFoundError:
            return 0

    def _write_recovery_offset(self) -> None:
        self._first_offsets = {
            name: self._first_offsets[name] for name in (*self._open, *self._ended)
        }
        offset = min([self._committed, *self._first_offsets.values()])
        write_text(self._folder / RECOVERY, json.dumps({"offset": offset}))

    def _read_policy_stamp(self) -> tuple[int, int]:
        status = (self._folder / POLICY).stat()
        return status.st_ino, status.st_mtime_ns

    def _build_policy(self, published: Published) -> BatchedPolicy:
        loaded = published.run.load()
        self._network = loaded.policies.joint
        # Training may change any Python value of a user's model. Each version is then built anew,
        # which is too often to trace it.
        self._is_rebuilt = reaches_user_code(self._network)
        actors = {group: loaded.build_actor(group) for group in self._groups}
        for actor in actors.values():
            actor.returns_log_prob = self._settings.on_policy and actor.has_log_prob()
        return BatchedPolicy(actors, deterministic=False, traced=not self._is_rebuilt)

    def _update_policy(self, published: Published) -> None:
        if self._is_rebuilt:
            self._policy = self._build_policy(published)
        else:
            self._network.load_state_dict(published.run.weights)
        self._version = published.version


def main() -> None:
    """Serve the folder that the command line names, until standard input ends."""
    folder, settings = Path(sys.argv[1]), TrainingSettings(**json.loads(sys.stdin.readline()))
    for module in settings.imports:
        importlib.import_module(module)
    service = TrainingService(folder, settings)
    server = Server(service, settings, Path(TOKEN_FILE))

    def stop_at_end_of_input() -> None:
        while os.read(sys.stdin.fileno(), 1024):  # A buffered read would hold a lock at exit.
            pass
        server.stop()

    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    address = {"url": server.url, "pid": os.getpid(), "token_source": server.token_source}
    write_text(folder / ADDRESS_FILE, json.dumps(address))
    gc.freeze()  # Scanning torch's objects would hold up all clients for a moment.
    server.run()
    service.close()


if __name__ == "__main__":
    try:
        main()
    except (BenchmarlError, OSError) as error:
        sys.exit(f"Error: {error}")
