"""Measure the GPU path against its targets, and check that it is exact, in under ten minutes.

    python benchmarks/gpu.py [ROW ...] [--device cpu]

The rows are `preset`, `wide`, `seeds` and `exact`. Each measurement has a time limit, and one that
fails or cannot run is reported as such. Use an idle GPU; CUDA_VISIBLE_DEVICES chooses one. The
first call also installs BenchMARL 1.5.2 and JaxMARL, which is not part of the ten minutes.

With `--device cpu`, the same code runs on smaller sizes. That tries the script, and no more.
"""

import dataclasses
import math
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import yaml
from result_files import ROOT, ResultWriter, make_parser
from tables import SCALED_DOWN
from time_limits import Outcome, Part, kill_with_children
from timing import (
    COMPILED,
    TRAINING_ONLY,
    WARM_UP_ITERATIONS,
    ensure_jaxmarl,
    ensure_upstream,
    make_environment,
    time_jax_loop,
    time_training,
)
from workloads import WORKLOADS, make_size_overrides

STEPS, EPOCHS, MINIBATCHES, SMALL_ENVS = 128, 4, 4, 16  # These are the sizes of `small`.
PRESET_FILE = ROOT / "fine_tuned" / "benchmarl_vmas.yaml"
INSTALL_SECONDS = 1800
EAGER = "a part ran eagerly"
STEPS_PER_KILL = 5  # A run that is to be killed takes at most this many iterations.


@dataclasses.dataclass(frozen=True)
class Setup:
    """The device, the sizes, and the folders of the peers' virtual environments."""

    device: str
    upstream_folder: Path
    jax_folder: Path
    is_scaled_down: bool = False
    preset_overrides: tuple[str, ...] = ()
    envs: int = 4096
    seeds: int = 256
    # Each run has its own trace and its own Python, for which one core would take too long.
    groups: int = min(len(os.sched_getaffinity(0)), 8)
    kills: int = 10
    iterations: int = 40

    def scale_down(self) -> "Setup":
        """Return a setup that takes a few minutes on one core."""
        overrides = tuple(make_size_overrides(envs=20, frames=2000, epochs=2, minibatch=500))
        sizes = {"envs": 64, "seeds": 4, "groups": 1, "kills": 2, "iterations": 5}
        return dataclasses.replace(self, is_scaled_down=True, preset_overrides=overrides, **sizes)


def install_upstream(setup: Setup) -> Outcome:
    return Outcome({"python": ensure_upstream(setup.upstream_folder)})


def install_jax(setup: Setup) -> Outcome:
    return Outcome({"python": ensure_jaxmarl(setup.jax_folder, setup.device)})


def time_ours(setup: Setup, overrides: list[str], frames: int) -> Outcome:
    overrides = [*overrides, f"experiment.device={setup.device}", COMPILED]
    timing = time_training(sys.executable, overrides, setup.iterations)
    return Outcome({"frames_per_second": frames / timing.seconds}, _report_eager(timing.output))


def _report_eager(output: str) -> str:
    lines = [line for line in output.splitlines() if "eagerly" in line]
    print(*dict.fromkeys(lines), sep="\n", end="\n" if lines else "")
    return EAGER if lines else ""


def _read_preset(setup: Setup) -> tuple[list[str], int]:
    """Return the preset as overrides that BenchMARL takes too, and the frames of its batch."""
    values = yaml.safe_load(PRESET_FILE.read_text(encoding="utf-8"))["experiment"]
    overrides = {f"experiment.{name}": value for name, value in values.items()}
    overrides |= dict(override.split("=") for override in setup.preset_overrides)
    frames = int(overrides["experiment.on_policy_collected_frames_per_batch"])
    return [f"{key}={value}" for key, value in overrides.items()], frames


def time_preset(setup: Setup) -> Outcome:
    overrides = [*WORKLOADS["default"], "preset=benchmarl_vmas", *setup.preset_overrides]
    fewer = dataclasses.replace(setup, iterations=min(setup.iterations, 10))
    return time_ours(fewer, overrides, _read_preset(setup)[1])


