"""The parts of CUDA source that all of our kernels share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarl.provenance import PACKAGE

# Small blocks spread the few lanes of a simulator over more multiprocessors.
BLOCK_SIZE = 64
C_TYPES = {
    torch.float32: "float",
    torch.bool: "unsigned char",
    torch.int32: "int",
    torch.int64: "long long",
}


class Job(NamedTuple):
    """Statements that run once for each value of the variable `lane`."""

    lanes: int
    statements: list[str]


def count_blocks(threads: int) -> int:
    return math.ceil(threads / BLOCK_SIZE)


def read_source(name: str) -> str:
    """Return the text of a file in this folder."""
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def add_headers(source: str) -> str:
    """Return a complete translation unit, which includes no file."""
    operations = (PACKAGE / "compilation" / "lanes" / "operations.h").read_text(encoding="utf-8")
    return "\n".join(
        [f"#define BLOCK_SIZE {BLOCK_SIZE}", operations, read_source("lane.cuh"), source]
    )


def render_kernel(name: str, jobs: Sequence[Job]) -> tuple[str, int]:
    """Return a kernel in which each job has some of the blocks, and the number of its blocks.

    The statements find the addresses of their buffers in `b`, and may set `failed`.
    """
    lines = [
        f"KERNEL({name}) {{",
        "  if (!is_active(FRAME, condition)) return;",
        "  const Word* b = FRAME + start;",
        "  bool failed = false;",
    ]
    blocks = 0
    for lanes, statements in jobs:
        first, blocks = blocks, blocks + count_blocks(lanes)
        lines += [
            f"  {'else ' if first else ''}if (blockIdx.x < {blocks}) {{",
            f"    const int lane = (blockIdx.x - {first}) * BLOCK_SIZE + threadIdx.x;",
            f"    if (lane >= {lanes}) return;",
            *(f"    {statement}" for statement in statements),
            "  }",
        ]
    return "\n".join([*lines, "  if (failed) stop(FRAME, number);", "}", ""]), blocks
