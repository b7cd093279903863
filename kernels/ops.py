"""The custom ops in `torch.ops.sparse_attn`, with their fakes and gradients.

Exported graphs store these schemas: add arguments at the end, with defaults, and change none.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import private
from .methods import decode, method_of
from .runtime import backward, context, dense, dispatch, forward, records
from .spec.limits import check_mask, check_tensors
from .spec.masks import Mask
from .spec.modifiers import check_softcap
from .spec.reasons import Baseline, DenseFallback
from .spec.request import Request
from .spec.settings import Settings
from .spec.shapes import device_type


@torch.library.custom_op("sparse_attn::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    labels: Tensor | None,
    bounds: Tensor | None,
    scale: float | None,
    is_causal: bool,
    settings: str,
    grid: Sequence[int] | None = None,
    module: str = "",
    prior: Tensor | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Select blocks and attend to them. Returns the output, the log-sum-exp, the pattern and what the method saves.

    `mask`, `labels` and `bounds` are the parts of a `Mask`, `grid` is one read from the graph, `module` names the
    call in records, and `prior` is what a caller gives the method: H3's history, or Veda's scores.
    """
    with _on_device(query), records.timed(query, key, mask, labels, is_causal):
        request = _request(query, key, value, mask, labels, bounds, scale, is_causal, settings, grid, prior, softcap)
        if request.settings.auxiliary:
            out, lse = dense.empty_output(query, value)
            return out, lse, *dense.attend_to_all(request, out, lse)
        context.keep_for_backward()
        now = context.current()
        advice = now.advise(module, request.settings, query, key, value)
        request.settings, request.hints = advice.settings, advice.hints
        if not (reason := request.settings.why_dense or dense.why_short(request) or advice.reason):
            try:
                request.settings = _overridden(request.settings, now.override)
                slot = advice.slot if prior is None else None
                return forward.forward(request, advice.module, slot)
            except DenseFallback as fallback:  # leaving this clause frees what the attempt allocated
                reason, request.settings = fallback.reason, advice.settings
        return dense.stay_dense(request, advice.module, reason)


@attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    grid, _, prior = (*arguments[6:], None, None, None)[:3]  # the dispatcher leaves out trailing defaults
    settings = _settings(arguments[5], grid)
    method = method_of(settings)
    blocks = query.new_empty(method.pattern_shape(query, key, settings), dtype=torch.uint8)
    saved = query.new_empty(method.saved_shape(query, key, settings, prior), dtype=torch.int32)
    return *dense.empty_output(query, value), blocks, saved


