"""Follow the user's code from what a run was given to every variable, class and file it names."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import DictConfig

from benchmarl.callbacks import CallbackNotifier
from benchmarl.configuration.fields import Config
from benchmarl.fingerprint import external_inputs
from benchmarl.fingerprint.code_digests import digest_file, is_volatile
from benchmarl.fingerprint.value_digests import (
    Digester,
    find_class_file,
    get_attributes,
    get_code_name,
    is_generated_by_pyg,
    is_settings,
    is_written_by_user,
)
from benchmarl.provenance import is_user_code, is_user_file, source_file
from benchmarl.python_state.bytecode import Reference, find_usage
from benchmarl.python_state.code_names import find_stored_attributes
from benchmarl.rng import local_seed
from benchmarl.storage.fingerprint_record import Digest

Pieces = dict[str, Digest]  # The digests of one dependency, by their path within it.
_ABSENT = object()
_GENERATED_MEMBERS = ("_abc_impl", "_is_protocol", "_is_runtime_protocol", "_field_defaults")
# PyTorch Geometric keeps a layer's methods under these names when it replaces them.
_PYG_BACKUPS = ("_orig_propagate", "_jinja_propagate", "_orig_edge_updater", "_jinja_edge_updater")


@dataclasses.dataclass(eq=False)
class Dependency:
    """A variable, class, value or file that a run depends on, and that can be hashed again later.

    Attributes:
        name: The readable name, with which the names of its pieces start.
        anchor: The object that is, or that holds, the dependency.
        key: What the dependency is within `anchor`. The two identify it within this process.
        digest: A function that computes its pieces with a given `Digester`.
        file: The source file that defines it, if known.
        may_be_untrusted: Whether the value may have come from a checkpoint. If so, nothing is
            imported for the strings in it.
    """

    name: str
    anchor: Any
    key: Any
    digest: Callable[[Digester], Pieces]
    file: str | None = None
    may_be_untrusted: bool = False

    @classmethod
    def from_value(cls, name: str, value: Any, file: str | None = None) -> Dependency:
        """Return the dependency on the contents of `value`."""
        return cls(name, value, "value", lambda digester: digester.split(value), file)

    @classmethod
    def from_class(cls, owner: type) -> Dependency:
        """Return the dependency on the methods and attributes of a class."""
        digest = functools.partial(_digest_class, owner)
        return cls(get_code_name(owner), owner, "class", digest, find_class_file(owner))

    def read(self) -> Pieces:
        """Compute the pieces from the dependency's current value."""
        return self.digest(Digester(self.file))


