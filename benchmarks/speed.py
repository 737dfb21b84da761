"""Time whole iterations against BenchMARL 1.5.2, and the workload `small` against a JAX loop too.

    python benchmarks/speed.py [WORKLOAD ...] [--rounds 3] [--device cuda]

Both libraries get the same settings, in alternating processes. Use an idle machine.
"""

import os
import tempfile
from pathlib import Path
from statistics import median

from result_files import ResultWriter, make_parser
from tables import JAX_ROW
from timing import (
    Timing,
    ensure_jaxmarl,
    ensure_upstream,
    time_compiled,
    time_jax_loop,
    time_training,
)
from workloads import TIMED_ITERATIONS, UPSTREAM_COMMANDS, WORKLOADS

_NO_EARLY_ENDS = "`late`, with no early ends"


def summarize_rounds(upstream: list[Timing], seconds: list[float]) -> dict[str, float]:
    """Return the median times, and the speedups within each round."""
    speedups = [theirs.seconds / ours for theirs, ours in zip(upstream, seconds, strict=True)]
    return {
        "upstream_seconds": median(timing.seconds for timing in upstream),
        "seconds": median(seconds),
        "speedup": median(speedups),
        "speedup_min": min(speedups),
        "speedup_max": max(speedups),
    }


def compare(
    name: str, rounds: int, device: str, upstream_folder: Path | None, results: ResultWriter
) -> None:
    """Time one workload in both libraries, and add its rows to `results`."""
    devices = [f"experiment.{role}_device={device}" for role in ("sampling", "train", "buffer")]
    overrides, iterations = [*WORKLOADS[name], *devices], TIMED_ITERATIONS[name]
    variants = {f"`{name}`": overrides}
    if name == "default":
        variants["`default`, bfloat16"] = [*overrides, "experiment.precision=bfloat16"]
    if name == "late":
        variants[_NO_EARLY_ENDS] = [*overrides, "+task.end_probability=0"]
    module, upstream_overrides = UPSTREAM_COMMANDS.get(name, ("benchmarl.run", WORKLOADS[name]))
    upstream_python = ensure_upstream(upstream_folder)
    with tempfile.TemporaryDirectory() as caches:

        def time_variant(label: str, iterations: int) -> Timing:
            os.environ["BENCHMARL_CACHE_DIR"] = str(Path(caches, label))
            return time_compiled(variants[label], iterations)

        cold = {label: time_variant(label, 1) for label in variants}
        upstream, jax_seconds, ours = [], [], []
        for _ in range(rounds):
            upstream.append(
                time_training(upstream_python, [*upstream_overrides, *devices], iterations, module)
            )
            ours.append({label: time_variant(label, iterations) for label in variants})
            if (name, device) == ("small", "cpu"):
                jax_seconds.append(time_jax_loop(ensure_jaxmarl()))
    for label in variants:
        timings = [each[label] for each in ours]
        if label == _NO_EARLY_ENDS:  # This is compared with `late`, and not with upstream.
            results.add(label, seconds=median(timing.seconds for timing in timings))
            continue
        lacks_bfloat16 = "no fast bfloat16" in timings[0].output
        results.add(
            f"{label}, which this processor lacks" if lacks_bfloat16 else label,
            **summarize_rounds(upstream, [timing.seconds for timing in timings]),
            upstream_megabytes=max(timing.peak_megabytes for timing in upstream),
            megabytes=max(timing.peak_megabytes for timing in timings),
            cold_start_seconds=cold[label].startup_seconds,
        )
    if jax_seconds:
        results.add(JAX_ROW, **summarize_rounds(upstream, jax_seconds))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="how often each library is timed")
    parser.add_argument("--device", default="cpu", help="the torch device of both libraries")
    parser.add_argument(
        "--peer", type=Path, help="the virtual environment for BenchMARL; it is created if needed"
    )
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    results = ResultWriter("speed", save=args.save, device=args.device)
    for name in args.workloads or WORKLOADS:
        compare(name, args.rounds, args.device, args.peer, results)


if __name__ == "__main__":
    main()
