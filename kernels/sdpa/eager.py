"""The one way in for attention that no pass has seen: `sc.attention`, `enable` and the hosts all call `try_sparse`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..methods import method_of, parse
from ..runtime import context, records, timing
from ..spec import reasons
from ..spec.modifiers import UNMODIFIED, Modifiers
from ..spec.reasons import Reason
from ..spec.settings import Settings
from ..spec.shapes import cached_for_plain_sizes, concrete, device_type
from . import sharded
from .arguments import Attention
from .decide import for_modifiers, reason_to_stay_dense, settings_text, varies_by_row
from .lower import sparse_attention


def try_sparse(
    call: Attention,
    settings: Settings,
    module: str = "",
    grid: Sequence[int] = (),
    barred: Reason | None = None,
    modifiers: Modifiers = UNMODIFIED,
) -> Tensor | None:
    """Returns the sparse result, or records the reason and returns None, so that the caller runs its dense kernel.

    `barred` is a reason that the caller already has.
    """
    if modifiers.are_used and sharded.is_sharded(call.query):
        barred = barred or reasons.UnknownFeature("a softcap or sinks, on DTensors")
    if stays_dense(reason_now(call, settings, grid) or barred, call, module, settings.trained):
        return None
    q, k, v = call.query, call.key, call.value
    run = functools.partial(sparse_attention, modifiers=modifiers)
    run = sharded.sharded_attention if sharded.is_sharded(q) else run  # type: ignore[assignment]
    text, dtype = settings_text(for_modifiers(settings, modifiers), trains(q, k, v)), after_autocast(q)
    return run(q, k, v, call.attn_mask, None, call.scale, call.is_causal, dtype, text, list(grid) or None, module)


def stays_dense(reason: Reason | None, call: Attention | Tensor, module: str, is_trained: bool | None = False) -> bool:
    """Adds the context's verdict, and tells the observers. A call that is being traced leaves that to the op.

    Attention in another form than SDPA's gives only its query.
    """
    now = context.current()
    if private.is_fake(call if isinstance(call, Tensor) else call.query):
        for observer in now.observers if reason else ():
            observer.add_traced(reason)  # type: ignore[arg-type]
        return reason is not None
    path, of_the_context = now.verdict(module)
    if reason := reason or (None if is_trained else of_the_context):
        records.add_dense(path, reason, None if isinstance(reason, reasons.Short) else _work(call))
    return reason is not None


def _work(call: Attention | Tensor) -> timing.Work | None:
    """Returns the size of a call that a log should weigh."""
    if isinstance(call, Tensor) or not records.is_logging():
        return None
    is_plain = all(not x.is_nested and x.dim() > 1 for x in (call.query, call.key))
    return timing.Work.of(call.query, call.key, bool(call.is_causal)) if is_plain else None


def dense_now(call: Attention) -> Tensor:
    """Calls torch's own SDPA. Whoever patched the public name has had this call already."""
    with context.updated(is_decided=True):
        tensors = call.query, call.key, call.value, call.attn_mask
        return private.sdpa(*tensors, call.dropout_p, call.is_causal, scale=call.scale, enable_gqa=call.enable_gqa)


@torch.compiler.allow_in_graph  # one node, which the pass recognises and other backends trace through
def decided_attention(*arguments: Any, **keywords: Any) -> Tensor:
    """Takes SDPA's arguments, and options."""
    return _decide(arguments, keywords, is_trained=False)


@torch.compiler.allow_in_graph
def trained_attention(*arguments: Any, **keywords: Any) -> Tensor:
    """Does the same for a layer whose selection is part of the model, and so holds in dense steps and layers."""
    return _decide(arguments, keywords, is_trained=True)


def settings_of(options: Any, is_trained: bool) -> Settings:
    return dataclasses.replace(parse(options), trained=True) if is_trained else parse(options)


def _decide(arguments: Sequence[Any], keywords: dict[str, Any], is_trained: bool) -> Tensor:
    call = Attention(*arguments, **{key: keywords.pop(key) for key in Attention.__annotations__ if key in keywords})
    settings = settings_of(concrete(keywords), is_trained)
    call.dropout_p, call.scale = concrete((call.dropout_p, call.scale))
    if method_of(settings).needs_grid and isinstance(reason := reason_now(call, settings), reasons.NoGrid):
        raise ValueError(reason)
    return dense_now(call) if (out := try_sparse(call, settings)) is None else out


def trains(*tensors: Tensor) -> bool:
    """Says whether a backward pass may follow. It does after a reentrant checkpoint's pass without gradients."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    is_checkpointed = context.current().trains or any(map(private.is_differentiated, private.running_functions()))
    return is_checkpointed and not private.is_fake(tensors[0])  # a graph would also serve calls outside it


def reason_now(call: Attention, settings: Settings, grid: Sequence[int] = ()) -> Reason | None:
    """Says why a call that is running stays dense, whatever the step."""
    private.require("attention")
    if private.is_transforming():
        return reasons.Transformed()
    dtype = after_autocast(call.query)
    by_row = call.attn_mask is not None and varies_by_row(call.attn_mask)
    if reason := reason_to_stay_dense(call, dtype, settings, by_row, trains(call.query, call.key, call.value), grid):
        return reason
    if not _is_valid(call, dtype):
        return reasons.UnusualArguments("its arguments are of a kind that only SDPA takes")  # and SDPA words the error
    return None


def after_autocast(x: Tensor) -> torch.dtype:
    device = device_type(x)
    is_on = (device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on and x.is_floating_point() and x.dtype != torch.float64 else x.dtype


def _is_valid(call: Attention, dtype: torch.dtype) -> bool:
    q, k, v, mask = call.query, call.key, call.value, call.attn_mask
    if not (q.dtype == k.dtype == v.dtype or dtype == after_autocast(k) == after_autocast(v)):
        return False
    if mask is not None and after_autocast(mask) not in (torch.bool, torch.float32, dtype):
        return False
    mask_shape = None if mask is None else mask.shape
    return q.device == k.device == v.device and _shapes_fit(q.shape, k.shape, v.shape, mask_shape, call.enable_gqa)


@cached_for_plain_sizes
def _shapes_fit(q: torch.Size, k: torch.Size, v: torch.Size, mask: torch.Size | None, enable_gqa: bool) -> bool:
    if q[-1] != k[-1] or k[-2] != v[-2]:
        return False
    grouped = enable_gqa and min(len(q), len(k), len(v)) > 2 and q[-3] % k[-3] == 0
    leading = [q[:-2], *((*x[:-3], 1) if grouped else x[:-2] for x in (k, v))]
    try:
        logits = (*torch.broadcast_shapes(*leading), q[-2], k[-2])
        return mask is None or torch.broadcast_shapes(mask, logits) == logits
    except RuntimeError:
        return False
