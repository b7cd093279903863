"""What summaries need from a sample of the ordered tokens: each cluster's centre, and the slope, which follows PISA."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...primitives.reference import spread_out, widened, zero_if_not_finite
from ...spec.pattern import block_means, cdiv, for_heads, to_slots
from ...spec.problem import Problem
from ...spec.summaries import CLUSTER_SAMPLES, CLUSTERS, SLOPE_TILE, STRAY, Clusters, cluster_starts, slope_tiles


def find_clusters(problem: Problem, k_order: Tensor | None, valid_keys: Tensor | None) -> Clusters:
    q, group, device = problem.q, problem.group, problem.q.device
    bounds = [*itertools.pairwise(cluster_starts(q.shape[2])), (0, q.shape[2])]
    slots = torch.cat([start + spread_out(CLUSTER_SAMPLES, end - start, device) for start, end in bounds])
    rows = _sample(q, problem.q_order, None, slots)[0].unflatten(2, (-1, CLUSTER_SAMPLES))
    centres, variances = (F.pad(x, (0, 0, 0, CLUSTERS - x.shape[2])) for x in _moments(rows[:, :, :-1]))
    i = torch.arange(CLUSTER_SAMPLES, device=device)
    query_mean, query_variance = _moments(rows[:, :, -1].unflatten(1, (-1, group))[:, :, i % group, i])

    slots = spread_out(CLUSTER_SAMPLES, problem.k.shape[2], device)
    (keys, valid), (others, others_valid) = (_sample(problem.k, k_order, valid_keys, x) for x in (slots, slots ^ 21))
    within = _mean((keys - others).square(), valid & others_valid) / 2  # the two lie in one block
    moments = torch.stack([_mean(keys, valid), within, query_mean.square() + query_variance, query_variance], 2)
    value_means = _mean(*_sample(problem.v, k_order, valid_keys, slots))
    return Clusters(centres.to(q.dtype), variances.sqrt().to(q.dtype), *map(zero_if_not_finite, (moments, value_means)))


def fit_slope(
    problem: Problem, k_order: Tensor | None, valid_keys: Tensor | None, centres: Tensor
) -> tuple[Tensor, Tensor]:
    """The covariance of keys and values inside a block, times the scale; and its product with each centre."""
    (seqlen_k, block), device = (problem.k.shape[2], problem.block_size[1]), centres.device
    starts = (
        torch.arange(slope_tiles(seqlen_k), device=device)
        * cdiv(seqlen_k, SLOPE_TILE)
        // slope_tiles(seqlen_k)
        * SLOPE_TILE
    )
    slots = (starts[:, None] + torch.arange(SLOPE_TILE, device=device)).flatten()
    (k, valid), (v, _) = (_sample(x, k_order, valid_keys, slots) for x in (problem.k, problem.v))
    k, v = ((x - block_means(x, block, valid).repeat_interleave(block, 2)).where(valid[..., None], 0) for x in (k, v))
    slope = k.mT @ v * (problem.scale / valid.sum(2).clamp(min=1).float())[..., None, None]
    slope = zero_if_not_finite(slope.to(centres.dtype))
    return slope, widened(centres) @ widened(for_heads(slope, centres.shape[1]))


def _sample(x: Tensor, order: Tensor | None, valid_keys: Tensor | None, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in some slots, in fp32, and which are real. A slot may lie past the end."""
    inside, slots = slots < x.shape[2], slots.clamp(max=x.shape[2] - 1)
    tokens = slots[None, None] if order is None else order[:, :, slots]
    valid = (
        inside.expand(*x.shape[:2], -1)
        if valid_keys is None
        else inside & to_slots(valid_keys.expand(x.shape[:3]), tokens)
    )
    return zero_if_not_finite(to_slots(x, tokens).float()), valid


def _mean(x: Tensor, valid: Tensor) -> Tensor:
    return x.where(valid[..., None], 0).sum(-2) / valid.sum(-1, keepdim=True).clamp(min=1)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the rows, less the stray ones."""
    distance = ((x - x.mean(-2, keepdim=True)).square().sum(-1) + 1e-30).log2()
    valid = distance <= distance.mean(-1, keepdim=True) + math.log2(STRAY)
    mean = _mean(x, valid)
    return zero_if_not_finite(mean), zero_if_not_finite(_mean((x - mean[..., None, :]).square(), valid))
