"""The summaries' slope: what a summary misses to first order, as one matrix for each head. It follows PISA."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...attention.lists import NARROW, WHOLE
from ...primitives.launch import Kernel
from ...primitives.tiles import address, finite, flagged, load_rows, place_of, store_rows, strided
from ...spec import planning
from ...spec.pattern import cdiv, padded
from ...spec.planning import Pooled

SLOPE_BLOCKS = tl.constexpr(planning.SLOPE_BLOCKS)
ROWS = tl.constexpr(32)  # of the matrix, for one program


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "length", "shards"])
def sparse_attn_slope(
    k, v, summary_k, states, pinned, slope, sums, finished, scale, heads, group, length, shards, DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Several programs share the samples. The last to finish adds up their sums, always in the same order."""
    job, shard = tl.program_id(0) // shards, tl.program_id(0) % shards
    part, b, h = place_of(job, (DIM + ROWS - 1) // ROWS, heads)
    dims, value_dims, lanes = part * ROWS + tl.arange(0, ROWS), tl.arange(0, VALUE_WIDTH), tl.arange(0, TILE)
    whole, samples = length // NARROW, tl.arange(0, SLOPE_BLOCKS)
    count = tl.minimum(whole, SLOPE_BLOCKS)
    reach = tl.maximum(whole, SLOPE_BLOCKS)
    blocks = samples * reach // SLOPE_BLOCKS
    state = tl.load(address(states, b, h * group, blocks * 0) + blocks * states.dim, mask=samples < count, other=0)
    usable = ((state == WHOLE) & ~flagged(pinned, b, h, blocks, samples < count)).to(tl.int64)
    bits = usable << (samples & 63)  # in two numbers, so that no load in the loop waits for another
    low, high = tl.sum(tl.where(samples < 64, bits, 0), 0), tl.sum(tl.where(samples < 64, 0, bits), 0)

    products = tl.zeros([VALUE_WIDTH, ROWS], tl.float32)
    for first in range(shard * TILE, count * NARROW, shards * TILE):
        sample = (first + lanes) // NARROW
        block, used = sample * reach // SLOPE_BLOCKS, (tl.where(sample < 64, low, high) >> (sample & 63)) & 1 != 0
        tokens, means = block * NARROW + lanes % NARROW, load_rows(summary_k, b, h, block, used, dims, DIM)
        keys = load_rows(k, b, h, tokens, used, dims, DIM) - means
        products = tl.dot(load_rows(v, b, h, tokens, used, value_dims, VALUE_DIM).T, keys, products)

    sums += (job.to(tl.int64) * shards * ROWS + tl.arange(0, ROWS)[:, None]) * VALUE_WIDTH + value_dims[None, :]
    tl.store(sums + shard * ROWS * VALUE_WIDTH, products.T)
    tl.debug_barrier()
    if tl.atomic_add(finished + job, 1, sem="acq_rel") == shards - 1:
        total = tl.zeros([ROWS, VALUE_WIDTH], tl.float32)
        for other in tl.range(shards, loop_unroll_factor=4):
            total += tl.load(sums + other * ROWS * VALUE_WIDTH, cache_modifier=".cg")
        mean = (total * (scale / NARROW / tl.maximum(tl.sum(usable, 0), 1))).to(slope.data.dtype.element_ty)
        store_rows(slope, b, h, dims, dims < DIM, value_dims, VALUE_DIM, tl.where(finite(mean.to(tl.float32)), mean, 0))


def fit_slope(keys: Pooled, states: Tensor, scale: float) -> Tensor:
    (batch, heads, length, dim), value_dim = keys.k.shape, keys.v.shape[3]
    slope, width = keys.k.new_empty(batch, heads, dim, value_dim), padded(value_dim)
    jobs, shards = batch * heads * cdiv(dim, ROWS.value), planning.slope_shards(length)
    sums = slope.new_empty(jobs, shards, ROWS.value, width, dtype=torch.float32)
    sparse_attn_slope[jobs * shards](
        *map(strided, (keys.k, keys.v, keys.summaries[0], states, keys.pinned, slope)), sums,
        slope.new_zeros(jobs, dtype=torch.int32), scale, heads, max(1, states.shape[1] // heads), length, shards, dim,
        value_dim, width, TILE=min(128, 16384 // width), num_stages=3,
    )  # fmt: skip
    return slope
