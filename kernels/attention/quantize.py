"""Rounds keys to INT8, as SageAttention does, for the cards that keep the second product in 16 bits.

Keys are centred, and have one scale for each block. The attention kernels round the queries as they load.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..primitives.launch import Kernel
from ..primitives.sample import sample_means
from ..primitives.tiles import flagged, load_rows, place, store_rows, strided, to_int8
from ..spec.pattern import cdiv, padded
from ..spec.problem import Problem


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


def prepare(problem: Problem) -> Prepared:
    k, v, (summary_k, summary_v) = problem.k, problem.v, (problem.summaries or (None, None))[:2]
    if not problem.precision.quantizes:
        return Prepared(k, v, summary_k, summary_v)
    valid, block = problem.valid_keys, problem.block_size[1]
    if problem.rounded is None:
        centre = sample_means(k, valid)  # softmax ignores any centre, so an estimate is enough
        k, scales = _round_keys(k, valid, centre, block)
        summary_k, summary_scales = (None, scales) if summary_k is None else _round_keys(summary_k, None, centre, block)
        problem.rounded = k, summary_k, Int8(strided(centre), strided(scales), strided(summary_scales))
    k, summary_k, int8 = problem.rounded
    return Prepared(k, v, summary_k, summary_v, int8)


def _round_keys(k: Tensor, valid: Tensor | None, centre: Tensor, block: int) -> tuple[Tensor, Tensor]:
    batch, heads, length, dim = k.shape
    rounded = k.new_empty(batch, heads, length, padded(dim), dtype=torch.int8)
    scales = k.new_empty(batch, heads, cdiv(length, block), dtype=torch.float32)
    sparse_attn_quantize[scales.numel()](
        strided(k), strided(valid), centre, strided(rounded), scales, heads, length, dim, padded(dim), block,
        num_warps=min(8, block // 8),
    )  # fmt: skip
    return rounded, scales
