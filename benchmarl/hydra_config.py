"""Builds an experiment, or its separate configs, from a composed Hydra config.

Use `load_experiment_from_hydra` in a `@hydra.main` function of your own.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf

from benchmarl.algorithms import AlgorithmConfig, algorithm_config_registry
from benchmarl.benchmark.jobs import Job
from benchmarl.configuration.composition import compose_config
from benchmarl.configuration.dataclass_values import convert_changes, describe_defaults
from benchmarl.configuration.explicit_keys import find_explicit_keys, select_fields
from benchmarl.configuration.fields import (
    PathLike,
    check_value,
    describe_missing_decorator,
    get_nested_configs,
)
from benchmarl.configuration.hydra_errors import suggest_import, translate_hydra_errors
from benchmarl.configuration.overrides import normalize_overrides, parse_sweep_axes, parse_value
from benchmarl.configuration.registry import REGISTERED_AS
from benchmarl.environments import Task, TaskClass, task_config_registry, tasks
from benchmarl.environments.registered_tasks import build_registered_task, describe_task_options
from benchmarl.environments.vmas.scenario_keys import UnreadKeyWarning
from benchmarl.errors import ConfigError, suggest_nearest
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig, ModelConfig, SequenceModelConfig, model_config_registry

_CONFIG_REGISTRIES: dict[str, tuple[dict[str, Any], type]] = {
    "algorithm": (algorithm_config_registry, AlgorithmConfig),
    "model": (model_config_registry, ModelConfig),
}


def load_experiment_from_hydra(
    cfg: DictConfig, task_name: str, callbacks: Iterable[Callback] = ()
) -> Experiment:
    """Build an experiment from a Hydra config.

    Args:
        cfg: The root config, with `experiment`, `algorithm`, `task`, `model`, `critic_model` and
            `seed`, and optionally `callbacks`.
        task_name: The chosen task, such as `vmas/balance`. Within `@hydra.main`, it is
            `HydraConfig.get().runtime.choices.task`.
        callbacks: Callbacks to use in place of those that `cfg` lists.

    Returns:
        The experiment, ready to `run()`.

    Raises:
        ConfigError: If a field is unknown, or a value is not allowed.
    """
    arguments = load_experiment_arguments(cfg, task_name)
    # In a project's own root config, a key of this name may be something else.
    if not callbacks and OmegaConf.is_list(cfg.get("callbacks")):
        callbacks = load_callbacks_from_hydra(cfg.callbacks)
    return Experiment(**arguments, callbacks=callbacks)


def compose_jobs(arguments: Sequence[str], config_dir: Path | None = None) -> Iterator[Job]:
    """Yield a job for each combination of the values in overrides such as `seed=0,1`.

    Args:
        arguments: The overrides, as typed after `benchmarl sweep`.
        config_dir: A folder of the user's own YAML files.
    """
    axes = parse_sweep_axes(arguments)
    # Composing is slow, so one composed config serves all seeds.
    seeds = [parse_value(word) for axis in axes for word in axis if word.startswith("seed=")]
    for chosen in itertools.product(*(axis for axis in axes if not axis[0].startswith("seed="))):
        try:
            with translate_hydra_errors(chosen, config_dir):
                cfg = compose_config(list(chosen), config_dir)
        except ConfigError as error:
            varied = [override for override in chosen if [override] not in axes]
            if varied and "no key" in str(error):
                raise ConfigError(
                    f"With {' '.join(varied)}: {error} If only some runs take a key, sweep "
                    "them with a second command into the same folder."
                ) from error
            raise
        for seed in seeds or [cfg.seed]:
            cfg.seed = seed
            yield Job(
                **load_experiment_arguments(cfg, cfg.hydra.runtime.choices["task"]),
                callbacks=resolve_callbacks(cfg.get("callbacks")),
            )


def compose_task_and_config(
    arguments: Sequence[str], config_dir: Path | None = None
) -> tuple[TaskClass, ExperimentConfig]:
    """Return the task and the experiment config of overrides that need not name an algorithm."""
    run = compose_run(["algorithm=mappo", *arguments], config_dir)
    return run["task"], run["config"]


def compose_run(arguments: Sequence[str], config_dir: Path | None = None) -> dict[str, Any]:
    """Return the keyword arguments of the `Experiment` that these overrides describe."""
    arguments = normalize_overrides(arguments)
    with translate_hydra_errors(arguments, config_dir):
        cfg = compose_config(arguments, config_dir)
        run = load_experiment_arguments(cfg, cfg.hydra.runtime.choices["task"])
        return run | {"callbacks": load_callbacks_from_hydra(cfg.get("callbacks"))}


def load_callbacks_from_hydra(cfg: Any) -> list[Callback]:
    """Build the callbacks that a Hydra config lists.

    Args:
        cfg: A list, or None. Each item is the dotted path of a `Callback` subclass, or a mapping
            with that path as `_target_` and the constructor's keyword arguments.

    Returns:
        One new callback for each item.

    Raises:
        ConfigError: If an item names no `Callback` subclass, or its keywords do not fit.
    """
    return [cls(**keywords) for cls, keywords in resolve_callbacks(cfg)]


def resolve_callbacks(cfg: Any) -> list[tuple[type[Callback], dict[str, Any]]]:
    """Return the class and the checked keywords of each listed callback, without building it."""
    nodes = _to_container(cfg) if OmegaConf.is_config(cfg) else cfg
    if not isinstance(nodes, list | None):
        raise ConfigError(f"callbacks is {nodes!r}, but must be a list: write [{nodes}].")
    callbacks = []
    for i, node in enumerate(nodes or []):
        keywords = dict(node) if isinstance(node, Mapping) else {"_target_": node}
        if not keywords.get("_target_"):
            raise ConfigError(f"callbacks.{i} is {node!r}, which has no _target_ to name a class.")
        cls = _resolve_class(f"callbacks.{i}", keywords.pop("_target_"), Callback)
        has_init = cls.__init__ is not object.__init__
        signature = inspect.signature(
            types.MethodType(cls.__init__, cls) if has_init else lambda: 0
        )
        try:
            signature.bind(**keywords)
        except TypeError as error:
            raise ConfigError(
                f"callbacks.{i} does not fit {cls.__name__}{signature}: {error}. "
                "Write it as {_target_:PATH,KEYWORD:VALUE}."
            ) from error
        callbacks.append((cls, keywords))
    return callbacks


def load_experiment_arguments(cfg: DictConfig, task_name: str) -> dict[str, Any]:
    """Return the keyword arguments of `Experiment`, other than `callbacks`, for a root config."""
    for role, group in (("model", "model"), ("critic_model", "model@critic_model")):
        if not OmegaConf.is_dict(cfg[role]):
            raise ConfigError(f"{role} is {cfg[role]!r}. Choose one as in {group}=layers/gru.")
    return {
        "task": load_task_config_from_hydra(cfg.task, task_name),
        "algorithm_config": load_algorithm_config_from_hydra(cfg.algorithm),
        "model_config": load_model_config_from_hydra(cfg.model),
        "critic_model_config": load_model_config_from_hydra(cfg.critic_model),
        "seed": cfg.seed,
        "config": load_experiment_config_from_hydra(cfg.experiment),
    }


def load_task_config_from_hydra(cfg: DictConfig, task_name: str) -> TaskClass:
    """Build a task from its node of a Hydra config.

    Args:
        cfg: The node `task`.
        task_name: The task's registered name, such as `vmas/balance`.

    Returns:
        The task, with the node's values as its `config`.

    Raises:
        ConfigError: If a field is unknown, or a value is not allowed.
    """
    known = {f"{t.env_name()}/{t.name.lower()}": t for family in tasks for t in family}
    known |= task_config_registry
    if task_name not in known:
        raise ConfigError(
            f"There is no task {task_name!r}. {suggest_nearest(task_name, known)} "
            f"{suggest_import('task')}"
        )
    entry, values = known[task_name], _to_container(cfg)
    registered_name = values.pop(REGISTERED_AS, None)
    if isinstance(entry, Task) and registered_name is None:
        task = entry.get_task(values)
    else:
        task = build_registered_task(task_name, values)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnreadKeyWarning)
        try:
            task.check_config()
        except UnreadKeyWarning as warning:
            raise ConfigError(str(warning)) from None
    return task


def load_experiment_config_from_hydra(cfg: DictConfig) -> ExperimentConfig:
    """Build an `ExperimentConfig` from its node of a Hydra config.

    Args:
        cfg: The node `experiment`.

    Returns:
        The config, which knows the fields that the user has set.

    Raises:
        ConfigError: If a field is unknown, or a value is not allowed.
    """
    config = (_get_schema(cfg) or ExperimentConfig).from_mapping(_to_container(cfg), "experiment")
    keys = find_explicit_keys(cfg)
    for name, nested in get_nested_configs(config).items():
        nested.mark_explicit(select_fields(keys, f"experiment.{name}"))
    return config.mark_explicit(select_fields(keys, "experiment"))


def load_algorithm_config_from_hydra(cfg: DictConfig) -> AlgorithmConfig:
    """Build an algorithm's config from its node of a Hydra config.

    Args:
        cfg: The node `algorithm`, whose schema says which algorithm it is.

    Returns:
        The config, which knows the fields that the user has set.

    Raises:
        ConfigError: If a field is unknown, or a value is not allowed.
    """
    schema, values = _get_schema(cfg), _to_container(cfg)
    if REGISTERED_AS in values:
        schema, values = _read_registered_choice("algorithm", values, "algorithm")
    if schema is None:
        raise ConfigError(
            "The algorithm's YAML does not say which algorithm it is. "
            "Begin it with a line such as `defaults: [mappo_config, _self_]`."
        )
    config = schema.from_mapping(values, "algorithm")
    return config.mark_explicit(select_fields(find_explicit_keys(cfg), "algorithm"))


def load_model_config_from_hydra(cfg: DictConfig) -> ModelConfig:
    """Build a model's config from its node of a Hydra config.

    Args:
        cfg: The node `model` or `critic_model`, with a registered `name` or with `layers`.

    Returns:
        The config of one model, or a `SequenceModelConfig`.

    Raises:
        ConfigError: If a field is unknown, or a value is not allowed.
    """
    where = "critic_model" if cfg._key() == "critic_model" else "model"
    keys = find_explicit_keys(cfg)
    config = _build_model_config(_to_container(cfg), where, keys)
    is_chosen = type(config) is not MlpConfig or keys & {where, f"model@{where}"}
    return config if is_chosen else config.mark_placeholder()


def reload_experiment_from_file(restore_file: PathLike) -> Experiment:
    """Load an experiment from a checkpoint, which holds its whole config.

    Args:
        restore_file: A checkpoint, or a run folder to use its newest one.

    Returns:
        The restored experiment, as from `Experiment.reload_from_file`.
    """
    return Experiment.reload_from_file(restore_file)


def describe_registered_choice(group: str, name: str) -> dict[str, Any]:
    """Return what Hydra reads for a registered algorithm, model or task with no YAML file."""
    if group == "task":
        return {REGISTERED_AS: name, **describe_task_options(name)}
    return {REGISTERED_AS: name, **describe_defaults(_get_registered_config(group, name))}


def _read_registered_choice(
    group: str, values: dict[str, Any], where: str
) -> tuple[Any, dict[str, Any]]:
    """Return the config class of a choice without a YAML file, and the values that were changed."""
    config = _get_registered_config(group, values.pop(REGISTERED_AS))
    return config, convert_changes(config, values, where)


def _get_registered_config(group: str, name: str) -> Any:
    registry, base = _CONFIG_REGISTRIES[group]
    config = registry.get(name)
    if not (isinstance(config, type) and issubclass(config, base)):
        raise ConfigError(
            f"{group}_config_registry[{name!r}] is {config!r}, but must be a subclass of "
            f"{base.__name__}: the config's class itself."
        )
    for field in inspect.get_annotations(config):
        if remedy := describe_missing_decorator(config, field):
            raise ConfigError(remedy)
    return config


def _build_model_config(values: dict[str, Any], where: str, explicit_keys: set[str]) -> ModelConfig:
    """Build the config of the model or layer at the dotted key `where`."""
    if REGISTERED_AS in values:
        config, values = _read_registered_choice("model", values, where)
        return config.from_mapping(values, where).mark_explicit(select_fields(explicit_keys, where))
    if "layers" in values and values.get("name", "sequence") == "sequence":
        return _build_sequence_config(values, where, explicit_keys)
    name = str(values.pop("name", None))
    known = {key.lower(): config for key, config in model_config_registry.items()}
    if name.lower() not in known:
        raise ConfigError(
            f"{where}.name is {name!r}. {suggest_nearest(name, known)} {suggest_import('model')}"
        )
    config = known[name.lower()]
    # The fields that `option` declares check themselves.
    for field in (field for field in dataclasses.fields(config) if not field.metadata):
        value = values.get(field.name, field.default)
        if isinstance(value, str) and value == MISSING:
            raise ConfigError(f"{where}.{field.name} has no value. Give one in the model's YAML.")
        if isinstance(value, str) and field.name.endswith("class"):
            values[field.name] = _resolve_class(f"{where}.{field.name}", value, object)
    return config.from_mapping(values, where).mark_explicit(select_fields(explicit_keys, where))


def _build_sequence_config(
    values: dict[str, Any], where: str, explicit_keys: set[str]
) -> ModelConfig:
    """Build a sequence model's config from its layers, which are named l1, l2 and so on."""
    values.pop("name", None)
    layers = check_value(f"{where}.layers", values.pop("layers"), dict, {})
    configs = []
    for name in (f"l{i + 1}" for i in range(len(layers))):
        place = f"{where}.layers.{name}"
        if not isinstance(layers.get(name), dict):
            raise ConfigError(
                f"{place} is not a model. Number the layers ({', '.join(layers)}) l1, l2 and "
                f"so on, and add each as in +model/layers@{place}=mlp."
            )
        configs.append(_build_model_config(layers[name], place, explicit_keys))
    return SequenceModelConfig.from_mapping({**values, "model_configs": configs}, where)


def _resolve_class(name: str, path: Any, base: type) -> Any:
    return check_value(name, path, type, {"subclass_of": base})


def _get_schema(cfg: DictConfig) -> Any:
    """Return the dataclass that a node's YAML names in its `defaults`, or None."""
    schema = OmegaConf.get_type(cfg)
    return schema if dataclasses.is_dataclass(schema) else None


def _to_container(cfg: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    return values
