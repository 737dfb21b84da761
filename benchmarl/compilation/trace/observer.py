"""Running code under the interpreter's hooks, to see everything that it reads, calls and writes.

The profiling hook (`sys.setprofile`) sees every call, including those of built-in functions. The
tracing hook (`sys.settrace`) sees each line of the user's code. Both run beforehand, so a side
effect is stopped before it happens.
"""

from __future__ import annotations

import contextlib
import cProfile
import enum
import functools
import gc
import inspect
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn, TypeVar

import torch

from benchmarl.compilation.ir.graph import SideEffect
from benchmarl.compilation.trace import purity
from benchmarl.compilation.trace.bytecode import LineNames, find_names_by_line, list_names
from benchmarl.compilation.trace.purity import Origin
from benchmarl.compilation.trace.saved_values import Tier, ValueComparer
from benchmarl.compilation.trace.snapshot import Snapshot
from benchmarl.provenance import is_core_library_file, is_user_file
from benchmarl.torch_internals import GLOBAL_MODULE_HOOKS

Result = TypeVar("Result")

# The search for the line that changes a value compares all values at each line, so it is limited.
MAX_BLAMED_LINES = 2000
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")


class _StopObservedCode(BaseException):
    """Unwinds the observed code, and is not caught by its `except Exception`."""


class _Mode(enum.Enum):
    """How closely a running function is observed."""

    STRICT = enum.auto()  # The user's code: only what is known to be pure may run.
    CHECKED = enum.auto()  # This package, and libraries that the user calls: known effects stop.
    TRUSTED = enum.auto()  # Libraries that only this package has called.
    TRACER = enum.auto()  # The tracer's own work. The user's code under it is still observed.
    # Signal handlers, and work that happens only once, such as an import or filling an `lru_cache`.
    UNRELATED = enum.auto()


# The hooks read these for every call, and a global is several times as fast as an enum's member.
_STRICT, _CHECKED, _TRUSTED, _SHIPPED = _Mode.STRICT, _Mode.CHECKED, _Mode.TRUSTED, Origin.SHIPPED


