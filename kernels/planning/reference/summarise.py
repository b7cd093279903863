"""Gathers the keys and values into their order, and summarises every block for every cluster.

For a cluster with centre c, a block's summary is the mean of its keys and of its values under the weights
softmax(s c.k + bias). Its weight makes the logit exact for a query at c, and is raised by half the variance that the
cluster's other queries see in the block's logits. A softcap bends these logits, and so shrinks that variance.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...primitives.reference import widened, zero_if_not_finite
from ...spec.modifiers import cap_derivative, capped
from ...spec.pattern import cdiv, for_heads, to_slots
from ...spec.planning import SPAN, Sloped, Summarised
from ...spec.problem import Problem
from ...spec.summaries import (
    KEY_MEAN,
    LARGEST_RAISE,
    Clusters,
    Summaries,
    by_cluster,
    cluster_count,
    clusters_of,
    summary_stride,
)
from .clusters import find_clusters, fit_slope


class Weighed(NamedTuple):
    """Tensors are (batch, heads, blocks or 1, clusters or keys of a block, ...). Keys are about their mean."""

    centres: Tensor  # times the scale
    variances: Tensor  # times half the scale's square
    k: Tensor
    v: Tensor
    weights: Tensor  # (..., clusters, keys of a block)
    log_sums: Tensor  # (..., clusters): of the centres' logits
    summary_k: Tensor
    raises: Tensor  # (..., clusters), before LARGEST_RAISE and any softcap
    offsets: Tensor  # (..., clusters, 1): the logit of the keys' mean, which only a softcap needs


def weigh(problem: Problem, k: Tensor, v: Tensor, clusters: Clusters, bias: Tensor | None) -> Weighed:
    """`k`, `v` and the keys' `bias` are in order."""
    heads, block, count = problem.q.shape[1], problem.block_size[1], cluster_count(problem.q.shape[2])
    k, v = widened(k) - clusters.moments[:, :, KEY_MEAN, None], widened(v)
    k, v = (for_heads(F.pad(x, (0, 0, 0, -x.shape[2] % block)), heads).unflatten(2, (-1, block)) for x in (k, v))
    centres = widened(clusters.centres[:, :, None, :count]) * problem.scale
    variances = clusters.deviations[:, :, None, :count].to(k.dtype).square() * (problem.scale**2 / 2)
    offsets = centres @ for_heads(clusters.moments[:, :, KEY_MEAN], heads)[:, :, None, :, None].to(k.dtype)
    offsets = offsets if problem.softcap else torch.zeros_like(offsets)
    logits = capped(centres @ k.mT + offsets, problem.softcap)
    if bias is not None:
        logits += F.pad(bias, (0, -bias.shape[2] % block)).unflatten(2, (-1, 1, block))
    weights = logits.softmax(4)
    summary_k = weights @ k
    raises = ((weights @ k.square() - summary_k.square()) * variances).sum(4)
    return Weighed(centres, variances, k, v, weights, logits.logsumexp(4), summary_k, raises, offsets)


def summarise(
    problem: Problem,
    k_order: Tensor | None,
    valid_keys: Tensor | None,
    sloped: Sloped | None,
    clusters: Clusters | None = None,
) -> Summarised:
    k, v, heads, block = problem.k, problem.v, problem.q.shape[1], problem.block_size[1]
    clusters = clusters or find_clusters(problem, k_order, valid_keys)
    slope, shifts = fit_slope(problem, k_order, sloped.keys, clusters.centres) if sloped else (None, None)
    valid = (k.new_ones((), dtype=torch.bool) if valid_keys is None else valid_keys).expand(k.shape[:3])
    bias = problem.mask.key_bias()
    if k_order is not None:
        bias = None if bias is None else to_slots(bias.expand(len(k), heads, -1), k_order)
        k, v, valid = (to_slots(x, k_order) for x in (k, v, valid))

    weighed = weigh(problem, k, v, clusters, bias)
    means = [for_heads(x, heads)[:, :, None, None] for x in (clusters.moments[:, :, KEY_MEAN], clusters.value_means)]
    keys, values = (weighed.summary_k + means[0]).to(k.dtype), weighed.weights @ weighed.v
    values = (values if shifts is None else values - shifts[:, :, None, : values.shape[3]]).to(v.dtype)
    at_centre = ((keys - means[0]) * weighed.centres).sum(4)  # so the weight makes up for the key's rounding
    at_centre = capped(at_centre + weighed.offsets[..., 0], problem.softcap)
    raises = weighed.raises.clamp(0, LARGEST_RAISE) * cap_derivative(at_centre, problem.softcap) ** 2
    log_weights = ((weighed.log_sums - at_centre + raises) / math.log(2)).half()
    is_full = for_heads(F.pad(valid, (0, -k.shape[2] % block)).unflatten(2, (-1, block)).all(3), heads)
    is_sound = is_full[..., None] & log_weights.isfinite() & values.isfinite().all(4)

    def as_rows(x: Tensor, otherwise: Tensor) -> Tensor:
        rows = otherwise.to(x.dtype).expand(*x.shape[:2], summary_stride(x.shape[2]), *x.shape[3:]).clone()
        rows[:, :, : x.shape[2]] = x.where(is_sound[..., None], otherwise)
        return rows.transpose(2, 3).reshape(*k.shape[:2], -1, x.shape[4])

    log_weights = as_rows(log_weights[..., None], log_weights.new_full((), -torch.inf))[..., 0]
    summaries = Summaries(as_rows(keys, means[0]), as_rows(values, means[1]), log_weights, slope)
    norms = (v.float() - clusters.value_means[:, :, None]).square().sum(3)
    norms = F.pad(zero_if_not_finite(norms).where(valid, 0), (0, -k.shape[2] % SPAN))
    return Summarised(k, v, summaries, clusters, norms, sloped)


def of_rows(problem: Problem, x: Tensor) -> Tensor:
    """(batch, heads, query blocks, padded key blocks, ...): for each row of the pattern, its cluster's part of `x`."""
    queries, block = problem.query_slots, problem.block_size[0]
    slots = torch.arange(cdiv(queries, block), device=x.device) * block
    return by_cluster(x, problem.q.shape[1], queries)[:, :, clusters_of(slots, queries)]
