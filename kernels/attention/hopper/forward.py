"""The forward kernel for Hopper: what a warp group does with one row of the lists, and the launch."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...primitives.launch import Kernel, sealed
from ...primitives.tiles import (
    LOG2E,
    NO_MAXIMUM,
    address,
    mask_arguments,
    place_of,
    quantize_queries,
    strided,
    tokens_in,
)
from ...spec.pattern import cdiv, padded
from ...spec.problem import Problem
from ..lists import (
    FULL,
    OWN_END,
    PARTIAL,
    SUMMARY,
    Loop,
    build_lists,
    start_loop,
    summaries_share,
    tiles_of,
)
from ..portable import forward as portable
from ..quantize import prepare
from .compat import gl, gluon, warpgroup_mma
from .rows import (
    ROWS,
    allocate_rows,
    mma_layout,
    per_row,
    publish,
    read_rows,
    row_indices,
    write_rows,
    zero_rows,
)
from .scheduler import Sizes, Work, programs, run_work_tiles
from .softmax import run_tiles
from .stream import (
    Config,
    Feed,
    acquire,
    can_stream,
    describe,
    open_pipeline,
    release,
    successor,
)


class Call(NamedTuple):
    """The kernel's tensors, beside those that it streams."""

    q: Any
    q_order: Any
    int8: Any
    mask: Any
    lists: Any
    active: Any
    results: Any


