"""Pools the ordered tokens into sub-blocks, and rates how far each lies from the rest."""

import math

import torch
from torch import Tensor

from ...primitives.reference import zero_if_not_finite
from ...spec.pattern import block_means, per_block
from ...spec.planning import BOOST, LARGEST_BOOST, SMALLEST_SPREAD, Pooled, Priorities, Reads
from ...spec.problem import Problem
from ...spec.summaries import KEY_VARIANCE, QUERY_POWER, QUERY_VARIANCE, Clusters
from .priorities import as_priority, counted, rate_rows


def pool_queries(
    problem: Problem, clusters: Clusters, reads: Reads, sub: int, highest: int
) -> tuple[Tensor, Priorities]:
    q = problem.ordered_queries()
    return zero_if_not_finite(block_means(q, sub)), counted(rate_rows(problem, q, clusters, reads, highest)[0])


def pool_keys(problem: Problem, clusters: Clusters, order: Tensor | None, sub: int) -> Pooled:
    k, moments, valid = problem.k, clusters.moments, problem.valid_keys
    valid = (k.new_ones((), dtype=torch.bool) if valid is None else valid).expand(k.shape[:3])
    means = block_means(k, sub, valid)
    squares = (k.float() - means.repeat_interleave(sub, 2)[:, :, : k.shape[2]]).square().where(valid[..., None], 0)
    typical = (moments[:, :, QUERY_VARIANCE] * moments[:, :, KEY_VARIANCE]).sum(2, keepdim=True)
    distances = (squares @ moments[:, :, QUERY_VARIANCE, :, None])[..., 0]
    priorities = counted(as_priority(1 + 3 * (distances / (typical + 1e-30)).log2()))

    spreads = problem.scale * block_means(squares @ moments[:, :, QUERY_POWER, :, None], sub, valid)[..., 0].sqrt()
    means, spreads = means.where(spreads.isfinite()[..., None], 0), zero_if_not_finite(spreads)
    boosts = (BOOST * spreads).clamp(max=LARGEST_BOOST) / math.log(2)
    log_masses = per_block(valid, sub, 2, torch.sum).float().log2() + boosts
    first = (torch.arange(k.shape[2], device=k.device) if order is None else order).expand(k.shape[:3]) == 0
    pinned = per_block(first, problem.block_size[1], 2, torch.any)
    return Pooled(means, log_masses, log_masses + (spreads + SMALLEST_SPREAD).log2(), pinned, priorities)
