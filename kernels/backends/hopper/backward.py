"""The backward kernels for Hopper: the portable ones' mathematics, on the forward kernel's streams."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...spec.pattern import cdiv, padded
from ...spec.problem import Problem
from ..common.launch import Kernel, sealed
from ..common.lists import (
    PARTIAL,
    SUMMARY,
    WHOLE,
    Loop,
    build_lists,
    start_loop,
    summary_bias,
    tile_start,
    tiles_of,
)
from ..common.tiles import LOG2E, address, apply_mask, mask_arguments, place_of, strided
from ..portable import backward as portable
from ..portable.backward import load_statistics
from . import forward
from .compat import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from .forward import enter_queries
from .rows import (
    ROWS,
    allocate_rows,
    as_operand,
    product_layout,
    publish,
    read_rows,
    row_indices,
    write_rows,
    zero_rows,
)
from .scheduler import Sizes, Work, programs, run_jobs
from .stream import (
    Config,
    Feed,
    acquire,
    can_stream,
    describe,
    locate,
    open_ring,
    release,
    split_heads,
    successor,
)


class Call(NamedTuple):
    """A kernel's tensors, beside those that it streams."""

    first: Any  # the two that it holds: q and d_out, or k and v
    second: Any
    stats: Any
    mask: Any
    blocks: Any
    lists: Any
    first_gradient: Any  # dq, or dk
    second_gradient: Any  # dv


@gluon.jit
def _load_queries(call, work, C: gl.constexpr):
    q = read_rows(call.first, None, work.b, work.h, 0, work.first, work.n_q, C)
    return q, read_rows(call.second, None, work.b, work.h, 0, work.first, work.n_q, C)


@gluon.jit
def _query_gradient(call, work, held, _shared, feed, keys, values, buffers, C: gl.constexpr):
    SCORES: gl.constexpr = product_layout(C.tile)
    OUTPUT: gl.constexpr = product_layout(C.width)
    b, h, scale = work.b, work.h, work.scale

    rows = work.first + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    log_total, delta = load_statistics(call.stats, b, h, rows)
    publish(buffers[0], held[0])
    publish(buffers[1], held[1])
    queries = buffers[0].load(gl.DotOperandLayout(0, SCORES, 2)) if C.in_registers else buffers[0]
    d_rows = buffers[1].load(gl.DotOperandLayout(0, SCORES, 2)) if C.in_registers else buffers[1]
    row_of_blocks = call.blocks + work.row * gl.cdiv(work.n_k, C.block)

    acc = zero_rows(C.width, OUTPUT)
    unused = zero_rows(C.tile, SCORES)
    for kind in gl.static_range(PARTIAL, (SUMMARY if C.summaries else WHOLE) + 1):
        first, end = tiles_of(feed.loop, kind)
        for i in range(first, end):
            next_tile = successor(feed, i, C)
            columns = tile_start(feed.loop, i, kind, C.block, C.tile) + gl.arange(0, C.tile, gl.SliceLayout(0, SCORES))
            k = acquire(keys, feed, i, C)
            product = warpgroup_mma(queries, k.permute((1, 0)), unused, use_acc=False, is_async=True)
            d_product = warpgroup_mma(
                d_rows, acquire(values, feed, i, C).permute((1, 0)), unused, use_acc=False, is_async=True
            )
            s = warpgroup_mma_wait(1, deps=[product])
            if kind == PARTIAL:
                s = apply_mask(s, call.mask, b, h, rows[:, None], columns[None, :], work.n_q, work.n_k, scale)
            if kind == SUMMARY:
                s += summary_bias(row_of_blocks, columns, work.n_k, scale, C.block)[None, :]
            p = gl.exp2(s * (scale * LOG2E) - log_total[:, None])
            ds = p * (warpgroup_mma_wait(0, deps=[d_product]) - delta[:, None])
            ds = as_operand(ds, keys.source.dtype, OUTPUT)
            pending = warpgroup_mma(ds, k, acc, is_async=True)
            release(values, feed, i, next_tile, C)
            acc = warpgroup_mma_wait(0, deps=[pending])
            release(keys, feed, i, next_tile, C)
    return acc * scale


@gluon.jit
def _store_query_gradient(call, work, dq, buffers, C: gl.constexpr):
    tokens, dims = row_indices(None, work.b, work.h, work.first, work.n_q, C.width)
    write_rows(call.first_gradient, work.b, work.h, tokens, dims, C.dim, dq, buffers[0])


@gluon.jit
def _allocate(TYPE: gl.constexpr, C: gl.constexpr):
    return allocate_rows(C.width, TYPE), allocate_rows(C.width, TYPE)


