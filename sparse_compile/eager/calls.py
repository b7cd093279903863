"""What becomes of one attention call that an enabled module makes."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from sparse_compile.idle import idle_reasons
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import decode
from sparse_compile.kernels.runtime import records
from sparse_compile.kernels.sdpa import eager, flash, libraries, lse
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.spec.settings import Settings
from sparse_compile.kernels.spec.shapes import concrete

HAS_WEIGHTS = "its weights are returned: pass need_weights=False"
_NAMES = {x: x.__name__ for x in (F.scaled_dot_product_attention, F.multi_head_attention_forward)}


class Place(NamedTuple):
    """Where a call is made, in values that a graph can hold."""

    settings: str
    module: str = ""  # below the innermost module that runs eagerly
    reason: str | None = None  # why all attention here stays dense
    tokens: int = 0  # of the sequence that has the grid
    grid: tuple[int, ...] = ()


@private.never_compiled_alone
def name_of(func: Any) -> str:
    """Of a callable that is attention. Any other has none."""
    if func in _NAMES:
        return _NAMES[func]
    return _name_of_op(func) if isinstance(func, private.OPS) else ""


@torch.compiler.assume_constant_result
def _name_of_op(op: Any) -> str:
    return private.op_name(op) if _is_attention(op) else ""


@functools.cache
def _is_attention(op: Any) -> bool:
    is_sdpa = private.op_name(op) == "aten::scaled_dot_product_attention"
    return is_sdpa or lse.is_fused(op) or libraries.is_flash(op) or libraries.foreign_reason(op) is not None


@torch.compiler.allow_in_graph  # one node, which a compiler traces through on fake tensors
def enabled_attention(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], *facts: Any) -> Any:
    """Runs the callable that has this name, sparsely where it can. `facts` make a `Place`."""
    place = Place(*facts)
    if name == "multi_head_attention_forward":
        return _multi_head(place, args, kwargs)
    if name.endswith("scaled_dot_product_attention"):
        return _sdpa(place, *args, **kwargs)
    op = functools.reduce(getattr, name.split("::"), torch.ops)
    assert callable(op)
    query = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
    if lse.is_fused(op):
        fused, settings = lse.Fused.of(op, args, kwargs), decode(place.settings)
        trains = eager.trains(fused.attention.query, fused.attention.key, fused.attention.value)
        if not stays_dense(place, lse.reason_to_stay_dense(fused, settings, trains), query):
            return lse.sparse_fused(fused, settings, True, place.module)
    elif libraries.is_flash(op):
        call = flash.Flash.of(op, args, kwargs)
        settings, trains = _settings(place, call.q.shape[-3]), eager.trains(call.q, call.k, call.v)
        reason = flash.OWN_BACKWARD if call.has_own_backward else flash.reason_to_stay_dense(call, settings, trains)
        if not stays_dense(place, reason, query):
            return flash.sparse_flash(call, settings, True, place.module)
    else:
        stays_dense(place, libraries.foreign_reason(op), query)
    with eager.decided():
        return op(*args, **kwargs)


def stays_dense(place: Place, reason: str | None, query: Tensor) -> bool:
    """Records why. A call that is being traced leaves the step's say to the op, which runs in every step."""
    reason = reason or place.reason
    if (idle := idle_reasons.get()) is not None:
        idle.append(reason or "")
    if private.is_fake(query):
        return reason is not None
    path, of_the_step = eager.verdict(place.module)
    if reason := reason or of_the_step:
        records.add_dense(path, reason)
    return reason is not None


def _sdpa(place: Place, *args: Any, **kwargs: Any) -> Tensor:
    call = Attention(*args, **kwargs)
    call.dropout_p, call.scale = concrete((call.dropout_p, call.scale))
    settings = _settings(place, call.query.shape[-2] if call.query.dim() > 1 and not call.query.is_nested else 0)
    if stays_dense(place, eager.reason_now(call, settings), call.query):
        with eager.decided():
            return F.scaled_dot_product_attention(*args, **kwargs)
    return eager.sparse_now(call, settings, place.module)


def _multi_head(place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Torch hides a function's own calls from the mode that runs it, so this runs a copy with our SDPA in its scope."""
    original: Callable[..., Any] = F.multi_head_attention_forward
    if kwargs.get("need_weights", True):
        stays_dense(place, HAS_WEIGHTS, args[0])
    ours = {"scaled_dot_product_attention": functools.partial(_sdpa, place), "has_torch_function": lambda _: False}
    return types.FunctionType(original.__code__, vars(F) | ours, None, original.__defaults__)(*args, **kwargs)


def _settings(place: Place, tokens: int) -> Settings:
    settings = decode(place.settings)
    if not place.grid or settings.grid or settings.spans or not guard_or_false(tokens == place.tokens):
        return settings
    start, frames, height, width = map(int, place.grid)
    return dataclasses.replace(settings, grid=(frames, height, width), grid_start=start)
