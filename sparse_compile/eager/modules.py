"""Stands in for the call of each module of an enabled model.

The stand-in is an attribute of the instance, in front of the call that runs its hooks. So it outlasts whatever wraps
and unwraps `forward`, as offloading and step caches do, and `Module.compile` compiles it.
"""

import contextlib
import dataclasses
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_compile.eager.calls import Place
from sparse_compile.eager.mode import Catcher
from sparse_compile.idle import idle_reasons
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import steps
from sparse_compile.kernels.spec.settings import Settings

STATE = "_sparse_attn"

# From a model and its arguments to the context of one run, which gives the tokens and the grid of a `Place`.
Host = Callable[[nn.Module, Any, Any], contextlib.AbstractContextManager[tuple[int, tuple[int, ...]]]]


@dataclasses.dataclass(frozen=True)
class Layer:
    """What an enabled module knows of itself."""

    path: str
    name: str  # below the enabled module that holds it
    settings: str
    reason: str | None = None
    host: Host | None = None  # only the model itself has one

    def __deepcopy__(self, memo: Any) -> "Layer":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickle drops the stand-in, as it drops the one of `Module.compile`


def install(model: nn.Module, settings: Settings, reason: Callable[[str], str | None], host: Host) -> None:
    text, paths = settings.encode(), [""]
    for path, module in model.named_modules():
        if path and not _may_attend(module):
            continue
        while not path.startswith(f"{paths[-1]}.") and paths[-1]:
            paths.pop()
        name = path.removeprefix(paths[-1]).lstrip(".")
        paths.append(path)
        put(module, Layer(path, name, text, reason(path), None if path else host))


def put(module: nn.Module, layer: Layer | None) -> None:
    """None takes the stand-in off."""
    if isinstance(compiled := private.compiled_call(module), _BeforeCompiled):
        private.set_compiled_call(module, compiled := compiled.call)
    if STATE in vars(module):
        del vars(module)[STATE]
        private.set_own_call(module, None)
    if layer:
        vars(module)[STATE] = layer
        private.set_own_call(module, types.MethodType(_call_impl, module))
        if compiled:
            private.set_compiled_call(module, _BeforeCompiled(module, compiled))


def layer_of(module: nn.Module) -> Layer | None:
    return vars(module).get(STATE)


def _may_attend(module: nn.Module) -> bool:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return False
    is_torchs_leaf = type(module).__module__.startswith("torch.") and next(module.children(), None) is None
    return not is_torchs_leaf


@private.never_compiled_alone
def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """It has the name of the method that it hides, by which Dynamo and pickle know it."""
    return call_as(getattr(module, STATE, None), module, private.module_call, args, kwargs)


@private.never_compiled_alone
def call_as(layer: Layer | None, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs `call(module, *args, **kwargs)`.

    The outermost module of a compiled region still comes the eager way, so that blocks can share one graph.
    """
    if layer is None:
        return call(module, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        outer = private.top_function_mode()
        above = outer.place if isinstance(outer, Catcher) else Place("")
        path = f"{above.module}.{layer.name}" if above.module else layer.name
        with Catcher(Place(layer.settings, path, layer.reason, above.tokens, above.grid)):
            return call(module, *args, **kwargs)
    stack = _enter(layer, module, args, kwargs)
    try:
        result = call(module, *args, **kwargs)
    except BaseException as error:
        _leave(stack, error)
        raise
    _leave(stack, None)
    return result


class _BeforeCompiled:
    """For a module that was compiled in place first, whose compiled call knows nothing of the stand-in."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self.module, self.call = module, call

    @private.never_compiled_alone
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_as(getattr(self.module, STATE), self.module, self._run, args, kwargs)

    def _run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


class _Inside(NamedTuple):
    """Tells the ops the path of the module that is running, and passes on what the schedule says."""

    module: nn.Module
    layer: Layer
    outer: steps.Run | None

    @property
    def index(self) -> Any:  # type: ignore[override]
        return getattr(self.outer, "index", None)

    def verdict(self, module: str) -> tuple[str, str | None]:
        path = self._path(module)
        return self.outer.verdict(path) if self.outer else (path, None)

    def advise(self, module: str, settings: Settings, query: Tensor, key: Tensor, value: Tensor) -> steps.Advice:
        if (idle := idle_reasons.get()) is not None:
            idle.append("")
        path = self._path(module)
        return self.outer.advise(path, settings, query, key, value) if self.outer else steps.Advice(path, settings)

    def _path(self, module: str) -> str:
        return ".".join(filter(None, (self.layer.path, module)))


_catcher: ContextVar[Catcher | None] = ContextVar("sparse_attn_catcher", default=None)


@torch.compiler.disable
def _enter(layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        catcher, run = _catcher.get(), steps.current.get()
        if isinstance(run, _Inside):
            if run.module is module:  # it has come through `_BeforeCompiled`
                return stack
            stack.callback(steps.current.reset, steps.current.set(run.outer))
        tokens, grid = (catcher.place.tokens, catcher.place.grid) if catcher else (0, ())
        if layer.host:
            tokens, grid = stack.enter_context(layer.host(module, args, kwargs))
        stack.callback(steps.current.reset, steps.current.set(_Inside(module, layer, steps.current.get())))
        place = Place(layer.settings, "", layer.reason, tokens, grid)
        if catcher:
            stack.callback(vars(catcher).update, dict(vars(catcher)))
            catcher.place, catcher.had_grad = place, torch.is_grad_enabled()
        else:
            stack.callback(_catcher.reset, _catcher.set(stack.enter_context(Catcher(place))))
        return stack.pop_all()


@torch.compiler.disable
def _leave(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    stack.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]
