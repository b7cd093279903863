"""Runs the pass without Inductor, and reports what it did."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.export import ExportedProgram
from torch.fx import GraphModule

from sparse_compile.integrations import ring
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.options import parse_options, warn_of_unmatched_globs
from sparse_compile.reports.escapes import EscapeWatcher
from sparse_compile.reports.ways import traced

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
        ring.prepare()
        if watcher.paths:
            warn_of_unmatched_globs(rewriter, watcher.paths.values())
        log = Log(Detail.DENSITY, sites=watcher.sites)
        with traced(model, options, watcher) as compiled, watcher.watching(), context.observed_by(log):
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
