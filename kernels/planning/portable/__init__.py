"""Triton kernels for every card. `plain` holds a PyTorch twin of each planning stage, under the same name."""

from ...attention import lists
from ...primitives import sample
from . import cubes, means, order, pool, probe, rank, rows, slope, token_scores, trial


class _Planner:
    sample_statistics = staticmethod(sample.sample_statistics)
    cube_order = staticmethod(cubes.cube_order)
    content_order, choose_order = staticmethod(order.content_order), staticmethod(trial.choose_order)
    pick_rows, fit_slope = staticmethod(rows.pick_rows), staticmethod(slope.fit_slope)
    pool_queries, pool_keys = staticmethod(pool.pool_queries), staticmethod(pool.pool_keys)
    rank_blocks, keep_best = staticmethod(rank.rank_blocks), staticmethod(rank.keep_best)
    choose_share = staticmethod(probe.choose_share)
    block_moments = staticmethod(means.block_moments)
    mark_index = staticmethod(lists.mark_index)
    token_scores = staticmethod(token_scores.token_scores)


PLANNER = _Planner()
