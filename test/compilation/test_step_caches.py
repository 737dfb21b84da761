"""A dict that a reset empties costs no eager step, unless the step can see the old entries."""

import pytest
import torch

from support.compiling import make_compiler
from support.stepping import Toy, observe, observe_split

KEPT = []


class Caches(Toy):
    def reset(self):
        self.cache = {}

    def advance(self):
        extra = self.read_old_cache()
        self.cache = {}
        return sum(self.look_up() for _ in range(2)) + extra

    def look_up(self):
        if ("sine", 1) not in self.cache:
            self.cache["sine", 1] = self.clock.expand(4).sin()
        return self.cache["sine", 1]

    def read_old_cache(self):
        return 0

    def reset_after_stop(self, inputs):
        return inputs


def read_on_a_rare_branch(self):
    if self.clock == 41:
        return len(self.cache)
    return 0


def keep_the_old_cache(self):
    self.old = self.cache
    return 0


def keep_the_old_cache_in_a_global(self):
    KEPT[:] = KEPT or [self.cache]
    return 0


def check_equals_eager(cls):
    toys, compiler = (cls(), cls()), make_compiler()
    compiled, eager = map(observe, toys, (compiler, make_compiler(enabled=False)), (50, 50))
    torch.testing.assert_close((compiled, toys[0].cache), (eager, toys[1].cache))
    return compiler


def test_only_the_very_first_step_is_eager_also_if_the_run_is_restored_at_a_reset():
    assert check_equals_eager(Caches).calls == 49
    assert observe_split(Caches, make_compiler, 50, split_at=20)[1].calls == 49


class CachesMoreLater(Caches):
    """The entries depend on a Python value, which is different in every other episode."""

    def reset(self):
        self.cache, self.is_odd = {}, int(self.clock) % 10 == 5

    def advance(self):
        observation = super().advance()
        if self.is_odd:
            self.cache["more"] = observation + 0
        return observation


def test_the_traces_that_a_restore_repeats_do_not_change_which_steps_are_eager():
    observe(CachesMoreLater(), straight := make_compiler(), 40)
    for split_at in (17, 22):
        restored = observe_split(CachesMoreLater, make_compiler, 40, split_at)[1]
        assert (restored.calls, restored.extra_state) == (straight.calls, straight.extra_state)


@pytest.mark.parametrize(
    "read",
    [
        lambda self: len(self.cache),
        lambda self: self.cache.get(("sine", 1), 7),
        lambda self: len({**self.cache}),
        lambda self: 7 if self.cache else 0,
        read_on_a_rare_branch,
        keep_the_old_cache,
        keep_the_old_cache_in_a_global,
    ],
)
def test_a_step_that_uses_the_old_dict_finds_it_empty_after_a_reset(read):
    assert check_equals_eager(type("Reads", (Caches,), {"read_old_cache": read})).calls > 25
    assert all(type(each) is dict for each in KEPT)
