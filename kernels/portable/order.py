"""Orders tokens by content: describes each by 16 numbers, then halves every run along its main direction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_compile.kernels import auto_spec
from sparse_compile.kernels.pattern import cdiv
from sparse_compile.kernels.portable.features import FEATURES, describe_tokens
from sparse_compile.kernels.portable.launch import Kernel
from sparse_compile.kernels.portable.sample import scatter
from sparse_compile.kernels.portable.tiles import address, place, strided

WINDOW = tl.constexpr(auto_spec.WINDOW)
SPLIT_STEPS = tl.constexpr(auto_spec.SPLIT_STEPS)
HALVINGS = tl.constexpr((auto_spec.WINDOW // auto_spec.SUB_BLOCK).bit_length() - 1)
SAMPLE = tl.constexpr(256)  # tokens of a long run that set its direction
TILE, MOVE = tl.constexpr(1024), tl.constexpr(2048)  # tokens binned, and moved, in one step
BINS = tl.constexpr(64)  # places along a direction, for each class of token; tokens in one bin keep their order


@triton.jit
def _load_features(features, tokens, real):
    """(runs, tokens) to (runs, tokens, FEATURES)."""
    pointers = features + tokens[:, :, None] * FEATURES + tl.arange(0, FEATURES)[None, None, :]
    return tl.load(pointers, mask=real[:, :, None], other=0.0).to(tl.float32)


@triton.jit
def _main_direction(y, real):
    """Each run's mean, and the line between the means of its halves, scaled to put most tokens in [-1, 1]."""
    count = tl.maximum(tl.sum(real.to(tl.float32), 1), 1.0)[:, None]
    mean = tl.sum(y, 1) / count
    y = tl.where(real[:, :, None], y - mean[:, None, :], 0)
    distance = tl.sum(y * y, 2)
    # Start from the farthest token. The weights keep opposite tokens that tie from cancelling.
    side = tl.where(distance == tl.max(distance, 1)[:, None], tl.arange(1, y.shape[1] + 1)[None, :], 0).to(tl.float32)
    direction, along = mean, side
    for _ in range(SPLIT_STEPS + 1):
        direction = tl.sum(y * side[:, :, None], 1)
        along = tl.sum(y * direction[:, None, :], 2)
        side = tl.where(along > 0, 1.0, -1.0)
    return mean, direction / (2.5 * tl.sum(tl.abs(along), 1)[:, None] / count + 1e-30)


