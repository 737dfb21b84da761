"""`Job`: one run of a sweep, and the folder name that follows from its settings."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.algorithms.common import algorithm_name, unregistered_name
from benchmarl.benchmark.input_versions import find_input_versions
from benchmarl.configuration.field_roles import DEVICE_FIELDS, MACHINE_FIELDS, NOT_IDENTIFYING
from benchmarl.configuration.fields import Config, flatten_registered_dataclasses
from benchmarl.configuration.registry import find_registered_name, get_registry
from benchmarl.environments import TaskClass
from benchmarl.errors import ConfigError, WorkerCodeError
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.experiment.dotted_fields import Configs
from benchmarl.experiment.experiment import launch_experiment
from benchmarl.experiment.preset_files import describe_seed_reuse
from benchmarl.experiment.recommended_settings import apply_recommended_settings
from benchmarl.experiment.validation import check_configs
from benchmarl.formatting import log_message
from benchmarl.models import ModelConfig
from benchmarl.policies.action_types import find_common_action_types
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import config_io
from benchmarl.saved_runs.lineage import Launch
from benchmarl.saved_runs.origin import Origin
from benchmarl.saved_runs.run_fingerprint import CallbackRecipe, CodeWatch
from benchmarl.storage import run_identity
from benchmarl.storage.fingerprint_record import Fingerprint, describe_changes, summarize
from benchmarl.storage.status_files import EXTRAS, PlannedRun, write_record


@dataclasses.dataclass
class Job:
    """One run of a sweep: the arguments of an `Experiment`, in a form that a worker can receive.

    Attributes:
        callbacks: The class and the keyword arguments of each callback. The worker builds them.
        startup_messages: What `check` has to tell the user about presets and recommendations.
        pause_at: If set, the run saves and pauses once it has this many frames. Its budget, and so
            its schedules, stay as they are, and a later job can continue it.
        name_prefix: The beginning of the folder's name.
        is_quiet: Whether the run's warnings go only to its own log.
    """

    task: TaskClass
    algorithm_config: AlgorithmConfig
    model_config: ModelConfig
    seed: int
    config: ExperimentConfig
    critic_model_config: ModelConfig
    callbacks: Sequence[tuple[type[Callback], dict[str, Any]]] = ()
    startup_messages: Sequence[str] = ()
    pause_at: int | None = None
    name_prefix: str = ""
    is_quiet: bool = False

    def __getstate__(self) -> tuple[dict[str, Any], list[tuple[str, str, type]]]:
        """Add the configs' registry entries, since a worker may not import what makes them."""
        configs = {type(self.algorithm_config): "algorithm"}
        configs |= dict.fromkeys(map(type, (self.model_config, self.critic_model_config)), "model")
        named = ((group, find_registered_name(group, cls), cls) for cls, group in configs.items())
        return vars(self), [(group, name, cls) for group, name, cls in named if name]

    def __setstate__(self, state: tuple[dict[str, Any], list[tuple[str, str, type]]]) -> None:
        vars(self).update(state[0])
        for group, name, cls in state[1]:
            get_registry(group).setdefault(name, cls)

    def check(self, *, runs_here: bool) -> None:
        """Check the configs, and apply the preset and the recommended settings to them.

        Args:
            runs_here: Whether the job trains on this machine. If not, its devices are not checked.

        Raises:
            ConfigError: If the job cannot be part of a sweep.
        """
        self._check_configs(runs_here)
        self.seed = int(self.seed)
        configs, lines = apply_recommended_settings(self.configs, self.task)
        self.algorithm_config, self.config, self.model_config, self.critic_model_config = configs
        self.startup_messages = [*lines, *describe_seed_reuse(self.config, self.seed)]
        if self.startup_messages:
            self._check_configs(runs_here)
        if self.config.restore_file is not None:
            raise ConfigError(
                "experiment.restore_file is set, but a sweep finds each run's checkpoint itself."
            )
        if self.budget == 0:
            raise ConfigError(
                "The run would train for 0 frames. Raise experiment.max_n_frames or max_n_iters."
            )

    def _check_configs(self, runs_here: bool) -> None:
        config = self.config
        if not runs_here and isinstance(config, ExperimentConfig):
            config.check_fields("experiment")
            on_cpu: dict[str, Any] = dict.fromkeys(("device", *DEVICE_FIELDS), "cpu")
            config = dataclasses.replace(config, **on_cpu)
        models = self.model_config, self.critic_model_config
        check_configs(self.task, self.algorithm_config, models[0], self.seed, config, models[1])

    @property
    def has_common_action_type(self) -> bool:
        """Whether the algorithm supports one of the task's action types."""
        return any(find_common_action_types(self.task, self.algorithm_config))

    @property
    def algorithm_name(self) -> str:
        return algorithm_name(self.algorithm_config)

    @property
    def pair(self) -> str:
        """The algorithm and the task, as in `mappo on vmas/balance`."""
        return f"{self.algorithm_name} on {self.task.env_name().lower()}/{self.task.name.lower()}"

    @property
    def spec(self) -> RunSpec:
        """The task, the configs and the seed."""
        models = self.model_config, self.critic_model_config
        return RunSpec(self.task, self.algorithm_config, *models, self.config, self.seed)

    @property
    def configs(self) -> Configs:
        """The four configs."""
        models = self.model_config, self.critic_model_config
        return Configs(self.algorithm_config, self.config, *models)

    @property
    def budget(self) -> int:
        """The frame count at which the run ends."""
        return self.config.frames_at_end(self.algorithm_config.on_policy())

    @property
    def threads(self) -> int:
        """The run's CPU threads. Dividing up the cores would make results depend on the workers."""
        return self.config.num_threads or 1

    @property
    def needs_gpu(self) -> bool:
        """Whether any of the run's devices is a GPU."""
        return any(device.startswith("cuda") for device in self.config.get_devices().values())

    @property
    def takes_any_gpu(self) -> bool:
        """Whether the run asks for `cuda`, rather than for a particular GPU such as `cuda:1`."""
        return self.needs_gpu and not any(
            ":" in name for name in self.config.get_devices().values()
        )

    @functools.cached_property
    def saved(self) -> dict[str, Any]:
        """The configs as serializable data, as in a run's `config.yaml`, with any extras."""
        return config_io.serialize_configs(self.spec) | self._find_extras()

    @property
    def objects(self) -> dict[str, Any]:
        """The classes and other values in the configs that are not primitive, by dotted name."""
        roots = {
            "task": self.task.config | self.task.get_defining_objects(),
            "algorithm": self.algorithm_config,
            "model": self.model_config,
            "critic_model": self.critic_model_config,
            "experiment": self.config,
            "callbacks": self.callbacks,
        }
        return dict(found for item in roots.items() for found in _find_objects(*item))

    def _find_extras(self) -> dict[str, Any]:
        """Return what tells runs apart but is not in their configs, such as digests of objects."""
        extras: dict[str, Any] = {
            n: _digest(_describe_value(v))
            for n, v in self.objects.items()
            if not isinstance(v, type)
        }
        extras |= find_input_versions(self.config)
        if self.callbacks:
            extras["callbacks"] = config_io.serialize_callbacks(self.callbacks)
        return {"extras": extras} if extras else {}

    @functools.cached_property
    def name(self) -> str:
        """The name of the run's folder. It hashes the settings that differ from the defaults."""
        digest = _digest(
            run_identity.to_canonical_json(run_identity.get_non_default_settings(self.saved))
            + self.task.env_name()
        )
        # Registering a config must not rename the folders of runs that are already trained.
        algorithm = unregistered_name(self.algorithm_config)
        words = re.sub(r"\W", "_", f"{algorithm}_{self.task.name}".lower())[:60]
        return f"{self.name_prefix}{words}_{digest}_seed{self.seed}"

    @property
    def planned(self) -> PlannedRun:
        """The run's entry in `sweep.yaml`."""
        return PlannedRun(
            self.pair, self.seed, self.budget, run_identity.get_non_default_settings(self.saved)
        )

    @property
    def code(self) -> tuple[Fingerprint, set[str]]:
        """The code's fingerprint in the sweep's process, and the names to ignore in comparisons."""
        return self._snapshot[:2]

    @property
    def origin(self) -> Origin:
        """The sweep's command, commit and source files."""
        return self._snapshot[2]

    @functools.cached_property
    def _snapshot(self) -> tuple[Fingerprint, set[str], Origin]:
        """`code` and `origin`, from one look at the code. Once taken, it is sent with the job."""
        watch = self._watch_code()
        return watch.fingerprint, watch.ignored, Origin.capture(watch)

    @property
    def parts(self) -> list[Any]:
        """The task, the configs and the callbacks, from which all of the run's code is reached."""
        models = self.model_config, self.critic_model_config
        return [self.task, self.algorithm_config, *models, self.config, self.callbacks]

    @functools.cached_property
    def kind(self) -> str:
        """What the runs of one group have in common: all but the seed and real-valued settings."""
        settings = run_identity.get_identifying_settings(self.saved)
        settings["callbacks"] = [cls.__qualname__ for cls, _ in self.callbacks]
        shaping = {name: value for name, value in settings.items() if type(value) is not float}
        machine = {name: getattr(self.config, name) for name in MACHINE_FIELDS}
        return _digest(run_identity.to_canonical_json([self.pair, shaping, machine]))

    def _watch_code(self) -> CodeWatch:
        return CodeWatch(self.spec, [CallbackRecipe(cls, (), kw) for cls, kw in self.callbacks])

    def _check_imported_code(self) -> None:
        """Check that the worker has the same code as the sweep.

        A worker imports modules anew, so it misses what the sweep's script has assigned in them.
        """
        (sent, ignored), here = self.code, self._watch_code()
        changes = sent.find_changes(here.fingerprint, ignored | here.ignored)
        # Only imported code can differ, since pickled code came from the sweep itself. A root of
        # the fingerprint is missing if the sweep's script has patched a library's class.
        changes = {
            name: state
            for name, state in changes.items()
            if {name, name.rpartition(".")[0]} & here.imported
            or (name in sent.roots and state == "is missing")
        }
        if not changes:
            return
        text = f"A worker's code differs from the sweep's: {summarize(describe_changes(changes))}."
        if not self.config.resume.accept_changes:
            raise WorkerCodeError(
                f"{text} It imports your modules anew, so set such values in their files or in a "
                "config, and edit no file while a sweep runs. Or use run_sequential()."
            )
        log_message(text)

    def build(self, folder: Path) -> Experiment:
        """Build the experiment in `folder`, resuming from its newest checkpoint if it has one."""
        self._check_imported_code()
        config = copy.copy(self.config)
        config.save_folder, config.run_name = str(folder.parent), folder.name
        config.num_threads, config.create_json = self.threads, True
        if "extras" in self.saved:
            write_record(folder / EXTRAS, self.saved["extras"])
        return launch_experiment(
            Launch(code=self.code, origin=self.origin),
            task=self.task,
            algorithm_config=self.algorithm_config,
            model_config=self.model_config,
            seed=self.seed,
            config=config,
            critic_model_config=self.critic_model_config,
            callbacks=[cls(**keywords) for cls, keywords in self.callbacks],
        )


