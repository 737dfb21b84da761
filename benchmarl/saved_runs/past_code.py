"""Find the user's classes for a run that is trained again, in their modules or in the run's copy.

A run folder may come from anyone. Only `import_saved_code` imports what the folder names, and it is
called only if the user asks for that.
"""

from __future__ import annotations

import ast
import contextlib
import importlib
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarl.callbacks import Callback
from benchmarl.errors import CheckpointError, ConfigError, RecordError
from benchmarl.formatting import log_message
from benchmarl.provenance import read_as_imported
from benchmarl.saved_runs import config_io
from benchmarl.saved_runs.past_run import PastRun
from benchmarl.storage.provenance_record import hash_source, read_archive

SAVED_CODE = "--saved-code"
_MAIN = "__main__"
_MAIN_GUARD = re.compile(rb"""^if\W+(__name__\W+==\W+__main__|__main__\W+==\W+__name__)""", re.M)
# These are imported when they are needed, or the class is refused in any case.
_NOT_THE_USERS = ("benchmarl", "torch", "torchrl", "tensordict", "torch_geometric", "vmas")


@contextlib.contextmanager
def put_copy_on_path(run: PastRun) -> Iterator[None]:
    """Make imports find the run's copy of its source files first, in a temporary folder."""
    files = _read_copy(run)
    if withheld := ", ".join(map(str, run.last_start.withheld_files)):
        log_message(f"Using your own {withheld}, which the run's copy leaves out for its secrets.")
    with tempfile.TemporaryDirectory(prefix="benchmarl_source_") as folder:
        for name, content in files.items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            sys.path.remove(folder)


def import_saved_code(run: PastRun, *, with_callbacks: bool) -> None:
    """Import the modules of the copy that define the run's classes. This runs their code."""
    files, missing = _read_copy(run), _list_missing_modules(run, with_callbacks)
    _check_script_is_guarded(run, missing, files)
    for module in missing:
        stem = module.replace(".", "/")
        if not {f"{stem}.py", f"{stem}/__init__.py"} & files.keys():
            continue  # An installed package needs --import.
        try:
            importlib.import_module(module)
        except (ImportError, OSError) as error:
            raise ConfigError(
                f"The copy of {module} cannot be imported: {error}. It holds no installed "
                "packages, data files or modules with names like secrets.py."
            ) from error


def check_classes_are_loaded(run: PastRun, *, with_callbacks: bool) -> None:
    """Raise `CheckpointError`, with the flags to add, if a class of the run is not loaded."""
    if not (missing := _list_missing_modules(run, with_callbacks)):
        return
    if _MAIN in missing or not all(re.fullmatch(r"[\w.]+", module) for module in missing):
        raise CheckpointError(
            "The run's classes were defined in a script or a notebook, which cannot be imported. "
            + _suggest_command(run)
        )
    files = {}
    with contextlib.suppress(ConfigError, RecordError):
        files = _read_copy(run)
    _check_script_is_guarded(run, missing, files)
    flags = " ".join(f"--import {module}" for module in missing)
    copy = f", or {SAVED_CODE} to run the copy in its folder" if files else ""
    raise CheckpointError(
        f"The run has classes from {', '.join(missing)}, and nothing is imported because a run "
        f"names it. If you trust that code, add {flags}{copy}."
    )


def rename_script_classes(run: PastRun, data: Any) -> Any:
    """Return saved data in which the script's classes have the name that importing it gives."""
    if isinstance(data, list):
        return [rename_script_classes(run, item) for item in data]
    if not isinstance(data, dict):
        return data
    data = {key: rename_script_classes(run, value) for key, value in data.items()}
    if isinstance(data.get("class"), str):
        module, _, name = data["class"].partition(":")
        if module in (_MAIN, "__mp_main__"):
            data["class"] = f"{_get_script_module(run)}:{name}"
    return data


