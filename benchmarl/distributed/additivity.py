"""Decide whether a minibatch's loss is the mean of the losses of equal shares of it.

That holds if the loss treats each sample by itself, takes means over the samples, and combines
those linearly. A masked mean counts as one, since the ranks share its denominator. It does not
hold for batch norm, for a loss that standardizes within the minibatch, and for much else.

The loss is called on a prime number of samples, so that the dimension of samples can be told from
all others by its size, and each of torch's operations is followed. An operation that is not
recognized counts as not additive, which costs time and never changes a result.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import re
import sys
import traceback
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarl.algorithms.loss_utils import share_denominators
from benchmarl.compilation.trace.unobserved import unobserved
from benchmarl.provenance import is_library_file, is_user_code, is_user_file
from benchmarl.torch_internals import (
    FastDispatchMode,
    ModuleHookFunction,
    get_autograd_function,
    get_gradient_hooks,
    get_schema,
    pytree,
)

# These operations keep the samples apart, whichever dimension they are given.
_REARRANGING = {
    "cat",
    "stack",
    "clone",
    "copy",
    "_unsafe_view",
    "unsafe_split",
    "squeeze",
    "unsqueeze",
}
_LINEAR = {"add", "sub", "rsub", "neg", "sum", "mean", "_to_copy", *_REARRANGING}
_MEANS = {"mean", "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"}
_MEANS |= {"binary_cross_entropy_with_logits"}
_MEAN_REDUCTION = 1  # The code for `reduction="mean"`.
_CONSTANTS = {"full", "full_like", "new_full", "scalar_tensor", "fill", "linspace", "arange"}
# These have no `dim`, and torch does not tag them as pointwise. If their result still has the
# samples, they have kept them apart.
_SEPARATING = {"_to_copy", "fill", "zero", "masked_fill", "repeat", "floor_divide", *_MEANS}
_SEPARATING |= {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_prelu_kernel", "hardswish"}
_SEPARATING |= {"log_sigmoid_forward", "native_batch_norm"}
_SEPARATING |= {"_thnn_fused_gru_cell", "_thnn_fused_lstm_cell"}
# These take their first dimension for the batch.
_BATCH_FIRST = re.compile(
    r"convolution|native_group_norm|nll_loss_forward|diag_embed|upsample_.*|.*_(pool|pad)\dd.*"
)
_OWN_BACKWARD = "a hook or an autograd.Function may change its gradient"
_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
_READS |= {"equal", "allclose", "is_nonzero", "__contains__"}


class Kind(enum.Enum):
    """How a tensor depends on the samples."""

    CONSTANT = enum.auto()  # Not at all, like a weight.
    PER_SAMPLE = enum.auto()  # Each entry depends on one sample.
    SUM = enum.auto()  # The whole minibatch's value is the sum of the shares' values.
    MEAN = enum.auto()  # It is their mean.


class Mixed(NamedTuple):
    """The kind of a tensor that depends on several samples in any other way."""

    reason: str


class SampleFlow(FastDispatchMode):
    """Follows the samples through the operations of one call.

    Args:
        n_samples: A prime that divides no other dimension.
        inputs: The tensors of the minibatch, which the call may write into.
        other_call: The flow of a call with another number of samples. It shows which Python
            numbers depend on that.

    Attributes:
        obstacle: What rules out dividing the call, whichever of its results are used.
        n_denominators: The number of masked or weighted means.
    """

    def __init__(self, n_samples: int, inputs: Collection[Tensor], other_call: SampleFlow | None):
        super().__init__()
        self.obstacle: str | None = None
        self.n_denominators = 0
        self._n_samples = n_samples
        self._numbers = collections.Counter[Hashable]()
        self._other_numbers = None if other_call is None else other_call._numbers
        self._kinds: dict[Hashable, Kind | Mixed] = {}
        self._overwritten: dict[int, Kind | Mixed] = {}  # By storage, which views share.
        self._random: set[int] = set()
        self._temporary = set(map(_get_storage, inputs))
        self._alive: list[Tensor] = []  # Their addresses must not be used again.

    @contextlib.contextmanager
    def follow(self) -> Iterator[None]:
        """Follow the operations in the block."""
        with self, _ReadWatcher(self), share_denominators(self._divide):
            yield

    def get_kind(self, tensor: Tensor) -> Kind | Mixed:
        """Return how `tensor` depends on the samples."""
        kind = self._kinds.get(_identify(tensor))
        if not isinstance(kind, Mixed):
            kind = self._overwritten.get(_get_storage(tensor), kind)
        return kind or (Kind.PER_SAMPLE if self._list_sample_dims(tensor) else Kind.CONSTANT)

    def explain_unless_mean(self, tensor: Tensor) -> str | None:
        """Say why the mean of the ranks' values would not be the whole minibatch's, if so."""
        kind = self.get_kind(tensor)
        if isinstance(kind, Mixed):
            return kind.reason
        if kind not in (Kind.MEAN, Kind.CONSTANT):
            return "it is not a mean over the samples"
        return _OWN_BACKWARD if _has_own_backward(tensor) else None

    def has_rows(self, tensor: Tensor) -> bool:
        """Return whether `tensor` has one row for each sample."""
        return tensor.shape[:1] == (self._n_samples,)

    def note_read(self, name: str, tensor: Tensor, caller: str) -> None:
        """Note that Python reads a value, on which any later operation may depend."""
        # Libraries only branch on the samples to check them, as a distribution does.
        is_check = name in ("__bool__", "equal") or self.get_kind(tensor) is Kind.CONSTANT
        if is_user_file(caller) or not is_check:
            self.obstacle = self.obstacle or _explain("Python reads a tensor's value").reason

    @unobserved
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = get_schema(op), kwargs or {}
        name = schema.name.partition("::")[2].removesuffix("_")
        named = {each.name: each.default_value for each in schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        inputs = _list_tensors((args, kwargs))
        if name.endswith("_like") or name.startswith("new_"):  # Only the shape is read.
            inputs = []
        kinds = [self.get_kind(tensor) for tensor in inputs]
        mixed = next((kind for kind in kinds if isinstance(kind, Mixed)), None)
        mixed = mixed or self._check_numbers(op, name, named)
        if mixed is None and Kind.PER_SAMPLE in kinds and self._mixes(op, name, named, inputs[0]):
            mixed = _explain(f"`{name}` works across the samples")
        # Torch reads a tensor that is given in place of a number, such as a loss's `delta`.
        if name == "_local_scalar_dense" and inputs[0].is_floating_point():
            self.note_read(name, inputs[0], __file__)
        is_draw = torch.Tag.nondeterministic_seeded in op.tags
        is_random = is_draw or any(_get_storage(tensor) in self._random for tensor in inputs)

        result = op(*args, **kwargs)
        self._alive += inputs
        for output in _list_tensors(result):
            kind = mixed or self._classify(op, name, named, kinds, output)
            if is_draw and kind is Kind.CONSTANT:
                kind = _explain("all samples share a random number")
            storage = _get_storage(output)
            if is_random:
                self._random.add(storage)
            if schema.is_mutable and torch.Tag.inplace_view not in op.tags:
                if storage not in self._temporary:
                    self.obstacle = self.obstacle or _explain("it changes a stored tensor").reason
                if kind not in (Kind.CONSTANT, Kind.PER_SAMPLE):
                    self._overwritten[storage] = kind
            elif name == "lift_fresh" or storage not in map(_get_storage, inputs):
                self._temporary.add(storage)
            self._kinds[_identify(output)] = kind
            self._alive.append(output)
        if named.get("training") and "batch_norm" in name:
            self.obstacle = self.obstacle or _explain("it has batch norm").reason
        return result

    def _classify(
        self, op: Any, name: str, named: dict[str, Any], kinds: list[Kind | Mixed], output: Tensor
    ) -> Kind | Mixed:
        """Return the kind of an output, given inputs of which none is `Mixed`."""
        n_dims = len(self._list_sample_dims(output))
        pooled = [kind for kind in kinds if kind in (Kind.MEAN, Kind.SUM)]
        if n_dims > 1:
            return _explain(f"`{name}` pairs the samples with each other")
        if pooled and (n_dims or Kind.PER_SAMPLE in kinds):
            return _explain("each sample depends on a statistic of the minibatch")
        if pooled:
            is_scaled = len(pooled) == 1 and (
                name == "mul" or (name == "div" and kinds[0] in pooled)
            )
            is_linear = (name in _LINEAR or is_scaled) and not named.get("rounding_mode")
            if op.is_view or (is_linear and output.is_floating_point() and Kind.SUM not in pooled):
                return pooled[0]
            if Kind.SUM in pooled:
                return _explain(f"`{name}` takes a sum over the samples, and not a mean")
            return _explain(f"`{name}` is not linear in a mean over the samples")
        if n_dims:
            return Kind.PER_SAMPLE
        if Kind.PER_SAMPLE not in kinds:
            return Kind.CONSTANT
        if name in _MEANS and named.get("reduction", _MEAN_REDUCTION) == _MEAN_REDUCTION:
            return Kind.MEAN
        return Kind.SUM if name == "sum" else _explain(f"`{name}` works across the samples")

    def _mixes(self, op: Any, name: str, named: dict[str, Any], first: Tensor) -> bool:
        """Return whether an operation may move values between samples and still keep the shape."""
        sample_dims = self._list_sample_dims(first)
        if name in ("index", "index_put"):
            indices = named["indices"]
            masks = all(each is None or each.dtype == torch.bool for each in indices)
            if masks and name == "index_put" and named["values"].ndim == 0:
                return False
            before = indices[: sample_dims[0] + 1] if sample_dims else ()
            return masks or any(each is not None for each in before)
        if torch.Tag.dynamic_output_shape in op.tags or name in ("take", "put", "masked_scatter"):
            return True
        if op.is_view or name in _REARRANGING or name in ("sum", "mean"):
            return False
        if "attention" in name:
            return first.ndim - 2 in sample_dims
        if name == "embedding":
            return bool(sample_dims)
        if "normalized_shape" in named:
            return any(dim >= first.ndim - len(named["normalized_shape"]) for dim in sample_dims)
        if name == "constant_pad_nd":  # It has two widths for each dimension, from the last.
            return any(any(named["pad"][2 * (first.ndim - 1 - d) :][:2]) for d in sample_dims)
        if _BATCH_FIRST.fullmatch(name):
            return sample_dims != [0]
        if "dim" in named or "dims" in named:
            dims = named.get("dim", named.get("dims"))
            dims = [dims] if isinstance(dims, int) else dims or []
            is_flattened = name == "roll" and not dims
            return is_flattened or any(dim % max(first.ndim, 1) in sample_dims for dim in dims)
        is_elementwise = {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded} & {*op.tags}
        return not (is_elementwise or name in _SEPARATING)

    def _check_numbers(self, op: Any, name: str, named: dict[str, Any]) -> Mixed | None:
        """Return `Mixed` if the operation computes with a number that the other call lacked."""
        if name == "lift_fresh" and named["self"].numel() == 1:
            numbers = [named["self"].item()]
        elif torch.Tag.pointwise in op.tags or name in _CONSTANTS:
            numbers = [value for value in named.values() if isinstance(value, int | float)]
        else:
            return None
        keys, other = [(name, repr(number)) for number in numbers], self._other_numbers
        self._numbers.update(keys)
        if other is None or all(self._numbers[key] <= other[key] for key in keys):
            return None
        return _explain("it computes with the number of samples")

    @unobserved
    def _divide(self, numerator: Tensor, denominator: Tensor) -> Tensor:
        """Stand in for the division of a masked mean."""
        kinds = {self.get_kind(numerator), self.get_kind(denominator)}
        result = numerator / denominator.clamp(min=1e-9)
        self.n_denominators += 1
        if _get_storage(denominator) in self._random:  # It is computed in a pass of its own.
            self._kinds[_identify(result)] = _explain("the mask of a mean is random")
        elif denominator.requires_grad:
            self._kinds[_identify(result)] = _explain("the weights of a mean are learned")
        elif kinds in ({Kind.SUM}, {Kind.MEAN}):
            self._kinds[_identify(result)] = Kind.MEAN
        elif mixed := [kind for kind in kinds if isinstance(kind, Mixed)]:
            self._kinds[_identify(result)] = min(mixed)
        return result

    def _list_sample_dims(self, tensor: Tensor) -> list[int]:
        """Return the dimensions that hold the samples. One that holds their pairs comes twice."""
        factors = self._n_samples, self._n_samples**2
        return [d for d, size in enumerate(tensor.shape) for f in factors if size and size % f == 0]


class _ReadWatcher(TorchFunctionMode):
    """Reports what may not pass through torch's dispatcher: reads of a value, and new hooks."""

    def __init__(self, flow: SampleFlow):
        super().__init__()
        self._flow = flow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READS:
            self._note(name, args[0])
        elif name == "register_hook":
            self._flow.obstacle = self._flow.obstacle or _OWN_BACKWARD
        return func(*args, **(kwargs or {}))

    @unobserved
    def _note(self, name: str, tensor: Tensor) -> None:
        files = (file for file, _ in _walk_stack() if not file.endswith(_PYTHON_WRAPPERS))
        self._flow.note_read(name, tensor, next(files))


# `np.asarray(tensor)` and the like pass through these files of torch's.
_PYTHON_WRAPPERS = ("torch/_tensor.py", "torch/overrides.py")


def _walk_stack() -> Iterator[tuple[str, int]]:
    """Yield the file and the line of each caller, innermost first, apart from this analysis."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if (file := frame.f_code.co_filename) != __file__ and Path(file).name != "unobserved.py":
            yield file, line


def _explain(reason: str) -> Mixed:
    """Return `Mixed`, with the innermost line that is the user's or this package's."""
    file, line = next(each for each in _walk_stack() if not is_library_file(each[0]))
    return Mixed(f"{reason} ({Path(file).name}:{line})")


def _has_own_backward(loss: Tensor) -> bool:
    """Return whether the user's code runs in the backward pass, which the analysis does not see.

    It would get the gradients of a share, which are also larger than the whole minibatch's.
    """
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        function, weight = get_autograd_function(node), getattr(node, "variable", None)
        if function and (is_user_code(function) or function is ModuleHookFunction):
            return True
        if weight is not None and get_gradient_hooks(weight):
            return True
        waiting += [following for following, _ in node.next_functions]
    return False


def _list_tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def _identify(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _get_storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
