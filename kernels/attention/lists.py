"""A pattern as lists of blocks, and the bounds of a kernel's loop over one of them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..primitives.clusters import cluster_of, first_summary, summary_stride
from ..primitives.launch import Kernel
from ..primitives.tiles import address, place, strided, visible_keys
from ..spec import pattern, summaries
from ..spec.problem import Problem

SKIP = tl.constexpr(pattern.SKIP)
PARTIAL = tl.constexpr(pattern.PARTIAL)
FULL = tl.constexpr(pattern.FULL)
SUMMARY = tl.constexpr(pattern.SUMMARY)
NARROW = tl.constexpr(pattern.NARROW)
NARROW_ROWS = tl.constexpr(128)  # narrow key blocks come with query blocks of this size
GATHERED = tl.constexpr(pattern.GATHERED)
LARGEST_SUM = tl.constexpr(2.0**64)  # of a row's weights: it leaves as much range again for the values


class Lists(NamedTuple):
    """Narrow blocks fill full tiles: their rows start with up to three spare entries, which lie past the last key."""

    entries: Tensor  # (rows, columns): a row's PARTIAL blocks, then its FULL ones, of which any shared ones come last
    ends: Tensor  # (rows, FIELDS)
    biases: Tensor  # fp16 (rows, padded columns): the log weight of each summary that stands in, or -inf


# The fields of `ends`: where the partial blocks end, and the unshared full ones, and all the full ones; the column
# after the last SUMMARY block; a flag, 0 at first, by which one kernel asks another to do the row again; in the first
# row, a count of the work tiles that programs have taken; and the first of the row's summaries, within its key head.
PARTIAL_END, OWN_END, FULL_END, SUMMARY_END, REDO, TILE_COUNTER, FIRST_SUMMARY, FIELDS = map(tl.constexpr, range(8))


class Loop(NamedTuple):
    """One row of the lists inside a kernel. It visits tiles 0 to `end`: partial, then full, then summary ones."""

    entries: Any
    full: Any  # the first full tile
    summary: Any  # the first summary tile
    end: Any
    first_summary: Any  # the row at which that tile starts


@triton.jit
def _row_length(columns, BLOCK: tl.constexpr):
    return (columns + GATHERED - 1) // GATHERED * GATHERED if BLOCK == NARROW else columns


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "rows", "columns", "row_stride", "column_stride"])
def sparse_attn_lists(blocks, log_weights, lists, heads, group, seqlen_q, rows, columns, row_stride, column_stride,
                      PAIRED: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK: tl.constexpr,
                      CHUNK: tl.constexpr):  # fmt: skip
    row, b, h = place(rows, heads)
    blocks += (b * heads + h) * rows * columns
    own, partner = blocks + row.to(tl.int64) * row_stride, blocks + (row ^ 1).to(tl.int64) * row_stride
    entries = lists.entries + tl.program_id(0).to(tl.int64) * _row_length(columns, BLOCK)
    ends = lists.ends + tl.program_id(0).to(tl.int64) * FIELDS
    spare = 0
    if BLOCK == NARROW:
        kept = tl.zeros([CHUNK], tl.int32)
        for start in range(0, columns, CHUNK):
            column = start + tl.arange(0, CHUNK)
            state = tl.load(own + column, mask=column < columns, other=SKIP)
            kept += ((state == PARTIAL) | (state == FULL)).to(tl.int32)
        spare = -tl.sum(kept, 0) & (GATHERED - 1)
        tl.store(entries + tl.arange(0, GATHERED), columns, mask=tl.arange(0, GATHERED) < spare)
    count, last_summary = spare, 0
    for field in tl.static_range(FULL_END + 1):
        if PAIRED or field != FULL_END:
            for start in range(0, columns, CHUNK):
                column = start + tl.arange(0, CHUNK)
                offsets, inside = column.to(tl.int64) * column_stride, column < columns
                state = tl.load(own + offsets, mask=inside, other=SKIP)
                hit = state == (PARTIAL if field == PARTIAL_END else FULL)
                if PAIRED and field != PARTIAL_END:
                    shared = tl.load(partner + offsets, mask=inside & ((row ^ 1) < rows), other=SKIP) == FULL
                    hit &= shared if field == FULL_END else ~shared
                tl.store(entries + count + tl.cumsum(hit.to(tl.int32), 0) - 1, column, mask=hit)
                count += tl.sum(hit.to(tl.int32), 0)
                if field == PARTIAL_END:
                    last_summary = tl.maximum(last_summary, tl.max(tl.where(state == SUMMARY, column + 1, 0), 0))
        tl.store(ends + field, tl.where(count > spare, count, 0))
    tl.store(ends + SUMMARY_END, last_summary)
    tl.store(ends + REDO + tl.arange(0, 2), 0)
    if log_weights is not None:
        cluster, stride = cluster_of(row * BLOCK_Q, seqlen_q), summary_stride(columns)
        tl.store(ends + FIRST_SUMMARY, first_summary(h % group, cluster, seqlen_q, columns))
        log_weights += first_summary(b * heads + h, cluster, seqlen_q, columns)
        for start in range(0, stride, CHUNK):
            column = start + tl.arange(0, CHUNK)
            stands = tl.load(own + column, mask=column < columns, other=SKIP) == SUMMARY
            bias = tl.where(stands, tl.load(log_weights + column, mask=column < stride), -float("inf"))
            tl.store(lists.biases + tl.program_id(0).to(tl.int64) * stride + column, bias, mask=column < stride)


def build_lists(blocks: Tensor, inverted: bool = False, paired: bool = False, problem: Problem | None = None) -> Lists:
    """Lists of key blocks for each query block or, inverted, of query blocks for each key block.

    With `paired`, a block is shared if rows 2i and 2i + 1 both keep it in full. A forward kernel gives its `problem`,
    which may have narrow blocks and summaries.
    """
    batch, heads, rows, columns = blocks.shape
    strides = (columns, 1)
    if inverted:
        rows, columns, strides = columns, rows, strides[::-1]
    count, is_narrow = batch * heads * rows, problem is not None and problem.is_narrow
    length = pattern.cdiv(columns, pattern.GATHERED) * pattern.GATHERED if is_narrow else columns
    entries = blocks.new_empty(count, length, dtype=torch.int16 if columns <= 2**15 else torch.int32)
    biases = ends = blocks.new_empty(count, FIELDS.value, dtype=torch.int32)
    log_weights, group, seqlen_q, block_q = None, 1, 0, 0  # one compiled kernel serves all that have no summaries
    if problem is not None and problem.summaries:
        log_weights, group, seqlen_q = problem.summaries.log_weights, problem.group, problem.query_slots
        biases, block_q = log_weights.new_empty(count, summaries.summary_stride(columns)), problem.block_size[0]
    lists = Lists(entries, ends, biases)
    sparse_attn_lists[count](
        blocks, log_weights, lists, heads, group, seqlen_q, rows, columns, *strides, paired, block_q,
        pattern.NARROW * is_narrow, CHUNK=256, num_warps=1,
    )  # fmt: skip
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
def _tiles(blocks, BLOCK: tl.constexpr, TILE: tl.constexpr):
    return blocks * (BLOCK // TILE) if BLOCK >= TILE else (blocks + (TILE // BLOCK - 1)) // (TILE // BLOCK)


@triton.jit
def start_loop(lists, row, columns, BLOCK: tl.constexpr, TILE: tl.constexpr, LAST: tl.constexpr = FULL_END,
               SUMMARIES: tl.constexpr = False):  # fmt: skip
    """With LAST = OWN_END the loop leaves out the shared blocks."""
    ends = lists.ends + row * FIELDS
    full, summary = _tiles(tl.load(ends + PARTIAL_END), BLOCK, TILE), _tiles(tl.load(ends + LAST), BLOCK, TILE)
    end, first = summary, summary
    if SUMMARIES:
        end, first = summary + _tiles(tl.load(ends + SUMMARY_END), 1, TILE), tl.load(ends + FIRST_SUMMARY)
    return Loop(lists.entries + row * _row_length(columns, BLOCK), full, summary, end, first)


@triton.jit
def start_shared_loop(lists, row, own, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """`own` is the loop over the row's other blocks."""
    first = tl.load(lists.ends + row * FIELDS + OWN_END)
    tiles = (tl.load(lists.ends + row * FIELDS + FULL_END) - first) * (BLOCK // TILE)
    return Loop(own.entries + first, tiles * 0, tiles, tiles, tiles)


@triton.jit
def redo_flag(lists, row):
    return lists.ends + row * FIELDS + REDO


@triton.jit
def ask_to_redo(lists, row, rows, row_sum):
    """bf16 has fp32's range, so its weights need not be under 1, and a kernel can freeze the running maximum.

    That saves finding it and rescaling the output. This flags a row whose later logits outgrew even that range.
    """
    tl.store(redo_flag(lists, row) + rows * 0, 1, mask=row_sum > LARGEST_SUM)


@triton.jit
def tiles_of(loop, KIND: tl.constexpr):
    if KIND == PARTIAL:
        first, end = 0, loop.full
    elif KIND == FULL:
        first, end = loop.full, loop.summary
    else:
        first, end = loop.summary, loop.end
    return first, end


@triton.jit
def tile_start(loop, i, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """The first token of tile `i`, which is no wider than a block."""
    entry = i // (BLOCK // TILE)
    return (tl.load(loop.entries + entry).to(tl.int32) - entry) * BLOCK + i * TILE


@triton.jit
def tile_blocks(loop, i, KIND: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """The blocks that tile `i` lies in. `i` may be past the end, so that a loop can ask a tile ahead."""
    blocks = ()
    for j in tl.static_range(max(1, TILE // BLOCK)):
        entry = (i - loop.summary if KIND == SUMMARY else i) * max(1, TILE // BLOCK) // max(1, BLOCK // TILE) + j
        if KIND == SUMMARY:
            block = loop.first_summary // BLOCK + entry
        else:
            block = tl.load(loop.entries + entry, mask=i < loop.summary, other=0)
        blocks += (block.to(tl.int32),)  # type: ignore[assignment]
    return blocks


@triton.jit
def tile_columns(loop, i, blocks, lanes, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """The tokens, or summary keys, of tile `i`. `lanes` counts through a tile."""
    TILE: tl.constexpr = lanes.shape[0]
    if KIND == SUMMARY:
        columns = loop.first_summary + (i - loop.summary) * TILE + lanes
    elif BLOCK >= TILE:
        columns = blocks[0] * BLOCK + ((BLOCK // TILE - 1) & i) * TILE + lanes
    else:
        columns = lanes
        for j in tl.static_range(TILE // BLOCK):
            columns = tl.where((lanes & -BLOCK) == j * BLOCK, lanes + (blocks[j] - j) * BLOCK, columns)
    return columns


@triton.jit
def tile_scales(int8, b, h, blocks, lanes, seqlen_k, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """The scale of a tile's INT8 keys: one number, or a row of them where the tile holds several blocks."""
    table = int8.summary_scales if KIND == SUMMARY else int8.key_scales
    length = 2**31 - 1 if KIND == SUMMARY else seqlen_k
    scales = tl.load(address(table, b, h, blocks[0]), mask=blocks[0] * BLOCK < length, other=0.0)
    for j in tl.static_range(1, len(blocks)):
        scale = tl.load(address(table, b, h, blocks[j]), mask=blocks[j] * BLOCK < length, other=0.0)
        scales = tl.where((lanes[None, :] & -BLOCK) == j * BLOCK, scale, scales)
    return scales


@triton.jit
def summary_biases(lists, row, columns, loop, i, lanes):
    """What tile `i`'s summaries add to their base-2 logits."""
    start = tl.multiple_of(row * summary_stride(columns) + (i - loop.summary) * lanes.shape[0], 32)
    return tl.load(lists.biases + start + lanes)


@triton.jit
def kept_keys(narrow_blocks, mask, b, h, first_row, columns, seqlen_k):
    """`visible_keys` for a backward kernel's PARTIAL tile, less the narrow blocks that a summary stood for."""
    visible = visible_keys(mask, b, h, columns, seqlen_k)
    if narrow_blocks is not None:
        row = address(narrow_blocks, b, h, first_row // NARROW_ROWS)
        visible &= tl.load(row + columns // NARROW, mask=columns < seqlen_k, other=SKIP) != SUMMARY
    return visible


@triton.jit
def summaries_share(row_max, row_sum, kept_max, kept_sum):
    """Of a row's weight, from its running softmax before and after the summary tiles. Without any it is exactly 0."""
    return tl.where(row_sum > 0, (row_sum - kept_sum * tl.exp2(kept_max - row_max)) / row_sum, 0.0)
