"""The fixed limits on sizes, and the config fields to which they apply.

A mistyped size would otherwise exhaust the memory or hang, with no hint of its cause. The limits
are documented in docs/limits.md.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from benchmarl.configuration.fields import Config, get_default
from benchmarl.errors import ConfigError
from benchmarl.provenance import is_shipped

MAX_AGENTS = 10_000
MAX_MAP_SIDE = 512
MAX_WIDTH = 65_536
MAX_DEPTH = 1_000
MAX_ENVS = 1_048_576
MAX_UNBATCHED_ENVS = 10_000
MAX_PER_ITERATION = 1_000_000_000
MAX_SPACE_VALUES = 10_000_000  # In a spaces file. Gymnasium allocates a Box's bounds at once.
MAX_THREADS = 4_096
MAX_RUNS = 10_000  # In one sweep, whose sweep.yaml lists them all.

_WIDTH_FIELDS = re.compile(
    r"\w*num_cells|(hidden|message|key)_size|intermediate_sizes|\w*embed_dim|out_features_local_nn"
)
_DEPTH_FIELDS = ("n_layers", "n_blocks", "n_rounds", "num_qvalue_nets")
_OTHER_SHAPE_FIELDS = re.compile(
    r"n_(heads|atoms|quantiles|cosines|step)|(pos|vel)_features|cnn_(kernel_sizes|strides|paddings)"
)
_AGENT_FIELDS = re.compile(r"(n|num)_(\w+_)?(agents|adversaries|players)")
# The next two patterns apply to built-in tasks only. In a user's task these may mean anything.
_COUNT_FIELDS = re.compile(r"(max_)?(n|num)_(?!\w*steps)\w+|N|players|frame_stack")
_SIDE_FIELDS = re.compile(r"(map|field|screen|x|y)_size|shelf_(rows|columns)|column_height")


class ConfiguredTask(Protocol):
    """The part of a `TaskClass` that the limits read."""

    config: dict[str, Any]

    def get_defining_objects(self) -> dict[str, Any]: ...


class Size(NamedTuple):
    """An integer setting that may make a run too large.

    Attributes:
        name: The dotted name, as on the command line.
        value: The setting's value.
        usual: The value in an ordinary run.
        limit: The largest allowed value, or None if there is no fixed limit.
    """

    name: str
    value: int
    usual: int
    limit: int | None = None

    @property
    def excess(self) -> float:
        """The ratio to the usual value. An out-of-memory error blames the largest ratio."""
        return self.value / max(self.usual, 1)


def check_sizes(task: ConfiguredTask, algorithm: Any, model: Any, critic: Any, config: Any) -> None:
    """Raise `ConfigError` if any size passes its limit. Check the configs' fields first."""
    check_task_sizes(task)
    require_within_limits(get_experiment_sizes(config, algorithm.on_policy()).values())
    require_within_limits(find_network_sizes(algorithm, model, critic, config))


def check_task_sizes(task: ConfiguredTask) -> None:
    """Raise `ConfigError` if a size in the task's config passes its limit."""
    require_within_limits(size for size in find_task_sizes(task) if size.limit is not None)


def check_run_count(counts: Mapping[str, int]) -> None:
    """Raise `ConfigError` if a grid with these `counts` of values by axis has too many runs."""
    if math.prod(counts.values()) > MAX_RUNS:
        largest = max(counts, key=counts.__getitem__)
        raise ConfigError(
            f"{largest} has too many values: a sweep takes at most {MAX_RUNS:,} runs. "
            "Give fewer, or split the sweep."
        )


def require_within_limits(sizes: Iterable[Size]) -> None:
    """Raise `ConfigError` for the first of `sizes` that passes its limit."""
    for name, value, _, limit in sizes:
        if limit is not None and value > limit:
            raise ConfigError(f"{name} is {value:,}, but the limit is {limit:,}.")


def get_experiment_sizes(config: Any, on_policy: bool) -> dict[str, Size]:
    """Return the experiment's sizes by role, such as `envs`, for one kind of algorithm."""
    kind = "on_policy" if on_policy else "off_policy"
    minibatch = "on_policy_minibatch_size" if on_policy else "off_policy_train_batch_size"
    updates = "on_policy_n_minibatch_iters" if on_policy else "off_policy_n_optimizer_steps"
    fields = {
        "envs": (f"{kind}_n_envs_per_worker", MAX_ENVS),
        "episodes": ("evaluation_episodes", MAX_ENVS),
        "batch": (f"{kind}_collected_frames_per_batch", None),
        "minibatch": (minibatch, MAX_PER_ITERATION),
        "updates": (updates, MAX_PER_ITERATION),
        "threads": ("num_threads", MAX_THREADS),
    }
    sizes = {}
    for role, (field, limit) in fields.items():
        usual = get_default(config.__dataclass_fields__[field]) or 1
        sizes[role] = Size(f"experiment.{field}", getattr(config, field) or 1, usual, limit)
        for group, overrides in config.group_overrides.items():
            if overrides.get(field, 0):
                name = f"experiment.group_overrides.{group}.{field}"
                sizes[f"{role} of {group}"] = Size(name, overrides[field], usual, limit)
    return sizes


