"""Guards that check whether the Python values which a trace froze are still the same."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from types import CodeType, ModuleType
from typing import Any

from benchmarl.compilation.trace.observer import Observer
from benchmarl.compilation.trace.probes import ProbeReadings, Probes
from benchmarl.compilation.trace.purity import IMMUTABLE
from benchmarl.compilation.trace.saved_values import SavedGenerator, SavedTensor, ValueComparer
from benchmarl.compilation.trace.snapshot import Snapshot


class Guards:
    """The conditions on Python values under which a traced graph is valid.

    Args:
        observer: Has observed the traced call, which either changed nothing or was undone.
    """

    def __init__(self, observer: Observer):
        self.saw_user_code = observer.saw_user_code
        self.iteration: int | None = -1  # When a `Compiler` last checked these guards.
        self._adopt(observer.snapshot)
        self._libraries = ProbeReadings(
            _probe_library_bindings(observer.library_code, observer.snapshot)
        )

    def hold(
        self, roots: Iterable[Any], shallow: Collection[Any] = (), described: Collection[Any] = ()
    ) -> bool:
        """Return whether everything that the code read is unchanged, given `Snapshot` arguments.

        The fast path compares identities. Values are compared only if one of those differs.
        """
        roots, snapshot, comparer = list(roots), self._snapshot, ValueComparer()
        if not comparer.are_same(snapshot.roots, [*roots, *shallow]):
            return False
        if not self._readings.are_unchanged():
            if any(snapshot.changes(comparer)):
                return False
            if not comparer.found_equal_copy:
                self._adopt(snapshot)
        if comparer.found_equal_copy:
            reads = snapshot.reads
            self._adopt(Snapshot(roots, shallow, described, reads=reads, with_contents=False))
        return True

    def libraries_are_unpatched(self) -> bool:
        """Return whether the functions, classes and constants that libraries used are the same."""
        return self._libraries.are_unchanged()

    def _adopt(self, snapshot: Snapshot) -> None:
        """Guard the values in `snapshot` from now on."""
        # A reset may draw from a generator that the traced code can reach but does not use.
        snapshot.copies = [each for each in snapshot.copies if type(each) is not SavedGenerator]
        probes = Probes()
        for saved in snapshot.copies:
            saved.add_probes(probes)
            if isinstance(saved, SavedTensor):
                saved.content = None
        self._snapshot, self._readings = snapshot, ProbeReadings(probes)


def _probe_library_bindings(
    executed: list[tuple[CodeType, dict[str, Any]]], snapshot: Snapshot
) -> Probes:
    """Return probes of the globals, module attributes and methods that `executed` code can use."""
    namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}
    classes = set(snapshot.library_classes)

    def bind(namespace: dict[str, Any], names: set[str], depth: int) -> None:
        for name in names & namespace.keys():
            value = namespace[name]
            if callable(value) or isinstance(value, IMMUTABLE):
                namespaces.setdefault(id(namespace), (namespace, set()))[1].add(name)
            if isinstance(value, type):
                classes.update(value.__mro__)
            elif isinstance(value, ModuleType) and depth:
                bind(vars(value), names, depth - 1)

    for code, namespace in executed:
        bind(namespace, {*code.co_names, code.co_qualname.partition(".")[0]}, depth=3)
    probes = Probes()
    for namespace, names in namespaces.values():
        probes.add_dict(namespace, names, may_grow=True)  # Imports and warnings add globals.
    for attributes in map(vars, classes):  # The length shows if a subclass gains an override.
        probes.add_dict(attributes, attributes.keys() & snapshot.reads.tiers.keys())
    return probes
