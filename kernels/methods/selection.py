"""Top-k over block scores, as the published methods use it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..spec.pattern import per_block, token_flags
from ..spec.settings import Span


def best(scores: Tensor, candidates: Tensor, budget: Tensor, width: int) -> Tensor:
    """Bool: the `budget` (..., 1) best candidates of each row. `width` bounds the budgets, so nothing is read back."""
    width = min(width, scores.shape[-1])
    picks = scores.masked_fill(~candidates, -torch.inf).topk(width).indices
    taken = (torch.arange(width, device=scores.device) < budget).expand_as(picks)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, picks, taken) & candidates


def grouped_product(q: Tensor, k: Tensor) -> Tensor:
    """q @ k' where k may have fewer heads."""
    return (q.reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT).view(*q.shape[:3], -1)


def touched(spans: Iterable[Span], tokens: int, size: int, device: torch.device) -> Tensor:
    """Bool (1, 1, blocks): those that hold a token of the spans."""
    return per_block(token_flags(spans, tokens, device), size, 2, torch.any)
