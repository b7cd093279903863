"""The forward kernel for Hopper: what a warp group does with one row of the lists, and the launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_compile.kernels.hopper.compat import gl, gluon
from sparse_compile.kernels.hopper.queue import Site, Sizes, programs, run_jobs
from sparse_compile.kernels.hopper.rows import (
    ROWS,
    allocate_rows,
    per_row,
    product_layout,
    publish,
    read_rows,
    row_indices,
    write_rows,
    zero_rows,
)
from sparse_compile.kernels.hopper.softmax import run_tiles
from sparse_compile.kernels.hopper.stream import (
    Config,
    Route,
    can_stream,
    describe,
    open_ring,
    produce_for_pair,
    ready_barriers,
)
from sparse_compile.kernels.pattern import Problem, cdiv
from sparse_compile.kernels.portable import forward as portable
from sparse_compile.kernels.portable.launch import Kernel
from sparse_compile.kernels.portable.lists import (
    OWN_END,
    PARTIAL,
    SUMMARY,
    WHOLE,
    Walk,
    build_lists,
    start_shared_walk,
    start_walk,
    tiles_of,
)
from sparse_compile.kernels.portable.quantize import prepare_keys
from sparse_compile.kernels.portable.tiles import (
    LOG2E,
    NO_MAXIMUM,
    address,
    mask_arguments,
    padded,
    place_of,
    quantize_queries,
    strided,
    tokens_in,
)


class Call(NamedTuple):
    """The kernel's tensors, beside those that it streams."""

    q: Any
    q_order: Any
    int8: Any
    mask: Any
    blocks: Any
    lists: Any
    out: Any
    lse: Any
    # In a while loop, Triton 3.6 loses the constants of nested tuples unless a constant follows them.
    end: Any = gl.constexpr(0)


