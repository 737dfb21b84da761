"""Find the runs in folders and JSON files, and warn about everything that cannot be used."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarl.configuration.field_roles import MACHINE_FIELDS, NOT_IDENTIFYING
from benchmarl.configuration.presets import PRESET_KEY, TUNED
from benchmarl.errors import RecordError
from benchmarl.main_metric import RETURN, SUMMED_RETURN
from benchmarl.reporting import epymarl, marl_eval
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.storage import bsuite_logs, status_files
from benchmarl.storage.fingerprint_record import Fingerprint
from benchmarl.storage.run_identity import (
    SECTIONS,
    get_identifying_settings,
    get_non_default_settings,
    to_canonical_json,
)
from benchmarl.storage.status_files import PlannedRun, Status, SweepPlan
from benchmarl.storage.tuning_record import STUDY, TRIALS, Tuning, read_tuning

# These are the values of `Run.origin`. They appear in labels, as in "mappo (BenchMARL)".
OURS = ""
UPSTREAM = "BenchMARL"
EPYMARL = "EPyMARL"
OTHER_LIBRARY = "other library"
UNREADABLE = "settings unreadable"
REFERENCE = "reference"

MADE_WITH = "made_with"  # The key under which a reference result stores its config and platform.
# A run is short if it has less than this fraction of the expected frames. The margin is needed
# because runs with different batch sizes end at slightly different frame counts.
SHORT_RUN_FRACTION = 0.95
# A run's `superseded_*` folders hold earlier attempts at the same run.
_IGNORED_FOLDERS = re.compile(r"\..*|wandb|superseded_.*")
# Runs that record no main metric are judged like a new run of their family.
_MAIN_METRICS = {
    "lbf": SUMMED_RETURN,
    "rware": SUMMED_RETURN,
    "smax": "win_rate",
    "smacv2": "win_rate",
}
_SETTINGS_THAT_COUNT_AGENTS = {"lbf": "task.players", "rware": "task.n_agents"}


@dataclasses.dataclass(eq=False)
class Run:
    """The results of one seed of one algorithm on one task, and what is known of its settings.

    Attributes:
        algorithm: The algorithm's name, in lower case.
        task: The task, as "environment/task" in lower case.
        seed: The run's name in the file, without a "seed_" or "run_" prefix.
        evaluations: The evaluation results.
        path: The JSON file that holds the run, or Sacred's folder.
        source: The folder or file that the user passed, under which the run was found.
        origin: The library that produced the run.
        settings: The dotted settings that identify the run, or None if none are recorded.
        status: The run's status file, or an empty status.
        state: "finished", "failed", "running", "stopped", "waiting" or "unknown".
        planned: The run's entry in its sweep's plan.
        machine: Settings such as the device, which do not normally identify a run.
        is_reference: Whether this is a reference result that was added to the user's runs.
        spelling: The environment, task, algorithm and run names as the file spells them.
        fingerprint: The digests of the user's code. Older and other libraries' runs have none.
        accepted_changes: The frame count and the changes of each resume that accepted changes.
        method: The label of the algorithm with its settings. `grouping.label_runs` sets it.
        task_variant: The label of the task with its settings. `grouping.label_runs` sets it.
        has_assumed_code: Whether the run has no fingerprint and is pooled with runs that do.
        merged_settings: The settings in which its preset differs between tasks, with all values.
        main_metric: The metric by which its task is judged, unless a report asks for another.
        tuning: How much tuning its settings had.
        overrides: The settings that the user chose instead of its preset file.
        identity: A text that its other seeds share, even those without results. It may be empty.
        logged: The training metrics of an EPyMARL run. Ours stay in their files until needed.
    """

    algorithm: str
    task: str
    seed: str
    evaluations: marl_eval.Evaluations
    path: Path
    source: Path
    origin: str = OTHER_LIBRARY
    settings: dict[str, Any] | None = None
    status: Status = dataclasses.field(default_factory=Status)
    state: str = "unknown"
    planned: PlannedRun = dataclasses.field(default_factory=lambda: PlannedRun(""))
    machine: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_reference: bool = False
    spelling: tuple[str, ...] = ()
    fingerprint: Fingerprint | None = None
    accepted_changes: list[tuple[int, list[str]]] = dataclasses.field(default_factory=list)
    method: str = ""
    task_variant: str = ""
    has_assumed_code: bool = False
    merged_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    main_metric: str = RETURN
    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    overrides: frozenset[str] = frozenset()
    identity: str = ""
    logged: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def frames(self) -> int:
        """The number of frames that the run has collected."""
        return int(max(self.status.frames, *self.evaluations.frames[-1:]))

    @property
    def seconds(self) -> float:
        """The training time, or NaN if it is unknown."""
        return float(self.status.seconds or self.evaluations.seconds[-1])

    @property
    def hardware(self) -> list[Any]:
        """The processor, the number of threads and the devices, each None if it is unknown."""
        return [self.status.platform.get(name) for name in ("processor", "threads", "devices")]

    @property
    def family(self) -> str:
        """The task's family, such as "vmas"."""
        return self.task.partition("/")[0]

    @property
    def preset(self) -> str | None:
        """The name of the run's preset, if it has one."""
        return (self.settings or {}).get(PRESET_KEY)

    @property
    def cost_budget(self) -> float | None:
        """What an episode may cost on average, if the run has a budget."""
        return (self.settings or {}).get("experiment.cost.budget")

    @property
    def has_tuned_preset(self) -> bool:
        return self.preset == TUNED

    @property
    def groups(self) -> list[str]:
        """The names of the agent groups.

        Without a status file, they are inferred from the `<group>_return` metrics. In another
        library's file those count as groups only if their mean is the return.
        """
        if self.status.groups:
            return [group.lower() for group in self.status.groups]
        values = self.evaluations.values
        by_group = {
            name.removesuffix("_return"): curve
            for name, curve in values.items()
            if name.endswith("_return") and name != SUMMED_RETURN
        }
        if "return" not in values or not by_group:
            return []
        mean = np.mean([*by_group.values()], axis=0)
        is_mean = np.allclose(mean, values["return"], rtol=1e-3, atol=1e-3, equal_nan=True)
        return list(by_group) if is_mean or self.origin != OTHER_LIBRARY else []

    def has_best(self, metric: str) -> bool:
        """Return whether the run's best policy has a finite value of `metric`."""
        return bool(np.isfinite(self.evaluations.best.get(metric, np.nan)))

    def chose_best_by(self, metric: str) -> bool:
        """Return whether the run's best policy is the one with the highest value of `metric`."""
        if self.status.trains_for_budget:
            return False
        names = {metric, self.status.main_metric}
        # Within one group, the mean and the sum put policies in the same order.
        return len(names) == 1 or (names == {RETURN, SUMMED_RETURN} and len(self.groups) <= 1)

    def find_video(self) -> Path | None:
        """Return the video of the last recorded evaluation, if there is one."""
        files = self.path.with_suffix("").glob("videos/eval_video_*.mp4")
        # A symbolic link could embed any file of the user's in a page that is then shared.
        run_folder = self.path.parent.resolve()
        inside = [file for file in files if file.resolve().is_relative_to(run_folder)]
        return max(inside, key=lambda file: (len(file.name), file.name), default=None)


