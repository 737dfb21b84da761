"""Code on `x[mask]` gives the eager results for any mask, or is a graph break."""

import itertools

import numpy as np
import pytest
import torch

from benchmarl.compilation.ir.graph import GraphBreak
from benchmarl.compilation.runtime.program import GraphInterpreter, Program
from benchmarl.compilation.trace.tracer import trace

MASKS = [torch.tensor(flags) for flags in itertools.product([False, True], repeat=4)]


def assign(x, mask, value):
    x[mask] = value
    return x


def normalize_nonzero_rows(x, mask):
    rows = x[mask].clone()
    length = rows[:, 0].relu().norm(dim=-1)
    rows[length > 0] /= length[length > 0, None, None]
    rows[rows.abs() > 1] = 0
    return assign(x, mask, rows)


def write_through_a_flat_view(x, mask):
    rows = x[mask]
    shape = rows.shape
    flat = rows.view(shape[0] * shape[1], 2)
    flat[flat[:, 1] < 0, 0] *= -1
    return assign(x, mask, flat.view(*shape) + rows.reshape(-1, 6).sum(1)[:, None, None])


def fill_a_new_tensor(x, mask):
    rows = x[mask]
    made = torch.zeros(rows.shape[0], 3, 2)
    made[..., 1] = rows.amax(-1)
    ones = torch.ones(2).expand(rows.size(0), 2)
    return assign(x, mask, made + torch.stack([ones, rows[:, 0], ones * 2], dim=1))


def gather_from_the_first_row(x, mask):
    rows = x[mask]
    index = rows[..., 0].argmax(1).unsqueeze(0).unsqueeze(-1).expand(-1, -1, 2)
    return assign(x[:, 0], mask, torch.gather(rows, 1, index)[0])


def gather_within_rows(x, mask):
    rows = x[mask]
    return assign(x[:, :1], mask, rows.gather(1, rows.min(1, keepdim=True).indices))


def change_the_mask_between_uses(x, mask):
    rows = x[mask]
    mask[0] = ~mask[0]
    return rows.sum() + 2 * x[mask].sum()


def select_along_a_later_dimension(x, mask):
    y = x.transpose(0, 1)
    y[1:, mask] = torch.cat([y[0, mask][None], y[2:, mask].cos()])
    return y


def index_with_positions(x, mask):
    rows, (others,) = mask.nonzero().flatten(), torch.where(~mask)
    x[rows, 0] += x[rows][:, 1] * rows[:, None]
    x[others] = 1
    x[torch.nonzero(x[:, 2, 0] > 0).squeeze(1), 2] = 0
    return x * (rows.numel() > 1)


def index_with_changed_positions(x, mask):
    rows = mask.nonzero(as_tuple=True)[0]
    rows -= 1
    return assign(x, rows, 0)


def take_the_gradient_of_a_root(x, mask):
    x = torch.where(mask[:, None, None], x.abs(), -1).requires_grad_()
    return torch.autograd.grad(x[mask].sqrt().mean(), x)[0]


def take_the_gradient_of_a_gather(x, mask):
    table = torch.arange(4.0).requires_grad_()
    return torch.autograd.grad(table.gather(0, torch.ones(4).long()[mask]).log().sum(), table)[0]


CONVERTED = [
    normalize_nonzero_rows,
    write_through_a_flat_view,
    fill_a_new_tensor,
    gather_from_the_first_row,
    gather_within_rows,
    change_the_mask_between_uses,
    select_along_a_later_dimension,
    index_with_positions,
    take_the_gradient_of_a_root,
    lambda x, mask: x[mask].abs().log().sum(0) + x[mask].mean((0, 2))[:, None],
    lambda x, mask: torch.stack([(x[mask] > 1).any(), (x[mask] > -1).all()]),
    lambda x, mask: x[mask].sum(np.int64(1)).exp().sum(),
    lambda x, mask: assign(torch.full((4,), 2**24 + 1), mask, 0.0),
    lambda x, mask: assign(torch.full((4,), 2**24 + 1), mask, torch.zeros(())),
    lambda x, mask: x[x > 0].sum() * (x[mask].shape[0] > 1),
    lambda x, mask: assign(x, mask, torch.cat([x[mask][:, 1:], x[mask, :1].exp()], 1)),
    lambda x, mask: assign(x, mask, x[mask].softmax(1) * isinstance(x[mask], torch.Tensor)),
]


