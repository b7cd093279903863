"""A call inside a generation: it takes an earlier call's plan, measures the result, and plans again where that failed.

The host reads one small tensor at the end of the call. Only a generation does that, since no CUDA graph can hold one.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from ..methods import method_of
from ..spec.lengths import GPU_TOKENS
from ..spec.reasons import DenseFallback, NoGain
from ..spec.request import Heads, Plan, Request, Tensors
from .carried import Slot
from .chunks import key_heads_at_once

Attend = Callable[[Request, Tensor, Tensor], Tensors]

SLACK = 1.3  # a reused plan may exceed its step's aim by this factor, about two standard errors of the check
# Against SDPA, a call's planning costs as much as attending to so many more keys, and a new plan so many more again.
CALL_KEYS, PLAN_KEYS = 2500, 8192
RESTING_COST = 1 / 16  # of a step's dense attention: what a layer that gains nothing may spend on plans, at first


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
    if (slot := slot._replace(kind=kind)).is_resting:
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


def to_carry(request: Request, plan: Plan) -> Tensors:
    """Returns what `attend` needs of a chunk's plan."""
    is_new = request.carried is None or method_of(request.settings).carries_by_branch
    found = {
        **(plan.carried._asdict() if is_new and plan.carried else {}),
        "errors": plan.errors,
        "shares": plan.shares,
    }
    return {name: x for name, x in found.items() if x is not None}


def _attend_branch(request: Request, out: Tensor, lse: Tensor, slot: Slot, run: Attend) -> Tensors:
    method, strictness = method_of(request.settings), request.hints.strictness
    request = dataclasses.replace(request, carried=slot.read(method, strictness))
    found = run(request, out, lse)
    if state := {name: found[name] for name in method.carried_type._fields if name in found}:
        slot.write(method, strictness, method.carried_type(**state))
    if "shares" in found:
        keys = max(request.k.shape[2], GPU_TOKENS)
        cost = float(found["shares"].mean()) + CALL_KEYS / keys
        rest = max(slot.store.refresh_steps, round(PLAN_KEYS / keys / RESTING_COST))
        slot.note_gain(cost < 1 / request.hints.dense_speed, rest)
    elif "errors" in found:
        limit = (request.settings.target_error or 1) * SLACK * strictness
        errors, group = found["errors"].flatten(0, 1).tolist(), request.q.shape[1] // request.k.shape[1]
        if stale := sorted({head // group for head, own in enumerate(errors) if not all(x <= limit for x in own)}):
            _plan_again(request, out, lse, stale, found, run)
    return found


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
