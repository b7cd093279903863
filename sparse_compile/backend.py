"""The `torch.compile` backend: run the pass, then hand the graph to Inductor."""

import copy
import functools
import hashlib
import importlib.metadata
import pathlib
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from sparse_compile.kernels import ops, private
from sparse_compile.options import parse_options
from sparse_compile.passes.site import Site

# Set by a host that compiles a model in parts, and that decides by itself whether to warn. It gets the reasons.
idle_reasons: ContextVar[list[str] | None] = ContextVar("sparse_attn_idle_reasons", default=None)


class NothingRewrittenWarning(UserWarning):
    """A compiled model has no attention that can go sparse."""


def sparse_attn(
    graph: GraphModule, example_inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    state = _state_of_compile(sys._getframe(1).f_locals.get("self"))
    try:
        rewriter, inductor = parse_options({**(options or {}), **({"mode": mode} if mode else {})})
    except ValueError as error:
        return _refusal(str(error))
    sites = rewriter.run(graph, example_inputs)
    compiler = private.compile_fx()
    config: Any = torch.compiler.config
    tag = config.cache_key_tag + _code_version()

    def compile_tagged(*args: Any, **kwargs: Any) -> Any:  # the backward is compiled later, when it first runs
        with config.patch(cache_key_tag=tag):
            return compiler.compile_fx_inner(*args, **kwargs)

    with config.patch(cache_key_tag=tag):
        compiled = compiler.compile_fx(graph, example_inputs, inner_compile=compile_tagged, config_patches=inductor)
    _warn_if_idle(graph, sites, state)  # only now: Inductor may send a graph back to be traced again
    return compiled  # type: ignore[return-value]


def register_if_not_installed() -> None:
    """A bare checkout has no entry point. With one, registering as well would be a duplicate."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="sparse_attn"):
        private.register_backend(sparse_attn)


def _refusal(message: str) -> Callable[..., Any]:
    """Stands in for the graph. Dynamo would wrap an error from the backend, or swallow it and run dense."""

    def refuse(*_: Any) -> Any:
        raise ValueError(message)

    return refuse


sparse_attn.reset = private.reset_cuda_graphs  # type: ignore[attr-defined]


@functools.cache
def _code_version() -> str:
    """The compile caches keep the traced fakes and backward, and would not notice a change to them."""
    folder = pathlib.Path(ops.__file__).parent
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


def _state_of_compile(caller: Any) -> types.SimpleNamespace:
    """What the graphs of one `torch.compile` share. It is kept on that call's wrapper, which is our caller."""
    fresh = types.SimpleNamespace(settled=False, has_breaks=False, reasons={})
    if getattr(caller, "compiler_fn", None) is not sparse_attn:
        return fresh
    # Dynamo reuses graphs between wrappers with equal options. A dict that is changed and reused equals itself.
    caller.kwargs = copy.deepcopy(caller.kwargs)
    return vars(caller).setdefault("sparse_attn_state", fresh)


def _warn_if_idle(graph: GraphModule, sites: list[Site], state: types.SimpleNamespace) -> None:
    if (reasons := idle_reasons.get()) is not None:
        reasons += [site.reason for site in sites if site.reason]
        return
    state.settled |= any(site.rewritten for site in sites)
    state.reasons |= dict.fromkeys(site.reason for site in sites)
    breaks = getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False)
    state.has_breaks |= breaks
    if state.settled or breaks or (state.has_breaks and not sites and not private.is_tracing_after_a_break()):
        return
    state.settled = True
    warn_of_nothing_rewritten(state.reasons)


def warn_of_nothing_rewritten(reasons: Iterable[str]) -> None:
    warnings.warn(
        f"sparse_attn rewrote nothing: {'; '.join(dict.fromkeys(reasons)) or 'the compiled code has no attention'}. "
        "sparse_compile.explain(model)(*inputs) lists every attention and its reason.",
        NothingRewrittenWarning,
        stacklevel=2,
    )
