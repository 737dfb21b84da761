"""Stepping a group's optimizers in torch, with gradients that were computed elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from benchmarl.compilation.runtime.kernel_replay import KernelReplay
from benchmarl.compilation.trace.purity import Origin, origin_of
from benchmarl.provenance import is_user_code
from benchmarl.torch_internals import has_step_hooks


def list_trained_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of `optimizer` for which gradients are computed."""
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def step_optimizers(
    optimizers: Iterable[Optimizer], gradients: Iterable[Tensor | None], frozen: Collection[int]
) -> bool:
    """Step each optimizer, and return whether one of them gave a parameter new storage.

    Args:
        optimizers: The optimizers, whose parameters come in this order in `gradients`.
        gradients: One for each trained parameter.
        frozen: The ids of the parameters to leave alone.
    """
    remaining, has_new_storage = iter(gradients), False
    for optimizer in optimizers:
        parameters = list_trained_parameters(optimizer)
        for parameter in parameters:
            gradient = next(remaining)
            parameter.grad = None if id(parameter) in frozen else gradient
        addresses = [parameter.data_ptr() for parameter in parameters]
        try:
            optimizer.step()
        finally:
            for parameter in parameters:
                parameter.grad = None
        has_new_storage |= addresses != [parameter.data_ptr() for parameter in parameters]
    return has_new_storage


def is_standard(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is a library's, with no hook and no patched `step`."""
    return (
        "step" not in vars(optimizer)
        and _is_library_optimizer(cast(Hashable, type(optimizer)), type(optimizer).step)
        and not has_step_hooks(optimizer)
    )


class ReplayedStep:
    """Runs a step that changes tensors in place, and later replays its kernels without Python.

    This serves where the step is not compiled. A compiled update writes its
    gradients to the same buffers each time, so the kernels of an optimizer step are the same from
    one update to the next. Replaying them gives the same bits.
    """

    def __init__(self) -> None:
        self.kernels: KernelReplay | None = None
        self._buffers: object = None
        self._settings: list[Any] = []

    def run(
        self,
        step: Callable[[], object],
        buffers: object,
        settings: list[Any],
        can_replay: Callable[[], bool],
    ) -> None:
        """Run `step`, or replay it if `buffers` is the same object and `settings` are equal."""
        if buffers is not self._buffers or settings != self._settings:
            self._buffers, self._settings, self.kernels = buffers, settings, None
            step()  # Not recorded, since a first step creates the optimizer's state.
        elif self.kernels is None and can_replay():
            with KernelReplay() as self.kernels:
                step()
        elif self.kernels is not None and self.kernels.is_complete:
            self.kernels()
        else:
            step()


@functools.lru_cache(maxsize=64)
def _is_library_optimizer(cls: type, step: Callable) -> bool:
    return origin_of(cls) is Origin.LIBRARY and not is_user_code(step)
