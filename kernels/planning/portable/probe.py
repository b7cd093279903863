"""Measures, on a few exactly computed rows, the error that each density would leave.

A summary key weighs each of its values by the exponential of their mean logit. So one pass can store what
every block would lose by being summarised, and the error of any pattern is then a sum over its dropped blocks.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...attention.lists import SUMMARY_TOKENS
from ...attention.portable.forward import add_slope
from ...primitives.launch import Kernel
from ...primitives.tiles import (
    LOG2E,
    NO_MAXIMUM,
    apply_mask,
    load_rows,
    mask_arguments,
    online_softmax,
    place,
    scratch_dtype,
    strided,
    tokens_in,
)
from ...spec import planning
from ...spec.pattern import cdiv
from ...spec.planning import Ranking
from ...spec.problem import Problem
from .rank import RANKS, fine_ranks, thresholds

PROBES = tl.constexpr(planning.PROBES)
LEVELS = tl.constexpr(planning.LEVELS)
LEVEL_STEP = tl.constexpr(math.log2(planning.LOWEST_DENSITY) / (planning.LEVELS - 1))
CAUTION = tl.constexpr(planning.CAUTION)
LEAST_WEIGHT = tl.constexpr(planning.LEAST_WEIGHT)


@triton.jit
def _folded(x, probes, FOLD: tl.constexpr):
    """Adds every FOLD channels into one. The signs differ between probes, so that over them the cross terms cancel."""
    if FOLD > 1:
        bits = probes[:, None] & tl.arange(0, FOLD)[None, :]
        signs = 1.0 - 2 * ((bits ^ bits >> 1) & 1)
        x = tl.sum(x.reshape(x.shape[0], FOLD, x.shape[1] // FOLD) * signs[:, :, None], 1)
    return x


@triton.jit
def _share(level):
    return tl.exp2((LEVELS - 1 - level) * LEVEL_STEP)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "n_q", "n_k", "shard_size"])
def sparse_attn_probe_blocks(
    q, q_order, k, v, slope, mask, probe_slots, losses, loss_weights, sums, sum_weights, scale, heads, group, n_q, n_k,
    shard_size, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr, ROWS: tl.constexpr, FOLD: tl.constexpr,
):  # fmt: skip
    """Each `*_weights` entry is a total weight, and the base-2 logit that it and its vector are relative to."""
    blocks = tl.cdiv(n_k, BLOCK_K)
    shards = tl.cdiv(blocks, shard_size)
    part, b, h = place(shards * (PROBES // ROWS), heads)
    shard, probes = part // (PROBES // ROWS), part % (PROBES // ROWS) * ROWS + tl.arange(0, ROWS)
    records = (b * heads + h) * PROBES + probes
    rows, dims, value_dims = tl.load(probe_slots + records), tl.arange(0, WIDTH), tl.arange(0, VALUE_WIDTH)
    tokens, folded_dims = tokens_in(q_order, b, h // group, rows, n_q), tl.arange(0, VALUE_WIDTH // FOLD)[None, :]
    queries = load_rows(q, b, h, tokens, None, dims, DIM)

    top, total = tl.full([ROWS], NO_MAXIMUM, tl.float32), tl.zeros([ROWS], tl.float32)
    unit, acc = total + scale * LOG2E, tl.zeros([ROWS, VALUE_WIDTH], tl.float32)
    loss, lost_weight = acc, total
    TOKENS: tl.constexpr = min(BLOCK_K, SUMMARY_TOKENS)
    SPLIT: tl.constexpr = BLOCK_K // TOKENS
    if slope is not None:
        tilt = add_slope(acc, q, slope, b, h, h // group, tokens, 1.0, value_dims, DIM, VALUE_DIM, min(WIDTH, 128))
        tilt = _folded(tilt, probes, FOLD) * TOKENS
    for tile in range(shard * shard_size * SPLIT, tl.minimum((shard + 1) * shard_size, blocks) * SPLIT):
        columns = tile * TOKENS + tl.arange(0, TOKENS)
        s = tl.dot(queries, load_rows(k, b, h // group, columns, columns < n_k, dims, DIM).T)
        s = apply_mask(s, mask, b, h, rows[:, None], columns[None, :], n_q, n_k, scale)
        p, decay, top, total = online_softmax(s, top, total, unit)
        stand_in = tl.exp2(tl.sum(s, 1) * (unit / TOKENS) - top)[:, None]
        values, gap = load_rows(v, b, h // group, columns, columns < n_k, value_dims, VALUE_DIM), p - stand_in
        acc = tl.dot(p.to(values.dtype), values, acc * decay[:, None])
        block = tile // SPLIT
        if SPLIT == 1:
            lost, lost_weight = tl.dot(gap.to(values.dtype), values), tl.sum(gap, 1)
        else:
            decay = tl.where(tile == block * SPLIT, 0, decay)  # a new block starts its own loss
            loss = tl.dot(gap.to(values.dtype), values, loss * decay[:, None])
            lost, lost_weight = loss, lost_weight * decay + tl.sum(gap, 1)
        lost = _folded(lost, probes, FOLD)
        if slope is not None:
            lost -= stand_in * tilt
        record, complete = records * blocks + block, tile + 1 == (block + 1) * SPLIT
        tl.store(losses + record[:, None] * folded_dims.shape[1] + folded_dims, lost, mask=complete)
        tl.store(loss_weights + 2 * record, lost_weight, mask=complete)
        tl.store(loss_weights + 2 * record + 1, top, mask=complete)
    record = records * shards + shard
    tl.store(sums + record[:, None] * folded_dims.shape[1] + folded_dims, _folded(acc, probes, FOLD))
    tl.store(sum_weights + 2 * record, total)
    tl.store(sum_weights + 2 * record + 1, top)


@triton.jit
def _load_records(vectors, weights, first, start, count, dims, COUNT: tl.constexpr):
    i = start + tl.arange(0, COUNT)
    rows = tl.load(vectors + (first + i)[:, None] * dims.shape[0] + dims[None, :], (i < count)[:, None], 0.0)
    pair = weights + 2 * (first + i)
    return rows, tl.load(pair, i < count, 0.0), tl.load(pair + 1, i < count, NO_MAXIMUM)


@Kernel
@triton.jit(do_not_specialize=["heads", "n_q", "blocks", "shards"])
def sparse_attn_probe_errors(
    ranks, histogram, probe_slots, losses, loss_weights, sums, sum_weights, errors, norms, heads, n_q, blocks, shards,
    WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    _, b, h = place(PROBES, heads)
    record, dims = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    top, total, exact = tl.full([], NO_MAXIMUM, tl.float32), 0.0, tl.zeros([WIDTH], tl.float32)
    for start in range(0, shards, CHUNK // 4):
        parts, weights, tops = _load_records(sums, sum_weights, record * shards, start, shards, dims, CHUNK // 4)
        new_top = tl.maximum(top, tl.max(tops, 0))
        decay, factors = tl.exp2(top - new_top), tl.exp2(tops - new_top)
        exact = exact * decay + tl.sum(parts * factors[:, None], 0)
        top, total = new_top, total * decay + tl.sum(weights * factors, 0)
    inverse = tl.where(total == 0, 0, 1 / total)
    exact *= inverse

    levels = tl.arange(0, LEVELS)
    limits = thresholds(histogram + (b * heads + h) * RANKS, _share(levels))
    row = tl.load(probe_slots + record) // BLOCK_Q
    ranks += ((b * heads + h) * tl.cdiv(n_q, BLOCK_Q) + row) * blocks
    loss, lost_weight = tl.zeros([LEVELS, WIDTH], tl.float32), tl.zeros([LEVELS], tl.float32)
    for start in range(0, blocks, CHUNK):
        block_losses, block_weights, block_tops = _load_records(
            losses, loss_weights, record * blocks, start, blocks, dims, CHUNK
        )
        columns = start + tl.arange(0, CHUNK)
        rank = tl.load(ranks + columns, mask=columns < blocks, other=0)
        dropped = (rank > 0)[None, :] & (fine_ranks(rank, row, columns)[None, :] < limits[:, None])
        dropped_share = tl.where(dropped, (tl.exp2(block_tops - top) * inverse)[None, :], 0).to(block_losses.dtype)
        loss = tl.dot(dropped_share, block_losses, loss)
        lost_weight += tl.sum(dropped_share * block_weights[None, :], 1)
    error = (exact[None, :] * lost_weight[:, None] - loss) / tl.maximum(1 - lost_weight, LEAST_WEIGHT)[:, None]
    error = tl.where(lost_weight[:, None] > 1 - LEAST_WEIGHT, exact[None, :], error)
    tl.store(errors + record * LEVELS + levels, tl.sum(error * error, 1))
    tl.store(norms + record, tl.sum(exact * exact, 0))


@Kernel
@triton.jit(do_not_specialize=["heads"])
def sparse_attn_choose(errors, norms, chosen, target, heads):
    _, b, h = place(1, heads)
    records, levels = (b * heads + h) * PROBES + tl.arange(0, PROBES), tl.arange(0, LEVELS)
    squares = tl.load(errors + records[:, None] * LEVELS + levels[None, :]) / (
        tl.sum(tl.load(norms + records), 0) + 1e-30
    )
    deviations = squares - tl.sum(squares, 0)[None, :] / PROBES
    bound = tl.sqrt(tl.sum(squares, 0) + CAUTION * tl.sqrt(tl.sum(deviations * deviations, 0)))
    level = tl.minimum(tl.max(tl.where(bound <= target, 0, levels + 1), 0), LEVELS - 1)
    tl.store(chosen + tl.program_id(0), _share(level))


def choose_share(problem: Problem, ranking: Ranking, probes: Tensor, target: float) -> Tensor:
    (batch, heads, n_q, _), n_k, (block_q, block_k) = problem.q.shape, problem.k.shape[2], problem.block_size
    sizes, blocks, records = problem.head_sizes, ranking.ranks.shape[3], probes.numel()
    shard_size, fold = planning.shard_size(n_k, block_k), planning.fold(block_k, sizes[3])
    shards, width = cdiv(blocks, shard_size), sizes[3] // fold

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return problem.q.new_empty(shape, dtype=dtype)

    losses = empty(records, blocks, width, dtype=scratch_dtype(problem.q))
    found = (probes, losses, empty(records, blocks, 2), empty(records, shards, width), empty(records, shards, 2))
    rows, stages = (32, 1) if max(sizes) > 128 else (64, 3 if max(sizes) <= 64 or problem.is_narrow else 2)
    sparse_attn_probe_blocks[records // rows * shards](
        *map(strided, (problem.q, problem.q_order, problem.k, problem.v, problem.slope)), mask_arguments(problem.mask),
        *found, problem.scale, heads, problem.group, n_q, n_k, shard_size, *sizes, block_k, rows, fold,
        num_stages=stages,
    )  # fmt: skip
    errors, norms, chosen = empty(records, planning.LEVELS), empty(records), empty(batch, heads)
    chunk, warps, stages = (128, 2, 2) if width <= 32 else (64, 1, 3) if width == 64 else (64, 4, 2)
    sparse_attn_probe_errors[records](
        *ranking, *found, errors, norms, heads, n_q, blocks, shards, width, block_q, chunk, num_warps=warps,
        num_stages=stages,
    )  # fmt: skip
    sparse_attn_choose[batch * heads](errors, norms, chosen, target, heads)
    return chosen
