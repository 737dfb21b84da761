"""Refusing a batch or a replay that cannot fit. `states` has each group's recurrent state."""

from __future__ import annotations

from typing import Any

from torchrl.data import Composite

from benchmarl.replay.room import bytes_of, require_room
from benchmarl.replay.transitions import Transitions, is_stack


def check_batch_fits(run: Any, states: dict[str, Composite]) -> None:
    frames = run.config.frames_per_batch(run.on_policy)
    # Each is there now and next. Stacking the steps holds the batch twice.
    frame = 2 * bytes_of(run.observation_spec, run.state_spec, run.info_spec)
    frame += bytes_of(run.action_spec, *states.values())
    field = f"{'on' if run.on_policy else 'off'}_policy_collected_frames_per_batch"
    for device in {run.config.sampling_device, run.config.train_device}:
        require_room(
            2 * frames * frame,
            device,
            what=f"A batch of {frames:,} frames",
            remedy=f"Lower experiment.{field}.",
        )


def check_replay_fits(run: Any, states: dict[str, Composite]) -> None:
    size = 0
    specs = (run.observation_spec, run.state_spec, run.action_spec, run.action_mask_spec)
    for group, learner in run.learners.items():
        if isinstance(storage := learner.buffer.storage, Transitions):
            read = learner.experience.keys_kept
            others = run.group_map.keys() - {group}
            own = [
                leaf[..., :1] if is_stack(key) else leaf
                for spec in specs
                if spec is not None
                for key, leaf in spec.items(True, True)
                if (key[0] not in others if read is None else key in read)
            ]
            # Each agent's reward and two ends, and the link to the next observation.
            frame = bytes_of(*own) + 6 * len(run.group_map[group]) + 4
            sequences = run.algorithm.of_group(group).sequences_of(group)
            width = 1 if sequences is None else sequences.width
            size += storage.max_size * (width * frame + bytes_of(states[group]))
    on_disk = run.config.buffer_device == "disk"
    if size:
        require_room(
            size,
            run.folder_name if on_disk else run.config.buffer_device,
            what=f"Replay of {run.config.off_policy_memory_size:,} frames",
            remedy="Lower experiment.off_policy_memory_size, or set "
            + ("another experiment.save_folder." if on_disk else "experiment.buffer_device=disk."),
        )
