"""Repeats a call's launches on new tensors, without the Python that worked them out.

That Python takes over a millisecond, and on a narrow model the card finishes sooner. A CUDA graph would skip it too,
but a graph fixes its addresses and keeps its memory. A replay does neither, and a graph can still capture it.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_compile.kernels.pattern import cdiv
from sparse_compile.kernels.tape import Descriptor, Launch, Tape, View

Tensors = dict[str, Tensor]

MOST_SIGNATURES = 256
ALIGNMENT = 256  # bytes

known: dict[Hashable, "Replay | None"] = {}  # None after a first call, which may compile kernels and test them


def run(function: Callable[[], Tensors], options: Hashable, inputs: Tensors) -> Tensors:
    """`function()`, whose launches must follow from `options` and the geometry of `inputs`, which are all it reads."""
    starts = [_start(x) for x in inputs.values()]
    geometry = [
        (name, x.dtype, x.shape, x.stride(), x.storage_offset(), start % 16, starts.index(start))
        for (name, x), start in zip(inputs.items(), starts)
    ]
    key = (options, *geometry)
    if (replay := known.get(key)) is not None:
        return replay(_Frame(dict(enumerate(inputs.values())), dict(enumerate(starts)))) if replay.valid else function()
    if key not in known:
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
    """Storages that only kernels touch become parts of one allocation."""

    def __init__(self, tape: Tape, results: Tensors, device: torch.device) -> None:
        views = {name: tape.view(x) for name, x in results.items()}
        self.valid, self.device, self.first_views = tape.repeatable, device, tape.first_views
        kept = {view.storage for view in views.values()}
        needed_whole = kept.union(*(launch.used for launch in tape.launches if not launch.by_address))
        self.size, self.offsets = 0, {}
        for storage, size in tape.sizes.items():
            if storage not in needed_whole:
                self.offsets[storage] = self.size
                self.size += cdiv(size, ALIGNMENT) * ALIGNMENT

        self.results = {name: self._binder(view, False) for name, view in views.items()}
        self.steps: list[Callable[[_Frame], None]] = []
        for launch in reversed(tape.launches):
            if launch.made.get(0) not in self.offsets:
                touched = launch.used.union(launch.made.values())
                self.steps.insert(0, self._step(launch, touched - kept - self.offsets.keys()))
                kept |= touched

    def __call__(self, frame: _Frame) -> Tensors:
        workspace = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        start = workspace.data_ptr()
        frame.starts.update({storage: start + offset for storage, offset in self.offsets.items()})
        for step in self.steps:
            step(frame)
        return {name: bind(frame) for name, bind in self.results.items()}

    def _step(self, launch: Launch, last_used: set[int]) -> Callable[[_Frame], None]:
        function, fixed, made = launch.function, launch.named, launch.made.items()
        arguments = self._binder(launch.arguments, launch.by_address) or (lambda frame: launch.arguments)
        named = [(name, bind) for name, x in fixed.items() if (bind := self._binder(x, launch.by_address))]

        def step(frame: _Frame) -> None:
            result = function(
                *arguments(frame), **(fixed | {name: bind(frame) for name, bind in named} if named else fixed)
            )
            for i, storage in made:
                x = frame.tensors[storage] = result if isinstance(result, Tensor) else result[i]
                frame.starts[storage] = _start(x)
            for storage in last_used:
                del frame.tensors[storage]

        return step

    def _binder(self, x: Any, by_address: bool) -> Any:
        """A function from a frame to the argument that `x` describes, or None where `x` holds no tensor."""
        if isinstance(x, View):
            storage, offset = x.storage, x.offset * x.dtype.itemsize
            if by_address:
                return lambda frame: frame.starts[storage] + offset
            if x == self.first_views[storage]:
                return lambda frame: frame.tensors[storage]
            return lambda frame: _view_of(frame.tensors[storage], x)
        if isinstance(x, Descriptor):
            address = self._binder(x.base, True)
            return lambda frame: _descriptor(x, address(frame))
        if not isinstance(x, tuple):
            return None
        parts = [(i, bind) for i, item in enumerate(x) if (bind := self._binder(item, by_address))]

        def bind_parts(frame: _Frame) -> Any:
            items = list(x)
            for i, bind in parts:
                items[i] = bind(frame)
            return tuple.__new__(type(x), items)

        return bind_parts if parts else None


def _start(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _view_of(x: Tensor, view: View) -> Tensor:
    return x.new_empty(0, dtype=view.dtype).set_(x.untyped_storage(), view.offset, view.shape, view.strides)


def _descriptor(model: Descriptor, address: int) -> Any:
    descriptor = object.__new__(model.kind)  # its constructor would check the same fields again
    vars(descriptor).update(model.fields, base=_Address(address))
    return descriptor
