"""Tells the schedule where a diffusers pipeline is in its loop."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparse_compile.callers import Invocation, calling_pipeline
from sparse_compile.integrations.diffusers.denoisers import TIMESTEPS
from sparse_compile.integrations.diffusers.timesteps import Loop, read_loop
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import context
from sparse_compile.schedule.steps import Generation, Run, Schedule, warn_of_no_reuse, warn_of_only_dense_steps

MOST_OWN_STEPS = 1000  # of a pipeline that picks its own timesteps, and does not say how many
MOST_BRANCHES = 16  # of one step that are told apart; a transformer called again and again would pile up their state
_STEPPED = object()  # marks a pass whose scheduler counts its turns


class Clock:
    """Follows every pipeline that runs these transformers, each by its own scheduler."""

    def __init__(self, pipe: Any, schedule: Schedule) -> None:
        self.pipe = weakref.ref(pipe)  # a model must not keep the text encoder and the VAE alive
        self.schedule, self.has_warned = schedule, False
        self.passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self.trained: dict[Any, Run] = {}  # by timestep, the runs that a checkpoint around the model may repeat

    def pipeline_call(self) -> Invocation | None:
        return calling_pipeline(lambda x: x is self.pipe() or (not isinstance(x, nn.Module) and _has_timesteps(x)))

    @contextlib.contextmanager
    def tick(self, call: Invocation | None, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Sets the step of the run that is about to start, with these arguments of `forward`."""
        now, timestep = context.current(), _timestep(inputs)
        step = now.step or (self.trained.get(_values(timestep)) if now.is_recomputing else None)
        manager: contextlib.AbstractContextManager[Any]
        if isinstance(step, Run):  # of `Steps`, or of the forward pass
            step.carries &= not now.is_recomputing
            manager = step.again()
        elif not now.is_recomputing and (found := self._follow(call, timestep)):
            manager = found.run()
        else:
            manager = self._outside_any_loop().run(0)
        with manager as run:
            yield
        may_train = torch.is_grad_enabled() or private.is_inside_function()
        if step is None and may_train and (run.reason or not run.carries):
            self.trained = dict([*self.trained.items(), (_values(timestep), run)][-MOST_OWN_STEPS:])

    def _follow(self, call: Invocation | None, timestep: Tensor | None) -> "_Pass | None":
        pipe: Any = call.pipe if call else self.pipe()
        if call and (not _is_set(pipe) or call in self.passes):
            return self._follow_own_timesteps(call, timestep)
        if not _has_timesteps(pipe):
            return None
        now = self.passes.get(pipe.scheduler)
        # Each generation sets new timesteps, even after an interrupt, or else is a new call that counts no steps.
        if now and now.timesteps is pipe.scheduler.timesteps and now.goes_on_in(call):
            if call and now.starts_over(timestep):
                return self._follow_own_timesteps(call, timestep)
            if now.move(pipe, timestep, bool(call)):
                return now
            if not call:  # they are left over from a generation
                return None
        elif not call and getattr(pipe.scheduler, "num_inference_steps", None) is None:
            return None  # they are still those that it was trained with
        loop = read_loop(pipe, timestep, bool(call))
        now = self.passes[pipe.scheduler] = _Pass(loop, self.schedule, call, pipe.scheduler.timesteps)
        return now if now.move(pipe, timestep, bool(call)) else None

    def _follow_own_timesteps(self, call: Invocation, timestep: Tensor | None) -> "_Pass | None":
        """A distilled pipeline visits a few levels of its own. Each new one is a step, and the first starts over."""
        if timestep is None:
            return None
        now = self.passes.get(call)
        if now is None or now.starts_over(timestep) or not now.move(None, timestep, False):
            if now:
                now.finish()
            total, schedule = getattr(call.pipe, "num_timesteps", None), self.schedule
            if not total:
                total, schedule = MOST_OWN_STEPS, _without_an_end(schedule)
            now = self.passes[call] = _Pass(Loop(0, list(range(total))), schedule, call)
            now.move(None, timestep, False)
        return now

    def _outside_any_loop(self) -> Generation:
        if not self.has_warned:
            self.has_warned = True
            warn_of_no_reuse(
                "no scheduler of a pipeline says which step this is, so none is dense either. "
                "In a loop of your own, run the model inside sparse_compile.Steps"
            )
        generation = Generation(Schedule(dense_steps=0), 1)
        generation.reuses, generation.log = False, None
        return generation


