"""Everything in PyTorch: the CPU's backend, the last fallback on a GPU, and the readable statement of the kernels."""

from ..base import Backend
from . import attention, means, order, pool, probe, rank, token_scores


class _Planner:
    content_order = staticmethod(order.content_order)
    pool_queries, pool_keys = staticmethod(pool.pool_queries), staticmethod(pool.pool_keys)
    rank_blocks, keep_best = staticmethod(rank.rank_blocks), staticmethod(rank.keep_best)
    choose_share = staticmethod(probe.choose_share)
    block_moments = staticmethod(means.block_moments)
    mark_index = staticmethod(attention.mark_index)
    token_scores = staticmethod(token_scores.token_scores)


BACKEND = Backend("plain", attention.forward, attention.backward, _Planner())
