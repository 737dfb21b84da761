"""A call that is traced for one row, and made for many at once, equals the calls in turn."""

import pytest
import torch

from benchmarl.compilation.ir.graph import GraphBreak
from benchmarl.compilation.runtime.padded_noise import replay_noise
from benchmarl.compilation.runtime.program import GraphInterpreter, Program
from benchmarl.compilation.trace.row_index import RowIndex
from benchmarl.compilation.trace.tracer import trace
from benchmarl.compilation.trace.vectorize import RowFunction

ROWS = 10
TABLE = torch.arange(2.0 * ROWS).view(ROWS, 2)


def make_state(n_rows=ROWS):
    return {"x": torch.rand(n_rows, 2), "y": torch.rand(n_rows), "total": torch.zeros(())}


def vectorize(function, n_rows=ROWS):
    """Return a program that takes a state and a mask, and calls `function` for the mask's rows."""
    state, views = make_state(n_rows), set()
    state["y"][0] = 0.1

    def call_for_one_row(tracer, tensors):
        tracer.python_state, tracer.recorder.may_pad_noise = lambda: None, True
        index = RowIndex(0, lambda view: views.add(tracer.recorder.value_of(view)))
        function(copy := dict(zip(state, tensors, strict=True)), index)
        if index.misuse:
            raise GraphBreak(index.misuse)
        return list(copy.values())

    single = trace(call_for_one_row, list(state.values()), {}, n_rows)
    rows = RowFunction(single, views)
    arguments = [*state.values(), torch.ones(n_rows, dtype=torch.bool)]
    graph = trace(lambda _, tensors: rows.apply(tensors[:-1], tensors[-1]), arguments, {}, n_rows)
    return Program(GraphInterpreter(graph))


def run_both_ways(program, function, state, rows):
    """Return whether the guards held, and the state after the program and after calls in turn."""
    mask = torch.isin(torch.arange(len(state["y"])), torch.tensor(rows))
    for argument, tensor in zip(program.arguments, [*state.values(), mask], strict=True):
        argument.copy_(tensor)
    with torch.random.fork_rng():
        has_run = program.run()
    with replay_noise(program, program.arguments, called_rows=rows):
        for row in rows:
            function(state, row)
    return has_run, program.results, list(state.values())


def fills_a_temporary_tensor(s, i):
    position = torch.zeros(1, 2)
    position[:, 0] = torch.empty(1).uniform_(-1, 1)
    s["x"][i] = position + torch.randint(3, (2,))


def reads_the_last_episode(s, i):
    s["y"][i] += s["x"][i].norm() * torch.rand(())
    s["x"][i, 1] = s["y"][i]


def writes_through_a_view(s, i):
    row = s["x"][i]
    row[:1].normal_()
    row *= TABLE[i]


def replaces_with_a_mask(s, i):
    mask = torch.zeros_like(s["x"], dtype=torch.bool)
    mask[i] = True
    s["x"] = torch.where(mask, 0.0, s["x"])


def draws_for_all_and_uses_one_row(s, i):
    s["x"][i] = torch.rand_like(s["x"])[i]


def uses_all_rows_of_a_draw(s, i):
    s["y"][i] = torch.rand(ROWS).max()


def recomputes_all_rows(s, i):
    s["x"][i] = torch.rand(2)
    s["y"] = s["x"].sum(-1)


def is_undone_by_the_next_call(s, i):
    recomputes_all_rows(s, i)
    s["y"][i] = 0


def recomputes_before_it_writes(s, i):
    s["y"] = s["x"].sum(-1)
    s["x"][i] = torch.rand(2)


def select_row(i, *, is_inverted=False):
    mask = (torch.ones if is_inverted else torch.zeros)(ROWS, dtype=torch.bool)
    mask[i] = not is_inverted
    return mask


def marks_the_last_call(s, i):
    s["y"] = select_row(i).float()


def moves_the_rows_to_another_dimension(s, i):
    s["x"][i] = torch.rand(2)
    corners = torch.stack([s["x"] + 1, s["x"] @ TABLE[:2], s["x"][:, [1, 0]]])
    s["y"][i] = corners.norm(dim=-1).amin(0)[i] + corners[1][i].sum()


def looks_up_by_its_own_row(s, i):
    s["x"][i] = TABLE[(s["y"] > 0).long()[i, None]][0]


def permutes_and_chooses(s, i):
    s["x"][i] = TABLE[torch.randperm(ROWS)[:2], 0]
    s["y"][i] = torch.multinomial(s["x"][i] + 1, 1) + torch.normal(s["y"][i], s["y"][i])


def samples_by_rejection(s, i):
    position = torch.rand(1, 2)
    while position.sum() > 1.4:
        position = torch.rand(1, 2)
    s["x"][i] = position


def resamples_a_selection(s, i):
    points = torch.rand(3, 2)
    while (points.sum(-1) > 1.5).any():
        is_bad = points.sum(-1) > 1.5
        points[is_bad] = torch.rand_like(points[is_bad])
    s["x"][i] = points.sum(0)


def builds_a_tensor_from_draws(s, i):
    s["x"][i] = torch.tensor([torch.rand(()), s["y"][i]])


def checks_the_type(s, i):
    s["y"][i] = isinstance(i, int) + (i != None)  # noqa: E711


