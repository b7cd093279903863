"""What a backend must provide. Tensors are (batch, heads, tokens, dim) unless a docstring says otherwise."""

import dataclasses
from collections.abc import Callable
from typing import Literal, Protocol

from torch import Tensor

from ..spec.planning import Moments, Pins, Pooled, Ranking
from ..spec.problem import Problem

Name = Literal["hopper", "portable", "plain"]


class Planner(Protocol):
    """The stages that the methods choose blocks with. `plain` states each one in PyTorch."""

    def content_order(self, q: Tensor, k: Tensor, real: Tensor | None, classes: Tensor | None, roles: str) -> Tensor:
        """An int32 permutation (batch, key heads, tokens) that brings together tokens that act alike."""

    def pool_queries(self, q: Tensor, order: Tensor | None, group: int) -> Tensor:
        """The mean of each sub-block of queries."""

    def pool_keys(
        self, q: Tensor, k: Tensor, v: Tensor, order: Tensor | None, real: Tensor | None, scale: float, block: int
    ) -> Pooled:
        """The keys and values in order, with their summaries and their sub-blocks' statistics."""

    def rank_blocks(
        self, query_means: Tensor, keys: Pooled, states: Tensor, pins: Pins, scale: float, block_size: tuple[int, int]
    ) -> Ranking:
        """A byte for each block, which grows with what summarising it would lose."""

    def choose_share(self, problem: Problem, ranking: Ranking, target: float) -> tuple[Tensor, Tensor]:
        """Each head's lowest share of blocks that meets the target on sampled rows, and the error there."""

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


@dataclasses.dataclass(frozen=True)
class Backend:
    name: Name
    # Fills the output and the log-sum-exp.
    forward: Callable[[Problem, Tensor, Tensor], None]
    # From the output, its gradient, the log-sum-exp and its gradient: those of q, k, v and any summaries.
    backward: Callable[[Problem, Tensor, Tensor, Tensor, Tensor], list[Tensor]]
    planner: Planner | None  # None leaves planning to the next backend
    takes_forward: Callable[[Problem], bool] = lambda problem: True
    takes_backward: Callable[[Problem], bool] = lambda problem: True
