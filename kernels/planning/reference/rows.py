"""Picks the rows that are computed exactly and those that are probed, and computes the former."""

import torch
from torch import Tensor

from ...primitives.reference import scatter, spread_out
from ...spec.planning import ODD_LEVELS, ODD_RATIO, ODD_ROWS, PROBES, SAMPLES, Ends, Rows


def pick_rows(oddness: Tensor, ends: Ends, capacity: int) -> Rows:
    """The threshold is the lowest at which the odd rows are few enough. The odder they are, the more may be exact."""
    length, device = oddness.shape[2], oddness.device
    logs = oddness[:, :, scatter(torch.arange(SAMPLES, device=device)) * length // 65536].log2()
    typical = logs.nan_to_num(0, 0, 0).sum(2) / logs.isfinite().sum(2).clamp(min=1)
    levels = torch.arange(ODD_LEVELS, device=device)
    thresholds = ODD_RATIO * (typical[..., None] + levels).exp2()
    fits = (oddness[:, :, None] > thresholds[..., None]).sum(3) <= (sum(ends) + ODD_ROWS * 4**levels).clamp(
        max=capacity
    )
    exact = (oddness > thresholds.where(fits, torch.inf).amin(2, keepdim=True)) | oddness.isposinf()

    def nth(flags: Tensor, ranks: Tensor) -> Tensor:
        return torch.searchsorted(flags.cumsum(2), (ranks + 1).expand(*flags.shape[:2], -1).contiguous()).int()

    ordinary = ~exact & (oddness >= 0)
    slots = nth(exact, torch.arange(capacity, device=device))
    probes = nth(ordinary, spread_out(PROBES, ordinary.sum(2, keepdim=True), device))
    return Rows(slots.where(slots < length, -1), probes % length, exact.sum(2) / length)
