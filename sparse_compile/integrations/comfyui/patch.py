"""What the node adds to a model: a wrapper around the sampler, one around each run, and the attention override."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sparse_compile.integrations.comfyui import report
from sparse_compile.integrations.comfyui.forward import RIVAL, Forward
from sparse_compile.integrations.comfyui.hook import HookCall, Override
from sparse_compile.integrations.comfyui.layers import count_layers, parse_layers
from sparse_compile.integrations.comfyui.layouts import Inputs, read_inputs
from sparse_compile.integrations.comfyui.sampling import Sampling, remember, story_before
from sparse_compile.integrations.comfyui.trained import Trained
from sparse_compile.integrations.comfyui.workflow import node_name, show_status
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.observers import Log
from sparse_compile.kernels.spec.reasons import DenseLayer
from sparse_compile.kernels.spec.settings import Settings
from sparse_compile.schedule.steps import Schedule

KEY = "sparse_compile"  # of our wrappers and our attachment
OVERRIDE = "optimized_attention_override"
SAMPLING, FORWARD = f"{KEY}_sampling", f"{KEY}_forward"  # in transformer_options, which go wherever the model runs

UNNUMBERED = "dense_layers has no effect, because this model does not say which layer is running"
RUNNING, STOPPED = "Sampling...", "The sampler did not finish."


def apply_patch(
    model: Any,
    settings: Settings,
    schedule: Schedule,
    dense_layers: str = "",
    make_log: Callable[[], Log] = Log.sampling,
    *,
    trained: Trained | None = None,
    node_id: str | None = None,
    notes: tuple[str, ...] = (),
) -> Any:
    """Returns a clone of the ModelPatcher. It takes the place of an earlier patch of ours."""
    network = model.get_model_object("diffusion_model")
    layers, clone = parse_layers(dense_layers, count_layers(network)), model.clone()
    options = clone.model_options.setdefault("transformer_options", {})
    previous = options.get(OVERRIDE)
    previous = previous.previous if isinstance(previous, Patch) else previous
    options[OVERRIDE] = patch = Patch(settings, schedule, layers, network, previous, make_log, trained, node_id, notes)
    for kind, wrapper in (("outer_sample", patch.around_sampler), ("apply_model", patch.around_model)):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    clone.set_attachments(KEY, patch)
    return clone


@dataclasses.dataclass(eq=False)
class Patch(Override):
    """It is itself the override. `previous` is the one that was there, which gets what stays dense."""

    settings: Settings
    schedule: Schedule
    dense_layers: frozenset[int]
    network: Any = dataclasses.field(repr=False)
    previous: Callable[..., Tensor] | None
    make_log: Callable[[], Log]
    trained: Trained | None = dataclasses.field(repr=False)
    node_id: str | None
    notes: tuple[str, ...]  # for every report
    identity: object = dataclasses.field(default_factory=object)  # a story holds this, and so not the weights

    def __deepcopy__(self, memo: Any) -> "Patch":
        return self  # some nodes copy a model's options deeply, and this holds the weights

    def around_sampler(
        self, executor: Any, noise: Tensor, latent: Tensor, sampler: Any, sigmas: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if len(levels := sigmas.tolist()) < 2:
            return executor(noise, latent, sampler, sigmas, *args, **kwargs)
        guider = executor.class_obj
        model_sampling = guider.model_patcher.get_model_object("model_sampling")
        before = story_before(levels, noise, latent, model_sampling)
        sampling = Sampling(self.schedule, levels, before, model_sampling, self.make_log(), noise.shape)
        sampling.notes += self.notes
        options, status = guider.model_options["transformer_options"], STOPPED
        options[SAMPLING] = sampling
        show_status(self.node_id, RUNNING)
        try:
            samples = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            for rival in [] if sampling.saw_picture else _around_the_hook(guider.model_patcher, options):
                sampling.warn(RIVAL.format(node_name(rival)))
            remember(samples, story := sampling.finish(), self.identity)
            status = report.as_status(story)
        finally:
            options.pop(SAMPLING, None)
            show_status(self.node_id, status)
        return samples

    def around_model(
        self, executor: Any, x: Tensor, t: Tensor, concat: Any, text: Any, control: Any, options: Any, **kwargs: Any
    ) -> Tensor:
        network = executor.class_obj.diffusion_model  # a later node may have loaded the model again
        with self._forward(options, read_inputs(network, x, text, kwargs)) as forward:
            options = options | forward.numbering(options) | {FORWARD: forward}
            if (later := options.get(OVERRIDE)) is not self:
                options[OVERRIDE] = Beside(later)
            with _own_graphs(), forward.watching_layers():
                return executor(x, t, concat, text, control, options, **kwargs)

    def handle(self, call: HookCall) -> Tensor:
        if (forward := call.options.get(FORWARD)) is None:  # a caller that went around `apply_model`
            with self._forward(call.options, Inputs(self.network)) as forward:
                return forward.attend(call, self.previous)
        if forward.owner is self and not forward.is_busy:
            return forward.attend(call, self.previous)
        return call.pass_to(self.previous)

    @contextlib.contextmanager
    def _forward(self, options: Mapping[str, Any], inputs: Inputs) -> Iterator[Forward]:
        sampling = options.get(SAMPLING) or self._lone_sampling(options)
        sigma = options.get("sigmas")
        step = sampling.first if sigma is None else sampling.step_at(float(sigma.flatten()[0]))
        dense = {f"layer {layer}": DenseLayer("layer") for layer in self.dense_layers}
        branches = tuple(options.get("uuids") or options.get("cond_or_uncond") or [None])
        with sampling.generation.run(step, branches=branches, window=_window(options, inputs, sampling)):
            with context.updated(model=bool(inputs.latent), selection=dense.get):
                yield (forward := Forward(self, self.settings, sampling, inputs, self.trained))
        if self.dense_layers and forward.went_sparse and not forward.is_numbered:
            sampling.warn(UNNUMBERED)

    def _lone_sampling(self, options: Mapping[str, Any]) -> Sampling:
        """Outside a sampler nothing is carried, and the dense steps hold if the schedule is known."""
        if options.get("sigmas") is not None and len(sigmas := options.get("sample_sigmas", ())) > 1:
            return Sampling(self.schedule, sigmas.tolist())
        return Sampling(Schedule(dense_steps=0), [1.0, 0.0])


@dataclasses.dataclass(eq=False)
class Beside(Override):
    """A later node took the slot. The first call shows whether it calls ours. If not, ours goes in front."""

    later: Callable[..., Tensor] | None

    def handle(self, call: HookCall) -> Tensor:
        forward = call.options[FORWARD]
        if forward.is_busy:
            return call.pass_to(self.later)
        if self.later is None or forward.sampling.is_chained is False or forward.trained:  # which needs every call
            return forward.attend(call, self.later)
        return forward.offer(call, self.later)


def _around_the_hook(patcher: Any, options: Mapping[str, Any]) -> list[Any]:
    """Lists other nodes' functions that run attention without the hook."""
    replaced = [
        x for path, x in patcher.object_patches.items() if path.endswith(("self_attn.forward", ".attn.forward"))
    ]
    return [*replaced, *filter(None, [options.get("chunked_attention_override")])]


@contextlib.contextmanager
def _own_graphs() -> Iterator[None]:
    """Keeps the graphs of a patched model apart from those of the same model without the patch.

    TorchCompileModel drops every guard on `transformer_options`, so either would run the other's. It keeps the guard on
    torch's global state, of which autocast's cache is a part that changes no result and serves only training.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _window(options: Mapping[str, Any], inputs: Inputs, sampling: Sampling) -> Hashable:
    """Returns a value that is equal where runs see the same tokens.

    For an area or a tile it is None, and the schedule looks for itself.
    """
    if (frames := getattr(options.get("context_window"), "index_list", None)) is not None:
        return tuple(frames)
    return () if not sampling.shape or tuple(inputs.latent[2:]) == sampling.shape[2:] else None
