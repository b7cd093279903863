"""The forward kernel for every card: one program for each tile of queries."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives import card
from ...primitives.launch import Kernel
from ...primitives.tiles import (
    LOG2E,
    NO_MAXIMUM,
    ROW_PARTS,
    ZERO,
    ZERO_BITS,
    add_biases,
    address,
    apply_mask,
    capped,
    dot,
    load_rows,
    mask_arguments,
    online_softmax,
    place,
    quantize_queries,
    scale_scores,
    store_rows,
    strided,
    thread_sums,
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
    Lists,
    Loop,
    ask_to_redo,
    build_lists,
    redo_flag,
    start_loop,
    summaries_share,
    summary_biases,
    tile_blocks,
    tile_columns,
    tile_scales,
    tiles_of,
)
from ..quantize import Prepared, prepare

REDO_ROWS = tl.constexpr(32)  # rows of the pattern that one program checks
BUSY_WARPS = 8  # on an SM: two for each scheduler, so that one's softmax overlaps the other's products


class Keys(NamedTuple):
    """The keys, or the summary keys, as one kernel argument."""

    k: Any
    v: Any


class Results(NamedTuple):
    out: Any
    lse: Any
    shares: Any


@triton.jit
def _int8_mma(queries, k, RAISED: tl.constexpr):
    """In fp32. RAISED adds ZERO to it, which costs the caller nothing to take off with the row's maximum."""
    if RAISED:
        start = tl.full([queries.shape[0], k.shape[0]], ZERO_BITS, tl.int32)
        return tl.dot(queries, k.T, start, out_dtype=tl.int32).to(tl.float32, bitcast=True)
    else:
        return tl.dot(queries, k.T, out_dtype=tl.int32).to(tl.float32)


@triton.jit
def _add_values(accs, alpha, p, v, b, h, columns, valid, VALUE_DIM: tl.constexpr):
    PANEL: tl.constexpr = accs[0].shape[1]
    added = ()
    for j in tl.static_range(len(accs)):
        values = load_rows(v, b, h, columns, valid, j * PANEL + tl.arange(0, PANEL), VALUE_DIM, len(accs) * PANEL)
        panel = dot(p.to(values.dtype), values, accs[j] * alpha[:, None])
        added += (panel,)  # type: ignore[assignment]
    return added


