"""Score modifiers: what changes the weights of the keys that a mask lets a query see.

A logit is `capped(scale * q.k) + bias`, and a sink is one more logit in each row, whose value is zero. A bias for each
key arrives as SDPA has it, in a float mask of one row: see `Mask.key_bias`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .masks import HIDING_BIAS


class Modifiers(NamedTuple):
    """Those that SDPA has no argument for. `sinks` is a node while in a graph."""

    softcap: float | None = None
    sinks: Any = None  # broadcasts to (..., heads, queries, 1)

    @property
    def are_used(self) -> bool:
        return self.softcap is not None or self.sinks is not None


UNMODIFIED = Modifiers()


def check_softcap(softcap: float | None) -> None:
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive, finite number, or None, not {softcap!r}")


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def cap_derivative(capped_logits: Tensor, softcap: float | None) -> Tensor | float:
    return 1.0 if softcap is None else 1 - (capped_logits / softcap).square()


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor, mask: Tensor | None) -> Tensor:
    """Scales each row by the share of its weight that the sink leaves to the keys."""
    lse = lse[..., None]
    if mask is not None and mask.is_floating_point():  # the op has taken this off a row that the mask hides whole
        largest = mask.amax(-1, keepdim=True)
        lse = lse + largest.where(largest <= HIDING_BIAS, 0)
    share = torch.sigmoid(lse - sinks.to(lse.dtype).clamp(min=torch.finfo(lse.dtype).min))
    return (out * share).to(out.dtype)
