"""Notices attention that Dynamo runs outside every graph, where no pass can see it."""

import pathlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sparse_compile.kernels.private import TorchDispatchMode, without_modes
from sparse_compile.passes.site import Site

_ATTENTION_OPS = (
    "aten::scaled_dot_product_attention",  # in inference mode, where no backend has been chosen yet
    "aten::_scaled_dot_product_",
    "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer",
)
_TORCH = pathlib.Path(torch.__file__).parent


class EscapeWatcher(TorchDispatchMode):
    """Adds a site for each module and line of source that runs attention eagerly."""

    supports_higher_order_operators = True

    def __init__(self, model: Any, sites: list[Site]) -> None:
        super().__init__()
        self.sites = sites
        self.paths = {id(part): path for path, part in model.named_modules()} if isinstance(model, nn.Module) else {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise Dynamo compiles nothing under this mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func.name().startswith(_ATTENTION_OPS) and "backward" not in func.name()
        if is_attention and (site := self._site()) not in self.sites:
            self.sites.append(site)
        return func(*args, **(kwargs or {}))

    @staticmethod
    def unwatched(graph: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            with without_modes():
                return graph(*inputs)

        return run

    def _site(self) -> Site:
        frame: Any = sys._getframe()
        line = path = None
        while (frame := frame.f_back) and (line is None or path is None):
            file = pathlib.Path(frame.f_code.co_filename)
            if line is None and str(file) != __file__ and not file.is_relative_to(_TORCH):
                line = f"{file.name}:{frame.f_lineno}"
            if path is None:
                path = self.paths.get(id(frame.f_locals.get("self")))
        return Site(path or "", False, f"it ran outside every graph, at {line}: a graph break hides it from the pass")
