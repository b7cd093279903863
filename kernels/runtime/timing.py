"""What a sparse call took, and what dense attention would have taken. Neither slows the run.

A call is timed by two events on its stream, which are read with the report. Dense attention is timed only then, once
for each kind of call, on a small problem of random numbers.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import private
from ..spec.lengths import SOFTMAX_CHANNELS
from . import dispatch, first_call

GPU_PROBE = (8, 16384)  # heads and tokens: enough to fill an H100, in 64 MiB
CPU_PROBE_TOKENS = 4096
PROBE_RUNS = 3  # the fastest counts, so a saving is rather too low than too high


class Work(NamedTuple):
    """The size and kind of one call."""

    device: torch.device
    dtype: torch.dtype
    heads: int  # in the whole batch
    queries: int
    keys: int
    head_size: int
    is_causal: bool = False
    is_masked: bool = False  # SDPA would get a mask, and so take a slower kernel
    dense_speed: float = 1.0  # of the host's dense kernel, over SDPA's

    @property
    def pairs(self) -> int:
        return self.heads * self.queries * self.keys

    @property
    def weight(self) -> float:
        """Is in proportion to the time of dense attention."""
        return self.pairs * (self.head_size + SOFTMAX_CHANNELS) / (2 if self.is_causal else 1)

    @staticmethod
    def of(query: Tensor, key: Tensor, is_causal: bool = False, is_masked: bool = False) -> "Work":
        *leading, queries, head_size = query.shape
        return Work(
            query.device, query.dtype, math.prod(leading), queries, key.shape[-2], head_size, is_causal, is_masked
        )

    def dense_seconds(self) -> float:
        """Estimates the dense kernel's time. It is NaN where that cannot be known."""
        if not self.pairs:
            return math.nan
        heads, tokens = GPU_PROBE if self.device.type == "cuda" else (torch.get_num_threads(), CPU_PROBE_TOKENS)
        queries, keys = min(tokens, self.queries), min(tokens, self.keys)
        probe = self._replace(heads=min(heads, math.ceil(self.pairs / (queries * keys))), queries=queries, keys=keys)
        try:
            return _probe(probe._replace(dense_speed=1.0)) * self.pairs / probe.pairs / self.dense_speed
        except torch.OutOfMemoryError:
            return math.nan


class Stopwatch:
    """Starts when it is made. On a GPU it times the current stream, and only `seconds` waits for that."""

    def __init__(self, work: Work) -> None:
        self.work, self._kinds, self.has_compiled = work, _kinds_compiled(), False
        self._start, self._end = self._now(), None

    def stop(self) -> None:
        """Keeps the time of its first call."""
        if self._end is None:
            self._end, self.has_compiled = self._now(), _kinds_compiled() != self._kinds

    def seconds(self) -> float:
        if self._end is None:
            return math.nan
        if self.work.device.type != "cuda":
            return self._end - self._start
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000

    def _now(self) -> Any:
        if self.work.device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self.work.device).record_event(torch.cuda.Event(enable_timing=True))


_running: ContextVar[Stopwatch | None] = ContextVar("sparse_attn_stopwatch", default=None)
running: Callable[[], Stopwatch | None] = _running.get  # that of the op's body which this thread is in


@contextlib.contextmanager
def timed(query: Tensor, key: Tensor, mask: Tensor | None, labels: Tensor | None, is_causal: bool) -> Iterator[None]:
    """Times the body of an op, given its arguments. An event in a CUDA graph has no time."""
    if query.dim() != 4 or key.dim() != 4 or (query.is_cuda and torch.cuda.is_current_stream_capturing()):
        yield
        return
    stopwatch = Stopwatch(Work.of(query, key, is_causal, mask is not None or labels is not None))
    token = _running.set(stopwatch)
    try:
        yield
    finally:
        _running.reset(token)
        stopwatch.stop()


def _kinds_compiled() -> int:
    return len(first_call.prepared) + len(dispatch.verdicts)


@functools.lru_cache(maxsize=256)
def _probe(work: Work) -> float:
    """Another thread has none of the caller's modes, such as the one with which `enable` takes SDPA's calls."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_time_sdpa, work).result()


def _time_sdpa(work: Work) -> float:
    shape, generator = (1, work.heads, max(work.queries, work.keys), work.head_size), torch.Generator(work.device)
    x = torch.randn(shape, generator=generator, dtype=work.dtype, device=work.device)
    q, k = x[:, :, : work.queries], x[:, :, : work.keys]
    mask = x.new_zeros(1, 1, 1, work.keys) if work.is_masked and not work.is_causal else None
    stopwatches = []
    for _ in range(PROBE_RUNS):
        stopwatches.append(Stopwatch(work))
        private.sdpa(q, k, k, mask, 0.0, work.is_causal, scale=1 / work.head_size)
        stopwatches[-1].stop()
    return min(stopwatch.seconds() for stopwatch in stopwatches)
