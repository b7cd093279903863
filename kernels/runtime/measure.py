"""The density and the error of a call that has run. Only recording uses these, so they may be slow and sync."""

import dataclasses

import torch
from torch import Tensor

from .. import private
from ..primitives.reference import spread_out
from ..spec.masks import HIDING_BIAS, Mask
from ..spec.pattern import PARTIAL, SKIP, SUMMARY, WHOLE, per_block
from ..spec.planning import PROBES
from ..spec.problem import Problem
from ..spec.request import Request


def count_pairs(problem: Problem) -> tuple[Tensor, Tensor]:
    """Each head's query-key pairs that were computed exactly, and that were visible: fp64 (batch, heads)."""
    blocks, (block_q, block_k), n_k = problem.blocks, problem.block_size, problem.k.shape[2]
    device, mask = blocks.device, problem.mask
    real = blocks.new_ones(problem.query_slots) if problem.q_order is None else problem.q_order[0, 0] >= 0
    rows = per_block(real, block_q, 0, torch.sum).int()[:, None]
    if mask.depends_on_query:
        states = mask.block_states(problem.query_slots, n_k, problem.block_size, device)
        pairs = (states == WHOLE) * rows * block_k
        for found in (states == PARTIAL).expand_as(pairs).nonzero().split(256):
            b, h, row, column = found.T[..., None, None]
            queries = row * block_q + torch.arange(block_q, device=device)[:, None]
            keys = column * block_k + torch.arange(block_k, device=device)
            seen = _visible(mask, b, h, queries, keys) & (queries < problem.query_slots) & (keys < n_k)
            pairs[tuple(found.T)] = seen.sum((1, 2)).int()
    else:
        seen = mask.real_keys(blocks.shape[1])
        seen = blocks.new_ones(1, 1, n_k) if seen is None else seen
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


def real_queries(request: Request) -> Tensor | None:
    """Bool (batch or 1, queries), or None where there is no padding."""
    real = request.mask.real_queries(request.q.shape[2], request.k.shape[2], request.k.shape[1])
    return None if real is None else real.any(1)


def sampled_error(request: Request, out: Tensor) -> Tensor:
    """Each head's error on sampled real rows, which are computed densely: (batch, heads)."""
    (batch, heads, n_q, _), device = request.q.shape, out.device
    if (real := real_queries(request)) is None:
        rows = spread_out(PROBES, n_q, device)[None, None, :, None]
    else:
        places = real.cumsum(1)
        rows = torch.searchsorted(places, spread_out(PROBES, places[:, -1:], device) + 1)[:, None, :, None] % n_q
    b, h = torch.arange(batch, device=device).view(-1, 1, 1, 1), torch.arange(heads, device=device).view(-1, 1, 1)
    keys = torch.arange(request.k.shape[2], device=device)
    mask = request.mask
    if mask.floor is not None:  # SDPA must round the logits with the bias as it was given
        mask = dataclasses.replace(mask, floor=torch.zeros_like(mask.floor))
    bias = mask.restrict(keys.new_zeros(1, 1, 1, len(keys), dtype=torch.float32), b, h, rows, keys)
    queries, got = (x.take_along_dim(rows, 2) for x in (request.q, out))
    is_masked = mask.depends_on_query or mask.values is not None
    added = bias.to(out.dtype) if is_masked else None  # with none, SDPA can take its fastest kernel
    want = private.sdpa(queries, request.k, request.v, added, scale=request.scale, enable_gqa=True)
    return head_error(got, want)


def head_error(got: Tensor, want: Tensor) -> Tensor:
    """Relative L2 error (batch, heads)."""
    got, want = got.float(), want.float()
    return (got - want).norm(dim=(2, 3)) / want.norm(dim=(2, 3)).clamp(min=1e-30)
