"""Pools the ordered tokens into sub-blocks, and rates how far each lies from the rest. A thread sums a sub-block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives import card
from ...primitives.clusters import CLUSTERS, KEY_VARIANCE, QUERY_POWER, QUERY_VARIANCE, cluster_of, load_moment
from ...primitives.launch import Kernel
from ...primitives.tiles import (
    LOG2E,
    address,
    finite,
    flagged,
    load_rows,
    place,
    scratch_dtype,
    store_rows,
    strided,
    tokens_in,
    zero_if_not_finite,
)
from ...spec import planning
from ...spec.pattern import cdiv, padded
from ...spec.planning import Pooled, Priorities, Reads
from ...spec.problem import Problem
from ...spec.summaries import Clusters
from .priorities import SPAN, as_priority, new_priorities, odd_priority, store_priorities, typical_spread, with_reads

BOOST, LARGEST_BOOST = tl.constexpr(planning.BOOST), tl.constexpr(planning.LARGEST_BOOST)
SMALLEST_SPREAD = tl.constexpr(planning.SMALLEST_SPREAD)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "first", "last", "highest"])
def sparse_attn_pool_queries(
    q, order, clusters, places, means, priorities, heads, group, seqlen_q, first, last, highest,
    HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, SUB: tl.constexpr,
):  # fmt: skip
    span, b, h = place(tl.cdiv(seqlen_q, SPAN), heads)
    subs, dims, head = span * (SPAN // SUB) + tl.arange(0, SPAN // SUB), tl.arange(0, HEAD_DIM_PADDED), b * heads + h
    rows, members = (), tl.arange(0, SUB)[None, :]
    for i in tl.static_range(SUB):
        tokens = tokens_in(order, b, h // group, subs * SUB + i, seqlen_q)
        rows += (load_rows(q, b, h, tokens, tokens >= 0, dims, HEAD_DIM),)  # type: ignore[assignment]
    tokens = tokens_in(order, b, h // group, subs[:, None] * SUB + members, seqlen_q)
    centre = clusters.centres + (head * CLUSTERS + cluster_of(span * SPAN, seqlen_q)) * HEAD_DIM + dims
    centre = tl.load(centre, mask=dims < HEAD_DIM, other=0.0).to(tl.float32)[None, :]
    weights = load_moment(clusters, head // group, KEY_VARIANCE, dims, HEAD_DIM)[None, :]
    typical = typical_spread(clusters, head, group, seqlen_q, HEAD_DIM, HEAD_DIM_PADDED)
    total, spread = tl.zeros([SPAN // SUB, HEAD_DIM_PADDED], tl.float32), tl.zeros([SPAN // SUB, SUB], tl.float32)
    for i in tl.static_range(SUB):
        total += rows[i]
        spread = tl.where(members == i, tl.sum((rows[i] - centre) * (rows[i] - centre) * weights, 1)[:, None], spread)
    counts = tl.minimum(seqlen_q - subs * SUB, SUB)
    store_rows(
        means, b, h, subs, counts > 0, dims, HEAD_DIM_PADDED, zero_if_not_finite(total / tl.maximum(counts, 1)[:, None])
    )
    priority = odd_priority(spread, typical, highest)
    store_priorities(
        priorities, tl.program_id(0), with_reads(priority, places, b, h // group, tokens, seqlen_q, first, last)
    )


@Kernel
@triton.jit(do_not_specialize=["heads", "seqlen_k"])
def sparse_attn_pool_keys(
    k, order, valid_keys, clusters, means, log_masses, log_stakes, pinned, priorities, scale, heads, seqlen_k,
    HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, BLOCK: tl.constexpr, SUB: tl.constexpr,
):  # fmt: skip
    """`k` and `valid_keys` are in order already."""
    span, b, h = place(tl.cdiv(seqlen_k, SPAN), heads)
    subs, dims, head = span * (SPAN // SUB) + tl.arange(0, SPAN // SUB), tl.arange(0, HEAD_DIM_PADDED), b * heads + h
    total, count, rows, valid = (
        tl.zeros([SPAN // SUB, HEAD_DIM_PADDED], tl.float32),
        tl.zeros([SPAN // SUB], tl.float32),
        (),
        (),
    )
    for i in tl.static_range(SUB):
        valid += (flagged(valid_keys, b, h, subs * SUB + i, subs * SUB + i < seqlen_k),)  # type: ignore[assignment]
        rows += (load_rows(k, b, h, subs * SUB + i, valid[i], dims, HEAD_DIM),)  # type: ignore[assignment]
        total, count = total + rows[i], count + valid[i]
    mean, members = total / tl.maximum(count, 1)[:, None], tl.arange(0, SUB)[None, :]
    weights = load_moment(clusters, head, QUERY_VARIANCE, dims, HEAD_DIM)
    squares, distance = tl.zeros_like(total), tl.zeros([SPAN // SUB, SUB], tl.float32)
    for i in tl.static_range(SUB):
        square = tl.where(valid[i][:, None], (rows[i] - mean) * (rows[i] - mean), 0)
        squares, distance = (
            squares + square,
            tl.where(members == i, tl.sum(square * weights[None, :], 1)[:, None], distance),
        )
    typical = tl.sum(weights * load_moment(clusters, head, KEY_VARIANCE, dims, HEAD_DIM), 0)
    store_priorities(priorities, tl.program_id(0), as_priority(1 + 3 * tl.log2(distance / (typical + 1e-30) + 1e-30)))

    power, inside = load_moment(clusters, head, QUERY_POWER, dims, HEAD_DIM)[None, :], subs < tl.cdiv(seqlen_k, SUB)
    spread = scale * tl.sqrt(tl.sum(squares * power, 1) / tl.maximum(count, 1))
    store_rows(means, b, h, subs, inside, dims, HEAD_DIM_PADDED, tl.where(finite(spread)[:, None], mean, 0))
    spread = zero_if_not_finite(spread)
    log_mass = tl.log2(count) + tl.minimum(BOOST * spread, LARGEST_BOOST) * LOG2E
    tl.store(address(log_masses, b, h, subs), log_mass, mask=inside)
    tl.store(address(log_stakes, b, h, subs), log_mass + tl.log2(spread + SMALLEST_SPREAD), mask=inside)
    blocks = span * (SPAN // BLOCK) + tl.arange(0, SPAN // BLOCK)
    tokens = tokens_in(order, b, h, blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], seqlen_k)
    has_first = tl.max((tokens == 0).to(tl.int32), 1)
    tl.store(pinned + head * tl.cdiv(seqlen_k, BLOCK) + blocks, has_first, mask=blocks < tl.cdiv(seqlen_k, BLOCK))


def pool_queries(
    problem: Problem, clusters: Clusters, reads: Reads, sub: int, highest: int
) -> tuple[Tensor, Priorities]:
    (batch, heads, seqlen_q, dim), q = problem.q.shape, problem.q
    means, priorities = (
        q.new_empty(batch, heads, cdiv(seqlen_q, sub), padded(dim), dtype=scratch_dtype(q)),
        new_priorities(q),
    )
    sparse_attn_pool_queries[batch * heads * cdiv(seqlen_q, planning.SPAN)](
        strided(q), strided(problem.q_order), clusters, strided(reads.places), strided(means), priorities,
        heads, problem.group, seqlen_q, reads.first, reads.last, highest, dim, padded(dim), sub,
        num_warps=padded(dim) // (2 * sub),
    )  # fmt: skip
    return means, priorities


def pool_keys(problem: Problem, clusters: Clusters, order: Tensor | None, sub: int) -> Pooled:
    (batch, heads, seqlen_k, dim), k, block = problem.k.shape, problem.k, problem.block_size[1]
    subs, width, priorities = cdiv(seqlen_k, sub), padded(dim), new_priorities(k)
    means = k.new_empty(batch, heads, subs, width, dtype=scratch_dtype(k))
    logs = k.new_empty(2, batch, heads, cdiv(subs, 16) * 16, dtype=torch.float32)[..., :subs].unbind()  # aligned rows
    pinned = k.new_empty(batch, heads, cdiv(seqlen_k, block), dtype=torch.uint8)
    sparse_attn_pool_keys[batch * heads * cdiv(seqlen_k, planning.SPAN)](
        *map(strided, (k, order, problem.valid_keys)), clusters, *map(strided, (means, *logs)), pinned, priorities,
        problem.scale, heads, seqlen_k, dim, width, block, sub, num_warps=width // (2 * sub),
        **card.fewer_registers(width),
    )  # fmt: skip
    return Pooled(means, logs[0], logs[1], pinned.view(torch.bool), priorities)
