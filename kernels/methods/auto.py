"""The default method: order the tokens, rank blocks, keep each head's best, and summarise the rest.

Summary keys follow Sol-Attn and PISA.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import private
from ..attention.reference import blocks as reference
from ..planning import Planner
from ..planning.reference.pool import summarise
from ..spec.checks import SelfTestError, assert_near
from ..spec.masks import Mask
from ..spec.pattern import NARROW, SUMMARY, cdiv, padded, per_block, to_slots, token_flags
from ..spec.planning import MOST_ODD_ROWS, PROBES, Ends, Pins, fold, row_shards, shard_size, slope_shards
from ..spec.request import Hints, Plan, Request
from ..spec.settings import Settings
from .base import Method, refuse_together
from .orders import Orders, find_orders

DEFAULT_TARGET_ERROR = 0.05
FINE, COARSE = (128, NARROW), (128, 128)
FINE_KEYS_PER_CHANNEL = 2048  # beyond this a fine pattern and its lists would outweigh the head's q, k and v
# Beyond this, small heads keep so few blocks that finer ones cost more in summaries and planning than they save. The
# steps of a generation, which has a grid, aim lower and keep more.
FINE_KEYS_OF_SMALL_HEADS = 32768
READ_ROWS = 8  # at each end: a class token and its registers, or a token that is pooled
LAST_PROMPT_ROWS = 64  # the question at the end of a prompt


class Auto(Method):
    name = "auto"
    defaults: ClassVar[dict[str, Any]] = {"block_size": FINE}
    own_options = ("target_error",)
    takes_narrow_blocks = stands_for_dense = True
    carried_type = Orders

    def settings(self, given: Mapping[str, Any]) -> Settings:
        refuse_together(given, "keep", "target_error")
        settings = super().settings(given if "keep" in given else {"target_error": DEFAULT_TARGET_ERROR, **given})
        return self.for_inference(settings) if settings.block_size == FINE else settings

    def for_training(self, settings: Settings) -> Settings:
        return dataclasses.replace(super().for_training(_coarse(settings)), inference=None)

    def for_inference(self, settings: Settings) -> Settings:
        return settings if settings.inference else dataclasses.replace(settings, inference=True)

    def for_inputs(self, request: Request) -> Settings:
        keys, width = request.k.shape[2], padded(request.k.shape[3])
        is_small = width <= 64 and not request.hints.grid and not request.mask.depends_on_query
        too_long = keys > (FINE_KEYS_OF_SMALL_HEADS if is_small else FINE_KEYS_PER_CHANNEL * width)
        return _coarse(request.settings) if too_long or _is_exact(request) else request.settings

    def label(self, settings: Settings) -> str:
        return f"keep {settings.keep}" if settings.keep else f"target_error {settings.target_error}"

    def saved_shape(self, q: Tensor, k: Tensor, settings: Settings, prior: Tensor | None) -> tuple[int, ...]:
        """The query order, then the key order."""
        return (*k.shape[:2], 0 if settings.inference else q.shape[2] + k.shape[2])

    def workspace(self, request: Request) -> int:
        q, k, v, block = request.q, request.k, request.v, request.settings.block_size[1]
        group, width = q.shape[1] // k.shape[1], padded(max(q.shape[3], v.shape[3]))
        queries, keys = (size // k.shape[:2].numel() for size in (q.nbytes, k.nbytes + v.nbytes))
        of_block = (2 + 4 / shard_size(k.shape[2], block)) * width / fold(block, width) + 8
        probed = 0 if request.settings.keep else PROBES * of_block * cdiv(k.shape[2], block)
        exact = _exact_rows(request)[1] * row_shards(k.shape[2]) * 2 * width  # made once the probes' memory is free
        ordered = keys if _is_ordered(request) else 0
        matrices = 4 * width**2 * (group + 1 + slope_shards(k.shape[2]))
        return int(ordered + group * max(probed, exact) + matrices + (queries + keys) // 10)

    def plan(self, request: Request, planner: Planner) -> Plan:
        q, k, v, mask, settings = request.q, request.k, request.v, request.mask, request.settings
        if _is_exact(request):
            return Plan(request.whole())
        real = mask.real_keys(k.shape[1])
        real_queries = mask.real_queries(q.shape[2], k.shape[2], k.shape[1])
        is_ordered = _is_ordered(request)
        statistics = planner.sample_statistics(q, k, real_queries, real, covariances=is_ordered and not request.carried)

        orders = q_order = k_order = None
        if is_ordered:
            q_order, k_order = orders = request.carried or find_orders(request, statistics, real, planner)
            mask = mask.reordered(k_order, q.shape[1], has_gaps=False)

        states, (ends, capacity) = request.states(mask), _exact_rows(request)
        keys = planner.pool_keys(k, v, statistics, k_order, real, request.scale, settings.block_size[1])
        query_means, oddness = planner.pool_queries(q, statistics, q_order, real_queries, ends)
        rows = planner.pick_rows(oddness, ends, capacity)
        pins = _pins(request, keys.pinned, q_order, k_order)
        ranking = planner.rank_blocks(query_means, keys, states, pins, request.scale, settings.block_size)
        problem = dataclasses.replace(
            request.problem(ranking.ranks), k=keys.k, v=keys.v, mask=mask, q_order=q_order, summaries=keys.summaries
        )
        problem.exact_rows = rows.exact if capacity else None
        if orders and settings.block_size == FINE:  # one slope serves all rows, so they must all see the same keys
            problem.slope = planner.fit_slope(keys, states, request.scale)

        if settings.target_error is None:
            shares = (settings.keep or 1) - rows.share
        else:
            target = settings.target_error * request.hints.strictness
            shares = planner.choose_share(problem, ranking, rows.probes, target)
        problem.blocks = planner.keep_best(ranking, states, shares)
        return Plan(problem, k_order, orders, torch.cat(orders, 2) if orders and not settings.inference else None)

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
        plan.problem.summaries = summarise(plan.problem.k, plan.problem.v, plan.problem.summary_tokens)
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
            settings = self.settings({"block_size": like.settings.block_size, "inference": like.settings.inference})
            request = Request(keys, keys, values, 8.0, Mask(), settings, hints=Hints(like.hints.grid and (8, 16, 16)))
            problem = self.plan(request, planner).problem.to(k.device)
            if (problem.blocks == SUMMARY).float().mean() < 0.25:
                raise SelfTestError("planning found no sparsity in clustered tokens")
            reference.forward(problem, out := torch.empty_like(v), torch.empty(v.shape[:3], dtype=torch.float32))
            assert_near([out], [private.sdpa(k.float(), k.float(), v.float(), scale=8.0)], 0.1)


def _coarse(settings: Settings) -> Settings:
    return dataclasses.replace(settings, block_size=COARSE) if settings.block_size == FINE else settings


def _is_exact(request: Request) -> bool:
    return request.settings.keep == 1 or request.k.shape[2] <= _coarse(request.settings).block_size[1]


def _is_ordered(request: Request) -> bool:
    return not _is_exact(request) and request.mask.allows_reordering(request.k.shape[1])


def _exact_rows(request: Request) -> tuple[Ends, int]:
    """The rows that are exact because users read them, and the most that may be exact in all."""
    queries = request.q.shape[2]
    if not request.settings.inference:
        return Ends(0, 0), 0
    if request.mask.depends_on_query:
        ends = Ends(1, min(LAST_PROMPT_ROWS, cdiv(queries, 32)))
    else:
        ends = Ends(*[min(READ_ROWS, cdiv(queries, 256))] * 2)
    return ends, sum(ends) + min(MOST_ODD_ROWS, queries // 64)


def _pins(request: Request, pinned_keys: Tensor, q_order: Tensor | None, k_order: Tensor | None) -> Pins:
    settings, n_q, n_k = request.settings, request.q.shape[2], request.k.shape[2]
    # In text order a block's first rows look at the end of the block before it.
    band = 2 if q_order is None else int(n_q == n_k)
    lag = max(0, n_k - n_q) // max(settings.block_size) if q_order is None and not request.mask.causal else 0
    if not settings.protect:
        return Pins(pinned_keys, None, band, lag)

    def protected_blocks(tokens: int, order: Tensor | None, size: int) -> Tensor:
        flags = token_flags(settings.protect, tokens, request.q.device)
        if order is not None:
            flags = to_slots(flags.expand_as(order), order)
        return per_block(flags, size, 2, torch.any)

    queries = protected_blocks(n_q, q_order, settings.block_size[0]).expand(*request.k.shape[:2], -1)
    return Pins(pinned_keys | protected_blocks(n_k, k_order, settings.block_size[1]), queries, band, lag)
