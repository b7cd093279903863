"""Where an attention call is: one immutable value, which hosts update and the ops read when they run.

No graph holds it, so a new step, layout or observer never recompiles. A checkpoint's recomputation gets the value that
its forward pass had, on whichever thread it runs.
"""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import private
from ..methods import method_of
from ..spec.layout import Layout, UnusedLayoutWarning
from ..spec.reasons import Conditioning, Reason
from ..spec.request import Hints, Request
from ..spec.settings import Settings
from .carried import Slot
from .observers import Observer

# From the settings of a call that would go sparse to those that it runs with, or to None for a dense call. It must
# leave the shape of the pattern as it is.
Override = Callable[[Settings], Settings | None]


class Advice(NamedTuple):
    """How one call of the op is to run."""

    module: str  # its whole path
    settings: Settings  # which may differ from the graph's, but not in the shape of the pattern
    reason: Reason | None = None  # why it stays dense
    hints: Hints = Hints()
    slot: Slot | None = None  # None reuses nothing


class Step(Protocol):
    """One run of a model in a denoising step."""

    index: int
    carries: bool  # whether its calls use the state of earlier steps

    @property
    def reason(self) -> Reason | None:
        """Says why all its attention stays dense."""

    def guard(self, settings: Settings) -> Reason | None:
        """Says why attention with these settings stays dense."""

    def advise(self, advice: Advice, context: "Context", query: Tensor, key: Tensor, value: Tensor) -> Advice:
        """Adds the step's strictness and the call's slot. The op asks once for each call."""


class Layer(Protocol):
    """A module under `enable`, with its options."""

    def catching(self, layout: Layout | None) -> contextlib.AbstractContextManager[Any]:
        """Takes the attention that this thread calls inside the block."""


class Context(NamedTuple):
    model: Hashable = None  # the model that is running, where a host knows it
    module: str = ""  # the path of the innermost enabled module that is running eagerly
    layer: Layer | None = None  # that module's options
    selection: Callable[[str], Reason | None] | None = None  # from a path to why the user wants it dense
    moved: Mapping[str, tuple[str, Reason | None]] | None = None  # a shared graph's paths, as they are in this block
    layout: Layout | None = None  # of the model's main attention
    layout_at: Callable[[int], Layout | None] | None = None  # of a call with any number of keys
    is_of_a_condition: Callable[[int, int], bool] | None = None  # from a call's numbers of queries and keys
    dense_speed: float = 1.0  # of the host's dense kernel, over SDPA's
    step: Step | None = None
    override: Override | None = None
    observers: tuple[Observer, ...] = ()
    is_decided: bool = False  # a call that was left dense is running, and nothing may take it a second time
    is_recomputing: bool = False
    trains: bool = False  # this repeats a pass that ran as training, though it had no gradients

    def verdict(self, module: str) -> tuple[str, Reason | None]:
        """Returns the whole path of `module`, which is as much as a graph knew, and why attention there is dense."""
        module, reason = self.moved.get(module, (module, None)) if self.moved else (module, None)
        path = module[1:] if module.startswith(".") else ".".join(filter(None, (self.module, module)))
        reason = reason or (self.selection(path) if self.selection else None)
        return path, reason or (self.step.reason if self.step else None)

    def advise(self, module: str, settings: Settings, query: Tensor, key: Tensor, value: Tensor) -> Advice:
        """Settles one call of the op. A trained selection is part of the model, so no step or layout changes it."""
        path, reason = self.verdict(module)
        advice, queries, keys = Advice(path, settings), query.shape[2], key.shape[2]
        if not settings.trained:
            layout = self.layout_at(keys) if self.layout_at else self.layout
            layout = layout if layout and keys == layout.tokens else None
            if self.is_of_a_condition and self.is_of_a_condition(queries, keys):
                reason = Conditioning()
            hints = _hints(settings, layout, keys) if queries == keys else Hints()
            hints = hints._replace(dense_speed=self.dense_speed)
            advice = Advice(path, _with_spans(settings, layout) if layout else settings, reason, hints)
        return self.step.advise(advice, self, query, key, value) if self.step else advice

    def layout_of(self, request: Request) -> Layout | None:
        """Returns what a call ran with, which may be empty. None where it has nothing and is no denoiser's."""
        settings, tokens = request.settings, request.k.shape[2]
        start, grid = settings.spans[0][:2] if settings.spans else (request.hints.grid_start, request.hints.grid)
        is_expected = grid or settings.protect or settings.references or self.layout_at or self.step
        return Layout(tokens, start, grid, settings.protect, settings.references) if is_expected else None


