"""Print a run's progress bar, and the messages about stopping and resuming it."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from benchmarl.ranks import count_ranks, get_rank

# `benchmarl resume` finds classes from these packages without an --import option.
_ALWAYS_IMPORTED = {"benchmarl", "torch", "torch_geometric"}
# With its default rendezvous, torchrun would listen on every network interface.
ONE_MACHINE = (
    "env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend=c10d "
    "--rdzv-conf=store_type=file --local-addr=127.0.0.1"
)


def announce_stop(signal_name: str) -> None:
    """Tell the user that the run will stop after this iteration. A signal handler calls this."""
    message = f"\nReceived {signal_name}: the run will finish this iteration, save and stop."
    message += "\n" if count_ranks() > 1 else " Send it again to stop at once, without saving.\n"
    # The handler may have interrupted a write to sys.stderr, whose buffer is not reentrant.
    os.write(2, message.encode())


def format_resume_command(folder: Path, *, has_callbacks: bool, modules: Iterable[str] = ()) -> str:
    """Return the shell command that resumes a run, or Python code if no command can.

    Args:
        folder: The run's folder.
        has_callbacks: Whether the run has callbacks, which only Python code can pass.
        modules: The modules that define the classes in the run's configs.
    """
    imports = sorted({name for name in modules if name.partition(".")[0] not in _ALWAYS_IMPORTED})
    if has_callbacks or "__main__" in imports:
        callbacks = ", callbacks=[...]" if has_callbacks else ""
        return f"Experiment.reload_from_file({str(folder)!r}{callbacks}).run()"
    script = shutil.which("benchmarl")
    is_in_this_environment = script and Path(script).parent == Path(sys.executable).parent
    program = ["benchmarl"] if is_in_this_environment else [sys.executable, "-m", "benchmarl"]
    if count_ranks() > 1:
        program = [
            *shlex.split(ONE_MACHINE),
            f"--nproc-per-node={count_ranks()}",
            "-m",
            "benchmarl",
        ]
    return shlex.join([*program, "resume", str(folder), *(f"--import={name}" for name in imports)])


class ProgressBar(tqdm):
    """A progress bar that counts frames, with a line of text in front of it."""

    def __init__(self, done: int, total: int, summary: str):
        super().__init__(
            desc=summary,
            initial=done,
            disable=get_rank() > 0,
            total=total,
            unit=" frames",
            unit_scale=True,
            dynamic_ncols=True,
            # A log file keeps every refresh, so it gets few.
            mininterval=0.1 if sys.stderr.isatty() else 10,
            bar_format="{desc} |{bar}| {n:,}/{total:,}, {rate_noinv_fmt}, {remaining} left",
        )

    def show(self, frames: int, summary: str) -> None:
        """Move the bar to `frames` in total, and replace its text."""
        self.set_description_str(summary, refresh=False)
        self.update(min(frames, self.total or frames) - self.n)
