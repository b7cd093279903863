"""What a FlexAttention `BlockMask` means, and exact attention to its blocks.

A full block is visible whole, a partial block where `mask_mod` says so, and any other block not at all.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..methods import parse
from ..methods.sla import Sla
from ..runtime import dense, dispatch
from ..spec.masks import Mask
from ..spec.pattern import FULL, PARTIAL, cdiv
from ..spec.request import Request
from ..spec.settings import Settings
from ..spec.shapes import concrete, same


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

    def cut(self, queries: Any, keys: Any) -> tuple[Tensor, Tensor, tuple[int, int]]:
        """Returns the `maps` in the largest size of the kernels' that divides these blocks, and that size."""
        own = concrete((self.block_q, self.block_k))
        maps, size = self.maps(cdiv(keys, own[1])), (math.gcd(own[0], 128), math.gcd(own[1], 128))
        rows, columns = (
            torch.arange(cdiv(tokens, new), device=maps[0].device) * new // old
            for tokens, new, old in zip((queries, keys), size, own)
        )
        partial, full = (x[:, :, rows][..., columns] for x in maps)
        return partial, full, size

    def by_pair(self, blocks: Tensor, rows: Tensor, keys: Any) -> Tensor:
        """Spreads one of the `maps` over these queries and all keys."""
        return blocks[:, :, rows // self.block_q][..., torch.arange(keys, device=rows.device) // self.block_k]


def unexpanded(allowed: Tensor) -> Tensor:
    """Takes a `mask_mod`'s results back to one sample, or to one head, where it never looked at that number."""
    for dim in range(2):
        if same(allowed.stride(dim), 0):
            allowed = allowed.narrow(dim, 0, 1)
    return allowed


@torch.library.custom_op("sparse_attn::attend_to_blocks", mutates_args=())
def attend_to_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor | None,
    labels: Tensor,
    bounds: Tensor,
    partial: Tensor,
    full: Tensor,
    size: Sequence[int],
    scale: float,
    softcap: float | None,
    deterministic: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp. The mask holds only in partial blocks, so full ones are a second pass."""
    results = []
    with torch.cuda.device_of(q), torch.autocast(q.device.type, enabled=False):
        for mask, blocks in _passes(keys, labels, bounds, partial, full, k.shape[2] % size[1] > 0):
            request = Request(q, k, v, scale, Mask(*mask), _listed(size, deterministic), softcap=softcap)
            results.append(dense.empty_output(q, v))
            dispatch.forward(request.problem(blocks), *results[-1])
    (out, lse), (other, other_lse) = results
    share = (other_lse - lse).sigmoid().nan_to_num(0)
    return out.lerp_(other, share[..., None].to(out.dtype)), lse.logaddexp(other_lse)


attend_to_blocks.register_fake(lambda q, k, v, *_: dense.empty_output(q, v))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:8], *output)
    ctx.constants = inputs[8:]


def _gradients(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    (q, k, v, keys, labels, bounds, partial, full, out, lse), (size, scale, softcap, deterministic) = (
        ctx.saved_tensors,
        ctx.constants,
    )
    constants, rows = (scale, False, _listed(size, deterministic).encode(), None), (out, d_out, lse, d_lse)
    first, second = (
        ops.attention_backward(q, k, v, *mask, *constants, blocks, None, *rows, softcap)
        for mask, blocks in _passes(keys, labels, bounds, partial, full, k.shape[2] % size[1] > 0)
    )
    return *(a + b for a, b in zip(first, second)), *[None] * 9


attend_to_blocks.register_autograd(_gradients, setup_context=_save)


def _passes(keys: Any, labels: Any, bounds: Any, partial: Tensor, full: Tensor, is_ragged: Any) -> list[Any]:
    """Returns the parts of each pass's mask, and its pattern. A last block that is short is partial to the kernels."""
    is_last = torch.arange(full.shape[3], device=full.device) == full.shape[3] - bool(is_ragged)
    whole = full * torch.where(is_last, PARTIAL, FULL)
    return [((keys, labels, bounds), (partial & ~full).byte() * PARTIAL), ((None, None, None), whole.byte())]


def _listed(size: Sequence[int], deterministic: bool) -> Settings:
    return parse({"preset": Sla.name, "min_tokens": 0, "block_size": tuple(size), "deterministic": deterministic})


def _marked(counts: Tensor, index: Tensor, columns: Any) -> Tensor:
    is_used = torch.arange(index.shape[3], device=index.device) < counts[..., None]
    spare = index.new_zeros(*index.shape[:3], columns + 1, dtype=torch.bool)  # unused entries land in the extra place
    return spare.scatter(3, torch.where(is_used, index.long(), columns).clamp(max=columns), True)[..., :columns]
