"""Take the fingerprint of a run: the user's code in its task, its configs and its callbacks.

A fingerprint has two halves, so that a report can tell a change of the task from a change of the
*method*, which is everything else: algorithm, models, experiment settings and callbacks.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import inspect
import os
import re
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.callbacks import Callback
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.field_roles import NOT_IDENTIFYING
from benchmarl.configuration.fields import Config
from benchmarl.environments import TaskClass, VmasClass
from benchmarl.environments.factory_task import FactoryTask
from benchmarl.fingerprint import changed_by_runs
from benchmarl.fingerprint.code_digests import find_computed_attributes, forget_edited_sources
from benchmarl.fingerprint.external_inputs import is_data_file
from benchmarl.fingerprint.reachable_code import Dependency, DependencyScan, Pieces, resolve_quietly
from benchmarl.fingerprint.value_digests import Digester, get_attributes, get_code_name, is_settings
from benchmarl.models import ModelConfig
from benchmarl.policies import Policy
from benchmarl.provenance import is_user_code
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import config_io
from benchmarl.saved_runs.run_location import resolve_path
from benchmarl.saved_runs.seed_patterns import find_patterns
from benchmarl.storage.fingerprint_record import (
    CALLBACK_ORDER,
    CALLBACK_PREFIX,
    TASK_PREFIX,
    Digest,
    Fingerprint,
    describe_changes,
)

# These experiment options decide what the agents face, so they count as part of the task.
_TASK_OPTIONS = ("opponents", "evaluation_opponents", "evaluation_task_overrides")
_VMAS_MODULES = ("core", "scenario", "environment.environment")
# Code that uses one of these names can read attributes without naming them.
_REFLECTION_NAMES = {"vars", "getattr", "__dict__", "_get_kwargs", "format"}
# The watches of the runs that are open in this process.
_OPEN_WATCHES: weakref.WeakSet[CodeWatch] = weakref.WeakSet()


class CallbackRecipe(NamedTuple):
    """A callback's class and constructor arguments. In a sweep it has no `instance` yet."""

    cls: type[Callback]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    instance: Callback | None = None

    @classmethod
    def from_callback(cls, callback: Callback) -> CallbackRecipe:
        """Return the recipe of an existing callback, which remembers its arguments."""
        arguments, keywords = vars(callback).get("_constructor_arguments", ((), {}))
        return cls(type(callback), arguments, keywords, callback)


class _MethodSpec(NamedTuple):
    """A `RunSpec` without the task, for a policy that is loaded on its own."""

    algorithm_config: AlgorithmConfig
    model_config: ModelConfig
    critic_model_config: ModelConfig
    config: ExperimentConfig
    seed: int


