"""Appending frames to a replay buffer leaves it as TorchRL's `extend` would."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer, TensorDictRoundRobinWriter

from benchmarl.data.replay.off_policy import try_to_append
from benchmarl.data.replay.prioritized import PriorityTreeSampler
from benchmarl.data.replay.storage import TransitionStorage
from benchmarl.tensordict_utils import get_tensors
from support.helpers import assert_same


def make_buffer(**options):
    storage = TransitionStorage(10, device="cpu", observed=["observation"])
    return TensorDictReplayBuffer(storage=storage, collate_fn=lambda sample: sample, **options)


def make_frames(count):
    observations = torch.randn(count + 1, 3)
    tensors = {"observation": observations[:-1], ("next", "observation"): observations[1:]}
    return TensorDict(tensors, [count])


def test_the_buffer_holds_what_torchrl_would():
    ours, theirs, appended = make_buffer(), make_buffer(), []
    for count in (4, 4, 4, 11, 10, 1):
        frames = make_frames(count)
        appended.append(try_to_append(ours, get_tensors(frames), count))
        if not appended[-1]:
            ours.extend(frames)
        theirs.extend(frames)
        assert_same(ours.state_dict(), theirs.state_dict())
    assert appended == [False, True, True, False, True, True]


@pytest.mark.parametrize(
    "customize",
    [
        lambda buffer: buffer.append_transform(lambda data: data),
        lambda buffer: buffer.set_sampler(PriorityTreeSampler(alpha=0.5, beta=0.5)),
        lambda buffer: buffer.set_writer(TensorDictRoundRobinWriter(track_generations=True)),
        lambda buffer: setattr(buffer, "extend", print),
        lambda buffer: TensorDictReplayBuffer(storage=buffer.storage, collate_fn=list),
    ],
    ids=["transform", "priorities", "generations", "patched", "shared storage"],
)
def test_a_customized_buffer_is_left_to_torchrl(customize):
    buffer = make_buffer()
    buffer.extend(make_frames(2))
    _kept_alive = customize(buffer)
    assert not try_to_append(buffer, get_tensors(make_frames(2)), 2)
    assert len(buffer) == 2