@gluon.jit
def enter_queries(call, sizes, job, offset, first_turn, C: gl.constexpr):
    """The site and the route of the group `offset` rows into a job. The last pair may lack its second block."""
    tiles = gl.cdiv(sizes.n_q, C.groups * ROWS)
    tile, b, h = place_of(job, tiles, sizes.heads)
    first_row = (tiles - 1 - tile) * (C.groups * ROWS) + offset  # causal attention's longest rows go first
    rows, columns = gl.cdiv(sizes.n_q, C.held_block), gl.cdiv(sizes.n_k, C.block)
    row = (b * sizes.heads + h) * rows + gl.minimum(first_row // C.held_block, rows - 1)
    walk = start_walk(call.lists, row, columns, C.block, C.tile, OWN_END)
    if C.paired:
        exists = (first_row // C.held_block < rows).to(gl.int32)
        walk = Walk(walk.entries, walk.whole * exists, walk.summary * exists, walk.end * exists)
    key_head = h.to(gl.int32) // sizes.group
    site = Site(b, h, key_head.to(gl.int64), sizes.n_q, sizes.n_k, sizes.scale, first_row, row)
    return site, Route(walk, b.to(gl.int32), key_head, sizes.n_k, first_turn)


@gluon.jit
def _load_queries(call, site, C: gl.constexpr):
    return read_rows(call.q, call.q_order, site.b, site.h, site.key_head, site.first, site.n_q, C)


@gluon.jit
def _attend(call, site, queries, shared, route, keys, values, buffers, C: gl.constexpr):
    """One group's output and log-sum-exp. `shared` is the route that it shares with its pair."""
    SCORES: gl.constexpr = product_layout(C.tile, 32 if C.int8 else 16)
    OUTPUT: gl.constexpr = product_layout(C.width)
    query_steps, offset = 1.0, 0.0
    if C.int8:
        dims = gl.arange(0, C.width, gl.SliceLayout(0, queries.type.layout))
        queries, query_steps, offset = quantize_queries(queries, call.int8.centre, site.b, site.key_head, dims)
        query_steps, offset = per_row(query_steps, SCORES), per_row(offset, SCORES)
    publish(buffers[1], queries)
    queries = buffers[1]
    if C.in_registers:
        queries = queries.load(gl.DotOperandLayout(0, SCORES, 4 if C.int8 else 2))

    rows = site.first + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    top = gl.full([ROWS], NO_MAXIMUM, gl.float32, gl.SliceLayout(1, SCORES))
    total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    acc = zero_rows(C.width, OUTPUT)
    if C.paired:
        if shared.walk.end > 0:
            acc, top, total = run_tiles(acc, top, total, queries, query_steps, rows, call, site, shared, keys, values,
                                        shared.walk.whole, shared.walk.end, WHOLE, C)  # fmt: skip
    OWN: gl.constexpr = C.own
    for kind in gl.static_range(PARTIAL, (SUMMARY if C.summaries else WHOLE) + 1):
        first, end = tiles_of(route.walk, kind)
        if first < end:
            acc, top, total = run_tiles(acc, top, total, queries, query_steps, rows, call, site, route, keys, values,
                                        first, end, kind, OWN)  # fmt: skip
    totals = per_row(total, OUTPUT)[:, None]
    return acc * gl.where(totals == 0, 0.0, 1 / totals), (top + gl.log2(total)) * (1 / LOG2E) + offset * site.scale


@gluon.jit
def _store(call, site, results, buffers, C: gl.constexpr):
    out, lse = results
    tokens, dims = row_indices(call.q_order, site.b, site.key_head, site.first, site.n_q, C.width)
    rows = site.first + gl.arange(0, ROWS, lse.type.layout)
    row_tokens = tokens_in(call.q_order, site.b, site.key_head, rows, site.n_q)
    write_rows(call.out, site.b, site.h, tokens, dims, C.dim, out, buffers[0])
    gl.store(address(call.lse, site.b, site.h, row_tokens), lse, mask=row_tokens >= 0)


@gluon.jit
def _attend_once(call, site, shared, route, keys, values, buffers, C: gl.constexpr):
    results = _attend(call, site, _load_queries(call, site, C), shared, route, keys, values, buffers, C)
    _store(call, site, results, buffers, C)


@gluon.jit
def _run_pair(call, sizes, keys, values, buffers, other_buffers, C: gl.constexpr):
    """A pair leaves the ring out of step, so its program takes no second job."""
    site, even = enter_queries(call, sizes, gl.program_id(0), 0, 0, C)
    other_site, odd = enter_queries(call, sizes, gl.program_id(0), ROWS, 0, C)
    walk = start_shared_walk(call.lists, site.row, gl.cdiv(site.n_k, C.block), C.block, C.tile)
    shared = Route(walk, even.batch, even.head, site.n_k, 0)
    even = Route(even.walk, even.batch, even.head, site.n_k, walk.end)
    odd = Route(odd.walk, even.batch, even.head, site.n_k, walk.end + 1)
    ready_barriers()
    gl.warp_specialize(
        [
            (_attend_once, (call, site, shared, even, keys, values, buffers, C)),
            (_attend_once, (call, other_site, shared, odd, keys, values, other_buffers, C)),
            (produce_for_pair, (keys, values, shared, even, odd, C)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _allocate(TYPE: gl.constexpr, C: gl.constexpr):
    """A group's buffers for its output and for its queries."""
    buffer = allocate_rows(C.width, TYPE)
    return buffer, allocate_rows(C.width, gl.int8) if C.int8 else buffer


@Kernel
@gluon.jit(do_not_specialize=["jobs", "heads", "group", "n_q", "n_k"])
def sparse_attn_hopper_forward(k, v, summary_k, summary_v, call, scale, jobs, heads, group, n_q, n_k, C: gl.constexpr):
    sizes = Sizes(scale, jobs, heads, group, n_q, n_k)
    keys, values = open_ring(k, summary_k, C), open_ring(v, summary_v, C)
    buffers = _allocate(v.dtype, C)
    other_buffers = _allocate(v.dtype, C) if C.groups == 2 else buffers
    if C.paired:
        _run_pair(call, sizes, keys, values, buffers, other_buffers, C)
    else:
        run_jobs(enter_queries, _load_queries, _attend, _store, call, sizes, keys, values, buffers, other_buffers, C)


def supports(problem: Problem) -> bool:
    dim = problem.q.shape[3]
    return dim == problem.v.shape[3] and 32 < dim <= 128 and can_stream(problem.k) and can_stream(problem.v)


def fixed_settings(problem: Problem) -> tuple[int, int, int, int, bool, bool]:
    """The first fields of a `Config` for a kernel that holds queries."""
    dim = problem.q.shape[3]
    return dim, padded(dim), *problem.block_size, problem.summaries is not None, problem.int8


def configure(problem: Problem) -> Config:
    """The fastest of the settings that were timed on an H100."""
    fixed, dim, (block_q, block_k) = fixed_settings(problem), problem.q.shape[3], problem.block_size
    frozen = problem.v.dtype == torch.bfloat16
    if dim <= 64:
        return Config(*fixed, tile=block_k, groups=1, stages=2, frozen=frozen, overlap=frozen)
    if block_q == 64:
        return Config(*fixed, tile=64, groups=2, stages=6, in_registers=True, frozen=frozen)
    if block_k == 64:
        return Config(*fixed, tile=64, groups=2, stages=4, in_registers=True, frozen=frozen)
    return Config(*fixed, tile=128, groups=2, stages=3, frozen=frozen, overlap=frozen)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    batch, heads = problem.q.shape[:2]
    config = configure(problem)
    lists = build_lists(problem.blocks, paired=config.paired)
    k, summary_k, int8 = prepared = prepare_keys(problem)
    streamed = (k, problem.v, summary_k, problem.summaries[1] if problem.summaries else None)
    jobs = batch * heads * cdiv(problem.query_slots, 64 * config.groups)
    call = Call(
        strided(problem.q), strided(problem.q_order), int8, mask_arguments(problem.mask), problem.blocks, lists,
        strided(out), strided(lse),
    )  # fmt: skip
    sparse_attn_hopper_forward[programs(jobs, config, out.device)](
        *(describe(x, config) for x in streamed), call, problem.scale, jobs, heads, problem.group,
        problem.query_slots, problem.k.shape[2], config, **config.options,
    )  # fmt: skip
    if config.frozen:
        portable.launch(problem, prepared, lists, out, lse, redo=True)
