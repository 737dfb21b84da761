"""Save what has changed in a graph of Python objects since setup, and restore it in place.

`ChangeTracker` saves differences, for a run that is built again in the same way before it is
restored. `take_snapshot` saves everything, for objects that are loaded without their run.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import marshal
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarl.python_state import containers
from benchmarl.python_state.bytecode import find_inherited_names
from benchmarl.python_state.code_names import import_user_module
from benchmarl.python_state.constants import PRIMITIVES, encode_constant
from benchmarl.python_state.containers import (
    ATTRIBUTE,
    CONTENT,
    DATA,
    ITEM,
    OPAQUE,
    ORDER,
    ArrayData,
    Slot,
)
from benchmarl.python_state.restoration import MISSING, StateDecoder, Write, apply_writes
from benchmarl.python_state.serialization import (
    ITEMS,
    MAX_COPIED_ELEMENTS,
    StateEncoder,
    clone_tensors,
    count_elements,
    describe_type,
    drop_ignored,
    is_definition,
    iter_encodings,
    pack_objects,
)
from benchmarl.python_state.walk import IGNORED, NEW, ObjectRecord, Scope, Walk, format_slot

# The tag of a change that adds this run's items to a shared list, instead of replacing the list.
APPENDED = "appended"
_CHANGED_HOOK = "a hook that was added or removed after setup"
_MAX_DEPTH = 10  # How deeply two objects are compared by value.


class RestorePlan(NamedTuple):
    """The writes that would load a saved state. No existing object has been changed yet.

    Attributes:
        writes: The assignments, in the order in which to apply them.
        lost: The paths of the saved values that have no slot here, or do not fit it.
        made: The new objects that the writes refer to.
    """

    writes: list[Write]
    lost: list[str]
    made: list[Any]


class ChangeTracker:
    """Remembers what a scope holds after setup, in order to save, restore or undo later changes.

    Each saved change carries a hash of the initial value that it replaced. A restored tracker
    adopts those hashes, so that its later checkpoints equal those of an uninterrupted run.

    Attributes:
        start: The walk that was made when the tracker was created.
    """

    def __init__(self, scope: Scope):
        self.start = Walk(scope)
        self._initial_hashes = {
            name: {slot: _hash_encoding(encoding) for slot, encoding in record.encodings.items()}
            for name, record in self.start.records.items()
        }
        # For each shared list, the items that this run did not add, by their index.
        self._others_items = {
            name: dict(enumerate(record.values[ITEMS]))
            for name, record in self.start.records.items()
            if record.is_shared and type(record.owner) is list
        }
        for record in self.start.records.values():
            for value in record.values.values():
                # The data shares memory with its owner, so hash and copy it before it changes.
                if isinstance(value, ArrayData) and value.digest:
                    is_small = count_elements(value.data) <= MAX_COPIED_ELEMENTS
                    value.data = clone_tensors(value.data) if is_small else None

    def find_unsavable(self) -> list[str]:
        """Name the objects whose changes could not be saved, whether or not they have changed."""
        return [
            f"{name} ({describe_type(record.owner)})"
            for name, record in self.start.records.items()
            if (CONTENT, OPAQUE) in record.encodings
            and (record.encodings[CONTENT, OPAQUE] is None or isinstance(record.owner, Iterator))
        ]

    def save(self, *, unchanged: bool = False, **scope: Any) -> tuple[dict[str, Any], list[str]]:
        """Encode the changes since setup.

        Args:
            unchanged: Whether to also save the run's unchanged tensors and arrays. Another process
                may initialize them differently, for example from an unseeded generator.
            **scope: The fields of the `Scope` that have changed since setup.

        Returns:
            The serializable state, and descriptions of the changes that cannot be saved.
        """
        walk = self._walk(scope)
        encoder, unsaved = StateEncoder(walk), list[str]()
        changes: dict[str, list[tuple]] = {}
        for name, record in walk.records.items():
            problems: list[tuple[Slot, str]] = []
            if name in self._initial_hashes:
                if found := self._find_changes(record, encoder, problems):
                    changes[name] = found
            elif not name.startswith(NEW):
                problems = encoder.add_object(record, fills=True)
            unsaved += [f"{name}{format_slot(slot)} ({problem})" for slot, problem in problems]
        _add_shared_objects(encoder, walk, list(itertools.chain(*changes.values())))
        kept = {}
        if unchanged:
            for name, record in walk.records.items():
                encoding = record.encodings.get((CONTENT, DATA))
                is_unchanged = name in self._initial_hashes and name not in changes
                if is_unchanged and _is_worth_keeping(record) and encoder.add(encoding) is None:
                    kept[name] = encoding
        # A restore has to import the modules that functions have imported since setup.
        late = [name for name in sorted(walk.imports) if name not in self.start.loaded_imports]
        state = {"changes": changes, "unchanged": kept, **_collect_tables(encoder)}
        return state | {"imports": [name for name in late if name in walk.loaded_imports]}, unsaved

    def _walk(self, scope: Mapping[str, Any]) -> Walk:
        return Walk(dataclasses.replace(self.start.scope, **scope), self.start)

    def _find_changes(
        self, record: ObjectRecord, encoder: StateEncoder, problems: list[tuple[Slot, str]]
    ) -> list[tuple]:
        """Return the changes to one object, and add those that cannot be saved to `problems`.

        A change is `(kind, key, initial hash, encoding)`. That of a deleted slot has no encoding.
        """
        hashes, initial = self._initial_hashes[record.name], self.start.records[record.name]
        changes: list[tuple] = []
        opened = []
        for slot, encoding in record.encodings.items():
            is_opaque = slot == (CONTENT, OPAQUE)
            is_unknown = is_opaque and encoding is None
            if hashes.get(slot) == _hash_encoding(encoding) and not is_unknown:
                continue
            if slot[0] == ATTRIBUTE and _is_submodule(slot[1], record.values[slot]):
                continue  # Importing a submodule sets this attribute on its package.
            if slot == ITEMS and record.name in self._others_items:
                encoding = self._encode_appended(record) or encoding
            encoding = drop_ignored(slot, encoding)
            is_resource = encoding == IGNORED and slot[0] == ATTRIBUTE
            is_opened = is_resource and _has_new_resource(initial, record, slot)
            if is_opened and not encoder.walk.is_made_on_demand(slot[1]):
                opened.append(slot)
            if is_opaque:
                problem: str | None = describe_type(record.owner)
            elif slot == (CONTENT, containers.HOOKS):
                problem = _CHANGED_HOOK
            elif slot[0] == ATTRIBUTE and is_definition(
                initial.owner, slot[1], initial.values.get(slot)
            ):
                problem = None if encoding == IGNORED else "code that was replaced"
            else:
                problem = None if encoding == IGNORED else encoder.add(("tuple", slot[1], encoding))
            if problem is not None:
                problems.append((slot, problem))
            elif encoding != IGNORED:
                changes.append((*slot, hashes.get(slot), encoding))
        if (hooks := (CONTENT, containers.HOOKS)) in hashes and hooks not in record.encodings:
            problems.append((hooks, _CHANGED_HOOK))
        changes += _find_deletions(record, hashes) + _find_reordering(record, hashes, encoder)
        # The object has opened a file or the like, which cannot be saved. One of its other changes
        # may be a flag that says the file is open, so none of them can be restored safely.
        if opened and changes:
            problems += [(slot, describe_type(record.values[slot])) for slot in opened]
            return []
        return changes

    def _encode_appended(self, record: ObjectRecord) -> tuple | None:
        """Encode only this run's items of a shared list. Return None if it changed other items."""
        items, others = record.values[ITEMS], self._others_items[record.name]
        if not all(i < len(items) and is_same_value(items[i], item) for i, item in others.items()):
            return None
        indices = [index for index in range(len(items)) if index not in others]
        added = (record.encodings[ITEMS][1 + index] for index in indices)
        return APPENDED, min(indices, default=len(items)), *added

    def plan(
        self, state: Mapping[str, Any], device: torch.device | str, **scope: Any
    ) -> RestorePlan:
        """Return the writes that would apply a state from `save`, without applying them.

        Args:
            state: The saved state.
            device: Where to put new tensors that were not on the CPU.
            **scope: The fields of the `Scope` that have changed since setup.
        """
        walk = _walk_with_imports(lambda: self._walk(scope), state["imports"])
        decoder, writes = StateDecoder(state, walk, device), []
        for name, changes in state["changes"].items():
            for kind, key, initial_hash, *encoding in changes:
                saved, index = encoding[0] if encoding else MISSING, None
                if type(saved) is tuple and saved[0] == APPENDED:
                    saved, index = ("tuple", *saved[2:]), saved[1]
                if write := decoder.decode_write(name, kind, key, saved):
                    hash_here = self._initial_hashes.get(name, {}).get((kind, key))
                    write = write._replace(began_alike=hash_here == initial_hash)
                    writes.append(self._merge_shared_list(write, index))
        writes += decoder.snapshot_writes()
        return RestorePlan(writes, decoder.lost, list(decoder.made.values()))

    def _merge_shared_list(self, write: Write, index: int | None) -> Write:
        """Adjust a write to a shared list, so that it keeps the items that others have added.

        `index` is where this run began to append. Items that are there already are not repeated.
        """
        record, present = write.record, write.present
        if index is None:
            # This run created the list, and others may have appended to it since.
            is_list = record.is_shared and type(write.value) is type(present) is list
            if (
                not is_list
                or write.began_alike
                or not _are_equal(present[: len(write.value)], write.value)
            ):
                return write
            record = self.start.records.get(self.start.name_of(present) or "") or record
            if record.owner is not present or len(present) == len(write.value):
                return write
            index, present = 0, tuple(present)
        added = tuple(write.value)
        if not _are_equal(present[index : index + len(added)], added):
            index = len(present)
        merged = (*present[:index], *added, *present[index + len(added) :])
        others = {i: item for i, item in enumerate(merged) if not index <= i < index + len(added)}
        self._others_items[record.name] = others
        return Write(record, ITEMS, merged, write.began_alike)

    def adopt_initial_hashes(self, state: Mapping[str, Any]) -> None:
        """Measure later changes against the initial values of the run that saved `state`."""
        for name in state["changes"].keys() & self._initial_hashes.keys():
            for kind, key, initial_hash, *_ in state["changes"][name]:
                if initial_hash is None:
                    self._initial_hashes[name].pop((kind, key), None)
                else:
                    self._initial_hashes[name][kind, key] = initial_hash

    def find_unchanged_writes(self, state: Mapping[str, Any]) -> Iterator[Write]:
        """Yield the writes that restore the tensors and arrays that the saved run never changed."""
        decoder = StateDecoder({"objects": {}, "bulks": state["bulks"]}, self.start, "cpu")
        for name, encoding in state["unchanged"].items():
            if (write := decoder.decode_write(name, CONTENT, DATA, encoding)) is None:
                continue
            record, saved = write.record, write.value
            present = write.present
            if isinstance(present, ArrayData) and _have_same_layout(present.data, saved.data):
                yield Write(record, (CONTENT, DATA), saved)

    def set_initial_value(self, write: Write) -> None:
        """Treat the value that `write` has assigned as the slot's initial value."""
        walk, name = self.start, self.start.name_of(write.record.owner)
        if name in self._initial_hashes and write.slot[0] != ITEM:
            value = write.value
            if value is MISSING:
                self._initial_hashes[name].pop(write.slot, None)
            elif type(value) in PRIMITIVES or isinstance(value, ArrayData):
                self._initial_hashes[name][write.slot] = _hash_encoding(walk.encode(value, name))

    def undo(self) -> list[str]:
        """Reset the objects to their state after setup. Return the paths where that fails."""
        too_large = [
            record.name
            for record in self.find_large_arrays()
            if not is_same_value(
                record.values[CONTENT, DATA], containers.read(record.owner).get((CONTENT, DATA))
            )
        ]
        return too_large + apply_writes(self.find_own_undo_writes())

    def find_large_arrays(self) -> list[ObjectRecord]:
        """Return the tensors and arrays whose contents after setup were too large to copy."""
        return [
            record
            for record in self.start.records.values()
            if isinstance(first := record.values.get((CONTENT, DATA)), ArrayData)
            and first.data is None
        ]

    def find_own_undo_writes(self) -> list[Write]:
        """Return the writes that would undo all changes but those that a library has made."""
        return [write for write in self.find_undo_writes() if not _is_set_by_library(write)]

    def find_undo_writes(self, *, only_shared: bool = False) -> Iterator[Write]:
        """Yield the writes that would reset the objects to their state after setup."""
        for record in self.start.records.values():
            if record.is_shared or not only_shared:
                present = self.start.read(record.owner, refresh=True)
                for slot in {**record.values, **present}:
                    first = record.values.get(slot, MISSING)
                    is_gone = isinstance(first, ArrayData) and first.data is None
                    if not (is_gone or is_same_value(first, present.get(slot, MISSING))):
                        yield Write(record, slot, first)


