"""Apply a preset and an algorithm's recommended settings to the fields that are left unset.

The user's config objects are never changed, since they may be used for other runs too.
"""

from __future__ import annotations

import collections
import copy
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarl.algorithms import AlgorithmConfig, EnsembleAlgorithmConfig, algorithm_config_registry
from benchmarl.algorithms.common import algorithm_class_name, algorithm_name
from benchmarl.algorithms.ddpg import Ddpg
from benchmarl.algorithms.mixing import Mixing
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import get_default
from benchmarl.configuration.option_help import format_class
from benchmarl.configuration.presets import (
    BENCHMARL_VMAS,
    FROM_FILE,
    MODEL_SECTIONS,
    PUBLISHED,
    TUNED,
    VMAS,
    TaskPreset,
    is_preset_path,
    is_tuned,
    list_families,
)
from benchmarl.environments import TaskClass
from benchmarl.errors import ConfigError
from benchmarl.experiment.dotted_fields import Configs
from benchmarl.experiment.preset_files import apply_preset_file
from benchmarl.formatting import format_count
from benchmarl.models import (
    EnsembleModelConfig,
    SequenceModelConfig,
    model_config_registry,
)
from benchmarl.models.common import model_name
from benchmarl.provenance import is_shipped
from benchmarl.storage.run_identity import to_canonical_json

# The field in which each kind of ensemble holds its members' configs, by group.
_ENSEMBLE_FIELDS = {
    EnsembleAlgorithmConfig: "algorithm_configs_map",
    EnsembleModelConfig: "model_configs_map",
}
_LR_END = "experiment.lr_end"
# Where a recommendation comes from, in the words of the start-up messages.
_PRESET, _ALGORITHM, _TASK = "preset", "recommended", "task"


class _Recommendation(NamedTuple):
    """A value for one field, and the source that recommends it."""

    source: str
    value: Any
    owner: type = object  # In another class, a field of the same name may mean something else.


def apply_recommended_settings(configs: Configs, task: TaskClass) -> tuple[Configs, list[str]]:
    """Fill the fields that the user has not set from the preset, algorithm, task and `device`.

    Args:
        configs: The configs as the user gave them.
        task: The task, which decides which of a preset's values apply.

    Returns:
        The configs to use, and a few lines that tell the user what was changed. There are no
        lines if nothing was changed.

    Raises:
        ConfigError: If the preset is a published one, and does not cover the algorithm or task,
            or if it is a file that cannot be used.
    """
    configs, device_lines = _fill_devices(configs)
    file_lines: list[str] = []
    if is_preset_path(configs.experiment.preset):
        configs, file_lines = apply_preset_file(configs, name_task(task))
    preset = _Preset.find(configs, task)
    values = {} if preset is None else preset.values
    configs, model_lines = _choose_models(configs, values)
    from_preset = {} if preset is None else _make_recommendations(preset, configs.experiment)
    # An algorithm's recommendations may depend on the preset's values, such as its batch size.
    with_preset = _apply_with_task(configs, from_preset, task).configs
    from_algorithm = {
        key: _Recommendation(_ALGORITHM, value)
        for key, value in with_preset.algorithm.recommended_settings(with_preset.experiment).items()
    }
    # What an algorithm needs takes precedence over a preset that was tuned for another one.
    if preset is not None and preset.is_made_for_algorithm:
        applied = _apply_with_task(configs, from_algorithm | from_preset, task)
    else:
        applied = _apply_with_task(configs, from_preset | from_algorithm, task)
    task.check_settings(applied.configs.experiment, configs.algorithm.on_policy())

    lines = [] if preset is None else [*_describe_misfits(preset, applied.configs), *model_lines]
    lines += _describe_changes(configs, applied)
    lines += _describe_unshared_recommendations(applied.configs)
    if from_preset and not applied.keys_in_effect & from_preset.keys():
        lines.append(
            f"preset={configs.experiment.preset} changes nothing, since you have set every field "
            "that it would fill. The run is still recorded with the preset's name."
        )
    return applied.configs, [*file_lines, *lines, *device_lines]


def _apply_with_task(
    configs: Configs, recommendations: dict[str, _Recommendation], task: TaskClass
) -> _AppliedRecommendations:
    """Apply the recommendations and the task's own, which follow from them and outrank them."""
    applied = _AppliedRecommendations(configs, recommendations)
    needs = task.recommended_settings(applied.configs.experiment, configs.algorithm.on_policy())
    from_task = {key: _Recommendation(_TASK, value) for key, value in needs.items()}
    return _AppliedRecommendations(configs, recommendations | from_task) if needs else applied


