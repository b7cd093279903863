"""Splits the rows of a masked call into sets that must each meet the target, and spreads the probes over them.

Otherwise an easy document would hide the error of the one that it is packed with, and padding that of the real rows.
Every backend uses this file.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..primitives.reference import spread_out
from ..spec.pattern import FULL, for_heads
from ..spec.planning import PACKED_PROBES, PROBES, SEGMENT_PROBES, Segments
from ..spec.problem import Problem


def find_segments(problem: Problem, states: Tensor, is_padding: Tensor | None, phase: int) -> Segments | None:
    """`is_padding` marks the slots whose token is hidden as a key: bool (batch or 1, heads or 1, slots)."""
    mask, slots, block, heads = problem.mask, problem.query_slots, problem.block_size[0], problem.q.shape[1]
    if mask.may_pack:
        probes, count = PACKED_PROBES, PACKED_PROBES // SEGMENT_PROBES
        ids, sizes = _largest(states, is_padding, slots, block, count)
    elif is_padding is not None:
        probes, count, ids = PROBES, 2, is_padding.long()
        sizes = torch.stack([(~is_padding).sum(2), is_padding.sum(2)], 2)
    else:
        return None

    # Each segment gets SEGMENT_PROBES, and the rest go by size.
    sizes = sizes.float()
    spare = probes - SEGMENT_PROBES * (sizes > 0).sum(2, keepdim=True)
    of_each = (SEGMENT_PROBES / sizes + spare / sizes.sum(2, keepdim=True)).nan_to_num(0, 0, 0)
    running = F.pad(of_each, (0, 1)).gather(2, ids).cumsum(2)
    places = spread_out(probes, 2**20, ids.device, phase) * (running[..., -1:] / 2**20)
    found = torch.searchsorted(running, places, right=True).clamp(max=slots - 1)
    members = ids.new_zeros(*ids.shape[:2], -(-slots // block) * (count + 1), dtype=torch.bool)
    members.scatter_(2, ids + torch.arange(slots, device=ids.device) // block * (count + 1), True)
    parts = found.int(), ids.gather(2, found).int(), members.unflatten(2, (-1, count + 1))
    return Segments(*(for_heads(x, heads) for x in parts))


def shares_by_row(shares: Tensor, segments: Segments | None) -> Tensor:
    """(batch, heads, query blocks or 1): the most that any of a block's rows asks for."""
    return shares if segments is None else (F.pad(shares, (0, 1), value=1)[:, :, None] * segments.members).amax(3)


def _largest(states: Tensor, is_padding: Tensor | None, slots: int, block: int, count: int) -> tuple[Tensor, Tensor]:
    """Each slot's place among the largest segments, or `count`; and their sizes.

    A document starts at a query block that sees less than half of the full blocks that the one before it saw. A query
    block with no full block is exact whatever is chosen, so it belongs to no segment.
    """
    full = (states == FULL).expand(-1, -1, -(-slots // block), -1)
    seen = full.sum(3)
    starts = F.pad(2 * (full[:, :, 1:] & full[:, :, :-1]).sum(3) < seen[..., :-1], (1, 0))
    rows = torch.arange(slots, device=states.device) // block
    ids = (2 * starts.cumsum(2) + 2).where(seen > 0, 0)[..., rows]
    ids = ids if is_padding is None else ids + is_padding
    sizes = ids.new_zeros(*ids.shape[:2], 2 * full.shape[2] + count + 2).scatter_add_(2, ids, (ids > 1).long())
    sizes, order = sizes.sort(dim=2, descending=True, stable=True)
    places = torch.arange(order.shape[2], device=states.device).where(sizes > 0, count).clamp(max=count)
    return torch.empty_like(order).scatter_(2, order, places).gather(2, ids), sizes[..., :count]
