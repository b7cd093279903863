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
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_compile.callers import calling_modules
from sparse_compile.idle import NothingRewrittenWarning
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import method_of, parse
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.carried import Slot, Store
from sparse_compile.kernels.runtime.context import Advice, Context
from sparse_compile.kernels.runtime.observers import Log
from sparse_compile.kernels.spec.lengths import Size, why_short
from sparse_compile.kernels.spec.reasons import DenseStep, Reason
from sparse_compile.kernels.spec.settings import Settings
from sparse_compile.schedule.sigmas import as_flow, checked_sigmas, strictness
from sparse_compile.schedule.windows import Windows

logger = logging.getLogger("sparse_compile")

GENERATION_TARGET_ERROR = 0.18  # a video forgives more than a model's features do: see docs/benchmarks.md


class NoReuseWarning(UserWarning):
    """The schedule cannot tell which calls see the same tokens, so every call plans afresh."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A user's choices. `Steps` describes them."""

    dense_steps: float | None = None
    dense_last_steps: float = 0
    refresh_steps: int = 4

    def __post_init__(self) -> None:
        _check_positive("refresh_steps", self.refresh_steps)
        self.dense_counts(1)

    def dense_counts(self, total: int) -> tuple[int, int]:
        first = 0 if self.dense_steps is None else self.dense_steps
        return _count("dense_steps", first, total), _count("dense_last_steps", self.dense_last_steps, total)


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
        log: Log | None = None,
    ) -> None:
        _check_positive("total", total)
        first, last = schedule.dense_counts(total)
        self.total, self.sparse = int(total), range(first if starts else 0, total - last if ends else total)
        self.sigmas = None if sigmas is None else checked_sigmas(sigmas, total)
        self.strictness = strictness(as_flow(self.sigmas, flow)) if self.sigmas else [1.0] * total
        self.log = log or (Log.sampling() if logger.isEnabledFor(logging.INFO) else None)
        self.windows, self.histories = Windows(schedule.refresh_steps), Store(schedule.refresh_steps)
        self.guards_start = starts and schedule.dense_steps is None
        self.index, self.reuses, self._has_reported = 0, True, False
        self._counts: dict[Hashable, int] = {}  # of the calls that one layer's name stood for, in earlier runs
        if not self.sparse and starts and ends:
            warn_of_only_dense_steps(total)

    def step_at(self, sigma: float) -> int:
        """Returns the step whose levels bracket `sigma`.

        One that is a step's own, but for rounding, belongs to that step.
        """
        if self.sigmas is None:
            raise ValueError("a generation without sigmas cannot find a step by its sigma")
        levels = zip(range(self.total), self.sigmas, self.sigmas[1:])
        return next((i for i, now, then in levels if sigma > then + 0.01 * (now - then)), self.total - 1)

    @contextlib.contextmanager
    def run(self, index: int, **facts: Any) -> Iterator["Run"]:
        """Sets the context of one run of a model. `facts` are the fields of `Run` that the host knows."""
        if not 0 <= index < self.total:
            raise ValueError(f"the step must be from 0 to {self.total - 1}, not {index}")
        if index != self.index:
            self.index = index
            self.windows.expire(index)
            self.histories.expire(index)
        run = Run(self, index, **facts)
        with context.updated(step=run), context.observed_by(*filter(None, [self.log])):
            yield run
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
        """Serves a host that is not told when a loop ends: its last turn has as many runs as the one before."""
        if is_last and not runs_before:
            self._report()  # another branch may follow, and need the state
        elif is_last and runs >= runs_before:
            self.finish()

    def _report(self) -> None:
        if self.log and not self._has_reported and logger.isEnabledFor(logging.INFO):
            logger.info("sparse_attn: %s", self.log.summary())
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
    branches: Sequence[Hashable] = (None,)  # the guidance branch of each equal part of the batch
    window: Hashable = None  # equal where runs see the same tokens. None goes by a sample of them
    carries: bool = True
    calls: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    _places: dict[Hashable, tuple[Store, int]] = dataclasses.field(default_factory=dict)

    @property
    def reason(self) -> Reason | None:
        return None if self.index in self.generation.sparse else DenseStep(self.index)

    def guard(self, settings: Settings) -> Reason | None:
        """By default the first step is dense, unless it can aim lower."""
        if self.index or not self.generation.guards_start or (settings.target_error and self.generation.sigmas):
            return None
        if self.generation.total == 1:
            warn_of_only_dense_steps(1)
        return DenseStep(0)

    @contextlib.contextmanager
    def again(self) -> Iterator["Run"]:
        """Starts another run in the same step and branch, for a host that finds this one in its context."""
        if self.carries:
            with self.generation.run(self.index, branches=self.branches) as run:
                yield run
        else:
            with context.updated(step=self):
                yield self

    def advise(self, advice: Advice, now: Context, query: Tensor, key: Tensor, value: Tensor) -> Advice:
        if query.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot follow denoising steps: capture outside Steps, or use no graph")
        settings, method = advice.settings, method_of(advice.settings)
        if settings.trained:
            return advice
        advice = advice._replace(reason=advice.reason or self.guard(settings))
        hints = advice.hints._replace(strictness=self.generation.strictness[self.index])
        is_long = (
            query.numel() and key.numel() and not why_short(Size.of(query, key), settings, method.stands_for_dense)
        )
        carries = is_long and not advice.reason and self.carries and self.generation.reuses and method.carried_type
        return advice._replace(hints=hints, slot=self._slot(advice, now, query, value) if carries else None)

    def _slot(self, advice: Advice, now: Context, query: Tensor, value: Tensor) -> Slot:
        name = (calling_modules() if now.model is None else now.model, advice.module)
        self.calls[name] += 1  # layers with one name are told apart by the order in which they run
        layer = (name, self.calls[name], self.window, now.layout)
        branches = tuple(self.branches) if len(query) % len(self.branches) == 0 else (tuple(self.branches),)
        if method_of(advice.settings).carries_by_branch:
            return Slot(self.generation.histories, layer, self.index, branches)
        if (shape := (query.shape, value.shape)) not in self._places:
            self._places[shape] = self._place(now.model, layer, query, value, len(branches))
        store, parts = self._places[shape]
        return Slot(store, layer, self.index, branches if parts == len(branches) else tuple(range(parts)))

    def _place(self, model: Hashable, layer: Hashable, query: Tensor, value: Tensor, parts: int) -> tuple[Store, int]:
        """The first layer to run with each shape speaks for the rest."""
        windows, lengths = self.generation.windows, (query.shape[2], value.shape[2])
        if self.window is not None:
            return windows.named((model, lengths), self.window, self.index), parts
        run = (layer, lengths), value, parts if parts > 1 else None, self.index
        return (windows.assumed(*run) if value.is_cuda else None) or windows.recognised(*run)