def is_built_in(task: ConfiguredTask) -> bool:
    """Return whether the task is one of the package's, with no scenario or factory of a user."""
    has_users_parts = task.get_defining_objects() or {"scenario", "factory"} & task.config.keys()
    return is_shipped(type(task)) and not has_users_parts


def find_task_sizes(task: ConfiguredTask) -> Iterator[Size]:
    """Yield every integer in the task's config. Only counts and map sides have a limit."""
    has_known_fields = is_built_in(task)
    for name, value in _find_integers("task", task.config):
        field = name.rpartition(".")[2]
        if _AGENT_FIELDS.fullmatch(field) or (has_known_fields and _COUNT_FIELDS.fullmatch(field)):
            yield Size(name, value, 4, MAX_AGENTS)
        elif has_known_fields and _SIDE_FIELDS.fullmatch(field):
            yield Size(name, value, 84, MAX_MAP_SIDE)
        elif "seed" not in field:
            yield Size(name, value, 1_000)


def find_network_sizes(algorithm: Any, model: Any, critic: Any, config: Any) -> Iterator[Size]:
    """Yield the sizes of the models and the algorithm, including ensembles and group overrides."""
    yield from _find_config_sizes("model", model)
    yield from _find_config_sizes("algorithm", algorithm)
    if algorithm.has_critic():
        yield from _find_config_sizes("critic_model", critic)
    for group, overrides in config.group_overrides.items():
        for field in overrides.keys() - config.__dataclass_fields__.keys():
            name = f"experiment.group_overrides.{group}.{field}"
            yield from _find_field_sizes(name, overrides[field], None)


def _find_config_sizes(where: str, config: Config) -> Iterator[Size]:
    """Yield the sizes in a model's or algorithm's config, whose dotted name is `where`."""
    for field in dataclasses.fields(config):
        value: Any = getattr(config, field.name, None)
        if field.name == "model_configs":
            yield Size(f"The length of {where}.layers", len(value), 2, MAX_DEPTH)
            for index, layer in enumerate(value):
                yield from _find_config_sizes(f"{where}.layers.l{index + 1}", layer)
        elif field.name in ("model_configs_map", "algorithm_configs_map"):
            for group, member in value.items():
                yield from _find_config_sizes(f"{where}.{field.name}.{group}", member)
        else:
            yield from _find_field_sizes(f"{where}.{field.name}", value, get_default(field))


def _find_field_sizes(name: str, value: Any, default: Any) -> Iterator[Size]:
    """Yield the sizes in one field. Its name tells whether it is a width or a depth."""
    field = name.rpartition(".")[2]
    limit, usual = None, 256
    if field in _DEPTH_FIELDS:
        limit, usual = MAX_DEPTH, 2
    elif _WIDTH_FIELDS.fullmatch(field) or _OTHER_SHAPE_FIELDS.fullmatch(field):
        limit = MAX_WIDTH
        if isinstance(value, list | tuple):
            yield Size(f"The length of {name}", len(value), 2, MAX_DEPTH)
    usual = max((number for _, number in _find_integers(name, default)), default=usual)
    for place, number in _find_integers(name, value):
        yield Size(place, number, usual, limit)


def _find_integers(name: str, value: Any) -> Iterator[tuple[str, int]]:
    """Yield the integers in `value` by dotted name. A list yields only its largest item."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _find_integers(f"{name}.{key}", item)
    elif isinstance(value, list | tuple):
        if integers := [int(item) for item in value if _is_integer(item)]:
            yield name, max(integers)
    elif _is_integer(value):
        yield name, int(value)


def _is_integer(value: Any) -> bool:
    # The command line reads 1e6 as a float.
    is_integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integral or (isinstance(value, float) and value.is_integer())


def make_agent_limit_error(task: ConfiguredTask) -> ConfigError:
    """Return the error for a task with too many agents, and guess which field sets their number."""
    suspect = max(find_task_sizes(task), key=lambda size: size.excess, default=None)
    remedy = "" if suspect is None or suspect.excess <= 1 else f" Lower {suspect.name}."
    return ConfigError(f"The task has more than {MAX_AGENTS:,} agents, which is the limit.{remedy}")
