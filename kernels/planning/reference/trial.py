"""Tries each order on a few runs of tokens, and gives every head the one whose blocks are tightest."""

import torch
from torch import Tensor

from ...primitives.reference import scatter, spread_out, zero_if_not_finite
from ...spec.pattern import NARROW, to_slots
from ...spec.planning import HANDICAP, HANDICAP_WITH_GRID, TRIAL_RUN, TRIAL_RUNS, TRIAL_SAMPLES


def choose_order(
    q: Tensor, k: Tensor, valid: Tensor | None, content: Tensor, given: Tensor | None, cubes: Tensor | None
) -> Tensor:
    given = torch.arange(k.shape[2], dtype=torch.int32, device=k.device) if given is None else given
    stacked = torch.stack([order.expand_as(content) for order in (content, given, cubes) if order is not None])
    looseness = torch.stack([_looseness(q[:, :: q.shape[1] // k.shape[1]], k, valid, order) for order in stacked])
    looseness[1:] *= HANDICAP if cubes is None else HANDICAP_WITH_GRID
    return stacked.take_along_dim(looseness.argmin(0)[None, :, :, None], 0)[0]


def _looseness(q: Tensor, k: Tensor, valid: Tensor | None, order: Tensor) -> Tensor:
    """How much the logits vary among the keys of a narrow block, plus among the queries of a run."""
    length, device = k.shape[2], k.device
    slots = spread_out(TRIAL_RUNS, length // TRIAL_RUN, device)[:, None] * TRIAL_RUN
    tokens = order[:, :, (slots + torch.arange(TRIAL_RUN, device=device)).flatten()]
    others = scatter(torch.arange(TRIAL_RUNS * TRIAL_SAMPLES, device=device)) * length // 65536

    def rows(x: Tensor, index: Tensor) -> Tensor:
        x = to_slots(x, index).float()
        if valid is not None:
            x = x.where(to_slots(valid.expand(k.shape[:3]), index)[..., None], 0)
        return x.unflatten(2, (TRIAL_RUNS, -1))

    of_keys = zero_if_not_finite(rows(k, tokens) @ rows(q, others[None, None]).mT).unflatten(3, (-1, NARROW))
    of_queries = zero_if_not_finite(rows(q, tokens) @ rows(k, others[None, None]).mT)
    of_queries -= of_queries.mean(4, keepdim=True)  # softmax ignores what a row's logits share
    return of_keys.var(4, correction=0).mean((2, 3, 4)) + of_queries.var(3, correction=0).mean((2, 3))
