"""Tells the context's observers of each call, and measures it for those that ask."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.pattern import PARTIAL, SKIP, WHOLE
from ..spec.problem import Problem
from ..spec.reasons import Reason
from ..spec.request import Plan, Request
from . import context, measure
from .calls import Call
from .observers import Detail, Log, Observer

MAP_SIZE = 96

_everywhere: list[Observer] = []  # those that hear of every thread's calls


@contextlib.contextmanager
def record(verify: bool = False, all_threads: bool = False) -> Iterator[Log]:
    """Logs the attention calls that are made inside the block, and their recomputations by checkpoints.

    It causes no recompile, but waits for the GPU after each sparse call.

    Args:
        verify: Also run each sparse call densely, for its true error.
        all_threads: Log the calls of every thread in the process, and not only this one's.

    Example:
        >>> with sc.record() as log:
        ...     model(inputs)
        >>> print(log)  # a row for each layer. `log.calls` has each call
    """
    log = Log(Detail.TRUTH if verify else Detail.HEADS)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, log, "is_open", False)
        if all_threads:
            _everywhere.append(log)
            stack.callback(_everywhere.remove, log)
        else:
            stack.enter_context(context.observed_by(log))
        yield log


def add_dense(module: str, reason: Reason) -> None:
    for observer in _observers():
        observer.add(_call(module, sparse=False, reason=reason))


def start(module: str) -> "Recorder | None":
    """Notes a sparse call, and returns a recorder if an observer wants it measured."""
    if not (observers := _observers()) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return None
    call = _call(module, sparse=True, density=math.nan, estimated_error=math.nan, measured=False)
    details = {observer: observer.wants(module) for observer in observers}
    if any(details.values()):
        return Recorder(call, details)
    for observer in observers:
        observer.add(call)
    return None


def _observers() -> tuple[Observer, ...]:
    return (*context.current().observers, *_everywhere)


def _call(module: str, **facts: Any) -> Call:
    step = context.current().step
    return Call(module, step=step.index if step else None, **facts)


class Recorder:
    """Measures the chunks of one call. Observers hear of it at `finish`, so one that falls back is told once."""

    def __init__(self, call: Call, details: dict[Observer, Detail]) -> None:
        self.call, self.details, self.detail, self.path = call, details, max(details.values()), ""
        self.parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self.first_head: Any = None  # its pattern
        self.real: list[Tensor] = []  # (heads, queries) of each chunk, where some queries are padding

    def add(self, request: Request, plan: Plan, path: str, out: Tensor) -> None:
        self.path, problem = path, plan.problem
        count = _count_blocks if problem.mask.depends_on_query and self.detail < Detail.HEADS else measure.count_pairs
        error = measure.sampled_error(request, out) if self.detail >= Detail.ERROR else out.new_zeros(out.shape[:2])
        self.parts.append((*count(problem), error))
        if self.detail == Detail.TRUTH and self.first_head is None:
            self.first_head = problem.blocks[0, :1].clone()
        if self.detail == Detail.TRUTH and (real := measure.real_queries(request)) is not None:
            self.real.append(real[:, None].expand(out.shape[:3]).flatten(0, 1))

    def finish(self, dense: Callable[[], Tensor], out: Tensor) -> None:
        exact, visible, error = (torch.cat([x.flatten() for x in xs]).view(out.shape[:2]) for xs in zip(*self.parts))
        figures = torch.stack([(exact.sum() / visible.sum()).nan_to_num(1), error.mean().double()])
        call = dataclasses.replace(self.call, path=self.path)
        if self.detail >= Detail.HEADS:
            (density, mean_error), head_density = figures.tolist(), (exact / visible).nan_to_num(1).float().cpu()
            heads: Any = {"head_density": head_density, "head_estimated_error": error.cpu()}
            call = dataclasses.replace(call, density=density, estimated_error=mean_error, measured=True, **heads)
        if self.detail == Detail.TRUTH:
            call = self._verified(call, out, dense())
        for observer, detail in self.details.items():
            observer.add(call, figures if detail and not call.measured else None)

    def _verified(self, call: Call, got: Tensor, want: Tensor) -> Call:
        kept = _is_exact(self.first_head).float()
        kept = F.adaptive_avg_pool2d(kept, [min(MAP_SIZE, size) for size in kept.shape[1:]])[0]  # type: ignore
        if self.real:
            real = torch.cat(self.real).view(*got.shape[:3], 1)
            got, want = got.where(real, 0), want.where(real, 0)
        return dataclasses.replace(call, head_error=measure.head_error(got, want).cpu(), kept_map=kept.cpu())


def _is_exact(blocks: Tensor) -> Tensor:
    return (blocks == WHOLE) | (blocks == PARTIAL)


def _count_blocks(problem: Problem) -> tuple[Tensor, Tensor]:
    """Does `measure.count_pairs` in whole blocks. To look inside the partial ones, that synchronises with the GPU."""
    blocks = problem.blocks
    states = problem.mask.block_states(problem.query_slots, problem.k.shape[2], problem.block_size, blocks.device)
    visible = (states != SKIP).expand_as(blocks)
    return (_is_exact(blocks) & visible).sum((2, 3)).double(), visible.sum((2, 3)).double()
