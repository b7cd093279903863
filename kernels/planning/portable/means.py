"""The means of full blocks, for the published methods. One pass gathers, copies and pools."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.tiles import (
    address,
    flagged,
    load_rows,
    place,
    store_rows,
    strided,
    tokens_in,
)
from ...spec.pattern import cdiv, padded
from ...spec.planning import Moments


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_block_moments(x, order, valid_tokens, ordered, means, powers, heads, length, HEAD_DIM: tl.constexpr,
                              HEAD_DIM_PADDED: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    block, b, h = place(tl.cdiv(length, BLOCK), heads)
    slots, dims = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, HEAD_DIM_PADDED)
    tokens = tokens_in(order, b, h, slots, length)
    rows = load_rows(x, b, h, tokens, tokens >= 0, dims, HEAD_DIM)
    if ordered is not None:
        store_rows(ordered, b, h, slots, slots < length, dims, HEAD_DIM, rows)
    valid = flagged(valid_tokens, b, h, tokens, tokens >= 0)
    rows = tl.where(valid[:, None], rows.to(tl.float32), 0)
    count = tl.maximum(tl.sum(valid.to(tl.float32), 0), 1.0)
    tl.store(address(means, b, h, block) + dims, tl.sum(rows, 0) / count, mask=dims < HEAD_DIM)
    if powers is not None:
        tl.store(address(powers, b, h, block) + dims, tl.sum(rows * rows, 0) / count, mask=dims < HEAD_DIM)


def block_moments(
    x: Tensor,
    size: int,
    order: Tensor | None = None,
    valid: Tensor | None = None,
    squares: bool = False,
    copy: bool = False,
) -> Moments:
    batch, heads, length, dim = x.shape
    length = length if order is None else order.shape[2]
    means = x.new_empty(batch, heads, cdiv(length, size), dim, dtype=torch.float32)
    powers = torch.empty_like(means) if squares else None
    ordered = x.new_empty(batch, heads, length, dim) if copy else None
    sparse_attn_block_moments[batch * heads * cdiv(length, size)](
        *map(strided, (x, order, valid, ordered, means, powers)), heads, length, dim, padded(dim), size,
        num_warps=max(2, size * padded(dim) // 4096),
    )  # fmt: skip
    return Moments(means, powers, ordered)