class Sources:
    """The runs that are found in a list of folders and JSON files.

    Attributes:
        runs: The runs that have results.
        bsuite_runs: The runs that have a bsuite log, which are not among `runs`.
        absent: The runs that were planned or started, but have no results.
        absent_seeds: Their seeds, by the `Run.identity` that they would have.
        skipped: The pairs that a sweep skipped, as "algorithm on task".
    """

    def __init__(self, paths: Sequence[Path], warnings: ReportWarnings):
        self.runs: list[Run] = []
        self.bsuite_runs: list[Run] = []
        self.absent: list[PlannedRun] = []
        self.absent_seeds: dict[str, set[str]] = collections.defaultdict(set)
        self.skipped: set[str] = set()
        self._unavailable: set[str] = set()
        self._warnings = warnings
        self._planned: dict[Path, PlannedRun] = {}
        self._files_read: set[Path] = set()
        for source in paths:
            if not source.exists():
                raise RecordError(f"{source} does not exist. Pass folders of runs, or JSON files.")
            if source.is_dir():
                for folder, files in walk_folders(source, with_trials=False):
                    self._read_folder(folder, files, source)
            elif source.name in epymarl.FILES and self._read_sacred_run(source.parent, source):
                continue
            else:
                self._read_file(source, source)
        self._find_absent_runs()

    def _read_folder(self, folder: Path, files: list[str], source: Path) -> None:
        if status_files.PLAN in files:
            try:
                plan = SweepPlan.read(folder)
            except RecordError as error:
                text = f"{error} The report cannot list planned runs that never started."
                self._warnings.add("Damaged", text)
            else:
                self._planned |= {(folder / name).resolve(): run for name, run in plan.runs.items()}
                self.skipped |= set(plan.skipped)
                self._unavailable |= set(plan.unavailable)
        if any(map(bsuite_logs.is_log, files)) and self._read_bsuite_run(folder, source):
            return
        if epymarl.is_sacred_folder(files) and self._read_sacred_run(folder, source):
            return
        for name in files:
            if name.lower().endswith(".json"):
                self._read_file(folder / name, source)
        if is_run_folder(files) and folder.resolve() not in self._planned:
            self._planned[folder.resolve()] = PlannedRun(str(folder))

    def _read_bsuite_run(self, folder: Path, source: Path) -> bool:
        """Read the settings of the bsuite run in a folder, and return whether there is one."""
        if folder.resolve() in self._files_read:
            return True
        try:
            run = _parse_bsuite_run(folder, source)
        except RecordError as error:
            self._warnings.add("Not read", str(error))
            return True
        if run is not None:
            self._files_read.add(folder.resolve())
            self.bsuite_runs.append(run)
        return run is not None

    def _read_sacred_run(self, folder: Path, source: Path) -> bool:
        """Read the run of EPyMARL in a folder, and return whether there is one."""
        if folder.resolve() in self._files_read:
            return True
        try:
            found = epymarl.read_run(folder) if (folder / epymarl.CONFIG).is_file() else None
        except RecordError as error:
            self._warnings.add("Not read", str(error))
            return True
        if found is None:
            return False
        self._files_read.add(folder.resolve())
        identity = to_canonical_json([found.algorithm, found.task, found.settings])
        if found.evaluations is None:
            self.absent_seeds[identity].add(found.seed)
            pair = f"{found.algorithm} ({EPYMARL}) on {found.task}"
            self.absent.append(PlannedRun(pair))
            kind = "Failed" if found.state == "failed" else "Missing"
            reason = found.status.error or f"{found.state}, and has logged no test return"
            self._warnings.add_for_seeds(kind, pair, [found.seed], reason)
        else:
            self.runs.append(run := Run(**vars(found), path=folder, source=source, origin=EPYMARL))
            run.identity = identity
            _normalize_task_settings(run)
        return True

    def _read_file(self, path: Path, source: Path) -> None:
        if path.resolve() in self._files_read:
            return
        self._files_read.add(path.resolve())
        try:
            nodes = list(marl_eval.iter_nodes_as_written(marl_eval.read_json(path)))
        except RecordError as error:
            self._warnings.add("Not read", str(error))
            return
        if not any(len(names) == 4 and marl_eval.is_run(node) for names, node in nodes):
            self._warnings.add_about("Skipped", str(path), "no results in marl-eval's format")
            return
        for names, node in nodes:
            try:
                run = parse_run(names, node, path, source)
            except ValueError as error:
                where = "/".join(marl_eval.normalize_names(names))
                self._warnings.add("Not read", f"{where} in {path}: {error}.")
                continue
            attach_metadata(run, node, self._warnings, is_only_run=len(nodes) == 1)
            if run.origin == OURS:
                run.planned = self._planned.get(path.parent.resolve(), run.planned)
            if run.planned.settings:
                run.identity = to_canonical_json(run.planned.settings)
            if run.evaluations.return_name == marl_eval.TRAINING_RETURN:
                text = f"it has only {marl_eval.TRAINING_RETURN}, the return while exploring"
                self._warnings.add_about("Scores", f"{run.algorithm} in {path}", text)
            self.runs.append(run)

    def _find_absent_runs(self) -> None:
        """Fill `absent`, and warn of each such run and of each skipped pair."""
        seeds_by_warning, labels = (
            collections.defaultdict(list),
            status_files.label_runs(self._planned),
        )
        present = {run.path.parent.resolve() for run in (*self.runs, *self.bsuite_runs)}
        for folder in self._planned.keys() - present:
            planned = self._planned[folder]
            self.absent.append(planned)
            self._add_absent_seed(folder, planned)
            status = Status.read_or_failed(folder)
            state = status.state(folder, planned.budget)
            reason = {
                "failed": status.error,
                "finished": "no evaluation could be read",
                "waiting": "not started",
            }.get(state, f"{state}, not evaluated yet")
            seeds_by_warning[state == "failed", labels[folder], reason].append(planned.seed)
        for (has_failed, label, reason), seeds in sorted(seeds_by_warning.items()):
            kind = "Failed" if has_failed else "Missing"
            self._warnings.add_for_seeds(kind, label, seeds, str(reason))
        for pair in sorted(self.skipped):
            self._warnings.add_about("Skipped", pair, "they have no action type in common")
        for pair in sorted(self._unavailable):
            self._warnings.add_about("Skipped", pair, "the task's data could not be downloaded")

    def _add_absent_seed(self, folder: Path, planned: PlannedRun) -> None:
        settings, seed = planned.settings, planned.seed
        if not settings:  # It is not part of a sweep.
            with contextlib.suppress(RecordError, KeyError, TypeError, AttributeError, ValueError):
                saved = read_saved_config(folder)
                settings, seed = get_non_default_settings(saved), saved["seed"]
        self.absent_seeds[to_canonical_json(settings)].add(str(seed))


