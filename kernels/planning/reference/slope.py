"""The summaries' slope: what a summary misses to first order, as one matrix for each head. It follows PISA."""

import torch
from torch import Tensor

from ...primitives.reference import zero_if_not_finite
from ...spec.pattern import NARROW, WHOLE
from ...spec.planning import SLOPE_BLOCKS, Pooled


def fit_slope(keys: Pooled, states: Tensor, scale: float) -> Tensor:
    """`states` has one row, and is for query heads."""
    whole = keys.k.shape[2] // NARROW
    count = min(whole, SLOPE_BLOCKS)
    blocks = torch.arange(count, device=states.device) * whole // count
    states = states[:, :: max(1, states.shape[1] // keys.k.shape[1]), 0]
    used = ((states == WHOLE) & ~keys.pinned)[:, :, blocks, None, None]
    k, v = (x[:, :, : whole * NARROW].unflatten(2, (-1, NARROW))[:, :, blocks].float().where(used, 0) for x in keys[:2])
    products = (k - k.mean(3, keepdim=True)).flatten(2, 3).mT @ v.flatten(2, 3)
    return zero_if_not_finite((products * (scale / NARROW) / used.sum(2).clamp(min=1)).to(keys.k.dtype))
