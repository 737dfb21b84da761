"""Read the folders that EPyMARL and PyMARL write with Sacred, one for each run.

`config.json` has the settings, and `run.json` the state. `metrics.json` has the `steps`, `values`
and `timestamps` of each statistic. PyMARL writes only `info.json`, with a list `<name>` of values
and a list `<name>_T` of steps. A step counts environment steps in training, like our frames.

Sacred encodes these files with jsonpickle, whose decoder can run code. They are read as plain JSON.
"""

from __future__ import annotations

import dataclasses
import datetime
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarl.configuration.fields import read_yaml
from benchmarl.configuration.registry import conf_folder
from benchmarl.errors import RecordError
from benchmarl.main_metric import RETURN, SUMMED_RETURN
from benchmarl.reporting.marl_eval import Evaluations, read_json
from benchmarl.storage.status_files import Status

CONFIG, RUN, METRICS, INFO = FILES = "config.json", "run.json", "metrics.json", "info.json"
_WIN_RATE = "win_rate"
_STARCRAFT_FAMILIES = {"sc2": "smac", "sc2v2": "smacv2", "smaclite": "smaclite"}
# These settings change what is logged, where, and for how long, but not what is learned.
_NOT_IDENTIFYING = re.compile(
    r"name|seed|env|env_args|t_max|label|repeat_id|hypergroup|evaluate|render|test_nepisode|"
    r"(test|.*log)_interval|local_results_path|buffer_cpu_only|use_(cuda|tensorboard|wandb)|"
    r"(wandb|save)_.*"
)
_LBF = re.compile(r"foraging(-2s)?-(\d+x\d+)-(\d+)p-(\d+)f([\w-]*)-v(\d+)")
_RWARE = re.compile(r"rware-(\w+)-(\d+)ag([\w-]*)-v\d+")
_MPE = re.compile(r"pz-mpe-([\w-]+)-v\d+")
# In the other MPE tasks, EPyMARL controls only one of the teams.
_MPE_AGENTS = {"simple_spread": 3, "simple_reference": 2, "simple_speaker_listener": 2}


@dataclasses.dataclass
class SacredRun:
    """One run of EPyMARL, under our names.

    Attributes:
        algorithm: The name of its algorithm's config.
        task: The task, as "family/name". It has our name if we have the same task.
        seed: The run's seed.
        settings: The dotted settings that identify the run.
        evaluations: The results of its tests, or None if there has been none.
        logged: Every statistic by EPyMARL's name, as frames and values shaped [2, points].
        main_metric: The metric by which its task is judged.
        status: Its frames, budget, error and platform.
        state: "finished", "failed", "running", "stopped", "waiting" or "unknown".
    """

    algorithm: str
    task: str
    seed: str
    settings: dict[str, Any]
    evaluations: Evaluations | None
    logged: dict[str, np.ndarray]
    main_metric: str
    status: Status
    state: str


@dataclasses.dataclass
class _Task:
    name: str
    options: dict[str, Any]
    n_agents: int | None = None


def is_sacred_folder(files: Collection[str]) -> bool:
    """Return whether a folder with these file names looks like one of Sacred's runs."""
    return CONFIG in files and not {RUN, METRICS, INFO}.isdisjoint(files)


def read_run(folder: Path) -> SacredRun | None:
    """Read one of Sacred's folders. Return None if it holds no training run of EPyMARL.

    Raises:
        RecordError: A file is damaged.
    """
    config = read_json(folder / CONFIG)
    if not isinstance(config, dict) or not {"name", "env_args"} <= config.keys():
        return None
    if config.get("evaluate"):
        return None
    try:
        return _parse_run(folder, config)
    except RecordError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise RecordError(f"{folder} is not in EPyMARL's format ({error!r}).") from error


def _parse_run(folder: Path, config: Mapping[str, Any]) -> SacredRun:
    record = read_json(folder / RUN) if (folder / RUN).is_file() else {}
    logged, seconds = _read_statistics(folder, record.get("start_time"))
    task = _identify_task(config)
    evaluations = _extract_evaluations(logged, seconds, config, task)
    state = _find_state(record, config, evaluations)
    status = Status(
        frames=int(max((frames[-1] for frames, _ in logged.values()), default=0)),
        budget=int(config.get("t_max", 0)),
        platform={"processor": cpu} if (cpu := record.get("host", {}).get("cpu")) else {},
    )
    if state == "failed":
        trace = "".join(record.get("fail_trace") or ()).strip()
        status.error = trace.splitlines()[-1] if trace else "Sacred recorded no cause"
    settings = {f"task.{name}": value for name, value in task.options.items()} | {
        f"algorithm.{name}": value
        for name, value in config.items()
        if not _NOT_IDENTIFYING.fullmatch(name)
    }
    # Older versions lack these two options, and behave like their defaults.
    settings = {"algorithm.common_reward": True, "algorithm.reward_scalarisation": "sum"} | settings
    metrics = evaluations.values if evaluations else {}
    order = [_WIN_RATE, RETURN, SUMMED_RETURN]
    if task.name.startswith(("lbf/", "rware/")):
        order = [SUMMED_RETURN]
    main_metric = next((name for name in order if name in metrics), RETURN)
    names = str(config["name"]).strip().lower(), task.name, str(config.get("seed", folder.name))
    return SacredRun(*names, settings, evaluations, logged, main_metric, status, state)