@Kernel
@gluon.jit(do_not_specialize=["jobs", "heads", "group", "n_q", "n_k"])
def sparse_attn_hopper_backward_dq(k, v, summary_k, summary_v, call, scale, jobs, heads, group, n_q, n_k,
                                   C: gl.constexpr):  # fmt: skip
    sizes = Sizes(scale, jobs, heads, group, n_q, n_k)
    keys, values = open_ring(k, summary_k, C), open_ring(v, summary_v, C)
    buffers = _allocate(k.dtype, C)
    run_jobs(enter_queries, _load_queries, _query_gradient, _store_query_gradient, call, sizes, keys, values, buffers,
             _allocate(k.dtype, C) if C.groups == 2 else buffers, C)  # fmt: skip


@gluon.jit
def _enter_keys(call, sizes, job, offset, first_turn, C: gl.constexpr):
    """`sizes.heads` counts key heads here."""
    tile, b, key_head = place_of(job, gl.cdiv(sizes.n_k, C.held_block), sizes.heads)
    query_blocks, row = gl.cdiv(sizes.n_q, C.block), job.to(gl.int64)
    loop = start_loop(call.lists, row, sizes.group * query_blocks, C.block, C.tile)
    loop = Loop(loop.entries, loop.whole, loop.summary, loop.summary)  # the portable kernel does the summaries
    work = Work(
        b, key_head * sizes.group, key_head, sizes.n_q, sizes.n_k, sizes.scale, tile * C.held_block + offset, row
    )
    return work, Feed(loop, b.to(gl.int32), work.h.to(gl.int32), query_blocks * C.block, first_turn)


@gluon.jit
def _load_keys(call, work, C: gl.constexpr):
    k = read_rows(call.first, None, work.b, work.key_head, 0, work.first, work.n_k, C)
    return k, read_rows(call.second, None, work.b, work.key_head, 0, work.first, work.n_k, C)


@gluon.jit
def _prefetch_statistics(stats, work, start, C: gl.constexpr):
    """Into the first-level cache: the registers have no room for them a tile ahead."""
    lanes = gl.arange(0, 2 * C.tile, gl.BlockedLayout([1], [32], [4], [0]))
    pointers = address(stats, work.b, work.h, start + lanes % C.tile) + lanes // C.tile * stats.dim
    gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def _key_gradients(call, work, held, _shared, feed, queries, d_outs, buffers, C: gl.constexpr):
    TYPE: gl.constexpr = queries.source.dtype
    SCORES: gl.constexpr = product_layout(C.tile)
    OUTPUT: gl.constexpr = product_layout(C.width)
    b, scale, k_buffer, v_buffer = work.b, work.scale, buffers[0], buffers[1]

    publish(k_buffer, held[0])
    publish(v_buffer, held[1])
    columns = work.first + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    d_keys, d_values = zero_rows(C.width, OUTPUT), zero_rows(C.width, OUTPUT)
    unused = zero_rows(C.tile, SCORES)
    offsets = gl.arange(0, C.tile, gl.SliceLayout(0, SCORES))
    # The statistics of a group's heads follow each other, so a tile's start indexes them as it is.
    log_totals = address(call.stats, b, work.h, offsets)
    for kind in gl.static_range(PARTIAL, WHOLE + 1):
        first, end = tiles_of(feed.loop, kind)
        upcoming = locate(feed, first, C)
        for i in range(first, end):
            next_tile = successor(feed, i, C)
            start, upcoming = upcoming, locate(feed, i + 1, C)
            q = acquire(queries, feed, i, C)
            product = warpgroup_mma(k_buffer, q.permute((1, 0)), unused, use_acc=False, is_async=True)
            log_total = gl.load(log_totals + start)
            d_out = acquire(d_outs, feed, i, C)
            d_product = warpgroup_mma(v_buffer, d_out.permute((1, 0)), unused, use_acc=False, is_async=True)
            s = warpgroup_mma_wait(1, deps=[product])
            if kind == PARTIAL:
                h, first_row = split_heads(feed, start, C)
                rows = first_row + offsets
                s = apply_mask(
                    s, call.mask, b, h.to(gl.int64), rows[None, :], columns[:, None], work.n_q, work.n_k, scale
                )
            p = gl.exp2(s * (scale * LOG2E) - log_total[None, :])
            delta = gl.load(log_totals + call.stats.dim + start)
            weights = as_operand(p, TYPE, OUTPUT)
            pending_values = warpgroup_mma(weights, d_out, d_values, is_async=True)
            ds = as_operand(p * (warpgroup_mma_wait(1, deps=[d_product]) - delta[None, :]), TYPE, OUTPUT)
            pending_keys = warpgroup_mma(ds, q, d_keys, is_async=True)
            _prefetch_statistics(call.stats, work, upcoming, C)
            d_values = warpgroup_mma_wait(1, deps=[pending_values])
            release(d_outs, feed, i, next_tile, C)
            d_keys = warpgroup_mma_wait(0, deps=[pending_keys])
            release(queries, feed, i, next_tile, C)
    return (d_keys * scale).to(TYPE), d_values.to(TYPE)