def walk_folders(root: Path, *, with_trials: bool = True) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder at or below `root` once, with its files' names, in sorted order.

    Without `with_trials`, the runs of tuning studies are skipped.
    """
    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not _IGNORED_FOLDERS.fullmatch(name))
        if STUDY in files and TRIALS in subfolders and not with_trials:
            subfolders.remove(TRIALS)
        yield Path(folder), sorted(name for name in files if not name.startswith("."))


def is_run_folder(files: list[str]) -> bool:
    """Return whether a folder with these file names belongs to one of our runs."""
    return status_files.STATUS in files


def parse_run(names: tuple[str, ...], node: Any, path: Path, source: Path) -> Run:
    """Return the run that a file has under the keys `names`. Raise `ValueError` if it is none."""
    if len(names) < 4 or not marl_eval.is_run(node):
        raise ValueError("it is not a run")
    evaluations = marl_eval.parse_evaluations(node)
    if not len(evaluations.frames):
        raise ValueError("it has no evaluation")
    environment, task, algorithm, seed = marl_eval.normalize_names(names)
    seed = re.sub(r"^(seed|run)_?", "", seed) or seed
    return Run(algorithm, f"{environment}/{task}", seed, evaluations, path, source, spelling=names)


def attach_metadata(run: Run, node: Any, warnings: ReportWarnings, *, is_only_run: bool) -> None:
    """Fill in a run's origin, settings and status, from its node or from the files beside it.

    The files beside a JSON file describe a run only if it is the only run in that file.
    """
    try:
        if MADE_WITH in node:
            _attach_reference_metadata(run, node[MADE_WITH])
        elif is_only_run:
            _attach_folder_metadata(run)
    except RecordError as error:
        warnings.add("Damaged", f"{error} The run is reported without that file.")
        run.origin = OURS if run.settings else UNREADABLE
    if run.origin in (OURS, REFERENCE):
        _normalize_task_settings(run)
    _attach_main_metric(run)


def _normalize_task_settings(run: Run) -> None:
    """Make the settings of LBF and RWARE runs equal exactly if they played the same game."""
    if run.settings is None or run.family not in ("lbf", "rware"):
        return
    if "task.backend" in run.settings:
        run.machine["backend"] = run.settings.pop("task.backend")
    overrides = run.settings.get("experiment.evaluation_task_overrides") or {}
    if run.settings.get("task.force_coop") and overrides.get("force_coop", True):
        run.settings.pop("task.rules", None)  # Both rules give such food the same level.


def _attach_main_metric(run: Run) -> None:
    """Set the run's main metric, and compute its summed return if only the mean is stored."""
    evaluations, settings = run.evaluations, run.settings or {}
    usual = _MAIN_METRICS.get(run.family, RETURN)
    if run.status.n_agents:  # It is recorded together with the main metric.
        run.main_metric = run.status.main_metric
    elif SUMMED_RETURN in evaluations.values:
        run.main_metric = SUMMED_RETURN
    elif run.origin in (OURS, REFERENCE) or usual in evaluations.per_episode_metrics:
        is_shared = str(settings.get("task.reward_type")).lower() == "global"
        run.main_metric = RETURN if is_shared else usual
    if run.main_metric == SUMMED_RETURN:
        weights = {f"{group}_return".lower(): n for group, n in _count_agents(run).items()}
        if len(weights) == 1:
            weights = {RETURN: sum(weights.values())}
        if weights and weights.keys() <= evaluations.values.keys():
            evaluations.add_metric(SUMMED_RETURN, weights)


