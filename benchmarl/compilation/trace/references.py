"""Describing a reference to one of several like objects as an index, so that one graph serves all.

A reset may choose a goal with `agent.goal = landmarks[i]`. Each choice would be another signature,
and so another trace. `ChoiceGraph` leaves the choice out of the signature, and the traced step gets
a stand-in for the goal. If the step does anything that could tell the choices apart in Python, the
attribute is described exactly again.
"""

from __future__ import annotations

import builtins
import contextlib
import enum
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.trace.dispatch_recorder import DispatchRecorder, get_address
from benchmarl.compilation.trace.identity_tests import (
    IdentityWatch,
    Watched,
    can_watch_identity_tests,
)
from benchmarl.compilation.trace.object_state import ObjectGraph, group_by_storage
from benchmarl.compilation.trace.observer import Observer
from benchmarl.compilation.trace.reset_attributes import (
    ExactValues,
    find_kept,
    guess_reset_attributes,
)
from benchmarl.compilation.trace.saved_values import Tier
from benchmarl.compilation.trace.stand_ins import Choice, StandIn, get_choice, is_plain_object

# With these, code could tell a stand-in from the real object without the stand-in's noticing.
_REVEALING_BUILT_INS, _REVEALING_NAMES = {"id", "type"}, {"is_", "is_not"}


def hide_choices(objects: ObjectGraph, exact: ExactValues) -> ObjectGraph:
    """Return a `ChoiceGraph` if a reset seems to choose anything, and otherwise `objects`.

    Args:
        objects: An exact description.
        exact: The attributes that have to be described exactly.
    """
    names = guess_reset_attributes(objects.roots)
    has_reference = can_omit = False
    for owner, (kind, _, _) in zip(objects.objects, objects.nodes, strict=True):
        for name in vars(owner).keys() & names if kind == "object" else ():
            value = vars(owner)[name]
            can_omit |= _can_omit(value, objects.roots) and not exact.has("value", name)
            if not exact.has("choice", name):
                has_reference |= len(_find_candidates(value, objects.roots, names)) > 1
    has_reference = has_reference and can_watch_identity_tests()
    if not (has_reference or can_omit):
        return objects
    return ChoiceGraph(objects, names, exact, indexes_references=has_reference)


