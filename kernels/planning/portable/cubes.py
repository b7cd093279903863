"""The order that follows a grid's cubes. It needs no sort, because a token can count those that come before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...spec.pattern import cdiv
from ...spec.settings import Grid

CHUNK = tl.constexpr(256)


@triton.jit
def _extent(position, length, side):
    """Along one axis, how much of the aligned cube around `position` lies inside the grid."""
    return tl.minimum(length - (position & -side), side)


@Kernel
@triton.jit(do_not_specialize=["length", "start", "frames", "height", "width", "levels"])
def sparse_attn_cubes(order, length, start, frames, height, width, levels):
    """Each level halves a cube by frame, by row and by column. A token in a later half comes after the earlier one."""
    tokens = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    cell, cells = tokens - start, frames * height * width
    t, y, x = cell // (height * width), cell // width % height, cell % width
    before = tl.zeros([CHUNK], tl.int32)
    for level in range(levels):
        side = 1 << level
        own_frames, all_columns = _extent(t, frames, side), _extent(x, width, 2 * side)
        before += (t & side) * _extent(y, height, 2 * side) * all_columns
        before += own_frames * (y & side) * all_columns
        before += own_frames * _extent(y, height, side) * (x & side)
    slots = tl.where(cell < 0, cells + tokens, tl.where(cell < cells, before, tokens))
    tl.store(order + slots, tokens, mask=tokens < length)


def cube_order(grid: Grid, start: int, k: Tensor) -> Tensor:
    length = k.shape[2]
    order = k.new_empty(1, 1, length, dtype=torch.int32)
    sparse_attn_cubes[cdiv(length, CHUNK.value)](order, length, start, *grid, max(grid).bit_length())
    return order
