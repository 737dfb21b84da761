"""Warnings about options that are set, but have no effect in this run.

They are not errors, since a sweep gives the same options to different algorithms and models.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping

import torch

from benchmarl.algorithms.actor_critic import ActorCritic
from benchmarl.configuration.experiment import EpisodesConfig, ExperimentConfig
from benchmarl.models.precision import has_fast_bfloat16, has_tf32
from benchmarl.training.learner import Learner

# The sizes of batches and minibatches, for an on-policy algorithm and for an off-policy one.
_FRAME_SIZES = {
    True: ("on_policy_collected_frames_per_batch", "on_policy_minibatch_size"),
    False: ("off_policy_collected_frames_per_batch", "off_policy_train_batch_size"),
}


def warn_of_unused_options(
    config: ExperimentConfig, learners: Mapping[str, Learner], *, collects: bool
) -> None:
    """Warn of each option that no group uses. `collects` is False in purely offline training."""
    by_group = [dict(_find_unused_by(learner)) for learner in learners.values()]
    unused = {name: need for name, need in by_group[0].items() if all(name in g for g in by_group)}
    for name, need in (unused | dict(_find_unused_recording(config, collects=collects))).items():
        warnings.warn(f"{name} has no effect without {need}.", stacklevel=1)
    for group, learner in learners.items():
        if learner.batches.is_prioritized and learner.buffer.batch_size == 1:
            warnings.warn(
                f"A minibatch of {group} holds only one item, so the importance-sampling weights "
                "of prioritized replay have no effect. Lower experiment.sequence_length, or raise "
                "experiment.off_policy_train_batch_size.",
                stacklevel=1,
            )
    precisions = {config.of_group(group).precision for group in learners}
    if "tf32" in precisions and not has_tf32(torch.device(config.train_device)):
        warnings.warn(
            "experiment.precision=tf32 has no effect without training on an NVIDIA GPU of the "
            f"Ampere generation or later. On {config.train_device}, this run uses float32.",
            stacklevel=1,
        )
    if "bfloat16" in precisions and not has_fast_bfloat16(torch.device(config.train_device)):
        warnings.warn(
            "This processor has no fast bfloat16, so experiment.precision=bfloat16 gains "
            "nothing, and may be slower than float32.",
            stacklevel=1,
        )


def _find_unused_by(learner: Learner) -> Iterator[tuple[str, str]]:
    """Yield each option that this group does not use, and what the option needs."""
    algorithm, config = learner.algorithm, learner.algorithm.experiment_config
    yield from _find_unused_sizes(config, algorithm.on_policy)
    if not config.episodes.enabled:
        yield from _find_unused_sequence_options(learner)
    if config.lr_end and config.lr_schedule == "constant":
        yield "experiment.lr_end", "experiment.lr_schedule"
    if getattr(algorithm, "evaluation_epsilon", None) and config.evaluation_deterministic_actions:
        yield "algorithm.evaluation_epsilon", "experiment.evaluation_deterministic_actions=false"
    if isinstance(algorithm, ActorCritic) and algorithm.n_step is not None:
        field = algorithm.experiment.algorithm_config.__dataclass_fields__.get("lmbda")
        if field is not None and algorithm.lmbda != field.default:
            yield "algorithm.lmbda", "GAE, which algorithm.n_step replaces"
    has_no_schedule = getattr(algorithm, "entropy_schedule", None) == "constant"
    if has_no_schedule and getattr(algorithm, "entropy_coef_end", 0):
        yield "algorithm.entropy_coef_end", "algorithm.entropy_schedule"


def _find_unused_sizes(config: ExperimentConfig, on_policy: bool) -> Iterator[tuple[str, str]]:
    """Yield the sizes that are given in frames where episodes count, or the other way round."""
    if config.episodes.enabled:
        default, need = ExperimentConfig(), "experiment.episodes.enabled=false"
        for name in (*_FRAME_SIZES[on_policy], "sequence_length", "burn_in"):
            if config.is_set(name) and getattr(config, name) != getattr(default, name):
                yield f"experiment.{name}", need
    elif not on_policy:
        for name in ("batch_size", "buffer_size"):
            episodes = config.episodes
            if episodes.is_set(name) and getattr(episodes, name) != getattr(EpisodesConfig, name):
                yield f"experiment.episodes.{name}", "experiment.episodes.enabled"


def _find_unused_sequence_options(learner: Learner) -> Iterator[tuple[str, str]]:
    algorithm, config = learner.algorithm, learner.algorithm.experiment_config
    if algorithm.get_sequences(learner.group) is None:
        for name in ("sequence_length", "burn_in"):
            if getattr(config, name):
                yield f"experiment.{name}", "a recurrent model"
    elif (config.sequence_length or 0) > config.steps_per_batch(algorithm.on_policy):
        yield "experiment.sequence_length", "batches of at least that many steps"
    elif config.sequence_length == 1 and learner.batches.sums_rewards:
        yield "algorithm.n_step", "sequences of several steps"


def _find_unused_recording(
    config: ExperimentConfig, *, collects: bool
) -> Iterator[tuple[str, str]]:
    if config.record_to is None and config.record_fraction != 1:
        yield "experiment.record_fraction", "experiment.record_to"
    is_played = {"training": collects, "evaluation": config.evaluation}
    if config.record_to is not None and not any(map(is_played.get, config.record_episodes)):
        yield "experiment.record_to", "episodes of a kind in experiment.record_episodes"
