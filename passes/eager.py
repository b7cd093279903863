"""Attention that decides between sparse and dense when it is called, for code that no pass has seen."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from sparse_compile.kernels import records
from sparse_compile.kernels.settings import parse
from sparse_compile.passes import barriers, sharded
from sparse_compile.passes.decide import NO_GRID, reason_to_stay_dense, varies_by_row
from sparse_compile.passes.graph import constant
from sparse_compile.passes.lower import sparse_attention
from sparse_compile.passes.site import Attention


@torch.compiler.allow_in_graph  # one node, which the pass recognises and other backends trace through
def decided_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **options: Any,
) -> Tensor:
    settings = parse(constant(options))
    dropout_p, scale = constant((dropout_p, scale))
    call = Attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    dtypes = {_after_autocast(x) for x in (query, key, value)}
    dtype = _after_autocast(query)
    by_row = attn_mask is not None and varies_by_row(attn_mask)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    reason = barriers.around_eager_call() or reason_to_stay_dense(call, dtype, settings, by_row, trains)
    if reason and NO_GRID in reason:
        raise ValueError(reason)
    if reason or len(dtypes) > 1 or not _is_valid(call, dtype):  # SDPA words the error for invalid input
        out = F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale,
                                             enable_gqa=enable_gqa)  # fmt: skip
        if not is_fake(query):
            records.add_dense("", reason or "its arguments are of a kind that only SDPA takes")
        return out
    run = sharded.sharded_attention if sharded.is_sharded(query) else sparse_attention
    return run(query, key, value, attn_mask, None, scale, is_causal, dtype, settings.encode())


def _after_autocast(x: Tensor) -> torch.dtype:
    device = x.device.type
    casts = x.is_floating_point() and x.dtype != torch.float64 and torch.amp.is_autocast_available(device)
    return torch.get_autocast_dtype(device) if casts and torch.is_autocast_enabled(device) else x.dtype


def _is_valid(call: Attention, dtype: torch.dtype) -> bool:
    q, k, v, mask = call.query, call.key, call.value, call.attn_mask
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or not (q.device == k.device == v.device):
        return False
    grouped = call.enable_gqa and min(q.dim(), k.dim(), v.dim()) > 2 and q.shape[-3] % k.shape[-3] == 0
    leading = [(*x.shape[:-3], 1) if grouped and x is not q else x.shape[:-2] for x in (q, k, v)]
    try:
        logits = (*torch.broadcast_shapes(*leading), q.shape[-2], k.shape[-2])
        fits = mask is None or torch.broadcast_shapes(mask.shape, logits) == logits
    except RuntimeError:
        return False
    return fits and (mask is None or _after_autocast(mask) in (torch.bool, torch.float32, dtype))
