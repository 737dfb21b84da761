"""A callback with which `gpu.py` times a group of runs, whose own timers overlap."""

import time

from benchmarl.experiment import Callback

CLOCK_FILE = "clock.txt"


class IterationClock(Callback):
    """Appends the time at which each iteration ends to a file in the run's folder."""

    def on_iteration_end(self, metrics: dict) -> None:
        with open(self.experiment.folder_name / CLOCK_FILE, "a", encoding="utf-8") as file:
            print(time.monotonic(), file=file)
