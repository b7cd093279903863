"""Runs a pipeline's whole generation dense and sparse from one seed, and compares the frames."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from sparse_compile.eager.models import suspended
from sparse_compile.eager.modules import layer_of
from sparse_compile.integrations.diffusers.following import transformers_of
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.profiles import TARGETS
from sparse_compile.reports.frames import Frames
from sparse_compile.reports.results import Comparison, Run
from sparse_compile.reports.sweeps import Aim, Progress, every_block
from sparse_compile.reports.trial import Trial
from sparse_compile.schedule.steps import for_generation
from sparse_compile.switch import enable, models_of

WARM_UP_RUNS = 6  # of the model: with guidance, a dense step, one that plans afresh, and one that reuses


def compare_generations(pipe: Any, tried: Sequence[dict[str, Any]]) -> Callable[..., Comparison]:
    """Both sides run eagerly, the sparse one under `enable`. The pipeline is left as it was."""
    for options in tried:
        with _enabled(pipe, options):  # a bad option fails now, and not after the dense generation
            pass

    @torch.no_grad()
    def run(*args: Any, **kwargs: Any) -> Comparison:
        trial, output_type = Trial(pipe, args, kwargs), kwargs.get("output_type")
        jobs: list[Callable[[], Any]] = [
            functools.partial(_warm_up, pipe, trial, tried[0]),
            functools.partial(_dense, pipe, trial),
            functools.partial(_every_block, pipe, trial, tried[0]),
            *(functools.partial(_sparse, pipe, trial, options) for options in tried),
        ]
        with torch.compiler.set_stance("force_eager"):
            _, dense, ours, *runs = (job() for job in Progress("compare", len(jobs)).over(jobs))
        wanted = Frames(dense.output, output_type)
        for own in runs:
            own.speedup, own.psnr = dense.seconds / own.seconds, Frames(own.output, output_type).psnr(wanted)
        floor = None if ours is None else Frames(ours, output_type).psnr(wanted)
        return Comparison(trial.device_name(), dense, runs, [], floor, _prompt(args, kwargs), output_type)

    return run


@contextlib.contextmanager
def _enabled(pipe: Any, options: dict[str, Any], **changes: Any) -> Iterator[None]:
    """With no options, a pipeline that is enabled keeps its own."""
    if not options and any(map(layer_of, models_of(pipe))):
        yield
        return
    with suspended(models_of(pipe)):
        enable(pipe, **options | changes)
        yield


def _warm_up(pipe: Any, trial: Trial, options: dict[str, Any]) -> None:
    """Runs a generation that is cut short, so that no timed one compiles a kernel or loads a library."""
    runs = itertools.count(1)

    def interrupt(*_: Any) -> None:
        if next(runs) >= WARM_UP_RUNS and hasattr(pipe, "interrupt"):
            pipe._interrupt = True  # as diffusers' manual has it. The next call clears it

    with _enabled(pipe, options, dense_steps=1, dense_last_steps=0), contextlib.ExitStack() as hooks:
        for model in transformers_of(pipe):
            hooks.enter_context(model.register_forward_hook(interrupt))
        trial.call(pipe)


def _dense(pipe: Any, trial: Trial) -> Run:
    with suspended(models_of(pipe)), context.updated(override=context.all_dense):
        seconds, output = trial.timed(pipe)
    return Run("dense", seconds, output=output)


def _every_block(pipe: Any, trial: Trial, options: dict[str, Any]) -> Any:
    """Returns the output of a second dense kernel, our own, or None if no call took it."""
    with _enabled(pipe, options), context.updated(override=every_block), context.observed_by(log := Log(Detail.NONE)):
        output = trial.call(pipe)
    return output if any(call.sparse for call in log.calls) else None


def _sparse(pipe: Any, trial: Trial, options: dict[str, Any]) -> Run:
    aim, log = Aim(options), Log(Detail.DENSITY)
    with _enabled(pipe, options), context.updated(override=aim), context.observed_by(log):
        seconds, output = trial.timed(pipe)
    asked = parse(for_generation({key: options.get(key) for key in ("preset", *TARGETS)}))
    return Run(aim.label(asked, log.calls), seconds, log, output=output)


def _prompt(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Image-to-video pipelines take the picture first."""
    for given in (kwargs.get("prompt"), *args):
        texts: Any = given if isinstance(given, (list, tuple)) else [given]
        if texts and all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    return ""
