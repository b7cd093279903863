"""What every method is given, and what it returns."""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from sparse_compile.kernels.masks import Mask
from sparse_compile.kernels.pattern import Problem, to_slots
from sparse_compile.kernels.settings import Settings


@dataclasses.dataclass
class Request:
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float  # positive
    mask: Mask
    settings: Settings
    memory: dict[str, Tensor] | None = None  # a method reuses what it finds here, and leaves what the next step can
    scores: Tensor | None = None  # (batch, heads, tiles, tiles), in place of a tiled method's own

    def states(self, mask: Mask, queries: int | None = None, keys: int | None = None) -> Tensor:
        queries, keys = queries or self.q.shape[2], keys or self.k.shape[2]
        return mask.block_states(queries, keys, self.settings.block_size, self.q.device)

    def problem(self, blocks: Tensor) -> Problem:
        """The problem in the tokens' own order. `blocks` may be broadcast."""
        rows = -(-self.q.shape[2] // self.settings.block_size[0])
        if blocks.shape[:3] != (*self.q.shape[:2], rows) and blocks.shape[2] <= rows:
            blocks = blocks.expand(*self.q.shape[:2], rows, -1)
        int8 = self.settings.precision == "int8"
        return Problem(
            self.q, self.k, self.v, self.scale, self.mask, blocks.contiguous(), self.settings.block_size, int8=int8
        )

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


class Moments(NamedTuple):
    means: Tensor  # fp32 (batch, heads, blocks, dim)
    powers: Any  # the mean squares, if they were asked for
    ordered: Any  # a copy of the tokens in order, likewise


class Plan(NamedTuple):
    problem: Problem
    k_order: Tensor | None = None
    estimated_error: Tensor | None = None  # (batch, heads), where the method measured it
