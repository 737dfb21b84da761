"""Run a study: check the request against the folder, search, and write the preset and the page."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.benchmark.jobs import Job
from benchmarl.benchmark.sweep import WorkerOptions
from benchmarl.collective import refuse_under_torchrun
from benchmarl.configuration.fields import PathLike, check_value, read_yaml
from benchmarl.configuration.limits import MAX_RUNS
from benchmarl.configuration.presets import PRESET_FILE, PRESETS
from benchmarl.environments import Task, TaskClass
from benchmarl.errors import ConfigError, FolderInUseError
from benchmarl.experiment import Callback, ExperimentConfig
from benchmarl.experiment.dotted_fields import list_fields
from benchmarl.experiment.preset_files import is_plain, make_preset, to_plain
from benchmarl.experiment.recommended_settings import name_task
from benchmarl.formatting import format_count, format_table, log_message
from benchmarl.models import MlpConfig, ModelConfig
from benchmarl.storage.fingerprint_record import Fingerprint, describe_changes, summarize
from benchmarl.storage.lock import lock_run_folder
from benchmarl.storage.outputs import Output, make_superseded_folder
from benchmarl.storage.run_identity import get_non_default_settings, to_canonical_json
from benchmarl.storage.status_files import PLAN, STATUS, label_runs
from benchmarl.storage.tuning_record import STUDY, TRIALS
from benchmarl.tuning.default_spaces import get_default_ranges
from benchmarl.tuning.page import PAGE, StudyView
from benchmarl.tuning.record import StudyRecord, Trial
from benchmarl.tuning.sampling import N_RANDOM_TRIALS, require_optuna
from benchmarl.tuning.search import Schedule, Search
from benchmarl.tuning.space import Space, format_value, parse_space
from benchmarl.tuning.trial_runs import TrialRuns, count_frames, find_cost_budget


@dataclasses.dataclass
class StudyResults:
    """The results of a study.

    Attributes:
        folder: The study's folder.
        preset: The file with the winner's settings, for `ExperimentConfig(preset=...)`.
        page: The HTML page about the study.
        winner: The best trial.
        trials: All trials, in the order of their numbers.
        frames: The frames that all trials have trained for together.
    """

    folder: Path
    preset: Path
    page: Path
    winner: Trial
    trials: list[Trial]
    frames: int


@dataclasses.dataclass
class SpaceRequest:
    """The `space` and the `ranges` of `tune`, and the settings that a command line has fixed."""

    space: Mapping[str, Any] | PathLike | None = None
    ranges: Mapping[str, Any] | None = None
    fixed: Collection[str] = ()


def tune(
    algorithm_config: AlgorithmConfig,
    tasks: TaskClass | Task | Sequence[TaskClass | Task],
    experiment_config: ExperimentConfig | None = None,
    *,
    trials: int = 27,
    folder: PathLike = "study",
    model_config: ModelConfig | None = None,
    critic_model_config: ModelConfig | None = None,
    callbacks: Sequence[type[Callback] | tuple[type[Callback], dict[str, Any]]] = (),
    space: Mapping[str, Any] | PathLike | None = None,
    ranges: Mapping[str, Any] | None = None,
    seeds: int = Schedule.seeds,
    rungs: int = Schedule.rungs,
    round_size: int = Schedule.round_size,
    seed: int = 0,
    workers: int | None = None,
    together: int | None = None,
    ray_address: str | None = None,
    gpus_per_run: float | None = None,
) -> StudyResults:
    """Search for the settings that maximize the tasks' main metric, and write them as a preset.

    Calling it again with the same folder continues the study.

    Args:
        algorithm_config: The algorithm to tune.
        tasks: One task, or several on which the same settings have to do well.
        experiment_config: The settings that all trials share, with a trial's full budget.
        trials: The number of settings to try in all, including those that the configs have.
        folder: The study's folder.
        model_config: The actor's model. None leaves it to the preset, or is an MLP.
        critic_model_config: The critic's model. By default, a copy of `model_config`.
        callbacks: The classes of the runs' callbacks, each alone or with its keyword arguments.
        space: The range of each setting to search, by dotted name, or a YAML file of those. A range
            is a list of values, or a text such as `"tag(log,interval(1e-4,1e-2))"`. By default it
            is the space of the algorithm's family, without the fields that you have set.
        ranges: Ranges to add to the space, or to replace some of its own.
        seeds: The number of seeds of every trial. Finalists are averaged over three times as many.
        rungs: 2 stops poor trials at a third of the budget, 3 also at a ninth, and 1 never.
        round_size: The number of trials that train at the same time, after the first round.
        seed: The study's own seed, from which its draws and its tuning seeds follow.
        workers: How many processes train, as in `Benchmark.run`.
        together: How many runs one worker trains in lockstep, as in `Benchmark.run`.
        ray_address: The `HOST:PORT` of a running Ray cluster that shares the folder.
        gpus_per_run: The fraction of a GPU for each worker on a `cuda` device. By default 1.

    Returns:
        The trials, the winner, and the paths of the preset and the page.

    Raises:
        ConfigError: If a config or a range is not valid, or the folder holds a different study.
        BenchmarlError: If every trial fails.
    """
    model = MlpConfig().mark_placeholder() if model_config is None else model_config
    recipes = [each if isinstance(each, tuple) else (each, {}) for each in callbacks]
    for cls, _ in recipes:
        check_value("An item of callbacks", cls, type, {"subclass_of": Callback})
    jobs = [
        Job(
            task.get_from_yaml() if isinstance(task, Task) else task,
            algorithm_config,
            model,
            seed,
            ExperimentConfig() if experiment_config is None else experiment_config,
            critic_model_config or copy.deepcopy(model),
            recipes,
        )
        for task in (tasks if isinstance(tasks, Sequence) else [tasks])
    ]
    schedule = Schedule(seeds, rungs, round_size, seed)
    options = WorkerOptions(workers, ray_address, gpus_per_run, together)
    return run_study(jobs, folder, trials, SpaceRequest(space, ranges), schedule, options)


def run_study(
    jobs: Sequence[Job],
    folder: PathLike,
    n_trials: int,
    request: SpaceRequest,
    schedule: Schedule,
    options: WorkerOptions,
) -> StudyResults:
    """Start or continue the study in `folder`. `jobs` has the user's settings for each task."""
    refuse_under_torchrun("A study")
    require_optuna()
    n_trials = check_value("trials", n_trials, int, {"at_least": 2, "at_most": MAX_RUNS})
    path = Path(folder).expanduser().resolve()
    # This comes before a preset file fills fields, which stay open to the search.
    given = _check_jobs(jobs, runs_here=options.ray_address is None)
    most_runs = max(schedule.round_size, N_RANDOM_TRIALS) * schedule.seeds
    runs = TrialRuns(jobs, path / TRIALS, options, most_runs)
    space = _choose_space(jobs[0], request, given)
    _check_space(space, jobs, runs)
    output = Output(path, PRESET_FILE, "tune in another folder")
    with _claim(path), contextlib.closing(runs):
        record = _open_record(path, jobs, space, schedule)
        output.check([PAGE])
        if not record.trials:
            _set_aside_runs(path)
        log_message(_describe_start(path, record, n_trials, jobs, space))

        def save() -> None:
            for pair, groups in runs.mixed_groups.items():
                _add_note(
                    record,
                    f"The score of {pair} is the mean return of the groups {', '.join(groups)}. If "
                    "they compete, it says little: fix one side with experiment.opponents.",
                )
            record.write(path)
            finalists = record.list_finalists()
            ended = (trial for trial in record.trials if trial.state != "running")
            runs.discard_checkpoints(trial for trial in ended if trial not in finalists)

        start = _read_start(jobs[0], space)
        winner = Search(record, space, start, schedule, runs.train, save).run(n_trials)
        save()
        preset = _format_preset(record, winner, jobs, runs, schedule)
        labels = label_runs({i: job.planned for i, job in enumerate(jobs)})
        tasks = [labels[i].partition(" on ")[2] for i in range(len(jobs))]
        metrics = [job.task.main_metric for job in jobs]
        algorithm, findings = jobs[0].algorithm_name, runs.describe_findings(winner)
        view = StudyView(record, space, schedule, algorithm, tasks, metrics, preset, findings)
        output.write({PRESET_FILE: preset.encode(), PAGE: view.render_page().encode()})
    print(view.summarize(), f"Page:   {path / PAGE}", f"Preset: {output.path}", sep="\n")
    return StudyResults(path, output.path, path / PAGE, winner, record.trials, record.frames)


