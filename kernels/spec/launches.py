"""The one place where the runtime can step in on a kernel's launch, to warm it up or to write it to a tape."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# Called in place of the launch, with the jit function, its count of programs, its arguments and its keywords.
Watcher = Callable[[Any, int, tuple[Any, ...], dict[str, Any]], None]

watcher: ContextVar[Watcher | None] = ContextVar("sparse_attn_watcher", default=None)
