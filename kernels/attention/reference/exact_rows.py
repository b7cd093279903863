"""Dense attention for a few rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...primitives.reference import weighted_values
from ...spec.problem import Problem


def row_logits(problem: Problem, b: int, h: int, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For some query slots of one head: their tokens, their queries, and their masked logits with every key."""
    key_head, order = h // problem.group, problem.q_order
    tokens = slots if order is None else order.expand(*problem.k.shape[:2], -1)[b, key_head, slots]
    dtype = torch.promote_types(problem.q.dtype, torch.float32)
    queries, columns = problem.q[b, h, tokens].to(dtype), torch.arange(problem.k.shape[2], device=slots.device)
    logits = F.linear(queries * problem.scale, problem.k[b, key_head].to(dtype))
    logits = problem.mask.restrict(logits, slots.new_full((), b), slots.new_full((), h), slots[:, None], columns)
    return tokens, queries, logits.to(dtype)


def attend_exact_rows(problem: Problem, out: Tensor, lse: Tensor) -> None:
    """A result that is not finite is left out: it may come from a hidden key, which the pattern skips."""
    if problem.exact_rows is None:
        return
    for b, heads in enumerate(problem.exact_rows):
        for h, slots in enumerate(heads):
            tokens, _, logits = row_logits(problem, b, h, slots[slots >= 0].long())
            rows, lses = weighted_values(logits, problem.v[b, h // problem.group].to(logits.dtype))
            sound = rows.isfinite().all(1) & lses[:, 0].isfinite()
            out[b, h, tokens[sound]], lse[b, h, tokens[sound]] = rows[sound].to(out.dtype), lses[sound, 0]