def _check_jobs(jobs: Sequence[Job], *, runs_here: bool) -> set[str]:
    """Check the jobs and apply their presets. Return the settings that the user has given."""
    if not jobs:
        raise ConfigError("The study has no task. Give one, or a list of them.")
    unchanged = jobs[0].configs
    for job in jobs:
        job.check(runs_here=runs_here)
        if not job.has_common_action_type:
            raise ConfigError(f"{job.pair} cannot train: they have no action type in common.")
        if job.config.record_to is not None:
            raise ConfigError("All trials would record to experiment.record_to. Leave it out.")
    if len({job.name for job in jobs}) < len(jobs):
        raise ConfigError("The study lists a task twice, with the same settings.")
    for line in dict.fromkeys(line for job in jobs for line in job.startup_messages):
        log_message(line)
    return {key for key, field in list_fields(unchanged).items() if field.is_set}


def _choose_space(job: Job, request: SpaceRequest, given: set[str]) -> Space:
    fields, ranges = list_fields(job.configs), request.space
    if ranges is None:
        defaults = get_default_ranges(job.configs)
        ranges = {key: text for key, text in defaults.items() if key not in given}
    elif not isinstance(ranges, Mapping):
        ranges = read_yaml(Path(ranges).expanduser())
    space = {k: kind for k, kind in parse_space(ranges, fields).items() if k not in request.fixed}
    space |= parse_space(check_value("ranges", request.ranges or {}, dict, {}), fields)
    if not space:
        raise ConfigError(
            "There is nothing to search, since every setting has one value. Give one a range, as "
            'in "experiment.lr=tag(log,interval(1e-4,1e-2))".'
        )
    return dict(sorted(space.items()))  # The order of the draws follows this one.


