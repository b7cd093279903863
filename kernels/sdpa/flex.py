"""What FlexAttention's op means: sparse or dense, and the lowering.

Its BlockMask becomes one boolean mask, and the method chooses among the blocks that this leaves visible.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn.attention.flex_attention import create_mask

from ..spec import reasons
from ..spec.pattern import cdiv
from ..spec.reasons import Reason
from ..spec.settings import Settings
from ..spec.shapes import concrete, same
from . import decide
from .arguments import Attention
from .block_masks import Blocks, unexpanded
from .eager import after_autocast, trains
from .lower import attention_and_lse

MOST_MASK_BYTES = 2**30  # FlexAttention itself stores no mask, so a larger one could take a model's last memory
_NO_BLOCKS = 2**30  # the block size of the BlockMask that torch makes up for a call without one


class Flex(NamedTuple):
    """One call, with its two functions left out so that a graph can hold it."""

    q: Tensor
    k: Tensor
    v: Tensor
    changes_scores: bool
    block_mask: Sequence[Any]  # `as_tuple()`, less the `mask_mod`
    scale: float
    options: Mapping[str, Any]  # the `kernel_options`

    @property
    def is_masked(self) -> bool:
        return not (same(self.block_mask[-1], _NO_BLOCKS) and same(self.block_mask[0], 1))

    def as_sdpa(self, mask: Tensor | None = None) -> Attention:
        return Attention(self.q, self.k, self.v, mask, scale=concrete(self.scale), enable_gqa=True)


def allowed_pairs(mask_mod: Callable[..., Tensor], q: Tensor, k: Tensor) -> Tensor:
    """Asks a `mask_mod` about every pair. A compiler fuses that into the making of the mask."""
    return create_mask(mask_mod, q.shape[0], q.shape[1], q.shape[2], k.shape[2], q.device)


def reason_to_stay_dense(call: Flex, settings: Settings, allowed: Tensor | None = None) -> Reason | None:
    """Ask again once `allowed_pairs` are known: they may differ between samples or heads where the blocks do not."""
    q, k, v = call.q, call.k, call.v
    if call.changes_scores:
        return reasons.ScoreMod()
    if call.options.get("OUTPUT_MAX"):
        return reasons.UnknownFeature("FlexAttention's max_scores among its results")
    if not after_autocast(q) == after_autocast(k) == after_autocast(v):
        return reasons.UnusualArguments("it is FlexAttention with keys in another type than its queries")
    if reason := decide.reason_to_stay_dense(
        call.as_sdpa(), after_autocast(q), settings, call.is_masked, trains(q, k, v)
    ):
        return reason.noting("it is FlexAttention")
    parts = [call.block_mask[2], *([] if allowed is None else [unexpanded(allowed)])]
    size = math.prod(torch.broadcast_shapes(*(x.shape[:2] for x in parts))) * q.shape[2] * k.shape[2]
    return reasons.LargeBlockMask() if call.is_masked and guard_or_false(size > MOST_MASK_BYTES) else None


def whole_mask(call: Flex, allowed: Tensor) -> Tensor:
    blocks, rows, keys = (
        Blocks.of(call.block_mask),
        torch.arange(call.q.shape[2], device=call.q.device),
        call.k.shape[2],
    )
    partial, full = (blocks.by_pair(x, rows, keys) for x in blocks.maps(cdiv(keys, blocks.block_k)))
    return full | (partial & unexpanded(allowed))


def sparse_flex(
    call: Flex, mask: Tensor | None, settings: Settings, reads_lse: bool, module: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the op's results: the output, the log-sum-exp and a stand-in for the largest scores."""
    q, k, v = call.q, call.k, call.v
    # With a mask, a dense step is better left to our kernels: SDPA would visit the hidden blocks too.
    settings = dataclasses.replace(settings, with_lse=True) if reads_lse or mask is not None else settings
    settings = dataclasses.replace(settings, reads_lse=True) if reads_lse else settings
    text = decide.settings_text(settings, trains(q, k, v))
    out, lse = attention_and_lse(
        q, k, v, mask, None, concrete(call.scale), False, after_autocast(q), text, None, module
    )
    return out, lse if call.options.get("BACKEND") == "FLASH" else lse / math.log(2), lse.new_empty(0)
