"""The forward kernel for Hopper. While a tile's softmax runs, the tensor cores finish the tile before it."""

from typing import Any, NamedTuple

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
    release,
    successor,
)
from sparse_compile.kernels.pattern import Problem, cdiv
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
)


class Site(NamedTuple):
    """Where a program works, and what it needs to mask its tiles."""

    b: Any
    h: Any
    key_head: Any
    n_q: Any
    n_k: Any
    scale: Any
    row_of_blocks: Any


@gluon.jit
def _before_product(site, route, int8, i, KIND: gl.constexpr, SCORES: gl.constexpr, C: gl.constexpr):
    """The loads that tile `i`'s softmax needs, started before the wait for its product."""
    start = tile_start(route.walk, i, KIND, C.block, C.tile)
    columns = start + gl.arange(0, C.tile, gl.SliceLayout(0, SCORES))
    bias, key_step = 0.0, 1.0
    if KIND == SUMMARY:
        bias = summary_bias(site.row_of_blocks, columns, site.n_k, site.scale, C.block)[None, :]
    if int8 is not None:
        steps = int8.summary_steps if KIND == SUMMARY else int8.key_steps
        key_step = gl.load(address(steps, site.b, site.key_head, start // C.block))
    return columns, bias, key_step


@gluon.jit
def _softmax(s, top, total, site, mask, rows, columns, bias, step, KIND: gl.constexpr):
    """`step` is each row's INT8 step times the keys', or None."""
    unit = gl.full(top.shape, 1.0, gl.float32, top.type.layout) * (site.scale * LOG2E)
    if step is not None:
        s = s.to(gl.float32)
        if KIND == WHOLE:
            unit *= step
        else:
            s *= step[:, None]
    if KIND == PARTIAL:
        s = apply_mask(s, mask, site.b, site.h, rows[:, None], columns[None, :], site.n_q, site.n_k, site.scale)
    if KIND == SUMMARY:
        s += bias
    return softmax_step(s, top, total, unit)


@gluon.jit
def _attend(site, mask, route, keys, values, q, q_order, int8, out, lse, first_row, buffer, int8_buffer,
            C: gl.constexpr):  # fmt: skip
    TYPE: gl.constexpr = values.source.dtype
    SCORES: gl.constexpr = product_layout(C.tile, 16 if int8 is None else 32)
    OUTPUT: gl.constexpr = product_layout(C.width)
    b, h, walk = site.b, site.h, route.walk

    tokens, dims = row_indices(q_order, b, site.key_head, first_row, site.n_q, C.width)
    queries = load_rows(q, b, h, tokens, tokens >= 0, dims, C.dim)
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
    unused = zero_rows(C.tile, SCORES, gl.float32 if int8 is None else gl.int32)

    # The first tile has no earlier one to overlap with. It is always masked, which is right for a whole tile too.
    next_keys = successor(route, 0, C)
    columns, bias, key_step = _before_product(site, route, int8, 0, PARTIAL, SCORES, C)
    s = warpgroup_mma(queries, acquire(keys, 0, C).permute((1, 0)), unused, use_acc=False)
    release(keys, route, 0, next_keys, C)
    columns = gl.where(walk.whole < 0, site.n_k, columns)
    p, decay, top, total = _softmax(
        s, top, total, site, mask, rows, columns, bias, None if int8 is None else query_steps * key_step, PARTIAL
    )
    weights = as_operand(p, TYPE, OUTPUT)

    for kind in gl.static_range(PARTIAL, (SUMMARY if C.summaries else WHOLE) + 1):
        first, end = tiles_of(walk, kind)
        for i in range(gl.maximum(first, 1), end):
            next_values, next_keys = next_keys, successor(route, i, C)
            tile_columns, tile_bias, tile_step = _before_product(site, route, int8, i, kind, SCORES, C)
            product = warpgroup_mma(queries, acquire(keys, i, C).permute((1, 0)), unused, use_acc=False, is_async=True)
            acc *= per_row(decay, OUTPUT)[:, None]
            pending = warpgroup_mma(weights, acquire(values, i - 1, C), acc, is_async=True)
            s = warpgroup_mma_wait(1, deps=[product])
            release(keys, route, i, next_keys, C)
            p, decay, top, total = _softmax(
                s, top, total, site, mask, rows, tile_columns, tile_bias, None if int8 is None else query_steps * tile_step,
                kind,
            )  # fmt: skip
            acc, weights = warpgroup_mma_wait(0, deps=[pending, weights])
            release(values, route, i - 1, next_values, C)
            weights = as_operand(p, TYPE, OUTPUT)

    acc = warpgroup_mma(weights, acquire(values, walk.end - 1, C), acc * per_row(decay, OUTPUT)[:, None])
    tokens, dims = row_indices(q_order, b, site.key_head, first_row, site.n_q, C.width)
    totals = per_row(total, OUTPUT)[:, None]
    write_rows(out, b, h, tokens, dims, C.dim, gl.where(totals == 0, 0.0, acc * (1 / totals)), buffer)
    log_total = (top + gl.log2(total)) * (1 / LOG2E)
    if int8 is not None:
        log_total += offset * site.scale
    row_tokens = tokens_in(q_order, b, site.key_head, rows, site.n_q)
    gl.store(address(lse, b, h, row_tokens), log_total, mask=row_tokens >= 0)


@gluon.jit(do_not_specialize=["heads", "group", "n_q", "n_k"])
def sparse_attn_hopper_forward(
    k, v, summary_k, summary_v, q, q_order, int8, mask, blocks, lists, out, lse, scale, heads, group, n_q, n_k,
    C: gl.constexpr,
):  # fmt: skip
    tiles = gl.cdiv(n_q, C.groups * ROWS)
    tile, b, h = place(tiles, heads)
    first_row = (tiles - 1 - tile) * (C.groups * ROWS)  # causal attention's longest rows go first
    row = (b * heads + h) * gl.cdiv(n_q, C.held_block) + first_row // C.held_block
    walk = start_walk(lists, row, gl.cdiv(n_k, C.block), C.block, C.tile)
    # A row with no block of its own gets a first tile that is all hidden, and is marked by `whole` = -1.
    bare = (walk.summary == 0).to(gl.int32)
    walk = Walk(walk.entries, walk.whole - bare, walk.summary + bare, walk.end + bare)

    site = Site(b, h, h // group, n_q, n_k, scale, blocks + row * gl.cdiv(n_k, C.block))
    route = Route(walk, b.to(gl.int32), site.key_head.to(gl.int32), None)
    keys, values = open_ring(k, summary_k, C), open_ring(v, summary_v, C)
    fill(keys, values, route, C)
    buffers = allocate_rows(C.groups, C.width, v.dtype)
    int8_buffers = buffers if int8 is None else allocate_rows(C.groups, C.width, gl.int8)
    if C.groups == 1:
        _attend(site, mask, route, keys, values, q, q_order, int8, out, lse, first_row, buffers.index(0),
                int8_buffers.index(0), C)  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_attend, (site, mask, route, keys, values, q, q_order, int8, out, lse, first_row, buffers.index(0),
                           int8_buffers.index(0), C)),
                (_attend, (site, mask, route, keys, values, q, q_order, int8, out, lse, first_row + ROWS, buffers.index(1),
                           int8_buffers.index(1), C)),
                (produce, (keys, values, route, C)),
            ],
            [4, 1],
            [240, 24],
        )  # fmt: skip


