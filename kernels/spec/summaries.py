"""Summary keys: one key, one value and one weight that stand for a dropped block.

The ordered queries are cut into clusters, and each cluster has its own summaries, which are exact for a query at its
centre. A plain mean would always weigh too little, and that bias adds up over layers and steps.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .pattern import cdiv

CLUSTERS = 16
CLUSTER_UNIT, SMALL_CLUSTER_UNIT = 512, 128  # a cluster is a whole number of these tokens: see `cluster_starts`
SUMMARY_TILE = 128  # each cluster's summaries are padded to a multiple of this
LARGEST_RAISE = 2.0  # cap on the variance term of a summary's logit
CLUSTER_SAMPLES = 128  # tokens behind a cluster's centre, and behind a head's moments
STRAY = 8.0  # a sample this many times the typical squared distance from the centre is left out of it
SLOPE_TILE, SLOPE_TILES = 128, 32  # the slope is fitted to so many runs of so many keys: see `slope_tiles`
KEY_MEAN, KEY_VARIANCE, QUERY_POWER, QUERY_VARIANCE = range(4)  # the rows of `Clusters.moments`


class Clusters(NamedTuple):
    """What a sample says of the ordered tokens. A head with fewer than CLUSTERS has zeros for the rest."""

    centres: Tensor  # (batch, heads, CLUSTERS, dim), in the queries' dtype
    deviations: Tensor  # likewise. Unlike variances, standard deviations fit that dtype
    moments: Tensor  # fp32 (batch, key heads, 4, dim). KEY_VARIANCE is the variance inside a block
    value_means: Tensor  # fp32 (batch, key heads, value dim)


class Summaries(NamedTuple):
    """A key head's rows run through its query heads, then their clusters, then the padded key blocks."""

    k: Tensor  # (batch, key heads, rows, dim), always finite
    v: Tensor
    log_weights: Tensor  # fp16 (batch, key heads, rows): added to the logit, in base 2. -inf where none can stand in
    # (batch, key heads, dim, value dim): a row gains q @ slope, times its summaries' share of its weight.
    slope: Tensor | None = None

    def to(self, device: torch.device) -> "Summaries":
        k, v, log_weights = (x.to(device) for x in self[:3])
        return Summaries(k, v, log_weights, None if self.slope is None else self.slope.to(device))


def cluster_starts(queries: int) -> list[int]:
    """The first slot of each cluster, and then `queries`. Long orders are cut where their tree of halves is."""
    unit, count = _unit(queries), cluster_count(queries)
    units = cdiv(queries, unit)
    return [min(cluster * units // count * unit, queries) for cluster in range(count + 1)]


def cluster_count(queries: int) -> int:
    return min(CLUSTERS, cdiv(queries, SMALL_CLUSTER_UNIT))


def clusters_of(slots: Tensor, queries: int) -> Tensor:
    unit = _unit(queries)
    return ((slots // unit + 1) * cluster_count(queries) - 1) // cdiv(queries, unit)


def summary_stride(columns: int) -> int:
    """Rows from one cluster's summaries to the next's, for so many key blocks."""
    return cdiv(columns, SUMMARY_TILE) * SUMMARY_TILE


def slope_tiles(keys: int) -> int:
    """Returns how many runs the slope is fitted to. A sample that would be half of them or more takes them all."""
    tiles = cdiv(keys, SLOPE_TILE)
    return tiles if tiles <= 2 * SLOPE_TILES else SLOPE_TILES


def slope_factor(scale: float, keys: int, fitted: Tensor | None) -> Tensor | float:
    """Returns what each fitted key weighs in the slope."""
    return scale / (keys if fitted is None else fitted.sum(2).clamp(min=1)[..., None, None])


def by_cluster(x: Tensor, heads: int, queries: int) -> Tensor:
    """A view (batch, heads, clusters, padded key blocks, ...) of one of the `Summaries`."""
    return x.view(x.shape[0], heads, cluster_count(queries), -1, *x.shape[3:])


def _unit(queries: int) -> int:
    return CLUSTER_UNIT if queries > CLUSTER_UNIT * (CLUSTERS - 1) else SMALL_CLUSTER_UNIT
