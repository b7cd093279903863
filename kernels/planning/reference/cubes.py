"""The order that follows a grid's cubes."""

import torch
from torch import Tensor

from ...spec.settings import Grid


def cube_order(grid: Grid, start: int, k: Tensor) -> Tensor:
    """Sorts the grid's tokens by a code that interleaves the bits of their three coordinates."""
    bits = torch.arange(max(grid).bit_length(), device=k.device)
    spaced = ((torch.arange(max(grid), device=k.device)[:, None] >> bits & 1) << 3 * bits).sum(1)
    codes = 4 * spaced[: grid[0], None, None] + 2 * spaced[: grid[1], None] + spaced[: grid[2]]
    cells, outside = codes.flatten().argsort(), torch.arange(k.shape[2], device=k.device)
    return torch.cat([cells + start, outside[:start], outside[start + len(cells) :]]).int()[None, None]
