"""What the attention kernels solve. Every method's plan, and every backend's input, is this one type."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .masks import Mask
from .pattern import NARROW, padded, to_slots
from .precision import NATIVE, Precision
from .summaries import Summaries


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
    summaries: Summaries | None = None
    precision: Precision = NATIVE
    deterministic: bool = False  # whether the gradients must repeat bit for bit
    softcap: float | None = None  # on the scaled products, before the mask. A summary's log weight is added after it

    # For the forward kernels
    active: Tensor | None = None  # bool (batch, heads): the results of the other heads are left as they are
    shares: Tensor | None = None  # fp32 (batch, heads, slots), to fill: the summaries' share of each row's weight
    rounded: Any = dataclasses.field(default=None, init=False)  # the keys in 8 bits, once a kernel has needed them

    # For the backward kernels, which cover narrow blocks with wide ones: the narrow pattern. A PARTIAL block leaves
    # out the keys that are SUMMARY in it.
    narrow_blocks: Tensor | None = None

    exact_rows: Tensor | None = None  # int32 (batch, heads, count): slots that were computed again, densely, then -1s

    @property
    def head_sizes(self) -> tuple[int, int, int, int]:
        """What the kernels call HEAD_DIM and VALUE_DIM, and then each padded."""
        dim, value_dim = self.q.shape[3], self.v.shape[3]
        return dim, value_dim, padded(dim), padded(value_dim)

    @property
    def product_cap(self) -> float | None:
        """The softcap in the units of the unscaled products, as the kernels take it."""
        return None if self.softcap is None else self.softcap / self.scale

    @property
    def is_narrow(self) -> bool:
        return self.block_size[1] == NARROW

    @property
    def slope(self) -> Tensor | None:
        return None if self.summaries is None else self.summaries.slope

    @property
    def valid_keys(self) -> Tensor | None:
        """Bool (batch or 1, key heads or 1, keys), false for a key that none of its query heads may see."""
        valid = self.mask.valid_keys(self.q.shape[1])
        return valid if valid is None or valid.shape[1] == 1 else valid.unflatten(1, (-1, self.group)).any(2)

    @property
    def group(self) -> int:
        """Query heads to a key head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def query_slots(self) -> int:
        return self.q.shape[2] if self.q_order is None else self.q_order.shape[2]

    def ordered_queries(self) -> Tensor:
        return self.q if self.q_order is None else to_slots(self.q, self.q_order)

    def to(self, device: torch.device) -> "Problem":
        """For the self-tests."""
        tensors: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        summaries = self.summaries and self.summaries.to(device)
        return dataclasses.replace(self, **tensors, summaries=summaries, mask=self.mask.part(lambda x: x.to(device)))
