"""Ranks blocks by the attention that they are expected to hold, and keeps the best share of each head's."""

import math

import torch
from torch import Tensor

from ...primitives.reference import scatter
from ...spec import planning
from ...spec.modifiers import capped
from ...spec.pattern import FULL, PARTIAL, SKIP, SUMMARY, cdiv, for_heads, pack, per_block
from ...spec.planning import RANKS, Pins, Pooled, Ranking
from ...spec.problem import Problem
from .summarise import of_rows

ROWS_AT_ONCE = 32  # query blocks; it bounds the workspace


def rank_blocks(problem: Problem, query_means: Tensor, keys: Pooled, states: Tensor, pins: Pins, sub: int) -> Ranking:
    """A block's score is its estimated attention mass, weighted by how badly summary keys would stand for it."""
    batch, heads, q_subs, _ = query_means.shape
    per_q, per_k = (size // sub for size in problem.block_size)
    states = states.expand(batch, heads, cdiv(q_subs, per_q), -1)
    means, pinned_keys = (
        for_heads(keys.means, heads),
        for_heads(keys.pinned if pins.keys is None else keys.pinned | pins.keys, heads),
    )
    bias = for_heads(keys.log_masses, heads) * math.log(2)
    weights = for_heads(keys.log_stakes - keys.log_masses, heads).exp2()
    ranks = torch.empty_like(states, memory_format=torch.contiguous_format)
    histogram = states.new_zeros(batch, heads, RANKS, dtype=torch.int64)
    columns = torch.arange(states.shape[3], device=states.device)
    for first in range(0, states.shape[2], ROWS_AT_ONCE):
        rows = slice(first, first + ROWS_AT_ONCE)
        state = states[:, :, rows]
        logits = query_means[:, :, rows.start * per_q : rows.stop * per_q] @ means.mT * problem.scale
        logits = capped(logits, problem.softcap) + bias[:, :, None]
        hidden = (state == SKIP).repeat_interleave(per_q, 2).repeat_interleave(per_k, 3)
        mass = logits.masked_fill_(hidden[:, :, : logits.shape[2], : logits.shape[3]], -torch.inf).softmax(3)
        score = mass.mul_(weights[:, :, None]).nan_to_num_(0)
        square = per_block(per_block(score, per_k, 3, torch.sum).square(), per_q, 2, torch.sum)  # rows add as L2
        rank = ((square.view(torch.int32) >> planning.RANK_SHIFT) - planning.RANK_OFFSET).clamp(1, RANKS - 2).long()

        pin = (state == PARTIAL) | pinned_keys[:, :, None]
        if pins.queries is not None:
            pin |= for_heads(pins.queries, heads)[:, :, rows, None]
        row = torch.arange(first, first + state.shape[2], device=states.device)[:, None]
        if pins.band:
            behind = row * per_q // max(per_q, per_k) + pins.lag - columns * per_k // max(per_q, per_k)
            pin |= (behind >= 0) & (behind < pins.band)
        ranks[:, :, rows] = rank.masked_fill_(pin, RANKS - 1).masked_fill_(state == SKIP, 0)
        counted = (rank > 0) & ((row + columns) % planning.counted_every(ranks) == 0)
        histogram.scatter_add_(2, rank.flatten(2), counted.long().flatten(2))
    return Ranking(ranks, histogram.int())


def dropped(ranks: Tensor, rows: Tensor, histogram: Tensor, shares: Tensor) -> Tensor:
    """Bool (batch, heads, rows, shares, key blocks): the visible blocks outside each share of the head's best.

    `shares` is (batch or 1, heads or 1, rows or 1, shares).
    """
    counts = histogram[:, :, None, None].float()
    at_least = counts.flip(4).cumsum(4).flip(4)
    surplus = at_least - shares[..., None] * at_least[..., :1]
    thresholds = (surplus / (counts + 1e-6)).clamp(0, 1).sum(4).clamp(max=RANKS - 1)
    columns = torch.arange(ranks.shape[3], device=ranks.device)
    fine_ranks = ranks + (scatter(rows[:, None] * planning.ROW_STEP + columns) // 64).float() / 1024
    return (ranks > 0)[:, :, :, None] & (fine_ranks[:, :, :, None] < thresholds[..., None])


def keep_best(problem: Problem, states: Tensor, ranking: Ranking, shares: Tensor) -> tuple[Tensor, Tensor]:
    ranks, parts = ranking.ranks, []
    for rows in torch.arange(ranks.shape[2], device=ranks.device).split(ROWS_AT_ONCE * 8):
        own = shares.expand(ranks.shape[:3])[:, :, rows, None]
        parts.append(pack(dropped(ranks[:, :, rows], rows, ranking.histogram, own)[:, :, :, 0]))
    return keep_same(problem, states, bits := torch.cat(parts, 2)), bits


def keep_same(problem: Problem, states: Tensor, bits: Tensor) -> Tensor:
    assert problem.summaries is not None
    columns = states.shape[3]
    drop = ((bits[..., None] >> torch.arange(8, dtype=torch.uint8, device=bits.device)) & 1).flatten(3)[..., :columns]
    is_sound = of_rows(problem, problem.summaries.log_weights > -torch.inf)[..., :columns]
    return states.masked_fill(drop.bool() & is_sound & (states == FULL), SUMMARY).contiguous()