def take_snapshot(scope: Scope) -> dict[str, Any]:
    """Encode everything that `scope` holds, except what cannot be saved and large shared arrays."""
    walk = Walk(scope)
    encoder = StateEncoder(walk)
    for record in walk.records.values():
        data = record.values.get((CONTENT, DATA))
        is_large = (
            record.is_shared
            and isinstance(data, ArrayData)
            and count_elements(data.data) > MAX_COPIED_ELEMENTS
        )
        if not is_large:
            encoder.add_object(record, fills=True)
    return {**_collect_tables(encoder), "imports": sorted(walk.loaded_imports)}


def plan_snapshot_restore(
    scope: Scope, state: Mapping[str, Any], device: torch.device | str
) -> RestorePlan:
    """Return the writes that would give the objects of `scope` the state from `take_snapshot`."""
    walk = _walk_with_imports(lambda: Walk(scope), state["imports"])
    decoder = StateDecoder(state, walk, device)
    writes = [write for write in decoder.snapshot_writes() if not _is_device(write.value)]
    # An algorithm that is built without a run lacks its training objects, and that is no loss.
    records = walk.records.items()
    shared_names = tuple(
        name for name, each in records if isinstance(each.owner, scope.shared_classes)
    )
    lost = [path for path in decoder.lost if not path.startswith(shared_names)]
    return RestorePlan(writes, lost, list(decoder.made.values()))