class DependencyScan:
    """Finds the dependencies that some roots lead to, in the same order in every process.

    Add the starting points, and then call `follow`.

    Attributes:
        pieces: The digests of each dependency that was found.
        roots: The dependencies whose appearance or disappearance counts as a change.
        written: The variables, attributes and keys that the reached functions may assign.
        names: Every name and string in the reached functions.
    """

    def __init__(self) -> None:
        self.pieces: dict[Dependency, Pieces] = {}
        self.roots: list[Dependency] = []
        self.written: set[Any] = set()
        self.names: set[str] = set()
        self._strings: set[str] = set()
        self._queue: collections.deque[Dependency] = collections.deque()
        self._known: dict[tuple[int, Any], Dependency] = {}
        self._followed: set[types.FunctionType] = set()

    def add(self, dependency: Dependency, *, is_root: bool = False) -> None:
        """Add a starting point. If it `is_root`, adding or removing it counts as a change."""
        if dependency.key == "class":
            dependency = self._add(dependency)
        else:
            self._queue.append(dependency)  # One value may be given under several names.
        if is_root:
            self.roots.append(dependency)

    def note_string(self, text: str) -> None:
        """Remember a setting that the code may use as the name of a file or a module."""
        self._strings.add(text)

    def add_string(self, text: str, *, is_untrusted: bool = False) -> None:
        """Follow a string, if it names a Python file or an environment registered in Gymnasium.

        Nothing is imported for a string that `is_untrusted`, because it may come from a checkpoint.
        """
        self.note_string(text)
        if text.endswith(".py") and os.path.isfile(text) and is_user_file(text):
            path = os.path.abspath(text)
            self._add(
                Dependency(os.path.basename(path), None, path, lambda _: {"": digest_file(path)})
            )
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        if (spec := registry.get(text.rpartition(":")[2])) is not None and not is_untrusted:
            self.add_gymnasium_spec(spec)

    def add_gymnasium_spec(self, spec: Any) -> None:
        """Add a registered Gymnasium environment, if its entry point is the user's code."""
        entry = spec.entry_point
        if isinstance(entry, str):
            is_users = _import_user_module(entry.partition(":")[0]) is not None
            entry = resolve_quietly(entry) if is_users else None
        if is_user_code(entry):
            given = {"entry_point": entry, "kwargs": spec.kwargs, "steps": spec.max_episode_steps}
            self._add(Dependency(spec.id, spec, "value", lambda digester: digester.split(given)))

    def add_data_file(self, name: str, path: str) -> None:
        """Add the contents of the file at `path`, under the readable `name`."""
        self._add(Dependency(name, None, path, lambda _: external_inputs.digest_data_file(path)))

    def follow(self) -> None:
        """Hash everything that was added, and everything that its code names in turn."""
        self._follow_queue()
        self._add_inputs()
        self._follow_queue()
        for dependency in list(self.pieces):  # The digest of a class covers its attributes.
            if (
                isinstance(dependency.key, tuple)
                and (id(dependency.anchor), "class") in self._known
            ):
                del self.pieces[dependency]

    def list_functions(self) -> list[types.CodeType]:
        """Return the code of the user's functions that were reached."""
        return [function.__code__ for function in self._followed]

    def list_source_files(self) -> set[str]:
        """Return the files that define what was reached, including those of libraries."""
        named = (each.key for each in self.pieces if each.anchor is None)
        whole = {path for path in named if os.path.isabs(path) and path.endswith(".py")}
        return whole | self._list_files() | {code.co_filename for code in self.list_functions()}

    def _add_inputs(self) -> None:
        """Add the files, environment variables and modules that the reached functions read."""
        for path in external_inputs.find_read_files(self._followed, self._strings):
            self.add_data_file(f"the file {os.path.basename(path)}", path)
        variables = set().union(*map(external_inputs.find_variables, self._followed))
        for name in sorted(variables - self.written):
            self._add_environment_variable(name)
        if any(map(external_inputs.imports_by_name, self._followed)):
            known = {function.__code__.co_filename for function in self._followed}
            for file in external_inputs.find_named_modules(
                self._strings, known | self._list_files()
            ):
                self.add_string(file)

    def _add_environment_variable(self, name: str) -> None:
        label = f"the environment variable {name}"
        self._add(Dependency(label, None, label, lambda _: external_inputs.digest_variable(name)))

    def _list_files(self) -> set[str]:
        return {dependency.file for dependency in self.pieces if dependency.file}

    def _follow_queue(self) -> None:
        """Hash the queued dependencies, and queue those that they lead to, until none is left."""
        while self._queue:
            dependency = self._queue.popleft()
            digester = Digester(dependency.file)
            self.pieces[dependency] = dependency.digest(digester)
            for function in digester.functions:
                self._follow_function(function)
            for cls in digester.classes:
                self._add(Dependency.from_class(cls))
            for module in filter(is_user_code, digester.modules):
                self._add_namespace(vars(module))
            for text in digester.strings:
                self.add_string(text, is_untrusted=dependency.may_be_untrusted)

    def _add(self, dependency: Dependency) -> Dependency:
        """Queue a dependency unless it is known already, and return the one that is kept."""
        known = self._known.setdefault((id(dependency.anchor), dependency.key), dependency)
        if known is dependency:
            self._queue.append(dependency)
        return known

    def _add_namespace(self, namespace: dict[str, Any], names: Any = None) -> None:
        """Add a module's variables, or only `names`, for code that looks one up by a string."""
        for name in sorted(namespace if names is None else names):
            if not name.startswith("__") and not inspect.ismodule(namespace[name]):
                self._add_variable(namespace, Reference("global", name), namespace.get("__file__"))

    def _follow_function(self, function: types.FunctionType) -> None:
        """Add the globals, closure variables, imports and strings that `function` uses."""
        if function in self._followed:
            return
        self._followed.add(function)
        code, namespace = function.__code__, function.__globals__
        usage, file = find_usage(code), code.co_filename
        self.written |= usage.written
        self.names |= usage.globals | usage.attributes | set(usage.strings)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for reference in usage.references:
            if reference.scope == "import":
                if module := _import_user_module(reference.name, namespace.get("__package__")):
                    self._add_variable({"": module}, reference._replace(name=""), file)
            elif reference.scope == "closure":
                self._add_variable(cells[reference.name], reference, file)
            elif reference.name in ("globals", "eval") and reference.name not in namespace:
                code_names = [name for name, value in namespace.items() if callable(value)]
                self._add_namespace(namespace, namespace.keys() & usage.strings or code_names)
            else:
                self._add_variable(namespace, reference, file)
        for text in usage.strings:
            self.add_string(text)

    def _add_variable(self, container: Any, reference: Reference, file: str | None) -> None:
        """Add the innermost variable that a reference names, such as `args.scale` within `args`.

        A change to `args.log_dir` then does not count for a function that reads only `args.scale`.
        """
        key = name = reference.name
        if key.startswith("__") and key.endswith("__"):
            return
        source_name = key if reference.scope == "global" else ""  # The name for `is_volatile`.
        for kind, step in reference.steps:
            value = _look_up(container, key)
            if inspect.ismodule(value):
                if not is_user_code(value) and not _is_patched(_look_up(vars(value), step)):
                    return
                container, key, name, file = vars(value), step, step, source_file(value) or file
                source_name = step
            elif (inner := _find_container(value, kind, step)) is not None:
                if is_volatile(file or "", source_name):
                    return
                source_name = f"{key}.{step}" if kind == "." else ""
                if isinstance(inner, type):
                    if is_volatile(find_class_file(inner), f"{inner.__name__}.{step}"):
                        return
                    name = get_code_name(inner)
                container, key = inner, step
                name += f".{step}" if kind == "." else f"[{step!r}]"
            else:
                break
        value = _look_up(container, key)
        if is_volatile(file or "", source_name):
            return
        if isinstance(value, type) and is_user_code(value) and value.__name__ == key:
            self._add(Dependency.from_class(value))
            return

        def digest(digester: Digester) -> Pieces:
            value = _look_up(container, key)
            return {} if value is _ABSENT else digester.split(value)

        self._add(Dependency(name or "module", container, ("variable", key), digest, file))