class CodeWatch:
    """Takes a run's fingerprint, and then records which of its pieces the run itself changes.

    A curriculum may change a global variable as the run goes. A later run in this process must not
    take that for an edit by the user.

    Attributes:
        fingerprint: The digests as they were before any run in this process changed them.
        ignored: The names of the pieces that runs in this process have changed.
        imported: The names of the pieces whose source file this process has, as opposed to code
            that a sweep has sent to it.
        has_run: Whether the run has executed since `note_changes`. The experiment sets this.
        source_files: The files that define the code, including those of libraries.
        functions: The code of the user's functions.
    """

    def __init__(
        self,
        spec: RunSpec | _MethodSpec,
        callbacks: Iterable[CallbackRecipe],
        experiment_class: type = object,
    ):
        """Take the fingerprint. `experiment_class` counts if it is a subclass of the user's."""
        for other in list(_OPEN_WATCHES):
            if other.has_run:
                other.note_changes(is_running=False)
        forget_edited_sources()
        self.fingerprint = Fingerprint()
        self.ignored: set[str] = set()
        self.imported: set[str] = set()
        self._files: dict[str, str] = {}  # The name of each piece's source file.
        self.has_run: bool = False
        # The digests before any run in this process, and as they were last seen.
        self._first: dict[Dependency, Pieces] = {}
        self._latest: dict[Dependency, Pieces] = {}
        self._written: set[Any] = set()
        task = _scan_task(spec) if isinstance(spec, RunSpec) else DependencyScan()
        method = _scan_method(spec, callbacks, experiment_class)
        self.source_files = task.list_source_files() | method.list_source_files()
        self.functions = [*task.list_functions(), *method.list_functions()]
        # A custom environment has been built and stepped already, to check it. The variables that
        # its code assigns may thus have changed, and are left out.
        is_custom = isinstance(spec, RunSpec) and isinstance(spec.task, FactoryTask)
        self._include(task, TASK_PREFIX, task.written if is_custom else ())
        for dependency, name in self._include(method, "", ()).items():
            is_argument = name.startswith(CALLBACK_PREFIX) and dependency.key == "value"
            if is_argument and (
                patterns := find_patterns(dependency.anchor, spec.seed, spec.config)
            ):
                self.fingerprint.seed_patterns[name] = patterns

    def locate(self, pieces: Iterable[str]) -> str:
        """Return a sentence to append to a message, which names the files of these pieces."""
        files = sorted({self._files[piece] for piece in pieces if piece in self._files})
        return f" The changed code is in {', '.join(files)}." if files else ""

    def open(self) -> None:
        """Register the run as open, so that a new watch first asks it what it has changed."""
        _OPEN_WATCHES.add(self)

    def close(self) -> None:
        """Record the run's last changes, and unregister it."""
        _OPEN_WATCHES.discard(self)
        if self.has_run:
            self.note_changes()

    def note_changes(self, *, is_running: bool = True) -> None:
        """Attribute to the run whatever has changed since the last call.

        If the run is not running now, the user may have made changes too. Then only the variables
        that its code can assign, or that it has changed before, are attributed to it.
        """
        self.has_run = False
        for dependency, before in self._latest.items():
            after = dependency.read()
            if not is_running:
                known = changed_by_runs.find_changed_paths(dependency.anchor, dependency.key)
                paths = {p for p in after if p in known or _is_among(dependency, p, self._written)}
                after = before | {path: after[path] for path in paths}
            first = self._first[dependency]
            changed_by_runs.record_changes(dependency.anchor, dependency.key, first, before, after)
            self._latest[dependency] = after

    def _include(
        self, scan: DependencyScan, prefix: str, left_out: Iterable[Any]
    ) -> dict[Dependency, str]:
        """Add a scan's pieces to the fingerprint, and return the name given to each dependency."""
        names = {}
        self._written |= scan.written
        counts: collections.Counter[str] = collections.Counter()
        for dependency, pieces in scan.pieces.items():
            self._latest[dependency] = pieces
            self._first[dependency] = changed_by_runs.undo_changes(
                dependency.anchor, dependency.key, pieces
            )
            if not self._first[dependency]:
                continue
            counts[dependency.name] += 1
            name = prefix + dependency.name
            if counts[dependency.name] > 1:
                name += f" ({counts[dependency.name]})"
            names[dependency] = name
            for path, digest in self._first[dependency].items():
                is_left_out = _is_among(dependency, path, left_out)
                if not is_left_out and not _is_unread(dependency, path, scan):
                    self.fingerprint.pieces[name + path] = digest
                if os.path.isfile(dependency.file or ""):
                    self.imported.add(name + path)
                    self._files[name + path] = os.path.basename(dependency.file or "")
            changed = changed_by_runs.find_changed_paths(dependency.anchor, dependency.key)
            self.ignored |= {name + path for path in changed}
            is_patched_library = dependency.key == "class" and not is_user_code(dependency.anchor)
            if dependency in scan.roots or is_patched_library:
                self.fingerprint.roots.append(name)
        return names


def find_method_changes(saved: Mapping[str, Any]) -> list[str]:
    """Describe how the model and algorithm code differs from that of a saved config's run."""
    before = Fingerprint.read(saved)
    if before is None or all(name.startswith(TASK_PREFIX) for name in before.pieces):
        return []
    arguments = config_io.deserialize_configs(saved, {})
    now = CodeWatch(_MethodSpec(**arguments), ())
    changes = before.find_changes(now.fingerprint, now.ignored)
    return describe_changes(
        {
            name: state
            for name, state in changes.items()
            if name not in before.roots or state == "has changed"
        }
    )


def _is_unread(dependency: Dependency, path: str, scan: DependencyScan) -> bool:
    """Return whether a piece is an option in a callback's argparse namespace that nothing reads."""
    is_given = dependency.key == "value" and dependency.name.startswith(CALLBACK_PREFIX)
    if not (is_given and type(dependency.anchor) is argparse.Namespace and path):
        return False
    return scan.names.isdisjoint([*_REFLECTION_NAMES, *re.findall(r"\w+", path)[:1]])