@triton.jit
def _bins(y, mean, direction, classes, b, h, tokens, real):
    along = tl.sum((y - mean[:, None, :]) * direction[:, None, :], 2)
    along = tl.where(along == along, along, 0)
    bins = tl.minimum(tl.maximum((along + 1) * (BINS // 2), 0), BINS - 1).to(tl.int32)
    if classes is not None:
        bins += BINS * tl.load(address(classes, b, h, tokens), mask=real, other=0).to(tl.int32)
    return bins


@triton.jit
def _destinations(bins, positions, left, cut, quota, lower_before, tied_before):
    """A stable partition: bins under `cut`, and the first `quota` tokens at it, fill the `left` places."""
    flags = (bins < cut).to(tl.int32) + ((bins == cut).to(tl.int32) << 16)
    before = tl.cumsum(flags, 1) - flags
    tied = tied_before + (before >> 16)
    went_left = lower_before + (before & 0xFFFF) + tl.minimum(tied, quota)
    goes_left = (bins < cut) | ((bins == cut) & (tied < quota))
    return tl.where(goes_left, went_left, left + positions - went_left), flags


@Kernel
@triton.jit(do_not_specialize=["all_heads", "heads", "length", "levels"])
def sparse_attn_split_runs(features, classes, orders, all_bins, progress, all_heads, heads, length, levels):
    """The tree above the windows. A program cuts one run in two, once its parent has been cut.

    Programs take tickets, level by level, so a parent has always started before its children wait for it.
    """
    ticket = tl.atomic_add(progress, 1, sem="relaxed")
    node, head = ticket // all_heads + 1, (ticket % all_heads).to(tl.int64)  # node n has children 2n and 2n + 1
    done = progress + 1 + head * (1 << levels)
    if node > 1:
        while tl.atomic_add(done + node // 2, 0, sem="acquire") == 0:
            pass
    level = tl.sum((node >> tl.arange(1, 17) > 0).to(tl.int32), 0)
    run, b, h = node - (1 << level), head // heads, head % heads
    source, target = (
        orders + (level & 1) * all_heads.to(tl.int64) * length,
        orders + (~level & 1) * all_heads.to(tl.int64) * length,
    )
    windows = tl.cdiv(length, WINDOW)
    start = (run * windows >> level) * WINDOW
    size = tl.minimum(((run + 1) * windows >> level) * WINDOW, length) - start
    left = ((2 * run + 1) * windows >> (level + 1)) * WINDOW - start
    features += (b * heads + h) * length * FEATURES
    first = (b * heads + h) * length + start
    source, target, all_bins = source + first, target + first, all_bins + first

    sample = scatter(tl.arange(0, SAMPLE))[None, :] * size // 65536
    mean, direction = _main_direction(_load_features(features, tl.load(source + sample), sample >= 0), sample >= 0)

    ALL_BINS: tl.constexpr = BINS if classes is None else 4 * BINS
    histogram = tl.zeros([ALL_BINS], tl.int32)
    for offset in tl.range(0, size, TILE, num_stages=3):
        positions = offset + tl.arange(0, TILE)[None, :]
        real = positions < size
        tokens = tl.load(source + positions, mask=real, other=0)
        bins = _bins(_load_features(features, tokens, real), mean, direction, classes, b, h, tokens, real)
        tl.store(all_bins + positions, bins, mask=real)
        histogram += tl.histogram(tl.where(real, bins, ALL_BINS - 1).reshape(TILE), ALL_BINS)
    fits = tl.cumsum(histogram, 0) <= left
    cut, quota = tl.sum(fits.to(tl.int32), 0), left - tl.sum(tl.where(fits, histogram, 0), 0)
    tl.debug_barrier()

    lower, tied = 0, 0
    for offset in range(0, size, MOVE):
        positions = offset + tl.arange(0, MOVE)[None, :]
        bins = tl.load(all_bins + positions, mask=positions < size, other=255).to(tl.int32)
        places, flags = _destinations(bins, positions, left, cut, quota, lower, tied)
        tl.store(target + places, tl.load(source + positions, mask=positions < size), mask=positions < size)
        counts = tl.sum(flags)
        lower, tied = lower + (counts & 0xFFFF), tied + (counts >> 16)
    tl.debug_barrier()
    tl.atomic_xchg(done + node, 1, sem="release")


@triton.jit
def _halve(features, classes, order, b, h, size, RUNS: tl.constexpr):
    SIZE: tl.constexpr = WINDOW // RUNS
    starts, positions = tl.arange(0, RUNS)[:, None] * SIZE, tl.arange(0, SIZE)[None, :]
    real = starts + positions < size
    tokens = tl.load(order + starts + positions, mask=real, other=0)
    y = _load_features(features, tokens, real)
    mean, direction = _main_direction(y, real)
    bins = tl.where(real, _bins(y, mean, direction, classes, b, h, tokens, real), 255)

    cut, lower = tl.zeros([RUNS, 1], tl.int32), tl.zeros([RUNS, 1], tl.int32)
    for bit in range(8):  # the largest cut with at most half the run under it
        trial = cut + (128 >> bit)
        under = tl.sum((bins < trial).to(tl.int32), 1)[:, None]
        cut, lower = tl.where(under <= SIZE // 2, trial, cut), tl.where(under <= SIZE // 2, under, lower)
    places, _ = _destinations(bins, positions, SIZE // 2, cut, SIZE // 2 - lower, 0, 0)
    tl.debug_barrier()
    tl.store(order + starts + places, tokens, mask=real)
    tl.debug_barrier()


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_split_windows(features, classes, order, heads, length):
    """The rest of the tree, in place: a program halves one window again and again, down to sub-blocks."""
    window, b, h = place(tl.cdiv(length, WINDOW), heads)
    features += (b * heads + h) * length * FEATURES
    order += (b * heads + h) * length + window * WINDOW
    for level in tl.static_range(HALVINGS):
        _halve(features, classes, order, b, h, length - window * WINDOW, 1 << level)


def content_order(q: Tensor, k: Tensor, real: Tensor | None, classes: Tensor | None, roles: str) -> Tensor:
    batch, heads = k.shape[:2]
    length = (k if "k" in roles else q).shape[2]
    windows, classes_argument = cdiv(length, auto_spec.WINDOW), strided(classes)
    levels = (windows - 1).bit_length()
    orders = k.new_empty(2, batch, heads, length, dtype=torch.int32)  # each level reads one and writes the other
    features, order = describe_tokens(q, k, real, roles, orders), orders[levels % 2]
    if levels:
        bins = torch.empty_like(order, dtype=torch.uint8)
        progress = order.new_zeros(1 + (batch * heads << levels))
        sparse_attn_split_runs[batch * heads * (2**levels - 1)](
            features, classes_argument, orders, bins, progress, batch * heads, heads, length, levels, num_warps=8
        )
    sparse_attn_split_windows[batch * heads * windows](features, classes_argument, order, heads, length)
    return order