def _read_statistics(
    folder: Path, start_time: str | None
) -> tuple[dict[str, np.ndarray], dict[float, float]]:
    """Return the statistics by name, and the seconds since the start by the step of each test."""
    entries = read_json(folder / METRICS) if (folder / METRICS).is_file() else {}
    if not entries and (folder / INFO).is_file():
        info = read_json(folder / INFO)
        names = [name for name in info if f"{name}_T" in info]
        entries = {name: {"steps": info[f"{name}_T"], "values": info[name]} for name in names}
    logged, seconds = {}, {}
    for name, entry in entries.items():
        steps = list(map(_to_number, entry["steps"]))
        # A running process may have been saved between appending a step and its value.
        points = dict(zip(steps, map(_to_number, entry["values"]), strict=False))
        if ordered := sorted(point for point in points.items() if math.isfinite(point[0])):
            logged[name] = np.array(ordered).T
        if start_time and name.startswith("test_"):
            start = _parse_time(start_time)
            for step, text in zip(steps, entry.get("timestamps", ()), strict=False):
                seconds[step] = (_parse_time(text) - start).total_seconds()
    return logged, seconds


def _parse_time(text: str) -> datetime.datetime:
    """Parse one of Sacred's times, which are in UTC whether or not they say so."""
    return datetime.datetime.fromisoformat(text).replace(tzinfo=None)


def _to_number(value: Any) -> float:
    """Return a number, or the one in jsonpickle's form of a NumPy scalar. Other objects are NaN."""
    if isinstance(value, dict) and str(value.get("py/object")).startswith("numpy."):
        value = value.get("value")
    return float(value) if isinstance(value, int | float) else math.nan


def _extract_evaluations(
    logged: Mapping[str, np.ndarray],
    seconds: Mapping[float, float],
    config: Mapping[str, Any],
    task: _Task,
) -> Evaluations | None:
    """Return the tests' results, with the return as a sum and as a mean if both are known."""
    tests = {
        match[1].lower(): dict(series.T)
        for name, series in logged.items()
        if (match := re.fullmatch(r"test_(.+)_mean", name))
    }
    # With individual rewards, there is one return for each agent, and their total.
    agents = [name for name in tests if re.fullmatch(r"agent_\d+_return", name)]
    source = "total_return" if "total_return" in tests else RETURN
    if source not in tests:
        return None
    frames = np.array(list(tests[source]))
    values = {
        _WIN_RATE if name == "battle_won" else name: np.array([at.get(f, np.nan) for f in frames])
        for name, at in tests.items()
        if name not in agents
    }
    returns, n_agents = values.pop(source), len(agents) or task.n_agents
    is_mean = source == RETURN and config.get("reward_scalarisation") == "mean"
    if is_mean or config.get("env") in _STARCRAFT_FAMILIES:  # There, all agents share one reward.
        values[RETURN] = returns
        if n_agents:
            values[SUMMED_RETURN] = returns * n_agents
    else:
        values[SUMMED_RETURN] = returns
        if n_agents:
            values[RETURN] = returns / n_agents
    times = np.array([seconds.get(each, np.nan) for each in frames])
    return Evaluations(frames, times, values, {}, RETURN)


def _find_state(
    record: Mapping[str, Any], config: Mapping[str, Any], evaluations: Evaluations | None
) -> str:
    """Translate Sacred's status.

    PyMARL exits without telling Sacred, so a run is also finished if no further test was due.
    """
    status = record.get("status")
    if status == "FAILED":
        return "failed"
    next_test = evaluations.frames[-1] + config.get("test_interval", 0) if evaluations else 0
    if status == "COMPLETED" or next_test > config.get("t_max", math.inf):
        return "finished"
    return {"RUNNING": "running", "QUEUED": "waiting", None: "unknown"}.get(status, "stopped")


def _identify_task(config: Mapping[str, Any]) -> _Task:
    """Return our name and options for the run's task, or else EPyMARL's own."""
    # An argument that is null has the environment's default.
    arguments = {name: value for name, value in config["env_args"].items() if value is not None}
    arguments.pop("seed", None)
    key = str(arguments.pop("key", None) or arguments.pop("map_name", "default"))
    name = key.rpartition(":")[2].lower()  # The part before the colon is a module to import.

    def match_ours(task: str, n_agents: int, limit: str, steps: int, **options: Any) -> _Task:
        # EPyMARL's time limit wraps the one that the environment has by itself.
        options[limit] = min(arguments.pop("time_limit", steps), arguments.pop(limit, steps))
        return _Task(task, _read_default_options(task) | options | arguments, n_agents)

    if match := _LBF.fullmatch(name):
        sight, size, players, food, variant, version = match.groups(default="")
        task = f"lbf/foraging_{size}_{players}p_{food}f{variant}{sight}".replace("-", "_")
        rules = "v3" if int(version) >= 3 else "paper"
        return match_ours(task, int(players), "max_steps", 50, rules=rules)
    if match := _RWARE.fullmatch(name):
        task = f"rware/{match[1]}_{match[2]}ag{match[3]}".replace("-", "_")
        return match_ours(task, int(match[2]), "max_steps", 500)
    if (match := _MPE.fullmatch(name)) and (mpe := match[1].replace("-", "_")) in _MPE_AGENTS:
        n_agents = arguments.get("N", _MPE_AGENTS[mpe])
        return match_ours(f"pettingzoo/{mpe}", n_agents, "max_cycles", 25)
    environment = str(config.get("env", "epymarl")).lower()
    task = f"{_STARCRAFT_FAMILIES.get(environment, environment)}/{name}"
    if defaults := _read_default_options(task):
        arguments.pop("time_limit", None)  # SMACv2's map sets the limit.
    return _Task(task, defaults | arguments)


def _read_default_options(task: str) -> dict[str, Any]:
    """Return the options of one of our packaged tasks, or {} if there is none of that name."""
    is_packaged = re.fullmatch(r"\w+/\w+", task) and (conf_folder() / f"task/{task}.yaml").is_file()
    return read_yaml(None, f"task/{task}") if is_packaged else {}
