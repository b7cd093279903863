"""The measure: a segment's squared error, over how much its outputs vary.

The variation is each output's squared distance from their mean. Its floor is FLOOR squared times the variance of the
values under each row's own weights. Adding a constant to the values moves neither.
"""

import torch
from torch import Tensor

from ...spec.planning import FLOOR, Aim, Summarised
from .exact import Rows


def value_spreads(rows: Rows, summarised: Summarised, b: int, key_head: int) -> Tensor:
    centred = rows.out - summarised.clusters.value_means[b, key_head]
    norms = summarised.value_norms[b, key_head, : rows.weights.shape[1]].to(centred.dtype)
    return (rows.weights @ norms - centred.square().sum(1)).clamp(min=0)


def counted_probes(rows: Rows, aim: Aim, b: int, h: int) -> Tensor:
    """Bool (segments, probes). A row with no key is in none."""
    has_keys = (rows.lse != -torch.inf)[None]
    if aim.segments is None:
        return has_keys
    table = aim.segments.of_probes
    own = table[min(b, len(table) - 1), min(h, table.shape[1] - 1)]
    return has_keys & (own == torch.arange(aim.segment_count, device=own.device)[:, None])


def variations(out: Tensor, spreads: Tensor, counted: Tensor) -> Tensor:
    """(segments, probes): what each probe adds to the denominator."""
    means = out.where(counted[..., None], 0).sum(1, keepdim=True) / counted.sum(1).clamp(min=1)[:, None, None]
    return ((out - means).square().sum(2) + FLOOR**2 * spreads).where(counted, 0)
