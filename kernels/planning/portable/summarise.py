"""Gathers the keys and values into their order, and summarises every block for every cluster, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.clusters import (
    CLUSTERS,
    KEY_MEAN,
    cluster_count,
    first_summary,
    load_moment,
    load_table,
    summary_stride,
)
from ...primitives.launch import Kernel
from ...primitives.tiles import (
    LOG2E,
    address,
    cap_derivative,
    capped,
    finite,
    flagged,
    load_rows,
    place,
    scratch_type,
    store_rows,
    strided,
    tokens_in,
)
from ...spec import summaries as spec
from ...spec.pattern import cdiv
from ...spec.planning import Sloped, Summarised
from ...spec.problem import Problem
from ...spec.summaries import Clusters, Summaries
from .clusters import find_clusters, fit_slope

LARGEST_RAISE = tl.constexpr(spec.LARGEST_RAISE)


@triton.jit
def _store_summary(table, rows, exists, dims, HEAD_DIM: tl.constexpr, summary, is_full, mean):
    """What can stand for nothing is the head's mean, which is finite and widens no range in 8 bits."""
    summary = tl.where(is_full & finite(summary), summary, mean)
    tl.store(
        table + rows[:, None] * HEAD_DIM + dims[None, :], summary, mask=exists[:, None] & (dims[None, :] < HEAD_DIM)
    )


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k"])
def sparse_attn_summarise(
    k, v, order, valid_keys, bias, clusters, shifts, ordered_k, ordered_v, summaries, value_norms, scale, cap, heads,
    group, seqlen_q, seqlen_k, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr, BLOCK: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    """A program attends to one block, with the clusters' centres as its queries."""
    block, b, h = place(summary_stride(tl.cdiv(seqlen_k, BLOCK)), heads)
    slots, key_head, head = block * BLOCK + tl.arange(0, BLOCK), h // group, b * heads + h
    dims, value_dims, cluster = tl.arange(0, HEAD_DIM_PADDED), tl.arange(0, VALUE_DIM_PADDED), tl.arange(0, CLUSTERS)
    tokens = tokens_in(order, b, key_head, slots, seqlen_k)
    valid, writes = flagged(valid_keys, b, key_head, tokens, tokens >= 0), (tokens >= 0) & (h % group == 0)
    keys = load_rows(k, b, key_head, tokens, tokens >= 0, dims, HEAD_DIM)
    values = load_rows(v, b, key_head, tokens, tokens >= 0, value_dims, VALUE_DIM)
    if order is not None:
        store_rows(ordered_k, b, key_head, slots, writes, dims, HEAD_DIM, keys)
        store_rows(ordered_v, b, key_head, slots, writes, value_dims, VALUE_DIM, values)
    value_mean = tl.load(clusters.value_means + head // group * VALUE_DIM + value_dims, value_dims < VALUE_DIM, 0.0)
    norms = tl.sum((values - value_mean[None, :]) * (values - value_mean[None, :]), 1)
    tl.store(value_norms + head // group * seqlen_k + slots, tl.where(valid & finite(norms), norms, 0), mask=writes)

    centres = load_table(clusters.centres, head * CLUSTERS + cluster, dims, HEAD_DIM)
    variances = load_table(clusters.variances, head * CLUSTERS + cluster, dims, HEAD_DIM).to(TYPE)
    mean = load_moment(clusters, head // group, KEY_MEAN, dims, HEAD_DIM)[
        None, :
    ]  # taken off, so that no offset cancels
    squares = tl.dot(variances, ((keys - mean) * (keys - mean)).to(TYPE).T)
    s = capped(tl.dot(centres, keys.T), cap) * (scale * LOG2E)
    if bias is not None:
        s += tl.load(address(bias, b, h, tokens), mask=tokens >= 0, other=0.0)[None, :] * LOG2E
    row_max = tl.max(s, 1)
    p = tl.exp2(s - row_max[:, None]).to(keys.dtype)
    row_sum = tl.sum(p.to(tl.float32), 1)
    rows, exists = (
        first_summary(head, cluster, seqlen_q, tl.cdiv(seqlen_k, BLOCK)) + block,
        cluster < cluster_count(seqlen_q),
    )
    is_full = tl.min(valid.to(tl.int32), 0) == 1

    key = tl.dot(p, keys) * (1 / row_sum)[:, None]
    variance = tl.sum(p * squares, 1) / row_sum - tl.sum((key - mean) * (key - mean) * variances, 1)
    key = key.to(keys.dtype).to(tl.float32)  # the weight makes up for this rounding
    at_centre = capped(tl.sum(key * centres, 1), cap)
    log_weight = row_max + tl.log2(row_sum) - at_centre * (scale * LOG2E)
    raised = tl.minimum(tl.maximum(variance * (scale * scale / 2), 0), LARGEST_RAISE)
    if cap is not None:
        raised *= cap_derivative(at_centre, cap) * cap_derivative(at_centre, cap)
    log_weight += raised * LOG2E
    _store_summary(summaries.k, rows, exists, dims, HEAD_DIM, key, is_full, mean)

    value = tl.dot(p, values) * (1 / row_sum)[:, None]
    if shifts is not None:
        value -= load_table(shifts, head * CLUSTERS + cluster, value_dims, VALUE_DIM)
    value = value.to(values.dtype).to(tl.float32)
    _store_summary(summaries.v, rows, exists, value_dims, VALUE_DIM, value, is_full, value_mean[None, :])
    is_sound = is_full & (tl.abs(log_weight + tl.sum(value * 0, 1)) < 60000)  # the zeros carry a NaN or an infinity
    tl.store(summaries.log_weights + rows, tl.where(is_sound, log_weight, -float("inf")), mask=exists)


def summarise(
    problem: Problem,
    k_order: Tensor | None,
    valid: Tensor | None,
    sloped: Sloped | None,
    clusters: Clusters | None = None,
) -> Summarised:
    k, v, block = problem.k, problem.v, problem.block_size[1]
    (batch, heads, seqlen_q, dim), seqlen_k = problem.q.shape, k.shape[2]
    clusters = clusters or find_clusters(problem, k_order, valid)
    slope, shifts = fit_slope(problem, k_order, sloped.keys, clusters.centres) if sloped else (None, None)
    stride = spec.summary_stride(cdiv(seqlen_k, block))
    shape = (*k.shape[:2], problem.group * spec.cluster_count(seqlen_q) * stride)
    found = Summaries(
        k.new_empty(*shape, dim), v.new_empty(*shape, v.shape[3]), k.new_empty(shape, dtype=torch.float16)
    )
    ordered = [x if k_order is None else x.new_empty(x.shape) for x in (k, v)]
    value_norms = v.new_empty(v.shape[:3], dtype=torch.float32)
    sparse_attn_summarise[batch * heads * stride](
        *map(strided, (k, v, k_order, valid, problem.mask.key_bias())), clusters, shifts, *map(strided, ordered),
        found, value_norms, problem.scale, problem.product_cap, heads, problem.group, seqlen_q, seqlen_k,
        *problem.head_sizes, block, scratch_type(k), num_warps=min(8, max(1, block * max(problem.head_sizes) // 2048)),
    )  # fmt: skip
    return Summarised(ordered[0], ordered[1], found._replace(slope=slope), clusters, value_norms, sloped)
