"""What ordering needs from a sample of a head: each side's covariance, and how local its attention is."""

import math

import torch
from torch import Tensor

from ...primitives.reference import sample_rows, scatter
from ...spec.planning import (
    LARGEST_POSITION_WEIGHT,
    LOCALITY_QUERIES,
    POSITION_WEIGHT,
    SAMPLES,
    Description,
    Statistics,
    grid_variance,
)


def sample_statistics(q: Tensor, k: Tensor, valid: Tensor | None) -> Statistics:
    def table(x: Tensor, valid: Tensor | None) -> Tensor:
        rows, weights, mean = sample_rows(x, valid)
        return torch.cat([(rows - mean).mT @ ((rows - mean) * weights), mean], 2)

    return Statistics(table(q, None), table(k, valid))


def _locality(q: Tensor, k: Tensor, valid: Tensor | None, description: Description) -> Tensor:
    """The mean squared distance on the grid from a query to what it attends to, over that to any key."""
    grid, start = description.grid, description.grid_start
    assert grid is not None
    cells = scatter(torch.arange(SAMPLES + LOCALITY_QUERIES, device=k.device)) * math.prod(grid) // 65536
    keys, queries = (start + cells).split(SAMPLES)
    logits = q[:, :, queries].float() @ k[:, :, keys].float().mT * description.scale
    weights = (logits if valid is None else logits.where(valid[:, :, None, keys], -torch.inf)).softmax(3)
    places = torch.stack([cells // (grid[1] * grid[2]), cells // grid[2] % grid[1], cells % grid[2]], 1)
    distances = (places[SAMPLES:, None] - places[:SAMPLES]).square().sum(2)
    return (weights * distances).sum(3).mean(2) / (2 * grid_variance(grid))


def position_weights(q: Tensor, k: Tensor, valid: Tensor | None, description: Description) -> Tensor:
    """Returns the position's weight in each head's order, over that of all the content."""
    locality = _locality(q, k, valid, description).nan_to_num(1).clamp(1e-4, 1)
    return (POSITION_WEIGHT * (1 / locality - 1).sqrt()).clamp(max=LARGEST_POSITION_WEIGHT)
