"""Check that a run fits in memory before it is built, and raise `ConfigError` if it does not.

Every estimate is a lower bound, so that a run which would fit is never rejected.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchrl.data import Composite
from torchrl.envs import EnvBase

from benchmarl.configuration import limits
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.limits import Size
from benchmarl.data.replay.free_memory import count_bytes, get_free_memory, require_memory
from benchmarl.data.replay.storage import TransitionStorage, is_stack
from benchmarl.environments import TaskClass
from benchmarl.environments.vector.task import VectorEnvTask
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig, SequenceModelConfig
from benchmarl.policies.construction import PolicyInputs
from benchmarl.provenance import is_shipped
from benchmarl.rollout.env_limits import check_unbatched_count
from benchmarl.run_spec import RunSpec
from benchmarl.training.learner import Learner

FLOAT_BYTES = 4
# A trained weight comes with its gradient and with Adam's two moments.
TENSORS_PER_WEIGHT = 4
UNUSUAL_SIZE_FACTOR = 10  # A size is very unusual above this multiple of its typical value.


def check_sample_fits(run: RunSpec, env: EnvBase) -> None:
    """Check the limits on agents, environments and batch memory, using one sample environment."""
    if sum(map(len, run.task.group_map(env).values())) > limits.MAX_AGENTS:
        raise limits.make_agent_limit_error(run.task)
    if (isinstance(run.task, VectorEnvTask) and run.task.is_unbatched) or not env.batch_size:
        sizes = limits.get_experiment_sizes(run.config, run.on_policy)
        check_unbatched_count(sizes["envs"])
        check_unbatched_count(sizes["episodes"])
    # Reading the task's specs copies them several times, which is slow if they are huge.
    try:
        observed = count_bytes(env.observation_spec) // env.batch_size.numel()
    except Exception:  # Some specs have no size, such as text's. The task's own checks follow.
        return
    _require_memory_for_batch(run, 2 * observed)


def check_batch_fits(
    run: RunSpec, inputs: PolicyInputs, info_spec: Composite | None, groups: Collection[str]
) -> None:
    """Check that the weights, a batch, a minibatch and an evaluation each fit in memory."""
    config, sizes = run.config, limits.get_experiment_sizes(run.config, run.on_policy)
    specs, observation_spec = inputs.specs, inputs.make_observation_spec()
    states = inputs.make_hidden_state_specs(groups)
    n_agents = {group: len(specs.group_map[group]) for group in states}
    _check_weights_fit(run, n_agents)
    # A frame holds these twice: for the step, and under "next".
    frame = 2 * count_bytes(observation_spec, specs.state_spec, info_spec)
    frame += count_bytes(specs.action_spec, *states.values())
    agent_counts = _list_agent_counts(run)
    _require_memory_for_batch(run, frame)

    widest = max((_get_widest_activation(run, *item) for item in n_agents.items()), default=0)
    for size in (sizes["envs"], sizes["episodes"]):
        require_memory(
            size.value * (frame + 2 * widest),
            config.sampling_device,
            what=f"A step of {size.value:,} environments",
            remedy=_suggest_remedy([*agent_counts, *_list_network_sizes(run)], size),
        )

    for group, count in n_agents.items():
        size = sizes.get(f"minibatch of {group}", sizes["minibatch"])
        frames = min(size.value, config.frames_per_batch(True)) if run.on_policy else size.value
        widths = sum(_list_widths(run.model_config.of_group(group))) * count
        input_bytes = count_bytes(observation_spec[group], specs.action_spec[group])
        activation_bytes = FLOAT_BYTES * widths + _get_widest_activation(run, group, count)
        require_memory(
            frames * (input_bytes + activation_bytes),
            config.train_device,
            what=f"An update on {frames:,} frames",
            remedy=_suggest_remedy(
                [*agent_counts, *_list_network_sizes(run)], size._replace(value=frames)
            ),
        )


def _require_memory_for_batch(run: RunSpec, frame_bytes: int) -> None:
    config, sizes = run.config, limits.get_experiment_sizes(run.config, run.on_policy)
    frames = config.frames_per_batch(run.on_policy)
    # A batch has at least one step of each environment.
    cause = max(sizes["batch"], sizes["envs"], key=lambda size: size.value)
    for device in {config.sampling_device, config.train_device}:
        require_memory(
            2 * frames * frame_bytes,  # Stacking the steps holds the batch twice.
            device,
            what=f"A batch of {frames:,} frames",
            remedy=_suggest_remedy(_list_agent_counts(run), cause),
        )


def _check_weights_fit(run: RunSpec, n_agents: Mapping[str, int]) -> None:
    count, causes = 0, _list_network_sizes(run)
    for group in n_agents:
        networks = 1
        if not run.config.of_group(group).share_policy_params:
            networks, causes = n_agents[group], [*causes, *_list_agent_counts(run)]
        count += networks * _count_weights(run.model_config.of_group(group))
        algorithm = getattr(run.algorithm_config, "algorithm_configs_map", {}).get(
            group, run.algorithm_config
        )
        if algorithm.has_critic():
            critics = getattr(algorithm, "num_qvalue_nets", 1)
            if not getattr(algorithm, "share_param_critic", True):
                critics, causes = critics * n_agents[group], [*causes, *_list_agent_counts(run)]
            count += critics * _count_weights(run.critic_model_config.of_group(group))
    _require_memory_for_weights(run, count * FLOAT_BYTES, causes)


def _require_memory_for_weights(run: RunSpec, size: int, causes: list[Size]) -> None:
    require_memory(
        TENSORS_PER_WEIGHT * size,
        run.config.train_device,
        what="Training the networks",
        remedy=_suggest_remedy(causes),
    )


def _find_layer_stacks(model: ModelConfig) -> Iterator[list[int]]:
    """Yield the widths of each stack of hidden layers in a built-in model."""
    if isinstance(model, SequenceModelConfig):
        for layer in model.model_configs:
            yield from _find_layer_stacks(layer)
    elif is_shipped(model.associated_class()):
        for field in dataclasses.fields(model):
            value = getattr(model, field.name)
            if field.name.endswith("num_cells"):
                yield list(value)
            elif field.name == "hidden_size":
                # A recurrent or attention layer has at least three square matrices.
                yield from [[value] * 4] * getattr(model, "n_layers", 1)


def _count_weights(model: ModelConfig) -> int:
    return sum(a * b for stack in _find_layer_stacks(model) for a, b in itertools.pairwise(stack))


def _list_widths(model: ModelConfig) -> list[int]:
    return [width for stack in _find_layer_stacks(model) for width in stack]


def _get_widest_activation(run: RunSpec, group: str, n_agents: int) -> int:
    """Return the bytes that one frame takes in the policy's widest layer."""
    widest = max(_list_widths(run.model_config.of_group(group)), default=0)
    return FLOAT_BYTES * widest * n_agents


