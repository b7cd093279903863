"""Runs a pipeline's whole generation dense and sparse from one seed, and compares the frames."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparse_compile.eager.flex import uncompiled
from sparse_compile.eager.modules import layer_of
from sparse_compile.integrations.diffusers.denoisers import denoisers_of
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.profiles import TARGETS
from sparse_compile.reports.frames import Frames
from sparse_compile.reports.results import Comparison, Run
from sparse_compile.reports.sweeps import Aim, Progress, every_block
from sparse_compile.reports.trial import Trial
from sparse_compile.reports.ways import enabled
from sparse_compile.schedule.steps import for_generation
from sparse_compile.switch import models_of

WARM_UP_RUNS = 6  # of the model: with guidance, a dense step, one that plans afresh, and one that reuses


def compare_generations(pipe: Any, tried: Sequence[dict[str, Any]]) -> Callable[..., Comparison]:
    """Both sides run eagerly, the sparse one under `enable`. The pipeline is left as it was."""
    for options in tried:
        with _enabled(pipe, options):  # a bad option fails now, and not after the dense generation
            pass

    @torch.no_grad()
    def run(*args: Any, **kwargs: Any) -> Comparison:
        trial, output_type = Trial(pipe, args, kwargs), kwargs.get("output_type")
        progress = Progress("compare", 3 + len(tried))

        def generate(options: dict[str, Any] | None, override: context.Override, detail: Detail) -> Run:
            with _enabled(pipe, options), context.updated(override=override), context.observed_by(log := Log(detail)):
                seconds, output = trial.timed(pipe)
            progress.advance()
            return Run("dense", seconds, log, output=output)

        _warm_up(pipe, trial, tried[0])
        progress.advance()
        dense, ours = generate(None, context.all_dense, Detail.NONE), generate(tried[0], every_block, Detail.NONE)
        runs, wanted = [], Frames(dense.output, output_type)
        for options in tried:
            runs.append(own := generate(options, aim := Aim(options), Detail.DENSITY))
            asked = parse(for_generation({key: options.get(key) for key in ("preset", *TARGETS)}))
            own.label, own.speedup = aim.label(asked, own.calls), dense.seconds / own.seconds
            own.psnr = Frames(own.output, output_type).psnr(wanted)
        floor = Frames(ours.output, output_type).psnr(wanted) if any(call.sparse for call in ours.calls) else None
        return Comparison(trial.device_name(), dense, runs, [], floor, _prompt(args, kwargs), output_type)

    return run


def _enabled(pipe: Any, options: dict[str, Any] | None, **changes: Any) -> contextlib.AbstractContextManager[Any]:
    """With no options, a pipeline that is enabled keeps its own. None is dense."""
    if options == {} and any(map(layer_of, models_of(pipe))):
        return uncompiled()
    return enabled(pipe, None if options is None else options | changes)


def _warm_up(pipe: Any, trial: Trial, options: dict[str, Any]) -> None:
    """Runs a generation that is cut short, so that no timed one compiles a kernel or loads a library."""
    runs = itertools.count(1)

    def interrupt(*_: Any) -> None:
        if next(runs) >= WARM_UP_RUNS and hasattr(pipe, "interrupt"):
            pipe._interrupt = True  # as diffusers' manual has it. The next call clears it

    with _enabled(pipe, options, dense_steps=1, dense_last_steps=0), contextlib.ExitStack() as hooks:
        for model in (x.model for x in denoisers_of(pipe) if x.is_main):
            hooks.enter_context(model.register_forward_hook(interrupt))
        trial.call(pipe)


def _prompt(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Image-to-video pipelines take the picture first."""
    for given in (kwargs.get("prompt"), *args):
        texts: Any = given if isinstance(given, (list, tuple)) else [given]
        if texts and all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    return ""
