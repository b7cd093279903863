"""Gradients through the summaries: to each summary as attention would give them, and from there to its keys."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...attention.lists import FIELDS, SUMMARY_END, build_lists
from ...attention.portable.backward import launch_settings, load_statistics, row_statistics
from ...primitives.clusters import (
    CLUSTERS,
    KEY_MEAN,
    cluster_count,
    cluster_of,
    cluster_start,
    first_summary,
    load_moment,
    load_table,
    load_variances,
    summary_stride,
)
from ...primitives.launch import Kernel
from ...primitives.tiles import (
    LOG2E,
    address,
    cap_derivative,
    capped,
    load_rows,
    place,
    scratch_type,
    store_rows,
    strided,
    through_cap,
)
from ...spec.pattern import cdiv
from ...spec.problem import Problem
from ...spec.summaries import Clusters
from .slope_gradients import add_slope_gradients
from .summarise import LARGEST_RAISE

SPAN = tl.constexpr(128)  # keys to a program. Its products have a row for each pair of a block and a cluster
PANEL = tl.constexpr(64)  # channels at once


class SummaryGradients(NamedTuple):
    """fp32, with the rows of the `Summaries`."""

    k: Any
    v: Any
    log_weights: Any  # to the natural logarithm


@triton.jit
def _add_rows(x, b, h, tokens, valid, dims, HEAD_DIM: tl.constexpr, rows):
    store_rows(x, b, h, tokens, valid, dims, HEAD_DIM, rows + load_rows(x, b, h, tokens, valid, dims, HEAD_DIM))


@triton.jit
def _tilts(d_out, slope, b, h, key_head, rows, seqlen_q, dims, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """d_out @ slope', a few channels at a time, so that it fits in shared memory."""
    found = tl.zeros([rows.shape[0], dims.shape[0]], tl.float32)
    for start in tl.range(0, VALUE_DIM, 32, num_stages=1):
        channels = start + tl.arange(0, 32)
        d_rows = load_rows(d_out, b, h, rows, rows < seqlen_q, channels, VALUE_DIM)
        found = tl.dot(d_rows, load_rows(slope, b, key_head, dims, dims < HEAD_DIM, channels, VALUE_DIM).T, found)
    return found


