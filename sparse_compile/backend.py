"""The `torch.compile` backend: run the pass, then hand the graph to Inductor."""

import functools
import hashlib
import importlib.metadata
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from sparse_compile import idle
from sparse_compile.integrations import ring
from sparse_compile.kernels import ops, private
from sparse_compile.options import parse_options, plain
from sparse_compile.passes import follow
from sparse_compile.passes.place import Place
from sparse_compile.profiles import SizeWatch


def sparse_attn(
    graph: GraphModule, example_inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Rewrites the graph's attention, and compiles it with Inductor. docs/api.md lists the options.

    Example:
        >>> compiled = torch.compile(model, backend="sparse_attn", options={"target_error": 0.1})
    """
    idle.note_use()
    try:
        private.require("attention", "compile", *["paths"] * bool({"include", "exclude"} & {*(options or ())}))
    except private.UnsupportedTorchError as error:
        return _refusal(error)
    ring.prepare()
    if call := private.running_compile():
        # Dynamo reuses graphs between compiles with equal options. A dict that is changed and reused equals itself.
        private.keep_options(call, plain)
    try:
        rewriter, inductor, profile = parse_options({**(options or {}), **({"mode": mode} if mode else {})})
    except ValueError as error:
        return _refusal(error)
    place = Place(follows=not inductor.get("triton.cudagraphs"))
    paths = place.known_paths(graph) if rewriter.include or rewriter.exclude else set()
    sites = rewriter.run(graph, example_inputs, place)
    compiled = _inductor(graph, example_inputs, inductor)
    idle.note_graph(graph, rewriter, place, sites, paths)  # only now: Inductor may send a graph back to be traced again
    if profile:
        profile.warn_if_unfit([] if place.root is None else [place.root])
        compiled = SizeWatch(profile).around(compiled)
        if call:  # the same path may hold another profile at the next compile
            private.keep_options(call, lambda given: given | {"options": plain(options) | {"profile": profile}})
    return follow.followed(compiled, graph, rewriter, place, sites, idle.note_run)


def _inductor(graph: GraphModule, example_inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
    compiler = private.compile_fx()
    config: Any = torch.compiler.config
    tag = config.cache_key_tag + code_version()

    def compile_tagged(*args: Any, **kwargs: Any) -> Any:  # the backward is compiled later, when it first runs
        with config.patch(cache_key_tag=tag):
            return compiler.compile_fx_inner(*args, **kwargs)

    with config.patch(cache_key_tag=tag):
        return compiler.compile_fx(graph, example_inputs, inner_compile=compile_tagged, config_patches=patches)


def register_if_not_installed() -> None:
    """A bare checkout has no entry point. With one, registering as well would be a duplicate."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="sparse_attn"):
        private.register_backend(sparse_attn)


def _refusal(error: Exception) -> Callable[..., Any]:
    """Stands in for the graph. Dynamo would wrap an error from the backend, or swallow it and run dense."""

    def refuse(*_: Any) -> Any:
        raise type(error)(*error.args)

    return refuse


sparse_attn.reset = private.reset_cuda_graphs  # type: ignore[attr-defined]


@functools.cache
def code_version() -> str:
    """The compile caches keep the traced fakes and backward, and would not notice a change to them."""
    files = [
        path for module in (ops, follow) for path in sorted(pathlib.Path(str(module.__file__)).parent.rglob("*.py"))
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
