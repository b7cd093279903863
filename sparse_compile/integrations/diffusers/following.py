"""What `compile_pipeline` and `enable` both do around each run of a model."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from sparse_compile.eager.selection import Selection
from sparse_compile.integrations import ring
from sparse_compile.integrations.diffusers.clock import Clock
from sparse_compile.integrations.diffusers.layouts import Reader, find_layout
from sparse_compile.kernels.methods import method_of
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.options import parse_options, warn_of_unmatched_globs


def transformers_of(pipe: Any) -> list[nn.Module]:
    parts = getattr(pipe, "components", {}).items()
    found = [x for name, x in parts if ("transformer" in name or name.startswith("unet")) and isinstance(x, nn.Module)]
    return list(dict.fromkeys(found))


class Follower:
    """Without a clock, the model runs as it would under the backend: in no step, and with only its grid found."""

    def __init__(
        self,
        model: nn.Module,
        clock: Clock | None,
        dense_layers: Any,
        reader: Reader | None,
        options: Mapping[str, Any],
    ) -> None:
        if reader is not None and not callable(reader):
            raise ValueError(f"'layout' must be a function of the model and its inputs, not {reader!r}")
        self.clock, self.reader, self.rewriter = clock, reader, parse_options(options).rewriter
        self.selection = Selection(model, self.rewriter, dense_layers)
        self.given = [key for key, given in options.items() if given is not None]
        parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
        self.names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]

    @contextlib.contextmanager
    def run(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Layout | None]:
        inputs = {**dict(zip(self.names, args)), **kwargs}
        is_wanted = self.clock or method_of(self.rewriter.settings).needs_grid
        layout = find_layout(model, inputs, self.reader) if is_wanted else None
        if layout and getattr(model, "_parallel_config", None) and (layout.protect or layout.references):
            layout = None  # context parallelism cuts each part on its own, and joins them in another order
        facts = {"layout": layout, "given": self.given, "layer_reason": self.selection}
        with self.clock.tick(model, inputs, **facts) if self.clock else contextlib.nullcontext():
            yield layout


def follow(
    models: Sequence[nn.Module], clock: Clock | None, dense_layers: Any, reader: Any, options: Mapping[str, Any]
) -> list[Follower]:
    """Checks every argument, and changes no model."""
    layers = tuple(dense_layers) if isinstance(dense_layers, Iterator) else dense_layers  # each model reads it
    followers = [Follower(model, clock, layers, reader, options) for model in models]
    warn_of_unmatched_globs(followers[0].rewriter, [path for model in models for path, _ in model.named_modules()])
    ring.prepare()
    return followers
