"""Statistics of a head from a fixed sample of its tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec import planning
from ...spec.pattern import padded
from .launch import Kernel
from .tiles import (
    finite,
    flagged,
    load_rows,
    place,
    place_of,
    scratch_dtype,
    strided,
)

SAMPLES = tl.constexpr(planning.SAMPLES)
GOLDEN = tl.constexpr(planning.GOLDEN)


@triton.jit
def scatter(i):
    """Numbers in [0, 65536) that cover it evenly for any run of `i`, and follow no grid's period."""
    return (i % 65536).to(tl.int64) * GOLDEN % 65536


@triton.jit
def _load_samples(x, real_tokens, b, h, first, length, dims, DIM: tl.constexpr, COUNT: tl.constexpr):
    """Samples `first` onwards in fp32, with zeros for padding and for what is not finite, and which are real."""
    tokens = scatter(first + tl.arange(0, COUNT)) * length // 65536
    real = flagged(real_tokens, b, h, tokens, tokens < length)
    rows = load_rows(x, b, h, tokens, real, dims, DIM).to(tl.float32)
    return tl.where(finite(rows), rows, 0), real


@triton.jit
def _moments(x, real_tokens, b, h, length, dims, DIM: tl.constexpr, TILE: tl.constexpr):
    """Each channel's mean and mean square, and the count of real samples. The sums end once, after the loop."""
    total, squares = tl.zeros([TILE, dims.shape[0]], tl.float32), tl.zeros([TILE, dims.shape[0]], tl.float32)
    counts = tl.zeros([TILE], tl.float32)
    for first in tl.range(0, SAMPLES, TILE, num_stages=3):
        rows, real = _load_samples(x, real_tokens, b, h, first, length, dims, DIM, TILE)
        total, squares, counts = total + rows, squares + rows * rows, counts + real
    count = tl.maximum(tl.sum(counts, 0), 1)
    return tl.sum(total, 0) / count, tl.sum(squares, 0) / count, count


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_moments(x, real_tokens, means, powers, heads, length, DIM: tl.constexpr, WIDTH: tl.constexpr):
    _, b, h = place(1, heads)
    dims = tl.arange(0, WIDTH)
    mean, power, _ = _moments(x, real_tokens, b, h, length, dims, DIM, min(128, 8192 // WIDTH))
    tl.store(means + (b * heads + h) * WIDTH + dims, mean)
    tl.store(powers + (b * heads + h) * WIDTH + dims, power)


@triton.jit
def _covariance(job, x, real_tokens, table, heads, length, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
                TYPE: tl.constexpr):  # fmt: skip
    TILE: tl.constexpr = min(128, 8192 // WIDTH)
    part, b, h = place_of(job, WIDTH // ROWS, heads)
    rows, dims = part * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    table += (b * heads + h) * (WIDTH + 1) * WIDTH
    mean, _, count = _moments(x, real_tokens, b, h, length, dims, DIM, TILE)
    row_means = tl.sum(tl.where(rows[:, None] == dims[None, :], mean[None, :], 0), 1)
    products = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, SAMPLES, TILE):
        left, real = _load_samples(x, real_tokens, b, h, first, length, rows, DIM, TILE)
        right = _load_samples(x, real_tokens, b, h, first, length, dims, DIM, TILE)[0]
        left = tl.where(real[:, None], left - row_means[None, :], 0)
        products = tl.dot(left.to(TYPE).T, (right - mean[None, :]).to(TYPE), products)
    tl.store(table + rows[:, None] * WIDTH + dims[None, :], products / count)
    tl.store(table + WIDTH * WIDTH + rows, row_means)


@Kernel
@triton.jit(do_not_specialize=["q_jobs", "heads", "key_heads", "n_q", "n_k"])
def sparse_attn_covariances(
    q, k, real_queries, real_keys, q_tables, k_tables, q_jobs, heads, key_heads, n_q, n_k,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) < q_jobs:
        _covariance(tl.program_id(0), q, real_queries, q_tables, heads, n_q, DIM, WIDTH, ROWS, TYPE)
    else:
        _covariance(tl.program_id(0) - q_jobs, k, real_keys, k_tables, key_heads, n_k, DIM, WIDTH, ROWS, TYPE)


def sample_moments(x: Tensor, real: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each channel's mean and mean square: fp32 (batch, heads, padded dim)."""
    batch, heads, length, dim = x.shape
    means, powers = (x.new_empty(batch, heads, padded(dim), dtype=torch.float32) for _ in range(2))
    sparse_attn_moments[batch * heads](
        strided(x), strided(real), means, powers, heads, length, dim, padded(dim), num_warps=8
    )
    return means, powers


def sample_covariances(q: Tensor, k: Tensor, real_queries: Tensor | None, real_keys: Tensor | None) -> list[Tensor]:
    """For each, fp32 (batch, heads, padded dim + 1, padded dim): the covariance of the channels, then their mean."""
    (batch, heads, n_q, dim), (key_heads, n_k) = q.shape, k.shape[1:3]
    width = padded(dim)
    rows = min(64, width)
    tables = [x.new_empty(*x.shape[:2], width + 1, width, dtype=torch.float32) for x in (q, k)]
    sparse_attn_covariances[batch * (heads + key_heads) * width // rows](
        *map(strided, (q, k, real_queries, real_keys)), *tables, batch * heads * width // rows, heads, key_heads,
        n_q, n_k, dim, width, rows, tl.bfloat16 if scratch_dtype(q) == torch.bfloat16 else tl.float32,
        num_warps=8, num_stages=2,
    )  # fmt: skip
    return tables
