"""Stand-ins for an object that a tensor chooses from several candidates."""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import GraphBreak
from benchmarl.compilation.trace import purity
from benchmarl.compilation.trace.dispatch_recorder import DispatchRecorder, get_address
from benchmarl.compilation.trace.identity_tests import Watched
from benchmarl.compilation.trace.probes import MISSING
from benchmarl.compilation.trace.source_lines import locate_caller


class Choice(Watched):
    """One reference during a trace.

    Attributes:
        name: The attribute that holds the reference.
        index: The position of the chosen object among the candidates.
        objects: The stand-ins and the tensors that the traced code has got in place of real ones.
        is_misused: Whether the code has done something for which they cannot stand in.
    """

    def __init__(self, name: str, index: Tensor, recorder: DispatchRecorder):
        super().__init__(objects=[])
        self.name, self.index = name, index
        self._recorder = recorder
        self._classes: dict[tuple[int, ...], type] = {}
        self._write_counts: list[tuple[Tensor, int]] = []

    def make_stand_in(self, candidates: list[Any]) -> Any:
        """Return an object of the candidates' class, whose attributes are the chosen one's."""
        if (key := tuple(map(id, candidates))) not in self._classes:
            cls = type(candidates[0])
            members: dict[str, Any] = {
                name: property(functools.partial(self._read, candidates, name))
                for candidate in candidates
                for name in vars(candidate)
                if not hasattr(type(getattr(cls, name, None)), "__set__")
            }
            members |= {"__class__": cls, "__module__": __name__, "_choice_": (self, candidates)}
            metaclass: Any = type(cls)
            self._classes[key] = metaclass(cls.__name__, (StandIn, cls), members)
        self.objects.append(object.__new__(self._classes[key]))
        return self.objects[-1]

    def check_tensors(self, held: Collection[int]) -> None:
        """Check that it makes no difference that the code has read copies of the chosen tensors.

        Args:
            held: The addresses of the tensors that the objects hold after the step.
        """
        copies = (get_address(each) for each in self.objects if isinstance(each, Tensor))
        self.is_misused |= any(address in held for address in copies) or any(
            self._recorder.count_writes(tensor) != count for tensor, count in self._write_counts
        )

    def refuse(self) -> NoReturn:
        """Stop the trace. The flag stays set even if the traced code catches the exception."""
        self.is_misused = True
        raise GraphBreak(f"{locate_caller()} depends on which object {self.name} is")

    def _read(self, candidates: list[Any], name: str, _: StandIn) -> Any:
        values = [vars(candidate).get(name, MISSING) for candidate in candidates]
        first = values[0]
        if first is MISSING or len(set(map(type, values))) > 1:
            self.refuse()
        if all(value is first for value in values):
            return first
        if isinstance(first, bool | int | float | str) and len(set(map(repr, values))) == 1:
            return first
        if isinstance(first, Tensor) and len({(x.shape, x.dtype, x.device) for x in values}) == 1:
            return self._select(values)
        return self.make_stand_in(values) if is_plain_object(first) else self.refuse()

    def _select(self, tensors: list[Tensor]) -> Tensor:
        chosen = tensors[0]
        for position, tensor in enumerate(tensors[1:], start=1):
            chosen = torch.where((self.index == position).to(tensor.device), tensor, chosen)
        self._write_counts += [(x, self._recorder.count_writes(x)) for x in (*tensors, chosen)]
        self.objects.append(chosen)
        return chosen


class StandIn:
    """The first base of each stand-in's class. It refuses whatever needs a particular object."""

    _choice_: ClassVar[tuple[Choice, list[Any]]]

    def __init_subclass__(cls) -> None:
        """Keep the other base class from registering the stand-in's."""

    def _refuse_(self, *_: Any) -> NoReturn:
        self._choice_[0].refuse()

    __eq__ = __ne__ = __hash__ = __repr__ = __reduce_ex__ = _refuse_
    __setattr__ = __delattr__ = _refuse_

    def __del__(self) -> None:
        """Keep the other base class's finalizer from running."""


def get_choice(stand_in: StandIn) -> tuple[Choice, list[Any]]:
    """Return the stand-in's choice and its candidates. A method could hide one of theirs."""
    return stand_in._choice_


def is_plain_object(value: Any) -> bool:
    """Return whether all of the value's state is in its `__dict__`."""
    cls = type(value)
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    is_special = has_slots or isinstance(value, enum.Enum | Tensor | torch.nn.Module)
    is_in_python = next(filter(purity.is_built_in, cls.__mro__)) is object
    return is_in_python and hasattr(value, "__dict__") and not is_special
