"""Stands in for the call of each module of an enabled model.

The stand-in is an attribute of the instance, in front of the call that runs its hooks. So it outlasts whatever wraps
and unwraps `forward`, as offloading and step caches do, and `Module.compile` compiles it.
"""

import contextlib
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sparse_compile.eager.calls import Place
from sparse_compile.eager.mode import Catcher
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import decode, method_of
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.reasons import Reason

STATE = "_sparse_attn"

# From a model and the arguments of one run to a block that sets the run's layout, step and observers.
Host = Callable[[nn.Module, Any, Any], contextlib.AbstractContextManager[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """What an enabled module knows of itself. It refers to no module, so copies share it."""

    path: str
    name: str  # below the enabled module that holds it
    settings: str
    selection: Callable[[str], Reason | None] | None = None
    reason: str = ""  # `Place.reason`. Without it a graph holds the op, which asks `selection` when it runs
    host: Host | None = None  # only the model itself has one
    compiled: Callable[..., Any] | None = None  # takes the place of `private.module_call`
    is_part: bool = False  # of a larger enabled model, which would catch its attention if it had no layer
    guards_methods: bool = False  # its options differ from those around it, so they must hold in `module.forward(x)`

    def __deepcopy__(self, memo: Any) -> "Layer":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickle drops the stand-in, as it drops the one of `Module.compile`

    @functools.cached_property
    def place(self) -> Place:
        return Place(self.settings, reason=self.reason, is_for_the_pass=self.compiled is not None)

    def catching(self, layout: Layout | None) -> contextlib.AbstractContextManager[Any]:
        place = self.place
        if layout and method_of(decode(self.settings)).needs_grid:
            place = place._replace(tokens=layout.tokens, grid=layout.op_grid(layout.tokens))
        ours, running = Catcher(place, len(private.running_functions())), private.function_mode(Catcher)
        return ours if running is None else _InPlaceOf(running, ours)


class _InPlaceOf:
    """Lends the running mode another's state, because a second mode would slow every torch call again."""

    def __init__(self, running: Catcher, other: Catcher) -> None:
        self.running, self.state = running, vars(other)

    def __enter__(self) -> None:
        self.running.__dict__, self.state = self.state, vars(self.running)

    def __exit__(self, *_: Any) -> None:
        self.running.__dict__ = self.state


def layer_of(module: nn.Module) -> Layer | None:
    return vars(module).get(STATE)


class _Change(list[Any]):
    """Is empty until a module next changes its layer, and then holds the module, its old layer and the next change."""


_next_change = [_Change()]


def put(module: nn.Module, layer: Layer | None) -> None:
    """Gives the module its stand-ins. None takes them off."""
    if layer is not layer_of(module):
        change, _next_change[0] = _next_change[0], _Change()
        change += weakref.ref(module), layer_of(module), _next_change[0]
    _put(module, layer)


@contextlib.contextmanager
def replaced(layers: Mapping[nn.Module, Layer | None], put: Callable[..., None] = put) -> Iterator[None]:
    """Inside this block the modules have these layers. Afterwards they are as they were."""
    saved = {module: layer_of(module) for module in layers}
    for module, layer in layers.items():
        put(module, layer)
    try:
        yield
    finally:
        for module, layer in saved.items():
            put(module, layer)


def _with_todays_layers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Serves a checkpoint, whose model may be enabled or disabled between its forward and its backward pass."""
    first = _next_change[0]

    def run(*args: Any) -> Any:
        change, layers = first, dict[nn.Module, Layer | None]()
        while change:
            reference, layer, change = change
            if (module := reference()) is not None:
                layers.setdefault(module, layer)
        with replaced(layers, _put):
            return function(*args)

    return function if private.is_tracing() else run


private.wrap_recomputations(_with_todays_layers)
private.before_reentrant_checkpoints(lambda: None, _with_todays_layers)


def _put(module: nn.Module, layer: Layer | None) -> None:
    attributes = vars(module)
    if isinstance(compiled := private.compiled_call(module), _BeforeCompiled):
        private.set_compiled_call(module, compiled := compiled.call)
    if STATE in attributes:
        for name in [STATE, private.CALL, *(name for name, x in attributes.items() if _is_guard(x))]:
            attributes.pop(name, None)
    if layer:
        attributes |= {STATE: layer, private.CALL: types.MethodType(_call_impl, module)}
        for name in _method_names(type(module)) if layer.guards_methods else ():
            attributes.setdefault(name, types.MethodType(_guarded(getattr(type(module), name)), module))
        if compiled:
            private.set_compiled_call(module, _BeforeCompiled(module, compiled))


def _bind_to_copy(module: nn.Module) -> None:
    """A shallow copy or a replica starts with stand-ins that are bound to the original."""
    if STATE in vars(module):
        put(module, layer_of(module))


private.after_copying(_bind_to_copy)


@private.never_compiled_alone
def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """It has the name of the method that it hides, by which Dynamo and pickle know it."""
    return _call_as(module, private.module_call, args, kwargs)


@private.never_compiled_alone
def _call_as(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any, is_method: bool = False) -> Any:
    """Runs `call(module, *args, **kwargs)` under the module's layer.

    The outermost module of a compiled region still comes the eager way, so that blocks can share one graph.
    """
    if (layer := getattr(module, STATE, None)) is None:
        return call(module, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        outer = private.function_mode(Catcher)
        above = Place("") if outer is None else outer.place
        if is_method and (above.settings, above.reason) == (layer.settings, layer.reason):
            return call(module, *args, **kwargs)
        path = f".{layer.path}" if is_method else f"{above.module}.{layer.name}" if above.module else layer.name
        is_for_the_pass = above.is_for_the_pass and above.settings == layer.settings
        catcher = Catcher(Place(layer.settings, path, layer.reason, above.tokens, above.grid, is_for_the_pass))
        if outer is not None and outer.is_in_subgraph:
            return catcher.run_in_subgraph(call, (module, *args), kwargs)
        with catcher:
            return call(module, *args, **kwargs)
    blocks = _enter(layer, module, args, kwargs, is_method)
    try:
        result = (call if is_method or layer.compiled is None else layer.compiled)(module, *args, **kwargs)
    except BaseException as error:
        _leave(blocks, error)
        raise
    _leave(blocks, None)
    return result


@torch.compiler.disable
def _enter(layer: Layer, module: nn.Module, args: Any, kwargs: Any, is_method: bool) -> list[Any]:
    """Enters the module's blocks by hand, out of Dynamo's sight. Only the host's can fail, and it comes first."""
    now, blocks = context.current(), []
    is_entered = now.layer is layer and now.model is module  # through `_BeforeCompiled`
    if layer.host and not is_method and not is_entered:
        blocks.append(layer.host(module, args, kwargs))
        blocks[0].__enter__()
    own = context.updated(module=layer.path, layer=layer, selection=layer.selection, moved=None)
    for block in (own, layer.catching(context.current().layout)):
        block.__enter__()
        blocks.append(block)
    return blocks


@torch.compiler.disable
def _leave(blocks: list[Any], error: BaseException | None) -> None:
    for block in reversed(blocks):
        block.__exit__(error and type(error), error, error and error.__traceback__)


class _BeforeCompiled:
    """Serves a module that was compiled in place first, whose compiled call knows nothing of the stand-in."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self.module, self.call = module, call

    @private.never_compiled_alone
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call_as(self.module, self._run, args, kwargs)

    def _run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def _method_names(kind: type) -> set[str]:
    own = [name for name, x in vars(kind).items() if inspect.isfunction(x) and not name.startswith("__")]
    return {"forward", *own}


@functools.cache
def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @private.never_compiled_alone
    @functools.wraps(method)
    def guard(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _call_as(module, method, args, kwargs, is_method=True)

    vars(guard)[STATE] = True
    return guard


def _is_guard(attribute: Any) -> bool:
    return isinstance(attribute, types.MethodType) and STATE in getattr(attribute.__func__, "__dict__", ())
