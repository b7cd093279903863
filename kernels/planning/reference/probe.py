"""Measures, on a few exactly computed rows, the error that each density would leave."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.reference.exact_rows import row_logits
from ...primitives.reference import exp_
from ...spec.planning import CAUTION, LEAST_WEIGHT, LEVELS, LOWEST_DENSITY, PROBES, Ranking
from ...spec.problem import Problem
from .rank import dropped


def choose_share(problem: Problem, ranking: Ranking, probes: Tensor, target: float) -> Tensor:
    """Each head's lowest share of blocks from which on the error is within `target`: (batch, heads)."""
    batch, heads = problem.q.shape[:2]
    shares = torch.logspace(math.log2(LOWEST_DENSITY), 0, LEVELS, base=2, dtype=torch.float32, device=probes.device)
    squares = shares.new_empty(batch, heads, PROBES, LEVELS)
    for b in range(batch):
        for h in range(heads):
            slots, head = probes[b, h].long(), (slice(b, b + 1), slice(h, h + 1))
            rows = slots // problem.block_size[0]
            drop = dropped(ranking.ranks[head][:, :, rows], rows, ranking.histogram[head], shares[None, None])
            squares[b, h] = _squared_errors(problem, b, h, slots, drop[0, 0].float())
    bounds = (squares.sum(2) + CAUTION * (squares - squares.mean(2, keepdim=True)).norm(dim=2)).sqrt()
    misses = torch.arange(1, LEVELS + 1, device=shares.device).where(~(bounds <= target), 0)
    return shares[misses.amax(2).clamp(max=LEVELS - 1)]


def _squared_errors(problem: Problem, b: int, h: int, slots: Tensor, drop: Tensor) -> Tensor:
    """A summary key weighs each of its values by the exponential of their mean logit; the rest is what is lost."""
    key_head, block, n_k = h // problem.group, problem.block_size[1], problem.k.shape[2]
    _, queries, logits = row_logits(problem, b, h, slots)
    logits = F.pad(logits.float(), (0, -n_k % block), value=-torch.inf).unflatten(1, (-1, problem.summary_tokens))
    logits -= logits.amax((1, 2), keepdim=True).clamp(min=-1e30)
    stand_ins, weights = exp_(logits.mean(2, keepdim=True)), exp_(logits)
    total = weights.sum((1, 2), keepdim=True).clamp(min=1)
    values = F.pad(problem.v[b, key_head].float(), (0, 0, 0, -n_k % block))

    exact = weights.flatten(1) @ values / total[:, 0]
    gaps, drop = weights.sub_(stand_ins).view(PROBES, -1, block), drop / total
    loss = drop @ torch.einsum("rbk,bkd->rbd", gaps, values.unflatten(0, (-1, block)))
    if problem.slope is not None:
        loss -= (drop @ stand_ins * block) * (queries.float() @ problem.slope[b, key_head].float())[:, None]
    lost_weight = drop @ gaps.sum(2, keepdim=True)
    error = (exact[:, None] * lost_weight - loss) / (1 - lost_weight).clamp(min=LEAST_WEIGHT)
    error = torch.where(lost_weight > 1 - LEAST_WEIGHT, exact[:, None], error)
    return error.square().sum(2) / (exact.square().sum() + 1e-30)
