"""Random draws that take a fixed number of operations, where a rejection loop is usual."""

import torch
from torch import Tensor


def sample_distinct(n_envs: int, n_values: int, count: int) -> Tensor:
    """Draw `count` different integers below `n_values` for each environment, in random order.

    Returns:
        The integers, shaped `[n_envs, count]`.

    Raises:
        ValueError: If `count` exceeds `n_values`.
    """
    if count > n_values:
        raise ValueError(f"Cannot draw {count} different values out of {n_values}.")
    # Each draw is a position among the values that the earlier draws have left (a Lehmer code).
    draws = (torch.rand(n_envs, count) * (n_values - torch.arange(count))).long()
    values = draws[:, count - 1 :]
    for i in reversed(range(count - 1)):
        earlier = draws[:, i : i + 1]
        values = torch.cat([earlier, values + (values >= earlier)], 1)
    return values


def choose_among(candidates: Tensor) -> Tensor:
    """Choose one of the true entries along the last dimension, uniformly.

    Args:
        candidates: Booleans shaped `[n_envs, ..., n]`.

    Returns:
        Booleans of the same shape that mark the chosen entry, or none if there is no candidate.
    """
    counts = candidates.float().cumsum(-1)
    total = counts[..., -1:]
    return candidates & (counts == (torch.rand_like(total) * total).floor() + 1)
