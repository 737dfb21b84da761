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
from benchmarl.compilation.trace.identity_tests import IdentityWatch, can_watch_identity_tests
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


def index_references(objects: ObjectGraph, exact: ExactValues) -> ObjectGraph:
    """Return a `ChoiceGraph` if a reset points an attribute at one of several like roots.

    Args:
        objects: An exact description. It is returned as it is if it has no such reference.
        exact: The attributes that have to be described exactly.
    """
    names = guess_reset_attributes(objects.roots)
    roots = [("node", i) for i in range(len(objects.roots))]
    roots += [("node", i) for i, value in enumerate(objects.objects) if isinstance(value, StandIn)]
    has_reference = any(
        code in roots and not exact.has("choice", key)
        for kind, _, entries in objects.nodes
        if kind == "object"
        for key, code in entries
        if key in names
    )
    if not (has_reference and can_watch_identity_tests()):
        return objects
    graph = ChoiceGraph(objects, names, exact)
    return graph if graph.choices else objects


class ChoiceGraph(ObjectGraph):
    """A description that is the same for every choice of a reset. It cannot be saved or loaded.

    It differs from an exact description only in the attributes that a reset assigns:

    - A reference to a root is an index into the roots that are like it, in one more tensor.
    - A tensor gets a number of its own, even if another such attribute holds the same one.
    - A number, string or enum is left out, since a reset may mark its choice with a color.

    Attributes:
        choices: For each reference, its object's attributes, its name and its candidates.
    """

    def __init__(self, plain: ObjectGraph, names: Collection[str], exact: ExactValues):
        self.choices: dict[int, tuple[dict[str, Any], str, list[Any]]] = {}  # By tensor number.
        self._plain, self._names, self._exact = plain, names, exact
        self._separate: dict[int, str] = {}  # The names of those tensors, by their numbers.
        self._omitted: set[str] = set()
        self._attributes: dict[str, Any] | None = None
        self._kinds = [_describe_kind(root, names) for root in plain.roots]
        super().__init__(plain.roots, plain.skipped, plain._is_opaque)
        # A step may write into any other tensor, so sharing memory with one does matter.
        shared = [g for g in group_by_storage(self.tensors) if not self._separate.keys() >= {*g}]
        aliases = [group for group in shared if not self._separate.keys().isdisjoint(group)]
        self.nodes.append(("list", "shared tensors", aliases))

    def check_reads(self, observer: Observer) -> None:
        """Raise `TraceAgain` if the observed code may have read what this description hides."""
        reads = observer.snapshot.reads
        if names := self._omitted & reads.tiers.keys():
            self._exact.require("value", names)
        built_ins = reads.globals.get(id(vars(builtins)), ({}, set()))[1]
        by_user = {name for name in _REVEALING_NAMES if reads.tiers.get(name) is Tier.USER}
        if reads.is_reflective or built_ins & _REVEALING_BUILT_INS or by_user:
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
        observer.on_call = IdentityWatch(list(choices.values())).watch
        try:
            yield
            self._check_objects(tensors, choices, recorder, observer)
        finally:
            observer.on_call = None
            if misused := [choice.name for choice in choices.values() if choice.is_misused]:
                self._exact.require("choice", misused)
        self.check_reads(observer)

    def _check_objects(
        self,
        tensors: Sequence[Tensor],
        choices: dict[int, Choice],
        recorder: DispatchRecorder,
        observer: Observer,
    ) -> None:
        """Check what the traced step has left in the objects."""
        now = ChoiceGraph(self._plain, self._names, self._exact)
        held = set(map(get_address, now.tensors))
        with contextlib.ExitStack() as stack:
            for attributes, name, _ in self.choices.values():
                stack.callback(attributes.update, {name: attributes.get(name)})
                attributes[name] = None
            stand_ins = [
                x for each in choices.values() for x in each.made if isinstance(x, StandIn)
            ]
            has_escaped = bool(find_kept(stand_ins, observer))
        has_escaped |= any(isinstance(x, StandIn) for x in now.objects)
        indices = [id(now.tensors[i]) for i in now.choices]
        for choice in choices.values():
            choice.check_tensors(held)
            choice.is_misused |= has_escaped or indices.count(id(choice.index)) != 1
        written = {
            get_address(t)
            for t, copy in zip(self.tensors, tensors, strict=False)
            if recorder.has_written(copy)
        }
        if names := {
            n for i, n in self._separate.items() if get_address(self.tensors[i]) in written
        }:
            self._exact.require("tensor", names)

    def _expand(self, value: Any) -> Any:
        self._attributes = None if isinstance(value, dict) else getattr(value, "__dict__", None)
        return super()._expand(value)

    def _encode_entry(self, container: Any, key: Any, value: Any) -> Any:
        if container is not self._attributes or key not in self._names:
            return super()._encode_entry(container, key, value)
        is_exact = self._exact.has
        if isinstance(value, Tensor) and not is_exact("tensor", key):
            self._separate[len(self.tensors)] = key
            code = self._add_tensor(value)
            self._holders.append((container, key, code))
            return code
        if isinstance(value, int | float | str | enum.Enum) and not is_exact("value", key):
            self._omitted.add(key)
            return ("omitted",)
        if not is_exact("choice", key) and len(numbers := self._find_candidates(value)) > 1:
            candidates = [self.roots[i] for i in numbers]
            self.choices[len(self.tensors)] = container, key, candidates
            return ("choice", numbers, self._add_tensor(self._make_index(value, candidates)))
        return super()._encode_entry(container, key, value)

    def _add_tensor(self, tensor: Tensor) -> tuple[str, int]:
        self._references[len(self.tensors)] += 1
        self.tensors.append(tensor)
        return ("tensor", len(self.tensors) - 1)

    def _find_candidates(self, value: Any) -> list[int]:
        """Return the numbers of the roots that are like `value`, if it is a root."""
        value = get_choice(value)[1][0] if isinstance(value, StandIn) else value
        kinds = [kind for root, kind in zip(self.roots, self._kinds, strict=True) if root is value]
        return [i for i, kind in enumerate(self._kinds) if kind in kinds]

    def _make_index(self, value: Any, candidates: list[Any]) -> Tensor:
        if isinstance(value, StandIn):
            return get_choice(value)[0].index
        position = next(i for i, candidate in enumerate(candidates) if candidate is value)
        devices = {tensor.device for tensor in self._plain.tensors}
        return torch.tensor(position, device=max(devices, key=lambda d: d.type != "cpu"))


def _describe_kind(value: Any, varying: Collection[str]) -> Any:
    """Return what like objects have in common: their class, and the classes of their parts."""
    parts = (part for name, part in vars(value).items() if name not in varying)
    return type(value), {type(part) for part in parts if is_plain_object(part)}
