"""The forward kernel for every card: one program for each tile of queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...spec.pattern import cdiv, padded
from ...spec.problem import Problem
from ..common.launch import Kernel
from ..common.lists import (
    PARTIAL,
    SUMMARY,
    SUMMARY_TOKENS,
    WHOLE,
    Lists,
    build_lists,
    redo_flag,
    start_loop,
    summary_bias,
    tile_start,
    tiles_of,
)
from ..common.quantize import Int8, Prepared, prepare_keys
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

REDO_ROWS = tl.constexpr(32)  # rows of the pattern that one program checks


class Keys(NamedTuple):
    """The keys, or the summary keys, as one kernel argument."""

    k: Any
    v: Any


@triton.jit
def load_keys(keys, summaries, b, h, columns, n_k, dims, value_dims, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
              KIND: tl.constexpr):  # fmt: skip
    source = summaries if KIND == SUMMARY else keys
    length = n_k // SUMMARY_TOKENS if KIND == SUMMARY else n_k
    if KIND == WHOLE:
        k = load_rows(source.k, b, h, columns, None, dims, DIM)
        v = load_rows(source.v, b, h, columns, None, value_dims, VALUE_DIM)
    else:
        k = load_rows(source.k, b, h, columns, columns < length, dims, DIM)
        v = load_rows(source.v, b, h, columns, columns < length, value_dims, VALUE_DIM)
    return k, v


@triton.jit
def _attend(
    tile, b, h, q, q_order, keys, summaries, int8, mask, blocks, lists, out, lse, scale, heads, group, n_q, n_k,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    key_head = h // group
    row = (b * heads + h) * tl.cdiv(n_q, BLOCK_Q) + tile * TILE_Q // BLOCK_Q
    loop = start_loop(lists, row, tl.cdiv(n_k, BLOCK_K), BLOCK_K, TILE_K)

    rows = tile * TILE_Q + tl.arange(0, TILE_Q)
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
        for i in range(first, end):
            start = tile_start(loop, i, kind, BLOCK_K, TILE_K)
            columns = start + tl.arange(0, TILE_K)
            k, v = load_keys(keys, summaries, b, key_head, columns, n_k, dims, value_dims, DIM, VALUE_DIM, kind)
            if int8 is None:
                s = tl.dot(queries, k.T)
            else:
                table = int8.summary_scales if kind == SUMMARY else int8.key_scales
                scales = q_scales * tl.load(address(table, b, key_head, start // BLOCK_K))
                s = tl.dot(queries, k.T, out_dtype=tl.int32).to(tl.float32) * scales[:, None]
            if kind == PARTIAL:
                s = apply_mask(s, mask, b, h, rows[:, None], columns[None, :], n_q, n_k, scale)
            if kind == SUMMARY:
                s += summary_bias(blocks + row * tl.cdiv(n_k, BLOCK_K), columns, n_k, scale, BLOCK_K)[None, :]
            p, decay, top, total = online_softmax(s, top, total, unit)
            acc = tl.dot(p.to(v.dtype), v, acc * decay[:, None])

    acc = tl.where(total[:, None] == 0, 0, acc / total[:, None])
    store_rows(out, b, h, tokens, tokens >= 0, value_dims, VALUE_DIM, acc)
    tl.store(address(lse, b, h, tokens), (top + tl.log2(total)) / LOG2E + offset * scale, mask=tokens >= 0)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "n_q", "n_k", "rows_to_check"])
def sparse_attn_forward(
    q, q_order, keys, summaries, int8, mask, blocks, lists, out, lse, scale, heads, group, n_q, n_k, rows_to_check,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    if rows_to_check is None:
        tile, b, h = place(tl.cdiv(n_q, TILE_Q), heads)
        _attend(tile, b, h, q, q_order, keys, summaries, int8, mask, blocks, lists, out, lse, scale, heads, group,
                n_q, n_k, DIM, VALUE_DIM, WIDTH, VALUE_WIDTH, BLOCK_Q, BLOCK_K, TILE_Q, TILE_K)  # fmt: skip
    else:
        rows = tl.program_id(0).to(tl.int64) + tl.arange(0, REDO_ROWS) * tl.num_programs(0)
        if tl.max(tl.load(redo_flag(lists, rows), mask=rows < rows_to_check, other=0), 0) != 0:
            for row in range(tl.program_id(0), rows_to_check, tl.num_programs(0)):
                head = tl.cast(row // tl.cdiv(n_q, BLOCK_Q), tl.int64)
                if tl.load(redo_flag(lists, row)) != 0:
                    _attend(row % tl.cdiv(n_q, BLOCK_Q), head // heads, head % heads, q, q_order, keys, summaries, int8,
                            mask, blocks, lists, out, lse, scale, heads, group, n_q, n_k,
                            DIM, VALUE_DIM, WIDTH, VALUE_WIDTH, BLOCK_Q, BLOCK_K, BLOCK_Q, TILE_K)  # fmt: skip


def key_arguments(problem: Problem, prepared: Prepared) -> tuple[Keys, Keys | None, Int8 | None]:
    k, summary_k, int8 = prepared
    summaries = Keys(strided(summary_k), strided(problem.summaries[1])) if problem.summaries else None
    return Keys(strided(k), strided(problem.v)), summaries, int8


def head_sizes(problem: Problem) -> tuple[int, int, int, int]:
    """DIM, VALUE_DIM, WIDTH and VALUE_WIDTH."""
    dim, value_dim = problem.q.shape[3], problem.v.shape[3]
    return dim, value_dim, padded(dim), padded(value_dim)


def launch_settings(width: int, block_q: int) -> dict[str, int]:
    """Sized for the 99 KB of shared memory that the smallest supported cards have."""
    if width > 128:
        return {"TILE_Q": 64, "TILE_K": 32, "num_warps": 4, "num_stages": 2}
    warps = 8 if width * block_q > 128 * 64 else 4
    return {"TILE_Q": block_q, "TILE_K": 64, "num_warps": warps, "num_stages": 3 if width <= 64 else 2}


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    launch(problem, prepare_keys(problem), build_lists(problem.blocks), out, lse)


def launch(problem: Problem, prepared: Prepared, lists: Lists, out: Tensor, lse: Tensor, redo: bool = False) -> None:
    """With `redo`, only the rows of the pattern that an earlier kernel flagged."""
    batch, heads = problem.q.shape[:2]
    sizes = head_sizes(problem)
    settings = launch_settings(max(sizes), problem.block_size[0])
    programs = batch * heads * cdiv(problem.query_slots, settings["TILE_Q"])
    sparse_attn_forward[cdiv(programs, REDO_ROWS.value) if redo else programs](
        strided(problem.q), strided(problem.q_order), *key_arguments(problem, prepared), mask_arguments(problem.mask),
        problem.blocks, lists, strided(out), strided(lse), problem.scale, heads, problem.group, problem.query_slots,
        problem.k.shape[2], programs if redo else None, *sizes, *problem.block_size, **settings,
    )  # fmt: skip
