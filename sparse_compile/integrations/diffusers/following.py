"""Finds a pipeline's transformers, and sets the context of each run of an enabled model."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from sparse_compile.idle import Watch
from sparse_compile.integrations.diffusers.clock import Clock
from sparse_compile.integrations.diffusers.layouts import Reader, find_arrangement
from sparse_compile.kernels.methods import method_of
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.options import parse_options


def transformers_of(pipe: Any) -> list[nn.Module]:
    parts = getattr(pipe, "components", {}).items()
    found = [x for name, x in parts if ("transformer" in name or name.startswith("unet")) and isinstance(x, nn.Module)]
    return list(dict.fromkeys(found))


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Lists the outermost modules of the classes that the model says it repeats."""
    kinds = set(getattr(model, "_repeated_blocks", None) or ())
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_repeated = any(kind.__name__ in kinds for kind in type(module).__mro__)
        if is_repeated and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = module
    return list(found.values())


class Follower:
    """The host of an enabled model. Without a clock, the model runs in no step but one of the user's own."""

    def __init__(
        self, model: nn.Module, clock: Clock | None, reader: Reader | None, options: Mapping[str, Any], watch: Watch
    ) -> None:
        if reader is not None and not callable(reader):
            raise ValueError(f"'layout' must be a function of the model and its inputs, not {reader!r}")
        self.clock, self.reader, self.watch = clock, reader, watch
        self.wants_layout = bool(clock or reader or method_of(parse_options(options).rewriter.settings).needs_grid)
        self.given: Any = {key: () for key in ("protect", "references") if options.get(key) is not None}
        parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
        self.names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]

    @contextlib.contextmanager
    def __call__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[None]:
        inputs = {**dict(zip(self.names, args)), **kwargs}
        call = self.clock.pipeline_call() if self.clock else None
        watches = [] if self.watch.is_judged else [self.watch]
        with context.updated(model=model, **self._layouts(model, inputs)), context.observed_by(*watches):
            with self.clock.tick(call, inputs) if self.clock else contextlib.nullcontext():
                yield
        if call:  # a later run may be longer, as in a pyramid of sizes
            call.at_end.add(self.watch.judge)
        else:
            self.watch.judge()

    def _layouts(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The context's `layout` and `layout_at`."""
        arrangement = find_arrangement(model, inputs, self.reader) if self.wants_layout else None
        main = arrangement.expected() if arrangement else None
        # Context parallelism cuts each part on its own, and joins them in another order.
        if (
            not arrangement
            or not main
            or (getattr(model, "_parallel_config", None) and (main.protect or main.references))
        ):
            return {"layout": None, "layout_at": None}

        def layout_at(tokens: int) -> Layout | None:
            layout = arrangement.layout(tokens)
            return layout and layout._replace(**self.given)  # the user's own spans hold, even where there are none

        return {"layout": layout_at(main.tokens), "layout_at": layout_at}
