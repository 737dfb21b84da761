"""Install the simulated GPU when torch is imported. Python runs this file if it is on the path."""

import ctypes
import importlib.machinery
import os
import sys


class InstallWithTorch:
    """An import hook, so that a process that never imports torch still does not."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def import_both(module):
            # Torch looks for CUDA once, while it is imported.
            ctypes.CDLL(os.environ["SIMULATED_GPU_LIBRARY"]).register_device()
            import_torch(module)
            importlib.import_module("simulated_cuda")

        spec.loader.exec_module = import_both
        return spec


sys.meta_path.insert(0, InstallWithTorch)
