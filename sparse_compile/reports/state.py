"""Puts back what running a model changes in it, so that looking at a model leaves it as it was."""

import collections
import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

LARGEST_PARAMETER = 2**22  # elements. A forward pass may update a codebook, and a copy of all weights would not fit
_CONTAINERS = (dict, collections.OrderedDict, list, set)


@contextlib.contextmanager
def preserved(model: Any) -> Iterator[None]:
    """Restores the buffers of a module, a function's modules or a pipeline, and a module's attributes too.

    A pipeline's attributes are left, since it replaces its offloading hooks in each call.
    """
    is_pipeline = not isinstance(model, nn.Module) and hasattr(model, "components")
    roots = model.components.values() if is_pipeline else _reachable(model)
    parts = dict.fromkeys(part for root in roots if isinstance(root, nn.Module) for part in root.modules())
    modules = [part for part in parts if not any(map(nn.parameter.is_lazy, part.parameters(recurse=False)))]
    holders = [] if is_pipeline else [x for part in modules for x in (vars(part), *vars(part).values())]
    contents = [(holder, copy.copy(holder)) for holder in holders if type(holder) in _CONTAINERS]
    buffers = [(part, name, x) for part in modules for name, x in part.named_buffers(recurse=False)]
    tensors = [x for _, _, x in buffers] + [x for x in holders if isinstance(x, Tensor)]
    if not is_pipeline:
        tensors += [x for part in modules for x in part.parameters(recurse=False) if x.numel() <= LARGEST_PARAMETER]
    values = [(x, x.detach().to("cpu", copy=True)) for x in tensors if _is_plain(x)]
    try:
        yield
    finally:
        devices = [getattr(getattr(part, name, None), "device", x.device) for part, name, x in buffers]
        for holder, content in contents:
            holder.clear()
            holder.extend(content) if isinstance(holder, list) else holder.update(content)
        for x, value in values:
            with torch.inference_mode(x.is_inference()):
                if x.shape != value.shape:
                    x.data = value.to(x.device)
                elif not torch.equal(x.cpu(), value):
                    x.data.copy_(value)
        for (part, name, x), device in zip(buffers, devices):
            setattr(part, name, x.to(device))  # an offloading hook may have moved the module


def _reachable(model: Any) -> Iterator[Any]:
    """Yields the callable, the object that it is bound to, and what it closes over."""
    yield from (model, getattr(model, "__self__", None))
    if inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        yield from itertools.chain(variables.nonlocals.values(), variables.globals.values())


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not (x.is_meta or x.is_nested)
