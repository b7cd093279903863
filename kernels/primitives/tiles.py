"""Addressing, masking and softmax, shared by the Triton and the Gluon kernels.

Nothing here creates a tensor from a bare shape, because Gluon would need a layout for it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.masks import Mask

LOG2E = tl.constexpr(1.4426950408889634)
NO_MAXIMUM = tl.constexpr(-1e30)  # finite, so that a row with no key yet never computes inf - inf
# Around this number fp32 counts in ones, so an integer sum that starts from its bits is a float with no conversion.
ZERO, ZERO_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
FP32_PRODUCTS = tl.constexpr("ieee" if torch.version.hip else "tf32x3")  # AMD's compiler lacks the second
ROW_PARTS = tl.constexpr(1 if torch.version.hip else 4)  # on NVIDIA's cards, four threads share a row of a product


class Strided(NamedTuple):
    """A tensor of up to four dimensions as one kernel argument."""

    data: Any
    batch: int
    head: int
    token: int
    dim: int


class MaskArguments(NamedTuple):
    keys: Strided | None  # the mask's values, where all queries share one row
    pairs: Strided | None  # the mask's values otherwise
    floor: Strided | None
    labels: Strided | None
    bounds: Strided | None
    rules: Any
    causal: Any


def strided(x: Tensor | None) -> Strided | None:
    """Dimensions of size 1 get stride 0, so they broadcast."""
    if x is None:
        return None
    shape, strides = x.shape, x.stride()
    if 1 in shape:
        strides = tuple([0 if size == 1 else stride for size, stride in zip(shape, strides)])
    return Strided(x.view(torch.uint8) if x.dtype is torch.bool else x, *(*strides, 0, 0)[:4])


def mask_arguments(mask: Mask) -> MaskArguments:
    values = strided(mask.values)
    keys, pairs = (values, None) if values is None or values.token == 0 else (None, values)
    rules = 0 if mask.labels is None else mask.labels.shape[2]
    tensors = map(strided, (mask.floor, mask.labels, mask.bounds))
    return MaskArguments._make((keys, pairs, *tensors, tl.constexpr(rules), tl.constexpr(mask.causal)))


def scratch_dtype(x: Tensor) -> torch.dtype:
    """For estimates that need fp32's range but not its precision. Triton's interpreter has no bf16 product."""
    return torch.bfloat16 if x.dtype == torch.bfloat16 or x.is_cuda else torch.float32


def scratch_type(x: Tensor) -> Any:
    """The same in Triton's terms."""
    return tl.bfloat16 if scratch_dtype(x) == torch.bfloat16 else tl.float32


