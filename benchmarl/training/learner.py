"""`Learner` trains one group: it loops over minibatches, and keeps schedules and optimizers."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from benchmarl.algorithms import Algorithm
from benchmarl.compilation.api import Compiler
from benchmarl.cuda_flags import use_tf32
from benchmarl.formatting import log_message
from benchmarl.gpu_memory import note_phase
from benchmarl.policies.normalization import NormalizedPolicy
from benchmarl.provenance import is_shipped, is_user_code
from benchmarl.tensordict_utils import FlatTensors, Minibatch, flatten_tensors
from benchmarl.training.batch_processor import BatchProcessor, ValuePass
from benchmarl.training.compiled_updates import CompiledUpdates
from benchmarl.training.minibatches import (
    EpisodeReplay,
    Minibatches,
    PredictableMinibatches,
    choose_minibatches,
)
from benchmarl.training.update import Update, UpdateResult
from benchmarl.training.update_log import UpdateLog, concatenate_rounds
from benchmarl.utils import interpolate_schedule

# A function that is called with each minibatch after its update, and returns more values to log.
AfterUpdate = Callable[[TensorDictBase], Iterable[TensorDictBase | None]]

_is_user_definition = functools.lru_cache(maxsize=256)(is_user_code)
_is_shipped_definition = functools.lru_cache(maxsize=256)(is_shipped)


class Learner:
    """Trains one group. It owns the group's loss, optimizers, target updater and buffer."""

    def __init__(
        self,
        group: str,
        algorithm: Algorithm,
        batches: BatchProcessor,
        compiler: Compiler,
        make_update: Callable[..., Update] = Update,
    ):
        config = algorithm.experiment_config
        self.group, self.algorithm, self.compiler = group, algorithm, compiler
        self.batches, self.buffer, self.extensions = batches, batches.buffer, batches.extensions
        self.minibatches = self._choose_minibatches(last=None)
        self.loss, self.target_updater = algorithm.get_loss_and_updater(group)
        self.optimizers = {
            name: config.make_optimizer([p for p in parameters if p.is_floating_point()])
            for name, parameters in algorithm.get_parameters(group).items()
        }
        self.optimizers |= self.extensions.make_optimizers(self.optimizers)
        self.update = make_update(group, algorithm, self.extensions, self.optimizers, compiler)
        self.compiled_updates = CompiledUpdates(group, algorithm, self.update)
        self.value_pass = algorithm.predictors[group] = ValuePass(
            compiler.for_part(f"The critic's pass over a batch of {group}")
        )
        self._config = config
        # This is read once, since a CUDA graph keeps the kernels that it was captured with.
        self._uses_tf32 = config.precision == "tf32"
        policy = algorithm.get_group_policy(group)
        policy = policy.policy if isinstance(policy, NormalizedPolicy) else policy
        self._exploration = policy[-1] if hasattr(policy, "__getitem__") else policy
        self._announced_schedule_length = 0
        self._configured_hyperparameters = self._read_hyperparameters()
        self._has_user_updater = is_user_code(type(self.target_updater))

    def train(self, batch: TensorDictBase, after_update: AfterUpdate | None) -> FlatTensors:
        """Learn from a batch shaped [envs, time]. Return the logged values, shaped [updates].

        There are none while the buffer has too few episodes for a sample.
        """
        self.store(batch)
        if not self.batches.can_sample:
            return {}
        # Most algorithms have one round of updates. HAPPO has one for each agent.
        with use_tf32(True) if self._uses_tf32 else contextlib.nullcontext():
            rounds = [
                self._run_updates(after_update, is_first_round=number == 0)
                for number, _ in enumerate(self.algorithm.update_rounds(self.group, self.buffer))
            ]
        n_updates, means = sum(log.count for log in rounds), self.extensions.reward_means
        return concatenate_rounds(rounds) | {k: v.expand(n_updates) for k, v in means.items()}

    def store(self, batch: TensorDictBase) -> None:
        """Put a batch into the buffer, and start sampling `minibatches` from that."""
        with note_phase("storing"):
            self.batches.store(batch)
        self.minibatches = self._choose_minibatches(self.minibatches)
        self.minibatches.start_iteration()

    def _choose_minibatches(self, last: Minibatches | None) -> Minibatches:
        normalize = self.batches.normalize if self.batches.normalizers else None
        return choose_minibatches(self.group, self.buffer, self.algorithm, normalize, last)

    def _run_updates(self, after_update: AfterUpdate | None, *, is_first_round: bool) -> UpdateLog:
        """Apply one update for each minibatch of each epoch."""
        log = UpdateLog(self._config.updates_per_iteration(self.algorithm.on_policy))
        minibatches = self.minibatches
        minibatches.start_round()
        self.update.check_guards()
        self.update.compute_gradients.checks_each_call = self._may_change_guarded_values()
        while log.count < log.n_updates:
            # Compiled, this does all the updates. It leaves any that is unusual to the code below.
            gradients = None
            if self.compiler.active and not self._record_obstacle(after_update):
                assert isinstance(minibatches, PredictableMinibatches)
                gradients = self.compiled_updates.run(minibatches, log)
                if log.count == log.n_updates:
                    break

            minibatch = next(minibatches)
            result = self.update(minibatch, gradients)
            if result.is_applied:
                self._finish_update(minibatch, result, after_update)
            log.add(result.values)
            if not result.is_applied:
                if is_first_round and log.count == 1:
                    warnings.warn(
                        f"The algorithm stopped training {self.group} before its first update of "
                        "the iteration. If target_kl is set, either it is too low, or the actor "
                        "has dropout or batch norm.",
                        stacklevel=1,
                    )
                break
            # After the last update this is left to the next round, as it is without a callback.
            if log.count < log.n_updates and (after_update or self._has_user_hooks()):
                self.update.check_guards()
        return log

    def _record_obstacle(self, after_update: AfterUpdate | None) -> str | None:
        """Return why Python has to run between updates, if it has, and keep that for the report."""
        algorithm, obstacle = self.algorithm, None
        if after_update is not None:
            obstacle = "a callback defines on_train_step"
        elif self.batches.is_prioritized:
            obstacle = "prioritized replay samples by the last update's errors"
        elif isinstance(self.minibatches, EpisodeReplay):
            obstacle = "samples of whole episodes differ in size"
        elif not isinstance(self.minibatches, PredictableMinibatches):
            obstacle = "the buffer has a transform, or a sampler of its own"
        elif not _are_shipped(algorithm.resting_parameters, algorithm.count_updates):
            obstacle = "the algorithm has its own resting_parameters or count_updates"
        obstacle = self.compiler.extra_state["obstacle"] = (
            self.update.obstacle or obstacle or self.update.step.find_obstacle()
        )
        return obstacle

    def _finish_update(
        self, minibatch: Minibatch, result: UpdateResult, after_update: AfterUpdate | None
    ) -> None:
        """Update the replay priorities, and add the callbacks' values to `result.values`."""
        if self.batches.is_prioritized:
            self.batches.update_priorities(minibatch.data.copy().update(result.td_errors))
        if after_update is not None:
            for extra in after_update(minibatch.gather().update(result.td_errors)):
                if extra is not None:
                    result.values.update(flatten_tensors(TensorDict(dict(extra)).detach()))

    def _has_user_hooks(self) -> bool:
        """Return whether an update ends in the user's code, which may change guarded values."""
        hooks = self.algorithm.after_update, self.algorithm.stops_updating
        has_others = self._has_user_updater or bool(self.extensions.with_after_update)
        return has_others or not _are_shipped(*hooks)

    def _may_change_guarded_values(self) -> bool:
        """Return whether sampling or stepping could change a value that the graph depends on."""
        algorithm, buffer = self.algorithm, self.buffer
        hooks = algorithm.resting_parameters, algorithm.count_updates, algorithm.td_errors
        objects = self.target_updater, buffer, buffer.sampler, buffer.storage
        definitions = [*(getattr(hook, "__func__", hook) for hook in hooks), *map(type, objects)]
        return bool(
            len(buffer.transform)
            or any(map(_is_user_definition, definitions))
            or not self.update.has_standard_optimizers()
            or self.update.has_counters
        )

    def follow_schedules(self, frames: int, first_budget: int) -> None:
        """Set the learning rate and the algorithm's scheduled values for this frame count."""
        config = self._config
        length = max(config.schedule_frames or first_budget, 1)
        progress, lr_factor = min(frames / length, 1), 1.0
        self.algorithm.follow_schedule(self.group, progress)
        if config.lr_schedule != "constant":
            lr_factor = self._anneal_learning_rate(frames, length) / (config.lr or 1)
        self.extensions.follow_schedules(progress, self.optimizers, lr_factor)

    def _anneal_learning_rate(self, frames: int, length: int) -> float:
        """Set the rate of every optimizer by a schedule of `length` frames, and return it."""
        config = self._config
        if config.lr_end == 0 and frames >= length:
            # Doubling the length, rather than using the new max_n_frames, makes the learning rate
            # depend only on the frame count, however often the run is extended.
            length <<= (frames // length).bit_length()
            if length != self._announced_schedule_length:
                self._announced_schedule_length = length
                log_message(
                    f"The learning rate of {self.group} has come down to 0, so it continues along "
                    f"the same schedule stretched to {length:,} frames. To control this, set "
                    "experiment.schedule_frames or experiment.lr_end."
                )
        progress = min(frames / length, 1)
        learning_rate = interpolate_schedule(config.lr_schedule, config.lr, config.lr_end, progress)
        for optimizer in self.optimizers.values():
            for parameter_group in optimizer.param_groups:
                parameter_group["lr"] = learning_rate
        return learning_rate

    def list_budget_schedules(self) -> list[str]:
        """Return the names of the schedule fields whose length follows from the frame budget."""
        owners = {"lr_schedule": self._config, "entropy_schedule": self.algorithm}
        names = [n for n, owner in owners.items() if getattr(owner, n, "constant") != "constant"]
        return names if self._config.schedule_frames is None else []

    @functools.cached_property
    def anneals_exploration(self) -> bool:
        """Whether the policy has an epsilon or an action noise that is annealed."""
        return hasattr(self._exploration, "step")

    def anneal_exploration(self, frames: int) -> None:
        """Advance the schedule of epsilon or of the action noise by `frames`."""
        if self.anneals_exploration:
            self._exploration.step(frames)

    def report(self) -> list[str]:
        """Return one line for each part that has run, which says whether it is compiled."""
        lines = [self.compiler.report()]
        if self.compiler.active and self.compiler.has_run:
            obstacle = self.compiler.extra_state.get("obstacle") or self.update.find_graph_break()
            way = (
                f"one by one, because {obstacle}" if obstacle else "in one call, with the optimizer"
            )
            lines.append(f"An iteration's updates of {self.group}: {way}.")
        if self.value_pass.compiler.has_run:
            lines.append(self.value_pass.compiler.report())
        return lines + self.extensions.report()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state. Only the entry "buffer" shares memory, since it is large."""
        state = {
            "loss": self.loss.state_dict(),
            "optimizers": {name: value.state_dict() for name, value in self.optimizers.items()},
            "target_updater": self.target_updater and self.target_updater.state_dict(),
            "as_configured": self._configured_hyperparameters,
            "compiler": self.compiler.state_dict(),
            "step_compilers": {k: each.state_dict() for k, each in self.update.compilers.items()},
            "predictor": self.value_pass.compiler.state_dict(),
            "experience": self.batches.state_dict(),
            "algorithm": self.algorithm.group_state(self.group),
        }
        if self.extensions:
            state["extensions"] = self.extensions.state_dict()
        return {**copy.deepcopy(state), "buffer": self.batches.buffer_state_dict()}

    def load_state_dict(
        self, state: dict[str, Any], /, changed_fields: Collection[str] = ()
    ) -> list[str]:
        """Load a state. Saved hyperparameters are kept, unless the config has changed them.

        Returns:
            The names of the optimizers whose saved state is for other parameters.
        """
        changed = {
            part: {k: v for k, v in values.items() if state["as_configured"][part].get(k) != v}
            for part, values in self._configured_hyperparameters.items()
        }
        if "lr_schedule" in changed_fields:
            changed["optimizer"]["lr"] = self._config.lr
        self.loss.load_state_dict(state["loss"])
        for name, value in changed["loss"].items():
            self.loss.get_buffer(name).fill_(value)
        mismatched = self._load_optimizers(state["optimizers"], changed["optimizer"])
        if self.target_updater is not None:
            self.target_updater.load_state_dict(state["target_updater"])
        self.compiler.load_state_dict(state["compiler"])
        for name, compiler in self.update.compilers.items():
            compiler.load_state_dict(state.get("step_compilers", {}).get(name))
        self.value_pass.compiler.load_state_dict(state["predictor"])
        self.batches.load_state_dict(state["experience"], state["buffer"], changed_fields)
        self.algorithm.load_group_state(self.group, copy.deepcopy(state["algorithm"]))
        if "extensions" in state:
            self.extensions.load_state_dict(state["extensions"])
        self.update.finish_restore()
        return mismatched

    def _load_optimizers(self, states: dict[str, Any], overrides: dict[str, Any]) -> list[str]:
        sizes = {name: _count_parameters(o.param_groups) for name, o in self.optimizers.items()}
        saved_sizes = {name: _count_parameters(s["param_groups"]) for name, s in states.items()}
        mismatched = [n for n in sizes | saved_sizes if sizes.get(n) != saved_sizes.get(n)]
        for name, optimizer in self.optimizers.items():
            if name not in mismatched:
                saved = copy.deepcopy(states[name])
                for parameter_group in saved["param_groups"]:
                    parameter_group.update(overrides)
                _load_in_place(optimizer, saved)
        return mismatched

    def _read_hyperparameters(self) -> dict[str, Any]:
        """Return the config's values that the loss and the optimizers repeat in their state."""
        return {
            "loss": {name: b.item() for name, b in self.loss.named_buffers() if b.ndim == 0},
            "optimizer": dict(next(iter(self.optimizers.values())).defaults),
        }


def _are_shipped(*hooks: Callable) -> bool:
    functions = (getattr(hook, "__func__", None) for hook in hooks)
    return all(function and _is_shipped_definition(function) for function in functions)


def _count_parameters(parameter_groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in parameter_groups]


def _load_in_place(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load `state`, and keep the list and the dicts of parameter groups that others may hold."""
    groups, by_parameter = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update({name: value for name, value in loaded.items() if name != "params"})
    by_parameter.clear()
    by_parameter.update(optimizer.state)
    optimizer.param_groups, optimizer.state = groups, by_parameter
