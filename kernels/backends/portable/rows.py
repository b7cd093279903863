"""Picks the rows that are computed exactly, and those that are probed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec import planning
from ...spec.planning import Ends, Rows
from ..common.launch import Kernel
from ..common.sample import SAMPLES, scattered, spread_out

ODD_RATIO = tl.constexpr(planning.ODD_RATIO)
ODD_LEVELS = tl.constexpr(planning.ODD_LEVELS)
ODD_ROWS = tl.constexpr(planning.ODD_ROWS)
PROBES = tl.constexpr(planning.PROBES)
CHUNK = tl.constexpr(4096)
LARGEST = tl.constexpr(3.4e38)


@triton.jit
def _threshold(oddness, length, ends, capacity):
    """The lowest at which the odd rows are few enough. The odder they are, the more may be exact."""
    sample = tl.load(oddness + scattered(tl.arange(0, SAMPLES), length))
    used = (sample > 0) & (sample <= LARGEST)
    typical = tl.sum(tl.log2(tl.where(used, sample, 1)), 0) / tl.maximum(tl.sum(used.to(tl.int32), 0), 1)
    levels = tl.arange(0, ODD_LEVELS)
    thresholds = ODD_RATIO * tl.exp2(typical + levels)
    counts = tl.zeros([CHUNK // 4, ODD_LEVELS], tl.int32)
    for start in tl.range(0, length, CHUNK // 4, loop_unroll_factor=4):
        slots = start + tl.arange(0, CHUNK // 4)
        odd = tl.load(oddness + slots, mask=slots < length, other=0.0)
        counts += (odd[:, None] > thresholds[None, :]).to(tl.int32)
    fits = tl.sum(counts, 0) <= tl.minimum(ends + (ODD_ROWS << 2 * levels), capacity)
    return tl.min(tl.where(fits, tl.minimum(thresholds, LARGEST), LARGEST), 0)


@Kernel
@triton.jit(do_not_specialize=["length", "stride", "ends", "capacity"])
def sparse_attn_pick_rows(oddness, ordinary, rows, length, stride, ends, capacity):
    """One program splits a head's real slots into the exact and the ordinary ones, and probes some of the latter."""
    head = tl.program_id(0).to(tl.int64)
    oddness, ordinary, exact = oddness + head * stride * 4, ordinary + head * length, rows.exact + head * capacity
    threshold = _threshold(oddness, length, ends, capacity)
    exact_count, ordinary_count = 0, 0
    for start in range(0, length, CHUNK):
        slots = start + tl.arange(0, CHUNK)
        odd = tl.load(oddness + slots, mask=slots < length, other=-1.0)
        flags = tl.where(odd > threshold, 1 << 16, (odd >= 0).to(tl.int32))  # so that one sum counts both
        before, total = tl.cumsum(flags, 0) - flags, tl.sum(flags, 0)
        tl.store(exact + exact_count + (before >> 16), slots, mask=flags > 1)
        tl.store(ordinary + ordinary_count + (before & 0xFFFF), slots, mask=flags == 1)
        exact_count, ordinary_count = exact_count + (total >> 16), ordinary_count + (total & 0xFFFF)
    unused = exact_count + tl.arange(0, CHUNK // 4)
    tl.store(exact + unused, -1, mask=unused < capacity)
    tl.store(rows.share + head, exact_count / length)
    tl.debug_barrier()
    probes = tl.arange(0, PROBES)
    places = spread_out(probes, PROBES, ordinary_count)
    tl.store(rows.probes + head * PROBES + probes, tl.load(ordinary + places, mask=places < ordinary_count, other=0))


def pick_rows(oddness: Tensor, ends: Ends, capacity: int) -> Rows:
    """The heads of `oddness` start a multiple of 4 apart."""
    batch, heads, length = oddness.shape
    exact, probes, ordinary = (
        oddness.new_empty(batch, heads, size, dtype=torch.int32) for size in (capacity, planning.PROBES, length)
    )
    rows = Rows(exact if capacity else probes, probes, oddness.new_empty(batch, heads))
    sparse_attn_pick_rows[batch * heads](
        oddness, ordinary, rows, length, oddness.stride(1) // 4, sum(ends), capacity, num_warps=16
    )
    return rows._replace(exact=exact)
