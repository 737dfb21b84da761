"""Check that a run that is stopped and resumed equals an uninterrupted one."""

import shutil
from pathlib import Path

import pytest

from benchmarl.experiment import Experiment
from support.helpers import assert_differ, assert_same, outcome, python, tiny, weights

BOTH_WAYS = pytest.mark.parametrize(
    "compile", ["never", pytest.param("always", marks=pytest.mark.slow)]
)
RESUME_ALL = """
import sys
from benchmarl.experiment import Experiment
for folder in sys.argv[1:]:
    Experiment.reload_from_file(folder, {"max_n_iters": 4}).run()
"""


def train_and_restore(task, algorithm="mappo", callbacks=list, **config):
    """Check that a run that is stopped halfway and rebuilt ends like an uninterrupted one.

    The arguments are those of `tiny`, but `callbacks` makes new callbacks for each of the runs.
    Returns the uninterrupted run.
    """
    uninterrupted = tiny(task, algorithm, callbacks=callbacks(), **config)
    uninterrupted.run()
    half = tiny(task, algorithm, callbacks=callbacks(), **config | {"max_n_iters": 2})
    half.run()
    rest = tiny(task, algorithm, callbacks=callbacks(), restore_file=half.folder_name, **config)
    rest.run()
    assert_same(outcome(uninterrupted.folder_name), outcome(rest.folder_name))
    return uninterrupted


def check_split_equals_straight(cases, *, new_process=False, imports=(), at_half=None):
    """Check that each run, resumed from a copy of its folder halfway, ends with the same bits.

    This trains six iterations for each case, where `train_and_restore` trains eight. The runs are
    rebuilt from their checkpoints alone, so they can have no callbacks and no factories.

    Args:
        cases: The keyword arguments of `tiny`, by a name for the case.
        new_process: Whether to resume in one other process, which first imports `imports`.
        imports: The modules that define the runs' own classes.
        at_half: A function that is called with each experiment when it is saved.

    Returns:
        The uninterrupted runs, by name.
    """
    runs, copies = {}, {}
    for name, arguments in cases.items():
        run = runs[name] = tiny(**arguments)
        run.step()
        run.step()
        run.save_checkpoint()
        if at_half is not None:
            at_half(run)
        copies[name] = shutil.copytree(run.folder_name, Path("halves", run.name))
        weights_at_half = weights(run)
        run.run()
        assert_differ(weights_at_half, weights(run))
    if new_process:
        script = "".join(f"import {module}\n" for module in imports) + RESUME_ALL
        python("-c", script, *copies.values())
    else:
        for folder in copies.values():
            Experiment.reload_from_file(folder).run()
    for name, run in runs.items():
        assert_same(outcome(run.folder_name), outcome(copies[name]), str(name))
    return runs
