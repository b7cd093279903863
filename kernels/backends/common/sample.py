"""Statistics of a head from a fixed sample of its tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec import planning
from ...spec.pattern import for_heads, padded
from ...spec.planning import Statistics
from .launch import Kernel
from .tiles import (
    finite,
    flagged,
    load_rows,
    place,
    place_of,
    scratch_type,
    strided,
)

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
def spread_out(i, COUNT: tl.constexpr, length):
    """A place in the `i`th of COUNT equal stretches, and not the same one: even spacing could follow a period."""
    return ((i * 65536 + scatter(i + 1).to(tl.int64)) * length // (COUNT * 65536)).to(tl.int32)


@triton.jit
def _load_samples(x, real_tokens, b, h, first, length, dims, DIM: tl.constexpr, COUNT: tl.constexpr):
    """Samples `first` onwards in fp32, with zeros for padding and for what is not finite, and which are real."""
    tokens = scattered(first + tl.arange(0, COUNT), length)
    real = flagged(real_tokens, b, h, tokens, tokens < length)
    rows = load_rows(x, b, h, tokens, real, dims, DIM).to(tl.float32)
    return tl.where(finite(rows), rows, 0), real


@triton.jit
def _means(x, real_tokens, b, h, length, dims, DIM: tl.constexpr, TILE: tl.constexpr):
    """Each channel's mean, and the count of real samples. The sums end once, after the loop."""
    total, counts = tl.zeros([TILE, dims.shape[0]], tl.float32), tl.zeros([TILE], tl.float32)
    for first in tl.range(0, SAMPLES, TILE, num_stages=3):
        rows, real = _load_samples(x, real_tokens, b, h, first, length, dims, DIM, TILE)
        total, counts = total + rows, counts + real
    count = tl.maximum(tl.sum(counts, 0), 1)
    return tl.sum(total, 0) / count, count


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_sample_means(x, real_tokens, means, heads, length, DIM: tl.constexpr, WIDTH: tl.constexpr):
    _, b, h = place(1, heads)
    dims = tl.arange(0, WIDTH)
    mean = _means(x, real_tokens, b, h, length, dims, DIM, min(128, 8192 // WIDTH))[0]
    tl.store(means + (b * heads + h) * WIDTH + dims, mean)


@triton.jit
def table_of(tables, head, WIDTH: tl.constexpr):
    """One head's covariance in the `Statistics`. `head` is counted through the batch."""
    return tables + head * (WIDTH + 2) * WIDTH


@triton.jit
def mean_and_variance(tables, head, dims):
    WIDTH: tl.constexpr = dims.shape[0]
    means = table_of(tables, head, WIDTH) + WIDTH * WIDTH + dims
    return tl.load(means), tl.load(means + WIDTH)


@triton.jit
def _fill_table(job, x, real_tokens, tables, heads, length, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
                TYPE: tl.constexpr):  # fmt: skip
    TILE: tl.constexpr = min(128, 8192 // WIDTH)
    part, b, h = place_of(job, WIDTH // ROWS, heads)
    rows, dims = part * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    table, diagonal = table_of(tables, b * heads + h, WIDTH), rows[:, None] == dims[None, :]
    mean, count = _means(x, real_tokens, b, h, length, dims, DIM, TILE)
    row_means = tl.sum(tl.where(diagonal, mean[None, :], 0), 1)
    products = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, SAMPLES, TILE):
        left, real = _load_samples(x, real_tokens, b, h, first, length, rows, DIM, TILE)
        right = _load_samples(x, real_tokens, b, h, first, length, dims, DIM, TILE)[0]
        left = tl.where(real[:, None], left - row_means[None, :], 0)
        products = tl.dot(left.to(TYPE).T, (right - mean[None, :]).to(TYPE), products)
    tl.store(table + rows[:, None] * WIDTH + dims[None, :], products / count)
    tl.store(table + WIDTH * WIDTH + rows, row_means)
    tl.store(table + (WIDTH + 1) * WIDTH + rows, tl.sum(tl.where(diagonal, products, 0), 1) / count)


@Kernel
@triton.jit(do_not_specialize=["q_jobs", "heads", "key_heads", "n_q", "n_k"])
def sparse_attn_statistics(
    q, k, real_queries, real_keys, tables, q_jobs, heads, key_heads, n_q, n_k,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) < q_jobs:
        _fill_table(tl.program_id(0), q, real_queries, tables.queries, heads, n_q, DIM, WIDTH, ROWS, TYPE)
    else:
        _fill_table(tl.program_id(0) - q_jobs, k, real_keys, tables.keys, key_heads, n_k, DIM, WIDTH, ROWS, TYPE)


def sample_means(x: Tensor, real: Tensor | None) -> Tensor:
    """fp32 (batch, heads, padded dim)."""
    batch, heads, length, dim = x.shape
    means = x.new_empty(batch, heads, padded(dim), dtype=torch.float32)
    sparse_attn_sample_means[batch * heads](
        strided(x), strided(real), means, heads, length, dim, padded(dim), num_warps=8
    )
    return means


def sample_statistics(q: Tensor, k: Tensor, real_queries: Tensor | None, real: Tensor | None) -> Statistics:
    (batch, heads, n_q, dim), (key_heads, n_k) = q.shape, k.shape[1:3]
    width = padded(dim)
    rows = min(64, width)
    tables = Statistics(*(x.new_empty(*x.shape[:2], width + 2, width, dtype=torch.float32) for x in (q, k)))
    sparse_attn_statistics[batch * (heads + key_heads) * width // rows](
        *map(strided, (q, k, for_heads(real_queries, heads), real)), tables, batch * heads * width // rows, heads,
        key_heads, n_q, n_k, dim, width, rows, scratch_type(q), num_warps=8, num_stages=2,
    )  # fmt: skip
    return tables
