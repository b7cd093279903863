"""Tells the ops which denoising step they are in, for sampling loops of one's own."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from sparse_compile.kernels.runtime import steps
from sparse_compile.kernels.runtime.carried import Slot, Store
from sparse_compile.kernels.spec.settings import Settings


@dataclasses.dataclass
class Run:
    """One run of the model."""

    store: Store
    index: int
    branch: Hashable
    reason: str | None  # why the whole step is dense
    saw_attention: bool = False
    block: str = ""  # the path of the separately compiled block that is running
    layer_reason: Callable[[str], str | None] = lambda path: None  # why a module stays dense
    overrides: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)  # of settings, by token count
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def advise(self, module: str, settings: Settings, query: Tensor, key: Tensor) -> steps.Advice:
        path, self.saw_attention = ".".join(filter(None, (self.block, module))), True
        if query.shape[2] == key.shape[2] and (overrides := self.overrides.get(key.shape[2])):
            settings = dataclasses.replace(settings, **overrides)
        self.calls[path] += 1  # layers that share a graph and a path are told apart by the order in which they run
        slot = Slot(self.store, (path, self.calls[path]), self.index, (self.branch,))
        return steps.Advice(path, settings, self.reason or self.layer_reason(path), slot=slot)


class Steps:
    """One generation of `total` steps. Run the model inside `step`.

    `dense_steps` and `dense_last_steps` are counts, or fractions of `total`. `auto` orders the tokens afresh every
    `refresh_steps` steps; 1 reuses nothing.
    """

    def __init__(
        self, total: int, *, dense_steps: float = 1, dense_last_steps: float = 0, refresh_steps: int = 4
    ) -> None:
        for key, count in (("total", total), ("refresh_steps", refresh_steps)):
            if not _is_integer(count) or count < 1:
                raise ValueError(f"{key!r} must be an integer from 1 up, not {count!r}")
        self._total, self._latest, self._store = total, 0, Store(refresh_steps)
        first, last = _count("dense_steps", dense_steps, total), _count("dense_last_steps", dense_last_steps, total)
        self._sparse = range(first, total - last)

    @contextlib.contextmanager
    def step(self, index: int, branch: Hashable = None) -> Iterator[None]:
        """`branch` tells apart the runs of one step, such as "conditional". An earlier index starts afresh."""
        if not 0 <= index < self._total:
            raise ValueError(f"the step must be from 0 to {self._total - 1}, not {index}")
        if index < self._latest:
            self._store.entries.clear()
        self._latest = index
        reason = None if index in self._sparse else f"step {index} is one of the dense steps"
        token = steps.current.set(Run(self._store, index, branch, reason))
        try:
            yield
        finally:
            steps.current.reset(token)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _count(key: str, given: Any, total: int) -> int:
    if _is_integer(given) and given >= 0:
        return given
    if isinstance(given, float) and 0 <= given <= 1:
        return math.ceil(round(given * total, 9))
    raise ValueError(f"{key!r} must be a count of steps or a fraction from 0.0 to 1.0, not {given!r}")
