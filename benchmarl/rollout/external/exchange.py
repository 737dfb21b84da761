"""The trainer's side of the folder that it shares with the server."""

from __future__ import annotations

import dataclasses
import functools
import shutil
import sys
from pathlib import Path

from torch import nn

from benchmarl.configuration.server import ServerSettings
from benchmarl.data.external.journal import JOURNAL, JournalError
from benchmarl.data.external.progress import write_progress
from benchmarl.data.external.reader import JournalReader
from benchmarl.errors import ConfigError
from benchmarl.formatting import log_message
from benchmarl.policies.construction import RunPolicies
from benchmarl.policies.policy_state import capture_values, reaches_user_code
from benchmarl.rollout.external.origin import Origin
from benchmarl.rollout.external.server_process import ServerProcess
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import config_io
from benchmarl.saved_runs.loading import SavedRun
from benchmarl.saved_runs.published import Published, publish
from benchmarl.saved_runs.run_location import RunLocation
from benchmarl.storage.atomic_write import atomic_replace, sync
from benchmarl.storage.outputs import make_superseded_folder
from benchmarl.storage.run_folder import EXTERNAL


class Exchange:
    """Finds the run's journal and, unless that is another run's, keeps a server writing to it.

    Nothing is written or started before `update`, so a run can be opened without training.

    Attributes:
        reader: Reads the journal.
        is_live: Whether there is a server, so that the journal may still grow.
        is_own_journal: Whether this run's policies have played the journal's episodes.
    """

    def __init__(self, spec: RunSpec, policies: RunPolicies, location: RunLocation):
        self._spec, self._policies, self._location = spec, policies, location
        self._folder = location.folder.path / EXTERNAL
        self._configs = config_io.serialize_configs(spec)
        self._origin = Origin.of_run(self._configs)
        given = spec.config.external.journal
        self.is_live = self.is_own_journal = given is None
        self.reader = JournalReader(self._folder / JOURNAL if given is None else _find(given))
        self._server: ServerProcess | None = None
        if self.is_live:
            self._server = ServerProcess(self._folder, self._make_settings())
        else:
            self._check_given_journal()
        self._specs = policies.inputs.specs.serialize()
        self._is_prepared = False
        self._version: int | None = None
        self._reported_position: int | None = None

    def update(self, version: int, frames: int, policy: nn.Module) -> None:
        """Give the server the present policy and cursor, and see that it runs."""
        if self._server is None:
            return
        if not self._is_prepared:
            self._prepare_journal()
            self._is_prepared = True
        if version != self._version:
            self._publish(version, frames, policy)
        self.report_progress()
        self._server.keep_running()

    def report_progress(self) -> None:
        """Tell the server how far the journal has been read."""
        if self.is_live and self._reported_position != self.reader.position:
            self._reported_position = self.reader.position
            write_progress(self._folder, self.reader.position)

    def sync(self) -> None:
        """Make all that has been read durable, so that no checkpoint is ahead of the journal."""
        if self._is_prepared:
            sync(self.reader.path)

    def close(self) -> None:
        """Stop the server."""
        if self._server is not None:
            self._server.stop()

    def _publish(self, version: int, frames: int, policy: nn.Module) -> None:
        joint, groups = self._policies.joint, list(self._policies.by_group)
        if policy is not joint:
            raise ConfigError(
                "The policy was replaced, but the server can only act with the algorithm's own. "
                "Choose such actions in the client, and report them with log_action."
            )
        # The server builds the package's own models as they are here. A user's may have changed.
        values = capture_values(joint) if self._has_user_code else None
        path = str(self._location.folder.checkpoint_path(frames))
        weights = joint.state_dict()
        run = SavedRun(path, frames, self._configs, self._specs, groups, weights, values=values)
        publish(self._folder, Published(version, run))
        self._version = version

    @functools.cached_property
    def _has_user_code(self) -> bool:
        return reaches_user_code(self._policies.joint)

    def _prepare_journal(self) -> None:
        """Create the journal, take over that of the run that this one branches from, or keep it."""
        path, source = self.reader.path, self._location.path
        if path.exists() and source is None and Origin.read(path) not in (None, self._origin):
            aside = make_superseded_folder(self._location.folder.path) / EXTERNAL
            self._folder.rename(aside)
            log_message(f"The folder held the journal of another run. It is kept in {aside}.")
        if source is not None and self.reader.position and not path.exists():
            earlier = source.parent.parent / EXTERNAL / JOURNAL
            if earlier.is_file():
                with earlier.open("rb") as original, atomic_replace(path) as copy:
                    shutil.copyfileobj(original, copy)
                    if self._location.is_fork:  # The later episodes are not of its policies.
                        copy.truncate(self.reader.position)
        self.reader.check_restored()
        if not path.exists():
            self._origin.create_journal(path)
        self._check_spaces()

    def _check_spaces(self) -> Origin | None:
        origin = Origin.read(self.reader.path)
        if origin is not None and origin.spaces != self._origin.spaces:
            raise JournalError(
                f"{self.reader.path} was written with other task.spaces or task.flatten. Use those "
                "of its run, which are in that run's config.yaml."
            )
        return origin

    def _check_given_journal(self) -> None:
        origin = self._check_spaces()
        self.is_own_journal = origin == self._origin
        if self._spec.on_policy and origin is not None and not self.is_own_journal:
            raise ConfigError(
                f"PPO learns from the actions of its own recent policies, but {self.reader.path} "
                "comes from a run with another seed or other settings. Use that run's, or an "
                "off-policy algorithm."
            )

    def _make_settings(self) -> dict[str, object]:
        config, on_policy = self._spec.config, self._spec.on_policy
        # A checkpoint's plain dict may look like a class, and name a module that was never loaded.
        modules = sys.modules.keys() & config_io.list_class_modules(self._configs)
        algorithms = map(self._policies.algorithm.of_group, self._policies.by_group)
        sums_rewards = not on_policy and any(getattr(a, "n_step", 1) > 1 for a in algorithms)
        if "__main__" in modules:
            raise ConfigError(
                "The server runs in a process of its own, and cannot import a class that is "
                "defined in your script. Move your algorithm or model to a module."
            )
        names = (field.name for field in dataclasses.fields(ServerSettings))
        return {
            **{name: getattr(config.external, name) for name in names},
            "max_backlog": config.external.max_backlog or config.frames_per_batch(on_policy),
            "on_policy": on_policy,
            "agents_may_wait": not sums_rewards,
            "seed": self._spec.seed,
            "imports": sorted(modules),
        }


def _find(given: str) -> Path:
    """Return the journal at a path, which may also be that of its run."""
    for path in (Path(given), Path(given, JOURNAL), Path(given, EXTERNAL, JOURNAL)):
        if path.is_file():
            return path
    raise ConfigError(
        f"experiment.external.journal is {given}, which is neither a journal nor the folder of a "
        "run that has one."
    )
