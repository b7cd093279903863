"""FlashAttention 3 as released in v2.8.3, under the backend.

Its op has no rule for shapes and returns an alias, so Dynamo ends the graph there and calls it eagerly. No pass sees
that call. So it is taken in the dispatcher, where it goes straight on unless a compile with our backend is running.
"""

from typing import Any

import torch

from sparse_compile import idle
from sparse_compile.eager import calls
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import context
from sparse_compile.options import parse_options
from sparse_compile.passes.place import Place

OP = "flash_attn_3::fwd"

_library = torch.library.Library("flash_attn_3", "IMPL")  # the kernel lasts as long as this does


def register() -> None:
    """The dispatcher takes a kernel before its op exists, so the order of the imports does not matter."""
    _library.impl(OP, _kernel, "BackendSelect", with_keyset=True)


@torch.compiler.disable
def _kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
    now, is_ours = context.current(), private.running_backend() == "sparse_attn"
    # `enable` has had its own calls, and later releases wrap this op in one that the pass has had.
    if not is_ours or now.layer or now.is_decided or private.is_inside_compiled_graph():
        return torch.ops.flash_attn_3.fwd.default.redispatch(private.below_backend_select(keys), *args, **kwargs)
    place = Place()
    assert place.call is not None
    if "sparse_attn_rewriter" not in (kept := vars(place.call.owner)):
        kept["sparse_attn_rewriter"] = parse_options(private.options_of(place.call)).rewriter
    rewriter = kept["sparse_attn_rewriter"]
    reason = rewriter.deselected(place.prefix)
    here = calls.Place(rewriter.settings.encode(), place.prefix, reason.stored() if reason else "")
    with context.observed_by(idle.watch_of(place)):
        return calls.attend(OP, args, kwargs, here)
