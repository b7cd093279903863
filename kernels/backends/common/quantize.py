"""Keys as INT8: centred, with one scale for each block. The attention kernels round the queries as they load."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.pattern import cdiv, padded
from ...spec.problem import Problem
from .launch import Kernel
from .sample import sample_means
from .tiles import flagged, load_rows, place, store_rows, strided, to_int8


class Int8(NamedTuple):
    centre: Any  # (batch, key heads, padded dim), taken off the keys and the summary keys
    key_scales: Any  # (batch, key heads, blocks)
    summary_scales: Any


Prepared = tuple[Tensor, Tensor | None, Int8 | None]  # the keys and summary keys, in INT8 if that is asked for


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_quantize(k, real_keys, centre, rounded, scales, heads, length, DIM: tl.constexpr, WIDTH: tl.constexpr,
                         BLOCK: tl.constexpr):  # fmt: skip
    block, b, h = place(tl.cdiv(length, BLOCK), heads)
    tokens, dims = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    real = flagged(real_keys, b, h, tokens, tokens < length)
    x = load_rows(k, b, h, tokens, real, dims, DIM).to(tl.float32)
    x = tl.where(real[:, None], x - tl.load(centre + (b * heads + h) * WIDTH + dims)[None, :], 0)
    size = tl.max(tl.where(x == x, tl.abs(x), float("inf")))
    x, unit = to_int8(x, size)
    store_rows(rounded, b, h, tokens, tokens < length, dims, WIDTH, x)
    tl.store(scales + tl.program_id(0), unit + size * 0)  # a NaN key makes a NaN scale


def prepare_keys(problem: Problem) -> Prepared:
    summary_k = problem.summaries[0] if problem.summaries else None
    if not problem.precision.quantizes:
        return problem.k, summary_k, None
    real = problem.mask.real_keys(problem.k.shape[1])
    centre = sample_means(problem.k, real)  # softmax ignores any centre, so an estimate is enough
    k, scales = _quantize(problem.k, real, centre, problem.block_size[1])
    summary_scales = scales
    if summary_k is not None:
        summary_k, summary_scales = _quantize(summary_k, None, centre, problem.block_size[1])
    return k, summary_k, Int8(strided(centre), strided(scales), strided(summary_scales))


def _quantize(k: Tensor, real: Tensor | None, centre: Tensor, block: int) -> tuple[Tensor, Tensor]:
    batch, heads, length, dim = k.shape
    rounded = k.new_empty(batch, heads, length, padded(dim), dtype=torch.int8)
    scales = k.new_empty(batch, heads, cdiv(length, block), dtype=torch.float32)
    sparse_attn_quantize[scales.numel()](
        strided(k), strided(real), centre, strided(rounded), scales, heads, length, dim, padded(dim), block,
        num_warps=min(8, block // 8),
    )  # fmt: skip
    return rounded, scales
