"""Gradients of one attention call, with its pattern and its token order held fixed."""

import dataclasses

import torch
from torch import Tensor

from sparse_compile.kernels import paths, steps
from sparse_compile.kernels.forward import is_short
from sparse_compile.kernels.methods import auto
from sparse_compile.kernels.methods.request import Request
from sparse_compile.kernels.methods.tiling import tile_order
from sparse_compile.kernels.pattern import SUMMARY_TOKENS, Problem, to_slots, to_tokens
from sparse_compile.kernels.plain.pool import summarise


def backward(
    request: Request, blocks: Tensor, orders: Tensor | None, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor
) -> list[Tensor]:
    """The gradients of q, k and v."""
    q, k, v = request.q, request.k, request.v
    if request.settings.precision == "int8":
        raise RuntimeError("precision='int8' is for inference and has no gradient: train without it")
    if not q.numel() or not k.numel():
        return [torch.zeros_like(x) for x in (q, k, v)]
    # Where SDPA ran the forward pass it is done again, with every block. Reading `lse` syncs, so that comes last.
    if is_short(request) or (steps.Step.any_went_dense and lse.isposinf().all()):
        problem, k_order, out, lse = request.problem(request.states(request.mask)), None, out.clone(), lse.clone()
        paths.forward(problem, out, lse)
    else:
        problem, k_order = _rebuild(request, blocks, orders)

    rows, q_order = [out, d_out, lse, d_lse], problem.q_order
    if q_order is not None:
        problem = dataclasses.replace(problem, q=to_slots(q, q_order), q_order=None)
        rows = [to_slots(x, q_order) for x in rows]
    dq, dk, dv, *of_summaries = paths.backward(problem, *rows)
    for gradient, of_summary in zip((dk, dv), of_summaries):
        summarised = gradient[:, :, : of_summary.shape[2] * SUMMARY_TOKENS].unflatten(2, (-1, SUMMARY_TOKENS))
        summarised.add_(of_summary[:, :, :, None], alpha=1 / SUMMARY_TOKENS)
    if q_order is None or k_order is None:
        return [dq, dk, dv]
    return [to_tokens(dq, q_order, q.shape[2]), *(to_tokens(x, k_order, k.shape[2]) for x in (dk, dv))]


def _rebuild(request: Request, blocks: Tensor, orders: Tensor | None) -> tuple[Problem, Tensor | None]:
    n_q, settings = request.q.shape[2], request.settings
    if settings.spans:
        order = tile_order(settings.spans, n_q, blocks.device)
        return request.reordered(blocks, order, order, has_gaps=order.shape[2] > n_q), order
    if orders is None or settings.preset != "auto" or auto.is_exact(request):
        return request.problem(blocks), None
    k_order = orders[..., n_q:] if auto.is_ordered(request) else None
    problem = (
        request.problem(blocks) if k_order is None else request.reordered(blocks, orders[..., :n_q], k_order, False)
    )
    problem.summaries = summarise(problem.k, problem.v)
    return problem, k_order