def _is_among(dependency: Dependency, path: str, names: Iterable[Any]) -> bool:
    """Return whether the variable, attribute or key that holds a piece has one of these names."""
    return not set(re.findall(r"\w+", dependency.name + path)[-1:]).isdisjoint(names)


def _scan_task(spec: RunSpec) -> DependencyScan:
    """Find the user's code and values that the task and the opponents depend on."""
    scan, task = DependencyScan(), spec.task
    scan.add(Dependency.from_class(type(task)), is_root=True)
    _add_values(scan, "task", task.config)
    if is_user_code(type(task)):
        scan.add(Dependency("task", task, "attributes", functools.partial(_digest_task, task)))
    _add_factory(scan, task)
    if isinstance(task, VmasClass):  # The user may have patched the simulator.
        for module in (sys.modules.get(f"vmas.simulator.{name}") for name in _VMAS_MODULES):
            for value in vars(module).values() if module else ():
                if isinstance(value, type) and value.__module__.startswith("vmas."):
                    scan.add(Dependency.from_class(value))
    _add_opponents(scan, spec.config.opponents | spec.config.evaluation_opponents)
    overrides = spec.config.evaluation_task_overrides
    if isinstance(task, VmasClass) and isinstance(overrides.get("scenario"), str):
        # The user gave this path, because `config_io.deserialize_task` refuses a checkpoint's.
        overrides = {**overrides, "scenario": resolve_quietly(overrides["scenario"])}
    _add_values(scan, "experiment.evaluation_task_overrides", overrides, is_root=False)
    scan.follow()
    return scan


def _scan_method(
    spec: RunSpec | _MethodSpec, callbacks: Iterable[CallbackRecipe], experiment_class: type
) -> DependencyScan:
    """Find the user's code and values that the configs and the callbacks depend on."""
    scan = DependencyScan()
    _add_values(scan, "algorithm", spec.algorithm_config)
    _add_values(scan, "model", spec.model_config)
    _add_values(scan, "critic_model", spec.critic_model_config)
    _add_values(scan, "experiment", spec.config)
    # A training opponent that evaluation replaces is part of the method, and not of the task.
    opponents, in_evaluation = spec.config.opponents, spec.config.evaluation_opponents
    _add_opponents(scan, {group: opponents[group] for group in opponents if group in in_evaluation})
    for cls in filter(is_user_code, experiment_class.__mro__):
        scan.add(Dependency.from_class(cls), is_root=True)
    recipes = list(callbacks)
    for recipe in recipes:
        _add_callback(scan, recipe)
    if len(recipes) > 1:
        order = " ".join(get_code_name(recipe.cls) for recipe in recipes)
        scan.add(Dependency.from_value(CALLBACK_ORDER, order))
    scan.follow()
    return scan


def _add_values(scan: DependencyScan, name: str, value: Any, *, is_root: bool = True) -> None:
    """Add the classes and objects in a config. Its primitives are compared as settings instead."""
    if name in NOT_IDENTIFYING or (is_root and name.removeprefix("experiment.") in _TASK_OPTIONS):
        return
    if isinstance(value, Config):
        scan.add(Dependency.from_class(type(value)), is_root=True)
        for cls in _find_associated_class(value):
            scan.add(Dependency.from_class(cls), is_root=True)
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        for key, item in sorted(vars(value).items()):  # A user's config may have other attributes.
            if key not in fields and not key.startswith("_") and key != "is_critic":
                scan.add(Dependency.from_value(f"{name}.{key}", item))
        value = fields
    if isinstance(value, Mapping | list | tuple):
        items: Mapping[Any, Any] = value if isinstance(value, Mapping) else dict(enumerate(value))
        for key in sorted(items, key=str):
            _add_values(scan, f"{name}.{key}", items[key], is_root=is_root)
    elif isinstance(value, type):
        scan.add(Dependency.from_class(value), is_root=is_root)
    elif not config_io.is_primitive(value):
        dependency = Dependency.from_value(name, value)
        dependency.may_be_untrusted = not (callable(value) or is_settings(value))
        scan.add(dependency, is_root=is_root)
    elif isinstance(value, str | os.PathLike) and name.startswith("task."):
        scan.add_string(os.fspath(value), is_untrusted=True)
        if is_data_file(path := os.path.abspath(value)):
            scan.add_data_file(f"{name}'s file", path)
    elif isinstance(value, str | os.PathLike) and not name.startswith("experiment."):
        scan.note_string(os.fspath(value))


