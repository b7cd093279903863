"""Picks the tokens with the highest priorities. Counts by span spare it a sort, and keep the result repeatable."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.clusters import CLUSTERS, KEY_VARIANCE, cluster_count, load_moment, load_variances
from ...primitives.launch import Kernel
from ...primitives.tiles import address
from ...spec import planning
from ...spec.pattern import cdiv
from ...spec.planning import Budget, Priorities

PRIORITIES, SPAN = tl.constexpr(planning.PRIORITIES), tl.constexpr(planning.SPAN)
ODD_RATIO, ODD_PRIORITY = tl.constexpr(planning.ODD_RATIO), tl.constexpr(planning.ODD_PRIORITY)
SPANS = tl.constexpr(16)  # that one program picks from
CHUNK = tl.constexpr(256)


@triton.jit
def as_priority(x):
    """Rounded down, and under the priority of the rows that users read. What is not a number gets 0."""
    return tl.minimum(tl.where(x > 0, x, 0), PRIORITIES - 2).to(tl.int32)


@triton.jit
def typical_spread(clusters, head, group, seqlen_q, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr):
    """The geometric mean over a head's clusters of a row's squared distance from its centre, as keys see it."""
    which, dims = tl.arange(0, CLUSTERS), tl.arange(0, HEAD_DIM_PADDED)
    variances = load_variances(clusters, head * CLUSTERS + which, dims, HEAD_DIM)
    spreads = tl.sum(variances * load_moment(clusters, head // group, KEY_VARIANCE, dims, HEAD_DIM)[None, :], 1)
    used = (which < cluster_count(seqlen_q)) & (spreads > 0)
    return tl.exp2(tl.sum(tl.log2(tl.where(used, spreads, 1)), 0) / tl.maximum(tl.sum(used.to(tl.int32), 0), 1))


@triton.jit
def odd_priority(spread, typical, highest):
    """It rises by two for each octave."""
    octaves = tl.log2(tl.maximum(spread / (typical * ODD_RATIO), 1e-30))
    return as_priority(tl.where(octaves >= 0, tl.minimum(ODD_PRIORITY + 2 * octaves, highest), 0))


@triton.jit
def with_reads(priority, places, b, key_head, tokens, seqlen_q, first, last):
    """`places` counts the real tokens up to each one, where there is padding."""
    if places is None:
        is_read = (tokens < first) | (tokens >= seqlen_q - last)
    else:
        place = tl.load(address(places, b, key_head, tokens), mask=tokens >= 0, other=0)
        is_valid = place > tl.load(address(places, b, key_head, tokens - 1), mask=tokens > 0, other=0)
        is_read = is_valid & ((place <= first) | (place > tl.load(address(places, b, key_head, seqlen_q - 1)) - last))
    return tl.where(tokens < 0, 0, tl.where(is_read, PRIORITIES - 1, priority))


@triton.jit
def store_priorities(priorities, span, priority):
    """`span` is counted through the batch and the heads."""
    priority, span = priority.reshape(SPAN), span.to(tl.int64)
    tl.store(priorities.levels + span * SPAN + tl.arange(0, SPAN), priority)
    tl.store(priorities.counts + span * PRIORITIES + tl.arange(0, PRIORITIES), tl.histogram(priority, PRIORITIES))


@triton.jit
def count_priorities(counts, spans, before):
    """A head's tokens of each priority, and those of them in its first `before` spans."""
    total, earlier = tl.zeros([CHUNK, PRIORITIES], tl.int32), tl.zeros([CHUNK, PRIORITIES], tl.int32)
    for start in range(0, spans, CHUNK):
        span = start + tl.arange(0, CHUNK)[:, None]
        found = tl.load(counts + span * PRIORITIES + tl.arange(0, PRIORITIES)[None, :], span < spans, 0).to(tl.int32)
        total, earlier = total + found, earlier + tl.where(span < before, found, 0)
    return tl.sum(total, 0), tl.sum(earlier, 0)


@triton.jit
def budgets(fixed, base, capacity):
    """How many tokens may be picked down to each priority."""
    level = tl.arange(0, PRIORITIES)
    return tl.where(level > 0, tl.minimum(fixed + (base << (tl.maximum(level - ODD_PRIORITY, 0) // 2)), capacity), 0)


@Kernel
@triton.jit(do_not_specialize=["spans", "fixed", "base", "capacity"])
def sparse_attn_pick(priorities, picked, left, share, spans, fixed, base, capacity):
    parts = tl.cdiv(spans, SPANS)
    part, head, level = tl.program_id(0) % parts, (tl.program_id(0) // parts).to(tl.int64), tl.arange(0, PRIORITIES)
    slots = part * SPANS * SPAN + tl.arange(0, SPANS * SPAN)
    priority = tl.load(priorities.levels + head * spans * SPAN + slots, mask=slots < spans * SPAN, other=0)
    counts, earlier = count_priorities(priorities.counts + head * spans * PRIORITIES, spans, part * SPANS)
    at_least = tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts
    count = tl.max(tl.minimum(at_least, budgets(fixed, base, capacity)), 0)
    cut = tl.max(tl.where(at_least >= count, level, 0), 0)

    # Those above the cut come first, then those at it, both in order. One running sum counts the two.
    running = tl.cumsum((priority > cut).to(tl.int32) + ((priority == cut).to(tl.int32) << 16), 0)
    above = tl.sum(tl.where(level > cut, earlier, 0), 0) + (running & 0xFFFF)
    tied = tl.sum(tl.where(level > cut, counts, tl.where(level == cut, earlier, 0)), 0) + (running >> 16)
    entry = tl.where(priority > cut, above, tied) - 1
    tl.store(picked + head * capacity + entry, slots, mask=(priority >= cut) & (entry < count))
    if part == 0:
        tl.store(picked + head * capacity + slots, -1, mask=(slots >= count) & (slots < capacity))
        tl.store(left + head, share - count / (spans * SPAN))


def new_priorities(x: Tensor) -> Priorities:
    spans = cdiv(x.shape[2], planning.SPAN)
    shapes = (spans * planning.SPAN,), (spans, planning.PRIORITIES)
    return Priorities(*(x.new_empty(*x.shape[:2], *shape, dtype=torch.uint8) for shape in shapes))


def pick(priorities: Priorities, budget: Budget, share: float = 1.0) -> tuple[Tensor, Tensor]:
    batch, heads, spans, _ = priorities.counts.shape
    picked = priorities.counts.new_empty(batch, heads, budget.capacity, dtype=torch.int32)
    left = picked.new_empty(batch, heads, 1, dtype=torch.float32)
    sparse_attn_pick[batch * heads * cdiv(spans, SPANS.value)](
        priorities, picked, left, float(share), spans, *budget, num_warps=8
    )
    return picked, left
