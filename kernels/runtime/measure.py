"""The density and the error of a call that has run. Only recording uses these, so they may be slow and sync."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .. import private
from ..planning.segments import find_segments
from ..primitives.reference import spread_out, weighted_values, widened
from ..spec.masks import HIDING_BIAS, Mask
from ..spec.modifiers import capped
from ..spec.pattern import FULL, PARTIAL, SKIP, SUMMARY, for_heads, per_block
from ..spec.planning import FLOOR, PROBES, Segments
from ..spec.problem import Problem
from ..spec.request import Request
from .chunks import in_chunks

RECORDING = 50021  # an offset into `scatter`, so that a record samples other rows than the method did


def count_pairs(problem: Problem) -> tuple[Tensor, Tensor]:
    """Each head's query-key pairs that were computed exactly, and that were visible: fp64 (batch, heads)."""
    blocks, (block_q, block_k), seqlen_k = problem.blocks, problem.block_size, problem.k.shape[2]
    device, mask = blocks.device, problem.mask
    valid = blocks.new_ones(problem.query_slots) if problem.q_order is None else problem.q_order[0, 0] >= 0
    rows = per_block(valid, block_q, 0, torch.sum).int()[:, None]
    if mask.depends_on_query:
        states = mask.block_states(problem.query_slots, seqlen_k, problem.block_size, device)
        pairs = (states == FULL) * rows * block_k
        for found in (states == PARTIAL).expand_as(pairs).nonzero().split(256):
            b, h, row, column = found.T[..., None, None]
            queries = row * block_q + torch.arange(block_q, device=device)[:, None]
            keys = column * block_k + torch.arange(block_k, device=device)
            seen = _visible(mask, b, h, queries, keys) & (queries < problem.query_slots) & (keys < seqlen_k)
            pairs[tuple(found.T)] = seen.sum((1, 2)).int()
    else:
        seen = mask.valid_keys(blocks.shape[1])
        seen = blocks.new_ones(1, 1, seqlen_k) if seen is None else seen
        pairs = rows * per_block(seen, block_k, 2, torch.sum).int()[:, :, None]
    kept = [(((head != SKIP) & (head != SUMMARY)) * head_pairs).sum(2)
            for head, head_pairs in zip(blocks.unbind(1), pairs.expand_as(blocks).unbind(1))]  # fmt: skip
    exact, visible = torch.stack(kept, 1).double(), pairs.sum(3).expand(blocks.shape[:3]).double()
    if (slots := problem.exact_rows) is not None:
        counts = torch.zeros_like(exact).scatter_add_(2, slots.clamp(min=0).long() // block_q, (slots >= 0).double())
        exact += (visible - exact) * counts / rows[:, 0]
    return exact.sum(2), visible.sum(2)


def _visible(mask: Mask, b: Tensor, h: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    return ~(mask.restrict(b.new_zeros((), dtype=torch.float32), b, h, queries, keys) <= HIDING_BIAS)


def by_chunk(error: Callable[[Request, Tensor], Tensor], request: Request, out: Tensor) -> Tensor:
    """Measures a few heads at a time, because it takes copies of their values."""
    return in_chunks(request, lambda part, heads: {"error": error(part, heads.of(out))})["error"]


def sampled_error(request: Request, out: Tensor) -> Tensor:
    """Returns each head's error (batch, heads) on sampled rows, which SDPA computes. The worst segment counts."""
    (rows, segments), heads, mask = sampled_rows(request), request.q.shape[1], request.mask
    if mask.floor is not None:  # SDPA must round the logits with the bias as it was given
        mask = dataclasses.replace(mask, floor=torch.zeros_like(mask.floor))
    bias = bias_of(mask, rows, request.q, request.k)
    is_masked = mask.depends_on_query or mask.values is not None  # with no mask, SDPA can take its fastest kernel
    queries, got = (x.take_along_dim(rows, 2) for x in (request.q, out))

    def attend(v: Tensor) -> Tensor:
        if request.softcap is not None:
            logits = widened(queries) @ for_heads(widened(request.k), heads).mT * request.scale
            return weighted_values(capped(logits, request.softcap) + bias, for_heads(widened(v), heads))[0]
        added = bias.to(out.dtype) if is_masked else None
        return private.sdpa(queries, request.k, v, added, scale=request.scale, enable_gqa=True)

    return worst_error(got, *_with_spreads(request.v, attend), segments)


def sampled_rows(request: Request) -> tuple[Tensor, Segments | None]:
    """Returns the rows (batch or 1, heads or 1, count, 1), and the segments that they lie in."""
    q, valid = request.q, request.valid_queries
    states = request.states(request.mask) if request.mask.may_pack else q
    segments = find_segments(request.problem(None), states, None if valid is None else ~valid, RECORDING)
    rows = segments.probes.long() if segments else spread_out(PROBES, q.shape[2], q.device, RECORDING)[None, None]
    return rows[..., None], segments


def bias_of(mask: Mask, rows: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Returns what the mask adds to the logits of those rows, in fp32."""
    b, h, keys = (torch.arange(size, device=q.device) for size in (*q.shape[:2], k.shape[2]))
    zeros = keys.new_zeros(1, 1, 1, len(keys), dtype=torch.float32)
    return mask.restrict(zeros, b.view(-1, 1, 1, 1), h.view(-1, 1, 1), rows, keys)


def worst_error(got: Tensor, want: Tensor, spreads: Tensor, segments: Segments | None) -> Tensor:
    if segments is None:
        return _error(got, want, spreads)
    each = [_error(got, want, spreads, segments.of_probes == i) for i in range(segments.members.shape[3] - 1)]
    return torch.stack(each).amax(0)


def true_error(dense: Callable[[Request], Tensor], request: Request, out: Tensor) -> Tensor:
    """Returns each head's error (batch, heads) over all its rows. It takes nothing from the method or the mask."""
    return _error(out, *_with_spreads(request.v, lambda v: dense(dataclasses.replace(request, v=v))))


def _with_spreads(v: Tensor, attend: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Returns `attend(v)`, and the variance of the values under each row's weights."""
    want, centre = attend(v).float(), v[:, :, :: max(1, v.shape[2] // PROBES)].median(2, keepdim=True).values
    unit = torch.finfo(v.dtype).max ** -0.25 if v.dtype == torch.float16 else 1  # so that the squares fit
    squares = attend((v - centre).mul_(unit).square_().nan_to_num_()).sum(3, dtype=torch.float32) / unit**2
    return want, (squares - (want - for_heads(centre, want.shape[1])).square().sum(3)).clamp(min=0)


def _error(got: Tensor, want: Tensor, spreads: Tensor, counted: Tensor | None = None) -> Tensor:
    """The L2 error of the counted rows, over how much they vary. `planning/reference/errors.py` explains the floor."""
    counted = (torch.ones_like(spreads, dtype=torch.bool) if counted is None else counted)[..., None]
    mean = want.where(counted, 0).sum(2, keepdim=True) / counted.sum(2, keepdim=True).clamp(min=1)
    error, variation = ((x - y).where(counted, 0).square().sum((2, 3)) for x, y in ((got, want), (want, mean)))
    return (error / (variation + FLOOR**2 * spreads.where(counted[..., 0], 0).sum(2)).clamp(min=1e-30)).sqrt()
