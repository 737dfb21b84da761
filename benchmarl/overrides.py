"""Hydra's overrides as people type them, and its errors as people can read them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException, ValidationError

from benchmarl.catalog import choices
from benchmarl.errors import ConfigError, nearest
from benchmarl.options import read_yaml

_GROUPS = ("algorithm", "task", "model", "model@critic_model")
_TEXT_FIELDS = {f"experiment.{name}" for name in ("save_folder", "restore_file", "run_name")}
_SWEEP_FLAGS = {"-m", "--multirun"}


def as_meant(arguments: Sequence[str]) -> list[str]:
    """The arguments in Hydra's grammar, which is stricter than a user's intent."""
    is_sweep = bool(_SWEEP_FLAGS & set(arguments))
    return [_as_meant(argument, is_sweep) for argument in arguments]


def _as_meant(argument: str, is_sweep: bool) -> str:
    key, _, value = argument.partition("=")
    if key in _GROUPS:
        known = choices(key.partition("@")[0])
        return f"{key}={','.join(v.lower() if v.lower() in known else v for v in value.split(','))}"
    if key in _TEXT_FIELDS and value[:1] not in "'\"" and value.lower() != "null":
        # Accents, brackets and commas are at home in a path.
        parts = value.split(",") if is_sweep else [value]
        return f"{key}={','.join(QuotedString(p, Quote.single).with_quotes() for p in parts)}"
    if re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", value) and float(value).is_integer():
        return f"{key}={int(float(value))}"  # 3e6 frames.
    return argument


def experiment_patch(arguments: Sequence[str]) -> dict[str, Any]:
    """`experiment.FIELD=VALUE` arguments as a dictionary."""
    patch = {}
    for argument in arguments:
        key = argument.partition("=")[0]
        if not re.fullmatch(r"experiment\.\w+=.*", argument, re.DOTALL):
            raise ConfigError(
                f"{argument!r} is not of the form experiment.FIELD=VALUE. To change anything "
                "else in training, repeat the run's command with experiment.restore_file=RUN."
            )
        try:
            override = OverridesParser.create().parse_override(_as_meant(argument, False))
        except HydraException as error:
            raise explain(error, [argument]) from error
        patch[key.removeprefix("experiment.")] = override.value()
    return patch


def check_sweep(arguments: Sequence[str]) -> None:
    """Check each value of a sweep, so that the tenth run's fault shows before the first trains."""
    flags = {argument for argument in arguments if argument.startswith("-")}
    if not flags or not flags <= _SWEEP_FLAGS:
        return
    from benchmarl.experiment.experiment import check_configs
    from benchmarl.hydra_config import experiment_arguments

    axes = []
    folders: list[tuple] = []
    for override in OverridesParser.create().parse_overrides(
        [a for a in arguments if a not in flags]
    ):
        if override.is_discrete_sweep():
            axes.append(
                [f"{override.get_key_element()}={v}" for v in override.sweep_string_iterator()]
            )
        elif not override.is_sweep_override():
            axes.append([str(override.input_line)])
    with hydra.initialize_config_module("benchmarl.conf", version_base=None):
        for job in _one_at_a_time(axes):
            cfg = hydra.compose("config", job, return_hydra_config=True)
            # Such a value may refer to the job's number, which is not known yet.
            if "${hydra" not in " ".join(job):
                check_configs(**experiment_arguments(cfg, cfg.hydra.runtime.choices["task"]))
                folder = cfg.experiment.save_folder, cfg.experiment.run_name
                if cfg.experiment.run_name is not None and folder in folders:
                    raise ConfigError(
                        f"experiment.run_name is {cfg.experiment.run_name!r} for several runs of "
                        "the sweep. Number them: 'experiment.run_name=run${hydra:job.num}'."
                    )
                folders.append(folder)


def _one_at_a_time(axes: list[list[str]]) -> Iterator[list[str]]:
    first = [axis[0] for axis in axes]
    yield first
    for i, axis in enumerate(axes):
        yield from ([*first[:i], value, *first[i + 1 :]] for value in axis[1:])


def explain(error: Exception, arguments: Sequence[str]) -> ConfigError:
    """One message for an error of Hydra or OmegaConf."""
    text = str(error).strip()
    given = dict(argument.partition("=")[::2] for argument in arguments)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        for group in ("algorithm", "task", "model"):
            if error.missing_cfg_file.startswith(f"{group}/"):
                name = error.missing_cfg_file.removeprefix(f"{group}/")
                return ConfigError(f"There is no {group} {name!r}. {nearest(name, choices(group))}")
    if match := re.search(r"You must specify '(\w+)'", text):
        return ConfigError(
            f"No {match[1]} is given. Example: algorithm=mappo task=vmas/balance. "
            "`benchmarl list` shows the choices."
        )
    if match := re.search(r"Could not override '([^']+)'", text):
        key = match[1]
        if "_kwargs." in key:
            return ConfigError(f"{key} is not set yet. To add it, write +{key}=...")
        hint = f" To pass a further keyword, write +{key}=..." if key.startswith("task.") else ""
        return ConfigError(f"There is no key {key!r}. {_nearest_key(key, given)}{hint}")
    if isinstance(error, OverrideParseException):
        return ConfigError(
            f"{error.override!r} cannot be read ({text.splitlines()[0]}). Write KEY=VALUE, and "
            "quote a value with unusual characters: \"KEY='VALUE'\"."
        )
    cause = error
    while not isinstance(cause, OmegaConfBaseException) and isinstance(cause.__cause__, Exception):
        cause = cause.__cause__
    if isinstance(cause, ValidationError) and cause.full_key:
        reason = str(cause).splitlines()[0].rstrip(".")
        if "ListConfig" in reason:
            value = given.get(str(cause.full_key))
            reason = f"{value!r} is not a list; write [{value}]"
        return ConfigError(f"{cause.full_key} has the wrong type: {reason}.")
    lines = dict.fromkeys([*text.splitlines(), str(cause).splitlines()[0]])
    return ConfigError(" ".join(line.strip() for line in lines))


def _nearest_key(key: str, given: dict[str, str]) -> str:
    files = {
        "experiment": "experiment/base_experiment",
        "algorithm": f"algorithm/{given.get('algorithm')}",
        "task": f"task/{given.get('task')}",
        "model": f"model/{given.get('model', 'layers/mlp')}",
        "critic_model": f"model/{given.get('model@critic_model', 'layers/mlp')}",
    }
    known = ["seed", *_GROUPS]
    for section, file in files.items():
        group, _, option = file.split(",")[0].partition("/")
        if option in choices(group):
            known += [f"{section}.{field}" for field in read_yaml(None, f"{group}/{option}")]
    section, _, field = key.rpartition(".")
    if elsewhere := [name for name in known if name.endswith(f".{field}")]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    fields = [name.partition(".")[2] for name in known if name.startswith(f"{section}.")]
    return nearest(field, fields) if fields else nearest(key, known)
