"""Measures, on a few exactly computed rows, the error that each density would leave."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.pattern import SUMMARY_TOKENS
from ...spec.planning import CAUTION, LEAST_WEIGHT, LEVELS, LOWEST_DENSITY, PROBES, Ranking
from ...spec.problem import Problem
from .order import scatter
from .rank import dropped


def probe_rows(queries: int, device: torch.device) -> Tensor:
    """One from each equal stretch, at a varying place: even spacing could miss every block's first rows."""
    probes = torch.arange(PROBES, device=device)
    return (probes * 65536 + scatter(probes + 1)) * queries // (PROBES * 65536)


def choose_share(problem: Problem, ranking: Ranking, target: float) -> tuple[Tensor, Tensor]:
    """Each head's lowest share of blocks from which on the error is within `target`.

    Returns that share and its error, both (batch, heads).
    """
    batch, heads, n_q, _ = problem.q.shape
    rows = probe_rows(n_q, problem.q.device)
    shares = torch.logspace(math.log2(LOWEST_DENSITY), 0, LEVELS, base=2, dtype=torch.float32, device=rows.device)
    block_rows = rows // problem.block_size[0]
    shares = shares.expand(batch, heads, LEVELS)
    squares = shares.new_empty(batch, heads, PROBES, LEVELS)
    for b in range(batch):
        for h in range(heads):
            head = (slice(b, b + 1), slice(h, h + 1))
            drop = dropped(ranking.ranks[head][:, :, block_rows], block_rows, ranking.histogram[head], shares[head])
            squares[b, h] = _squared_errors(problem, b, h, rows, drop[0, 0].float())
    errors = squares.sum(2).sqrt()
    bounds = (squares.sum(2) + CAUTION * (squares - squares.mean(2, keepdim=True)).norm(dim=2)).sqrt()
    misses = torch.arange(1, LEVELS + 1, device=shares.device).where(~(bounds <= target), 0)
    level = misses.amax(2, keepdim=True).clamp(max=LEVELS - 1)
    return shares.gather(2, level)[..., 0], errors.gather(2, level)[..., 0]


def _squared_errors(problem: Problem, b: int, h: int, rows: Tensor, drop: Tensor) -> Tensor:
    """A summary key weighs each of its values by the exponential of their mean logit; the rest is what is lost."""
    key_head, block, n_k = h // problem.group, problem.block_size[1], problem.k.shape[2]
    order = problem.q_order
    tokens = rows if order is None else order[b, key_head, rows]
    logits = problem.q[b, h, tokens].float() * problem.scale @ problem.k[b, key_head].float().T
    columns = torch.arange(n_k, device=rows.device)
    logits = problem.mask.restrict(logits, rows.new_full((), b), rows.new_full((), h), rows[:, None], columns)
    logits = F.pad(logits.float(), (0, -n_k % block), value=-torch.inf).unflatten(1, (-1, SUMMARY_TOKENS))
    logits -= logits.logsumexp((1, 2), keepdim=True).clamp(min=-1e30)
    weights = logits.exp()
    gaps = (weights - logits.mean(2, keepdim=True).exp()).view(PROBES, -1, block)
    values = F.pad(problem.v[b, key_head].float(), (0, 0, 0, -n_k % block))

    exact = weights.flatten(1) @ values
    loss = drop @ torch.einsum("rbk,bkd->rbd", gaps, values.unflatten(0, (-1, block)))
    lost_weight = drop @ gaps.sum(2, keepdim=True)
    error = (exact[:, None] * lost_weight - loss) / (1 - lost_weight).clamp(min=LEAST_WEIGHT)
    error = torch.where(lost_weight > 1 - LEAST_WEIGHT, exact[:, None], error)
    return error.square().sum(2) / (exact.square().sum() + 1e-30)