def time_preset_upstream(setup: Setup, python: Path) -> Outcome:
    overrides, frames = _read_preset(setup)
    overrides += [f"experiment.{x}_device={setup.device}" for x in ("sampling", "train", "buffer")]
    # One iteration has 675 updates, and the time limit leaves room for few.
    timing = time_training(python, [*WORKLOADS["default"], *overrides], iterations=1)
    return Outcome({"peer_frames_per_second": frames / timing.seconds})


def time_wide(setup: Setup) -> Outcome:
    frames = setup.envs * STEPS
    sizes = make_size_overrides(setup.envs, frames, EPOCHS, frames // MINIBATCHES)
    return time_ours(setup, [*WORKLOADS["small"], *sizes], frames)


def time_wide_jax(setup: Setup, python: Path) -> Outcome:
    seconds = time_jax_loop(python, setup.device, envs=setup.envs, iterations=setup.iterations)
    return Outcome({"peer_frames_per_second": setup.envs * STEPS / seconds})


def time_seeds(setup: Setup) -> Outcome:
    """Time the seeds by the wall clock while all of them train, and then end the sweep."""
    from iteration_clock import CLOCK_FILE  # This imports torch.

    command = [sys.executable, "-m", "benchmarl", "sweep", *WORKLOADS["small"], COMPILED]
    command += [*TRAINING_ONLY, f"experiment.device={setup.device}", f"seed=range({setup.seeds})"]
    command += ["experiment.max_n_iters=100000", "experiment.num_threads=1"]
    command += ["callbacks=[iteration_clock.IterationClock]", "--folder", "runs"]
    size = math.ceil(setup.seeds / setup.groups)
    command += ["--workers", str(setup.groups), "--together", str(size)]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        sweep = subprocess.Popen(
            command, cwd=folder, env=make_environment(), stdout=log, stderr=log
        )
        rate = None
        while rate is None:
            if sweep.poll() is not None:
                sys.exit(Path(log.name).read_text(encoding="utf-8", errors="replace"))
            time.sleep(1)
            files = Path(folder).glob(f"runs/*/{CLOCK_FILE}")
            lines = (file.read_text(encoding="utf-8").split("\n")[:-1] for file in files)
            if len(clocks := [list(map(float, each)) for each in lines]) == setup.seeds:
                rate = measure_shared_rate(clocks, min(setup.iterations, 10))
        kill_with_children(sweep.pid)
        sweep.wait()
        logs = (file.read_text("utf-8", "replace") for file in Path(folder).glob("runs/*/log.txt"))
        problem = _report_eager("\n".join(logs))
    return Outcome({"frames_per_second": rate * SMALL_ENVS * STEPS}, problem)


def measure_shared_rate(clocks: list[list[float]], iterations: int) -> float | None:
    """Return the iterations per second of all runs, from when each iteration ended.

    Only the time counts in which all runs are training. Each needs `iterations` in that time.
    """
    if min(map(len, clocks)) < WARM_UP_ITERATIONS:
        return None
    start = max(clock[WARM_UP_ITERATIONS - 1] for clock in clocks)
    end = min(clock[-1] for clock in clocks)
    counts = [sum(start < moment <= end for moment in clock) for clock in clocks]
    return sum(counts) / (end - start) if min(counts) >= iterations else None


def time_seeds_jax(setup: Setup, python: Path) -> Outcome:
    seconds = time_jax_loop(python, setup.device, seeds=setup.seeds, iterations=setup.iterations)
    return Outcome({"peer_frames_per_second": setup.seeds * SMALL_ENVS * STEPS / seconds})


def run_device_tests(setup: Setup) -> Outcome:
    command = [sys.executable, "-m", "pytest", "-q", "test/compilation/test_devices.py"]
    if not setup.is_scaled_down:  # The exhaustive tier would not fit into the time limit.
        command.append("test/compilation/test_lanes.py")
        command += ["-m", "not exhaustive", "-n", str(min(len(os.sched_getaffinity(0)), 8))]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command.append(f"--junit-xml={report}")
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if not report.exists():
            sys.exit(result.stdout + result.stderr)
        suite = next(ElementTree.parse(report).iter("testsuite"))
    counts = {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
    failed = counts["failures"] + counts["errors"]
    passed = counts["tests"] - failed - counts["skipped"]
    if failed:
        print(result.stdout)
    figures = {"tests_passed": passed, "tests_failed": failed, "tests_skipped": counts["skipped"]}
    return Outcome(figures, f"{failed} failed" if failed else "" if passed else "none ran")


def kill_and_compare(setup: Setup) -> Outcome:
    """Kill a compiled run of `small` again and again, and compare it with one that never stops."""
    # Each attempt is forked from here, to import these only once. CUDA starts in the fork.
    import torch._dynamo  # noqa: F401

    from benchmarl.hydra_config import compose_jobs
    from benchmarl.storage.checkpoint import compute_digest
    from benchmarl.storage.run_folder import open_checkpoint

    overrides = [*WORKLOADS["small"], COMPILED, *TRAINING_ONLY, f"experiment.device={setup.device}"]
    overrides += [f"experiment.max_n_iters={STEPS_PER_KILL * setup.kills + 2}"]
    (job,) = compose_jobs([*overrides, f"experiment.checkpoint_interval={SMALL_ENVS * STEPS}"])

    def attempt(folder: Path, kill_after: float | None) -> int | None:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=_train, args=(lambda: job.build(folder), kill_after))
        process.start()
        process.join()
        return process.exitcode

    with tempfile.TemporaryDirectory() as folder:
        straight, killed, chance = (
            Path(folder, "straight"),
            Path(folder, "killed"),
            random.Random(0),
        )
        codes = [attempt(straight, None)]
        codes += [attempt(killed, chance.uniform(0, 2)) for _ in range(setup.kills)]
        if [*codes, attempt(killed, None)] != [0, *[-signal.SIGKILL] * setup.kills, 0]:
            sys.exit("A run has crashed.")
        states = (open_checkpoint(each, print)[1] for each in (straight, killed))
        digests = {compute_digest([state["loss_agents"], state["collector"]]) for state in states}
        problem = EAGER if (killed / "eager").exists() else ""
    is_equal = len(digests) == 1
    return Outcome(
        {"kills": setup.kills, "equal_bits": is_equal}, problem if is_equal else "other bits"
    )


def _train(build: Callable, kill_after: float | None) -> None:
    """Train to the end, or be killed when `kill_after` iterations' time has passed."""
    experiment = build()
    if kill_after is None:
        while experiment.frames_left:
            experiment.step()
        if _report_eager(experiment.compile_report()):
            (experiment.folder_name / "eager").touch()
        return
    experiment.step()  # This one compiles.
    start = time.perf_counter()
    experiment.step()
    delay = kill_after * (time.perf_counter() - start)
    killer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
    killer.start()
    for _ in range(STEPS_PER_KILL - 2):
        experiment.step()
    killer.join()


@dataclasses.dataclass(frozen=True)
class Race:
    """A row that compares our speed with a peer's. The two limits are in seconds."""

    label: str
    target: float
    ours: Callable[[Setup], Outcome]
    our_limit: float
    peer: str
    time_peer: Callable[[Setup, Path], Outcome]
    peer_limit: float


INSTALLERS = {"BenchMARL 1.5.2": install_upstream, "JAX": install_jax}
# With that of `exact`, the limits come to 580 s. Time that a part leaves goes to the next.
RACES = {
    "preset": Race(
        "MAPPO on `balance`, `preset=benchmarl_vmas`",
        20,
        time_preset,
        70,
        "BenchMARL 1.5.2",
        time_preset_upstream,
        70,
    ),
    "wide": Race("`small` with {envs:,} environments", 1, time_wide, 50, "JAX", time_wide_jax, 35),
    "seeds": Race(
        "`small`, {seeds} seeds in {groups} group(s)", 1, time_seeds, 140, "JAX", time_seeds_jax, 35
    ),
}
EXACT, EXACT_LIMIT = "exact", 180


class Schedule:
    """Gives each part its own time limit, plus what the earlier parts have left over."""

    def __init__(self, factor: float):
        self._factor, self._deadline = factor, time.monotonic()

    def extend(self, seconds: float) -> float:
        """Add a part's limit, and return its deadline."""
        self._deadline += self._factor * seconds
        return self._deadline


def run_race(race: Race, setup: Setup, installed: Outcome, schedule: Schedule) -> dict:
    """Time both sides, one after the other, and return the row's figures."""
    ours = Part(race.ours, setup).wait(schedule.extend(race.our_limit))
    deadline = schedule.extend(race.peer_limit)
    theirs = Outcome(problem=f"not run, since its installation {installed.problem}")
    if not installed.problem:
        theirs = Part(race.time_peer, setup, installed.figures["python"]).wait(deadline)
    figures = {**ours.figures, "peer": race.peer, **theirs.figures, "target": race.target}
    verdict = []
    if ours.figures and theirs.figures:
        figures["ratio"] = figures["frames_per_second"] / figures["peer_frames_per_second"]
        verdict = ["met" if figures["ratio"] >= race.target else "missed"]
    return figures | _conclude(setup, verdict, {"ours": ours, race.peer: theirs})


def check_exactness(setup: Setup, schedule: Schedule) -> dict:
    """Run the tests and the kills side by side, since neither is timed."""
    parts = {"tests": Part(run_device_tests, setup), "kills": Part(kill_and_compare, setup)}
    deadline = schedule.extend(EXACT_LIMIT)
    outcomes = {name: part.wait(deadline) for name, part in parts.items()}
    verdict = [] if any(outcome.problem for outcome in outcomes.values()) else ["met"]
    figures = outcomes["tests"].figures | outcomes["kills"].figures
    return figures | _conclude(setup, verdict, outcomes)


def _conclude(setup: Setup, verdict: list[str], outcomes: dict[str, Outcome]) -> dict[str, str]:
    """Return the row's result in words. The targets do not apply to smaller sizes."""
    problems = [f"{name}: {each.problem}" for name, each in outcomes.items() if each.problem]
    words = ["ran"] if verdict and setup.is_scaled_down else verdict
    return {"result": "; ".join([*words, *problems]).replace("|", "/")}


def main() -> None:
    parser, rows = make_parser(__doc__), [*RACES, EXACT]
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)}; default: all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--scaled-down", action="store_true", help="use the CPU's smaller sizes")
    parser.add_argument("--time-factor", type=float, default=1, help="multiplies the time limits")
    for flag, name in (("--peer", "BenchMARL"), ("--jax", "JaxMARL")):
        text = f"the virtual environment for {name}; it is created if needed"
        parser.add_argument(flag, type=Path, help=text)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(rows):
        parser.error(f"unknown row {', '.join(unknown)}; choose from {', '.join(rows)}")
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu tries this script without one")
    here, suffix = Path(__file__).absolute().parent, "-cuda" if args.device == "cuda" else ""
    folders = args.peer or here / f".peer{suffix}", args.jax or here / f".jaxmarl{suffix}"
    setup, label_end = Setup(args.device, *(folder.absolute() for folder in folders)), ""
    if args.scaled_down or args.device == "cpu":
        setup, label_end = setup.scale_down(), f" ({SCALED_DOWN}, on {args.device})"
    print("Device:", torch.cuda.get_device_name() if args.device == "cuda" else "the CPU")

    results = ResultWriter("gpu", save=args.save, device=args.device)
    races = [race for name, race in RACES.items() if name in (args.rows or rows)]
    peers = {
        peer: Part(INSTALLERS[peer], setup).wait(time.monotonic() + INSTALL_SECONDS)
        for peer in dict.fromkeys(race.peer for race in races)
    }
    start, schedule = time.monotonic(), Schedule(args.time_factor)
    for race in races:
        figures = run_race(race, setup, peers[race.peer], schedule)
        results.add(race.label.format(**vars(setup)) + label_end, **figures)
    if EXACT in (args.rows or rows):
        label = f"`test_devices.py`, and {setup.kills} kills{label_end}"
        results.add(label, **check_exactness(setup, schedule))
    print(f"This took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