class Steps:
    """Follows one generation in a sampling loop of one's own. Run the model inside `step`.

    Args:
        total: The number of steps.
        sigmas: The noise level at which each step starts and, if it is not 0, the one at which the last ends. With
            them, the steps that weigh more in the result aim below `target_error`.
        dense_steps, dense_last_steps: How many of the first and last steps stay dense, or a fraction of `total`.
            By default the first is dense, unless it has both a `target_error` and a sigma to aim lower by.
        refresh_steps: How many steps `auto` reuses its planning for.

    Example:
        >>> steps = sc.Steps(len(sigmas), sigmas=sigmas)
        >>> for index, sigma in enumerate(sigmas):
        ...     with steps.step(index):
        ...         noise = model(latents, sigma)
    """

    def __init__(
        self,
        total: int,
        *,
        sigmas: Sequence[float] | Tensor | None = None,
        dense_steps: float | None = None,
        dense_last_steps: float = 0,
        refresh_steps: int = 4,
    ) -> None:
        private.require("attention", "checkpoints")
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


def for_generation(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with a generation's default target, where they take a target and give none."""
    given = {key: options.get(key) for key in ("preset", "keep", "target_error")}
    needs_one = given["target_error"] is None and parse(given).target_error is not None
    return {**options, "target_error": GENERATION_TARGET_ERROR} if needs_one else dict(options)


def warn_of_only_dense_steps(total: int) -> None:
    why = f"every step of this generation of {total} is a dense step. {DenseStep.remedy}"
    warnings.warn(f"sparse_attn left all attention dense: {why}.", NothingRewrittenWarning, stacklevel=2)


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
