"""The one schedule: which steps and layers stay dense, what each step aims for, and which calls share state.

A host's adapter makes a `Generation` for each pass from noise, and says which step, model and branch each run is.
"""

import collections
import contextlib
import dataclasses
import logging
import math
import numbers
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_compile.callers import calling_modules
from sparse_compile.kernels.methods import method_of
from sparse_compile.kernels.runtime import steps
from sparse_compile.kernels.runtime.carried import Slot, Store
from sparse_compile.kernels.runtime.tally import Tally
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.lengths import Size, why_short
from sparse_compile.kernels.spec.request import Hints
from sparse_compile.kernels.spec.settings import Settings
from sparse_compile.schedule.sigmas import as_flow, checked_sigmas, strictness
from sparse_compile.schedule.windows import Windows

logger = logging.getLogger("sparse_compile")


class NoReuseWarning(UserWarning):
    """The schedule cannot tell which calls see the same tokens, so every call plans afresh."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A user's choices. `Steps` describes them."""

    dense_steps: float = 1
    dense_last_steps: float = 0
    refresh_steps: int = 4

    def __post_init__(self) -> None:
        _check_positive("refresh_steps", self.refresh_steps)
        self.dense_counts(1)

    def dense_counts(self, total: int) -> tuple[int, int]:
        return _count("dense_steps", self.dense_steps, total), _count("dense_last_steps", self.dense_last_steps, total)


class Generation:
    """One pass of `total` steps. It owns all that is carried between them.

    `flow` says whether the sigmas are a flow's, and None guesses from their size. `starts` and `ends` are False where
    another sampler runs the first or the last steps.
    """

    def __init__(
        self,
        schedule: Schedule,
        total: int,
        sigmas: Any = None,
        *,
        flow: bool | None = None,
        starts: bool = True,
        ends: bool = True,
        tally: Tally | None = None,
    ) -> None:
        _check_positive("total", total)
        first, last = schedule.dense_counts(total)
        self.total, self.sparse = int(total), range(first if starts else 0, total - last if ends else total)
        self.sigmas = None if sigmas is None else checked_sigmas(sigmas, total)
        self.strictness = strictness(as_flow(self.sigmas, flow)) if self.sigmas else [1.0] * total
        self.tally = tally or (Tally() if logger.isEnabledFor(logging.INFO) else None)
        self.windows, self.histories = Windows(schedule.refresh_steps), Store(schedule.refresh_steps)
        self.index, self.reuses, self._has_reported = 0, True, False
        self._counts: dict[Hashable, int] = {}  # of the calls that one layer's name stood for, in earlier runs

    def step_at(self, sigma: float) -> int:
        """The step whose levels bracket `sigma`. One that is a step's own, but for rounding, belongs to that step."""
        if self.sigmas is None:
            raise ValueError("a generation without sigmas cannot find a step by its sigma")
        levels = zip(range(self.total), self.sigmas, self.sigmas[1:])
        return next((i for i, now, then in levels if sigma > then + 0.01 * (now - then)), self.total - 1)

    @contextlib.contextmanager
    def run(self, index: int, **facts: Any) -> Iterator["Run"]:
        """The context of one run of a model. `facts` are the fields of `Run` that the host knows."""
        if not 0 <= index < self.total:
            raise ValueError(f"the step must be from 0 to {self.total - 1}, not {index}")
        if index != self.index:
            self.index = index
            self.windows.expire(index)
            self.histories.expire(index)
        run = Run(self, index, **facts)
        token = steps.current.set(run)
        try:
            with self.tally.counting() if self.tally else contextlib.nullcontext():
                yield run
        finally:
            steps.current.reset(token)
        if any(self._counts.setdefault(layer, count) != count for layer, count in run.calls.items()):
            self.stop_reusing("some layers have no name, and the runs differ in which of them they call")

    def stop_reusing(self, why: str) -> None:
        if self.reuses:
            self.reuses = False
            self._free()
            warn_of_no_reuse(why)

    def finish(self) -> None:
        self._free()
        self._report()

    def count_run(self, is_last: bool, runs: int, runs_before: int) -> None:
        """For a host that is not told when a loop ends: its last turn has as many runs as the one before."""
        if is_last and not runs_before:
            self._report()  # another branch may follow, and need the state
        elif is_last and runs >= runs_before:
            self.finish()

    def _report(self) -> None:
        if self.tally and not self._has_reported and logger.isEnabledFor(logging.INFO):
            logger.info("sparse_attn: %s", self.tally.summary())
        self._has_reported = True

    def _free(self) -> None:
        self.windows.recent.clear()
        self.histories.entries.clear()
        self._counts.clear()


