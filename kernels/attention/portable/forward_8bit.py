"""The forward kernel with both products in 8 bits. It follows the same lists as `forward.py`."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...primitives import card
from ...primitives.launch import Kernel
from ...primitives.tiles import (
    LOG2E,
    add_biases,
    address,
    apply_mask,
    mask_arguments,
    place,
    store_rows,
    strided,
    tokens_in,
)
from ...spec.pattern import cdiv
from ...spec.problem import Problem
from ..lists import (
    FULL,
    GATHERED,
    NARROW,
    PARTIAL,
    SUMMARY,
    Loop,
    build_lists,
    start_loop,
    summaries_share,
    summary_biases,
    tile_blocks,
    tile_columns,
    tiles_of,
)
from ..operands import load_queries, round_operands
from .forward import BUSY_WARPS, add_slope, result_arguments
from .tile_8bit import TILE_K, add_tile, head_of, no_sums, output_panel, recipe_of, tile_scores


@triton.jit
def _tile_starts(loop, i, blocks, key_blocks, KIND: tl.constexpr, BLOCK: tl.constexpr):
    within = (tl.cast(i - loop.summary if KIND == SUMMARY else i, tl.int32) & (max(1, BLOCK // TILE_K) - 1)) * TILE_K
    starts = ()
    for j in tl.static_range(len(blocks)):
        block = tl.minimum(blocks[j], key_blocks - 1) if KIND == PARTIAL else blocks[j]  # a spare one is past the end
        starts += (block * BLOCK + within,)  # type: ignore[assignment]
    return starts


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k", "summary_blocks"])
def sparse_attn_forward_8bit(
    q, q_order, queries, keys, summaries, channels, slope, mask, lists, active, results, recipe, scale, heads, group,
    seqlen_q, seqlen_k, summary_blocks, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, TILE_Q: tl.constexpr,
):  # fmt: skip
    tile, b, h = place(tl.cdiv(seqlen_q, TILE_Q), heads)
    head = b * heads + h
    if active is not None and tl.load(active + head) == 0:
        return
    row, key_blocks = head * tl.cdiv(seqlen_q, BLOCK_Q) + tile * TILE_Q // BLOCK_Q, tl.cdiv(seqlen_k, BLOCK_K)
    loop = start_loop(lists, row, key_blocks, BLOCK_K, TILE_K, SUMMARIES=summaries is not None)
    if BLOCK_K == NARROW:  # the spare entries need a mask
        full = tl.minimum(tl.maximum(loop.full, GATHERED * BLOCK_K // TILE_K), loop.summary)
        loop = Loop(loop.entries, full, loop.summary, loop.end, loop.first_summary)
    rows, lanes = tile * TILE_Q + tl.arange(0, TILE_Q), tl.arange(0, TILE_K)
    rounded_q, q_scales = load_queries(queries, head * seqlen_q + tl.minimum(rows, seqlen_q - 1), HEAD_DIM_PADDED)

    sums, ones = no_sums(TILE_Q, VALUE_DIM_PADDED, recipe), tl.full([TILE_Q], 1, tl.float32)
    for kind in tl.static_range(PARTIAL, (FULL if summaries is None else SUMMARY) + 1):
        first, end = tiles_of(loop, kind)
        table, length = (summaries, summary_blocks) if kind == SUMMARY else (keys, key_blocks)
        table = head_of(table, head // group * length, BLOCK_K, HEAD_DIM_PADDED, VALUE_DIM_PADDED)
        kept_level, kept_sum = sums.level, sums.row_sum
        upcoming = tile_blocks(loop, first, kind, BLOCK_K, TILE_K)
        for i in range(first, end):
            blocks, upcoming = upcoming, tile_blocks(loop, i + 1, kind, BLOCK_K, TILE_K)
            # Never true: it gives the scales the layout of the sums, once and not for each tile.
            q_scales = tl.where(sums.level > float("inf"), sums.level, q_scales)
            starts = _tile_starts(loop, i, blocks, key_blocks, kind, BLOCK_K)
            s, scale_log2 = tile_scores(rounded_q, table, starts, BLOCK_K), q_scales * (scale * LOG2E)
            if kind == PARTIAL:
                columns = tile_columns(loop, i, blocks, lanes, kind, BLOCK_K)[None, :]
                s = apply_mask(s * q_scales[:, None], mask, b, h, rows[:, None], columns, seqlen_q, seqlen_k, scale)
                scale_log2 = ones * (scale * LOG2E)
            if kind == SUMMARY:
                s, scale_log2 = add_biases(s, scale_log2, summary_biases(lists, row, key_blocks, loop, i, lanes)), ones
            sums = add_tile(sums, s, scale_log2, table, starts, recipe)

    tokens = tokens_in(q_order, b, h // group, rows, seqlen_q)
    share = summaries_share(sums.level, sums.row_sum, kept_level, kept_sum)
    for j in tl.static_range(len(sums.accs)):
        dims, result = output_panel(sums, j, channels, head // group, recipe)
        if slope is not None:
            result = add_slope(result, q, slope, b, h, h // group, tokens, share[:, None], dims, HEAD_DIM, VALUE_DIM)
        store_rows(results.out, b, h, tokens, tokens >= 0, dims, VALUE_DIM, result)
    offsets = tl.load(queries.offsets + head * seqlen_q + rows, mask=rows < seqlen_q)
    lse = (sums.level + tl.log2(sums.row_sum)) / LOG2E + offsets * scale
    tl.store(address(results.lse, b, h, tokens), lse, mask=tokens >= 0)
    if results.shares is not None:
        tl.store(address(results.shares, b, h, rows), share, mask=rows < seqlen_q)


def launch_settings(problem: Problem) -> dict[str, Any]:
    """As in `forward.launch_settings`, but 8 bits leave room for 64 keys."""
    (_, _, key_width, value_width), mask = problem.head_sizes, problem.mask
    pair_bytes = mask.values.element_size() if mask.values is not None and mask.values.shape[2] > 1 else 0
    is_wide = max(key_width, value_width) > 128
    rows = 16 if is_wide or pair_bytes or mask.labels is not None else 32
    tile_q = 64 if is_wide else problem.block_size[0]
    warps, stage = tile_q // rows, TILE_K.value * (key_width + value_width + tile_q * pair_bytes)
    has_room = (tile_q * key_width + 2 * stage + 1024) * max(1, BUSY_WARPS // warps) <= card.current().shared_memory
    return {"TILE_Q": tile_q, "num_warps": warps, "num_stages": 3 if has_room else 2}


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    assert problem.precision.values is not None
    operands, lists = round_operands(problem), build_lists(problem.blocks, problem=problem)
    (batch, heads), settings = problem.q.shape[:2], launch_settings(problem)
    sparse_attn_forward_8bit[batch * heads * cdiv(problem.query_slots, settings["TILE_Q"])](
        strided(problem.q), strided(problem.q_order), *operands, strided(problem.slope), mask_arguments(problem.mask),
        lists, problem.active, result_arguments(problem, out, lse), recipe_of(problem.precision.values), problem.scale,
        heads, problem.group, problem.query_slots, problem.k.shape[2],
        operands.summaries.scales.shape[2] if operands.summaries else 0, *problem.head_sizes, *problem.block_size,
        **settings,
    )  # fmt: skip
