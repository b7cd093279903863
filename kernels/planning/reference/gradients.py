"""Gradients through the summaries: to each summary as attention would give them, and from there to its keys.

A summary is K = sum w k and V = sum w v, with w = softmax(c.k). Its log weight is logsumexp(c.k) - c.K plus the raise,
sum w u.(k - K)^2. The centre c and the variances u are held fixed. A softcap f turns c.k and c.K into f of them, and
multiplies the raise by the square of f'(c.K).
"""

import itertools
import math

import torch
from torch import Tensor

from ...primitives.reference import widened, zero_if_not_finite
from ...spec.modifiers import cap_derivative, capped
from ...spec.pattern import SUMMARY, for_heads
from ...spec.problem import Problem
from ...spec.summaries import LARGEST_RAISE, Clusters, by_cluster, cluster_starts
from .slope_gradients import add_slope_gradients
from .summarise import weigh


def add_summary_gradients(
    problem: Problem, clusters: Clusters, fitted: Tensor | None, rows: list[Tensor], gradients: list[Tensor]
) -> None:
    d_keys, d_values, d_weights, shares = _to_summaries(problem, rows, gradients[0])
    own = weigh(
        problem, zero_if_not_finite(problem.k), zero_if_not_finite(problem.v), clusters, problem.mask.key_bias()
    )
    d_at_centre = d_raises = d_weights
    if softcap := problem.softcap:
        at_centre = capped((own.summary_k * own.centres).sum(4, keepdim=True) + own.offsets, softcap)
        derivative, used = cap_derivative(at_centre, softcap), own.raises[..., None].clamp(0, LARGEST_RAISE)
        d_at_centre = d_weights * derivative * (1 + 4 * used * derivative * at_centre / softcap**2)
        d_raises = d_weights * derivative**2
    d_keys = d_keys - d_at_centre * own.centres
    pull = 2 * own.variances * d_raises.where(own.raises[..., None] < LARGEST_RAISE, 0)
    direct = d_keys - pull * own.summary_k
    d_p = direct @ own.k.mT + pull / 2 @ own.k.square().mT + d_values @ own.v.mT
    d_logits = own.weights * (d_p - (own.weights * d_p).sum(4, keepdim=True) + d_weights)
    if softcap:
        d_logits *= cap_derivative(capped(own.centres @ own.k.mT + own.offsets, softcap), softcap)
    dk = own.weights.mT @ direct + own.weights.mT @ pull * own.k + d_logits.mT @ own.centres
    for gradient, added in zip(gradients[1:], (dk, own.weights.mT @ d_values)):
        gradient += added.unflatten(1, (-1, problem.group)).sum(2).flatten(2, 3)[:, :, : gradient.shape[2]]
    if problem.slope is not None:
        add_slope_gradients(problem, clusters, fitted, rows[1], shares, *gradients[1:])


def _to_summaries(problem: Problem, rows: list[Tensor], dq: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Adds to `dq`. Returns the summaries' gradients as (batch, heads, blocks, clusters, ...), and each row's share."""
    assert problem.summaries is not None
    (out, d_out, lse, d_lse), q, block = map(widened, rows), widened(problem.q), problem.block_size[0]
    tables = [
        by_cluster(x, *q.shape[1:3])[:, :, :, : problem.blocks.shape[3]].to(q.dtype) for x in problem.summaries[:3]
    ]
    # The slope adds q @ slope to every summary's value.
    tilts = torch.zeros_like(q) if problem.slope is None else d_out @ widened(for_heads(problem.slope, q.shape[1])).mT
    deltas, lse = (out * d_out).sum(3) - d_lse - (tilts * q).sum(3), lse.where(lse != -torch.inf, torch.inf)
    found, shares = [], []
    for cluster, (start, end) in enumerate(itertools.pairwise(cluster_starts(q.shape[2]))):
        (keys, values, log_weights), own = (x[:, :, cluster] for x in tables), (..., slice(start, end), slice(None))
        stands_in = problem.blocks[:, :, torch.arange(start, end, device=q.device) // block] == SUMMARY
        logits = capped(q[own] @ keys.mT * problem.scale, problem.softcap)
        p = (logits + log_weights[:, :, None] * math.log(2) - lse[..., None][own]).exp().where(stands_in, 0)
        ds = p * (d_out[own] @ values.mT - deltas[..., None][own])
        d_products = ds * (cap_derivative(logits, problem.softcap) * problem.scale)
        dq[own] += d_products @ keys + p.sum(3, keepdim=True) * tilts[own]
        found.append((d_products.mT @ q[own], p.mT @ d_out[own], ds.sum(2)[..., None]))
        shares.append(p.sum(3))
    d_keys, d_values, d_weights = (torch.stack(parts, 3) for parts in zip(*found))
    return d_keys, d_values, d_weights, torch.cat(shares, 2)
