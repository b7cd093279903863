"""Gives every module of a model its layer, and takes them off again."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn

from sparse_compile.eager.modules import Host, Layer, layer_of, put, replaced
from sparse_compile.kernels.spec.reasons import Disabled, Reason
from sparse_compile.kernels.spec.settings import Settings


def install(
    model: nn.Module,
    settings: Settings,
    selection: Callable[[str], Reason | None],
    host: Host,
    blocks: Collection[nn.Module] = (),
    compiled: Callable[..., Any] | None = None,
    prefix: str = "",
) -> None:
    """Replaces any earlier layers. `blocks` run through `compiled`, and share a graph whatever `selection` says."""
    is_part, text, reasons = _is_part(model), settings.encode(), _reasons(model, selection, prefix)
    above: list[Layer] = []
    for path, module in model.named_modules(prefix=prefix):
        if module is not model and not _may_attend(module):
            put(module, None)
            continue
        while above[1:] and not path.startswith(f"{above[-1].path}."):
            above.pop()
        reason = reasons[module].stored() if module in reasons and not compiled else ""
        layer = Layer(
            path,
            path.removeprefix(above[-1].path).lstrip(".") if above else "",
            text,
            selection,
            reason,
            host=host if module is model else None,
            compiled=compiled if module in blocks else None,
            is_part=is_part or module is not model,
            guards_methods=is_part or any(selection(outer.path) != reasons.get(module) for outer in above),
        )
        above.append(layer)
        put(module, layer)


def remove(model: nn.Module) -> None:
    """Takes the layers off. A part of a larger enabled model keeps them, to say that its attention stays dense."""
    off: Any = {"reason": Disabled().stored(), "selection": None, "host": None, "compiled": None}
    is_part = _is_part(model) or (not _may_attend(model) and any(map(_is_part, model.children())))
    for module in model.modules():
        layer = layer_of(module)
        put(module, dataclasses.replace(layer, **off, guards_methods=True) if layer and is_part else None)


def suspended(models: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Inside this block the models are plain, and free to be enabled. Afterwards they are as they were."""
    return replaced({part: None for model in models for part in model.modules()})


def _is_part(model: nn.Module) -> bool:
    return bool((layer := layer_of(model)) and layer.is_part)


def _reasons(model: nn.Module, selection: Callable[[str], Reason | None], prefix: str) -> dict[nn.Module, Reason]:
    """A module that has several paths stays dense if any of them does."""
    paths = model.named_modules(prefix=prefix, remove_duplicate=False)
    return {module: reason for path, module in paths if (reason := selection(path))}


def _may_attend(module: nn.Module) -> bool:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return False
    is_torchs_leaf = type(module).__module__.startswith("torch.") and next(module.children(), None) is None
    return not is_torchs_leaf
