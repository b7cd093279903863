"""A call of the op that stays dense, and the tensors that every call returns."""

import torch
from torch import Tensor

from .. import private
from ..methods import method_of
from ..spec import lengths, reasons
from ..spec.request import Plan, Request
from ..spec.shapes import outermost_first
from . import dispatch, records


def empty_output(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output, laid out like q because models view it that way, and the log-sum-exp."""
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), _layout(q), dtype=q.dtype, device=q.device), _empty_lse(q)


def _layout(q: Tensor) -> tuple[int, ...]:
    return (*outermost_first(q.stride()[:3]), 3)


def _empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)


def size_of(request: Request) -> lengths.Size:
    mask = request.mask
    return lengths.Size.of(request.q, request.k, mask.depends_on_query and not mask.causal, mask.causal)


def why_short(request: Request) -> reasons.Reason | None:
    """The pass leaves short attention alone where it knows the sizes. Symbolic ones are decided here."""
    q, k, settings = request.q, request.k, request.settings
    reason = lengths.why_short(size_of(request), settings, method_of(settings).stands_for_dense)
    return reason or (None if q.numel() and k.shape[2] else reasons.Empty())


def is_short(request: Request) -> bool:
    return bool(request.settings.why_dense or why_short(request))


def dense(request: Request) -> Tensor:
    q, k = request.q, request.k
    if request.softcap is not None:
        out, lse = empty_output(q, request.v)
        dispatch.forward(request.whole(), out, lse)
        return out
    mask, causal = request.mask.for_sdpa(q, k)
    grouped = q.shape[1] != k.shape[1]
    return private.sdpa(q, k, request.v, mask, 0.0, causal, scale=request.scale, enable_gqa=grouped)


def stay_dense(request: Request, module: str, reason: reasons.Reason) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the op's results from SDPA, unless the log-sum-exp is needed. +inf stands for a missing one."""
    records.add_dense(module, reason)
    q, v = request.q, request.v
    if request.settings.with_lse:
        out, lse = empty_output(q, v)
        return out, lse, *attend_to_all(request, out, lse)
    out = dense(request)
    if out.storage_offset() or not (out.numel() and out.permute(_layout(q)).is_contiguous()):
        out = empty_output(q, v)[0].copy_(out)
    return out, _empty_lse(q).fill_(torch.inf), *blank_results(request)


def attend_to_all(request: Request, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Runs dense attention through our kernels, as a plan that the backward pass takes as any other."""
    if not request.q.numel() or not request.k.numel():
        out.zero_()
        lse.fill_(-torch.inf)
        return blank_results(request)
    method = method_of(request.settings)
    if is_short(request) or not method.saves(request.settings):  # the backward pass makes its own plan for these
        dispatch.forward(request.whole(), out, lse)
        return blank_results(request)
    plan = method.plan_dense(request)
    dispatch.forward(plan.problem, out, lse)
    return results(request, plan)


def results(request: Request, plan: Plan) -> tuple[Tensor, Tensor]:
    if plan.saved is not None:
        return plan.problem.blocks if plan.pattern is None else plan.pattern, plan.saved
    shape = method_of(request.settings).saved_shape(request.q, request.k, request.settings, request.prior)
    return plan.problem.blocks, request.q.new_zeros(shape, dtype=torch.int32)


def blank_results(request: Request) -> tuple[Tensor, Tensor]:
    q, k, settings, method = request.q, request.k, request.settings, method_of(request.settings)
    blocks = q.new_zeros(method.pattern_shape(q, k, settings), dtype=torch.uint8)
    return blocks, q.new_zeros(method.saved_shape(q, k, settings, request.prior), dtype=torch.int32)
