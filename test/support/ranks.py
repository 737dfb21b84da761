"""Start ranks with torchrun, on loopback. Run as a module, this is what each rank does."""

import contextlib
import importlib
import json
import os
import shlex
import subprocess
import sys
import traceback
from pathlib import Path

import psutil

from benchmarl.monitoring.console import ONE_MACHINE

TEST = Path(__file__).parents[1]


@contextlib.contextmanager
def start_ranks(*arguments, n_ranks=2, log="torchrun.log", cwd=None):
    """Start the manual's command in the background. Its output goes to the file `log`."""
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TEST), os.environ.get("PYTHONPATH")])),
        "TMPDIR": str(Path(log).resolve().parent),
    }
    command = [*shlex.split(ONE_MACHINE), f"--nproc-per-node={n_ranks}", *map(str, arguments)]
    with Path(log).open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, cwd=cwd)
    try:
        yield process
    finally:
        for each in list_processes(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def list_processes(process):
    """Return torchrun and its ranks, if it is still running."""
    if process.poll() is not None:
        return []
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children()]


def torchrun(*arguments, check=True, log="torchrun.log", **options):
    """Run the manual's command to its end, and return its output."""
    with start_ranks(*arguments, log=log, **options) as process:
        process.wait(timeout=1500)
    output = Path(log).read_text()
    assert (process.returncode == 0) == check, output
    return output


def run_on_ranks(module, names, folder, n_ranks=2):
    """Call these functions of a module's `CASES` on every rank, in one launch.

    Returns:
        A function that gives a case's results by rank, or fails with the case's traceback.
    """
    log = Path(folder, "torchrun.log")
    with start_ranks("-m", __name__, module, *names, n_ranks=n_ranks, log=log, cwd=folder) as ranks:
        ranks.wait(timeout=1500)

    def read(name):
        paths = [Path(folder, name, f"rank{rank}.json") for rank in range(n_ranks)]
        assert all(map(Path.exists, paths)), log.read_text()
        outcomes = [json.loads(path.read_text()) for path in paths]
        for outcome in outcomes:
            assert "error" not in outcome, outcome["error"]
        return [outcome["result"] for outcome in outcomes]

    return read


def _run_cases(module, *names):
    cases = importlib.import_module(module).CASES
    for name in names:
        Path(name).mkdir(exist_ok=True)
        with contextlib.chdir(name):
            try:
                outcome = {"result": cases[name]()}
            except Exception:
                outcome = {"error": traceback.format_exc()}
            Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    os.fsync = lambda descriptor: None
    _run_cases(*sys.argv[1:])