def _find_associated_class(config: Any) -> Iterator[type]:
    """Yield the algorithm or model class that a config builds, if it has one."""
    try:
        cls = config.associated_class()
    except (AttributeError, NotImplementedError):
        return
    if isinstance(cls, type):
        yield cls


def _add_factory(scan: DependencyScan, task: TaskClass) -> None:
    """Add the functions or the Gymnasium id that create the task's environments."""
    for name, value in task.get_defining_objects().items():
        scan.add(Dependency.from_value(f"task.{name}", value), is_root=True)
    if isinstance(task, FactoryTask) and not task.get_defining_objects():
        factory = task.resolve(str(task._factory or task.config["factory"]))
        given = factory.args if isinstance(factory, functools.partial) else ()
        if given and hasattr(given[0], "entry_point"):  # The factory is a Gymnasium id.
            scan.add_gymnasium_spec(given[0])
        else:
            scan.add(Dependency.from_value("task.factory", factory), is_root=True)


def _add_opponents(scan: DependencyScan, opponents: Mapping[str, Any]) -> None:
    """Add the opponents that are the user's functions or objects."""
    for opponent in (_resolve_opponent(opponents[group]) for group in sorted(opponents)):
        if (callable(opponent) and not isinstance(opponent, Policy)) or is_user_code(
            type(opponent)
        ):
            # Name it after its code. Which group it plays is a setting, and is compared as one.
            scan.add(Dependency.from_value(f"opponent {get_code_name(opponent)}", opponent))


def _resolve_opponent(opponent: Any) -> Any:
    """Return the function that a dotted path names, unless the path came from a checkpoint."""
    is_path = isinstance(opponent, str) and re.fullmatch(r"\w+([.:]\w+)+", opponent)
    if (
        not is_path
        or isinstance(opponent, config_io.UntrustedText)
        or opponent.lower().endswith(".pt")
    ):
        return opponent
    return opponent if resolve_path(opponent).exists() else resolve_quietly(opponent)


def _add_callback(scan: DependencyScan, recipe: CallbackRecipe) -> None:
    """Add a callback's class, its constructor arguments, and the attributes that the user set."""
    name = CALLBACK_PREFIX + get_code_name(recipe.cls)
    try:
        bound = inspect.signature(recipe.cls.__init__).bind(
            None, *recipe.arguments, **dict(sorted(recipe.keywords.items()))
        )
        bound.apply_defaults()
        given = dict(list(bound.arguments.items())[1:])
    except TypeError:  # The callback was unpickled or copied, so only its attributes are known.
        given = {}
    scan.add(Dependency.from_value(name, recipe.cls), is_root=True)
    for key, value in given.items():
        if not (type(value) in (tuple, dict) and not value and key in ("args", "kwargs")):
            scan.add(Dependency.from_value(f"{name}.{key}", value))
    if (callback := recipe.instance) is not None:
        functions = (
            getattr(member, "__func__", member)
            for base in recipe.cls.__mro__
            for member in vars(base).values()
        )
        codes = (inspect.unwrap(f).__code__ for f in functions if isinstance(f, types.FunctionType))
        computed = {attribute for code in codes for attribute in find_computed_attributes(code)}

        def digest(digester: Digester) -> Pieces:
            """Hash the attributes that were set from outside, not those that it computes."""
            assigned = {
                key: value
                for key, value in get_attributes(callback).items()
                if key not in computed
                and key[0] != "_"
                and all(value is not x for x in given.values())
            }
            return _digest_attributes(assigned, digester)

        scan.add(Dependency(f"{get_code_name(recipe.cls)}()", callback, "attributes", digest))


def _digest_task(task: TaskClass, digester: Digester) -> Pieces:
    """Hash the attributes of a user's task class, other than its name and its config."""
    attributes = {k: v for k, v in get_attributes(task).items() if k not in ("name", "config")}
    return _digest_attributes(attributes, digester)


def _digest_attributes(attributes: Mapping[str, Any], digester: Digester) -> Pieces:
    return digester.join(Digest.combine(), {f".{key}": value for key, value in attributes.items()})