@Kernel
@triton.jit(do_not_specialize=["group", "heads", "seqlen_q", "columns"])
def sparse_attn_summaries_dq(
    q, d_out, stats, summaries, lists, slope, dq, shares, group, scale, cap, heads, seqlen_q, columns,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr,
    BLOCK_Q: tl.constexpr, HELD: tl.constexpr, STREAMED: tl.constexpr,
):  # fmt: skip
    """The slope adds q @ slope to every summary's value. That moves each row's delta, here and for the next kernel."""
    tile, b, h = place(tl.cdiv(seqlen_q, HELD), heads)
    rows, dims, value_dims = (
        tile * HELD + tl.arange(0, HELD),
        tl.arange(0, HEAD_DIM_PADDED),
        tl.arange(0, VALUE_DIM_PADDED),
    )
    row = (b * heads + h) * tl.cdiv(seqlen_q, BLOCK_Q) + tile * HELD // BLOCK_Q
    first = first_summary(b * heads + h, cluster_of(tile * HELD, seqlen_q), seqlen_q, columns)
    queries, d_rows = (
        load_rows(q, b, h, rows, rows < seqlen_q, dims, HEAD_DIM),
        load_rows(d_out, b, h, rows, rows < seqlen_q, value_dims, VALUE_DIM),
    )
    log_sum, delta = load_statistics(stats, b, h, rows)
    if slope is not None:
        delta -= tl.sum(_tilts(d_out, slope, b, h, h // group, rows, seqlen_q, dims, HEAD_DIM, VALUE_DIM) * queries, 1)
    acc, share = tl.zeros([HELD, HEAD_DIM_PADDED], tl.float32), tl.zeros([HELD], tl.float32)
    for start in range(0, tl.load(lists.ends + row * FIELDS + SUMMARY_END), STREAMED):
        column = start + tl.arange(0, STREAMED)
        keys, values = (
            load_table(summaries.k, first + column, dims, HEAD_DIM),
            load_table(summaries.v, first + column, value_dims, VALUE_DIM),
        )
        bias = tl.load(lists.biases + row * summary_stride(columns) + column).to(tl.float32)
        s = capped(tl.dot(queries, keys.T), cap)
        p = tl.exp2(s * (scale * LOG2E) + bias[None, :] - log_sum[:, None])
        acc = tl.dot(through_cap(p * (tl.dot(d_rows, values.T) - delta[:, None]), s, cap).to(keys.dtype), keys, acc)
        share += tl.sum(p, 1)
    acc *= scale
    if slope is not None:
        acc += share[:, None] * _tilts(d_out, slope, b, h, h // group, rows, seqlen_q, dims, HEAD_DIM, VALUE_DIM)
        tl.debug_barrier()
        tl.store(address(stats, b, h, rows) + stats.dim, delta)
    _add_rows(dq, b, h, rows, rows < seqlen_q, dims, HEAD_DIM, acc)
    tl.store(shares + (b * heads + h) * seqlen_q + rows, share, mask=rows < seqlen_q)


@Kernel
@triton.jit(do_not_specialize=["heads", "seqlen_q", "columns"])
def sparse_attn_summaries_dkv(
    q, d_out, stats, summaries, lists, gradients, scale, cap, heads, seqlen_q, columns, HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr, BLOCK_Q: tl.constexpr,
    HELD: tl.constexpr, STREAMED: tl.constexpr,
):  # fmt: skip
    stride = summary_stride(columns)
    tile, b, h = place(cluster_count(seqlen_q) * stride // HELD, heads)
    cluster, column = tile * HELD // stride, tile * HELD % stride + tl.arange(0, HELD)
    dims, value_dims = tl.arange(0, HEAD_DIM_PADDED), tl.arange(0, VALUE_DIM_PADDED)
    own = first_summary(b * heads + h, cluster, seqlen_q, columns) + column
    keys, values = load_table(summaries.k, own, dims, HEAD_DIM), load_table(summaries.v, own, value_dims, VALUE_DIM)
    d_keys, d_values = tl.zeros([HELD, HEAD_DIM_PADDED], tl.float32), tl.zeros([HELD, VALUE_DIM_PADDED], tl.float32)
    d_weights = tl.zeros([HELD], tl.float32)
    for start in range(cluster_start(cluster, seqlen_q), cluster_start(cluster + 1, seqlen_q), STREAMED):
        rows, row = start + tl.arange(0, STREAMED), (b * heads + h) * tl.cdiv(seqlen_q, BLOCK_Q) + start // BLOCK_Q
        queries = load_rows(q, b, h, rows, rows < seqlen_q, dims, HEAD_DIM)
        d_rows = load_rows(d_out, b, h, rows, rows < seqlen_q, value_dims, VALUE_DIM)
        log_sum, delta = load_statistics(stats, b, h, rows)
        bias = tl.load(lists.biases + row * stride + column).to(tl.float32)
        s = capped(tl.dot(keys, queries.T), cap)
        p = tl.exp2(s * (scale * LOG2E) + bias[:, None] - log_sum[None, :])
        d_values = tl.dot(p.to(d_rows.dtype), d_rows, d_values)
        ds = (p * (tl.dot(values, d_rows.T) - delta[None, :])).to(queries.dtype)
        d_keys = tl.dot(through_cap(ds, s, cap).to(queries.dtype), queries, d_keys)
        d_weights += tl.sum(ds.to(tl.float32), 1)
    tl.store(gradients.k + own[:, None] * HEAD_DIM + dims[None, :], d_keys * scale, mask=dims[None, :] < HEAD_DIM)
    tl.store(
        gradients.v + own[:, None] * VALUE_DIM + value_dims[None, :], d_values, mask=value_dims[None, :] < VALUE_DIM
    )
    tl.store(gradients.log_weights + own, d_weights)


@triton.jit
def _summary_rows(span, head, seqlen_q, seqlen_k, BLOCK: tl.constexpr):
    """For each row of a span's products: its row of the cluster tables and of the summaries, and whether it has one."""
    rows = tl.arange(0, SPAN // BLOCK * CLUSTERS)
    cluster, block = rows % CLUSTERS, span * (SPAN // BLOCK) + rows // CLUSTERS
    summary = first_summary(head, cluster, seqlen_q, tl.cdiv(seqlen_k, BLOCK)) + block
    return head * CLUSTERS + cluster, summary, cluster < cluster_count(seqlen_q)


@triton.jit
def _own_keys(BLOCK: tl.constexpr):
    return (tl.arange(0, SPAN // BLOCK * CLUSTERS) // CLUSTERS)[:, None] == (tl.arange(0, SPAN) // BLOCK)[None, :]


@triton.jit
def _centred(x, clusters, key_head, dims, HEAD_DIM: tl.constexpr):
    return x - load_moment(clusters, key_head, KEY_MEAN, dims, HEAD_DIM)[None, :]


@Kernel
@triton.jit(do_not_specialize=["key_heads", "group", "seqlen_q", "seqlen_k"])
def sparse_attn_summarise_backward(
    k, v, bias, clusters, summaries, gradients, dk, dv, scale, cap, key_heads, group, seqlen_q, seqlen_k,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    """`sparse_attn_summarise` in reverse. `reference/gradients.py` derives it."""
    span, b, h = place(tl.cdiv(seqlen_k, SPAN), key_heads)
    slots, head, own = span * SPAN + tl.arange(0, SPAN), b * key_heads + h, _own_keys(BLOCK)
    # A key that no summary stands for may hold anything.
    first = first_summary(head * group, 0, seqlen_q, tl.cdiv(seqlen_k, BLOCK))
    valid = tl.load(summaries.log_weights + first + slots // BLOCK) > -float("inf")
    for member in tl.range(group, num_stages=1):
        of_cluster, rows, exists = _summary_rows(span, head * group + member, seqlen_q, seqlen_k, BLOCK)
        rows = tl.where(exists, rows, first)
        d_weight = tl.load(gradients.log_weights + rows)[:, None]
        s, squares = tl.zeros(own.shape, tl.float32), tl.zeros(own.shape, tl.float32)
        d_p, of_summary = tl.zeros(own.shape, tl.float32), tl.zeros([own.shape[0]], tl.float32)
        for start in tl.range(0, HEAD_DIM, PANEL, num_stages=1):
            dims = start + tl.arange(0, PANEL)
            keys, centres = (
                load_rows(k, b, h, slots, valid, dims, HEAD_DIM),
                load_table(clusters.centres, of_cluster, dims, HEAD_DIM),
            )
            s = tl.dot(centres, keys.T, s)
            away, variances = (
                _centred(keys, clusters, head, dims, HEAD_DIM),
                load_variances(clusters, of_cluster, dims, HEAD_DIM),
            )
            key = _centred(load_table(summaries.k, rows, dims, HEAD_DIM), clusters, head, dims, HEAD_DIM)
            squares = tl.dot(variances.to(TYPE), (away * away).to(TYPE).T, squares)
            squares = tl.dot((-2 * variances * key).to(TYPE), away.to(TYPE).T, squares)
            of_summary += tl.sum(variances * key * key, 1)
            d_key = load_table(gradients.k, rows, dims, HEAD_DIM) - d_weight * scale * centres
            d_p = tl.dot(d_key.to(TYPE), away.to(TYPE).T, d_p)
        for start in tl.range(0, VALUE_DIM, PANEL, num_stages=1):
            dims = start + tl.arange(0, PANEL)
            values = load_rows(v, b, h, slots, valid, dims, VALUE_DIM).to(TYPE)
            d_p = tl.dot(load_table(gradients.v, rows, dims, VALUE_DIM).to(TYPE), values.T, d_p)
        capped_s = capped(s, cap)
        logits = tl.where(own, capped_s * (scale * LOG2E), -float("inf"))
        if bias is not None:
            logits += tl.load(address(bias, b, h * group + member, slots), slots < seqlen_k, 0.0)[None, :] * LOG2E
        p = tl.exp2(logits - tl.max(logits, 1)[:, None])
        p *= tl.where(exists, 1 / tl.sum(p, 1), 0)[:, None]
        raised = (tl.sum(p * squares, 1) + of_summary) * (scale * scale / 2)
        d_variance = tl.where(raised[:, None] < LARGEST_RAISE, d_weight * (scale * scale / 2), 0)
        d_at_centre = d_weight
        if cap is not None:
            at_centre = capped(tl.sum(p * s, 1), cap)[:, None]
            derivative, used = cap_derivative(at_centre, cap), tl.minimum(tl.maximum(raised, 0), LARGEST_RAISE)[:, None]
            d_at_centre = d_weight * derivative * (1 + 4 * used * derivative * at_centre / (cap * cap * scale))
            d_variance *= derivative * derivative
            d_p += (d_weight - d_at_centre) * scale * s
        d_p += d_variance * squares
        d_s = through_cap(p * (d_p - tl.sum(p * d_p, 1)[:, None] + d_weight) * scale, capped_s, cap).to(TYPE).T
        weights = p.to(TYPE).T

        for start in tl.range(0, HEAD_DIM, PANEL, num_stages=1):
            dims = start + tl.arange(0, PANEL)
            centres = load_table(clusters.centres, of_cluster, dims, HEAD_DIM)
            pull = 2 * d_variance * load_variances(clusters, of_cluster, dims, HEAD_DIM)
            key = _centred(load_table(summaries.k, rows, dims, HEAD_DIM), clusters, head, dims, HEAD_DIM)
            d_key = load_table(gradients.k, rows, dims, HEAD_DIM) - d_at_centre * scale * centres - pull * key
            d_keys = tl.dot(weights, pull.to(TYPE)) * _centred(
                load_rows(k, b, h, slots, valid, dims, HEAD_DIM), clusters, head, dims, HEAD_DIM
            )
            d_keys = tl.dot(d_s, centres.to(TYPE), tl.dot(weights, d_key.to(TYPE), d_keys))
            _add_rows(dk, b, h, slots, valid, dims, HEAD_DIM, d_keys)
        for start in tl.range(0, VALUE_DIM, PANEL, num_stages=1):
            dims = start + tl.arange(0, PANEL)
            d_values = tl.dot(weights, load_table(gradients.v, rows, dims, VALUE_DIM).to(TYPE))
            _add_rows(dv, b, h, slots, valid, dims, VALUE_DIM, d_values)
        tl.debug_barrier()


def add_summary_gradients(
    problem: Problem, clusters: Clusters, fitted: Tensor | None, rows: list[Tensor], gradients: list[Tensor]
) -> None:
    assert problem.summaries is not None
    (batch, heads, seqlen_q, dim), (key_heads, seqlen_k), sizes = (
        problem.q.shape,
        problem.k.shape[1:3],
        problem.head_sizes,
    )
    summaries, settings, (dq, dk, dv) = problem.summaries._replace(slope=None), launch_settings(max(sizes)), gradients
    settings["num_stages"] += max(sizes) == 128  # with no mask to load, one more fits
    lists, stats = build_lists(problem.blocks, problem=problem), row_statistics(problem, *rows)
    found = SummaryGradients(*(torch.empty_like(x, dtype=torch.float32) for x in summaries[:3]))
    shares = dq.new_empty(dq.shape[:3], dtype=torch.float32)
    inputs = (*map(strided, (problem.q, rows[1], stats)), summaries, lists)
    shape = (
        problem.scale,
        problem.product_cap,
        heads,
        seqlen_q,
        problem.blocks.shape[3],
        *sizes,
        problem.block_size[0],
    )
    sparse_attn_summaries_dq[batch * heads * cdiv(seqlen_q, settings["HELD"])](
        *inputs, strided(problem.slope), strided(dq), shares, problem.group, *shape, **settings
    )
    sparse_attn_summaries_dkv[summaries.log_weights.numel() // settings["HELD"]](*inputs, found, *shape, **settings)
    sparse_attn_summarise_backward[batch * key_heads * cdiv(seqlen_k, SPAN.value)](
        *map(strided, (problem.k, problem.v, problem.mask.key_bias())), clusters, summaries, found, strided(dk),
        strided(dv), problem.scale, problem.product_cap, key_heads, problem.group, seqlen_q, seqlen_k, dim, sizes[1],
        problem.block_size[1], scratch_type(dq), num_warps=8,
    )  # fmt: skip
    if problem.slope is not None:
        add_slope_gradients(problem, clusters, fitted, rows[1], shares, dk, dv)
