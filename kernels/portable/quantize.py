"""Keys as INT8: centred, with one step size for each block. The attention kernels round the queries as they load."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_compile.kernels.pattern import Problem, cdiv
from sparse_compile.kernels.portable.launch import Kernel
from sparse_compile.kernels.portable.sample import sample_moments
from sparse_compile.kernels.portable.tiles import flagged, load_rows, padded, place, store_rows, strided, to_int8


class Int8(NamedTuple):
    centre: Any  # (batch, key heads, padded dim), taken off the keys and the summary keys
    key_steps: Any  # (batch, key heads, blocks)
    summary_steps: Any
    end: Any = tl.constexpr(0)  # see `Call` in hopper/forward.py


Prepared = tuple[Tensor, Tensor | None, Int8 | None]  # the keys and summary keys, in INT8 if that is asked for


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_quantize(k, real_keys, centre, rounded, steps, heads, length, DIM: tl.constexpr, WIDTH: tl.constexpr,
                         BLOCK: tl.constexpr):  # fmt: skip
    block, b, h = place(tl.cdiv(length, BLOCK), heads)
    tokens, dims = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    real = flagged(real_keys, b, h, tokens, tokens < length)
    x = load_rows(k, b, h, tokens, real, dims, DIM).to(tl.float32)
    x = tl.where(real[:, None], x - tl.load(centre + (b * heads + h) * WIDTH + dims)[None, :], 0)
    size = tl.max(tl.where(x == x, tl.abs(x), float("inf")))
    x, step = to_int8(x, size)
    store_rows(rounded, b, h, tokens, tokens < length, dims, WIDTH, x)
    tl.store(steps + tl.program_id(0), step + size * 0)  # a NaN key makes a NaN step


def prepare_keys(problem: Problem) -> Prepared:
    summary_k = problem.summaries[0] if problem.summaries else None
    if not problem.int8:
        return problem.k, summary_k, None
    real = problem.mask.real_keys(problem.k.shape[1])
    centre, _ = sample_moments(problem.k, real)  # softmax ignores any centre, so an estimate is enough
    k, steps = _quantize(problem.k, real, centre, problem.block_size[1])
    summary_steps = steps
    if summary_k is not None:
        summary_k, summary_steps = _quantize(summary_k, None, centre, problem.block_size[1])
    return k, summary_k, Int8(strided(centre), strided(steps), strided(summary_steps))


def _quantize(k: Tensor, real: Tensor | None, centre: Tensor, block: int) -> tuple[Tensor, Tensor]:
    batch, heads, length, dim = k.shape
    rounded = k.new_empty(batch, heads, length, padded(dim), dtype=torch.int8)
    steps = k.new_empty(batch, heads, cdiv(length, block), dtype=torch.float32)
    sparse_attn_quantize[steps.numel()](
        strided(k), strided(real), centre, strided(rounded), steps, heads, length, dim, padded(dim), block, num_warps=8
    )
    return rounded, steps