def compile_function(function):
    torch.manual_seed(0)
    graph = trace(lambda _, inputs: [function(*inputs)], [torch.randn(4, 3, 2), MASKS[-1]], {})

    def run(x, mask):
        program = Program(GraphInterpreter(graph), [x, mask])
        return program.results[0] if program.run() else None

    return run


@pytest.mark.parametrize("function", CONVERTED)
def test_a_selection_gives_the_eager_result_for_every_mask(function):
    compiled = compile_function(function)
    for mask in MASKS:
        x = torch.randn(4, 3, 2)
        expected = function(x.clone(), mask.clone())
        torch.testing.assert_close(compiled(x, mask), expected, equal_nan=True)


def test_selections_by_different_masks_are_guarded_to_be_the_same():
    compiled = compile_function(lambda x, mask: assign(x, mask, x[mask.flip(0)]))
    for mask in MASKS:
        is_same = torch.equal(mask, mask.flip(0))
        assert (compiled(torch.randn(4, 3, 2), mask) is not None) == is_same


# The example's mask selects all rows, so each of these would pass a comparison on it.
@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x[mask],
        lambda x, mask: x * len(x[mask]),
        lambda x, mask: x / x[mask].shape[0],
        lambda x, mask: x * x[mask].numel(),
        lambda x, mask: x[: x[mask].shape[0]].sum(),
        lambda x, mask: x * len(range(x[mask].shape[0])),
        index_with_changed_positions,
        take_the_gradient_of_a_gather,
        lambda x, mask: assign(x, mask.nonzero()[:, 0] - 1, 0),
        lambda x, mask: x[mask.nonzero()].sum(),
        lambda x, mask: x[mask.nonzero().squeeze()].sum(),
        lambda x, mask: x[mask[:3].nonzero()[:, 0]].sum(),
        lambda x, mask: x[mask][0],
        lambda x, mask: x[mask][1:].sum(),
        lambda x, mask: x[mask].max(),
        lambda x, mask: x[mask].std(0),
        lambda x, mask: x[mask].std(True).sum(),
        lambda x, mask: x[mask].sum(axis=0),
        lambda x, mask: x[mask].cumsum(0).sum(),
        lambda x, mask: x[mask].softmax(0).sum(),
        lambda x, mask: x[mask].flip(0).sum(),
        lambda x, mask: x[mask].squeeze().sum(-1).sum(),
        lambda x, mask: (x[mask] * x).sum(),
        lambda x, mask: x.add_(x[mask]),
        lambda x, mask: x[0].expand_as(x[mask]).sum(),
        lambda x, mask: x.expand(x[mask].shape).sum(),
        lambda x, mask: x[mask].view(2, -1)[0].sum(),
        lambda x, mask: x[mask].view(4, 6).sum(),
        lambda x, mask: x[mask].view(-1, 12).sum(),
        lambda x, mask: torch.cat([x[mask], x[mask]]).sum(),
        lambda x, mask: (x[mask, 0, 0][:, None] * x[mask, 0, 0]).sum(),
        lambda x, mask: x[mask][mask].sum(),
        lambda x, mask: x[x[mask, 0, 0] > 0].sum(),
        lambda x, mask: assign(x, slice(None), x[mask]),
        lambda x, mask: assign(x, mask, x + 1),
        lambda x, mask: torch.tensor(x[mask].shape[0]),
        lambda x, mask: torch.full((2,), x[mask].shape[0]),
        lambda x, mask: x * ((x[mask].shape[0] > 0) + (x[mask].shape[0] > 1)),
        lambda x, mask: torch.rand_like(x[mask]).sum(),
        lambda x, mask: (x[mask] * torch.ones(2, requires_grad=True)).sum(),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_what_depends_on_the_positions_or_the_number_of_selected_rows_is_a_graph_break(function):
    with pytest.raises(GraphBreak):
        compile_function(function)
