"""One tile of attention with both products in 8 bits, for the forward kernel and for the probes that measure it.

The weights are scaled so that each row's largest in the tile fills the 8-bit type, and the running sums are rescaled
to match. So a faint tile is as exact as a strong one.

A tile is given by its `starts`: its first key, or the first of each of its two runs where they lie apart.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...primitives.tiles import NO_MAXIMUM, ZERO, ZERO_BITS
from ...spec.precision import ROUNDED_TILE, Values
from ..operands import PANEL, RUN, Table, in_operand_order, nearest_int8, value_scales

TILE_K = tl.constexpr(ROUNDED_TILE)
HEADROOM = tl.constexpr(32)  # a row's sum stays under about 2^32 weights, however faint a tile is


class Recipe(NamedTuple):
    """`Values` as a kernel's argument."""

    log_weight: Any  # of the largest, in base 2
    largest_value: Any
    panel: Any  # channels of the output that one product makes


class Sums(NamedTuple):
    accs: Any  # a tuple of panels
    row_sum: Any
    level: Any  # the base-2 logit that weighs 1. It stands where an online softmax has its maximum


def recipe_of(values: Values) -> Recipe:
    panel = 32 if values.dtype.is_floating_point else 64  # with other widths the compiler spills registers
    return Recipe(*map(tl.constexpr, (math.log2(values.largest_weight), values.largest_value, panel)))


@triton.jit
def no_sums(ROWS: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr, recipe):
    WIDTH: tl.constexpr = min(VALUE_DIM_PADDED, ROWS, recipe.panel)
    zeros, accs = tl.zeros([ROWS], tl.float32), ()
    for _ in tl.static_range(VALUE_DIM_PADDED // WIDTH):
        accs += (tl.zeros([ROWS, WIDTH], tl.float32),)  # type: ignore[assignment]
    return Sums(accs, zeros, zeros + NO_MAXIMUM)


@triton.jit
def head_of(table, first_block, BLOCK: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr):
    first = first_block * BLOCK
    return Table(table.k + first * HEAD_DIM_PADDED, table.v + first * VALUE_DIM_PADDED, table.scales + first_block)


@triton.jit
def _key_offsets(starts, PARTS: tl.constexpr):
    """Where each key of a tile is in the first part of its run, if a run has so many parts of RUN places."""
    lanes = tl.arange(0, TILE_K)
    if len(starts) == 1:
        runs = starts[0] * PARTS + (lanes & RUN) * PARTS
    else:
        runs = tl.where(lanes < RUN, starts[0] * PARTS, starts[1] * PARTS)
    return tl.max_contiguous(tl.multiple_of(runs + lanes % RUN, RUN), RUN)


@triton.jit
def tile_scores(queries, table, starts, BLOCK: tl.constexpr):
    """The queries' products with a tile of one head's table. They lack the queries' scales."""
    places = table.k + (_key_offsets(starts, len(queries))[:, None] * PANEL + tl.arange(0, PANEL)[None, :])
    raised = tl.full([queries[0].shape[0], TILE_K], ZERO_BITS, tl.int32)
    for i in tl.static_range(len(queries)):
        raised = tl.dot(queries[i], tl.load(places + i * RUN * PANEL).T, raised, out_dtype=tl.int32)
    scales = tl.load(table.scales + starts[0] // BLOCK)
    if len(starts) > 1:
        second = tl.load(table.scales + starts[1] // BLOCK)
        scales = tl.where(tl.arange(0, TILE_K)[None, :] < RUN, scales, second)
    return tl.fma(raised.to(tl.float32, bitcast=True), scales, -ZERO * scales)


@triton.jit
def _next_level(sums, peak, recipe):
    """The level at which a base-2 logit of `peak` has the largest weight, unless that is far under the row's sum."""
    peak = tl.maximum(peak, NO_MAXIMUM)
    fitting = peak - recipe.log_weight + tl.abs(peak) * 2.0**-22  # rounded up, so that no weight can overflow
    log_sum = (sums.row_sum + 1).to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127  # near enough
    return tl.maximum(fitting, sums.level + (log_sum - HEADROOM))


@triton.jit
def add_tile(sums, scores, scale_log2, table, starts, recipe):
    """The base-2 logits are the scores times their row's scale."""
    WIDTH: tl.constexpr = sums.accs[0].shape[1]
    TYPE: tl.constexpr = table.v.dtype.element_ty
    level = _next_level(sums, tl.max(scores, 1) * scale_log2, recipe)
    p = tl.exp2(scores * scale_log2[:, None] - level[:, None])
    alpha, added, accs = tl.exp2(sums.level - level), tl.sum(p, 1), ()
    p = in_operand_order(nearest_int8(p) if TYPE == tl.int8 else p.to(TYPE))
    keys = _key_offsets(starts, WIDTH * len(sums.accs))
    places = table.v + (tl.arange(0, WIDTH)[:, None] * RUN + keys[None, :])
    for i in tl.static_range(len(sums.accs)):
        v = tl.load(places + i * WIDTH * RUN).T
        if TYPE == tl.int8:
            raised = tl.dot(p, v, tl.full(sums.accs[i].shape, ZERO_BITS, tl.int32), out_dtype=tl.int32)
            of_tile = raised.to(tl.float32, bitcast=True) - ZERO
        else:  # a GeForce sums at half the rate in fp32
            of_tile = tl.dot(p, v, out_dtype=tl.float16).to(tl.float32)
        accs += (tl.fma(sums.accs[i], alpha[:, None], of_tile),)  # type: ignore[assignment]
    return Sums(accs, sums.row_sum * alpha + added, level)


@triton.jit
def output_panel(sums, i: tl.constexpr, channels, key_head, recipe):
    """Returns some of the output's channels, and their values: zeros in a row that has no key.

    `key_head` counts through the batch.
    """
    WIDTH: tl.constexpr = sums.accs[0].shape[1]
    dims = i * WIDTH + tl.arange(0, WIDTH)
    own = key_head * (len(sums.accs) * WIDTH) + dims
    centred = sums.accs[i] * (1 / sums.row_sum)[:, None] * value_scales(channels, own, recipe.largest_value)[None, :]
    return dims, tl.where(sums.row_sum[:, None] == 0, 0, centred + tl.load(channels.value_means + own)[None, :])
