"""From the probes' squared errors to a segment's relative error. `reference/errors.py` states the measure."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.tiles import address
from ...spec import planning
from .exact import Probes

FLOOR = tl.constexpr(planning.FLOOR)
PANEL = tl.constexpr(32)


class Probed(NamedTuple):
    """fp32, with a row for each probe."""

    errors: Any  # (probes, patterns): the squared error of the output
    lse_errors: Any  # and of the log-sum-exp
    outputs: Any  # (probes, padded value dim): the exact output, less the values' mean
    spreads: Any  # the variance of the values under the probe's weights, or -1 if it has no key


@triton.jit
def store_exact(probed, record, exact, mean, norm, log_sum):
    centred = tl.where(log_sum == float("inf"), 0, exact - mean)
    spread = tl.maximum(norm - tl.sum(centred * centred, 0), 0)
    tl.store(probed.outputs + record * exact.shape[0] + tl.arange(0, exact.shape[0]), centred)
    tl.store(probed.spreads + record, tl.where(log_sum == float("inf"), -1, spread))
    return centred, spread


@triton.jit
def counted_probes(probed, of_probes, b, h, records, segment):
    counted = tl.load(probed.spreads + records) != -1
    if of_probes is not None:
        counted &= tl.load(address(of_probes, b, h, tl.arange(0, records.shape[0]))) == segment
    return counted


@triton.jit
def variations(probed, records, counted, HEAD_DIM_PADDED: tl.constexpr):
    """What each probe adds to the denominator: its squared distance from their mean, and the floor."""
    count = tl.maximum(tl.sum(counted.to(tl.float32), 0), 1)
    found = FLOOR * FLOOR * tl.load(probed.spreads + records)
    for start in tl.static_range(0, HEAD_DIM_PADDED, PANEL):
        x = tl.load(
            probed.outputs + records[:, None] * HEAD_DIM_PADDED + start + tl.arange(0, PANEL)[None, :],
            counted[:, None],
            0.0,
        )
        x -= tl.sum(x, 0)[None, :] / count
        found += tl.sum(x * x, 1)
    return tl.where(counted, found, 0), count


def new_probed(q: Tensor, probes: Probes, patterns: int, width: int) -> Probed:
    count = q.shape[:2].numel() * probes.count.value
    return Probed(*(q.new_empty(count, size, dtype=torch.float32) for size in (patterns, patterns, width, 1)))
