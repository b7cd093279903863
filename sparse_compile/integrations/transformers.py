"""`attn_implementation="sparse_attn"`: transformers' own SDPA function, run as a module is under `enable`."""

import importlib.abc
import importlib.util
import sys
import weakref
from typing import Any

import torch
from torch import nn

from sparse_compile.callers import calling_modules
from sparse_compile.eager import modules
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import parse

NAME = "sparse_attn"

_MODELS = "transformers.modeling_utils"
_DEFAULTS = parse({}).encode()
_TRACED = modules.Layer("", "", _DEFAULTS)
_layers: weakref.WeakKeyDictionary[nn.Module, modules.Layer] = weakref.WeakKeyDictionary()


def register() -> None:
    """Now, or when transformers' models are imported, which takes seconds that other users should not pay."""
    if _MODELS in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterImport())


def _register() -> None:
    import transformers

    if not hasattr(transformers, "AttentionMaskInterface"):  # it came in 4.53
        return
    sdpa = transformers.AttentionInterface()["sdpa"]

    @private.never_compiled_alone
    def attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("s_aux") is not None:
            raise ValueError(f'attn_implementation="{NAME}" has no attention sinks, as SDPA has none: use "eager"')
        if getattr(module, modules.STATE, None):  # `enable` has given it options
            return sdpa(module, *args, **kwargs)
        layer = _TRACED if torch.compiler.is_dynamo_compiling() else _layer(module)
        return modules.call_as(layer, module, sdpa, args, kwargs)

    transformers.AttentionInterface.register(NAME, attention)
    transformers.AttentionMaskInterface.register(NAME, transformers.AttentionMaskInterface()["sdpa"])


@torch.compiler.disable
def _layer(module: nn.Module) -> modules.Layer:
    """Its path starts at the outermost module that was running when it was first called."""
    if module not in _layers:
        model = (module, *calling_modules())[-1]
        path = next((path for path, part in model.named_modules() if part is module), "")
        _layers[module] = modules.Layer(path, "", _DEFAULTS)
    return _layers[module]


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODELS or self.is_asking:
            return None
        self.is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                if module.__name__ == _MODELS:  # a loader may serve many modules
                    _register()

            spec.loader.exec_module = execute_and_register
        return spec
