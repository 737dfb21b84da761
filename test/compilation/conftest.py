"""Fixtures that choose which parts of a run are compiled, and with which back end."""

import pytest
import torch

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.backends import selection
from support.emulated_cuda import emulate_on_cpu


def compile_only(monkeypatch, *prefixes):
    initialize = Compiler.__init__

    def initialize_some(self, part, *, enabled, **settings):
        initialize(self, part, enabled=enabled and part.startswith(prefixes), **settings)

    monkeypatch.setattr(Compiler, "__init__", initialize_some)


@pytest.fixture
def compile_only_steps(monkeypatch):
    compile_only(monkeypatch, "Collection", "Evaluation")


@pytest.fixture
def compile_only_updates(monkeypatch):
    compile_only(monkeypatch, "The update")


@pytest.fixture
def cuda_driver(monkeypatch):
    """Compile for CUDA, and run the kernels on the CPU."""
    return emulate_on_cpu(monkeypatch)


BACKENDS = ["cpu", pytest.param("cuda", marks=pytest.mark.slow)]


@pytest.fixture(params=[*BACKENDS, "gpu"] if torch.cuda.is_available() else BACKENDS)
def each_backend(request, monkeypatch):
    """On a GPU, the back end copies the test's tensors to the device and back."""
    if request.param == "gpu":
        driver = selection.find_driver(torch.empty(0, device="cuda").device)
        monkeypatch.setattr(selection, "select_driver", lambda _: driver)
    if request.param == "cuda":
        request.getfixturevalue("cuda_driver")
