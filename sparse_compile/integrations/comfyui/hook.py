"""ComfyUI's attention arguments, to and from ours."""

from typing import Any, NamedTuple

from torch import Tensor

from sparse_compile.kernels.sdpa.arguments import Attention


class HookCall(NamedTuple):
    attention: Attention  # views of the host's tensors, as (batch, heads, tokens, dim)
    keeps_heads: bool  # in the result
    allows_int8: bool

    def result(self, out: Tensor) -> Tensor:
        return out if self.keeps_heads else out.transpose(1, 2).flatten(2)


def read_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,  # it asks for logits in fp32, as ours always are
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    low_precision_attention: bool = True,
    **_: Any,
) -> HookCall:
    if not skip_reshape:
        key_heads = k.shape[-1] // (q.shape[-1] // heads) if enable_gqa else heads
        q, k, v = (_split(x, count) for x, count in ((q, heads), (k, key_heads), (v, key_heads)))
    if mask is not None and mask.dim() == 3:  # (batch, queries, keys), where SDPA would see heads
        mask = mask[:, None]
    attention = Attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    return HookCall(attention, skip_output_reshape, low_precision_attention)


def _split(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)
