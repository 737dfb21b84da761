"""The `benchmarl run --from RUN` command. The settings come from the run, so Hydra has no part."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarl.cli.train import announce
from benchmarl.configuration.overrides import expand_overrides, normalize_overrides, parse_value
from benchmarl.errors import ConfigError
from benchmarl.formatting import log_message
from benchmarl.startup import preload

FROM, SAVED_CODE = "--from", "--saved-code"


def repeat_run(
    sources: Sequence[str], arguments: Sequence[str], import_modules: Callable[[], None]
) -> None:
    """Train a saved run again from its start.

    Args:
        sources: The values of `--from`.
        arguments: The overrides, and perhaps `--saved-code`.
        import_modules: Imports the modules that were given to `--import`.
    """
    if len(sources) != 1:
        raise ConfigError(f"Give one run, as in `benchmarl run {FROM} RUN`.")
    uses_copy = SAVED_CODE in arguments
    overrides = _parse_overrides([word for word in arguments if word != SAVED_CODE])
    preload("benchmarl.hydra_config")
    from benchmarl.environments.vmas.common import resolve_scenario
    from benchmarl.experiment.repetition import Repetition
    from benchmarl.hydra_config import load_callbacks_from_hydra
    from benchmarl.saved_runs import past_code
    from benchmarl.saved_runs.past_run import PastRun

    old = PastRun.open(Path(sources[0]).expanduser().resolve())
    with past_code.put_copy_on_path(old) if uses_copy else contextlib.nullcontext():
        import_modules()
        callbacks = None
        if "callbacks" in overrides:
            callbacks = load_callbacks_from_hydra(overrides.pop("callbacks"))
        if "task.scenario" in overrides:
            overrides["task.scenario"] = resolve_scenario(overrides["task.scenario"])
        if uses_copy:
            past_code.import_saved_code(old, with_callbacks=callbacks is None)
        repetition = Repetition(old, overrides, callbacks)
        for line in repetition.describe():
            log_message(line)
        announce(repetition.experiment)
        repetition.run()


def _parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the value of each `KEY=VALUE` by its key. As in Hydra, the last of a key wins."""
    overrides = {}
    for argument in arguments:
        key, equals, _ = argument.partition("=")
        if argument.startswith(("-", "~")) or not equals:
            raise ConfigError(
                f"{argument} cannot be combined with {FROM}, which takes only KEY=VALUE, --import "
                f"and {SAVED_CODE}."
            )
        if [len(axis) for axis in expand_overrides(normalize_overrides([argument]))] != [1]:
            raise ConfigError(f"{FROM} trains one run, so give {key} one value.")
        name, value = key.lstrip("+"), parse_value(argument)
        if name in ("task.factory", "task.scenario"):
            overrides[name] = str(value)
        else:
            overrides[key if name.startswith("task.") else name] = value
    return overrides