def rebuild_callbacks(run: PastRun) -> list[Callback]:
    """Build the run's callbacks again, from loaded classes and their recorded arguments."""
    recorded = rename_script_classes(run, run.last_start.callbacks)
    unknown = [each.get("class", "").partition(":")[2] for each in recorded if len(each) < 2]
    if unknown := unknown or ([] if recorded else run.callbacks):
        raise CheckpointError(
            f"The run had callbacks whose arguments are not recorded: {', '.join(unknown)}. Give "
            "all of its callbacks again, as in 'callbacks=[{_target_:MODULE.CLASS,KEYWORD:VALUE}]'"
            ", or callbacks=[] to train without them."
        )
    callbacks = []
    for each in recorded:
        cls = config_io.find_loaded_class(str(each.get("class")), Callback, "callback")
        try:
            arguments, keywords = ast.literal_eval(each["arguments"])
            callbacks.append(cls(*arguments, **keywords))
        except (KeyError, SyntaxError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{cls.__name__} cannot be built with its recorded arguments ({error}). Give the "
                "run's callbacks as callbacks=[...]."
            ) from error
    return callbacks


def list_differing_files(run: PastRun) -> list[str]:
    """Name the run's source files whose modules are now loaded with other contents."""
    differing = []
    for name, digest in run.last_start.files.items():
        module = sys.modules.get(_get_module_name(str(name)))
        if (file := getattr(module, "__file__", None)) is not None:
            with contextlib.suppress(OSError):
                if hash_source(read_as_imported(file, vars(module))) != digest:
                    differing.append(name)
    return differing


def _read_copy(run: PastRun) -> dict[str, bytes]:
    """Return the run's source files. Those that it has withheld come from the working directory."""
    start = run.last_start
    if run.folder is None or not (start.source or start.withheld_files):
        raise ConfigError(f"{run.path} has no copy of source files. Leave out {SAVED_CODE}.")
    withheld = list(map(str, start.withheld_files))
    files = read_archive(run.folder / start.source) if start.source else {}
    recorded = {name: digest for name, digest in start.files.items() if name not in withheld}
    if {name: hash_source(content) for name, content in files.items()} != recorded:
        raise RecordError(f"The copy in {run.folder} does not hold the files that it recorded.")
    if missing := [name for name in withheld if not Path(name).is_file()]:
        raise ConfigError(
            f"The run's copy leaves out {', '.join(missing)}, which seemed to hold a key or a "
            f"password. Put your own under that name in {Path.cwd()}, and {SAVED_CODE} uses it."
        )
    return files | {name: Path(name).read_bytes() for name in withheld}


def _check_script_is_guarded(run: PastRun, missing: list[str], files: dict[str, bytes]) -> None:
    """Refuse to import, or to suggest importing, a script that would then train by itself."""
    script = run.last_start.script
    if (
        script in files
        and _get_script_module(run) in missing
        and not _MAIN_GUARD.search(files[script])
    ):
        raise ConfigError(
            f"The run's classes are in its script, {script}, which would train when it is "
            f'imported, since it has no `if __name__ == "__main__":`. {_suggest_command(run)}'
        )


def _list_missing_modules(run: PastRun, with_callbacks: bool) -> list[str]:
    """Return the modules that are not loaded, of the run's classes."""
    callbacks = run.last_start.callbacks if with_callbacks else []
    classes = rename_script_classes(run, [run.config, *callbacks])
    return sorted(
        module
        for module in set(config_io.list_class_modules(classes))
        if module == _MAIN
        or (module not in sys.modules and module.partition(".")[0] not in _NOT_THE_USERS)
    )


def _get_module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _get_script_module(run: PastRun) -> str:
    script = run.last_start.script
    return _get_module_name(script) if script else _MAIN


def _suggest_command(run: PastRun) -> str:
    start = run.last_start
    copy = f", with the files in {start.source}" if start.source else ""
    command = f": {start.command}" if start.command else "."
    return f"If you trust it, run that code again in another folder{copy}{command}"
