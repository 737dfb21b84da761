"""Compare `tune` with random search over the same space, for the same amount of training.

    python benchmarks/tuning.py [--tasks easy|hard] [--folder FOLDER] [--workers N]

The protocol was fixed before the comparison was run. On the easy tasks, nearly any search ends
close to the highest return. The hard ones were chosen by the scores of eight random draws alone, as
ones that leave room above those. Other studies and draws on them have informed the design of
`tune`, so the comparison uses seeds that those did not.

- Each task has 8 independent studies, with the default options.
- Random search trains each draw for the full budget, until it has had at least the study's frames,
  and at least its gradient steps. It takes the draw with the best score. One version has one seed
  for each draw, as the study does, and the other has two, and so half as many draws.
- Each winner is then trained on 4 new seeds, and judged by the score that the searches maximize.
- The result is the mean difference between the winners of a study, with a 95% t-interval.

Two tasks take about 50 minutes on one core. Repeating the command continues it.
"""

import contextlib
import itertools
import json
import math
import statistics
from pathlib import Path

from result_files import ResultWriter, make_parser
from scipy import stats

from benchmarl.benchmark.jobs import Job
from benchmarl.benchmark.sweep import WorkerOptions
from benchmarl.experiment.dotted_fields import list_fields
from benchmarl.hydra_config import compose_jobs
from benchmarl.storage.atomic_write import write_text
from benchmarl.tuning import StudyResults, Trial, tune
from benchmarl.tuning.default_spaces import get_default_ranges
from benchmarl.tuning.record import StudyRecord
from benchmarl.tuning.sampling import propose_settings
from benchmarl.tuning.search import N_PARTS, Schedule
from benchmarl.tuning.space import parse_space
from benchmarl.tuning.trial_runs import TrialRuns

STUDY_SEEDS = range(20, 28)
N_TRIALS, N_TEST_SEEDS, MAX_DRAWS = 27, 4, 100
SHARED = "model.num_cells=[32,32] critic_model.num_cells=[32,32] experiment.compile=never"
MAPPO = """
    algorithm=mappo task=lbf/foraging_10x10_3p_3f task.players=2 algorithm.normalize_advantages=true
    algorithm.normalize_values=true experiment.normalize_observations=true
    experiment.rewards.team_sum=true experiment.evaluation_deterministic_actions=false
    experiment.on_policy_n_envs_per_worker=150 experiment.on_policy_minibatch_size=1500
    experiment.on_policy_collected_frames_per_batch=1500 experiment.max_n_frames=27000
    task.max_steps=10
"""
OFF_POLICY = """
    experiment.off_policy_n_envs_per_worker=30 experiment.max_n_frames=5400
    experiment.off_policy_collected_frames_per_batch=300
"""


PROBLEMS = {
    "easy": {
        "MAPPO on a 5x5 LBF": f"{MAPPO} task.field_size=[5,5] task.max_num_food=1",
        "IQL on a short `navigation`": f"""
            {OFF_POLICY} algorithm=iql experiment.off_policy_n_optimizer_steps=10
            task=vmas/navigation task.n_agents=2 task.collisions=false task.max_steps=20
        """,
    },
    "hard": {
        "MAPPO on a 7x7 LBF": f"""
            {MAPPO} task.field_size=[7,7] task.max_num_food=2 experiment.evaluation_episodes=200
        """,
        "ISAC on `games/meeting`": f"""
            {OFF_POLICY} algorithm=isac task=games/meeting experiment.evaluation_episodes=200
            experiment.off_policy_n_optimizer_steps=3
        """,
    },
}
BASELINES = {"random_one": 1, "random_two": 2}  # With the number of seeds for each draw.


def score_trials(runs: TrialRuns, trials: list[Trial], seeds: list[int]) -> list[float]:
    """Train for the full budget, and return each trial's mean score, or -inf if it fails."""
    outcomes = runs.train(trials, seeds, N_PARTS)
    return [-math.inf if each.error else statistics.fmean(each.scores[0]) for each in outcomes]


