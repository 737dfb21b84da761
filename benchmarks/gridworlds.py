"""Time Level-Based Foraging and RWARE on one core, against their original packages.

    python benchmarks/gridworlds.py [--parts simulator training ties] [--seconds 20]

`simulator` plays random actions in 1,024 environments. `training` trains MAPPO with
`preset=papoudakis2021`. The two back ends alternate, so that the machine's drift cancels. `ties`
counts how often RWARE's package breaks a tie between robots differently. Use an idle machine.
"""

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from result_files import ROOT, ResultWriter, make_parser

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import TaskClass, task_config_registry
from benchmarl.evaluation.check_task import open_random_collector
from benchmarl.experiment import Experiment, ExperimentConfig

FORAGING, WAREHOUSE = "lbf/foraging_8x8_2p_2f_coop", "rware/tiny_4ag"
BACKENDS = ("torch", "original")
N_ENVS, ROUNDS = 1024, 4
# Trained agents finish an LBF episode in a few steps. A batch of ten episodes is then smallest, and
# training slowest, so that is what is timed.
PRETRAINING_FRAMES = {FORAGING: 1_000_000, WAREHOUSE: 5000}
TIE_CASES = {
    "`tiny_4ag`": {},
    "`tiny_4ag` with 19 robots": {"n_agents": 19, "request_queue_size": 19},
}
TIE_STEPS = 20_000


def make_task(name: str, backend: str) -> TaskClass:
    task = task_config_registry[name].get_from_yaml()
    task.config["backend"] = backend
    return task


def compare(advances: list[Callable[[], int]], seconds: float) -> dict[str, float]:
    """Alternate between the back ends' functions, each of which returns the frames it has made."""
    frames, times = [0, 0], [0.0, 0.0]
    for is_timed in (False, *[True] * ROUNDS):
        for i, advance in enumerate(advances):
            # The untimed round is longer, so that it compiles all that the others use.
            start, made, calls = time.perf_counter(), 0, 0
            while time.perf_counter() - start < seconds / ROUNDS or (
                not is_timed and i == 0 and calls < 100
            ):
                made, calls = made + advance(), calls + 1
            if is_timed:
                frames[i], times[i] = frames[i] + made, times[i] + time.perf_counter() - start
    ours, original = (made / spent for made, spent in zip(frames, times, strict=True))
    return {"frames_per_second": ours, "original_per_second": original, "speedup": ours / original}


def time_simulator(name: str, seconds: float) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        tasks = (make_task(name, backend) for backend in BACKENDS)
        collectors = [stack.enter_context(open_random_collector(task, N_ENVS)) for task in tasks]
        return compare([lambda c=c: c.collect().numel() for c in collectors], seconds)


def time_training(name: str, seconds: float) -> dict[str, float]:
    def build(backend: str, **options: object) -> Experiment:
        config = ExperimentConfig(
            preset="papoudakis2021", num_threads=1, compile="always", save_folder=folder, **options
        )
        return Experiment(make_task(name, backend), MappoConfig(), None, 0, config)

    def advance(run: Experiment) -> int:
        before = run.total_frames
        run.step()
        return run.total_frames - before

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        trained = build("torch", max_n_frames=PRETRAINING_FRAMES[name], evaluation=False)
        trained.run()
        runs = [build(backend, init_from=str(trained.folder_name)) for backend in BACKENDS]
        for run in runs:
            stack.callback(run.close)
        return compare([lambda run=run: advance(run) for run in runs], seconds)


def count_ties(options: dict[str, int]) -> dict[str, float]:
    sys.path.append(str(ROOT / "test"))
    from support.gridworlds import make_pair, step_warehouses

    rules, make_original = make_pair(WAREHOUSE, options)
    originals = [make_original() for _ in range(TIE_STEPS // rules.max_steps)]
    for seed, env in enumerate(originals):
        env.reset(seed=seed)
    counts = step_warehouses(rules, originals, rules.max_steps)
    return {
        key.replace(" ", "_"): 100 * counts[key] / TIE_STEPS for key in ("tie", "other outcome")
    }


def main() -> None:
    parser = make_parser(__doc__)
    parts = ["simulator", "training", "ties"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seconds", type=float, default=20, help="the time of each measurement")
    args = parser.parse_args()
    torch.set_num_threads(1)
    speeds = ResultWriter("gridworlds", save=args.save)
    for part, measure in (("simulator", time_simulator), ("training", time_training)):
        for name in (FORAGING, WAREHOUSE) if part in args.parts else ():
            speeds.add(f"`{name}`, {part}", **measure(name, args.seconds))
    if "ties" in args.parts:
        ties = ResultWriter("ties", save=args.save)
        for label, options in TIE_CASES.items():
            ties.add(label, **count_ties(options))


if __name__ == "__main__":
    main()