@dataclasses.dataclass
class Run:
    """One run of a model."""

    generation: Generation
    index: int
    model: Hashable = None  # None goes by the modules that make each call
    branches: Sequence[Hashable] = (None,)  # the guidance branch of each equal part of the batch
    window: Hashable = None  # equal where runs see the same tokens. None goes by a sample of them
    layout: Layout | None = None
    given: Collection[str] = ()  # the options that the user gave, which the layout leaves alone
    layer_reason: Callable[[str], str | None] = lambda path: None  # why a module stays dense
    block: str = ""  # the path of the separately compiled block that is running
    saw_attention: bool = False
    calls: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    _places: dict[Hashable, tuple[Store, int]] = dataclasses.field(default_factory=dict)

    def verdict(self, module: str) -> tuple[str, str | None]:
        path, self.saw_attention = ".".join(filter(None, (self.block, module))), True
        if self.index not in self.generation.sparse:
            return path, f"step {self.index} is one of the dense steps"
        return path, self.layer_reason(path)

    def advise(self, module: str, settings: Settings, query: Tensor, key: Tensor, value: Tensor) -> steps.Advice:
        if query.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot follow denoising steps: capture outside Steps, or use no graph")
        path, reason = self.verdict(module)
        if settings.trained:
            return steps.Advice(path, settings)
        hints = Hints(strictness=self.generation.strictness[self.index])
        if (layout := self.layout) and query.shape[2] == key.shape[2] == layout.tokens:
            hints = hints._replace(grid=layout.grid, grid_start=layout.grid_start)
            settings = self._with_spans(settings, layout)
        method = method_of(settings)
        is_long = (
            query.numel() and key.numel() and not why_short(Size.of(query, key), settings, method.stands_for_dense)
        )
        carries = is_long and not reason and self.generation.reuses and method.carried_type
        slot = self._slot(path, settings, query, value) if carries else None
        return steps.Advice(path, settings, reason, hints, slot)

    def _with_spans(self, settings: Settings, layout: Layout) -> Settings:
        """Not the grid, which may shape the pattern and so is settled before the op runs."""
        found = method_of(settings).layout_options(layout)
        unset = [key for key in found if key not in self.given and getattr(settings, key) in (None, ())]
        return dataclasses.replace(settings, **{key: found[key] for key in unset if not key.startswith("grid")})

    def _slot(self, path: str, settings: Settings, query: Tensor, value: Tensor) -> Slot:
        name = (calling_modules() if self.model is None else self.model, path)
        self.calls[name] += 1  # layers with one name are told apart by the order in which they run
        layer = (name, self.calls[name], self.window, self.layout)
        branches = tuple(self.branches) if len(query) % len(self.branches) == 0 else (tuple(self.branches),)
        if method_of(settings).carries_by_branch:
            return Slot(self.generation.histories, layer, self.index, branches)
        if (shape := (query.shape, value.shape)) not in self._places:
            self._places[shape] = self._place(layer, query, value, len(branches))
        store, parts = self._places[shape]
        return Slot(store, layer, self.index, branches if parts == len(branches) else tuple(range(parts)))

    def _place(self, layer: Hashable, query: Tensor, value: Tensor, parts: int) -> tuple[Store, int]:
        """The first layer to run with each shape speaks for the rest."""
        windows, lengths = self.generation.windows, (query.shape[2], value.shape[2])
        if self.window is not None:
            return windows.named((self.model, lengths), self.window, self.index), parts
        return windows.recognised((layer, lengths), value, parts if parts > 1 else None, self.index)


class Steps:
    """One generation of `total` steps, for a sampling loop of one's own. Run the model inside `step`.

    `dense_steps` and `dense_last_steps` are counts, or fractions of `total`. `auto` orders the tokens afresh every
    `refresh_steps` steps. With `sigmas`, the noise level at which each step starts and, if it is not 0, the one at
    which the last ends, the steps that weigh more in the result aim below `target_error`.
    """

    def __init__(
        self,
        total: int,
        *,
        sigmas: Sequence[float] | Tensor | None = None,
        dense_steps: float = 1,
        dense_last_steps: float = 0,
        refresh_steps: int = 4,
    ) -> None:
        self._schedule = Schedule(dense_steps, dense_last_steps, refresh_steps)
        self._generation = Generation(self._schedule, total, sigmas)
        self._runs: collections.Counter[int] = collections.Counter()

    @contextlib.contextmanager
    def step(self, index: int, branch: Hashable = None) -> Iterator[None]:
        """`branch` tells apart the runs of one step, such as "conditional". An earlier index starts afresh."""
        index, generation = int(index), self._generation
        if 0 <= index < generation.index:
            generation = self._generation = Generation(self._schedule, generation.total, generation.sigmas)
            self._runs.clear()
        with generation.run(index, branches=(branch,)):
            yield
        self._runs[index] += 1
        generation.count_run(index == generation.total - 1, self._runs[index], self._runs[index - 1])


def warn_of_no_reuse(why: str) -> None:
    warnings.warn(f"sparse_attn reuses nothing between steps: {why}.", NoReuseWarning, stacklevel=2)


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_positive(key: str, count: Any) -> None:
    if not _is_integer(count) or count < 1:
        raise ValueError(f"{key!r} must be an integer from 1 up, not {count!r}")


def _count(key: str, given: Any, total: int) -> int:
    if _is_integer(given) and given >= 0:
        return int(given)
    if isinstance(given, numbers.Real) and not isinstance(given, numbers.Integral) and 0 <= float(given) <= 1:
        return math.ceil(round(float(given) * total, 5))  # NumPy's float32 0.2 is a little more than a fifth
    raise ValueError(f"{key!r} must be a count of steps or a fraction from 0.0 to 1.0, not {given!r}")
