"""How a run of tokens is cut in two: along the line between the means of its halves, at the median."""

import triton
import triton.language as tl
from torch.torch_version import TorchVersion

from ...primitives.tiles import address
from ...spec import planning

SPLIT_ROUNDS = tl.constexpr(planning.SPLIT_ROUNDS)
BINS = tl.constexpr(64)  # places along a direction, for each class of token; tokens in one bin keep their order
LAST_AXES_FIRST = tl.constexpr(TorchVersion(triton.__version__) >= "3.7")


@triton.jit
def load_features(features, tokens, FEATURES: tl.constexpr, WARPS: tl.constexpr = 1):
    """(groups, tokens) to (groups, tokens, FEATURES).

    Triton spreads a load's first axes over a warp, and from 3.7 on its last ones. Shaped like this, a group stays
    in a few threads, and so do its sums. The other way round takes three times as long.
    """
    GROUPS: tl.constexpr = tokens.shape[0]
    if WARPS == 1:
        y = tl.load(features + tokens[:, :, None] * FEATURES + tl.arange(0, FEATURES))
    else:
        spread = tokens.reshape(WARPS, GROUPS // WARPS, tokens.shape[1] // 2, 2)
        spread = spread.permute(2, 0, 3, 1) if LAST_AXES_FIRST else spread.permute(1, 3, 0, 2)
        y = tl.load(features + spread[:, :, :, :, None] * FEATURES + tl.arange(0, FEATURES))
        y = y.permute(1, 3, 0, 2, 4) if LAST_AXES_FIRST else y.permute(2, 0, 3, 1, 4)
        y = y.reshape(GROUPS, tokens.shape[1], FEATURES)
    return y.to(tl.float32)


@triton.jit
def _over_pairs(x, APART: tl.constexpr, MAXIMUM: tl.constexpr):
    pairs = x.reshape(x.shape[0] // (2 * APART), 2, APART, x.numel // x.shape[0])
    merged = tl.max(pairs, 1, keep_dims=True) if MAXIMUM else tl.sum(pairs, 1, keep_dims=True)
    return merged.broadcast_to(pairs.shape).reshape(x.shape)


@triton.jit
def over_run(x, span, MAXIMUM: tl.constexpr = False):
    """The sum, or the maximum, of `x` (groups) or (groups, n) over each `span` groups in a row, for every one of them.

    Do not give it a column: Triton 3.9 then makes every thread of a warp compute all that the column is broadcast to.
    """
    GROUPS: tl.constexpr = x.shape[0]
    for bit in tl.static_range(4):
        if (1 << bit) < GROUPS:
            if len(x.shape) == 1:  # with no branch, across which Triton 3.9 can misplace a layout conversion
                x = tl.where((1 << bit) < span, _over_pairs(x, 1 << bit, MAXIMUM), x)
            elif (1 << bit) < span:
                x = _over_pairs(x, 1 << bit, MAXIMUM)
    return x


@triton.jit
def main_direction(y, valid, count, span):
    """Each run's mean and direction, and its tokens' places along it, scaled to put most in [-1, 1].

    A run is `span` groups, and has `count` real tokens.
    """
    weights = valid.to(tl.float32)
    mean = over_run(tl.sum(y * weights[:, :, None], 1), span) * (1 / count)
    y -= mean[:, None, :]
    widths = over_run(tl.sum(tl.abs(y) * weights[:, :, None], 1), span)
    widths = tl.where(tl.arange(0, y.shape[2])[None, :] < y.shape[2] - 3, widths, -1)  # see `reference/order.py`
    direction = (widths == tl.max(widths, 1)[:, None]).to(tl.float32)
    along = tl.sum(y * direction[:, None, :], 2)
    side = tl.where(along > 0, weights, -weights)
    for _ in range(SPLIT_ROUNDS):
        direction = over_run(tl.sum(y * side[:, :, None], 1), span)
        along = tl.sum(y * direction[:, None, :], 2)
        side = tl.where(along > 0, weights, -weights)
    scale = count / (2.5 * over_run(tl.sum(along * side, 1), span)[:, None] + 1e-30)
    return mean, direction * scale, along * scale


@triton.jit
def to_bins(along, classes, b, h, tokens, valid):
    """What is not a real token takes the last bin, where it stays behind those that are."""
    bins = tl.minimum(tl.maximum((tl.where(along == along, along, 0) + 1) * (BINS // 2), 0), BINS - 1).to(tl.int32)
    if classes is None:
        bins = tl.where(valid, bins, BINS - 1)
    else:
        bins = tl.where(valid, bins + BINS * tl.load(address(classes, b, h, tokens)).to(tl.int32), 4 * BINS - 1)
    return bins


@triton.jit
def flags_of(bins, cut):
    """A count of tokens under the cut, with a count of those at it in the upper half, so that one sum does both."""
    return (bins < cut).to(tl.int32) + ((bins == cut).to(tl.int32) << 16)


@triton.jit
def destinations(flags, positions, left, quota, lower_before, tied_before):
    """A stable partition: tokens under the cut, and the first `quota` at it, fill the `left` places."""
    before = tl.cumsum(flags, len(flags.shape) - 1) - flags
    tied = tied_before + (before >> 16)
    went_left = lower_before + (before & 0xFFFF) + tl.minimum(tied, quota)
    return tl.where((flags == 1) | ((flags > 1) & (tied < quota)), went_left, left + positions - went_left)
