"""Read the commit of the user's git repository, and the files that differ from it.

Only local state is read. Remotes, branches and authors are not, since run folders get shared.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from benchmarl.storage.status_files import CONFIG, PLAN, has_keys

# An answer is used again for this long, since a sweep asks once for each of its runs.
_SECONDS_VALID = 5
_TIMEOUT_SECONDS = 20
# The path is the last of this many fields in a line of `git status --porcelain=v2`.
_FIELDS_BY_KIND = {"1": 9, "u": 11}


class GitState(NamedTuple):
    """The state of a repository.

    Attributes:
        root: Its top folder.
        commit: The commit that is checked out, or None before the first one.
        changed: The files that differ from it, by their paths below `root`.
    """

    root: Path
    commit: str | None
    changed: list[str]


def read_git_state(sources: Iterable[Path]) -> GitState | None:
    """Return the state of the user's repository, or None if there is none or git cannot read it.

    The repository is the first that holds one of the run's `sources`, or else the working
    directory. A file counts as changed if git tracks it and it differs, or if it is one of the
    `sources` and git does not track it. The files that runs and sweeps write never count.
    """
    sources = [path.resolve() for path in sources]
    folders = [*(path.parent for path in sources), Path.cwd()]
    root = next(filter(None, map(find_repository, folders)), None)
    # A repository's settings can make git start a program, and a run may come from anyone.
    if root is None or _holds_results(root):
        return None
    inside = tuple(str(path.relative_to(root)) for path in sources if path.is_relative_to(root))
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        # A commit or a checkout changes the time of `.git`.
        stamps = (root / ".git", *(root / name for name in inside))
        version = time.monotonic() // _SECONDS_VALID, *(p.stat().st_mtime_ns for p in stamps)
        return _ask_git(root, inside, version)
    return None


def find_repository(folder: Path) -> Path | None:
    """Return the top folder of the repository that holds `folder`, or None."""
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


@functools.lru_cache(maxsize=16)
def _ask_git(root: Path, sources: tuple[str, ...], version: object) -> GitState:
    """Run git. `version` only serves as the cache's key."""
    flags = "--porcelain=v2", "--branch", "--no-ahead-behind", "--no-renames"
    commit, changed = None, []
    for line in _run_git(root, "status", "-z", "--untracked-files=no", *flags):
        if line.startswith("# branch.oid ") and not line.endswith("(initial)"):
            commit = line.rpartition(" ")[2]
        elif fields := _FIELDS_BY_KIND.get(line[0]):
            changed.append(line.split(" ", fields - 1)[-1])
    holds_results = functools.cache(lambda folder: _holds_results(root / folder))
    changed = [
        n for n in changed if n.endswith(".py") or not any(map(holds_results, Path(n).parents))
    ]
    if sources:
        changed += _run_git(root, "ls-files", "-z", "--others", "--", *sources)
    return GitState(root, commit, sorted(changed))


def _run_git(root: Path, *arguments: str) -> list[str]:
    """Return the NUL-separated output of a git command, which writes nothing and starts nothing."""
    options = "--no-optional-locks", "--literal-pathspecs", "-c", "core.fsmonitor=false"
    result = subprocess.run(
        ["git", *options, *arguments],
        cwd=root,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=_TIMEOUT_SECONDS,
    )
    return list(filter(None, result.stdout.decode(errors="backslashreplace").split("\0")))


def _holds_results(folder: Path) -> bool:
    """Return whether a run or a sweep writes to `folder`. A user's files may have these names."""
    keys = {PLAN: {"runs", "skipped"}, CONFIG: {"format_version", "run_id"}}
    return any((folder / name).exists() and has_keys(folder / name, keys[name]) for name in keys)