def _count_agents(run: Run) -> dict[str, int]:
    """Return the number of agents in each group, or {} if it is unknown."""
    settings = run.settings or {}
    if run.status.n_agents or run.origin not in (OURS, REFERENCE):
        return run.status.n_agents
    if group_map := settings.get("task.group_map"):
        return {group: len(agents) for group, agents in group_map.items()}
    count = settings.get(_SETTINGS_THAT_COUNT_AGENTS.get(run.family, ""))
    return {"agent": count} if isinstance(count, int) else {}


def read_saved_config(folder: Path) -> dict[str, Any]:
    """Return a run's `config.yaml` with its sweep's extras, or {} if the run is not ours."""
    path, extras = folder / status_files.CONFIG, folder / status_files.EXTRAS
    saved = status_files.read_record(path) if path.is_file() else {}
    if "run_id" not in saved:
        return {}
    return saved | {"extras": status_files.read_record(extras) if extras.is_file() else {}}


def _attach_folder_metadata(run: Run) -> None:
    folder = run.path.parent
    saved = read_saved_config(folder)
    if saved.get("name") != run.path.stem:
        if folder.name == run.path.stem and (settings := _read_hydra_settings(folder.parent)):
            run.origin, run.settings = UPSTREAM, settings
        return
    _attach_settings_and_status(run, saved)
    _append_final_evaluation(run)
    _attach_seconds(run)


