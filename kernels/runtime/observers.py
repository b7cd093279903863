"""Whoever wants to hear of attention calls: a record, a generation's line in the log, `explain` and the warnings."""

import dataclasses
import enum
import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..spec.reasons import Reason
from . import timing
from .calls import Call, Gain, layouts, site_table, summary, table


class Detail(enum.IntEnum):
    """How much of a sparse call is measured. Each level includes those before it."""

    NONE = 0
    DENSITY = 1
    ERROR = 2  # on sampled rows. Up to here nothing waits for the GPU
    HEADS = 3  # the figures of each head, on the CPU
    TRUTH = 4  # the error against a dense run


class Observer:
    """Hears of the calls in its context: see `context.observed_by`."""

    def wants(self, module: str) -> Detail:
        """Says how to measure the sparse call that is about to run."""
        return Detail.NONE

    def add(self, call: Call, figures: Tensor | None = None) -> None:
        """Hears of a call that has run. `figures` are its density, error and `visited`, where those are on the GPU."""

    def add_traced(self, reason: Reason) -> None:
        """Hears of attention that a graph leaves dense, and so will never be a call."""


class Log(Observer):
    """The report that `record`, `explain` and `rewrite` give. It prints as whether sparsity helped, and a table.

    The table has a row for each of the `sites`, where the pass has listed them, and otherwise one for each layer.
    It measures one in `every` of each layer's sparse calls. An odd number takes both guidance branches in turn.
    """

    def __init__(
        self, detail: Detail = Detail.ERROR, every: int = 1, calls: Iterable[Call] = (), sites: list[Any] | None = None
    ) -> None:
        self.detail, self.every, self.is_open, self.sites = detail, every, True, sites
        self.left: list[Call] = []  # each run of an attention that a graph holds as the model wrote it
        self._calls = list(calls)
        self._unread: list[tuple[Call, Tensor | None, timing.Stopwatch | None]] = []
        self._turns: dict[str, int] = {}

    @staticmethod
    def sampling() -> "Log":
        """Makes a log that is light enough to be always on."""
        return Log(every=7)

    def wants(self, module: str) -> Detail:
        turn = self._turns.get(module, len(self._turns))  # each layer starts one turn on, which spreads the work
        self._turns[module] = turn + 1
        return self.detail if self.is_open and turn % self.every == 0 else Detail.NONE

    def add(self, call: Call, figures: Tensor | None = None) -> None:
        if self.is_open:
            self._calls.append(call)
            self._unread += [(call, figures, timing.running())] if call.sparse else []

    @property
    def calls(self) -> list[Call]:
        """Lists the calls so far, which may wait for the GPU."""
        unread, self._unread = self._unread, []
        read = {id(call): self._read(call, figures, stopwatch) for call, figures, stopwatch in unread}
        for place, call in enumerate(self._calls if read else ()):
            self._calls[place] = read.get(id(call), call)
        return self._calls

    @property
    def all_calls(self) -> list[Call]:
        """Adds those that graphs ran by themselves, unless they were ours and so have given their own reason."""
        heard = {(call.module, type(call.reason)) for call in self.calls}
        return self.calls + [call for call in self.left if (call.module, type(call.reason)) not in heard]

    def gain(self) -> Gain:
        return Gain.of(self.all_calls)

    def summary(self) -> str:
        return summary(self.all_calls)

    def __repr__(self) -> str:
        if self.sites is None:
            return f"{self.summary()}\n{table(self.all_calls)}".rstrip()
        opening = [self.gain().headline, layouts(self.calls)] if self.all_calls else []
        return "\n".join(filter(None, [*opening, site_table(self.sites)]))

    def _read(self, call: Call, figures: Tensor | None, stopwatch: timing.Stopwatch | None) -> Call:
        if figures is not None:
            density, error, visited = figures.tolist()
            error = error if self.detail >= Detail.ERROR else math.nan
            call = dataclasses.replace(call, density=density, estimated_error=error, visited=visited, measured=True)
        if stopwatch:
            seconds, has_compiled = stopwatch.seconds(), stopwatch.has_compiled
            call = dataclasses.replace(call, seconds=seconds, work=stopwatch.work, has_compiled=has_compiled)
        return call
