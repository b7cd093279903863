"""Gathers tokens into their order and pools them."""

import math

import torch
from torch import Tensor

from ...spec.pattern import SUMMARY_TOKENS, block_means, per_block, to_slots
from ...spec.planning import LARGEST_BOOST, SMALLEST_SPREAD, SUB_BLOCK, Pooled
from .order import sample, zero_if_not_finite


def pool_queries(q: Tensor, order: Tensor | None, group: int) -> Tensor:
    """The mean of each sub-block of queries."""
    return zero_if_not_finite(block_means(q if order is None else to_slots(q, order), SUB_BLOCK))


def pool_keys(
    q: Tensor, k: Tensor, v: Tensor, order: Tensor | None, real: Tensor | None, scale: float, block: int
) -> Pooled:
    """`real` marks the keys that are not padding, in their original order."""
    batch, heads, length, _ = k.shape
    first = (torch.arange(length, device=k.device) if order is None else order).expand(batch, heads, -1) == 0
    real = (first.new_ones(()) if real is None else real).expand(batch, heads, length)
    if order is not None:
        k, v, real = (to_slots(x, order) for x in (k, v, real))

    query_mean, queries = sample(q)
    power = (query_mean + queries).square().unflatten(1, (heads, -1)).mean((2, 3))
    means = block_means(k, SUB_BLOCK, real)
    variance = (block_means(k.float().square(), SUB_BLOCK, real) - means.square()).abs()
    spreads = scale * (variance * power[:, :, None]).sum(3).sqrt()
    sound = spreads.isfinite() & block_means(v, SUB_BLOCK, real).sum(3).isfinite()
    pinned = per_block(per_block(first, SUB_BLOCK, 2, torch.any) | ~sound, block // SUB_BLOCK, 2, torch.any)
    means, spreads = means.where(sound[..., None], 0), spreads.where(sound, 0)
    counts = per_block(real, SUB_BLOCK, 2, torch.sum).float()
    log_masses = counts.log2() + spreads.clamp(max=LARGEST_BOOST) / math.log(2)
    return Pooled(k, v, summarise(k, v), means, log_masses, log_masses + (spreads + SMALLEST_SPREAD).log2(), pinned)


def summarise(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A summary key never stands for a block with padding or a NaN in it, so those may hold anything finite."""
    length = k.shape[2] // SUMMARY_TOKENS * SUMMARY_TOKENS
    summary_k, summary_v = (zero_if_not_finite(block_means(x[:, :, :length], SUMMARY_TOKENS)) for x in (k, v))
    return summary_k.to(k.dtype).contiguous(), summary_v.to(v.dtype).contiguous()
