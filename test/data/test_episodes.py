"""Episodes are packed into few shapes, and replay samples the newest of them uniformly."""

import collections

import numpy as np
import pytest
import torch

from benchmarl.data.replay.episodes import EpisodeLayout, EpisodeSampler
from benchmarl.models.recurrent import STEP_MASK


def make_sampler(**options):
    defaults = {"batch_size": 2, "buffer_size": 4, "capacity": 100, "max_steps": 5}
    return EpisodeSampler(**{**defaults, "in_rows": False, **options})


def draw_frames(sampler):
    indices, info = sampler.sample(None, 0)
    return indices[info[STEP_MASK]].tolist()


def test_short_episodes_share_a_row_and_padding_repeats_a_last_step():
    indices, mask = EpisodeLayout(4, 5).pack([0, 2, 6, 9], [2, 4, 3, 2])
    assert indices.tolist() == [[2, 3, 4, 5, 10], [6, 7, 8, 9, 10], [0, 1, 10, 10, 10]]
    assert mask.sum(1).tolist() == [4, 5, 2]
    assert sorted(indices[mask].tolist()) == list(range(11))


@pytest.mark.parametrize("n_episodes", [1, 10, 32, 1000])
def test_any_episodes_fit_one_of_a_few_shapes(n_episodes):
    layout, generator = EpisodeLayout(n_episodes, 20), np.random.default_rng(0)
    assert len(layout.row_counts) <= 8
    for longest in (1, 7, 20):
        lengths = generator.integers(1, longest + 1, n_episodes)
        starts = lengths.cumsum() - lengths
        indices, mask = layout.pack(starts.tolist(), lengths.tolist())
        assert len(indices) in layout.row_counts
        assert sorted(indices[mask].tolist()) == list(range(lengths.sum()))
        # A row begins with an episode, and within one the frames follow one another.
        continues = mask & ~torch.isin(indices, torch.from_numpy(starts))
        assert not continues[:, 0].any()
        assert (indices.diff()[continues[:, 1:]] == 1).all()
        frames = layout.pad(np.arange(lengths.sum()))
        assert len(frames.indices) <= indices.numel()
        assert frames.indices[frames.mask].tolist() == list(range(lengths.sum()))


def test_replay_samples_the_newest_episodes_equally_often_whatever_their_length():
    torch.manual_seed(0)
    sampler = make_sampler()
    sampler.add_episodes([3, 1, 5])
    sampler.add_episodes([1, 2])
    episodes = {(3,), (4, 5, 6, 7, 8), (9,), (10, 11)}
    counts = collections.Counter()
    for _ in range(1000):
        frames = draw_frames(sampler)
        found = [episode for episode in episodes if episode[0] in frames]
        assert len(found) == 2
        assert sorted(frames) == sorted(sum(found, ()))
        counts.update(found)
    assert all(440 < counts[episode] < 560 for episode in episodes)


def test_an_episode_is_forgotten_once_the_ring_buffer_overwrites_its_first_frame():
    sampler = make_sampler(capacity=10)
    sampler.add_episodes([4, 4, 3])
    assert sampler.n_episodes == 2
    assert sorted(draw_frames(sampler)) == [0, 4, 5, 6, 7, 8, 9]
    assert make_sampler(capacity=10).fits(sampler.state_dict())
    assert not make_sampler(capacity=11).fits(sampler.state_dict())
    assert not make_sampler(capacity=10, max_steps=3).fits(sampler.state_dict())