def _parse_bsuite_run(folder: Path, source: Path) -> Run | None:
    """Return the run in a folder, with no evaluations. bsuite's log is what it is scored by."""
    if not (saved := read_saved_config(folder)):
        return None
    path = folder / status_files.CONFIG
    try:
        algorithm = saved["algorithm"]["class"].rpartition(":")[2].lower().removesuffix("config")
        task, seed = f"bsuite/{saved['task']['name'].lower()}", str(saved["seed"])
    except (KeyError, TypeError, AttributeError) as error:
        raise RecordError(f"{path} is incomplete ({error!r}).") from error
    nothing = marl_eval.Evaluations(np.zeros(0), np.zeros(0), {}, {}, RETURN)
    run = Run(algorithm, task, seed, nothing, path, source)
    _attach_settings_and_status(run, saved)
    return run


def _attach_settings_and_status(run: Run, saved: dict[str, Any]) -> None:
    folder = run.path.parent
    try:
        run.origin, run.settings = OURS, get_identifying_settings(saved)
        run.tuning = read_tuning(saved, run.algorithm, run.task)
        run.identity = to_canonical_json(get_non_default_settings(saved))
        fields = saved["experiment"]["fields"]
        run.overrides = frozenset(fields.get("tuning.overrides") or ())
        run.machine = {f"experiment.{name}": fields.get(name) for name in MACHINE_FIELDS}
        run.fingerprint = Fingerprint.read(saved)
        run.accepted_changes = [
            (int(each["frames"]), sorted(map(str, each["changes"])))
            for each in saved.get("accepted_changes") or ()
        ]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise RecordError(f"{folder / status_files.CONFIG} is incomplete ({error!r}).") from error
    if (folder / status_files.STATUS).exists():
        run.status = Status.read(folder)
        run.state = run.status.state(folder)


