"""What FlexAttention's op means: sparse or dense, and the lowering.

The method chooses among the blocks that the BlockMask leaves visible. A small mask becomes one byte for each pair, and
a large one the rules of a `Mask`, where its `mask_mod` can be put so.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..spec import reasons
from ..spec.masks import Mask
from ..spec.pattern import FULL, SKIP, cdiv
from ..spec.reasons import Reason
from ..spec.settings import Settings
from ..spec.shapes import concrete, same
from . import decide
from .arguments import Attention
from .block_masks import Blocks, attend_to_blocks
from .eager import after_autocast, trains
from .lower import attention_and_lse

SMALL_MASK_BYTES, OUTPUTS_OF_RULES = 2**25, 4  # rules need a few more outputs, so a mask under both is the cheaper
MOST_MASK_BYTES = 2**30  # FlexAttention itself stores no mask, so a larger one could take a model's last memory
_NO_BLOCKS = 2**30  # the block size of the BlockMask that torch makes up for a call without one


class Flex(NamedTuple):
    """One call, with its two functions left out so that a graph can hold it."""

    q: Tensor
    k: Tensor
    v: Tensor
    scores: tuple[float, float | None] | None  # the `score_mod` as a factor and then a softcap, if it is no more
    block_mask: Sequence[Any]  # `as_tuple()`, less the `mask_mod`
    scale: float
    options: Mapping[str, Any]  # the `kernel_options`

    @property
    def is_masked(self) -> bool:
        return not (same(self.block_mask[-1], _NO_BLOCKS) and same(self.block_mask[0], 1))

    @property
    def prefers_rules(self) -> bool:
        if not self.is_masked or any(size % 64 for size in concrete(tuple(self.block_mask[-2:]))) or self.scale <= 0:
            return False
        limits = SMALL_MASK_BYTES, OUTPUTS_OF_RULES * self.q.numel() * self.q.element_size()
        return guard_or_false(self.mask_bytes() > torch.sym_min(torch.sym_max(*limits), MOST_MASK_BYTES))

    def mask_bytes(self, *allowed: Tensor) -> Any:
        leading = torch.broadcast_shapes(*(x.shape[:2] for x in (self.block_mask[2], *allowed)))
        return math.prod(leading) * self.q.shape[2] * self.k.shape[2]

    def as_sdpa(self) -> Attention:
        """Returns the tensors, with a stand-in for the mask."""
        mask = self.q[:1, :1, :, :1] if self.is_masked else None
        return Attention(self.q, self.k, self.v, mask, scale=concrete(self.scale), enable_gqa=True)


def reason_to_stay_dense(call: Flex, settings: Settings, has_rules: bool) -> Reason | None:
    q, k, v = call.q, call.k, call.v
    if not after_autocast(q) == after_autocast(k) == after_autocast(v):
        return reasons.UnusualArguments("it is FlexAttention with keys in another type than its queries")
    if reason := decide.reason_to_stay_dense(
        Attention(q, k, v, enable_gqa=True), after_autocast(q), settings, call.is_masked, trains(q, k, v)
    ):
        return reason.noting("it is FlexAttention")
    if call.scores is None:
        return reasons.ScoreMod().noting("other than a scale or a softcap")
    if call.options.get("OUTPUT_MAX"):
        return reasons.UnknownFeature("FlexAttention's max_scores among its results")
    return why_too_large(call) if call.is_masked and not has_rules else None


def why_too_large(call: Flex, *allowed: Tensor) -> Reason | None:
    """Ask again with the `mask_mod`'s answers: they may differ between samples or heads where the blocks do not."""
    return reasons.LargeBlockMask() if guard_or_false(call.mask_bytes(*allowed) > MOST_MASK_BYTES) else None


def sparse_flex(
    call: Flex, visible: Sequence[Tensor], settings: Settings, reads_lse: bool, module: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the op's results: the output, the log-sum-exp and a stand-in for the largest scores.

    `visible` is what the `mask_mod` allows: nothing without a mask, else every pair, or else labels, bounds and keys.
    """
    assert call.scores is not None
    q, k, v = (x.to(after_autocast(x)) for x in call[:3])
    scale, softcap = concrete(call.scale) * call.scores[0], call.scores[1]
    # With a mask, a dense step is better left to our kernels: SDPA would visit the hidden blocks too.
    settings = decide.for_lse(settings, reads_lse, needs_kernels=bool(visible))
    text = decide.settings_text(settings, trains(q, k, v))

    def attend(mask: Tensor | None, rules: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return attention_and_lse(q, k, v, mask, rules, scale, False, q.dtype, text, None, module, softcap)

    if len(visible) < 2:
        out, lse = attend(_whole_mask(call, *visible) if visible else None)
    else:
        labels, bounds, keys = visible[0], visible[1], visible[2] if visible[2:] else None
        partial, full, size = Blocks.of(call.block_mask).cut(q.shape[2], k.shape[2])
        # The lists of a BlockMask that was made by hand need not be its `mask_mod`'s. Such rows are computed exactly.
        states = Mask(keys, labels, bounds).block_states(q.shape[2], k.shape[2], size, q.device)
        is_own = torch.where(full, states != FULL, ~partial & (states != SKIP)).any(3, keepdim=True)
        rows = is_own[:, :, torch.arange(q.shape[2], device=q.device) // size[0]]
        nothing = bounds.unflatten(3, (-1, 2))[..., :1] - torch.arange(2, device=q.device)  # empty ranges
        out, lse = attend(keys, (labels, torch.where(rows, nothing.flatten(3), bounds)))
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
        lists = partial & is_own, full & is_own
        own = attend_to_blocks(
            q, k, v, keys, labels, bounds, *lists, size, scale, softcap, bool(settings.deterministic)
        )
        out, lse = torch.where(rows, own[0], out), torch.where(rows[..., 0], own[1], lse)
    return out, lse if call.options.get("BACKEND") == "FLASH" else lse / math.log(2), lse.new_empty(0)


def _whole_mask(call: Flex, allowed: Tensor) -> Tensor:
    blocks, keys = Blocks.of(call.block_mask), call.k.shape[2]
    rows = torch.arange(call.q.shape[2], device=call.q.device)
    partial, full = (blocks.by_pair(x, rows, keys) for x in blocks.maps(cdiv(keys, blocks.block_k)))
    return full | (partial & allowed)
