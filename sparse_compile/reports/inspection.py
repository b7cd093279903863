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
from sparse_compile.kernels.runtime.calls import Call, Gain, layouts
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.kernels.spec.tables import format_table
from sparse_compile.options import parse_options, warn_of_unmatched_globs
from sparse_compile.passes.follow import followed
from sparse_compile.passes.place import Place, joined
from sparse_compile.passes.site import Site
from sparse_compile.reports.escapes import EscapeWatcher
from sparse_compile.reports.results import with_dense_sites
from sparse_compile.reports.state import preserved
from sparse_compile.switch import models_of

Program = TypeVar("Program", GraphModule, ExportedProgram)


@dataclasses.dataclass
class Report:
    sites: list[Site] = dataclasses.field(default_factory=list)
    calls: Sequence[Call] = dataclasses.field(default=(), repr=False, compare=False)  # where the model has also run

    def __str__(self) -> str:
        if not self.sites:
            return "No attention was found."
        rows = [(site.module or "(top level)", site.shape, _outcome(site)) for site in self.sites]
        table = format_table(("module", "batch x heads x queries x keys x dim", "outcome"), rows)
        count = f"{sum(site.rewritten for site in self.sites)} of {len(self.sites)} rewritten"
        remedies = dict.fromkeys(f"{site.reason.remedy}." for site in self.sites if site.reason and site.reason.remedy)
        opening = filter(None, [Gain.of(self.calls).headline, layouts(self.calls)]) if self.calls else []
        return "\n".join([*opening, table, *remedies, count])


def _outcome(site: Site) -> str:
    if site.reason:
        return f"dense: {site.reason}"
    return f"sparse when {site.condition}" if site.condition else "sparse"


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
    module.meta["sparse_attn"] = Report(parse_options(options).rewriter.run(module))
    return graph_module


def explain(model: Callable[..., Any], **options: Any) -> Callable[..., Report]:
    """Returns a function that runs the model once, and reports on each attention: sparse, or dense and why.

    The options are the backend's, such as `target_error`, `keep` and `min_tokens`. The model is left as it was.
    Like `torch._dynamo.explain`, it resets Dynamo.

    Example:
        >>> print(sc.explain(model, min_tokens=4096)(inputs))
    """
    private.require("compile", "paths", "reports")
    rewriter, model = parse_options(options).rewriter, private.unwrapped(model)

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report()
        watcher = EscapeWatcher(model, report.sites)

        def backend(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            place, listed = Place(follows=True), set()

            def list_sites(here: Place, sites: list[Site]) -> None:  # under hooks, one graph runs in many blocks
                if (key := (id(here.root), here.prefix)) not in listed:
                    listed.add(key)
                    part = watcher.paths.get(id(here.root), "")  # where a part that was compiled beforehand is
                    report.sites += [dataclasses.replace(site, module=joined(part, site.module)) for site in sites]

            sites = rewriter.run(graph, example_inputs, place)
            return followed(watcher.unwatched(graph.forward), rewriter, place, sites, list_sites)

        ring.prepare()
        if watcher.paths:
            warn_of_unmatched_globs(rewriter, watcher.paths.values())
        with under(options, model), preserved(model), compiled_by(backend, model) as compiled, watcher.watching():
            with context.observed_by(log := Log(Detail.DENSITY)):
                compiled(*args, **kwargs)
        report.calls = with_dense_sites(log.calls, report.sites)
        return report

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
def compiled_by(backend: Callable[..., Any], model: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Yields the model under this backend alone, which also takes every part that was compiled beforehand.

    Dynamo is reset, because each configuration counts towards the limit past which a model silently runs eagerly.
    """
    torch.compiler.reset()
    try:
        with torch.compiler.set_stance(force_backend=backend):
            yield torch.compile(model, backend=backend)
    finally:
        torch.compiler.reset()
