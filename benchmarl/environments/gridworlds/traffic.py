"""RWARE's rule for which robots move, when several are in each other's way.

Each robot points at the cell that it wants. A ring of more than two robots turns, and two robots
never swap. Where several queues lead to one free cell, only the longest moves up. Among queues of
equal length, the one whose first robot has the lowest index goes. The package rware leaves that
tie to the order in which its graph library lists the cells.
"""

import torch
from torch import Tensor


def find_movers(cells: Tensor, wanted: Tensor) -> Tensor:
    """Return which robots get the cell that they want, as booleans `[n_envs, n_robots]`.

    Args:
        cells: The number of each robot's cell, `[n_envs, n_robots]`.
        wanted: The number of the cell that each robot wants. It is its own, if it stays.
    """
    n_robots = cells.shape[1]
    index = torch.arange(n_robots, device=cells.device, dtype=cells.dtype)
    # follows[env, i, j] says that robot j stands on the cell that robot i wants.
    follows = wanted.unsqueeze(2) == cells.unsqueeze(1)

    # Find the longest queue behind each robot, by looking 1, 2, 4, ... robots ahead. A robot that
    # stays or is in a ring is behind itself without end, and so gets the largest value.
    queue, jumps = torch.zeros_like(cells), [follows]
    ahead = torch.where(follows, index, -1).amax(2)
    for power in range((n_robots - 1).bit_length()):
        if power:
            ahead = torch.where(jumps[-1], ahead.unsqueeze(1), -1).amax(2)
            jumps.append(ahead.unsqueeze(2) == index)
        behind = torch.where(jumps[-1], queue.unsqueeze(2) + 2**power, 0).amax(1)
        queue = torch.maximum(queue, behind)

    priority = queue * n_robots - index
    is_rival = wanted.unsqueeze(2) == wanted.unsqueeze(1)
    is_outranked = (is_rival & (priority.unsqueeze(1) > priority.unsqueeze(2))).any(2)
    stays_or_swaps = (follows & follows.transpose(1, 2)).any(2)
    is_blocked = is_outranked | stays_or_swaps
    for jump in jumps:
        is_blocked = is_blocked | (jump & is_blocked.unsqueeze(1)).any(2)
    return ~is_blocked
