"""From SDPA's arguments to our op's, in ordinary tensor code. The pass traces this, and eager calls run it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..spec.modifiers import UNMODIFIED, Modifiers, with_sinks
from ..spec.shapes import same, with_rank


def sparse_attention(*arguments: Any, modifiers: Modifiers = UNMODIFIED, **keywords: Any) -> Tensor:
    """Returns the output of `attention_and_lse`, under the modifiers. The settings' text must be made for them."""
    keywords["softcap"] = modifiers.softcap
    out, lse = attention_and_lse(*arguments, **keywords)
    return out if modifiers.sinks is None else with_sinks(out, lse, modifiers.sinks, mask=arguments[3])


def attention_and_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rules: tuple[Tensor, Tensor] | None,
    scale: float | None,
    is_causal: bool,
    dtype: torch.dtype,
    settings: str,
    grid: Sequence[Any] | None = None,
    module: str = "",
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes any number of batch dimensions, broadcast as SDPA would, and fewer heads in `key` and `value`."""
    labels, bounds = rules or (None, None)
    constants = scale, is_causal, settings, grid, module, None, softcap
    if _is_as_the_op_takes(query, key, value, dtype):
        mask = None if mask is None else with_rank(mask, 4)
        return ops.attention(query, key, value, mask, labels, bounds, *constants)[:2]
    rank = max(x.dim() for x in (query, key, value))
    q, k, v = (with_rank(x if x.dtype == dtype else x.to(dtype), max(rank, 4)) for x in (query, key, value))
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    key_heads = v.shape[-3] if same(k.shape[-3], 1) else k.shape[-3]
    heads = key_heads if same(q.shape[-3], 1) else q.shape[-3]
    q, k, v = _four_dimensional(q, batch, heads), *(_four_dimensional(x, batch, key_heads) for x in (k, v))
    if mask is not None:
        mask = with_rank(mask, max(rank, 4))
        if rank > 4:
            mask = _four_dimensional(mask, batch, mask.shape[-3])
    out, lse = ops.attention(q, k, v, mask, labels, bounds, *constants)[:2]
    if rank > 4:
        return out.unflatten(0, batch), lse.unflatten(0, batch)
    for _ in range(4 - rank):
        out, lse = out.squeeze(0), lse.squeeze(0)
    return out, lse


def _is_as_the_op_takes(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> bool:
    """Most calls are, and a short one on a GPU would wait for the host to work out that nothing broadcasts."""
    if not (q.dim() == k.dim() == v.dim() == 4 and q.dtype == k.dtype == v.dtype == dtype):
        return False
    (batch, heads, _, _), (k_batch, k_heads, _, _), (v_batch, v_heads, _, _) = q.shape, k.shape, v.shape
    has_own_heads = same(heads, k_heads) or not same(heads, 1)
    return same(batch, k_batch) and same(batch, v_batch) and same(k_heads, v_heads) and has_own_heads


def _four_dimensional(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    if not same(x.shape[:-2], (*batch, heads)):
        x = x.expand(*batch, heads, -1, -1)
    return x.flatten(0, -4) if x.dim() > 4 else x
