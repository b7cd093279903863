"""The attention calls of one generation, counted lightly enough to be always on.

Unlike a record, a tally sees no other thread's calls, measures only some of its own, and waits for the card only when
it is read. The calls that it does not measure keep their replay.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from contextvars import ContextVar

from torch import Tensor

from .calls import Call, summary

current: ContextVar[tuple["Tally", ...]] = ContextVar("sparse_attn_tallies", default=())


class Tally:
    """Measures one in `every` of each layer's sparse calls. An odd number takes both guidance branches in turn.

    Without `errors` it measures only the density, which costs far less.
    """

    def __init__(self, every: int = 7, errors: bool = True) -> None:
        self.every, self.errors = every, errors
        self._calls: list[Call] = []
        self._figures: dict[int, Tensor] = {}  # the density and the error, by the call's place, still on the card
        self._turns: dict[str, int] = {}

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Count the calls that this thread makes inside the block. It can be entered again, and inside another's."""
        token = current.set(tuple(dict.fromkeys((*current.get(), self))))
        try:
            yield
        finally:
            current.reset(token)

    def is_due(self, module: str) -> bool:
        """Whether to measure this sparse call. Each layer starts one turn on, which spreads the work over the steps."""
        turn = self._turns.get(module, len(self._turns))
        self._turns[module] = turn + 1
        return turn % self.every == 0

    def add(self, call: Call) -> None:
        self._calls.append(call)

    def add_sparse(self, module: str, step: int | None, figures: Tensor | None = None) -> None:
        if figures is not None:
            self._figures[len(self._calls)] = figures
        self.add(Call(module, True, math.nan, math.nan, step=step, measured=False))

    def read(self) -> list[Call]:
        """The calls so far, without per-head figures. It waits for the card."""
        calls = list(self._calls)
        for place, figures in list(self._figures.items()):
            density, error = figures.tolist()
            error = error if self.errors else math.nan
            calls[place] = dataclasses.replace(calls[place], density=density, estimated_error=error, measured=True)
        return calls

    def summary(self) -> str:
        return summary(self.read())