def resolve_quietly(text: str) -> Any:
    """Import what a dotted path names, or return None. The path's real user reports the error."""
    with contextlib.suppress(ImportError, AttributeError, ValueError), local_seed():
        return pkgutil.resolve_name(text)
    return None


def _look_up(container: Any, key: Any) -> Any:
    """Return the value of `key` in a cell, a mapping, a class or an object, or `_ABSENT`."""
    if isinstance(container, types.CellType):
        with contextlib.suppress(ValueError):
            return container.cell_contents
        return _ABSENT
    if isinstance(container, dict | DictConfig):
        with contextlib.suppress(Exception):  # OmegaConf resolves interpolations here.
            return container.get(key, _ABSENT)
        return _ABSENT
    return (vars(container) if isinstance(container, type) else get_attributes(container)).get(
        key, _ABSENT
    )


def _find_container(value: Any, kind: str, step: str) -> Any:
    """Return the object that stores the lookup `step`, or None if the lookup may run code."""
    if isinstance(value, DictConfig) or (type(value) is dict and kind == "["):
        return value if kind == "[" or _look_up(value, step) is not _ABSENT else None
    if kind == "[" or value is _ABSENT or inspect.isroutine(value) or isinstance(value, dict):
        return None
    if not isinstance(value, type):
        return value if is_settings(value) and step in get_attributes(value) else None
    owner = next((cls for cls in value.__mro__ if step in vars(cls)), None)
    if owner is None or not is_user_code(owner) or isinstance(value, enum.EnumMeta):
        return None
    return None if hasattr(type(vars(owner)[step]), "__get__") else owner


