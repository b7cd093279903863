"""A pattern as the lists that the attention kernels walk, and the walk itself."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_compile.kernels import pattern
from sparse_compile.kernels.portable.tiles import address, place, strided

SKIP = tl.constexpr(pattern.SKIP)
PARTIAL = tl.constexpr(pattern.PARTIAL)
WHOLE = tl.constexpr(pattern.WHOLE)
SUMMARY = tl.constexpr(pattern.SUMMARY)
SUMMARY_TOKENS = tl.constexpr(pattern.SUMMARY_TOKENS)
LOG_SUMMARY_TOKENS = tl.constexpr(4.1588830833596715)


class Lists(NamedTuple):
    entries: Tensor  # (rows, columns): a row's PARTIAL blocks, then its WHOLE ones
    ends: Tensor  # (rows, 4): where those two runs end, the column after the last SUMMARY block, and a `redo_flag`


class Walk(NamedTuple):
    """One row of the lists inside a kernel. It visits tiles 0 to `end`: partial, then whole, then summary ones."""

    entries: Any
    whole: Any  # the first whole tile
    summary: Any  # the first summary tile
    end: Any


@triton.jit(do_not_specialize=["heads", "rows", "columns", "row_stride", "column_stride"])
def sparse_attn_lists(blocks, lists, heads, rows, columns, row_stride, column_stride, CHUNK: tl.constexpr):
    row, b, h = place(rows, heads)
    source = blocks + (b * heads + h) * rows * columns + row.to(tl.int64) * row_stride
    index = lists.entries + tl.program_id(0).to(tl.int64) * columns
    ends = lists.ends + tl.program_id(0).to(tl.int64) * 4
    count, last_summary = 0, 0
    for kind in tl.static_range(PARTIAL, WHOLE + 1):
        for start in range(0, columns, CHUNK):
            column = start + tl.arange(0, CHUNK)
            state = tl.load(source + column.to(tl.int64) * column_stride, mask=column < columns, other=SKIP)
            hit = (state == kind).to(tl.int32)
            tl.store(index + count + tl.cumsum(hit, 0) - 1, column, mask=hit != 0)
            count += tl.sum(hit, 0)
            if kind == WHOLE:
                last_summary = tl.maximum(last_summary, tl.max(tl.where(state == SUMMARY, column + 1, 0), 0))
        tl.store(ends + kind - PARTIAL, count)
    tl.store(ends + 2, last_summary)
    tl.store(ends + 3, 0)


def build_lists(blocks: Tensor, inverted: bool = False) -> Lists:
    """Lists of key blocks for each query block or, inverted, of query blocks for each key block."""
    batch, heads, rows, columns = blocks.shape
    strides = (columns, 1)
    if inverted:
        rows, columns, strides = columns, rows, strides[::-1]
    index = blocks.new_empty(batch * heads * rows, columns, dtype=torch.int16 if columns <= 2**15 else torch.int32)
    lists = Lists(index, blocks.new_empty(len(index), 4, dtype=torch.int32))
    sparse_attn_lists[(len(index),)](blocks, lists, heads, rows, columns, *strides, CHUNK=256, num_warps=1)
    return lists


@triton.jit(do_not_specialize=["heads", "rows", "columns", "kept"])
def sparse_attn_mark_index(index, counts, states, blocks, heads, rows, columns, kept, CHUNK: tl.constexpr):
    row, b, h = place(rows, heads)
    target = blocks + tl.program_id(0).to(tl.int64) * columns
    for start in range(0, columns, CHUNK):
        column = start + tl.arange(0, CHUNK)
        tl.store(target + column, SKIP, mask=column < columns)
    tl.debug_barrier()
    if counts is not None:
        kept = tl.minimum(tl.maximum(tl.load(address(counts, b, h, row)), 0), kept).to(tl.int32)
    for start in range(0, kept, CHUNK):
        entry = start + tl.arange(0, CHUNK)
        block = tl.load(address(index, b, h, row) + entry.to(tl.int64) * index.dim, mask=entry < kept, other=-1)
        valid = (block >= 0) & (block < columns)
        tl.store(target + block, tl.load(address(states, b, h, row) + block * states.dim, mask=valid), mask=valid)


def mark_index(index: Tensor, counts: Tensor | None, states: Tensor) -> Tensor:
    batch, heads, rows, kept = index.shape
    blocks = states.new_empty(batch, heads, rows, states.shape[3])
    sparse_attn_mark_index[(batch * heads * rows,)](
        strided(index), strided(counts), strided(states), blocks, *blocks.shape[1:], kept, CHUNK=256, num_warps=2
    )
    return blocks


@triton.jit
def start_walk(lists, row, columns, BLOCK: tl.constexpr, TILE: tl.constexpr):
    ends = lists.ends + row * 4
    summary = tl.load(ends + 1) * (BLOCK // TILE)
    summary_tiles = (tl.load(ends + 2) * (BLOCK // SUMMARY_TOKENS) + TILE - 1) // TILE
    return Walk(lists.entries + row * columns, tl.load(ends) * (BLOCK // TILE), summary, summary + summary_tiles)


@triton.jit
def redo_flag(lists, row):
    """The address of a number, 0 at first, by which one kernel asks another to do a row again."""
    return lists.ends + row * 4 + 3


@triton.jit
def tiles_of(walk, KIND: tl.constexpr):
    if KIND == PARTIAL:
        first, end = 0, walk.whole
    elif KIND == WHOLE:
        first, end = walk.whole, walk.summary
    else:
        first, end = walk.summary, walk.end
    return first, end


@triton.jit
def tile_start(walk, i, KIND: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """The first token, or summary key, of tile `i`."""
    if KIND == SUMMARY:
        start = (i - walk.summary) * TILE
    else:
        start = tl.load(walk.entries + i // (BLOCK // TILE)).to(tl.int32) * BLOCK + i % (BLOCK // TILE) * TILE
    return start


@triton.jit
def summary_bias(row_of_blocks, summaries, n_k, scale, BLOCK_K: tl.constexpr):
    """What to add to unscaled products with summary keys: log n where one stands in, and -inf elsewhere."""
    block = summaries // (BLOCK_K // SUMMARY_TOKENS)
    state = tl.load(row_of_blocks + block, mask=block < n_k // BLOCK_K, other=SKIP)
    return tl.where(state == SUMMARY, LOG_SUMMARY_TOKENS / scale, -float("inf"))
