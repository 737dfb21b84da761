"""Train a saved run again from its start, in a new folder, as `benchmarl run --from` does.

The old run's folder may come from anyone. So it decides what is trained, but never where anything
is written or sent.
"""

from __future__ import annotations

import copy
import dataclasses
import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarl.callbacks import Callback
from benchmarl.configuration.dataclass_values import convert_value
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.field_roles import is_runtime_only
from benchmarl.configuration.fields import Config, check_value, get_field_type, is_folder_name
from benchmarl.configuration.presets import FROM_FILE
from benchmarl.errors import CheckpointError, ConfigError, suggest_nearest
from benchmarl.experiment.experiment import Experiment, launch_experiment
from benchmarl.formatting import log_message
from benchmarl.saved_runs import config_io, past_code
from benchmarl.saved_runs.lineage import Launch
from benchmarl.saved_runs.past_run import PastRun, describe_inputs, digest_weights
from benchmarl.saved_runs.run_location import resolve_path
from benchmarl.storage.fingerprint_record import Fingerprint, describe_changes, summarize
from benchmarl.storage.run_identity import SECTIONS, flatten_config, is_unsaved
from benchmarl.storage.status_files import CONFIG, Status, read_record

_LOCAL_LOGGERS = ("csv", "tensorboard")
# These say where a run writes or sends. They are reset, unless the user gives them again.
_DESTINATIONS: dict[str, Any] = {
    **dict.fromkeys(("save_folder", "run_name", "restore_file", "record_to")),
    "restore_map_location": None,
    "wandb_extra_kwargs": {},
}
# The length of a run follows from these.
_LENGTH_FIELDS = {
    *("max_n_frames", "max_n_iters"),
    *("on_policy_collected_frames_per_batch", "off_policy_collected_frames_per_batch"),
}
_LENGTH_KEYS = {f"experiment.{name}" for name in _LENGTH_FIELDS}
_RECORDING = ("record_episodes", "record_fraction")
# `deserialize_configs` replaces these, so that the old run's values are not even rebuilt.
_PATCHED_KEY = re.compile(r"experiment\.(\w+|((evaluation_)?opponents|resume|external)\.\w+)")
_FOLDER_KEY = re.compile(r"(.*_)?(dir|directory|folder)")  # As SMACv2's replay_dir.
_ARGUMENTS = {"experiment": "config"} | {s: f"{s}_config" for s in SECTIONS[1:-1]}


class Repetition:
    """A new run with the settings of an old one.

    Args:
        old: The run to train again.
        overrides: New values by dotted name, such as `seed` or `algorithm.clip_epsilon`. A name
            that begins with `+` may add a key to the task. `task.scenario` is a class, and like
            `task.factory` it only names the old run's code again.
        callbacks: The callbacks, or None to build the old run's again.

    Attributes:
        experiment: The new run, ready to train.
    """

    def __init__(
        self, old: PastRun, overrides: Mapping[str, Any], callbacks: Sequence[Callback] | None
    ):
        self._old = old
        past_code.check_classes_are_loaded(old, with_callbacks=callbacks is None)
        arguments = _rebuild_arguments(old, overrides)
        if callbacks is None:
            callbacks = past_code.rebuild_callbacks(old)
        config = arguments["config"]
        _choose_folder(old, config)
        launch = Launch(repeated=_choose_fixed_settings(old, arguments))
        self.experiment: Experiment = launch_experiment(launch, **arguments, callbacks=callbacks)
        self._saved = read_record(self.experiment.folder_name / CONFIG)
        self._changed = set(config_io.diff_configs(old.config, self._saved))

    def describe(self) -> Iterator[str]:
        """Yield a sentence for each way in which the new run may not equal the old one."""
        old, start = self._old, self._old.last_start
        yield from old.describe_history()
        status = Status.read(self.experiment.folder_name)
        if 0 < old.frames < status.budget and not self._changed & _LENGTH_KEYS:
            yield f"The old run was saved at {old.frames:,} frames. The new one trains to the end."
        yield from describe_inputs(vars(self.experiment.config))
        yield from old.describe_platform_changes(status.platform)
        if files := past_code.list_differing_files(old):
            is_copied = start.source and set(files) - set(start.withheld_files)
            copied = f" {past_code.SAVED_CODE} runs the copy instead." if is_copied else ""
            yield f"These files differ from the old run's: {', '.join(files)}.{copied}"
        if start.edited_files:
            yield (
                f"The old run had imported {', '.join(start.edited_files)} before an edit, and its "
                "copy is of the edited text."
            )
        before, after = Fingerprint.read(old.config), Fingerprint.read(self._saved)
        if before and after and (changes := describe_changes(before.find_changes(after))):
            yield f"The code differs from the old run's: {summarize(changes)}."

    def run(self) -> None:
        """Train, and then say whether the weights are the old run's, if they can be compared."""
        old, new = self._old, self.experiment
        new.run()
        is_variant = not all(map(is_runtime_only, self._changed))
        if old.weights is None or is_variant or new.total_frames != old.frames:
            return
        weights = digest_weights({group: loss.state_dict() for group, loss in new.losses.items()})
        if weights == old.weights:
            log_message("The final weights equal the old run's, bit for bit.")
        else:
            log_message("The final weights differ from the old run's.")


