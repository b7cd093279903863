"""Attention that gives its log-sum-exp too, by which results over shards of the keys are merged.

There are two ways in: `sc.attention(return_lse=True)`, and aten's fused ops, which ring attention calls.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import private
from ..methods import parse
from ..methods.sla import Sla
from ..spec import reasons
from ..spec.reasons import Reason
from ..spec.settings import Settings
from ..spec.shapes import concrete, same
from . import decide, sharded
from .arguments import Attention
from .eager import after_autocast, dense_now, reason_now, stays_dense, trains
from .lower import attention_and_lse

_EVERY_BLOCK = parse({"preset": Sla.name, "keep": 1.0, "min_tokens": 0})
_CUDNN, _EFFICIENT = "aten::_scaled_dot_product_cudnn_attention", "aten::_scaled_dot_product_efficient_attention"
_FLASH = "aten::_scaled_dot_product_flash_attention", "aten::_scaled_dot_product_flash_attention_for_cpu"


@torch.compiler.allow_in_graph  # one node, which the pass lists and gives its module's path
def attention_with_lse(*arguments: Any, module: str = "", **options: Any) -> tuple[Tensor, Tensor]:
    """`arguments` are SDPA's, in its order. The log-sum-exp has the output's shape, less the last dimension."""
    call, settings = _parsed(arguments, options)
    if not (reason := reason_now(call, settings)):
        return _through_op(call, settings, module)
    if isinstance(reason, reasons.NoGrid):
        raise ValueError(reason)
    if _op_takes(call):  # it never stores the logits
        dense = dataclasses.replace(_EVERY_BLOCK, why_dense=reason, deterministic=settings.deterministic)
        return _through_op(call, dense, module)
    stays_dense(reason, call, module)
    out = dense_now(call)
    return out, _logits(call).logsumexp(-1).expand(out.shape[:-1])


def why_dense(*arguments: Any, module: str = "", **options: Any) -> Reason | None:
    """Returns what `attention_with_lse` decides for the same arguments."""
    return reason_now(*_parsed(arguments, options))


def _parsed(arguments: Sequence[Any], options: Mapping[str, Any]) -> tuple[Attention, Settings]:
    return Attention(*arguments[:4], *concrete(tuple(arguments[4:]))), parse(concrete(options))


def _through_op(call: Attention, settings: Settings, module: str) -> tuple[Tensor, Tensor]:
    tensors = call.query, call.key, call.value
    text = decide.settings_text(decide.for_lse(settings, is_read=True), trains(*tensors))
    run = sharded.sharded_attention_and_lse if sharded.is_sharded(call.query) else attention_and_lse
    return run(
        *tensors, call.attn_mask, None, call.scale, call.is_causal, after_autocast(call.query), text, None, module
    )


def _op_takes(call: Attention) -> bool:
    q, k, v = call.query, call.key, call.value
    if q.is_cuda and q.dtype == k.dtype == v.dtype == torch.float32:  # too slow to go sparse, but fine for this
        call = dataclasses.replace(call, query=q.bfloat16(), key=k.bfloat16(), value=v.bfloat16())
    return not reason_now(call, _EVERY_BLOCK)


def _logits(call: Attention) -> Tensor:
    """Returns the whole matrix, before any dropout, for calls that only SDPA takes."""
    if call.query.is_nested:
        raise ValueError("return_lse does not take nested tensors")
    dtype = after_autocast(call.query)
    q, k = (x.to(dtype).to(torch.promote_types(dtype, torch.float32)) for x in (call.query, call.key))
    if call.enable_gqa and k.shape[-3]:
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        logits = q @ k.mT * (q.shape[-1] ** -0.5 if call.scale is None else call.scale)
    diagonal, mask = 0 if call.is_causal else None, call.attn_mask
    if type(mask).__name__ == "CausalBias":
        diagonal, mask = k.shape[-2] - q.shape[-2] if mask.variant.name == "LOWER_RIGHT" else 0, None
    if diagonal is not None:
        logits = logits.where(q.new_ones(logits.shape[-2:], dtype=torch.bool).tril(diagonal), -math.inf)
    if mask is None:
        return logits
    return logits.where(mask, -math.inf) if mask.dtype == torch.bool else logits + mask


def is_fused(op: Any) -> bool:
    return private.op_name(op) in (_CUDNN, _EFFICIENT, *_FLASH)


class Fused(NamedTuple):
    """One call of a kernel behind SDPA."""

    op: str
    results: int
    attention: Attention
    gives_lse: bool
    gives_weights: bool

    @staticmethod
    def of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Fused":
        given, name = private.bind(op, args, kwargs), private.op_name(op)
        tensors = given["query"], given["key"], given["value"], given.get("attn_mask", given.get("attn_bias"))
        scalars = concrete({key: given[key] for key in ("dropout_p", "is_causal", "scale")})
        call = Attention(*tensors, **scalars, enable_gqa=True)
        flags = given.get("compute_log_sumexp", True), given.get("return_debug_mask", False)
        return Fused(name, len(private.schema(op).returns), call, *flags)


def reason_to_stay_dense(fused: Fused, settings: Settings, trains: bool) -> Reason | None:
    call = fused.attention
    q, k, mask = call.query, call.key, call.attn_mask
    if fused.gives_weights:
        return reasons.ReturnsWeights()
    if not (q.dim() == k.dim() == 4 and q.dtype == k.dtype == call.value.dtype):
        return reasons.UnusualArguments("its arguments are of a kind that only the op itself takes")
    if any(map(sharded.is_sharded, (q, k))):
        return reasons.UnusualArguments("it is one backend's own op, on DTensors")
    if call.is_causal and not same(q.shape[2], k.shape[2]):
        return reasons.UnusualArguments("it is causal and not square, which the fused ops align in different ways")
    by_row = mask is not None and decide.varies_by_row(mask)
    return decide.reason_to_stay_dense(call, q.dtype, settings, by_row, trains)


def sparse_fused(fused: Fused, settings: Settings, with_lse: bool, module: str = "") -> tuple[Any, ...]:
    """Returns the op's results. Give `with_lse` unless it is known that nothing reads the log-sum-exp."""
    call = fused.attention
    q, k, v = call.query, call.key, call.value
    settings = decide.for_lse(settings, with_lse)
    text = decide.settings_text(settings, trains(q, k, v))
    out, lse = attention_and_lse(q, k, v, call.attn_mask, None, call.scale, call.is_causal, q.dtype, text, None, module)
    lse = lse.detach()  # no gradient flows through theirs
    if fused.op == _CUDNN:
        lse = lse[..., None]
    elif fused.op == _EFFICIENT:
        lse = F.pad(lse, (0, -q.shape[2] % 32), value=math.inf) if fused.gives_lse else lse[..., :0]
    return out, lse, *(q.new_empty(0) for _ in range(fused.results - 2))  # what only their own backward pass reads
