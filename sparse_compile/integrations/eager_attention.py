"""transformers' attention with a softcap or sinks, under `enable`.

SDPA has neither, so these models load with attention that is written out, in which no call shows that it is attention.
But they ask for that function by name on every call, and inside an enabled module they are given ours.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparse_compile.eager.calls import Place
from sparse_compile.eager.mode import Catcher
from sparse_compile.kernels import private
from sparse_compile.kernels.sdpa import eager
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.spec.modifiers import Modifiers
from sparse_compile.kernels.spec.reasons import ReturnsWeights
from sparse_compile.kernels.spec.shapes import concrete

# Every model has a function of its own, and many differ. A test holds these to what the op computes.
MODELS = tuple(f"transformers.models.{x}.modeling_{x}" for x in ("gemma2", "gpt_oss", "t5gemma", "vaultgemma"))

_RETURNS_WEIGHTS = ReturnsWeights().stored()


def teach(interfaces: Any) -> None:
    """Wraps the method by which a model finds its attention function. Outside `enable` it passes straight through."""
    if (original := getattr(interfaces, "get_interface", None)) is None:
        return

    @functools.wraps(original)
    def get_interface(self: Any, attn_implementation: str, default: Callable[..., Any]) -> Any:
        found = original(self, attn_implementation, default)
        is_known = found is default and getattr(default, "__module__", None) in MODELS
        return functools.partial(_attend, default) if is_known and private.function_mode(Catcher) is not None else found

    interfaces.get_interface = get_interface


def _attend(
    own: Callable[..., Any], module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **named: Any
) -> tuple[Tensor, Tensor | None]:
    place = private.function_mode(Catcher).place_now()
    if torch.compiler.is_dynamo_compiling() and place.is_for_the_pass and not place.reason:
        return own(module, q, k, v, mask, **named)
    wants_weights = named.get("output_attentions", module.config.output_attentions)  # type: ignore[union-attr]
    if wants_weights:
        place = place._replace(reason=_RETURNS_WEIGHTS)
    scalars = named["scaling"], named.get("dropout", 0.0), named.get("softcap")
    out, *weights = enabled_attention(own.__module__, q, k, v, mask, named.get("s_aux"), *scalars, *place)
    return out, weights[0] if weights else None


@torch.compiler.allow_in_graph  # one node, which the pass knows by this name as one of ours
def enabled_attention(
    model: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    sinks: Any,
    scale: Any,
    dropout: Any,
    softcap: Any,
    *facts: Any,
) -> tuple[Tensor, ...]:
    """Returns the output with the tokens before the heads, and the weights if it stays dense. `facts` are a `Place`."""
    place, (scale, dropout, softcap) = Place(*facts), concrete((scale, dropout, softcap))
    call = Attention(q, k, v, mask, dropout, scale=scale, enable_gqa=True)
    modifiers = Modifiers(softcap, None if sinks is None else sinks.view(-1, 1, 1))
    out = eager.try_sparse(call, place.settings_for(q.shape[2]), place.module, (), place.barred(), modifiers)
    if out is not None:
        return (out.transpose(1, 2).contiguous(),)
    module = types.SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], training=dropout > 0, sinks=sinks)
    own = sys.modules[model].eager_attention_forward
    return own(module, q, k, v, mask, scaling=scale, dropout=dropout, softcap=softcap)
