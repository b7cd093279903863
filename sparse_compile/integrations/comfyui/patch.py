"""What the node adds to a model: a wrapper around the sampler, one around each run, and the attention override."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sparse_compile.integrations.comfyui.hook import read_call
from sparse_compile.integrations.comfyui.layers import count_layers, parse_layers, running_layer
from sparse_compile.integrations.comfyui.layouts import Inputs, find_layout, read_inputs
from sparse_compile.integrations.comfyui.sampling import Sampling, Story, remember, story_before
from sparse_compile.kernels.runtime import context, records
from sparse_compile.kernels.runtime.observers import Log
from sparse_compile.kernels.sdpa.eager import try_sparse
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.reasons import DenseLayer, OtherOverride
from sparse_compile.kernels.spec.settings import Settings
from sparse_compile.schedule.steps import Schedule, logger

KEY = "sparse_compile"  # of our wrappers and our attachment
OVERRIDE = "optimized_attention_override"
SAMPLING, FORWARD = f"{KEY}_sampling", f"{KEY}_forward"  # in transformer_options, which go wherever the model runs

UNNUMBERED = "dense_layers has no effect, because this model does not say which layer is running"


@dataclasses.dataclass
class Forward:
    """One run of the model."""

    patch: "Patch"
    sampling: Sampling
    inputs: Inputs
    layouts: dict[int, Layout | None] = dataclasses.field(default_factory=dict)  # by the number of tokens
    calls: int = 0
    is_numbered: bool = False  # whether any call said its layer. A refiner's, before the main blocks, does not
    went_sparse: bool = False
    is_dense: bool = False  # while the user's kernel runs, which may be an override that leads back here


def apply_patch(
    model: Any,
    settings: Settings,
    schedule: Schedule,
    dense_layers: str = "",
    make_log: Callable[[], Log] = Log.sampling,
) -> Any:
    """Returns a clone of the ModelPatcher. It takes the place of an earlier patch of ours."""
    network = model.get_model_object("diffusion_model")
    layers, clone = parse_layers(dense_layers, count_layers(network)), model.clone()
    options = clone.model_options.setdefault("transformer_options", {})
    previous = options.get(OVERRIDE)
    previous = previous.previous if isinstance(previous, Patch) else previous
    options[OVERRIDE] = patch = Patch(settings, schedule, layers, network, previous, make_log)
    for kind, wrapper in (("outer_sample", patch.around_sampler), ("apply_model", patch.around_model)):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    clone.set_attachments(KEY, patch)
    return clone


@dataclasses.dataclass(eq=False)
class Patch:
    """It is itself the override. `previous` is the one that was there, which gets what stays dense."""

    settings: Settings
    schedule: Schedule
    dense_layers: frozenset[int]
    network: Any = dataclasses.field(repr=False)
    previous: Callable[..., Tensor] | None
    make_log: Callable[[], Log]
    latest: Story | None = dataclasses.field(default=None, repr=False)

    def __deepcopy__(self, memo: Any) -> "Patch":
        return self  # some nodes copy a model's options deeply, and this holds the weights

    def around_sampler(
        self, executor: Any, noise: Tensor, latent: Tensor, sampler: Any, sigmas: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if len(levels := sigmas.tolist()) < 2:
            return executor(noise, latent, sampler, sigmas, *args, **kwargs)
        guider, self.latest = executor.class_obj, None
        model_sampling = guider.model_patcher.get_model_object("model_sampling")
        before = story_before(levels, noise, latent, model_sampling)
        sampling = Sampling(self.schedule, levels, before, model_sampling, self.make_log(), noise.shape)
        options = guider.model_options["transformer_options"]
        options[SAMPLING] = sampling
        try:
            samples = executor(noise, latent, sampler, sigmas, *args, **kwargs)
        finally:
            options.pop(SAMPLING, None)
        self.latest = sampling.finish()
        remember(samples, self.latest)
        return samples

    def around_model(
        self, executor: Any, x: Tensor, t: Tensor, concat: Any, text: Any, control: Any, options: Any, **kwargs: Any
    ) -> Tensor:
        with self._forward(options, read_inputs(self.network, x, text, kwargs)) as forward:
            options = options | {FORWARD: forward}
            if (later := options.get(OVERRIDE)) is not self:
                options[OVERRIDE] = functools.partial(self._beside, later)
            return executor(x, t, concat, text, control, options, **kwargs)

    @torch.compiler.disable
    def __call__(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        options = kwargs.get("transformer_options") or {}
        if (forward := options.get(FORWARD)) is not None:
            return self._attend(forward, self.previous, func, args, kwargs)
        with self._forward(options, Inputs(self.network)) as forward:  # a caller that went around `apply_model`
            return self._attend(forward, self.previous, func, args, kwargs)

    @torch.compiler.disable
    def _beside(self, later: Callable[..., Tensor] | None, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        """A later node took the slot. The first call shows whether it calls ours. If not, ours goes in front."""
        forward = kwargs["transformer_options"][FORWARD]
        sampling, calls = forward.sampling, forward.calls
        if later is None or sampling.is_chained is False:
            return self._attend(forward, later, func, args, kwargs)
        out = later(func, *args, **kwargs)
        if sampling.is_chained is None:
            sampling.is_chained = forward.calls > calls
            if not sampling.is_chained:
                records.add_dense(self._name(forward, kwargs["transformer_options"]), OtherOverride("a later one"))
        return out

    @contextlib.contextmanager
    def _forward(self, options: Mapping[str, Any], inputs: Inputs) -> Iterator[Forward]:
        sampling = options.get(SAMPLING) or self._lone_sampling(options)
        sigma = options.get("sigmas")
        step = sampling.first if sigma is None else sampling.step_at(float(sigma.flatten()[0]))
        dense = {f"layer {layer}": DenseLayer("layer") for layer in self.dense_layers}
        branches = tuple(options.get("uuids") or options.get("cond_or_uncond") or [None])
        with sampling.generation.run(step, branches=branches, window=_window(options, inputs, sampling)):
            with context.updated(model=bool(inputs.latent), selection=dense.get):
                yield (forward := Forward(self, sampling, inputs))
        if self.dense_layers and forward.went_sparse and not forward.is_numbered and UNNUMBERED not in sampling.notes:
            sampling.notes.append(UNNUMBERED)
            logger.warning("sparse_attn: %s", UNNUMBERED)

    def _lone_sampling(self, options: Mapping[str, Any]) -> Sampling:
        """Outside a sampler nothing is carried, and the dense steps hold if the schedule is known."""
        if options.get("sigmas") is not None and len(sigmas := options.get("sample_sigmas", ())) > 1:
            return Sampling(self.schedule, sigmas.tolist())
        return Sampling(Schedule(dense_steps=0), [1.0, 0.0])

    def _attend(self, forward: Forward, dense: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        was_dense = forward.is_dense
        if forward.patch is self and not was_dense:
            if (out := self._try_sparse(forward, args, kwargs)) is not None:
                return out
            forward.is_dense = True
        try:
            return dense(func, *args, **kwargs) if dense else func(*args, **kwargs)
        finally:
            forward.is_dense = was_dense

    def _try_sparse(self, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        call, options = read_call(*args, **kwargs), kwargs.get("transformer_options") or {}
        name, tokens = self._name(forward, options), call.attention.query.shape[-2]
        if tokens not in forward.layouts:
            forward.layouts[tokens] = find_layout(options, forward.inputs, tokens)
        layout = forward.layouts[tokens] if call.attention.key.shape[-2] == tokens else None
        settings = self.settings if call.allows_int8 else dataclasses.replace(self.settings, precision=None)
        with context.updated(layout=layout), _outside_recorded_allocations():
            out = try_sparse(call.attention, settings, name, layout.op_grid(tokens) if layout else ())
        if out is None:
            return None
        forward.went_sparse = True
        return call.result(out)

    def _name(self, forward: Forward, options: Mapping[str, Any]) -> str:
        layer, forward.calls = running_layer(options, self.network), forward.calls + 1
        forward.is_numbered |= layer is not None
        return f"call {forward.calls - 1}" if layer is None else f"layer {layer}"


def _window(options: Mapping[str, Any], inputs: Inputs, sampling: Sampling) -> Hashable:
    """Returns a value that is equal where runs see the same tokens.

    For an area or a tile it is None, and the schedule looks for itself.
    """
    if (frames := getattr(options.get("context_window"), "index_list", None)) is not None:
        return tuple(frames)
    return () if not sampling.shape or tuple(inputs.latent[2:]) == sampling.shape[2:] else None


def _outside_recorded_allocations() -> contextlib.AbstractContextManager[Any]:
    """Newer ComfyUIs record a run's allocations and reuse them in the next. Token orders outlive their run."""
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", contextlib.nullcontext)()
