"""Decide which objects count as state, and which classes and functions a checkpoint may name.

A checkpoint is untrusted input. The allowlists here ensure that restoring one can create only
objects that compute, and never one that opens a file or starts a process.
"""

from __future__ import annotations

import argparse
import array
import collections
import enum
import inspect
import io
import itertools
import os
import queue
import random
import sys
import types
from collections.abc import Collection
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torchrl.data import TensorSpec

from benchmarl.provenance import cached_by_class, is_shipped, is_user_code
from benchmarl.python_state.bytecode import find_inherited_names
from benchmarl.torch_internals import VariableFunctions

SEQUENCE_ITERATORS = type(iter([0])), type(iter((0,))), type(iter(range(1)))
# Objects from these packages are handles to the outside world (files, locks, loggers, windows).
# They are not state of a run, and are neither saved nor inspected.
_RESOURCE_PACKAGES = (
    *("_csv", "_io", "_thread", "_weakref", "_weakrefset", "asyncio", "concurrent", "contextvars"),
    *("contextlib", "csv", "io", "logging", "mmap", "multiprocessing", "os", "re", "socket"),
    *("sqlite3", "subprocess", "tempfile", "threading", "typing", "unittest", "weakref"),
    *("_pytest", "IPython", "cProfile", "comet_ml", "cv2", "filelock", "h5py", "imageio"),
    *("loguru", "matplotlib", "mlflow", "mpl_toolkits", "neptune", "optuna", "plotly", "psutil"),
    *("pygame", "pyglet", "ray", "requests", "rich", "tensorboard", "tensorboardX", "tqdm"),
    *("torch.profiler", "torch.utils.hooks", "torch.utils.tensorboard", "torchrl.record.loggers"),
    *("vmas.simulator.rendering", "wandb"),
)
# The classes that these modules export have no side effects, so a checkpoint may create instances.
_HARMLESS_EXPORTS = (
    *(torch.nn.modules, torch.optim, torch.optim.lr_scheduler),
    *(torch.distributions, torch.distributions.transforms),
)
# Individual harmless classes, by package, for packages that also export classes with side effects.
_HARMLESS_NAMES = {
    "tensordict": {
        *("TensorDictModule", "TensorDictSequential", "NormalParamExtractor", "biased_softplus"),
        *("ProbabilisticTensorDictModule", "ProbabilisticTensorDictSequential"),
    },
    "torch": {"GradScaler", "AveragedModel"},
    "torchrl": {
        *("Binary", "Bounded", "BoundedContinuous", "BoundedDiscrete", "Categorical", "Composite"),
        *("MultiCategorical", "OneHot", "Unbounded", "UnboundedContinuous", "UnboundedDiscrete"),
        *("BinaryBox", "BoxList", "CategoricalBox", "ContinuousBox", "MLP", "ProbabilisticActor"),
        *("SafeProbabilisticModule", "QValueModule", "EGreedyModule", "AdditiveGaussianModule"),
        *("TanhNormal", "IndependentNormal", "TanhDelta", "Delta", "MaskedCategorical"),
    },
    "vmas": {"Box", "Line", "Sphere", "JointConstraint", "VelocityController"},
}
_HARMLESS_CLASSES = {
    *(bool, int, float, complex, str, bytes, bytearray, tuple, list, dict, set, frozenset, object),
    *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
    *(collections.ChainMap, collections.UserDict, collections.UserList, itertools.count),
    *SEQUENCE_ITERATORS,
    *(Synchronized, array.array, queue.Queue, queue.LifoQueue),
    *(argparse.Namespace, types.SimpleNamespace, types.CellType, types.FunctionType),
    *(np.ndarray, np.random.Generator, np.random.RandomState, random.Random),
    *(torch.Generator, torch.Tensor, torch.nn.Parameter, TensorDict),
}
_WITH_HARMLESS_METHODS = (
    *(list, dict, set, collections.deque),
    *(random.Random, np.random.Generator, np.random.RandomState),
)
_MATH_MODULES = ("math", "torch._C._nn", "torch.nn.functional", "torch.nn.init")


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    """Return whether `module` is one of `packages`, or a submodule of one."""
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


@cached_by_class
def is_resource(cls: type) -> bool:
    """Return whether instances of `cls` are files, locks, loggers, figures or similar handles."""
    if issubclass(cls, torch.nn.Module | enum.Enum | Synchronized):
        return False
    bases = [base for base in cls.__mro__ if not is_user_code(base)]
    # Deriving from `typing.Generic` or an abstract class of `contextlib` or `os` makes no resource.
    mixins = () if bases[0] is cls else ("typing", "contextlib", "os")
    return issubclass(cls, io.IOBase | np.memmap) or any(
        _is_within(base.__module__, _RESOURCE_PACKAGES) and base.__module__ not in mixins
        for base in (bases[:1] if bases[0] is cls else bases)
    )