def _list_agent_counts(run: RunSpec) -> list[Size]:
    return [size for size in limits.find_task_sizes(run.task) if size.limit is not None]


def _list_network_sizes(run: RunSpec) -> list[Size]:
    models = run.model_config, run.critic_model_config
    return list(limits.find_network_sizes(run.algorithm_config, *models, run.config))


def _suggest_remedy(causes: list[Size], first: Size | None = None) -> str:
    """Tell the user to lower the size that exceeds its typical value by the largest factor.

    If `first` is given, it is named unless another size is very unusual.
    """
    if first is not None:
        causes = [first, *(size for size in causes if size.excess > UNUSUAL_SIZE_FACTOR)]
    cause = max(causes, key=lambda size: size.excess, default=None)
    if cause is None:
        return "Choose a smaller model."
    return f"Lower {cause.name[0].lower()}{cause.name[1:]}."


@contextlib.contextmanager
def enforce_build_limits(run: RunSpec) -> Iterator[None]:
    """While a run is built, catch what the estimates cannot foresee, such as a huge custom model.

    A parameter is counted when it is registered, which is before it is filled.
    """
    thread, (free, _) = threading.get_ident(), get_free_memory(run.config.train_device)
    seen: set[int] = set()
    total = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal total
        is_dense = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        if parameter is None or not is_dense or threading.get_ident() != thread:
            return
        if parameter.requires_grad and not parameter.is_meta and parameter.data_ptr() not in seen:
            seen.add(parameter.data_ptr())
            total += parameter.nbytes
            if TENSORS_PER_WEIGHT * total > free:
                _require_memory_for_weights(
                    run, total, [*_list_network_sizes(run), *_list_agent_counts(run)]
                )

    try:
        with (
            nn.modules.module.register_module_parameter_registration_hook(count),
            _limit_vmas_agents(run.task),
        ):
            yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        sizes = limits.get_experiment_sizes(run.config, run.on_policy)
        causes = [*_list_network_sizes(run), *limits.find_task_sizes(run.task)]
        causes += [sizes["envs"], sizes["episodes"]]
        if max(size.excess for size in causes) <= 1:
            raise  # No field is at fault, so the traceback says more.
        raise ConfigError(
            f"Memory ran out while the run was built. {_suggest_remedy(causes)}"
        ) from error


