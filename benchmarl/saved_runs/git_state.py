"""Read the commit of the user's git repository, and the files that differ from it.

Only local state is read. Remotes, branches and authors are not, since run folders get shared.

A project may come from anyone, with its `.git` folder, whose settings can name programs: filters,
hooks, a file monitor, or a command that fetches missing objects. Git is kept from starting any.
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
_NO_PROGRAMS = ("core.fsmonitor=", f"core.hooksPath={os.devnull}")
# With no protocol allowed, a git that is too old for the first variable cannot fetch either.
_NO_FETCHING = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}
_SUBMODULE_MODE = "160000"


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
    # A repository that came with a run is not that of the user's code.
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
    # Git would look into a submodule with the filters of that repository.
    scope = "--untracked-files=no", "--ignore-submodules=dirty"
    run_git = functools.partial(_run_git, root, settings=_switch_off_filters(root))
    commit, changed = None, []
    for line in run_git("status", "-z", *scope, *flags):
        if line.startswith("# branch.oid ") and not line.endswith("(initial)"):
            commit = line.rpartition(" ")[2]
        elif fields := _FIELDS_BY_KIND.get(line[0]):
            changed.append(line.split(" ", fields - 1)[-1])
    holds_results = functools.cache(lambda folder: _holds_results(root / folder))
    changed = [
        n for n in changed if n.endswith(".py") or not any(map(holds_results, Path(n).parents))
    ]
    if sources:
        changed += run_git("ls-files", "-z", "--others", "--", *sources)
    for line in run_git("ls-files", "-z", "--stage") if (root / ".gitmodules").exists() else ():
        if line.startswith(_SUBMODULE_MODE):
            folder = root / (name := line.partition("\t")[2])
            is_checked_out = root in folder.resolve().parents and (folder / ".git").exists()
            if is_checked_out and _ask_git(folder.resolve(), (), version).changed:
                changed.append(name)
    # YAML cannot hold stray bytes.
    names = {os.fsencode(name).decode(errors="backslashreplace") for name in changed}
    return GitState(root, commit, sorted(names))


def _switch_off_filters(root: Path) -> list[str]:
    """Return the settings that leave each filter without a command.

    The user's own filters are included, since one such as Git LFS obeys the repository's settings.
    """
    names = _run_git(root, "config", "-z", "--list", "--name-only")
    filters = [name for name in names if name.startswith("filter.")]
    if any("=" in name for name in filters):
        raise subprocess.SubprocessError("A filter with = in its name cannot be switched off.")
    return [f"{name}=" for name in filters]


def _run_git(root: Path, *arguments: str, settings: Iterable[str] = ()) -> list[str]:
    """Return the NUL-separated output of a git command, which writes nothing."""
    options = [word for setting in (*_NO_PROGRAMS, *settings) for word in ("-c", setting)]
    # GIT_CONFIG would make `git config` list other settings than those that `git status` obeys.
    environment = {name: value for name, value in os.environ.items() if name != "GIT_CONFIG"}
    result = subprocess.run(
        ["git", "--no-optional-locks", "--literal-pathspecs", *options, *arguments],
        cwd=root,
        env=environment | _NO_FETCHING,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=_TIMEOUT_SECONDS,
    )
    return list(filter(None, os.fsdecode(result.stdout).split("\0")))


def _holds_results(folder: Path) -> bool:
    """Return whether a run or a sweep writes to `folder`. A user's files may have these names."""
    keys = {PLAN: {"runs", "skipped"}, CONFIG: {"format_version", "run_id"}}
    return any((folder / name).exists() and has_keys(folder / name, keys[name]) for name in keys)
