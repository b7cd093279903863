"""Measures, on a few exactly computed rows, the error that each density would leave, and takes the lowest good one."""

import math

import torch
import triton
import triton.language as tl

from ...primitives.clusters import cluster_of, first_summary, load_table
from ...primitives.launch import Kernel
from ...primitives.tiles import LOG2E, address, capped, place, strided, tokens_in
from ...spec import planning
from ...spec.planning import Aim, Budget, Choice, Priorities, Ranking, Summarised
from ...spec.problem import Problem
from .errors import counted_probes, new_probed, store_exact, variations
from .exact import attend_rows, folded, merged, new_block_sums, probe_slots, probes_of
from .priorities import ODD_PRIORITY, PRIORITIES, SPAN, budgets, count_priorities
from .rank import RANKS, fine_ranks, thresholds

LEVELS = tl.constexpr(planning.LEVELS)
LEVEL_STEP = tl.constexpr(math.log2(planning.LOWEST_DENSITY) / (planning.LEVELS - 1))
CAUTION, NEARLY_ALL = tl.constexpr(planning.CAUTION), tl.constexpr(planning.NEARLY_ALL)
LEAST_WEIGHT, NOISE = tl.constexpr(planning.LEAST_WEIGHT), tl.constexpr(planning.NOISE)
SURE_SHARE, ROUNDING_SHARE = tl.constexpr(planning.SURE_SHARE), tl.constexpr(planning.ROUNDING_SHARE)
FEWEST_PROBES, RECORD = tl.constexpr(planning.FEWEST_PROBES), tl.constexpr(planning.RECORD)


@triton.jit
def _share(level):
    return tl.exp2((LEVELS - 1 - level) * LEVEL_STEP)


