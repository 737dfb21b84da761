"""An update whose gradient is the mean of the ranks' gradients, each for a share of the minibatch.

1. If the loss has masked or weighted means, each rank computes their denominators on its share,
   and all take the mean of those. A share with few active agents thus has as little weight as it
   has in the whole minibatch.
2. Each rank computes its loss and its gradients.
3. These are added in the order of the ranks, and then clipped.
4. Every rank takes the same optimizer step.

Steps 1, 2 and 4 are compiled like the update of a single process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from benchmarl.algorithms import Algorithm
from benchmarl.algorithms.loss_utils import share_denominators
from benchmarl.collective import Collective
from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_function import CompiledFunction
from benchmarl.compilation.runtime.noise import get_default_generator
from benchmarl.distributed.division import MAX_DENOMINATORS, DivisionPlanner
from benchmarl.distributed.shares import Share, ShareExchange
from benchmarl.formatting import log_message
from benchmarl.progress import Progress
from benchmarl.rng import derive_seed, swap_rng
from benchmarl.rollout.non_finite import REFUSALS
from benchmarl.tensordict_utils import Minibatch
from benchmarl.training.extensions import GroupExtensions
from benchmarl.training.update import Gradients, LossGradients, Update, UpdateResult


class DividedUpdate(Update):
    """An `Update` that divides each minibatch among the ranks.

    Every rank holds the whole minibatch. If the shares' gradients would not add up to its gradient,
    each rank computes that by itself, as a single process does.
    """

    obstacle: str | None = "their gradients are summed over the ranks"

    def __init__(
        self,
        group: str,
        algorithm: Algorithm,
        extensions: GroupExtensions,
        optimizers: dict[str, Optimizer],
        compiler: Compiler,
        *,
        collective: Collective,
        progress: Progress,
        seed: int,
    ):
        super().__init__(group, algorithm, extensions, optimizers, compiler)
        self._collective, self._progress, self._seed = collective, progress, seed
        self._planner = DivisionPlanner(group, algorithm, self.eager_gradients, progress, compiler)
        self._denominators = torch.ones(MAX_DENOMINATORS, device=algorithm.device)
        self.compilers["denominators"] = compiler.for_part(f"{compiler.part} (denominators)")
        self._count = CompiledFunction(
            _Denominators(self.eager_gradients), self.compilers["denominators"]
        )
        self._compute_share = CompiledFunction(
            _ShareGradients(self.eager_gradients, self._denominators), compiler
        )
        devices = {torch.device("cpu"), self._denominators.device}
        self._generators = {device: torch.Generator(device) for device in devices}
        self._seeded_in: int | None = None
        self._exchange = ShareExchange(self.eager_gradients, collective, algorithm.device)
        self._reported: set[str] = set()

    def __call__(self, minibatch: Minibatch, result: Gradients | None = None) -> UpdateResult:
        return super().__call__(minibatch, self.compute_divided(minibatch))

    def compute_divided(self, minibatch: Minibatch) -> Gradients | None:
        """Return the whole minibatch's gradients, or None if each rank has to compute them."""
        division, size = self._planner.plan(minibatch), self._collective.size
        if division.obstacle is not None:
            self._report(division.obstacle)
            return None
        if len(minibatch.rows) % size:  # Samples of whole episodes have any size.
            return None
        own = Minibatch(minibatch.data, minibatch.rows.chunk(size)[self._collective.rank])
        with self._use_own_noise():
            if division.n_denominators:
                self._share_denominators(own, division.n_denominators)
            share = None
            # A distribution refuses values that are not finite. Without this rank's share, all
            # compute the whole minibatch, and so stop with the same explanation.
            with contextlib.suppress(*REFUSALS):
                share = self._compute_share(own)
        return self._exchange(share, division.per_sample)

    def check_guards(self) -> None:
        super().check_guards()
        for part in (self._planner, self._count, self._compute_share):
            part.check_guards()

    def finish_restore(self) -> None:
        super().finish_restore()
        self._seeded_in = None  # The run may be back at the start of that iteration.

    def _may_compile_step(self, result: Gradients) -> bool:
        # The ranks must round alike, even if a guard has made one of them compute eagerly.
        if result is self._exchange.result:
            return self.step.can_compile()
        return super()._may_compile_step(result)

    @contextlib.contextmanager
    def _use_own_noise(self) -> Iterator[None]:
        """Give each rank its own noise, and leave the stream that they share as it is."""
        iteration = self._progress.n_iters_performed
        if iteration != self._seeded_in:
            role = "loss", self._group, self._collective.rank, iteration
            self._seeded_in = iteration
            for generator in self._generators.values():
                generator.manual_seed(derive_seed(self._seed, *role))
        with contextlib.ExitStack() as stack:
            for device, generator in self._generators.items():
                stack.enter_context(swap_rng(get_default_generator(device), generator))
            yield

    def _share_denominators(self, own: Minibatch, count: int) -> None:
        denominators = self._denominators[:count].zero_()
        with contextlib.suppress(*REFUSALS):  # The loss itself then fails in the same way.
            denominators.copy_(self._count(own))
        # Where nothing is counted, the numerators are 0 too.
        mean = self._collective.sum(denominators) / self._collective.size
        denominators.copy_(mean.where(mean != 0, 1))

    def _report(self, obstacle: str) -> None:
        if obstacle not in self._reported:
            self._reported.add(obstacle)
            log_message(
                f"The loss of {self._group} cannot be divided among the ranks, because {obstacle}. "
                "Each rank computes the gradient of the whole minibatch, so the method is the "
                "same, but only collection is faster."
            )


class _PartOfLoss:
    """A function of a share of a minibatch, in the form that `CompiledFunction` compiles."""

    def __init__(self, whole: LossGradients):
        self.whole = whole

    @property
    def is_mixed_precision(self) -> bool:
        return self.whole.is_mixed_precision

    def guarded_objects(self) -> tuple[list[Any], list[Any]]:
        roots, shallow = self.whole.guarded_objects()
        return [self, *roots], shallow


class _Denominators(_PartOfLoss):
    """Returns the denominators of the loss's masked means. Compiled, it computes little else."""

    def __call__(self, sample: TensorDictBase) -> Tensor:
        denominators = []

        def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
            denominators.append(denominator.detach().to(torch.get_default_dtype()))
            return numerator / denominator.clamp(min=1e-9)

        with share_denominators(divide):
            self.whole.compute_losses(sample)
        return torch.stack(denominators)

    def tensors_to_verify(self, result: Tensor) -> list[Tensor]:
        return [result]


class _ShareGradients(_PartOfLoss):
    """Computes a `Share`, whose masked means divide by the mean of all ranks' denominators."""

    def __init__(self, whole: LossGradients, denominators: Tensor):
        super().__init__(whole)
        self.denominators = denominators

    def __call__(self, sample: TensorDictBase) -> Share:
        used: list[Tensor] = []

        def divide(numerator: Tensor, _: Tensor) -> Tensor:
            used.append(self.denominators[len(used)])
            return numerator / used[-1]

        with share_denominators(divide):
            values, td_errors, objectives = self.whole.compute_losses(sample)
        gradients = {name: self.whole.backward(name, terms) for name, terms in objectives.items()}
        return Share(values, td_errors, gradients)

    def tensors_to_verify(self, result: Share) -> list[Tensor]:
        return [g for each in result.gradients.values() for g in each if g is not None]
