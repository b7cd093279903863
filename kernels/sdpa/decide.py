"""Why an attention call stays dense. The same rules serve graphs, on fake tensors, and eager calls."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ..backends import available, load
from ..methods import method_of
from ..spec import reasons
from ..spec.lengths import Size, least, why_short
from ..spec.limits import DTYPES
from ..spec.modifiers import Modifiers
from ..spec.reasons import Reason
from ..spec.settings import MAX_HEAD_SIZE, MAX_TOKENS, Settings
from ..spec.shapes import cached_for_plain_sizes, expression, same
from . import sharded
from .arguments import Attention


def reason_to_stay_dense(
    call: Attention, dtype: torch.dtype, settings: Settings, by_row: bool, trains: bool, grid: Sequence[Any] = ()
) -> Reason | None:
    """`dtype` is the result's, `by_row` says whether the mask differs between queries, and `grid` is the graph's."""
    return (
        _unfit_tensors(call, dtype, settings)
        or too_short(_size(call, by_row), settings)
        or _no_fast_kernel(call.query.device, settings)
        or _unfit_arguments(call)
        or sharded.reason_to_stay_dense(call)
        or _unfit_for_method(call, settings, by_row or call.is_causal, trains, grid)
    )


@functools.lru_cache(maxsize=256)
def settings_text(settings: Settings, trains: bool) -> str:
    """Returns what the op is told."""
    method = method_of(settings)
    return (method.for_training(settings) if trains else settings).encode()


def for_lse(settings: Settings, is_read: bool, needs_kernels: bool = False) -> Settings:
    """SDPA gives no log-sum-exp, so a call whose own is read runs in our kernels even in a dense step."""
    if is_read:
        return dataclasses.replace(settings, with_lse=True, reads_lse=True)
    return dataclasses.replace(settings, with_lse=True) if needs_kernels else settings


def for_modifiers(settings: Settings, modifiers: Modifiers) -> Settings:
    return for_lse(settings, is_read=modifiers.sinks is not None)


def varies_by_row(mask: Tensor) -> bool:
    return mask.dim() > 1 and not same(mask.shape[-2], 1) and not same(mask.stride(-2), 0)


def too_short(size: Size, settings: Settings) -> Reason | None:
    return why_short(size, settings, method_of(settings).stands_for_dense)


def length_condition(call: Attention, settings: Settings) -> str | None:
    """Returns what the op checks when it runs, because the graph serves many sizes."""
    size = _size(call, call.attn_mask is not None and varies_by_row(call.attn_mask))
    need = least(size, settings, method_of(settings).stands_for_dense)
    limits = [(size.queries, need.queries), (size.keys, need.keys)]
    limits += [(size.work, need.work)] if need.work and size.heads is not None else []
    unknown = [_at_least(n, fewest) for n, fewest in limits if not statically_known_true(n >= fewest)]
    conditions = [str(sympy.And(*unknown))] if unknown else []
    conditions += ["a rank's shard is work enough"] if need.work and size.heads is None else []
    return " and ".join(conditions) or None


def describe_shape(call: Attention) -> str:
    sizes = (*call.query.shape[:-1], *call.key.shape[-2:])
    return " x ".join(str(expression(size)) for size in sizes)


def _at_least(size: Any, fewest: int) -> sympy.Basic:
    factor, rest = expression(size).as_coeff_Mul()
    return sympy.Ge(rest, sympy.ceiling(fewest / factor))


def _size(call: Attention, by_row: bool) -> Size:
    """Ranks must get the same graph whatever their cards and shards, so the op weighs the work of a DTensor's shard."""
    size = Size.of(call.query, call.key, by_row, bool(call.is_causal))
    return size._replace(heads=None) if sharded.is_sharded(call.query) else size


def _unfit_tensors(call: Attention, dtype: torch.dtype, settings: Settings) -> Reason | None:
    q, k, v = call.query, call.key, call.value
    if any(x.is_nested for x in (q, k, v)):
        return reasons.Nested()
    if any(x.layout != torch.strided or x.dim() < 2 for x in (q, k, v)):
        return reasons.UnusualArguments("the inputs are not ordinary strided tensors")
    if not (q.is_cuda or q.is_cpu) or dtype not in DTYPES:
        return reasons.NoKernel(f"there is no sparse kernel for {dtype} on {q.device.type}")
    is_rounded = dtype == torch.float32 and method_of(settings).stands_for_dense  # see `runtime/fp32.py`
    if q.is_cuda and dtype not in (torch.bfloat16, torch.float16) and not is_rounded:
        return reasons.WideType(dtype)
    return _unfit_shapes(q.shape, k.shape, v.shape)


@cached_for_plain_sizes
def _unfit_shapes(q: torch.Size, k: torch.Size, v: torch.Size) -> Reason | None:
    if any(guard_or_false(x[-1] > MAX_HEAD_SIZE) for x in (q, v)):
        return reasons.PastLimit(f"the head size is over {MAX_HEAD_SIZE}")
    if any(x[-2] > MAX_TOKENS for x in (q, k) if isinstance(x[-2], int)):
        return reasons.PastLimit(f"there are more than {MAX_TOKENS:,} tokens")
    if any(statically_known_true(math.prod(x) == 0) for x in (q, k, v)):
        return reasons.Empty()
    return None


def _no_fast_kernel(device: torch.device, settings: Settings) -> Reason | None:
    """Plain PyTorch is slower than dense on a GPU. A preset takes it all the same, because a model may need it."""
    if device.type != "cuda" or not method_of(settings).stands_for_dense:
        return None
    if available(device, torch.float16) == ("plain",):
        return reasons.NoKernel(
            "the GPU kernels need an NVIDIA card of compute capability 8.0 or later, or AMD's RDNA 3 or CDNA 3 or later"
        )
    return _why_no_triton()


@functools.cache
def _why_no_triton() -> Reason | None:
    try:
        load("portable")
    except Exception as error:  # a Triton that is there can fail to load in any way
        return reasons.NoTriton(error)
    return None


def _unfit_arguments(call: Attention) -> Reason | None:
    mask: Tensor | None = call.attn_mask
    if call.dropout_p != 0:
        return reasons.Dropout(call.dropout_p)
    if mask is not None and call.is_causal:
        return reasons.TwoMasks("it has both a mask and is_causal")
    if mask is not None and mask.requires_grad:
        return reasons.Bias("a learned bias")
    if type(mask).__name__ == "CausalBias":
        return reasons.TwoMasks("its mask is a CausalBias object")
    key, value = call.key, call.value
    if call.enable_gqa and key.dim() > 2 and value.dim() > 2 and guard_or_false(key.shape[-3] != value.shape[-3]):
        return reasons.UnusualArguments("keys and values have different numbers of heads")
    return None


def _unfit_for_method(
    call: Attention, settings: Settings, by_row: bool, trains: bool, grid: Sequence[Any]
) -> Reason | None:
    if by_row and trains and settings.keep is None:
        return reasons.CausalTraining()
    method, mask = method_of(settings), call.attn_mask
    by_head = mask is not None and mask.dim() > 2 and call.enable_gqa and not same(mask.shape[-3], 1)
    lengths = call.query.shape[-2], call.key.shape[-2]
    return method.fallback_reason(method.with_grid(settings, grid), *lengths, pads_only=not (by_row or by_head))