def _find_deletions(record: ObjectRecord, hashes: Mapping[Slot, str]) -> list[tuple]:
    """Return a change for each attribute or item that the object had at setup, and now lacks."""
    if (CONTENT, OPAQUE) in record.encodings or hashes.keys() <= record.encodings.keys():
        return []
    # A slot can still exist but no longer be tracked, such as a simulator's tensor.
    present = containers.read(record.owner)
    return [
        (*slot, initial_hash)
        for slot, initial_hash in hashes.items()
        if slot not in record.encodings and slot[0] != CONTENT and slot not in present
    ]


def _find_reordering(
    record: ObjectRecord, hashes: Mapping[Slot, str], encoder: StateEncoder
) -> list[tuple]:
    """Return a change that holds the order of a dict's keys, if the original keys have moved."""
    keys = [key for kind, key in record.encodings if kind == ITEM]
    original = [key for kind, key in hashes if kind == ITEM and (kind, key) in record.encodings]
    has_moved = isinstance(record.owner, dict) and keys[: len(original)] != original
    if has_moved and encoder.add(("tuple", *keys)) is None:
        return [(CONTENT, ORDER, None, ("tuple", *keys))]
    return []


def _is_device(value: Any) -> bool:
    """Return whether `value` names a device. The loader chooses devices, not the checkpoint."""
    is_name = type(value) is str and re.fullmatch(r"(cpu|cuda|mps)(:\d+)?", value)
    return bool(is_name) or isinstance(value, torch.device)


