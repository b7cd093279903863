"""A pattern as lists of blocks, and the bounds of a kernel's loop over one of them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..primitives.launch import Kernel
from ..primitives.tiles import address, place, strided
from ..spec import pattern
from ..spec.problem import Problem

SKIP = tl.constexpr(pattern.SKIP)
PARTIAL = tl.constexpr(pattern.PARTIAL)
WHOLE = tl.constexpr(pattern.WHOLE)
SUMMARY = tl.constexpr(pattern.SUMMARY)
SUMMARY_TOKENS = tl.constexpr(pattern.SUMMARY_TOKENS)
NARROW = tl.constexpr(pattern.NARROW)
GATHERED = tl.constexpr(pattern.GATHERED)
LOG_SUMMARY_TOKENS = tl.constexpr(4.1588830833596715)
LARGEST_TOTAL = tl.constexpr(2.0**64)  # of a row's weights: it leaves as much range again for the values


class Lists(NamedTuple):
    """Narrow blocks fill whole tiles: their rows start with up to three spare entries, which lie past the last key."""

    entries: Tensor  # (rows, columns): a row's PARTIAL blocks, then its WHOLE ones, of which any shared ones come last
    ends: Tensor  # (rows, FIELDS)
    bits: Tensor  # int32 (rows, words): for a forward kernel, whether each summary key stands in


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


@triton.jit
def _row_length(columns, BLOCK: tl.constexpr):
    return (columns + GATHERED - 1) // GATHERED * GATHERED if BLOCK == NARROW else columns


@triton.jit
def _word_count(columns, BLOCK: tl.constexpr):
    """Enough for whole tiles."""
    return (columns * max(1, BLOCK // SUMMARY_TOKENS) + 127) // 128 * 4


@Kernel
@triton.jit(do_not_specialize=["heads", "rows", "columns", "row_stride", "column_stride"])
def sparse_attn_lists(blocks, lists, heads, rows, columns, row_stride, column_stride, PAIRED: tl.constexpr,
                      BLOCK: tl.constexpr, SUMMARIES: tl.constexpr, CHUNK: tl.constexpr):  # fmt: skip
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
            kept += ((state == PARTIAL) | (state == WHOLE)).to(tl.int32)
        spare = -tl.sum(kept, 0) & (GATHERED - 1)
        tl.store(entries + tl.arange(0, GATHERED), columns, mask=tl.arange(0, GATHERED) < spare)
    count, last_summary = spare, 0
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
        tl.store(ends + field, tl.where(count > spare, count, 0))
    tl.store(ends + SUMMARY_END, last_summary)
    tl.store(ends + REDO + tl.arange(0, 2), 0)
    if SUMMARIES:
        words, bit = _word_count(columns, BLOCK), tl.arange(0, 32)[None, :]
        for start in range(0, words, CHUNK // 32):
            word = start + tl.arange(0, CHUNK // 32)
            block = (word[:, None] * 32 + bit) // max(1, BLOCK // SUMMARY_TOKENS)
            stands = tl.load(own + block, mask=block < columns, other=SKIP) == SUMMARY
            target = lists.bits + tl.program_id(0).to(tl.int64) * words + word
            tl.store(target, tl.sum(stands.to(tl.int32) << bit, 1), mask=word < words)


def build_lists(
    blocks: Tensor, inverted: bool = False, paired: bool = False, block: int = 0, summaries: bool = False
) -> Lists:
    """Lists of key blocks for each query block or, inverted, of query blocks for each key block.

    With `paired`, a block is shared if rows 2i and 2i + 1 both keep it whole. `summaries` asks for the bits. They and
    narrow blocks need `block`, the key block's size.
    """
    batch, heads, rows, columns = blocks.shape
    strides = (columns, 1)
    if inverted:
        rows, columns, strides = columns, rows, strides[::-1]
    count = batch * heads * rows
    length = pattern.cdiv(columns, pattern.GATHERED) * pattern.GATHERED if block == pattern.NARROW else columns
    entries = blocks.new_empty(count, length, dtype=torch.int16 if columns <= 2**15 else torch.int32)
    ends = blocks.new_empty(count, FIELDS.value, dtype=torch.int32)
    words = pattern.cdiv(columns * max(1, block // pattern.SUMMARY_TOKENS), 128) * 4
    lists = Lists(entries, ends, ends.new_empty(count, words) if summaries else ends)
    block = block if summaries or block == pattern.NARROW else 0  # one compiled kernel serves the other sizes
    sparse_attn_lists[count](
        blocks, lists, heads, rows, columns, *strides, paired, block, summaries, CHUNK=256, num_warps=1
    )
    return lists


def forward_lists(problem: Problem, paired: bool = False) -> Lists:
    return build_lists(problem.blocks, paired=paired, block=problem.block_size[1], summaries=bool(problem.summaries))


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
def start_loop(lists, row, columns, BLOCK: tl.constexpr, TILE: tl.constexpr, LAST: tl.constexpr = WHOLE_END):
    """With LAST = OWN_END the loop leaves out the shared blocks."""
    ends = lists.ends + row * FIELDS
    whole, summary = _tiles(tl.load(ends + PARTIAL_END), BLOCK, TILE), _tiles(tl.load(ends + LAST), BLOCK, TILE)
    summary_tiles = _tiles(tl.load(ends + SUMMARY_END), max(1, BLOCK // SUMMARY_TOKENS), TILE)
    return Loop(lists.entries + row * _row_length(columns, BLOCK), whole, summary, summary + summary_tiles)


@triton.jit
def start_shared_loop(lists, row, columns, BLOCK: tl.constexpr, TILE: tl.constexpr):
    first = tl.load(lists.ends + row * FIELDS + OWN_END)
    tiles = (tl.load(lists.ends + row * FIELDS + WHOLE_END) - first) * (BLOCK // TILE)
    return Loop(lists.entries + row * columns + first, tiles * 0, tiles, tiles)


@triton.jit
def redo_flag(lists, row):
    return lists.ends + row * FIELDS + REDO


@triton.jit
def ask_to_redo(lists, row, rows, total):
    """bf16 has fp32's range, so its weights need not be under 1, and a kernel can freeze the running maximum.

    That saves finding it and rescaling the output. This flags a row whose later logits outgrew even that range.
    """
    tl.store(redo_flag(lists, row) + rows * 0, 1, mask=total > LARGEST_TOTAL)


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
        entry = i // (BLOCK // TILE)
        start = (tl.load(loop.entries + entry).to(tl.int32) - entry) * BLOCK + i * TILE
    return start


@triton.jit
def tile_blocks(loop, i, KIND: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """The blocks that tile `i` lies in. `i` may be past the end, so that a loop can ask a tile ahead."""
    blocks = ()
    for j in tl.static_range(max(1, TILE // BLOCK)):
        entry = (i - loop.summary if KIND == SUMMARY else i) * max(1, TILE // BLOCK) // max(1, BLOCK // TILE) + j
        block = entry if KIND == SUMMARY else tl.load(loop.entries + entry, mask=i < loop.summary, other=0)
        blocks += (block.to(tl.int32),)  # type: ignore[assignment]
    return blocks


@triton.jit
def tile_columns(loop, i, blocks, lanes, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """The tokens, or summary keys, of tile `i`. `lanes` counts through a tile."""
    TILE: tl.constexpr = lanes.shape[0]
    if KIND == SUMMARY:
        columns = (i - loop.summary) * TILE + lanes
    elif BLOCK >= TILE:
        columns = blocks[0] * BLOCK + ((BLOCK // TILE - 1) & i) * TILE + lanes
    else:
        columns = lanes
        for j in tl.static_range(TILE // BLOCK):
            columns = tl.where((lanes & -BLOCK) == j * BLOCK, lanes + (blocks[j] - j) * BLOCK, columns)
    return columns


@triton.jit
def tile_scales(int8, b, h, blocks, lanes, n_k, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """The scale of a tile's INT8 keys: one number, or a row of them where the tile holds several blocks."""
    table = int8.summary_scales if KIND == SUMMARY else int8.key_scales
    length = n_k // min(BLOCK, SUMMARY_TOKENS) if KIND == SUMMARY else n_k
    scales = tl.load(address(table, b, h, blocks[0]), mask=blocks[0] * BLOCK < length, other=0.0)
    for j in tl.static_range(1, len(blocks)):
        scale = tl.load(address(table, b, h, blocks[j]), mask=blocks[j] * BLOCK < length, other=0.0)
        scales = tl.where((lanes[None, :] & -BLOCK) == j * BLOCK, scale, scales)
    return scales


