"""A call inside a generation: it takes an earlier call's plan, measures the result, and mends the heads that failed.

To plan those again in the same call, the host must wait for the measure, and the GPU then idles until the host has
caught up. So a layer whose plans have held is not waited for: the GPU computes a failed head densely by itself, and the
next step plans again.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..methods import method_of
from ..spec.lengths import GPU_TOKENS
from ..spec.pattern import FULL, SUMMARY
from ..spec.precision import NATIVE
from ..spec.reasons import DenseFallback, NoGain
from ..spec.request import Heads, Plan, Request, Tensors
from . import dispatch
from .carried import Slot
from .chunks import key_heads_at_once

Attend = Callable[[Request, Tensor, Tensor], Tensors]

HEADROOM = 0.88  # a plan that is to last aims at this share of its step's target
SLACK = 1.3  # and may exceed its aim by this factor, about two standard errors of the check
# A call's summaries and check take as long as SDPA would for so many more queries, and a new plan for so many again.
CALL_QUERIES, PLAN_QUERIES = 2500, 8192
RESTING_COST = 1 / 20  # of a step's dense attention: what a layer that gains nothing may spend on plans, at first


def attend(request: Request, out: Tensor, lse: Tensor, slot: Slot, run: Attend) -> Tensors:
    """Runs each guidance branch of the batch as if it came alone."""
    q, branches = request.q, len(slot.branches)
    size = len(q) // branches
    kind = (
        request.settings,
        size,
        q.shape[1:],
        request.v.shape[1:],
        request.mask.allows_reordering(request.k.shape[1]),
        q.device,
    )
    if slot.store.has_given_up:
        return run(request, out, lse)
    _catch_up(request, slot := slot._replace(kind=kind))
    if slot.step in slot.history.rest:
        raise DenseFallback(NoGain())
    parts = []
    for branch in range(branches):
        samples = Heads(slice(branch * size, (branch + 1) * size), slice(None), request.k.shape[1])
        part = (request.part(samples), samples.of(out), samples.of(lse)) if branches > 1 else (request, out, lse)
        parts.append(_attend_branch(*part, slot._replace(branch=branch), run))
    if branches == 1:
        return parts[0]
    names = set.intersection(*map(set, parts)) - {*method_of(request.settings).carried_type._fields}
    return {name: torch.cat([found[name] for found in parts]) for name in names}


def conclude(request: Request, plan: Plan, out: Tensor, lse: Tensor) -> Tensors:
    """Ends one chunk of a call, and returns what `attend` needs of it."""
    is_new = request.carried is None or method_of(request.settings).carries_by_branch
    found = {**(plan.carried._asdict() if is_new and plan.carried else {}), "shares": _costs(plan)}
    if plan.errors is not None and request.target is not None:
        found["stale"] = stale = ~(plan.errors.amax(2) <= request.target * SLACK)
        if request.is_trusted:
            whole = dataclasses.replace(request.whole(), precision=NATIVE, active=stale)
            dispatch.forward(whole, out, lse, dispatch.needs_kernels(request))
    return {name: x for name, x in found.items() if x is not None}


def rehearse(request: Request, run: Callable[[Request], Tensors]) -> None:
    """Runs a call and the one that would reuse its plan, so that a warm-up meets the kernels of both."""
    found = run(request)
    if request.carries and (state := _state_in(found, request)):
        run(dataclasses.replace(request, carried=state, is_trusted=True))


def _state_in(found: Tensors, request: Request) -> Any:
    kind = method_of(request.settings).carried_type
    return kind(**state) if (state := {name: found[name] for name in kind._fields if name in found}) else None


def _costs(plan: Plan) -> Tensor | None:
    """Returns a new plan's shares of the blocks as shares of SDPA's time, which is less for a head in 8 bits."""
    if plan.shares is None or plan.native is None or plan.problem.precision.values is None:
        return plan.shares
    return plan.shares.where(plan.native[..., None], plan.shares / dispatch.card_for(plan.problem.q).speed_up)


def as_computed(request: Request, plan: Plan, found: Tensors) -> Plan:
    """Returns the plan for a record, with every block of the heads that `conclude` computed densely."""
    if request.is_trusted and "stale" in found:
        blocks = plan.problem.blocks
        plan.problem.blocks = blocks.masked_fill(found["stale"][..., None, None] & (blocks == SUMMARY), FULL)
        return plan if plan.native is None else plan._replace(native=plan.native | found["stale"])
    return plan


def _catch_up(request: Request, slot: Slot) -> None:
    """Acts on what earlier steps have measured, and this one too if the host would wait anyway.

    Each plan in a row that gains nothing doubles the rest.
    """
    history, queries = slot.history, max(request.q.shape[2], GPU_TOKENS)
    for step, name, x in history.read_before(slot.step + (not history.has_held)):
        if name == "shares":
            gains = float(x.mean()) + CALL_QUERIES / queries < 1 / request.hints.dense_speed
            steps = 2 * len(history.rest) or max(slot.store.refresh_steps, round(PLAN_QUERIES / queries / RESTING_COST))
            history.rest = range(0) if gains else range(step, step + steps)
        elif x.any():
            history.has_held = False
            slot.forget(method_of(request.settings))


def _attend_branch(request: Request, out: Tensor, lse: Tensor, slot: Slot, run: Attend) -> Tensors:
    method, history = method_of(request.settings), slot.history
    carried = slot.read(method)
    is_trusted = carried is not None and history.has_held and _waiting_costs(out)
    found = run(request := dataclasses.replace(request, carried=carried, is_trusted=is_trusted), out, lse)
    if state := _state_in(found, request):
        slot.write(method, state)
    if "shares" in found:
        history.leave(slot.step, "shares", found["shares"])
    elif "stale" in found and is_trusted:
        history.leave(slot.step, "stale", found["stale"])
    elif "stale" in found:
        group = request.q.shape[1] // request.k.shape[1]
        stale = sorted(
            {head // group for head, has_failed in enumerate(found["stale"].flatten().tolist()) if has_failed}
        )
        history.has_held = not stale and slot.age(method) > 0
        if stale:
            _plan_again(request, out, lse, stale, found, run)
    return found


def _waiting_costs(x: Tensor) -> bool:
    return x.is_cuda


def _plan_again(request: Request, out: Tensor, lse: Tensor, stale: list[int], found: Tensors, run: Attend) -> None:
    """Copies those key heads, counted through the batch, into a call of their own. The others keep their results."""
    key_heads, carried = request.k.shape[1], request.carried._asdict()
    fresh, size = dataclasses.replace(request, carried=None), max(1, key_heads_at_once(request) // 2)
    for first in range(0, len(stale), size):
        index = torch.tensor(stale[first : first + size], device=out.device)[:, None]
        heads = Heads(index // key_heads, index % key_heads, key_heads)
        part, own = fresh.part(heads), {"out": heads.of(out), "lse": heads.of(lse)}
        for name, x in (run(part, own["out"], own["lse"]) | own).items():
            if (target := {**found, **carried, "out": out, "lse": lse}.get(name)) is not None and target is not x:
                heads.put(target, x)