class Observer:
    """Runs calls, and keeps a `Snapshot` of what they can reach. It takes a snapshot's arguments.

    Attributes:
        saw_user_code: Whether any code ran that belongs neither to this package nor to a core
            library.
        library_code: The code of each library function that ran, with its globals.
    """

    def __init__(
        self, roots: Iterable[Any], shallow: Collection[Any] = (), described: Collection[Any] = ()
    ):
        self.snapshot = Snapshot(roots, shallow, described)
        # Registering a hook for all modules changes what any traced code does.
        for hooks in GLOBAL_MODULE_HOOKS:
            self.snapshot.add(hooks)
        self.saw_user_code = False
        self._watcher: Callable[[FrameType], None] | None = None
        self.library_code: list[tuple[CodeType, dict[str, Any]]] = []
        self._origins: dict[int, tuple[Origin, CodeType]] = {}  # Keyed by a code object's id.
        self._named: dict[int, Origin] = {}  # The code whose names the snapshot follows.
        self._harmless_built_ins: dict[Hashable, type] = {}
        self._lines: dict[tuple[int, int], list[Hashable]] = {}
        self._modes: dict[FrameType | None, _Mode] = {}
        self._strict_depth = 0
        # A library's warning is shown once, as it is in an eager run.
        unrelated = [*_list_signal_handlers(), vars(warnings)["_showwarnmsg"].__code__]
        self._unrelated = self.snapshot.cached_code
        self._unrelated.update(map(id, unrelated))
        self._constructed: set[type] = set()
        self._imports: set[str] = set()
        self._effect: str | None = None
        self._before_line: Callable[[FrameType, str], None] | None = None

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`, or raise `SideEffect` with the line that was stopped.

        `function` must not belong to the compiler, whose own calls are not observed.
        """
        self._effect, self._modes, self._strict_depth = None, {}, 0
        try:
            # On a GPU, the backward pass would otherwise run in a thread that has no hooks.
            with torch.autograd.set_multithreading_enabled(False), _suspend_other_hooks():
                # Inside another hook, as at a debugger's prompt, a plain call would fire no hooks.
                result = sys.call_tracing(self._run_observed, (function, arguments))
        except (_StopObservedCode, Exception):
            if self._effect is None:
                raise
        if self._effect is not None:
            raise SideEffect(self._effect)
        self._watch_imports()
        return result

    def _run_observed(self, function: Callable[..., Result], arguments: Iterable[Any]) -> Result:
        sys.setprofile(self._on_event)
        try:
            return function(*arguments)
        finally:
            sys.setprofile(None)

    @contextlib.contextmanager
    def watch_calls(self, watcher: Callable[[FrameType], None] | None) -> Iterator[None]:
        """Inside the block, give `watcher` the frame of each observed function before it runs."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def has_changed(self) -> bool:
        """Return whether the calls so far changed a Python value or drew from a generator."""
        return any(self.snapshot.changes(ValueComparer()))

    def rewind(self) -> None:
        """Undo what the calls so far have changed."""
        self.snapshot.rewind()

    def find_changing_line(
        self, function: Callable[..., object], *arguments: Any, ignore_tensors: bool = False
    ) -> str | None:
        """Run `function`, and return the user's first line that changes a value, if any does."""
        last: str | None = None
        blamed: list[str] = []
        earlier: set[Hashable] = set()
        lines_left = MAX_BLAMED_LINES

        def before_line(frame: FrameType, event: str) -> None:
            nonlocal last, earlier, lines_left
            if blamed or (lines_left := lines_left - 1) < 0:
                return
            changes = set(self.snapshot.changes(ValueComparer(ignores_tensors=ignore_tensors)))
            if last is not None and changes - earlier:
                blamed.append(last)
            is_leaving = event == "return" and self._strict_depth == 1
            last, earlier = None if is_leaving else _locate(frame, event), changes

        self._before_line = before_line
        with contextlib.suppress(SideEffect):
            self.run(function, *arguments)
        return blamed[0] if blamed else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """Handle an event of the profiling hook, which fires about 100,000 times in a trace."""
        try:
            if event == "call":
                key, caller = id(frame.f_code), self._modes.get(frame.f_back, _TRUSTED)
                origin = self._named.get(key) if caller is _TRUSTED or caller is _CHECKED else None
                if origin is None or key in self._unrelated:
                    self._on_call(frame, caller)
                else:  # Most calls are these, between trusted functions that have run before.
                    self._trust(frame, origin)
                if self._watcher and self._modes[frame] not in (_Mode.TRACER, _Mode.UNRELATED):
                    self._watcher(frame)
            elif event == "return":
                self._strict_depth -= self._modes.pop(frame, None) is _STRICT
                # `importlib.import_module` gives a module that no name leads to.
                if type(argument) is ModuleType and self._modes.get(frame.f_back) is _STRICT:
                    self.snapshot.add(argument)
            elif event == "c_call":
                mode = self._modes.get(frame)
                if mode is _STRICT or mode is _CHECKED:
                    self._check_built_in(argument, frame, mode is _STRICT)
        except Exception as error:  # The observed code might swallow it, and go on unobserved.
            self._stop(f"cannot be observed ({error!r})", frame)

    def _check_built_in(self, function: Any, frame: FrameType, is_strict: bool) -> None:
        """Stop before a built-in function that has an effect, or in strict mode may have one."""
        owner = function.__self__
        cls = owner if issubclass(type(owner), type) else type(owner)
        key = function.__module__, id(cls), cls is owner, function.__name__, is_strict
        if key not in self._harmless_built_ins:
            find_effect = purity.find_possible_effect if is_strict else purity.find_known_effect
            self._stop_if(find_effect(function), frame)
            self._harmless_built_ins[key] = cls  # An id is unique only while its class lives.

    def _trust(self, frame: FrameType, origin: Origin) -> None:
        """Let a frame of this package or of a library run without observing its lines."""
        self._modes[frame] = _CHECKED if self._strict_depth or origin is _SHIPPED else _TRUSTED

    def _on_call(self, frame: FrameType, caller: _Mode) -> None:
        """Decide how closely to observe a new frame, from its origin and its caller's mode."""
        code = frame.f_code
        is_new = id(code) not in self._origins
        if is_new:
            self._origins[id(code)] = purity.origin_of_code(code, frame.f_globals), code
        origin = self._origins[id(code)][0]
        if caller is _Mode.UNRELATED or origin is Origin.IMPORT or id(code) in self._unrelated:
            self._modes[frame] = _Mode.UNRELATED
        elif origin is Origin.TRACER or (
            caller is _Mode.TRACER and not _is_user_frame(origin, frame)
        ):
            self._modes[frame] = _Mode.TRACER
        elif origin is Origin.USER or (origin is Origin.STDLIB and caller is _Mode.STRICT):
            self._enter_strict(frame, is_new and origin is Origin.USER)
        else:
            self._trust(frame, origin)
            if id(code) not in self._named:
                self._named[id(code)] = origin
                self._note_names(code, frame.f_globals, origin)
            if caller is _Mode.STRICT and origin is Origin.LIBRARY:
                self._enter_library(frame)

    def _note_names(self, code: CodeType, namespace: dict[str, Any], origin: Origin) -> None:
        """Have the snapshot follow the names in a function that is not observed line by line."""
        if origin is Origin.SHIPPED:
            self.snapshot.use_names(list_names(code), Tier.SHIPPED)
            self.snapshot.use_globals(namespace, namespace.keys() & code.co_names)
        elif origin is Origin.LIBRARY:
            self.snapshot.use_names(list_names(code), Tier.LIBRARY)
        if origin is not Origin.STDLIB:
            self.library_code.append((code, namespace))

    def _enter_strict(self, frame: FrameType, is_new: bool) -> None:
        """Start observing a frame line by line."""
        self._modes[frame] = _Mode.STRICT
        self.saw_user_code |= is_new and not is_core_library_file(_file_of(frame))
        self._strict_depth += 1
        frame.f_trace = self._on_line
        enable_frame_hooks()
        code = frame.f_code
        self.snapshot.use_names([code.co_name], Tier.LIBRARY)  # C code may have called it by name.
        # A library may hold the user's object under a name that is not followed.
        if is_new and "." in code.co_qualname.rpartition("<locals>.")[2]:
            owner = _get_first_argument(frame)
            if code.co_name in _CONSTRUCTORS:
                self._constructed.add(type(owner))
            elif type(owner) not in self._constructed and _is_method_of(type(owner), code):
                self.snapshot.add(owner)

    def _enter_library(self, frame: FrameType) -> None:
        """Check a library function that the user's code calls directly."""
        code = frame.f_code
        if purity.is_impure_library_code(code):
            self._stop_if(
                f"calls {code.co_name}(), which uses a file or a generator's state", frame
            )
        if "." in code.co_qualname and code.co_name not in _CONSTRUCTORS:
            self._stop_if(self.snapshot.enter(_get_first_argument(frame)), frame)

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        """Handle an event of the tracing hook, which only strict frames have."""
        if self._effect is not None:  # Python removes a hook that raises.
            sys.setprofile(self._on_event)
        try:
            self._watch_imports()
            if self._before_line is not None and event in ("line", "return"):
                self._before_line(frame, event)
            if event == "line":
                self._check_line(frame)
        except Exception as error:
            self._stop(f"cannot be observed ({error!r})", frame)
        return self._on_line

    def _check_line(self, frame: FrameType) -> None:
        """Stop before a line that can reach a value which cannot be guarded."""
        key = id(frame.f_code), frame.f_lineno
        if key not in self._lines:
            self._lines[key] = self._save_reachable(
                find_names_by_line(frame.f_code)[frame.f_lineno], frame
            )
        for label in self._lines[key]:
            self._stop_if(self.snapshot.unguardable.get(label), frame)

    def _save_reachable(self, names: LineNames, frame: FrameType) -> list[Hashable]:
        """Save what a line can reach, and return the labels under which it reaches those values."""
        namespace, snapshot = frame.f_globals, self.snapshot
        snapshot.use_globals(namespace, names.globals)
        built_in = (names.globals - namespace.keys()) & frame.f_builtins.keys()
        snapshot.use_globals(frame.f_builtins, built_in)
        for name in names.imports:
            self._imports |= _list_imported_modules(name, namespace.get("__package__") or "")
        self._watch_imports()
        snapshot.use_names(names.attributes | names.strings, Tier.USER)
        return [
            *names.attributes,
            *((id(namespace), name) for name in names.globals),
            *((id(frame.f_builtins), name) for name in built_in),
            *(label for dotted in names.dotted for label in _list_module_labels(dotted, frame)),
            *((frame.f_code, name) for name in names.variables),
        ]

    def _watch_imports(self) -> None:
        """Add the modules that observed lines import to the snapshot, once they are loaded."""
        for name in self._imports & sys.modules.keys() if self._imports else ():
            self._imports.remove(name)
            self.snapshot.add(sys.modules[name])

    def _stop_if(self, effect: str | None, frame: FrameType) -> None:
        if effect is not None:
            self._stop(effect, frame)

    def _stop(self, effect: str, frame: FrameType) -> NoReturn:
        self._effect = self._effect or f"{_locate(frame)} {effect}"
        raise _StopObservedCode


class _NullObserver(Observer):
    """Runs calls at full speed, without observing them."""

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return function(*arguments)


@contextlib.contextmanager
def dry_run(
    roots: Iterable[Any],
    shallow: Collection[Any] = (),
    described: Collection[Any] = (),
    *,
    is_known_pure: bool = False,
) -> Iterator[Observer]:
    """Yield an observer, and on exit undo what its calls did to Python values and tensors.

    The first three arguments are those of `Snapshot`. Observing is slow, so set `is_known_pure` to
    skip it for a call that only repeats a trace of trusted code.
    """
    observer = _NullObserver([]) if is_known_pure else Observer(roots, shallow, described)
    try:
        yield observer
    finally:
        observer.rewind()


@contextlib.contextmanager
def _suspend_other_hooks() -> Iterator[None]:
    """Pause a debugger, a profiler and the garbage collector, and resume them on exit."""
    tracer, profiler, was_gc_enabled = sys.gettrace(), sys.getprofile(), gc.isenabled()
    gc.disable()  # The finalizer of any old object would pass for a part of the call.
    sys.settrace(None)
    try:
        yield
    finally:
        sys.setprofile(None)
        sys.settrace(tracer)
        if isinstance(profiler, cProfile.Profile):
            profiler.enable()
        else:
            sys.setprofile(profiler)
        if was_gc_enabled:
            gc.enable()


def _list_signal_handlers() -> Iterator[CodeType]:
    """Yield the signal handlers' code, which Python may run as if the observed code called it."""
    for handler in map(signal.getsignal, signal.valid_signals()):
        while isinstance(handler, functools.partial):
            handler = handler.func
        if callable(handler) and not inspect.isroutine(handler):
            handler = type(handler).__call__
        if code := getattr(handler, "__code__", None):
            yield code


def enable_frame_hooks() -> None:
    """Make Python call each frame's `f_trace`, which it does only while there is a global hook."""
    sys.settrace(_ignore)


def _ignore(frame: FrameType, event: str, argument: Any) -> None:
    return None


def _is_user_frame(origin: Origin, frame: FrameType) -> bool:
    """Return whether the frame runs the user's own code, as opposed to a third-party library."""
    return origin is Origin.USER and is_user_file(_file_of(frame))


def _file_of(frame: FrameType) -> str:
    return purity.file_of_code(frame.f_code, frame.f_globals)


def _get_first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def _list_module_labels(dotted: tuple[str, ...], frame: FrameType) -> Iterator[Hashable]:
    """Yield the label of each module attribute along a name such as `np.random.rand`."""
    value = frame.f_locals.get(dotted[0], frame.f_globals.get(dotted[0]))
    for name in dotted[1:]:
        if issubclass(type(value), ModuleType):
            yield id(vars(value)), name
            value = vars(value).get(name)


def _is_method_of(cls: type, code: CodeType) -> bool:
    owner = code.co_qualname.rpartition(".")[0]
    return any(base.__qualname__ == owner for base in cls.__mro__)


def _list_imported_modules(name: str, package: str) -> set[str]:
    """Return the modules to which an absolute or relative import of `name` can give access."""
    parts, parents = name.split(".") if name else [], package.split(".") if package else []
    starts = [parents[:length] for length in range(len(parents) + 1)]
    return {
        ".".join([*start, *parts[:length]])
        for start in starts
        for length in range(bool(parts), len(parts) + 1)
    } - {""}


def _locate(frame: FrameType, event: str = "line") -> str:
    """Return the innermost observed line, preferring the user's code to any other."""
    start = frame.f_back if event == "return" and frame.f_back else frame
    locations = []
    for each, line in traceback.walk_stack(start):
        if each.f_code is Observer._run_observed.__code__:
            break
        origin = purity.origin_of_code(each.f_code, each.f_globals)
        rank = (origin is not Origin.USER) + (not _is_user_frame(origin, each))
        locations.append((rank + (origin not in (Origin.USER, Origin.SHIPPED)), each, line))
    _, best, line = min(
        locations, key=lambda location: location[0], default=(0, frame, frame.f_lineno)
    )
    return f"{Path(_file_of(best)).name}:{line}"
