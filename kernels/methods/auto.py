"""The default method: order by content, rank blocks, keep each head's best, and summarise the rest.

Summary keys follow Sol-Attn and PISA, and ordering by content follows Sparse VideoGen 2 and SparsePR.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import plain
from ..backends.base import Planner
from ..backends.plain.pool import summarise
from ..spec.checks import SelfTestError, assert_near
from ..spec.masks import Mask
from ..spec.pattern import SUMMARY, cdiv, padded, per_block, to_slots, token_flags
from ..spec.planning import ORDINARY, PADDING, PROBES, PROTECTED, Pins, shard_size
from ..spec.request import Plan, Request
from ..spec.settings import Settings
from .base import Method, refuse_together

DEFAULT_TARGET_ERROR = 0.05


class Orders(NamedTuple):
    queries: Tensor
    keys: Tensor


class Auto(Method):
    name = "auto"
    defaults: ClassVar[dict[str, Any]] = {"block_size": (128, 128)}
    own_options = ("target_error",)
    carried_type = Orders

    def settings(self, given: Mapping[str, Any]) -> Settings:
        refuse_together(given, "keep", "target_error")
        return super().settings(given if "keep" in given else {"target_error": DEFAULT_TARGET_ERROR, **given})

    def label(self, settings: Settings) -> str:
        return f"keep {settings.keep}" if settings.keep else f"target_error {settings.target_error}"

    def saved_shape(self, q: Tensor, k: Tensor, settings: Settings, prior: Tensor | None) -> tuple[int, ...]:
        """The query order, then the key order."""
        return (*k.shape[:2], q.shape[2] + k.shape[2])

    def workspace(self, request: Request) -> int:
        q, k, v = request.q, request.k, request.v
        group, width = q.shape[1] // k.shape[1], padded(max(q.shape[3], v.shape[3]))
        queries, keys = group * q[0, 0].nbytes, k[0, 0].nbytes + v[0, 0].nbytes
        columns = cdiv(k.shape[2], request.settings.block_size[1])
        probed = 0 if request.settings.keep else group * PROBES * width * (2 + 4 / shard_size(columns)) * columns
        ordered = keys + 4 * (group + 1) * width**2 if _is_ordered(request) else 0
        return int(ordered + probed + (queries + keys) // 8)

    def plan(self, request: Request, planner: Planner) -> Plan:
        q, k, v, mask, settings = request.q, request.k, request.v, request.mask, request.settings
        if _is_exact(request):
            return Plan(request.whole())
        real = mask.real_keys(k.shape[1])

        orders = q_order = k_order = None
        if _is_ordered(request):
            q_order, k_order = orders = request.carried or _orders(request, real, planner)
            mask = mask.reordered(k_order, q.shape[1], has_gaps=False)

        states = request.states(mask)
        keys = planner.pool_keys(q, k, v, k_order, real, request.scale, settings.block_size[1])
        pins = _pins(request, keys.pinned, q_order, k_order)
        query_means = planner.pool_queries(q, q_order, q.shape[1] // k.shape[1])
        ranking = planner.rank_blocks(query_means, keys, states, pins, request.scale, settings.block_size)
        problem = dataclasses.replace(
            request.problem(ranking.ranks), k=keys.k, v=keys.v, mask=mask, q_order=q_order, summaries=keys.summaries
        )
        if settings.target_error is None:
            shares = torch.full((1, 1), settings.keep or 1, dtype=torch.float32, device=q.device)
        else:
            shares, _ = planner.choose_share(problem, ranking, settings.target_error * request.hints.strictness)
        problem.blocks = planner.keep_best(ranking, states, shares)
        return Plan(problem, k_order, orders, orders and torch.cat(orders, 2))

    def plan_dense(self, request: Request) -> Plan:
        given = torch.cat(
            [torch.arange(x.shape[2], dtype=torch.int32, device=x.device) for x in (request.q, request.k)]
        )
        return Plan(request.whole(), saved=given.repeat(*request.k.shape[:2], 1))

    def rebuild(self, request: Request, blocks: Tensor, saved: Tensor) -> Plan:
        if _is_exact(request):
            return Plan(request.problem(blocks))
        q_order, k_order = saved.tensor_split([request.q.shape[2]], 2)
        if _is_ordered(request):
            plan = Plan(request.reordered(blocks, q_order, k_order, has_gaps=False), k_order)
        else:
            plan = Plan(request.problem(blocks))
        plan.problem.summaries = summarise(plan.problem.k, plan.problem.v)
        return plan

    def self_test(self, planner: Planner, like: Request) -> None:
        """Shuffled clusters, which only a working order and ranking can attend to sparsely and well."""
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            cluster = torch.randperm(2048, generator=generator) % 8

            def clustered(dim: int) -> Tensor:
                centres = F.normalize(torch.randn(8, dim, generator=generator), dim=1)
                noise = 0.1 * dim**-0.5 * torch.randn(2048, dim, generator=generator)
                return (centres[cluster] + noise).to(like.q.dtype)[None, None]

            k, v = clustered(like.k.shape[3]), clustered(like.v.shape[3])
            keys, values = k.to(like.q.device), v.to(like.q.device)
            request = Request(keys, keys, values, 8.0, Mask(), self.settings({"block_size": like.settings.block_size}))
            problem = self.plan(request, planner).problem.to(k.device)
            if (problem.blocks == SUMMARY).float().mean() < 0.25:
                raise SelfTestError("planning found no sparsity in clustered tokens")
            plain.BACKEND.forward(problem, out := torch.empty_like(v), torch.empty(v.shape[:3], dtype=torch.float32))
            assert_near([out], [F.scaled_dot_product_attention(k.float(), k.float(), v.float(), scale=8.0)], 0.1)


def _is_exact(request: Request) -> bool:
    return request.settings.keep == 1 or request.k.shape[2] <= request.settings.block_size[1]


def _is_ordered(request: Request) -> bool:
    return not _is_exact(request) and request.mask.allows_reordering(request.k.shape[1])


def _orders(request: Request, real: Tensor | None, planner: Planner) -> Orders:
    """Self-attention shares one order, which keeps each token's own key on the diagonal."""
    q, k = request.q, request.k
    key_classes = _classes(request, k.shape[2], real)
    if q.shape[2] == k.shape[2]:
        order = planner.content_order(q, k, real, key_classes, "qk")
        return Orders(order, order)
    q_order = planner.content_order(q, k, real, _classes(request, q.shape[2], None), "q")
    return Orders(q_order, planner.content_order(q, k, real, key_classes, "k"))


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
