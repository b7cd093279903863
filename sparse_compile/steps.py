"""Tells the ops which denoising step they are in, for sampling loops of one's own."""

import contextlib
import math
from collections.abc import Hashable, Iterator
from typing import Any

from sparse_compile.kernels import steps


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
        self._total, self._latest, self._state = total, 0, steps.State(refresh_steps)
        first, last = _count("dense_steps", dense_steps, total), _count("dense_last_steps", dense_last_steps, total)
        self._sparse = range(first, total - last)

    @contextlib.contextmanager
    def step(self, index: int, branch: Hashable = None) -> Iterator[None]:
        """`branch` tells apart the runs of one step, such as "conditional". An earlier index starts afresh."""
        if not 0 <= index < self._total:
            raise ValueError(f"the step must be from 0 to {self._total - 1}, not {index}")
        if index < self._latest:
            self._state.entries.clear()
        self._latest = index
        reason = None if index in self._sparse else f"step {index} is one of the dense steps"
        token = steps.current.set(steps.Step(self._state, index, branch, reason, index == self._sparse.stop - 1))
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