@triton.jit
def _dropped(ranks, log_weights, limits, row, columns, count):
    """Bool (levels, columns), and the columns' log weights."""
    rank = tl.load(ranks + columns, mask=columns < count, other=0)
    log_weight = tl.load(log_weights + columns, mask=columns < count, other=-float("inf")).to(tl.float32)
    fine = tl.where((rank > 0) & (log_weight > -float("inf")), fine_ranks(rank, row, columns), float("inf"))
    return fine[None, :] < limits[:, None], log_weight


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k", "shards"])
def sparse_attn_probe(
    q, q_order, ranking, probes, parts, rounded_parts, block_sums, summaries, value_means, probed, roundings, scale,
    cap, heads, group, seqlen_q, seqlen_k, shards, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    FOLD: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One probe, at every level: what its dropped blocks would have added, against what their summaries add."""
    TYPE: tl.constexpr = block_sums.outputs.dtype.element_ty
    RUNS: tl.constexpr = max(1, BLOCK_K // RECORD)  # in a block
    probe, b, h = place(probes.count, heads)
    record, head, levels = tl.program_id(0).to(tl.int64), b * heads + h, tl.arange(0, LEVELS)
    dims, value_dims, channels = (
        tl.arange(0, HEAD_DIM_PADDED),
        tl.arange(0, VALUE_DIM_PADDED),
        tl.arange(0, VALUE_DIM_PADDED // FOLD),
    )
    exact, log_sum, norm = merged(parts, record, shards, VALUE_DIM_PADDED)
    mean = tl.load(value_means + head // group * VALUE_DIM + value_dims, mask=value_dims < VALUE_DIM, other=0.0)
    centred, spread = store_exact(probed, record, exact, mean, norm, log_sum)
    if rounded_parts is not None:
        gap = merged(rounded_parts, record, shards, VALUE_DIM_PADDED)[0] - exact
        tl.store(roundings + record, tl.sum(gap * gap, 0))

    slot, blocks = probe_slots(probes, b, h, probe, seqlen_q), tl.cdiv(seqlen_k, BLOCK_K)
    row, first = slot // BLOCK_Q, first_summary(head, cluster_of(slot, seqlen_q), seqlen_q, blocks)
    ranks, log_weights = (
        ranking.ranks + (head * tl.cdiv(seqlen_q, BLOCK_Q) + row) * blocks,
        summaries.log_weights + first,
    )
    limits, runs = thresholds(ranking.histogram + head * RANKS, _share(levels)), tl.cdiv(seqlen_k, BLOCK_K // RUNS)
    lost, lost_weights = tl.zeros([LEVELS, VALUE_DIM_PADDED // FOLD], tl.float32), tl.zeros([LEVELS, CHUNK], tl.float32)
    for start in range(0, runs, CHUNK):
        run = start + tl.arange(0, CHUNK)
        sums = record * runs + tl.minimum(run, runs - 1)
        dropped = _dropped(ranks, log_weights, limits, row, run // RUNS, blocks)[0]
        factors = tl.where(dropped, tl.exp2(tl.load(block_sums.weights + 2 * sums + 1) - log_sum)[None, :], 0).to(TYPE)
        lost = tl.dot(
            factors, tl.load(block_sums.outputs + sums[:, None] * channels.shape[0] + channels[None, :]), lost
        )
        lost_weights += factors * tl.load(block_sums.weights + 2 * sums)[None, :]

    token = tokens_in(q_order, b, h // group, slot, seqlen_q)
    query = tl.load(address(q, b, h, token) + dims * q.dim, mask=dims < HEAD_DIM, other=0.0)
    queries = tl.broadcast_to(query[None, :], LEVELS, HEAD_DIM_PADDED)
    added, added_weights = tl.zeros([LEVELS, VALUE_DIM_PADDED], tl.float32), tl.zeros([LEVELS, CHUNK], tl.float32)
    for start in range(0, blocks, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        dropped, log_weight = _dropped(ranks, log_weights, limits, row, columns, blocks)
        s = capped(tl.dot(queries, load_table(summaries.k, first + columns, dims, HEAD_DIM).T), cap) * (scale * LOG2E)
        p = tl.where(dropped, tl.exp2(s + (log_weight - log_sum)[None, :]), 0).to(TYPE)
        added = tl.dot(p, load_table(summaries.v, first + columns, value_dims, VALUE_DIM).to(TYPE), added)
        added_weights += p
    tilt = -mean
    if summaries.slope is not None:
        for start in tl.range(0, HEAD_DIM, 32, num_stages=1):
            part = start + tl.arange(0, 32)
            left = tl.load(address(q, b, h, token) + part * q.dim, mask=part < HEAD_DIM, other=0.0).to(tl.float32)
            right = load_table(
                summaries.slope, head // group * HEAD_DIM + tl.minimum(part, HEAD_DIM - 1), value_dims, VALUE_DIM
            )
            tilt += tl.sum(left[:, None] * right, 0)

    added_weight = tl.sum(added_weights, 1)
    gained = added_weight - tl.sum(lost_weights, 1)
    change = added + added_weight[:, None] * tilt[None, :] - gained[:, None] * centred[None, :]
    change, weight = folded(change, levels * 0 + probe, FOLD) - lost, tl.maximum(1 + gained, LEAST_WEIGHT)
    error = (tl.sum(change * change, 1) - NOISE * NOISE * tl.sum(exact * exact, 0)) / (weight * weight)
    error += tl.where(1 + gained < LEAST_WEIGHT, spread, 0)
    tl.store(probed.errors + record * LEVELS + levels, error)
    tl.store(probed.lse_errors + record * LEVELS + levels, tl.log(weight) * tl.log(weight))


@triton.jit
def _bound(errors, variation):
    """The squared relative error of each column, with CAUTION standard errors of that ratio."""
    total = tl.sum(variation, 0) + 1e-30
    ratio = tl.sum(errors, 0) / total
    residuals = (errors - variation[:, None] * ratio[None, :]) / total
    return ratio + CAUTION * tl.sqrt(tl.sum(residuals * residuals, 0))


@triton.jit
def _lowest_share(bounds, limit):
    """From which on the bound is within `limit`. Between two levels it is taken to be linear, which errs high."""
    levels = tl.arange(0, LEVELS)
    level = tl.minimum(tl.max(tl.where(bounds <= limit, 0, levels + 1), 0), LEVELS - 1)
    over, under = tl.sum(tl.where(levels == level - 1, bounds, 0), 0), tl.sum(tl.where(levels == level, bounds, 0), 0)
    spare = (limit - under) / (over - under)
    spare = tl.where((level > 0) & (spare > 0) & (spare < 1), spare, 0)
    share = _share(level) - spare * (_share(level) - _share(level - 1))
    return tl.where(share < NEARLY_ALL, share, 1.0)


@Kernel
@triton.jit(do_not_specialize=["heads", "segments", "seqlen_q", "fixed", "base", "capacity"])
def sparse_attn_choose(
    probed, roundings, probes, of_probes, priorities, target, shares, native, heads, segments, seqlen_q, fixed, base,
    capacity, HEAD_DIM_PADDED: tl.constexpr, READS_LSE: tl.constexpr,
):  # fmt: skip
    segment, b, h = place(segments, heads)
    head, spans, i = b * heads + h, tl.cdiv(seqlen_q, SPAN), tl.arange(0, probes.count)
    records, level = head * probes.count + i, tl.arange(0, PRIORITIES)
    counted = counted_probes(probed, of_probes, b, h, records, segment)
    counts = count_priorities(priorities.counts + head * spans * PRIORITIES, spans, 0)[0]
    fits = tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts <= SURE_SHARE * budgets(fixed, base, capacity)
    sure = tl.min(tl.where(fits & (level >= ODD_PRIORITY), level, PRIORITIES - 1), 0)
    counted &= tl.load(priorities.levels + head * spans * SPAN + probe_slots(probes, b, h, i, seqlen_q)) < sure
    variation, count = variations(probed, records, counted, HEAD_DIM_PADDED)

    table, limit = records[:, None] * LEVELS + tl.arange(0, LEVELS)[None, :], tl.load(target) * tl.load(target)
    errors = tl.load(probed.errors + table, counted[:, None], 0.0)
    errors = tl.where(errors < 0, 0, errors)
    if READS_LSE:
        errors += tl.load(probed.lse_errors + table, counted[:, None], 0.0) * (tl.sum(variation, 0) + 1e-30) / count
    if roundings is not None:
        rounding = tl.load(roundings + records, counted, 0.0)[:, None]
        is_native = ~(tl.sum(_bound(rounding, variation), 0) <= ROUNDING_SHARE * ROUNDING_SHARE * limit)
        errors += tl.where(is_native, 0, rounding)
        tl.store(native + tl.program_id(0), is_native)
    tl.store(
        shares + tl.program_id(0), tl.where(count < FEWEST_PROBES, 1.0, _lowest_share(_bound(errors, variation), limit))
    )


def choose(
    problem: Problem, summarised: Summarised, ranking: Ranking, odd: Priorities, aim: Aim, budget: Budget
) -> Choice:
    (batch, heads, seqlen_q, _), sizes, q = problem.q.shape, problem.head_sizes, problem.q
    probes = probes_of(aim, planning.CHOOSING)
    block_sums, probed = new_block_sums(problem, probes), new_probed(q, probes, planning.LEVELS, sizes[3])
    parts = attend_rows(problem, summarised, probes, block_sums=block_sums)
    shares = q.new_empty(batch, heads, aim.segment_count, dtype=torch.float32)
    rounded_parts = roundings = native = None
    if problem.precision.quantizes:
        rounded_parts = attend_rows(problem, summarised, probes, rounded=True)
        roundings, native = torch.empty_like(probed.spreads), torch.empty_like(shares, dtype=torch.bool)
    sparse_attn_probe[len(parts.outputs)](
        strided(q), strided(problem.q_order), ranking, probes, parts, rounded_parts, block_sums,
        summarised.summaries, summarised.clusters.value_means, probed, roundings, problem.scale, problem.product_cap,
        heads, problem.group, seqlen_q, problem.k.shape[2], parts.outputs.shape[1], *sizes, *problem.block_size,
        planning.fold(problem.block_size[1], sizes[3]), CHUNK=32 if max(sizes) > 128 else 64, num_warps=2, num_stages=2,
    )  # fmt: skip
    sparse_attn_choose[shares.numel()](
        probed, roundings, probes, strided(aim.segments.of_probes) if aim.segments else None, odd,
        aim.target, shares, native, heads, aim.segment_count, seqlen_q, *budget, sizes[3], aim.reads_lse, num_warps=8,
    )  # fmt: skip
    return Choice(shares, None if native is None else native.any(2))
