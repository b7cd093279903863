"""FlexAttention in an enabled module.

torch compiles every call of it, and its two functions can be read only once Dynamo has made graphs of them. So the call
is marked while Dynamo traces it, and is taken when the traced op is called.
"""

import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from sparse_compile.backend import code_version
from sparse_compile.eager.calls import Place
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import decode
from sparse_compile.kernels.sdpa import eager, flex
from sparse_compile.passes.match.flex import MARK
from sparse_compile.passes.match.flex_mods import MaskMod, factor_and_cap

_is_uncompiled = contextvars.ContextVar("sparse_attn_uncompiled", default=False)


def marked(args: Sequence[Any], place: Place) -> tuple[Any, ...]:
    """Returns the op's arguments, with the place among the `kernel_options`."""
    return *args[:6], {**args[6], MARK: _mark(place.settings, place.module, place.reason)}, *args[7:]


@torch.compiler.assume_constant_result
def _mark(*place: str) -> str:
    return json.dumps([code_version(), *place])  # the compile caches keep what the marked op was lowered to


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Runs compiled code eagerly, except FlexAttention, which would then store every score and pass `enable` by."""
    token = _is_uncompiled.set(True)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _is_uncompiled.reset(token)


def _compiled_alone(*args: Any) -> Any:
    _is_uncompiled.set(False)
    backend = "inductor" if args[0].is_cuda else "eager"  # Inductor gives no log-sum-exp on a CPU
    with torch.compiler.set_stance("default"), private.recompile_limit():
        return torch.compile(_call_op, backend=backend, dynamic=False)(*args)


def _call_op(*args: Any) -> Any:
    """Leaves out the results that the caller did not ask for, which no kernel writes."""
    out, lse, largest = torch.ops.higher_order.flex_attention(*args)
    nothing = out.new_empty(0)
    return out, lse if args[6]["OUTPUT_LOGSUMEXP"] else nothing, largest if args[6].get("OUTPUT_MAX") else nothing


def _attend(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _is_uncompiled.get():
        return contextvars.copy_context().run(_compiled_alone, *args)
    if len(args) < 7 or MARK not in args[6]:
        return op(*args, **kwargs)
    q, k, v, score_mod, (*block_mask, mask_mod), scale, given = args[:7]
    of_scores, of_mask = args[7:] or ((), ())  # what the two functions have captured
    options, place = {key: x for key, x in given.items() if key != MARK}, Place(*json.loads(given[MARK])[1:])
    if isinstance(score_mod, GraphModule):
        call = flex.Flex(q, k, v, factor_and_cap(score_mod, of_scores), block_mask, scale, options)
        settings, mask, visible = decode(place.settings), MaskMod(mask_mod, call.prefers_rules), []
        reason = flex.reason_to_stay_dense(call, settings, bool(mask.clauses)) or place.barred()
        if call.is_masked and not reason:
            visible = mask.visible(q, k, *of_mask)
            reason = None if mask.clauses else flex.why_too_large(call, *visible)
        if not reason:  # steps and paths are left to our op
            return flex.sparse_flex(call, visible, settings, options["OUTPUT_LOGSUMEXP"], place.module)
        eager.stays_dense(reason, q, place.module)
    return op(*args[:6], options, *args[7:])


private.around_flex_attention(_attend)
