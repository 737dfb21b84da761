"""An algorithm's hooks around the optimizer step, compiled so that they can run inside a routine.

A hook is traced like any other code. An `if` on a tensor becomes a guard, so the graph of
`stops_updating` is just the test that the hook returns False. When that fails, the hook is asked.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from benchmarl.algorithms import Algorithm, Extension
from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_procedure import CompiledProcedure
from benchmarl.compilation.ir.graph import GraphBreak
from benchmarl.compilation.runtime.routine import Action
from benchmarl.tensordict_utils import FlatTensors

_DO_NOTHING = {Algorithm.stops_updating, Algorithm.after_update}


class CompiledHook:
    """Calls `stops_updating` with an update's values, or `after_update` without any.

    `after_update` is called on the algorithm, and then on each of `extensions`.
    """

    def __init__(
        self,
        name: str,
        group: str,
        algorithm: Algorithm,
        extensions: list[Extension],
        compiler: Compiler,
    ):
        self.name, self._group, self._algorithm = name, group, algorithm
        self._extensions = extensions
        self.procedure = CompiledProcedure(compiler)

    @property
    def is_defined(self) -> bool:
        """Whether there is more to call than the base class's hook, which does nothing."""
        function = getattr(getattr(self._algorithm, self.name), "__func__", None)
        return function not in _DO_NOTHING or bool(self._extensions)

    def __call__(self, values: FlatTensors | None = None, *, may_compile: bool) -> bool:
        """Call the hook, and return whether it asks to stop."""
        if may_compile and self.is_defined:
            key, roots = self._identify(values)
            if self.procedure.run(key, roots, functools.partial(self._call_checked, values)):
                return False
        return self._call(values)

    def find_actions(self, values: FlatTensors | None = None) -> list[Action] | None:
        """Return the actions that do the hook's work, or None if they have yet to be compiled."""
        if not self.is_defined:
            return []
        variant = self.procedure.find(*self._identify(values))
        return None if variant is None else variant.routine.actions

    def _identify(self, values: FlatTensors | None) -> tuple[Hashable, list[Any]]:
        """Return the key of the variant that reads these tensors, and the roots of its guards."""
        key = None if values is None else (*values, *map(Tensor.data_ptr, values.values()))
        return key, [self._algorithm, *self._extensions]

    def _call(self, values: FlatTensors | None) -> bool:
        # The tracer guards the attributes that the code names, so `getattr` would not do.
        if values is not None:
            return bool(self._algorithm.stops_updating(self._group, values))
        self._algorithm.after_update(self._group)
        for extension in self._extensions:
            with torch.no_grad():
                extension.after_update()
        return False

    def _call_checked(self, values: FlatTensors | None) -> bool:
        """Call the hook, and refuse one that changes what is logged."""
        if values is None:
            return self._call(None)
        given = dict(values)
        stops = self._call(given)
        if len(given) != len(values) or any(given.get(key) is not values[key] for key in values):
            raise GraphBreak("it changes the values that it is given")
        return stops
