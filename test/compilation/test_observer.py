"""Whatever a user's code reads, calls or writes is guarded, known to be pure, or stopped."""

import argparse
import collections
import contextlib
import contextvars
import copy
import copyreg
import ctypes
import dataclasses
import datetime
import enum
import functools
import gc
import importlib
import itertools
import linecache
import logging
import math
import mmap
import multiprocessing
import os
import random
import re
import secrets
import signal
import sys
import threading
import time
import types
import uuid
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from tensordict import TensorDict
from torch import nn

from benchmarl.compilation.ir.graph import GraphBreak, GuardFailure, PythonStateChange
from benchmarl.compilation.trace.fixed_point import trace_to_fixed_point
from benchmarl.compilation.trace.observer import Observer, dry_run
from benchmarl.compilation.trace.python_guards import Guards
from benchmarl.compilation.trace.tracer import trace
from benchmarl.torch_internals import FastDispatchMode
from support.compiling import (
    find_source_line,
)

X = torch.ones(2)
LEVEL = 0.0
LOG = logging.getLogger("observed")


def trace_guards(function):
    """Trace `function(x)`, and return the guards."""

    def once(observer):
        results = []

        def flat(_, inputs):
            results.append(observer.run(function, *inputs))
            return results

        return trace(flat, [X], {}), results

    return trace_to_fixed_point(lambda: Observer([function]), once)[1]


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Provide the module `project.settings`."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "__init__.py").touch()
    (tmp_path / "project" / "settings.py").write_text("BONUS = 0.0\n")
    (tmp_path / "project" / "rules.py").write_text(
        "def bonus():\n    from .settings import BONUS\n    return BONUS\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("project.settings")
    for name in ("project", "project.settings", "project.rules"):
        sys.modules.pop(name, None)


def by_local_import(x):
    from project.settings import BONUS

    return x + BONUS


def by_dotted_import(x):
    import project.settings

    return x + project.settings.BONUS


def by_relative_import(x):
    from project.rules import bonus

    return x + bonus()


def list_routes(holder):
    return {
        "a local import": by_local_import,
        "a dotted import": by_dotted_import,
        "a relative import": by_relative_import,
        "import_module": lambda x: x + importlib.import_module("project.settings").BONUS,
        "an attribute": lambda x: x + holder.module.BONUS,
        "getattr": lambda x: x + getattr(holder.module, "bonus".upper()),
        "vars": lambda x: x + vars(holder.module)["bonus".upper()],
        "__dict__": lambda x: x + holder.module.__dict__["bonus".upper()],
        "a default": lambda x, modules=(holder and [holder.module]): x + modules[0].BONUS,
    }


@pytest.mark.parametrize("way", list_routes(None))
def test_a_modules_attribute_is_guarded_however_it_is_reached(way, settings):
    function = list_routes(types.SimpleNamespace(module=settings))[way]
    guards = trace_guards(function)
    assert guards.hold([function])
    settings.BONUS = 1.0
    assert not guards.hold([function])


class Color(enum.Enum):
    RED = 1


class Slotted:
    __slots__ = ("__hidden", "level")


@dataclasses.dataclass
class Settings:
    level: float = 0.0

    @property
    def doubled(self):
        return 2 * self.level


class WithCache(nn.Module):
    def __init__(self):
        super().__init__()
        self._cache = 0.0

    def forward(self, x):
        return x + self._cache


def list_changes(monkeypatch):
    """Return, by name, a function of a tensor and a change to something that it reads."""
    slotted, eager, module = Slotted(), Settings(), WithCache()
    slotted.level = 0.0
    array, queue, counts = np.zeros(1), collections.deque([0.0]), collections.Counter()
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    shared, bounded = functools.cache(Settings), functools.lru_cache(2)(Settings)
    shared(), bounded(), optimizer.step()
    args, config = argparse.Namespace(level=0.0), OmegaConf.create({"reward": {"scale": 0.0}})
    level = Color.RED.level = 0.0

    def raise_level():
        nonlocal level
        level = 1.0

    def setting(owner, name):
        return lambda: monkeypatch.setattr(owner, name, 1.0, raising=False)

    def set_variable():
        monkeypatch.setenv("OBSERVED", "1")

    def logs(x):
        LOG.debug("a step")
        return x

    @torch.no_grad()
    def decorated(x):
        return x + eager.level

    return {
        "os.environ": (lambda x: x + float(os.environ.get("OBSERVED", 0)), set_variable),
        "os.getenv": (lambda x: x + len(os.getenv("OBSERVED", "")), set_variable),
        "a global": (lambda x: x + LEVEL, setting(sys.modules[__name__], "LEVEL")),
        "a closure": (lambda x: x + level, raise_level),
        "a slot": (lambda x: x + slotted.level, setting(slotted, "level")),
        "a property": (lambda x: x + eager.doubled, setting(eager, "level")),
        "a new attribute": (lambda x: x + hasattr(eager, "late"), setting(eager, "late")),
        "a class": (lambda x: x + Settings.level, setting(Settings, "level")),
        "a decorated function": (decorated, setting(eager, "level")),
        "an attribute named _cache": (module, setting(module, "_cache")),
        "an array": (lambda x: x + array[0], lambda: array.fill(1)),
        "a deque": (lambda x: x + queue[-1], lambda: queue.append(1.0)),
        "a Counter": (lambda x: x + counts["a"], lambda: counts.update("a")),
        "a cached object": (lambda x: x + shared().level, setting(shared(), "level")),
        "one in a bounded cache": (lambda x: x + bounded().level, setting(bounded(), "level")),
        "a learning rate": (lambda x: x * optimizer.param_groups[0]["lr"], scheduler.step),
        "a scheduler": (lambda x: x * scheduler.get_last_lr()[0], scheduler.step),
        "vars of arguments": (lambda x: x + sum(vars(args).values()), setting(args, "level")),
        "a computed name": (lambda x: x + getattr(args, "LEVEL".lower()), setting(args, "level")),
        "a copy": (lambda x: x + len(repr(copy.copy(args))), setting(args, "level")),
        "a format field": (lambda x: x + float(f"{args.level}"), setting(args, "level")),
        "an enum's member": (lambda x: x + Color.RED.level, setting(Color.RED, "level")),
        "a Hydra config": (
            lambda x: x + config.reward.scale,
            lambda: config.reward.update(scale=1),
        ),
        "a library's attribute": (lambda x: x + math.pi, setting(math, "pi")),
        "a logger's level": (logs, lambda: LOG.setLevel(logging.DEBUG)),
    }


@pytest.mark.parametrize("case", list_changes(None))
def test_a_value_that_is_read_is_guarded(case, monkeypatch):
    LOG.setLevel(logging.INFO)
    function, change = list_changes(monkeypatch)[case]
    guards = trace_guards(function)
    assert guards.hold([function])
    change()
    assert not guards.hold([function])


def test_a_value_that_is_not_read_is_not_guarded():
    settings = Settings()
    settings.history, settings.file = [], sys.stdout

    def function(x):
        return x + getattr(settings, "level", 0.0)

    guards = trace_guards(function)
    settings.history.append(1)
    settings.steps, settings.level = 1, float("0")
    assert guards.hold([function])


def test_a_list_that_replaces_an_equal_one_is_guarded_from_then_on():
    holder = types.SimpleNamespace(levels=[0.0])

    def function(x):
        return x + holder.levels[0]

    guards = trace_guards(function)
    holder.levels = [0.0]
    assert guards.hold([function])
    holder.levels[0] = 1.0
    assert not guards.hold([function])


def test_a_patch_of_a_library_is_seen(monkeypatch):
    guards = trace_guards(nn.GELU())
    assert guards.libraries_are_unpatched()
    monkeypatch.setattr(nn.functional, "gelu", nn.functional.silu)
    assert not guards.libraries_are_unpatched()


SHARED, VARIABLE, LOCAL = (
    multiprocessing.RawValue("d"),
    contextvars.ContextVar("_"),
    threading.local(),
)
LIBC, CLOCK, TICKS = ctypes.CDLL(None), functools.partial(time.time), itertools.count()
TORCH_GENERATOR, PYTHON_GENERATOR = torch.Generator(), random.Random(0)
LOCAL.level = 0.0
# Each is one line, which the graph break names.
IMPURE = [
    lambda: time.time(),
    lambda: time.perf_counter(),
    lambda: datetime.datetime.now().second,
    lambda: CLOCK(),
    lambda: next(iter(time.time, 0)),
    lambda: Path("level").exists(),
    lambda: Path("log").write_text("a step"),
    lambda: open("log", "w").close(),
    lambda: np.savetxt("log", np.ones(1)),
    lambda: np.ones(1).tofile("log"),
    lambda: torch.save(X, "log"),
    lambda: os.mkdir("log"),
    lambda: print("a step"),
    lambda: list(map(print, ["a step"])),
    lambda: sys.stdout.write("a step"),
    lambda: LOG.error("a step"),
    lambda: warnings.warn("a step", stacklevel=1),
    lambda: os.environ.update(OBSERVED="1"),
    lambda: os.urandom(1)[0],
    lambda: secrets.randbits(1),
    lambda: uuid.uuid4(),
    lambda: random.random(),
    lambda: random.SystemRandom().random(),
    lambda: PYTHON_GENERATOR.random(),
    lambda: np.random.rand(),
    lambda: np.random.default_rng().random(),
    lambda: np.random.RandomState().rand(),
    lambda: torch.seed(),
    lambda: torch.manual_seed(0),
    lambda: torch.Generator().seed(),
    lambda: TORCH_GENERATOR.seed(),
    lambda: LIBC.rand(),
    lambda: SHARED.value,
    lambda: VARIABLE.get(0),
    lambda: LOCAL.level,
    lambda: next(TICKS),
    lambda: globals()["LEVEL"],
    lambda: eval("LEVEL"),
    lambda: sys.modules[__name__].LEVEL,
]


def get_source(function):
    return linecache.getline(__file__, function.__code__.co_firstlineno)


@pytest.mark.parametrize("effect", IMPURE, ids=lambda effect: get_source(effect)[12:].strip(" ,\n"))
def test_what_cannot_be_guarded_is_stopped_before_it_happens(effect, capfd, caplog):
    with warnings.catch_warnings(record=True) as warned, pytest.raises(GraphBreak) as reason:
        trace_guards(lambda x: (effect(), x)[1])
    assert find_source_line(reason.value) == get_source(effect)
    assert not os.listdir()
    assert capfd.readouterr() == ("", "")
    assert not (warned or caplog.records or "OBSERVED" in os.environ)
    assert repr(TICKS) == "count(0)"


def test_code_that_swallows_the_stop_still_breaks_the_graph(capsys):
    def function(x):
        try:
            time.time()
        except BaseException:
            print("failed")
        return x

    with pytest.raises(GraphBreak, match="reads the clock"):
        trace_guards(function)
    assert not capsys.readouterr().out


@contextlib.contextmanager
def nothing():
    yield


def test_ordinary_pure_code_does_not_break_the_graph(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, mmap.mmap, time.time)  # As a library may.
    pair = collections.namedtuple("pair", "a b")

    def function(x):
        if LEVEL > 0:
            print(time.time())
        x = torch.tensor(x) * np.pi * ("random" != "time") + sys.float_info.epsilon  # It warns.
        with nothing(), torch.no_grad():
            parts = [x * math.sqrt(i) for i, _ in enumerate(itertools.product("ab", "cd"))]
        settings = copy.deepcopy(dataclasses.replace(Settings(), level=np.linalg.norm([3, 4])))
        settings.level += pair(Color.RED.value, re.match(r"\d", f"{1:.1f}")).a
        total = functools.reduce(torch.add, sorted(parts, key=len))
        return (
            torch.distributions.Normal(total, 1).sample() + settings.doubled + len(str(Path("a")))
        )

    assert trace_guards(function).hold([function])


def test_a_dry_run_leaves_no_trace(monkeypatch):
    slotted, eager, count = Slotted(), Settings(), 0
    containers = [collections.deque([1, 2]), collections.OrderedDict(a=1, b=2), {1}, bytearray(1)]
    containers += [collections.defaultdict(list), np.zeros(1), torch.zeros(1), [[]]]

    def change():
        global LEVEL, NEW
        nonlocal count
        LEVEL = NEW = count = slotted.level = eager.level = eager.new = Settings.level = 1
        queue, ordered, numbers, octets, lists, array, tensor, nested = containers
        queue.popleft(), ordered.move_to_end("a"), numbers.add(2), octets.append(1)
        lists["a"].append(1), array.fill(1), tensor.add_(1), nested[0].append(1)

    def picture():
        values = containers, vars(eager), Settings.level, LEVEL, count
        return repr((*values, "NEW" in globals(), hasattr(slotted, "level")))

    before = picture()
    with dry_run([change]) as observer:
        observer.run(change)
        assert observer.has_changed()
    assert picture() == before


def test_a_cache_that_the_first_call_fills_is_kept():
    cache = {}

    def function(x):
        if "scale" not in cache:
            cache["scale"] = torch.full((2,), 3.0)
        return x * cache["scale"]

    assert trace_guards(function).hold([function])
    assert cache["scale"].tolist() == [3, 3]


def test_a_cached_function_may_read_a_file():
    Path("level").write_text("2")
    level = functools.cache(lambda: float(Path("level").read_text()))

    def function(x):
        return x + level()

    assert trace_guards(function).hold([function])


def test_a_first_call_that_draws_more_is_left_to_the_eager_code():
    cache = {}
    with pytest.raises(GuardFailure):
        trace_guards(lambda x: x * (cache["a"] if cache else cache.setdefault("a", torch.rand(()))))
    assert not cache


def test_a_built_in_gradient_hook_breaks_the_graph():
    weight, gradients = nn.Parameter(torch.ones(2)), []
    weight.register_hook(gradients.append)
    with pytest.raises(GraphBreak, match="has a hook"):
        trace_guards(lambda x: torch.autograd.grad((x * weight).sum(), weight)[0])
    assert not gradients


def test_a_first_call_that_differs_is_left_to_the_eager_code():
    state = types.SimpleNamespace(is_first=True)

    def function(x):
        bonus, state.is_first = 10 * state.is_first, False
        return x + bonus

    with pytest.raises(GuardFailure):
        trace_guards(function)
    assert function(X).tolist() == [11, 11]
    assert trace_guards(function).hold([function])


def test_a_draw_from_a_generator_that_no_line_names_is_noticed():
    holder = Settings()
    holder.source_0 = np.random.default_rng(0)
    with pytest.raises(PythonStateChange):
        trace_guards(lambda x: x + getattr(holder, f"source_{0}").random())
    assert holder.source_0.random() == np.random.default_rng(0).random()


def test_signal_handlers_and_finalizers_are_no_part_of_a_call(capsys):
    class Garbage:
        def __del__(self):
            print("collected")

    def function(x):
        interrupt()
        return x + len([[] for _ in range(100_000)])

    # No root leads to it and C calls it, so the signal seems to come from outside.
    interrupt = functools.partial(signal.raise_signal, signal.SIGUSR1)
    earlier = signal.signal(signal.SIGUSR1, lambda *_: print("signal"))
    garbage = Garbage()
    garbage.cycle = garbage
    try:
        observer = Observer([])
        del garbage
        observer.run(function, X)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    gc.collect()
    assert sorted(capsys.readouterr().out.split()) == ["collected", "signal"]


def test_a_debugger_gets_its_hooks_back():
    def hook(*_):
        return None

    others = sys.gettrace(), sys.getprofile()
    sys.settrace(hook), sys.setprofile(hook)
    try:
        trace_guards(lambda x: x)
        assert sys.gettrace() is sys.getprofile() is hook
    finally:
        sys.settrace(others[0]), sys.setprofile(others[1])


def test_code_that_runs_inside_a_debuggers_hook_is_observed(capsys):
    errors = []

    def at_the_prompt(*_):
        try:
            trace_guards(lambda x: print("twice") or x)
        except GraphBreak as error:
            errors.append(str(error))

    other = sys.gettrace()
    sys.settrace(at_the_prompt)
    try:
        (lambda: None)()
    finally:
        sys.settrace(other)
    assert "print" in errors[0] and not capsys.readouterr().out


def test_a_users_dispatch_mode_around_the_trace_is_observed(capsys):
    class Announces(FastDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.cos.default:
                print("cos")
            return func(*args, **(kwargs or {}))

    with Announces(), pytest.raises(GraphBreak, match="print"):
        trace_guards(lambda x: x.cos())
    assert not capsys.readouterr().out


def test_guards_see_a_switch_between_tensors_that_they_know():
    a, b = torch.zeros(1), torch.zeros(1)
    for holder, key in (([a, a, b], 0), (TensorDict(x=a, y=b), "x")):
        guards = Guards(Observer([holder]))
        assert guards.hold([holder])
        holder[key] = b
        assert not guards.hold([holder])
