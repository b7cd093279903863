"""Statistics of a head from a fixed sample of its tokens."""

import torch
from torch import Tensor

from ...spec.pattern import for_heads
from ...spec.planning import GOLDEN, SAMPLES, Statistics


def scatter(i: Tensor) -> Tensor:
    """Numbers in [0, 65536) that cover it evenly for any run of `i`, and follow no grid's period."""
    return i * GOLDEN % 65536


def spread_out(count: int, length: int | Tensor, device: torch.device) -> Tensor:
    """One place from each of `count` equal stretches, and not the same one: even spacing could follow a period."""
    i = torch.arange(count, device=device)
    return (i * 65536 + scatter(i + 1)) * length // (count * 65536)


def zero_if_not_finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def sample_table(x: Tensor, real: Tensor | None, with_covariance: bool) -> Tensor:
    """One side of the `Statistics`."""
    tokens = scatter(torch.arange(SAMPLES, device=x.device)) * x.shape[2] // 65536
    rows = zero_if_not_finite(x[:, :, tokens].float())
    weights = torch.ones_like(rows[..., :1]) if real is None else real[:, :, tokens, None].float()
    weights /= weights.sum(2, keepdim=True).clamp(min=1)
    mean = (rows * weights).sum(2, keepdim=True)
    rows = rows - mean
    variance = (rows.square() * weights).sum(2, keepdim=True)
    covariance = rows.mT @ (rows * weights) if with_covariance else mean.new_empty(*x.shape[:2], x.shape[3], x.shape[3])
    return torch.cat([covariance, mean, variance], 2)


def sample_statistics(
    q: Tensor, k: Tensor, real_queries: Tensor | None, real: Tensor | None, covariances: bool
) -> Statistics:
    real_queries = for_heads(real_queries, q.shape[1])
    return Statistics(sample_table(q, real_queries, covariances), sample_table(k, real, covariances))
