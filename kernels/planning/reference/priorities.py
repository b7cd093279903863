"""Rates the rows that may need to be exact, and picks the tokens with the highest priorities."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.pattern import for_heads, to_slots
from ...spec.planning import ODD_PRIORITY, ODD_RATIO, PRIORITIES, SPAN, Budget, Priorities, Reads
from ...spec.problem import Problem
from ...spec.summaries import KEY_VARIANCE, Clusters, cluster_count, clusters_of


def as_priority(x: Tensor) -> Tensor:
    """Rounded down, and under the priority of the rows that users read. What is not a number gets 0."""
    return x.nan_to_num(0).clamp(0, PRIORITIES - 2).long()


def counted(levels: Tensor) -> Priorities:
    levels = F.pad(levels, (0, -levels.shape[2] % SPAN))
    return Priorities(levels.byte(), F.one_hot(levels.unflatten(2, (-1, SPAN)), PRIORITIES).sum(3).byte())


def rate_rows(problem: Problem, q: Tensor, clusters: Clusters, reads: Reads, highest: int) -> tuple[Tensor, Tensor]:
    """For `q` in order: each row's priority, and its squared distance from its cluster's centre as keys see it."""
    (heads, queries), slots = q.shape[1:3], torch.arange(q.shape[2], device=q.device)
    weights = for_heads(clusters.moments, heads)[:, :, KEY_VARIANCE, :, None]
    spread = ((q.float() - clusters.centres[:, :, clusters_of(slots, queries)].float()).square() @ weights)[..., 0]
    logs = (clusters.deviations[:, :, : cluster_count(queries)].float().square() @ weights).log2()
    typical = (logs.nan_to_num(0, 0, 0).sum(2) / logs.isfinite().sum(2).clamp(min=1)).exp2()
    octaves = (spread / (typical * ODD_RATIO)).log2()
    priority = as_priority((ODD_PRIORITY + 2 * octaves).clamp(max=highest).where(octaves >= 0, 0))

    places = (slots + 1 if reads.places is None else for_heads(reads.places, heads)).expand(q.shape[:3])
    is_valid = F.pad(places, (1, 0)).diff() > 0
    is_read = is_valid & ((places <= reads.first) | (places > places[..., -1:] - reads.last))
    is_read = is_read if problem.q_order is None else to_slots(is_read, problem.q_order)
    return priority.masked_fill(is_read, PRIORITIES - 1), spread


def tally(priorities: Priorities, budget: Budget) -> tuple[Tensor, Tensor]:
    """For each priority: the tokens that have at least it, and how many may be picked down to it."""
    level = torch.arange(PRIORITIES, device=priorities.counts.device)
    allowed = (budget.fixed + budget.base * 2 ** ((level - ODD_PRIORITY).clamp(min=0) // 2)).clamp(max=budget.capacity)
    return priorities.counts.sum(2).flip(2).cumsum(2).flip(2), allowed.where(level > 0, 0)


def pick(priorities: Priorities, budget: Budget, share: float = 1.0) -> tuple[Tensor, Tensor]:
    at_least, allowed = tally(priorities, budget)
    count = at_least.minimum(allowed).amax(2, keepdim=True)
    cut = (at_least >= count).sum(2, keepdim=True) - 1
    classes = F.pad((cut - priorities.levels).sign(), (0, budget.capacity), value=1)  # above the cut, at it, under it
    slots = classes.argsort(dim=2, stable=True)[..., : budget.capacity]
    picked = slots.where(torch.arange(budget.capacity, device=slots.device) < count, -1).int()
    return picked, share - count / priorities.levels.shape[2]
