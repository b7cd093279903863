"""Gradients of one attention call, with its pattern and its token order held fixed."""

import dataclasses

import torch
from torch import Tensor

from ..methods import method_of
from ..spec.pattern import to_slots, to_tokens
from ..spec.precision import PRECISIONS
from ..spec.request import Plan, Request
from ..spec.settings import Settings
from . import dispatch, first_call, fp32, summary_backward
from .dense import is_short


def backward(
    request: Request, blocks: Tensor, saved: Tensor | None, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor
) -> list[Tensor]:
    """The gradients of q, k and v. `saved` is None where the caller listed the blocks."""
    q, k, v, settings = request.q, request.k, request.v, request.settings
    if not PRECISIONS[settings.precision].has_gradient:
        raise RuntimeError(f"precision={settings.precision!r} is for inference and has no gradient: train without it")
    if not q.numel() or not k.numel():
        return [torch.zeros_like(x) for x in (q, k, v)]
    request, method = dispatch.completed(request), method_of(settings)
    was_dense = saved is not None and (is_short(request) or _sdpa_ran(settings, lse))
    if saved is not None and not was_dense and fp32.is_rounded(request):
        return fp32.gradients(request, [out, d_out, lse, d_lse], lambda half, *xs: backward(half, blocks, saved, *xs))
    if saved is None:
        plan = Plan(request.problem(blocks))
    elif was_dense:  # so the forward pass is done again, with every block
        plan, out, lse = Plan(request.whole()), out.clone(), lse.clone()
        dispatch.forward(plan.problem, out, lse)
    elif not method.saves(settings):  # no gradient was expected, so the forward pass is done again
        plan = dispatch.solve(request, out := out.clone(), lse := lse.clone())[0]
    elif (carried := method.restored(request, blocks, saved)) is not None:
        plan = dispatch.plan(dataclasses.replace(request, carried=carried))
    else:
        plan = method.rebuild(request, blocks, saved)

    problem, rows, q_order = plan.problem, [out, d_out, lse, d_lse], plan.problem.q_order
    problem.deterministic = bool(settings.deterministic) or torch.are_deterministic_algorithms_enabled()
    if q_order is not None:
        problem = dataclasses.replace(problem, q=to_slots(q, q_order), q_order=None)
        rows = [to_slots(x, q_order) for x in rows]

    def gradients() -> list[Tensor]:
        if plan.summarised is None:
            return dispatch.backward(problem, *rows)
        return summary_backward.backward(problem, plan.summarised, plan.k_order, rows)

    first_call.prepare("backward", request, gradients)
    dq, dk, dv = gradients()
    if q_order is None or plan.k_order is None:
        return [dq, dk, dv]
    return [to_tokens(dq, q_order, q.shape[2]), *(to_tokens(x, plan.k_order, k.shape[2]) for x in (dk, dv))]


def _sdpa_ran(settings: Settings, lse: Tensor) -> bool:
    """A call that was known to train never leaves a dense step to SDPA. Only the others must wait for `lse`."""
    if settings.with_lse or (lse.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    return bool(lse.isposinf().all())
