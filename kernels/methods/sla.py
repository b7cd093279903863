"""Pooled top-k, the selection of SLA (Zhang et al., 2025)."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..planning import Planner
from ..spec.pattern import FULL, PARTIAL, SKIP, per_block
from ..spec.request import Plan, Request
from ..spec.settings import share_of
from .base import Method
from .selection import best, grouped_product, touched

SCORES_AT_ONCE = 2**23


class Sla(Method):
    name = "sla"
    defaults: ClassVar[dict[str, Any]] = {"block_size": (128, 64), "keep": 0.1}

    def plan(self, request: Request, planner: Planner) -> Plan:
        return Plan(request.problem(top_k(request, planner, Rules())))


class Rules:
    """Where a variant can change the selection. Each hook sees the rows of the pattern from `first` on."""

    def adjust(self, scores: Tensor, first: int) -> None:
        """Change the scores in place."""

    def granted(self, extra: Tensor, scores: Tensor, visible: Tensor) -> Tensor:
        """`extra`, the blocks that are kept on top of the budget, with any more."""
        return extra

    def note(self, scores: Tensor, kept: Tensor, first: int) -> None:
        """Told which blocks the budget went to."""


def top_k(request: Request, planner: Planner, rules: Rules) -> Tensor:
    settings, mask, device = request.settings, request.mask, request.q.device
    (block_q, block_k), seqlen_q, seqlen_k = settings.block_size, request.q.shape[2], request.k.shape[2]
    assert settings.keep is not None
    states = request.states(mask)
    query_means, key_means = planner.block_moments(request.q, block_q).means, _centred_key_means(request, planner)
    if request.trains_causally:  # a block's first row must not hear of its later ones
        query_means = F.pad(query_means[:, :, :-1], (0, 0, 1, 0))
    rows, columns = query_means.shape[2], key_means.shape[2]

    blocks = states.new_empty(*query_means.shape[:3], columns)
    at_once = max(1, SCORES_AT_ONCE // (query_means.shape[:2].numel() * columns))
    for first in range(0, rows, at_once):
        part = slice(first, first + at_once)
        state = states[:, :, part] if states.shape[2] > 1 else states
        scores, visible = grouped_product(query_means[:, :, part], key_means), state != SKIP
        if request.trains_causally:  # nor of keys that it cannot see
            scores = scores.where(state == FULL, 0)
        rules.adjust(scores, first)
        # Partial blocks stay under a mask that varies by row: dropping one could leave a row with no key.
        extra = (state == PARTIAL) if mask.depends_on_query else torch.zeros_like(visible)
        if settings.protect:
            extra = extra | touched(settings.protect, seqlen_k, block_k, device)[:, :, None]
        extra = rules.granted(extra, scores, visible)
        budget = share_of(visible.sum(3, keepdim=True), settings.keep).clamp(min=1)
        kept = best(scores, visible & ~extra, budget, max(1, share_of(columns, settings.keep)))
        rules.note(scores, kept, first)
        if settings.protect:
            extra = extra | touched(settings.protect, seqlen_q, block_q, device)[:, :, part, None]
        torch.mul(kept | extra, state, out=blocks[:, :, part])
    return blocks


def _centred_key_means(request: Request, planner: Planner) -> Tensor:
    valid, size = request.mask.valid_keys(request.k.shape[1]), request.settings.block_size[1]
    means = planner.block_moments(request.k, size, valid=valid).means
    if request.trains_causally:  # the centre changes no ranking but by rounding
        return means
    tokens = means.new_ones(1, 1, request.k.shape[2]) if valid is None else valid
    counts = per_block(tokens, size, 2, torch.sum)[..., None]
    return means - ((means * counts).sum(2, keepdim=True) / counts.sum(2, keepdim=True)).nan_to_num(0, 0, 0)
