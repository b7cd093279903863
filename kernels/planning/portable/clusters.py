"""What summaries need from a sample of the ordered tokens: each cluster's centre, and the slope, which follows PISA."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.clusters import (
    CLUSTERS,
    KEY_MEAN,
    KEY_VARIANCE,
    QUERY_POWER,
    QUERY_VARIANCE,
    cluster_start,
    load_table,
)
from ...primitives.launch import Kernel
from ...primitives.sample import spread_out
from ...primitives.tiles import flagged, load_rows, place, place_of, strided, tokens_in, zero_if_not_finite
from ...spec import planning, summaries
from ...spec.pattern import cdiv
from ...spec.problem import Problem
from ...spec.summaries import Clusters

SAMPLES, STRAY = tl.constexpr(summaries.CLUSTER_SAMPLES), tl.constexpr(summaries.STRAY)
TILE = tl.constexpr(summaries.SLOPE_TILE)
CHANNELS = tl.constexpr(64)  # of the values, whose slope one program finds


@triton.jit
def _mean(x, valid):
    return tl.sum(tl.where(valid[:, None], x, 0), 0) / tl.maximum(tl.sum(valid.to(tl.float32), 0), 1)


@triton.jit
def _moments(x, valid):
    """The mean and the variance of the valid rows, less the stray ones."""
    away = x - _mean(x, valid)[None, :]
    distance = tl.log2(tl.sum(away * away, 1) + 1e-30)
    typical = tl.sum(tl.where(valid, distance, 0), 0) / tl.maximum(tl.sum(valid.to(tl.float32), 0), 1)
    valid &= distance <= typical + tl.log2(STRAY)
    mean = _mean(x, valid)
    return zero_if_not_finite(mean), zero_if_not_finite(_mean((x - mean[None, :]) * (x - mean[None, :]), valid))


@triton.jit
def _sample(x, order, valid_keys, b, h, key_head, slots, length, dims, HEAD_DIM: tl.constexpr):
    tokens = tokens_in(order, b, key_head, slots, length)
    valid = flagged(valid_keys, b, key_head, tokens, tokens >= 0)
    return zero_if_not_finite(load_rows(x, b, h, tokens, valid, dims, HEAD_DIM).to(tl.float32)), valid


@Kernel
@triton.jit(do_not_specialize=["key_heads", "group", "seqlen_q", "seqlen_k"])
def sparse_attn_clusters(
    q, k, v, q_order, k_order, valid_keys, clusters, key_heads, group, seqlen_q, seqlen_k, HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, VALUE_DIM_PADDED: tl.constexpr,
):  # fmt: skip
    """A key head has a program for each cluster, and one each for all its queries, its keys and its values."""
    job, b, key_head = place(group * CLUSTERS + 3, key_heads)
    i, dims, head = tl.arange(0, SAMPLES), tl.arange(0, HEAD_DIM_PADDED), b * key_heads + key_head
    moments, keys = clusters.moments + head * 4 * HEAD_DIM + dims, spread_out(i, SAMPLES, seqlen_k)
    if job <= group * CLUSTERS:
        is_cluster = job < group * CLUSTERS
        start = tl.where(is_cluster, cluster_start(job % CLUSTERS, seqlen_q), 0)
        slots = start + spread_out(
            i, SAMPLES, tl.where(is_cluster, cluster_start(job % CLUSTERS + 1, seqlen_q), seqlen_q) - start
        )
        tokens = tokens_in(q_order, b, key_head, slots, seqlen_q)
        members = key_head * group + tl.where(is_cluster, job // CLUSTERS, i % group)
        rows = zero_if_not_finite(load_rows(q, b, members, tokens, tokens >= 0, dims, HEAD_DIM).to(tl.float32))
        mean, variance = _moments(rows, tokens >= 0)
        if is_cluster:
            places = (head * group * CLUSTERS + job) * HEAD_DIM + dims
            tl.store(clusters.centres + places, mean, mask=dims < HEAD_DIM)
            tl.store(clusters.deviations + places, tl.sqrt(variance), mask=dims < HEAD_DIM)
        else:
            tl.store(moments + QUERY_POWER * HEAD_DIM, zero_if_not_finite(mean * mean + variance), mask=dims < HEAD_DIM)
            tl.store(moments + QUERY_VARIANCE * HEAD_DIM, variance, mask=dims < HEAD_DIM)
    elif job == group * CLUSTERS + 1:
        own, valid = _sample(k, k_order, valid_keys, b, key_head, key_head, keys, seqlen_k, dims, HEAD_DIM)
        tl.store(moments + KEY_MEAN * HEAD_DIM, zero_if_not_finite(_mean(own, valid)), mask=dims < HEAD_DIM)
        other, other_valid = _sample(k, k_order, valid_keys, b, key_head, key_head, keys ^ 21, seqlen_k, dims, HEAD_DIM)
        within = _mean((own - other) * (own - other), valid & other_valid) / 2
        tl.store(moments + KEY_VARIANCE * HEAD_DIM, zero_if_not_finite(within), mask=dims < HEAD_DIM)
    else:
        channels = tl.arange(0, VALUE_DIM_PADDED)
        values, used = _sample(v, k_order, valid_keys, b, key_head, key_head, keys, seqlen_k, channels, VALUE_DIM)
        value_mean = zero_if_not_finite(_mean(values, used))
        tl.store(clusters.value_means + head * VALUE_DIM + channels, value_mean, mask=channels < VALUE_DIM)


@Kernel
@triton.jit(do_not_specialize=["key_heads", "group", "seqlen_k", "sampled", "shards"])
def sparse_attn_slope(
    k, v, order, valid_keys, centres, slope, shifts, sums, counts, finished, scale, key_heads, group, seqlen_k, sampled,
    shards, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Several programs share the samples. The last to finish adds up their sums, always in the same order."""
    job, shard = tl.program_id(0) // shards, tl.program_id(0) % shards
    part, b, h = place_of(job, (VALUE_DIM + CHANNELS - 1) // CHANNELS, key_heads)
    dims, channels, tiles = (
        tl.arange(0, HEAD_DIM_PADDED),
        part * CHANNELS + tl.arange(0, CHANNELS),
        tl.cdiv(seqlen_k, TILE),
    )
    products, used = tl.zeros([HEAD_DIM_PADDED, CHANNELS], tl.float32), tl.zeros([TILE], tl.float32)
    for sample in range(shard, sampled, shards):
        tokens = tokens_in(order, b, h, sample * tiles // sampled * TILE + tl.arange(0, TILE), seqlen_k)
        valid = flagged(valid_keys, b, h, tokens, tokens >= 0)
        values = (
            load_rows(v, b, h, tokens, valid, channels, VALUE_DIM)
            .to(tl.float32)
            .reshape(TILE // BLOCK, BLOCK, CHANNELS)
        )
        count = tl.maximum(tl.sum(valid.to(tl.float32).reshape(TILE // BLOCK, BLOCK), 1), 1)
        values -= (tl.sum(values, 1) / count[:, None])[:, None, :]
        keys = load_rows(k, b, h, tokens, valid, dims, HEAD_DIM)
        products, used = tl.dot(keys.T, values.reshape(TILE, CHANNELS).to(keys.dtype), products), used + valid

    sums += (job.to(tl.int64) * shards * HEAD_DIM_PADDED + dims[:, None]) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tl.store(sums + shard * HEAD_DIM_PADDED * CHANNELS, products)
    tl.store(counts + tl.program_id(0), tl.sum(used, 0))
    tl.debug_barrier()
    if tl.atomic_add(finished + job, 1, sem="acq_rel") == shards - 1:
        total, samples, head = tl.zeros([HEAD_DIM_PADDED, CHANNELS], tl.float32), 0.0, b * key_heads + h
        for other in tl.range(shards, loop_unroll_factor=4):
            total += tl.load(sums + other * HEAD_DIM_PADDED * CHANNELS, cache_modifier=".cg")
            samples += tl.load(counts + job * shards + other, cache_modifier=".cg")
        mean = (total * (scale / tl.maximum(samples, 1))).to(slope.dtype.element_ty)
        mean, inside = zero_if_not_finite(mean.to(tl.float32)).to(mean.dtype), channels[None, :] < VALUE_DIM
        tl.store(
            slope + (head * HEAD_DIM + dims[:, None]) * VALUE_DIM + channels[None, :],
            mean,
            inside & (dims[:, None] < HEAD_DIM),
        )
        for member in tl.range(group, num_stages=1):
            rows = (head * group + member) * CLUSTERS + tl.arange(0, CLUSTERS)
            shift = tl.dot(load_table(centres, rows, dims, HEAD_DIM), mean)
            tl.store(shifts + rows[:, None] * VALUE_DIM + channels[None, :], shift, mask=inside)


def find_clusters(problem: Problem, k_order: Tensor | None, valid: Tensor | None) -> Clusters:
    q, k, v = problem.q, problem.k, problem.v
    (batch, heads, seqlen_q, dim), (key_heads, seqlen_k) = q.shape, k.shape[1:3]
    centres, deviations = (q.new_empty(batch, heads, summaries.CLUSTERS, dim) for _ in range(2))
    shapes = (batch, key_heads, 4, dim), (batch, key_heads, v.shape[3])
    clusters = Clusters(centres, deviations, *(q.new_empty(shape, dtype=torch.float32) for shape in shapes))
    sparse_attn_clusters[batch * (heads * summaries.CLUSTERS + 3 * key_heads)](
        *map(strided, (q, k, v, problem.q_order, k_order, valid)), clusters, key_heads, problem.group, seqlen_q,
        seqlen_k, *problem.head_sizes, num_warps=4 if max(problem.head_sizes) <= 64 else 8,
    )  # fmt: skip
    return clusters


def fit_slope(problem: Problem, k_order: Tensor | None, valid: Tensor | None, centres: Tensor) -> tuple[Tensor, Tensor]:
    """The slope, and its product with each centre."""
    (batch, key_heads, seqlen_k, dim), (_, value_dim, width, _) = problem.k.shape, problem.head_sizes
    jobs, shards = batch * key_heads * cdiv(value_dim, CHANNELS.value), planning.slope_shards(seqlen_k)
    slope = centres.new_empty(batch, key_heads, dim, value_dim)
    shifts = centres.new_empty(*centres.shape[:3], value_dim)
    sums = centres.new_empty(jobs, shards, width, CHANNELS.value, dtype=torch.float32)
    counts = sums.new_empty(jobs, shards)
    sparse_attn_slope[jobs * shards](
        *map(strided, (problem.k, problem.v, k_order, valid)), centres, slope, shifts, sums, counts,
        slope.new_zeros(jobs, dtype=torch.int32), problem.scale, key_heads, problem.group, seqlen_k,
        summaries.slope_tiles(seqlen_k), shards, dim, value_dim, width, problem.block_size[1],
        num_warps=4 if width <= 128 else 8, num_stages=2 if width <= 128 else 1,
    )  # fmt: skip
    return slope, shifts
