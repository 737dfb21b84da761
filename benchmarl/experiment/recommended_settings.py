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
from benchmarl.algorithms.common import algorithm_name
from benchmarl.algorithms.mixing import Mixing
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import get_default
from benchmarl.configuration.option_help import format_class
from benchmarl.configuration.presets import TUNED, TUNED_FAMILY, is_tuned, read_preset
from benchmarl.environments import TaskClass
from benchmarl.formatting import format_count
from benchmarl.models import EnsembleModelConfig, ModelConfig, SequenceModelConfig
from benchmarl.storage.run_identity import to_canonical_json

# The field in which each kind of ensemble holds its members' configs, by group.
_ENSEMBLE_FIELDS = {
    EnsembleAlgorithmConfig: "algorithm_configs_map",
    EnsembleModelConfig: "model_configs_map",
}
_LR_END = "experiment.lr_end"
# Where a recommendation comes from, in the words of the start-up messages.
_PRESET, _ALGORITHM = "preset", "recommended"


class Configs(NamedTuple):
    """The four configs of a run, under their names on the command line."""

    algorithm: AlgorithmConfig
    experiment: ExperimentConfig
    model: ModelConfig
    critic_model: ModelConfig


class _Recommendation(NamedTuple):
    """A value for one field, and the source that recommends it."""

    source: str
    value: Any
    owner: type = object  # In another class, a field of the same name may mean something else.


def apply_recommended_settings(configs: Configs, task: TaskClass) -> tuple[Configs, list[str]]:
    """Fill the fields that the user has not set from the preset and the algorithm.

    Args:
        configs: The configs as the user gave them.
        task: The task, whose family decides which of a preset's values apply.

    Returns:
        The configs to use, and a few lines that tell the user what was changed. There are no
        lines if nothing was changed.
    """
    name, family = algorithm_name(configs.algorithm), task.env_name().lower()
    from_preset = _read_preset_recommendations(configs, family)
    # An algorithm's recommendations may depend on the preset's values, such as its batch size.
    with_preset = _AppliedRecommendations(configs, from_preset).configs
    from_algorithm = {
        key: _Recommendation(_ALGORITHM, value)
        for key, value in configs.algorithm.recommended_settings(with_preset.experiment).items()
    }
    # What an algorithm needs takes precedence over a preset that was tuned for another one.
    if configs.experiment.preset == TUNED and is_tuned(name):
        applied = _AppliedRecommendations(configs, from_algorithm | from_preset)
    else:
        applied = _AppliedRecommendations(configs, from_preset | from_algorithm)

    lines = [*_describe_untuned_setup(configs, family), *_describe_changes(configs, applied)]
    if from_preset and not applied.keys_in_effect & from_preset.keys():
        lines.append(
            f"preset={configs.experiment.preset} changes nothing, since you have set every field "
            "that it would fill. The run is still recorded with the preset's name."
        )
    return applied.configs, lines


def _read_preset_recommendations(configs: Configs, family: str) -> dict[str, _Recommendation]:
    """Return the values of the chosen preset by dotted name, or none if no preset is chosen."""
    experiment = configs.experiment
    if experiment.preset is None:
        return {}
    tuned_algorithm = _find_nearest_tuned(configs.algorithm)
    settings = read_preset(experiment.preset, tuned_algorithm, family)
    explicit = {
        name: getattr(experiment, name) for name in ("lr", "lr_schedule") if experiment.is_set(name)
    }
    for chosen in (explicit, *experiment.group_overrides.values()):
        # The user's learning rate would rise toward the preset's `lr_end`, or never use it.
        starts_below_end = float(chosen.get("lr", math.inf)) < settings.get(_LR_END, 0)
        if starts_below_end or chosen.get("lr_schedule") == "constant":
            settings.pop(_LR_END, None)
    return {
        key: _Recommendation(_PRESET, value, _find_declaring_class(key, tuned_algorithm))
        for key, value in settings.items()
    }


def _find_declaring_class(key: str, algorithm: str) -> type:
    """Return the base class that declares an `algorithm.*` field, or `object` for other keys."""
    section, _, name = key.partition(".")
    if section != "algorithm":
        return object
    bases = reversed(algorithm_config_registry[algorithm].__mro__)
    return next((cls for cls in bases if name in inspect.get_annotations(cls)), object)


def _find_nearest_tuned(algorithm: AlgorithmConfig) -> str:
    """Return the name of the tuned algorithm that is most like `algorithm`."""
    if isinstance(algorithm, EnsembleAlgorithmConfig):
        return _find_nearest_tuned(next(iter(algorithm.algorithm_configs_map.values())))
    if algorithm.on_policy():
        return "mappo" if algorithm.has_centralized_critic() else "ippo"
    if algorithm.supports_continuous_actions():
        return "masac" if algorithm.supports_discrete_actions() else "maddpg"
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


def _describe_untuned_setup(configs: Configs, family: str) -> Iterator[str]:
    """Yield a warning line if the preset was made for another algorithm, task, model or action."""
    name, preset = algorithm_name(configs.algorithm), configs.experiment.preset
    models = [type(model).__name__ for model in (configs.model, configs.critic_model)]
    prefers_continuous = configs.experiment.prefer_continuous_actions
    if preset == TUNED and not is_tuned(name, family):
        nearest = _find_nearest_tuned(configs.algorithm)
        yield f"Untuned: {name} on {family} uses the settings tuned for {nearest} on VMAS."
    elif preset == TUNED and not is_tuned(name, family, models):
        yield "Untuned: these models use the settings tuned for MLPs, including short rollouts."
    elif preset == TUNED and not is_tuned(name, prefers_continuous=prefers_continuous):
        yield "Untuned: discrete actions use the settings tuned for continuous actions."
    elif preset is not None and family != TUNED_FAMILY:
        yield f"preset={preset} was made for VMAS's large batches, and may not suit {family}."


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
    declined = [
        f"{_format_setting(key, kept)} ({source}: {_format_value(recommended)})"
        for source in (_PRESET, _ALGORITHM)
        for key, (kept, recommended) in applied.declined[source].items()
    ]
    if declined:
        yield f"Your overrides: {', '.join(declined)}"


def _format_setting(key: str, value: Any) -> str:
    return f"{key.removeprefix('experiment.')}={_format_value(value)}"


def _format_value(value: Any) -> str:
    """Format a value as it is typed on the command line."""
    if isinstance(value, type):
        return format_class(value)
    return to_canonical_json(value).replace('"', "")
