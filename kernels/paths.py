"""Chooses among the Hopper kernels, the portable kernels and plain PyTorch, and falls back when one fails."""

import contextlib
import functools
import importlib
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparse_compile.kernels import self_test
from sparse_compile.kernels.methods import choose
from sparse_compile.kernels.methods.request import Plan, Request
from sparse_compile.kernels.pattern import Problem

T = TypeVar("T")

failures: dict[tuple[torch.device, str, Hashable], str | None] = {}  # None once a variant has passed its test
forced: list[str] = []


class FallbackWarning(UserWarning):
    """A kernel failed on this device, and a slower one runs instead."""


@contextlib.contextmanager
def only(path: str) -> Iterator[None]:
    """For tests and benchmarks: start from this path, with no self-test and no fallback on an error."""
    forced.append(path)
    try:
        yield
    finally:
        forced.pop()


@functools.cache
def available(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The paths for these inputs, fastest first."""
    if device.type != "cuda" or torch.version.hip or dtype not in (torch.bfloat16, torch.float16):
        return ("plain",)
    major = torch.cuda.get_device_capability(device)[0]
    return ("hopper", "portable", "plain") if major == 9 else ("portable", "plain") if major >= 8 else ("plain",)


@functools.cache
def module(path: str, job: str) -> Any:
    """Imported on first use: the ops must register where Triton is missing or has changed."""
    if job == "steps":
        return types.SimpleNamespace(**{name: module(path, name) for name in choose.STEPS})
    name = "attention" if path == "plain" and job in ("forward", "backward", "lists") else job
    return importlib.import_module(f"sparse_compile.kernels.{path}.{name}")


def sound_kernels(x: Tensor) -> str | None:
    """The fastest path for `x`, if it is made of kernels and none has failed. Such a call never waits for the card."""
    path = forced[-1] if forced else available(x.device, x.dtype)[0]
    return None if path == "plain" or any(failures.values()) else path


def forward(problem: Problem, out: Tensor, lse: Tensor) -> str:
    """Returns the name of the path that ran."""
    return _attend("forward", problem, out, lse)[0]


def backward(problem: Problem, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor) -> list[Tensor]:
    return _attend("backward", problem, out, d_out, lse, d_lse)[1]


def plan(request: Request) -> Plan:
    is_auto, q = request.settings.preset == "auto", request.q
    return _first_that_works(
        q,
        ("plan", is_auto, q.dtype, q.shape[3], request.v.shape[3], request.settings.block_size),
        suits=lambda path: path != "hopper",
        test=lambda path: self_test.check_steps(module(path, "steps"), request),
        run=lambda path: choose.plan(request, module(path, "steps")),
    )[1]


def mark_index(q: Tensor, index: Tensor, counts: Tensor | None, states: Tensor) -> Tensor:
    return _first_that_works(
        q,
        "index",
        suits=lambda path: path != "hopper",
        test=lambda path: self_test.check_marking(module(path, "lists").mark_index, q.device),
        run=lambda path: module(path, "lists").mark_index(index, counts, states),
    )[1]


def token_scores(visual: Tensor, text: Tensor, kept: Tensor, scale: float) -> Tensor:
    return _first_that_works(
        text,
        ("token_scores", text.dtype),
        suits=lambda path: path != "hopper",
        test=lambda path: self_test.check_token_scores(module(path, "token_scores").token_scores, text),
        run=lambda path: module(path, "token_scores").token_scores(visual, text, kept, scale),
    )[1]


def _attend(job: str, problem: Problem, *tensors: Tensor) -> tuple[str, Any]:
    variant = (job, problem.q.dtype, problem.q.shape[3], problem.v.shape[3], problem.block_size, problem.int8)
    return _first_that_works(
        problem.q,
        (*variant, problem.summaries is None),
        suits=lambda path: path != "hopper" or module(path, job).supports(problem),
        test=lambda path: self_test.check_attention(job, getattr(module(path, job), job), problem),
        run=lambda path: getattr(module(path, job), job)(problem, *tensors),
    )


def _first_that_works(
    x: Tensor, variant: Hashable, suits: Callable[[str], bool], test: Callable[[str], None], run: Callable[[str], T]
) -> tuple[str, T]:
    if forced:
        path = forced[-1] if suits(forced[-1]) else "portable"
        return path, run(path)
    for path in available(x.device, x.dtype)[:-1]:
        key = (x.device, path, variant)
        if failures.get(key):
            continue
        try:
            if not suits(path):
                continue
            if key not in failures and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
                test(path)
                failures[key] = None
            return path, run(path)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler or a driver can fail in any way
            _report(key, f"{type(error).__name__}: {str(error)[-400:]}")
    return "plain", run("plain")


def _report(key: tuple[torch.device, str, Hashable], reason: str) -> None:
    device, path, _ = key
    known = any(found and other[:2] == (device, path) for other, found in failures.items())
    failures[key] = reason
    if not known:
        message = f"sparse_attn: the {path} kernels failed on {device}, so the next path takes over. {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
