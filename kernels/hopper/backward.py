"""The backward kernels for Hopper: the portable ones' mathematics, on the forward kernel's streams."""

import torch
from torch import Tensor

from sparse_compile.kernels.hopper import forward
from sparse_compile.kernels.hopper.compat import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from sparse_compile.kernels.hopper.forward import Site
from sparse_compile.kernels.hopper.rows import (
    ROWS,
    allocate_rows,
    as_operand,
    hold_rows,
    product_layout,
    row_indices,
    write_rows,
    zero_rows,
)
from sparse_compile.kernels.hopper.stream import (
    Config,
    Route,
    acquire,
    can_stream,
    describe,
    fill,
    open_ring,
    produce,
    release,
    split_heads,
    successor,
)
from sparse_compile.kernels.pattern import Problem, cdiv
from sparse_compile.kernels.portable import backward as portable
from sparse_compile.kernels.portable.backward import load_statistics
from sparse_compile.kernels.portable.launch import Kernel
from sparse_compile.kernels.portable.lists import (
    PARTIAL,
    SUMMARY,
    WHOLE,
    Walk,
    build_lists,
    start_walk,
    summary_bias,
    tile_start,
    tiles_of,
)
from sparse_compile.kernels.portable.tiles import LOG2E, address, apply_mask, mask_arguments, padded, place, strided


@gluon.jit
def _query_gradient(site, mask, route, keys, values, q, d_out, stats, dq, first_row, q_buffer, d_buffer,
                    C: gl.constexpr):  # fmt: skip
    SCORES: gl.constexpr = product_layout(C.tile)
    OUTPUT: gl.constexpr = product_layout(C.width)
    b, h, scale = site.b, site.h, site.scale

    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    log_total, delta = load_statistics(stats, b, h, rows)
    hold_rows(q_buffer, q, b, h, first_row, site.n_q, C.dim)
    hold_rows(d_buffer, d_out, b, h, first_row, site.n_q, C.dim)
    queries = q_buffer.load(gl.DotOperandLayout(0, SCORES, 2)) if C.in_registers else q_buffer
    d_rows = d_buffer.load(gl.DotOperandLayout(0, SCORES, 2)) if C.in_registers else d_buffer

    acc = zero_rows(C.width, OUTPUT)
    unused = zero_rows(C.tile, SCORES)
    for kind in gl.static_range(PARTIAL, (SUMMARY if C.summaries else WHOLE) + 1):
        first, end = tiles_of(route.walk, kind)
        for i in range(first, end):
            next_tile = successor(route, i, C)
            columns = tile_start(route.walk, i, kind, C.block, C.tile) + gl.arange(0, C.tile, gl.SliceLayout(0, SCORES))
            k = acquire(keys, route, i, C)
            product = warpgroup_mma(queries, k.permute((1, 0)), unused, use_acc=False, is_async=True)
            d_product = warpgroup_mma(
                d_rows, acquire(values, route, i, C).permute((1, 0)), unused, use_acc=False, is_async=True
            )
            s = warpgroup_mma_wait(1, deps=[product])
            if kind == PARTIAL:
                s = apply_mask(s, mask, b, h, rows[:, None], columns[None, :], site.n_q, site.n_k, scale)
            if kind == SUMMARY:
                s += summary_bias(site.row_of_blocks, columns, site.n_k, scale, C.block)[None, :]
            p = gl.exp2(s * (scale * LOG2E) - log_total[:, None])
            ds = p * (warpgroup_mma_wait(0, deps=[d_product]) - delta[:, None])
            ds = as_operand(ds, keys.source.dtype, OUTPUT)
            pending = warpgroup_mma(ds, k, acc, is_async=True)
            release(values, route, i, next_tile, C)
            acc = warpgroup_mma_wait(0, deps=[pending])
            release(keys, route, i, next_tile, C)
    tokens, dims = row_indices(None, b, h, first_row, site.n_q, C.width)
    write_rows(dq, b, h, tokens, dims, C.dim, acc * scale, q_buffer)


