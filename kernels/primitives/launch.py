"""Launches a kernel, through the watcher if there is one."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl

from ..spec.launches import watcher


class Kernel:
    """Wraps a jit function, and is launched as one is, on a flat grid: `kernel[programs](*arguments)`."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return functools.partial(self._launch, programs)

    def _launch(self, programs: int, *arguments: Any, **named: Any) -> None:
        named["enable_fp_fusion"] = True  # Triton's default differs between releases, and it changes speed and rounding
        if watch := watcher.get():
            watch(self.function, programs, arguments, named)
        else:
            self.function[(programs,)](*arguments, **named)


def sealed(argument: Any) -> Any:
    """In a while loop, Triton 3.6 loses the constants of nested tuples unless a constant follows. This adds one."""
    if not hasattr(argument, "_fields") or not any(isinstance(field, tuple) for field in argument):
        return argument
    kind: Any = type(argument)
    return _with_end(kind)(*map(sealed, argument), tl.constexpr(0))


@functools.cache
def _with_end(kind: Any) -> Any:
    return collections.namedtuple(kind.__name__, (*kind._fields, "end"))
