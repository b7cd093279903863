"""Describes each token by its coordinates along the directions that move the logits most."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec import planning
from ...spec.pattern import cdiv, padded
from ..common.launch import Kernel
from ..common.sample import sample_covariances, scatter
from ..common.tiles import finite, flagged, load_rows, place, scratch_dtype, strided

DIRECTIONS = tl.constexpr(planning.DIRECTIONS)
FEATURES = tl.constexpr(2 * planning.DIRECTIONS)
SUBSPACE_ROUNDS = tl.constexpr(planning.SUBSPACE_ROUNDS)
MEMBERS = tl.constexpr(4)  # the query heads of a group that its keys' directions are fitted to


@triton.jit
def _times(tables, count, mean_weight, w, scratch, TILE: tl.constexpr):
    """The mean over `count` tables of (covariance + mean_weight * mean mean') w. It is read back in tiles."""
    WIDTH: tl.constexpr = w.shape[0]
    dims, columns = tl.arange(0, WIDTH), tl.arange(0, FEATURES)
    tl.debug_barrier()
    tl.store(scratch + dims[:, None] * FEATURES + columns[None, :], w)
    tl.debug_barrier()
    product = tl.zeros(w.shape, tl.float32)
    for member in range(count):
        table = tables + member * (WIDTH + 1) * WIDTH
        means = table + WIDTH * WIDTH
        for start in range(0, WIDTH, TILE):
            inner = start + tl.arange(0, TILE)
            moment = tl.load(table + dims[:, None] * WIDTH + inner[None, :])
            moment += mean_weight * tl.load(means + dims)[:, None] * tl.load(means + inner)[None, :]
            part = tl.load(scratch + inner[:, None] * FEATURES + columns[None, :])
            product = tl.dot(moment, part, product, input_precision="tf32x3")  # weak directions drown in plain tf32
    return product / count


@triton.jit
def _orthonormaliser(gram):
    """The matrix that does Gram-Schmidt on the columns of anything whose inner products are `gram`."""
    rows, columns = tl.arange(0, FEATURES)[:, None], tl.arange(0, FEATURES)[None, :]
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


@Kernel
@triton.jit(do_not_specialize=["group"])
def sparse_attn_directions(q_tables, k_tables, scratch, bases, offsets, group, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Subspace iteration on the sampled logits, through the covariances of the two sides. It factors neither."""
    program = tl.program_id(0).to(tl.int64)
    head, of_queries = program // 2, program % 2 == 1
    queries, keys = q_tables + head * group * (WIDTH + 1) * WIDTH, k_tables + head * (WIDTH + 1) * WIDTH
    own, other = tl.where(of_queries, queries, keys), tl.where(of_queries, keys, queries)
    # Softmax ignores the mean key but not the mean query, so only keys are centred as the other side.
    others, mean_weight = tl.where(of_queries, 1, tl.minimum(group, MEMBERS)), tl.where(of_queries, 0.0, 1.0)
    dims, columns = tl.arange(0, WIDTH)[:, None], tl.arange(0, FEATURES)[None, :]
    entries, first = dims * FEATURES + columns, of_queries.to(tl.int32) * DIRECTIONS
    scratch += program * WIDTH * FEATURES
    w = tl.where(columns < DIRECTIONS, scatter((entries + first) * (entries + first) % 65521) / 65536 - 0.5, 0)
    for _ in range(SUBSPACE_ROUNDS):
        a = _times(own, 1, 0.0, w, scratch, TILE)
        a /= tl.max(tl.abs(a), 0)[None, :] + 1e-30
        w = _times(other, others, mean_weight, a, scratch, TILE)
        w = tl.dot(w, _orthonormaliser(tl.dot(a.T, w, input_precision="tf32x3")), input_precision="tf32x3")
    w = w.to(bases.dtype.element_ty)
    tl.store(bases + program * WIDTH * FEATURES + (entries ^ first), w)
    offset = tl.sum(tl.load(own + WIDTH * WIDTH + dims) * w, 0)[None, :]
    tl.store(offsets + head * FEATURES + first + columns, offset, mask=columns < DIRECTIONS)


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_features(q, k, real_keys, bases, offsets, features, order, heads, length, DIM: tl.constexpr,
                         WIDTH: tl.constexpr, TILE: tl.constexpr):  # fmt: skip
    tile, b, h = place(tl.cdiv(length, TILE), heads)
    tokens, dims, columns = tile * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH), tl.arange(0, FEATURES)
    inside = tokens < length
    basis = bases + (b * heads + h) * 2 * WIDTH * FEATURES + dims[:, None] * FEATURES + columns[None, :]
    y = tl.zeros([TILE, FEATURES], tl.float32) - tl.load(offsets + (b * heads + h) * FEATURES + columns)[None, :]
    used = tl.zeros([TILE, FEATURES], tl.int1)
    if k is not None:
        real = flagged(real_keys, b, h, tokens, inside)
        y = tl.dot(load_rows(k, b, h, tokens, real, dims, DIM), tl.load(basis), y)
        used |= real[:, None] & (columns[None, :] < DIRECTIONS)
    if q is not None:
        y = tl.dot(load_rows(q, b, h, tokens, inside, dims, DIM), tl.load(basis + WIDTH * FEATURES), y)
        used |= columns[None, :] >= DIRECTIONS
    slots = (b * heads + h) * length + tokens
    tl.store(features + slots[:, None] * FEATURES + columns[None, :], tl.where(used & finite(y), y, 0), inside[:, None])
    tl.store(order + slots, tokens, mask=inside)


def describe_tokens(q: Tensor, k: Tensor, real: Tensor | None, roles: str, order: Tensor) -> Tensor:
    """Features (batch, key heads, tokens, 16) of tokens in their `roles`: "q", "k" or "qk".

    The front of `order` is filled with each head's tokens as they come.
    """
    batch, heads, n_k, dim = k.shape
    group, n_q, width = q.shape[1] // heads, q.shape[2], padded(dim)
    bases = k.new_empty(batch, heads, 2, width, FEATURES.value)
    offsets = k.new_empty(batch, heads, FEATURES.value, dtype=torch.float32)
    real_queries = real if roles == "qk" else None
    if real_queries is not None and real_queries.shape[1] > 1:
        real_queries = real_queries.repeat_interleave(group, 1)
    sparse_attn_directions[batch * heads * 2](
        *sample_covariances(q, k, real_queries, real), torch.empty_like(bases, dtype=torch.float32),
        bases, offsets, group, width, TILE=min(width, 4096 // width), num_stages=2,
    )  # fmt: skip
    length = n_k if "k" in roles else n_q
    features = k.new_empty(batch, heads, length, FEATURES.value, dtype=scratch_dtype(k))
    sparse_attn_features[batch * heads * cdiv(length, 64)](
        strided(q[:, ::group] if group > 1 else q) if "q" in roles else None, strided(k) if "k" in roles else None,
        strided(real), bases, offsets, features, order, heads, length, dim, width, TILE=64,
    )  # fmt: skip
    return features
