"""Dense attention for a few rows: the probes, and then the exact ones. Several programs share each row's keys."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...attention.operands import load_queries, round_operands
from ...attention.portable.tile_8bit import TILE_K, add_tile, head_of, no_sums, output_panel, recipe_of, tile_scores
from ...attention.quantize import prepare
from ...primitives import card
from ...primitives.launch import Kernel
from ...primitives.sample import spread_out
from ...primitives.tiles import (
    LOG2E,
    NO_MAXIMUM,
    address,
    apply_mask,
    capped,
    load_rows,
    mask_arguments,
    online_softmax,
    place,
    quantize_queries,
    scratch_dtype,
    strided,
    tokens_in,
)
from ...spec import planning
from ...spec.pattern import cdiv
from ...spec.planning import Aim, Summarised
from ...spec.problem import Problem

SPAN = tl.constexpr(planning.SPAN)
MOST_SHARDS = tl.constexpr(planning.row_shards(2**30))


class Probes(NamedTuple):
    slots: Any  # None spreads them over all the queries
    count: Any
    phase: Any  # tells the probes that choose a pattern from those that check it


class Parts(NamedTuple):
    """What each shard of the keys gives each row."""

    outputs: Any  # fp32 (rows, shards, padded value dim)
    softmaxes: Any  # fp32 (rows, shards, 3): the sum of the weights, their base-2 scale, and the sum of the value norms


class BlockSums(NamedTuple):
    """What each run of keys adds to each probe, so that the error of any pattern is a sum over its dropped blocks."""

    outputs: Any  # (probes, runs, folded value dim), about the values' mean
    weights: Any  # fp32 (probes, runs, 2): the sum of the weights, and their base-2 scale


@triton.jit
def probe_slots(probes, b, h, i, seqlen_q):
    if probes.slots is None:
        return spread_out(i, probes.count, seqlen_q, probes.phase)
    else:
        return tl.load(address(probes.slots, b, h, i))


@triton.jit
def folded(x, probes, FOLD: tl.constexpr):
    """Adds every FOLD channels into one. The signs differ between probes, so that over them the cross terms cancel."""
    if FOLD > 1:
        bits = probes[:, None] & tl.arange(0, FOLD)[None, :]
        signs = 1.0 - 2 * ((bits ^ bits >> 1) & 1)
        x = tl.sum(x.reshape(x.shape[0], FOLD, x.shape[1] // FOLD) * signs[:, :, None], 1)
    return x


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k", "capacity", "shards"])
def sparse_attn_exact_rows(
    q, q_order, k, v, int8, mask, probes, exact_rows, value_means, value_norms, parts, block_sums, scale, cap, heads,
    group, seqlen_q, seqlen_k, capacity, shards, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, FOLD: tl.constexpr,
):  # fmt: skip
    row_tiles = tl.cdiv(probes.count + capacity, ROWS)
    job, b, h = place(row_tiles * shards, heads)
    shard, entries, head = job // row_tiles, job % row_tiles * ROWS + tl.arange(0, ROWS), b * heads + h
    slots = tl.full([ROWS], -1, tl.int32)
    if exact_rows is not None:
        listed = entries - probes.count
        slots = tl.load(exact_rows + head * capacity + listed, mask=(listed >= 0) & (listed < capacity), other=-1)
    if probes.count > 0:
        slots = tl.where(entries < probes.count, probe_slots(probes, b, h, entries % probes.count, seqlen_q), slots)
    if tl.max(slots, 0) >= 0:
        rows, dims, value_dims, key_head = (
            tl.maximum(slots, 0),
            tl.arange(0, HEAD_DIM_PADDED),
            tl.arange(0, VALUE_DIM_PADDED),
            h // group,
        )
        queries = load_rows(q, b, h, tokens_in(q_order, b, key_head, rows, seqlen_q), None, dims, HEAD_DIM)
        if int8 is not None:
            queries, q_scales, _offset = quantize_queries(queries, int8.centre, b, key_head, dims)
        row_max, row_sum = tl.full([ROWS], NO_MAXIMUM, tl.float32), tl.zeros([ROWS], tl.float32)
        scale_log2, norms, acc = row_sum + scale * LOG2E, row_sum, tl.zeros([ROWS, VALUE_DIM_PADDED], tl.float32)
        records, tiles = head * (probes.count + capacity) + entries, tl.cdiv(seqlen_k, KEYS)
        if block_sums is not None:
            mean = tl.load(value_means + head // group * VALUE_DIM + value_dims, value_dims < VALUE_DIM, 0.0)
            mean = folded(acc + mean[None, :], entries, FOLD)
        lanes, value_norms = tl.arange(0, KEYS), value_norms + head // group * tl.cdiv(seqlen_k, SPAN) * SPAN
        for tile in range(shard * tiles // shards, (shard + 1) * tiles // shards):
            first = tl.cast(tile * KEYS, tl.int32)
            columns = first + lanes
            keys = load_rows(k, b, key_head, columns, columns < seqlen_k, dims, HEAD_DIM)
            if probes.count > 0:
                of_keys = tl.load(value_norms + first + lanes)
            if int8 is None:
                s = capped(tl.dot(queries, keys.T), cap)
            else:
                k_scale = tl.load(address(int8.key_scales, b, key_head, first // BLOCK_K))
                s = tl.dot(queries, keys.T, out_dtype=tl.int32).to(tl.float32) * (q_scales * k_scale)[:, None]
            s = apply_mask(s, mask, b, h, rows[:, None], columns[None, :], seqlen_q, seqlen_k, scale)
            p, alpha, row_max, unrounded_sum = online_softmax(s, row_max, row_sum, scale_log2)
            if probes.count > 0:
                norms = norms * alpha + tl.sum(p * of_keys[None, :], 1)
            values = load_rows(v, b, key_head, columns, columns < seqlen_k, value_dims, VALUE_DIM)
            if block_sums is None:
                acc, row_sum = tl.dot(p.to(values.dtype), values, acc * alpha[:, None]), unrounded_sum
            else:  # the weights are summed as they were rounded, or an offset in the values would pass for an error
                added, weight = tl.dot(p.to(values.dtype), values), tl.sum(p.to(values.dtype).to(tl.float32), 1)
                acc, row_sum, run = acc * alpha[:, None] + added, row_sum * alpha + weight, records * tiles + tile
                channels = run[:, None] * (VALUE_DIM_PADDED // FOLD) + tl.arange(0, VALUE_DIM_PADDED // FOLD)[None, :]
                tl.store(block_sums.outputs + channels, folded(added, entries, FOLD) - weight[:, None] * mean)
                tl.store(block_sums.weights + 2 * run, weight)
                tl.store(block_sums.weights + 2 * run + 1, row_max)
        records = records * shards + shard
        tl.store(
            parts.outputs + records[:, None] * VALUE_DIM_PADDED + value_dims[None, :], acc, mask=(slots >= 0)[:, None]
        )
        tl.store(parts.softmaxes + 3 * records, row_sum, mask=slots >= 0)
        tl.store(parts.softmaxes + 3 * records + 1, row_max, mask=slots >= 0)
        tl.store(parts.softmaxes + 3 * records + 2, norms, mask=slots >= 0)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k", "shards"])
def sparse_attn_rounded_rows(
    queries, keys, channels, mask, probes, parts, recipe, scale, heads, group, seqlen_q, seqlen_k, shards,
    HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The probes with both products in 8 bits, by the forward kernel's own steps."""
    job, b, h = place(probes.count // ROWS * shards, heads)
    shard, entries = job // (probes.count // ROWS), job % (probes.count // ROWS) * ROWS + tl.arange(0, ROWS)
    head, blocks, tiles = b * heads + h, tl.cdiv(seqlen_k, BLOCK_K), tl.cdiv(seqlen_k, TILE_K)
    rows = tl.maximum(probe_slots(probes, b, h, entries, seqlen_q), 0)
    rounded_q, q_scales = load_queries(queries, head * seqlen_q + rows, HEAD_DIM_PADDED)
    table = head_of(keys, head // group * blocks, BLOCK_K, HEAD_DIM_PADDED, VALUE_DIM_PADDED)
    sums, scale_log2 = no_sums(ROWS, VALUE_DIM_PADDED, recipe), tl.full([ROWS], LOG2E, tl.float32) * scale
    for tile in range(shard * tiles // shards, (shard + 1) * tiles // shards):
        first = tl.cast(tile * TILE_K, tl.int32)
        starts = (first, tl.minimum(first + BLOCK_K, (blocks - 1) * BLOCK_K)) if BLOCK_K < TILE_K else (first,)
        s, columns = (
            tile_scores(rounded_q, table, starts, BLOCK_K) * q_scales[:, None],
            first + tl.arange(0, TILE_K),
        )
        s = apply_mask(s, mask, b, h, rows[:, None], columns[None, :], seqlen_q, seqlen_k, scale)
        sums = add_tile(sums, s, scale_log2, table, starts, recipe)
    records = (head * probes.count + entries) * shards + shard
    for i in tl.static_range(len(sums.accs)):
        dims, out = output_panel(sums, i, channels, head // group, recipe)
        tl.store(parts.outputs + records[:, None] * VALUE_DIM_PADDED + dims[None, :], out * sums.row_sum[:, None])
    tl.store(parts.softmaxes + 3 * records, sums.row_sum)
    tl.store(parts.softmaxes + 3 * records + 1, sums.level)
    tl.store(parts.softmaxes + 3 * records + 2, 0.0)


@triton.jit
def merged(parts, record, shards, HEAD_DIM_PADDED: tl.constexpr):
    """One row's output, its base-2 log-sum-exp, and its mean of the value norms. With no key: zeros and +inf."""
    shard, dims = tl.arange(0, MOST_SHARDS), tl.arange(0, HEAD_DIM_PADDED)
    records, inside = record * shards + shard, shard < shards
    maxima = tl.load(parts.softmaxes + 3 * records + 1, mask=inside, other=NO_MAXIMUM)
    row_max = tl.max(maxima, 0)
    factors = tl.exp2(maxima - row_max)
    row_sum = tl.sum(tl.load(parts.softmaxes + 3 * records, mask=inside, other=0.0) * factors, 0)
    factors *= tl.where(row_sum == 0, 0, 1 / row_sum)
    rows = tl.load(parts.outputs + records[:, None] * HEAD_DIM_PADDED + dims[None, :], mask=inside[:, None], other=0.0)
    norm = tl.sum(tl.load(parts.softmaxes + 3 * records + 2, mask=inside, other=0.0) * factors, 0)
    return tl.sum(rows * factors[:, None], 0), tl.where(row_sum == 0, float("inf"), row_max + tl.log2(row_sum)), norm


def probes_of(aim: Aim | None, phase: int) -> Probes:
    slots = aim.segments.probes if aim and aim.segments else None
    count = 0 if aim is None else planning.PROBES if slots is None else slots.shape[2]
    return Probes(strided(slots), tl.constexpr(count), tl.constexpr(phase))


def new_block_sums(problem: Problem, probes: Probes) -> BlockSums:
    q, block, width = problem.q, problem.block_size[1], problem.head_sizes[3]
    shape = (q.shape[:2].numel() * probes.count.value, cdiv(problem.k.shape[2], min(block, planning.RECORD)))
    values = q.new_empty(*shape, width // planning.fold(block, width), dtype=scratch_dtype(q))
    return BlockSums(values, q.new_empty(*shape, 2, dtype=torch.float32))


def launch_settings(problem: Problem, keys: int | None) -> dict[str, int]:
    """`keys` is the tile's width, where the blocks decide it. A GeForce's memory sets the stages, or AMD's."""
    width = max(problem.head_sizes)
    rows = 32 if width > 128 else 64
    size = width * (keys := keys or rows)
    stages = 3 if size <= (64 if problem.mask.depends_on_query else 128) * 64 else 2 if size <= 128 * 64 else 1
    return {"ROWS": rows, "KEYS": keys, "num_stages": max(1, stages - (card.current() is card.AMD))}


def attend_rows(
    problem: Problem,
    summarised: Summarised,
    probes: Probes,
    exact_rows: Tensor | None = None,
    block_sums: BlockSums | None = None,
    rounded: bool = False,
) -> Parts:
    """`rounded` multiplies in the problem's own precision, to see what that costs."""
    (batch, heads, seqlen_q, _), seqlen_k, sizes, block = (
        problem.q.shape,
        problem.k.shape[2],
        problem.head_sizes,
        problem.block_size[1],
    )
    capacity, shards = 0 if exact_rows is None else exact_rows.shape[2], planning.row_shards(seqlen_k)
    count = probes.count.value + capacity
    parts = Parts(*(problem.q.new_empty(batch * heads * count, shards, x, dtype=torch.float32) for x in (sizes[3], 3)))
    if rounded and problem.precision.values:
        queries, keys, _, channels = round_operands(problem)
        rows = 32 if max(sizes) > 128 else 64
        sparse_attn_rounded_rows[batch * heads * count // rows * shards](
            queries, keys, channels, mask_arguments(problem.mask), probes, parts, recipe_of(problem.precision.values),
            problem.scale, heads, problem.group, seqlen_q, seqlen_k, shards, *sizes[2:], block, rows,
            num_warps=rows // 16, num_stages=2,
        )  # fmt: skip
        return parts
    k, int8 = ((prepared := prepare(problem)).k, prepared.int8) if rounded else (problem.k, None)
    settings = launch_settings(problem, min(block, planning.RECORD) if block_sums or rounded else None)
    sparse_attn_exact_rows[batch * heads * cdiv(count, settings["ROWS"]) * shards](
        *map(strided, (problem.q, problem.q_order, k, problem.v)), int8, mask_arguments(problem.mask), probes,
        exact_rows, summarised.clusters.value_means, summarised.value_norms, parts, block_sums, problem.scale,
        problem.product_cap, heads, problem.group, seqlen_q, seqlen_k, capacity, shards, *sizes, block,
        FOLD=planning.fold(block, sizes[3]), **settings,
    )  # fmt: skip
    return parts
