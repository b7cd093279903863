"""The operands of attention with both products in 8 bits.

Queries and keys are rotated by a Hadamard matrix, which keeps their products and spreads an outlying channel over all.
Keys are centred first, and have one scale for each block. Values are centred too, and have one for each channel.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..primitives.launch import Kernel
from ..primitives.sample import sample_means
from ..primitives.tiles import ZERO, flagged, load_rows, place, strided, tokens_in
from ..spec import precision
from ..spec.pattern import NARROW, cdiv, padded
from ..spec.problem import Problem

FLIPS = tl.constexpr(precision.FLIPS)
PANEL = tl.constexpr(32)  # channels of the queries and keys that one product takes
RUN = tl.constexpr(NARROW)  # keys that are stored together
QUERY_TILE = 64
RANGE_SPAN, RANGE_TILE = tl.constexpr(256), tl.constexpr(32)  # values that one program reads, and at once
TINY = tl.constexpr(2.0**-100)  # the least range, so that its inverse is finite


class Queries(NamedTuple):
    """In the pattern's order."""

    q: Any  # int8 (batch, heads, slots, padded dim)
    scales: Any  # fp32 (batch, heads, slots)
    offsets: Any  # the same: what centring the keys takes off a row's products


class Table(NamedTuple):
    """Keys, or summary keys, and their values. Each head is contiguous, and padded with zeros to whole blocks."""

    k: Any  # int8 (batch, key heads, runs, panels, RUN, PANEL)
    v: Any  # (batch, key heads, runs, padded dim, RUN), with the keys `in_operand_order`
    scales: Any  # fp32 (batch, key heads, blocks), of the keys


class Channels(NamedTuple):
    """Each is fp32 (batch, key heads, padded dim)."""

    key_means: Any
    value_means: Any
    value_ranges: Any  # the furthest that a value or a summary lies from the mean


class Operands(NamedTuple):
    queries: Queries
    keys: Table
    summaries: Table | None
    channels: Channels


@triton.jit
def in_operand_order(x):
    """Reorders every 16 columns, so that a thread's part of one product is its part of the next one's operand.

    A thread holds columns 2t, 2t + 1, 2t + 8 and 2t + 9 of a result, and 4t to 4t + 3 of an 8-bit operand. The values
    are stored in this order, so the weights never leave their registers.
    """
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