def count_equal_runs(study: StudyResults, draws: list[Trial], budget: int) -> int:
    """Return how many draws have the study's frames and gradient steps, which epochs multiply."""

    def get_epochs(trial: Trial) -> int:
        return trial.settings.get("experiment.on_policy_n_minibatch_iters", 1)

    spent = sum(get_epochs(trial) * sum(trial.frames.values()) for trial in study.trials)
    totals = itertools.accumulate(get_epochs(trial) * budget for trial in draws)
    return next(
        n for n, total in enumerate(totals, 1) if total >= spent and n * budget >= study.frames
    )


def compare(job: Job, runs: TrialRuns, folder: Path, seed: int, workers: int) -> dict[str, float]:
    """Run one study and the random searches, and return their winners' scores on new seeds."""
    models = {"model_config": job.model_config, "critic_model_config": job.critic_model_config}
    options = {"trials": N_TRIALS, "folder": folder, "seed": seed, "workers": workers}
    study = tune(job.algorithm_config, job.task, job.config, **models, **options)
    space = parse_space(get_default_ranges(job.configs), list_fields(job.configs))
    assert space.keys() == study.winner.settings.keys()
    # Without earlier results, every draw is a random one.
    draws = propose_settings(space, StudyRecord(), MAX_DRAWS, STUDY_SEEDS.stop + seed)
    trials = [Trial(N_TRIALS + i, 0, settings) for i, settings in enumerate(draws)]
    n_runs = count_equal_runs(study, trials, job.budget)
    winners = {"tune": study.winner}
    for name, n_seeds in BASELINES.items():
        entrants = trials[: math.ceil(n_runs / n_seeds)]
        scores = score_trials(runs, entrants, Schedule(n_seeds, seed=seed).search_seeds)
        winners[name] = entrants[scores.index(max(scores))]
    test_seeds = [N_TEST_SEEDS * seed + i for i in range(N_TEST_SEEDS)]
    judged = {name: score_trials(runs, [trial], test_seeds)[0] for name, trial in winners.items()}
    return judged | {"full_runs": study.frames / job.budget, "random_runs": n_runs}


def summarize(studies: list[dict[str, float]]) -> dict[str, float | list[float]]:
    """Return a row's figures: means, paired differences with intervals, and each study's scores."""
    figures: dict[str, float | list[float]] = {"studies": len(studies)}
    for name in studies[0]:
        figures[name] = statistics.fmean(each[name] for each in studies)
        figures[f"{name}_by_study"] = [each[name] for each in studies]
    for name in BASELINES:
        gains = [each["tune"] - each[name] for each in studies]
        figures[f"gain_{name}"] = statistics.fmean(gains)
        figures[f"margin_{name}"] = float(stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains))
        figures[f"wins_{name}"] = sum(gain > 0 for gain in gains)
    return figures


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--folder", type=Path, default="tuning_benchmark", help="for the runs")
    parser.add_argument("--workers", type=int, default=1, help="processes that train")
    parser.add_argument("--tasks", choices=PROBLEMS, default="hard", help="see above")
    arguments = parser.parse_args()
    writer = ResultWriter("tuning", save=arguments.save)
    options = WorkerOptions(arguments.workers)
    with contextlib.ExitStack() as stack:
        problems = {}
        for label, overrides in PROBLEMS[arguments.tasks].items():
            (job,) = compose_jobs([*overrides.split(), *SHARED.split()])
            job.check(runs_here=True)
            folder = arguments.folder.resolve() / arguments.tasks / job.algorithm_name
            runs = TrialRuns([job], folder / "random", options, N_TRIALS)
            problems[label] = job, folder, stack.enter_context(contextlib.closing(runs))
        studies: dict[str, list[dict[str, float]]] = {label: [] for label in problems}
        for seed in STUDY_SEEDS:
            for label, (job, folder, runs) in problems.items():
                if not (file := folder / f"scores_{seed}.txt").exists():
                    scores = compare(job, runs, folder / f"study_{seed}", seed, arguments.workers)
                    write_text(file, json.dumps(scores))
                studies[label].append(json.loads(file.read_text()))
                if len(studies[label]) > 1:
                    writer.add(label, **summarize(studies[label]))


if __name__ == "__main__":
    main()
