"""Measure the processor's peak, and the share of it that each workload's iteration reaches.

    python benchmarks/arithmetic.py [WORKLOAD ...] [--peak-only] [--bfloat16]

The peak is that of a loop of fused multiply-adds on all threads. A workload's FLOP are those of the
matrix products that its compiled plans execute, as the machine counts them: two for each
multiply-add, without padding. Its time is that of a whole iteration, so activations, losses, the
optimizer, the simulator and Python all lower its share.
"""

import contextlib
import ctypes
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from result_files import ResultWriter, make_parser
from timing import COMPILED, TRAINING_ONLY, WARM_UP_ITERATIONS
from workloads import TIMED_ITERATIONS, WORKLOADS

from benchmarl.compilation.lanes import library as lanes
from benchmarl.configuration.composition import compose_config
from benchmarl.hydra_config import load_experiment_from_hydra
from benchmarl.models.precision import has_fast_bfloat16

MATRIX_SIDE = 2048
REPEATS = 5
# The sums are enough to hide the latency of a multiply-add. `hide` keeps the compiler from
# knowing their values, and from dropping the loop.
PEAK_SOURCE = """
#include "products.h"
extern "C" double multiply_add_repeatedly(int threads) {
  constexpr int64_t ROUNDS = 30'000'000;
#pragma omp parallel num_threads(threads)
  {
    auto hide = [](Vector x) {
      asm volatile("" : "+m"(x));
      return x;
    };
    Vector sums[TILE], factor = hide(splat(0.5)), term = hide(splat(0.5));
    for (Vector& sum : sums) sum = hide(splat(0.5));
    for (int64_t round = 0; round < ROUNDS; round++) {
      _Pragma("GCC unroll 32") for (Vector& sum : sums) sum = sum * factor + term;
    }
    for (Vector sum : sums) hide(sum);
  }
  return 2.0 * ROUNDS * TILE * WIDTH * threads;
}
"""


def measure_peak() -> float:
    """Return the GFLOP/s of a loop that does nothing but multiply and add, in float32."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "peak.cpp"), Path(folder, "peak.so")
        source.write_text(PEAK_SOURCE)
        compiler, headers = shlex.split(os.environ.get("CXX", "g++")), Path(lanes.__file__).parent
        subprocess.run([*compiler, *lanes.FLAGS, f"-I{headers}", source, "-o", binary], check=True)
        loop = ctypes.CDLL(str(binary)).multiply_add_repeatedly
    loop.restype = ctypes.c_double
    rates = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        rates.append(loop(torch.get_num_threads()) / (time.perf_counter() - start))
    return max(rates) / 1e9


def measure_matmul(dtype: torch.dtype) -> float:
    """Return the GFLOP/s of torch's product of two large matrices."""
    a, b = torch.randn(2, MATRIX_SIDE, MATRIX_SIDE, dtype=dtype)
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        torch.mm(a, b)
        seconds.append(time.perf_counter() - start)
    return 2 * MATRIX_SIDE**3 / min(seconds) / 1e9


def count_flop() -> int:
    """Return the FLOP of all matrix products that the vector machine has executed so far."""
    count = (ctypes.c_int64 * 2)(torch.get_num_threads(), 0)
    lanes.library().find_function("count_multiply_adds")(count)
    return 2 * count[1]


def measure_iteration(overrides: list[str], iterations: int) -> tuple[float, float]:
    """Return the mean GFLOP and seconds of an iteration, after the warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        place = f"experiment.save_folder={folder}"
        cfg = compose_config([*overrides, *TRAINING_ONLY, COMPILED, place], None)
        experiment = load_experiment_from_hydra(cfg, cfg.hydra.runtime.choices["task"])
        with contextlib.closing(experiment):
            for _ in range(WARM_UP_ITERATIONS):
                experiment.step()
            flop, start = count_flop(), time.perf_counter()
            for _ in range(iterations):
                experiment.step()
            seconds = time.perf_counter() - start
            return (count_flop() - flop) / iterations / 1e9, seconds / iterations


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peak-only", action="store_true", help="measure no workload")
    parser.add_argument(
        "--bfloat16", action="store_true", help="run the workloads with that precision"
    )
    arguments = parser.parse_args()
    results = ResultWriter("arithmetic", save=arguments.save)
    peak = measure_peak()

    def add(label: str, rate: float, **figures: float) -> None:
        results.add(label, gflops=rate, percent_of_peak=100 * rate / peak, **figures)

    add("Peak: float32 multiply-adds", peak)
    add("`torch.mm`, float32", measure_matmul(torch.float32))
    if has_fast_bfloat16(torch.device("cpu")):  # Otherwise this takes minutes.
        add("`torch.mm`, bfloat16", measure_matmul(torch.bfloat16))
    for name in [] if arguments.peak_only else arguments.workloads:
        precision = ["experiment.precision=bfloat16"] if arguments.bfloat16 else []
        gflop, seconds = measure_iteration([*WORKLOADS[name], *precision], TIMED_ITERATIONS[name])
        label = f"`{name}`, bfloat16" if arguments.bfloat16 else f"`{name}`"
        add(label, gflop / seconds, gflop_per_iteration=gflop, seconds=seconds)


if __name__ == "__main__":
    main()
