"""Gives each job to the fastest backend that works, and falls back when one fails."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .. import backends
from ..backends import Backend, Name
from ..methods import method_of
from ..planning import Planner
from ..primitives import card
from ..spec.checks import SelfTestError
from ..spec.pattern import WIDE_BLOCKS
from ..spec.precision import INT8, NATIVE, PRECISIONS, Precision
from ..spec.problem import Problem
from ..spec.reasons import DenseFallback, KernelsFailed
from ..spec.request import Plan, Request
from ..spec.summaries import Clusters
from . import self_test, tape

T = TypeVar("T")

# What is known of each variant of a kernel on each device: None once it has passed its test, or why it failed.
verdicts: dict[tuple[torch.device, Name, Hashable], str | None] = {}
forced: list[Name] = []  # shared by all threads, because autograd runs a GPU's backward pass on its own
warming_up: ContextVar[bool] = ContextVar("sparse_attn_warming_up", default=False)


class FallbackWarning(UserWarning):
    """A kernel failed on this device, and a slower one runs instead."""


@dataclasses.dataclass
class _Job(Generic[T]):
    variant: Hashable  # jobs with one variant pass or fail together
    takes: Callable[[Backend], bool]
    test: Callable[[Backend], None]
    run: Callable[[Backend], T]
    needs_kernels: bool = False  # whether dense attention takes over in place of the plain backend
    takes_fp32: bool = False  # whether `takes` decides that. Otherwise fp32 is left to the plain backend
    in_16_bits: Callable[[], tuple[Name, T]] | None = None  # for a job in 8 bits: comes before the plain backend


@contextlib.contextmanager
def only(backend: Name) -> Iterator[None]:
    """For tests and benchmarks: start from this backend, with no self-test and no fallback on an error."""
    forced.append(backend)
    try:
        yield
    finally:
        forced.pop()


def fastest(x: Tensor, dtype: torch.dtype | None = None) -> Name:
    return forced[-1] if forced else backends.available(x.device, dtype or x.dtype)[0]


def needs_kernels(request: Request) -> bool:
    settings = request.settings
    return method_of(settings).stands_for_dense and not settings.with_lse and fastest(request.q) != "plain"


def card_for(x: Tensor) -> card.Card:
    """Returns the card as the portable kernels see it, if they are what attends to `x`."""
    dtype = torch.float16 if x.dtype == torch.float32 else x.dtype
    return card.current() if fastest(x, dtype) == "portable" else card.NO_CARD


def forward(problem: Problem, out: Tensor, lse: Tensor, needs_kernels: bool = False) -> Name:
    """It leaves the precision that ran in the problem."""

    def in_16_bits() -> tuple[Name, None]:
        problem.precision = NATIVE
        return forward(problem, out, lse, needs_kernels), None

    if problem.precision is INT8:
        problem.precision = card_for(problem.q).eight_bits
    job = _Job(
        ("forward", *_variant(problem)),
        lambda backend: backend.takes_forward(problem),
        lambda backend: self_test.check_forward(backend, problem),
        lambda backend: backend.forward(problem, out, lse),
        needs_kernels,
        takes_fp32=True,
        in_16_bits=in_16_bits if problem.precision.quantizes else None,
    )
    return _first_that_works(problem.q, job)[0]


def backward(problem: Problem, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor) -> list[Tensor]:
    job = _Job(
        ("backward", problem.deterministic, *_variant(problem)),
        lambda backend: backend.takes_backward(problem),
        lambda backend: self_test.check_backward(backend, problem),
        lambda backend: backend.backward(problem, out, d_out, lse, d_lse),
        takes_fp32=True,
    )
    return _first_that_works(problem.q, job)[1]


def plan(request: Request) -> Plan:
    if request.settings.precision == INT8.name:
        request = in_precision(request, card_for(request.q).eight_bits)
    method, q, settings = method_of(request.settings), request.q, request.settings
    variant = (method.name, method.variant(request), q.dtype, q.shape[3], request.v.shape[3], settings.block_size)
    stages = (request.target is None, request.carries, PRECISIONS[settings.precision], request.softcap is None)
    return _planned(
        q,
        (*variant, request.mask.kind, bool(settings.protect), bool(request.hints.grid), *stages),
        lambda planner: method.self_test(planner, request),
        lambda planner: method.plan(request, planner),
        needs_kernels(request),
        (lambda: plan(in_precision(request, NATIVE))) if PRECISIONS[settings.precision].quantizes else None,
    )


def in_precision(request: Request, precision: Precision) -> Request:
    return dataclasses.replace(request, settings=dataclasses.replace(request.settings, precision=precision.name))


def completed(request: Request) -> Request:
    """Returns the request with the settings that suit its sizes, and with its target on the device."""
    settings, target = method_of(request.settings).for_inputs(request), None
    if settings.target_error is not None:
        target = request.q.new_full((1,), settings.target_error * request.hints.strictness, dtype=torch.float32)
    request = dataclasses.replace(request, settings=settings, target=target)
    return in_precision(request, INT8) if _defaults_to_8_bits(request) else request


def _defaults_to_8_bits(request: Request) -> bool:
    """Only where probes measure the rounding, which they do for the output alone. Training needs the log-sum-exp."""
    settings = request.settings
    is_measured = request.target is not None and request.k.shape[2] > WIDE_BLOCKS[1] and not settings.with_lse
    return settings.precision is None and is_measured and card_for(request.q).speed_up > 1


def solve(request: Request, out: Tensor, lse: Tensor) -> tuple[Plan, Name]:
    """Plans a completed request, and fills `out` and `lse`."""
    made, is_optional = plan(request), needs_kernels(request)
    if made.native is not None:
        forward(dataclasses.replace(made.problem, precision=NATIVE, active=made.native), out, lse, is_optional)
        made.problem.active = ~made.native
    path = forward(made.problem, out, lse, is_optional)
    return made.finish(out, lse)._replace(native=made.native) if made.finish else made, path


def add_summary_gradients(
    problem: Problem, clusters: Clusters, fitted: Tensor | None, rows: list[Tensor], gradients: list[Tensor]
) -> None:
    parts = (problem.slope is None, problem.softcap is None)
    _planned(
        problem.q,
        ("summary_gradients", problem.q.dtype, problem.head_sizes, problem.block_size, *parts),
        lambda planner: self_test.check_summary_gradients(planner, problem),
        lambda planner: planner.add_summary_gradients(problem, clusters, fitted, rows, gradients),
    )


def mark_index(q: Tensor, index: Tensor, counts: Tensor | None, states: Tensor) -> Tensor:
    return _planned(
        q,
        "mark_index",
        lambda planner: self_test.check_marking(planner, q.device),
        lambda planner: planner.mark_index(index, counts, states),
    )


def token_scores(visual: Tensor, text: Tensor, kept: Tensor, scale: float) -> Tensor:
    return _planned(
        text,
        ("token_scores", text.dtype),
        lambda planner: self_test.check_token_scores(planner, text),
        lambda planner: planner.token_scores(visual, text, kept, scale),
    )


def _variant(problem: Problem) -> tuple[Hashable, ...]:
    sizes = (problem.q.shape[3], problem.v.shape[3], problem.block_size)
    parts = (
        part is None
        for part in (problem.summaries, problem.slope, problem.active, problem.shares, problem.narrow_blocks)
    )
    return problem.q.dtype, *sizes, problem.precision, *parts, problem.mask.kind, problem.softcap is None


def _planned(
    x: Tensor,
    variant: Hashable,
    test: Callable[[Planner], None],
    run: Callable[[Planner], T],
    needs_kernels: bool = False,
    in_16_bits: Callable[[], T] | None = None,
) -> T:
    def planner(backend: Backend) -> Planner:
        assert backend.planner is not None
        return backend.planner

    job = _Job(variant, lambda b: b.planner is not None, lambda b: test(planner(b)), lambda b: run(planner(b)))
    job.needs_kernels, job.in_16_bits = needs_kernels, (lambda: ("portable", in_16_bits())) if in_16_bits else None
    return _first_that_works(x, job)[1]


def _first_that_works(x: Tensor, job: _Job[T]) -> tuple[Name, T]:
    """An error counts against a kernel only once another backend has done the job. Otherwise it is the caller's."""
    if forced:
        name = forced[-1] if job.takes(backends.load(forced[-1])) else "portable"
        return name, job.run(backends.load(name))
    errors: dict[Name, Exception] = {}
    names = backends.available(x.device, torch.float16 if job.takes_fp32 and x.dtype == torch.float32 else x.dtype)
    for name in names:
        if verdicts.get((x.device, name, job.variant)):
            continue
        if name == "plain" and job.in_16_bits and len(names) > 1:
            return _without_8_bits(x.device, job, errors)
        if name == "plain" and job.needs_kernels:
            _report(x.device, job.variant, errors)
            raise DenseFallback(KernelsFailed(verdicts.get((x.device, names[-2], job.variant))))
        try:
            if not job.takes(backend := backends.load(name)):
                continue
            _test_once(x, backend, job)
            result = job.run(backend)
        except Exception as error:  # a compiler or a driver can fail in any way
            if name == "plain" or isinstance(error, torch.OutOfMemoryError) or warming_up.get():
                raise
            errors[name] = error
            continue
        _report(x.device, job.variant, errors)
        return name, result
    raise AssertionError("the plain backend takes every job")


