"""Compile one graph with Inductor. Runs as its own process: see `cache`."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from filelock import FileLock
from torch._inductor.ir import TensorBox
from torch._inductor.lowering import register_lowering
from torch._inductor.mkldnn_ir import LinearUnary
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarl.compilation.graph import define


def cheap_tanh(x: torch.Tensor) -> torch.Tensor:
    """tanh within 2e-7, several times as fast as the library's."""
    return 2 * torch.sigmoid(2 * x) - 1


def onednn_product(x: torch.Tensor, y: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """`x @ y + bias`. Small products, and those of a transposed `x`, gain nothing."""
    is_large = min(*x.shape, y.shape[1]) >= 128
    if not (is_large and x.is_contiguous() and x.dtype == torch.float32):
        return NotImplemented
    return torch.ops.mkldnn._linear_pointwise(x, y.t(), bias, "none", [], "")


def onednn_addmm(bias: torch.Tensor, x: torch.Tensor, y: torch.Tensor, **factors: float) -> Any:
    return NotImplemented if factors or bias.shape != y.shape[1:] else onednn_product(x, y, bias)


def faster_kernels() -> dict[Any, Callable]:
    """Chosen by the processor's features. Timing them would choose differently on a restore."""
    aten = torch.ops.aten
    kernels: dict[Any, Callable] = {aten.tanh.default: cheap_tanh}
    # MKL leaves AVX-512 unused on AMD.
    features = torch.cpu.get_capabilities()
    if (
        "AMD" in features["cpu_name"]
        and features.get("avx512_f")
        and torch.backends.mkldnn.is_available()
    ):
        # Inductor's own lowering of this operation takes constant weights only.
        register_lowering(torch.ops.mkldnn._linear_pointwise.default, type_promotion_kind=None)(
            lambda *arguments: TensorBox.create(LinearUnary.create(*arguments))
        )
        kernels |= {aten.mm.default: onednn_product, aten.addmm.default: onednn_addmm}
    return kernels


def build(source: str, layouts: list, options: dict, library: Path) -> None:
    inputs = tuple(
        torch.empty_strided(shape, stride, dtype=getattr(torch, dtype))
        for shape, stride, dtype in layouts
    )
    with torch.no_grad(), tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        module = make_fx(define(source), faster_kernels(), tracing_mode="fake")(*inputs)
        built = Path(scratch, library.name)
        options = {**options, "aot_inductor.output_path": str(built)}
        torch._inductor.aot_compile(module, inputs, options=options)
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(library)


def main() -> None:
    library = Path(sys.argv[1])
    request = json.load(sys.stdin)
    torch.set_num_threads(request["threads"])
    # Whoever comes second waits, and then finds the work done.
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            build(request["source"], request["layouts"], request["options"], library)


if __name__ == "__main__":
    main()