def name_task(task: TaskClass) -> str:
    """Return the name under which presets know a task, such as `vmas/balance`."""
    return f"{task.env_name()}/{task.name}".lower()


def _fill_devices(configs: Configs) -> tuple[Configs, list[str]]:
    """Give `experiment.device` to each unset device field. Name those that differ in a line."""
    config, kept = configs.experiment, []
    for name, device in config.get_devices().items():
        if device != getattr(config, name):
            config = config.with_recommended_value(name, device)
        elif config.device not in (None, device):
            kept.append(f"{name}={device}")
    lines = [f"Your overrides of device={config.device}: {', '.join(kept)}"] if kept else []
    return configs._replace(experiment=config), lines


class _Preset(NamedTuple):
    """The values that the chosen preset has for a run, and whose they are."""

    source: TaskPreset
    algorithm: str  # The algorithm that the values were made for, which may not be the run's.
    is_made_for_algorithm: bool
    values: dict[str, Any]

    @classmethod
    def find(cls, configs: Configs, task: TaskClass) -> _Preset | None:
        """Read the run's preset, if it has one. Raise `ConfigError` if nothing was published."""
        if (name := configs.experiment.preset) is None or name == FROM_FILE:
            return None
        source = TaskPreset(name, name_task(task), task.config)
        own, covered = algorithm_name(configs.algorithm), source.list_algorithms()
        if name in PUBLISHED:
            algorithm = _find_built_in_base(configs.algorithm)
            if algorithm not in covered:
                raise ConfigError(_describe_unpublished(source, own))
            return cls(source, algorithm, True, source.read(algorithm))
        algorithm, is_made_for_it = _choose_tuned_algorithm(configs.algorithm, covered)
        return cls(source, algorithm, name == TUNED and is_made_for_it, source.read(algorithm))


def _choose_tuned_algorithm(config: AlgorithmConfig, covered: list[str]) -> tuple[str, bool]:
    """Return whose tuned settings to use, and whether they outrank the config's recommendations."""
    if (built := algorithm_class_name(config)) in covered:
        return built, True
    # A new method is compared with the algorithm that it extends, so both need the same settings.
    base = None if isinstance(config, EnsembleAlgorithmConfig) else _find_built_in_base(config)
    if base in covered:
        return base, is_shipped(config.recommended_settings)
    return _find_nearest_tuned(config), False


def _describe_unpublished(source: TaskPreset, algorithm: str) -> str:
    known = f"It covers the families {', '.join(list_families(source.preset))}."
    if covered := source.list_algorithms():
        known = f"On {source.family}, it covers {', '.join(covered)}."
    return (
        f"preset={source.preset} has no published settings for {algorithm} on {source.task}. "
        f"{known} preset={TUNED} takes any algorithm and task."
    )


def _choose_models(configs: Configs, values: dict[str, Any]) -> tuple[Configs, list[str]]:
    """Replace the models that the user has not chosen by the preset's. Name the others in lines."""
    lines = []
    for section in MODEL_SECTIONS if configs.algorithm.has_critic() else MODEL_SECTIONS[:1]:
        given, name = getattr(configs, section), values.get(f"{section}.name")
        if name is None or type(given) is model_config_registry[name]:
            continue
        if given.is_placeholder():
            configs = configs._replace(**{section: model_config_registry[name]()})
        else:
            own = model_name(given)
            lines.append(f"Your {section} is {own}, where the preset's is {name}.")
    return configs, lines


def _make_recommendations(
    preset: _Preset, experiment: ExperimentConfig
) -> dict[str, _Recommendation]:
    """Return the preset's values for the fields of the four configs, by dotted name."""
    settings = {
        key: value
        for key, value in preset.values.items()
        if key.partition(".")[0] in Configs._fields and not key.endswith("model.name")
    }
    explicit = {
        name: getattr(experiment, name) for name in ("lr", "lr_schedule") if experiment.is_set(name)
    }
    for chosen in (explicit, *experiment.group_overrides.values()):
        # The user's learning rate would rise toward the preset's `lr_end`, or never use it.
        starts_below_end = float(chosen.get("lr", math.inf)) < settings.get(_LR_END, 0)
        if starts_below_end or chosen.get("lr_schedule") == "constant":
            settings.pop(_LR_END, None)
    return {
        key: _Recommendation(_PRESET, value, _find_declaring_class(key, preset.algorithm))
        for key, value in settings.items()
    }


