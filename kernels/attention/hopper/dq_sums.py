"""The fifth product: the kernel that holds keys also finds each tile's part of dQ, and adds it to sums in fp32.

TMA does the atomic additions, so their order, and the last bits of dQ, vary from run to run. The sums are
squares of 64 queries by 64 channels, each in the order of a product's registers, which spares the loop a transpose.
The L2 cache limits the additions, so two groups add once for their 128 keys. The method is FlashAttention 3's.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.tiles import place, store_rows, strided
from ...spec.problem import Problem
from .compat import (
    TensorDescriptor,
    async_add,
    barrier,
    fence_async_shared,
    gl,
    gluon,
    reinterpret,
    tma,
    warpgroup_mma,
)
from .rows import ROWS, afresh, mma_layout, zero_rows

WIDTH = gl.constexpr(128)  # the padded head size
LINE = gl.constexpr(256)  # numbers: the widest box that TMA takes
LINES = gl.constexpr(ROWS.value**2 // LINE.value)  # in a square


class Buffers(NamedTuple):
    """A group's shared memory. It takes half the channels, and the keys of both groups."""

    k: Any
    v: Any
    sums: Any  # the descriptor
    ds: Any  # two of each, used in turns, so that one meeting for each tile is enough
    other_ds: Any
    half: Any  # of its own keys
    other_half: Any
    square: Any


def new_sums(stats: Tensor) -> Tensor:
    return stats.new_zeros(*stats.shape[:3], WIDTH.value)


def describe_sums(sums: Tensor) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2)
    return TensorDescriptor.from_tensor(sums.view(-1, LINE.value), [LINES.value, LINE.value], layout)


@gluon.jit
def extend_buffers(buffers, others, sums):
    """Each group's buffers of keys and values, with what the fifth product needs."""
    k, v, other_k, other_v = buffers[0], buffers[1], others[0], others[1]
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, ROWS], k.dtype)
    ds = gl.allocate_shared_memory(k.dtype, [2, ROWS, ROWS], LAYOUT)
    other_ds = gl.allocate_shared_memory(k.dtype, [2, ROWS, ROWS], LAYOUT)
    halves = reinterpret(k, k.dtype, [2, ROWS, ROWS], LAYOUT)
    other_halves = reinterpret(other_k, k.dtype, [2, ROWS, ROWS], LAYOUT)
    square = gl.allocate_shared_memory(gl.float32, [LINES, LINE], sums.layout)
    other_square = gl.allocate_shared_memory(gl.float32, [LINES, LINE], sums.layout)
    first = Buffers(k, v, sums, ds, other_ds, halves.index(0), other_halves.index(0), square)
    return first, Buffers(other_k, other_v, sums, other_ds, ds, other_halves.index(1), halves.index(1), other_square)


@gluon.jit
def meet():
    """A barrier for both groups, without the producer. After it, TMA has read their last squares."""
    tma.store_wait(0)
    gl.inline_asm_elementwise("bar.sync 8, 256;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def start_mma(buffers, ds, i):
    """`ds` is keys by queries, and only shared memory can transpose it."""
    own, other = buffers.ds.index(i & 1), buffers.other_ds.index(i & 1)
    own.store(ds)
    fence_async_shared()
    meet()
    unused = zero_rows(ROWS, mma_layout(ROWS))
    pending = warpgroup_mma(own.permute((1, 0)), afresh(buffers.half, i), unused, use_acc=False, is_async=True)
    return warpgroup_mma(other.permute((1, 0)), afresh(buffers.other_half, i), pending, is_async=True)


@gluon.jit
def add_square(buffers, square, first_query, half):
    """`first_query` counts through the batch and the heads."""
    buffers.square.store(square.reshape([4, 2, 8, 8, 4, 2]).permute((3, 0, 2, 4, 1, 5)).reshape([LINES, LINE]))
    fence_async_shared()
    barrier()
    async_add(buffers.sums, [(first_query // (LINE // WIDTH) + half * LINES).to(gl.int32), 0], buffers.square)


@Kernel
@triton.jit(do_not_specialize=["heads", "seqlen_q", "tiles"])
def sparse_attn_hopper_finish_dq(sums, dq, scale, heads, seqlen_q, tiles, DIM: tl.constexpr):
    tile, b, h = place(tiles, heads)
    squares = tl.load(sums + tl.program_id(0).to(tl.int64) * (ROWS * WIDTH) + tl.arange(0, ROWS * WIDTH))
    gradient = squares.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(ROWS, WIDTH) * scale
    rows, dims = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    store_rows(dq, b, h, rows, rows < seqlen_q, dims, DIM, gradient)


def finish(problem: Problem, sums: Tensor) -> Tensor:
    (batch, heads, seqlen_q, dim), tiles = problem.q.shape, sums.shape[2] // ROWS.value
    dq = torch.empty_like(problem.q)
    sparse_attn_hopper_finish_dq[batch * heads * tiles](
        sums, strided(dq), problem.scale, heads, seqlen_q, tiles, dim, num_warps=8
    )
    return dq