@triton.jit
def add_slope(acc, q, slope, b, h, key_head, tokens, factor, channels, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """acc + factor * q @ slope, a few rows at a time: they must fit beside a kernel's tiles in shared memory."""
    STEP: tl.constexpr = 32
    product = tl.zeros_like(acc)
    for start in tl.range(0, HEAD_DIM, STEP, num_stages=1):
        part = start + tl.arange(0, STEP)
        left = load_rows(q, b, h, tokens, tokens >= 0, part, HEAD_DIM)
        right = load_rows(slope, b, key_head, part, part < HEAD_DIM, channels, VALUE_DIM)
        product = tl.dot(left, right, product)
    return acc + factor * product


@triton.jit
def _attend(
    tile, b, h, q, q_order, keys, summaries, slope, int8, mask, lists, results, scale, cap, heads, group,
    seqlen_q, seqlen_k, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr, FROZEN: tl.constexpr,
):  # fmt: skip
    key_head = h // group
    row = (b * heads + h) * tl.cdiv(seqlen_q, BLOCK_Q) + tile * TILE_Q // BLOCK_Q
    loop = start_loop(lists, row, tl.cdiv(seqlen_k, BLOCK_K), BLOCK_K, TILE_K, SUMMARIES=summaries is not None)
    full = loop.full + FROZEN  # a tile that every row sees goes into the maximum
    if BLOCK_K == NARROW:  # the spare entries need a mask
        full = tl.maximum(full, GATHERED * BLOCK_K // TILE_K)
    loop = Loop(loop.entries, tl.minimum(full, loop.summary), loop.summary, loop.end, loop.first_summary)

    rows, lanes, dims = tile * TILE_Q + tl.arange(0, TILE_Q), tl.arange(0, TILE_K), tl.arange(0, HEAD_DIM_PADDED)
    tokens = tokens_in(q_order, b, key_head, rows, seqlen_q)
    queries = load_rows(q, b, h, tokens, tokens >= 0, dims, HEAD_DIM)
    offset = tl.zeros([TILE_Q], tl.float32)
    if int8 is not None:
        queries, q_scales, offset = quantize_queries(queries, int8.centre, b, key_head, dims)

    row_max = tl.full([TILE_Q], NO_MAXIMUM, tl.float32)
    row_sum = tl.zeros([TILE_Q], tl.float32)
    RAISED: tl.constexpr = FROZEN and int8 is not None and TILE_K <= BLOCK_K  # where a tile has one scale
    # Triton spreads a product that is wider than tall over warps by columns, and its weights then cross shared memory.
    PANEL: tl.constexpr = min(VALUE_DIM_PADDED, TILE_Q)
    accs = (tl.zeros([TILE_Q, PANEL], tl.float32),) * (VALUE_DIM_PADDED // PANEL)
    for kind in tl.static_range(PARTIAL, (FULL if summaries is None else SUMMARY) + 1):
        first, end = tiles_of(loop, kind)
        source = summaries if kind == SUMMARY else keys
        kept_max, kept_sum, sums = row_max, row_sum, tl.zeros([TILE_Q, ROW_PARTS], tl.float32)
        upcoming = tile_blocks(loop, first, kind, BLOCK_K, TILE_K)
        for i in range(first, end):
            # Read a tile ahead, the list takes no stage from the pipeline of keys and values.
            blocks, upcoming = upcoming, tile_blocks(loop, i + 1, kind, BLOCK_K, TILE_K)
            columns = tile_columns(loop, i, blocks, lanes, kind, BLOCK_K)
            valid = columns < seqlen_k if kind == PARTIAL else None
            k = load_rows(source.k, b, key_head, columns, valid, dims, HEAD_DIM)
            scale_log2 = tl.full([TILE_Q], LOG2E, tl.float32) * scale
            if int8 is None:
                s = capped(dot(queries, k.T), cap)
            else:
                s = _int8_mma(queries, k, RAISED and kind == FULL)
                q_scales = tl.where(
                    row_max > float("inf"), row_max, q_scales
                )  # never: this gives them the layout of `row_max`
                k_scale = tile_scales(int8, b, key_head, blocks, lanes, seqlen_k, kind, BLOCK_K)
                s, scale_log2 = scale_scores(s, scale_log2, q_scales, k_scale, kind == PARTIAL)
            if kind == PARTIAL:
                s = apply_mask(s, mask, b, h, rows[:, None], columns[None, :], seqlen_q, seqlen_k, scale)
            if kind == SUMMARY:
                s = add_biases(s, scale_log2, summary_biases(lists, row, tl.cdiv(seqlen_k, BLOCK_K), loop, i, lanes))
                scale_log2 = tl.full([TILE_Q], 1, tl.float32)
            if FROZEN and kind != PARTIAL:  # see `ask_to_redo`
                p = tl.exp2(
                    s * scale_log2[:, None]
                    - (row_max + ZERO * scale_log2 if RAISED and kind == FULL else row_max)[:, None]
                )
                alpha, sums = tl.full([TILE_Q], 1, tl.float32), sums + thread_sums(p)
            else:
                p, alpha, row_max, row_sum = online_softmax(s, row_max, row_sum, scale_log2)
            accs = _add_values(accs, alpha, p, source.v, b, key_head, columns, valid, VALUE_DIM)
        if FROZEN and kind != PARTIAL:
            row_sum += tl.sum(sums, 1)

    if FROZEN:
        ask_to_redo(lists, row, rows, row_sum)
    tokens, share = (
        tokens_in(q_order, b, key_head, rows, seqlen_q),
        summaries_share(row_max, row_sum, kept_max, kept_sum),
    )
    for j in tl.static_range(len(accs)):
        channels, result = j * PANEL + tl.arange(0, PANEL), accs[j] * tl.where(row_sum == 0, 0, 1 / row_sum)[:, None]
        if slope is not None:
            result = add_slope(result, q, slope, b, h, key_head, tokens, share[:, None], channels, HEAD_DIM, VALUE_DIM)
        store_rows(results.out, b, h, tokens, tokens >= 0, channels, VALUE_DIM, result)
    tl.store(
        address(results.lse, b, h, tokens), (row_max + tl.log2(row_sum)) / LOG2E + offset * scale, mask=tokens >= 0
    )
    if results.shares is not None:
        tl.store(address(results.shares, b, h, rows), share, mask=rows < seqlen_q)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k", "rows_to_check"])
def sparse_attn_forward(
    q, q_order, keys, summaries, slope, int8, mask, lists, active, results, scale, cap, heads, group,
    seqlen_q, seqlen_k, rows_to_check, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr, FROZEN: tl.constexpr,
):  # fmt: skip
    if rows_to_check is None:
        tile, b, h = place(tl.cdiv(seqlen_q, TILE_Q), heads)
        if active is None or tl.load(active + b * heads + h) != 0:
            _attend(
                tile, b, h, q, q_order, keys, summaries, slope, int8, mask, lists, results, scale, cap, heads,
                group, seqlen_q, seqlen_k, HEAD_DIM, VALUE_DIM, HEAD_DIM_PADDED, VALUE_DIM_PADDED, BLOCK_Q, BLOCK_K,
                TILE_Q, TILE_K, FROZEN,
            )  # fmt: skip
    else:
        rows = tl.program_id(0).to(tl.int64) + tl.arange(0, REDO_ROWS) * tl.num_programs(0)
        if tl.max(tl.load(redo_flag(lists, rows), mask=rows < rows_to_check, other=0), 0) != 0:
            for row in range(tl.program_id(0), rows_to_check, tl.num_programs(0)):
                head = tl.cast(row // tl.cdiv(seqlen_q, BLOCK_Q), tl.int64)
                if tl.load(redo_flag(lists, row)) != 0:
                    _attend(
                        row % tl.cdiv(seqlen_q, BLOCK_Q), head // heads, head % heads, q, q_order, keys, summaries,
                        slope, int8, mask, lists, results, scale, cap, heads, group, seqlen_q, seqlen_k,
                        HEAD_DIM, VALUE_DIM, HEAD_DIM_PADDED, VALUE_DIM_PADDED, BLOCK_Q, BLOCK_K, BLOCK_Q, TILE_K,
                        False,
                    )  # fmt: skip


def result_arguments(problem: Problem, out: Tensor, lse: Tensor) -> Results:
    return Results(strided(out), strided(lse), strided(problem.shares))


def key_arguments(prepared: Prepared) -> tuple[Keys, Keys | None]:
    summaries = None if prepared.summary_k is None else Keys(strided(prepared.summary_k), strided(prepared.summary_v))
    return Keys(strided(prepared.k), strided(prepared.v)), summaries


def supports(problem: Problem) -> bool:
    """In fp32 the kernels attend to listed blocks, and no more."""
    return problem.q.element_size() == 2 or not (
        problem.summaries or problem.is_narrow or problem.narrow_blocks is not None
    )


def launch_settings(problem: Problem, prepared: Prepared, redo: bool) -> dict[str, Any]:
    """Every card gives a thread 255 registers, which set the tiles. Its shared memory sets the stages."""
    width, mask = max(problem.head_sizes), problem.mask
    if problem.q.element_size() > 2:
        rows = 16 if width > 128 else 32
        return {"TILE_Q": rows, "TILE_K": rows, "FROZEN": False, "num_warps": rows // 16, "num_stages": 1}
    pair_bytes = mask.values.element_size() if mask.values is not None and mask.values.shape[2] > 1 else 0
    # A warp reads every key from shared memory, so it holds 32 rows unless something else needs the registers.
    rows = 16 if width > 128 or pair_bytes or mask.labels is not None or redo else card.current().warp_rows
    tile_q = 64 if width > 128 else problem.block_size[0]
    tile_k = 32 if rows * width >= 32 * 128 or pair_bytes else 64
    warps, key_bytes = tile_q // rows, prepared.k.element_size() * width
    held, stage = tile_q * key_bytes, tile_k * (key_bytes + 2 * width + tile_q * pair_bytes)
    has_room = (held + 2 * stage + 1024) * max(1, BUSY_WARPS // warps) <= card.current().shared_memory
    frozen = width <= 128 and prepared.v.dtype != torch.float16 and not redo
    stages = 1 if redo else 3 if has_room else 2  # Triton keeps one stage fewer than this
    return {"TILE_Q": tile_q, "TILE_K": tile_k, "FROZEN": frozen, "num_warps": warps, "num_stages": stages}


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    prepared, lists = prepare(problem), build_lists(problem.blocks, problem=problem)
    if launch(problem, prepared, lists, out, lse):
        launch(problem, prepared, lists, out, lse, redo=True)


def launch(problem: Problem, prepared: Prepared, lists: Lists, out: Tensor, lse: Tensor, redo: bool = False) -> bool:
    """With `redo`, only the rows of the pattern that an earlier kernel flagged. Returns whether this one may flag."""
    (batch, heads), settings = problem.q.shape[:2], launch_settings(problem, prepared, redo)
    programs = batch * heads * cdiv(problem.query_slots, settings["TILE_Q"])
    sparse_attn_forward[cdiv(programs, REDO_ROWS.value) if redo else programs](
        strided(problem.q), strided(problem.q_order), *key_arguments(prepared), strided(problem.slope), prepared.int8,
        mask_arguments(problem.mask), lists, None if redo else problem.active,
        result_arguments(problem, out, lse), problem.scale, problem.product_cap, heads, problem.group,
        problem.query_slots, problem.k.shape[2], programs if redo else None, *problem.head_sizes, *problem.block_size,
        **settings,
    )  # fmt: skip
    return settings["FROZEN"]
