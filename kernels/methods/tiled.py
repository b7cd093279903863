"""The selections that work on tiles of a grid: VSA's and Veda's. Tokens outside every grid stay dense."""

from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels.methods.request import Moments, Plan, Request
from sparse_compile.kernels.methods.tiling import tile_count, tile_order
from sparse_compile.kernels.methods.top_k import best, grouped_product
from sparse_compile.kernels.pattern import SKIP, per_block, to_slots, token_flags
from sparse_compile.kernels.settings import share_of


def plan(request: Request, steps: Any) -> Plan:
    settings, tokens, size = request.settings, request.q.shape[2], request.settings.block_size[0]
    order, is_veda = tile_order(settings.spans, tokens, request.q.device), settings.preset == "veda"
    slots, tiles = order.shape[2], sum(map(tile_count, settings.spans))
    real = request.mask.real_keys(request.k.shape[1])
    keys = steps.means.block_moments(request.k, size, order, real, squares=is_veda, copy=True)
    values = steps.means.block_moments(request.v, size, order, copy=True)
    blocks = order.new_empty(*request.q.shape[:2], slots // size, slots // size, dtype=torch.uint8)
    problem = request.reordered(blocks, order, order, slots > tokens, keys.ordered, values.ordered)
    states = request.states(problem.mask, slots, slots)

    scores = request.scores
    if scores is None:
        queries = steps.means.block_moments(request.q, size, order, squares=is_veda)
        scores = request.scale * grouped_product(queries.means, keys.means)
        if is_veda:
            scores += _mass_beyond_the_means(request, queries, keys, problem.mask.real_keys(request.q.shape[1]))
    kept, select = torch.ones_like(blocks, dtype=torch.bool), _select_veda if is_veda else _select_vsa
    kept[:, :, :tiles, :tiles] = select(request, scores[:, :, :tiles, :tiles].float(), states[..., :tiles] != SKIP)
    if settings.protect:
        protected = per_block(to_slots(token_flags(settings.protect, tokens, order.device), order), size, 2, torch.any)
        kept |= protected[..., None] | protected[:, :, None]
    torch.mul(kept, states, out=problem.blocks)
    return Plan(problem, order)


def _mass_beyond_the_means(request: Request, queries: Moments, keys: Moments, real: Tensor | None) -> Tensor:
    """Veda without a trained predictor scores a tile by the log of its mass, to second order."""
    spread = request.scale**2 / 2 * grouped_product(queries.powers, keys.powers - keys.means.square())
    if real is None:
        return spread
    return spread + per_block(real, request.settings.block_size[1], 2, torch.sum).float().log()[:, :, None]


def _select_vsa(request: Request, scores: Tensor, visible: Tensor) -> Tensor:
    keep = request.settings.keep or 1
    budget = share_of(visible.sum(3, keepdim=True), keep, round_up=True)
    return best(scores, visible, budget, share_of(scores.shape[3], keep, round_up=True))


def _select_veda(request: Request, scores: Tensor, visible: Tensor) -> Tensor:
    """Reference and target columns have their own budgets, whose fractions add up over the rows."""
    settings, tiles = request.settings, scores.shape[3]
    keep, first_target = settings.keep or 1, tiles - tile_count(settings.spans[-1])
    row = torch.arange(tiles, device=scores.device)[:, None]
    diagonal = row == row.T
    scores = scores.masked_fill(diagonal, torch.inf)
    kept = []
    for part, share in ((slice(first_target), settings.ref_keep or keep), (slice(first_target, None), keep)):
        count = visible[..., part].sum(3, keepdim=True)
        budget = share_of((row + 1) * count, share) - share_of(row * count, share)
        width = share_of(scores[..., part].shape[3], share, round_up=True)
        kept.append(best(scores[..., part], visible[..., part], budget, width))
    return torch.cat(kept, 3) | diagonal
