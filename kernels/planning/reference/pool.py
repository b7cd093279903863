"""Gathers tokens into their order and pools them."""

import math

import torch
from torch import Tensor

from ...primitives.reference import zero_if_not_finite
from ...spec.pattern import block_means, for_heads, per_block, summary_tokens, to_slots
from ...spec.planning import LARGEST_BOOST, SMALLEST_SPREAD, SUB_BLOCK, Ends, Pooled, Statistics


def pool_queries(
    q: Tensor, statistics: Statistics, order: Tensor | None, real: Tensor | None, ends: Ends
) -> tuple[Tensor, Tensor]:
    """A row is odd when it is far from its sub-block's mean, or that mean very far from the head's, as keys see it."""
    heads, length = q.shape[1:3]
    real = (q.new_ones((), dtype=torch.bool) if real is None else for_heads(real, heads)).expand(q.shape[:3])
    place = real.cumsum(2)
    is_end = (place <= ends.first) | (place > place[..., -1:] - ends.last)
    if order is not None:
        q, real, is_end = (to_slots(x, order) for x in (q, real, is_end))

    means, weights = block_means(q, SUB_BLOCK), for_heads(statistics.keys, heads)[:, :, -1, :, None]
    centre, variance = statistics.queries[:, :, -2:].split(1, 2)
    near = means.repeat_interleave(SUB_BLOCK, 2)[:, :, :length].sub_(q).square_() @ weights
    far = (((means - centre).square() - 2 * variance) @ weights).repeat_interleave(SUB_BLOCK, 2)[:, :, :length]
    oddness = zero_if_not_finite(near.maximum(far)[..., 0])
    return zero_if_not_finite(means), oddness.masked_fill_(is_end, torch.inf).where(real, -1)


def pool_keys(
    k: Tensor, v: Tensor, statistics: Statistics, order: Tensor | None, real: Tensor | None, scale: float, block: int
) -> Pooled:
    """`real` marks the keys that are not padding, in their original order."""
    batch, heads, length, _ = k.shape
    first = (torch.arange(length, device=k.device) if order is None else order).expand(batch, heads, -1) == 0
    real = (first.new_ones(()) if real is None else real).expand(batch, heads, length)
    if order is not None:
        k, v, real = (to_slots(x, order) for x in (k, v, real))

    power = (statistics.queries[:, :, -2].square() + statistics.queries[:, :, -1]).unflatten(1, (heads, -1)).mean(2)
    means = block_means(k, SUB_BLOCK, real)
    variance = (block_means(k.float().square(), SUB_BLOCK, real) - means.square()).abs()
    spreads = scale * (variance * power[:, :, None]).sum(3).sqrt()
    sound = spreads.isfinite() & block_means(v, SUB_BLOCK, real).sum(3).isfinite()
    pinned = per_block(per_block(first, SUB_BLOCK, 2, torch.any) | ~sound, block // SUB_BLOCK, 2, torch.any)
    means, spreads = means.where(sound[..., None], 0), spreads.where(sound, 0)
    counts = per_block(real, SUB_BLOCK, 2, torch.sum).float()
    log_masses = counts.log2() + spreads.clamp(max=LARGEST_BOOST) / math.log(2)
    log_stakes = log_masses + (spreads + SMALLEST_SPREAD).log2()
    return Pooled(k, v, summarise(k, v, summary_tokens(block)), means, log_masses, log_stakes, pinned)


def summarise(k: Tensor, v: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A summary key never stands for a block with padding or a NaN in it, so those may hold anything finite."""
    length = k.shape[2] // size * size
    summary_k, summary_v = (zero_if_not_finite(block_means(x[:, :, :length], size)) for x in (k, v))
    return summary_k.to(k.dtype).contiguous(), summary_v.to(v.dtype).contiguous()
