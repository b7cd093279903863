"""Writes down the ops and kernels that a function launches, with each tensor as a view of a numbered storage."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .. import private
from ..spec.launches import watcher

ALLOCATIONS = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_zeros")


@dataclasses.dataclass(frozen=True)
class View:
    storage: int
    dtype: torch.dtype
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """Stands for one of Triton's tensor descriptors."""

    kind: Any
    fields: dict[str, Any]
    base: View


class Launch(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    named: dict[str, Any]
    used: set[int]  # storages
    made: dict[int, int]  # the new storage of each result that has one
    by_address: bool  # whether addresses will do for tensors
    may_write: bool = True  # to the storages that it uses


class Tape(private.ThreadMode):
    """Sees PyTorch's ops as a dispatch mode, and our kernels as their watcher."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.first_views: list[View] = []  # by storage, and the inputs come first
        self.sizes: dict[int, int] = {}  # in bytes, of the storages that come from ALLOCATIONS
        self.zeroed: set[int] = set()
        self.repeatable = True  # until a tensor comes from elsewhere, or the host reads one
        self._numbers: dict[StorageWeakRef, int] = {}
        for x in inputs:
            self._add(x)
        self.inputs = len(self.first_views)

    def __enter__(self) -> "Tape":
        self._token = watcher.set(self)
        return super().__enter__()

    def __exit__(self, *_: Any) -> None:
        super().__exit__()
        watcher.reset(self._token)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        launch = self._launch(op, args, kwargs or {}, by_address=False)
        result = op(*args, **kwargs or {})
        for i, x in enumerate(result if isinstance(result, (tuple, list)) else [result]):
            if not isinstance(x, Tensor):
                self.repeatable = False
            elif _storage(x) not in self._numbers:
                launch.made[i] = self._add(x)
        if op.overloadpacket.__name__ in ALLOCATIONS:
            self.sizes[launch.made[0]] = result.untyped_storage().nbytes()
            kind = {"dtype": result.dtype, "device": result.device}  # with these it needs no tensor as a model
            if op is torch.ops.aten.new_zeros.default:
                self.zeroed.add(launch.made[0])
                launch = Launch(torch.zeros, (result.shape,), kind, set(), launch.made, False)
            else:
                launch = Launch(torch.empty_strided, (result.shape, result.stride()), kind, set(), launch.made, False)
        self.launches.append(launch._replace(may_write=private.schema(op).is_mutable))
        return result

    def __call__(self, kernel: Any, programs: int, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        with self.paused():  # Triton's interpreter runs ops of its own
            compiled = kernel[(programs,)](*arguments, **named)
        if compiled is None:  # interpreted
            self.launches.append(self._launch(kernel[(programs,)], arguments, named, by_address=False))
        else:
            rest = [named[name] for name in kernel.arg_names[len(arguments) :]]
            self.launches.append(self._launch(_launcher(compiled, programs), (*arguments, *rest), {}, by_address=True))

    def view(self, x: Tensor) -> View:
        self.repeatable &= _storage(x) in self._numbers
        return View(self._numbers.get(_storage(x), 0), x.dtype, int(x.storage_offset()), x.shape, x.stride())

    def _launch(self, function: Any, arguments: Any, named: dict[str, Any], by_address: bool) -> Launch:
        used: set[int] = set()

        def describe(x: Any) -> Any:
            if isinstance(x, Tensor):
                used.add((view := self.view(x)).storage)
                return view
            if isinstance(x, (tuple, list)) and not isinstance(x, torch.Size):
                return tuple.__new__(type(x) if isinstance(x, tuple) else tuple, map(describe, x))
            if hasattr(x, "block_shape"):
                return Descriptor(type(x), vars(x) | {"base": None}, describe(x.base))
            return x

        return Launch(
            function, describe(arguments), {name: describe(x) for name, x in named.items()}, used, {}, by_address
        )

    def _add(self, x: Tensor) -> int:
        self._numbers[_storage(x)] = len(self.first_views)
        self.first_views.append(self.view(x))
        return len(self.first_views) - 1


def _launcher(compiled: Any, programs: int) -> Callable[..., Callable[[], None]]:
    """Binds a kernel that has run before to a stream and arguments. Like Inductor, it leaves out Triton's hooks."""
    run, rest = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    return lambda stream, arguments: functools.partial(run, programs, 1, 1, stream, *rest, *arguments)


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def spoil() -> None:
    """What is running must not be repeated from a tape, if one is being written."""
    if isinstance(tape := watcher.get(), Tape):
        tape.repeatable = False
