"""Gathers tokens into their order and pools them, in one pass. Each thread sums a sub-block by itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...attention.lists import SUMMARY_TOKENS
from ...primitives.launch import Kernel
from ...primitives.sample import mean_and_variance
from ...primitives.tiles import (
    LOG2E,
    address,
    finite,
    flagged,
    load_rows,
    place,
    scratch_dtype,
    store_rows,
    strided,
    tokens_in,
)
from ...spec import planning
from ...spec.pattern import cdiv, padded, summary_tokens
from ...spec.planning import Ends, Pooled, Statistics

SUB_BLOCK = tl.constexpr(planning.SUB_BLOCK)
LARGEST_BOOST = tl.constexpr(planning.LARGEST_BOOST)
SMALLEST_SPREAD = tl.constexpr(planning.SMALLEST_SPREAD)
SUBS = tl.constexpr(8)  # sub-blocks to a program
SPAN = tl.constexpr(SUBS.value * planning.SUB_BLOCK)


@triton.jit
def _mark_ends(odd, real_queries, places, b, h, tokens, length, first, last):
    """`places` counts the real tokens up to each one, where there is padding."""
    if places is None:
        place, count = tokens + 1, length
    else:
        place = tl.load(address(places, b, h, tokens), mask=tokens >= 0, other=0)
        count = tl.load(address(places, b, h, length - 1))
    odd = tl.where((place <= first) | (place > count - last), float("inf"), tl.where(finite(odd), odd, 0))
    return tl.where(flagged(real_queries, b, h, tokens, tokens >= 0), odd, -1)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "length", "first", "last"])
def sparse_attn_pool_queries(q, statistics, order, real_queries, places, means, oddness, heads, group, length, first,
                             last, DIM: tl.constexpr, WIDTH: tl.constexpr):  # fmt: skip
    """A row is odd when it is far from its sub-block's mean, or that mean very far from the head's, as keys see it."""
    span, b, h = place(tl.cdiv(length, SPAN), heads)
    subs, dims, members = span * SUBS + tl.arange(0, SUBS), tl.arange(0, WIDTH), tl.arange(0, SUB_BLOCK)[None, :]
    total, rows = tl.zeros([SUBS, WIDTH], tl.float32), ()
    for i in tl.static_range(SUB_BLOCK):
        tokens = tokens_in(order, b, h // group, subs * SUB_BLOCK + i, length)
        rows += (load_rows(q, b, h, tokens, tokens >= 0, dims, DIM),)  # type: ignore[assignment]
        total += rows[i]
    counts = tl.minimum(length - subs * SUB_BLOCK, SUB_BLOCK)
    mean = total / tl.maximum(counts, 1)[:, None]
    store_rows(means, b, h, subs, counts > 0, dims, WIDTH, tl.where(finite(mean), mean, 0))

    centre, variance = mean_and_variance(statistics.queries, b * heads + h, dims)
    weights = mean_and_variance(statistics.keys, (b * heads + h) // group, dims)[1][None, :]
    far = tl.sum(((mean - centre[None, :]) * (mean - centre[None, :]) - 2 * variance[None, :]) * weights, 1)
    odd = tl.zeros([SUBS, SUB_BLOCK], tl.float32)
    for i in tl.static_range(SUB_BLOCK):
        near = tl.sum((rows[i] - mean) * (rows[i] - mean) * weights, 1)
        odd = tl.where(members == i, tl.maximum(near, far)[:, None], odd)
    slots = subs[:, None] * SUB_BLOCK + members
    tokens = tokens_in(order, b, h // group, slots, length)
    odd = _mark_ends(odd, real_queries, places, b, h // group, tokens, length, first, last)
    tl.store(address(oddness, b, h, slots), odd, mask=slots < length)


@triton.jit
def _store_summaries(summaries, b, h, span, length, sums, dims, DIM: tl.constexpr, BLOCK_K: tl.constexpr):
    TOKENS: tl.constexpr = min(BLOCK_K, SUMMARY_TOKENS)
    COUNT: tl.constexpr = SPAN // TOKENS
    rows = span * COUNT + tl.arange(0, COUNT)
    mean = tl.sum(sums.reshape(COUNT, SUBS // COUNT, dims.shape[0]), 1) / TOKENS
    store_rows(summaries, b, h, rows, rows < length // TOKENS, dims, DIM, tl.where(finite(mean), mean, 0))


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "length"])
def sparse_attn_pool_keys(
    k, v, order, real_keys, q_tables, ordered_k, ordered_v, summary_k, summary_v, means, log_masses, log_stakes,
    pinned, scale, heads, group, length,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    span, b, h = place(tl.cdiv(length, SPAN), heads)
    subs, dims, value_dims = span * SUBS + tl.arange(0, SUBS), tl.arange(0, WIDTH), tl.arange(0, VALUE_WIDTH)
    key_sums, squares = tl.zeros([SUBS, WIDTH], tl.float32), tl.zeros([SUBS, WIDTH], tl.float32)
    value_sums = tl.zeros([SUBS, VALUE_WIDTH], tl.float32)
    count, has_first = tl.zeros([SUBS], tl.float32), tl.zeros([SUBS], tl.int1)
    for i in tl.range(SUB_BLOCK, loop_unroll_factor=2):
        slots = subs * SUB_BLOCK + i
        tokens = tokens_in(order, b, h, slots, length)
        key = load_rows(k, b, h, tokens, tokens >= 0, dims, DIM)
        value = load_rows(v, b, h, tokens, tokens >= 0, value_dims, VALUE_DIM)
        real = flagged(real_keys, b, h, tokens, tokens >= 0)
        if order is not None:
            store_rows(ordered_k, b, h, slots, tokens >= 0, dims, DIM, key)
            store_rows(ordered_v, b, h, slots, tokens >= 0, value_dims, VALUE_DIM, value)
        real_key = tl.where(real[:, None], key.to(tl.float32), 0)
        key_sums += real_key
        squares += real_key * real_key
        value_sums += tl.where(real[:, None], value.to(tl.float32), 0)
        count += real.to(tl.float32)
        has_first |= tokens == 0
    _store_summaries(summary_k, b, h, span, length, key_sums, dims, DIM, BLOCK_K)
    _store_summaries(summary_v, b, h, span, length, value_sums, value_dims, VALUE_DIM, BLOCK_K)

    power = tl.zeros([WIDTH], tl.float32)
    for member in range(group):
        query_mean, query_variance = mean_and_variance(q_tables, (b * heads + h) * group + member, dims)
        power += (query_mean * query_mean + query_variance) / group
    mean = key_sums / tl.maximum(count, 1)[:, None]
    variance = tl.abs(squares / tl.maximum(count, 1)[:, None] - mean * mean)
    spread = scale * tl.sqrt(tl.sum(variance * power[None, :], 1))
    sound = finite(spread) & finite(tl.sum(value_sums, 1))

    sub_count = tl.cdiv(length, SUB_BLOCK)
    store_rows(means, b, h, subs, subs < sub_count, dims, WIDTH, tl.where(sound[:, None], mean, 0))
    spread = tl.where(sound, spread, 0)
    log_mass = tl.log2(count) + tl.minimum(spread, LARGEST_BOOST) * LOG2E
    tl.store(address(log_masses, b, h, subs), log_mass, mask=subs < sub_count)
    tl.store(address(log_stakes, b, h, subs), log_mass + tl.log2(spread + SMALLEST_SPREAD), mask=subs < sub_count)
    BLOCKS: tl.constexpr = SPAN // BLOCK_K
    blocks, block_count = span * BLOCKS + tl.arange(0, BLOCKS), tl.cdiv(length, BLOCK_K)
    pin = tl.max((has_first | ~sound).to(tl.int32).reshape(BLOCKS, SUBS // BLOCKS), 1)
    tl.store(pinned + (b * heads + h) * block_count + blocks, pin, mask=blocks < block_count)


def pool_queries(
    q: Tensor, statistics: Statistics, order: Tensor | None, real: Tensor | None, ends: Ends
) -> tuple[Tensor, Tensor]:
    batch, heads, length, dim = q.shape
    means = q.new_empty(batch, heads, cdiv(length, planning.SUB_BLOCK), padded(dim), dtype=scratch_dtype(q))
    oddness = q.new_empty(batch, heads, cdiv(length, 16) * 16, dtype=torch.float32)[..., :length]  # aligned rows
    places = None if real is None else real.cumsum(2, dtype=torch.int32)
    sparse_attn_pool_queries[batch * heads * cdiv(length, SPAN.value)](
        strided(q), statistics, *map(strided, (order, real, places, means, oddness)), heads,
        heads // statistics.keys.shape[1], length, *ends, dim, padded(dim), num_warps=padded(dim) // 32,
    )  # fmt: skip
    return means, oddness


def pool_keys(
    k: Tensor, v: Tensor, statistics: Statistics, order: Tensor | None, real: Tensor | None, scale: float, block: int
) -> Pooled:
    batch, heads, length, dim = k.shape
    subs, width = cdiv(length, planning.SUB_BLOCK), padded(dim)
    ordered_k, ordered_v = (x if order is None else x.new_empty(x.shape) for x in (k, v))
    summary_k, summary_v = (x.new_empty(batch, heads, length // summary_tokens(block), x.shape[3]) for x in (k, v))
    means = k.new_empty(batch, heads, subs, width, dtype=scratch_dtype(k))
    logs = k.new_empty(2, batch, heads, cdiv(subs, 16) * 16, dtype=torch.float32)[..., :subs].unbind()  # aligned rows
    pinned = k.new_empty(batch, heads, cdiv(length, block), dtype=torch.uint8)
    sparse_attn_pool_keys[batch * heads * cdiv(length, SPAN.value)](
        *map(strided, (k, v, order, real)), statistics.queries,
        *map(strided, (ordered_k, ordered_v, summary_k, summary_v, means, *logs)), pinned,
        scale, heads, statistics.queries.shape[1] // heads, length, dim, v.shape[3], width, padded(v.shape[3]), block,
        num_warps=width // 32,
    )  # fmt: skip
    return Pooled(ordered_k, ordered_v, (summary_k, summary_v), means, logs[0], logs[1], pinned.view(torch.bool))
