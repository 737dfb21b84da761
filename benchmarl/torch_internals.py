"""Every private API of PyTorch that this package uses.

PyTorch may rename or remove these in any release, so no other module names them. After an upgrade,
this is the only file to repair, and `test/compilation/test_torch_internals.py` says what broke.

The names here are simple aliases wherever possible, because several are called in every step.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer
from torch.utils import _python_dispatch, _pytree

# Nested containers of tensors.
pytree = _pytree

# Operators.
OpOverload = torch._ops.OpOverload
# The namespace of the functions that `torch` exports from C++, such as `torch.add`.
VariableFunctions = torch._C._VariableFunctions
# `copy_tensors(targets, sources)` copies a whole list in one call.
copy_tensors = torch._foreach_copy_
clone_tensors = getattr(torch, "_foreach_clone", lambda tensors: list(map(Tensor.clone, tensors)))
# The operators with which a TensorDict changes all its tensors, and their forms for one tensor.
LIST_OPERATORS: dict[Callable, Callable] = {
    torch._foreach_copy_: Tensor.copy_,
    torch._foreach_lerp_: Tensor.lerp_,
}
# Return an `OpOverload`'s schema: its arguments, its results, and whether it mutates.
get_schema: Callable[[Any], torch.FunctionSchema] = operator.attrgetter("_schema")
# Return the C++ function behind an `OpOverload`, which saves one Python frame per call.
get_cpp_function: Callable[[Any], Callable[..., Any]] = operator.attrgetter("_op")

# Tensors.
# Return a tensor's version counter, which in-place operations increment.
get_version: Callable[[Tensor], int] = operator.attrgetter("_version")
# The function that a `TorchFunctionMode` is given for the statement `tensor.data = value`.
set_tensor_data = vars(torch._C.TensorBase)["data"].__set__
# `make_tensor_subclass(cls, data)` wraps a tensor without calling the constructor of `cls`.
make_tensor_subclass = Tensor._make_subclass
ScriptObject = torch._C.ScriptObject

# Return a number that changes whenever a dict is modified. Dynamo's guards rely on it too.
get_dict_version: Callable[[dict], int] = torch._C._dynamo.guards.dict_version

# Dispatch modes.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
get_current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
disable_dispatch_modes = _python_dispatch._disable_current_modes
DisableTorchDispatch = torch._C._DisableTorchDispatch
DisableTorchFunction = torch._C.DisableTorchFunction


def is_dispatch_excluded() -> bool:
    """Return whether torch is hiding operations from dispatch modes, as a constructor does."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


class FastDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not pay for switching Dynamo off around every operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Hooks. Each table maps a handle's id to a hook.
GLOBAL_MODULE_HOOKS = (
    torch_module._global_backward_hooks,
    torch_module._global_forward_hooks,
    torch_module._global_forward_pre_hooks,
)
# The attributes of a module that hold its tables.
MODULE_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)
# Return the table that `tensor.register_hook` fills, or None. Guards call this for each parameter.
get_gradient_hooks: Callable[[Tensor], Mapping[int, Callable] | None] = operator.attrgetter(
    "_backward_hooks"
)
# The `autograd.Function` through which a module's backward hooks are called.
ModuleHookFunction = torch.nn.modules._functions.BackwardHookFunction


def get_autograd_function(node: Any) -> type | None:
    """Return the `autograd.Function` that has made a node of the graph, if it is in Python."""
    return getattr(node, "_forward_cls", None)


def get_module_hooks(module: nn.Module) -> list[Mapping[int, Callable]]:
    """Return the tables of a module's forward and backward hooks."""
    return [getattr(module, name) for name in MODULE_HOOK_TABLES]


def get_post_accumulate_hooks(tensor: Tensor) -> Mapping[int, Callable]:
    """Return the table that `tensor.register_post_accumulate_grad_hook` fills."""
    return tensor._post_accumulate_grad_hooks or {}


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `optimizer.step()` calls any hook, be it global or the optimizer's own."""
    return bool(
        torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
    )


@contextlib.contextmanager
def disable_distribution_validation() -> Iterator[None]:
    """Stop distributions from checking their arguments' values, in all threads, inside the block.

    In a traced graph, each of those checks would become a guard that runs on every call.
    """
    previous = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(previous)


def name_arguments(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call under the names that the operator's schema gives them."""
    names = (argument.name for argument in get_schema(operator).arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def find_out_variant(operator: Any) -> OpOverload | None:
    """Return the form of a product or a pointwise operator that writes its result into `out`."""
    if not isinstance(operator, OpOverload) or not hasattr(operator.overloadpacket, "out"):
        return None
    is_product = operator.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm")
    variant = operator.overloadpacket.out
    ours, its = ([(a.name, a.type) for a in get_schema(x).arguments] for x in (operator, variant))
    fits = its[:-1] == ours and its[-1][0] == "out" and not get_schema(operator).is_mutable
    return variant if fits and (is_product or torch.Tag.pointwise in operator.tags) else None


def clear_cublas_workspaces() -> None:
    """Make cuBLAS allocate its workspace anew. Only a CUDA build of torch has this."""
    torch._C._cuda_clearCublasWorkspaces()
