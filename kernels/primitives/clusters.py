"""Where a cluster of queries starts, and where its summaries are: `spec/summaries.py` inside a kernel."""

import triton
import triton.language as tl

from ..spec import summaries

CLUSTERS = tl.constexpr(summaries.CLUSTERS)
UNIT, SMALL_UNIT = tl.constexpr(summaries.CLUSTER_UNIT), tl.constexpr(summaries.SMALL_CLUSTER_UNIT)
SUMMARY_TILE = tl.constexpr(summaries.SUMMARY_TILE)
KEY_MEAN, KEY_VARIANCE, QUERY_POWER, QUERY_VARIANCE = map(tl.constexpr, range(4))


@triton.jit
def cluster_count(seqlen_q):
    return tl.minimum(tl.cdiv(seqlen_q, SMALL_UNIT), CLUSTERS)


@triton.jit
def _unit(seqlen_q):
    return tl.where(seqlen_q > UNIT * (CLUSTERS - 1), UNIT, SMALL_UNIT)


@triton.jit
def cluster_start(cluster, seqlen_q):
    return tl.minimum(
        cluster * tl.cdiv(seqlen_q, _unit(seqlen_q)) // cluster_count(seqlen_q) * _unit(seqlen_q), seqlen_q
    )


@triton.jit
def cluster_of(slot, seqlen_q):
    return ((slot // _unit(seqlen_q) + 1) * cluster_count(seqlen_q) - 1) // tl.cdiv(seqlen_q, _unit(seqlen_q))


@triton.jit
def summary_stride(columns):
    return (columns + SUMMARY_TILE - 1) // SUMMARY_TILE * SUMMARY_TILE


@triton.jit
def first_summary(head, cluster, seqlen_q, columns):
    """The row of a cluster's first summary. `head` counts query heads from where the rows are counted."""
    return (head * cluster_count(seqlen_q) + cluster) * summary_stride(columns)


@triton.jit
def load_moment(clusters, key_head, ROW: tl.constexpr, dims, HEAD_DIM: tl.constexpr):
    """One row of the `moments`. `key_head` is counted through the batch."""
    return tl.load(clusters.moments + (key_head * 4 + ROW) * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0.0)


@triton.jit
def load_table(table, rows, dims, HEAD_DIM: tl.constexpr):
    """Rows of a contiguous table, with zeros past its width."""
    return tl.load(table + rows[:, None] * HEAD_DIM + dims[None, :], mask=dims[None, :] < HEAD_DIM, other=0.0)


@triton.jit
def load_variances(clusters, rows, dims, HEAD_DIM: tl.constexpr, TYPE: tl.constexpr = tl.float32):
    deviations = load_table(clusters.deviations, rows, dims, HEAD_DIM).to(TYPE)
    return deviations * deviations


@triton.jit
def store_table(table, rows, valid, dims, HEAD_DIM: tl.constexpr, x):
    tl.store(table + rows[:, None] * HEAD_DIM + dims[None, :], x, mask=valid[:, None] & (dims[None, :] < HEAD_DIM))
