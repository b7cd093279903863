"""Every name of torch's that is not public. A new release of torch can break this file, and no other.

Importing it never fails. Each way into the library first calls `require`, which names whatever is missing.
"""

import contextlib
import contextvars
import functools
import inspect
import pkgutil
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# What each feature needs, under `torch`. After "#" come names that a function's code must use.
NEEDED = {
    "attention": """
        _C._nn.scaled_dot_product_attention _C._are_functorch_transforms_active _C._is_fwd_grad_enabled
        _ops.OpOverload _ops.OpOverloadPacket _subclasses.fake_tensor.is_fake autograd.forward_ad._current_level
        autograd.function.BackwardCFunction.apply _dynamo.symbolic_convert.tls
        _C._is_key_in_tls _C._get_obj_in_tls _C._stash_obj_in_tls""",
    "checkpoints": "utils.checkpoint._CheckpointFrame.__init__#recompute_fn _guards.TracingContext.try_get",
    "enable": """
        nn.Module._call_impl nn.Module.__call__#_call_impl,_compiled_call_impl nn.Module._replicate_for_data_parallel
        _C._len_torch_function_stack _C._get_function_stack_at _dynamo.eval_frame.skip_code
        _functorch._aot_autograd.runtime_wrappers nn.attention.flex_attention.flex_attention_hop
        _dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer""",
    "compile": """
        _subclasses.fake_tensor.FakeTensorMode _subclasses.fake_tensor.unset_fake_temporarily
        _C._functorch.is_functorch_wrapped_tensor _C._dispatch_has_kernel_for_dispatch_key
        _guards.TracingContext.try_get _dynamo.eval_frame.innermost_backend _TorchCompileWrapper
        _dynamo.config.recompile_limit _inductor.list_mode_options _inductor.list_options""",
    "paths": "nn.Module._call_impl _dynamo.eval_frame._TorchDynamoContext.__call__#compile_wrapper,cleanups",
    "reports": """
        utils._pytree.tree_leaves utils._python_dispatch.TorchDispatchMode
        utils._python_dispatch._disable_current_modes""",
    "rewriting": "_dynamo.backends.debugging._explain_graph_detail",
}


class UnsupportedTorchError(RuntimeError):
    """This release of torch lacks a private name that the feature needs."""


@functools.cache
def require(*features: str) -> None:
    if missing := [f"torch.{name}" for feature in features for name in NEEDED[feature].split() if not _has(name)]:
        raise UnsupportedTorchError(
            f"sparse-compile needs {', '.join(missing)}, which torch {torch.__version__} does not have. "
            "Upgrade sparse-compile, or use an earlier torch."
        )


def _find(name: str, default: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.{name}")
    except (AttributeError, ImportError):
        return default


def _has(needed: str) -> bool:
    name, _, used = needed.partition("#")
    if (found := _find(name)) is None or not used:
        return found is not None
    return hasattr(found := inspect.unwrap(found), "__code__") and set(used.split(",")) <= _names_in(found.__code__)


def _names_in(code: Any) -> set[str]:
    inner = map(_names_in, filter(inspect.iscode, code.co_consts))
    return {code.co_name, *code.co_names, *code.co_varnames}.union(*inner)


is_fake = _find("_subclasses.fake_tensor.is_fake")
unset_fake_temporarily = _find("_subclasses.fake_tensor.unset_fake_temporarily")
tree_leaves = _find("utils._pytree.tree_leaves")
TorchDispatchMode: Any = _find("utils._python_dispatch.TorchDispatchMode", type("Missing", (), {}))
_python_dispatch = _find("utils._python_dispatch")

# Dispatch modes. The tape and the rehearsal step aside without them.


def has_thread_modes() -> bool:
    has_schemas = hasattr(torch.ops.aten.add.Tensor, "_schema")
    return has_schemas and hasattr(_python_dispatch, "_push_mode") and hasattr(_python_dispatch, "_pop_mode")


class ThreadMode(TorchDispatchMode):
    """Its base class would also set flags that all threads share."""

    def __enter__(self) -> Any:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *_: Any) -> None:
        _python_dispatch._pop_mode()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        _python_dispatch._pop_mode()
        try:
            yield
        finally:
            _python_dispatch._push_mode(self)


