"""Find the folder that a run writes to, and the checkpoint that it starts from."""

from __future__ import annotations

import dataclasses
import datetime
import shutil
import uuid
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig

from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import is_folder_name
from benchmarl.errors import CheckpointError, ConfigError, RecordError
from benchmarl.formatting import log_message
from benchmarl.storage.atomic_write import write_text
from benchmarl.storage.checkpoint import OWN_SECTION
from benchmarl.storage.migrations import FORMAT_VERSION
from benchmarl.storage.outputs import SUPERSEDED, make_superseded_folder
from benchmarl.storage.run_folder import EXTERNAL, RunFolder, open_checkpoint
from benchmarl.storage.status_files import (
    ACCEPTED,
    CONFIG,
    CURVE,
    CURVE_SIGNATURE,
    DIAGNOSTICS,
    read_record,
    sign_page,
)

_END_OF_PNG = b"IEND\xaeB`\x82"
_CONFIG_KEYS = {
    *("format_version", "name", "run_id", "seed", "task", "algorithm", "model", "critic_model"),
    *("experiment", "fingerprint", "fingerprint_details", ACCEPTED),
}


@dataclasses.dataclass
class RunLocation:
    """Where a run writes its files, and where it came from.

    A restored run usually continues in the folder of its checkpoint. A *branch* is the same run
    continued in another folder, which leaves the original untouched. A *fork* is a branch that
    counts as a new run, because its task or its method has changed.

    Attributes:
        name: The run's name.
        folder: The folder that it writes to.
        run_id: A random id, which a resumed run and a branch keep, and a fork does not.
        path: The checkpoint that it starts from, if any.
        earlier_logs: The folder with the logs up to that checkpoint.
        by_name: Whether it is resumed only because `run_name` names a folder with checkpoints.
        is_branch: Whether it is a branch or a fork.
        is_fork: Whether it is a fork.
        changes: What differs from the checkpoint's run other than settings, such as "task.code".
        evaluated_in: The source's folder, for a fork that only adds callbacks and so may be meant
            just to evaluate the checkpoint.
    """

    name: str
    folder: RunFolder
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    path: Path | None = None
    earlier_logs: Path | None = None
    by_name: bool = False
    is_branch: bool = False
    is_fork: bool = False
    changes: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    evaluated_in: Path | None = None

    def find_evaluations(self) -> Path:
        """Return the folder for evaluations that are made outside training."""
        has_trained = (self.folder.path / CONFIG).exists()
        home = self.folder.path if has_trained else self.evaluated_in or self.folder.path
        return home / "evaluations"

    def prepare_folder(self, frames: int, settings: dict[str, Any]) -> None:
        """Lock the folder, and prepare it for this run to continue from `frames`.

        Later checkpoints, and the results of any other run, are kept in a `superseded_*` folder.
        `settings` are written to `config.yaml`.
        """
        self.folder.claim()
        root = self.folder.path
        is_taken = self.holds_another_run()
        later = [
            path
            for saved_at, path in self.folder.checkpoints().items()
            if saved_at > frames or is_taken
        ]
        if later or is_taken:
            # If later checkpoints stayed in place, the next resume would start from them.
            aside = make_superseded_folder(root)
            left_out = shutil.ignore_patterns(
                "checkpoints", EXTERNAL, f"{SUPERSEDED}*", "buffer_*", "wandb", ".*"
            )
            shutil.copytree(root, aside, ignore=left_out, dirs_exist_ok=True)
            (aside / "checkpoints").mkdir()
            for path in later:
                path.rename(aside / "checkpoints" / path.name)
            log_message(
                f"The folder held results from after frame {frames:,}, or from another run. "
                f"They are kept in {aside}."
            )
        else:
            self.keep_users_files(CONFIG, CURVE, DIAGNOSTICS)
        for name in (CURVE, DIAGNOSTICS):
            (root / name).unlink(missing_ok=True)
        header = {"format_version": FORMAT_VERSION, "name": self.name, "run_id": self.run_id}
        text = yaml.safe_dump({**header, **settings}, sort_keys=False, allow_unicode=True)
        write_text(root / CONFIG, text)

    def keep_users_files(self, *names: str) -> None:
        """Copy those of the named files that the user has edited to a `superseded_*` folder."""
        paths = [self.folder.path / name for name in names]
        if edited := [path for path in paths if path.is_file() and not _is_as_written(path)]:
            aside = make_superseded_folder(self.folder.path)
            for path in edited:
                shutil.copy2(path, aside)
            log_message(
                f"In case you have edited {' and '.join(path.name for path in edited)}, a copy is "
                f"kept in {aside}."
            )

    def fork(self, config: ExperimentConfig, stem: str) -> RunLocation:
        """Return the location of a new run that starts from the same checkpoint."""
        if config.run_name is not None and self.is_branch:
            folder = self.folder
        else:
            parent = (
                _get_output_folder()
                if config.save_folder is None
                else resolve_path(config.save_folder)
            )
            source = self.earlier_logs.parent if self.earlier_logs else self.folder.path
            parent = source.parent if parent.is_relative_to(source) else parent
            folder = RunFolder(parent / _make_name(stem))
        return RunLocation(folder.path.name, folder, path=self.path, is_branch=True, is_fork=True)

    def check_folder(self, config: ExperimentConfig) -> None:
        """Raise `ConfigError` if the folder has other contents, unless `run_name` chose it."""
        is_other = self.holds_another_run()
        if config.run_name is None and (is_other or not self.folder.is_free_or_a_run()):
            is_run = self.folder.is_free_or_a_run()
            raise ConfigError(
                f"{self.path} would continue in {self.folder.path}, which holds "
                f"{'another run' if is_run else 'other files'}. "
                "Set experiment.save_folder to another folder."
            )

    def holds_another_run(self) -> bool:
        """Return whether the folder's `config.yaml` belongs to a run with another id."""
        record = self.folder.path / CONFIG
        return record.exists() and self.run_id.encode() not in record.read_bytes()

    def is_concluded(self, frames: int) -> bool:
        """Return whether the folder holds a run that has ended, or has gone beyond `frames`."""
        has_later = max(self.folder.checkpoints(), default=0) > frames
        return has_later or (self.folder.path / CURVE).exists()


