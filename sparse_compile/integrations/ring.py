"""Ring attention in diffusers, which merges the ranks' results by their log-sum-exp.

Its "_native_cudnn" and "_native_flash" backends get that from aten's fused ops, which the pass and `enable` take
(kernels/sdpa/lse.py). Its default backend calls SDPA, and so refuses to run a ring at all.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.spec.shapes import with_rank


def prepare() -> None:
    """Has the default backend call a fused op where it would raise, in models that run under us."""
    dispatch: Any = sys.modules.get("diffusers.models.attention_dispatch")
    native: Any = getattr(dispatch, "_native_attention_forward_op", None)
    if native is not None and not isinstance(native, functools.partial):
        dispatch._native_attention_forward_op = functools.partial(
            _forward, native, dispatch._cudnn_attention_forward_op
        )


@torch.compiler.assume_constant_result
def _is_ours() -> bool:
    now = context.current()
    return bool(now.layer or now.override or now.observers) or private.running_backend() == "sparse_attn"


def _forward(
    native: Any,
    cudnn: Any,
    ctx: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    **rest: Any,
) -> Any:
    """Tensors are (batch, tokens, heads, dim). In training it still raises: the backward pass would not be a ring's."""
    trains = q.requires_grad or k.requires_grad or v.requires_grad
    if not return_lse or dropout_p or is_causal or trains or not _is_ours():
        return native(ctx, q, k, v, mask, dropout_p, is_causal, scale, enable_gqa, return_lse, **rest)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=v.dtype).masked_fill(~mask, -torch.inf)
    q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, a norm leaves them in fp32
    bias: Any = None if mask is None else with_rank(mask, 4)
    if q.is_cuda:
        return cudnn(ctx, q, k, v, bias, 0.0, False, scale, enable_gqa, True, **{**rest, "_save_ctx": False})
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    out, lse = private.cpu_flash_attention(q, k, v, bias, q.shape[3] ** -0.5 if scale is None else scale)
    return out.transpose(1, 2), lse.transpose(1, 2)
