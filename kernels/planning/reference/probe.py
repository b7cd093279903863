"""Measures, on a few exactly computed rows, the error that each density would leave, and takes the lowest good one."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec import planning
from ...spec.modifiers import capped
from ...spec.planning import LEAST_WEIGHT, LEVELS, Aim, Budget, Choice, Priorities, Ranking, Summarised
from ...spec.problem import Problem
from ...spec.summaries import by_cluster, clusters_of
from .errors import counted_probes, value_spreads, variations
from .exact import Rows, attend_rows, probe_slots
from .priorities import tally
from .rank import dropped


def choose(
    problem: Problem, summarised: Summarised, ranking: Ranking, odd: Priorities, aim: Aim, budget: Budget
) -> Choice:
    (batch, heads), device, limit = problem.q.shape[:2], problem.q.device, aim.target.square()
    levels = torch.logspace(math.log2(planning.LOWEST_DENSITY), 0, LEVELS, base=2, dtype=torch.float32, device=device)
    shares, native = levels.new_empty(batch, heads, aim.segment_count), levels.new_zeros(batch, heads, dtype=torch.bool)
    at_least, allowed = tally(odd, budget)
    will_be_exact = at_least <= planning.SURE_SHARE * allowed
    will_be_exact[..., : planning.ODD_PRIORITY], will_be_exact[..., -1] = False, True
    for b, h in itertools.product(range(batch), range(heads)):
        slots, head = probe_slots(problem, aim, b, h, planning.CHOOSING), (slice(b, b + 1), slice(h, h + 1))
        rows, blocks = attend_rows(problem, b, h, slots), slots // problem.block_size[0]
        ranks, histogram = ranking.ranks[head][:, :, blocks], ranking.histogram[head]
        drop, spreads = (
            dropped(ranks, blocks, histogram, levels[None, None, None])[0, 0],
            value_spreads(rows, summarised, b, h // problem.group),
        )
        errors, lse_errors = _squared_errors(problem, summarised, b, h, slots, rows, drop, spreads)

        counted = counted_probes(rows, aim, b, h) & ~will_be_exact[b, h, odd.levels[b, h, slots].long()]
        variation, count = variations(rows.out, spreads, counted), counted.sum(1)
        errors = errors.expand(len(counted), -1, -1)
        if aim.reads_lse:
            errors = errors + lse_errors * ((variation.sum(1) + 1e-30) / count.clamp(min=1))[:, None, None]
        if problem.precision.quantizes:
            rounding = (attend_rows(problem, b, h, slots, rounded=True).out - rows.out).square().sum(1, keepdim=True)
            is_native = ~(_bounds(rounding, variation, counted) <= planning.ROUNDING_SHARE**2 * limit)
            errors, native[b, h] = errors + rounding.where(~is_native[..., None], 0), is_native.any()
        found = _lowest_shares(_bounds(errors, variation, counted).float(), limit, levels)
        shares[b, h] = found.where(count >= planning.FEWEST_PROBES, 1)
    return Choice(shares, native if problem.precision.quantizes else None)


def _squared_errors(
    problem: Problem, summarised: Summarised, b: int, h: int, slots: Tensor, rows: Rows, drop: Tensor, spreads: Tensor
) -> tuple[Tensor, Tensor]:
    """(probes, levels), of the output and of the log-sum-exp, if the blocks in `drop` gave way to their summaries."""
    key_head, block, columns, dtype = h // problem.group, problem.block_size[1], drop.shape[2], rows.out.dtype
    mean, cluster = summarised.clusters.value_means[b, key_head], clusters_of(slots, problem.query_slots)
    keys, values, log_weights = (
        by_cluster(x, problem.q.shape[1], problem.query_slots)[b, h, :, :columns].to(dtype)
        for x in summarised.summaries[:3]
    )
    drop = (drop & (log_weights[cluster] > -torch.inf)[:, None]).to(dtype)
    weights = F.pad(rows.weights, (0, -problem.k.shape[2] % block)).unflatten(1, (-1, block))
    centred = F.pad(problem.v[b, key_head].to(dtype) - mean, (0, 0, 0, -problem.k.shape[2] % block))
    change = -drop @ torch.einsum("rbk,bkd->rbd", weights, centred.unflatten(0, (-1, block)))
    gained = -drop @ weights.sum(2, keepdim=True)
    tilts = torch.zeros_like(rows.out) if problem.slope is None else rows.queries @ problem.slope[b, key_head].to(dtype)
    for which in range(len(keys)):
        own = cluster == which
        logits = capped(rows.queries[own] @ keys[which].T * problem.scale, problem.softcap)
        logits += log_weights[which] * math.log(2)
        added = (logits - rows.lse[own, None]).exp()[:, None].where(drop[own] > 0, 0)
        change[own] += added @ (values[which] - mean) + added.sum(2, keepdim=True) * tilts[own, None]
        gained[own] += added.sum(2, keepdim=True)
    weight = (1 + gained[..., 0]).clamp(min=LEAST_WEIGHT)
    errors = (change - gained * (rows.out - mean)[:, None]).square().sum(2)
    errors = (errors - (planning.NOISE * rows.out).square().sum(1, keepdim=True)) / weight.square()
    return (errors + spreads[:, None] * (1 + gained[..., 0] < LEAST_WEIGHT)).clamp(min=0), weight.log().square()


def _bounds(errors: Tensor, variation: Tensor, counted: Tensor) -> Tensor:
    """(segments, levels): the squared relative error, with CAUTION standard errors of that ratio."""
    errors, total = errors.where(counted[..., None], 0), variation.sum(1, keepdim=True) + 1e-30
    ratios = errors.sum(1) / total
    return ratios + planning.CAUTION * ((errors - variation[..., None] * ratios[:, None]) / total[..., None]).norm(
        dim=1
    )


def _lowest_shares(bounds: Tensor, limit: Tensor, levels: Tensor) -> Tensor:
    """From which on the bound is within `limit`. Between two levels it is taken to be linear, which errs high."""
    misses = torch.arange(1, LEVELS + 1, device=levels.device).where(~(bounds <= limit), 0)
    level = misses.amax(1, keepdim=True).clamp(max=LEVELS - 1)
    before = (level - 1).clamp(min=0)
    spare = (limit - bounds.gather(1, level)) / (bounds.gather(1, before) - bounds.gather(1, level))
    shares = levels[level].lerp(levels[before], spare.where((spare > 0) & (spare < 1), 0))[:, 0]
    return shares.where(shares < planning.NEARLY_ALL, 1)
