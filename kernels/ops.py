"""The custom ops in `torch.ops.sparse_attn`, with their fakes and gradients.

Exported graphs store these schemas: add arguments at the end, with defaults, and change none.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels import backward, forward, paths, steps
from sparse_compile.kernels.limits import check_grid, check_mask, check_tensors
from sparse_compile.kernels.masks import Mask
from sparse_compile.kernels.methods.request import Request
from sparse_compile.kernels.methods.tiling import tiled_spans
from sparse_compile.kernels.settings import decode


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Select blocks and attend to them. Returns the output, then what the backward pass needs.

    `mask`, `labels` and `bounds` are the parts of a `Mask`, `grid` is one read from the graph, and `module`
    names the call in records.
    """
    with _request(query, key, value, mask, labels, bounds, scale, is_causal, settings, grid) as request:
        out, lse = forward.empty_output(query, value)
        memories = None
        if step := steps.current.get():
            if query.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a CUDA graph cannot follow denoising steps: capture outside Steps, or use no graph")
            module, step.saw_attention = step.path(module), True
            if reason := step.reason_to_stay_dense(module):
                return out, lse, *forward.stay_dense(request, out, lse, module, reason)
            if query.shape[2] == key.shape[2] and (overrides := step.overrides.get(key.shape[2])):
                request.settings = dataclasses.replace(request.settings, **overrides)
            memories = step.memories(module, (request.settings, query.shape, key.shape, query.device))
        return out, lse, *forward.forward(request, out, lse, module, memories)


@attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    settings, grid = decode(arguments[5]), arguments[6] if len(arguments) > 6 else None
    shape = forward.pattern_shape(query, key, settings, tiled_spans(settings, grid or ()))
    orders = query.new_empty(forward.order_shape(query, key, settings), dtype=torch.int32)
    return *forward.empty_output(query, value), query.new_empty(shape, dtype=torch.uint8), orders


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
    with _request(query, key, value, mask, None, None, scale, is_causal, settings, None) as request:
        out, lse = forward.empty_output(query, value)
        return out, lse, forward.forward_listed(request, index, counts, out, lse)


@block_sparse_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    shape = forward.pattern_shape(query, key, decode(arguments[5]), ())
    return *forward.empty_output(query, value), query.new_empty(shape, dtype=torch.uint8)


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
) -> tuple[Tensor, Tensor, Tensor]:
    with _request(query, key, value, mask, labels, bounds, scale, is_causal, settings, grid) as request:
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
    with on_device(text):
        return paths.token_scores(visual, text, kept, scale)


@token_scores.register_fake
def _(visual: Tensor, text: Tensor, kept: Tensor, scale: float) -> Tensor:
    return text.new_empty(*text.shape[:2], kept.shape[2], text.shape[2])


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.constants = inputs[6:10]


def _save_block_sparse(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], None, None, *output, None)
    ctx.constants = (*inputs[6:], None)


def _gradients(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Tensor) -> tuple[Any, ...]:
    *inputs, out, lse, blocks, orders = ctx.saved_tensors
    gradients = attention_backward(*inputs, *ctx.constants, blocks, orders, out, d_out, lse, d_lse)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


attention.register_autograd(_gradients, setup_context=_save_attention)
block_sparse_attention.register_autograd(_gradients, setup_context=_save_block_sparse)


@contextlib.contextmanager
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
) -> Iterator[Request]:
    """The call in the form that the kernels take."""
    settings = decode(text)
    if tiles := tiled_spans(settings, grid or ()):
        settings = dataclasses.replace(settings, spans=tiles)
    check_tensors(q, k, v)
    check_mask(q, k, mask, labels, bounds)
    check_grid(q, k, settings)
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif scale <= 0:  # the kernels find a row's maximum before they scale
        q, scale = q * _sign(scale), -scale or 1
    with on_device(q):
        yield Request(q, k, v, float(scale), Mask.of(mask, labels, bounds, causal, k.shape[2]), settings)


def on_device(x: Tensor) -> contextlib.ExitStack:
    """Triton launches on the current device, and autocast would round the scores."""
    stack = contextlib.ExitStack()
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        stack.enter_context(torch.cuda.device(x.device))
    if torch.is_autocast_enabled(x.device.type):
        stack.enter_context(torch.autocast(x.device.type, enabled=False))
    return stack


def _sign(x: float) -> int:
    return (x > 0) - (x < 0)


def _laid_out_like(gradient: Tensor, x: Tensor) -> Tensor:
    wanted = torch.empty_like(x, device="meta")
    if (gradient.stride(), gradient.dtype, gradient.storage_offset()) == (wanted.stride(), wanted.dtype, 0):
        return gradient
    return torch.empty_like(x).copy_(gradient)