def _find_declaring_class(key: str, algorithm: str) -> type:
    """Return the base class that declares an `algorithm.*` field, or `object` for other keys."""
    section, _, name = key.partition(".")
    if section != "algorithm":
        return object
    bases = reversed(algorithm_config_registry[algorithm].__mro__)
    return next((cls for cls in bases if name in inspect.get_annotations(cls)), object)


def _find_built_in_base(algorithm: AlgorithmConfig) -> str | None:
    """Return the name of the built-in algorithm that `algorithm` is or extends, if there is one."""
    if isinstance(algorithm, EnsembleAlgorithmConfig):
        bases = set(map(_find_built_in_base, algorithm.algorithm_configs_map.values()))
        return bases.pop() if len(bases) == 1 else None
    built_in = filter(is_shipped, algorithm_config_registry.values())
    names = {cls: algorithm_name(cls) for cls in built_in}
    return next((names[cls] for cls in type(algorithm).__mro__ if cls in names), None)


def _find_nearest_tuned(algorithm: AlgorithmConfig) -> str:
    """Return the name of the tuned algorithm that is most like `algorithm`."""
    if isinstance(algorithm, EnsembleAlgorithmConfig):
        return _find_nearest_tuned(next(iter(algorithm.algorithm_configs_map.values())))
    if algorithm.on_policy():
        return "mappo" if algorithm.has_centralized_critic() else "ippo"
    if algorithm.supports_continuous_actions():
        is_deterministic = issubclass(algorithm.associated_class(), Ddpg)
        return (
            "masac" if algorithm.supports_discrete_actions() and not is_deterministic else "maddpg"
        )
    return "qmix" if issubclass(algorithm.associated_class(), Mixing) else "iql"


class _AppliedRecommendations:
    """The result of applying recommendations, given by dotted name, to a run's configs.

    Attributes:
        configs: The configs to use. Those that have changed are copies.
        keys_in_effect: The keys that have a recommended value in place of their default.
        accepted: For each source, the values that were changed, by key.
        declined: For each source, the user's own value and the recommended one, by key.
    """

    def __init__(self, configs: Configs, recommendations: dict[str, _Recommendation]):
        self.keys_in_effect: set[str] = set()
        self.accepted: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        self.declined: dict[str, dict[str, tuple[Any, Any]]] = collections.defaultdict(dict)
        sections: dict[str, Any] = configs._asdict()
        for key, recommendation in recommendations.items():
            section = key.partition(".")[0]
            sections[section] = self._apply(sections[section], key, recommendation)
        self.configs = Configs(**sections)

    def _apply(self, config: Any, key: str, recommendation: _Recommendation) -> Any:
        """Return `config` with one recommendation applied, also in its layers or members."""
        if isinstance(config, SequenceModelConfig):
            layers = [self._apply(layer, key, recommendation) for layer in config.model_configs]
            return config.with_recommended_value("model_configs", layers)
        for ensemble_class, field in _ENSEMBLE_FIELDS.items():
            if isinstance(config, ensemble_class):
                members = {
                    group: self._apply(member, key, recommendation)
                    for group, member in getattr(config, field).items()
                }
                return config.with_recommended_value(field, members)

        name = key.partition(".")[2]
        if "." in name:  # A field of a nested config.
            field, _, name = name.partition(".")
            nested = self._apply_to_field(getattr(config, field), name, key, recommendation)
            is_same = nested is getattr(config, field)
            return config if is_same else config.with_recommended_value(field, nested)
        return self._apply_to_field(config, name, key, recommendation)

    def _apply_to_field(
        self, config: Any, name: str, key: str, recommendation: _Recommendation
    ) -> Any:
        source, value, owner = recommendation
        if not issubclass(type(config), owner) or name not in config.__dataclass_fields__:
            return config
        if getattr(config, name) == value:
            if value != get_default(config.__dataclass_fields__[name]):
                self.keys_in_effect.add(key)
            return config
        if config.is_set(name):
            self.declined[source][key] = getattr(config, name), value
            return config
        self.keys_in_effect.add(key)
        self.accepted[source][key] = value
        return config.with_recommended_value(name, copy.deepcopy(value))


