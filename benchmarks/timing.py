"""Time one training command, ours or upstream BenchMARL's, from the timers in its CSV log."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarl.reporting import marl_eval

WARM_UP_ITERATIONS = 2
COMPILED = "experiment.compile=always"
TRAINING_ONLY = [
    "experiment.loggers=[csv]",
    "experiment.evaluation=false",
    "experiment.render=false",
    "experiment.checkpoint_at_end=false",
]


@dataclass
class Timing:
    """The times and the memory of one command.

    Attributes:
        seconds: The mean time of an iteration after the warm-up.
        collection_seconds: The part of `seconds` that is spent collecting.
        startup_seconds: The command's total time, minus its iterations at that steady pace.
        peak_megabytes: The process's peak resident memory.
        output: Everything that the command printed.
    """

    seconds: float
    collection_seconds: float
    startup_seconds: float
    peak_megabytes: float
    output: str


def ensure_venv(name: str | Path, distribution: str, *pip_arguments: list[str]) -> Path:
    """Return the Python of a virtual environment, and create the environment if needed.

    Args:
        name: Its folder, relative to this file's.
        distribution: The "name-version" of a package whose presence shows that it is complete.
        *pip_arguments: The arguments of each `pip install` that fills it.
    """
    folder = Path(__file__).absolute().parent / name
    python = folder / "bin" / "python"
    if not any(folder.glob(f"lib/*/site-packages/{distribution}.dist-info")):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for arguments in pip_arguments:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
    return python


def ensure_upstream(folder: Path | None = None) -> Path:
    """Return a Python that has BenchMARL 1.5.2, with our versions of torch and VMAS."""
    shared = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in ("torch", "vmas")]
    dependencies = [*shared, "torchrl==0.11.1", "hydra-core", "tqdm", "av<14"]
    name = ".peer" if folder is None else folder.absolute()
    return ensure_venv(name, "benchmarl-1.5.2", dependencies, ["--no-deps", "benchmarl==1.5.2"])


def ensure_jaxmarl(folder: str | Path = ".jaxmarl", device: str = "cpu") -> Path:
    """Return a Python that has JaxMARL. For `cuda`, its JAX has torch's version of CUDA."""
    jax = "jax"
    if device == "cuda":
        import torch

        jax = f"jax[cuda{str(torch.version.cuda).partition('.')[0]}]"
    packages = ["optax", "distrax", f"{jax}==0.10.2", "jaxmarl==0.2.0"]
    return ensure_venv(folder, "jaxmarl-0.2.0", packages)


def time_jax_loop(python: Path, device: str = "cpu", **sizes: int) -> float:
    """Return the seconds per iteration of `jaxmarl_ippo.py`, which takes `sizes` as its flags."""
    command = [python, Path(__file__).with_name("jaxmarl_ippo.py")]
    command += [f"--{name}={value}" for name, value in sizes.items()]
    environ = {**os.environ, "JAX_PLATFORMS": device}  # JAX would fall back to the CPU silently.
    result = subprocess.run(command, env=environ, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{command} failed:\n{result.stderr}")
    return float(result.stdout.split()[-1])


def make_environment() -> dict[str, str]:
    """Return the environment variables of a command that is timed."""
    # Both libraries find the benchmarks' own scenario, and upstream does not find our package.
    paths = [str(Path(__file__).absolute().parent), *os.environ.get("PYTHONPATH", "").split(":")]
    paths = [path for path in paths if path and not Path(path, "benchmarl", "run.py").exists()]
    environ = {**os.environ, "PYTHONPATH": ":".join(paths)}
    # An installed package has its bytecode. A checkout gets it in its first run.
    environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return environ


def time_training(
    python: str | Path, overrides: list[str], iterations: int, module: str = "benchmarl.run"
) -> Timing:
    """Train in a new process for the warm-up and then `iterations` timed iterations."""
    command = [python, "-m", module, *overrides, *TRAINING_ONLY]
    command.append(f"experiment.max_n_iters={WARM_UP_ITERATIONS + iterations}")
    environ = make_environment()
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=environ, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        total = time.perf_counter() - start
        output = Path(log.name).read_text(encoding="utf-8", errors="replace")
        if status != 0:
            sys.exit(f"{command} failed:\n{output}")
        seconds, collection = (read_timer(folder, name) for name in ("iteration", "collection"))
    startup = total - (WARM_UP_ITERATIONS + iterations) * seconds
    return Timing(seconds, collection, startup, usage.ru_maxrss / 1024, output)


def time_compiled(overrides: list[str], iterations: int) -> Timing:
    """Time our library, and stop the benchmark if any part fell back to eager execution."""
    timing = time_training(sys.executable, [*overrides, COMPILED], iterations)
    if "runs eagerly" in timing.output:
        sys.exit(f"{overrides} was not compiled:\n{timing.output}")
    return timing


def read_timer(folder: str, name: str) -> float:
    """Return the mean of a logged timer after the warm-up."""
    rows = next(Path(folder).rglob(f"timers_{name}_time.csv")).read_text(encoding="utf-8").split()
    return statistics.mean(float(row.split(",")[1]) for row in rows[WARM_UP_ITERATIONS:])


def read_returns(file: Path) -> dict[int, float]:
    """Return the mean return of each evaluation in a run's JSON file, by frame count."""
    ((_, node),) = marl_eval.iter_nodes(marl_eval.read_json(file))
    evaluations = marl_eval.parse_evaluations(node)
    returns = map(float, evaluations.values.get("return", ()))
    return dict(zip(map(int, evaluations.frames), returns, strict=True))