def deduplicate_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Return one job for each run folder, longest first. Of two equal runs, the longer is kept.

    Raises:
        ConfigError: If two jobs would share a folder, but differ in more than their length.
    """
    by_name: dict[str, Job] = {}
    for job in sorted(jobs, key=lambda job: -job.budget):
        kept = by_name.setdefault(job.name, job)
        changes = config_io.diff_configs(kept.saved, job.saved) if kept is not job else {}
        if differing := [name for name in changes if not name.startswith("experiment.max_n_")]:
            raise ConfigError(
                f"Two runs of {job.pair} differ only in {', '.join(differing)}, which does not "
                "change what they learn from. Sweep each in its own folder and report on all."
            )
        kept_objects = kept.objects if kept is not job else {}
        if differing := [
            name for name, value in kept_objects.items() if value is not job.objects[name]
        ]:
            raise ConfigError(
                f"Two runs of {job.pair} have different objects as {', '.join(differing)}, which "
                "their names do not tell apart. Rename one, or use numbers or strings."
            )
        if kept is not job and (changed := kept.code[0].find_changes(job.code[0])):
            raise ConfigError(
                f"Two runs of {job.pair} have the same names and settings, but different code: "
                f"{summarize(describe_changes(changed))}. Rename one of the classes."
            )
    return list(by_name.values())


def _find_objects(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the values under `value` that are not primitive, with their dotted names."""
    if isinstance(value, Config):
        value = flatten_registered_dataclasses(value)
    if name in NOT_IDENTIFYING:
        return
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _find_objects(f"{name}.{key}", item)
    elif not (type(value) in (type(None), str) or isinstance(value, numbers.Real | os.PathLike)):
        yield name, value


def _describe_value(value: Any) -> str:
    """Return a description of an object that is the same in every process."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_describe_value, value)))
    text = repr(value.tolist() if hasattr(value, "tolist") else value)
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
