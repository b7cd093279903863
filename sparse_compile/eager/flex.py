"""FlexAttention in an enabled module. torch compiles every call of it, so Dynamo is always tracing this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_compile.eager.calls import Place
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import decode
from sparse_compile.kernels.sdpa import eager, flex

_DENSE, _UNMASKED, _MASKED = range(3)


def attend(op: Callable[..., Any], args: Sequence[Any], place: Place) -> Any:
    q, k, v, score_mod, (*block_mask, mask_mod), scale, options = args[:7]
    fields = q, k, v, score_mod is not private.flex_identity, block_mask, scale, options
    verdict, allowed = _verdict(fields, None, *place), None
    if verdict.dim() == _MASKED:
        allowed = flex.allowed_pairs(mask_mod, q, k)
        verdict = _verdict(fields, allowed, *place)
    return op(*args) if verdict.dim() == _DENSE else enabled_flex(fields, allowed, *place)


@torch.compiler.allow_in_graph
def _verdict(fields: Sequence[Any], allowed: Tensor | None, *facts: Any) -> Tensor:
    """Answers by the rank of its result, which Dynamo can branch on. Steps and paths are left to the op."""
    call, place = flex.Flex(*fields), Place(*facts)
    if reason := flex.reason_to_stay_dense(call, decode(place.settings), allowed) or place.barred():
        eager.stays_dense(reason, call.q, place.module)
    return torch.empty([0] * (_DENSE if reason else _MASKED if call.is_masked else _UNMASKED), device=call.q.device)


@torch.compiler.allow_in_graph
def enabled_flex(fields: Sequence[Any], allowed: Tensor | None, *facts: Any) -> tuple[Tensor, Tensor, Tensor]:
    call, place = flex.Flex(*fields), Place(*facts)
    mask = None if allowed is None else flex.whole_mask(call, allowed)
    return flex.sparse_flex(call, mask, decode(place.settings), call.options["OUTPUT_LOGSUMEXP"], place.module)
