"""Fixed samples of a head's tokens, and their mean."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec import planning
from ..spec.pattern import padded
from .launch import Kernel
from .tiles import finite, flagged, load_rows, place, strided

SAMPLES = tl.constexpr(planning.SAMPLES)
GOLDEN = tl.constexpr(planning.GOLDEN)


@triton.jit
def scatter(i):
    """Numbers in [0, 65536) that cover it evenly for any run of `i`, and follow no grid's period."""
    return (i & 65535).to(tl.uint32) * GOLDEN & 65535


@triton.jit
def scattered(i, length):
    """Places in [0, length), likewise."""
    return (scatter(i).to(tl.int64) * length >> 16).to(tl.int32)


@triton.jit
def spread_out(i, COUNT: tl.constexpr, length, PHASE: tl.constexpr = 1):
    """A place in the `i`th of COUNT equal stretches, and not the same one: even spacing could follow a period."""
    return ((i * 65536 + scatter(i + PHASE).to(tl.int64)) * length // (COUNT * 65536)).to(tl.int32)


@triton.jit
def load_samples(x, valid_tokens, b, h, first, length, dims, HEAD_DIM: tl.constexpr, COUNT: tl.constexpr):
    """Samples `first` onwards in fp32, with zeros for padding and for what is not finite, and which are real."""
    tokens = scattered(first + tl.arange(0, COUNT), length)
    valid = flagged(valid_tokens, b, h, tokens, tokens < length)
    rows = load_rows(x, b, h, tokens, valid, dims, HEAD_DIM).to(tl.float32)
    return tl.where(finite(rows), rows, 0), valid


@triton.jit
def sampled_means(x, valid_tokens, b, h, length, dims, HEAD_DIM: tl.constexpr, TILE: tl.constexpr):
    """Each channel's mean, and the count of real samples. The sums end once, after the loop."""
    total, counts = tl.zeros([TILE, dims.shape[0]], tl.float32), tl.zeros([TILE], tl.float32)
    for first in tl.range(0, SAMPLES, TILE, num_stages=3):
        rows, valid = load_samples(x, valid_tokens, b, h, first, length, dims, HEAD_DIM, TILE)
        total, counts = total + rows, counts + valid
    count = tl.maximum(tl.sum(counts, 0), 1)
    return tl.sum(total, 0) / count, count


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_sample_means(
    x, valid_tokens, means, heads, length, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr
):
    _, b, h = place(1, heads)
    dims = tl.arange(0, HEAD_DIM_PADDED)
    mean = sampled_means(x, valid_tokens, b, h, length, dims, HEAD_DIM, min(128, 8192 // HEAD_DIM_PADDED))[0]
    tl.store(means + (b * heads + h) * HEAD_DIM_PADDED + dims, mean)


def sample_means(x: Tensor, valid: Tensor | None) -> Tensor:
    """fp32 (batch, heads, padded dim)."""
    batch, heads, length, dim = x.shape
    means = x.new_empty(batch, heads, padded(dim), dtype=torch.float32)
    sparse_attn_sample_means[batch * heads](
        strided(x), strided(valid), means, heads, length, dim, padded(dim), num_warps=8
    )
    return means
