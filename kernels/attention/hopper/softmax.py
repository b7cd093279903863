"""The forward kernel's loop. While a tile's softmax runs, the tensor cores finish the tile before it.

bf16 has fp32's range, so its weights need not be under 1. After the first full or summary tile the maximum is
frozen, which saves finding it and rescaling the output: a third of the loop's instructions. A row whose later
logits outgrow even that range is flagged, and the portable kernel does it again.
"""

from ...primitives.tiles import (
    LOG2E,
    add_biases,
    apply_mask,
    online_softmax,
    scale_scores,
    thread_sums,
    visible_keys,
)
from ..lists import (
    FULL,
    PARTIAL,
    SUMMARY,
    ask_to_redo,
    summary_biases,
    tile_blocks,
    tile_columns,
    tile_scales,
)
from .compat import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from .rows import (
    as_operand,
    per_row,
    zero_rows,
)
from .stream import (
    acquire,
    release,
    successor,
)


@gluon.jit
def _before_mma(call, work, feed, i, blocks, KIND: gl.constexpr, SCORES: gl.constexpr, C: gl.constexpr):
    """The loads that tile `i`'s softmax needs, started before the wait for its product."""
    lanes = gl.arange(0, C.tile, gl.SliceLayout(0, SCORES))
    columns = tile_columns(feed.loop, i, blocks, lanes, KIND, C.block)
    by_key, k_scale = 0.0, 1.0
    if KIND == PARTIAL:
        by_key = visible_keys(call.mask, work.b, work.h, columns, work.seqlen_k)[None, :]
    if KIND == SUMMARY:
        by_key = summary_biases(call.lists, work.row, gl.cdiv(work.seqlen_k, C.block), feed.loop, i, lanes)
    if C.int8:
        k_scale = tile_scales(call.int8, work.b, work.key_head, blocks, lanes, work.seqlen_k, KIND, C.block)
    return columns, by_key, k_scale


@gluon.jit
def _logits(s, work, mask, rows, q_scales, loaded, KIND: gl.constexpr, C: gl.constexpr):
    """A tile's product, masked, and each row's factor from it to base-2 logits."""
    columns, by_key, k_scale = loaded
    scale_log2 = gl.full(rows.shape, LOG2E, gl.float32, rows.type.layout) * work.scale
    if s.dtype == gl.int32:
        s, scale_log2 = scale_scores(s.to(gl.float32), scale_log2, q_scales, k_scale, KIND == PARTIAL)
    if KIND == PARTIAL:
        s = apply_mask(
            s, mask, work.b, work.h, rows[:, None], columns[None, :], work.seqlen_q, work.seqlen_k, work.scale, by_key
        )
    if KIND == SUMMARY:
        s, scale_log2 = add_biases(s, scale_log2, by_key), gl.full(rows.shape, 1, gl.float32, rows.type.layout)
    return s, scale_log2


@gluon.jit
def run_tiles(acc, row_max, row_sum, queries, q_scales, rows, call, work, feed, keys, values, first, end,
              KIND: gl.constexpr, C: gl.constexpr):  # fmt: skip
    """Add tiles `first` to `end`, which are all of one kind and at least one, to the running softmax."""
    SCORES: gl.constexpr = rows.type.layout.parent
    OUTPUT: gl.constexpr = acc.type.layout
    FROZEN: gl.constexpr = C.frozen and KIND != PARTIAL
    unused = zero_rows(C.tile, SCORES, gl.int32 if C.int8 else gl.float32)

    next_keys = successor(feed, first, C)
    blocks = tile_blocks(feed.loop, first, KIND, C.block, C.tile)
    upcoming = tile_blocks(feed.loop, first + 1, KIND, C.block, C.tile)
    loaded = _before_mma(call, work, feed, first, blocks, KIND, SCORES, C)
    s = warpgroup_mma(queries, acquire(keys, feed, first, C).permute((1, 0)), unused, use_acc=False)
    release(keys, feed, first, next_keys, C)
    s, scale_log2 = _logits(s, work, call.mask, rows, q_scales, loaded, KIND, C)
    if C.gathered > 1 and KIND == FULL:  # only a row's first tile can hold spare entries
        s = gl.where(loaded[0][None, :] < work.seqlen_k, s, -float("inf"))
    p, alpha, row_max, row_sum = online_softmax(s, row_max, row_sum, scale_log2)
    weights = as_operand(p, values.source.dtype, OUTPUT)
    if FROZEN:
        acc *= per_row(alpha, OUTPUT)[:, None]
    sums, held = gl.zeros_like(thread_sums(p)), queries
    if C.in_registers:  # for this loop alone: Triton 3.9 copies, for each product, registers that have other uses
        held = queries.load(gl.DotOperandLayout(0, SCORES, 32 // C.score_bits))

    for i in range(first + 1, end):
        next_values, next_keys = next_keys, successor(feed, i, C)
        loaded = _before_mma(call, work, feed, i, upcoming, KIND, SCORES, C)
        upcoming = tile_blocks(feed.loop, i + 1, KIND, C.block, C.tile)  # a tile ahead, so that no load waits for it
        product = warpgroup_mma(held, acquire(keys, feed, i, C).permute((1, 0)), unused, use_acc=False, is_async=True)
        if not FROZEN:
            acc *= per_row(alpha, OUTPUT)[:, None]
        pending = warpgroup_mma(weights, acquire(values, feed, i - 1, C), acc, is_async=True)
        tile = warpgroup_mma_wait(1, deps=[product])
        release(keys, feed, i, next_keys, C)
        s, scale_log2 = _logits(tile, work, call.mask, rows, q_scales, loaded, KIND, C)
        if FROZEN:
            p = gl.exp2(s * scale_log2[:, None] - row_max[:, None])
            sums += thread_sums(p)
        else:
            p, alpha, row_max, row_sum = online_softmax(s, row_max, row_sum, scale_log2)
        if C.overlap:  # a wait that passes at once, but that the assembler will not lift the next one over
            acquire(values, feed, i - 1, C)
        acc = warpgroup_mma_wait(0, deps=[pending])
        release(values, feed, i - 1, next_values, C)
        weights = as_operand(p, values.source.dtype, OUTPUT)

    if not FROZEN:
        acc *= per_row(alpha, OUTPUT)[:, None]
    acc = warpgroup_mma(weights, acquire(values, feed, end - 1, C), acc)
    release(values, feed, end - 1, next_keys, C)
    if FROZEN:
        row_sum += per_row(gl.sum(sums, 1), SCORES)
        ask_to_redo(call.lists, work.row, rows, row_sum)
    return acc, row_max, row_sum
