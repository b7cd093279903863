"""Describes each token by its coordinates along the directions that move the logits most."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_compile.kernels import auto_spec
from sparse_compile.kernels.pattern import cdiv
from sparse_compile.kernels.portable.launch import Kernel
from sparse_compile.kernels.portable.sample import SAMPLES, load_samples, moments, scatter
from sparse_compile.kernels.portable.tiles import finite, flagged, load_rows, padded, place, scratch_dtype, strided

DIRECTIONS = tl.constexpr(auto_spec.DIRECTIONS)
FEATURES = tl.constexpr(2 * auto_spec.DIRECTIONS)
SUBSPACE_STEPS = tl.constexpr(auto_spec.SUBSPACE_STEPS)


@triton.jit
def _samples(x, real_tokens, side, first, centre, dims, DIM: tl.constexpr, TILE: tl.constexpr):
    """`side` is the batch, the first head, the number of heads to sample in turn, and their length."""
    b, h, heads, length = side
    rows, real = load_samples(x, real_tokens, b, h + first // TILE % heads, first, length, dims, DIM, TILE)
    return tl.where(real[:, None], rows - centre[None, :], 0)


@triton.jit
def _orthonormalise(w, gram, first):
    """Gram-Schmidt on columns `first` onwards of w, under the inner product whose table is `gram`."""
    columns = tl.arange(0, FEATURES)
    ridges = 1e-5 * tl.sum(tl.where(columns[:, None] == columns[None, :], gram, 0), 0) + 1e-30
    for j in range(first, first + DIRECTIONS):
        row = tl.sum(tl.where(columns[:, None] == j, gram, 0), 0)
        pivot = tl.sum(tl.where(columns == j, tl.abs(row) + ridges, 0), 0)
        overlap = tl.where(columns > j, row / pivot, 0)[None, :]
        w -= tl.sum(tl.where(columns[None, :] == j, w, 0), 1)[:, None] * overlap
        gram -= row[:, None] * overlap
        w *= tl.where(columns == j, tl.rsqrt(pivot), 1)[None, :]
    return w


@triton.jit
def _fit(own, own_real, own_side, own_mean, other, other_real, other_side, other_centre, first, bases, offsets, dims,
         DIM: tl.constexpr, TILE: tl.constexpr):  # fmt: skip
    """Subspace iteration on the sampled logits, other @ own'. It never forms or factors a dim x dim matrix."""
    columns = tl.arange(0, FEATURES)
    entries = dims[:, None] * FEATURES + columns[None, :]
    mine = (columns >= first) & (columns < first + DIRECTIONS)
    w = tl.where(mine[None, :], scatter(entries * entries % 65521) / 65536 - 0.5, 0)
    for _ in range(SUBSPACE_STEPS):
        a = tl.zeros(w.shape, tl.float32)
        for start in range(0, SAMPLES, TILE):
            x = _samples(own, own_real, own_side, start, own_mean, dims, DIM, TILE)
            a = tl.dot(x.T, tl.dot(x, w), a)
        a /= tl.max(tl.abs(a), 0)[None, :] + 1e-30
        w, gram = tl.zeros(w.shape, tl.float32), tl.zeros([FEATURES, FEATURES], tl.float32)
        for start in range(0, SAMPLES, TILE):
            x = _samples(other, other_real, other_side, start, other_centre, dims, DIM, TILE)
            logits = tl.dot(x, a)
            w, gram = tl.dot(x.T, logits, w), tl.dot(logits.T, logits, gram)
        w = _orthonormalise(w, gram, first) * SAMPLES**-0.5
    w = w.to(bases.dtype.element_ty)
    tl.store(bases + entries, w)
    tl.store(offsets + columns, tl.sum(own_mean[:, None] * w, 0), mask=mine)


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "n_q", "n_k"])
def sparse_attn_directions(q, k, real_queries, real_keys, bases, offsets, heads, group, n_q, n_k, DIM: tl.constexpr,
                           WIDTH: tl.constexpr, TILE: tl.constexpr):  # fmt: skip
    of_queries, b, h = place(2, heads)
    bases += tl.program_id(0).to(tl.int64) * WIDTH * FEATURES
    offsets += (b * heads + h) * FEATURES
    dims = tl.arange(0, WIDTH)
    keys, key_mean = (b, h, 1, n_k), moments(k, real_keys, b, h, n_k, dims, DIM, TILE)[0]
    # Softmax ignores the mean key but not the mean query, so only keys are centred as the other side.
    if of_queries:
        query_mean = moments(q, real_queries, b, h * group, n_q, dims, DIM, TILE)[0]
        _fit(q, real_queries, (b, h * group, 1, n_q), query_mean, k, real_keys, keys, key_mean, DIRECTIONS,
             bases, offsets, dims, DIM, TILE)  # fmt: skip
    else:
        _fit(k, real_keys, keys, key_mean, q, real_queries, (b, h * group, group, n_q), key_mean * 0, 0,
             bases, offsets, dims, DIM, TILE)  # fmt: skip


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
    sparse_attn_directions[batch * heads * 2](
        strided(q), strided(k), strided(real) if roles == "qk" else None, strided(real), bases, offsets,
        heads, group, n_q, n_k, dim, width, TILE=min(128, 8192 // width),
        num_warps=8, num_stages=2 if width <= 128 else 1,
    )  # fmt: skip
    length = n_k if "k" in roles else n_q
    features = k.new_empty(batch, heads, length, FEATURES.value, dtype=scratch_dtype(k))
    sparse_attn_features[batch * heads * cdiv(length, 64)](
        strided(q[:, ::group] if group > 1 else q) if "q" in roles else None, strided(k) if "k" in roles else None,
        strided(real), bases, offsets, features, order, heads, length, dim, width, TILE=64,
    )  # fmt: skip
    return features