def _without_8_bits(device: torch.device, job: _Job[T], errors: dict[Name, Exception]) -> tuple[Name, T]:
    assert job.in_16_bits is not None
    try:
        result = job.in_16_bits()
    except DenseFallback:
        _report(device, job.variant, errors)
        raise
    _report(device, job.variant, errors, "in 8 bits on {}, so 16 bits take over")
    return result


def _test_once(x: Tensor, backend: Backend, job: _Job[T]) -> None:
    key = (x.device, backend.name, job.variant)
    if backend.name == "plain":  # the others are tested against it
        if warming_up.get():
            raise SelfTestError("the plain backend has no kernel to compile")
        tape.spoil()
    elif key not in verdicts and warming_up.get():
        with contextlib.suppress(SelfTestError):  # no kernel runs, so it fails
            job.test(backend)
    elif key not in verdicts and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        tape.spoil()
        job.test(backend)
        verdicts[key] = None


def _report(
    device: torch.device,
    variant: Hashable,
    errors: dict[Name, Exception],
    outcome: str = "on {}, so a slower way takes over",
) -> None:
    for name, error in errors.items():
        known = any(found and key[:2] == (device, name) for key, found in verdicts.items())
        verdicts[device, name, variant] = reason = f"{type(error).__name__}: {str(error)[-400:]}"
        tape.spoil()
        if not known:
            message = f"sparse_attn: the {name} kernels failed {outcome.format(device)}. {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