def _read_hydra_settings(folder: Path) -> dict[str, Any]:
    """Read the settings of a BenchMARL run from Hydra's copy, since its own record is a pickle."""
    path = folder / ".hydra" / "config.yaml"
    config = status_files.read_record(path) if path.is_file() else {}
    flat = {}
    for section in (name for name in SECTIONS if isinstance(config.get(name), dict)):
        flat[section] = config[section].pop("name", None)
        flat |= {f"{section}.{name}": value for name, value in config[section].items()}
    return {name: value for name, value in flat.items() if name not in NOT_IDENTIFYING}


def _attach_reference_metadata(run: Run, made_with: Any) -> None:
    try:
        settings = get_identifying_settings(made_with["config"])
        run.tuning = read_tuning(made_with["config"], run.algorithm, run.task)
        status = Status(
            platform=dict(made_with["platform"]),
            main_metric=str(made_with.get("main_metric", RETURN)),
            n_agents=dict(made_with.get("n_agents", {})),
        )
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise RecordError(f"{MADE_WITH} in {run.path} is incomplete ({error!r}).") from error
    run.origin, run.settings, run.state = REFERENCE, settings, "finished"
    run.status = status


def _append_final_evaluation(run: Run) -> None:
    """Add the evaluation at the run's end, which the JSON lacks if it fell between intervals."""
    evaluations, final = run.evaluations, run.status.final_evaluation
    if final and run.status.frames > evaluations.frames[-1]:
        last = marl_eval.parse_evaluations({"step_0": {**final, "step_count": run.status.frames}})
        evaluations.frames = np.append(evaluations.frames, last.frames)
        evaluations.seconds = np.append(evaluations.seconds, np.nan)
        evaluations.values = {
            metric: np.append(curve, last.values.get(metric, np.nan))
            for metric, curve in evaluations.values.items()
        }


def _attach_seconds(run: Run) -> None:
    """Read the training time at each evaluation, which our runs log outside the JSON."""
    path = run.path.with_suffix("") / status_files.SECONDS
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    logged = {int(f): float(s) for f, s in re.findall(r"(\d+),(\d+\.\d+)\n", text)}
    by_frames = {run.status.frames: run.status.seconds} | logged
    run.evaluations.seconds = np.array([by_frames.get(f, np.nan) for f in run.evaluations.frames])