class ChoiceGraph(ObjectGraph):
    """A description that is the same for every choice of a reset. It cannot be saved or loaded.

    It differs from an exact description only in the attributes that a reset assigns:

    - A number, string, enum or list of roots is left out, as long as no step names the attribute.
    - With `indexes_references`, a reference to a root is an index into the roots that are like it,
      in one more tensor. A tensor then gets a number of its own, even if another such attribute
      holds the same one, as after `agent.color = goal.color`.

    Attributes:
        plain: The exact description from which this one was made.
        choices: For each reference, its object's attributes, its name and its candidates.
    """

    def __init__(
        self,
        plain: ObjectGraph,
        names: Collection[str],
        exact: ExactValues,
        *,
        indexes_references: bool,
    ):
        self._indexes_references = indexes_references
        self.choices: dict[int, tuple[dict[str, Any], str, list[Any]]] = {}  # By tensor number.
        self.plain, self._names, self._exact = plain, names, exact
        self._separate: dict[int, str] = {}  # The names of those tensors, by their numbers.
        self._omitted: set[str] = set()
        self._attributes: Any = None  # Those of the object that is being described.
        super().__init__(plain.roots, plain.skipped, plain._is_opaque)
        # A step may write into any other tensor, so sharing memory with one does matter.
        shared = [g for g in group_by_storage(self.tensors) if not self._separate.keys() >= {*g}]
        aliases = [group for group in shared if not self._separate.keys().isdisjoint(group)]
        self.nodes.append(("list", "shared tensors", aliases))

    def advance(self, tensors: Sequence[Tensor]) -> None:
        # Which tensors are shared is part of this description, so `refresh` has to see what moved.
        self.rebind(tensors)

    def check_reads(self, observer: Observer) -> None:
        """Raise `TraceAgain` if the observed code may have read what this description hides."""
        reads = observer.snapshot.reads
        if names := self._omitted if reads.is_reflective else self._omitted & reads.tiers.keys():
            self._exact.require("value", names)
        built_ins = reads.globals.get(id(vars(builtins)), ({}, set()))[1]
        by_user = {name for name in _REVEALING_NAMES if reads.tiers.get(name) is Tier.USER}
        if self.choices and (reads.is_reflective or built_ins & _REVEALING_BUILT_INS or by_user):
            self._exact.require("choice", [name for _, name, _ in self.choices.values()])

    @contextlib.contextmanager
    def use_stand_ins(
        self, tensors: Sequence[Tensor], recorder: DispatchRecorder, observer: Observer
    ) -> Iterator[None]:
        """Give each reference a stand-in for a trace. The caller has to roll the objects back.

        Args:
            tensors: What the objects hold in place of `self.tensors`.
            recorder: Records the trace.
            observer: Runs the traced step.

        Raises:
            TraceAgain: If the step needs an exact description of some attributes.
        """
        choices = {}
        for i, (attributes, name, candidates) in self.choices.items():
            choices[i] = Choice(name, tensors[i], recorder)
            attributes[name] = choices[i].make_stand_in(candidates)
        # In eager code, whether two of these are one tensor depends on the choice.
        separate = {name: Watched([]) for name in self._separate.values()}
        for i, name in self._separate.items():
            separate[name].objects.append(tensors[i])
        identities = IdentityWatch([*choices.values(), *separate.values()])
        try:
            with observer.watch_calls(identities.watch if choices else None):
                yield
            if choices:
                self._check_objects(tensors, choices, recorder, observer)
        finally:
            if misused := [choice.name for choice in choices.values() if choice.is_misused]:
                self._exact.require("choice", misused)
            if compared := [name for name, each in separate.items() if each.is_misused]:
                self._exact.require("tensor", compared)
        self.check_reads(observer)

    def _check_objects(
        self,
        tensors: Sequence[Tensor],
        choices: dict[int, Choice],
        recorder: DispatchRecorder,
        observer: Observer,
    ) -> None:
        """Check what the traced step has left in the objects."""
        now = ChoiceGraph(self.plain, self._names, self._exact, indexes_references=True)
        held = set(map(get_address, now.tensors))
        with contextlib.ExitStack() as stack:
            for attributes, name, _ in self.choices.values():
                stack.callback(attributes.update, {name: attributes.get(name)})
                attributes[name] = None
            stand_ins = [
                x for each in choices.values() for x in each.objects if isinstance(x, StandIn)
            ]
            has_escaped = bool(find_kept(stand_ins, observer))
        has_escaped |= any(isinstance(x, StandIn) for x in now.objects)
        indices = [id(now.tensors[i]) for i in now.choices]
        for choice in choices.values():
            choice.check_tensors(held)
            choice.is_misused |= has_escaped or indices.count(id(choice.index)) != 1
        addresses = list(map(get_address, self.tensors))
        written = {x for i, x in enumerate(addresses) if recorder.has_written(tensors[i])}
        if names := {name for i, name in self._separate.items() if addresses[i] in written}:
            self._exact.require("tensor", names)

    def _expand(self, value: Any) -> Any:
        self._attributes = None if isinstance(value, dict) else getattr(value, "__dict__", None)
        return super()._expand(value)

    def _encode_entry(self, container: Any, key: Any, value: Any) -> Any:
        if container is not self._attributes or key not in self._names:
            return super()._encode_entry(container, key, value)
        is_exact = self._exact.has
        if _can_omit(value, self.roots) and not is_exact("value", key):
            self._omitted.add(key)
            return ("omitted",)
        if not self._indexes_references:
            return super()._encode_entry(container, key, value)
        if isinstance(value, Tensor) and not is_exact("tensor", key):
            self._separate[len(self.tensors)] = key
            code = self._add_tensor(value)
            self._holders.append((container, key, code))
            return code
        numbers = _find_candidates(value, self.roots, self._names)
        if len(numbers) > 1 and not is_exact("choice", key):
            candidates = [self.roots[i] for i in numbers]
            self.choices[len(self.tensors)] = container, key, candidates
            return ("choice", numbers, self._add_tensor(self._make_index(value, candidates)))
        return super()._encode_entry(container, key, value)

    def _add_tensor(self, tensor: Tensor) -> tuple[str, int]:
        self._references[len(self.tensors)] += 1
        self.tensors.append(tensor)
        return ("tensor", len(self.tensors) - 1)

    def _make_index(self, value: Any, candidates: list[Any]) -> Tensor:
        if isinstance(value, StandIn):
            return get_choice(value)[0].index
        position = next(i for i, candidate in enumerate(candidates) if candidate is value)
        devices = {tensor.device for tensor in self.plain.tensors}
        device = max(devices, key=lambda d: d.type != "cpu")
        return torch.tensor(position).to(device, non_blocking=True)


def _can_omit(value: Any, roots: list[Any]) -> bool:
    """Return whether `value` is a plain value or a list of them and of roots, with no tensors."""
    if type(value) in (list, tuple):
        return all(_can_omit(x, roots) or any(x is root for root in roots) for x in value)
    return isinstance(value, int | float | str | enum.Enum)


def _find_candidates(value: Any, roots: list[Any], varying: Collection[str]) -> list[int]:
    """If `value` is a root, return the numbers of those with its class and its kinds of parts."""

    def describe_kind(root: Any) -> Any:
        parts = (part for name, part in vars(root).items() if name not in varying)
        return {type(part) for part in parts if is_plain_object(part)}

    value = get_choice(value)[1][0] if isinstance(value, StandIn) else value
    if not (any(value is root for root in roots) and is_plain_object(value)):
        return []
    kind = describe_kind(value)
    return [i for i, x in enumerate(roots) if type(x) is type(value) and describe_kind(x) == kind]
