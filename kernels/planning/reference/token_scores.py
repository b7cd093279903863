"""SparseVLM's scores: kept visual tokens against text."""

from torch import Tensor

from ...spec.pattern import to_slots


def token_scores(visual: Tensor, text: Tensor, kept: Tensor, scale: float) -> Tensor:
    """(batch, heads, kept, text tokens). `kept` is (batch, 1, kept), and an entry out of range scores zero."""
    rows = to_slots(visual, kept.where((kept >= 0) & (kept < visual.shape[2]), -1))
    return (rows.float() @ text.float().mT * scale).to(text.dtype)
