"""Puts the tokens of video grids into tiles, so that a block is a small box in space and time."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.pattern import cdiv
from ..spec.settings import Grid, TiledSpan


def tile_count(span: TiledSpan) -> int:
    return math.prod(cdiv(size, step) for size, step in zip(span[1], span[2]))


def last_token(spans: Sequence[TiledSpan]) -> int:
    return spans[-1][0] + math.prod(spans[-1][1])


def block_count(spans: Sequence[TiledSpan], tokens: int) -> int:
    outside = tokens - sum(math.prod(grid) for _, grid, _ in spans)
    return sum(map(tile_count, spans)) + cdiv(outside, math.prod(spans[0][2]))


def tile_order(spans: Sequence[TiledSpan], tokens: int, device: torch.device, axes: Grid = (0, 1, 2)) -> Tensor:
    """Int32 (1, 1, slots): each span's tiles, then the tokens of no span. -1 fills short tiles.

    Tiles are numbered along the grid's `axes`, outermost first.
    """
    size = math.prod(spans[0][2])
    tiles, outside, end = [], [], 0
    for start, grid, tile in spans:
        outside.append(torch.arange(end, start, device=device))
        end = start + math.prod(grid)
        ids = torch.arange(start, end, device=device).view(grid)
        ids = F.pad(ids, (0, -grid[2] % tile[2], 0, -grid[1] % tile[1], 0, -grid[0] % tile[0]), value=tokens)
        boxes = ids.unflatten(2, (-1, tile[2])).unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0]))
        boxes = boxes.permute(*(2 * axis for axis in axes), 1, 3, 5).reshape(-1, size)
        tiles.append(boxes.sort().values.flatten())  # real tokens first
    rest = torch.cat([*outside, torch.arange(end, tokens, device=device)])
    order = torch.cat([*tiles, F.pad(rest, (0, -len(rest) % size), value=tokens)])
    return order.where(order < tokens, -1).int()[None, None]