def find_run_location(
    config: ExperimentConfig, stem: str, *, resumes_by_name: bool = True
) -> tuple[RunLocation, dict[str, Any] | None]:
    """Work out where a run writes, and read the checkpoint that it starts from. Write nothing.

    Args:
        config: The settings, of which `run_name`, `save_folder` and `restore_file` are used.
        stem: The beginning of the name of a new run that has no `run_name`.
        resumes_by_name: Whether to resume from the checkpoints in the folder `run_name`.

    Returns:
        The location, and the contents of the checkpoint, or None if there is none.
    """
    parent = None if config.save_folder is None else resolve_path(config.save_folder)
    source = None if config.restore_file is None else resolve_path(config.restore_file)
    named, by_name = None, False
    if config.run_name is not None:
        # Hydra's output folder is new for every command, so a named run cannot live there.
        named = RunFolder((parent or _get_launch_folder()) / config.run_name)
        is_source = source is not None and source.is_relative_to(named.path)
        has_run = named.checkpoints() and not named.holds_users_records()
        if has_run and resumes_by_name and not is_source:
            if source is not None:
                log_message(f"{named.path} has checkpoints, so it is resumed instead of {source}.")
            source, by_name = named.path, True
        elif not (has_run or named.is_free_or_a_run()):
            raise ConfigError(
                f"experiment.run_name is {config.run_name!r}, but {named.path} holds other "
                "files. Choose another name, or another experiment.save_folder."
            )
    path, checkpoint = (None, None) if source is None else open_checkpoint(source, log_message)
    # A run that starts from nothing, or from an upstream BenchMARL checkpoint, gets a new folder.
    if path is None or checkpoint is None or OWN_SECTION not in checkpoint:
        if by_name:
            raise ConfigError(
                f"experiment.run_name points to {source}, which upstream BenchMARL wrote and "
                "which cannot be resumed in place. Choose another name, and set "
                "experiment.restore_file to that run."
            )
        folder = named or RunFolder((parent or _get_output_folder()) / _make_name(stem))
        return RunLocation(folder.path.name, folder, path=path), checkpoint

    name, run_id = checkpoint[OWN_SECTION]["name"], checkpoint[OWN_SECTION]["id"]
    if not is_folder_name(name):
        raise CheckpointError(f"{path} names its run {name!r}, which is not a valid folder name.")
    # A project of the user's may have a folder called checkpoints too.
    is_in_run_folder = path.parent.name == "checkpoints" and (
        by_name or RunFolder(path.parents[1]).is_free_or_a_run()
    )
    home = path.parents[1] if is_in_run_folder else path.parent / name
    location = RunLocation(name, RunFolder(home), run_id, path, home / name, by_name)
    if named is not None and named.path != home:
        location.name, location.folder = named.path.name, named
    elif named is None and parent is not None and parent != home.parent:
        location.folder = RunFolder(parent / name)
    location.is_branch = location.folder.path != home
    return location, checkpoint


def _is_as_written(path: Path) -> bool:
    """Return whether a learning curve, a page or a `config.yaml` is as this package wrote it.

    The first two must have their signatures. A config must have only known keys, in the original
    layout. Any other file is taken to be edited.
    """
    content = path.read_bytes()
    if path.name == DIAGNOSTICS:
        text = content.decode(errors="replace")
        return text == sign_page(text.rpartition("\n")[0])
    if path.name == CURVE:
        return CURVE_SIGNATURE.encode() in content and content.endswith(_END_OF_PNG)
    if path.name != CONFIG:
        return False
    try:
        record = read_record(path)
    except RecordError:
        return False
    dumpers = yaml.SafeDumper, yaml.CSafeDumper
    texts = (yaml.dump(record, Dumper=d, sort_keys=False, allow_unicode=True) for d in dumpers)
    return record.keys() <= _CONFIG_KEYS and content in map(str.encode, texts)


def _make_name(stem: str) -> str:
    now = datetime.datetime.now().strftime("%y_%m_%d-%H_%M_%S")
    return f"{stem}__{uuid.uuid4().hex[:8]}_{now}"


def resolve_path(path: str) -> Path:
    """Resolve `path` against the folder in which the command was started, even under Hydra."""
    return (_get_launch_folder() / Path(path).expanduser()).resolve()


def _get_launch_folder() -> Path:
    return Path(HydraConfig.get().runtime.cwd if HydraConfig.initialized() else ".").resolve()


def _get_output_folder() -> Path:
    """Return Hydra's output folder, or the working directory if Hydra is not in use."""
    folder = HydraConfig.get().runtime.output_dir if HydraConfig.initialized() else "."
    return Path(folder).resolve()
