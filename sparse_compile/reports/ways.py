"""The ways in which a report runs a model. Each leaves the model enabled or compiled as it was before."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from sparse_compile.eager.flex import uncompiled
from sparse_compile.eager.models import suspended
from sparse_compile.options import parse_options
from sparse_compile.passes.follow import followed
from sparse_compile.passes.place import Place
from sparse_compile.reports.escapes import EscapeWatcher
from sparse_compile.switch import enable, models_of

Model = Callable[..., Any]
Options = dict[str, Any]


def under(options: Options | None, model: Any) -> contextlib.AbstractContextManager[None]:
    """Options take the place of those of `enable`, and None asks for a plain model. With `{}` it stays as it is."""
    return contextlib.nullcontext() if options == {} else suspended(models_of(model))


@contextlib.contextmanager
def enabled(model: Any, options: Options | None) -> Iterator[Any]:
    """Yields the model with these options and no others, or for None dense, and with nothing compiled."""
    with under(None, model), uncompiled():
        yield model if options is None else enable(model, **options)


@contextlib.contextmanager
def traced(model: Model, options: Options, watcher: EscapeWatcher | None = None) -> Iterator[Model]:
    """Yields the model under the pass, without Inductor."""
    rewriter = parse_options(options).rewriter

    def backend(graph: GraphModule, example_inputs: Sequence[Any]) -> Model:
        sites = rewriter.run(graph, example_inputs, place := Place(follows=True))
        run = watcher.unwatched(graph.forward) if watcher else graph.forward
        return followed(run, graph, rewriter, place, sites, watcher.lister() if watcher else None)

    with compiled_by(backend, model, options) as compiled:
        yield compiled


@contextlib.contextmanager
def compiled_by(backend: Callable[..., Any], model: Model, options: Options | None) -> Iterator[Model]:
    """Yields the model under this backend alone, which also takes every part that was compiled beforehand.

    Dynamo is reset, because each configuration counts towards the limit past which a model silently runs eagerly.
    With `options`, the compile counts as one of ours, for the ops that are taken outside its graphs.
    """

    def sparse_attn(graph: GraphModule, example_inputs: Sequence[Any], **_: Any) -> Any:
        return backend(graph, example_inputs)

    torch.compiler.reset()
    try:
        with under(options, model), torch.compiler.set_stance(force_backend=backend):
            yield torch.compile(model, backend=backend if options is None else sparse_attn, options=options)
    finally:
        torch.compiler.reset()
