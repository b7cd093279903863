"""Statistics of a head from a fixed sample of its tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec import planning
from ..spec.pattern import for_heads, padded
from ..spec.planning import Statistics
from .launch import Kernel
from .tiles import finite, flagged, load_rows, place, scratch_type, strided

SAMPLES = tl.constexpr(planning.SAMPLES)
GOLDEN = tl.constexpr(planning.GOLDEN)
CHANNELS = tl.constexpr(16)  # whose means and variances one program finds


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
def _fill_moments(table, x, real_tokens, b, h, length, part, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """A few channels of all the samples fit in registers, so this waits for memory once."""
    dims = part * CHANNELS + tl.arange(0, CHANNELS)
    rows, real = _load_samples(x, real_tokens, b, h, 0, length, dims, DIM, SAMPLES)
    count = tl.maximum(tl.sum(real.to(tl.float32), 0), 1)
    mean = tl.sum(rows, 0) / count
    rows = tl.where(real[:, None], rows - mean[None, :], 0)
    tl.store(table + WIDTH * WIDTH + dims, mean)
    tl.store(table + (WIDTH + 1) * WIDTH + dims, tl.sum(rows * rows, 0) / count)


@triton.jit
def _fill_covariance(table, x, real_tokens, b, h, length, part, DIM: tl.constexpr, WIDTH: tl.constexpr,
                     ROWS: tl.constexpr, TYPE: tl.constexpr):  # fmt: skip
    TILE: tl.constexpr = min(128, 8192 // WIDTH)
    rows, dims = part * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    mean, count = _means(x, real_tokens, b, h, length, dims, DIM, TILE)
    row_means = tl.sum(tl.where(rows[:, None] == dims[None, :], mean[None, :], 0), 1)
    products = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, SAMPLES, TILE):
        left, real = _load_samples(x, real_tokens, b, h, first, length, rows, DIM, TILE)
        right = _load_samples(x, real_tokens, b, h, first, length, dims, DIM, TILE)[0]
        left = tl.where(real[:, None], left - row_means[None, :], 0)
        products = tl.dot(left.to(TYPE).T, (right - mean[None, :]).to(TYPE), products)
    tl.store(table + rows[:, None] * WIDTH + dims[None, :], products / count)


@triton.jit
def _fill_table(tables, x, real_tokens, head, heads, length, part, DIM: tl.constexpr, WIDTH: tl.constexpr,
                ROWS: tl.constexpr, TYPE: tl.constexpr):  # fmt: skip
    table, b, h = table_of(tables, head, WIDTH), head // heads, head % heads
    if part < WIDTH // CHANNELS:
        _fill_moments(table, x, real_tokens, b, h, length, part, DIM, WIDTH)
    else:
        _fill_covariance(table, x, real_tokens, b, h, length, part - WIDTH // CHANNELS, DIM, WIDTH, ROWS, TYPE)


@Kernel
@triton.jit(do_not_specialize=["batch", "heads", "key_heads", "n_q", "n_k"])
def sparse_attn_statistics(
    q, k, real_queries, real_keys, tables, batch, heads, key_heads, n_q, n_k,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    """The covariances are the last jobs, so a smaller grid leaves them out. They take longest, so they start first."""
    job, table_count = tl.num_programs(0) - 1 - tl.program_id(0), batch * (heads + key_heads)
    head, part = (job % table_count).to(tl.int64), job // table_count
    if head < batch * heads:
        _fill_table(tables.queries, q, real_queries, head, heads, n_q, part, DIM, WIDTH, ROWS, TYPE)
    else:
        _fill_table(tables.keys, k, real_keys, head - batch * heads, key_heads, n_k, part, DIM, WIDTH, ROWS, TYPE)


def sample_means(x: Tensor, real: Tensor | None) -> Tensor:
    """fp32 (batch, heads, padded dim)."""
    batch, heads, length, dim = x.shape
    means = x.new_empty(batch, heads, padded(dim), dtype=torch.float32)
    sparse_attn_sample_means[batch * heads](
        strided(x), strided(real), means, heads, length, dim, padded(dim), num_warps=8
    )
    return means


def sample_statistics(
    q: Tensor, k: Tensor, real_queries: Tensor | None, real: Tensor | None, covariances: bool
) -> Statistics:
    (batch, heads, n_q, dim), (key_heads, n_k) = q.shape, k.shape[1:3]
    width = padded(dim)
    rows = min(64, width)
    tables = Statistics(*(x.new_empty(*x.shape[:2], width + 2, width, dtype=torch.float32) for x in (q, k)))
    parts = width // CHANNELS.value + (width // rows if covariances else 0)
    sparse_attn_statistics[batch * (heads + key_heads) * parts](
        *map(strided, (q, k, for_heads(real_queries, heads), real)), tables, batch, heads, key_heads, n_q, n_k, dim,
        width, rows, scratch_type(q), num_warps=8, num_stages=2,
    )  # fmt: skip
    return tables