class _Pass:
    """One pass down a scheduler's timesteps. A long video has one for each segment."""

    def __init__(self, loop: Loop, schedule: Schedule, call: Invocation | None, timesteps: Any = None) -> None:
        self.loop, self.timesteps, self.call = loop, timesteps, call and weakref.ref(call)
        self.generation = Generation(schedule, loop.steps[-1] + 1, loop.sigmas, flow=loop.flow)
        if call:
            call.at_end.add(self.finish)
        self.place = -1  # the turn of the pipeline's loop
        self.runs = self.runs_before = 0  # of a model in this turn, and in the one before
        self.mark: Any = None  # tells one turn from the next
        self.first: Any = None  # the mark of the first turn

    def finish(self) -> None:
        """Only now is it known how many steps a pipeline with timesteps of its own has run."""
        generation = self.generation
        generation.finish()
        if self.timesteps is None and generation.sparse and generation.index < generation.sparse.start:
            warn_of_only_dense_steps(generation.index + 1)

    def goes_on_in(self, call: Invocation | None) -> bool:
        return call is None or self.mark is _STEPPED or bool(self.call and self.call() is call)

    def starts_over(self, timestep: Tensor | None) -> bool:
        """Says whether a loop that never steps its scheduler has started over, as for the next chunk of a video."""
        return (
            isinstance(self.mark, tuple)
            and isinstance(self.first, tuple)
            and self.mark != self.first == _values(timestep)
        )

    def move(self, pipe: Any, timestep: Tensor | None, is_calling: bool) -> bool:
        """Moves to the turn that is running. Returns False where that is no part of this pass."""
        counted = getattr(getattr(pipe, "scheduler", None), "step_index", None)
        exact = getattr(pipe, "current_timestep", None)
        if counted is not None:
            place = int(counted) - self.loop.begin
            self.mark = _STEPPED
        elif self.mark is _STEPPED:  # the scheduler was reset
            return False
        elif is_calling and exact is not None:  # a new object for each turn, made before any cast rounds it
            place, self.mark = self.place + (exact is not self.mark), exact
        else:
            value = _values(timestep)
            place, self.mark = self.place + (self.place < 0 or value != self.mark), value
        if not max(0, self.place) <= place < len(self.loop.steps):
            return False
        if place != self.place:
            self.first = self.mark if self.place < 0 else self.first
            self.place, self.runs, self.runs_before = place, 0, self.runs
        return True

    @contextlib.contextmanager
    def run(self) -> Iterator[Run]:
        with self.generation.run(self.loop.steps[self.place], branches=(min(self.runs, MOST_BRANCHES),)) as run:
            yield run
        self.runs += 1
        self.generation.count_run(self.place == len(self.loop.steps) - 1, self.runs, self.runs_before)


def _has_timesteps(pipe: Any) -> bool:
    timesteps = getattr(getattr(pipe, "scheduler", None), "timesteps", None)
    return timesteps is not None and len(timesteps) > 0


def _is_set(pipe: Any) -> bool:
    """Says whether the scheduler has a generation's timesteps, and not still all those that it was trained with."""
    if not _has_timesteps(pipe):
        return False
    levels = getattr(getattr(pipe.scheduler, "config", None), "num_train_timesteps", None)
    return getattr(pipe.scheduler, "num_inference_steps", None) is not None or len(pipe.scheduler.timesteps) != levels


def _without_an_end(schedule: Schedule) -> Schedule:
    """A share of the steps, or the last of them, cannot be found in a loop whose length nothing tells."""
    first, last = schedule.dense_counts(1)
    if last or (first, last) != schedule.dense_counts(MOST_OWN_STEPS):
        warnings.warn(
            f"sparse_attn keeps {first} first steps dense and no last ones: this pipeline picks its own timesteps, and "
            "does not say how many. Give 'dense_steps' as a count, or run the model inside sparse_compile.Steps.",
            stacklevel=2,
        )
    return dataclasses.replace(schedule, dense_steps=schedule.dense_steps and first, dense_last_steps=0)


def _values(timestep: Tensor | None) -> tuple[float, ...]:
    return () if timestep is None else tuple(timestep.unique().tolist())


def _timestep(inputs: Mapping[str, Any]) -> Tensor | None:
    given = [inputs[name] for name in TIMESTEPS if inputs.get(name) is not None]
    return torch.as_tensor(given[0]) if given else None
