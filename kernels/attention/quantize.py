"""Rounds keys to INT8, and values to fp16 for the cards that sum fastest in it. Both follow SageAttention.

Keys are centred, and have one scale for each block. The attention kernels round the queries as they load.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..primitives.launch import Kernel
from ..primitives.sample import sample_means
from ..primitives.tiles import finite, flagged, load_rows, place, store_rows, strided, to_int8
from ..spec.pattern import cdiv, padded
from ..spec.problem import Problem

LARGEST_VALUE = tl.constexpr(512.0)  # in fp16. A tile's 64 weights are at most 1 each, so its sums cannot overflow
SPAN = tl.constexpr(256)  # values that one program reads
TILE = tl.constexpr(32)


class Int8(NamedTuple):
    centre: Any  # (batch, key heads, padded dim), taken off the keys and the summary keys
    key_scales: Any  # (batch, key heads, blocks)
    summary_scales: Any


class Prepared(NamedTuple):
    """The keys, the values and their summaries, as a forward kernel multiplies them."""

    k: Tensor
    v: Tensor
    summary_k: Tensor | None
    summary_v: Tensor | None
    int8: Int8 | None = None
    ranges: Tensor | None = None  # (batch, key heads, padded dim): each channel's largest value, before fp16


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_quantize(
    k, valid_keys, centre, rounded, scales, heads, length, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    block, b, h = place(tl.cdiv(length, BLOCK), heads)
    tokens, dims = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, HEAD_DIM_PADDED)
    valid = flagged(valid_keys, b, h, tokens, tokens < length)
    x = load_rows(k, b, h, tokens, valid, dims, HEAD_DIM).to(tl.float32)
    x = tl.where(valid[:, None], x - tl.load(centre + (b * heads + h) * HEAD_DIM_PADDED + dims)[None, :], 0)
    size = tl.max(tl.where(x == x, tl.abs(x), float("inf")))
    x, unit = to_int8(x, size)
    store_rows(rounded, b, h, tokens, tokens < length, dims, HEAD_DIM_PADDED, x)
    tl.store(scales + tl.program_id(0), unit + size * 0)  # a NaN key makes a NaN scale


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_value_ranges(
    v, valid_keys, ranges, heads, length, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr
):
    span, b, h = place(tl.cdiv(length, SPAN), heads)
    dims, largest = tl.arange(0, HEAD_DIM_PADDED), tl.zeros([TILE, HEAD_DIM_PADDED], tl.float32)
    for start in tl.static_range(0, SPAN, TILE):
        tokens = span * SPAN + start + tl.arange(0, TILE)
        x = load_rows(v, b, h, tokens, flagged(valid_keys, b, h, tokens, tokens < length), dims, HEAD_DIM).to(
            tl.float32
        )
        largest = tl.maximum(largest, tl.where(finite(x), tl.abs(x), 0))
    tl.atomic_max(ranges + (b * heads + h) * HEAD_DIM_PADDED + dims, tl.max(largest, 0), sem="relaxed")


@triton.jit
def value_units(ranges, head, dims, HEAD_DIM_PADDED: tl.constexpr):
    """What 1 in fp16 stands for, in each channel: a power of two, so that scaling rounds nothing."""
    least = tl.maximum(tl.load(ranges + head * HEAD_DIM_PADDED + dims) / (LARGEST_VALUE / 2), 2.0**-120)
    return (least.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)[None, :]


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_round_values(
    v, valid_keys, ranges, rounded, heads, length, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr
):
    tile, b, h = place(tl.cdiv(length, TILE), heads)
    tokens, dims = tile * TILE + tl.arange(0, TILE), tl.arange(0, HEAD_DIM_PADDED)
    x = load_rows(v, b, h, tokens, flagged(valid_keys, b, h, tokens, tokens < length), dims, HEAD_DIM).to(tl.float32)
    x *= 1 / value_units(ranges, b * heads + h, dims, HEAD_DIM_PADDED)
    store_rows(rounded, b, h, tokens, tokens < length, dims, HEAD_DIM, x)


def prepare(problem: Problem, fp16_values: bool = False) -> Prepared:
    k, v, (summary_k, summary_v) = problem.k, problem.v, (problem.summaries or (None, None))[:2]
    if not problem.precision.quantizes:
        return Prepared(k, v, summary_k, summary_v)
    valid, block = problem.valid_keys, problem.block_size[1]
    if problem.rounded is None:
        centre = sample_means(k, valid)  # softmax ignores any centre, so an estimate is enough
        k, scales = _round_keys(k, valid, centre, block)
        summary_k, summary_scales = (None, scales) if summary_k is None else _round_keys(summary_k, None, centre, block)
        problem.rounded = k, summary_k, Int8(strided(centre), strided(scales), strided(summary_scales))
    (k, summary_k, int8), ranges = problem.rounded, None
    if fp16_values:
        ranges = v.new_zeros(*v.shape[:2], padded(v.shape[3]), dtype=torch.float32)
        _widen(ranges, v, valid)
        if summary_v is not None:
            _widen(ranges, summary_v, None)
            summary_v = _round_values(summary_v, None, ranges)
        v = _round_values(v, valid, ranges)
    return Prepared(k, v, summary_k, summary_v, int8, ranges)


def _round_keys(k: Tensor, valid: Tensor | None, centre: Tensor, block: int) -> tuple[Tensor, Tensor]:
    batch, heads, length, dim = k.shape
    rounded = k.new_empty(batch, heads, length, padded(dim), dtype=torch.int8)
    scales = k.new_empty(batch, heads, cdiv(length, block), dtype=torch.float32)
    sparse_attn_quantize[scales.numel()](
        strided(k), strided(valid), centre, strided(rounded), scales, heads, length, dim, padded(dim), block,
        num_warps=min(8, block // 8),
    )  # fmt: skip
    return rounded, scales


def _widen(ranges: Tensor, v: Tensor, valid: Tensor | None) -> None:
    batch, heads, length, dim = v.shape
    sparse_attn_value_ranges[batch * heads * cdiv(length, SPAN.value)](
        strided(v), strided(valid), ranges, heads, length, dim, padded(dim)
    )


def _round_values(v: Tensor, valid: Tensor | None, ranges: Tensor) -> Tensor:
    (batch, heads, length, dim), rounded = v.shape, v.new_empty(v.shape, dtype=torch.float16)
    sparse_attn_round_values[batch * heads * cdiv(length, TILE.value)](
        strided(v), strided(valid), ranges, strided(rounded), heads, length, dim, padded(dim)
    )
    return rounded
