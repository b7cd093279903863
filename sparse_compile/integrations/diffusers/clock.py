"""Tells the schedule where a diffusers pipeline is in its loop."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparse_compile.callers import calling_objects
from sparse_compile.integrations.diffusers.timesteps import read_loop
from sparse_compile.kernels.runtime import steps
from sparse_compile.schedule.steps import Generation, Run, Schedule, warn_of_no_reuse

MOST_BRANCHES = 16  # of one step that are told apart; a transformer called again and again would pile up their state
_STEPPED = object()  # marks a pass whose scheduler counts its turns


class Clock:
    """Follows every pipeline that runs these transformers, each by its own scheduler."""

    def __init__(self, pipe: Any, schedule: Schedule) -> None:
        self.pipe, self.schedule, self.has_warned = pipe, schedule, False
        self.passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Clock, (None, self.schedule)  # a copy of a transformer does not take its pipeline along

    def tick(self, model: nn.Module, inputs: Mapping[str, Any], **facts: Any) -> contextlib.AbstractContextManager[Run]:
        """The context of the run that is about to start, with these arguments of `forward`."""
        caller = next((x for x in calling_objects() if not isinstance(x, nn.Module) and _has_timesteps(x)), None)
        if caller is None and isinstance(outer := steps.current.get(), Run):  # a loop of the user's own
            return outer.generation.run(outer.index, model=model, branches=outer.branches, **facts)
        if now := self._follow(self.pipe if caller is None else caller, _timestep(inputs), caller is not None):
            return now.run(model=model, **facts)
        return self._outside_any_loop().run(0, model=model, **facts)

    def _follow(self, pipe: Any, timestep: Tensor | None, is_calling: bool) -> "_Pass | None":
        if not _has_timesteps(pipe):
            return None
        now = self.passes.get(pipe.scheduler)
        if now and now.timesteps is pipe.scheduler.timesteps:  # each generation sets new ones, even after an interrupt
            if now.move(pipe, timestep, is_calling):
                return now
            if not is_calling:  # they are left over from a generation
                return None
        elif not is_calling and getattr(pipe.scheduler, "num_inference_steps", None) is None:
            return None  # they are still those that it was trained with
        now = self.passes[pipe.scheduler] = _Pass(pipe, timestep, is_calling, self.schedule)
        return now if now.move(pipe, timestep, is_calling) else None

    def _outside_any_loop(self) -> Generation:
        if not self.has_warned:
            self.has_warned = True
            warn_of_no_reuse(
                "no scheduler of a pipeline says which step this is, so none is dense either. "
                "In a loop of your own, run the model inside sparse_compile.Steps"
            )
        generation = Generation(Schedule(dense_steps=0), 1)
        generation.reuses, generation.tally = False, None
        return generation


class _Pass:
    """One pass down a scheduler's timesteps. A long video has one for each segment."""

    def __init__(self, pipe: Any, timestep: Tensor | None, is_calling: bool, schedule: Schedule) -> None:
        self.timesteps, self.loop = pipe.scheduler.timesteps, read_loop(pipe, timestep, is_calling)
        self.generation = Generation(schedule, self.loop.steps[-1] + 1, self.loop.sigmas, flow=self.loop.flow)
        self.place = -1  # the turn of the pipeline's loop
        self.runs = self.runs_before = 0  # of a model in this turn, and in the one before
        self.mark: Any = None

    def move(self, pipe: Any, timestep: Tensor | None, is_calling: bool) -> bool:
        """To the turn that is running. False where that is no part of this pass."""
        counted, exact = getattr(pipe.scheduler, "step_index", None), getattr(pipe, "current_timestep", None)
        if counted is not None:
            place = int(counted) - self.loop.begin
            self.mark = _STEPPED
        elif self.mark is _STEPPED:  # the scheduler was reset
            return False
        elif is_calling and exact is not None:  # a new object for each turn, made before any cast rounds it
            place, self.mark = self.place + (exact is not self.mark), exact
        else:
            value = None if timestep is None else timestep.unique().tolist()
            place, self.mark = self.place + (self.place < 0 or value != self.mark), value
        if not max(0, self.place) <= place < len(self.loop.steps):
            return False
        if place != self.place:
            self.place, self.runs, self.runs_before = place, 0, self.runs
        return True

    @contextlib.contextmanager
    def run(self, **facts: Any) -> Iterator[Run]:
        with self.generation.run(
            self.loop.steps[self.place], branches=(min(self.runs, MOST_BRANCHES),), **facts
        ) as run:
            yield run
        self.runs += 1
        self.generation.count_run(self.place == len(self.loop.steps) - 1, self.runs, self.runs_before)


def _has_timesteps(pipe: Any) -> bool:
    timesteps = getattr(getattr(pipe, "scheduler", None), "timesteps", None)
    return timesteps is not None and len(timesteps) > 0


def _timestep(inputs: Mapping[str, Any]) -> Tensor | None:
    given = [inputs[name] for name in ("timestep", "timesteps", "t") if inputs.get(name) is not None]
    return torch.as_tensor(given[0]) if given else None
