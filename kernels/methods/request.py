"""What every method is given, and what it returns."""

import dataclasses
from typing import NamedTuple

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

    def reordered(self, blocks: Tensor, q_order: Tensor, k_order: Tensor, has_gaps: bool) -> Problem:
        k, v, mask = to_slots(self.k, k_order), to_slots(self.v, k_order), self.mask.reordered(k_order, has_gaps)
        return dataclasses.replace(self.problem(blocks), k=k, v=v, mask=mask, q_order=q_order)


class Plan(NamedTuple):
    problem: Problem
    k_order: Tensor | None = None
    estimated_error: Tensor | None = None  # (batch, heads), where the method measured it
