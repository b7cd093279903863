"""The default method: order the tokens, summarise the blocks, score them, keep each head's best, and mend the odd rows.

Summary keys follow Sol-Attn and PISA, and their variance term DecoupAttn.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..planning import Planner
from ..planning.segments import find_segments, shares_by_row
from ..spec import planning
from ..spec.pattern import FULL, NARROW, WIDE_BLOCKS, cdiv, padded, per_block, to_slots, token_flags
from ..spec.planning import (
    CHECKING,
    CHOOSING,
    FINE_SUB_BLOCK,
    OUTLIERS,
    SUB_BLOCK,
    Aim,
    Budget,
    Pins,
    Pooled,
    Reads,
    Sloped,
    Summarised,
)
from ..spec.problem import Problem
from ..spec.request import Plan, Request
from ..spec.settings import Settings
from ..spec.summaries import cluster_count, summary_stride
from .auto_self_test import check_auto
from .base import Method, refuse_together
from .causal import causal_bits, no_clusters
from .orders import find_orders

DEFAULT_TARGET_ERROR = 0.05
NARROW_BLOCKS = (128, NARROW)
# Beyond this, a lone call's small heads keep so few blocks that narrow ones cost more in summaries than they save.
NARROW_KEYS_OF_SMALL_HEADS = 32768
NARROW_KEYS_PER_CHANNEL = 2048  # beyond this a narrow pattern and its lists would outweigh the head's q, k and v
FINE_KEYS = 12288  # beyond this so few blocks are kept that finer scores cost more than they save
READ_ROWS = 8  # at each end: a class token and its registers, or a token that is pooled
LAST_PROMPT_ROWS = 64  # the question at the end of a prompt
MOST_EXACT_ROWS = 1 + LAST_PROMPT_ROWS + planning.MOST_ODD_ROWS


class Carried(NamedTuple):
    """The part of a plan that outlasts its call. With `keep` nothing would measure an old pattern, so it has none."""

    k_order: Tensor | None = None
    q_order: Tensor | None = None  # where it is not the keys'
    bits: Tensor | None = None  # uint8 (batch, heads, query blocks, key blocks / 8): which are dropped
    outliers: Tensor | None = None  # int32 (batch, key heads, OUTLIERS): key slots, then -1s
    native: Tensor | None = None
    exact_rows: Tensor | None = None  # only for the backward pass


class Auto(Method):
    name = "auto"
    defaults: ClassVar[dict[str, Any]] = {"block_size": NARROW_BLOCKS}
    own_options = ("target_error", "grid", "grid_start")
    takes_narrow_blocks = stands_for_dense = True
    carried_type = Carried

    def settings(self, given: Mapping[str, Any]) -> Settings:
        refuse_together(given, "keep", "target_error")
        return super().settings(given if "keep" in given else {"target_error": DEFAULT_TARGET_ERROR, **given})

    def for_inputs(self, request: Request) -> Settings:
        settings, (keys, dim) = request.settings, request.k.shape[2:]
        is_small = padded(dim) <= 64 and not request.carries and not request.mask.depends_on_query
        longest = NARROW_KEYS_OF_SMALL_HEADS if is_small else NARROW_KEYS_PER_CHANNEL * padded(dim)
        too_long = settings.block_size == NARROW_BLOCKS and keys > longest
        return dataclasses.replace(settings, block_size=WIDE_BLOCKS) if too_long else settings

    def label(self, settings: Settings) -> str:
        return f"keep {settings.keep}" if settings.keep else f"target_error {settings.target_error}"

    def saves(self, settings: Settings) -> bool:
        return bool(settings.trains)

    def pattern_shape(self, q: Tensor, k: Tensor, settings: Settings) -> tuple[int, ...]:
        """Returns the shape of the `bits`."""
        *rows, columns = super().pattern_shape(q, k, settings)
        return (*rows, cdiv(columns, 8) if settings.trains else 0)

    def saved_shape(self, q: Tensor, k: Tensor, settings: Settings, prior: Tensor | None) -> tuple[int, ...]:
        """Returns room for the query order, the key order and each query head's exact rows."""
        size: Any = q.shape[2] + k.shape[2] + q.shape[1] // torch.sym_max(k.shape[1], 1) * MOST_EXACT_ROWS
        return (*k.shape[:2], size if settings.trains else 0)

    def workspace(self, request: Request) -> int:
        """Adds the ordered keys and the summaries to the larger of what selecting and what attending need."""
        (heads, seqlen_q, dim), (key_heads, seqlen_k, value_dim) = request.q.shape[1:], request.v.shape[1:]
        (block_q, block_k), size, width = request.settings.block_size, request.q.element_size(), padded(value_dim)
        stride, of_row = summary_stride(cdiv(seqlen_k, block_k)), planning.row_shards(seqlen_k) * 4 * width
        probes = 0 if request.settings.keep else planning.PACKED_PROBES if request.mask.may_pack else planning.PROBES
        sums = cdiv(seqlen_k, min(block_k, planning.RECORD)) * (2 * width // planning.fold(block_k, width) + 8)
        selecting = probes * (sums + of_row) + (seqlen_q + seqlen_k) * 2 * padded(dim) // FINE_SUB_BLOCK
        attending = (
            2 * cdiv(seqlen_q, block_q) * stride + (probes + Reads(1, LAST_PROMPT_ROWS).capacity(seqlen_q)) * of_row
        )
        of_head = cluster_count(seqlen_q) * stride * (dim + value_dim) * size + max(selecting, attending) + 8 * seqlen_q
        ordered = seqlen_k * (dim + value_dim) * size if _is_ordered(request) else 0
        return (
            heads // key_heads * of_head
            + ordered
            + 16 * seqlen_k
            + 4 * padded(dim) * width * planning.slope_shards(seqlen_k)
        )

    def plan(self, request: Request, planner: Planner) -> Plan:
        if _is_exact(request):
            return self.plan_dense(request)
        carried = request.carried or _ordered(request, planner)
        problem, summarised = _summarised(request, carried, planner)
        states = problem.mask.droppable(request.states(problem.mask), problem.block_size[1])
        plan = Plan(problem, carried.k_order, summarised=summarised)
        if request.trains_causally and carried.bits is None:
            carried = Carried(bits=causal_bits(request, planner))
        if carried.bits is None:
            plan = _selected(request, plan._replace(carried=carried), states, planner)
            return _to_finish(request, plan, None, planner)
        problem.blocks = _with_bias(request, problem, planner.keep_same(problem, states, carried.bits))
        problem.exact_rows = carried.exact_rows
        if request.trains_causally or carried.exact_rows is not None:
            return _with_results(plan, request, carried)
        return _to_finish(request, plan._replace(carried=carried), _aim(request, problem, states, CHECKING), planner)

    def plan_dense(self, request: Request) -> Plan:
        if not request.settings.trains:
            return Plan(request.whole())
        bits = request.q.new_zeros(self.pattern_shape(request.q, request.k, request.settings), dtype=torch.uint8)
        return _with_results(Plan(request.whole()), request, Carried(bits=bits))

    def restored(self, request: Request, pattern: Tensor, saved: Tensor) -> Carried:
        (batch, heads, seqlen_q, _), seqlen_k = request.q.shape, request.k.shape[2]
        q_order, k_order, rows = saved.tensor_split([seqlen_q, seqlen_q + seqlen_k], 2)
        orders = (k_order, q_order) if _is_ordered(request) else (None, None)
        bits = pattern[..., : self.pattern_shape(request.q, request.k, request.settings)[3]].contiguous()
        rows = rows.reshape(batch, heads, -1)[..., : _reads(request).capacity(seqlen_q)]
        return Carried(orders[0], orders[1], bits, exact_rows=rows)

    def variant(self, request: Request) -> Hashable:
        return _is_fine(request)

    def self_test(self, planner: Planner, like: Request) -> None:
        check_auto(self, planner, like, _is_fine(like))


def _is_exact(request: Request) -> bool:
    return request.settings.keep == 1 or request.k.shape[2] <= WIDE_BLOCKS[1]


def _is_ordered(request: Request) -> bool:
    return not _is_exact(request) and request.mask.allows_reordering(request.k.shape[1])


def _is_fine(request: Request) -> bool:
    """Finer scores fit the call that they were made for, and not the steps after it."""
    return request.target is not None and not request.carries and request.k.shape[2] <= FINE_KEYS


def _ordered(request: Request, planner: Planner) -> Carried:
    return Carried(*find_orders(request, planner, _is_fine(request))) if _is_ordered(request) else Carried()


def _sloped(request: Request) -> Sloped | None:
    """One slope serves all rows, so they must see the same keys, uncapped. No summary stands for a protected key."""
    settings, k = request.settings, request.k
    if request.softcap or not _is_ordered(request) or settings.block_size not in (NARROW_BLOCKS, WIDE_BLOCKS):
        return None
    valid = request.mask.valid_keys(k.shape[1])
    if not settings.protect:
        return Sloped(valid)
    ordinary = ~token_flags(settings.protect, k.shape[2], k.device)
    return Sloped(ordinary if valid is None else ordinary & valid)


def _summarised(request: Request, carried: Carried, planner: Planner) -> tuple[Problem, Summarised]:
    """Returns the problem in order, with its summaries and no pattern yet."""
    q, k, k_order = request.q, request.k, carried.k_order
    problem = request.problem(None)
    problem.q_order = k_order if carried.q_order is None else carried.q_order
    clusters = no_clusters(request) if request.trains_causally else None
    summarised = planner.summarise(problem, k_order, request.mask.valid_keys(k.shape[1]), _sloped(request), clusters)
    problem.k, problem.v, problem.summaries = summarised[:3]
    if k_order is not None:
        problem.mask = request.mask.reordered(k_order, q.shape[1], has_gaps=False)
    return problem, summarised


def _selected(request: Request, plan: Plan, states: Tensor, planner: Planner) -> Plan:
    """Scores the blocks, and keeps as many as the target or `keep` asks for."""
    problem, summarised, carried = plan.problem, plan.summarised, plan.carried
    sub = FINE_SUB_BLOCK if _is_fine(request) else SUB_BLOCK
    assert summarised is not None
    # With a target, the highest priorities are left for the rows that the kernel shows to be at risk.
    highest = planning.PRIORITIES if request.target is None else planning.RISK_PRIORITY
    query_means, odd = planner.pool_queries(problem, summarised.clusters, reads := _reads(request), sub, highest)
    keys = planner.pool_keys(problem, summarised.clusters, carried.k_order, sub)
    _add_bias(problem, keys, sub)
    ranking = planner.rank_blocks(problem, query_means, keys, states, _pins(request, problem, carried), sub)
    budget = Budget.of_rows(reads, request.q.shape[2])
    if aim := _aim(request, problem, states, CHOOSING):
        choice = planner.choose(problem, summarised, ranking, odd, aim, budget)
        outliers = planner.pick(keys.priorities, Budget(0, OUTLIERS, OUTLIERS))[0]
        shares = shares_by_row(choice.shares, aim.segments)
        carried, plan = carried._replace(outliers=outliers, native=choice.native), plan._replace(shares=shares)
    else:  # the exact rows count in `keep`, so they are picked now
        problem.exact_rows, shares = planner.pick(odd, budget, request.settings.keep or 1)
    blocks, bits = planner.keep_best(problem, states, ranking, shares)
    problem.blocks = _with_bias(request, problem, blocks)
    return plan._replace(carried=carried._replace(bits=bits))


def _add_bias(problem: Problem, keys: Pooled, sub: int) -> None:
    """Raises each sub-block's score by the largest bias of its keys, in any of its query heads."""
    if (bias := problem.mask.key_bias()) is not None:
        bias = bias if bias.shape[1] == 1 else bias.unflatten(1, (-1, problem.group)).amax(2)
        largest = per_block(bias, sub, 2, torch.amax) / math.log(2)
        keys.log_masses.add_(largest)
        keys.log_stakes.add_(largest)


def _with_bias(request: Request, problem: Problem, blocks: Tensor) -> Tensor:
    """Undoes `Mask.droppable` for the kept blocks: the kernels add a bias only in PARTIAL ones."""
    return blocks.where(blocks != FULL, request.states(problem.mask)) if problem.mask.has_key_bias else blocks


def _to_finish(request: Request, plan: Plan, check: Aim | None, planner: Planner) -> Plan:
    """Adds what follows the forward kernel: finding the bad rows, making them exact, and any `check` of the result."""
    problem, summarised, carried = plan.problem, plan.summarised, plan.carried
    assert summarised is not None
    if request.target is not None:
        problem.shares = request.q.new_empty(request.q.shape[:3], dtype=torch.float32)

    def finish(out: Tensor, lse: Tensor) -> Plan:
        if request.target is not None:
            suspects = planner.watch(problem, summarised.clusters, carried.outliers, reads := _reads(request), lse)
            problem.exact_rows = planner.pick(suspects, Budget.of_rows(reads, request.q.shape[2]))[0]
        errors = planner.mend(problem, summarised, check, out, lse)
        lasting = carried._replace(bits=None) if request.target is None else carried
        return _with_results(plan._replace(carried=lasting, errors=errors), request, carried)

    return plan._replace(native=carried.native, finish=finish)


def _aim(request: Request, problem: Problem, states: Tensor, phase: int) -> Aim | None:
    if request.target is None:
        return None
    valid = request.valid_queries
    if valid is not None and problem.q_order is not None:
        valid = to_slots(valid.expand_as(problem.q_order), problem.q_order)
    segments = find_segments(problem, states, None if valid is None else ~valid, phase)
    return Aim(request.target, segments, bool(request.settings.reads_lse))


def _reads(request: Request) -> Reads:
    queries, valid = request.q.shape[2], request.valid_queries
    places = None if valid is None else valid.cumsum(2, dtype=torch.int32)
    if request.mask.depends_on_query:
        return Reads(1, min(LAST_PROMPT_ROWS, cdiv(queries, 32)), places)
    return Reads(count := min(READ_ROWS, cdiv(queries, 256)), count, places)


def _pins(request: Request, problem: Problem, carried: Carried) -> Pins:
    settings, seqlen_q, seqlen_k, q_order = request.settings, request.q.shape[2], request.k.shape[2], problem.q_order
    # In text order a block's first rows look at the end of the block before it.
    band = 2 if q_order is None else int(seqlen_q == seqlen_k)
    lag = max(0, seqlen_k - seqlen_q) // max(settings.block_size) if q_order is None and not request.mask.causal else 0
    if not settings.protect:
        return Pins(None, None, band, lag)

    def protected_blocks(tokens: int, order: Tensor | None, size: int) -> Tensor:
        flags = token_flags(settings.protect, tokens, request.q.device)
        if order is not None:
            flags = to_slots(flags.expand_as(order), order)
        return per_block(flags, size, 2, torch.any)

    queries = protected_blocks(seqlen_q, q_order, settings.block_size[0]).expand(*request.k.shape[:2], -1)
    return Pins(protected_blocks(seqlen_k, carried.k_order, settings.block_size[1]), queries, band, lag)


def _with_results(plan: Plan, request: Request, carried: Carried) -> Plan:
    """Adds what the op returns for the backward pass: see `saved_shape`."""
    if not request.settings.trains:
        return plan
    q, k, problem = request.q, request.k, plan.problem
    given = (torch.arange(x.shape[2], dtype=torch.int32, device=x.device).expand(*k.shape[:2], -1) for x in (q, k))
    orders = given if problem.q_order is None else (problem.q_order, carried.k_order)
    rows = q.new_empty(*q.shape[:2], 0, dtype=torch.int32) if problem.exact_rows is None else problem.exact_rows
    rows = F.pad(rows, (0, MOST_EXACT_ROWS - rows.shape[2]), value=-1).view(*k.shape[:2], -1)
    return plan._replace(pattern=carried.bits, saved=torch.cat([*orders, rows], 2))  # type: ignore[list-item]
