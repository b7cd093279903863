"""What ordering needs from a sample of a head: each side's covariance, and how local its attention is."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.sample import SAMPLES, load_samples, sampled_means, scattered
from ...primitives.tiles import LOG2E, NO_MAXIMUM, flagged, load_rows, online_softmax, place, scratch_type, strided
from ...spec import planning
from ...spec.pattern import padded
from ...spec.planning import Description, Statistics

QUERIES = tl.constexpr(planning.LOCALITY_QUERIES)
POSITION_WEIGHT = tl.constexpr(planning.POSITION_WEIGHT)
LARGEST_POSITION_WEIGHT = tl.constexpr(planning.LARGEST_POSITION_WEIGHT)


@triton.jit
def table_of(tables, head, HEAD_DIM_PADDED: tl.constexpr):
    """One head's covariance in the `Statistics`. `head` is counted through the batch."""
    return tables + head * (HEAD_DIM_PADDED + 1) * HEAD_DIM_PADDED


@triton.jit
def _fill_table(
    tables, x, valid_tokens, head, heads, length, part, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
    ROWS: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    TILE: tl.constexpr = min(128, 8192 // HEAD_DIM_PADDED)
    table, b, h = table_of(tables, head, HEAD_DIM_PADDED), head // heads, head % heads
    rows, dims = part * ROWS + tl.arange(0, ROWS), tl.arange(0, HEAD_DIM_PADDED)
    mean, count = sampled_means(x, valid_tokens, b, h, length, dims, HEAD_DIM, TILE)
    row_means = tl.sum(tl.where(rows[:, None] == dims[None, :], mean[None, :], 0), 1)
    products = tl.zeros([ROWS, HEAD_DIM_PADDED], tl.float32)
    for first in range(0, SAMPLES, TILE):
        left, valid = load_samples(x, valid_tokens, b, h, first, length, rows, HEAD_DIM, TILE)
        right = load_samples(x, valid_tokens, b, h, first, length, dims, HEAD_DIM, TILE)[0]
        left = tl.where(valid[:, None], left - row_means[None, :], 0)
        products = tl.dot(left.to(TYPE).T, (right - mean[None, :]).to(TYPE), products)
    tl.store(table + rows[:, None] * HEAD_DIM_PADDED + dims[None, :], products / count)
    tl.store(table + HEAD_DIM_PADDED * HEAD_DIM_PADDED + rows, row_means)


@Kernel
@triton.jit(do_not_specialize=["batch", "heads", "key_heads", "seqlen_q", "seqlen_k"])
def sparse_attn_statistics(
    q, k, valid_keys, tables, batch, heads, key_heads, seqlen_q, seqlen_k, HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr, ROWS: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    table_count = batch * (heads + key_heads)
    head, part = (tl.program_id(0) % table_count).to(tl.int64), tl.program_id(0) // table_count
    if head < batch * heads:
        _fill_table(tables.queries, q, None, head, heads, seqlen_q, part, HEAD_DIM, HEAD_DIM_PADDED, ROWS, TYPE)
    else:
        _fill_table(
            tables.keys,
            k,
            valid_keys,
            head - batch * heads,
            key_heads,
            seqlen_k,
            part,
            HEAD_DIM,
            HEAD_DIM_PADDED,
            ROWS,
            TYPE,
        )


@Kernel
@triton.jit(do_not_specialize=["heads", "start", "height", "width", "cells"])
def sparse_attn_locality(q, k, valid_keys, weights, scale, typical, heads, start, height, width, cells,
                         HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, KEYS: tl.constexpr):  # fmt: skip
    _, b, h = place(1, heads)
    own, dims = scattered(SAMPLES + tl.arange(0, QUERIES), cells), tl.arange(0, HEAD_DIM_PADDED)
    queries, own = load_rows(q, b, h, start + own, None, dims, HEAD_DIM), own[:, None]
    row_max, row_sum = tl.full([QUERIES], NO_MAXIMUM, tl.float32), tl.zeros([QUERIES], tl.float32)
    distances = row_sum
    for first in range(0, SAMPLES, KEYS):
        other = scattered(first + tl.arange(0, KEYS), cells)
        valid = flagged(valid_keys, b, h, start + other, other >= 0)
        s = tl.where(
            valid[None, :], tl.dot(queries, load_rows(k, b, h, start + other, valid, dims, HEAD_DIM).T), -float("inf")
        )
        p, alpha, row_max, row_sum = online_softmax(s, row_max, row_sum, tl.full([QUERIES], LOG2E, tl.float32) * scale)
        other = other[None, :]
        t, y = own // (height * width) - other // (height * width), own // width % height - other // width % height
        x, y, t = (own % width - other % width).to(tl.float32), y.to(tl.float32), t.to(tl.float32)
        distances = distances * alpha + tl.sum(p * (t * t + y * y + x * x), 1)
    locality = tl.sum(distances / row_sum, 0) / (QUERIES * typical)
    weight = POSITION_WEIGHT * tl.sqrt(1 / tl.maximum(tl.where(locality < 1, locality, 1), 1e-4) - 1)
    tl.store(weights + tl.program_id(0), tl.minimum(weight, LARGEST_POSITION_WEIGHT))


def sample_statistics(q: Tensor, k: Tensor, valid: Tensor | None) -> Statistics:
    (batch, heads, seqlen_q, dim), (key_heads, seqlen_k), width = q.shape, k.shape[1:3], padded(q.shape[3])
    rows = min(64, width)
    tables = Statistics(*(x.new_empty(*x.shape[:2], width + 1, width, dtype=torch.float32) for x in (q, k)))
    sparse_attn_statistics[batch * (heads + key_heads) * width // rows](
        *map(strided, (q, k, valid)), tables, batch, heads, key_heads, seqlen_q, seqlen_k, dim, width, rows,
        scratch_type(q), num_warps=8, num_stages=2,
    )  # fmt: skip
    return tables


def position_weights(q: Tensor, k: Tensor, valid: Tensor | None, description: Description) -> Tensor:
    """`q` has the first query head of each group."""
    (batch, heads, _, dim), grid = k.shape, description.grid
    assert grid is not None
    found = k.new_empty(batch, heads, dtype=torch.float32)
    sparse_attn_locality[batch * heads](
        *map(strided, (q, k, valid)), found, description.scale, 2 * planning.grid_variance(grid), heads,
        description.grid_start, *grid[1:], math.prod(grid), dim, padded(dim), KEYS=64,
        num_stages=2 if dim <= 128 else 1,
    )  # fmt: skip
    return found
