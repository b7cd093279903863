"""Describes each token by its coordinates along the directions that move the logits most."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.sample import scatter
from ...primitives.tiles import dot, finite, flagged, load_rows, place, scratch_dtype, strided
from ...spec import planning
from ...spec.pattern import cdiv, padded
from ...spec.planning import Description
from .statistics import position_weights, sample_statistics, table_of

COLUMNS = tl.constexpr(16)  # of a basis while it is sought: the least that a product takes, and the most directions
SUBSPACE_ROUNDS, WHITENING = tl.constexpr(planning.SUBSPACE_ROUNDS), tl.constexpr(planning.WHITENING)
MEMBERS = tl.constexpr(planning.MEMBERS)


@triton.jit
def _times(tables, count, mean_weight, w, scratch, TILE: tl.constexpr):
    """The mean over `count` tables of (covariance + mean_weight * mean mean') w. It is read back in tiles."""
    HEAD_DIM_PADDED: tl.constexpr = w.shape[0]
    dims, columns = tl.arange(0, HEAD_DIM_PADDED), tl.arange(0, COLUMNS)
    tl.debug_barrier()
    tl.store(scratch + dims[:, None] * COLUMNS + columns[None, :], w)
    tl.debug_barrier()
    product = tl.zeros(w.shape, tl.float32)
    for member in range(count):
        table = table_of(tables, member, HEAD_DIM_PADDED)
        means = table + HEAD_DIM_PADDED * HEAD_DIM_PADDED
        for start in range(0, HEAD_DIM_PADDED, TILE):
            inner = start + tl.arange(0, TILE)
            moment = tl.load(table + dims[:, None] * HEAD_DIM_PADDED + inner[None, :])
            moment += mean_weight * tl.load(means + dims)[:, None] * tl.load(means + inner)[None, :]
            part = tl.load(scratch + inner[:, None] * COLUMNS + columns[None, :])
            product = dot(moment, part, product)  # weak directions drown in plain tf32
    return product / count


@triton.jit
def _orthonormaliser(gram, DIRECTIONS: tl.constexpr):
    """The matrix that does Gram-Schmidt on the columns of anything whose inner products are `gram`."""
    rows, columns = tl.arange(0, COLUMNS)[:, None], tl.arange(0, COLUMNS)[None, :]
    t = (rows == columns).to(tl.float32)
    ridges = 1e-5 * tl.sum(t * tl.abs(gram), 0)[None, :] + 1e-30
    for j in range(DIRECTIONS):
        row = tl.sum(tl.where(rows == j, gram, 0), 0)[None, :]
        pivot = tl.sum(tl.where(columns == j, tl.abs(row) + ridges, 0), 1)[:, None]
        overlap = tl.where(columns > j, row / pivot, 0)
        t -= tl.sum(tl.where(columns == j, t, 0), 1)[:, None] * overlap
        gram -= tl.sum(tl.where(columns == j, gram, 0), 1)[:, None] * overlap
        t *= tl.where(columns == j, tl.rsqrt(pivot), 1)
    return t


@triton.jit
def _either(is_first, first, second):
    """`tl.where` for pointers into two tensors, on which Triton 3.6's compiler for AMD fails."""
    return tl.multiple_of(tl.where(is_first, first.to(tl.int64), second.to(tl.int64)).to(first.dtype), 16)


@Kernel
@triton.jit(do_not_specialize=["group"])
def sparse_attn_directions(statistics, scratch, bases, offsets, variances, group, HEAD_DIM_PADDED: tl.constexpr,
                           DIRECTIONS: tl.constexpr, TILE: tl.constexpr):  # fmt: skip
    """Subspace iteration on the sampled logits, through the covariances of the two sides. It factors neither."""
    FEATURES: tl.constexpr = 2 * DIRECTIONS
    program = tl.program_id(0).to(tl.int64)
    head, of_queries = program // 2, program % 2 == 1
    queries, keys = (
        table_of(statistics.queries, head * group, HEAD_DIM_PADDED),
        table_of(statistics.keys, head, HEAD_DIM_PADDED),
    )
    own, other = _either(of_queries, queries, keys), _either(of_queries, keys, queries)
    # Softmax ignores the mean key but not the mean query, so only keys are centred as the other side.
    others, mean_weight = tl.where(of_queries, 1, tl.minimum(group, MEMBERS)), tl.where(of_queries, 0.0, 1.0)
    dims, columns = tl.arange(0, HEAD_DIM_PADDED)[:, None], tl.arange(0, COLUMNS)[None, :]
    first, used = of_queries.to(tl.int32) * DIRECTIONS, columns < DIRECTIONS
    entries = dims * FEATURES + first + columns
    scratch += program * HEAD_DIM_PADDED * COLUMNS
    w = tl.where(used, scatter(entries * entries % 65521).to(tl.float32) / 65536 - 0.5, 0)
    for _ in range(SUBSPACE_ROUNDS):
        a = _times(own, 1, 0.0, w, scratch, TILE)
        a /= tl.max(tl.abs(a), 0)[None, :] + 1e-30
        w = _times(other, others, mean_weight, a, scratch, TILE)
        w = dot(w, _orthonormaliser(dot(a.T, w), DIRECTIONS))
    along = tl.abs(tl.sum(w * _times(own, 1, 0.0, w, scratch, TILE), 0))
    factors = tl.exp2(tl.log2(along + 1e-6 * tl.max(along, 0) + 1e-30) * (-WHITENING / 2))
    if variances is not None:
        tl.store(variances + program, tl.sum(along * factors * factors, 0))
    w = (w * factors[None, :]).to(bases.dtype.element_ty)
    bases += program * HEAD_DIM_PADDED * FEATURES
    tl.store(bases + entries, w, mask=used)
    tl.store(bases + (entries ^ DIRECTIONS), tl.zeros_like(w), mask=used)  # the other side's features
    offset = tl.sum(tl.load(own + HEAD_DIM_PADDED * HEAD_DIM_PADDED + dims) * w, 0)[None, :]
    tl.store(offsets + head * FEATURES + first + columns, offset, mask=used)


@triton.jit
def _positions(tokens, axes, start, frames, height, width):
    """Each token's distance from the grid's centre along axes 0, 1 and 2, and 0 for a token outside it."""
    place = tokens[:, None] - start
    size = tl.where(axes == 0, frames, tl.where(axes == 1, height, width))[None, :]
    stride = tl.where(axes == 0, height * width, tl.where(axes == 1, width, 1))[None, :]
    return tl.where((place >= 0) & (place < frames * height * width), place // stride % size - (size - 1) * 0.5, 0)


@Kernel
@triton.jit(do_not_specialize=["heads", "length", "start", "frames", "height", "width"])
def sparse_attn_features(
    q, k, valid_keys, bases, offsets, variances, weights, features, order, heads, length, start, frames, height, width,
    grid_variance, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, DIRECTIONS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    FEATURES: tl.constexpr = 2 * DIRECTIONS
    tile, b, h = place(tl.cdiv(length, TILE), heads)
    tokens, dims, columns = tile * TILE + tl.arange(0, TILE), tl.arange(0, HEAD_DIM_PADDED), tl.arange(0, FEATURES)
    inside, head = tokens < length, b * heads + h
    basis = bases + head * 2 * HEAD_DIM_PADDED * FEATURES + dims[:, None] * FEATURES + columns[None, :]
    y = tl.zeros([TILE, FEATURES], tl.float32) - tl.load(offsets + head * FEATURES + columns)[None, :]
    used = tl.zeros([TILE, FEATURES], tl.int1)
    if k is not None:
        valid = flagged(valid_keys, b, h, tokens, inside)
        y = tl.dot(load_rows(k, b, h, tokens, valid, dims, HEAD_DIM), tl.load(basis), y)
        used |= valid[:, None] & (columns[None, :] < DIRECTIONS)
    if q is not None:
        y = tl.dot(load_rows(q, b, h, tokens, inside, dims, HEAD_DIM), tl.load(basis + HEAD_DIM_PADDED * FEATURES), y)
        used |= columns[None, :] >= DIRECTIONS
    if variances is not None:
        weight = tl.sqrt((tl.load(variances + 2 * head) + tl.load(variances + 2 * head + 1)) / grid_variance)
        weight *= tl.load(weights + head)
        axes = columns - (FEATURES - 3)
        y = tl.where(axes[None, :] >= 0, weight * _positions(tokens, axes, start, frames, height, width), y)
    slots = head * length + tokens
    tl.store(features + slots[:, None] * FEATURES + columns[None, :], tl.where(used & finite(y), y, 0), inside[:, None])
    tl.store(order + slots, tokens, mask=inside)


def describe_tokens(q: Tensor, k: Tensor, valid: Tensor | None, description: Description, order: Tensor) -> Tensor:
    """Features (batch, key heads, tokens, 2 x directions). The front of `order` gets the tokens as they come."""
    (batch, heads, seqlen_k, dim), (roles, directions, grid, start) = k.shape, description[:4]
    statistics = sample_statistics(q, k, valid)
    group, width = q.shape[1] // heads, padded(dim)
    bases = k.new_empty(batch, heads, 2, width, 2 * directions)
    offsets = k.new_empty(batch, heads, 2 * directions, dtype=torch.float32)
    variances = offsets.new_empty(batch, heads, 2) if grid else None
    sparse_attn_directions[batch * heads * 2](
        statistics, offsets.new_empty(batch, heads, 2, width, COLUMNS.value), bases, offsets, variances, group, width,
        directions, TILE=min(width, 4096 // width), num_stages=2,
    )  # fmt: skip
    q = q[:, ::group] if group > 1 else q
    weights = position_weights(q, k, valid, description) if grid else None
    length, grid = seqlen_k if "k" in roles else q.shape[2], grid or (1, 1, 1)
    features = k.new_empty(batch, heads, length, 2 * directions, dtype=scratch_dtype(k))
    sparse_attn_features[batch * heads * cdiv(length, 64)](
        strided(q) if "q" in roles else None, strided(k) if "k" in roles else None, strided(valid), bases, offsets,
        variances, weights, features, order, heads, length, start, *grid,
        planning.grid_variance(grid), dim, width, directions, TILE=64,
    )  # fmt: skip
    return features