@triton.jit
def summary_bits(lists, row, columns, loop, i, lanes, BLOCK: tl.constexpr):
    """What `hide_summaries` needs for tile `i`.

    In a product's layout only bits 1 and 2 of a lane differ between threads. The rest of both folds to constants.
    """
    WORDS: tl.constexpr = lanes.shape[0] // 32
    words, bits = lists.bits + row * _word_count(columns, BLOCK) + (i - loop.summary) * WORDS, lanes * 0
    for j in tl.static_range(WORDS):
        bits = tl.where((lanes & 96) == 32 * j, tl.load(words + j) >> (lanes & 6), bits)
    return bits


@triton.jit
def hide_summaries(s, bits, lanes):
    """Masks the summary keys that stand for no dropped block."""
    return tl.where((bits & (1 << (lanes & 25)) != 0)[None, :], s, -float("inf"))


@triton.jit
def summary_octaves(BLOCK: tl.constexpr):
    """A summary key weighs 2 to this power. The forward kernels take it off the running maximum, and add it back."""
    return 5.0 if BLOCK == NARROW else 6.0


@triton.jit
def summary_bias(row_of_blocks, summaries, n_k, scale, BLOCK_K: tl.constexpr):
    """What the backward kernels add to unscaled products with summary keys: log n where one stands in, or -inf."""
    block = summaries // (BLOCK_K // SUMMARY_TOKENS)
    state = tl.load(row_of_blocks + block, mask=block < n_k // BLOCK_K, other=SKIP)
    return tl.where(state == SUMMARY, LOG_SUMMARY_TOKENS / scale, -float("inf"))


@triton.jit
def summaries_share(top, total, kept_top, kept_total):
    """Of a row's weight, from its running softmax before and after the summary tiles. Without any it is exactly 0."""
    return tl.where(total > 0, (total - kept_total * tl.exp2(kept_top - top)) / total, 0.0)
