"""The stages that choose blocks. Tensors are (batch, heads, tokens, dim) unless a docstring says otherwise."""

from typing import Protocol

from torch import Tensor

from ..spec.planning import Description, Ends, Moments, Pins, Pooled, Ranking, Rows, Statistics
from ..spec.problem import Problem
from ..spec.settings import Grid


class Planner(Protocol):
    """The stages that the methods choose blocks with. `plain` states each one in PyTorch."""

    def sample_statistics(
        self, q: Tensor, k: Tensor, real_queries: Tensor | None, real: Tensor | None, covariances: bool
    ) -> Statistics:
        """From a fixed sample of each head's real tokens. `real` is bool (batch or 1, key heads or 1, tokens).

        Only `content_order` reads the covariances. Without `covariances` their rows are left unwritten.
        """

    def content_order(
        self,
        q: Tensor,
        k: Tensor,
        statistics: Statistics,
        real: Tensor | None,
        classes: Tensor | None,
        description: Description,
    ) -> Tensor:
        """An int32 permutation (batch, key heads, tokens) that brings together tokens that act alike."""

    def cube_order(self, grid: Grid, start: int, k: Tensor) -> Tensor:
        """int32 (1, 1, keys): the grid's Z-order, in which runs of 8, 64 or 512 are cubes. The other tokens follow."""

    def choose_order(
        self, q: Tensor, k: Tensor, real: Tensor | None, content: Tensor, given: Tensor | None, cubes: Tensor | None
    ) -> Tensor:
        """For each head, the order in whose blocks the logits vary least. Without `given`, that moves no token."""

    def pool_queries(
        self, q: Tensor, statistics: Statistics, order: Tensor | None, real: Tensor | None, ends: Ends
    ) -> tuple[Tensor, Tensor]:
        """Each sub-block's mean, and each slot's oddness: inf for the `ends`, and -1 for padding."""

    def pick_rows(self, oddness: Tensor, ends: Ends, capacity: int) -> Rows:
        """The rows to compute exactly, and those to measure the error on."""

    def pool_keys(
        self,
        k: Tensor,
        v: Tensor,
        statistics: Statistics,
        order: Tensor | None,
        real: Tensor | None,
        scale: float,
        block: int,
    ) -> Pooled:
        """The keys and values in order, with their summaries and their sub-blocks' statistics."""

    def fit_slope(self, keys: Pooled, states: Tensor, scale: float) -> Tensor:
        """How values vary with keys inside a narrow block, averaged over a sample of the whole, unpinned ones."""

    def rank_blocks(
        self, query_means: Tensor, keys: Pooled, states: Tensor, pins: Pins, scale: float, block_size: tuple[int, int]
    ) -> Ranking:
        """A byte for each block, which grows with what summarising it would lose."""

    def choose_share(self, problem: Problem, ranking: Ranking, probes: Tensor, target: float) -> Tensor:
        """Each head's lowest share of blocks that meets the target on the rows that `probes` names."""

    def keep_best(self, ranking: Ranking, states: Tensor, shares: Tensor) -> Tensor:
        """The pattern that keeps each head's share of its blocks and summarises the rest."""

    def block_moments(
        self,
        x: Tensor,
        size: int,
        order: Tensor | None = None,
        real: Tensor | None = None,
        squares: bool = False,
        copy: bool = False,
    ) -> Moments:
        """The means of whole blocks."""

    def mark_index(self, index: Tensor, counts: Tensor | None, states: Tensor) -> Tensor:
        """The pattern of a caller's lists of blocks."""

    def token_scores(self, visual: Tensor, text: Tensor, kept: Tensor, scale: float) -> Tensor:
        """SparseVLM's scores."""
