"""Placing an entity away from others without a loop, so that a reset can be traced.

`ScenarioUtils` proposes positions until one is free, which takes a different number of rounds each
time. Taking the first free one of a fixed number of proposals gives the same distribution, as long
as VMAS's own loop takes over in the rare case that none is free. The tracer could unroll
that loop, but would draw several times as many numbers, in a graph that is several times as long.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from vmas.simulator.core import World
from vmas.simulator.utils import ScenarioUtils

from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.environments.vmas.internals import override_attributes
from benchmarl.provenance import is_user_code

# There are enough proposals to make all of them occupied at most this often, up to the limit.
MAX_FAILURE_PROBABILITY, MAX_PROPOSALS = 1e-6, 48

Bounds = Sequence[float]


def patch_spawning(tracer: Tracer | None) -> contextlib.AbstractContextManager:
    """Return a context in which `ScenarioUtils` draws a fixed number of proposals.

    Args:
        tracer: If given, it gets a guard that one of the proposals is free.
    """
    find_with_loop = ScenarioUtils.find_random_pos_for_entity
    if is_user_code(find_with_loop):  # The user has replaced it, and theirs has to run.
        return contextlib.nullcontext()

    def find_position(
        occupied_positions: Tensor,
        env_index: int | None,
        world: World,
        min_dist_between_entities: float,
        x_bounds: Bounds,
        y_bounds: Bounds,
        disable_warn: bool = False,
    ) -> Tensor:
        n_rows = world.batch_dim if env_index is None else 1
        limits = min_dist_between_entities, x_bounds, y_bounds
        position, is_free = _propose(occupied_positions, n_rows, *limits)
        if tracer is not None:
            tracer.recorder.require(is_free.all())
        elif not is_free.all():
            later = find_with_loop(occupied_positions, env_index, world, *limits, disable_warn)
            position = torch.where(is_free, position, later)
        return position

    return override_attributes(
        ScenarioUtils, find_random_pos_for_entity=staticmethod(find_position)
    )


def _propose(
    occupied: Tensor, n_rows: int, distance: float, x_bounds: Bounds, y_bounds: Bounds
) -> tuple[Tensor, Tensor]:
    """Return the first free proposal `[n_rows, 1, 2]`, and whether there is one `[n_rows, 1, 1]`.

    A proposal is free if it is at least `distance` from all positions `[n_rows, n, 2]` in
    `occupied`.
    """
    lows, highs = zip(*(map(float, bounds) for bounds in (x_bounds, y_bounds)), strict=True)
    sides = [high - low for low, high in zip(lows, highs, strict=True)]
    count = _count_proposals(occupied.shape[1], float(distance), sides)
    uniform = torch.rand(n_rows, count, 2, dtype=torch.float32, device=occupied.device)
    proposals = uniform * uniform.new_tensor(sides) + uniform.new_tensor(lows)
    if not occupied.shape[1]:
        return proposals, torch.ones_like(proposals[..., :1], dtype=torch.bool)
    gaps = proposals.unsqueeze(2) - occupied.unsqueeze(1)
    closest = (gaps * gaps).sum(-1).amin(-1, keepdim=True)
    is_free = ~(closest < distance * abs(distance))
    position = proposals[:, -1:]
    for i in reversed(range(count - 1)):
        position = torch.where(is_free[:, i : i + 1], proposals[:, i : i + 1], position)
    return position, is_free.any(1, keepdim=True)


def _count_proposals(n_occupied: int, distance: float, sides: Sequence[float]) -> int:
    """Return how many proposals are needed if the occupied disks cover as much as they can."""
    if n_occupied == 0 or distance <= 0:
        return 1
    share_of_square = math.prod(2 * distance / max(side, 2 * distance) for side in sides)
    is_narrow = min(sides) < 2 * distance
    covered = n_occupied * share_of_square * (1 if is_narrow else math.pi / 4)
    if covered >= 1:
        return MAX_PROPOSALS
    return min(math.ceil(math.log(MAX_FAILURE_PROBABILITY, covered)), MAX_PROPOSALS)
