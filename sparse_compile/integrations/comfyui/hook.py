"""ComfyUI's attention hook: its two forms of call, and its arguments to and from ours."""

import abc
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_compile.kernels.sdpa.arguments import Attention


class Arguments(NamedTuple):
    attention: Attention  # views of the host's tensors, as (batch, heads, tokens, dim)
    keeps_heads: bool  # in the result
    allows_int8: bool

    def result(self, out: Tensor) -> Tensor:
        return out if self.keeps_heads else out.transpose(1, 2).flatten(2)


class HookCall(NamedTuple):
    """One call. Without `func`, q, k and v are in containers, from which a kernel takes them to free them early.

    So nothing may hold what `read` returns while the call is passed on.
    """

    func: Any  # ComfyUI's own kernel
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def options(self) -> Mapping[str, Any]:
        return self.kwargs.get("transformer_options") or {}

    def read(self) -> Arguments:
        return _read(*self.borrowed().args, **self.kwargs)

    def borrowed(self) -> "HookCall":
        """Returns the same call on plain tensors, and leaves the containers full."""
        return self if self.func else self._on([container.peek() for container in self.args[:3]])

    def taken(self) -> "HookCall":
        """Does the same, and empties them."""
        return self if self.func else self._on([container.take() for container in self.args[:3]])

    def pass_to(self, override: Any) -> Tensor:
        """Runs another node's override, or for None the kernel that ComfyUI would have run."""
        if override is None:
            return (self.func or _default_kernel())(*self.args, **self.kwargs)
        if not self.func and hasattr(override, "container_function"):
            return override.container_function(*self.args, **self.kwargs)
        func, args, kwargs = self.taken()
        return override(func, *args, **kwargs)

    def _on(self, tensors: list[Tensor]) -> "HookCall":
        return HookCall(_default_kernel().__wrapped__, (*tensors, *self.args[3:]), self.kwargs)


class Override(abc.ABC):
    """What ComfyUI takes as `optimized_attention_override`. A compiled model's graph breaks around it."""

    @abc.abstractmethod
    def handle(self, call: HookCall) -> Tensor: ...

    @torch.compiler.disable
    def __call__(self, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self.handle(HookCall(func, args, kwargs))

    @torch.compiler.disable
    def container_function(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.handle(HookCall(None, args, kwargs))


def _default_kernel() -> Any:
    """A call's keywords tell this wrapper that the hook has had its turn."""
    return sys.modules["comfy.ldm.modules.attention"].optimized_attention


def _read(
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
) -> Arguments:
    if not skip_reshape:
        key_heads = k.shape[-1] // (q.shape[-1] // heads) if enable_gqa else heads
        q, k, v = (_split(x, count) for x, count in ((q, heads), (k, key_heads), (v, key_heads)))
    if mask is not None and mask.dim() == 3:  # (batch, queries, keys), where SDPA would see heads
        mask = mask[:, None]
    attention = Attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    return Arguments(attention, skip_output_reshape, low_precision_attention)


def _split(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)
