"""Dense attention for a few rows of one head."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.reference.quantize import round_keys, round_queries, round_values, round_weights
from ...primitives.reference import exp_, spread_out, widened
from ...spec.modifiers import capped
from ...spec.planning import PROBES, Aim
from ...spec.problem import Problem


class Rows(NamedTuple):
    tokens: Tensor
    queries: Tensor
    weights: Tensor  # (rows, keys), which add up to 1, or to 0 in a row with no key
    out: Tensor
    lse: Tensor


def probe_slots(problem: Problem, aim: Aim, b: int, h: int, phase: int) -> Tensor:
    if aim.segments is None:
        return spread_out(PROBES, problem.query_slots, problem.q.device, phase)
    return aim.segments.probes.expand(*problem.q.shape[:2], -1)[b, h].long()


def attend_rows(problem: Problem, b: int, h: int, slots: Tensor, rounded: bool = False) -> Rows:
    """`rounded` multiplies in the problem's own precision, to see what that costs."""
    key_head, order, seqlen_k = h // problem.group, problem.q_order, problem.k.shape[2]
    tokens = slots if order is None else order.expand(*problem.k.shape[:2], -1)[b, key_head, slots].long()
    queries, k = widened(problem.q[b, h, tokens]), problem.k
    v, values = widened(problem.v[b, key_head]), problem.precision.values if rounded else None
    if rounded:
        k = round_keys(problem, _as_table(problem, k))[0].flatten(2, 3)
    logits = F.linear(
        (round_queries(problem, queries) if rounded else queries) * problem.scale, widened(k[b, key_head, :seqlen_k])
    )
    logits, columns = capped(logits, problem.softcap), torch.arange(seqlen_k, device=slots.device)
    logits = problem.mask.restrict(logits, slots.new_full((), b), slots.new_full((), h), slots[:, None], columns)
    row_max = logits.amax(1, keepdim=True).clamp(min=-1e30)
    weights = exp_((logits - row_max).to(queries.dtype))
    row_sum = weights.sum(1, keepdim=True)
    weights /= row_sum.clamp(min=1)
    if values:
        table, means = round_values(problem, _as_table(problem, problem.v), values)
        out = round_weights(weights, values) @ table[b, key_head].flatten(0, 1)[:seqlen_k]
        out += means[b * problem.k.shape[1] + key_head] * (row_sum > 0)
    return Rows(tokens, queries, weights, out if values else weights @ v, (row_max + row_sum.log())[:, 0])


def _as_table(problem: Problem, x: Tensor) -> Tensor:
    block = problem.block_size[1]
    return F.pad(widened(x), (0, 0, 0, -x.shape[2] % block)).unflatten(2, (-1, block))
