"""Launches a kernel, and tells the tape if one is being written. A rehearsal withholds the launch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from sparse_compile.kernels import tape

_withheld: ContextVar[list[Callable[[], Any]] | None] = ContextVar("sparse_attn_withheld", default=None)


class Kernel:
    """Wraps a jit function, and is launched as one is, on a flat grid: `kernel[programs](*arguments)`."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return functools.partial(self._launch, programs)

    def _launch(self, programs: int, *arguments: Any, **named: Any) -> None:
        if (compilers := _withheld.get()) is not None:
            compilers.append(functools.partial(self.function.run, *arguments, grid=(programs,), warmup=True, **named))
            return
        with tape.paused() as current:
            compiled = self.function[(programs,)](*arguments, **named)
        if current is None:
            return
        if compiled is None:  # interpreted
            current.add_kernel(self.function[(programs,)], arguments, named, by_address=False)
        else:
            rest = [named[name] for name in self.function.arg_names[len(arguments) :]]
            current.add_kernel(compiled[programs, 1, 1], (*arguments, *rest), {}, by_address=True)


@contextlib.contextmanager
def withheld() -> Iterator[list[Callable[[], Any]]]:
    """In place of each launch, the list gets a function that compiles the kernel and returns it."""
    compilers: list[Callable[[], Any]] = []
    token = _withheld.set(compilers)
    try:
        yield compilers
    finally:
        _withheld.reset(token)
