"""The one pattern type: a byte for each (query block, key block), and the arithmetic of blocks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The first three are ordered, so that `minimum` intersects two patterns.
SKIP = 0
PARTIAL = 1  # computed, with the mask applied pair by pair
FULL = 2  # computed; every pair is visible
SUMMARY = 3  # every pair is visible, and a summary key stands in

NARROW = 32  # a key block of this size is too narrow for a fast product, so a kernel gathers several into a tile
WIDE_BLOCKS = (128, 128)  # the fastest for each pair of a query and a key
GATHERED = 4  # the most of them in a tile


def cdiv(count: Any, size: Any) -> Any:
    return (count + size - 1) // size


def padded(dim: int) -> int:
    """The tile width that holds a head."""
    return max(32, 1 << (dim - 1).bit_length())


def per_block(x: Tensor, size: int, dim: int, reduce: Callable[..., Tensor]) -> Tensor:
    """`reduce(x, dim)` over each run of `size` along `dim`, without a padded copy. The last run may be short."""
    dim %= x.dim()
    length = x.shape[dim]
    whole = length // size * size
    parts = [reduce(x.narrow(dim, 0, whole).unflatten(dim, (whole // size, size)), dim + 1)]
    if whole < length:
        parts.append(reduce(x.narrow(dim, whole, length - whole), dim).unsqueeze(dim))
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def pack(flags: Tensor) -> Tensor:
    """Eight flags of the last dimension to a byte, the first in the lowest bit."""
    flags = F.pad(flags, (0, -flags.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (flags.byte() << torch.arange(8, dtype=torch.uint8, device=flags.device)).sum(-1, dtype=torch.uint8)


def block_means(x: Tensor, size: int, valid: Tensor | None = None) -> Tensor:
    """The fp32 mean of every `size` tokens, over those that `valid` (batch or 1, heads or 1, tokens) marks."""
    if valid is None:
        return per_block(x, size, 2, lambda part, dim: part.mean(dim, dtype=torch.float32))
    sums = per_block(x.where(valid[..., None], 0), size, 2, lambda part, dim: part.sum(dim, dtype=torch.float32))
    return sums / per_block(valid, size, 2, torch.sum).clamp(min=1)[..., None]


def token_flags(spans: Iterable[tuple[int, int]], tokens: int, device: torch.device) -> Tensor:
    """Bool (1, 1, tokens): true inside the spans."""
    flags = torch.zeros(1, 1, tokens, dtype=torch.bool, device=device)
    for start, end in spans:
        flags[..., start:end].fill_(True)
    return flags


def to_slots(x: Tensor, order: Tensor) -> Tensor:
    """The tokens (dimension 2) of `x` in the given order, with zeros in empty slots."""
    index = for_heads(order, x.shape[1])
    batch = torch.arange(x.shape[0], device=x.device)[:, None, None]
    head = torch.arange(x.shape[1], device=x.device)[:, None]
    return x[batch, head, index].masked_fill_((index < 0).view(*index.shape, *[1] * (x.dim() - 3)), 0)


def to_tokens(x: Tensor, order: Tensor, tokens: int) -> Tensor:
    """Undo `to_slots`."""
    return to_slots(x, slots_of(order, tokens))


def slots_of(order: Tensor, tokens: int) -> Tensor:
    """Returns each token's slot."""
    slots = torch.arange(order.shape[2], dtype=order.dtype, device=order.device).expand_as(order)
    spare = order.new_zeros(*order.shape[:2], tokens + 1)  # empty slots all land in the extra place
    return spare.scatter_(2, order.long() % (tokens + 1), slots)[..., :tokens]


def for_heads(x: Any, heads: int) -> Any:
    """What belongs to key heads, for each of `heads` query heads. `x` may be None, or broadcast over the heads."""
    return x if x is None or x.shape[1] in (1, heads) else x.repeat_interleave(heads // x.shape[1], 1)