@triton.jit
def place_of(job, blocks, heads):
    head = job // blocks
    return job % blocks, (head // heads).to(tl.int64), (head % heads).to(tl.int64)


@triton.jit
def place(blocks, heads):
    """This program's block, batch and head. The grid is flat because its other axes stop at 65,535."""
    return place_of(tl.program_id(0), blocks, heads)


@triton.jit
def address(x, b, h, tokens):
    return x.data + b * x.batch + h * x.head + tokens.to(tl.int64) * x.token


@triton.jit
def load_rows(x, b, h, tokens, valid, dims, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr = 0):
    """Rows of one head, with zeros past its width and where `valid` is false. `valid` may be None.

    HEAD_DIM_PADDED is needed where `dims` is only a part of it.
    """
    pointers = address(x, b, h, tokens)[:, None] + dims[None, :].to(tl.int64) * x.dim
    if valid is not None:
        rows = tl.load(pointers, mask=valid[:, None] & (dims[None, :] < HEAD_DIM), other=0.0)
    elif HEAD_DIM < max(HEAD_DIM_PADDED, dims.shape[0]):
        rows = tl.load(pointers, mask=dims[None, :] < HEAD_DIM, other=0.0)
    else:
        rows = tl.load(pointers)
    return rows


@triton.jit
def store_rows(x, b, h, tokens, valid, dims, HEAD_DIM: tl.constexpr, rows):
    pointers = address(x, b, h, tokens)[:, None] + dims[None, :].to(tl.int64) * x.dim
    tl.store(pointers, rows.to(x.data.dtype.element_ty), mask=valid[:, None] & (dims[None, :] < HEAD_DIM))


@triton.jit
def tokens_in(order, b, h, slots, length):
    """The token in each slot, or -1. `order` may be None."""
    if order is None:
        tokens = tl.where(slots < length, slots, -1)
    else:
        tokens = tl.load(address(order, b, h, slots), mask=slots < length, other=-1)
    return tokens


@triton.jit
def flagged(flags, b, h, tokens, valid):
    """`valid`, narrowed to the tokens that `flags` marks. `flags` may be None."""
    if flags is not None:
        valid = tl.load(address(flags, b, h, tokens), mask=valid, other=0) != 0
    return valid


@triton.jit
def finite(x):
    return tl.abs(x) < float("inf")


@triton.jit
def zero_if_not_finite(x):
    return tl.where(finite(x), x, 0)


@triton.jit
def _key_values(mask, b, h, columns, seqlen_k):
    return tl.load(address(mask.keys, b, h, columns * 0) + columns.to(tl.int64) * mask.keys.dim, columns < seqlen_k, 0)


@triton.jit
def visible_keys(mask, b, h, columns, seqlen_k):
    """The part of a boolean mask that all rows share."""
    if mask.keys is not None and mask.floor is None:
        return _key_values(mask, b, h, columns, seqlen_k) != 0
    else:
        return columns < seqlen_k


@triton.jit
def apply_mask(s, mask, b, h, rows, columns, seqlen_q, seqlen_k, scale, visible=None):
    """Mask the unscaled products `s`. `rows` and `columns` broadcast to its shape, either way round.

    `visible` is `visible_keys`, where the caller has loaded it ahead.
    """
    if visible is None:
        visible = visible_keys(mask, b, h, columns, seqlen_k)
    if mask.pairs is not None:
        pointers = address(mask.pairs, b, h, rows) + columns.to(tl.int64) * mask.pairs.dim
        value = tl.load(pointers, visible & (rows < seqlen_q), 0)
        if mask.floor is None:
            visible = visible & (value != 0)
    if mask.floor is not None:
        if mask.keys is not None:
            value = _key_values(mask, b, h, columns, seqlen_k)
        floor = tl.load(address(mask.floor, b, h, rows), rows < seqlen_q, 0.0)
        s = ((s * scale + value.to(tl.float32)) - floor) * (1 / scale)
    for rule in tl.static_range(mask.rules):
        label = tl.load(
            address(mask.labels, b, h, columns * 0 + rule) + columns * mask.labels.dim, columns < seqlen_k, 0
        )
        bounds = address(mask.bounds, b, h, rows) + 2 * rule * mask.bounds.dim
        least, greatest = tl.load(bounds, rows < seqlen_q, 0), tl.load(bounds + mask.bounds.dim, rows < seqlen_q, 0)
        visible = visible & (label >= least) & (label <= greatest)
    if mask.causal:
        visible = visible & (columns <= rows)
    return tl.where(visible, s, -float("inf"))


@triton.jit
def dot(a, b, acc=None):
    """`tl.dot`, which by itself would cut fp32 operands to TF32's ten bits."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision=FP32_PRODUCTS)
    else:
        return tl.dot(a, b, acc)


@triton.jit
def capped(s, cap):
    """cap * tanh(s / cap). `cap` may be None."""
    if cap is not None:
        s = cap - 2 * cap / (tl.exp2(s * (2 * LOG2E / cap)) + 1)
    return s


@triton.jit
def cap_derivative(capped_s, cap):
    return 1 - capped_s * capped_s * (1 / (cap * cap))


@triton.jit
def through_cap(ds, capped_s, cap):
    """From the gradient of capped products to that of the products. `cap` may be None."""
    if cap is not None:
        ds = ds * cap_derivative(capped_s, cap)
    return ds


@triton.jit
def online_softmax(s, row_max, row_sum, scale_log2):
    """One tile of the running softmax, in base 2: the logits are `s * unit`, with a positive `scale_log2` for each row.

    Returns the tile's weights, the factor for what was summed before, and the new maximum and total.
    """
    new_max = tl.maximum(row_max, tl.max(s, 1) * scale_log2)
    p = tl.exp2(s * scale_log2[:, None] - new_max[:, None])
    alpha = tl.exp2(row_max - new_max)
    return p, alpha, new_max, row_sum * alpha + tl.sum(p, 1)


@triton.jit
def add_biases(s, scale_log2, biases):
    """Base-2 logits with a bias for each column."""
    return s * scale_log2[:, None] + biases.to(tl.float32)[None, :]


@triton.jit
def thread_sums(x):
    """(rows, ROW_PARTS): the parts of a product's row sums that need no exchange between threads."""
    if ROW_PARTS == 1:
        return tl.sum(x, 1)[:, None]
    else:
        return tl.sum(tl.sum(x.reshape([x.shape[0], x.shape[1] // 8, 4, 2]), 1), 2)


@triton.jit
def to_int8(x, largest):
    """Round fp32 values up to `largest` in size to INT8. Returns them and their scale."""
    unit = tl.maximum(largest, 1e-15) / 127
    x = x * (1 / unit)
    return (x + tl.where(x < 0, -0.5, 0.5)).to(tl.int8), unit


@triton.jit
def scale_scores(s, scale_log2, q_scales, k_scale, FOR_MASK: tl.constexpr):
    """Undoes the rounding of INT8 products. Whatever a row shares goes into its `scale_log2`, unless a mask follows."""
    if FOR_MASK:
        s *= q_scales[:, None] * k_scale
    elif len(k_scale.shape) > 0:
        s, scale_log2 = s * k_scale, scale_log2 * q_scales
    else:
        scale_log2 *= q_scales * k_scale
    return s, scale_log2


@triton.jit
def quantize_queries(q, centre, b, h, dims):
    """INT8 rows, each row's scale, and the part of its products that centring the keys took away."""
    q = q.to(tl.float32)
    offset = tl.sum(q * tl.load(centre.data + b * centre.batch + h * centre.head + dims)[None, :], 1)
    rounded, unit = to_int8(q, tl.max(tl.abs(q), 1)[:, None])
    return rounded, tl.max(unit, 1) + offset * 0, offset  # the zero product carries a NaN, which INT8 cannot
