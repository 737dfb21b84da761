"""Print a run's resident memory over many iterations (Linux).

python benchmarks/memory.py [WORKLOAD] [--iterations 200]
"""

import argparse
import resource
import tempfile
from pathlib import Path

import hydra
from workloads import WORKLOADS

from benchmarl.hydra_config import load_experiment_from_hydra


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="small")
    parser.add_argument("--iterations", type=int, default=200)
    arguments = parser.parse_args()
    overrides = [*WORKLOADS[arguments.workload], "experiment.compile=always"]
    with hydra.initialize_config_module("benchmarl.conf", version_base=None):
        cfg = hydra.compose("config", overrides, return_hydra_config=True)
    with tempfile.TemporaryDirectory() as folder:
        cfg.experiment.save_folder = folder
        experiment = load_experiment_from_hydra(cfg, cfg.hydra.runtime.choices["task"])
        for iteration in range(1, arguments.iterations + 1):
            experiment.step()
            if iteration % max(arguments.iterations // 10, 1) == 0:
                print(f"iteration {iteration}: {resident_megabytes():.0f} MB", flush=True)
        experiment.close()


if __name__ == "__main__":
    main()
