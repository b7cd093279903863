"""A shorter way from Python to a kernel that has run before.

Triton spends about 40 microseconds on each launch working out which compiled variant it needs. A call makes
twenty launches, and at 16k tokens the card finishes them in less.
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
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        key = (device, _signature(arguments), *named.items())
        if variant := self.variants.get(key):
            variant[0][programs, 1, 1](*arguments, *variant[1])
        elif (compiled := self.function[(programs,)](*arguments, **named)) is not None:  # None when interpreted
            if len(self.variants) == MOST_SIGNATURES:
                self.variants.clear()
            self.variants[key] = compiled, [named[name] for name in self.function.arg_names[len(arguments) :]]


def _signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """At least what Triton specialises on: types, alignment and numbers."""
    found = []
    for x in arguments:
        kind = type(x)
        if kind is Strided:
            x = (x[0].dtype, x[0].data_ptr() & 15, x[1:])
        elif kind is int or x is None:
            pass
        elif isinstance(x, Tensor):
            x = (x.dtype, x.data_ptr() & 15)
        elif isinstance(x, tuple):
            x = _signature(x)
        elif kind is tl.constexpr:
            x = x.value
        elif kind is float:
            x = float
        elif hasattr(x, "block_shape"):  # a descriptor
            x = (x.base.dtype, *x.block_shape)
        found.append(x)
    return tuple(found)
