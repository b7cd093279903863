"""`enable` and `disable`, and `compile_pipeline`, which is `enable` and a compile."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from sparse_compile.eager import models
from sparse_compile.eager.selection import Selection
from sparse_compile.idle import Watch
from sparse_compile.integrations import ring
from sparse_compile.integrations.diffusers.clock import Clock
from sparse_compile.integrations.diffusers.denoisers import Denoiser, denoisers_of, repeated_blocks
from sparse_compile.integrations.diffusers.following import Follower
from sparse_compile.kernels import private
from sparse_compile.options import parse_options, warn_of_unmatched_globs
from sparse_compile.passes.rewrite import Rewriter
from sparse_compile.profiles import SizeWatch, with_profile
from sparse_compile.schedule.steps import Schedule, for_generation

Target = TypeVar("Target")

_OF_PIPELINES = tuple(field.name for field in dataclasses.fields(Schedule))
_OF_INDUCTOR = ("mode", "inductor")


def enable(model_or_pipe: Target, **options: Any) -> Target:
    """Makes the attention of a module, or of a diffusers pipeline's denoisers, sparse with no `torch.compile`.

    A second call replaces the options, and `disable` undoes it.

    Args:
        model_or_pipe: It is changed in place, and returned.
        target_error: The relative error that each head aims for. Raise it for speed. By default it is 0.05, and 0.18
            for a pipeline.
        keep: A fixed share of the blocks, in place of `target_error`. 1.0 equals dense.
        min_tokens: Shorter attention stays dense. By default, what would not gain stays dense.
        include, exclude: Globs on the paths of `named_modules()`, such as "*.attn1". In a pipeline one may begin with
            a component's name, as "transformer_2.blocks.0" and "controlnet" do.
        dense_layers: The numbers of the main blocks that stay dense. -1 is the last.
        layout: A function from the model and its inputs to the parts of its sequence.
        dense_steps, dense_last_steps, refresh_steps: For a pipeline, as in `Steps`.
        profile: What `tune` returned, or the path of its file. Options beside it override its own.
        **options: The others of `attention`, such as `preset` and `precision`.

    Example:
        >>> sc.enable(pipe, target_error=0.1, dense_steps=2)
        >>> video = pipe(prompt).frames
    """
    if not models_of(model_or_pipe):
        kind = type(model_or_pipe).__name__
        raise TypeError(f"enable needs a torch.nn.Module, or a diffusers pipeline with a transformer, not a {kind}")
    for key in _OF_INDUCTOR:
        if options.get(key) is not None:
            raise ValueError(f"option {key!r} is Inductor's, and enable compiles nothing: give it to torch.compile")
    return _enable(model_or_pipe, options, compiles=False)


def disable(model_or_pipe: Target) -> Target:
    """Puts a module or a pipeline back as it was before `enable` or `compile_pipeline`, and returns it.

    Given a part of an enabled model, it makes that part dense and leaves the rest sparse.

    Example:
        >>> sc.disable(pipe)
    """
    for model in models_of(model_or_pipe):
        models.remove(model)
    return model_or_pipe


def compile_pipeline(
    pipe: Target,
    dense_steps: float | None = None,
    *,
    dense_last_steps: float | None = None,
    dense_layers: Iterable[int] | None = None,
    refresh_steps: int | None = None,
    layout: Callable[..., Any] | None = None,
    **options: Any,
) -> Target:
    """Enables a diffusers pipeline, compiles its transformers block by block, and returns it.

    Args:
        pipe: It is changed in place. `restore_pipeline` undoes that.
        mode, inductor: Inductor's mode, which must not use CUDA graphs, and a dict of its options.
        **options: Those of `enable`, such as `target_error`, `keep` and `profile`. So are the named arguments.

    Example:
        >>> video = sc.compile_pipeline(pipe, target_error=0.1)(prompt).frames
    """
    if parse_options({key: options.get(key) for key in _OF_INDUCTOR}).inductor.get("triton.cudagraphs"):
        raise ValueError("option 'mode' must not use CUDA graphs, whose replays cannot follow the steps")
    if not (found := [x.model for x in denoisers_of(pipe)]):
        raise TypeError(f"compile_pipeline needs a diffusers pipeline with a transformer, not a {type(pipe).__name__}")
    if found != models_of(pipe):
        raise ValueError(
            "a transformer or a ControlNet is wrapped by torch.compile: give the pipeline its `_orig_mod` back first"
        )
    schedule = {"dense_steps": dense_steps, "dense_last_steps": dense_last_steps, "refresh_steps": refresh_steps}
    named = schedule | {"dense_layers": dense_layers, "layout": layout}
    return _enable(pipe, options | {key: given for key, given in named.items() if given is not None}, compiles=True)


def restore_pipeline(pipe: Target) -> Target:
    """Undoes `compile_pipeline`, as `disable` does, and returns the pipeline.

    Example:
        >>> dense_video = sc.restore_pipeline(pipe)(prompt).frames
    """
    return disable(pipe)


def is_pipeline(model_or_pipe: Any) -> bool:
    return not isinstance(model_or_pipe, nn.Module) and bool(denoisers_of(model_or_pipe))


def models_of(model_or_pipe: Any) -> list[nn.Module]:
    return [x.model for x in _denoisers(model_or_pipe)]


def _denoisers(model_or_pipe: Any) -> list[Denoiser]:
    found = [Denoiser("", model_or_pipe)] if isinstance(model_or_pipe, nn.Module) else denoisers_of(model_or_pipe)
    return [x._replace(model=private.unwrapped(x.model)) for x in found]


def _enable(target: Target, options: dict[str, Any], compiles: bool) -> Target:
    """Checks every argument before it changes any model."""
    private.require("attention", "checkpoints", "enable", *["compile"] * compiles)
    found, has_steps = _denoisers(target), is_pipeline(target)
    options, profile = with_profile(options, has_steps)
    options = for_generation(options) if has_steps else options
    schedule = {key: options.pop(key) for key in _OF_PIPELINES if key in options}
    if schedule and not has_steps:
        key = next(iter(schedule))
        raise ValueError(f"{key!r} needs a pipeline: enable that, or give it to sparse_compile.Steps in your own loop")
    clock = Clock(target, Schedule(**schedule)) if has_steps else None
    layers, reader = options.pop("dense_layers", ()), options.pop("layout", None)
    layers = tuple(layers) if isinstance(layers, Iterator) else layers  # each model reads it
    rewriter, watch = parse_options(options).rewriter, Watch(is_eager=not compiles)
    parts = []
    for name, model, is_main in found:  # `dense_layers` and `layout` were written for the main models
        selection = Selection(model, rewriter, layers if is_main else (), name, prefix=name if found[1:] else "")
        parts.append((model, selection, Follower(model, clock, reader if is_main else None, options, watch)))
    _warn_of_unmatched_globs(rewriter, found)
    if profile:
        profile.warn_if_unfit([x.model for x in found])
    ring.prepare()
    compiled = _compiled_call(options) if compiles else None
    for model, selection, follower in reversed(parts):  # a module that a ControlNet borrows is the transformer's
        blocks = repeated_blocks(model) or [model]
        host = SizeWatch(profile).inside(follower) if profile else follower
        models.install(model, rewriter.settings, selection, host, blocks, compiled, selection.prefix)
    return target


def _warn_of_unmatched_globs(rewriter: Rewriter, found: list[Denoiser]) -> None:
    """A component's name counts only for the globs that spell it out."""
    heads = {x.name.partition(".")[0] for x in found}
    for is_named in (False, True):
        include, exclude = (
            tuple(glob for glob in globs or () if (glob.partition(".")[0] in heads) == is_named)
            for globs in (rewriter.include, rewriter.exclude)
        )
        prefixes = [(x.model, prefix) for x in found for prefix in {"", x.name * is_named}]
        paths = [path for x, prefix in prefixes for path, _ in x.named_modules(prefix=prefix, remove_duplicate=False)]
        warn_of_unmatched_globs(dataclasses.replace(rewriter, include=include, exclude=exclude), paths)


def _compiled_call(options: dict[str, Any]) -> Callable[..., Any]:
    """Returns a function that calls any module through the backend, which also finds hand-written attention."""
    for_every_block = {key: given for key, given in options.items() if key not in ("include", "exclude")}
    compiled = torch.compile(_call, backend="sparse_attn", options=for_every_block)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with private.recompile_limit():
            return compiled(module, *args, **kwargs)

    return call


@private.never_compiled_alone
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return private.module_call(module, *args, **kwargs)
