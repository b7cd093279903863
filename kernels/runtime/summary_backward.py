"""The backward pass of a problem with summaries, in three parts: the kept blocks, the summaries and the exact rows.

It is the gradient of what the forward pass computed, with the clusters held fixed. Every row is in order.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.pattern import (
    FULL,
    NARROW,
    PARTIAL,
    SKIP,
    SUMMARY,
    WIDE_BLOCKS,
    per_block,
    to_slots,
)
from ..spec.planning import Summarised
from ..spec.problem import Problem
from . import dispatch

COVER = 64  # the narrowest key block that the backward kernels take


def backward(problem: Problem, summarised: Summarised, k_order: Tensor | None, rows: list[Tensor]) -> list[Tensor]:
    """`rows` are the output, its gradient, the log-sum-exp and its gradient."""
    (out, d_out, lse, d_lse), exact = rows, problem.exact_rows
    fitted = summarised.sloped.keys if summarised.sloped else None
    fitted = None if fitted is None or k_order is None else to_slots(fitted.expand_as(k_order), k_order)
    if exact is not None:  # the other two parts take these for rows with no key
        lse = F.pad(lse, (0, 1)).scatter_(2, exact.long() % (lse.shape[2] + 1), -torch.inf)[..., :-1]
    gradients = dispatch.backward(_kept(problem), out, d_out, lse, d_lse)
    dispatch.add_summary_gradients(problem, summarised.clusters, fitted, [out, d_out, lse, d_lse], gradients)
    if exact is not None:
        _add_exact_rows(problem, exact, rows, gradients)
    return gradients


def _kept(problem: Problem) -> Problem:
    """Returns the kept blocks alone, with narrow ones covered by wider ones."""
    blocks = problem.blocks.where(problem.blocks != SUMMARY, SKIP)
    kept = dataclasses.replace(problem, blocks=blocks, summaries=None, exact_rows=None, shares=None)
    if problem.is_narrow:
        parts = F.pad(blocks, (0, -blocks.shape[3] % (COVER // NARROW))).unflatten(3, (-1, COVER // NARROW))
        kept.blocks = parts.amax(4).clamp_(max=PARTIAL) + (parts.amin(4) == FULL)
        kept.block_size, kept.narrow_blocks = (problem.block_size[0], COVER), problem.blocks
    return kept


def _add_exact_rows(problem: Problem, slots: Tensor, rows: list[Tensor], gradients: list[Tensor]) -> None:
    block_size, seqlen_k, is_used = WIDE_BLOCKS, problem.k.shape[2], slots >= 0
    mask = problem.mask.for_rows(slots, seqlen_k)
    states = mask.block_states(slots.shape[2], seqlen_k, block_size, slots.device)
    blocks = (states * per_block(is_used, block_size[0], 2, torch.any)[..., None]).contiguous()
    q, out, d_out, lse, d_lse = (to_slots(x, slots) for x in (problem.q, *rows))
    dense = Problem(q, problem.k, problem.v, problem.scale, mask, blocks, block_size, softcap=problem.softcap)
    dense.deterministic = problem.deterministic
    dq, dk, dv = dispatch.backward(dense, out, d_out, lse.where(is_used, -torch.inf), d_lse)
    index = slots.clamp(min=0).long()[..., None].expand_as(dq)  # an unused entry adds zeros
    gradients[0].scatter_add_(2, index, dq.to(gradients[0].dtype))
    gradients[1] += dk
    gradients[2] += dv
