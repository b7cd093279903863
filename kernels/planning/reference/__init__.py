"""Planning in PyTorch: for the CPU, and as the statement of what each Triton file of the same name does."""

from ...attention.reference import blocks
from . import cubes, gradients, means, mend, order, pool, priorities, probe, rank, summarise, token_scores, trial, watch


class _Planner:
    content_order = staticmethod(order.content_order)
    cube_order = staticmethod(cubes.cube_order)
    choose_order = staticmethod(trial.choose_order)
    summarise = staticmethod(summarise.summarise)
    add_summary_gradients = staticmethod(gradients.add_summary_gradients)
    pool_queries = staticmethod(pool.pool_queries)
    pool_keys = staticmethod(pool.pool_keys)
    rank_blocks = staticmethod(rank.rank_blocks)
    keep_best = staticmethod(rank.keep_best)
    keep_same = staticmethod(rank.keep_same)
    choose = staticmethod(probe.choose)
    watch = staticmethod(watch.watch)
    pick = staticmethod(priorities.pick)
    mend = staticmethod(mend.mend)
    block_moments = staticmethod(means.block_moments)
    token_scores = staticmethod(token_scores.token_scores)
    mark_index = staticmethod(blocks.mark_index)


PLANNER = _Planner()
