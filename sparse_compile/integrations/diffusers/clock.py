"""Follows a diffusers pipeline's steps and guidance branches from the timesteps that its transformers are given."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparse_compile.schedule import Steps

MOST_BRANCHES = 16  # of one step that carry state; a transformer called again and again would pile it up


class Clock:
    def __init__(self, pipe: Any, schedule: Mapping[str, Any]) -> None:
        """`schedule` has the keyword arguments of `Steps`."""
        self.pipe, self.schedule = pipe, schedule
        self.timesteps: Any = None
        self.timestep: Tensor | None = None
        self.steps = Steps(1, **schedule)  # this checks the schedule
        self.total = self.index = self.branch = 0

    def tick(self, inputs: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
        """The context of the run that is about to start, with these arguments of `forward`."""
        scheduler = getattr(self.pipe, "scheduler", None)
        timesteps, timestep = getattr(scheduler, "timesteps", None), _timestep(inputs, scheduler)
        if timesteps is not self.timesteps:  # every generation sets new ones, also after an interruption
            self.timesteps, self.total = timesteps, _step_count(self.pipe, timesteps)
            self.index = self.branch = 0
            self.steps = Steps(max(1, self.total), **self.schedule)
        elif self.timestep is not None and torch.equal(timestep, self.timestep.to(timestep.device)):
            self.branch += 1
        else:
            self.index, self.branch = self.index + 1, 0
        self.timestep = timestep.clone()
        if self.index >= self.total:  # the transformer is being used on its own
            return Steps(1, dense_steps=0).step(0)
        steps = self.steps if self.branch < MOST_BRANCHES else Steps(self.total, **self.schedule)
        return steps.step(self.index, self.branch)


def _timestep(inputs: Mapping[str, Any], scheduler: Any) -> Tensor:
    given = [inputs[name] for name in ("timestep", "timesteps", "t") if inputs.get(name) is not None]
    return torch.as_tensor(given[0] if given else getattr(scheduler, "step_index", None) or 0)


def _step_count(pipe: Any, timesteps: Any) -> int:
    """Heun's scheduler lists a timestep twice. Both runs belong to one step, as guidance branches do."""
    if timesteps is None:
        return 0
    # Image-to-image starts part of the way in, which only some schedulers are told.
    if hasattr(pipe.scheduler, "begin_index"):
        ahead = timesteps[pipe.scheduler.begin_index or 0 :]
    else:
        ahead = timesteps[-getattr(pipe, "num_timesteps", 0) :]
    return len(torch.as_tensor(ahead).unique_consecutive())
