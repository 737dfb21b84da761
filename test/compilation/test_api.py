"""The decisions of `Compiler` and `RecheckSchedule`, without compiling anything."""

import types

import pytest
import torch

from benchmarl.compilation import api
from benchmarl.compilation.api import RecheckSchedule
from benchmarl.compilation.ir.graph import BackendUnavailable, GraphBreak, GuardFailure, SideEffect
from support.compiling import make_compiler


def test_a_part_is_traced_again_after_twenty_guard_failures_in_a_row():
    compiler = make_compiler()
    assert not any(compiler.record_calls(0, "a.py:1") for _ in range(19))
    assert not compiler.record_calls(3, "unused")
    assert [compiler.record_calls(0, "a.py:2") for _ in range(21)].index(True) == 19
    compiler.mark_verified(types.SimpleNamespace(digest="a"))
    assert compiler.report() == (
        "Part: compiled (1 graph(s), 3 calls). 40 more ran eagerly, the last because a.py:2."
    )


def test_the_recompile_limit_grows_with_the_calls_and_spares_verified_graphs(monkeypatch):
    monkeypatch.setattr(api, "select_backend", lambda graph: graph)
    compiler = make_compiler()
    *graphs, new = (types.SimpleNamespace(digest=str(i)) for i in range(13))
    for graph in graphs:
        compiler.mark_verified(compiler.build_backend(graph, "x"))
    compiler.record_calls(1999, "")
    assert compiler.build_backend(graphs[0], "x")
    with pytest.raises(GraphBreak, match="x keeps changing"):
        compiler.build_backend(new, "x")
    compiler.record_calls(1, "")
    assert compiler.build_backend(new, "x")


def test_a_side_effect_is_a_graph_break_only_after_four_calls_in_a_row():
    compiler, kinds = make_compiler(), []
    for _ in range(5):
        kinds.append(type(compiler.classify_side_effect(SideEffect("prints"))))
        compiler.record_calls(0, "prints")
    assert kinds == [GuardFailure] * 4 + [SideEffect]


def test_a_saved_branch_that_raises_on_the_current_data_is_only_a_guard_failure():
    def look_up(_, inputs):
        (index,) = inputs
        return [torch.arange(3.0)[index] if index < 3 else index]

    compiler, restored = make_compiler(), make_compiler()
    compiler.mark_verified(compiler.trace(look_up, [torch.tensor([1])], 1))
    restored.load_state_dict(compiler.state_dict())
    with pytest.raises(GuardFailure, match="IndexError"):
        restored.trace(look_up, [torch.tensor([5])], 1)


def test_every_saved_decision_is_restored():
    state = {
        "version": api.NUMERICS_VERSION,
        "refusal": "a reason",
        "was_unavailable": True,
        "misses": 3,
        "decisions": {"a.py:1#0": True},
        "trusted": ["digest"],
        "counts": (10, 4, "a.py:1"),
        "notes": {"forms": ["signature"]},
    }
    compiler = make_compiler()
    compiler.load_state_dict(state)
    assert compiler.state_dict() == state
    assert compiler.report() == "Part: eager, because a reason."


@pytest.mark.parametrize("error", [BackendUnavailable, GraphBreak])
@pytest.mark.parametrize("retry", [True, False])
def test_a_restored_part_tries_again_only_if_asked_and_the_machine_was_at_fault(error, retry):
    messages = []
    before, after = make_compiler(log=messages.append), make_compiler(retry_unavailable=retry)
    with before.catch_graph_break():
        raise error("a reason")
    assert messages == ["Part runs eagerly, not compiled: a reason."]
    after.load_state_dict(before.state_dict())
    assert after.active == (retry and error is BackendUnavailable)


def test_a_part_of_a_disabled_compiler_is_disabled():
    assert make_compiler().for_part("Other").report() == "Other: not run yet."
    assert not make_compiler().for_part("Other", enabled=False).active
    assert "Other: eager" in make_compiler(enabled=False).for_part("Other").report()


def test_rechecks_come_once_in_every_interval_and_in_the_last_iteration():
    compiler = make_compiler(rechecks=RecheckSchedule(20_000, 100, lambda: done, lambda: 8))
    rechecked = []
    for done in range(8):
        for _ in range(2):
            if compiler.is_recheck_due:
                rechecked.append(done + 1)
                compiler.record_recheck(None)
    assert rechecked == [3, 6, 8]
    assert compiler.active


def test_a_failed_recheck_makes_all_parts_eager_and_names_the_frames_in_doubt():
    compiler = make_compiler(rechecks=RecheckSchedule(20_000, 100, lambda: 5, lambda: 8))
    other = compiler.for_part("Other")
    compiler.record_recheck("a difference")
    assert not compiler.active
    assert not other.active
    assert "at 500 frames" in other.doubt
    assert "(Part: a difference), so results after frame 200 are in doubt" in other.doubt


@pytest.mark.parametrize(
    ("version", "notes", "stays_eager"),
    [(api.NUMERICS_VERSION, {}, True), (1, {}, False), (1, {"doubt": "a mismatch"}, True)],
)
def test_a_graph_break_of_another_compiler_version_is_tried_again(version, notes, stays_eager):
    saved = make_compiler()
    saved.fall_back_to_eager("a loop")
    restored = make_compiler()
    restored.load_state_dict(saved.state_dict() | {"version": version, "notes": notes})
    assert restored.active != stays_eager
    assert restored.doubt == notes.get("doubt")
