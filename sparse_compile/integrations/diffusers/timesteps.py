"""Reads the steps of a pipeline's loop, and their noise levels, from its scheduler."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Loop(NamedTuple):
    begin: int  # the first turn's place among the scheduler's timesteps
    steps: list[int]  # the step that each turn belongs to
    sigmas: list[float] | None = None
    flow: bool | None = None


def read_loop(pipe: Any, timestep: Tensor | None, is_calling: bool) -> Loop:
    """`timestep` is what the model is given in the first turn. A pipeline that is not calling has stale attributes."""
    scheduler = pipe.scheduler
    timesteps = torch.as_tensor(scheduler.timesteps).tolist()
    turns = getattr(pipe, "num_timesteps", None) if is_calling else None
    by_frame = getattr(getattr(pipe, "current_timestep", None), "ndim", 0) > 0
    if turns and turns > len(timesteps) and by_frame:
        return Loop(0, list(range(turns)))  # diffusion forcing with frames that lag: no one level holds for a step
    begin, order = _begin(scheduler, timesteps, timestep, turns), getattr(scheduler, "order", 1)
    levels, flow = _levels(scheduler, timesteps)
    if turns and order == 1:
        timesteps = timesteps[: begin + turns]

    # A second-order sampler's turns come in pairs. Heun's second is at the next step's level, and counts with that.
    marks = timesteps if levels is None or order > 1 else levels
    starts = [begin]
    for turn in range(begin + order, len(timesteps), order):
        if marks[turn] != marks[starts[-1]]:
            starts.append(turn - 1 if order > 1 and marks[turn] == marks[turn - 1] else turn)
    steps = list(itertools.accumulate(int(turn in starts[1:]) for turn in range(begin, len(timesteps))))
    return Loop(begin, steps, levels and [levels[turn] for turn in starts] + levels[len(timesteps) :][:1], flow)


def _begin(scheduler: Any, timesteps: list[float], timestep: Tensor | None, turns: int | None) -> int:
    """Image to image starts part of the way in, which only some pipelines tell their scheduler."""
    if (told := getattr(scheduler, "begin_index", None)) is not None:
        return min(int(told), len(timesteps) - 1)
    counted = len(timesteps) - turns if turns and turns <= len(timesteps) else 0
    if timestep is None or not timestep.numel():
        return counted
    level, rounding = float(timestep.max()), torch.finfo(timestep.dtype).eps if timestep.is_floating_point() else 0

    def is_at(turn: int) -> bool:
        return any(abs(timesteps[turn] / scale - level) <= rounding * level for scale in (1, 1000))  # or from 0 to 1

    # A loop with fewer turns than timesteps may also stop early, and one that does not count them may start anywhere.
    return next(filter(is_at, (counted, 0) if turns else range(len(timesteps))), counted)


def _levels(scheduler: Any, timesteps: list[float]) -> tuple[list[float] | None, bool | None]:
    """Returns the sigma of each turn and any final one, and whether they are a flow's."""
    sigmas, kept = getattr(scheduler, "sigmas", None), getattr(scheduler, "alphas_cumprod", None)
    if sigmas is not None and 0 <= len(sigmas) - len(timesteps) <= 3:
        levels = torch.as_tensor(sigmas).tolist()
        flow = False if kept is not None and not getattr(scheduler.config, "use_flow_sigmas", False) else None
    elif kept is not None and all(0 <= t < len(kept) for t in timesteps):  # DDIM and its kin
        alphas = kept.cpu()[[int(t) for t in timesteps]].double()
        levels, flow = ((1 - alphas).sqrt() / (alphas.sqrt() + (1 - alphas).sqrt())).tolist(), True
    else:
        return None, None
    return (levels, flow) if all(0 <= level < torch.inf for level in levels) else (None, None)
