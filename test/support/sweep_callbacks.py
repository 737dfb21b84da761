"""Callbacks that the workers of a sweep import."""

import os
import signal
import time
from pathlib import Path

import torch

from benchmarl.compilation.backends.cpu.routine import NativeRoutine
from benchmarl.experiment import Callback


class Gate(Callback):
    """Holds a run in mid-iteration while a file such as `gate_1_3` names its seed and iteration."""

    def on_batch_collected(self, batch):
        assert torch.get_num_threads() == 1
        gate = Path(f"gate_{self.experiment.seed}_{self.experiment.n_iters_performed}")
        if gate.exists():
            (held := Path(f"held.{os.getpid()}")).touch()
            while gate.exists():
                time.sleep(0.02)
            held.unlink()


class Trouble(Callback):
    """While the file `trouble` exists, raises an error in seed 0 and kills the worker of seed 1."""

    def on_batch_collected(self, batch):
        seed, iteration = self.experiment.seed, self.experiment.n_iters_performed
        if iteration == 3 and Path("trouble").exists():
            if seed == 0:
                raise ZeroDivisionError("in my callback")
            if seed == 1:
                os.kill(os.getpid(), signal.SIGKILL)


class ParkingGate(Gate):
    """Also makes the runs of its process park at their routines, as they do on a GPU."""

    def on_setup(self):
        NativeRoutine.signature = "any"


class IndexesOutOfRange(Callback):
    """Makes a kernel of seed 1 fail its assertion on the GPU."""

    def on_batch_collected(self, batch):
        if self.experiment.seed == 1:
            torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].item()