def _are_equal(first: Any, second: Any, depth: int = 0) -> bool:
    """Return whether two values have equal contents, even if they are different objects."""
    if is_same_value(first, second):
        return True
    if (
        type(first) is not type(second)
        or type(first) in (*PRIMITIVES, ArrayData)
        or depth > _MAX_DEPTH
    ):
        return False
    if isinstance(first, tuple):
        ours, theirs = dict(enumerate(first)), dict(enumerate(second))
    elif (constant := encode_constant(first)) is not None:
        return _are_equal(constant, encode_constant(second), depth + 1)
    else:
        ours, theirs = (dict[Any, Any](containers.read(value)) for value in (first, second))
    return ours.keys() == theirs.keys() and all(
        _are_equal(value, theirs[key], depth + 1) for key, value in ours.items()
    )


def _has_new_resource(initial: ObjectRecord, record: ObjectRecord, slot: Slot) -> bool:
    """Return whether a slot holds a resource, such as an open file, that it lacked at setup."""
    value, before = record.values[slot], initial.values.get(slot)
    return type(before) is not type(value) and not isinstance(value, types.ModuleType)


def is_same_value(first: Any, second: Any) -> bool:
    """Return whether two slot values are the same object, or are equal in every bit."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and all(map(is_same_value, first, second))
    if type(first) is ArrayData:
        return first.digest == second.digest
    return type(first) in PRIMITIVES and _hash_encoding(first) == _hash_encoding(second)


def _walk_with_imports(make_walk: Callable[[], Walk], names: list[str]) -> Walk:
    """Walk, after importing those of the modules `names` that the user's functions import.

    The saved run had reached those import statements, so its state may refer to the modules.
    """
    walk, tried = make_walk(), set[str]()
    while due := sorted((walk.imports - walk.loaded_imports - tried).intersection(names)):
        for name in due:
            import_user_module(name)
        walk, tried = make_walk(), tried | set(due)
    return walk


def _add_shared_objects(encoder: StateEncoder, walk: Walk, changes: list[tuple]) -> None:
    """Add entries for the shared objects that `changes` refer to.

    An earlier run in the process may have created such an object, so a new process may lack it.
    """
    pending = [encoding for change in changes for encoding in change[3:] if type(encoding) is tuple]
    while pending:
        for reference in iter_encodings(pending.pop()):
            record = walk.records.get(reference[1]) if reference[0] == "ref" else None
            if record is None or not record.is_shared or record.name in encoder.objects:
                continue
            data = record.values.get((CONTENT, DATA))
            is_code = isinstance(record.owner, type | containers.ModuleGlobals | types.FunctionType)
            is_large = (
                isinstance(data, ArrayData) and count_elements(data.data) > MAX_COPIED_ELEMENTS
            )
            is_weight = isinstance(record.owner, Tensor) and data is None
            is_part = is_weight or isinstance(record.owner, walk.scope.open_classes)
            if not (is_code or is_large or is_part):
                encoder.add_object(record, fills=False)
                pending += record.encodings.values()


def _is_set_by_library(write: Write) -> bool:
    """Return whether `write` deletes an attribute that a library added to the user's class."""
    owner = write.record.owner
    is_added = isinstance(owner, type) and write.value is MISSING
    return is_added and write.slot[1] in find_inherited_names(owner)


