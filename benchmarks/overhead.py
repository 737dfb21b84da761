"""Time what an iteration of 10 environments and 500 frames spends outside compiled code.

    python benchmarks/overhead.py [mappo qmix masac] [--breakdown]

The figure is the mean time of `Experiment.step()`, minus the time inside the native library. The
run logs to CSV files and does not evaluate. Resets, the status file and all writes to the logs are
included as often as they occur. The networks have two layers of 64 units.
"""

import collections
import contextlib
import ctypes
import math
import random
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from result_files import ROOT, ResultWriter, make_parser

from benchmarl.algorithms import MappoConfig, MasacConfig, QmixConfig
from benchmarl.compilation.lanes.library import library
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig

ALGORITHMS = {"mappo": MappoConfig, "qmix": QmixConfig, "masac": MasacConfig}
SIZES = {
    "on_policy_n_envs_per_worker": 10,
    "on_policy_collected_frames_per_batch": 500,
    "on_policy_n_minibatch_iters": 4,
    "on_policy_minibatch_size": 250,
    "off_policy_n_envs_per_worker": 10,
    "off_policy_collected_frames_per_batch": 500,
    "off_policy_n_optimizer_steps": 8,
    "off_policy_train_batch_size": 128,
}
WARM_UP_ITERATIONS = 10
SECONDS_BETWEEN_SAMPLES = 3e-4
# The breakdown leaves out functions that take less than this in an iteration.
MIN_MILLISECONDS = 0.02


class OutsideClock:
    """A clock that stands still during calls to the native library, which it wraps."""

    def __init__(self, read: Callable[[], float]):
        self.read_total = read
        self.is_paused = False
        self._inside = 0.0
        for name, entry_point in list(vars(library()).items()):
            if isinstance(entry_point, ctypes._CFuncPtr):
                setattr(library(), name, self._pause_during(entry_point))

    def read(self) -> float:
        """Return the seconds that have passed outside the library."""
        return self.read_total() - self._inside

    def _pause_during(self, entry_point: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self.is_paused, start = True, self.read_total()
            result = entry_point(*arguments)
            self._inside += self.read_total() - start
            self.is_paused = False
            return result

        return call


class Breakdown:
    """Samples the call stack, to tell which of the package's functions the time is spent in."""

    def __init__(self, clock: OutsideClock):
        self._clock, self._due_at, self._random = clock, 0.0, random.Random(0)
        self._seconds: dict[tuple[str, ...], float] = collections.defaultdict(float)
        self._package = str(ROOT / "benchmarl")

    @contextlib.contextmanager
    def sample(self) -> Iterator[None]:
        """Take samples inside the context."""
        signal.signal(signal.SIGALRM, self._take_sample)
        self._schedule_sample()
        try:
            yield
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)

    def _take_sample(self, _: int, frame: FrameType | None) -> None:
        if not self._clock.is_paused:
            # A long call to torch delays the signal, and stands for all samples that it has missed.
            seconds = SECONDS_BETWEEN_SAMPLES + max(self._clock.read() - self._due_at, 0)
            stack = []
            while frame is not None:
                if frame.f_code.co_filename.startswith(self._package):
                    stack.append(frame.f_code.co_qualname)
                frame = frame.f_back
            self._seconds[tuple(reversed(stack))] += seconds
        self._schedule_sample()

    def _schedule_sample(self) -> None:
        # Fixed intervals would begin at the end of each native call, and always hit the same lines.
        delay = 1e-5 + self._random.expovariate(1 / SECONDS_BETWEEN_SAMPLES)
        self._due_at = math.inf if self._clock.is_paused else self._clock.read() + delay
        signal.setitimer(signal.ITIMER_REAL, delay)

    def print(self, milliseconds: float) -> None:
        """Print the tree of calls, scaled so that its root takes `milliseconds`."""
        scale = milliseconds / sum(self._seconds.values())
        totals: dict[tuple[str, ...], float] = collections.defaultdict(float)
        for stack, seconds in self._seconds.items():
            for depth in range(len(stack)):
                totals[stack[: depth + 1]] += scale * seconds
        for stack, total in sorted(totals.items()):
            if total >= MIN_MILLISECONDS and not stack[-1].endswith(("<genexpr>", "comp>")):
                print(f"{total:7.3f} ms {'  ' * len(stack)}{stack[-1]}")


def build_experiment(algorithm: str, task: str, folder: Path) -> Experiment:
    """Return a compiled run with a budget that the benchmark does not reach."""
    config = ExperimentConfig(
        **SIZES,
        save_folder=folder,
        loggers=["csv"],
        evaluation=False,
        compile="always",
        max_n_frames=10**9,
    )
    model = MlpConfig(num_cells=[64, 64])
    return Experiment(
        VmasTask[task.upper()].get_from_yaml(), ALGORITHMS[algorithm](), model, 0, config
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(ALGORITHMS))
    parser.add_argument("--task", default="balance", help="the name of a VMAS task")
    parser.add_argument("--iterations", type=int, default=1000, help="how many are timed")
    parser.add_argument("--breakdown", action="store_true", help="print where the time goes")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="count the main thread's CPU time and not wall time, for a machine that is busy",
    )
    arguments = parser.parse_args()
    results = ResultWriter("overhead", save=arguments.save and not arguments.cpu_time)
    clock = OutsideClock(time.thread_time if arguments.cpu_time else time.perf_counter)
    for algorithm in arguments.algorithms:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(build_experiment(algorithm, arguments.task, Path(folder))) as run,
        ):
            for _ in range(WARM_UP_ITERATIONS):
                run.step()
            total, outside = clock.read_total(), clock.read()
            for _ in range(arguments.iterations):
                run.step()
            scale = 1000 / arguments.iterations
            total, outside = scale * (clock.read_total() - total), scale * (clock.read() - outside)
            results.add(
                f"{algorithm.upper()}, `{arguments.task}`",
                iteration_milliseconds=total,
                outside_milliseconds=outside,
            )
            if arguments.breakdown:  # Sampling takes time, so it gets iterations of its own.
                breakdown = Breakdown(clock)
                with breakdown.sample():
                    for _ in range(arguments.iterations):
                        run.step()
                breakdown.print(outside)


if __name__ == "__main__":
    main()