def _rebuild_arguments(old: PastRun, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Experiment`, but for the callbacks."""
    saved = past_code.rename_script_classes(old, old.config)
    given = {key.lstrip("+"): value for key, value in overrides.items()}
    _check_keys(given)
    seed = given.pop("seed", saved["seed"])
    factory = given.pop("task.scenario", None) or given.pop("task.factory", None)
    patch = {k.partition(".")[2]: given.pop(k) for k in list(given) if _PATCHED_KEY.fullmatch(k)}
    patch = _reset_destinations(saved["experiment"]["fields"], patch)
    _check_can_be_rebuilt(saved, {*given, *(f"experiment.{name}" for name in patch)})
    arguments = config_io.deserialize_arguments(saved, patch, factory)
    arguments["seed"] = check_value("seed", seed, int, {})
    for key, value in given.items():
        section, _, path = key.partition(".")
        root = arguments["task"].config if section == "task" else arguments[_ARGUMENTS[section]]
        may_add = section != "task" or key not in overrides or "." in path
        _assign(root, path.split("."), value, section, may_add=may_add)
    if (config := arguments["config"]).preset == FROM_FILE:
        chosen = (k for k in overrides if k.partition(".")[0] in _ARGUMENTS)
        own = {*config.tuning.overrides, *(k for k in chosen if not is_runtime_only(k))}
        config.tuning.overrides = sorted(own)
    return arguments


def _check_keys(given: Mapping[str, Any]) -> None:
    for key in given:
        section, _, name = key.partition(".")
        if key in ("preset", "experiment.preset"):
            raise ConfigError(
                "With --from, every field has the old run's value, so a preset would fill none. "
                "Change the fields one by one."
            )
        if key == "experiment.restore_file":
            raise ConfigError("--from trains from the start. To continue, use `benchmarl resume`.")
        if key != "seed" and not (section in SECTIONS and name):
            raise ConfigError(
                f"With --from, {key} cannot be set. Give seed=N, callbacks=[...] or single fields "
                "of the experiment, algorithm, task or models, such as experiment.lr=3e-4."
            )


def _reset_destinations(settings: Mapping[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    """Return `patch`, with the values that keep the new run's output in its own folder."""
    loggers = check_value("experiment.loggers", settings.get("loggers", ["csv"]), list[str], {})
    reset = copy.deepcopy(_DESTINATIONS)
    if trackers := [name for name in loggers if name not in _LOCAL_LOGGERS]:
        reset["loggers"] = [name for name in loggers if name in _LOCAL_LOGGERS] or ["csv"]
        if "loggers" not in patch:
            log_message(
                f"Nothing is sent to {' or '.join(trackers)}, unless you set experiment.loggers."
            )
    if settings.get("record_to") and "record_to" not in patch:
        log_message("No episodes are recorded, unless you set experiment.record_to.")
        reset |= {name: getattr(ExperimentConfig(), name) for name in _RECORDING}
    return reset | patch


def _check_can_be_rebuilt(saved: Mapping[str, Any], replaced: set[str]) -> None:
    """Refuse a saved config that holds an object, or that would place a file itself."""
    for name, value in flatten_config(saved).items():
        if is_unsaved(value) and name not in replaced:
            raise CheckpointError(
                f"The old run's {name} was an object of type {value['unsaved']}, which its folder "
                "does not hold. Run its own script again, in another folder."
            )
    task = saved["task"]
    variant = saved["experiment"]["fields"].get("evaluation_task_overrides") or {}
    names = [task.get("name")]  # The folders of the run and of its buffers are named after these.
    for fields, where in (
        (task["fields"], "task"),
        (variant, "experiment.evaluation_task_overrides"),
    ):
        fields = check_value(where, fields, dict, {})
        names += fields["group_map"] if isinstance(fields.get("group_map"), dict) else ()
        for key in filter(_FOLDER_KEY.fullmatch, map(str, fields)):
            is_path = isinstance(fields[key], str) and fields[key]
            if is_path and not {where, f"{where}.{key}"} & replaced:
                raise ConfigError(
                    f"The old run's {where}.{key} is {fields[key]!r}, where the task may write. "
                    f"Give {where}.{key} again, with that folder or another."
                )
    for name in names:
        if not (isinstance(name, str) and is_folder_name(name)):
            raise CheckpointError(f"The old run names a task or a group {name!r}, which is a path.")


def _assign(owner: Any, path: list[str], value: Any, where: str, *, may_add: bool = True) -> None:
    """Set the field, key or layer that `path` leads to from the config or dict `owner`."""
    if path[0] == "layers" and hasattr(owner, "model_configs") and len(path) > 2:
        owner = {f"l{i + 1}": layer for i, layer in enumerate(owner.model_configs)}
        path, where, may_add = path[1:], f"{where}.layers", False
    name, *rest = path
    is_config, place = isinstance(owner, Config), f"{where}.{name}"
    if not is_config and not isinstance(owner, dict):
        raise ConfigError(f"{where} is {owner!r}, which has no key {name!r}.")
    known = owner.__dataclass_fields__ if is_config else owner
    if name not in known and (is_config or not may_add):
        add = f" To add it, write +{place}." if where == "task" else ""
        nearest = suggest_nearest(name, map(str, known))
        raise ConfigError(f"{where} has no key {name!r}. {nearest}{add}")
    current = getattr(owner, name) if is_config else owner.setdefault(name, {})
    while rest and dataclasses.is_dataclass(current) and not isinstance(current, Config):
        value = {rest.pop(): value}  # `convert_value` replaces the fields of a plain dataclass.
    if rest:
        _assign(current, rest, value, place)
    elif not is_config:
        owner[name] = value
    else:
        if "help" not in (rules := known[name].metadata):  # An option is checked with its config.
            value = convert_value(place, value, get_field_type(type(owner), name), rules, current)
        setattr(owner, name, value)


def _choose_folder(old: PastRun, config: ExperimentConfig) -> None:
    """Set `save_folder` as `benchmarl run` would, but never within the old run's folder."""
    home = old.folder or old.path
    base = home.parent if Path.cwd().is_relative_to(home) else Path()
    if config.save_folder is None:
        outputs = datetime.datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S")
        config.save_folder = str(base if config.run_name else base / outputs)
    for path in (Path(config.save_folder, config.run_name or ""), config.record_to):
        if path is not None and resolve_path(str(path)).resolve().is_relative_to(home):
            raise ConfigError(
                f"{path} belongs to the old run, which --from leaves untouched. Choose another."
            )


def _choose_fixed_settings(old: PastRun, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the old run had decided at its start, as far as the overrides leave it valid."""
    config, on_policy = arguments["config"], arguments["algorithm_config"].on_policy()
    before = old.config["experiment"]["fields"]
    changed = {name for name in before if getattr(config, name, before[name]) != before[name]}
    platform = {"threads": torch.get_num_threads(), **old.platform}
    if changed & {*_LENGTH_FIELDS, "compile"} or not old.platform:
        platform["compiled"] = config.is_worth_compiling(on_policy)
    first_budget = 0 if changed & _LENGTH_FIELDS else old.first_budget
    if first_budget not in (0, config.get_max_n_frames(on_policy)):
        log_message(
            f"The old run was first given {first_budget:,} frames. The new run's schedules have "
            "that length too."
        )
    return {"platform": platform, "first_budget": first_budget}
