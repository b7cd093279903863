"""Orders tokens by content: describes each by a few numbers, then halves every run along its main direction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.sample import scattered
from ...primitives.tiles import place, strided
from ...spec import planning
from ...spec.pattern import cdiv
from ...spec.planning import Description
from .features import describe_tokens
from .halving import (
    BINS,
    destinations,
    flags_of,
    load_features,
    main_direction,
    over_run,
    to_bins,
)

WINDOW = tl.constexpr(planning.WINDOW)
HALVINGS = tl.constexpr((planning.WINDOW // planning.SUB_BLOCK).bit_length() - 1)
GROUP = tl.constexpr(2 * planning.SUB_BLOCK)
SAMPLE = tl.constexpr(256)  # tokens of a long run that set its direction
MOST_PARTS = tl.constexpr(32)  # of one run
BUSY_PROGRAMS = 1024  # runs are shared among parts until a level has about this many
TILE, MOVE = tl.constexpr(512), tl.constexpr(1024)  # tokens binned, and moved, at once


@triton.jit
def _bin_part(features, classes, source, bins, histogram, b, h, size, start, end, ALL_BINS: tl.constexpr,
              FEATURES: tl.constexpr):  # fmt: skip
    """Every part of a run works out the same direction, which is quicker than waiting for one that does."""
    sample = scattered(tl.arange(0, SAMPLE), size)[None, :]
    y = load_features(features, tl.load(source + sample), FEATURES)
    mean, direction, _ = main_direction(y, sample >= 0, SAMPLE, 1)
    counts = tl.zeros([ALL_BINS], tl.int32)
    for offset in tl.range(start, end, TILE, num_stages=3):
        positions = offset + tl.arange(0, TILE)[None, :]
        tokens = tl.load(source + positions, mask=positions < end, other=0)
        along = tl.sum((load_features(features, tokens, FEATURES) - mean[:, None, :]) * direction[:, None, :], 2)
        found = to_bins(along, classes, b, h, tokens, positions < end)
        tl.store(bins + positions, found, mask=positions < end)
        counts += tl.histogram(found.reshape(TILE), ALL_BINS)
    tl.store(histogram + tl.arange(0, ALL_BINS), counts)


@triton.jit
def _move_part(source, target, bins, histograms, part, parts, left, start, end, ALL_BINS: tl.constexpr):
    others, columns = tl.arange(0, MOST_PARTS)[:, None], tl.arange(0, ALL_BINS)
    table = tl.load(histograms + others * ALL_BINS + columns[None, :], mask=others < parts, other=0)
    counts, earlier = tl.sum(table, 0), tl.sum(tl.where(others < part, table, 0), 0)
    fits = tl.cumsum(counts, 0) <= left
    cut, quota = tl.sum(fits.to(tl.int32), 0), left - tl.sum(tl.where(fits, counts, 0), 0)
    lower, tied = tl.sum(tl.where(fits, earlier, 0), 0), tl.sum(tl.where(columns == cut, earlier, 0), 0)
    for offset in range(start, end, MOVE):
        positions = offset + tl.arange(0, MOVE)
        tokens = tl.load(source + positions, mask=positions < end)
        flags = flags_of(tl.load(bins + positions, mask=positions < end, other=255).to(tl.int32), cut)
        tl.store(target + destinations(flags, positions, left, quota, lower, tied), tokens, mask=positions < end)
        moved = tl.sum(flags, 0)
        lower, tied = lower + (moved & 0xFFFF), tied + (moved >> 16)


@triton.jit
def _wait(counter, count):
    while tl.atomic_add(counter, 0, sem="acquire") < count:
        pass


@Kernel
@triton.jit(do_not_specialize=["all_heads", "heads", "length", "levels", "spread"])
def sparse_attn_split_runs(features, classes, orders, bins, histograms, progress, all_heads, heads, length, levels,
                           spread, FEATURES: tl.constexpr):  # fmt: skip
    """The tree above the windows. Each level has at least `spread` parts, and two programs for each part.

    One sorts the part's tokens into bins, once the parent run is cut. The other moves them, once the whole run is
    binned. Programs take tickets in that order, so whatever one waits for has started already.
    """
    ALL_BINS: tl.constexpr = BINS if classes is None else 4 * BINS
    ticket = tl.atomic_add(progress, 1, sem="relaxed")
    task, head = ticket // all_heads, (ticket % all_heads).to(tl.int64)
    level, earlier = 0, 0  # the parts of the levels above
    while task >= 2 * (earlier + tl.maximum(spread, 1 << level)):
        earlier, level = earlier + tl.maximum(spread, 1 << level), level + 1
    parts = tl.maximum(spread >> level, 1)
    moves, task = (task - 2 * earlier) // (parts << level), (task - 2 * earlier) % (parts << level)
    run, part = task // parts, task % parts
    node, done = (1 << level) + run, progress + 1 + (head << levels)  # node n has children 2n and 2n + 1

    windows = tl.cdiv(length, WINDOW)
    first = (run * windows >> level) * WINDOW
    size = tl.minimum(((run + 1) * windows >> level) * WINDOW, length) - first
    start = part * tl.cdiv(size, parts * TILE) * TILE
    end = tl.minimum(start + tl.cdiv(size, parts * TILE) * TILE, size)
    halves, offset = all_heads.to(tl.int64) * length, head * length + first
    source, target = orders + (level & 1) * halves + offset, orders + (~level & 1) * halves + offset
    histograms += (head * (tl.num_programs(0) // (2 * all_heads)) + earlier + run * parts) * ALL_BINS
    if moves:
        _wait(done + node, parts)
        left = ((2 * run + 1) * windows >> (level + 1)) * WINDOW - first
        _move_part(source, target, bins + offset, histograms, part, parts, left, start, end, ALL_BINS)
    else:
        if level > 0:
            _wait(done + node // 2, 2 * tl.maximum(spread >> (level - 1), 1))
        _bin_part(features + head * length * FEATURES, classes, source, bins + offset, histograms + part * ALL_BINS,
                  head // heads, head % heads, size, start, end, ALL_BINS, FEATURES)  # fmt: skip
    tl.debug_barrier()
    tl.atomic_add(done + node, 1, sem="release")


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_split_windows(features, classes, order, heads, length, FEATURES: tl.constexpr, WARPS: tl.constexpr):
    """The rest of the tree, in place: a program halves one window again and again, down to sub-blocks.

    Every level has the same shape, in groups of the last level's length, so that the levels can be one loop.
    """
    GROUPS: tl.constexpr = WINDOW // GROUP
    window, b, h = place(tl.cdiv(length, WINDOW), heads)
    features += (b * heads + h) * length * FEATURES
    order += (b * heads + h) * length + window * WINDOW
    size, groups = length - window * WINDOW, tl.arange(0, GROUPS)[:, None]
    slots = groups * GROUP + tl.arange(0, GROUP)[None, :]
    for level in range(HALVINGS):
        span = GROUPS >> level
        starts, half = (groups & -span) * GROUP, span * (GROUP // 2)
        tokens = tl.load(order + slots, mask=slots < size, other=0)
        count = tl.minimum(tl.maximum(size - starts, 1), 2 * half).to(tl.float32)
        along = main_direction(load_features(features, tokens, FEATURES, WARPS), slots < size, count, span)[2]
        bins = to_bins(along, classes, b, h, tokens, slots < size)

        # The largest cut with at most half the run under it, two bits at a time. One sum holds three counts.
        cut, lower = tl.zeros([GROUPS, 1], tl.int32), tl.zeros([GROUPS, 1], tl.int32)
        for shift in range(4 if classes is None else 6, -2, -2):
            quarter = tl.maximum(bins - cut, 0) >> shift
            under = over_run(tl.sum(tl.where(quarter < 3, 0x100401 << 10 * quarter, 0), 1), span)[:, None]
            for i in tl.static_range(3):
                fits = (under >> 10 * i & 1023) <= half
                cut, lower = cut + (fits.to(tl.int32) << shift), tl.where(fits, under >> 10 * i & 1023, lower)
        flags = flags_of(bins, cut)
        counts = tl.sum(flags, 1)
        before = tl.cumsum(counts, 0) - counts
        before = (before + over_run(-before, span, True))[:, None]
        places = destinations(flags, slots - starts, half, half - lower, before & 0xFFFF, before >> 16)
        tl.debug_barrier()
        tl.store(order + starts + places, tokens, mask=slots < size)
        tl.debug_barrier()


def content_order(
    q: Tensor, k: Tensor, valid: Tensor | None, classes: Tensor | None, description: Description
) -> Tensor:
    batch, heads = k.shape[:2]
    length, size = (k if "k" in description.roles else q).shape[2], 2 * description.directions
    windows, classes_argument = cdiv(length, planning.WINDOW), strided(classes)
    levels = (windows - 1).bit_length()
    orders = k.new_empty(2, batch, heads, length, dtype=torch.int32)  # each level reads one and writes the other
    features, order = describe_tokens(q, k, valid, description, orders), orders[levels % 2]
    if levels:
        spread = min(MOST_PARTS.value, 2 ** (levels - 1), 1 << (BUSY_PROGRAMS // (2 * batch * heads)).bit_length())
        parts = batch * heads * sum(max(spread, 2**level) for level in range(levels))
        bins = torch.empty_like(order, dtype=torch.uint8)
        histograms = order.new_empty(parts, BINS.value * (1 if classes is None else 4))
        progress = order.new_zeros(1 + (batch * heads << levels))
        sparse_attn_split_runs[2 * parts](
            features, classes_argument, orders, bins, histograms, progress, batch * heads, heads, length, levels,
            spread, size, num_warps=4,
        )  # fmt: skip
    sparse_attn_split_windows[batch * heads * windows](
        features, classes_argument, order, heads, length, size, size // 8, num_warps=size // 8
    )
    return order
