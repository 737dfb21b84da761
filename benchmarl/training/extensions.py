"""`GroupExtensions` calls the hooks of a group's extensions, and checks what they return."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarl.algorithms import Algorithm, Extension
from benchmarl.algorithms.common import AGENT_MASK
from benchmarl.algorithms.components.recurrent import FOLLOWS_HISTORY, HISTORY, add_history
from benchmarl.algorithms.loss_utils import get_importance_weights, masked_mean
from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_function import CompiledFunction
from benchmarl.errors import ConfigError, DivergedError
from benchmarl.models.recurrent import STEP_MASK
from benchmarl.provenance import is_shipped
from benchmarl.tensordict_utils import FlatTensors, Minibatch
from benchmarl.training.extension_builder import build_extensions, has_hook


class GroupExtensions:
    """The extensions that an algorithm's config lists, for one group. There may be none.

    Args:
        group: The group's name.
        algorithm: The group's algorithm.
        seed: The run's seed.
        compiler: The compiler of the group's update.

    Attributes:
        by_name: The extensions.
        modules: One module that holds them all.
        reward_means: The mean intrinsic rewards of the last collected batch, by logged name.
        may_read_any_key: Whether one is a user's. Ours read only what the algorithm's loss does.
    """

    def __init__(self, group: str, algorithm: Algorithm, *, seed: int, compiler: Compiler):
        self._group, self._algorithm = group, algorithm
        self.by_name = build_extensions(group, algorithm, seed)
        self.modules = nn.ModuleDict({f"extension_{k}": v for k, v in self.by_name.items()})
        self.reward_means: FlatTensors = {}
        self.may_read_any_key = not all(is_shipped(type(each)) for each in self.by_name.values())

        rewarding = self._select("intrinsic_reward")
        replayed = [n for n, e in rewarding.items() if e.rewards_at_replay]
        self._at_replay = {} if algorithm.on_policy else {n: rewarding[n] for n in replayed}
        self._rewards = {
            name: _IntrinsicReward(extension)
            for name, extension in rewarding.items()
            if name not in self._at_replay
        }
        # The batches of whole episodes all differ in size, so no graph would be used twice.
        is_regular = not algorithm.experiment_config.episodes.enabled
        self._compilers = {
            name: compiler.for_part(f"The {name} reward of {group}", enabled=is_regular)
            for name in self._rewards
        }
        self._compiled_rewards = {
            name: CompiledFunction(reward, self._compilers[name])
            for name, reward in self._rewards.items()
        }
        self._with_loss, self._with_logs = self._select("extra_loss"), self._select("logged_values")
        self.with_after_update = list(self._select("after_update").values())

    def __bool__(self) -> bool:
        return bool(self.by_name)

    # Optimizers.

    def make_optimizers(self, others: Mapping[str, Optimizer]) -> dict[str, Optimizer]:
        """Return an optimizer for each loss with parameters that `others` do not train."""
        groups = (group for optimizer in others.values() for group in optimizer.param_groups)
        taken = {id(parameter) for group in groups for parameter in group["params"]}
        optimizers = {}
        for name, extension in self._with_loss.items():
            _require_new_name(extension, f"loss_{name}", others)
            trainable = (p for p in extension.parameters() if p.requires_grad)
            own: list[Tensor] = [p for p in trainable if id(p) not in taken]
            if own:
                optimizers[f"loss_{name}"] = self._algorithm.experiment_config.make_optimizer(own)
        return optimizers

    def follow_schedules(
        self, progress: float, optimizers: Mapping[str, Optimizer], lr_factor: float
    ) -> None:
        """Call `follow_schedule`, and set each own learning rate to `lr_factor` times its start."""
        for name, extension in self.by_name.items():
            extension.follow_schedule(progress)
            if extension.lr is not None and f"loss_{name}" in optimizers:
                for parameter_group in optimizers[f"loss_{name}"].param_groups:
                    parameter_group["lr"] = extension.lr * lr_factor

    # Rewards.

    def add_rewards(
        self, batch: TensorDictBase, normalize: Callable[[TensorDictBase], TensorDictBase] | None
    ) -> None:
        """Add the intrinsic rewards to a collected batch.

        Args:
            batch: The batch, whose reward entries are replaced, and not changed in place.
            normalize: Makes the observations what the losses will see, if they are normalized.
        """
        if not self._rewards:
            return
        shown = batch.copy() if normalize is None else normalize(batch.copy())
        all_rows = Minibatch(shown, torch.arange(len(shown)))
        for name, function in self._compiled_rewards.items():
            function.check_guards()
            reward, mean = function(all_rows)
            function.release_inputs()
            if not mean.isfinite():
                raise DivergedError(
                    f"{type(self.by_name[name]).__name__}.intrinsic_reward returned "
                    f"{mean:g} for group {self._group!r}. Nothing was learned from it, and the "
                    "checkpoints are intact. Look for a division by zero, or a logarithm of it."
                )
            _add_reward(batch, self._group, reward)
            self.reward_means[f"reward_{name}"] = mean.clone()

    def add_replayed_rewards(self, sample: TensorDictBase) -> tuple[TensorDictBase, FlatTensors]:
        """Return `sample` with the rewards that are computed at replay, and their means."""
        means: FlatTensors = {}
        result = sample.copy() if self._at_replay else sample
        for name, extension in self._at_replay.items():
            reward, means[f"reward_{name}"] = _IntrinsicReward(extension)(sample)
            _add_reward(result, self._group, reward)
        return result, means

    # Losses and logged values. These run inside the compiled update.

    def compute_losses(
        self, minibatch: TensorDictBase, taken: Collection[NestedKey]
    ) -> FlatTensors:
        """Return the mean of each extra loss, by a name that is not among those `taken`."""
        losses: FlatTensors = {}
        for name, extension in self._with_loss.items():
            _require_new_name(extension, f"loss_{name}", taken)
            values = extension.extra_loss(_prepare_input(extension, minibatch))
            weights = get_importance_weights(extension.algorithm_loss, minibatch)
            loss = _average(extension, "extra_loss", values, minibatch, weights)
            if not loss.requires_grad:
                raise ConfigError(
                    f"{type(extension).__name__}.extra_loss has no gradient, so it would train "
                    "nothing. It must call a network: the logits, values and log-probabilities "
                    "in a minibatch are constants. Use get_distribution or call_policy for the "
                    "policy's present outputs, or return the value from logged_values."
                )
            losses[f"loss_{name}"] = loss
        return losses

    @torch.no_grad()
    def compute_logs(self, minibatch: TensorDictBase, taken: Collection[NestedKey]) -> FlatTensors:
        """Return the mean of each logged value, by a name that is not among those `taken`."""
        logs: FlatTensors = {}
        for extension in self._with_logs.values():
            values = extension.logged_values(_prepare_input(extension, minibatch))
            if not isinstance(values, Mapping):
                raise ConfigError(
                    f"{type(extension).__name__}.logged_values must return a dict of tensors."
                )
            for key, value in values.items():
                _require_new_name(extension, key, [*taken, *logs, *self._list_reward_names()])
                if isinstance(value, int | float):
                    value = torch.full((), value, device=self._algorithm.device)
                if not (isinstance(value, Tensor) and value.ndim == 0):
                    value = _average(extension, f"logged_values()[{key!r}]", value, minibatch)
                logs[key] = value.detach().float().clone()
        return logs

    def _list_reward_names(self) -> list[str]:
        return [f"reward_{name}" for name in self._rewards]

    def _select(self, hook: str) -> dict[str, Extension]:
        """Return the extensions that override `hook`."""
        return {name: each for name, each in self.by_name.items() if has_hook(type(each), hook)}

    # Reporting and saving.

    def report(self) -> list[str]:
        """Return one line for each intrinsic reward that has run: whether it is compiled."""
        return [compiler.report() for compiler in self._compilers.values() if compiler.has_run]

    def state_dict(self) -> dict[str, Any]:
        compilers = {name: compiler.state_dict() for name, compiler in self._compilers.items()}
        return {"modules": self.modules.state_dict(), "compilers": compilers}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        self.modules.load_state_dict(state["modules"])
        for name, compiler in self._compilers.items():
            compiler.load_state_dict(state["compilers"].get(name))


class _IntrinsicReward:
    """An extension's reward, in the form that `CompiledFunction` compiles."""

    is_mixed_precision = False

    def __init__(self, extension: Extension):
        self.extension = extension

    @torch.no_grad()
    def __call__(self, sample: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Return each agent's reward, [..., n_agents, 1], which is 0 if absent, and its mean."""
        extension, group = self.extension, self.extension.group
        reward = extension.intrinsic_reward(_prepare_input(extension, sample))
        reward = _squeeze(extension, "intrinsic_reward", reward, sample)
        if reward.ndim == sample.ndim:
            reward = reward.unsqueeze(-1).expand(sample[group].shape)
        mask = extension.algorithm.get_loss_mask(group, sample)
        if mask is not None:
            reward = torch.where(mask, reward, 0)
        return reward.unsqueeze(-1), masked_mean(reward, mask)

    def guarded_objects(self) -> tuple[list[Any], list[Any]]:
        return [self], []

    def tensors_to_verify(self, result: tuple[Tensor, Tensor]) -> list[Tensor]:
        return [result[0]]


def _require_new_name(extension: Extension, name: str, taken: Iterable[NestedKey]) -> None:
    if name in taken:
        raise ConfigError(
            f"{type(extension).__name__} would log {name!r}, which is logged already. Rename the "
            "class or the value."
        )


def _prepare_input(extension: Extension, data: TensorDictBase) -> TensorDictBase:
    """Return a copy of `data`, on whose "next" a recurrent network remembers the steps before."""
    data = data.copy()
    if extension.algorithm.get_sequences(extension.group) is None:
        return data
    data["next"].pop(FOLLOWS_HISTORY, None)  # That shortcut is wrong at an episode's last step.
    return data if HISTORY in data else add_history(data)


def _add_reward(data: TensorDictBase, group: str, reward: Tensor) -> None:
    """Add `reward` to each agent's, and its mean to the team's, which is what a mixer reads."""
    team = data.get(("next", "reward"), None)
    own = data.get(("next", group, "reward"), None)
    data["next", group, "reward"] = (team.unsqueeze(-2) if own is None else own) + reward
    if team is not None:
        data["next", "reward"] = team + reward.mean(-2)


def _squeeze(extension: Extension, hook: str, values: Any, data: TensorDictBase) -> Tensor:
    """Return what a hook returned as floats, shaped [..., n_agents] or [...]."""
    steps, agents = data.shape, data[extension.group].shape
    for shape in (agents, steps):
        if isinstance(values, Tensor) and values.shape in (shape, (*shape, 1)):
            return values.reshape(shape).to(torch.get_default_dtype())
    found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else repr(values)
    raise ConfigError(
        f"{type(extension).__name__}.{hook} has {found}, but must have one value for each agent, "
        f"{list(agents)}, or for each step, {list(steps)}. Average over features with mean(-1), "
        "but not over samples or agents, of which some may be padding or absent. Expand a value "
        "that depends on no sample: value.expand(minibatch.shape)."
    )


def _average(
    extension: Extension,
    hook: str,
    values: Any,
    minibatch: TensorDictBase,
    weights: Tensor | None = None,
) -> Tensor:
    """Return the mean of a hook's result over the agents and steps that are learned from."""
    values = _squeeze(extension, hook, values, minibatch)
    mask = minibatch.get((extension.group, AGENT_MASK), minibatch.get(STEP_MASK, None))
    if mask is not None and mask.ndim > values.ndim:
        mask = mask.any(-1)
    return masked_mean(values, mask, weights)
