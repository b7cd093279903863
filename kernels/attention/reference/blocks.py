"""Block-sparse attention in PyTorch. It gathers each query block's kept keys, so dropped blocks cost nothing."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...primitives.reference import exp_, weighted_values
from ...private import cpu_flash_attention
from ...spec.modifiers import cap_derivative, capped
from ...spec.pattern import FULL, NARROW, PARTIAL, SUMMARY, cdiv, to_tokens
from ...spec.precision import Values
from ...spec.problem import Problem
from ...spec.summaries import cluster_count, clusters_of, summary_stride
from .quantize import round_keys, round_queries, round_values, weighted_in_8_bits

LOGITS_AT_ONCE = 2**19  # about a core's cache
FUSED_LOGITS_AT_ONCE = 2**22  # these are never stored, so only the gathered keys count


class _Rows(NamedTuple):
    """Some rows of the pattern, with everything that they attend to."""

    rows: Tensor  # into the table of query blocks
    entries: Tensor  # (rows, width), into the tables of key and value blocks
    q: Tensor
    k: Tensor
    v: Tensor
    logits: Tensor  # or only what to add to them: see `_row_groups`
    kept: int  # keys ahead of the summary keys
    value_means: Tensor | None  # (rows, 1, dim), taken off values in 8 bits

    def keys(self, part: slice) -> "_Rows":
        return self._replace(k=self.k[:, part], v=self.v[:, part], logits=self.logits[..., part])


def _as_blocks(x: Tensor, size: int, fill: float = 0) -> Tensor:
    """(batch, heads, tokens, dim) to (batch, heads, blocks, size, dim), in at least fp32."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.pad(x, (0, 0, 0, -x.shape[2] % size), value=fill).unflatten(2, (-1, size))


def _table(exact: Tensor, summary: Tensor | None, size: int) -> Tensor:
    """Each head's blocks, then its summaries in blocks, then one block of zeros to fill short rows."""
    parts = [_as_blocks(x, size) for x in (exact, summary) if x is not None]
    return torch.cat([*parts, torch.zeros_like(parts[0][:, :, :1])], 2)


