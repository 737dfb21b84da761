"""The quick functions on TensorDicts give what TensorDict's own methods do."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from benchmarl.tensordict_utils import copy_without, detach_if_needed, get_tensors

EXTRAS = {
    "tensor": torch.ones(2),
    "text": "not a tensor",
    "lazy stack": lazy_stack([TensorDict(x=torch.ones(1), y=torch.ones(1)) for _ in range(2)]),
}


def make_data(extra):
    agents = TensorDict(action=torch.ones(2, 3), info={"x": torch.ones(2, 3)}, batch_size=[2, 3])
    following = {"agents": agents, "extra": extra, "done": torch.ones(2)}
    return TensorDict({"done": torch.zeros(2), "next": following}, [2], names=["time"])


@pytest.mark.parametrize("extra", EXTRAS.values(), ids=EXTRAS)
def test_the_tensors_are_the_leaves_in_their_order(extra):
    data = make_data(extra)
    actual = [(key, tensor.tolist()) for key, tensor in get_tensors(data).items()]
    assert actual == [(key, tensor.tolist()) for key, tensor in data.items(True, True)]


@pytest.mark.parametrize("extra", EXTRAS.values(), ids=EXTRAS)
def test_a_copy_lacks_the_keys_and_shares_only_tensors(extra):
    data, keys = make_data(extra), {"done", ("next", "agents", "info"), "absent"}
    if isinstance(extra, type(EXTRAS["lazy stack"])):
        keys.add(("next", "extra", "x"))
    copy, expected = copy_without(data, keys), data.exclude(*keys)
    assert repr(copy) == repr(expected)
    assert copy["next", "agents"].names == ["time", None]
    assert copy["next", "done"] is data["next", "done"]
    del copy["next", "agents", "action"]
    assert ("next", "agents", "action") in data


def test_only_data_with_a_graph_is_detached():
    data = make_data(torch.ones(2))
    assert detach_if_needed(data) is data
    data["next", "extra"].requires_grad_()
    assert not detach_if_needed(data).requires_grad
