"""Dense attention for a few rows. Several programs share each row's keys, and a second kernel merges their results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.tiles import (
    LOG2E,
    NO_MAXIMUM,
    address,
    apply_mask,
    finite,
    load_rows,
    mask_arguments,
    online_softmax,
    place,
    strided,
    tokens_in,
)
from ...spec.pattern import cdiv
from ...spec.planning import row_shards
from ...spec.problem import Problem

MOST_SHARDS = tl.constexpr(row_shards(2**30))


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "n_q", "n_k", "capacity", "shards"])
def sparse_attn_exact_rows(
    q, q_order, k, v, mask, exact_rows, parts, softmaxes, scale, heads, group, n_q, n_k, capacity, shards,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    job, b, h = place(tl.cdiv(capacity, ROWS) * shards, heads)
    shard, first = job % shards, job // shards * ROWS
    exact_rows += (b * heads + h) * capacity
    if tl.load(exact_rows + first) >= 0:
        entries, dims, value_dims = first + tl.arange(0, ROWS), tl.arange(0, WIDTH), tl.arange(0, VALUE_WIDTH)
        slots = tl.load(exact_rows + entries, mask=entries < capacity, other=-1)
        rows = tl.maximum(slots, 0)
        queries = load_rows(q, b, h, tokens_in(q_order, b, h // group, rows, n_q), None, dims, DIM)
        top, total = tl.full([ROWS], NO_MAXIMUM, tl.float32), tl.zeros([ROWS], tl.float32)
        unit, acc = total + scale * LOG2E, tl.zeros([ROWS, VALUE_WIDTH], tl.float32)
        tiles = tl.cdiv(n_k, KEYS)
        for tile in range(shard * tiles // shards, (shard + 1) * tiles // shards):
            columns = tile * KEYS + tl.arange(0, KEYS)
            s = tl.dot(queries, load_rows(k, b, h // group, columns, columns < n_k, dims, DIM).T)
            s = apply_mask(s, mask, b, h, rows[:, None], columns[None, :], n_q, n_k, scale)
            p, decay, top, total = online_softmax(s, top, total, unit)
            values = load_rows(v, b, h // group, columns, columns < n_k, value_dims, VALUE_DIM)
            acc = tl.dot(p.to(values.dtype), values, acc * decay[:, None])
        records = ((b * heads + h) * capacity + entries) * shards + shard
        acc = tl.where(total[:, None] == 0, 0, acc / total[:, None])
        tl.store(parts + records[:, None] * VALUE_WIDTH + value_dims[None, :], acc, mask=(slots >= 0)[:, None])
        tl.store(softmaxes + 2 * records, total, mask=slots >= 0)
        tl.store(softmaxes + 2 * records + 1, top, mask=slots >= 0)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "n_q", "capacity", "shards"])
def sparse_attn_merge_rows(q_order, exact_rows, parts, softmaxes, out, lse, heads, group, n_q, capacity, shards,
                           DIM: tl.constexpr, WIDTH: tl.constexpr):  # fmt: skip
    """A result that is not finite is left out: it may come from a hidden key, which the pattern skips."""
    _, b, h = place(capacity, heads)
    slot = tl.load(exact_rows + tl.program_id(0))
    if slot >= 0:
        shard, dims = tl.arange(0, MOST_SHARDS), tl.arange(0, WIDTH)
        records, inside = tl.program_id(0).to(tl.int64) * shards + shard, shard < shards
        tops = tl.load(softmaxes + 2 * records + 1, mask=inside, other=NO_MAXIMUM)
        top = tl.max(tops, 0)
        weights = tl.load(softmaxes + 2 * records, mask=inside, other=0.0) * tl.exp2(tops - top)
        rows = tl.load(parts + records[:, None] * WIDTH + dims[None, :], mask=inside[:, None], other=0.0)
        total = tl.sum(weights, 0)
        row = tl.sum(rows * (weights / total)[:, None], 0)
        if tl.min(finite(row).to(tl.int32), 0) == 1:
            token = tokens_in(q_order, b, h // group, slot, n_q)
            tl.store(address(out, b, h, token) + dims * out.dim, row, mask=dims < DIM)
            tl.store(address(lse, b, h, token), (top + tl.log2(total)) / LOG2E)


def attend_exact_rows(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if (exact_rows := problem.exact_rows) is None:
        return
    (batch, heads, capacity), sizes, n_q = exact_rows.shape, problem.head_sizes, problem.query_slots
    shards, order = row_shards(problem.k.shape[2]), strided(problem.q_order)
    parts = out.new_empty(exact_rows.numel(), shards, sizes[3])
    softmaxes = out.new_empty(exact_rows.numel(), shards, 2, dtype=torch.float32)
    rows = keys = 32 if max(sizes) > 128 else 64
    stages = 3 if max(sizes) <= (64 if problem.mask.depends_on_query else 128) else 2  # what fits a GeForce
    sparse_attn_exact_rows[batch * heads * cdiv(capacity, rows) * shards](
        strided(problem.q), order, strided(problem.k), strided(problem.v), mask_arguments(problem.mask), exact_rows,
        parts, softmaxes, problem.scale, heads, problem.group, n_q, problem.k.shape[2], capacity, shards, *sizes,
        rows, keys, num_stages=stages,
    )  # fmt: skip
    sparse_attn_merge_rows[exact_rows.numel()](
        order, exact_rows, parts, softmaxes, strided(out), strided(lse), heads, problem.group, n_q, capacity, shards,
        sizes[1], sizes[3], num_warps=2,
    )  # fmt: skip
