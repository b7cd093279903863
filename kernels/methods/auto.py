"""The default method: order by content, rank blocks, keep each head's best, and summarise the rest.

Summary keys follow Sol-Attn and PISA, and ordering by content follows Sparse VideoGen 2 and SparsePR.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels.auto_spec import ORDINARY, PADDING, PROTECTED, Pins
from sparse_compile.kernels.methods.request import Plan, Request
from sparse_compile.kernels.pattern import per_block, to_slots, token_flags


def is_exact(request: Request) -> bool:
    return request.settings.keep == 1 or request.k.shape[2] <= request.settings.block_size[1]


def is_ordered(request: Request) -> bool:
    return not is_exact(request) and request.mask.allows_reordering(request.k.shape[1])


def plan(request: Request, steps: Any) -> Plan:
    q, k, v, mask, settings = request.q, request.k, request.v, request.mask, request.settings
    if is_exact(request):
        return Plan(request.problem(request.states(mask)))
    memory = {} if request.memory is None else request.memory
    real = mask.real_keys(k.shape[1])

    q_order = k_order = None
    if is_ordered(request):
        if "q_order" not in memory:
            memory["q_order"], memory["k_order"] = _orders(request, real, steps)
        q_order, k_order = memory["q_order"], memory["k_order"]
        mask = mask.reordered(k_order, q.shape[1], has_gaps=False)

    states = request.states(mask)
    keys = steps.pool.pool_keys(q, k, v, k_order, real, request.scale, settings.block_size[1])
    pins = _pins(request, keys.pinned, q_order, k_order)
    query_means = steps.pool.pool_queries(q, q_order, q.shape[1] // k.shape[1])
    ranking = steps.rank.rank_blocks(query_means, keys, states, pins, request.scale, settings.block_size)
    problem = dataclasses.replace(
        request.problem(ranking.ranks), k=keys.k, v=keys.v, mask=mask, q_order=q_order, summaries=keys.summaries
    )

    error = None
    if settings.keep is not None:
        shares = torch.full((1, 1), settings.keep, dtype=torch.float32, device=q.device)
    elif "shares" in memory:
        shares = memory["shares"]
    else:
        shares, error = steps.probe.choose_share(problem, ranking, settings.target_error)
        memory["shares"] = shares
    problem.blocks = steps.rank.keep_best(ranking, states, shares)
    return Plan(problem, k_order, error)


def _orders(request: Request, real: Tensor | None, steps: Any) -> tuple[Tensor, Tensor]:
    """Self-attention shares one order, which keeps each token's own key on the diagonal."""
    q, k = request.q, request.k
    key_classes = _classes(request, k.shape[2], real)
    if q.shape[2] == k.shape[2]:
        order = steps.order.content_order(q, k, real, key_classes, "qk")
        return order, order
    q_order = steps.order.content_order(q, k, real, _classes(request, q.shape[2], None), "q")
    return q_order, steps.order.content_order(q, k, real, key_classes, "k")


def _classes(request: Request, tokens: int, real: Tensor | None) -> Tensor | None:
    """Protected tokens gather at the front and padding at the back, so that each fills few blocks."""
    if not request.settings.protect and real is None:
        return None
    classes = torch.where(token_flags(request.settings.protect, tokens, request.q.device), PROTECTED, ORDINARY)
    return (classes if real is None else classes.where(real, PADDING)).to(torch.uint8)


def _pins(request: Request, pinned_keys: Tensor, q_order: Tensor | None, k_order: Tensor | None) -> Pins:
    settings, n_q, n_k = request.settings, request.q.shape[2], request.k.shape[2]
    # In text order a block's first rows look at the end of the block before it.
    band = 2 if q_order is None else int(n_q == n_k)
    if not settings.protect:
        return Pins(pinned_keys, None, band)

    def protected_blocks(tokens: int, order: Tensor | None, size: int) -> Tensor:
        flags = token_flags(settings.protect, tokens, request.q.device)
        if order is not None:
            flags = to_slots(flags.expand_as(order), order)
        return per_block(flags, size, 2, torch.any)

    queries = protected_blocks(n_q, q_order, settings.block_size[0]).expand(*request.k.shape[:2], -1)
    return Pins(pinned_keys | protected_blocks(n_k, k_order, settings.block_size[1]), queries, band)
