"""What every method is given, and what it returns."""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from .masks import Mask
from .pattern import cdiv, to_slots
from .precision import PRECISIONS
from .problem import Problem
from .settings import Grid, Settings


class Hints(NamedTuple):
    """What a host knows of a call. A method may do better with it, and is right without it."""

    grid: Grid | None = None  # of the video's or the image's tokens
    grid_start: int = 0
    strictness: float = 1.0  # the share of `target_error` that this denoising step aims for, at most 1


@dataclasses.dataclass
class Request:
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float  # positive
    mask: Mask
    settings: Settings
    prior: Tensor | None = None  # (batch, heads, ...), from the caller: H3's history, or Veda's scores
    hints: Hints = dataclasses.field(default_factory=Hints)
    carries: bool = False  # whether a later denoising step will get what the plan leaves
    carried: Any = None  # what an earlier one left: the method's own named tuple of tensors

    def part(self, batch: slice, key_heads: slice) -> "Request":
        of_keys, of_queries = (batch, key_heads), (batch, self.query_heads(key_heads))
        q, k, v, mask = self.q[of_queries], self.k[of_keys], self.v[of_keys], self.mask.part(*of_queries)
        prior = None if self.prior is None else self.prior[of_queries]
        return dataclasses.replace(self, q=q, k=k, v=v, mask=mask, prior=prior)

    def query_heads(self, key_heads: slice) -> slice:
        group = self.q.shape[1] // self.k.shape[1]
        return slice(key_heads.start * group, key_heads.stop * group)

    def states(self, mask: Mask, queries: int | None = None, keys: int | None = None) -> Tensor:
        queries, keys = queries or self.q.shape[2], keys or self.k.shape[2]
        return mask.block_states(queries, keys, self.settings.block_size, self.q.device)

    def problem(self, blocks: Tensor) -> Problem:
        """The problem in the tokens' own order. `blocks` may be broadcast."""
        block_size, precision = self.settings.block_size, PRECISIONS[self.settings.precision]
        rows = cdiv(self.q.shape[2], block_size[0])
        if blocks.shape[:3] != (*self.q.shape[:2], rows) and blocks.shape[2] <= rows:
            blocks = blocks.expand(*self.q.shape[:2], rows, -1)
        blocks = blocks.contiguous()
        return Problem(self.q, self.k, self.v, self.scale, self.mask, blocks, block_size, precision=precision)

    def whole(self) -> Problem:
        """Dense attention as a problem."""
        return self.problem(self.states(self.mask))

    def reordered(
        self,
        blocks: Tensor,
        q_order: Tensor,
        k_order: Tensor,
        has_gaps: bool,
        k: Tensor | None = None,
        v: Tensor | None = None,
    ) -> Problem:
        """`k` and `v` are the keys and values in order, where the caller has them already."""
        k, v = (to_slots(x, k_order) if ordered is None else ordered for x, ordered in ((self.k, k), (self.v, v)))
        mask = self.mask.reordered(k_order, self.q.shape[1], has_gaps)
        return dataclasses.replace(self.problem(blocks), k=k, v=v, mask=mask, q_order=q_order)


class Plan(NamedTuple):
    problem: Problem
    k_order: Tensor | None = None
    carried: Any = None  # for a later denoising step
    saved: Tensor | None = None  # the op's fourth result: see `Method.saved_shape`
