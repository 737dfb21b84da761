"""Load the policy of a checkpoint, without building its experiment or its environments."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torch import nn

from benchmarl.algorithms import Algorithm, AlgorithmConfig
from benchmarl.configuration.experiment import ExperimentConfig, check_device
from benchmarl.configuration.fields import PathLike
from benchmarl.environments import TaskClass
from benchmarl.environments.builder import EnvBuilder
from benchmarl.environments.common import Factory
from benchmarl.errors import BenchmarlError, CheckpointError, ConfigError, suggest_nearest
from benchmarl.formatting import log_message
from benchmarl.models import ModelConfig
from benchmarl.policies import Policy
from benchmarl.policies.action_types import choose_action_type, get_action_type
from benchmarl.policies.actor import Actor
from benchmarl.policies.construction import (
    PolicyInputs,
    RunPolicies,
    build_algorithm,
    build_policies,
)
from benchmarl.policies.current import REPLACEMENT, drop_replacement
from benchmarl.policies.policy_state import Values, WithOverlay, carry_over, plan_restore
from benchmarl.policies.specs import TaskSpecs
from benchmarl.policies.weight_transfer import NORMALIZER, Weights, get_policy_weights, transfer
from benchmarl.python_state.restoration import Overlay, apply_writes
from benchmarl.python_state.walk import format_path
from benchmarl.rng import RandomStream
from benchmarl.saved_runs import benchmarl_checkpoints, config_io
from benchmarl.saved_runs.checkpoint_layout import unpack_checkpoint
from benchmarl.saved_runs.run_fingerprint import find_method_changes
from benchmarl.storage.checkpoint import OWN_SECTION
from benchmarl.storage.fingerprint_record import summarize
from benchmarl.storage.run_folder import open_checkpoint

_MAX_LISTED = 5  # A message names at most this many lost values.
# These options are reset, because acting does not need them, and they may name classes or devices
# that are not available.
_TRAINING_ONLY_OPTIONS: dict[str, Any] = {
    "optimizer_class": None,
    "optimizer_kwargs": {},
    "adam_extra_kwargs": {},
    "wandb_extra_kwargs": {},
    "restore_map_location": None,
}


def load_policy(
    source: PathLike,
    *,
    best: bool = False,
    device: str = "cpu",
    deterministic: bool | None = None,
    accept_unsaved_state: bool = False,
) -> Policy:
    """Load a trained policy from a checkpoint. Nothing is written.

    Args:
        source: A checkpoint file, or a run folder, whose newest checkpoint is used.
        best: Whether to load the weights of the run's best evaluation instead of its last ones.
        device: The device to act on.
        deterministic: Whether to take the most likely or greedy actions instead of sampling. By
            default it does, unless the run learned from a cost and was evaluated by sampling.
        accept_unsaved_state: Whether to load a policy even if it cannot be rebuilt exactly as the
            run had it, for example because a callback had replaced it.

    Returns:
        A `Policy`, which can act for every group that the run trained, and can be exported.

    Raises:
        CheckpointError: If the checkpoint cannot be read, names a class that is not imported, or
            does not hold the complete policy.
    """
    check_device("device", device := str(device))
    saved_run = SavedRun.open(source, best=best)
    saved_run.accepts_unsaved_state = accept_unsaved_state
    loaded = saved_run.load(device)
    loaded.check_is_complete()
    actors = {group: loaded.build_actor(group) for group in saved_run.groups}
    specs = loaded.policies.inputs.specs
    return Policy(
        actors,
        specs,
        vars(saved_run),
        device=device,
        deterministic=not loaded.needs_sampling if deterministic is None else deterministic,
        needs_sampling=loaded.needs_sampling,
    )


@dataclasses.dataclass
class SavedRun:
    """The part of a checkpoint that defines its policies.

    It is serializable, so another run's checkpoint can hold it as an opponent. Its field names are
    therefore stored keys.

    Attributes:
        path: The checkpoint that it was read from.
        frames: The frame count of that checkpoint.
        config: The run's saved config.
        specs: The serialized `TaskSpecs`.
        groups: The groups that the run had policies for, which excludes its opponents.
        weights: The state dict of the policy of all groups.
        is_best: Whether these are the weights of the best evaluation.
        values: The Python state that the state dict leaves out. Files before format 5 have none.
        was_replaced: Whether a callback had replaced the run's policy.
        accepts_unsaved_state: Whether the user has agreed to use an incomplete policy.
    """

    path: str
    frames: int
    config: dict[str, Any]
    specs: dict[str, Any]
    groups: list[str]
    weights: dict[str, Any]
    is_best: bool = False
    values: Values | None = None
    was_replaced: bool = False
    accepts_unsaved_state: bool = False

    @classmethod
    def open(cls, source: PathLike, *, best: bool = False) -> Self:
        """Read a checkpoint file, or the newest checkpoint of a run folder."""
        return cls.from_checkpoint(
            *open_checkpoint(Path(source).expanduser().resolve(), log_message), best=best
        )

    @classmethod
    def from_checkpoint(cls, path: Path, checkpoint: dict[str, Any], *, best: bool = False) -> Self:
        """Take the policies from a checkpoint that was read from `path`, ours or upstream's."""
        section, frames = checkpoint.get(OWN_SECTION), checkpoint["state"]["total_frames"]
        if best and (section is None or section["evaluator"]["best_weights"] is None):
            raise CheckpointError(
                f"{path} holds no best policy, because its run did not record one in an "
                "evaluation. Load the last policy instead."
            )
        config = (
            benchmarl_checkpoints.read_hydra_config(path) if section is None else section["config"]
        )
        specs = (section and section["specs"]) or _read_task_specs(config).serialize()
        if section is not None:
            _warn_if_code_differs(path, config)
            collector, evaluator = unpack_checkpoint(checkpoint)["collector"], section["evaluator"]
            weights = evaluator["best_weights"] if best else collector["policy_state_dict"]
            values = evaluator["best_values"] if best else section["policy_values"]
            was_replaced = REPLACEMENT in weights if best else "replacement" in collector
            groups, weights = list(section["learners"]), drop_replacement(weights)
            return cls(
                str(path), frames, config, specs, groups, weights, best, values, was_replaced
            )
        saved_run = cls(str(path), frames, config, specs, list(specs["group_map"]), {})
        policies = saved_run._build_untrained(TaskSpecs.deserialize(specs), saved_run.groups, "cpu")
        benchmarl_checkpoints.load_policies(policies.by_group, checkpoint, path)
        saved_run.weights = policies.joint.state_dict()
        return saved_run

    def deserialize_configs(self, patch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of the run's `Experiment` without the task, with `patch` applied."""
        return config_io.deserialize_configs(self.config, {**_TRAINING_ONLY_OPTIONS, **patch})

    def build_task(self, factory: Factory | None = None) -> TaskClass:
        """Rebuild the run's task. `factory` makes the user's own environment, if it has one."""
        return config_io.deserialize_task(self.config, factory)

    def load(self, device: str = "cpu") -> LoadedPolicies:
        """Rebuild the run's policies on `device`, with its weights and Python values."""
        policies = self._build_untrained(TaskSpecs.deserialize(self.specs), self.groups, device)
        plan = plan_restore(policies.joint, self.values)
        lost = plan.lost + apply_writes(w for w in plan.writes if not w.record.is_shared)
        overlay = Overlay(write for write in plan.writes if write.record.is_shared)
        try:
            policies.joint.load_state_dict(self.weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise CheckpointError(
                f"The weights of {self.path} do not fit the model that its config builds now "
                f"({cause}). Use the code that the run had."
            ) from error
        return LoadedPolicies(self, policies, overlay, lost)

    def get_weights(self, group: str) -> Weights:
        """Return the weights of one group's policy."""
        return get_policy_weights(self.load().policies.by_group[group])

    def copy_values(self, source_group: str, policy: nn.Module) -> None:
        """Give `policy` the Python values of the policy of `source_group`, where they fit."""
        reference = self._build_untrained(
            TaskSpecs.deserialize(self.specs), self.groups, "cpu", "other numbers"
        )
        carry_over(
            self.load().policies.by_group[source_group], reference.by_group[source_group], policy
        )

    def find_playing_group(self, group: str) -> str | None:
        """Return the run's group whose policy controlled `group` in training, or None."""
        source = self.config["experiment"]["fields"].get("opponents", {}).get(group, group)
        return source if source in self.groups else None

    def build_actor(self, source_group: str, specs: TaskSpecs, group: str, device: str) -> Actor:
        """Build the actor of `source_group` to control `group` in a task with `specs`.

        The number of agents and the bounds of actions may differ from those in training.

        Raises:
            ConfigError: If the action types differ, or the weights do not fit the new shapes.
        """
        saved = TaskSpecs.deserialize(self.specs)
        learned, needed = (
            get_action_type(each.action_spec[name, "action"], each.action_choices.get(name))
            for each, name in ((saved, source_group), (specs, group))
        )
        if learned != needed:
            raise ConfigError(
                f"The group {source_group} of {self.path} has learned actions that are {learned}, "
                f"but those of {group} are {needed} here. Check "
                "experiment.prefer_continuous_actions."
            )
        fitted = saved.replace_group(source_group, specs, group)
        loaded = self.load(device)
        has_same_bounds = fitted.action_spec[source_group] == saved.action_spec[source_group]
        if has_same_bounds and fitted.get_shapes(source_group) == saved.get_shapes(source_group):
            return loaded.build_actor(source_group)
        weights = get_policy_weights(loaded.policies.by_group[source_group])
        resized = self._build_untrained(fitted, [source_group], device)
        self.copy_values(source_group, resized.by_group[source_group])
        result = transfer(weights, get_policy_weights(resized.by_group[source_group]))
        for layer, cause in result.left.items():
            if not layer.startswith(f"{NORMALIZER}others"):  # Only a critic reads those.
                raise ConfigError(
                    f"The group {source_group} of {self.path} does not fit {group} of this task. "
                    f"On {self.config['task']['name'].lower()} it had "
                    f"{saved.get_shapes(source_group)}, and now has "
                    f"{fitted.get_shapes(source_group)} ({layer}: {cause}). More agents need "
                    "shared weights, and observations of the same size."
                )
        return dataclasses.replace(loaded, policies=resized).build_actor(source_group)

    def _build_untrained(
        self, specs: TaskSpecs, groups: list[str], device: str, *role: str
    ) -> RunPolicies:
        """Build new policies. Without a `role`, they get the run's own initial random numbers."""
        experiment = _SavedExperiment(self, specs, device)
        with RandomStream(self.config["seed"], *role).active():
            return build_policies(build_algorithm(experiment), experiment.inputs, groups)


@dataclasses.dataclass
class LoadedPolicies:
    """The policies of a `SavedRun`, rebuilt and loaded.

    Attributes:
        source: The run that they come from.
        policies: The algorithm and the policies.
        overlay: The saved values of classes and modules, which apply only while a policy acts.
        lost: The names of the saved Python values that could not be put back.
    """

    source: SavedRun
    policies: RunPolicies
    overlay: Overlay
    lost: list[str]

    @property
    def needs_sampling(self) -> bool:
        """Whether the run learned from a cost, which was measured only with sampled actions."""
        config = self.policies.algorithm.experiment_config
        return self.policies.learns_from_cost and not config.evaluation_deterministic_actions

    def build_actor(self, group: str) -> Actor:
        """Return one group's actor in evaluation mode, which acts under the overlay."""
        actor = self.policies.build_actor(group)
        if self.overlay.writes:
            actor.module = WithOverlay(actor.module, self.overlay)
        return actor.eval()

    def describe_missing(self) -> str:
        """Describe what these policies lack of those that the run acted with, if anything."""
        names = [format_path(name) for name in self.lost[:_MAX_LISTED]]
        if self.source.was_replaced:
            names.insert(0, "the policy that a callback put in its place")
        return ", ".join(names)

    def check_is_complete(self) -> None:
        """Raise `CheckpointError` if the policies would act differently than in their run."""
        if (missing := self.describe_missing()) and not self.source.accepts_unsaved_state:
            raise CheckpointError(
                f"The policy of {self.source.path} would lack {missing}. To get the complete "
                "policy, use Experiment.reload_from_file(PATH, callbacks=...).policy. To go "
                "without, use load_policy(PATH, accept_unsaved_state=True)."
            )
        algorithm = self.policies.algorithm
        for cls in {type(algorithm.of_group(group)) for group in self.policies.by_group}:
            if cls.process_env_fun is not Algorithm.process_env_fun:
                warnings.warn(
                    f"{cls.__name__}.process_env_fun wraps the environment, so it is not part of "
                    "the loaded policy. Apply its changes to observations and actions yourself.",
                    stacklevel=1,
                )


class _MissingAttributeError(CheckpointError, AttributeError):
    """A loaded policy lacks an attribute. This is an `AttributeError`, so that `hasattr` works."""


class _SavedExperiment:
    """The `ExperimentView` that an algorithm gets when a policy is loaded without its run."""

    config: ExperimentConfig
    algorithm_config: AlgorithmConfig
    model_config: ModelConfig
    critic_model_config: ModelConfig

    def __init__(self, source: SavedRun, specs: TaskSpecs, device: str):
        devices = dict.fromkeys(("sampling_device", "train_device"), device)
        vars(self).update(source.deserialize_configs(devices))
        self._source, self.specs, self.folder_name = source, specs, Path(source.path).parent.parent
        self.critic_model_config.is_critic, self.on_policy = True, self.algorithm_config.on_policy()
        self.inputs = PolicyInputs(specs, self.config, self.model_config, self.algorithm_config)
        vars(self).update(self.inputs.get_public_specs())

    @functools.cached_property
    def task(self) -> TaskClass:
        """The task. It is built lazily, since it is rarely read and may need a factory."""
        return self._source.build_task()

    def __getattr__(self, name: str) -> Any:
        raise _MissingAttributeError(
            f"The algorithm reads experiment.{name} as it builds its policy, but a loaded policy "
            "has only the configs, the task and its specs. Read it later, such as in _get_loss."
        )


def choose_group(group: str, requested: str | None, groups: list[str], path: PathLike) -> str:
    """Return which of a checkpoint's `groups` to use for another run's `group`.

    That is `requested` if it is given, or else the only group, or else the one of the same name.
    """
    source_group = requested or (groups[0] if len(groups) == 1 else group)
    if source_group not in groups:
        choice = "" if requested else " Choose one with {checkpoint: PATH, group: NAME}."
        nearest = suggest_nearest(source_group, groups)
        raise ConfigError(f"{path} has no policy for {source_group!r}. {nearest}{choice}")
    return source_group


def _read_task_specs(config: dict[str, Any]) -> TaskSpecs:
    """Build the task to read its specs, which upstream's checkpoints and our oldest ones lack."""
    task = config_io.deserialize_task(config)
    task.check_simulator()
    configs = config_io.deserialize_configs(config, _TRAINING_ONLY_OPTIONS)
    continuous = choose_action_type(task, configs["algorithm_config"], configs["config"])
    with EnvBuilder(task, continuous, "cpu", 0, parallel=False).sample() as env:
        return TaskSpecs.read(task, env, continuous_actions=continuous)


def _warn_if_code_differs(path: Path, config: Mapping[str, Any]) -> None:
    """Warn if the code of the model or the algorithm has changed since the run was saved."""
    with contextlib.suppress(BenchmarlError):  # Building the policy reports the error.
        if changes := find_method_changes(config):
            log_message(
                f"The policy of {path} was trained with different code: {summarize(changes)}."
            )
