"""`auto` in causal training, where nothing that a row gets may depend on a later token.

A threshold for the whole head, a cluster's centre and an odd row all would. So each query block takes its own top-k by
the queries before it, and summaries are plain means.
"""

import torch
from torch import Tensor

from ..planning import Planner
from ..spec.pattern import SKIP, pack
from ..spec.request import Request
from ..spec.summaries import CLUSTERS, Clusters
from .sla import Rules, top_k

NEAR_KEYS = 128  # the last visible ones before a query block are always kept


class _NearAndFirst(Rules):
    def __init__(self, blocks: int) -> None:
        self.blocks = blocks

    def granted(self, extra: Tensor, scores: Tensor, visible: Tensor) -> Tensor:
        place = (visible & ~extra).cumsum(3)
        return extra | (visible & ((place <= 1) | (place > place[..., -1:] - self.blocks)))


def causal_bits(request: Request, planner: Planner) -> Tensor:
    """Returns a bit for each block that is dropped."""
    return pack(top_k(request, planner, _NearAndFirst(NEAR_KEYS // request.settings.block_size[1])) == SKIP)


def no_clusters(request: Request) -> Clusters:
    """Returns zeros, under which every key of a block weighs the same."""
    q, k, v = request.q, request.k, request.v
    centres = q.new_zeros(*q.shape[:2], CLUSTERS, q.shape[3])
    shapes = (*k.shape[:2], 4, k.shape[3]), (*v.shape[:2], v.shape[3])
    return Clusters(centres, centres, *(q.new_zeros(shape, dtype=torch.float32) for shape in shapes))
