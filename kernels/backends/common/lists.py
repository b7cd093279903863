"""A pattern as lists of blocks, and the bounds of a kernel's loop over one of them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec import pattern
from .launch import Kernel
from .tiles import address, place, strided

SKIP = tl.constexpr(pattern.SKIP)
PARTIAL = tl.constexpr(pattern.PARTIAL)
WHOLE = tl.constexpr(pattern.WHOLE)
SUMMARY = tl.constexpr(pattern.SUMMARY)
SUMMARY_TOKENS = tl.constexpr(pattern.SUMMARY_TOKENS)
LOG_SUMMARY_TOKENS = tl.constexpr(4.1588830833596715)


class Lists(NamedTuple):
    entries: Tensor  # (rows, columns): a row's PARTIAL blocks, then its WHOLE ones, of which any shared ones come last
    ends: Tensor  # (rows, FIELDS)


# The fields of `ends`: where the partial blocks end, and the unshared whole ones, and all the whole ones; the column
# after the last SUMMARY block; a flag, 0 at first, by which one kernel asks another to do the row again; and, in the
# first row, a count of the jobs that programs have taken.
PARTIAL_END, OWN_END, WHOLE_END, SUMMARY_END, REDO, TICKETS, FIELDS = map(tl.constexpr, range(7))


class Loop(NamedTuple):
    """One row of the lists inside a kernel. It visits tiles 0 to `end`: partial, then whole, then summary ones."""

    entries: Any
    whole: Any  # the first whole tile
    summary: Any  # the first summary tile
    end: Any


@Kernel
@triton.jit(do_not_specialize=["heads", "rows", "columns", "row_stride", "column_stride"])
def sparse_attn_lists(blocks, lists, heads, rows, columns, row_stride, column_stride, PAIRED: tl.constexpr,
                      CHUNK: tl.constexpr):  # fmt: skip
    row, b, h = place(rows, heads)
    blocks += (b * heads + h) * rows * columns
    own, partner = blocks + row.to(tl.int64) * row_stride, blocks + (row ^ 1).to(tl.int64) * row_stride
    entries = lists.entries + tl.program_id(0).to(tl.int64) * columns
    ends = lists.ends + tl.program_id(0).to(tl.int64) * FIELDS
    count, last_summary = 0, 0
    for field in tl.static_range(WHOLE_END + 1):
        if PAIRED or field != WHOLE_END:
            for start in range(0, columns, CHUNK):
                column = start + tl.arange(0, CHUNK)
                offsets, inside = column.to(tl.int64) * column_stride, column < columns
                state = tl.load(own + offsets, mask=inside, other=SKIP)
                hit = state == (PARTIAL if field == PARTIAL_END else WHOLE)
                if PAIRED and field != PARTIAL_END:
                    shared = tl.load(partner + offsets, mask=inside & ((row ^ 1) < rows), other=SKIP) == WHOLE
                    hit &= shared if field == WHOLE_END else ~shared
                tl.store(entries + count + tl.cumsum(hit.to(tl.int32), 0) - 1, column, mask=hit)
                count += tl.sum(hit.to(tl.int32), 0)
                if field == PARTIAL_END:
                    last_summary = tl.maximum(last_summary, tl.max(tl.where(state == SUMMARY, column + 1, 0), 0))
        tl.store(ends + field, count)
    tl.store(ends + SUMMARY_END, last_summary)
    tl.store(ends + REDO + tl.arange(0, 2), 0)


def build_lists(blocks: Tensor, inverted: bool = False, paired: bool = False) -> Lists:
    """Lists of key blocks for each query block or, inverted, of query blocks for each key block.

    With `paired`, a block is shared if rows 2i and 2i + 1 both keep it whole.
    """
    batch, heads, rows, columns = blocks.shape
    strides = (columns, 1)
    if inverted:
        rows, columns, strides = columns, rows, strides[::-1]
    count = batch * heads * rows
    entries = blocks.new_empty(count, columns, dtype=torch.int16 if columns <= 2**15 else torch.int32)
    lists = Lists(entries, blocks.new_empty(count, FIELDS.value, dtype=torch.int32))
    sparse_attn_lists[count](blocks, lists, heads, rows, columns, *strides, paired, CHUNK=256, num_warps=1)
    return lists


@Kernel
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
    sparse_attn_mark_index[batch * heads * rows](
        strided(index), strided(counts), strided(states), blocks, *blocks.shape[1:], kept, CHUNK=256, num_warps=2
    )
    return blocks


@triton.jit
def start_loop(lists, row, columns, BLOCK: tl.constexpr, TILE: tl.constexpr, LAST: tl.constexpr = WHOLE_END):
    """With LAST = OWN_END the loop leaves out the shared blocks."""
    ends = lists.ends + row * FIELDS
    whole, summary = tl.load(ends + PARTIAL_END) * (BLOCK // TILE), tl.load(ends + LAST) * (BLOCK // TILE)
    summary_tiles = (tl.load(ends + SUMMARY_END) * (BLOCK // SUMMARY_TOKENS) + TILE - 1) // TILE
    return Loop(lists.entries + row * columns, whole, summary, summary + summary_tiles)


@triton.jit
def start_shared_loop(lists, row, columns, BLOCK: tl.constexpr, TILE: tl.constexpr):
    first = tl.load(lists.ends + row * FIELDS + OWN_END)
    tiles = (tl.load(lists.ends + row * FIELDS + WHOLE_END) - first) * (BLOCK // TILE)
    return Loop(lists.entries + row * columns + first, tiles * 0, tiles, tiles)


@triton.jit
def redo_flag(lists, row):
    return lists.ends + row * FIELDS + REDO


@triton.jit
def tiles_of(loop, KIND: tl.constexpr):
    if KIND == PARTIAL:
        first, end = 0, loop.whole
    elif KIND == WHOLE:
        first, end = loop.whole, loop.summary
    else:
        first, end = loop.summary, loop.end
    return first, end


@triton.jit
def tile_start(loop, i, KIND: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """The first token, or summary key, of tile `i`."""
    if KIND == SUMMARY:
        start = (i - loop.summary) * TILE
    else:
        start = tl.load(loop.entries + i // (BLOCK // TILE)).to(tl.int32) * BLOCK + i % (BLOCK // TILE) * TILE
    return start


@triton.jit
def summary_bias(row_of_blocks, summaries, n_k, scale, BLOCK_K: tl.constexpr):
    """What to add to unscaled products with summary keys: log n where one stands in, and -inf elsewhere."""
    block = summaries // (BLOCK_K // SUMMARY_TOKENS)
    state = tl.load(row_of_blocks + block, mask=block < n_k // BLOCK_K, other=SKIP)
    return tl.where(state == SUMMARY, LOG_SUMMARY_TOKENS / scale, -float("inf"))
