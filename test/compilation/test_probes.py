"""Probes notice every change of what they cover, whether or not dicts have usable versions."""

import collections
import copy
import types

import pytest
import torch

from benchmarl.compilation.trace import probes
from benchmarl.compilation.trace.saved_values import (
    AttributeMapping,
    SavedContainer,
    SavedNamespace,
    SavedTensor,
    Tier,
)


class Slotted:
    __slots__ = ("empty", "filled")


def make_values():
    slotted = Slotted()
    slotted.filled = 1
    return types.SimpleNamespace(
        instance=types.SimpleNamespace(read=1, unread=1),
        cls=type("Example", (), {"read": 1, "unread": 1}),
        table={"a": 1},
        empty={},
        ordered=collections.OrderedDict(a=1, b=2),
        function=lambda x=1: x,
        cell=types.CellType(1),
        slotted=slotted,
        tensor=torch.zeros(2, 2, requires_grad=True),
    )


def read_probes(values):
    whole = [
        AttributeMapping(values.function, ["__code__", "__defaults__"]),
        AttributeMapping(values.cell, ["cell_contents"]),
        AttributeMapping(values.slotted, Slotted.__slots__),
    ]
    named = vars(values.instance), AttributeMapping.of_class(values.cls)
    copies = [
        *(SavedNamespace(each, {}, Tier.EVERYTHING, Tier.EVERYTHING) for each in whole),
        *(SavedNamespace(each, {"read": Tier.USER}, Tier.USER, Tier.USER) for each in named),
        *map(SavedContainer, (values.table, values.empty, values.ordered)),
        SavedTensor(values.tensor, with_content=False),
    ]
    found = probes.Probes()
    for saved in copies:
        saved.add_probes(found)
    return probes.ProbeReadings(found)


CHANGES = [
    "instance.read = True",
    "instance.new = 1",
    "cls.read = 2",
    "del cls.read",
    "table['a'] = 1.0",
    "table['b'] = table.pop('a')",
    "table['b'] = 1",
    "empty.update(table)",
    "ordered.move_to_end('a')",
    "function.__defaults__ = (2,)",
    "cell.cell_contents = 2",
    "del cell.cell_contents",
    "slotted.empty = 1",
    "del slotted.filled",
    "tensor.data = tensor.data.clone()",
    "tensor.data = tensor.data.T",
    "tensor.data = tensor.data[:1]",
    "tensor.requires_grad = False",
    "tensor.register_hook(abs)",
]


@pytest.mark.parametrize("has_versions", [True, False])
def test_a_change_is_noticed_and_a_harmless_write_is_not(has_versions, monkeypatch):
    assert probes._are_dict_versions_reliable()
    if not has_versions:
        monkeypatch.setattr(probes, "_are_dict_versions_reliable", lambda: False)
        monkeypatch.setattr(probes, "get_dict_version", lambda _: 0)
    for change in CHANGES:
        values = make_values()
        readings = read_probes(values)
        values.instance.unread = values.cls.unread = 2
        values.tensor.data += 1
        assert readings.are_unchanged()
        exec(change, {}, vars(values))
        assert not readings.are_unchanged(), change
        assert not readings.are_unchanged(), change


def test_copying_an_instance_is_no_change_of_its_class():
    class Layer:
        def forward(self):
            pass

    found = probes.Probes()
    found.add_dict(vars(Layer), ["forward"])
    readings = probes.ProbeReadings(found)
    copy.deepcopy(Layer())
    assert "__slotnames__" in vars(Layer) and readings.are_unchanged()
    Layer.backward = None
    assert not readings.are_unchanged()