@Kernel
@gluon.jit(do_not_specialize=["heads", "group", "n_q", "n_k"])
def sparse_attn_hopper_backward_dq(
    k, v, summary_k, summary_v, q, d_out, stats, mask, blocks, lists, dq, scale, heads, group, n_q, n_k,
    C: gl.constexpr,
):  # fmt: skip
    tile, b, h = place(gl.cdiv(n_q, C.groups * ROWS), heads)
    first_row = tile * (C.groups * ROWS)
    row = (b * heads + h) * gl.cdiv(n_q, C.held_block) + first_row // C.held_block
    walk = start_walk(lists, row, gl.cdiv(n_k, C.block), C.block, C.tile)
    site = Site(b, h, h // group, n_q, n_k, scale, blocks + row * gl.cdiv(n_k, C.block), None)
    route = Route(walk, b.to(gl.int32), site.key_head.to(gl.int32), n_k, 0)
    keys, values = open_ring(k, summary_k, C), open_ring(v, summary_v, C)
    fill(keys, values, route, C)
    held = allocate_rows(2 * C.groups, C.width, k.dtype)
    if C.groups == 1:
        _query_gradient(site, mask, route, keys, values, q, d_out, stats, dq, first_row, held.index(0), held.index(1),
                        C)  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_query_gradient, (site, mask, route, keys, values, q, d_out, stats, dq, first_row,
                                   held.index(0), held.index(1), C)),
                (_query_gradient, (site, mask, route, keys, values, q, d_out, stats, dq, first_row + ROWS,
                                   held.index(2), held.index(3), C)),
                (produce, (keys, values, route, C)),
            ],
            [4, 1],
            [240, 24],
        )  # fmt: skip


@gluon.jit
def _key_gradients(site, mask, route, queries, d_outs, k, v, stats, dk, dv, first_column, k_buffer, v_buffer,
                   C: gl.constexpr):  # fmt: skip
    TYPE: gl.constexpr = queries.source.dtype
    SCORES: gl.constexpr = product_layout(C.tile)
    OUTPUT: gl.constexpr = product_layout(C.width)
    b, scale = site.b, site.scale

    hold_rows(k_buffer, k, b, site.key_head, first_column, site.n_k, C.dim)
    hold_rows(v_buffer, v, b, site.key_head, first_column, site.n_k, C.dim)
    columns = first_column + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    d_keys, d_values = zero_rows(C.width, OUTPUT), zero_rows(C.width, OUTPUT)
    unused = zero_rows(C.tile, SCORES)
    offsets = gl.arange(0, C.tile, gl.SliceLayout(0, SCORES))
    # The statistics of a group's heads follow each other, so a tile's start indexes them as it is.
    log_totals = address(stats, b, site.h, offsets)
    for kind in gl.static_range(PARTIAL, WHOLE + 1):
        first, end = tiles_of(route.walk, kind)
        for i in range(first, end):
            next_tile = successor(route, i, C)
            start = tile_start(route.walk, i, kind, C.block, C.tile)
            q = acquire(queries, route, i, C)
            product = warpgroup_mma(k_buffer, q.permute((1, 0)), unused, use_acc=False, is_async=True)
            log_total = gl.load(log_totals + start)
            d_out = acquire(d_outs, route, i, C)
            d_product = warpgroup_mma(v_buffer, d_out.permute((1, 0)), unused, use_acc=False, is_async=True)
            s = warpgroup_mma_wait(1, deps=[product])
            if kind == PARTIAL:
                h, first_row = split_heads(route, start, C)
                rows = first_row + offsets
                s = apply_mask(s, mask, b, h.to(gl.int64), rows[None, :], columns[:, None], site.n_q, site.n_k, scale)
            p = gl.exp2(s * (scale * LOG2E) - log_total[None, :])
            delta = gl.load(log_totals + stats.dim + start)
            weights = as_operand(p, TYPE, OUTPUT)
            pending_values = warpgroup_mma(weights, d_out, d_values, is_async=True)
            ds = as_operand(p * (warpgroup_mma_wait(1, deps=[d_product]) - delta[None, :]), TYPE, OUTPUT)
            pending_keys = warpgroup_mma(ds, q, d_keys, is_async=True)
            d_values = warpgroup_mma_wait(1, deps=[pending_values])
            release(d_outs, route, i, next_tile, C)
            d_keys = warpgroup_mma_wait(0, deps=[pending_keys])
            release(queries, route, i, next_tile, C)
    tokens, dims = row_indices(None, b, site.key_head, first_column, site.n_k, C.width)
    write_rows(dk, b, site.key_head, tokens, dims, C.dim, d_keys * scale, k_buffer)
    write_rows(dv, b, site.key_head, tokens, dims, C.dim, d_values, v_buffer)


