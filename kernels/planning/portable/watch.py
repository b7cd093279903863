"""Rates every row after the forward kernel, so that the few which sampling would miss can be made exact.

A row is suspect if much of its weight came from summaries and it lies far from their centre. One that wanted a single
key in a dropped block shows neither, but that key then lies far from its neighbours. So every row meets those keys.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...attention.lists import SUMMARY
from ...primitives import card
from ...primitives.clusters import CLUSTERS, KEY_VARIANCE, cluster_of, load_moment
from ...primitives.launch import Kernel
from ...primitives.tiles import LOG2E, address, capped, load_rows, place, scratch_type, strided, tokens_in
from ...spec import planning
from ...spec.pattern import cdiv
from ...spec.planning import Priorities, Reads
from ...spec.problem import Problem
from ...spec.summaries import Clusters
from .priorities import SPAN, as_priority, new_priorities, odd_priority, store_priorities, typical_spread, with_reads

OUTLIERS = tl.constexpr(planning.OUTLIERS)
RISK_PRIORITY, LEAST_RISK = tl.constexpr(planning.RISK_PRIORITY), tl.constexpr(planning.LEAST_RISK)
SHARE_RISK, MISSED_WEIGHT = tl.constexpr(planning.SHARE_RISK), tl.constexpr(planning.MISSED_WEIGHT)
PANEL = tl.constexpr(64)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k", "first", "last"])
def sparse_attn_watch(
    q, q_order, k, bias, outliers, blocks, lse, shares, clusters, places, priorities, scale, cap, heads, group,
    seqlen_q, seqlen_k, first, last, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    span, b, h = place(tl.cdiv(seqlen_q, SPAN), heads)
    slots, head = span * SPAN + tl.arange(0, SPAN), b * heads + h
    tokens = tokens_in(q_order, b, h // group, slots, seqlen_q)
    keys = tl.load(outliers + head // group * OUTLIERS + tl.arange(0, OUTLIERS))
    panels = ()  # every load starts before anything waits for one
    for start in tl.static_range(0, HEAD_DIM, PANEL):
        dims = start + tl.arange(0, PANEL)
        panels += (load_rows(q, b, h, tokens, tokens >= 0, dims, HEAD_DIM),)  # type: ignore[assignment]
    log_sum = tl.load(address(lse, b, h, tokens), mask=tokens >= 0, other=0.0)
    share = tl.load(shares + head * seqlen_q + slots, mask=slots < seqlen_q, other=0.0)
    dropped = tl.zeros([OUTLIERS], tl.int1)
    for i in tl.static_range(SPAN // BLOCK_Q):
        row = head * tl.cdiv(seqlen_q, BLOCK_Q) + tl.minimum(span * SPAN + i * BLOCK_Q, seqlen_q - 1) // BLOCK_Q
        dropped |= tl.load(blocks + row * tl.cdiv(seqlen_k, BLOCK_K) + keys // BLOCK_K, keys >= 0, 0) == SUMMARY
    typical = typical_spread(clusters, head, group, seqlen_q, HEAD_DIM, HEAD_DIM_PADDED)

    centre = clusters.centres + (head * CLUSTERS + cluster_of(span * SPAN, seqlen_q)) * HEAD_DIM
    s, squares = tl.zeros([SPAN, OUTLIERS], tl.float32), tl.zeros([SPAN, 16], tl.float32)
    for i in tl.static_range(len(panels)):
        dims = i * PANEL + tl.arange(0, PANEL)
        away = (panels[i] - tl.load(centre + dims, mask=dims < HEAD_DIM, other=0.0)[None, :]).to(TYPE)
        weights = load_moment(clusters, head // group, KEY_VARIANCE, dims, HEAD_DIM).to(TYPE)
        squares = tl.dot(away * away, tl.broadcast_to(weights[:, None], PANEL, 16), squares)
    spread = tl.sum(squares, 1) / 16
    for i in tl.static_range(len(panels)):
        dims = i * PANEL + tl.arange(0, PANEL)
        s = tl.dot(panels[i], load_rows(k, b, h // group, keys, keys >= 0, dims, HEAD_DIM).T, s)
    s = capped(s, cap)
    if bias is not None:
        s += tl.load(address(bias, b, h, keys), mask=keys >= 0, other=0.0)[None, :] / scale
    largest = tl.max(tl.where(dropped[None, :], s, -float("inf")), 1) * scale
    missed = tl.exp2((largest - log_sum) * LOG2E)
    risk = missed * missed / (MISSED_WEIGHT * MISSED_WEIGHT) + SHARE_RISK * share * scale * tl.sqrt(spread)
    priority = tl.where(risk >= LEAST_RISK, as_priority(RISK_PRIORITY + tl.log2(tl.maximum(risk, LEAST_RISK))), 0)
    priority = tl.maximum(priority, odd_priority(spread, typical, RISK_PRIORITY))
    store_priorities(
        priorities, tl.program_id(0), with_reads(priority, places, b, h // group, tokens, seqlen_q, first, last)
    )


def watch(problem: Problem, clusters: Clusters, outliers: Tensor, reads: Reads, lse: Tensor) -> Priorities:
    (batch, heads, seqlen_q, dim), priorities = problem.q.shape, new_priorities(problem.q)
    sparse_attn_watch[batch * heads * cdiv(seqlen_q, planning.SPAN)](
        *map(strided, (problem.q, problem.q_order, problem.k, problem.mask.key_bias())), outliers, problem.blocks,
        strided(lse), problem.shares, clusters, strided(reads.places), priorities, problem.scale, problem.product_cap,
        heads, problem.group, seqlen_q, problem.k.shape[2], reads.first, reads.last, dim, problem.head_sizes[2],
        *problem.block_size, scratch_type(problem.q), **card.fewer_registers(dim),
    )  # fmt: skip
    return priorities
