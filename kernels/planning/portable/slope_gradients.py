"""Gradients through the slope, to the keys and values that it was fitted to."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.clusters import CLUSTERS, cluster_start
from ...primitives.launch import Kernel
from ...primitives.tiles import flagged, load_rows, place, store_rows, strided
from ...spec import summaries
from ...spec.pattern import cdiv
from ...spec.problem import Problem
from ...spec.summaries import Clusters

PANEL = tl.constexpr(64)  # channels to a program
ROWS, SPAN = tl.constexpr(32), tl.constexpr(128)  # queries at once, and keys to a program


@Kernel
@triton.jit(do_not_specialize=["heads", "seqlen_q"])
def sparse_attn_slope_gradient(
    q, d_out, shares, centres, sums, heads, seqlen_q, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
):  # fmt: skip
    """Sums share * (q - centre)' d_out over one cluster's rows."""
    job, b, h = place(CLUSTERS * ((VALUE_DIM + PANEL - 1) // PANEL), heads)
    head, cluster, dims = b * heads + h, job % CLUSTERS, tl.arange(0, HEAD_DIM_PADDED)
    channels, entries = job // CLUSTERS * PANEL + tl.arange(0, PANEL), (head * CLUSTERS + cluster) * HEAD_DIM + dims
    centre = tl.load(centres + entries, mask=dims < HEAD_DIM, other=0.0).to(tl.float32)
    total = tl.zeros([HEAD_DIM_PADDED, PANEL], tl.float32)
    for start in range(cluster_start(cluster, seqlen_q), cluster_start(cluster + 1, seqlen_q), ROWS):
        rows = start + tl.arange(0, ROWS)
        share = tl.load(shares + head * seqlen_q + rows, mask=rows < seqlen_q, other=0.0)
        away = (load_rows(q, b, h, rows, rows < seqlen_q, dims, HEAD_DIM) - centre[None, :]) * share[:, None]
        d_rows = load_rows(d_out, b, h, rows, rows < seqlen_q, channels, VALUE_DIM)
        total = tl.dot(away.to(d_rows.dtype).T, d_rows, total)
    inside = (dims < HEAD_DIM)[:, None] & (channels < VALUE_DIM)[None, :]
    tl.store(sums + entries[:, None] * VALUE_DIM + channels[None, :], total, mask=inside)


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_slope_backward(
    x, fitted, factor, gradient, heads, length, IN_DIM: tl.constexpr, OUT_DIM: tl.constexpr, BLOCK: tl.constexpr
):
    """Adds (x - its block's mean) @ factor to the gradient. The product is centred in place of x, in fp32."""
    PANELS: tl.constexpr = (OUT_DIM + PANEL - 1) // PANEL
    job, b, h = place(tl.cdiv(length, SPAN) * PANELS, heads)
    slots, channels = job // PANELS * SPAN + tl.arange(0, SPAN), job % PANELS * PANEL + tl.arange(0, PANEL)
    valid, product = flagged(fitted, b, h, slots, slots < length), tl.zeros([SPAN, PANEL], tl.float32)
    for start in tl.range(0, IN_DIM, PANEL, num_stages=2):
        dims = start + tl.arange(0, PANEL)
        rows = load_rows(x, b, h, slots, valid, dims, IN_DIM)
        product = tl.dot(rows, load_rows(factor, b, h, dims, dims < IN_DIM, channels, OUT_DIM), product)
    blocks = product.reshape(SPAN // BLOCK, BLOCK, PANEL)
    counts = tl.maximum(tl.sum(valid.to(tl.float32).reshape(SPAN // BLOCK, BLOCK), 1), 1)
    centred = (blocks - (tl.sum(blocks, 1) / counts[:, None])[:, None, :]).reshape(SPAN, PANEL)
    centred += load_rows(gradient, b, h, slots, valid, channels, OUT_DIM)
    store_rows(gradient, b, h, slots, valid, channels, OUT_DIM, centred)


def add_slope_gradients(
    problem: Problem, clusters: Clusters, fitted: Tensor | None, d_out: Tensor, shares: Tensor, dk: Tensor, dv: Tensor
) -> None:
    (batch, heads, seqlen_q, dim), (key_heads, seqlen_k, value_dim) = problem.q.shape, problem.v.shape[1:]
    sums = d_out.new_empty(batch, key_heads, problem.group * summaries.CLUSTERS, dim, value_dim, dtype=torch.float32)
    sparse_attn_slope_gradient[batch * heads * summaries.CLUSTERS * cdiv(value_dim, PANEL.value)](
        strided(problem.q), strided(d_out), shares, clusters.centres, sums, heads, seqlen_q, *problem.head_sizes[:3],
        num_warps=4 if dim <= 128 else 8,
    )  # fmt: skip
    d_slope = (sums.sum(2) * summaries.slope_factor(problem.scale, seqlen_k, fitted)).to(d_out.dtype)
    for gradient, x, factor in ((dk, problem.v, d_slope.mT.contiguous()), (dv, problem.k, d_slope)):
        sparse_attn_slope_backward[batch * key_heads * cdiv(seqlen_k, SPAN.value) * cdiv(factor.shape[3], PANEL.value)](
            *map(strided, (x, fitted, factor, gradient)), key_heads, seqlen_k, *factor.shape[2:], problem.block_size[1]
        )