@Kernel
@gluon.jit(do_not_specialize=["key_heads", "group", "n_q", "n_k"])
def sparse_attn_hopper_backward_dkv(
    q, d_out, k, v, stats, mask, lists, dk, dv, scale, key_heads, group, n_q, n_k,
    C: gl.constexpr,
):  # fmt: skip
    tile, b, key_head = place(gl.cdiv(n_k, C.groups * ROWS), key_heads)
    first_column = tile * (C.groups * ROWS)
    row = (b * key_heads + key_head) * gl.cdiv(n_k, C.held_block) + first_column // C.held_block
    query_blocks = gl.cdiv(n_q, C.block)
    walk = start_walk(lists, row, group * query_blocks, C.block, C.tile)
    walk = Walk(walk.entries, walk.whole, walk.summary, walk.summary)  # the portable kernel does the summaries
    site = Site(b, key_head * group, key_head, n_q, n_k, scale, None, None)
    route = Route(walk, b.to(gl.int32), site.h.to(gl.int32), query_blocks * C.block, 0)
    queries, d_outs = open_ring(q, None, C), open_ring(d_out, None, C)
    fill(queries, d_outs, route, C)
    held = allocate_rows(2 * C.groups, C.width, q.dtype)
    if C.groups == 1:
        _key_gradients(site, mask, route, queries, d_outs, k, v, stats, dk, dv, first_column,
                       held.index(0), held.index(1), C)  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_key_gradients, (site, mask, route, queries, d_outs, k, v, stats, dk, dv, first_column,
                                  held.index(0), held.index(1), C)),
                (_key_gradients, (site, mask, route, queries, d_outs, k, v, stats, dk, dv, first_column + ROWS,
                                  held.index(2), held.index(3), C)),
                (produce, (queries, d_outs, route, C)),
            ],
            [4, 1],
            [240, 24],
        )  # fmt: skip


def supports(problem: Problem) -> bool:
    return forward.supports(problem) and can_stream(problem.q)


def configure_queries(problem: Problem) -> Config:
    dim, (block_q, block_k) = problem.q.shape[3], problem.block_size
    fixed = (dim, padded(dim), block_q, block_k, problem.summaries is not None)
    if block_q == 64 or block_k == 64:
        return Config(*fixed, tile=64, groups=block_q // 64, stages=block_q // 32, in_registers=True)
    return Config(*fixed, tile=128, groups=2, stages=2)


def configure_keys(problem: Problem) -> Config:
    dim, (block_q, block_k) = problem.q.shape[3], problem.block_size
    groups = block_k // 64
    fixed = (dim, padded(dim), block_k, block_q, False)
    return Config(*fixed, tile=64, groups=groups, stages=groups + 1, grouped=problem.group > 1)


def query_gradient(problem: Problem, d_out: Tensor, stats: Tensor) -> Tensor:
    batch, heads, n_q, _ = problem.q.shape
    config = configure_queries(problem)
    dq = torch.empty_like(problem.q)
    sparse_attn_hopper_backward_dq[batch * heads * cdiv(n_q, 64 * config.groups)](
        *(describe(x, config) for x in (problem.k, problem.v, *(problem.summaries or (None, None)))),
        *map(strided, (problem.q, d_out, stats)), mask_arguments(problem.mask), problem.blocks,
        build_lists(problem.blocks), strided(dq), problem.scale, heads, problem.group, n_q, problem.k.shape[2],
        config, **config.options,
    )  # fmt: skip
    return dq


def key_gradients(problem: Problem, d_out: Tensor, stats: Tensor) -> tuple[Tensor, Tensor]:
    batch, key_heads, n_k, _ = problem.k.shape
    config = configure_keys(problem)
    dk, dv = torch.empty_like(problem.k), torch.empty_like(problem.v)
    sparse_attn_hopper_backward_dkv[batch * key_heads * cdiv(n_k, 64 * config.groups)](
        describe(problem.q, config), describe(d_out, config), *map(strided, (problem.k, problem.v, stats)),
        mask_arguments(problem.mask), portable.inverted_lists(problem, problem.blocks), strided(dk), strided(dv),
        problem.scale, key_heads, problem.group, problem.q.shape[2], n_k, config, **config.options,
    )  # fmt: skip
    return dk, dv


def backward(problem: Problem, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor) -> list[Tensor]:
    if not can_stream(d_out):  # the gradient of a sum, for one, is a single expanded number
        d_out = d_out.clone(memory_format=torch.contiguous_format)
    stats = portable.row_statistics(problem, out, d_out, lse, d_lse)
    of_summaries = portable.key_gradients(problem, d_out, stats, of_summaries=True) if problem.summaries else ()
    return [query_gradient(problem, d_out, stats), *key_gradients(problem, d_out, stats), *of_summaries]
