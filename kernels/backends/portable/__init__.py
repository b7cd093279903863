"""Triton kernels for every card. `plain` holds a PyTorch twin of each planning stage, under the same name."""

from ..base import Backend
from ..common import lists
from . import backward, forward, means, order, pool, probe, rank, token_scores


class _Planner:
    content_order = staticmethod(order.content_order)
    pool_queries, pool_keys = staticmethod(pool.pool_queries), staticmethod(pool.pool_keys)
    rank_blocks, keep_best = staticmethod(rank.rank_blocks), staticmethod(rank.keep_best)
    choose_share = staticmethod(probe.choose_share)
    block_moments = staticmethod(means.block_moments)
    mark_index = staticmethod(lists.mark_index)
    token_scores = staticmethod(token_scores.token_scores)


BACKEND = Backend("portable", forward.forward, backward.backward, _Planner())
