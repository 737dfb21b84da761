"""Install the simulated GPU when torch is imported. Python runs this file if it is on the path."""

import ctypes
import functools
import importlib.machinery
import os
import sys

SELECTION = "benchmarl.compilation.backends.selection"


def import_torch(execute):
    # Torch looks for CUDA once, while it is imported.
    ctypes.CDLL(os.environ["SIMULATED_GPU_LIBRARY"]).register_device()
    execute()
    importlib.import_module("simulated_cuda")


def import_back_ends(execute):
    execute()
    sys.modules[SELECTION].find_driver = make_driver


@functools.cache
def make_driver(device):
    return importlib.import_module("support.emulated_cuda").EmulatedDriver(device)


HOOKS = {"torch": import_torch, SELECTION: import_back_ends}


class HookedImports:
    """Waits for these imports, so that a process that never needs torch still does not load it."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in HOOKS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: HOOKS[name](lambda: execute(module))
        return spec


sys.meta_path.insert(0, HookedImports)