def without_modes() -> contextlib.AbstractContextManager[Any]:
    return _python_dispatch._disable_current_modes()


# Ops and their schemas


def is_op(op: Any) -> bool:
    return isinstance(op, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def op_name(op: Any) -> str:
    """Returns a name such as "aten::add", and empty for a callable that is no op."""
    return getattr(op, "overloadpacket", op)._qualified_op_name if is_op(op) else ""


def schema(op: Any) -> Any:
    return op.default._schema if isinstance(op, torch._ops.OpOverloadPacket) else op._schema


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every argument of a call by its name, with the defaults filled in."""
    parameters = schema(op).arguments
    return (
        {x.name: x.default_value for x in parameters} | {x.name: arg for x, arg in zip(parameters, args)} | {**kwargs}
    )


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Lists the tensors that a call writes to. A higher-order op has no schema, and gives none."""
    names = [x.name for x in schema(op).arguments if x.alias_info and x.alias_info.is_write] if is_op(op) else []
    return [x for name in names for x in tree_leaves(bind(op, args, kwargs)[name]) if isinstance(x, Tensor)]


def below_backend_select(keys: Any) -> Any:
    return keys.remove(torch._C.DispatchKey.BackendSelect)


# Fake tensors and graphs


def new_fake_mode() -> Any:
    return torch._subclasses.fake_tensor.FakeTensorMode(shape_env=ShapeEnv())


def storage_of(x: Tensor) -> int:
    """Returns a number that is equal for tensors that share memory, fake ones too."""
    return x.untyped_storage()._cdata


def example_of(x: Any) -> Any:
    """Returns a symbolic number's value today, with no guard.

    What is computed from data has none, and gets a likely one.
    """
    if not isinstance(x, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return x
    if x.node.hint is not None:
        return x.node.hint
    return x.node.pytype(x.node.expr.subs(dict.fromkeys(x.node.expr.free_symbols, 8)))


# Kernels


sdpa = _find("_C._nn.scaled_dot_product_attention")  # other libraries replace the public name


def around_flex_attention(wrap: Callable[..., Any]) -> None:
    """Has each call of FlexAttention's op go to `wrap`, with the op as it was in front of the arguments."""
    if (hop := _find("nn.attention.flex_attention.flex_attention_hop")) is not None:
        call = (kind := type(hop)).__call__
        kind.__call__ = functools.wraps(call)(lambda op, *args, **named: wrap(call.__get__(op), *args, **named))


def cpu_flash_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """SDPA's own CPU kernel, for the log-sum-exp that the public function drops."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)


# Transforms


def is_transforming() -> bool:
    """Says whether a torch.func transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_transformed(x: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(x)


# Calling a module in place

OPS = (_find("_ops.OpOverload"), _find("_ops.OpOverloadPacket"))
module_call = _find("nn.Module._call_impl")  # runs a module's hooks and its `forward`


CALL = "_call_impl"  # an instance's attribute of this name hides `module_call`


def after_copying(repair: Callable[[torch.nn.Module], None]) -> None:
    """Has `repair` called on each module that `copy`, `pickle` or `DataParallel` makes from another's attributes."""
    restore, replicate = torch.nn.Module.__setstate__, _find("nn.Module._replicate_for_data_parallel")
    if replicate is None:
        return

    @functools.wraps(restore)
    def __setstate__(module: torch.nn.Module, state: Any) -> None:
        restore(module, state)
        repair(module)

    @functools.wraps(replicate)
    def _replicate_for_data_parallel(module: torch.nn.Module) -> Any:
        repair(replica := replicate(module))
        return replica

    for method in (__setstate__, _replicate_for_data_parallel):
        setattr(torch.nn.Module, method.__name__, method)


def never_compiled_alone(function: Any) -> Any:
    """Dynamo traces it as part of a caller. Called from eager code it runs as it is, and its callees are compiled."""
    if skip := _find("_dynamo.eval_frame.skip_code"):
        skip(function.__code__)
    return function


# Calls its first argument with the others. Dynamo then allows what that does to the world outside a subgraph.
allowing_side_effects = _find("_dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer")


def function_mode(kind: type) -> Any:
    """Returns the innermost of this thread's function modes that has this type, or None."""
    for place in range(torch._C._len_torch_function_stack() - 1, -1, -1):
        if isinstance(mode := torch._C._get_function_stack_at(place), kind):
            return mode
    return None


def is_inside_compiled_graph() -> bool:
    """Function modes stay on while one runs."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__") == "torch._functorch._aot_autograd.runtime_wrappers" for frame in frames)


# Autograd's Functions and checkpoints


def running_functions() -> list[Any]:
    """Lists the `ctx` of each autograd.Function whose forward is running or about to be compiled, innermost first."""
    if not is_inside_function():
        return []
    variables = list(tracer.f_locals.values()) if (tracer := _tracer()) else []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        code = frame.f_code  # reading a frame's locals keeps them alive, so those of modules are left alone
        if "forward" in code.co_name and code.co_varnames[:1] != ("self",):
            variables += frame.f_locals.values()
    return list(dict.fromkeys(x for x in variables if issubclass(type(x), torch.autograd.function.BackwardCFunction)))


def is_inside_function() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()  # `apply` turns that off


def is_differentiated(function: Any) -> bool:
    return bool(function.next_functions)


def is_checkpoint(function: Any) -> bool:
    """Says whether its backward runs its forward again. torch, DeepSpeed and the others all put that in its name."""
    return "checkpoint" in type(function).__name__.lower()


def around_backward(function: Any, manager: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Runs this one `ctx`'s backward pass inside `manager()`. Only the first such request counts."""
    reference = weakref.ref(function)

    def apply(name: str, *gradients: Any) -> Any:
        with manager(), _context_for_graphs():
            return getattr(type(ctx := reference()), name)(ctx, *gradients)

    for name in ("apply", "apply_boxed"):
        vars(function).setdefault(name, functools.partial(apply, name))


@contextlib.contextmanager
def _context_for_graphs() -> Iterator[None]:
    """A newer torch runs a graph's backward pass in the contextvars that it stashed when `backward()` was called."""
    if not torch._C._is_key_in_tls("context"):
        yield
        return
    before = torch._C._get_obj_in_tls("context")
    torch._C._stash_obj_in_tls("context", contextvars.copy_context())
    try:
        yield
    finally:
        torch._C._stash_obj_in_tls("context", before)


def wrap_recomputations(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Has each checkpoint that is not reentrant, as it starts, pass its recomputation through `wrap`."""
    if not all(map(_has, NEEDED["checkpoints"].split())):
        return
    start = (kind := _find("utils.checkpoint._CheckpointFrame")).__init__

    @functools.wraps(start)
    def __init__(frame: Any, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
        start(frame, wrap(recompute_fn), *args, **kwargs)

    kind.__init__ = __init__


def before_reentrant_checkpoints(notice: Callable[[], None], wrap: Callable[[Any], Any] = lambda x: x) -> None:
    """Has the forward of torch's reentrant checkpoint call `notice` first, and pass what it repeats through `wrap`."""
    if (start := _find("utils.checkpoint.CheckpointFunction.forward")) is None:
        return

    @functools.wraps(start)
    def forward(ctx: Any, function: Any, *args: Any) -> Any:
        notice()
        return start(ctx, wrap(function), *args)

    _find("utils.checkpoint.CheckpointFunction").forward = staticmethod(forward)


def is_tracing() -> bool:
    """Says whether a compiler is at work on this thread."""
    return torch._guards.TracingContext.try_get() is not None


# Compiling a module in place


def compiled_call(module: torch.nn.Module) -> Any:
    """Returns what `Module.compile` put in place of the module's call, or None."""
    return module._compiled_call_impl


def set_compiled_call(module: torch.nn.Module, call: Any) -> None:
    module._compiled_call_impl = call


def unwrapped(model: Any) -> Any:
    """Returns the module inside what `torch.compile(module)` returned, or `model` itself."""
    return getattr(model, "_orig_mod", model)


def recompile_limit(at_least: int = 64) -> contextlib.AbstractContextManager[Any]:
    """Past Dynamo's own limit of 8, a function would run uncompiled."""
    config: Any = torch._dynamo.config
    return config.patch(recompile_limit=max(at_least, config.recompile_limit))


# Dynamo and Inductor, which are imported when they are first needed


def register_backend(backend: Callable[..., Any]) -> None:
    _find("_dynamo.register_backend", lambda _: None)(backend)  # without it, torch.compile says that it is unknown


def compile_fx() -> Any:
    """Returns inductor's module with `compile_fx` and `compile_fx_inner`."""
    from torch._inductor import compile_fx

    return compile_fx


def inductor_modes() -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return list_mode_options()


def inductor_options() -> list[str]:
    from torch._inductor import config, list_options  # noqa: F401

    return list_options()


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class RunningCompile(NamedTuple):
    """One call of what `torch.compile` returned."""

    owner: Any  # one object for all of its calls
    at_exit: list[Callable[[], None]]  # they run when the call ends
    modules: list[torch.nn.Module]  # those that are running inside it, the outermost first


def running_compile() -> RunningCompile | None:
    """Finds the innermost.

    Only the stack shows it: torch.compile gives its backend no hook, and would trace a module's.
    """
    frame: Any = sys._getframe()
    modules = []
    while (frame := frame.f_back) and frame.f_code.co_name != "compile_wrapper":
        if frame.f_code.co_name == "_call_impl":
            modules.append(frame.f_locals.get("self"))
    variables = frame.f_locals if frame else {}
    if not all(key in variables for key in ("self", "cleanups", "fn")):
        return None
    function = inspect.unwrap(variables["fn"], stop=lambda x: isinstance(getattr(x, "__self__", x), torch.nn.Module))
    modules.append(getattr(function, "__self__", function))
    found = [x for x in reversed(modules) if isinstance(x, torch.nn.Module)]
    return RunningCompile(variables["self"], variables["cleanups"], found)


def keep_options(call: RunningCompile, change: Callable[[Any], Any]) -> None:
    """Change the options by which Dynamo tells this `torch.compile` from others."""
    wrapper = torch._dynamo.eval_frame.innermost_backend(call.owner.callback)
    if isinstance(wrapper, torch._TorchCompileWrapper):
        wrapper.kwargs = change(wrapper.kwargs)


def options_of(call: RunningCompile) -> Mapping[str, Any]:
    return torch._dynamo.eval_frame.innermost_backend(call.owner.callback).kwargs.get("options") or {}


def running_backend() -> str:
    """Names the backend of the innermost `torch.compile` that is running."""
    backend = (call := running_compile()) and torch._dynamo.eval_frame.innermost_backend(call.owner.callback)
    return getattr(backend, "compiler_name", "")


def backends_given_to_compile() -> list[str]:
    """Lists their names, since Dynamo was last reset."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return [getattr(backend, "compiler_name", "") for backend in backends.values()]


def _tracer() -> Any:
    tracers = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    return getattr(tracers, "current_tx", None)


def traced_module(identity: int) -> torch.nn.Module | None:
    """Returns the module with this `id` in the graph being compiled."""
    variable = (tracer := _tracer()) and tracer.output.side_effects.id_to_variable.get(identity)
    return module if isinstance(module := getattr(variable, "value", None), torch.nn.Module) else None


def ends_at_a_break(graph: torch.fx.GraphModule) -> bool:
    return getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False)


def is_tracing_after_a_break() -> bool:
    """Says whether the graph being compiled is the rest of a function after a graph break."""
    context = torch._guards.TracingContext.try_get()
    return context is not None and any("resume_in" in code.co_name for code in context.traced_code[:1])


def before_explaining(change: Callable[[torch.fx.GraphModule], Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside this block `torch._dynamo.explain` gives each graph to `change` first."""
    from torch._dynamo.backends import debugging

    detail = debugging._explain_graph_detail

    def changed_detail(graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        change(graph)
        return detail(graph, *args, **kwargs)

    return mock.patch.object(debugging, "_explain_graph_detail", changed_detail)


def has_shape_rule(op: str) -> bool:
    return _find("_C._dispatch_has_kernel_for_dispatch_key", lambda *_: True)(op, "Meta")  # asked on import
