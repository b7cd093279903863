"""Replaces the exact rows of a result, and measures the result on the probes."""

import itertools

import torch
from torch import Tensor

from ...spec.planning import CHECKING, OWN_ROUNDING, Aim, Summarised
from ...spec.problem import Problem
from .errors import counted_probes, value_spreads, variations
from .exact import attend_rows, probe_slots


def mend(problem: Problem, summarised: Summarised, aim: Aim | None, out: Tensor, lse: Tensor) -> Tensor | None:
    """An exact row that is not finite is left out: it may come from a hidden key, which the pattern skips."""
    assert problem.exact_rows is not None
    errors = []
    for b, h in itertools.product(*map(range, out.shape[:2])):
        slots = problem.exact_rows[b, h]
        rows = attend_rows(problem, b, h, slots[slots >= 0].long())
        sound = rows.out.isfinite().all(1) & rows.lse.isfinite()
        tokens = rows.tokens[sound]
        out[b, h, tokens], lse[b, h, tokens] = rows.out[sound].to(out.dtype), rows.lse[sound].to(lse.dtype)
        if aim:
            errors.append(_measured(problem, summarised, aim, b, h, out[b, h], lse[b, h]))
    return torch.stack(errors).float().view(*out.shape[:2], -1) if aim else None


def _measured(problem: Problem, summarised: Summarised, aim: Aim, b: int, h: int, out: Tensor, lse: Tensor) -> Tensor:
    rows = attend_rows(problem, b, h, probe_slots(problem, aim, b, h, CHECKING))
    counted = counted_probes(rows, aim, b, h)
    variation = variations(rows.out, value_spreads(rows, summarised, b, h // problem.group), counted)
    rounding = OWN_ROUNDING * torch.finfo(out.dtype).eps
    errors = ((out[rows.tokens] - rows.out).square() - (rounding * rows.out).square()).sum(1)
    squares = (errors.where(counted, 0).sum(1) / (variation.sum(1) + 1e-30)).clamp(min=0)
    if aim.reads_lse:
        squares += (lse[rows.tokens] - rows.lse).square().where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)
    return squares.sqrt()
