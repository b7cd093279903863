"""Sets the context of each run of an enabled model."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sparse_compile.idle import Watch
from sparse_compile.integrations.diffusers.clock import Clock
from sparse_compile.integrations.diffusers.denoisers import takes_a_timestep
from sparse_compile.integrations.diffusers.layouts import Reader, condition_lengths, find_arrangement
from sparse_compile.kernels.methods import method_of
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.options import parse_options
from sparse_compile.schedule.layouts.calls import FitWatch, LayoutAt, is_of_a_condition
from sparse_compile.schedule.layouts.shards import shard_layouts


class Follower:
    """The host of an enabled model. Without a clock, the model runs in no step but one of the user's own."""

    def __init__(
        self, model: nn.Module, clock: Clock | None, reader: Reader | None, options: Mapping[str, Any], watch: Watch
    ) -> None:
        if reader is not None and not callable(reader):
            raise ValueError(f"'layout' must be a function of the model and its inputs, not {reader!r}")
        self.clock, self.reader, self.watch, self.fit = clock, reader, watch, FitWatch()
        self.needs_layout = bool(clock or reader or method_of(parse_options(options).rewriter.settings).needs_grid)
        self.is_denoiser = takes_a_timestep(model)
        self.given: Any = {key: () for key in ("protect", "references") if options.get(key) is not None}
        parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
        self.names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]

    @contextlib.contextmanager
    def __call__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[None]:
        inputs = {**dict(zip(self.names, args)), **kwargs}
        call = self.clock.pipeline_call() if self.clock else None
        watches: list[Any] = [self.watch] * (not self.watch.is_judged)
        watches += [self.fit] * bool(self.reader and not self.fit.is_settled)
        with context.updated(model=model, **self._layouts(model, inputs)), context.observed_by(*watches):
            with self.clock.tick(call, inputs) if self.clock else contextlib.nullcontext():
                yield
        for watch in watches:
            if call:  # a later run may be longer, as in a pyramid of sizes
                call.at_end.add(watch.judge)
            else:
                watch.judge()

    def _layouts(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the context's `layout`, `layout_at` and `is_of_a_condition`."""
        # Position ids are read on the host, which a CUDA graph does not allow.
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not (self.needs_layout or (self.is_denoiser and not is_capturing)):
            return dict.fromkeys(("layout", "layout_at", "is_of_a_condition"))
        arrangement = find_arrangement(model, inputs, self.reader)
        found: LayoutAt = arrangement.layout if arrangement else lambda _: None
        if arrangement and (parallel := _context_parallelism(model)):
            found = shard_layouts(arrangement.expected(), *parallel).get

        def layout_at(tokens: int) -> Layout | None:
            layout = found(tokens)
            return layout and layout._replace(**self.given)  # the user's own spans hold, even where there are none

        tokens = arrangement.expected().tokens if arrangement else 0
        return {
            "layout": layout_at(tokens),
            "layout_at": self.fit.watching(layout_at, tokens) if arrangement and arrangement.is_given else layout_at,
            "is_of_a_condition": functools.partial(is_of_a_condition, found, condition_lengths(inputs)),
        }


def _context_parallelism(model: nn.Module) -> tuple[int, int, bool] | None:
    """Returns the degrees of the ring and of Ulysses, and whether the model's plan cuts the text by itself."""
    config = getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None)
    if config is None:
        return None
    inputs = [x for x in (getattr(model, "_cp_plan", None) or {}).values() if isinstance(x, Mapping)]
    return config.ring_degree, config.ulysses_degree, any("encoder_hidden_states" in x for x in inputs)
