"""Repeats a call's launches on new tensors, without the Python that worked them out.

That Python takes over a millisecond, and on a narrow model the card finishes sooner. A CUDA graph would skip it too,
but a graph fixes its addresses and keeps its memory. A replay does neither, and a graph can still capture it.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import private
from ..spec.pattern import cdiv
from ..spec.request import Request, Tensors
from ..spec.settings import Settings
from . import dispatch
from .tape import Descriptor, Launch, Tape, View

LARGEST = 2**27  # elements of q or k. A larger call hides the host's time, and its workspace matters more
MOST_SIGNATURES = 256
MOST_BINDINGS = 16
ALIGNMENT = 256  # bytes
WORKSPACE, STREAM = -1, -2  # their numbers among a frame's `starts`

known: dict[Hashable, "Replay | None"] = {}  # None after a first call, which may compile kernels and test them


def call(function: Callable[[], Tensors], request: Request, others: Mapping[str, Tensor | None]) -> Tensors:
    """`function()`, which reads the request and the other tensors, or a replay of it where that can serve."""
    q, k, settings, backend = request.q, request.k, request.settings, dispatch.fastest(request.q)
    if backend == "plain" or settings.replay is False or max(q.numel(), k.numel()) > LARGEST:
        return function()
    carried = request.carried._asdict() if request.carried else {}
    given = {"q": q, "k": k, "v": request.v, "prior": request.prior, "target": request.target}
    given |= {**vars(request.mask), **carried, **others}
    hints = request.hints._replace(strictness=1.0)
    options = (backend, q.device, _without_target(settings), request.scale, request.mask.causal, hints, request.carries)
    inputs = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    return run(function, (*options, request.is_trusted, request.softcap), inputs)


@functools.lru_cache(maxsize=MOST_SIGNATURES)
def _without_target(settings: Settings) -> Settings:
    return dataclasses.replace(settings, target_error=None)


def run(function: Callable[[], Tensors], options: Hashable, inputs: Tensors) -> Tensors:
    """`function()`, whose launches must follow from `options` and the geometry of `inputs`, which are all it reads."""
    starts = [_start(x) for x in inputs.values()]
    geometry = [
        (name, x.dtype, x.shape, x.stride(), x.storage_offset(), start % 16, starts.index(start))
        for (name, x), start in zip(inputs.items(), starts)
    ]
    key = (options, *geometry)
    if (replay := known.get(key)) is not None:
        return replay(inputs.values(), starts) if replay.valid else function()
    if key not in known or not private.has_thread_modes():
        if len(known) >= MOST_SIGNATURES:
            known.clear()
        results, known[key] = function(), None
        return results
    with Tape(inputs.values()) as tape:
        results = function()
    known[key] = Replay(tape, results, next(iter(inputs.values())).device)
    return results


class _Frame(NamedTuple):
    """The storages of one replay, by number."""

    tensors: dict[int, Tensor]
    starts: dict[int, int]


class _Address(int):
    def data_ptr(self) -> int:
        return int(self)


class Replay:
    """Storages that only kernels touch become parts of one workspace, in which those that start at zero come first."""

    def __init__(self, tape: Tape, results: Tensors, device: torch.device) -> None:
        views = {name: tape.view(x) for name, x in results.items()}
        self.valid, self.device, self.first_views = tape.repeatable, device, tape.first_views
        needed = {view.storage for view in views.values()}.union(range(tape.inputs))
        launches = _without_dead(tape.launches, needed)
        apart = needed.union(*(launch.used for launch in launches if not launch.by_address))
        self.offsets, self.size, self.zeroed = _laid_out(tape, launches, tape.sizes.keys() - apart)

        self.results = {name: self._binder(view, False) for name, view in views.items()}
        self.launches: list[tuple[Callable[[_Frame], None], set[int]]] = []  # each with the storages that it uses last
        for launch in reversed(launches):
            if launch.made.get(0) not in self.offsets:
                touched = launch.used.union(launch.made.values())
                run = self._kernel(launch) if launch.by_address else self._op(launch)
                self.launches.insert(0, (run, touched - needed - self.offsets.keys()))
                needed |= touched

    def __call__(self, inputs: Iterable[Tensor], starts: list[int]) -> Tensors:
        workspace = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        if self.zeroed:
            workspace[: self.zeroed].zero_()
        frame = _Frame(dict(enumerate(inputs)), dict(enumerate(starts)))
        frame.starts[WORKSPACE] = workspace.data_ptr()
        frame.starts[STREAM] = torch.cuda.current_stream(self.device.index).cuda_stream if workspace.is_cuda else 0
        for launch, finished in self.launches:
            launch(frame)
            for storage in finished:
                del frame.tensors[storage]
        return {name: bind(frame) for name, bind in self.results.items()}

    def _kernel(self, launch: Launch) -> Callable[[_Frame], None]:
        """The allocator hands out the same few addresses again and again, so bound arguments are worth keeping."""
        addresses = operator.itemgetter(STREAM, WORKSPACE, *launch.used - self.offsets.keys())
        bind, bound = self._binder(launch.arguments, True), dict[Any, Any]()

        def run(frame: _Frame) -> None:
            if (start := bound.get(key := addresses(frame.starts))) is None:
                if len(bound) >= MOST_BINDINGS:
                    bound.clear()
                start = bound[key] = launch.function(frame.starts[STREAM], bind(frame))
            start()

        return run

    def _op(self, launch: Launch) -> Callable[[_Frame], None]:
        arguments = self._binder(launch.arguments, False) or (lambda frame: launch.arguments)
        named = [(name, bind) for name, x in launch.named.items() if (bind := self._binder(x, False))]

        def run(frame: _Frame) -> None:
            result = launch.function(*arguments(frame), **launch.named | {name: bind(frame) for name, bind in named})
            for i, storage in launch.made.items():
                x = frame.tensors[storage] = result if isinstance(result, Tensor) else result[i]
                frame.starts[storage] = _start(x)

        return run

    def _binder(self, x: Any, by_address: bool) -> Any:
        """A function from a frame to the argument that `x` describes, or None where `x` holds no tensor."""
        if isinstance(x, View) and by_address:
            storage = WORKSPACE if x.storage in self.offsets else x.storage
            offset = self.offsets.get(x.storage, 0) + x.offset * x.dtype.itemsize
            return lambda frame: frame.starts[storage] + offset
        if isinstance(x, View):
            if x == self.first_views[x.storage]:
                return lambda frame: frame.tensors[x.storage]
            return lambda frame: _view_of(frame.tensors[x.storage], x)
        if isinstance(x, Descriptor):
            address = self._binder(x.base, True)
            return lambda frame: _descriptor(x, address(frame))
        if not isinstance(x, tuple) or not any(parts := [self._binder(item, by_address) for item in x]):
            return None
        return lambda frame: tuple.__new__(type(x), [bind(frame) if bind else item for item, bind in zip(x, parts)])


def _without_dead(launches: list[Launch], needed: set[int]) -> list[Launch]:
    """Leaves out views, and whatever writes only to storages that nothing reads after it."""
    live, needed = list[Launch](), set(needed)
    for launch in reversed(launches):
        if not needed.isdisjoint([*launch.made.values(), *(launch.used if launch.may_write else ())]):
            live.insert(0, launch)
            needed |= launch.used
    return live


def _laid_out(tape: Tape, launches: list[Launch], storages: Collection[int]) -> tuple[dict[int, int], int, int]:
    """Returns each storage's offset in a workspace, its size, and that of its front, which starts at zero.

    Storages that no launch needs at the same time share memory. The largest are placed first.
    """
    lives: dict[int, range] = {}
    for i, launch in enumerate(launches):
        for storage in launch.used:
            lives[storage] = range(0 if storage in tape.zeroed else lives.get(storage, [i])[0], i + 1)
    placed: dict[int, range] = {}
    for storage in sorted(storages, key=lambda storage: (storage not in tape.zeroed, -tape.sizes[storage])):
        start, size, life = 0, cdiv(tape.sizes[storage], ALIGNMENT) * ALIGNMENT, {*lives.get(storage, ())}
        for taken in sorted(
            (x for other, x in placed.items() if life & {*lives.get(other, ())}), key=lambda x: x.start
        ):
            start = start if start + size <= taken.start else max(start, taken.stop)
        placed[storage] = range(start, start + size)
    size, zeroed = (max((placed[x].stop for x in placed.keys() & some), default=0) for some in (placed, tape.zeroed))
    return {storage: x.start for storage, x in placed.items()}, size, zeroed


def _start(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _view_of(x: Tensor, view: View) -> Tensor:
    if x.dtype == view.dtype:
        return x.as_strided(view.shape, view.strides, view.offset)
    return x.new_empty(0, dtype=view.dtype).set_(x.untyped_storage(), view.offset, view.shape, view.strides)


def _descriptor(model: Descriptor, address: int) -> Any:
    descriptor = object.__new__(model.kind)  # its constructor would check the same fields again
    vars(descriptor).update(model.fields, base=_Address(address))
    return descriptor
