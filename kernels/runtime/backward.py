"""Gradients of one attention call, with its pattern and its token order held fixed."""

import dataclasses

import torch
from torch import Tensor

from ..methods import method_of
from ..spec.pattern import for_heads, slots_of, to_slots
from ..spec.precision import NATIVE, PRECISIONS
from ..spec.request import Plan, Request
from ..spec.settings import Settings
from ..spec.shapes import outermost_first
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
    request, method = dispatch.completed(dispatch.in_precision(request, NATIVE)), method_of(settings)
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
        problem = dataclasses.replace(problem, q=_in_order(q, q_order), q_order=None)
        rows = [_in_order(x, q_order) for x in rows]

    def gradients() -> list[Tensor]:
        if plan.summarised is None:
            return dispatch.backward(problem, *rows)
        return summary_backward.backward(problem, plan.summarised, plan.k_order, rows)

    first_call.prepare("backward", request, gradients)
    dq, dk, dv = gradients()
    if q_order is None or plan.k_order is None:
        return [dq, dk, dv]
    q_slots, k_slots = slots_of(q_order, q.shape[2]), slots_of(plan.k_order, k.shape[2])
    return [_gathered(dq, q_slots, like=q), _gathered(dk, k_slots, like=k), _gathered(dv, k_slots, like=v)]


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    has_gaps = order.shape[2] != x.shape[2]
    return to_slots(x, order) if has_gaps or x.dim() < 4 else _gathered(x, order, like=x)


def _gathered(x: Tensor, index: Tensor, like: Tensor) -> Tensor:
    """Returns the indexed tokens, laid out as `like` is. With one index, and not three, PyTorch copies whole rows."""
    own, wanted = (outermost_first(y.stride()[:3]) for y in (x, like))
    rows = x.permute(*own, 3)
    numbers = torch.arange(rows.shape[:3].numel(), device=x.device).view(rows.shape[:3]).movedim((0, 1, 2), own)
    numbers = numbers.gather(2, for_heads(index, x.shape[1]).long().expand(*x.shape[:2], -1)).permute(wanted)
    return rows.flatten(0, 2).index_select(0, numbers.flatten()).view(*numbers.shape, -1).movedim((0, 1, 2), wanted)


def _sdpa_ran(settings: Settings, lse: Tensor) -> bool:
    """A call that was known to train never leaves a dense step to SDPA. Only the others must wait for `lse`."""
    if settings.with_lse or (lse.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    return bool(lse.isposinf().all())
