"""A checkpoint is the union of the parts' states."""

from __future__ import annotations

import copy
import time
from pathlib import Path
from typing import Any

import torch

from benchmarl.experiment import compatibility, settings
from benchmarl.experiment.console import say
from benchmarl.experiment.origin import Origin
from benchmarl.storage.checkpoint import OWN
from benchmarl.storage.migrations import FORMAT_VERSION
from benchmarl.utils import crossed

_PROGRESS = ("total_time", "total_frames", "n_iters_performed", "mean_return")


class Checkpointer:
    """Also keeps what was settled when the run began: its seed, threads and compile mode."""

    def __init__(self, experiment: Any, origin: Origin, checkpoint: dict[str, Any] | None):
        self.is_requested = False
        self._experiment = experiment
        self._origin = origin
        self._saved_at = time.monotonic()
        self._as_built = settings.to_plain(experiment)
        config = experiment.config
        threads, repaid = torch.get_num_threads(), config.compile_is_repaid(experiment.on_policy)
        if checkpoint is not None:
            self._changes(checkpoint)
            seed, platform = checkpoint[OWN]["config"]["seed"], checkpoint[OWN]["platform"]
            threads, repaid = platform["threads"], platform["compiled"]
            if seed != experiment.seed:
                say(f"The restored run keeps its seed, {seed}, in place of {experiment.seed}.")
                experiment.seed = self._as_built["seed"] = seed
        self.threads: int = config.num_threads or threads
        self.compiled: bool = repaid if config.compile == "auto" else config.compile == "always"

    def saved_config(self) -> dict[str, Any]:
        """The configs that built the parts, with the present budget, logs and the like."""
        config = copy.deepcopy(self._as_built)
        config["experiment"]["fields"] |= self._edits(incidental=True)
        return config

    def _edits(self, *, incidental: bool) -> dict[str, Any]:
        """The fields of the experiment's config that were assigned after construction."""
        built = self._as_built["experiment"]["fields"]
        return {
            name: value
            for name, value in settings.to_plain(self._experiment)["experiment"]["fields"].items()
            if value != built[name] and settings.is_incidental(f"experiment.{name}") == incidental
        }

    def is_due(self, frames_before: int) -> bool:
        run, config = self._experiment, self._experiment.config
        seconds = config.checkpoint_seconds
        return bool(
            self.is_requested
            or (config.checkpoint_at_end and not run.frames_left)
            or crossed(config.checkpoint_interval, frames_before, run.total_frames)
            or (seconds and time.monotonic() - self._saved_at >= seconds)
        )

    def save(self) -> Path:
        run = self._experiment
        path = self._origin.folder.save(
            run.state_dict(), run.total_frames, run.config.keep_checkpoints_num
        )
        self._saved_at, self.is_requested = time.monotonic(), False
        return path

    def gather(self) -> dict[str, Any]:
        run = self._experiment
        learners = {group: learner.state_dict() for group, learner in run.learners.items()}
        return {
            "format_version": FORMAT_VERSION,
            "state": {name: getattr(run, name) for name in _PROGRESS},
            **{f"loss_{group}": state.pop("loss") for group, state in learners.items()},
            **{f"buffer_{group}": None for group in learners},
            "collector": run.collector.state_dict(),
            OWN: {
                **self._describe(),
                "config": self.saved_config(),
                "config_edits": self._edits(incidental=False),
                "learners": learners,
                "evaluator": run.evaluator.state_dict(),
                "logger": run.logger.state_dict(),
                "random_streams": {role: s.state_dict() for role, s in run._streams.items()},
                "trained_groups": list(run.train_group_map),
            },
        }

    def check(self, state: dict[str, Any]) -> compatibility.Changes:
        """Refuse a state that does not fit. Returns the config fields that differ."""
        changes = self._changes(state)
        compatibility.check_shapes(state[OWN]["shapes"], self._shapes(), changes)
        return changes

    def scatter(self, state: dict[str, Any]) -> None:
        run = self._experiment
        changes, own = self.check(state), state[OWN]
        compatibility.report_changes(own, self._describe(), changes)
        for name in _PROGRESS:
            setattr(run, name, state["state"][name])
        for group, learner in run.learners.items():
            learner.load_state_dict({**own["learners"][group], "loss": state[f"loss_{group}"]})
        # A simulator's state holds its task's values too, and would undo a change to them.
        same_task = not any(name.startswith("task.") for name in changes)
        same_envs = (
            same_task and len(state["collector"]["episode_ids"]) == run.collector.env.batch_size[0]
        )
        if not run.collector.load_state_dict(state["collector"], same_environments=same_envs):
            cause = (
                "this simulator cannot be saved" if same_envs else "the environments have changed"
            )
            say(f"Episodes restart, since {cause}. Results will differ from an unbroken run's.")
        same_tests = same_task and "experiment.evaluation_episodes" not in changes
        run.evaluator.load_state_dict(own["evaluator"], same_environments=same_tests)
        run.logger.load_state_dict(own["logger"])
        for role, stream in run._streams.items():
            stream.load_state_dict(own["random_streams"][role])
        run.train_group_map = {g: list(run.group_map[g]) for g in own["trained_groups"]}
        for name, value in own["config_edits"].items():
            if f"experiment.{name}" not in changes and name in run.config.__dataclass_fields__:
                setattr(run.config, name, value)

    def _changes(self, state: dict[str, Any]) -> compatibility.Changes:
        saved, now = state[OWN]["config"], self._as_built
        return compatibility.check_config(saved, now, by_name=self._origin.by_name)

    def _describe(self) -> dict[str, Any]:
        run = self._experiment
        devices = run.config.sampling_device, run.config.train_device
        return {
            "name": run.name,
            "id": self._origin.run_id,
            "callbacks": [type(callback).__name__ for callback in run.callbacks],
            "platform": compatibility.platform(
                threads=self.threads, compiled=self.compiled, devices=devices
            ),
            "shapes": self._shapes(),
        }

    def _shapes(self) -> dict[str, list[int]]:
        run = self._experiment
        shapes: dict[str, list[int]] = {}
        for specs in (run.observation_spec, run.action_spec):
            shapes |= {".".join(key): list(spec.shape) for key, spec in specs.items(True, True)}
        for group, loss in run.losses.items():
            shapes |= {f"{group}.{name}": list(p.shape) for name, p in loss.named_parameters()}
        return shapes
