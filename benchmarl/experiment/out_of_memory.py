"""The error for a GPU whose memory has run out, which names the option to lower."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import torch

from benchmarl.configuration import limits
from benchmarl.errors import BenchmarlError
from benchmarl.experiment.memory_checks import UNUSUAL_SIZE_FACTOR
from benchmarl.gpu_memory import Phase, get_phases, is_out_of_gpu_memory
from benchmarl.run_spec import RunSpec
from benchmarl.storage.run_folder import RunFolder

_ACTIVITIES: dict[Phase, str] = {
    "building": "the run was built",
    "restoring": "the checkpoint was loaded",
    "collecting": "a batch was collected",
    "storing": "a batch was stored",
    "training": "the networks were updated",
    "evaluating": "the policy was evaluated",
    "saving": "a checkpoint was saved",
}
_AMOUNTS = re.compile(
    r"Tried to allocate (\S+ \w+)\. GPU \d+ has a total capacity of (\S+ \w+) of which (\S+ \w+) is"
)


class GpuMemoryError(BenchmarlError, torch.OutOfMemoryError):
    """A GPU's memory has run out. Code that catches torch's own error catches this one too."""


@contextlib.contextmanager
def explain_full_gpu(run: RunSpec, folder: RunFolder, phase: Phase) -> Iterator[None]:
    """Raise `GpuMemoryError` if the GPU's memory runs out in the block.

    Args:
        run: The run, whose options the message names.
        folder: The run's folder, whose newest checkpoint the message names.
        phase: What the block does, except where code in it has a `note_phase` of its own.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, GpuMemoryError) or not is_out_of_gpu_memory(error):
            raise
        message = _describe(error, run, [*get_phases(error), phase])
        if frames := max(folder.checkpoints(), default=0):
            message += f" The checkpoint at {frames:,} frames is intact."
        raise GpuMemoryError(message) from error


def _describe(error: Exception, run: RunSpec, phases: list[Phase]) -> str:
    phase = next(each for each in phases if each != "compiling")
    text = f"The GPU ran out of memory while {_ACTIVITIES[phase]}"
    if amounts := _AMOUNTS.search(str(error.__cause__ or error)):
        text += " ({0} more was needed, and {2} of {1} was free)".format(*amounts.groups())
    text += f". Lower {' or '.join(dict.fromkeys(_list_fields_to_lower(run, phase)))}."
    if _has_replay_on_gpu(run):
        text += " Or move the replay buffer off the GPU, with experiment.buffer_device=cpu."
    if "compiling" in phases:
        text += " That part was being compiled, and may need less with experiment.compile=never."
    return text


def _list_fields_to_lower(run: RunSpec, phase: Phase) -> list[str]:
    """Return the options that decide how much memory a phase takes, the likeliest one first."""
    config, sizes = run.config, limits.get_experiment_sizes(run.config, run.on_policy)
    envs, batch, minibatch, episodes = (
        # A group may have a size of its own.
        max((s for name, s in sizes.items() if name.split()[0] == role), key=lambda s: s.value).name
        for role in ("envs", "batch", "minibatch", "episodes")
    )
    if config.episodes.enabled:
        batch, minibatch = envs, envs if run.on_policy else "experiment.episodes.batch_size"
    stored = "experiment.off_policy_memory_size" if _has_replay_on_gpu(run) else batch

    models = run.model_config, run.critic_model_config
    networks = list(limits.find_network_sizes(run.algorithm_config, *models, config))
    saved = stored if _has_replay_on_gpu(run) else _find_most_unusual(networks)
    fields = {
        "building": [_find_most_unusual([sizes["envs"], sizes["episodes"], *networks])],
        "restoring": [saved],
        "collecting": [batch, envs],
        "storing": [stored],
        "training": [minibatch],
        "evaluating": [episodes],
        "saving": [saved],
    }[phase]
    # These multiply what every phase takes.
    others = [*networks, *(size for size in limits.find_task_sizes(run.task) if size.limit)]
    fields += [size.name for size in others if size.excess > UNUSUAL_SIZE_FACTOR]
    return [name[0].lower() + name[1:] for name in fields]


def _find_most_unusual(sizes: list[limits.Size]) -> str:
    """Name the size that is furthest above its usual value, or the largest if none is above."""
    found = max(sizes, key=lambda size: (max(size.excess, 1), size.value), default=None)
    return "the size of the model" if found is None else found.name


def _has_replay_on_gpu(run: RunSpec) -> bool:
    return not run.on_policy and run.config.buffer_device.startswith("cuda")
