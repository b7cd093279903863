"""`attn_implementation="sparse_attn"`: the model is built as under "sdpa", and its attention modules are enabled.

transformers compares the implementation's name with "sdpa" in many places, so the model never sees ours.
"""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from sparse_compile.eager.modules import Layer, layer_of, put
from sparse_compile.integrations import eager_attention
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import parse

NAME = "sparse_attn"

_MODELS = "transformers.modeling_utils"
_ASKED = "_sparse_attn_asked"
_DEFAULTS = parse({}).encode()

Asked = dict[type, bool]  # by the type of a model's config or sub-config, whether it asked for us


def register() -> None:
    """Acts now, or when transformers' models are imported, which takes seconds that other users should not pay."""
    if _MODELS in sys.modules:
        _teach(sys.modules[_MODELS])
    else:
        sys.meta_path.insert(0, _AfterImport())


def _teach(models: Any) -> None:
    """Wraps the methods that give a model its implementation. One that does not name us passes straight through."""
    base = models.PreTrainedModel
    eager_attention.teach(getattr(models, "AttentionInterface", None))

    def around(wrapper: Any) -> None:
        if original := getattr(base, wrapper.__name__, None):
            method = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
            setattr(base, wrapper.__name__, method)

    @around
    def __init__(original: Any, model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> None:
        asked = _rename(config)
        original(model, config, *args, **kwargs)
        if any(asked.values()):
            vars(model)[_ASKED] = asked

    @around
    def post_init(original: Any, model: nn.Module) -> None:
        original(model)
        if asked := vars(model).pop(_ASKED, None):
            _install(model, asked)

    @around
    def __setstate__(original: Any, model: nn.Module, state: dict[str, Any]) -> None:
        original(model, state)
        if any((asked := _rename(state.get("config"))).values()):  # release 0.1 kept our name in the config
            _install(model, asked)

    @around
    def set_attn_implementation(original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        original(model, _renamed(attn_implementation), *args, **kwargs)
        _install(model, dict(_asking(model.config, attn_implementation)))


def _configs(config: Any) -> Iterator[Any]:
    if config is not None:
        yield config
        for key in getattr(config, "sub_configs", ()):
            yield from _configs(getattr(config, key, None))


def _rename(config: Any) -> Asked:
    asked: Asked = {}
    for part in _configs(config):
        is_ours = getattr(part, "_attn_implementation", None) == NAME
        asked[type(part)] = is_ours or asked.get(type(part), False)
        if is_ours:
            part._attn_implementation_internal = "sdpa"
    return asked


def _renamed(given: Any) -> Any:
    if isinstance(given, dict):
        return {key: _renamed(name) for key, name in given.items()}
    return "sdpa" if given == NAME else given


def _asking(config: Any, given: Any) -> Iterator[tuple[type, bool]]:
    """Reads a name, or a dict of them by sub-config in which "" is the config itself."""
    if not isinstance(given, dict):
        yield from ((type(part), given == NAME) for part in _configs(config))
        return
    for key, name in given.items():
        yield from _asking(getattr(config, key, None), name) if key else [(type(config), name == NAME)]


def _install(module: nn.Module, asked: Asked, path: str = "", is_ours: bool | None = None) -> None:
    """Enables only attention modules, so that nothing else is slowed. Those under `sc.enable` keep its options."""
    is_ours = asked.get(type(getattr(module, "config", None)), is_ours)
    layer, name = layer_of(module), type(module).__name__.lower()
    if is_ours is not None and (layer is None or not layer.is_part) and path:
        attends = "attention" in name or "attn" in name or hasattr(module, "is_causal")
        if (layer is None and is_ours and attends) or (layer and layer.host is None):
            private.require("attention", "checkpoints", "enable")
            put(module, Layer(path, "", _DEFAULTS) if is_ours else None)
    for key, child in module.named_children():
        _install(child, asked, f"{path}.{key}".lstrip("."), is_ours)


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
                    _teach(module)

            spec.loader.exec_module = execute_and_register
        return spec
