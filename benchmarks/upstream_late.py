"""Run upstream BenchMARL's command line on `EarlyEnds`, in place of the VMAS task that it names.

Upstream has no option for a scenario of one's own, so this changes what VMAS loads for it.
"""

import importlib
import runpy
import types

from early_ends import EarlyEnds

if __name__ == "__main__":
    scenarios = importlib.import_module("vmas.scenarios")  # The attribute of that name is a list.
    scenarios.load = lambda name: types.SimpleNamespace(Scenario=EarlyEnds)
    runpy.run_module("benchmarl.run", run_name="__main__", alter_sys=True)
