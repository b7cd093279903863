"""Pooled top-k, the selection of SLA (Zhang et al., 2025), and the three rules that H3's users add to it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels.methods.request import Plan, Request
from sparse_compile.kernels.pattern import PARTIAL, SKIP, cdiv, per_block, token_flags
from sparse_compile.kernels.settings import Span, share_of

SCORES_AT_ONCE = 2**23
STICKY_BONUS = 0.05  # of the row's largest absolute score
STICKY_PICKS = 8


def best(scores: Tensor, candidates: Tensor, budget: Tensor, width: int) -> Tensor:
    """Bool: the `budget` (..., 1) best candidates of each row. `width` bounds the budgets, so nothing is read back."""
    width = min(width, scores.shape[-1])
    picks = scores.masked_fill(~candidates, -torch.inf).topk(width).indices
    taken = (torch.arange(width, device=scores.device) < budget).expand_as(picks)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, picks, taken) & candidates


def grouped_product(q: Tensor, k: Tensor) -> Tensor:
    """q @ k' where k may have fewer heads."""
    return (q.reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT).view(*q.shape[:3], -1)


def plan(request: Request, steps: Any) -> Plan:
    settings, mask, device = request.settings, request.mask, request.q.device
    (block_q, block_k), n_q, n_k = settings.block_size, request.q.shape[2], request.k.shape[2]
    assert settings.keep is not None
    states = request.states(mask)
    query_means, key_means = steps.means.block_moments(request.q, block_q).means, _centred_key_means(request, steps)
    rows, columns = query_means.shape[2], key_means.shape[2]
    sticky = _Sticky(request, rows) if settings.preset == "h3" and request.memory is not None else None

    blocks = states.new_empty(*query_means.shape[:3], columns)
    step = max(1, SCORES_AT_ONCE // (query_means.shape[:2].numel() * columns))
    for first in range(0, rows, step):
        part = slice(first, first + step)
        state = states[:, :, part] if states.shape[2] > 1 else states
        scores, visible = grouped_product(query_means[:, :, part], key_means), state != SKIP
        if sticky:
            sticky.add_bonus(scores, first)
        # Partial blocks stay under a mask that varies by row: dropping one could leave a row with no key.
        extra = (state == PARTIAL) if mask.depends_on_query else torch.zeros_like(visible)
        if settings.protect:
            extra = extra | _touched(settings.protect, n_k, block_k, device)[:, :, None]
        if settings.references:
            extra = extra | _reference_quotas(request, scores, visible)
        budget = share_of(visible.sum(3, keepdim=True), settings.keep).clamp(min=1)
        kept = best(scores, visible & ~extra, budget, max(1, share_of(columns, settings.keep)))
        if sticky:
            sticky.remember(scores, kept, first)
        if settings.protect:
            extra = extra | _touched(settings.protect, n_q, block_q, device)[:, :, part, None]
        torch.mul(kept | extra, state, out=blocks[:, :, part])
    return Plan(request.problem(blocks))


def _centred_key_means(request: Request, steps: Any) -> Tensor:
    real, size = request.mask.real_keys(request.k.shape[1]), request.settings.block_size[1]
    means = steps.means.block_moments(request.k, size, real=real).means
    tokens = means.new_ones(1, 1, request.k.shape[2]) if real is None else real
    counts = per_block(tokens, size, 2, torch.sum)[..., None]
    return means - ((means * counts).sum(2, keepdim=True) / counts.sum(2, keepdim=True)).nan_to_num(0, 0, 0)


def _touched(spans: Iterable[Span], tokens: int, size: int, device: torch.device) -> Tensor:
    return per_block(token_flags(spans, tokens, device), size, 2, torch.any)


def _reference_quotas(request: Request, scores: Tensor, visible: Tensor) -> Tensor:
    """The best `ref_keep` of each reference span's blocks, leaving aside the protected ones."""
    settings, n_k, size = request.settings, request.k.shape[2], request.settings.block_size[1]
    share = settings.ref_keep or settings.keep or 1
    free = visible & ~_touched(settings.protect, n_k, size, scores.device)[:, :, None]
    kept = torch.zeros_like(scores, dtype=torch.bool)
    for start, end in settings.references:
        span = slice(start // size, cdiv(end, size))
        budget = share_of(free[..., span].sum(3, keepdim=True), share, round_up=True)
        kept[..., span] |= best(
            scores[..., span], free[..., span], budget, share_of(span.stop - span.start, share, True)
        )
    return kept


class _Sticky:
    """Favours the last step's weakest picks a little, so that a near tie does not flicker between steps."""

    def __init__(self, request: Request, rows: int) -> None:
        assert request.memory is not None
        self.first_row = cdiv(request.settings.sticky_from or 0, request.settings.block_size[0])
        self.previous = request.memory.get("history")
        self.history = request.q.new_full((*request.q.shape[:2], rows, STICKY_PICKS), -1, dtype=torch.int32)
        request.memory["history"] = self.history

    def add_bonus(self, scores: Tensor, first: int) -> None:
        if self.previous is not None:
            picks = self.previous[:, :, first : first + scores.shape[2]].long()
            valid = (picks >= 0) & (picks < scores.shape[3])
            scores.scatter_add_(3, picks * valid, STICKY_BONUS * scores.abs().amax(3, keepdim=True) * valid)

    def remember(self, scores: Tensor, kept: Tensor, first: int) -> None:
        weakest = scores.masked_fill(~kept, torch.inf).topk(min(STICKY_PICKS, scores.shape[3]), largest=False).indices
        self.history[:, :, first : first + scores.shape[2], : weakest.shape[3]] = weakest.where(
            kept.gather(3, weakest), -1
        )
        self.history[:, :, : self.first_row].fill_(-1)
