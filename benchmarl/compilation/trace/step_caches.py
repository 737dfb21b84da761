"""Dicts of tensors that a reset empties, and that each step replaces before it reads them.

The step after a reset would have a signature of its own, and would run eagerly because it changes
that signature. But if a trace shows that a step never looks into the old dict, the dict can be
given the usual entries just before the compiled step, whatever their values.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor

from benchmarl.compilation.trace import purity
from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.observer import Observer
from benchmarl.compilation.trace.reset_attributes import (
    ExactValues,
    find_kept,
    guess_reset_attributes,
)


class StepCaches:
    """Finds such dicts during traces, and fills them before compiled steps.

    Args:
        get_saved: Returns the part of a checkpoint that keeps the usual entries of each dict.
    """

    def __init__(self, get_saved: Callable[[], dict[str, Any]]):
        self._get_saved = get_saved
        self._filled: list[tuple[dict[str, Any], str, dict]] = []

    @contextlib.contextmanager
    def watch(self, describe: Callable[[], ObjectGraph], observer: Observer) -> Iterator[None]:
        """Check the step that is traced inside the context. The caller rolls the objects back.

        Raises:
            TraceAgain: If the step uses one of the dicts, which then counts as ordinary state.
        """
        places = self._find(describe())
        if not places:
            yield
            return
        watched = []
        for (*_, name), attributes in places.items():
            attributes[name] = _WatchedDict(attributes[name])
            watched.append((name, attributes[name]))
        yield
        kept = {*map(id, describe().objects), *find_kept([x for _, x in watched], observer)}
        if used := [name for name, x in watched if x.is_used or id(x) in kept]:
            ExactValues(self._get_saved()).require("cache", used)
        usual = self._get_saved().setdefault("caches", {})
        for place, attributes in places.items():
            new = attributes.get(place[-1])
            # The first entries stay, since a restored run repeats traces in an order of its own.
            if _is_dict_of_tensors(new) and not usual.get(place):
                usual[place] = [(key, list(x.shape), x.dtype, x.is_cpu) for key, x in new.items()]

    def fill(self, describe: Callable[[], ObjectGraph]) -> None:
        """Give each dict that is empty its usual entries."""
        self._filled = []
        if usual := self._get_saved().get("caches"):
            objects = describe()
            device = next((x.device for x in objects.tensors if not x.is_cpu), None)
            for place, attributes in self._find(objects).items():
                if not attributes[name := place[-1]] and usual.get(place):
                    self._filled.append((attributes, name, attributes[name]))
                    attributes[name] = {
                        key: torch.zeros(shape, dtype=dtype, device="cpu" if is_cpu else device)
                        for key, shape, dtype, is_cpu in usual[place]
                    }

    def undo_fill(self) -> None:
        """Undo the last `fill`, because an eager step follows, which may take another path."""
        while self._filled:
            attributes, name, empty = self._filled.pop()
            attributes[name] = empty

    def _find(self, objects: ObjectGraph) -> dict[tuple[str, int, str], dict[str, Any]]:
        """Return the attributes of each dict's owner, by its class, its number and their name."""
        exact = ExactValues(self._get_saved())
        names = [
            name for name in guess_reset_attributes(objects.objects) if not exact.has("cache", name)
        ]
        return {
            (type(owner).__qualname__, number, name): vars(owner)
            for number, owner in enumerate(objects.objects)
            if objects.nodes[number][0] == "object"
            for name in vars(owner).keys() & names
            if _is_dict_of_tensors(vars(owner)[name])
        }


def _is_dict_of_tensors(value: Any) -> TypeGuard[dict[Any, Tensor]]:
    return type(value) is dict and all(
        _is_plain(key) and isinstance(item, Tensor) for key, item in value.items()
    )


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else type(key) in (bool, int, float, str)


class _WatchedDict(dict):
    """A dict that notes whether any code but the tracer's uses it."""

    is_used = False


def _watch_method(name: str) -> Callable[..., Any]:
    def method(self: _WatchedDict, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_code.co_filename
        self.is_used |= purity.origin_of_file(caller) is not purity.Origin.TRACER
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name, _member in vars(dict).items():
    if callable(_member) and _name not in ("__new__", "__init__", "__getattribute__", "fromkeys"):
        setattr(_WatchedDict, _name, _watch_method(_name))
