"""Add a run's code version and its accepted changes to the settings that identify it.

Runs with equal configs are still different methods if the user's code differed between them. The
code is known from the fingerprint in each run's `config.yaml`.
"""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from benchmarl.reporting.sources import REFERENCE, Run
from benchmarl.storage.fingerprint_record import CALLBACK_PREFIX, TASK_PREFIX, Digest, Fingerprint
from benchmarl.storage.run_identity import is_unsaved, to_canonical_json

_DIGEST_LENGTH_IN_LABELS = 8


def add_code_settings(
    runs: Sequence[Run], key: Callable[[Run], Hashable], *, for_task: bool
) -> None:
    """Add digests of the task's code, or of the method's code, to each run's `settings`.

    A run from an older release has no fingerprint. It is pooled with the runs that it otherwise
    equals if those all have one code version, so that a sweep can be extended across releases.
    Otherwise its code is labeled "unknown".

    Args:
        runs: The runs, which are changed in place.
        key: A function that is equal for runs that differ at most in their seed and their code.
        for_task: Whether to add the task's code, or else all the other code.
    """
    prefix = "task.code" if for_task else "code"
    runs_by_key = collections.defaultdict(list)
    for run in runs:
        if run.settings:
            runs_by_key[key(run)].append(run)
    for similar_runs in runs_by_key.values():
        versions, version_by_run = _find_versions(similar_runs, for_task=for_task)
        sweep_folders = {run.path.parent.parent for run in version_by_run}
        for run in similar_runs:
            pieces = version_by_run.get(run, next(iter(versions), Fingerprint())).pieces
            code = {
                f"{prefix}.{name.removeprefix(TASK_PREFIX)}": _short_hash(digest.portable)
                for name, digest in pieces.items()
                if not _is_nested_setting(name, run.settings or {})
            }
            if run not in version_by_run:
                # A run's settings name the classes of all its code except callbacks. Only a run
                # in the same sweep folder is known to have had the same callbacks.
                has_callbacks = any(name.startswith(CALLBACK_PREFIX) for name in pieces)
                is_in_same_sweep = run.path.parent.parent in sweep_folders
                if len(versions) > 1 or (has_callbacks and not is_in_same_sweep):
                    code = {prefix: "unknown"}
                elif code:
                    run.has_assumed_code = True
            run.settings = (run.settings or {}) | code


def _is_nested_setting(piece: str, settings: Mapping[str, Any]) -> bool:
    """Return whether a piece is a field of a nested dataclass, whose value labels show already."""
    values = [value for name, value in settings.items() if f"{name}.".startswith(f"{piece}.")]
    return piece.count(".") > 1 and bool(values) and not any(map(is_unsaved, values))


def _find_versions(
    runs: Sequence[Run], *, for_task: bool
) -> tuple[list[Fingerprint], dict[Run, Fingerprint]]:
    """Return the distinct code versions, and the version of each run that has a fingerprint.

    Two versions are equal if a resume would find no change between them.
    """
    versions: list[Fingerprint] = []
    version_by_run, seed_dependent = {}, _find_seed_dependent_pieces(runs)
    for run in runs:
        fingerprint = Fingerprint() if run.origin == REFERENCE else run.fingerprint
        if fingerprint is None:
            continue
        pieces = {
            name: digest
            for name, digest in fingerprint.pieces.items()
            if name.startswith(TASK_PREFIX) == for_task
        }
        # The digest of this text appears in labels, so the text must not change.
        pieces |= dict.fromkeys(pieces.keys() & seed_dependent, Digest.combine("of the seed"))
        version = Fingerprint(pieces, fingerprint.roots)
        equal = next((other for other in versions if not other.find_changes(version)), None)
        if equal is None:
            versions.append(version)
        version_by_run[run] = version if equal is None else equal
    return versions, version_by_run


def _find_seed_dependent_pieces(runs: Sequence[Run]) -> set[str]:
    """Name the fingerprint pieces that differ only because they contain the seed or run folder."""
    fingerprints = [run.fingerprint for run in runs if run.fingerprint is not None]
    names = set()
    for name in {name for each in fingerprints for name in each.seed_patterns}:
        with_piece = [each for each in fingerprints if name in each.pieces]
        patterns = [set(each.seed_patterns.get(name, ())) for each in with_piece]
        if len({each.pieces[name] for each in with_piece}) > 1 and set.intersection(*patterns):
            names.add(name)
    return names


def add_accepted_changes(run: Run) -> None:
    """Add the changes that were accepted on resuming to the run's `settings`.

    Runs are then pooled only if they had the same changes after the same numbers of frames.
    """
    if run.accepted_changes:
        frames = ",".join(str(frames) for frames, _ in run.accepted_changes)
        digest = _short_hash(to_canonical_json(run.accepted_changes))
        run.settings = (run.settings or {}) | {"changed_at": f"{frames} ({digest})"}


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH_IN_LABELS]