def is_process_wide(value: Any) -> bool:
    """Return whether `value` belongs to the interpreter rather than to a run.

    The global random generators count too, because `RandomStream` saves their state.
    """
    shared = (sys.path, sys.modules, sys.argv, os.environ, torch.default_generator)
    generators = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
    is_namespace = type(value) is dict and ("__builtins__" in value or "__spec__" in value)
    return is_namespace or any(
        value is each for each in (*shared, *generators, *torch.cuda.default_generators)
    )


def is_library_global(name: str, value: Any) -> bool:
    """Return whether the global `name` was bound by `from some_library import name`."""
    return any(
        issubclass(type(module), types.ModuleType)  # cffi's libraries only claim to be modules.
        and object.__getattribute__(module, "__dict__").get(name) is value
        and not is_user_code(module)
        for module in list(sys.modules.values())
    )


def get_library_name(code: Any) -> tuple[str, str]:
    """Return the module and the name under which a checkpoint refers to a library's code."""
    module = "numpy" if isinstance(code, np.ufunc) else getattr(code, "__module__", None)
    return str(module), code.__qualname__ if isinstance(code, type) else get_name(code)


def get_name(code: Any) -> str:
    """Return the `__name__` of a function or a class, or an empty string if it has none."""
    return str(getattr(code, "__name__", ""))


def is_harmless_method(owner: Any, name: str) -> bool:
    """Return whether a checkpoint may hold the bound method `name` of a library's object."""
    if isinstance(owner, TensorSpec):  # Every spec stores this bound method as an attribute.
        return name == "_encode_eager"
    is_method = inspect.isroutine(getattr(type(owner), name, None))
    return type(owner) in _WITH_HARMLESS_METHODS and is_method and not name.startswith("_")


def is_user_function(value: Any) -> bool:
    """Return whether `value` is a function or a method that the user wrote."""
    return isinstance(value, types.FunctionType | types.MethodType) and is_user_code(value)


def can_be_partial(function: Any) -> bool:
    """Return whether a checkpoint may bind arguments to `function` with `functools.partial`."""
    is_math = (
        not isinstance(function, type) and find_harmless(*get_library_name(function)) is function
    )
    return is_math or is_user_function(function)


def check_attribute(owner: Any, name: str, value: Any, used_names: Collection[str]) -> None:
    """Check that assigning an attribute cannot make a library call code of a checkpoint's choice.

    Args:
        owner: The object or class that would get the attribute.
        name: The attribute's name.
        value: The value that the checkpoint wants to assign.
        used_names: The attribute names that appear in the user's code.

    Raises:
        ValueError: If the assignment is not allowed.
    """
    cls = owner if isinstance(owner, type) else type(owner)
    if callable(value) and inspect.isroutine(inspect.getattr_static(cls, name, None)):
        is_spec_method = isinstance(owner, TensorSpec) and getattr(value, "__self__", 0) is owner
        if not (is_spec_method or (name in used_names and is_user_function(value))):
            raise ValueError("the attribute would shadow a method")
    # A TensorDictModule calls the method of its `module` that `method` names.
    if isinstance(owner, TensorDictModuleBase) and name in find_inherited_names(cls):
        is_call = name == "method" and value is not None
        if is_call or (name == "module" and not callable(value)):
            raise ValueError("the attribute would choose what a TensorDictModule calls")
    if isinstance(value, os.PathLike) and not is_user_code(cls) and name not in used_names:
        raise ValueError("a path may not be assigned to a library's object")


def find_harmless(module: str, name: str) -> Any:
    """Return the class or function `module.name`, or None if a checkpoint may not use it.

    Only modules that are already imported are searched.
    """
    for cls in _HARMLESS_CLASSES:
        if get_library_name(cls) == (module, name):
            return cls
    found: Any = sys.modules.get(module)
    for word in name.split("."):
        found = getattr(found, "__dict__", {}).get(word)  # `getattr` could trigger a lazy import.
    if found is None or is_user_code(found) or get_library_name(found) != (module, name):
        return None
    if isinstance(found, type):
        is_our_module = is_shipped(found) and issubclass(found, torch.nn.Module)
        is_listed = name in _HARMLESS_NAMES.get(module.partition(".")[0], ()) or any(
            vars(exporter).get(name) is found and _is_within(module, (exporter.__name__,))
            for exporter in _HARMLESS_EXPORTS
        )
        is_value = issubclass(found, enum.Enum | np.generic | np.random.BitGenerator)
        is_named_result = module == "torch.return_types"
        return found if is_our_module or is_listed or is_value or is_named_result else None
    is_operator = found is getattr(VariableFunctions, name, None) and name != "from_file"
    is_math = module in _MATH_MODULES or isinstance(found, np.ufunc)
    return found if is_operator or is_math else None
