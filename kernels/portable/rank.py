"""Ranks blocks by the attention that they are expected to hold, and keeps the best share of each head's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_compile.kernels import auto_spec
from sparse_compile.kernels.auto_spec import Pins, Pooled, Ranking
from sparse_compile.kernels.pattern import cdiv
from sparse_compile.kernels.portable.lists import PARTIAL, SKIP, SUMMARY
from sparse_compile.kernels.portable.sample import scatter
from sparse_compile.kernels.portable.tiles import (
    LOG2E,
    NO_MAXIMUM,
    address,
    flagged,
    load_rows,
    place,
    softmax_step,
    strided,
)

RANKS = tl.constexpr(auto_spec.RANKS)
RANKS_PER_OCTAVE = tl.constexpr(auto_spec.RANKS_PER_OCTAVE)
RANK_OF_ONE = tl.constexpr(auto_spec.RANK_OF_ONE)
ROW_STEP = tl.constexpr(auto_spec.ROW_STEP)
LARGEST_BOOST = tl.constexpr(auto_spec.LARGEST_BOOST)
SMALLEST_SPREAD = tl.constexpr(auto_spec.SMALLEST_SPREAD)
TILE = tl.constexpr(64)  # sub-blocks on each side


@triton.jit
def _load_states(states, b, h, rows, columns, row_count, column_count):
    pointers = address(states, b, h, rows)[:, None] + columns[None, :] * states.dim
    return tl.load(pointers, mask=(rows < row_count)[:, None] & (columns < column_count)[None, :], other=SKIP)


@triton.jit
def _logits(queries, means, spreads, counts, states, b, h, key_head, rows, start, q_subs, k_subs, scale,
            PER_Q: tl.constexpr, PER_K: tl.constexpr, BY_ROW: tl.constexpr):  # fmt: skip
    """Base-2 logits of sub-blocks `start` onwards, and their spreads."""
    columns = start + tl.arange(0, TILE)
    inside = columns < k_subs
    keys = load_rows(means, b, key_head, columns, inside, tl.arange(0, queries.shape[1]), queries.shape[1])
    spread = tl.load(spreads + columns, mask=inside, other=0.0)
    bias = tl.log2(tl.load(counts + columns, mask=inside, other=0.0)) + tl.minimum(spread, LARGEST_BOOST) * LOG2E
    s = tl.dot(queries, keys.T) * (scale * LOG2E) + bias[None, :]
    if BY_ROW:
        state = _load_states(states, b, h, rows // PER_Q, columns // PER_K, tl.cdiv(q_subs, PER_Q),
                             tl.cdiv(k_subs, PER_K))  # fmt: skip
        s = tl.where(state != SKIP, s, -float("inf"))
    return s, spread


@triton.jit(do_not_specialize=["heads", "group", "q_subs", "k_subs"])
def sparse_attn_rank(
    query_means, means, spreads, counts, states, pinned_keys, pinned_queries, ranks, histogram, scale,
    heads, group, q_subs, k_subs,
    WIDTH: tl.constexpr, PER_Q: tl.constexpr, PER_K: tl.constexpr, BY_ROW: tl.constexpr, DIAGONAL: tl.constexpr,
):  # fmt: skip
    tile, b, h = place(tl.cdiv(q_subs, TILE), heads)
    key_head, rows = h // group, tile * TILE + tl.arange(0, TILE)
    queries = load_rows(query_means, b, h, rows, rows < q_subs, tl.arange(0, WIDTH), WIDTH)
    spreads += (b * (heads // group) + key_head) * k_subs
    counts += (b * (heads // group) + key_head) * k_subs

    top, total = tl.full([TILE], NO_MAXIMUM, tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, k_subs, TILE):
        s = _logits(queries, means, spreads, counts, states, b, h, key_head, rows, start, q_subs, k_subs, scale,
                    PER_Q, PER_K, BY_ROW)[0]  # fmt: skip
        p, decay, top, total = softmax_step(s, top, total, tl.full([TILE], 1, tl.float32))
    log_total = tl.where((rows < q_subs) & (total > 0), top + tl.log2(total), float("inf"))

    row_count, column_count = tl.cdiv(q_subs, PER_Q), tl.cdiv(k_subs, PER_K)
    block_rows = tile * (TILE // PER_Q) + tl.arange(0, TILE // PER_Q)
    ranks += ((b * heads + h) * row_count + block_rows[:, None]) * column_count
    for start in range(0, k_subs, TILE):
        s, spread = _logits(queries, means, spreads, counts, states, b, h, key_head, rows, start, q_subs, k_subs,
                            scale, PER_Q, PER_K, BY_ROW)  # fmt: skip
        score = tl.exp2(s - log_total[:, None]) * (spread + SMALLEST_SPREAD)[None, :]
        score = tl.sum(score.reshape(TILE, TILE // PER_K, PER_K), 2)
        score = tl.sum(score.reshape(TILE // PER_Q, PER_Q, TILE // PER_K), 1)
        rank = tl.log2(tl.where(score == score, score, 0)) * RANKS_PER_OCTAVE + RANK_OF_ONE
        rank = tl.minimum(tl.maximum(rank, 1), RANKS - 2).to(tl.int32)

        block_columns = start // PER_K + tl.arange(0, TILE // PER_K)
        state = _load_states(states, b, h, block_rows, block_columns, row_count, column_count)
        pin = (state == PARTIAL) | flagged(pinned_keys, b, key_head, block_columns, block_columns < column_count)[None, :]
        if pinned_queries is not None:
            pin |= flagged(pinned_queries, b, key_head, block_rows, block_rows < row_count)[:, None]
        if DIAGONAL:
            COARSE: tl.constexpr = max(PER_Q, PER_K)
            pin |= (block_rows * PER_Q // COARSE)[:, None] == (block_columns * PER_K // COARSE)[None, :]
        rank = tl.where(state == SKIP, 0, tl.where(pin, RANKS - 1, rank))
        inside = (block_rows < row_count)[:, None] & (block_columns < column_count)[None, :]
        tl.store(ranks + block_columns[None, :], rank, mask=inside)
        tl.atomic_add(histogram + (b * heads + h) * RANKS + rank, 1, mask=rank > 0, sem="relaxed")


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
    return ranks + scatter(row * ROW_STEP + columns) // 64 / 1024


@triton.jit(do_not_specialize=["heads", "rows", "columns"])
def sparse_attn_keep(ranks, histogram, states, shares, heads, rows, columns, CHUNK: tl.constexpr):
    row, b, h = place(rows, heads)
    share = tl.load(address(shares, b, h, tl.arange(0, 1)))
    threshold = tl.sum(thresholds(histogram + (b * heads + h) * RANKS, share), 0)
    ranks += tl.program_id(0).to(tl.int64) * columns
    for start in range(0, columns, CHUNK):
        column = start + tl.arange(0, CHUNK)
        rank = tl.load(ranks + column, mask=column < columns, other=0)
        state = tl.load(address(states, b, h, row) + column * states.dim, mask=column < columns, other=SKIP)
        dropped = (rank > 0) & (fine_ranks(rank, row, column) < threshold)
        tl.store(ranks + column, tl.where(dropped, SUMMARY, state), mask=column < columns)


def rank_blocks(
    query_means: Tensor, keys: Pooled, states: Tensor, pins: Pins, scale: float, block_size: tuple[int, int]
) -> Ranking:
    batch, heads, q_subs, width = query_means.shape
    key_heads, k_subs = keys.means.shape[1:3]
    per_q, per_k = (size // auto_spec.SUB_BLOCK for size in block_size)
    ranks = states.new_empty(batch, heads, cdiv(q_subs, per_q), cdiv(k_subs, per_k))
    histogram = states.new_zeros(batch, heads, auto_spec.RANKS, dtype=torch.int32)
    sparse_attn_rank[(batch * heads * cdiv(q_subs, TILE.value),)](
        strided(query_means), strided(keys.means), keys.spreads, keys.counts, strided(states), strided(pins.keys),
        strided(pins.queries), ranks, histogram, scale, heads, heads // key_heads, q_subs, k_subs,
        width, per_q, per_k, states.shape[2] > 1, pins.diagonal, num_stages=2,
    )  # fmt: skip
    return Ranking(ranks, histogram)


def keep_best(ranking: Ranking, states: Tensor, shares: Tensor) -> Tensor:
    ranks = ranking.ranks
    sparse_attn_keep[(ranks.shape[:3].numel(),)](
        *ranking, strided(states), strided(shares), *ranks.shape[1:], CHUNK=256, num_warps=1
    )
    return ranks
