"""Find the shell command that has started a run, and hide the credentials in it."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Sequence

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from benchmarl.provenance import is_user_file
from benchmarl.saved_runs.credentials import hide_in_word

_declared: list[Sequence[str]] = []


@contextlib.contextmanager
def declare_command(words: Sequence[str]) -> Iterator[None]:
    """Record `words` as the command of the runs that start in the block."""
    _declared.append(words)
    try:
        yield
    finally:
        _declared.pop()


def describe_command() -> str | None:
    """Return the command of a run that starts now, quoted for a shell, or None if it has none."""
    words = _declared[-1] if _declared else _find_script_command()
    if not words:
        return None
    # YAML cannot hold stray bytes.
    words = [word.encode(errors="backslashreplace").decode() for word in words]
    return shlex.join(map(hide_in_word, words, ["", *words]))


def list_job_arguments() -> list[str] | None:
    """Return the arguments that train only the current job of a Hydra multirun, or else None."""
    if not HydraConfig.initialized() or (hydra := HydraConfig.get()).mode != RunMode.MULTIRUN:
        return None
    # A single run has no job number.
    words = [word.replace("${hydra:job.num}", str(hydra.job.num)) for word in hydra.overrides.task]
    for source in hydra.runtime.config_sources:
        if source.provider == "command-line":
            words.append(f"--config-dir={source.path}")
    return words


def _find_script_command() -> list[str]:
    """Return the command that has started the user's script, or nothing if there is no script."""
    main = vars(sys.modules["__main__"])
    is_users = bool(main.get("__file__")) and is_user_file(main["__file__"])
    module = getattr(main.get("__spec__"), "name", "").removesuffix(".__main__")
    program = ["python", "-m", module] if module else ["python", *sys.argv[:1]]
    if (arguments := list_job_arguments()) is not None:
        job = HydraConfig.get().job
        # In a launcher's process, only Hydra's name for the job tells which script it was.
        program = program if is_users else ["python", f"{job.name}.py"]
        return [*program, *arguments]
    return [*program, *sys.argv[1:]] if is_users and os.path.exists(main["__file__"]) else []
