"""Hyperparameter search: a study tries settings, and ends with a preset and a page.

- `study` checks the request, and orders the rest. `tune` is its entry point.
- `space` reads ranges, and `default_spaces` has those of each family of algorithms.
- `search` decides which trials train, and for how long. `sampling` asks Optuna for their settings.
- `trial_runs` trains a trial's runs on the workers of a sweep, and reads their scores.
- `record` is all of a study's state, in `study.yaml`. `page` shows it.
"""

from benchmarl.tuning.record import Trial
from benchmarl.tuning.study import StudyResults, tune

__all__ = ["StudyResults", "Trial", "tune"]
