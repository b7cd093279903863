"""The kernel that holds queries and streams keys, for dQ. It runs on the forward kernel's streams."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...primitives.launch import Kernel, sealed
from ...primitives.tiles import LOG2E, apply_mask, mask_arguments, strided
from ...spec.pattern import cdiv
from ...spec.problem import Problem
from ..lists import FULL, PARTIAL, build_lists, kept_keys, tile_start, tiles_of
from ..portable.backward import load_statistics
from .compat import barrier, gl, gluon, warpgroup_mma, warpgroup_mma_wait
from .forward import enter_queries, fixed_settings
from .rows import (
    ROWS,
    allocate_rows,
    as_operand,
    mma_layout,
    publish,
    read_rows,
    row_indices,
    write_rows,
    zero_rows,
)
from .scheduler import Sizes, programs, run_work_tiles
from .stream import Config, acquire, describe, open_pipeline, release, slot_of, successor


class Call(NamedTuple):
    """The kernel's tensors, beside those that it streams."""

    q: Any
    d_out: Any
    stats: Any
    mask: Any
    narrow_blocks: Any
    lists: Any
    dq: Any


@gluon.jit
def _load_queries(call, work, C: gl.constexpr):
    q = read_rows(call.q, None, work.b, work.h, 0, work.first, work.seqlen_q, C)
    return q, read_rows(call.d_out, None, work.b, work.h, 0, work.first, work.seqlen_q, C)


