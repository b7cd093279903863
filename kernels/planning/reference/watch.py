"""Rates every row after the forward pass, so that the few which sampling would miss can be made exact."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.modifiers import capped
from ...spec.pattern import SUMMARY, for_heads, per_block, to_slots
from ...spec.planning import LEAST_RISK, MISSED_WEIGHT, RISK_PRIORITY, SHARE_RISK, SPAN, Priorities, Reads
from ...spec.problem import Problem
from ...spec.summaries import Clusters
from .priorities import as_priority, counted, rate_rows


def watch(problem: Problem, clusters: Clusters, outliers: Tensor, reads: Reads, lse: Tensor) -> Priorities:
    """A row's risk is the most weight that it missed on one outlying key, plus what its summaries may be off by."""
    assert problem.shares is not None
    q, (block_q, block_k), heads = problem.ordered_queries(), problem.block_size, problem.q.shape[1]
    keys, slots = for_heads(to_slots(problem.k, outliers), heads), for_heads(outliers, heads)[:, :, None].long()
    states = problem.blocks.take_along_dim(slots.clamp(min=0) // block_k, 3)
    dropped = per_block((states == SUMMARY) & (slots >= 0), SPAN // block_q, 2, torch.any)
    logits = capped(q.float() @ keys.float().mT, problem.product_cap)
    if (bias := problem.mask.key_bias()) is not None:
        logits += bias[:, :, None].take_along_dim(slots.clamp(min=0), 3) / problem.scale
    logits = F.pad(logits, (0, 0, 0, -q.shape[2] % SPAN)).unflatten(2, (-1, SPAN))
    largest = logits.where(dropped[:, :, :, None], -torch.inf).amax(4).flatten(2)[..., : q.shape[2]] * problem.scale
    missed = (largest - (lse if problem.q_order is None else to_slots(lse, problem.q_order))).exp()

    priority, spread = rate_rows(problem, q, clusters, reads, RISK_PRIORITY)
    risk = (missed / MISSED_WEIGHT).square() + SHARE_RISK * problem.shares * problem.scale * spread.sqrt()
    return counted(priority.maximum(as_priority(RISK_PRIORITY + risk.log2()).where(risk >= LEAST_RISK, 0)))
