"""The kernel that holds keys and streams queries, for dK and dV, and with `dq_sums` for dQ too."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...primitives.launch import Kernel, sealed
from ...primitives.tiles import LOG2E, apply_mask, mask_arguments, place_of, strided
from ...spec.pattern import cdiv, padded
from ...spec.problem import Problem
from ..lists import FULL, PARTIAL, kept_keys, start_loop, tiles_of
from ..portable.backward import inverted_lists
from .compat import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from .dq_sums import add_square, describe_sums, extend_buffers, meet, start_mma
from .rows import (
    ROWS,
    afresh,
    allocate_two,
    as_operand,
    mma_layout,
    publish,
    read_rows,
    row_indices,
    write_rows,
    zero_rows,
)
from .scheduler import Sizes, Work, programs, run_work_tiles
from .stream import (
    Config,
    Feed,
    acquire,
    describe,
    describe_notes,
    locate,
    open_pipeline,
    read_notes,
    release,
    split_heads,
    successor,
)


class Call(NamedTuple):
    """The kernel's tensors, beside those that it streams."""

    k: Any
    v: Any
    mask: Any
    narrow_blocks: Any
    lists: Any
    dk: Any
    dv: Any


@gluon.jit
def _enter_keys(call, sizes, work_tile, offset, first_turn, C: gl.constexpr):
    """`sizes.heads` counts key heads here."""
    tile, b, key_head = place_of(work_tile, gl.cdiv(sizes.seqlen_k, C.held_block), sizes.heads)
    query_blocks, row = gl.cdiv(sizes.seqlen_q, C.block), work_tile.to(gl.int64)
    loop = start_loop(call.lists, row, sizes.group * query_blocks, C.block, C.tile)
    work = Work(
        b,
        key_head * sizes.group,
        key_head,
        sizes.seqlen_q,
        sizes.seqlen_k,
        sizes.scale,
        tile * C.held_block + offset,
        row,
    )
    return work, Feed(loop, b.to(gl.int32), work.h.to(gl.int32), query_blocks * C.block, first_turn)


@gluon.jit
def _load_keys(call, work, C: gl.constexpr):
    k = read_rows(call.k, None, work.b, work.key_head, 0, work.first, work.seqlen_k, C)
    return k, read_rows(call.v, None, work.b, work.key_head, 0, work.first, work.seqlen_k, C)


