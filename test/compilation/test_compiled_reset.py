"""A reset's graph is used only if the comparison with the eager reset has really taken place."""

import contextlib

import pytest
import torch

from benchmarl.compilation.compiled_reset import CompiledResets
from support.compiling import make_compiler
from support.stepping import Toy

STATISTICS = {}


class Respawns(Toy):
    """A `Resettable` whose rejection loop calls `note` in each round."""

    resets_rows_singly = False

    def __init__(self, note):
        self.position, self.note = torch.zeros(4), note

    def step(self, inputs):
        STATISTICS["rounds"] = 0
        position = torch.rand(4)
        while (position < 0.2).any():
            position = torch.where(position < 0.2, torch.rand(4), position)
            self.note()
        self.position = position
        return {}, {"done": inputs["done"] & False}, torch.tensor(False)

    def find_finished(self, inputs):
        return inputs["done"]

    def mark_finished(self, inputs, mask):
        return {"done": mask}

    def patch_for_tracing(self, tracer):
        tracer.recorder.may_pad_noise = True
        return contextlib.nullcontext()

    def patch_for_replay(self):
        return contextlib.nullcontext()


def count_round():
    STATISTICS["rounds"] += 1


@pytest.mark.parametrize(
    ("note", "reason"),
    [(lambda: None, None), (count_round, "an eager reset changes a Python value")],
)
def test_a_reset_whose_eager_call_does_more_than_its_graph_stays_eager(note, reason):
    torch.manual_seed(0)
    compiler = make_compiler()
    resets = CompiledResets(Respawns(note), compiler, make_compiler())
    resets.compile_ahead({"done": torch.ones(4, dtype=torch.bool)}, is_partial=False)
    assert compiler.has_run
    assert compiler.graph_break_reason == reason
