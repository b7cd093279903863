"""SLA's selection with the rules of ComfyUI-H3-SLA-Attention: quotas for references, and a bonus against flicker."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..planning import Planner
from ..spec.layout import Layout
from ..spec.pattern import cdiv
from ..spec.request import Plan, Request
from ..spec.settings import Settings, share_of
from .base import Method
from .selection import best, touched
from .sla import Rules, top_k

STICKY_BONUS = 0.05  # of the row's largest absolute score
STICKY_PICKS = 8


class History(NamedTuple):
    picks: Tensor  # int32 (batch, heads, query blocks, STICKY_PICKS): the weakest blocks that were kept, or -1


class H3(Method):
    """A caller's history is the op's `prior`, and the next one comes back as what the op saves."""

    name = "h3"
    defaults: ClassVar[dict[str, Any]] = {"block_size": (64, 64), "keep": 0.1}
    own_options = ("references", "ref_keep", "sticky_from")
    carried_type, carries_by_branch = History, True

    def layout_options(self, layout: Layout) -> dict[str, Any]:
        return super().layout_options(layout) | {"references": layout.references, "sticky_from": layout.grid_start}

    def check(self, q: Tensor, k: Tensor, settings: Settings, prior: Tensor | None) -> None:
        shape = history_shape(q, settings)
        if prior is not None and (prior.shape != shape or prior.is_floating_point() or prior.device != q.device):
            found = f"{prior.dtype} {tuple(prior.shape)} on {prior.device}"
            raise ValueError(f"history must be integers {shape} on {q.device} here, not {found}")

    def saved_shape(self, q: Tensor, k: Tensor, settings: Settings, prior: Tensor | None) -> tuple[int, ...]:
        return (*k.shape[:2], 0 if prior is None else prior.numel() // (k.shape[0] * k.shape[1]))

    def plan(self, request: Request, planner: Planner) -> Plan:
        rules = _Rules(request)
        problem = request.problem(top_k(request, planner, rules))
        if rules.history is None:
            return Plan(problem)
        saved = None if request.prior is None else rules.history.view(*request.k.shape[:2], -1)
        return Plan(problem, carried=History(rules.history), saved=saved)


def history_shape(q: Tensor, settings: Settings) -> tuple[int, ...]:
    return (*q.shape[:2], cdiv(q.shape[2], settings.block_size[0]), STICKY_PICKS)


class _Rules(Rules):
    def __init__(self, request: Request) -> None:
        self.request, self.history = request, None
        self.previous = request.prior if request.carried is None else request.carried.picks
        if request.carries or request.prior is not None:
            self.history = request.q.new_full(history_shape(request.q, request.settings), -1, dtype=torch.int32)

    def adjust(self, scores: Tensor, first: int) -> None:
        """Favours the last step's weakest picks a little, so that a near tie does not flicker between steps."""
        if self.previous is not None:
            picks = self.previous[:, :, first : first + scores.shape[2]].long()
            valid = (picks >= 0) & (picks < scores.shape[3])
            scores.scatter_add_(3, picks * valid, STICKY_BONUS * scores.abs().amax(3, keepdim=True) * valid)

    def granted(self, extra: Tensor, scores: Tensor, visible: Tensor) -> Tensor:
        """The best `ref_keep` of each reference span's blocks, leaving aside the protected ones."""
        settings, seqlen_k, size = self.request.settings, self.request.k.shape[2], self.request.settings.block_size[1]
        if not settings.references:
            return extra
        share = settings.ref_keep or settings.keep or 1
        free = visible & ~touched(settings.protect, seqlen_k, size, scores.device)[:, :, None]
        kept = torch.zeros_like(scores, dtype=torch.bool)
        for start, end in settings.references:
            span = slice(start // size, cdiv(end, size))
            budget = share_of(free[..., span].sum(3, keepdim=True), share, round_up=True)
            width = share_of(span.stop - span.start, share, round_up=True)
            kept[..., span] |= best(scores[..., span], free[..., span], budget, width)
        return extra | kept

    def note(self, scores: Tensor, kept: Tensor, first: int) -> None:
        if self.history is None:
            return
        settings, rows = self.request.settings, slice(first, first + scores.shape[2])
        weakest = scores.masked_fill(~kept, torch.inf).topk(min(STICKY_PICKS, scores.shape[3]), largest=False).indices
        self.history[:, :, rows, : weakest.shape[3]] = weakest.where(kept.gather(3, weakest), -1)
        self.history[:, :, : cdiv(settings.sticky_from or 0, settings.block_size[0])].fill_(-1)