def _digest_class(cls: type, digester: Digester) -> Pieces:
    """Hash a class. Of a library's class, only the methods that the user has replaced count."""
    bases = [digester.digest(base) for base in cls.__bases__ if base is not object]
    if is_user_code(cls):
        members = dict(_find_members(cls))
    elif issubclass(cls, CallbackNotifier):  # Tools patch `Experiment` to observe a run.
        return {}
    else:
        members = {name: member for name, member in vars(cls).items() if _is_patched(member)}
        if not members:
            return {}
    return digester.join(Digest.combine(*bases), {f".{name}": v for name, v in members.items()})


def _find_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the members of a user's class that the user wrote, as opposed to generated ones."""
    # A `ClassVar` is in `__dataclass_fields__` too, but is no setting.
    is_dataclass = "__dataclass_fields__" in vars(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)} if is_dataclass else {}
    file = find_class_file(cls)
    # TorchRL's `EnvBase.__new__` sets attributes on the class, once it has an instance.
    makers = (base.__new__ for base in cls.__mro__ if not is_user_code(base))
    codes = filter(None, (getattr(maker, "__code__", None) for maker in makers))
    set_by_library = {name for code in codes for name in find_stored_attributes(code)}
    for name, member in vars(cls).items():
        if name in _PYG_BACKUPS or is_generated_by_pyg(member):
            continue
        is_special = name.startswith("_") and name.endswith("_")
        is_slot = inspect.ismemberdescriptor(member) or inspect.isgetsetdescriptor(member)
        if is_special or name in _GENERATED_MEMBERS or name in set_by_library or is_slot:
            if _is_patched(member):
                yield name, member
        # A config's values are compared as settings instead, which ignores runtime-only fields.
        elif name in fields and issubclass(cls, Config):
            continue
        elif not is_volatile(file, f"{cls.__name__}.{name}"):
            yield name, member.value if isinstance(member, enum.Enum) else member
    if isinstance(cls, enum.EnumMeta):
        yield from ((name, member.value) for name, member in cls.__members__.items())  # type: ignore[var-annotated]
    for name, field in fields.items():
        if callable(field.default_factory) and not issubclass(cls, Config):
            yield name, field.default_factory


def _is_patched(member: Any) -> bool:
    """Return whether a member is, or wraps, a function of the user's."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    while isinstance(member, types.FunctionType) and not is_written_by_user(member):
        member = vars(member).get("__wrapped__")
    return is_written_by_user(member)


def _import_user_module(name: str, package: str | None = None) -> types.ModuleType | None:
    """Import and return a user's module, so that it counts whether or not its importer has run.

    A name that ends in a colon gives the top-level package, as `import a.b` does. Return None for a
    library, or if the import fails.
    """
    # An import that fails here is one that the code guards, or never reaches.
    with contextlib.suppress(Exception, SystemExit):
        full = importlib.util.resolve_name(name.removesuffix(":"), package)
        top = full.partition(".")[0]
        if top in sys.modules:
            files = [source_file(sys.modules[top]), *getattr(sys.modules[top], "__path__", ())]
        elif spec := importlib.util.find_spec(top):
            files = [spec.origin if spec.has_location else None]
            files += spec.submodule_search_locations or ()
        if any(is_user_file(file) for file in files if file) or is_user_code(sys.modules.get(full)):
            with local_seed():
                module = importlib.import_module(full)
            return sys.modules[top] if name.endswith(":") else module
    return None
