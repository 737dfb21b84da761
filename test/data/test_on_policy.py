"""Overwriting an on-policy buffer leaves it as emptying and extending it would."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from benchmarl.data.replay.on_policy import BatchOverwriter
from benchmarl.torchrl_internals import get_stored_data


def make_buffer():
    sampler = SamplerWithoutReplacement()
    return TensorDictReplayBuffer(storage=LazyTensorStorage(6), sampler=sampler, batch_size=4)


def make_batch(envs=2):
    agents = TensorDict(x=torch.randn(envs, 3, 4, 5), y=torch.randn(1).expand(envs, 3, 4))
    agents.batch_size = envs, 3, 4
    return TensorDict(agents=agents, done=torch.rand(envs, 3, 1) < 0.5, batch_size=[envs, 3])


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer: None,
        lambda buffer: buffer.empty(),
        lambda buffer: buffer.append_transform(
            lambda data: data.set("done", ~data["done"]), invert=True
        ),
        lambda buffer: get_stored_data(buffer.storage).set("done", buffer[:]["done"].clone()),
    ],
    ids=["nothing", "emptied", "a transform", "a replaced entry"],
)
def test_the_buffer_holds_and_samples_what_torchrl_would(change):
    torch.manual_seed(0)
    ours, theirs = make_buffer(), make_buffer()
    overwriter = BatchOverwriter(ours)
    for seed, envs in enumerate((2, 2, 2, 1, 2, 2)):
        batch = make_batch(envs)
        overwriter.write(batch, item_dims=2)
        theirs.empty()
        theirs.extend(batch.reshape(-1))
        assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
        assert (ours[:] == theirs[:]).all()
        samples = []
        for buffer in (ours, theirs):
            torch.manual_seed(seed)
            samples.append(buffer.sample())
            if seed == 1:
                change(buffer)
        assert (samples[0] == samples[1]).all()


def test_a_batch_like_the_last_is_copied_without_torchrl(monkeypatch):
    buffer, batch = make_buffer(), make_batch()
    overwriter = BatchOverwriter(buffer)
    overwriter.write(make_batch(), item_dims=2)
    monkeypatch.delattr(TensorDictReplayBuffer, "extend")
    monkeypatch.setattr(buffer, "empty", None)
    overwriter.write(batch, item_dims=2)
    expected = batch["agents", "x"].flatten(0, 1).clone()
    batch["agents", "x"].zero_()
    assert torch.equal(buffer[:]["agents", "x"], expected)
