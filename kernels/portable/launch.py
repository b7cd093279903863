"""Launches a kernel, and tells the tape if one is being written."""

import functools
from collections.abc import Callable
from typing import Any

from sparse_compile.kernels import tape


class Kernel:
    """Wraps a jit function, and is launched as one is, on a flat grid: `kernel[programs](*arguments)`."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return functools.partial(self._launch, programs)

    def _launch(self, programs: int, *arguments: Any, **named: Any) -> None:
        with tape.paused() as current:
            compiled = self.function[(programs,)](*arguments, **named)
        if current is None:
            return
        if compiled is None:  # interpreted
            current.add_kernel(self.function[(programs,)], arguments, named, by_address=False)
        else:
            rest = [named[name] for name in self.function.arg_names[len(arguments) :]]
            current.add_kernel(compiled[programs, 1, 1], (*arguments, *rest), {}, by_address=True)