@gluon.jit
def _store_key_gradients(call, work, gradients, buffers, C: gl.constexpr):
    tokens, dims = row_indices(None, work.b, work.key_head, work.first, work.n_k, C.width)
    write_rows(call.first_gradient, work.b, work.key_head, tokens, dims, C.dim, gradients[0], buffers[0])
    write_rows(call.second_gradient, work.b, work.key_head, tokens, dims, C.dim, gradients[1], buffers[1])


@Kernel
@gluon.jit(do_not_specialize=["jobs", "key_heads", "group", "n_q", "n_k"])
def sparse_attn_hopper_backward_dkv(q, d_out, call, scale, jobs, key_heads, group, n_q, n_k, C: gl.constexpr):
    sizes = Sizes(scale, jobs, key_heads, group, n_q, n_k)
    queries, d_outs = open_ring(q, None, C), open_ring(d_out, None, C)
    buffers = _allocate(q.dtype, C)
    run_jobs(_enter_keys, _load_keys, _key_gradients, _store_key_gradients, call, sizes, queries, d_outs, buffers,
             _allocate(q.dtype, C) if C.groups == 2 else buffers, C)  # fmt: skip


def supports(problem: Problem) -> bool:
    return forward.supports(problem) and can_stream(problem.q)


def configure_queries(problem: Problem) -> Config:
    fixed, (block_q, block_k) = forward.fixed_settings(problem), problem.block_size
    if block_q == 64 or block_k == 64:
        return Config(*fixed, tile=64, groups=block_q // 64, stages=block_q // 32, in_registers=True)
    return Config(*fixed, tile=128, groups=2, stages=2)


def configure_keys(problem: Problem) -> Config:
    dim, (block_q, block_k) = problem.q.shape[3], problem.block_size
    groups = block_k // 64
    fixed = (dim, padded(dim), block_k, block_q, False, problem.precision.score_bits)
    return Config(*fixed, tile=64, groups=groups, stages=groups + 1, grouped=problem.group > 1)


def query_gradient(problem: Problem, d_out: Tensor, stats: Tensor) -> Tensor:
    batch, heads, n_q, _ = problem.q.shape
    config = configure_queries(problem)
    dq = torch.empty_like(problem.q)
    lists, jobs = build_lists(problem.blocks), batch * heads * cdiv(n_q, config.held_block)
    tensors = strided(problem.q), strided(d_out), strided(stats)
    call = Call(*tensors, mask_arguments(problem.mask), problem.blocks, lists, strided(dq), None)
    sparse_attn_hopper_backward_dq[programs(jobs, config, dq.device)](
        *(describe(x, config) for x in (problem.k, problem.v, *(problem.summaries or (None, None)))), sealed(call),
        problem.scale, jobs, heads, problem.group, n_q, problem.k.shape[2], config, **config.options,
    )  # fmt: skip
    return dq


def key_gradients(problem: Problem, d_out: Tensor, stats: Tensor) -> tuple[Tensor, Tensor]:
    batch, key_heads, n_k, _ = problem.k.shape
    config = configure_keys(problem)
    dk, dv = torch.empty_like(problem.k), torch.empty_like(problem.v)
    lists, jobs = portable.inverted_lists(problem, problem.blocks), batch * key_heads * cdiv(n_k, config.held_block)
    tensors = strided(problem.k), strided(problem.v), strided(stats)
    call = Call(*tensors, mask_arguments(problem.mask), None, lists, strided(dk), strided(dv))
    sparse_attn_hopper_backward_dkv[programs(jobs, config, dk.device)](
        describe(problem.q, config), describe(d_out, config), sealed(call), problem.scale, jobs, key_heads,
        problem.group, problem.q.shape[2], n_k, config, **config.options,
    )  # fmt: skip
    return dk, dv


def backward(problem: Problem, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor) -> list[Tensor]:
    if not can_stream(d_out):  # the gradient of a sum, for one, is a single expanded number
        d_out = d_out.clone(memory_format=torch.contiguous_format)
    stats = portable.row_statistics(problem, out, d_out, lse, d_lse)
    of_summaries = portable.key_gradients(problem, d_out, stats, of_summaries=True) if problem.summaries else ()
    return [query_gradient(problem, d_out, stats), *key_gradients(problem, d_out, stats), *of_summaries]
