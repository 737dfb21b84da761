"""What a process does first: check the platform, and import the large libraries quickly."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_SILENCE_VARIABLE = "BENCHMARL_ANY_PLATFORM"
# Importing TorchRL loads these whenever they are installed, for features that a run does not use.
_OPTIONAL_IN_TORCHRL = ("mujoco", "ray")


def warn_if_unsupported() -> None:
    """Print a one-line warning on any platform other than Linux on x86-64."""
    system, machine = platform.system(), platform.machine()
    is_supported = sys.platform == "linux" and (system, machine) == ("Linux", "x86_64")
    if not is_supported and not os.environ.get(_SILENCE_VARIABLE):
        print(
            f"benchmarl supports Linux on x86-64, also in WSL 2. On {system} ({sys.platform}, "
            f"{machine}) it is untested, and parts may fail. "
            f"{_SILENCE_VARIABLE}=1 hides this line.",
            file=sys.stderr,
        )
        os.environ[_SILENCE_VARIABLE] = "1"  # Workers need not repeat it.


def preload(module: str) -> None:
    """Import one of our modules, and with it torch and TorchRL, as quickly as possible.

    This is for the `benchmarl` command's processes, because it affects the garbage collector.
    """
    if module not in sys.modules:
        with pause_garbage_collection(), defer_imports(_OPTIONAL_IN_TORCHRL):
            importlib.import_module(module)


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Collect no garbage in the block, and exempt all objects that then exist from collection.

    torch and TorchRL create so many objects that scanning them would cost seconds, both during the
    import and at exit.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


@contextlib.contextmanager
def defer_imports(packages: Iterable[str]) -> Iterator[None]:
    """Keep the block from loading these packages, unless it uses something in them.

    `import package` gives a stand-in that loads the package when an attribute is first read, and
    `find_spec("package.module")` searches the package's folder.
    """
    find_spec = importlib.util.find_spec
    specs = {name: find_spec(name) for name in packages if name not in sys.modules}
    stand_ins = {name: _DeferredPackage(spec) for name, spec in specs.items() if spec}

    def find_spec_without_loading(name: str, package: str | None = None) -> ModuleSpec | None:
        parent = sys.modules.get(name.rpartition(".")[0])
        if isinstance(parent, _DeferredPackage) and parent.__spec__:
            return PathFinder.find_spec(name, parent.__spec__.submodule_search_locations or [])
        return find_spec(name, package)

    sys.modules.update(stand_ins)
    importlib.util.find_spec = find_spec_without_loading
    try:
        yield
    finally:
        importlib.util.find_spec = find_spec
        for stand_in in stand_ins.values():
            _withdraw(stand_in)


class _DeferredPackage(ModuleType):
    """Stands in for a package that has not been loaded yet."""

    def __init__(self, spec: ModuleSpec):
        super().__init__(spec.name)
        self.__spec__, self.__file__ = spec, spec.origin

    def __getattr__(self, name: str) -> Any:
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), name)


def _withdraw(stand_in: _DeferredPackage) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]