def _is_submodule(name: str, value: Any) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.endswith(f".{name}")


def _is_worth_keeping(record: ObjectRecord) -> bool:
    """Return whether an unchanged tensor or array is saved: it is a parameter, or is small."""
    data = record.values.get((CONTENT, DATA))
    if record.is_shared or not isinstance(data, ArrayData):
        return False
    return (
        isinstance(record.owner, torch.nn.Parameter)
        or count_elements(data.data) <= MAX_COPIED_ELEMENTS
    )


def _have_same_layout(present: Any, saved: Any) -> bool:
    """Return whether the contents of two tensors, or of two arrays, agree in shape and dtype."""
    if isinstance(present, Tensor) and isinstance(saved, Tensor):
        return (present.shape, present.dtype) == (saved.shape, saved.dtype)
    return isinstance(present, tuple) and isinstance(saved, tuple) and present[:2] == saved[:2]


def _collect_tables(encoder: StateEncoder) -> dict[str, Any]:
    """Return the part of a saved state that holds the encoder's objects and arrays."""
    return {"objects": pack_objects(encoder.objects), "bulks": encoder.arrays}


def _hash_encoding(encoding: Any) -> str:
    """Return a short hash of an encoding. Unlike `==`, it tells 1 from 1.0, and 0.0 from -0.0."""
    # Version 2 of marshal writes equal values alike, whether or not they are the same object.
    return hashlib.blake2b(marshal.dumps(encoding, 2), digest_size=8).hexdigest()