@gluon.jit
def enter_queries(call, sizes, work_tile, offset, first_turn, C: gl.constexpr):
    """The work and the feed of the group `offset` rows into a work tile. The last pair may lack its second block."""
    tiles = gl.cdiv(sizes.seqlen_q, C.groups * ROWS)
    tile, b, h = place_of(work_tile, tiles, sizes.heads)
    first_row = (tiles - 1 - tile) * (C.groups * ROWS) + offset  # causal attention's longest rows go first
    rows, columns = gl.cdiv(sizes.seqlen_q, C.held_block), gl.cdiv(sizes.seqlen_k, C.block)
    row = (b * sizes.heads + h) * rows + gl.minimum(first_row // C.held_block, rows - 1)
    loop, seqlen_q = start_loop(call.lists, row, columns, C.block, C.tile, OWN_END, C.summaries), sizes.seqlen_q
    if C.paired or C.selective:
        exists = (first_row // C.held_block < rows).to(gl.int32)
        if C.selective:
            exists *= gl.load(call.active + b * sizes.heads + h).to(gl.int32)
            seqlen_q *= exists
        loop = Loop(loop.entries, loop.full * exists, loop.summary * exists, loop.end * exists, loop.first_summary)
    loop = Loop(loop.entries, loop.full if C.partial else 0, loop.summary, loop.end + C.sloped, loop.first_summary)
    key_head = h.to(gl.int32) // sizes.group
    work = Work(b, h, key_head.to(gl.int64), seqlen_q, sizes.seqlen_k, sizes.scale, first_row, row)
    return work, Feed(loop, b.to(gl.int32), key_head, sizes.seqlen_k, first_turn)


@gluon.jit
def _load_queries(call, work, C: gl.constexpr):
    return read_rows(call.q, call.q_order, work.b, work.h, work.key_head, work.first, work.seqlen_q, C)


@gluon.jit
def _times_slope(queries, feed, keys, values, C: gl.constexpr):
    last = feed.loop.end - 1
    nothing = successor(feed, last, C)
    acquire(keys, feed, last, C)
    release(keys, feed, last, nothing, C)
    slope = acquire(values, feed, last, C).slice(0, C.width)
    product = warpgroup_mma(queries, slope, zero_rows(C.width, mma_layout(C.width)), use_acc=False)
    release(values, feed, last, nothing, C)
    return product


@gluon.jit
def _attend(call, work, queries, shared, feed, keys, values, buffers, C: gl.constexpr):
    """One group's output and log-sum-exp. `shared` is the feed that it shares with its pair."""
    SCORES: gl.constexpr = mma_layout(C.tile, 256 // C.score_bits)
    OUTPUT: gl.constexpr = mma_layout(C.width)
    q_scales, offset = 1.0, 0.0
    if C.int8:
        if C.sloped:
            publish(buffers[0], queries)
        dims = gl.arange(0, C.width, gl.SliceLayout(0, queries.type.layout))
        queries, q_scales, offset = quantize_queries(queries, call.int8.centre, work.b, work.key_head, dims)
        q_scales, offset = per_row(q_scales, SCORES), per_row(offset, SCORES)
    publish(buffers[1], queries)
    queries = buffers[1]

    rows = work.first + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    row_max = gl.full([ROWS], NO_MAXIMUM, gl.float32, gl.SliceLayout(1, SCORES))
    row_sum = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    acc = zero_rows(C.width, OUTPUT)
    if C.paired:
        if shared.loop.end > 0:
            acc, row_max, row_sum = run_tiles(
                acc, row_max, row_sum, queries, q_scales, rows, call, work, shared, keys, values, shared.loop.full,
                shared.loop.end, FULL, C,
            )  # fmt: skip
    OWN: gl.constexpr = C.own
    for kind in gl.static_range(PARTIAL if C.partial else FULL, (SUMMARY if C.summaries else FULL) + 1):
        first, end = tiles_of(feed.loop, kind)
        if kind == SUMMARY:
            end -= C.sloped
        kept_max, kept_sum = row_max, row_sum
        if first < end:
            acc, row_max, row_sum = run_tiles(
                acc, row_max, row_sum, queries, q_scales, rows, call, work, feed, keys, values, first, end, kind, OWN,
            )  # fmt: skip
    row_sums = per_row(row_sum, OUTPUT)[:, None]
    acc *= gl.where(row_sums == 0, 0.0, 1 / row_sums)
    share = summaries_share(row_max, row_sum, kept_max, kept_sum)
    if C.sloped:
        acc += per_row(share, OUTPUT)[:, None] * _times_slope(buffers[0], feed, keys, values, C)
    return acc, (row_max + gl.log2(row_sum)) * (1 / LOG2E) + offset * work.scale, share


@gluon.jit
def _store(call, work, results, buffers, C: gl.constexpr):
    out, lse, share = results
    tokens, dims = row_indices(call.q_order, work.b, work.key_head, work.first, work.seqlen_q, C.width)
    rows = work.first + gl.arange(0, ROWS, lse.type.layout)
    row_tokens = tokens_in(call.q_order, work.b, work.key_head, rows, work.seqlen_q)
    write_rows(call.results.out, work.b, work.h, tokens, dims, C.dim, out, buffers[0])
    gl.store(address(call.results.lse, work.b, work.h, row_tokens), lse, mask=row_tokens >= 0)
    if call.results.shares is not None:
        gl.store(address(call.results.shares, work.b, work.h, rows), share, mask=rows < work.seqlen_q)


@gluon.jit
def _any(flags, count):
    lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    found = gl.zeros_like(lanes)
    for start in range(0, count, 128):
        found |= gl.load(flags + start + lanes, mask=start + lanes < count, other=0).to(gl.int32)
    return gl.max(found, 0) != 0


@gluon.jit
def _allocate(TYPE: gl.constexpr, C: gl.constexpr):
    """A group's buffers for its output and for its queries."""
    buffer = allocate_rows(C.width, TYPE)
    return buffer, allocate_rows(C.width, gl.int8) if C.int8 else buffer


@Kernel
@gluon.jit(do_not_specialize=["work_tiles", "heads", "group", "seqlen_q", "seqlen_k"])
def sparse_attn_hopper_forward(
    k, v, summary_k, summary_v, slope, call, scale, work_tiles, heads, group, seqlen_q, seqlen_k, C: gl.constexpr,
):  # fmt: skip
    if C.selective:  # most often no head is active, and a persistent program need not visit every work tile for that
        work_tiles = gl.where(_any(call.active, work_tiles // gl.cdiv(seqlen_q, C.groups * ROWS)), work_tiles, 0)
    sizes = Sizes(scale, work_tiles, heads, group, seqlen_q, seqlen_k)
    keys, values = open_pipeline(k, summary_k, C), open_pipeline(v, summary_v, C, slope)
    buffers = _allocate(v.dtype, C)
    other_buffers = _allocate(v.dtype, C) if C.groups == 2 else buffers
    run_work_tiles(enter_queries, _load_queries, _attend, _store, call, sizes, keys, values, buffers, other_buffers, C)


def supports(problem: Problem) -> bool:
    dim = problem.q.shape[3]
    streamed = (problem.k, problem.v, *(problem.summaries or ())[:2])
    if problem.softcap is not None or problem.q.element_size() > 2 or (problem.is_narrow and not problem.summaries):
        return False
    return dim == problem.v.shape[3] and 32 < dim <= 128 and all(map(can_stream, streamed))


def fixed_settings(problem: Problem) -> tuple[int, int, int, int, bool, int]:
    """The first fields of a `Config` for a kernel that holds queries."""
    dim = problem.q.shape[3]
    return dim, padded(dim), *problem.block_size, problem.summaries is not None, problem.precision.score_bits


def configure(problem: Problem) -> Config:
    """The fastest of the settings that were timed on an H100."""
    fixed, dim, (block_q, block_k) = fixed_settings(problem), problem.q.shape[3], problem.block_size
    frozen = problem.v.dtype == torch.bfloat16
    sloped, tile = problem.slope is not None, 128 if problem.is_narrow else block_k
    if dim <= 64:
        return Config(*fixed, tile=tile, groups=1, stages=2, frozen=frozen, overlap=frozen, sloped=sloped)
    if block_q == 64:
        return Config(*fixed, tile=64, groups=2, stages=6, in_registers=True, frozen=frozen)
    if block_k == 64:
        return Config(*fixed, tile=64, groups=2, stages=4, in_registers=True, frozen=frozen)
    return Config(*fixed, tile=128, groups=2, stages=3, frozen=frozen, overlap=frozen, sloped=sloped)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    batch, heads = problem.q.shape[:2]
    partial = not (problem.is_narrow and problem.mask.is_empty)
    config = dataclasses.replace(configure(problem), selective=problem.active is not None, partial=partial)
    lists = build_lists(problem.blocks, paired=config.paired, problem=problem)
    prepared = prepare(problem)
    streamed = [describe(x, config, by_block=True) for x in (prepared.k, prepared.v)]
    streamed += [describe(x, config) for x in (prepared.summary_k, prepared.summary_v, problem.slope)]
    work_tiles = batch * heads * cdiv(problem.query_slots, 64 * config.groups)
    call = Call(
        strided(problem.q), strided(problem.q_order), prepared.int8, mask_arguments(problem.mask), lists,
        problem.active, portable.result_arguments(problem, out, lse),
    )  # fmt: skip
    sparse_attn_hopper_forward[programs(work_tiles, config, out.device)](
        *streamed, sealed(call), problem.scale, work_tiles, heads, problem.group, problem.query_slots,
        problem.k.shape[2], config, **config.options,
    )  # fmt: skip
    if config.frozen:
        portable.launch(problem, prepared, lists, out, lse, redo=True)