@contextlib.contextmanager
def _limit_vmas_agents(task: TaskClass) -> Iterator[None]:
    """Stop a user's VMAS scenario as soon as it adds one agent too many."""
    if limits.is_built_in(task) or "vmas.simulator.core" not in sys.modules:
        yield
        return
    from vmas.simulator.core import World

    add_agent = World.add_agent

    def add_within_limit(world: World, agent: Any) -> None:
        if len(world.agents) >= limits.MAX_AGENTS:
            raise limits.make_agent_limit_error(task)
        add_agent(world, agent)

    World.add_agent = add_within_limit
    try:
        yield
    finally:
        World.add_agent = add_agent


def _is_out_of_memory(error: Exception) -> bool:
    # On the CPU, torch raises a RuntimeError for this, so only the message tells.
    phrases = ("can't allocate memory", "Storage size calculation overflowed")
    is_in_message = any(phrase in str(error) for phrase in phrases)
    return is_in_message or isinstance(error, MemoryError)


def check_replay_fits(
    config: ExperimentConfig, inputs: PolicyInputs, learners: Mapping[str, Learner], folder: Path
) -> None:
    """Check that the replay buffers will fit in memory, or on the disk, once they are full."""
    size, task, states = 0, inputs.specs, inputs.make_hidden_state_specs(learners)
    specs = inputs.make_observation_spec(), task.state_spec, task.action_spec, task.action_mask_spec
    for group, learner in learners.items():
        if isinstance(storage := learner.buffer.storage, TransitionStorage):
            read = learner.batches.stored_keys
            others = task.group_map.keys() - {group}
            stored = [
                leaf[..., :1] if is_stack(key) else leaf
                for spec in specs
                if spec is not None
                for key, leaf in spec.items(True, True)
                if (key[0] not in others if read is None else key in read)
            ]
            # Each agent has a 4-byte reward and two done flags. The index of the next observation
            # takes 4 bytes.
            frame = count_bytes(*stored) + 6 * len(task.group_map[group]) + 4
            sequences = learner.algorithm.get_sequences(group)
            if sequences is not None and not config.episodes.enabled:
                frame = sequences.width * frame + count_bytes(states[group])
            size += storage.max_size * frame
    on_disk = config.buffer_device == "disk"
    move = f"experiment.buffer_device={'cpu' if 'cuda' in config.buffer_device else 'disk'}."
    if size:
        require_memory(
            size,
            folder if on_disk else config.buffer_device,
            what=f"A replay buffer of {config.off_policy_memory_size:,} frames",
            remedy="Lower experiment.off_policy_memory_size, or set "
            + ("another experiment.save_folder." if on_disk else move),
        )
