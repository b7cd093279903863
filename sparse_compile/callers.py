"""Who is calling, read off the stack. Neither torch nor diffusers has a hook that tells a callee."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn


def calling_modules() -> tuple[nn.Module, ...]:
    """The modules whose calls are under way outside compiled code, from the innermost."""
    return tuple(frame.f_locals["self"] for frame in _frames() if frame.f_code is nn.Module.__call__.__code__)


def calling_objects() -> Iterator[Any]:
    """The objects whose `__call__` is under way, from the innermost."""
    for frame in _frames():
        if frame.f_code.co_name == "__call__" and frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