@gluon.jit
def _start_mma(rows, pipeline, feed, i, C: gl.constexpr):
    unused = zero_rows(C.tile, mma_layout(C.tile))
    return warpgroup_mma(rows, acquire(pipeline, feed, i, C).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _weights(product, PENDING: gl.constexpr, call, work, feed, i, rows, log_sum, KIND: gl.constexpr, C: gl.constexpr):
    """Waits for `product`, behind which PENDING more are in flight."""
    if KIND == PARTIAL:
        lanes = gl.arange(0, C.tile, gl.SliceLayout(0, mma_layout(C.tile)))
        columns = tile_start(feed.loop, i, C.block, C.tile) + lanes
        visible = kept_keys(call.narrow_blocks, call.mask, work.b, work.h, work.first, columns, work.seqlen_k)[None, :]
    s = warpgroup_mma_wait(PENDING, deps=[product])
    if KIND == PARTIAL:
        s = apply_mask(
            s, call.mask, work.b, work.h, rows[:, None], columns[None, :], work.seqlen_q, work.seqlen_k, work.scale,
            visible,
        )  # fmt: skip
    return gl.exp2(s * (work.scale * LOG2E) - log_sum[:, None])


@gluon.jit
def _run_tiles(acc, held, call, work, feed, keys, values, first, end, KIND: gl.constexpr, C: gl.constexpr):
    """A tile's last product waits for the next tile, so that the tensor cores have work during its exponentials."""
    TYPE: gl.constexpr = keys.source.dtype
    OUTPUT: gl.constexpr = mma_layout(C.width)
    queries, buffer, rows, log_sum, delta = held
    next_values = successor(feed, first, C)
    product = _start_mma(queries, keys, feed, first, C)
    d_product = _start_mma(buffer, values, feed, first, C)
    p = _weights(product, 1, call, work, feed, first, rows, log_sum, KIND, C)
    ds = as_operand(p * (warpgroup_mma_wait(0, deps=[d_product]) - delta[:, None]), TYPE, OUTPUT)
    release(values, feed, first, next_values, C)
    for i in range(first + 1, end):
        next_keys, next_values = next_values, successor(feed, i, C)
        product = _start_mma(queries, keys, feed, i, C)
        d_product = _start_mma(buffer, values, feed, i, C)
        pending = warpgroup_mma(ds, slot_of(keys, feed, i - 1, C), acc, is_async=True)
        p = _weights(product, 2, call, work, feed, i, rows, log_sum, KIND, C)
        p *= warpgroup_mma_wait(1, deps=[d_product]) - delta[:, None]
        release(values, feed, i, next_values, C)
        acc = warpgroup_mma_wait(0, deps=[pending])
        release(keys, feed, i - 1, next_keys, C)
        ds = as_operand(p, TYPE, OUTPUT)
    acc = warpgroup_mma(ds, slot_of(keys, feed, end - 1, C), acc)
    release(keys, feed, end - 1, next_values, C)
    return acc


@gluon.jit
def _query_gradient(call, work, held, shared, feed, keys, values, buffer, C: gl.constexpr):
    SCORES: gl.constexpr = mma_layout(C.tile)
    rows = work.first + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    inside = gl.minimum(rows, work.seqlen_q - 1) if C.paired else rows  # the last pair may lack its second block
    log_sum, delta = load_statistics(call.stats, work.b, work.h, inside)
    publish(buffer, held[0])
    queries = buffer.load(gl.DotOperandLayout(0, SCORES, 2))
    barrier()
    publish(buffer, held[1])  # dO stays here: in registers it is no faster, and on Triton 3.9 it spills

    acc, rest = zero_rows(C.width, mma_layout(C.width)), (queries, buffer, rows, log_sum, delta)
    if C.paired:
        if shared.loop.end > 0:
            acc = _run_tiles(acc, rest, call, work, shared, keys, values, shared.loop.full, shared.loop.end, FULL, C)
    OWN: gl.constexpr = C.own
    for kind in gl.static_range(PARTIAL, FULL + 1):
        first, end = tiles_of(feed.loop, kind)
        if first < end:
            acc = _run_tiles(acc, rest, call, work, feed, keys, values, first, end, kind, OWN)
    return acc * work.scale


@gluon.jit
def _store_query_gradient(call, work, dq, buffer, C: gl.constexpr):
    tokens, dims = row_indices(None, work.b, work.h, work.first, work.seqlen_q, C.width)
    write_rows(call.dq, work.b, work.h, tokens, dims, C.dim, dq, buffer)


@Kernel
@gluon.jit(do_not_specialize=["work_tiles", "heads", "group", "seqlen_q", "seqlen_k"])
def sparse_attn_hopper_backward_dq(k, v, call, scale, work_tiles, heads, group, seqlen_q, seqlen_k, C: gl.constexpr):
    sizes = Sizes(scale, work_tiles, heads, group, seqlen_q, seqlen_k)
    keys, values = open_pipeline(k, None, C), open_pipeline(v, None, C)
    buffer = allocate_rows(C.width, k.dtype)
    run_work_tiles(
        enter_queries, _load_queries, _query_gradient, _store_query_gradient, call, sizes, keys, values, buffer,
        allocate_rows(C.width, k.dtype) if C.groups == 2 else buffer, C,
    )  # fmt: skip


def configure(problem: Problem) -> Config:
    groups = problem.block_size[0] // ROWS.value
    if groups == 1 and problem.q.shape[3] > 64:  # a pair, as in the forward kernel
        return Config(*fixed_settings(problem), tile=64, groups=2, stages=6)
    return Config(*fixed_settings(problem), tile=64, groups=groups, stages=groups + 2)


def query_gradient(problem: Problem, d_out: Tensor, stats: Tensor) -> Tensor:
    batch, heads, seqlen_q, _ = problem.q.shape
    config = configure(problem)
    dq = torch.empty_like(problem.q)
    lists = build_lists(problem.blocks, paired=config.paired)
    work_tiles = batch * heads * cdiv(seqlen_q, ROWS.value * config.groups)
    tensors = strided(problem.q), strided(d_out), strided(stats)
    call = Call(*tensors, mask_arguments(problem.mask), strided(problem.narrow_blocks), lists, strided(dq))
    sparse_attn_hopper_backward_dq[programs(work_tiles, config, dq.device)](
        describe(problem.k, config), describe(problem.v, config), sealed(call), problem.scale, work_tiles, heads,
        problem.group, seqlen_q, problem.k.shape[2], config, **config.options,
    )  # fmt: skip
    return dq
