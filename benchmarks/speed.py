"""Time the workloads beside BenchMARL 1.5.2, which runs as a black box in its own environment.

    python benchmarks/speed.py [WORKLOAD ...] [--rounds 3]

Both sides get the same command line, in alternating processes. An iteration's time is read
from the run's own CSV log. Use a quiet machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from workloads import ITERATIONS, WARM_UP, WORKLOADS

QUIET = [
    "experiment.loggers=[csv]",
    "experiment.evaluation=false",
    "experiment.render=false",
    "experiment.checkpoint_at_end=false",
]


@dataclass
class Measurement:
    seconds: float  # An iteration: the mean after warm-up.
    first_iteration: float
    peak_megabytes: float


def install_peer(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not any(folder.glob("lib/*/site-packages/benchmarl-1.5.2.dist-info")):
        torch = f"torch=={metadata.version('torch').partition('+')[0]}"
        vmas = f"vmas=={metadata.version('vmas')}"
        pip = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        needs = [torch, vmas, "torchrl==0.11.1", "hydra-core", "tqdm", "av<14"]
        subprocess.run([*pip, *needs], check=True)
        subprocess.run([*pip, "--no-deps", "benchmarl==1.5.2"], check=True)
    return python


def measure(python: str | Path, overrides: list[str], iterations: int, cache: str) -> Measurement:
    command = [python, "-m", "benchmarl.run", *overrides, *QUIET]
    command.append(f"experiment.max_n_iters={WARM_UP + iterations}")
    environment = {**os.environ, "BENCHMARL_CACHE_DIR": cache, "PYTHONPATH": ""}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        output = Path(log.name).read_text()
        # An update on long sequences is not meant to be compiled.
        if status != 0 or output.count("runs plain") > output.count("its sequences are longer"):
            sys.exit(f"{command} failed, or was not compiled:\n{output}")
        rows = next(Path(folder).rglob("timers_iteration_time.csv")).read_text().split()
    times = [float(row.split(",")[1]) for row in rows]
    return Measurement(statistics.mean(times[WARM_UP:]), times[0], usage.ru_maxrss / 1024)


def compare(name: str, peer_python: Path, rounds: int) -> str:
    plain, iterations = WORKLOADS[name], ITERATIONS[name]
    compiled = [*plain, "experiment.compile=always"]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(cache, "inductor"))
        cold = measure(sys.executable, compiled, 1, cache)
        ours, peer = [], []
        for _ in range(rounds):
            peer.append(measure(peer_python, plain, iterations, cache))
            ours.append(measure(sys.executable, compiled, iterations, cache))
    ratios = [theirs.seconds / own.seconds for own, theirs in zip(ours, peer, strict=True)]
    seconds = [statistics.median(m.seconds for m in side) for side in (peer, ours)]
    memory = [max(m.peak_megabytes for m in side) for side in (peer, ours)]
    warm = statistics.median(m.first_iteration for m in ours)
    return (
        f"| `{name}` | {seconds[0]:.2f} | {seconds[1]:.3f} "
        f"| {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f}) "
        f"| {memory[0]:.0f} | {memory[1]:.0f} | {memory[1] / memory[0]:.2f} "
        f"| {cold.first_iteration - seconds[1]:.0f} | {warm - seconds[1]:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peer",
        type=Path,
        default=Path(__file__).with_name(".peer"),
        help="the peer's environment; it is made if need be",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"no workload {', '.join(unknown)}")
    peer = install_peer(arguments.peer.absolute())
    print(
        "| Workload | Peer, s | Ours, s | Speed ratio | Peer, MB | Ours, MB | Memory ratio "
        "| Compile cold, s | Compile warm, s |\n" + "|---" * 9 + "|"
    )
    for name in arguments.workloads or WORKLOADS:
        print(compare(name, peer, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