@triton.jit
def nearest_int8(x):
    """Of fp32 numbers within 127. The sum rounds them, and leaves the integer in its lowest byte."""
    return (x + ZERO).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _rotated(x, b, h, tokens, valid, means, HEAD_DIM: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr):
    """WIDTH channels of some rows, times a matrix of signs. With `means`, it is half of what they differ from those."""
    if WIDTH > PANEL:
        low = _rotated(x, b, h, tokens, valid, means, HEAD_DIM, FIRST, WIDTH // 2)
        high = _rotated(x, b, h, tokens, valid, means, HEAD_DIM, FIRST + WIDTH // 2, WIDTH // 2)
        return tl.join(low + high, low - high).reshape(tokens.shape[0], WIDTH)
    else:
        lanes = tl.arange(0, PANEL)
        rows = load_rows(x, b, h, tokens, valid, FIRST + lanes, HEAD_DIM)
        if means is not None:  # halved, so that it fits fp16
            rows = tl.where(valid[:, None], (rows - tl.load(means + FIRST + lanes)[None, :]) * 0.5, 0).to(rows.dtype)
        bits = lanes[:, None] & lanes[None, :]
        odd = (0x6996 >> ((bits ^ bits >> 4) & 15)) ^ (FLIPS >> lanes)[:, None]  # 0x6996: parities
        return tl.dot(rows, (1.0 - 2 * (odd & 1)).to(rows.dtype))


@triton.jit
def _largest(x):
    """Of each row's sizes. A row that is not finite gets NaN, which INT8 cannot carry."""
    size = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1)
    return tl.maximum(size, TINY) + size * 0


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q"])
def sparse_attn_round_queries(
    q, q_order, key_means, queries, heads, group, seqlen_q, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    tile, b, h = place(tl.cdiv(seqlen_q, TILE), heads)
    slots, dims = tile * TILE + tl.arange(0, TILE), tl.arange(0, HEAD_DIM_PADDED)
    tokens, rows = tokens_in(q_order, b, h // group, slots, seqlen_q), (b * heads + h) * seqlen_q + slots
    x = _rotated(q, b, h, tokens, tokens >= 0, None, HEAD_DIM, 0, HEAD_DIM_PADDED)
    scales, inside = _largest(x) * (1 / 127), slots < seqlen_q
    rounded = nearest_int8(x * (1 / scales)[:, None])
    tl.store(queries.q + rows[:, None] * HEAD_DIM_PADDED + dims[None, :], rounded, mask=inside[:, None])
    tl.store(queries.scales + rows, scales, mask=inside)
    mean = tl.load(key_means + (b * heads + h) // group * HEAD_DIM_PADDED + dims)
    offsets = tl.sum(load_rows(q, b, h, tokens, tokens >= 0, dims, HEAD_DIM) * mean[None, :], 1)
    tl.store(queries.offsets + rows, offsets, mask=inside)


@triton.jit
def load_queries(queries, rows, HEAD_DIM_PADDED: tl.constexpr):
    """Returns INT8 rows in panels, and the scale of each. `rows` count through all the heads."""
    pointers, panels = queries.q + rows[:, None] * HEAD_DIM_PADDED, ()
    for first in tl.static_range(0, HEAD_DIM_PADDED, PANEL):
        panels += (tl.load(pointers + first + tl.arange(0, PANEL)[None, :]),)  # type: ignore[assignment]
    return panels, tl.load(queries.scales + rows)


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_value_ranges(
    v, valid_keys, channels, heads, length, VALUE_DIM: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr
):
    span, b, h = place(tl.cdiv(length, RANGE_SPAN), heads)
    dims, largest = tl.arange(0, VALUE_DIM_PADDED), tl.zeros([RANGE_TILE, VALUE_DIM_PADDED], tl.int32)
    own = (b * heads + h) * VALUE_DIM_PADDED + dims
    mean = tl.load(channels.value_means + own)[None, :]
    for start in tl.static_range(0, RANGE_SPAN, RANGE_TILE):
        tokens = span * RANGE_SPAN + start + tl.arange(0, RANGE_TILE)
        valid = flagged(valid_keys, b, h, tokens, tokens < length)
        x = tl.where(valid[:, None], load_rows(v, b, h, tokens, valid, dims, VALUE_DIM) - mean, 0)
        largest = tl.maximum(largest, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)  # as bits, NaN is the largest
    ranges = channels.value_ranges.to(tl.pointer_type(tl.int32), bitcast=True)
    tl.atomic_max(ranges + own, tl.max(largest, 0), sem="relaxed")


@triton.jit
def value_scales(channels, own, LARGEST_VALUE: tl.constexpr):
    """What a stored 1 stands for. It is NaN in a channel with a value that is not finite."""
    ranges = tl.load(channels.value_ranges + own)
    return tl.maximum(ranges, TINY) * (1 / LARGEST_VALUE) + ranges * 0


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_round_operands(
    k, v, valid_keys, channels, table, heads, length, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr, BLOCK: tl.constexpr, LARGEST_VALUE: tl.constexpr,
):  # fmt: skip
    block, b, h = place(tl.cdiv(length, BLOCK), heads)
    head, first, lanes = b * heads + h, tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    tokens, dims = block * BLOCK + lanes, tl.arange(0, HEAD_DIM_PADDED)
    valid = flagged(valid_keys, b, h, tokens, tokens < length)
    x = _rotated(k, b, h, tokens, valid, channels.key_means + head * HEAD_DIM_PADDED, HEAD_DIM, 0, HEAD_DIM_PADDED)
    scale = tl.max(_largest(x.reshape(1, BLOCK * HEAD_DIM_PADDED, can_reorder=True)), 0) * (1 / 127)
    rows = (first + lanes // RUN * RUN) * HEAD_DIM_PADDED + lanes % RUN * PANEL
    columns = dims // PANEL * (RUN * PANEL) + dims % PANEL
    tl.store(table.k + rows[:, None] + columns[None, :], nearest_int8(x * (1 / scale)))
    tl.store(table.scales + tl.program_id(0), scale * (2 / HEAD_DIM_PADDED))  # undoes the halving and both rotations

    value_dims, places = tl.arange(0, VALUE_DIM_PADDED), tl.arange(0, RUN)
    own = head * VALUE_DIM_PADDED + value_dims
    mean, inverse = tl.load(channels.value_means + own), 1 / value_scales(channels, own, LARGEST_VALUE)
    for run in tl.static_range(0, BLOCK, RUN):
        keys = block * BLOCK + run + places
        counts = flagged(valid_keys, b, h, keys, keys < length)
        y = (load_rows(v, b, h, keys, counts, value_dims, VALUE_DIM) - mean[None, :]) * inverse[None, :]
        y = tl.where(counts[:, None], y, 0)
        y = nearest_int8(y) if table.v.dtype.element_ty == tl.int8 else y.to(table.v.dtype.element_ty)
        target = table.v + (first + run) * VALUE_DIM_PADDED + value_dims[:, None] * RUN + places[None, :]
        tl.store(target, in_operand_order(y.T))


def round_operands(problem: Problem) -> Operands:
    """The probes and the forward kernel share the result."""
    if problem.rounded is None:
        sources = [(problem.k, problem.v, problem.valid_keys)]
        sources += [(*problem.summaries[:2], None)] if problem.summaries else []
        # Attention ignores any centre of the keys, and carries one of the values through, so estimates are enough.
        key_means, value_means = (sample_means(x, problem.valid_keys) for x in (problem.k, problem.v))
        channels = Channels(key_means, value_means, value_means.new_zeros(value_means.shape))
        for _, v, valid in sources:
            batch, heads, length, dim = v.shape
            sparse_attn_value_ranges[batch * heads * cdiv(length, RANGE_SPAN.value)](
                strided(v), strided(valid), channels, heads, length, dim, padded(dim)
            )
        keys, *summaries = (_table(problem, channels, *source) for source in sources)
        problem.rounded = Operands(_queries(problem, key_means), keys, summaries[0] if summaries else None, channels)
    return problem.rounded


def _queries(problem: Problem, key_means: Tensor) -> Queries:
    q, (dim, _, width, _), shape = problem.q, problem.head_sizes, (*problem.q.shape[:2], problem.query_slots)
    by_row = (q.new_empty(shape, dtype=torch.float32) for _ in range(2))
    queries = Queries(q.new_empty(*shape, width, dtype=torch.int8), *by_row)
    sparse_attn_round_queries[shape[0] * shape[1] * cdiv(shape[2], QUERY_TILE)](
        strided(q), strided(problem.q_order), key_means, queries, shape[1], problem.group, shape[2], dim, width,
        QUERY_TILE,
    )  # fmt: skip
    return queries


def _table(problem: Problem, channels: Channels, k: Tensor, v: Tensor, valid: Tensor | None) -> Table:
    (batch, heads, length, _), sizes, block = k.shape, problem.head_sizes, problem.block_size[1]
    blocks, run, values = cdiv(length, block), RUN.value, problem.precision.values
    assert values is not None
    table = Table(
        k.new_empty(batch, heads, blocks * block // run, sizes[2] // PANEL.value, run, PANEL.value, dtype=torch.int8),
        v.new_empty(batch, heads, blocks * block // run, sizes[3], run, dtype=values.dtype),
        k.new_empty(batch, heads, blocks, dtype=torch.float32),
    )
    sparse_attn_round_operands[table.scales.numel()](
        strided(k), strided(v), strided(valid), channels, table, heads, length, *sizes, block,
        values.largest_value, num_warps=block // 16,
    )  # fmt: skip
    return table
