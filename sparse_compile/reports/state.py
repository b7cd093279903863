"""Puts back what running a model changes in it, so that looking at a model leaves it as it was."""

import collections
import contextlib
import copy
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from sparse_compile.kernels import private

LARGEST_COPIED = 2**22  # elements. A larger tensor is copied only if the model writes to it: all would not fit
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, collections.deque, set)

_written = WeakTensorKeyDictionary()  # the parameters that a run was seen to write to


class BetweenGraphs(private.TorchDispatchMode):
    """A mode under which Dynamo still compiles."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class Keeper(BetweenGraphs):
    """Restores a module, a function's modules or a pipeline after each run. All its copies are in the CPU's memory.

    As a mode, it copies a parameter just before the first op that writes to it. That slows a run and sees nothing
    inside Inductor's kernels, so one eager run has it on, and later runs copy those parameters beforehand.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.is_pipeline = model, not isinstance(model, nn.Module) and hasattr(model, "components")
        self.values: list[tuple[Tensor, Tensor]] = []
        self.uncopied: dict[int, list[Tensor]] = {}  # by storage

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for target in filter(_is_plain, private.written_by(func, args, kwargs or {})):
            for x in filter(_is_plain, self.uncopied.pop(storage := private.storage_of(target), ())):
                if private.storage_of(x) == storage:  # offloading frees a storage, whose number is then used again
                    _written[x] = None
                    self.values.append((x, _copied(x)))
        return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """A pipeline keeps its attributes, and its weights' places: offloading replaces them in each call."""
        roots = self.model.components.values() if self.is_pipeline else _reachable(self.model)
        parts = dict.fromkeys(part for root in roots if isinstance(root, nn.Module) for part in root.modules())
        modules = [part for part in parts if not any(map(nn.parameter.is_lazy, part.parameters(recurse=False)))]
        holders = [] if self.is_pipeline else [x for part in modules for x in _held(part)]
        contents = [(holder, copy.copy(holder)) for holder in holders if type(holder) in _CONTAINERS]
        buffers = [(part, name, x) for part in modules for name, x in part.named_buffers(recurse=False)]
        weights = [x for part in modules for x in part.parameters(recurse=False)]
        tensors = {id(x): x for x in (*weights, *holders, *(x for _, _, x in buffers)) if _is_plain(x)}
        is_buffer = {id(x) for _, _, x in buffers}
        self.values, self.uncopied = [], collections.defaultdict(list)
        for key, x in tensors.items():
            if key in is_buffer or x in _written or (x.numel() <= LARGEST_COPIED and not self.is_pipeline):
                self.values.append((x, _copied(x)))
            else:
                self.uncopied[private.storage_of(x)].append(x)
        aliases = [] if self.is_pipeline else [(x, x.data) for shared in self.uncopied.values() for x in shared]
        try:
            yield
        finally:
            devices = [getattr(getattr(part, name, None), "device", x.device) for part, name, x in buffers]
            for holder, content in contents:
                holder.clear()
                holder.extend(content) if isinstance(holder, (list, collections.deque)) else holder.update(content)
            for weight, data in aliases:  # a model may assign to `data`, which is no op
                if weight.device == data.device and not weight.is_set_to(data):
                    weight.data = data
            while self.values:
                _put_back(*self.values.pop())
            for (part, name, buffer), device in zip(buffers, devices):
                setattr(part, name, buffer.to(device))  # an offloading hook may have moved the module


def _copied(x: Tensor) -> Tensor:
    return x.detach().to("cpu", copy=True)


def _put_back(x: Tensor, value: Tensor) -> None:
    with torch.inference_mode(x.is_inference()), private.without_modes():  # an outer keeper must not see a write
        if x.shape != value.shape:
            x.data = value.to(x.device)
        elif not (x.is_meta or torch.equal(x.cpu(), value)):
            x.data.copy_(value)


def _held(module: nn.Module) -> list[Any]:
    """Lists what a module's attributes hold, down through containers and the classes of its own source file."""
    found: list[Any] = [vars(module)]
    seen = {id(found[0])}
    for holder in found:
        inside: Any = ()
        if type(holder) in (*_CONTAINERS, tuple):
            inside = holder.values() if isinstance(holder, dict) else holder
        elif isinstance(holder, types.SimpleNamespace) or type(holder).__module__ == type(module).__module__:
            inside = () if isinstance(holder, nn.Module) else [getattr(holder, "__dict__", None)]
        found += [x for x in inside if id(x) not in seen and not seen.add(id(x))]  # type: ignore[func-returns-value]
    return found


def _reachable(model: Any) -> Iterator[Any]:
    """Yields the callable, the object that it is bound to, and what it closes over."""
    yield from (model, getattr(model, "__self__", None))
    if inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        yield from itertools.chain(variables.nonlocals.values(), variables.globals.values())


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not (x.is_meta or x.is_nested)
