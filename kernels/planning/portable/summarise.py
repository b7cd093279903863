"""Gathers the keys and values into their order, and summarises every block for every cluster, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives import card
from ...primitives.clusters import (
    CLUSTERS,
    KEY_MEAN,
    cluster_count,
    first_summary,
    load_moment,
    load_table,
    load_variances,
    store_table,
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
    strided,
    tokens_in,
)
from ...spec import planning
from ...spec import summaries as spec
from ...spec.pattern import cdiv
from ...spec.planning import Sloped, Summarised
from ...spec.problem import Problem
from ...spec.summaries import Clusters, Summaries
from .clusters import find_clusters, fit_slope

LARGEST_RAISE = tl.constexpr(spec.LARGEST_RAISE)
SPAN = tl.constexpr(planning.SPAN)


@triton.jit
def _squared(x, TYPE: tl.constexpr):
    """In 16 bits, of which one instruction does two."""
    return x.to(TYPE) * x.to(TYPE)


@triton.jit
def _row_products(x, y):
    """Of each row with its like. The tensor cores do all the pairs for less than these alone would cost."""
    rows = tl.arange(0, CLUSTERS)
    return tl.sum(tl.where(rows[:, None] == rows[None, :], tl.dot(x, y.T), 0), 1)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k"])
def sparse_attn_summarise(
    k, v, order, valid_keys, bias, clusters, shifts, ordered_k, ordered_v, summaries, value_norms, scale, cap, heads,
    group, seqlen_q, seqlen_k, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr, BLOCK: tl.constexpr, TYPE: tl.constexpr, LARGEST_VALUE: tl.constexpr,
):  # fmt: skip
    """A program attends to one block, with the clusters' centres as its queries."""
    blocks, padded_keys = tl.cdiv(seqlen_k, BLOCK), tl.cdiv(seqlen_k, SPAN) * SPAN
    block, b, h = place(summary_stride(blocks), heads)
    dims, value_dims = tl.arange(0, HEAD_DIM_PADDED), tl.arange(0, VALUE_DIM_PADDED)
    key_head, head, lanes = (h.to(tl.int32) // group).to(tl.int64), b * heads + h, tl.arange(0, BLOCK)
    owner, is_first, start = b * (heads // group) + key_head, h == key_head * group, block * BLOCK
    tokens, inside = tokens_in(order, b, key_head, start + lanes, seqlen_k), start + lanes < seqlen_k
    valid = flagged(valid_keys, b, key_head, tokens, inside)
    value_mean = tl.load(clusters.value_means + owner * VALUE_DIM + value_dims, value_dims < VALUE_DIM, 0.0)[None, :]
    keys = load_rows(k, b, key_head, tokens, inside, dims, HEAD_DIM)
    values = load_rows(v, b, key_head, tokens, inside, value_dims, VALUE_DIM)
    if order is not None:
        first = owner * seqlen_k + start
        store_table(ordered_k + first * HEAD_DIM, lanes, inside & is_first, dims, HEAD_DIM, keys)
        store_table(ordered_v + first * VALUE_DIM, lanes, inside & is_first, value_dims, VALUE_DIM, values)
    norms = tl.sum((values - value_mean) * (values - value_mean), 1)
    norms = tl.where(valid & finite(norms), norms, 0)
    tl.store(value_norms + owner * padded_keys + start + lanes, norms, mask=(start < padded_keys) & is_first)

    cluster = tl.arange(0, CLUSTERS)
    centres = load_table(clusters.centres + head * CLUSTERS * HEAD_DIM, cluster, dims, HEAD_DIM)
    mean = load_moment(clusters, owner, KEY_MEAN, dims, HEAD_DIM).to(keys.dtype)[None, :]  # so that no offset cancels
    s = capped(tl.dot(centres, keys.T), cap) * (scale * LOG2E)
    if bias is not None:
        s += tl.load(address(bias, b, h, tokens), mask=inside, other=0.0)[None, :] * LOG2E
    row_max = tl.max(s, 1)
    p = tl.exp2(s - row_max[:, None]).to(keys.dtype)
    row_sum = tl.sum(p.to(tl.float32), 1)
    squares = tl.dot(p.to(TYPE), _squared(keys - mean, TYPE)) * (1 / row_sum)[:, None]
    key = tl.dot(p, keys) * (1 / row_sum)[:, None]
    variances = load_variances(clusters, head * CLUSTERS + cluster, dims, HEAD_DIM, TYPE)
    variance = _row_products((squares - (key - mean) * (key - mean)).to(TYPE), variances)
    key = key.to(keys.dtype)  # the weight makes up for this rounding
    at_centre = capped(_row_products(key, centres), cap)
    raised = tl.minimum(tl.maximum(variance * (scale * scale / 2), 0), LARGEST_RAISE)
    if cap is not None:
        raised *= cap_derivative(at_centre, cap) * cap_derivative(at_centre, cap)
    log_weight = row_max + tl.log2(row_sum) + (raised - at_centre * scale) * LOG2E
    is_sound = ((block + 1) * BLOCK <= seqlen_k) & (tl.abs(log_weight) < 60000)
    if valid_keys is not None:
        is_sound &= tl.min(valid.to(tl.int32), 0) == 1
    places, exists = first_summary(head, cluster, seqlen_q, blocks) + block, cluster < cluster_count(seqlen_q)
    # What can stand for nothing is the head's mean, which is finite and widens no range in 8 bits.
    store_table(summaries.k, places, exists, dims, HEAD_DIM, tl.where(is_sound[:, None], key, mean))

    value = tl.dot(p, values) * (1 / row_sum)[:, None]
    if shifts is not None:
        value -= load_table(shifts + head * CLUSTERS * VALUE_DIM, cluster, value_dims, VALUE_DIM)
    is_sound &= tl.sqrt(tl.sum(value * value, 1)) < LARGEST_VALUE
    store_table(summaries.v, places, exists, value_dims, VALUE_DIM, tl.where(is_sound[:, None], value, value_mean))
    tl.store(summaries.log_weights + places, tl.where(is_sound, log_weight, -float("inf")), mask=exists)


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
    value_norms = v.new_empty(*v.shape[:2], cdiv(seqlen_k, planning.SPAN) * planning.SPAN, dtype=torch.float32)
    width = max(problem.head_sizes)
    warps = min(8, max(1, block * width // 2048))
    settings = card.fewer_registers(width) if warps > 1 else {}  # one warp would spill
    sparse_attn_summarise[batch * heads * stride](
        *map(strided, (k, v, k_order, valid, problem.mask.key_bias())), clusters, shifts, *ordered,
        found, value_norms, problem.scale, problem.product_cap, heads, problem.group, seqlen_q, seqlen_k,
        *problem.head_sizes, block, TYPE=scratch_type(k), LARGEST_VALUE=torch.finfo(v.dtype).max, num_warps=warps,
        **settings,
    )  # fmt: skip
    return Summarised(ordered[0], ordered[1], found._replace(slope=slope), clusters, value_norms, sloped)
