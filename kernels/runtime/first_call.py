"""Compiles a new kind of call's kernels side by side, after a warm-up has found which it and its self-tests need."""

import contextlib
import functools
import re
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .. import private
from ..methods import method_of
from ..spec.launches import watcher
from ..spec.request import Request
from . import dispatch
from .tape import ALLOCATIONS

THREADS = 6  # tracing holds the GIL, so with more of them the longest kernel only starts later

prepared: set[Hashable] = set()


def prepare(job: str, request: Request, function: Callable[[], Any]) -> None:
    """`function` does the named job for the request, and changes nothing but the outputs that the real call fills."""
    q, settings = request.q, request.settings
    sizes = (q.shape[3], request.v.shape[3], settings.block_size)
    variant = method_of(settings).variant(request)
    stages = (settings.preset, variant, settings.precision, request.target is None, request.carries)
    kind = (job, q.device, q.dtype, *sizes, *stages, request.mask.kind, request.hints.grid, request.softcap is None)
    if kind in prepared or dispatch.forced or dispatch.fastest(q) == "plain" or not private.has_thread_modes():
        return
    if not q.is_cuda or torch.cuda.is_current_stream_capturing():
        return
    prepared.add(kind)
    with contextlib.suppress(Exception):  # the real call meets the same error, and reports it
        _compile(warm_up(function), q.device)


def warm_up(function: Callable[[], Any]) -> list[Callable[[], Any]]:
    """For each kernel that `function` would launch, a function that compiles it and returns it. None of them runs."""
    compilers: list[Callable[[], Any]] = []

    def withhold(kernel: Any, programs: int, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        compilers.append(functools.partial(kernel.run, *arguments, grid=(programs,), warmup=True, **named))

    tokens = watcher.set(withhold), dispatch.warming_up.set(True)
    try:
        with _ZeroedAllocations():
            function()
    finally:
        watcher.reset(tokens[0])
        dispatch.warming_up.reset(tokens[1])
    return compilers


class _ZeroedAllocations(private.ThreadMode):
    """Ops index with what the kernels would have written."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        return result.zero_() if op.overloadpacket.__name__ in ALLOCATIONS else result


def _is_quick(compiler: Any) -> bool:
    """The attention kernels take longest to compile."""
    return not re.search("forward|backward", compiler.func.__self__.__name__)


def _compile(compilers: list[Callable[[], Any]], device: torch.device) -> None:
    import triton

    with ThreadPoolExecutor(THREADS, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            for compiler in sorted(compilers, key=_is_quick):
                compiler()
    # Asking a kernel for a grid builds its launcher, for which Triton 3.6 runs a C compiler.
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        list(pool.map(lambda kernel: kernel[1, 1, 1], {compiler() for compiler in compilers}))
