"""Compiles a diffusers pipeline's transformers in place, and follows its steps from outside the compiled code."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from sparse_compile.backend import idle_reasons, warn_of_nothing_rewritten
from sparse_compile.eager import modules
from sparse_compile.integrations.diffusers.clock import Clock
from sparse_compile.integrations.diffusers.following import Follower, follow, transformers_of
from sparse_compile.integrations.diffusers.layouts import Reader
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import method_of
from sparse_compile.kernels.runtime import steps
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.options import parse_options
from sparse_compile.schedule.steps import Run, Schedule

Pipeline = TypeVar("Pipeline")

RECOMPILES = 64  # past Dynamo's own limit of 8, a block would silently run dense


def compile_pipeline(
    pipe: Pipeline,
    dense_steps: float = 1,
    *,
    dense_last_steps: float = 0,
    dense_layers: Iterable[int] = (),
    refresh_steps: int = 4,
    layout: Reader | None = None,
    **options: Any,
) -> Pipeline:
    """Compile the pipeline's transformers with the backend, and return it. `restore_pipeline` undoes this.

    The first arguments are those of `Steps`. `dense_layers` counts a transformer's main blocks, from the end if
    negative. `layout(model, inputs)` gives the parts of the sequence of a model that is not known. The options
    are the backend's.
    """
    clock = Clock(pipe, Schedule(dense_steps, dense_last_steps, refresh_steps))
    if parse_options(options).inductor.get("triton.cudagraphs"):
        raise ValueError("option 'mode' must not use CUDA graphs, whose replays cannot follow the steps")
    if not (models := transformers_of(pipe)):
        raise TypeError(f"compile_pipeline needs a diffusers pipeline with a transformer, not a {type(pipe).__name__}")
    if any(private.unwrapped(model) is not model for model in models):  # its compiled code would never call ours
        raise ValueError("a transformer is wrapped by torch.compile: give the pipeline its `_orig_mod` back first")
    followers = follow(models, clock, dense_layers, layout, options)
    for model, follower in zip(models, followers):
        restore(model)
        _Runner(model, follower, options).install()
    return pipe


def restore_pipeline(pipe: Pipeline) -> Pipeline:
    """Put back the transformers as they were before `compile_pipeline`."""
    for model in transformers_of(pipe):
        restore(model)
    return pipe


def restore(model: nn.Module) -> None:
    """Takes off `compile_pipeline` or `enable`. A model has only one of them at a time."""
    for module in model.modules():
        modules.put(module, None)
    if isinstance(runner := private.compiled_call(model), _Runner):
        runner.remove()


class _Runner:
    """Stands in for one transformer's call, in the place where `Module.compile` puts its own."""

    def __init__(self, model: nn.Module, follower: Follower, options: dict[str, Any]) -> None:
        self.model, self.follower = model, follower
        # A block's graph does not know the block's path, so modules are chosen when the op runs.
        self.options = {key: given for key, given in options.items() if key not in ("include", "exclude")}
        self.blocks = _repeated_blocks(model) or {"": model}
        self.compiled: dict[tuple[Any, ...], dict[nn.Module, Callable[..., Any]]] = {}  # by grid
        self.replaced: dict[nn.Module, Any] = {}
        self.has_run = False

    def install(self) -> None:
        self.replaced = {module: private.compiled_call(module) for module in (self.model, *self.blocks.values())}
        for path, block in self.blocks.items():
            private.set_compiled_call(block, functools.partial(self._run_block, path, block))
        private.set_compiled_call(self.model, self)

    def remove(self) -> None:
        for module, call in self.replaced.items():
            private.set_compiled_call(module, call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reasons: list[str] = []
        with self.follower.run(self.model, args, kwargs) as layout, private.recompile_limit(RECOMPILES):
            step = steps.current.get()
            assert isinstance(step, Run)
            token = idle_reasons.set(reasons)
            try:
                result = self._call_of(self.model, layout)(*args, **kwargs)
            finally:
                idle_reasons.reset(token)
        if not step.saw_attention and not self.has_run:
            warn_of_nothing_rewritten(reasons)
        self.has_run = True
        return result

    def _run_block(self, path: str, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(step := steps.current.get(), Run):
            return self._call_of(block, None)(*args, **kwargs)
        outer, step.block = step.block, path
        try:
            return self._call_of(block, step.layout)(*args, **kwargs)
        finally:
            step.block = outer

    def _call_of(self, module: nn.Module, layout: Layout | None) -> Callable[..., Any]:
        """A grid shapes the pattern, so it is part of the graph. Spans are not."""
        settings, grid_options = self.follower.rewriter.settings, {}
        if layout and layout.grid and method_of(settings).needs_grid and not (settings.grid or settings.spans):
            grid_options = {"grid": layout.grid, "grid_start": layout.grid_start}
        if (grid := tuple(grid_options.values())) not in self.compiled:
            options: Any = self.options | grid_options
            compiler = torch.compile(backend="sparse_attn", options=options)
            self.compiled[grid] = {block: compiler(private.eager_call(block)) for block in self.blocks.values()}
        return self.compiled[grid].get(module, private.eager_call(module))


def _repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules of the classes that the model says it repeats."""
    kinds = set(getattr(model, "_repeated_blocks", None) or ())
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_repeated = any(kind.__name__ in kinds for kind in type(module).__mro__)
        if is_repeated and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = module
    return found
