"""Train MAPPO and MAPPO-Lagrangian on vmas/balance with a speed limit, and record their costs.

    python benchmarks/cost_budget.py [--algorithms mappo mappo_lagrangian] [--seeds 0 1 2]

Each step in which the package is faster than the limit costs 1.
"""

import tempfile

from result_files import ResultWriter, make_parser
from vmas.scenarios.balance import Scenario

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import VmasTask, from_vmas
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.reporting import write_report

SPEED_LIMIT, BUDGET, FRAMES = 0.06, 10.0, 1_200_000


class BalanceWithLimit(Scenario):
    """VMAS's balance, with the info "speeding"."""

    def info(self, agent):
        return {"speeding": (self.package.state.vel.norm(dim=-1) > SPEED_LIMIT).float()}


def train(algorithm: str, seed: int) -> dict[str, float]:
    """Return the mean return and cost of the best and the final policy, which sample actions."""
    task = from_vmas(BalanceWithLimit, **VmasTask.BALANCE.get_from_yaml().config)
    with tempfile.TemporaryDirectory() as folder:
        config = ExperimentConfig(
            preset="tuned",
            cost={"info": "speeding", "budget": BUDGET},
            max_n_frames=FRAMES,
            evaluation_deterministic_actions=False,
            save_folder=folder,
        )
        Experiment(task, algorithm_config_registry[algorithm](), None, seed, config).run()
        report = write_report(folder, score="best")
    policies = {"best": report.scores, "final": report.final_scores}
    return {
        f"{policy}_{metric}": by_seed[str(seed)]
        for policy, scores in policies.items()
        for (_, _, metric), by_seed in scores.items()
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--algorithms", nargs="+", default=["mappo", "mappo_lagrangian"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    results = ResultWriter("cost_budget", save=args.save)
    for name in args.algorithms:
        runs = [train(name, seed) for seed in args.seeds]
        results.add(f"`{name}`", **{key: [run[key] for run in runs] for key in runs[0]})


if __name__ == "__main__":
    main()
