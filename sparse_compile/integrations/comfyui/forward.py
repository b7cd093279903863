"""One run of a patched model, and the choice for each of its attention calls."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sparse_compile.integrations.comfyui.hook import HookCall
from sparse_compile.integrations.comfyui.layers import count_layers, running_layer
from sparse_compile.integrations.comfyui.layouts import Inputs, find_layout, is_on_picture
from sparse_compile.integrations.comfyui.sampling import Sampling
from sparse_compile.integrations.comfyui.speed import dense_speed
from sparse_compile.integrations.comfyui.trained import Trained, attention_modules
from sparse_compile.integrations.comfyui.workflow import node_name
from sparse_compile.kernels.methods import method_of
from sparse_compile.kernels.runtime import context, records
from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.runtime.observers import Observer
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.sdpa.decide import too_short, varies_by_row
from sparse_compile.kernels.sdpa.eager import try_sparse
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.lengths import Size
from sparse_compile.kernels.spec.reasons import Conditioning, DenseFallback, OffGrid, OtherOverride, Reason
from sparse_compile.kernels.spec.settings import Settings

UNNUMBERED_MODELS = {"MiniMaxH3Model", "LTXVModel"}  # they set no `block_index`, but let a node stand around a block
TIMED_DEVICES = {"cuda"}  # where a kernel may be much faster than SDPA

LATER_NODE = "A later node, {}, set its own attention. It gets only the calls that stay dense"
RIVAL = "Another node, {}, takes attention before this one. Remove one of the two"
REPLACED = "Another node, {}, ran or skipped some blocks without this one"
NO_GRID = "preset {!r} needs the picture's grid, which this model does not reveal: choose the preset auto"


@dataclasses.dataclass(eq=False)
class Forward:
    owner: Any  # the patch
    settings: Settings
    sampling: Sampling
    inputs: Inputs
    trained: Trained | None = None
    layouts: dict[int, Layout | None] = dataclasses.field(default_factory=dict)  # by the number of tokens
    on_picture: dict[tuple[int, int], bool] = dataclasses.field(default_factory=dict)  # by queries and keys
    calls: int = 0
    block: int | None = None  # that is running, in one of UNNUMBERED_MODELS
    entered: tuple[int, Tensor] | None = None  # the trained layer whose attention comes next, and its input
    is_numbered: bool = False  # whether any call said its layer. A refiner's, before the main blocks, does not
    went_sparse: bool = False
    is_busy: bool = False  # with a call. The user's kernel may be an override that leads back here

    def attend(self, call: HookCall, dense: Any) -> Tensor:
        """`dense` is the override that gets what stays dense, or None for ComfyUI's kernel."""
        self.is_busy = True
        try:
            if (out := self._try_sparse(call, dense)) is None:
                return call.pass_to(dense)
            call.taken()
            return out
        finally:
            self.is_busy = False

    def offer(self, call: HookCall, override: Any) -> Tensor:
        """Gives a call to a later node's override, and learns whether that passes calls on to ours."""
        calls, sampling = self.calls, self.sampling
        unwanted = self._why_unwanted(call.read().attention, call.options)
        out = call.pass_to(override)
        if self.calls > calls:
            sampling.is_chained = True
            return out
        records.add_dense(self._name(call.options), unwanted or OtherOverride(node_name(override)))
        if sampling.is_chained is None:
            sampling.is_chained = False
            sampling.notes.append(LATER_NODE.format(node_name(override)))
        elif not unwanted:
            sampling.warn(RIVAL.format(node_name(override)))
        return out

    def numbering(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options to add so that a model tells which of its blocks is running."""
        if not UNNUMBERED_MODELS & {kind.__name__ for kind in type(self.inputs.model).__mro__}:
            return {}
        patches = options.get("patches_replace", {})
        blocks = dict(patches.get("dit", {}))
        for index in range(count_layers(self.inputs.model) or 0):
            key = "double_block", index
            blocks[key] = functools.partial(_around_block, self, index, blocks.get(key))
        return {"patches_replace": patches | {"dit": blocks}}

    @contextlib.contextmanager
    def watching_layers(self) -> Iterator[None]:
        """A gate reads its layer's input, which the hook is not given."""
        with contextlib.ExitStack() as hooks:
            for index, module in enumerate(attention_modules(self.inputs.model) if self.trained else ()):
                hook = functools.partial(_before_attention, self, index)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _try_sparse(self, call: HookCall, dense: Any) -> Tensor | None:
        arguments, name, entered = call.read(), self._name(call.options), self.entered
        attention, self.entered = arguments.attention, None
        layout = self._layout(attention, call.options)
        settings = self.settings if arguments.allows_int8 else dataclasses.replace(self.settings, precision="native")
        with context.updated(layout=layout), _outside_recorded_allocations():
            if not self._why_unwanted(attention, call.options) and attention.query.device.type in TIMED_DEVICES:
                self.sampling.dense_speed = dense_speed(call, dense)
            if self.trained and entered:
                out = self.trained.attend(*entered, attention, settings, layout, name)
            else:
                out = self._untrained(attention, call.options, settings, layout, name)
        self.went_sparse |= out is not None
        return None if out is None else arguments.result(out)

    def _untrained(
        self, attention: Attention, options: Mapping[str, Any], settings: Settings, layout: Layout | None, name: str
    ) -> Tensor | None:
        grid = layout.op_grid(layout.tokens) if layout else ()
        speed, observers = self.sampling.dense_speed, (_HandsBack(), *context.current().observers)
        reason = self._why_unwanted(attention, options, speed)
        if not reason and method_of(settings).needs_grid and not grid:
            reason = OffGrid(NO_GRID.format(settings.preset))
        if not reason:
            try:
                with context.updated(dense_speed=speed, observers=observers):
                    return try_sparse(attention, settings, name, grid)
            except DenseFallback as fallback:
                reason = fallback.reason
        records.add_dense(name, reason)
        return None

    def _why_unwanted(self, attention: Attention, options: Mapping[str, Any], speed: float = 1.0) -> Reason | None:
        """Says why a call would stay dense by its size alone."""
        if not self._is_on_picture(attention, options):
            return Conditioning()
        by_row = attention.attn_mask is not None and varies_by_row(attention.attn_mask)
        return too_short(Size.of(attention.query, attention.key, by_row)._replace(dense_speed=speed), self.settings)

    def _is_on_picture(self, attention: Attention, options: Mapping[str, Any]) -> bool:
        if (lengths := (attention.query.shape[-2], attention.key.shape[-2])) not in self.on_picture:
            self.on_picture[lengths] = is_on_picture(options, self.inputs, *lengths)
        self.sampling.saw_picture |= self.on_picture[lengths]
        return self.on_picture[lengths]

    def _layout(self, attention: Attention, options: Mapping[str, Any]) -> Layout | None:
        if (tokens := attention.query.shape[-2]) != attention.key.shape[-2]:
            return None
        if tokens not in self.layouts:
            self.layouts[tokens] = find_layout(options, self.inputs, tokens)
        return self.layouts[tokens]

    def _name(self, options: Mapping[str, Any]) -> str:
        layer = running_layer(options, self.inputs.model) if self.block is None else self.block
        self.calls += 1
        self.is_numbered |= layer is not None
        return f"call {self.calls - 1}" if layer is None else f"layer {layer}"


class _HandsBack(Observer):
    """Stops the op from running a dense call itself, as it would where sparsity gains nothing: the user's is faster."""

    def add(self, call: Call, figures: Tensor | None = None) -> None:
        if call.reason:
            raise DenseFallback(call.reason)


@torch.compiler.disable(recursive=False)
def _around_block(forward: Forward, index: int, other: Any, arguments: Any, extra: Any) -> Any:
    """`other` is another node's replacement of the block, which may not use the hook."""
    calls, forward.block = forward.calls, index
    try:
        out = other(arguments, extra) if other else extra["original_block"](arguments)
        if other and forward.calls == calls:
            _note_replaced(forward, other)
        return out
    finally:
        forward.block = None


@torch.compiler.disable
def _note_replaced(forward: Forward, other: Any) -> None:
    records.add_dense(f"layer {forward.block}", OtherOverride(node_name(other)))
    forward.sampling.notes += {REPLACED.format(node_name(other))} - {*forward.sampling.notes}


@torch.compiler.disable
def _before_attention(forward: Forward, index: int, module: Any, args: Any, kwargs: Any) -> None:
    forward.entered = index, args[0] if args else kwargs["x"]


def _outside_recorded_allocations() -> contextlib.AbstractContextManager[Any]:
    """Newer ComfyUIs record a run's allocations and reuse them in the next. Token orders outlive their run."""
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", contextlib.nullcontext)()
