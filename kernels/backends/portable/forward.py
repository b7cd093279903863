"""The forward kernel for every card: one program for each tile of queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...spec.masks import Mask
from ...spec.pattern import cdiv
from ...spec.problem import Problem
from ..common.launch import Kernel
from ..common.lists import (
    GATHERED,
    NARROW,
    PARTIAL,
    SUMMARY,
    SUMMARY_TOKENS,
    WHOLE,
    Lists,
    Loop,
    forward_lists,
    hide_summaries,
    redo_flag,
    start_loop,
    summaries_share,
    summary_bits,
    summary_octaves,
    tile_columns,
    tile_scales,
    tiles_of,
)
from ..common.quantize import Prepared, prepare_keys
from ..common.tiles import (
    LOG2E,
    NO_MAXIMUM,
    address,
    apply_mask,
    load_rows,
    mask_arguments,
    online_softmax,
    place,
    quantize_queries,
    store_rows,
    strided,
    tokens_in,
)
from .exact_rows import attend_exact_rows

REDO_ROWS = tl.constexpr(32)  # rows of the pattern that one program checks


class Keys(NamedTuple):
    """The keys, or the summary keys, as one kernel argument."""

    k: Any
    v: Any


@triton.jit
def load_keys(keys, summaries, b, h, columns, n_k, dims, value_dims, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
              KIND: tl.constexpr, BLOCK_K: tl.constexpr):  # fmt: skip
    source = summaries if KIND == SUMMARY else keys
    length = n_k // min(BLOCK_K, SUMMARY_TOKENS) if KIND == SUMMARY else n_k
    if KIND == WHOLE:
        k = load_rows(source.k, b, h, columns, None, dims, DIM)
        v = load_rows(source.v, b, h, columns, None, value_dims, VALUE_DIM)
    else:
        k = load_rows(source.k, b, h, columns, columns < length, dims, DIM)
        v = load_rows(source.v, b, h, columns, columns < length, value_dims, VALUE_DIM)
    return k, v


@triton.jit
def add_slope(acc, q, slope, b, h, key_head, tokens, factor, DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """acc + factor * q @ slope, in parts that fit beside the tiles in shared memory."""
    for start in tl.range(0, DIM, 32, num_stages=1):
        part = start + tl.arange(0, 32)
        left = load_rows(q, b, h, tokens, tokens >= 0, part, DIM)
        right = load_rows(slope, b, key_head, part, part < DIM, tl.arange(0, acc.shape[1]), VALUE_DIM)
        acc = tl.dot((left * factor).to(right.dtype), right, acc)
    return acc


@triton.jit
def _attend(
    tile, b, h, q, q_order, keys, summaries, slope, int8, mask, lists, out, lse, scale, heads, group, n_q, n_k,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    key_head = h // group
    row = (b * heads + h) * tl.cdiv(n_q, BLOCK_Q) + tile * TILE_Q // BLOCK_Q
    loop = start_loop(lists, row, tl.cdiv(n_k, BLOCK_K), BLOCK_K, TILE_K)
    if BLOCK_K == NARROW:  # the spare entries need a mask
        whole = tl.minimum(tl.maximum(loop.whole, GATHERED * BLOCK_K // TILE_K), loop.summary)
        loop = Loop(loop.entries, whole, loop.summary, loop.end)

    rows, lanes = tile * TILE_Q + tl.arange(0, TILE_Q), tl.arange(0, TILE_K)
    dims, value_dims = tl.arange(0, WIDTH), tl.arange(0, VALUE_WIDTH)
    tokens = tokens_in(q_order, b, key_head, rows, n_q)
    queries = load_rows(q, b, h, tokens, tokens >= 0, dims, DIM)
    offset = tl.zeros([TILE_Q], tl.float32)
    if int8 is not None:
        queries, q_scales, offset = quantize_queries(queries, int8.centre, b, key_head, dims)

    top = tl.full([TILE_Q], NO_MAXIMUM, tl.float32)
    total = tl.zeros([TILE_Q], tl.float32)
    unit = total + scale * LOG2E
    acc = tl.zeros([TILE_Q, VALUE_WIDTH], tl.float32)
    for kind in tl.static_range(PARTIAL, (WHOLE if summaries is None else SUMMARY) + 1):
        first, end = tiles_of(loop, kind)
        if kind == SUMMARY:
            top -= summary_octaves(BLOCK_K)
        kept_top, kept_total = top, total
        for i in range(first, end):
            columns = tile_columns(loop, i, lanes, kind, BLOCK_K)
            k, v = load_keys(
                keys, summaries, b, key_head, columns, n_k, dims, value_dims, DIM, VALUE_DIM, kind, BLOCK_K
            )
            if int8 is None:
                s = tl.dot(queries, k.T)
            else:
                scales = q_scales[:, None] * tile_scales(int8, b, key_head, loop, i, lanes, n_k, kind, BLOCK_K)
                s = tl.dot(queries, k.T, out_dtype=tl.int32).to(tl.float32) * scales
            if kind == PARTIAL:
                s = apply_mask(s, mask, b, h, rows[:, None], columns[None, :], n_q, n_k, scale)
            if kind == SUMMARY:
                s = hide_summaries(s, summary_bits(lists, row, tl.cdiv(n_k, BLOCK_K), loop, i, lanes, BLOCK_K), lanes)
            p, decay, top, total = online_softmax(s, top, total, unit)
            acc = tl.dot(p.to(v.dtype), v, acc * decay[:, None])

    acc = tl.where(total[:, None] == 0, 0, acc / total[:, None])
    if slope is not None:
        share = summaries_share(top, total, kept_top, kept_total)[:, None]
        acc = add_slope(acc, q, slope, b, h, key_head, tokens, share, DIM, VALUE_DIM)
    if summaries is not None:
        top += summary_octaves(BLOCK_K)
    store_rows(out, b, h, tokens, tokens >= 0, value_dims, VALUE_DIM, acc)
    tl.store(address(lse, b, h, tokens), (top + tl.log2(total)) / LOG2E + offset * scale, mask=tokens >= 0)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "n_q", "n_k", "rows_to_check"])
def sparse_attn_forward(
    q, q_order, keys, summaries, slope, int8, mask, lists, out, lse, scale, heads, group, n_q, n_k,
    rows_to_check, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    if rows_to_check is None:
        tile, b, h = place(tl.cdiv(n_q, TILE_Q), heads)
        _attend(tile, b, h, q, q_order, keys, summaries, slope, int8, mask, lists, out, lse, scale, heads,
                group, n_q, n_k, DIM, VALUE_DIM, WIDTH, VALUE_WIDTH, BLOCK_Q, BLOCK_K, TILE_Q, TILE_K)  # fmt: skip
    else:
        rows = tl.program_id(0).to(tl.int64) + tl.arange(0, REDO_ROWS) * tl.num_programs(0)
        if tl.max(tl.load(redo_flag(lists, rows), mask=rows < rows_to_check, other=0), 0) != 0:
            for row in range(tl.program_id(0), rows_to_check, tl.num_programs(0)):
                head = tl.cast(row // tl.cdiv(n_q, BLOCK_Q), tl.int64)
                if tl.load(redo_flag(lists, row)) != 0:
                    _attend(row % tl.cdiv(n_q, BLOCK_Q), head // heads, head % heads, q, q_order, keys, summaries,
                            slope, int8, mask, lists, out, lse, scale, heads, group, n_q, n_k,
                            DIM, VALUE_DIM, WIDTH, VALUE_WIDTH, BLOCK_Q, BLOCK_K, BLOCK_Q, TILE_K)  # fmt: skip


def key_arguments(problem: Problem, prepared: Prepared) -> tuple[Keys, Keys | None]:
    k, summary_k, _ = prepared
    summaries = Keys(strided(summary_k), strided(problem.summaries[1])) if problem.summaries else None
    return Keys(strided(k), strided(problem.v)), summaries


def launch_settings(width: int, block_q: int, mask: Mask) -> dict[str, int]:
    """Sized for the 99 KB of shared memory that the smallest supported cards have."""
    if width > 128:
        return {"TILE_Q": 64, "TILE_K": 32, "num_warps": 4, "num_stages": 2}
    warps = 8 if width * block_q > 128 * 64 else 4
    streams_mask = mask.values is not None and mask.values.shape[2] > 1  # its tiles take shared memory too
    stages = 3 if width <= 64 and not streams_mask else 2
    return {"TILE_Q": block_q, "TILE_K": 64, "num_warps": warps, "num_stages": stages}


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    launch(problem, prepare_keys(problem), forward_lists(problem), out, lse)
    attend_exact_rows(problem, out, lse)


def launch(problem: Problem, prepared: Prepared, lists: Lists, out: Tensor, lse: Tensor, redo: bool = False) -> None:
    """With `redo`, only the rows of the pattern that an earlier kernel flagged."""
    batch, heads = problem.q.shape[:2]
    sizes = problem.head_sizes
    settings = launch_settings(max(sizes), problem.block_size[0], problem.mask)
    programs = batch * heads * cdiv(problem.query_slots, settings["TILE_Q"])
    sparse_attn_forward[cdiv(programs, REDO_ROWS.value) if redo else programs](
        strided(problem.q), strided(problem.q_order), *key_arguments(problem, prepared), strided(problem.slope),
        prepared[2], mask_arguments(problem.mask), lists, strided(out), strided(lse), problem.scale,
        heads, problem.group, problem.query_slots, problem.k.shape[2], programs if redo else None, *sizes,
        *problem.block_size, **settings,
    )  # fmt: skip
