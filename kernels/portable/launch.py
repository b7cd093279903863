"""A shorter way from Python to a kernel that has run before.

Triton spends about 40 microseconds on each launch working out which compiled variant it needs. A call makes
fifteen launches, and on a small model the card would finish them sooner than that.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from sparse_compile.kernels.portable.tiles import Strided

MOST_SIGNATURES = 4096


class Kernel:
    """Wraps a jit function, and is launched as one is, on a flat grid: `kernel[programs](*arguments)`."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.variants: dict[Any, tuple[Any, list[Any]]] = {}

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return functools.partial(self._launch, programs)

    def _launch(self, programs: int, *arguments: Any, **named: Any) -> None:
        device = torch._C._cuda_getDevice() if torch.cuda.is_initialized() else -1
        signature = [programs, device, *named.items()]
        addresses = _with_addresses(arguments, signature.append)
        if variant := self.variants.get(key := tuple(signature)):
            variant[0](*addresses, *variant[1], stream=torch._C._cuda_getCurrentRawStream(device))
        elif (compiled := self.function[(programs,)](*arguments, **named)) is not None:  # None when interpreted
            if len(self.variants) == MOST_SIGNATURES:
                self.variants.clear()
            rest = [named[name] for name in self.function.arg_names[len(arguments) :]]
            self.variants[key] = compiled[programs, 1, 1], rest


def _with_addresses(arguments: tuple[Any, ...], note: Callable[[Any], None]) -> tuple[Any, ...]:
    """The arguments with addresses for tensors. Notes what Triton specialises on: types, alignment and numbers."""
    found = []
    for x in arguments:
        kind = type(x)
        if kind is int or x is None:
            note(x)
        elif kind is Strided:
            data, batch, head, token, dim = x
            x = (data.data_ptr(), batch, head, token, dim)
            note((data.dtype, x[0] & 15, batch, head, token, dim))
        elif isinstance(x, Tensor):
            dtype, x = x.dtype, x.data_ptr()
            note((dtype, x & 15))
        elif isinstance(x, tuple):
            note(kind)
            x = _with_addresses(x, note)
        elif kind is tl.constexpr:
            note(x.value)
        elif hasattr(x, "block_shape"):  # a descriptor
            note((x.base.dtype, *x.block_shape))
        else:
            note(kind if kind is float else x)
        found.append(x)
    return tuple(found)
