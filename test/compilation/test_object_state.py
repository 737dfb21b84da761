"""`ObjectGraph` describes Python objects, and puts a description back."""

import collections
import enum
import random
import types

import numpy as np
import pytest
import torch

from benchmarl.compilation.trace.object_state import ObjectGraph, find_difference


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


def make_world():
    world = types.SimpleNamespace(position=torch.zeros(2), count=0, phase=Phase.EARLY)
    world.bodies = [types.SimpleNamespace(pair=(torch.zeros(1), 1)) for _ in range(2)]
    world.goal, world.array = world.bodies[0], np.zeros(2)
    world.queue, world.tags, world.table = collections.deque([1]), {"a"}, {"a": world.position}
    return world


def make_random_world():
    world = make_world()
    world.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    world.torch_generator = torch.Generator().manual_seed(0)
    return world


def advance(world):
    world.position += 1
    world.count, world.phase, world.goal = 1, Phase.LATE, world.bodies[1]
    world.goal.pair, world.array = (torch.ones(1), 2), world.array + 1
    world.queue.append(2), world.tags.add("b")
    torch.rand(1, generator=world.torch_generator)
    for generator in world.generators:
        generator.random()


def describe(world):
    graph = ObjectGraph([world])
    return graph.nodes, [tensor.tolist() for tensor in graph.tensors]


def test_a_description_is_loaded_into_other_objects_with_its_references():
    source, target = make_random_world(), make_random_world()
    advance(source)
    saved, position = ObjectGraph([source]), target.position
    ObjectGraph([target]).load(saved.nodes, [tensor.clone() for tensor in saved.tensors])
    assert describe(target) == describe(source) != describe(make_random_world())
    assert target.goal is target.bodies[1]
    assert target.position is target.table["a"] is position
    assert [each.random() for each in target.generators] == [
        each.random() for each in source.generators
    ]


def test_a_rollback_undoes_everything_but_skipped_attributes():
    world = make_random_world()
    with ObjectGraph([world], skip={id(world): ["count"]}).rollback_on_exit():
        advance(world)
        world.new = 1
    assert vars(world).pop("count") == 1
    expected = make_random_world()
    del expected.count
    assert describe(world) == describe(expected)


def test_rebinding_replaces_every_reference_to_a_tensor():
    world = make_world()
    graph = ObjectGraph([world])
    graph.rebind([tensor + 5 for tensor in graph.tensors])
    assert world.position is world.table["a"]
    assert (world.position.tolist(), world.goal.pair) == ([5, 5], (5, 1))


def test_a_refresh_follows_a_tensor_that_was_replaced_everywhere():
    world = make_world()
    graph = ObjectGraph([world])
    world.position = world.table["a"] = torch.ones(2)
    assert graph.refresh()
    assert graph.tensors[0] is world.position


@pytest.mark.parametrize(
    "change",
    [
        lambda world: setattr(world, "count", 1),
        lambda world: setattr(world, "count", 0.0),
        lambda world: setattr(world, "position", torch.ones(2)),  # The table keeps the old one.
        lambda world: world.position.unsqueeze_(0),
        lambda world: world.array.fill(1),
        lambda world: world.queue.append(2),
    ],
)
@pytest.mark.parametrize("has_advanced", [False, True])
def test_a_refresh_gives_up_after_any_other_change(change, has_advanced):
    world = make_world()
    graph = ObjectGraph([world])
    if has_advanced:
        graph.advance([tensor + 5 for tensor in graph.tensors])
        assert graph.refresh()
        assert graph.tensors[0] is world.position
    change(world)
    assert not graph.refresh()


def test_a_difference_is_named_and_a_hidden_state_is_reported():
    world = make_world()
    before = ObjectGraph([world])
    world.count = iter([])
    after = ObjectGraph([world])
    assert find_difference(before.nodes, after.nodes) == "SimpleNamespace.count"
    assert (before.unreadable, after.unreadable) == ([], ["list_iterator"])
