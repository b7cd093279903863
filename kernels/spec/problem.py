"""What the attention kernels solve. Every method's plan, and every backend's input, is this one type."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .masks import Mask
from .precision import NATIVE, Precision


@dataclasses.dataclass
class Problem:
    """Attention over a pattern. Tensors are (batch, heads, tokens, dim).

    `k`, `v` and `mask` are already in the pattern's order. `q` is not: the kernels gather its rows through
    `q_order` and scatter the output back.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float  # positive
    mask: Mask
    blocks: Tensor  # contiguous uint8 (batch, heads, query blocks, key blocks)
    block_size: tuple[int, int]
    q_order: Tensor | None = None  # int32 (batch or 1, key heads or 1, slots): the token in each slot, or -1
    summaries: tuple[Tensor, Tensor] | None = None  # mean key and mean value of every SUMMARY_TOKENS keys
    precision: Precision = NATIVE

    @property
    def group(self) -> int:
        """Query heads to a key head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def query_slots(self) -> int:
        return self.q.shape[2] if self.q_order is None else self.q_order.shape[2]

    def to(self, device: torch.device) -> "Problem":
        """For the self-tests, whose masks hold no tensor."""
        tensors: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        summaries = self.summaries and (self.summaries[0].to(device), self.summaries[1].to(device))
        return dataclasses.replace(self, **tensors, summaries=summaries)