def _summaries_of(problem: Problem, rows: Tensor, count: int) -> Tensor:
    """(rows, count): the first summaries of some rows of the pattern, counted within their key heads."""
    (row_count, columns), queries = problem.blocks.shape[2:], problem.query_slots
    cluster = clusters_of(rows % row_count * problem.block_size[0], queries)
    first = (rows // row_count % problem.group * cluster_count(queries) + cluster) * summary_stride(columns)
    return first[:, None] + torch.arange(count, device=rows.device)


def _row_groups(problem: Problem, q: Tensor, fused: bool = False) -> Iterator[_Rows]:
    """With `fused`, the products are left to the caller, and `logits` has one row: what to add to them."""
    block_q, block_k = problem.block_size
    _, heads, row_count, columns = problem.blocks.shape
    k, (summary_k, summary_v) = problem.k, (problem.summaries or (None, None))[:2]
    q = _as_blocks(q, block_q).flatten(0, 2)
    keys, values = _table(k, summary_k, block_k), _table(problem.v, summary_v, block_k)
    rounded_q, centre, value_means = q, None, None
    if problem.precision.quantizes:
        keys, centre = round_keys(problem, keys)
        rounded_q = round_queries(problem, q)
    if problem.precision.values:
        values, value_means = round_values(problem, values, problem.precision.values)
    per_head = keys.shape[2]
    keys, values = keys.flatten(0, 2), values.flatten(0, 2)

    blocks = problem.blocks.view(-1, columns)
    counts = torch.cat([((part == PARTIAL) | (part == FULL)).sum(1) for part in blocks.split(256)])
    counts, by_count = counts.sort(descending=True, stable=True)
    widths, offsets, done = counts.tolist(), torch.arange(block_k, device=q.device), 0
    summary_blocks = cdiv(columns, block_k) if problem.summaries else 0
    at_once = FUSED_LOGITS_AT_ONCE if fused else LOGITS_AT_ONCE
    while done < len(widths):
        width = max(widths[done], 1)
        rows = by_count[done : done + max(1, at_once // ((width + summary_blocks) * block_q * block_k))]
        done += len(rows)
        states = blocks[rows]
        kinds, picks = (states.where(states != SUMMARY, 0) - 1).sort(dim=1, stable=True)  # partial, whole, the rest
        kinds, picks = kinds[:, :width] + 1, picks[:, :width]
        entries = F.pad(picks.where(kinds > 0, per_head - 1), (0, summary_blocks))
        head = rows // row_count
        if summary_blocks:
            summaries = _summaries_of(problem, rows, summary_blocks * block_k)
            entries[:, width:] = columns + summaries[:, ::block_k] // block_k
        entries += (head // problem.group * per_head)[:, None]
        k, v = (x.index_select(0, entries.flatten()).view(len(rows), -1, x.shape[2]) for x in (keys, values))
        logits = q.new_zeros(len(rows), 1, k.shape[1]) if fused else rounded_q[rows] * problem.scale @ k.mT
        logits = capped(logits, problem.softcap)
        if centre is not None:
            logits += q[rows] * problem.scale @ centre[head // problem.group, :, None]

        if partial := int((kinds == PARTIAL).sum(1).max()):
            tokens = (picks[:, :partial, None] * block_k + offsets).flatten(1)[:, None]
            slots = ((rows % row_count * block_q)[:, None] + torch.arange(logits.shape[1], device=q.device))[..., None]
            front, at = logits[..., : partial * block_k], head[:, None, None]
            masked = problem.mask.restrict(front, at // heads, at % heads, slots, tokens)
            if problem.narrow_blocks is not None:
                narrow = problem.narrow_blocks.flatten(0, 2)[rows]
                stood_for = narrow.gather(1, (tokens[:, 0] // NARROW).clamp(max=narrow.shape[1] - 1)) == SUMMARY
                masked = masked.masked_fill(stood_for[:, None], -torch.inf)
            front.copy_(masked.where(tokens < problem.k.shape[2], -torch.inf))
        if (shortest := widths[done - 1]) < width:
            unused = (kinds[:, shortest:] == 0).repeat_interleave(block_k, 1)[:, None]
            logits[..., shortest * block_k : width * block_k].masked_fill_(unused, -torch.inf)
        if problem.summaries:
            stands_in = F.pad(states == SUMMARY, (0, -columns % block_k))
            biases = problem.summaries.log_weights.flatten(0, 1)[head[:, None] // problem.group, summaries]
            logits[..., width * block_k :] += (biases.to(logits.dtype) * math.log(2)).where(stands_in, -torch.inf)[
                :, None
            ]
        means = None if value_means is None else value_means[head // problem.group, None]
        yield _Rows(rows, entries, q[rows], k, v, logits, width * block_k, means)


def _softmax(part: _Rows, values: Values | None) -> tuple[Tensor, Tensor]:
    if values and part.value_means is not None:
        return weighted_in_8_bits(part.logits, part.v, part.value_means, values)
    return weighted_values(part.logits, part.v)


def _fused_softmax(part: _Rows, scale: float) -> tuple[Tensor, Tensor]:
    """The same through PyTorch's own CPU kernel, which keeps the logits in the cache."""
    # It reads each row as contiguous, and does not check.
    q, k, v, bias = (x[:, None] for x in (part.q.contiguous(), part.k, part.v, part.logits.contiguous()))
    out, lse = cpu_flash_attention(q, k, v, bias, scale)
    has_keys = (part.logits > -torch.inf).any(2, keepdim=True)
    return out[:, 0].where(has_keys, 0), lse.mT.where(has_keys, -torch.inf)


def _with_summaries(problem: Problem, part: _Rows, softmax: Callable[[_Rows], tuple[Tensor, Tensor]]) -> list[Tensor]:
    """The output, the log-sum-exp and the summaries' share. The slope adds to the summaries' mean value alone."""
    (kept, kept_lse), (rest, rest_lse) = (softmax(part.keys(x)) for x in (slice(part.kept), slice(part.kept, None)))
    if problem.slope is not None:
        key_heads = part.rows // (problem.blocks.shape[2] * problem.group)
        rest = rest.baddbmm_(part.q, problem.slope.flatten(0, 1)[key_heads].to(rest.dtype))
    share = (rest_lse - kept_lse).sigmoid().nan_to_num(0)
    return [kept.lerp(rest, share).where(share > 0, kept), kept_lse.logaddexp(rest_lse), share]


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    """Fills `out`, and `lse` with each row's log-sum-exp. A row with no key gives zeros and -inf."""
    if problem.active is not None and not problem.active.any():
        return
    q = problem.ordered_queries()
    targets = [out, lse[..., None], *([] if problem.shares is None else [problem.shares[..., None]])]
    results = [x.new_empty(problem.blocks.shape[:3].numel(), problem.block_size[0], x.shape[3]) for x in targets]
    mask, is_plain = problem.mask, q.is_cpu and not problem.precision.quantizes and q.shape[3] == out.shape[3]
    fused = is_plain and not mask.depends_on_query and mask.floor is None and problem.softcap is None
    unfused = functools.partial(_softmax, values=problem.precision.values)
    softmax = functools.partial(_fused_softmax, scale=problem.scale) if fused else unfused
    for part in _row_groups(problem, q, fused):
        for result, rows in zip(
            results, _with_summaries(problem, part, softmax) if problem.summaries else softmax(part)
        ):
            result[part.rows] = rows.to(result.dtype)
    for target, rows, order in zip(targets, results, (problem.q_order, problem.q_order, None)):
        rows = rows.view(*q.shape[:2], -1, rows.shape[2])[:, :, : q.shape[2]]
        rows = rows if order is None else to_tokens(rows, order, out.shape[2])
        target.copy_(rows if problem.active is None else rows.where(problem.active[..., None, None], target))


def backward(problem: Problem, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor) -> list[Tensor]:
    """Gradients of q, k and v through the kept blocks. Every row is in order."""
    block_q, block_k = problem.block_size
    d_rows = _as_blocks(d_out, block_q).flatten(0, 2)
    deltas = (d_rows * _as_blocks(out, block_q).flatten(0, 2)).sum(2, keepdim=True)
    deltas -= _as_blocks(d_lse[..., None], block_q).flatten(0, 2)
    lses = _as_blocks(lse.where(lse != -torch.inf, torch.inf)[..., None], block_q, torch.inf).flatten(0, 2)

    dq = torch.zeros_like(_as_blocks(problem.q, block_q), memory_format=torch.contiguous_format)
    dk, dv = (_table(x, None, block_k).contiguous().zero_() for x in (problem.k, problem.v))
    for part in _row_groups(problem, problem.q):
        p = exp_(part.logits.sub_(lses[part.rows]))
        ds = (d_rows[part.rows] @ part.v.mT).sub_(deltas[part.rows]).mul_(p).mul_(problem.scale)
        if problem.softcap is not None:
            ds *= cap_derivative(capped(part.q @ part.k.mT * problem.scale, problem.softcap), problem.softcap)
        dq.flatten(0, 2)[part.rows] = ds @ part.k
        for table, update in ((dk, ds.mT @ part.q), (dv, p.mT @ d_rows[part.rows])):
            table.flatten(0, 2).index_add_(0, part.entries.flatten(), update.view(-1, block_k, update.shape[2]))
    return [d.flatten(2, 3)[:, :, : x.shape[2]] for d, x in zip((dq, dk, dv), (problem.q, problem.k, problem.v))]


def mark_index(index: Tensor, counts: Tensor | None, states: Tensor) -> Tensor:
    """The pattern of a caller's lists. An entry out of range is ignored, and a repeated one counts once."""
    columns = states.shape[3]
    valid = (index >= 0) & (index < columns)
    if counts is not None:
        valid = valid & (torch.arange(index.shape[3], device=index.device) < counts[..., None])
    listed = states.new_zeros(*index.shape[:3], columns + 1).scatter_(3, index.long().where(valid, columns), 1)
    return (listed[..., :columns] * states).contiguous()
