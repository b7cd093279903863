"""Ranks blocks by the attention that they are expected to hold, and keeps the best share of each head's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...attention.lists import FULL, PARTIAL, SKIP, SUMMARY
from ...primitives.clusters import cluster_of, first_summary
from ...primitives.launch import Kernel
from ...primitives.sample import scatter
from ...primitives.tiles import (
    LOG2E,
    NO_MAXIMUM,
    address,
    capped,
    flagged,
    load_rows,
    online_softmax,
    place,
    strided,
)
from ...spec import planning
from ...spec.pattern import cdiv
from ...spec.planning import Pins, Pooled, Ranking
from ...spec.problem import Problem

RANKS = tl.constexpr(planning.RANKS)
RANK_SHIFT, RANK_OFFSET = tl.constexpr(planning.RANK_SHIFT), tl.constexpr(planning.RANK_OFFSET)
ROW_STEP = tl.constexpr(planning.ROW_STEP)
TILE = tl.constexpr(64)


@triton.jit
def _load_states(states, b, h, rows, columns, row_count, column_count, whole_blocks):
    """`rows` and `columns` broadcast together. With no mask there are no `states`, and only a ragged end is PARTIAL."""
    inside = (rows < row_count) & (columns < column_count)
    if states is None:
        return tl.where(inside, tl.where(columns < whole_blocks, FULL, PARTIAL), SKIP)
    else:
        return tl.load(address(states, b, h, rows) + columns * states.dim, mask=inside, other=SKIP)


@triton.jit
def _load_keys(means, logs, b, h, subs, k_subs, HEAD_DIM_PADDED: tl.constexpr):
    keys = load_rows(means, b, h, tl.minimum(subs, k_subs - 1), None, tl.arange(0, HEAD_DIM_PADDED), HEAD_DIM_PADDED)
    return keys, tl.load(address(logs, b, h, subs), mask=subs < k_subs, other=-float("inf"))


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "q_subs", "k_subs", "whole_blocks", "lag", "uncounted"])
def sparse_attn_rank(
    query_means, means, log_masses, log_stakes, states, pinned_keys, pinned_queries, ranks, histogram,
    scale, cap, heads, group, q_subs, k_subs, whole_blocks, lag, uncounted, HEAD_DIM_PADDED: tl.constexpr,
    PER_Q: tl.constexpr, PER_K: tl.constexpr, BY_ROW: tl.constexpr, BAND: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One pass finds each query sub-block's softmax total, and a second sums the scores into blocks."""
    tile, b, h = place(tl.cdiv(q_subs, TILE), heads)
    key_head, rows = h // group, tile * TILE + tl.arange(0, TILE)
    row_count, column_count = tl.cdiv(q_subs, PER_Q), tl.cdiv(k_subs, PER_K)
    queries = load_rows(query_means, b, h, rows, rows < q_subs, tl.arange(0, HEAD_DIM_PADDED), HEAD_DIM_PADDED)

    row_max, row_sum = tl.full([TILE], NO_MAXIMUM, tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, k_subs, KEYS):
        subs = start + tl.arange(0, KEYS)
        keys, log_mass = _load_keys(means, log_masses, b, key_head, subs, k_subs, HEAD_DIM_PADDED)
        s = capped(tl.dot(queries, keys.T), cap) * (scale * LOG2E) + log_mass[None, :]
        if BY_ROW:
            seen = _load_states(
                states, b, h, rows[:, None] // PER_Q, subs[None, :] // PER_K, row_count, column_count, whole_blocks
            )
            s = tl.where(seen != SKIP, s, -float("inf"))
        _p, _decay, row_max, row_sum = online_softmax(s, row_max, row_sum, tl.full([TILE], 1, tl.float32))
    log_sum = tl.where((rows < q_subs) & (row_sum > 0), row_max + tl.log2(row_sum), float("inf"))

    block_rows = tile * (TILE // PER_Q) + tl.arange(0, TILE // PER_Q)[None, :]
    for start in range(0, column_count, TILE):
        blocks = start + tl.arange(0, TILE)
        scores = tl.zeros([TILE, TILE], tl.float32)
        for sub in range(PER_K):  # the same sub-block of 64 blocks, so that a block's sum stays in one thread
            keys, log_stake = _load_keys(means, log_stakes, b, key_head, blocks * PER_K + sub, k_subs, HEAD_DIM_PADDED)
            logits = capped(tl.dot(keys, queries.T), cap) * (scale * LOG2E)
            scores += tl.exp2(logits + log_stake[:, None] - log_sum[None, :])
        square = tl.sum((scores * scores).reshape(TILE, TILE // PER_Q, PER_Q), 2)
        rank = (tl.where(square == square, square, 0).to(tl.int32, bitcast=True) >> RANK_SHIFT) - RANK_OFFSET
        rank = tl.minimum(tl.maximum(rank, 1), RANKS - 2)

        columns = blocks[:, None]
        state = _load_states(states, b, h, block_rows, columns, row_count, column_count, whole_blocks)
        pin = (state == PARTIAL) | flagged(pinned_keys, b, key_head, columns, columns < column_count)
        if pinned_queries is not None:
            pin |= flagged(pinned_queries, b, key_head, block_rows, block_rows < row_count)
        if BAND > 0:
            COARSE: tl.constexpr = max(PER_Q, PER_K)
            behind = block_rows * PER_Q // COARSE + lag - columns * PER_K // COARSE
            pin |= (behind >= 0) & (behind < BAND)
        rank = tl.where(state == SKIP, 0, tl.where(pin, RANKS - 1, rank))
        places = ((b * heads + h) * row_count + block_rows) * column_count + columns
        tl.store(ranks + places, rank, mask=(block_rows < row_count) & (columns < column_count))
        counted = (rank > 0) & ((block_rows + columns) & uncounted == 0)
        tl.atomic_add(histogram + (b * heads + h) * RANKS + rank, 1, mask=counted, sem="relaxed")


@triton.jit
def thresholds(histogram, shares):
    """For each share, the value that this share of the visible blocks reach with their `fine_ranks`."""
    counts = tl.load(histogram + tl.arange(0, RANKS))
    at_least = (tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts).to(tl.float32)
    surplus = at_least[None, :] - shares[:, None] * tl.max(at_least, 0)
    dropped = tl.minimum(tl.maximum(surplus / (counts + 1e-6)[None, :], 0), 1)
    return tl.minimum(tl.sum(dropped, 1), RANKS - 1)


@triton.jit
def fine_ranks(ranks, row, columns):
    return ranks + (scatter(row * ROW_STEP + columns) >> 6).to(tl.float32) * (1 / 1024)


@Kernel
@triton.jit(do_not_specialize=["heads", "seqlen_q", "columns", "whole_blocks"])
def sparse_attn_keep(
    ranking, shares, states, log_weights, bits, blocks, heads, seqlen_q, columns, whole_blocks, BLOCK_Q: tl.constexpr,
    CHUNK: tl.constexpr,
):  # fmt: skip
    """With a `ranking` it writes the `bits`, which say what is dropped. Without one it reads them."""
    row, b, h = place(tl.cdiv(seqlen_q, BLOCK_Q), heads)
    log_weights += first_summary(b * heads + h, cluster_of(row * BLOCK_Q, seqlen_q), seqlen_q, columns)
    first, bits = tl.program_id(0).to(tl.int64) * columns, bits + tl.program_id(0).to(tl.int64) * tl.cdiv(columns, 8)
    if ranking is not None:
        share = tl.load(address(shares, b, h, row + tl.arange(0, 1)))
        threshold = tl.sum(thresholds(ranking.histogram + (b * heads + h) * RANKS, share), 0)
    for start in range(0, columns, CHUNK):
        column, byte = start + tl.arange(0, CHUNK), start // 8 + tl.arange(0, CHUNK // 8)
        state = _load_states(states, b, h, row, column, row + 1, columns, whole_blocks)
        dropped = (state == FULL) & (tl.load(log_weights + column, mask=column < columns, other=0.0) > -float("inf"))
        if ranking is None:
            dropped &= (
                tl.load(bits + column // 8, mask=column < columns, other=0).to(tl.int32) >> (column & 7)
            ) & 1 != 0
        else:
            rank = tl.load(ranking.ranks + first + column, mask=column < columns, other=0)
            dropped &= fine_ranks(rank, row, column) < threshold
            packed = tl.sum((dropped.to(tl.int32) << (column & 7)).reshape(CHUNK // 8, 8), 1)
            tl.store(bits + byte, packed, mask=byte * 8 < columns)
        tl.store(blocks + first + column, tl.where(dropped, SUMMARY, state), mask=column < columns)


def _unless_plain(problem: Problem, states: Tensor) -> Tensor | None:
    """A replay then leaves out the ops that made them."""
    return None if problem.mask.is_empty else states


def rank_blocks(problem: Problem, query_means: Tensor, keys: Pooled, states: Tensor, pins: Pins, sub: int) -> Ranking:
    batch, heads, q_subs, width = query_means.shape
    key_heads, k_subs = keys.means.shape[1:3]
    per_q, per_k = (size // sub for size in problem.block_size)
    ranks = states.new_empty(batch, heads, cdiv(q_subs, per_q), cdiv(k_subs, per_k))
    histogram = states.new_zeros(batch, heads, planning.RANKS, dtype=torch.int32)
    pinned = keys.pinned if pins.keys is None else keys.pinned | pins.keys
    sparse_attn_rank[batch * heads * cdiv(q_subs, TILE.value)](
        *map(strided, (query_means, *keys[:3], _unless_plain(problem, states), pinned, pins.queries)),
        ranks, histogram, problem.scale, problem.product_cap, heads, heads // key_heads, q_subs, k_subs,
        problem.k.shape[2] // problem.block_size[1], pins.lag, planning.counted_every(ranks) - 1, width, per_q, per_k,
        states.shape[2] > 1, pins.band,
        KEYS=128 if width <= 64 else 64, num_stages=4 if width <= 64 else 3 if width <= 128 else 1,
    )  # fmt: skip
    return Ranking(ranks, histogram)


def keep_best(problem: Problem, states: Tensor, ranking: Ranking, shares: Tensor) -> tuple[Tensor, Tensor]:
    bits = states.new_empty(*ranking.ranks.shape[:3], cdiv(ranking.ranks.shape[3], 8))
    return _keep(problem, states, bits, ranking.ranks, ranking, shares), bits


def keep_same(problem: Problem, states: Tensor, bits: Tensor) -> Tensor:
    return _keep(problem, states, bits, states.new_empty(*bits.shape[:3], states.shape[3]), None, None)


def _keep(
    problem: Problem, states: Tensor, bits: Tensor, blocks: Tensor, ranking: Ranking | None, shares: Tensor | None
) -> Tensor:
    assert problem.summaries is not None
    sparse_attn_keep[blocks.shape[:3].numel()](
        ranking, strided(shares), strided(_unless_plain(problem, states)), problem.summaries.log_weights, bits, blocks,
        blocks.shape[1], problem.query_slots, blocks.shape[3], problem.k.shape[2] // problem.block_size[1],
        problem.block_size[0], CHUNK=256, num_warps=1,
    )  # fmt: skip
    return blocks