@gluon.jit
def _key_gradients(call, work, held, _shared, feed, queries, d_outs, buffers, C: gl.constexpr):
    """Each query's log-sum-exp comes as a note on its tile of `queries`, and its delta on that of `d_outs`."""
    TYPE: gl.constexpr = queries.source.dtype
    SCORES: gl.constexpr = mma_layout(C.tile)
    OUTPUT: gl.constexpr = mma_layout(C.width)
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, SCORES)
    b, scale, k, v = work.b, work.scale, buffers[0], buffers[1]

    publish(k, held[0])
    publish(v, held[1])
    if C.in_registers:  # products of 64x64 with both sides in shared memory would use all of its bandwidth
        k = k.load(gl.DotOperandLayout(0, SCORES, 2))
    columns = work.first + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    d_keys, d_values, unused = zero_rows(C.width, OUTPUT), zero_rows(C.width, OUTPUT), zero_rows(C.tile, SCORES)
    for kind in gl.static_range(PARTIAL, FULL + 1):
        first, end = tiles_of(feed.loop, kind)
        upcoming, later_tile = locate(feed, first, C), successor(feed, first, C)
        for i in range(first, end):
            start, upcoming = upcoming, locate(feed, i + 1, C)
            next_tile, later_tile = later_tile, successor(feed, i + 1, C)
            q = acquire(queries, feed, i, C)
            keys = k if C.in_registers else afresh(k, i)
            product = warpgroup_mma(keys, q.permute((1, 0)), unused, use_acc=False, is_async=True)
            d_out = acquire(d_outs, feed, i, C)
            d_product = warpgroup_mma(afresh(v, i), d_out.permute((1, 0)), unused, use_acc=False, is_async=True)
            if kind == PARTIAL:
                h, first_row = split_heads(feed, start, C)
                h, rows = h.to(gl.int64), (first_row + gl.arange(0, C.tile, BY_QUERY))[None, :]
                visible = kept_keys(call.narrow_blocks, call.mask, b, h, first_row, columns, work.seqlen_k)[:, None]
            s = warpgroup_mma_wait(1, deps=[product])
            if kind == PARTIAL:
                s = apply_mask(s, call.mask, b, h, rows, columns[:, None], work.seqlen_q, work.seqlen_k, scale, visible)
            p = gl.exp2(s * (scale * LOG2E) - read_notes(queries, feed, i, BY_QUERY, C)[None, :])
            weights = as_operand(p, TYPE, OUTPUT)
            delta = read_notes(d_outs, feed, i, BY_QUERY, C)[None, :]
            ds = as_operand(p * (warpgroup_mma_wait(0, deps=[d_product]) - delta), TYPE, OUTPUT)
            pending_values = warpgroup_mma(weights, d_out, d_values, is_async=True)
            if C.fused:  # ahead of dK, so that the tensor cores have work while dQ is stored
                pending_queries = start_mma(buffers, ds, i)
            pending_keys = warpgroup_mma(ds, q, d_keys, is_async=True)
            if C.fused:
                d_values, dq = warpgroup_mma_wait(1, deps=[pending_values, pending_queries])
                first_query = (b * queries.notes.shape[1] + work.h) * feed.head_tokens + start
                add_square(buffers, dq, first_query, work.first // ROWS % 2)
            else:
                d_values = warpgroup_mma_wait(1, deps=[pending_values])
            release(d_outs, feed, i, next_tile, C)
            d_keys = warpgroup_mma_wait(0, deps=[pending_keys])
            release(queries, feed, i, next_tile, C)
    if C.fused:
        meet()  # the other group has done with these keys
    return (d_keys * scale).to(TYPE), d_values.to(TYPE)


@gluon.jit
def _store_key_gradients(call, work, gradients, buffers, C: gl.constexpr):
    tokens, dims = row_indices(None, work.b, work.key_head, work.first, work.seqlen_k, C.width)
    write_rows(call.dk, work.b, work.key_head, tokens, dims, C.dim, gradients[0], buffers[0])
    write_rows(call.dv, work.b, work.key_head, tokens, dims, C.dim, gradients[1], buffers[1])


@Kernel
@gluon.jit(do_not_specialize=["work_tiles", "key_heads", "group", "seqlen_q", "seqlen_k"])
def sparse_attn_hopper_backward_dkv(
    q, d_out, log_sums, deltas, sums, call, scale, work_tiles, key_heads, group, seqlen_q, seqlen_k, C: gl.constexpr,
):  # fmt: skip
    sizes = Sizes(scale, work_tiles, key_heads, group, seqlen_q, seqlen_k)
    queries, d_outs = open_pipeline(q, None, C, notes=log_sums), open_pipeline(d_out, None, C, notes=deltas)
    buffers = allocate_two(C.width, q.dtype)
    others = allocate_two(C.width, q.dtype) if C.groups == 2 else buffers
    if C.fused:
        buffers, others = extend_buffers(buffers, others, sums)
    run_work_tiles(_enter_keys, _load_keys, _key_gradients, _store_key_gradients, call, sizes, queries, d_outs, buffers,
             others, C)  # fmt: skip


def configure(problem: Problem, fused: bool) -> Config:
    dim, (block_q, block_k) = problem.q.shape[3], problem.block_size
    groups = block_k // 64
    fixed = (dim, padded(dim), block_k, block_q, False, problem.precision.score_bits)
    has_registers = groups == 1 and dim > 64 and not problem.mask.depends_on_query  # see `Config.options`
    return Config(*fixed, tile=64, groups=groups, stages=groups + 1, in_registers=has_registers,
                  grouped=problem.group > 1, noted=True, fused=fused)  # fmt: skip


def key_gradients(problem: Problem, d_out: Tensor, stats: Tensor, sums: Tensor | None) -> tuple[Tensor, Tensor]:
    """Also adds dQ to `sums`, if they are given."""
    batch, key_heads, seqlen_k, _ = problem.k.shape
    config = configure(problem, sums is not None)
    dk, dv = torch.empty_like(problem.k), torch.empty_like(problem.v)
    lists, work_tiles = inverted_lists(problem), batch * key_heads * cdiv(seqlen_k, config.held_block)
    masks = mask_arguments(problem.mask), strided(problem.narrow_blocks)
    call = Call(strided(problem.k), strided(problem.v), *masks, lists, strided(dk), strided(dv))
    sparse_attn_hopper_backward_dkv[programs(work_tiles, config, dk.device)](
        describe(problem.q, config), describe(d_out, config), *(describe_notes(x, config) for x in stats.unbind(3)),
        None if sums is None else describe_sums(sums), sealed(call), problem.scale, work_tiles, key_heads,
        problem.group, problem.q.shape[2], seqlen_k, config, **config.options,
    )  # fmt: skip
    return dk, dv
