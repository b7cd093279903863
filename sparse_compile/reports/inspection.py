"""Runs the pass without Inductor, and reports what it did."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from sparse_compile.eager.models import suspended
from sparse_compile.integrations import ring
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.options import parse_options, warn_of_unmatched_globs
from sparse_compile.passes.follow import followed
from sparse_compile.passes.place import Place, joined
from sparse_compile.passes.site import Site
from sparse_compile.reports.escapes import EscapeWatcher
from sparse_compile.switch import models_of

Program = TypeVar("Program", GraphModule, ExportedProgram)
Report = Log  # by this name, a pickled graph module knows the type of its `meta["sparse_attn"]`


def rewrite(graph_module: Program, **options: Any) -> Program:
    """Runs the pass alone on a graph module or an exported program, in place, and returns it.

    The options are the backend's, such as `target_error`, `keep` and `min_tokens`. Afterwards the graph module's
    `meta["sparse_attn"]` holds the report.

    Example:
        >>> program = sc.rewrite(torch.export.export(model, inputs), keep=0.25)
    """
    private.require("compile")
    module = graph_module.graph_module if isinstance(graph_module, ExportedProgram) else graph_module
    if not isinstance(module, GraphModule):
        raise TypeError(f"rewrite takes a GraphModule or an ExportedProgram, not a {type(module).__name__}")
    module.meta["sparse_attn"] = Log(sites=parse_options(options).rewriter.run(module))
    return graph_module


def explain(model: Callable[..., Any], **options: Any) -> Callable[..., Log]:
    """Returns a function that runs the model once, and reports on each attention: sparse, or dense and why.

    The options are the backend's, such as `target_error`, `keep` and `min_tokens`. The model is left as it was.
    Like `torch._dynamo.explain`, it resets Dynamo.

    Example:
        >>> print(sc.explain(model, min_tokens=4096)(inputs))
    """
    private.require("compile", "paths", "reports")
    rewriter, model = parse_options(options).rewriter, private.unwrapped(model)

    def run(*args: Any, **kwargs: Any) -> Log:
        watcher = EscapeWatcher(model)

        def backend(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            place, listed = Place(follows=True), set()

            def list_sites(here: Place, sites: list[Site]) -> None:  # under hooks, one graph runs in many blocks
                if (key := (id(here.root), here.prefix)) not in listed:
                    listed.add(key)
                    part = watcher.paths.get(id(here.root), "")  # where a part that was compiled beforehand is
                    watcher.sites += [dataclasses.replace(site, module=joined(part, site.module)) for site in sites]

            sites = rewriter.run(graph, example_inputs, place)
            return followed(watcher.unwatched(graph.forward), graph, rewriter, place, sites, list_sites)

        ring.prepare()
        if watcher.paths:
            warn_of_unmatched_globs(rewriter, watcher.paths.values())
        with under(options, model), compiled_by(backend, model, options) as compiled, watcher.watching():
            with context.observed_by(log := Log(Detail.DENSITY, sites=watcher.sites)):
                compiled(*args, **kwargs)
        return log

    return run


@contextlib.contextmanager
def rewriting(**options: Any) -> Iterator[None]:
    """Has `torch._dynamo.explain`, which calls no backend, show the graphs as these options rewrite them.

    Example:
        >>> with sc.rewriting(keep=0.25):
        ...     print(torch._dynamo.explain(model)(inputs))
    """
    private.require("compile", "rewriting")
    with private.before_explaining(parse_options(options).rewriter.run):
        yield


def under(options: dict[str, Any], model: Any) -> contextlib.AbstractContextManager[None]:
    """Options that are given take the place of those of `enable`. Without any, the model is looked at as it is."""
    return suspended(models_of(model)) if options else contextlib.nullcontext()


@contextlib.contextmanager
def compiled_by(
    backend: Callable[..., Any], model: Callable[..., Any], options: Any = None
) -> Iterator[Callable[..., Any]]:
    """Yields the model under this backend alone, which also takes every part that was compiled beforehand.

    Dynamo is reset, because each configuration counts towards the limit past which a model silently runs eagerly.
    With `options`, the compile counts as one of ours, for the ops that are taken outside its graphs.
    """

    def sparse_attn(graph: GraphModule, example_inputs: Sequence[Any], **_: Any) -> Any:
        return backend(graph, example_inputs)

    torch.compiler.reset()
    try:
        with torch.compiler.set_stance(force_backend=backend):
            yield torch.compile(model, backend=backend if options is None else sparse_attn, options=options)
    finally:
        torch.compiler.reset()
