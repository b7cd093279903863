"""The forward kernel for Hopper. While a tile's softmax runs, the tensor cores finish the tile before it.

bf16 has fp32's range, so its weights need not be under 1. After the first whole tile the running maximum is
frozen, which saves finding it and rescaling the output: a third of the loop's instructions. A row whose later
logits outgrow even that range is flagged, and the portable kernel does it again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_compile.kernels.hopper.compat import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from sparse_compile.kernels.hopper.rows import (
    ROWS,
    allocate_rows,
    as_operand,
    per_row,
    product_layout,
    publish,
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
    produce_for_pair,
    release,
    successor,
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
    redo_flag,
    start_shared_walk,
    start_walk,
    summary_bias,
    tile_start,
    tiles_of,
)
from sparse_compile.kernels.portable.quantize import prepare_keys
from sparse_compile.kernels.portable.tiles import (
    LOG2E,
    NO_MAXIMUM,
    address,
    apply_mask,
    load_rows,
    mask_arguments,
    padded,
    place,
    quantize_queries,
    softmax_step,
    strided,
    tokens_in,
    visible_keys,
)

LARGEST_TOTAL = gl.constexpr(2.0**64)  # leaves as much range again for the values


class Site(NamedTuple):
    """Where a program works, and what it needs to mask its tiles."""

    b: Any
    h: Any
    key_head: Any
    n_q: Any
    n_k: Any
    scale: Any
    row_of_blocks: Any
    redo_flag: Any


@gluon.jit
def _before_product(site, mask, route, int8, i, KIND: gl.constexpr, SCORES: gl.constexpr, C: gl.constexpr):
    """The loads that tile `i`'s softmax needs, started before the wait for its product."""
    start = tile_start(route.walk, i, KIND, C.block, C.tile)
    columns = start + gl.arange(0, C.tile, gl.SliceLayout(0, SCORES))
    by_key, key_step = 0.0, 1.0
    if KIND == PARTIAL:
        by_key = visible_keys(mask, site.b, site.h, columns, site.n_k)[None, :]
    if KIND == SUMMARY:
        by_key = summary_bias(site.row_of_blocks, columns, site.n_k, site.scale, C.block)[None, :]
    if int8 is not None:
        steps = int8.summary_steps if KIND == SUMMARY else int8.key_steps
        key_step = gl.load(address(steps, site.b, site.key_head, start // C.block))
    return columns, by_key, key_step


@gluon.jit
def _logits(s, site, mask, rows, query_steps, loaded, KIND: gl.constexpr):
    """A tile's product, masked, and each row's factor from it to base-2 logits."""
    columns, by_key, key_step = loaded
    unit = gl.full(rows.shape, LOG2E, gl.float32, rows.type.layout) * site.scale
    if s.dtype == gl.int32:
        s = s.to(gl.float32)
        if KIND == WHOLE:
            unit *= query_steps * key_step
        else:
            s *= (query_steps * key_step)[:, None]
    if KIND == PARTIAL:
        s = apply_mask(s, mask, site.b, site.h, rows[:, None], columns[None, :], site.n_q, site.n_k, site.scale, by_key)
    if KIND == SUMMARY:
        s += by_key
    return s, unit


@gluon.jit
def _run_tiles(acc, top, total, queries, query_steps, rows, site, mask, route, keys, values, int8, first, end,
               KIND: gl.constexpr, C: gl.constexpr):  # fmt: skip
    """Add tiles `first` to `end`, which are all of one kind and at least one, to the running softmax."""
    SCORES: gl.constexpr = rows.type.layout.parent
    OUTPUT: gl.constexpr = acc.type.layout
    FROZEN: gl.constexpr = C.frozen and KIND == WHOLE
    unused = zero_rows(C.tile, SCORES, gl.float32 if int8 is None else gl.int32)

    next_keys = successor(route, first, C)
    loaded = _before_product(site, mask, route, int8, first, KIND, SCORES, C)
    s = warpgroup_mma(queries, acquire(keys, route, first, C).permute((1, 0)), unused, use_acc=False)
    release(keys, route, first, next_keys, C)
    s, unit = _logits(s, site, mask, rows, query_steps, loaded, KIND)
    p, decay, top, total = softmax_step(s, top, total, unit)
    weights = as_operand(p, values.source.dtype, OUTPUT)
    if FROZEN:
        acc *= per_row(decay, OUTPUT)[:, None]

    for i in range(first + 1, end):
        next_values, next_keys = next_keys, successor(route, i, C)
        loaded = _before_product(site, mask, route, int8, i, KIND, SCORES, C)
        product = warpgroup_mma(
            queries, acquire(keys, route, i, C).permute((1, 0)), unused, use_acc=False, is_async=True
        )
        if not FROZEN:
            acc *= per_row(decay, OUTPUT)[:, None]
        pending = warpgroup_mma(weights, acquire(values, route, i - 1, C), acc, is_async=True)
        tile = warpgroup_mma_wait(1, deps=[product])
        release(keys, route, i, next_keys, C)
        s, unit = _logits(tile, site, mask, rows, query_steps, loaded, KIND)
        if FROZEN:
            p = gl.exp2(s * unit[:, None] - top[:, None])
            total += gl.sum(p, 1)
        else:
            p, decay, top, total = softmax_step(s, top, total, unit)
        if C.overlap:  # a wait that passes at once, but that the assembler will not lift the next one over
            acquire(values, route, i - 1, C)
        acc = warpgroup_mma_wait(0, deps=[pending])
        release(values, route, i - 1, next_values, C)
        weights = as_operand(p, values.source.dtype, OUTPUT)

    if not FROZEN:
        acc *= per_row(decay, OUTPUT)[:, None]
    acc = warpgroup_mma(weights, acquire(values, route, end - 1, C), acc)
    release(values, route, end - 1, next_keys, C)
    if FROZEN:
        gl.store(site.redo_flag + rows * 0, 1, mask=total > LARGEST_TOTAL)
    return acc, top, total


@gluon.jit
def _attend(site, mask, shared, route, keys, values, q, q_order, int8, out, lse, first_row, buffer, int8_buffer,
            C: gl.constexpr):  # fmt: skip
    """One warp group's rows, from loading the queries to storing the output."""
    SCORES: gl.constexpr = product_layout(C.tile, 16 if int8 is None else 32)
    OUTPUT: gl.constexpr = product_layout(C.width)
    b, h = site.b, site.h

    tokens, dims = row_indices(q_order, b, site.key_head, first_row, site.n_q, C.width)
    queries, query_steps = load_rows(q, b, h, tokens, tokens >= 0, dims, C.dim), 1.0
    if int8 is None:
        publish(buffer, queries)
        queries = buffer
    else:
        queries, query_steps, offset = quantize_queries(queries, int8.centre, b, site.key_head, dims)
        query_steps, offset = per_row(query_steps, SCORES), per_row(offset, SCORES)
        publish(int8_buffer, queries)
        queries = int8_buffer
    if C.in_registers:
        queries = queries.load(gl.DotOperandLayout(0, SCORES, 2 if int8 is None else 4))

    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    top = gl.full([ROWS], NO_MAXIMUM, gl.float32, gl.SliceLayout(1, SCORES))
    total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    acc = zero_rows(C.width, OUTPUT)
    if C.paired:
        if shared.walk.end > 0:
            acc, top, total = _run_tiles(acc, top, total, queries, query_steps, rows, site, mask, shared, keys, values,
                                         int8, shared.walk.whole, shared.walk.end, WHOLE, C)  # fmt: skip
    OWN: gl.constexpr = C.own
    for kind in gl.static_range(PARTIAL, (SUMMARY if C.summaries else WHOLE) + 1):
        first, end = tiles_of(route.walk, kind)
        if first < end:
            acc, top, total = _run_tiles(acc, top, total, queries, query_steps, rows, site, mask, route, keys, values,
                                         int8, first, end, kind, OWN)  # fmt: skip

    tokens, dims = row_indices(q_order, b, site.key_head, first_row, site.n_q, C.width)
    totals = per_row(total, OUTPUT)[:, None]
    write_rows(out, b, h, tokens, dims, C.dim, acc * gl.where(totals == 0, 0.0, 1 / totals), buffer)
    log_total = (top + gl.log2(total)) * (1 / LOG2E)
    if int8 is not None:
        log_total += offset * site.scale
    row_tokens = tokens_in(q_order, b, site.key_head, rows, site.n_q)
    gl.store(address(lse, b, h, row_tokens), log_total, mask=row_tokens >= 0)


@gluon.jit
def _enter(lists, blocks, b, h, first_row, first_turn, scale, heads, group, n_q, n_k, C: gl.constexpr):
    """The site and the route of the group whose rows start at `first_row`. The last pair may lack its second block."""
    rows, columns = gl.cdiv(n_q, C.held_block), gl.cdiv(n_k, C.block)
    row = (b * heads + h) * rows + gl.minimum(first_row // C.held_block, rows - 1)
    walk = start_walk(lists, row, columns, C.block, C.tile, OWN_END)
    exists = (first_row // C.held_block < rows).to(gl.int32)
    walk = Walk(walk.entries, walk.whole * exists, walk.summary * exists, walk.end * exists)
    site = Site(b, h, h // group, n_q, n_k, scale, blocks + row * columns, redo_flag(lists, row))
    return site, Route(walk, b.to(gl.int32), site.key_head.to(gl.int32), n_k, first_turn)


@Kernel
@gluon.jit(do_not_specialize=["heads", "group", "n_q", "n_k"])
def sparse_attn_hopper_forward(
    k, v, summary_k, summary_v, q, q_order, int8, mask, blocks, lists, out, lse, scale, heads, group, n_q, n_k,
    C: gl.constexpr,
):  # fmt: skip
    tiles = gl.cdiv(n_q, C.groups * ROWS)
    tile, b, h = place(tiles, heads)
    first_row = (tiles - 1 - tile) * (C.groups * ROWS)  # causal attention's longest rows go first
    site, route = _enter(lists, blocks, b, h, first_row, 0, scale, heads, group, n_q, n_k, C)
    shared, second_site, second_route = route, site, route
    if C.paired:
        row = (b * heads + h) * gl.cdiv(n_q, ROWS) + first_row // ROWS
        walk = start_shared_walk(lists, row, gl.cdiv(n_k, C.block), C.block, C.tile)
        shared = Route(walk, route.batch, route.head, n_k, 0)
        route = Route(route.walk, route.batch, route.head, n_k, walk.end)
        second_site, second_route = _enter(lists, blocks, b, h, first_row + ROWS, walk.end + 1, scale, heads, group,
                                           n_q, n_k, C)  # fmt: skip

    keys, values = open_ring(k, summary_k, C), open_ring(v, summary_v, C)
    fill(keys, values, route, C)
    buffers = allocate_rows(C.groups, C.width, v.dtype)
    int8_buffers = buffers if int8 is None else allocate_rows(C.groups, C.width, gl.int8)
    if C.groups == 1:
        _attend(site, mask, shared, route, keys, values, q, q_order, int8, out, lse, first_row,
                buffers.index(0), int8_buffers.index(0), C)  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_attend, (site, mask, shared, route, keys, values, q, q_order, int8, out, lse, first_row,
                           buffers.index(0), int8_buffers.index(0), C)),
                (_attend, (second_site, mask, shared, second_route, keys, values, q, q_order, int8, out, lse,
                           first_row + ROWS, buffers.index(1), int8_buffers.index(1), C)),
                (produce_for_pair, (keys, values, shared, route, second_route, C)) if C.paired
                else (produce, (keys, values, route, C)),
            ],
            [4, 1],
            [232, 40] if C.paired else [240, 24],
        )  # fmt: skip


def supports(problem: Problem) -> bool:
    dim = problem.q.shape[3]
    return dim == problem.v.shape[3] and 32 < dim <= 128 and can_stream(problem.k) and can_stream(problem.v)


def configure(problem: Problem) -> Config:
    """The fastest of the settings that were timed on an H100."""
    dim, (block_q, block_k) = problem.q.shape[3], problem.block_size
    fixed = (dim, padded(dim), block_q, block_k, problem.summaries is not None)
    if dim <= 64:
        return Config(*fixed, tile=block_k, groups=1, stages=2)
    frozen = problem.v.dtype == torch.bfloat16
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
    sparse_attn_hopper_forward[batch * heads * cdiv(problem.query_slots, 64 * config.groups)](
        *(describe(x, config) for x in streamed), strided(problem.q), strided(problem.q_order), int8,
        mask_arguments(problem.mask), problem.blocks, lists, strided(out), strided(lse), problem.scale, heads,
        problem.group, problem.query_slots, problem.k.shape[2], config, **config.options,
    )  # fmt: skip
    if config.frozen:
        portable.launch(problem, prepared, lists, out, lse, redo=True)
