"""The stages that choose blocks. `reference` states each in PyTorch, and `portable` has its Triton kernels.

Tensors are (batch, heads, tokens, dim) unless a docstring says otherwise. `valid` is false for padded keys, in the
tokens' own order: bool (batch or 1, key heads or 1, tokens).
"""

from typing import Protocol

from torch import Tensor

from ..spec.planning import (
    Aim,
    Budget,
    Choice,
    Description,
    Moments,
    Pins,
    Pooled,
    Priorities,
    Ranking,
    Reads,
    Sloped,
    Summarised,
)
from ..spec.problem import Problem
from ..spec.settings import Grid
from ..spec.summaries import Clusters


class Order(Protocol):
    def content_order(
        self, q: Tensor, k: Tensor, valid: Tensor | None, classes: Tensor | None, description: Description
    ) -> Tensor:
        """Returns an int32 permutation (batch, key heads, tokens) that brings together tokens that act alike."""

    def cube_order(self, grid: Grid, start: int, k: Tensor) -> Tensor:
        """Returns int32 (1, 1, keys): the grid's Z-order, whose runs of 8, 64 or 512 are cubes, and then the rest."""

    def choose_order(
        self, q: Tensor, k: Tensor, valid: Tensor | None, content: Tensor, given: Tensor | None, cubes: Tensor | None
    ) -> Tensor:
        """Gives each head the order in whose blocks the logits vary least. Without `given`, that moves no token."""


class Summarise(Protocol):
    def summarise(
        self,
        problem: Problem,
        k_order: Tensor | None,
        valid: Tensor | None,
        sloped: Sloped | None,
        clusters: Clusters | None = None,
    ) -> Summarised:
        """Puts the problem's keys and values in order, and summarises them for the clusters of its ordered queries."""

    def add_summary_gradients(
        self, problem: Problem, clusters: Clusters, fitted: Tensor | None, rows: list[Tensor], gradients: list[Tensor]
    ) -> None:
        """Adds the part of the summaries and their slope to the gradients of q, k and v. All is in order.

        `fitted` marks the keys of the slope. `rows` are the output, its gradient, the log-sum-exp and its gradient.
        """


class Score(Protocol):
    def pool_queries(
        self, problem: Problem, clusters: Clusters, reads: Reads, sub: int, highest: int
    ) -> tuple[Tensor, Priorities]:
        """Returns the mean of every `sub` queries, and each row's priority by its query alone, up to `highest`."""

    def pool_keys(self, problem: Problem, clusters: Clusters, order: Tensor | None, sub: int) -> Pooled:
        """Returns the statistics of every `sub` keys."""

    def rank_blocks(
        self, problem: Problem, query_means: Tensor, keys: Pooled, states: Tensor, pins: Pins, sub: int
    ) -> Ranking:
        """Gives each block a byte, which grows with what summarising it would lose."""


class Select(Protocol):
    def choose(
        self, problem: Problem, summarised: Summarised, ranking: Ranking, odd: Priorities, aim: Aim, budget: Budget
    ) -> Choice:
        """Finds each segment's lowest share of blocks that meets the target on its probes."""

    def keep_best(self, problem: Problem, states: Tensor, ranking: Ranking, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the pattern that keeps `shares` (batch, heads, query blocks or 1), and a bit for what it drops."""

    def keep_same(self, problem: Problem, states: Tensor, bits: Tensor) -> Tensor:
        """Returns the pattern that drops those blocks again, where a summary can still stand for them."""


class Mend(Protocol):
    def watch(self, problem: Problem, clusters: Clusters, outliers: Tensor, reads: Reads, lse: Tensor) -> Priorities:
        """Rates how much each row needs to be exact, once the forward pass has run."""

    def pick(self, priorities: Priorities, budget: Budget, share: float = 1.0) -> tuple[Tensor, Tensor]:
        """Returns int32 (batch, heads, capacity), the highest priorities' slots and then -1s.

        The second result, (batch, heads, 1), is what they leave of a `share` of all the slots.
        """

    def mend(
        self, problem: Problem, summarised: Summarised, aim: Aim | None, out: Tensor, lse: Tensor
    ) -> Tensor | None:
        """Computes the `exact_rows` densely. With an `aim` it returns the errors (batch, heads, segments)."""


class Planner(Order, Summarise, Score, Select, Mend, Protocol):
    """The five stages of `auto`, and the little that the presets need."""

    def block_moments(
        self,
        x: Tensor,
        size: int,
        order: Tensor | None = None,
        valid: Tensor | None = None,
        squares: bool = False,
        copy: bool = False,
    ) -> Moments:
        """Returns the means of full blocks."""

    def mark_index(self, index: Tensor, counts: Tensor | None, states: Tensor) -> Tensor:
        """Returns the pattern of a caller's lists of blocks."""

    def token_scores(self, visual: Tensor, text: Tensor, kept: Tensor, scale: float) -> Tensor:
        """Returns SparseVLM's scores."""
