"""Tells the context's observers of each call, and measures it for those that ask."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.pattern import FULL, PARTIAL, SKIP
from ..spec.precision import NATIVE
from ..spec.problem import Problem
from ..spec.reasons import Reason
from ..spec.request import Plan, Request
from . import context, measure, timing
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


def timed(*arguments: Any) -> contextlib.AbstractContextManager[None]:
    """Does `timing.timed` where an observer may ask for the time."""
    return timing.timed(*arguments) if _observers() else contextlib.nullcontext()


def add_dense(module: str, reason: Reason, work: timing.Work | None = None) -> None:
    for observer in _observers():
        stopwatch = timing.running()
        observer.add(_call(module, sparse=False, reason=reason, work=stopwatch.work if stopwatch else work))


def is_logging() -> bool:
    return any(isinstance(observer, Log) for observer in _observers())


def add_left(module: str, reason: Reason, work: timing.Work | None = None) -> None:
    """Tells the logs of dense attention that a graph runs with no op of ours."""
    for log in _observers():
        if isinstance(log, Log) and log.is_open:
            log.left.append(_call(module, sparse=False, reason=reason, work=work))


def start(module: str) -> "Recorder | None":
    """Returns a recorder if an observer wants this sparse call measured."""
    details = {observer: observer.wants(module) for observer in _observers_of_sparse()}
    return Recorder(_sparse_call(module), details) if any(details.values()) else None


def add_unmeasured(module: str) -> None:
    """Notes a sparse call that had no recorder, once it can no longer fall back."""
    for observer in _observers_of_sparse():
        observer.add(_sparse_call(module))


def _observers_of_sparse() -> tuple[Observer, ...]:
    observers = _observers()
    return () if observers and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing() else observers


def _sparse_call(module: str) -> Call:
    return _call(module, sparse=True, density=math.nan, estimated_error=math.nan, measured=False)


def _observers() -> tuple[Observer, ...]:
    return (*context.current().observers, *_everywhere)


def _call(module: str, **facts: Any) -> Call:
    step = context.current().step
    return Call(module, step=step.index if step else None, **facts)


class Figures(NamedTuple):
    """What is counted in each chunk of a call. Tensors are (batch, heads, ...)."""

    exact_pairs: Any
    visible_pairs: Any
    kept_map: Any  # with `verify`
    stays_native: Any  # where probes chose each head's precision


class Recorder:
    """Measures one call. Observers hear of it at `finish`, so one that falls back is told once."""

    def __init__(self, call: Call, details: dict[Observer, Detail]) -> None:
        self.call, self.details, self.detail, self.path = call, details, max(details.values()), ""
        self.precision = NATIVE

    def figures(self, plan: Plan, path: str) -> dict[str, Tensor]:
        """Returns the fields of one chunk's `Figures`."""
        self.path, self.precision, problem = path, plan.problem.precision, plan.problem
        count = _count_blocks if problem.mask.depends_on_query and self.detail < Detail.HEADS else measure.count_pairs
        found = dict(zip(Figures._fields, count(problem)))
        if plan.native is not None:
            found["stays_native"] = plan.native
        if self.detail == Detail.TRUTH:
            size: Any = [min(MAP_SIZE, length) for length in problem.blocks.shape[2:]]
            found["kept_map"] = F.adaptive_avg_pool2d(_is_exact(problem.blocks).float(), size)
        return found

    def finish(self, request: Request, found: Figures, out: Tensor, dense: Callable[[Request], Tensor]) -> None:
        if self.detail >= Detail.HEADS and (stopwatch := timing.running()):
            stopwatch.stop()  # a record's own work is no cost of sparsity, as that of a log which is always on is
        exact, visible = found.exact_pairs, found.visible_pairs
        error = (
            measure.by_chunk(measure.sampled_error, request, out)
            if self.detail >= Detail.ERROR
            else torch.zeros_like(exact)
        )
        density = (exact.sum() / visible.sum()).nan_to_num(1)
        figures = torch.stack([density, error.mean().double(), _visited(request, visible)])
        layout = context.current().layout_of(request)
        call = dataclasses.replace(self.call, path=self.path, precision=self.precision.name, layout=layout)
        if self.detail >= Detail.HEADS:
            read: Any = dict(zip(("density", "estimated_error", "visited"), figures.tolist()))
            read |= {"head_density": (exact / visible).nan_to_num(1).float().cpu(), "head_estimated_error": error.cpu()}
            read["head_bits"] = bits = torch.full(exact.shape[:2], self.precision.score_bits, device="cpu")
            if found.stays_native is not None:
                bits.masked_fill_(found.stays_native.cpu(), NATIVE.score_bits)
            call = dataclasses.replace(call, measured=True, **read)
        if self.detail == Detail.TRUTH:
            true_error = measure.by_chunk(functools.partial(measure.true_error, dense), request, out).cpu()
            call = dataclasses.replace(call, head_error=true_error, kept_map=found.kept_map[0, 0].cpu())
        for observer, detail in self.details.items():
            observer.add(call, figures if detail and not call.measured else None)


def _visited(request: Request, visible: Tensor) -> Tensor:
    """SDPA visits every pair under a mask. flash-attn and FlexAttention, whose calls ask for `with_lse`, skip."""
    if not (request.mask.may_pack and request.settings.with_lse):
        return visible.new_ones(())
    pairs = request.q.shape[2] * request.k.shape[2] / (2 if request.mask.causal else 1)
    return (visible.mean() / pairs).clamp(1 / pairs, 1)


def _is_exact(blocks: Tensor) -> Tensor:
    return (blocks == FULL) | (blocks == PARTIAL)


def _count_blocks(problem: Problem) -> tuple[Tensor, Tensor]:
    """Does `measure.count_pairs` in whole blocks. To look inside the partial ones, that synchronises with the GPU."""
    blocks = problem.blocks
    states = problem.mask.block_states(problem.query_slots, problem.k.shape[2], problem.block_size, blocks.device)
    visible = (states != SKIP).expand_as(blocks)
    exact, pairs = _is_exact(blocks) & visible, math.prod(problem.block_size)
    return exact.sum((2, 3)).double() * pairs, visible.sum((2, 3)).double() * pairs