def _describe_misfits(preset: _Preset, configs: Configs) -> Iterator[str]:
    """Yield a line for each way in which the run differs from what the preset was made for."""
    source, name = preset.source, algorithm_name(configs.algorithm)
    if source.preset == TUNED:
        yield from _describe_untuned_setup(preset, configs)
    elif source.preset == BENCHMARL_VMAS and source.family != VMAS:
        yield (
            f"preset={source.preset} was made for VMAS's large batches, and may not suit "
            f"{source.family}."
        )
    elif source.preset in PUBLISHED and preset.algorithm != name:
        yield f"{name} uses the settings that were published for {preset.algorithm}."
    different = [
        f"{key}={_format_value(value)}"
        for key, value in preset.values.items()
        if key.startswith("task.") and source.task_config.get(key[len("task.") :], value) != value
    ]
    if different:
        yield f"A preset leaves the task as it is. For its own, add {' '.join(different)}."
    yield from (text for key, text in preset.values.items() if key.startswith("notice."))


def _describe_untuned_setup(preset: _Preset, configs: Configs) -> Iterator[str]:
    """Yield a warning line if `tuned` was made for another algorithm, task, model or action."""
    name, task, family = algorithm_name(configs.algorithm), preset.source.task, preset.source.family
    models = [type(model).__name__ for model in (configs.model, configs.critic_model)]
    prefers_continuous = configs.experiment.prefer_continuous_actions
    if not is_tuned(name, task):
        origin = family if family != VMAS and is_tuned(preset.algorithm, task) else "VMAS"
        yield (
            f"Untuned: {name} on {family} uses the settings tuned for {preset.algorithm} on "
            f"{origin}."
        )
    elif family == VMAS and not is_tuned(name, task, models):
        yield "Untuned: these models use the settings tuned for MLPs, including short rollouts."
    elif not is_tuned(name, task, prefers_continuous=prefers_continuous):
        yield "Untuned: discrete actions use the settings tuned for continuous actions."


def _describe_changes(configs: Configs, applied: _AppliedRecommendations) -> Iterator[str]:
    """Yield a line for what each source has set, and one for the values that the user has kept."""
    name = algorithm_name(configs.algorithm)
    if accepted := applied.accepted[_PRESET]:
        # A preset sets about twenty fields, which would bury the lines that matter.
        yield (
            f"preset={configs.experiment.preset} sets {format_count(len(accepted), 'option')} "
            f"for {name}. The run's config.yaml lists all values."
        )
    if accepted := applied.accepted[_ALGORITHM]:
        settings = ", ".join(_format_setting(key, value) for key, value in accepted.items())
        yield f"Using the settings that {name} recommends: {settings}"
    if accepted := applied.accepted[_TASK]:
        # Without the values, a sweep over many tasks prints this once.
        names = ", ".join(key.removeprefix("experiment.") for key in accepted)
        yield f"The task sets {names}."
    declined = [
        f"{_format_setting(key, kept)} ({source}: {_format_value(recommended)})"
        for source in (_PRESET, _ALGORITHM, _TASK)
        for key, (kept, recommended) in applied.declined[source].items()
    ]
    if declined:
        yield f"Your overrides: {', '.join(declined)}"


def _describe_unshared_recommendations(configs: Configs) -> Iterator[str]:
    """Yield a line for each member of an ensemble that runs without what it alone recommends."""
    if not isinstance(configs.algorithm, EnsembleAlgorithmConfig):
        return
    for group, member in configs.algorithm.algorithm_configs_map.items():
        if group in configs.experiment.opponents:
            continue
        own = Configs(
            configs.experiment.algorithm_of_group(group, member),
            configs.experiment.of_group(group),
            configs.model.of_group(group),
            configs.critic_model.of_group(group),
        )
        wanted = {
            key: _Recommendation(_ALGORITHM, value)
            for key, value in member.recommended_settings(own.experiment).items()
            if key.partition(".")[2] not in configs.experiment.group_overrides.get(group, {})
        }
        if missing := _AppliedRecommendations(own, wanted).accepted[_ALGORITHM]:
            settings = ", ".join(_format_setting(key, value) for key, value in missing.items())
            yield (
                f"{algorithm_name(member)} of {group} runs without these settings, which it "
                f"recommends and other members do not: {settings}. Set them for all groups, or in "
                f"experiment.group_overrides.{group}."
            )


def _format_setting(key: str, value: Any) -> str:
    return f"{key.removeprefix('experiment.')}={_format_value(value)}"


def _format_value(value: Any) -> str:
    """Format a value as it is typed on the command line."""
    if isinstance(value, type):
        return format_class(value)
    return to_canonical_json(value).replace('"', "")
