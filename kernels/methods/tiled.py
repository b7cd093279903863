"""The selections that work on tiles of a grid: VSA's and Veda's. Tokens outside every grid stay dense."""

import dataclasses

import torch
from torch import Tensor

from sparse_compile.kernels.methods.request import Plan, Request
from sparse_compile.kernels.methods.tiling import tile_count, tile_order
from sparse_compile.kernels.methods.top_k import best, grouped_product
from sparse_compile.kernels.pattern import SKIP, block_means, per_block, to_slots, token_flags
from sparse_compile.kernels.settings import share_of


def plan(request: Request, scores: Tensor | None = None) -> Plan:
    """`scores` (batch, heads, tiles, tiles) replaces the method's own."""
    settings, tokens, size = request.settings, request.q.shape[2], request.settings.block_size[0]
    order = tile_order(settings.spans, tokens, request.q.device)
    slots, tiles = order.shape[2], sum(map(tile_count, settings.spans))
    blocks = order.new_empty(*request.q.shape[:2], slots // size, slots // size, dtype=torch.uint8)
    problem = request.reordered(blocks, order, order, has_gaps=slots > tokens)
    states = request.states(problem.mask, slots, slots)

    kept = torch.ones_like(blocks, dtype=torch.bool)
    if scores is None:
        tiled = dataclasses.replace(request, q=to_slots(request.q, order), k=problem.k, mask=problem.mask)
        scores = _scores(tiled, order >= 0 if slots > tokens else None)[:, :, :tiles, :tiles]
    select = _select_vsa if settings.preset == "vsa" else _select_veda
    kept[:, :, :tiles, :tiles] = select(request, scores.float(), states[..., :tiles] != SKIP)
    if settings.protect:
        protected = per_block(to_slots(token_flags(settings.protect, tokens, order.device), order), size, 2, torch.any)
        kept |= protected[..., None] | protected[:, :, None]
    torch.mul(kept, states, out=problem.blocks)
    return Plan(problem, order)


def _scores(tiled: Request, real_queries: Tensor | None) -> Tensor:
    size, real_keys = tiled.settings.block_size[0], tiled.mask.real_keys(tiled.k.shape[1])
    key_means = block_means(tiled.k, size, real_keys)
    scores = tiled.scale * grouped_product(block_means(tiled.q, size, real_queries), key_means)
    if tiled.settings.preset == "vsa":
        return scores
    # Veda without a trained predictor: the log of a tile's mass, to second order.
    key_powers = block_means(tiled.k.float().square(), size, real_keys)
    powers = block_means(tiled.q.float().square(), size, real_queries)
    scores += tiled.scale**2 / 2 * grouped_product(powers, key_powers - key_means.square())
    if real_keys is not None:
        log_counts = per_block(real_keys, size, 2, torch.sum).log().expand(*key_means.shape[:2], -1)
        scores += log_counts.repeat_interleave(scores.shape[1] // key_means.shape[1], 1)[:, :, None]
    return scores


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
