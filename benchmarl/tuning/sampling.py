"""Ask Optuna for new settings, and for which settings mattered.

Optuna's study is built anew from the record each time, in memory. Its own storage would not do: a
trial's value changes as tasks are rescaled, and a sampler's random state is not stored. As it is,
a round's settings follow from the earlier results and the seed alone.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarl.errors import MissingPackageError, require
from benchmarl.tuning.record import StudyRecord
from benchmarl.tuning.space import Choice, Space

if TYPE_CHECKING:
    import optuna

# Settings are drawn at random until this many trials have a result: those of the first round.
N_RANDOM_TRIALS = 8
# A draw is repeated if it was tried before: first by the model, and then at random.
_DRAWS = {"model": 2, "random": 1000}


def require_optuna() -> None:
    """Raise `MissingPackageError` unless a current Optuna is installed."""
    require("optuna", "Tuning")
    if int((version := metadata.version("optuna")).partition(".")[0]) < 5:
        raise MissingPackageError(
            f"Tuning needs Optuna 5, but {version} is installed, as hydra-optuna-sweeper demands. "
            "Run: pip install 'optuna>=5,<6'"
        )


def propose_settings(
    space: Space, record: StudyRecord, count: int, seed: int
) -> list[dict[str, Any]]:
    """Return `count` settings that no trial has had, or fewer if the space has no more."""
    import optuna

    tried = [trial.settings for trial in record.trials]
    state, other = np.random.SeedSequence([seed, len(tried)]).generate_state(2).tolist()
    with _quiet():
        # A Gaussian process needs fewer trials than TPE, and a study has only a few dozen.
        sampler = optuna.samplers.GPSampler(seed=state, n_startup_trials=N_RANDOM_TRIALS)
        studies = {
            "model": _build_study(space, record, sampler),
            "random": optuna.create_study(sampler=optuna.samplers.RandomSampler(other)),
        }
        for _ in range(count):
            # A draw stays "running", so the model keeps the next ones of the round away from it.
            draws = (_draw(space, studies[name]) for name, n in _DRAWS.items() for _ in range(n))
            if (new := next((each for each in draws if each not in tried), None)) is None:
                break
            tried.append(new)
    return tried[len(record.trials) :]


def estimate_importances(space: Space, record: StudyRecord) -> dict[str, float]:
    """Return each setting's share in what set the best third of the trials apart, by PED-ANOVA.

    The result is empty if there are too few trials, or if their scores are all the same.
    """
    import optuna

    with _quiet():
        study = _build_study(space, record, None)
        if len(study.trials) < N_RANDOM_TRIALS or len({t.value for t in study.trials}) < 2:
            return {}
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=1 / 3)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _build_study(space: Space, record: StudyRecord, sampler: Any) -> optuna.Study:
    """Return a study of the trials within the space. Their values are predicted final scores."""
    import optuna

    study = optuna.create_study(direction="maximize", sampler=sampler)
    scored = [trial for trial in record.trials if trial.state in ("stopped", "finished")]
    values = {trial.number: record.predict_final_score(trial) for trial in scored}
    # The poorest trials and the failed ones count alike. Otherwise the model would explain how bad
    # a disaster was, and take the differences among good trials for noise.
    floor = float(np.quantile(list(values.values()) or [0], 0.25))
    for trial in record.trials:
        if trial.state != "running" and all(trial.settings[key] in space[key] for key in space):
            params = {
                key: kind.values.index(value) if isinstance(kind, Choice) else value
                for key, kind in space.items()
                for value in [trial.settings[key]]
            }
            value = max(values.get(trial.number, floor), floor)
            study.add_trial(
                optuna.create_trial(params=params, distributions=_convert(space), value=value)
            )
    return study


def _draw(space: Space, study: optuna.Study) -> dict[str, Any]:
    params = study.ask(_convert(space)).params
    return {
        key: kind.values[params[key]] if isinstance(kind, Choice) else kind.round(params[key])
        for key, kind in space.items()
    }


def _convert(space: Space) -> dict[str, Any]:
    """Return Optuna's distributions. A choice is by index, since its values may be lists."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    result: dict[str, Any] = {}
    for key, kind in space.items():
        if isinstance(kind, Choice) and kind.is_ordered:
            result[key] = IntDistribution(0, len(kind.values) - 1)
        elif isinstance(kind, Choice):
            result[key] = CategoricalDistribution(range(len(kind.values)))
        elif kind.step is None:
            result[key] = FloatDistribution(kind.low, kind.high, kind.is_log)
        else:
            result[key] = IntDistribution(int(kind.low), int(kind.high), kind.is_log, kind.step)
    return result


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence Optuna's notices of new studies, experimental features and optional packages."""
    import optuna

    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            yield
    finally:
        optuna.logging.set_verbosity(before)
