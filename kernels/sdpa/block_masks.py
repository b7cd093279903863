"""What a FlexAttention `BlockMask` means, pair by pair.

A full block is visible whole, a partial block where `mask_mod` says so, and any other block not at all.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec.shapes import same


class Blocks(NamedTuple):
    """The fields of a BlockMask, in the order in which its `as_tuple` has them."""

    partial_counts: Tensor  # (batch, heads, query blocks)
    partial_index: Tensor
    full_counts: Tensor | None
    full_index: Tensor | None
    block_q: int
    block_k: int

    @staticmethod
    def of(flat: Any) -> "Blocks":
        """Reads `as_tuple()`, less its `mask_mod`. Newer releases of torch have more fields in the middle."""
        return Blocks(*flat[2:6], *flat[-2:])

    def maps(self, columns: Any) -> tuple[Tensor, Tensor]:
        """Returns the partial and the full blocks, as bools (batch, heads, query blocks, `columns`)."""
        partial = _marked(self.partial_counts, self.partial_index, columns)
        if self.full_counts is None or self.full_index is None:
            return partial, torch.zeros_like(partial)
        return partial, _marked(self.full_counts, self.full_index, columns)

    def by_pair(self, blocks: Tensor, rows: Tensor, keys: Any) -> Tensor:
        """Spreads one of the `maps` over these queries and all keys."""
        return blocks[:, :, rows // self.block_q][..., torch.arange(keys, device=rows.device) // self.block_k]


def unexpanded(allowed: Tensor) -> Tensor:
    """Takes a `mask_mod`'s results back to one sample, or to one head, where it never looked at that number."""
    for dim in range(2):
        if same(allowed.stride(dim), 0):
            allowed = allowed.narrow(dim, 0, 1)
    return allowed


def _marked(counts: Tensor, index: Tensor, columns: Any) -> Tensor:
    is_used = torch.arange(index.shape[3], device=index.device) < counts[..., None]
    spare = index.new_zeros(*index.shape[:3], columns + 1, dtype=torch.bool)  # unused entries land in the extra place
    return spare.scatter(3, torch.where(is_used, index.long(), columns).clamp(max=columns), True)[..., :columns]