_current: ContextVar[Context] = ContextVar("sparse_attn_context", default=Context())  # noqa: B039
current = _current.get


class updated:
    """Changes these fields of the context inside a block. It is a class because a generator is slow to enter."""

    def __init__(self, **changes: Any) -> None:
        self.changes = changes

    def __enter__(self) -> None:
        keep_for_backward()
        self.token = _current.set(current()._replace(**self.changes))

    def __exit__(self, *_: Any) -> None:
        _current.reset(self.token)


def observed_by(*observers: Observer) -> contextlib.AbstractContextManager[None]:
    return updated(observers=_joined(current().observers, observers))


def all_dense(settings: Settings) -> None:
    """An override that makes every call dense, also a trained layer's and one that lists its own blocks."""


def keep_for_backward() -> None:
    """Gives the context to the backward pass of each autograd.Function that is running and has none yet.

    A reentrant checkpoint is such a Function, and so is a compiled graph, which may recompute. Every change of the
    context and every attention call comes here first, so the context is still the one that the Function started in.
    """
    private.require("attention")
    for function in private.running_functions():
        if private.is_differentiated(function):
            then = _for_recomputation()._replace(trains=True)
            private.around_backward(function, functools.partial(_resumed, then, private.is_checkpoint(function)))


def _for_recomputation() -> Context:
    """Later steps change what a generation carries, so a run that may be recomputed stops using it."""
    if step := current().step:
        step.carries = False
    return current()._replace(is_recomputing=True)


@contextlib.contextmanager
def _resumed(then: Context, catches: bool) -> Iterator[None]:
    token = _current.set(then._replace(observers=_joined(then.observers, current().observers)))
    try:
        with then.layer.catching(then.layout) if then.layer and catches else contextlib.nullcontext():
            yield
    finally:
        _current.reset(token)


def _joined(first: tuple[Observer, ...], second: tuple[Observer, ...]) -> tuple[Observer, ...]:
    return tuple(dict.fromkeys(first + second))


def _hints(settings: Settings, layout: Layout | None, tokens: int) -> Hints:
    """The option `grid` comes before the layout's. A method that needs its grid has checked that it fits."""
    if settings.grid and (end := (start := settings.grid_start or 0) + math.prod(settings.grid)) <= tokens:
        return Hints(settings.grid, start)
    if settings.grid:
        why = f"it ends at token {end:,}, and this attention has {tokens:,}. Count the tokens after patching"
        warnings.warn(f"sparse_attn did not use the option 'grid': {why}.", UnusedLayoutWarning, stacklevel=1)
    return Hints(layout.grid, layout.grid_start) if layout else Hints()


def _with_spans(settings: Settings, layout: Layout) -> Settings:
    """Leaves out the grid, which may shape the pattern and so is settled before the op runs."""
    found = method_of(settings).layout_options(layout)
    unset = [key for key in found if getattr(settings, key) in (None, ()) and not key.startswith("grid")]
    return dataclasses.replace(settings, **{key: found[key] for key in unset})


def _recomputing_here(recompute: Callable[..., Any]) -> Callable[..., Any]:
    if not torch.is_grad_enabled() or private.is_tracing():
        return recompute
    then = _for_recomputation()

    def run(*args: Any) -> Any:
        with _resumed(then, catches=True):
            return recompute(*args)

    return run


def _notice_checkpoint() -> None:
    """Its attention may run on another thread, from which `keep_for_backward` would not find it."""
    if current() != Context():
        keep_for_backward()


private.wrap_recomputations(_recomputing_here)  # those of checkpoints that are not reentrant
private.before_reentrant_checkpoints(_notice_checkpoint)
