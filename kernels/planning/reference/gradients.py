"""Gradients through the summaries: to each summary as attention would give them, and from there to its keys.

A summary is K = sum w k and V = sum w v, with w = softmax(c.k). Its log weight is logsumexp(c.k) - c.K plus the raise,
sum w u.(k - K)^2. The centre c and the variances u are held fixed.
"""

import itertools
import math

import torch
from torch import Tensor

from ...primitives.reference import widened, zero_if_not_finite
from ...spec.pattern import SUMMARY
from ...spec.problem import Problem
from ...spec.summaries import LARGEST_RAISE, Clusters, by_cluster, cluster_starts
from .summarise import weigh


def add_summary_gradients(problem: Problem, clusters: Clusters, rows: list[Tensor], gradients: list[Tensor]) -> Tensor:
    d_keys, d_values, d_weights, shares = _to_summaries(problem, rows, gradients[0])
    own = weigh(problem, zero_if_not_finite(problem.k), zero_if_not_finite(problem.v), clusters)
    d_keys = d_keys - d_weights * own.centres
    pull = 2 * own.variances * d_weights.where(own.raises[..., None] < LARGEST_RAISE, 0)
    direct = d_keys - pull * own.summary_k
    d_p = direct @ own.k.mT + pull / 2 @ own.k.square().mT + d_values @ own.v.mT
    d_logits = own.weights * (d_p - (own.weights * d_p).sum(4, keepdim=True) + d_weights)
    dk = own.weights.mT @ direct + own.weights.mT @ pull * own.k + d_logits.mT @ own.centres
    for gradient, added in zip(gradients[1:], (dk, own.weights.mT @ d_values)):
        gradient += added.unflatten(1, (-1, problem.group)).sum(2).flatten(2, 3)[:, :, : gradient.shape[2]]
    return shares


def _to_summaries(problem: Problem, rows: list[Tensor], dq: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Adds to `dq`. Returns the summaries' gradients as (batch, heads, blocks, clusters, ...), and each row's share."""
    assert problem.summaries is not None
    (out, d_out, lse, d_lse), q, block = map(widened, rows), widened(problem.q), problem.block_size[0]
    tables = [
        by_cluster(x, *q.shape[1:3])[:, :, :, : problem.blocks.shape[3]].to(q.dtype) for x in problem.summaries[:3]
    ]
    deltas, lse = (out * d_out).sum(3) - d_lse, lse.where(lse != -torch.inf, torch.inf)
    found, shares = [], []
    for cluster, (start, end) in enumerate(itertools.pairwise(cluster_starts(q.shape[2]))):
        (keys, values, log_weights), own = (x[:, :, cluster] for x in tables), (..., slice(start, end), slice(None))
        stands_in = problem.blocks[:, :, torch.arange(start, end, device=q.device) // block] == SUMMARY
        logits = q[own] @ keys.mT * problem.scale + log_weights[:, :, None] * math.log(2)
        p = (logits - lse[..., None][own]).exp().where(stands_in, 0)
        ds = p * (d_out[own] @ values.mT - deltas[..., None][own])
        dq[own] += ds @ keys * problem.scale
        found.append((ds.mT @ q[own] * problem.scale, p.mT @ d_out[own], ds.sum(2)[..., None]))
        shares.append(p.sum(3))
    d_keys, d_values, d_weights = (torch.stack(parts, 3) for parts in zip(*found))
    return d_keys, d_values, d_weights, torch.cat(shares, 2)
