"""Random streams: their seeds never change, and swapping one in leaves the others alone."""

import random

import numpy as np
import pytest
import torch
from torchrl.checkpoint import GlobalRNGState

from benchmarl.rng import (
    CpuRngs,
    RandomStream,
    derive_seed,
    local_seed,
    mix_seeds,
    seed_everything,
    swap_rng,
)


def draw():
    return random.random(), np.random.random(), torch.rand(()).item()


def draw_seeded(seed, count):
    seed_everything(seed)
    return [draw() for _ in range(count)]


def test_derived_seeds_are_those_that_stored_runs_were_made_with():
    assert (derive_seed(0, "training"), mix_seeds(1, 2, 3)) == (1912459015, 955547424)


def test_a_stream_goes_on_where_it_stopped_and_leaves_the_global_generators_alone():
    inner, outer = draw_seeded(derive_seed(3, "role"), 2), draw_seeded(7, 2)
    seed_everything(7)
    stream = RandomStream(3, "role")
    for expected_inner, expected_outer in zip(inner, outer, strict=True):
        with stream.active():
            assert draw() == expected_inner
        assert draw() == expected_outer


def test_a_stream_without_a_role_is_that_of_seed_everything():
    with RandomStream(2**32 + 5).active():
        actual = draw()
    assert [actual] == draw_seeded(5, 1)


def test_a_loaded_stream_repeats_the_saved_one_and_keeps_generators_that_it_lacks():
    saved, loaded = RandomStream(0, "a"), RandomStream(1, "a")
    loaded.load_state_dict({k: v for k, v in saved.state_dict().items() if k != "python"})
    draws = []
    for stream in (saved, loaded, RandomStream(1, "a")):
        with stream.active():
            draws.append(draw())
    assert draws[1] == (draws[2][0], *draws[0][1:])


def test_local_seed_undoes_draws_even_after_an_error():
    expected = draw_seeded(0, 1)
    seed_everything(0)
    with pytest.raises(ZeroDivisionError), local_seed():
        draw()
        raise ZeroDivisionError
    assert [draw()] == expected


def test_swap_rng_advances_the_stream_and_not_the_generator():
    stream, twin = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    before = torch.get_rng_state()
    for _ in range(2):
        with swap_rng(torch.default_generator, stream):
            assert torch.rand(()) == torch.rand((), generator=twin)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("only_numpy", [False, True])
def test_cpu_rngs_seed_and_restore_the_generators_that_they_cover(only_numpy):
    rngs, covered = CpuRngs(only_numpy=only_numpy), [not only_numpy, True, not only_numpy]
    (outer,) = draw_seeded(0, 1)
    seed_everything(0)
    inner = []
    with swap_rng(rngs):
        for _ in range(2):
            rngs.set_state(rngs.make_state(4))
            inner.append(draw())
    assert np.equal(*inner).tolist() == covered
    assert np.equal(draw(), outer).tolist() == covered


@pytest.mark.parametrize("n_normals", [0, 1, 2, 1001])
def test_a_state_is_torchrls_and_reading_it_changes_nothing(n_normals):
    def list_numbers(state):
        _, key, *position = state["numpy"]
        return state["python"], state["torch_cpu"].tolist(), key.tolist(), key.dtype, position

    stream = RandomStream(0)
    with stream.active():
        np.random.standard_normal(n_normals)  # An odd count leaves a spare number.
        expected = GlobalRNGState().state_dict()
        with local_seed():
            following = np.random.standard_normal(3).tolist()
    assert stream.state_dict().keys() == expected.keys()
    assert list_numbers(stream.state_dict()) == list_numbers(expected)
    with local_seed():
        np.random.seed(1)
        np.random.standard_normal()  # The caller's spare number must not reach the stream.
        outer = list_numbers(GlobalRNGState().state_dict())
        with stream.active():
            assert np.random.standard_normal(3).tolist() == following
        assert list_numbers(GlobalRNGState().state_dict()) == outer
