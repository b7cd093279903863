"""Picks the rows that are computed exactly, and those that are probed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.sample import SAMPLES, scattered, spread_out
from ...spec import planning
from ...spec.planning import Ends, Rows

ODD_RATIO = tl.constexpr(planning.ODD_RATIO)
ODD_LEVELS = tl.constexpr(planning.ODD_LEVELS)
ODD_ROWS = tl.constexpr(planning.ODD_ROWS)
PROBES = tl.constexpr(planning.PROBES)
CHUNK = tl.constexpr(4096)
SOUGHT = tl.constexpr(1024)  # room for the probes and the exact rows
LARGEST = tl.constexpr(3.4e38)


@triton.jit
def _load_oddness(oddness, slots, length):
    """-1 past the end. It reads whole fours, so that the loads are wide."""
    return tl.where(slots < length, tl.load(oddness + slots, mask=slots < tl.cdiv(length, 4) * 4), -1)


@triton.jit
def _threshold(oddness, length, ends, capacity):
    """The lowest at which the odd rows are few enough. The odder they are, the more may be exact."""
    sample = tl.load(oddness + scattered(tl.arange(0, SAMPLES), length))
    used = (sample > 0) & (sample <= LARGEST)
    typical = tl.sum(tl.log2(tl.where(used, sample, 1)), 0) / tl.maximum(tl.sum(used.to(tl.int32), 0), 1)
    lowest = ODD_RATIO * tl.exp2(typical)
    counts = (tl.zeros([CHUNK // 2], tl.int32),) * ODD_LEVELS  # apart, so that they keep the layout of the loads
    for start in tl.range(0, length, CHUNK // 2, num_stages=4):
        odd, earlier, counts = _load_oddness(oddness, start + tl.arange(0, CHUNK // 2), length), counts, ()
        for level in tl.static_range(ODD_LEVELS):
            counts += (earlier[level] + (odd > lowest * (1 << level)).to(tl.int32),)
    threshold = LARGEST
    for level in tl.static_range(ODD_LEVELS):
        fits = tl.sum(counts[level], 0) <= tl.minimum(ends + (ODD_ROWS << 2 * level), capacity)
        threshold = tl.where(fits, tl.minimum(threshold, lowest * (1 << level)), threshold)
    return threshold


@triton.jit
def _search(running_counts, ranks, length):
    """The first slots whose counts pass `ranks`, or `length`."""
    slots, size = ranks * 0, length + 1
    while size > 1:
        half = size // 2
        slots, size = tl.where(tl.load(running_counts + slots + (half - 1)) <= ranks, slots + half, slots), size - half
    return slots


@Kernel
@triton.jit(do_not_specialize=["length", "stride", "ends", "capacity"])
def sparse_attn_pick_rows(oddness, running_counts, rows, length, stride, ends, capacity):
    """One program splits a head's real slots into the exact and the ordinary ones, and probes some of the latter."""
    head = tl.program_id(0).to(tl.int64)
    oddness, of_exact = oddness + head * stride * 4, running_counts + 2 * head * stride * 4
    of_ordinary, threshold = of_exact + stride * 4, _threshold(oddness, length, ends, capacity)
    exact_count, ordinary_count = 0, 0
    for start in tl.range(0, length, CHUNK, num_stages=3):
        slots = start + tl.arange(0, CHUNK)
        odd = _load_oddness(oddness, slots, length)
        flags = tl.where(odd > threshold, 1 << 16, (odd >= 0).to(tl.int32))  # so that one sum counts both
        running, total = tl.cumsum(flags, 0), tl.sum(flags, 0)
        tl.store(of_exact + slots, exact_count + (running >> 16), mask=slots < stride * 4)
        tl.store(of_ordinary + slots, ordinary_count + (running & 0xFFFF), mask=slots < stride * 4)
        exact_count, ordinary_count = exact_count + (total >> 16), ordinary_count + (total & 0xFFFF)
    tl.store(rows.share + head, exact_count / length)
    tl.debug_barrier()
    entries = tl.arange(0, SOUGHT) - PROBES  # the probes come first
    ranks = tl.where(entries < 0, spread_out(entries + PROBES, PROBES, ordinary_count), entries)
    found = _search(tl.where(entries < 0, of_ordinary, of_exact), ranks, length)
    tl.store(rows.probes + (head + 1) * PROBES + entries, found % length, mask=entries < 0)
    exact = tl.where(found < length, found, -1)
    tl.store(rows.exact + head * capacity + entries, exact, mask=(entries >= 0) & (entries < capacity))


def pick_rows(oddness: Tensor, ends: Ends, capacity: int) -> Rows:
    """The heads of `oddness` start a multiple of 4 apart."""
    (batch, heads, length), stride = oddness.shape, oddness.stride(1)
    exact, probes, running_counts = (
        oddness.new_empty(batch, heads, size, dtype=torch.int32) for size in (capacity, planning.PROBES, 2 * stride)
    )
    rows = Rows(exact if capacity else probes, probes, oddness.new_empty(batch, heads))
    sparse_attn_pick_rows[batch * heads](
        oddness, running_counts, rows, length, stride // 4, sum(ends), capacity, num_warps=16
    )
    return rows._replace(exact=exact)