@pytest.mark.parametrize(
    ("function", "n_rows"),
    [
        (fills_a_temporary_tensor, ROWS),
        (fills_a_temporary_tensor, 2),
        (reads_the_last_episode, ROWS),
        (writes_through_a_view, ROWS),
        (replaces_with_a_mask, ROWS),
        (draws_for_all_and_uses_one_row, ROWS),
        (draws_for_all_and_uses_one_row, 4),
        (uses_all_rows_of_a_draw, ROWS),
        (recomputes_all_rows, ROWS),
        (is_undone_by_the_next_call, ROWS),
        (recomputes_before_it_writes, ROWS),
        (marks_the_last_call, ROWS),
        (moves_the_rows_to_another_dimension, ROWS),
        (moves_the_rows_to_another_dimension, 2),
        (looks_up_by_its_own_row, ROWS),
        (permutes_and_chooses, ROWS),
        (samples_by_rejection, ROWS),
        (resamples_a_selection, ROWS),
        (builds_a_tensor_from_draws, ROWS),
        (checks_the_type, ROWS),
    ],
)
def test_calls_at_once_equal_calls_in_turn(function, n_rows):
    torch.manual_seed(0)
    program, rows = vectorize(function, n_rows), [row for row in (1, 3, 8) if row < n_rows]
    has_run, actual, expected = run_both_ways(program, function, make_state(n_rows), rows)
    assert has_run
    torch.testing.assert_close(actual, expected)


def test_each_row_gets_its_own_numbers():
    torch.manual_seed(0)
    program = vectorize(fills_a_temporary_tensor)
    _, (x, _, _), _ = run_both_ways(program, fills_a_temporary_tensor, make_state(), [*range(ROWS)])
    assert len(x[:, 0].unique()) == ROWS


def test_each_row_gets_its_own_permutation():
    def takes_one_entry(s, i):
        s["y"][i] = torch.randperm(ROWS)[i]

    torch.manual_seed(0)
    program = vectorize(takes_one_entry)
    _, (_, y, _), _ = run_both_ways(program, takes_one_entry, make_state(), [*range(ROWS)])
    assert len(y.unique()) < ROWS


def test_a_branch_is_guarded_in_the_rows_of_the_mask_and_only_there():
    def branches(s, i):
        s["x"][i] = 1 if s["y"][i] < 0.5 else 2

    program, state = vectorize(branches), make_state()
    state["y"] = torch.arange(ROWS) / ROWS
    assert run_both_ways(program, branches, state, [1, 3])[0]
    assert not run_both_ways(program, branches, state, [1, 8])[0]


def counts_all_calls(s, i):
    s["total"] += 1


def sums_over_calls(s, i):
    s["total"] += s["y"][i]


def keeps_the_last_draw(s, i):
    s["total"] = torch.rand(())


def changes_all_rows_one_day(s, i):
    s["y"] = s["y"] + (s["total"] > 100)


def reads_other_rows(s, i):
    s["y"][i] += s["y"].mean() > 100


def reads_a_neighbor(s, i):
    s["y"][i] = s["y"].roll(1)[i]


def subtracts_the_mean(s, i):
    s["x"][i] = torch.rand(2)
    s["y"][i] = (s["x"] - s["x"].mean(0))[i, 0]


def finds_the_nearest_row(s, i):
    s["y"][i] = (s["y"][:, None] - s["y"]).abs().sort(1).values[i, 1]


def reads_a_column(s, i):
    s["y"][i] = s["y"].expand(ROWS, ROWS)[i].max()


def writes_the_mean_through_a_mask(s, i):
    s["y"] = torch.where(select_row(i), s["y"].mean(), s["y"])


def writes_through_the_opposite_mask(s, i):
    s["y"] = torch.where(select_row(i, is_inverted=True), s["y"] + 1, s["y"])


def sums_before_it_writes(s, i):
    s["total"] = s["y"].sum()
    s["y"][i] = 0


def branches_on_other_rows(s, i):
    s["y"][i] += 2 if (s["y"] > 100).any() else 1


def singles_out_an_index(s, i):
    s["y"][i] = i == 7


def looks_up_a_list(s, i):
    s["y"][i] = [*range(ROWS)][i]


def catches_the_refusal(s, i):
    try:
        s["y"][i] = i < 5
    except Exception:
        s["y"][i] = 0


def indexes_another_dimension(s, i):
    s["x"].T[:, i] = 0


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (counts_all_calls, "changes the other environments"),
        (sums_over_calls, "all environments share"),
        (keeps_the_last_draw, "all environments share"),
        (changes_all_rows_one_day, "changes the other environments"),
        (reads_other_rows, "reads what the resets of others change"),
        (reads_a_neighbor, "reads what the resets of others change"),
        (subtracts_the_mean, "reads what the resets of others change"),
        (finds_the_nearest_row, "reads what the resets of others change"),
        (reads_a_column, "reads what the resets of others change"),
        (writes_the_mean_through_a_mask, "reads what the resets of others change"),
        (sums_before_it_writes, "reads what the resets of others change"),
        (writes_through_the_opposite_mask, "changes the other environments"),
        (branches_on_other_rows, "reads what the resets of others change"),
        (singles_out_an_index, "index other than"),
        (looks_up_a_list, "index other than"),
        (catches_the_refusal, "index other than"),
        (indexes_another_dimension, "index other than"),
    ],
)
def test_calls_that_may_affect_one_another_or_read_the_index_are_refused(function, reason):
    with pytest.raises(GraphBreak, match=reason):
        vectorize(function)