def supports(problem: Problem) -> bool:
    dim = problem.q.shape[3]
    return dim == problem.v.shape[3] and 32 < dim <= 128 and can_stream(problem.k) and can_stream(problem.v)


def configure(problem: Problem) -> Config:
    dim = problem.q.shape[3]
    fixed = (dim, padded(dim), *problem.block_size, problem.summaries is not None)
    if problem.block_size[0] == 64:
        return Config(*fixed, tile=64, groups=1, stages=2, in_registers=True)
    if problem.block_size[1] == 64:
        return Config(*fixed, tile=64, groups=2, stages=4, in_registers=True)
    return Config(*fixed, tile=128, groups=2, stages=2)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    batch, heads = problem.q.shape[:2]
    config = configure(problem)
    k, summary_k, int8 = prepare_keys(problem)
    streamed = (k, problem.v, summary_k, problem.summaries[1] if problem.summaries else None)
    sparse_attn_hopper_forward[(batch * heads * cdiv(problem.query_slots, 64 * config.groups),)](
        *(describe(x, config) for x in streamed), strided(problem.q), strided(problem.q_order), int8,
        mask_arguments(problem.mask), problem.blocks, build_lists(problem.blocks), strided(out), strided(lse),
        problem.scale, heads, problem.group, problem.query_slots, problem.k.shape[2], config, **config.options,
    )  # fmt: skip
