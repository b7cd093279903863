"""What becomes of one attention call that an enabled module makes."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from sparse_compile.kernels import private
from sparse_compile.kernels.methods import decode
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.sdpa import eager, flash, libraries, lse
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.spec.reasons import (
    DenseLayer,
    Disabled,
    Excluded,
    NotIncluded,
    OwnBackward,
    Reason,
    restored,
)
from sparse_compile.kernels.spec.settings import Settings
from sparse_compile.kernels.spec.shapes import concrete

MULTI_HEAD = "multi_head_attention_forward"
NAMES = {private.sdpa: "scaled_dot_product_attention", F.multi_head_attention_forward: MULTI_HEAD}


class Place(NamedTuple):
    """The part of the context that shapes a graph, in values that a graph can hold."""

    settings: str
    module: str = ""  # below the innermost module that runs eagerly, or after a dot the whole path
    reason: str = ""  # why all attention here stays dense, as `Reason.stored` gives it
    tokens: int = 0  # of the sequence that has the grid
    grid: tuple[int, ...] = ()
    is_for_the_pass: bool = False  # our backend compiles this code with these settings

    def barred(self) -> Reason | None:
        return restored(self.reason) if self.reason else None

    def settings_for(self, tokens: int) -> Settings:
        settings = decode(self.settings)
        if not self.grid or settings.grid or settings.spans or not guard_or_false(tokens == self.tokens):
            return settings
        start, frames, height, width = map(int, self.grid)
        return dataclasses.replace(settings, grid=(frames, height, width), grid_start=start)


@private.never_compiled_alone
def name_of(func: Any) -> str:
    """Names a callable that is attention. Any other gets the empty name."""
    if func in NAMES:
        return NAMES[func]
    return _name_of_op(func) if isinstance(func, private.OPS) else ""


@torch.compiler.assume_constant_result
def _name_of_op(op: Any) -> str:
    return private.op_name(op) if _is_attention(op) else ""


@functools.cache
def _is_attention(op: Any) -> bool:
    is_sdpa = private.op_name(op) == "aten::scaled_dot_product_attention"
    return is_sdpa or lse.is_fused(op) or libraries.is_flash(op) or libraries.foreign_reason(op) is not None


def attend(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], place: Place) -> Any:
    """Runs SDPA, or the op that has this name, sparsely where it can."""
    if name.endswith("scaled_dot_product_attention"):
        return _sdpa(Attention(*args, **kwargs), place)
    op: Any = functools.reduce(getattr, name.split("::"), torch.ops)
    query = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))

    def goes_sparse(reason: Reason | None) -> bool:
        return not eager.stays_dense(reason or place.barred(), query, place.module)

    if lse.is_fused(op):
        fused, settings = lse.Fused.of(op, args, kwargs), decode(place.settings)
        trains = eager.trains(fused.attention.query, fused.attention.key, fused.attention.value)
        if goes_sparse(lse.reason_to_stay_dense(fused, settings, trains)):
            return lse.sparse_fused(fused, settings, True, place.module)
    elif libraries.is_flash(op):
        call = flash.Flash.of(op, args, kwargs)
        settings, trains = place.settings_for(call.q.shape[-3]), eager.trains(call.q, call.k, call.v)
        if goes_sparse(OwnBackward() if call.has_own_backward else flash.reason_to_stay_dense(call, settings, trains)):
            return flash.sparse_flash(call, settings, True, place.module)
    else:
        goes_sparse(libraries.foreign_reason(op))
    with context.updated(is_decided=True):
        return op(*args, **kwargs)


def _sdpa(call: Attention, place: Place) -> Tensor:
    call.dropout_p, call.scale = concrete((call.dropout_p, call.scale))
    settings = place.settings_for(call.query.shape[-2] if call.query.dim() > 1 and not call.query.is_nested else 0)
    barred = place.barred()
    # Long attention that the user keeps dense is work that was not skipped. In a graph, only the op can report it.
    is_chosen = isinstance(barred, (Excluded, NotIncluded, DenseLayer, Disabled))
    if is_chosen and private.is_fake(call.query) and not eager.reason_now(call, settings):
        if not (eager.trains(call.query, call.key, call.value) or torch.compiler.is_exporting()):
            settings, barred = dataclasses.replace(settings, why_dense=barred), None
    if not barred and (step := context.current().step) and not private.is_fake(call.query):
        # The op would find the same, at more cost to the host. But a run that trains is noted only there.
        barred = None if eager.trains(call.query, call.key, call.value) else step.guard(settings)
    out = eager.try_sparse(call, settings, place.module, barred=barred)
    return eager.dense_now(call) if out is None else out
