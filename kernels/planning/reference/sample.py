"""Statistics of a head from a fixed sample of its tokens."""

from torch import Tensor

from ...primitives.reference import sample_table
from ...spec.pattern import for_heads
from ...spec.planning import Statistics


def sample_statistics(
    q: Tensor, k: Tensor, real_queries: Tensor | None, real: Tensor | None, covariances: bool
) -> Statistics:
    real_queries = for_heads(real_queries, q.shape[1])
    return Statistics(sample_table(q, real_queries, covariances), sample_table(k, real, covariances))