def _check_space(space: Space, jobs: Sequence[Job], runs: TrialRuns) -> None:
    """Try the ends of each range, so that a bad one is found before anything trains."""
    if any(key.startswith("experiment.cost.") for key in space):
        raise ConfigError(
            "experiment.cost says what the problem is, so it cannot be searched. Give its options "
            "one value each."
        )
    for base in jobs:
        if missing := space.keys() - list_fields(base.configs).keys():
            raise ConfigError(f"{base.pair} has no {min(missing)}. Choose one model for all tasks.")
        for key, kind in space.items():
            for value in kind.extremes:
                try:
                    job = runs.make_job(base, {key: value})
                except ConfigError as error:
                    raise ConfigError(f"In the range {key}={kind}: {error}") from error
                if count_frames(job) != count_frames(base):
                    raise ConfigError(
                        f"With experiment.max_n_iters, {key} would change a trial's budget. Give "
                        "the budget as experiment.max_n_frames."
                    )


def _read_start(job: Job, space: Space) -> dict[str, Any]:
    """Return the values that the searched settings have in the user's configs."""
    fields = list_fields(job.configs)
    values = {key: to_plain(fields[key].value) for key in space}
    return {key: v if is_plain(v) else type(v).__name__ for key, v in values.items()}


@contextlib.contextmanager
def _claim(path: Path) -> Iterator[None]:
    """Create and lock the study's folder, unless it is in use for something else."""
    if path.exists() and not path.is_dir():
        raise ConfigError(f"{path} is a file. Give the study a folder.")
    if not (path / STUDY).exists() and any((path / n).exists() for n in (PLAN, STATUS, TRIALS)):
        raise ConfigError(f"{path} holds runs, but no study. Give the study a folder of its own.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = lock_run_folder(path)
    except FolderInUseError:
        raise FolderInUseError(f"Another process is running the study in {path}.") from None
    try:
        yield
    finally:
        lock.release()


def _open_record(path: Path, jobs: Sequence[Job], space: Space, schedule: Schedule) -> StudyRecord:
    """Return the folder's record if it is of the same study, or a new one if it has no trial."""
    record, definition = StudyRecord.read(path), _define(jobs, space, schedule)
    code = [job.code[0].serialize() for job in jobs]
    if not record.trials:
        return StudyRecord(definition, code, cost_budget=find_cost_budget(jobs[0]))
    differences = [
        f"{key} was {record.definition.get(key, 'not given')}, and is now "
        f"{definition.get(key, 'not given')}"
        for key in record.definition | definition
        if record.definition.get(key) != definition.get(key)
    ]
    if differences:
        raise ConfigError(
            f"{path} holds a different study: {summarize(differences)}. Repeat its command, or "
            "use a new folder."
        )
    changes: list[str] = []
    for job, saved in zip(jobs, record.code, strict=True):
        if (before := Fingerprint.read(saved)) is not None:
            changes += describe_changes(before.find_changes(*job.code))
    if changes:
        text = summarize(list(dict.fromkeys(changes)))
        if not jobs[0].config.resume.accept_changes:
            raise ConfigError(
                f"The study in {path} was made with other code: {text}. Use a new folder, or set "
                "experiment.resume.accept_changes=true to keep its trials."
            )
        record.code = code
        _add_note(record, f"Trials up to {len(record.trials) - 1} began before this edit: {text}.")
    return record


def _set_aside_runs(path: Path) -> None:
    """Move away the runs of a study that has failed, which a new one would take for its own."""
    if (path / TRIALS).exists():
        aside = make_superseded_folder(path)
        (path / TRIALS).rename(aside / TRIALS)
        log_message(f"The study starts again. The runs of the failed one are kept in {aside}.")


def _define(jobs: Sequence[Job], space: Space, schedule: Schedule) -> dict[str, str]:
    """Return all that makes two commands the same study. The trials and the workers may differ."""
    definition = {"the list of tasks": ", ".join(name_task(job.task) for job in jobs)}
    definition |= {name: str(getattr(schedule, name)) for name in ("seed", "seeds", "rungs")}
    definition |= {f"the range of {key}": str(kind) for key, kind in space.items()}
    for number, job in enumerate(jobs, start=1):
        settings = get_non_default_settings(job.saved) | {"the budget": count_frames(job)}
        suffix = f" on task {number}" if number > 1 else ""
        definition |= {key + suffix: to_canonical_json(value) for key, value in settings.items()}
    return definition


def _describe_start(
    path: Path, record: StudyRecord, n_trials: int, jobs: Sequence[Job], space: Space
) -> str:
    start, total = _read_start(jobs[0], space), max(n_trials, len(record.trials))
    rows = [
        [f"  {key}", str(kind), f"from {format_value(start[key])}"] for key, kind in space.items()
    ]
    n_ended = sum(trial.state != "running" for trial in record.trials)
    return (
        f"{format_count(total, 'trial')} in {path}, of which {n_ended} have ended. The full budget "
        f"is {' and '.join(dict.fromkeys(f'{count_frames(job):,}' for job in jobs))} frames a run. "
        f"Searching:\n{format_table(rows)}"
    )


def _add_note(record: StudyRecord, text: str) -> None:
    if text not in record.notes:
        record.notes.append(text)
        log_message(text)


def _format_preset(
    record: StudyRecord, winner: Trial, jobs: Sequence[Job], runs: TrialRuns, schedule: Schedule
) -> str:
    """Return the text of `preset.yaml`: the winner's settings, and the effort that found them."""
    config = jobs[0].config
    earlier = config.tuning  # The study may have started from the preset of another.
    seeds = schedule.search_seeds
    seeds += schedule.retest_seeds if any(trial.retest for trial in record.trials) else []
    settings = winner.settings if winner.number > 0 else {}
    configs = {name_task(job.task): runs.make_job(job, settings).configs for job in jobs}
    effort = {
        "algorithm": jobs[0].algorithm_name,
        "tasks": list(configs),
        "trials": earlier.trials + len(record.trials),
        "seeds": sorted({*earlier.seeds, *seeds}),
        "frames": earlier.frames + record.frames,
        "started_from": config.preset if config.preset in PRESETS else earlier.started_from,
    }
    content, left_out = make_preset(configs, effort)
    header = (
        f"# The settings of trial {winner.number}, the winner of a study by `benchmarl tune`.\n"
    )
    if left_out:
        reminder = f"A preset cannot hold {', '.join(left_out)}. Set that as you did for the study."
        log_message(reminder)
        header += f"# {' '.join(reminder.split())}\n"
    return header + yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