@torch.library.custom_op("sparse_attn::block_sparse_attention", mutates_args=())
def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    index: Tensor,
    counts: Tensor | None,
    scale: float | None,
    is_causal: bool,
    settings: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend to the listed blocks. Returns the output, the log-sum-exp and the pattern."""
    with _on_device(query), records.timed(query, key, None, None, is_causal):
        request = _request(query, key, value, mask, None, None, scale, is_causal, settings, None)
        out, lse = dense.empty_output(query, value)
        if context.current().override is context.all_dense:
            return out, lse, dense.attend_to_all(request, out, lse)[0]
        return out, lse, forward.forward_listed(request, index, counts, out, lse)


@block_sparse_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    settings = decode(arguments[5])
    shape = method_of(settings).pattern_shape(query, key, settings)
    return *dense.empty_output(query, value), query.new_empty(shape, dtype=torch.uint8)


@torch.library.custom_op("sparse_attn::attention_backward", mutates_args=())
def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    labels: Tensor | None,
    bounds: Tensor | None,
    scale: float | None,
    is_causal: bool,
    settings: str,
    grid: Sequence[int] | None,
    blocks: Tensor,
    orders: Tensor | None,
    out: Tensor,
    d_out: Tensor,
    lse: Tensor,
    d_lse: Tensor,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    with _on_device(query):
        request = _request(query, key, value, mask, labels, bounds, scale, is_causal, settings, grid, None, softcap)
        dq, dk, dv = backward.backward(request, blocks.contiguous(), orders, out, d_out, lse, d_lse)
    if scale is not None and scale <= 0:
        dq = dq * _sign(scale)
    return _laid_out_like(dq, query), _laid_out_like(dk, key), _laid_out_like(dv, value)


@attention_backward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


@torch.library.custom_op("sparse_attn::token_scores", mutates_args=())
def token_scores(visual: Tensor, text: Tensor, kept: Tensor, scale: float) -> Tensor:
    if not (visual.numel() and text.numel() and kept.numel()):
        return text.new_zeros(*text.shape[:2], kept.shape[2], text.shape[2])
    with _on_device(text):
        return dispatch.token_scores(visual, text, kept, scale)


@token_scores.register_fake
def _(visual: Tensor, text: Tensor, kept: Tensor, scale: float) -> Tensor:
    return text.new_empty(*text.shape[:2], kept.shape[2], text.shape[2])


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.constants, ctx.softcap = inputs[6:10], inputs[12]


def _save_block_sparse(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], None, None, *output, None)
    ctx.constants, ctx.softcap = (*inputs[6:], None), None


def _gradients(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Tensor) -> tuple[Any, ...]:
    *inputs, out, lse, blocks, orders = ctx.saved_tensors
    gradients = attention_backward(*inputs, *ctx.constants, blocks, orders, out, d_out, lse, d_lse, ctx.softcap)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


attention.register_autograd(_gradients, setup_context=_save_attention)
block_sparse_attention.register_autograd(_gradients, setup_context=_save_block_sparse)


def _request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    labels: Tensor | None,
    bounds: Tensor | None,
    scale: float | None,
    causal: bool,
    text: str,
    grid: Sequence[int] | None,
    prior: Tensor | None = None,
    softcap: float | None = None,
) -> Request:
    """Returns the call in the form that the kernels take."""
    private.require("attention")
    settings = _settings(text, grid)
    check_tensors(q, k, v)
    check_mask(q, k, mask, labels, bounds)
    check_softcap(softcap)
    method_of(settings).check(q, k, settings, prior)
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif scale <= 0:  # the kernels find a row's maximum before they scale
        q, scale = q * _sign(scale), -scale or 1
    if softcap is not None:  # SDPA has none, so a dense step runs in our kernels too
        settings = dataclasses.replace(settings, with_lse=True)
    visible = Mask.of(mask, labels, bounds, causal, k.shape[2])
    return Request(q, k, v, float(scale), visible, settings, prior, softcap=softcap)


def _overridden(settings: Settings, override: context.Override | None) -> Settings:
    if (chosen := override(settings) if override else settings) is None:
        raise DenseFallback(Baseline())
    return chosen


def _settings(text: str, grid: Sequence[Any] | None) -> Settings:
    settings = decode(text)
    return method_of(settings).with_grid(settings, grid or ())


def _on_device(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, and autocast would round the scores."""
    kind = device_type(x)
    is_elsewhere = kind == "cuda" and x.get_device() != torch.cuda.current_device()
    if not (is_elsewhere or torch.is_autocast_enabled(kind)):
        return contextlib.nullcontext()
    stack = contextlib.ExitStack()
    if is_elsewhere:
        stack.enter_context(torch.cuda.device(x.device))
    if torch.is_autocast_enabled(kind):
        stack.enter_context(torch.autocast(kind, enabled=False))
    return stack


def _sign(x: float) -> int:
    return (x > 0) - (x < 0)


def _laid_out_like(gradient: Tensor, x: Tensor) -> Tensor:
    wanted = torch.empty_like(x, device="meta")
    if (gradient.stride(), gradient.dtype, gradient.storage_offset()) == (wanted.stride(), wanted.dtype, 0):
        return gradient
    return torch.empty_like(x).copy_(gradient)
