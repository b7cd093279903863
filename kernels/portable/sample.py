"""Statistics of a head from a fixed sample of its tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_compile.kernels import auto_spec
from sparse_compile.kernels.portable.launch import Kernel
from sparse_compile.kernels.portable.tiles import finite, flagged, load_rows, padded, place, strided

SAMPLES = tl.constexpr(auto_spec.SAMPLES)
GOLDEN = tl.constexpr(auto_spec.GOLDEN)


@triton.jit
def scatter(i):
    """Numbers in [0, 65536) that cover it evenly for any run of `i`, and follow no grid's period."""
    return (i % 65536).to(tl.int64) * GOLDEN % 65536


@triton.jit
def load_samples(x, real_tokens, b, h, first, length, dims, DIM: tl.constexpr, COUNT: tl.constexpr):
    """Samples `first` onwards in fp32, with zeros for padding and for what is not finite, and which are real."""
    tokens = scatter(first + tl.arange(0, COUNT)) * length // 65536
    real = flagged(real_tokens, b, h, tokens, tokens < length)
    rows = load_rows(x, b, h, tokens, real, dims, DIM).to(tl.float32)
    return tl.where(finite(rows), rows, 0), real


@triton.jit
def moments(x, real_tokens, b, h, length, dims, DIM: tl.constexpr, TILE: tl.constexpr):
    total, squares, count = tl.zeros(dims.shape, tl.float32), tl.zeros(dims.shape, tl.float32), 0
    for first in range(0, SAMPLES, TILE):
        rows, real = load_samples(x, real_tokens, b, h, first, length, dims, DIM, TILE)
        total += tl.sum(rows, 0)
        squares += tl.sum(rows * rows, 0)
        count += tl.sum(real.to(tl.int32), 0)
    return total / tl.maximum(count, 1), squares / tl.maximum(count, 1)


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_moments(x, real_tokens, means, powers, heads, length, DIM: tl.constexpr, WIDTH: tl.constexpr):
    _, b, h = place(1, heads)
    dims = tl.arange(0, WIDTH)
    mean, power = moments(x, real_tokens, b, h, length, dims, DIM, 128)
    tl.store(means + (b * heads + h) * WIDTH + dims, mean)
    tl.store(powers + (b * heads + h) * WIDTH + dims, power)


def sample_moments(x: Tensor, real: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each channel's mean and mean square: fp32 (batch, heads, padded dim)."""
    batch, heads, length, dim = x.shape
    means, powers = (x.new_empty(batch, heads, padded(dim), dtype=torch.float32) for _ in range(2))
    sparse_attn_moments[batch * heads](
        strided(x), strided(real), means, powers, heads, length, dim, padded(dim), num_warps=8
    )
    return means, powers
