"""`enable` and `disable`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from sparse_compile.eager import modules
from sparse_compile.idle import BROKEN, NothingRewrittenWarning, idle_reasons
from sparse_compile.integrations.diffusers.clock import Clock
from sparse_compile.integrations.diffusers.following import Follower, follow, transformers_of
from sparse_compile.integrations.diffusers.pipelines import restore
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import method_of
from sparse_compile.schedule.steps import Schedule

Target = TypeVar("Target")

_OF_PIPELINES = tuple(field.name for field in dataclasses.fields(Schedule))
_NO_ATTENTION = (
    "the model called neither PyTorch's scaled_dot_product_attention nor flash-attn. If it calls SageAttention or "
    "xformers, have it call one of those. Attention that is written out by hand, or that is in a compiled "
    "nn.TransformerEncoderLayer, needs the torch.compile backend"
)


def enable(model_or_pipe: Target, **options: Any) -> Target:
    """Make the attention of a module, or of a diffusers pipeline's transformers, sparse with no `torch.compile`.

    It takes the backend's options but for Inductor's, `dense_layers` and `layout`, and on a pipeline the other
    arguments of `compile_pipeline`. A second call replaces the options. Returns its first argument.
    """
    models, is_pipeline = _models(model_or_pipe), not isinstance(model_or_pipe, nn.Module)
    if not models:
        kind = type(model_or_pipe).__name__
        raise TypeError(f"enable needs a torch.nn.Module, or a diffusers pipeline with a transformer, not a {kind}")
    for key in ("mode", "inductor"):
        if options.get(key) is not None:
            raise ValueError(f"option {key!r} is Inductor's, and enable compiles nothing: give it to torch.compile")
    schedule = {key: options.pop(key) for key in _OF_PIPELINES if key in options}
    if schedule and not is_pipeline:
        key = next(iter(schedule))
        raise ValueError(f"{key!r} needs a pipeline: enable that, or give it to sparse_compile.Steps in your own loop")
    clock = Clock(model_or_pipe, Schedule(**schedule)) if is_pipeline else None
    followers = follow(models, clock, options.pop("dense_layers", ()), options.pop("layout", None), options)
    disable(model_or_pipe)
    for model, follower in zip(models, followers):
        modules.install(model, follower.rewriter.settings, follower.selection, _Host(follower))
    return model_or_pipe


def disable(model_or_pipe: Target) -> Target:
    """Put back the module or the pipeline as it was before `enable`, or `compile_pipeline`. Returns it."""
    for model in _models(model_or_pipe):
        restore(model)
    return model_or_pipe


@contextlib.contextmanager
def suspended(model_or_pipe: Any) -> Iterator[None]:
    """Inside this block it is as after `disable`, and free to be changed. Afterwards it is as it was."""
    parts = [part for model in _models(model_or_pipe) for part in model.modules()]
    saved = [(modules.layer_of(part), private.compiled_call(part)) for part in parts]
    disable(model_or_pipe)
    try:
        yield
    finally:
        disable(model_or_pipe)
        for part, (layer, compiled) in zip(parts, saved):
            modules.put(part, layer)
            private.set_compiled_call(part, compiled)


def _models(model_or_pipe: Any) -> list[nn.Module]:
    found = [model_or_pipe] if isinstance(model_or_pipe, nn.Module) else transformers_of(model_or_pipe)
    return [private.unwrapped(model) for model in found]


class _Host:
    """Surrounds each run of one model."""

    def __init__(self, follower: Follower) -> None:
        self.follower, self.has_run = follower, False

    @contextlib.contextmanager
    def __call__(self, model: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> Iterator[tuple[int, tuple[int, ...]]]:
        reasons: list[str] | None = None if self.has_run else []
        token = idle_reasons.set(reasons)
        try:
            with self.follower.run(model, args, kwargs) as layout:
                has_grid = layout and method_of(self.follower.rewriter.settings).needs_grid
                yield (layout.tokens, layout.op_grid(layout.tokens)) if layout and has_grid else (0, ())
        finally:
            idle_reasons.reset(token)
        self.has_run = True
        if reasons is not None and all(reasons):
            why = "; ".join(dict.fromkeys(x for x in reasons if x != BROKEN)) or _NO_ATTENTION
            warnings.warn(f"sparse_attn left all attention dense: {why}.", NothingRewrittenWarning, stacklevel=2)
