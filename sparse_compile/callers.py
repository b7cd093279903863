"""Who is calling, read off the stack. Neither torch nor diffusers has a hook that tells a callee."""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn


def calling_modules() -> tuple[nn.Module, ...]:
    """Returns the modules whose calls are under way outside compiled code, from the innermost."""
    return tuple(frame.f_locals["self"] for frame in _frames() if frame.f_code is nn.Module.__call__.__code__)


class Invocation:
    """One call of a pipeline. It lives among that call's local variables, so it ends when the call returns."""

    def __init__(self, pipe: Any) -> None:
        self.pipe, self.at_end = pipe, set[Callable[[], None]]()
        weakref.finalize(self, _run_all, self.at_end).atexit = False


def calling_pipeline(is_pipeline: Callable[[Any], bool]) -> Invocation | None:
    """Finds the innermost `__call__` that is under way on an object which `is_pipeline` accepts."""
    for frame in _frames():
        if frame.f_code.co_name == "__call__" and frame.f_code.co_argcount:
            if is_pipeline(caller := (variables := frame.f_locals).get(frame.f_code.co_varnames[0])):
                return variables.setdefault("_sparse_attn_invocation", Invocation(caller))
    return None


def _run_all(actions: set[Callable[[], None]]) -> None:
    for action in actions:
        action()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
