"""Tells the open records and the running tallies of each call. The ops look for them when they run: no recompile."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.pattern import PARTIAL, SKIP, WHOLE
from ..spec.problem import Problem
from ..spec.request import Plan, Request
from . import measure, steps, tally
from .calls import Call, table

MAP_SIZE = 96


@dataclasses.dataclass(eq=False, repr=False)
class Log:
    verify: bool = False
    calls: list[Call] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return table(self.calls)


_logs: list[Log] = []  # shared by all threads: autograd recomputes checkpoints on its own


@contextlib.contextmanager
def record(verify: bool = False) -> Iterator[Log]:
    """Log the calls that any thread makes during the block. `verify` runs each densely too, for its error."""
    log = Log(verify)
    _logs.append(log)
    try:
        yield log
    finally:
        _logs.remove(log)


def add_dense(module: str, reason: str) -> None:
    if (tallies := tally.current.get()) or _logs:
        call = Call(module, sparse=False, reason=reason, step=_step())
        for log in _logs:
            log.calls.append(call)
        for counter in tallies:
            counter.add(call)


def start(module: str) -> "Recorder | None":
    """Notes a sparse call. One that nobody wants measured gets no recorder, and so can be replayed."""
    tallies = tally.current.get()
    if not (tallies or _logs) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return None
    due = [counter for counter in tallies if counter.is_due(module) or _logs]
    for counter in tallies:
        if counter not in due:
            counter.add_sparse(module, _step())
    return Recorder(module, list(_logs), due) if due or _logs else None


def _step() -> int | None:
    return getattr(steps.current.get(), "index", None)


class Recorder:
    """Collects the chunks of one call. For a tally alone, it never waits for the card."""

    def __init__(self, module: str, logs: list[Log], tallies: list[tally.Tally]) -> None:
        self.module, self.logs, self.tallies, self.path = module, logs, tallies, ""
        self.verify = any(log.verify for log in logs)
        self.parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self.first_head: Any = None  # its pattern
        self.real: list[Tensor] = []  # (heads, queries) of each chunk, where some queries are padding

    def add(self, request: Request, plan: Plan, path: str, out: Tensor) -> None:
        self.path, problem = path, plan.problem
        count = _count_blocks if problem.mask.depends_on_query and not self.logs else measure.count_pairs
        wants_error = self.logs or any(counter.errors for counter in self.tallies)
        error = measure.sampled_error(request, out) if wants_error else out.new_zeros(out.shape[:2])
        self.parts.append((*count(problem), error))
        if self.verify and self.first_head is None:
            self.first_head = problem.blocks[0, :1].clone()
        if self.verify and (real := measure.real_queries(request)) is not None:
            self.real.append(real[:, None].expand(out.shape[:3]).flatten(0, 1))

    def finish(self, dense: Callable[[], Tensor], out: Tensor) -> None:
        exact, visible, error = (torch.cat([x.flatten() for x in xs]).view(out.shape[:2]) for xs in zip(*self.parts))
        figures = torch.stack([(exact.sum() / visible.sum()).nan_to_num(1), error.mean().double()])
        for counter in self.tallies:
            counter.add_sparse(self.module, _step(), figures)
        if not self.logs:
            return
        (density, mean_error), head_density = figures.tolist(), (exact / visible).nan_to_num(1).float().cpu()
        call = Call(self.module, True, density, mean_error, None, self.path, head_density, error.cpu(), step=_step())
        if self.verify:
            kept = _is_exact(self.first_head).float()
            kept = F.adaptive_avg_pool2d(kept, [min(MAP_SIZE, size) for size in kept.shape[1:]])[0]  # type: ignore
            got, want = out, dense()
            if self.real:
                real = torch.cat(self.real).view(*out.shape[:3], 1)
                got, want = got.where(real, 0), want.where(real, 0)
            call = dataclasses.replace(call, head_error=measure.head_error(got, want).cpu(), kept_map=kept.cpu())
        for log in self.logs:
            log.calls.append(call)


def _is_exact(blocks: Tensor) -> Tensor:
    return (blocks == WHOLE) | (blocks == PARTIAL)


def _count_blocks(problem: Problem) -> tuple[Tensor, Tensor]:
    """`measure.count_pairs` in whole blocks. To look inside the partial ones, that waits for the card."""
    blocks = problem.blocks
    states = problem.mask.block_states(problem.query_slots, problem.k.shape[2], problem.block_size, blocks.device)
    visible = (states != SKIP).expand_as(blocks)
    return (_is_exact(blocks) & visible).sum((2, 3)).double(), visible.sum((2, 3)).double()
