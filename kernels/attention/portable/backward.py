"""The backward kernels for every card. dQ follows the pattern, and dK and dV its inverse, so nothing is atomic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.tiles import (
    LOG2E,
    address,
    apply_mask,
    capped,
    dot,
    load_rows,
    mask_arguments,
    place,
    store_rows,
    strided,
    through_cap,
)
from ...spec.pattern import cdiv, padded
from ...spec.problem import Problem
from ..lists import FULL, PARTIAL, Lists, build_lists, kept_keys, start_loop, tile_start, tiles_of


@Kernel
@triton.jit(do_not_specialize=["heads", "seqlen_q"])
def sparse_attn_backward_rows(
    out, d_out, lse, d_lse, stats, heads, seqlen_q, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
    BLOCK_Q: tl.constexpr,
):  # fmt: skip
    block, b, h = place(tl.cdiv(seqlen_q, BLOCK_Q), heads)
    rows, dims = block * BLOCK_Q + tl.arange(0, BLOCK_Q), tl.arange(0, HEAD_DIM_PADDED)
    valid = rows < seqlen_q
    product = load_rows(out, b, h, rows, valid, dims, HEAD_DIM).to(tl.float32) * load_rows(
        d_out, b, h, rows, valid, dims, HEAD_DIM
    )
    delta = tl.sum(product, 1) - tl.load(address(d_lse, b, h, rows), valid, 0.0)
    log_sum = tl.load(address(lse, b, h, rows), valid, -float("inf"))
    target = address(stats, b, h, rows)
    tl.store(target, tl.where(log_sum == -float("inf"), float("inf"), log_sum * LOG2E))
    tl.store(target + stats.dim, delta)


def row_statistics(problem: Problem, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor) -> Tensor:
    """(batch, heads, rows padded to full blocks, 2): the base-2 log-sum-exp, +inf for rows with no key, and delta."""
    batch, heads, seqlen_q, dim = out.shape
    block = problem.block_size[0]
    stats = lse.new_empty(2, batch, heads, cdiv(seqlen_q, block) * block).movedim(0, 3)
    sparse_attn_backward_rows[batch * heads * cdiv(seqlen_q, block)](
        *map(strided, (out, d_out, lse, d_lse, stats)), heads, seqlen_q, dim, padded(dim), block, num_warps=8
    )
    return stats


@triton.jit
def load_statistics(stats, b, h, rows):
    pointers = address(stats, b, h, rows)
    return tl.load(pointers), tl.load(pointers + stats.dim)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k"])
def sparse_attn_backward_dq(
    q, d_out, stats, k, v, mask, narrow_blocks, lists, dq, scale, cap, heads, group, seqlen_q, seqlen_k,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, HELD: tl.constexpr, STREAMED: tl.constexpr,
):  # fmt: skip
    tile, b, h = place(tl.cdiv(seqlen_q, HELD), heads)
    row = (b * heads + h) * tl.cdiv(seqlen_q, BLOCK_Q) + tile * HELD // BLOCK_Q
    loop = start_loop(lists, row, tl.cdiv(seqlen_k, BLOCK_K), BLOCK_K, STREAMED)
    rows = tile * HELD + tl.arange(0, HELD)
    dims, value_dims = tl.arange(0, HEAD_DIM_PADDED), tl.arange(0, VALUE_DIM_PADDED)
    queries = load_rows(q, b, h, rows, rows < seqlen_q, dims, HEAD_DIM)
    d_rows = load_rows(d_out, b, h, rows, rows < seqlen_q, value_dims, VALUE_DIM)
    log_sum, delta = load_statistics(stats, b, h, rows)

    acc = tl.zeros([HELD, HEAD_DIM_PADDED], tl.float32)
    for kind in tl.static_range(PARTIAL, FULL + 1):
        first, end = tiles_of(loop, kind)
        for i in range(first, end):
            columns = tile_start(loop, i, BLOCK_K, STREAMED) + tl.arange(0, STREAMED)
            valid = None if kind == FULL else columns < seqlen_k
            keys = load_rows(k, b, h // group, columns, valid, dims, HEAD_DIM)
            values = load_rows(v, b, h // group, columns, valid, value_dims, VALUE_DIM)
            unmasked = capped(dot(queries, keys.T), cap)
            s = unmasked
            if kind == PARTIAL:
                visible = kept_keys(narrow_blocks, mask, b, h, tile * HELD, columns, seqlen_k)[None, :]
                s = apply_mask(s, mask, b, h, rows[:, None], columns[None, :], seqlen_q, seqlen_k, scale, visible)
            ds = tl.exp2(s * (scale * LOG2E) - log_sum[:, None]) * (dot(d_rows, values.T) - delta[:, None])
            acc = dot(through_cap(ds, unmasked, cap).to(keys.dtype), keys, acc)
    store_rows(dq, b, h, rows, rows < seqlen_q, dims, HEAD_DIM, acc * scale)


@Kernel
@triton.jit(do_not_specialize=["key_heads", "group", "seqlen_q", "seqlen_k"])
def sparse_attn_backward_dkv(
    q, d_out, stats, k, v, mask, narrow_blocks, lists, dk, dv, scale, cap, key_heads, group, seqlen_q, seqlen_k,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, HELD: tl.constexpr, STREAMED: tl.constexpr,
):  # fmt: skip
    tile, b, key_head = place(tl.cdiv(seqlen_k, HELD), key_heads)
    query_blocks = tl.cdiv(seqlen_q, BLOCK_Q)
    row = (b * key_heads + key_head) * tl.cdiv(seqlen_k, BLOCK_K) + tile * HELD // BLOCK_K
    loop = start_loop(lists, row, group * query_blocks, BLOCK_Q, STREAMED)
    columns = tile * HELD + tl.arange(0, HELD)
    dims, value_dims = tl.arange(0, HEAD_DIM_PADDED), tl.arange(0, VALUE_DIM_PADDED)
    keys = load_rows(k, b, key_head, columns, columns < seqlen_k, dims, HEAD_DIM)
    values = load_rows(v, b, key_head, columns, columns < seqlen_k, value_dims, VALUE_DIM)

    d_keys, d_values = tl.zeros([HELD, HEAD_DIM_PADDED], tl.float32), tl.zeros([HELD, VALUE_DIM_PADDED], tl.float32)
    for kind in tl.static_range(PARTIAL, FULL + 1):
        first, end = tiles_of(loop, kind)
        for i in range(first, end):
            start = tile_start(loop, i, BLOCK_Q, STREAMED)  # counted through the group's heads
            h = key_head * group + start // (query_blocks * BLOCK_Q)
            first_row = start % (query_blocks * BLOCK_Q)
            rows = first_row + tl.arange(0, STREAMED)
            queries = load_rows(q, b, h, rows, rows < seqlen_q, dims, HEAD_DIM)
            d_rows = load_rows(d_out, b, h, rows, rows < seqlen_q, value_dims, VALUE_DIM)
            log_sum, delta = load_statistics(stats, b, h, rows)
            unmasked = capped(dot(keys, queries.T), cap)
            s = unmasked
            if kind == PARTIAL:
                visible = kept_keys(narrow_blocks, mask, b, h, first_row, columns, seqlen_k)[:, None]
                s = apply_mask(s, mask, b, h, rows[None, :], columns[:, None], seqlen_q, seqlen_k, scale, visible)
            p = tl.exp2(s * (scale * LOG2E) - log_sum[None, :])
            d_values = dot(p.to(d_rows.dtype), d_rows, d_values)
            ds = p * (dot(values, d_rows.T) - delta[None, :])
            d_keys = dot(through_cap(ds, unmasked, cap).to(queries.dtype), queries, d_keys)
    store_rows(dk, b, key_head, columns, columns < seqlen_k, dims, HEAD_DIM, d_keys * scale)
    store_rows(dv, b, key_head, columns, columns < seqlen_k, value_dims, VALUE_DIM, d_values)


def launch_settings(width: int, is_fp32: bool = False) -> dict[str, int]:
    """A program holds HELD tokens of one side and streams the other past them. Sized for 99 KB of shared memory."""
    if is_fp32:
        tile = 32 if width <= 64 else 16
        return {"HELD": tile, "STREAMED": tile, "num_warps": 2, "num_stages": 1}
    if width > 128:
        return {"HELD": 32, "STREAMED": 32, "num_warps": 4, "num_stages": 1}
    return {"HELD": 64, "STREAMED": 64 if width <= 64 else 32, "num_warps": 4, "num_stages": 2}


def inverted_lists(problem: Problem) -> Lists:
    """For each key block, the query blocks of all the heads that share it."""
    return build_lists(problem.blocks.view(*problem.k.shape[:2], -1, problem.blocks.shape[3]), inverted=True)


def backward(problem: Problem, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor) -> list[Tensor]:
    (batch, heads, seqlen_q, _), (key_heads, seqlen_k), sizes = (
        problem.q.shape,
        problem.k.shape[1:3],
        problem.head_sizes,
    )
    stats = row_statistics(problem, out, d_out, lse, d_lse)
    settings = launch_settings(max(sizes), problem.q.dtype == torch.float32)
    dq, dk, dv = (torch.empty_like(x) for x in (problem.q, problem.k, problem.v))
    tensors = map(strided, (problem.q, d_out, stats, problem.k, problem.v))
    inputs = (*tensors, mask_arguments(problem.mask), strided(problem.narrow_blocks))
    factors = problem.scale, problem.product_cap
    shape = (problem.group, seqlen_q, seqlen_k, *sizes, *problem.block_size)
    sparse_attn_backward_dq[batch * heads * cdiv(seqlen_q, settings["HELD"])](
        *inputs, build_lists(problem.blocks), strided(dq), *factors, heads, *shape, **settings
    )
    sparse_attn_backward_dkv[batch * key_heads * cdiv(seqlen_k, settings["HELD"])](
        *inputs, inverted_lists(problem), strided(dk), strided(dv), *factors, key_heads, *shape, **settings
    )
    return [dq, dk, dv]
