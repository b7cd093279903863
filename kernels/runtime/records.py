"""The log of attention calls. The ops look for one when they run, so recording needs no recompile."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.pattern import PARTIAL, WHOLE
from ..spec.request import Plan, Request
from . import measure

MAP_SIZE = 96


@dataclasses.dataclass(frozen=True)
class Call:
    """One attention call. The per-head tensors are (batch, heads), on the CPU, and None for a dense call."""

    module: str
    sparse: bool
    density: float = 1.0  # the share of visible query-key pairs that were computed exactly
    estimated_error: float = 0.0  # the mean over heads of the relative L2 error on sampled rows
    reason: str | None = None  # why the call was dense
    path: str | None = None  # "hopper", "portable" or "plain"
    head_density: Tensor | None = dataclasses.field(default=None, repr=False)
    head_estimated_error: Tensor | None = dataclasses.field(default=None, repr=False)
    head_error: Tensor | None = dataclasses.field(default=None, repr=False)  # against dense, with `verify`
    kept_map: Tensor | None = dataclasses.field(default=None, repr=False)  # of the first head, with `verify`

    @property
    def error(self) -> float | None:
        """The mean of `head_error`."""
        return 0.0 if not self.sparse else None if self.head_error is None else float(self.head_error.mean())


@dataclasses.dataclass(eq=False)
class Log:
    verify: bool = False
    calls: list[Call] = dataclasses.field(default_factory=list)


_logs: list[Log] = []  # shared by all threads: autograd recomputes checkpoints on its own


@contextlib.contextmanager
def record(verify: bool = False) -> Iterator[Log]:
    """Log every sparse attention call made inside the block. `verify` also runs each densely, for its true error."""
    log = Log(verify)
    _logs.append(log)
    try:
        yield log
    finally:
        _logs.remove(log)


def add_dense(module: str, reason: str) -> None:
    for log in _logs:
        log.calls.append(Call(module, sparse=False, reason=reason))


def start(module: str) -> "Recorder | None":
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing() if _logs else False
    return Recorder(module) if _logs and not capturing else None


class Recorder:
    """Collects the chunks of one call."""

    def __init__(self, module: str) -> None:
        self.module, self.path = module, ""
        self.parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self.first_head: Any = None  # its pattern

    def add(self, request: Request, plan: Plan, path: str, out: Tensor) -> None:
        self.path = path
        self.parts.append((*measure.count_pairs(plan.problem), measure.sampled_error(request, out)))
        if self.first_head is None:
            self.first_head = plan.problem.blocks[0, :1].clone()

    def finish(self, dense: Callable[[], Tensor], out: Tensor) -> None:
        exact, visible, error = (
            torch.cat([x.flatten() for x in xs]).view(out.shape[:2]).cpu() for xs in zip(*self.parts)
        )
        density, head_density = (exact.sum() / visible.sum()).nan_to_num(1), (exact / visible).nan_to_num(1).float()
        call = Call(self.module, True, float(density), float(error.mean()), None, self.path, head_density, error)
        if any(log.verify for log in _logs):
            kept = ((self.first_head == WHOLE) | (self.first_head == PARTIAL)).float()
            kept = F.adaptive_avg_pool2d(kept, [min(MAP_SIZE, size) for size in kept.shape[1:]])[0]  # type: ignore
            call = dataclasses.replace(call, head_error=measure.head_error(out, dense()).cpu(), kept_map=kept.cpu())
        for log in _logs:
            log.calls.append(call)
