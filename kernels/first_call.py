"""Compiles a new kind of call's kernels side by side, after a rehearsal has found which it and its self-tests need."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels import paths, self_test
from sparse_compile.kernels.methods import choose
from sparse_compile.kernels.methods.request import Request
from sparse_compile.kernels.tape import ALLOCATIONS, ThreadMode

THREADS = 12

prepared: set[Hashable] = set()


def prepare(request: Request, out: Tensor, lse: Tensor) -> None:
    q, settings = request.q, request.settings
    kind = (q.device, q.dtype, q.shape[3], out.shape[3], settings.preset, settings.block_size, settings.precision)
    if kind in prepared or paths.forced or not q.is_cuda or not paths.sound_kernels(q):
        return
    if torch.cuda.is_current_stream_capturing():
        return
    prepared.add(kind)
    with contextlib.suppress(Exception):  # the real call meets the same error, and reports it
        _compile(rehearse(dataclasses.replace(request, memory=None), out, lse), q.device)


def rehearse(request: Request, out: Tensor, lse: Tensor) -> list[Callable[[], Any]]:
    """For each kernel that the call would launch, a function that compiles it. None runs, so the self-tests fail."""
    steps = paths.module("portable", "steps")
    with paths.module("portable", "launch").withheld() as compilers, _ZeroedAllocations():
        with contextlib.suppress(self_test.SelfTestError):
            self_test.check_steps(steps, request)
        problem = choose.plan(request, steps).problem
        is_hopper = paths.sound_kernels(request.q) == "hopper" and paths.module("hopper", "forward").supports(problem)
        forward = paths.module("hopper" if is_hopper else "portable", "forward").forward
        with contextlib.suppress(self_test.SelfTestError):
            self_test.check_attention("forward", forward, problem)
        forward(problem, out, lse)
    return compilers


class _ZeroedAllocations(ThreadMode):
    """Ops index with what the kernels would have written."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        return result.zero_() if op.overloadpacket.__name__ in ALLOCATIONS else result


def _compile(compilers: list[Callable[[], Any]], device: torch.device) -> None:
    import triton

    with ThreadPoolExecutor(THREADS, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            for compiler in compilers:
                compiler()
        # Asking a kernel for a grid builds its launcher, for which Triton 3.6 runs a C compiler.
        list(pool.map(lambda kernel: kernel[1, 1, 1], {compiler() for compiler in compilers}))
