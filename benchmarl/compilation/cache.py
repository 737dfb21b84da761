"""Compiled graphs on disk, shared by runs, seeds and processes."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from benchmarl.compilation.graph import Graph, Kernel
from benchmarl.compilation.recorder import Unavailable

_BUILDER = Path(__file__).with_name("build.py")
_OPTIONS = {
    # Each of these costs more compile time than it gives back.
    "aot_inductor.precompile_headers": False,
    "aot_inductor.enable_line_tables": False,
}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "benchmarl")
    return Path(os.environ.get("BENCHMARL_CACHE_DIR") or default).absolute()


def processor() -> str:
    """A name for the processor's model and features, which decide the kernels."""
    features = dict(torch.cpu.get_capabilities())
    flags = sorted(name for name, present in features.items() if present is True)
    digest = hashlib.sha256(" ".join(flags).encode()).hexdigest()[:8]
    return f"{features.get('cpu_name')} ({torch.backends.cpu.get_cpu_capability()}, {digest})"


def _keep_freed_memory() -> None:
    """glibc returns a graph's buffers to the system after each call, at a quarter of its time."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 64 << 20)
        mallopt(mmap_threshold, 16 << 20)


class CachedLibrary:
    """The compiled form of one graph, for this torch, processor and thread count."""

    def __init__(self, graph: Graph):
        layouts = [
            (shape, stride, str(dtype).removeprefix("torch."))
            for shape, stride, dtype in graph.layouts
        ]
        self._request = json.dumps(
            {
                "source": graph.source,
                "layouts": layouts,
                "options": _OPTIONS,
                "threads": torch.get_num_threads(),
            }
        )
        identity = [self._request, torch.__version__, processor(), _BUILDER.read_text()]
        self.path = cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.so"

    def build(self) -> None:
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if shutil.which(compiler) is None:
            raise Unavailable(f"there is no C++ compiler ({compiler}); install one or set CXX")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Unavailable(f"{error}; set BENCHMARL_CACHE_DIR to another folder") from error
        # A process of its own keeps Inductor's memory out of the run. A session of its
        # own keeps Ctrl-C from it, which would turn a compiled run into a plain one.
        # A scheduler signals every process of a job, hence the second attempt.
        for _ in range(2):
            result = subprocess.run(
                [sys.executable, "-m", "benchmarl.compilation.build", str(self.path)],
                input=self._request,
                capture_output=True,
                text=True,
                cwd=Path(__file__).parents[2],
                start_new_session=True,
            )
            if result.returncode >= 0:
                break
        if result.returncode != 0:
            log = self.path.with_suffix(".log")
            try:
                log.write_text(result.stderr)
            except OSError as error:
                raise Unavailable(f"{error}; set BENCHMARL_CACHE_DIR to another folder") from error
            raise Unavailable(f"Inductor failed; its output is in {log}")

    def load(self) -> Kernel:
        _keep_freed_memory()
        try:
            return torch._C._aoti.AOTIModelContainerRunnerCpu(str(self.path), 1).run
        except RuntimeError as error:
            raise Unavailable(f"{self.path} does not load; delete it") from error
