"""Runs a pipeline's whole generation dense and sparse from one seed, and compares the frames."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from sparse_compile.eager.models import suspended
from sparse_compile.eager.modules import layer_of
from sparse_compile.integrations.diffusers.following import transformers_of
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.calls import Call, mean_density, reasons
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.kernels.spec.tables import format_table
from sparse_compile.reports.frames import Frames
from sparse_compile.reports.sweeps import TARGETS, Aim, with_progress
from sparse_compile.reports.trial import Trial
from sparse_compile.switch import enable, models_of

WARM_UP_RUNS = 6  # of the model: with guidance, a dense step, one that plans afresh, and one that reuses


@dataclasses.dataclass
class Outcome:
    label: str
    seconds: float  # of the whole generation
    output: Any = dataclasses.field(repr=False)  # what the pipeline returned
    speedup: float = 1.0
    psnr: float = math.inf  # in dB, against the dense generation
    density: float = 1.0  # the mean over the calls that are long enough to go sparse, with dense ones counted as 1
    calls: list[Call] = dataclasses.field(default_factory=list, repr=False)


@dataclasses.dataclass
class Generations:
    device: str
    prompt: str
    dense: Outcome
    runs: list[Outcome]  # one for each target
    output_type: str | None = None

    RUN_HEADER = ("run", "seconds", "speed-up", "density", "PSNR (dB)")
    DENSE_HEADER = ("calls", "stayed dense because")

    def run_rows(self) -> list[list[str]]:
        return [
            [
                r.label,
                f"{r.seconds:.2f}",
                f"{r.speedup:.2f}x",
                f"{r.density:.3f}",
                f"{r.psnr:.1f}".replace("inf", "same"),
            ]
            for r in (self.dense, *self.runs)
        ]

    def dense_rows(self) -> list[list[str]]:
        return [[str(count), reason] for reason, count in reasons(self.runs[0].calls)]

    def frames(self, run: Outcome) -> Frames:
        return Frames(run.output, self.output_type)

    def __str__(self) -> str:
        runs = f"On {self.device}\n{format_table(self.RUN_HEADER, self.run_rows())}"
        return f"{runs}\n\n{format_table(self.DENSE_HEADER, self.dense_rows())}" if self.dense_rows() else runs

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Saves one self-contained page with the table, and frames side by side. It needs the `plot` extra."""
        from sparse_compile.reports import page

        page.save(page.of_generations(self), path)


def compare_generations(pipe: Any, tried: Sequence[dict[str, Any]]) -> Callable[..., Generations]:
    """Both sides run eagerly, the sparse one under `enable`. The pipeline is left as it was."""
    for options in tried:
        with _enabled(pipe, options):  # a bad option fails now, and not after the dense generation
            pass

    @torch.no_grad()
    def run(*args: Any, **kwargs: Any) -> Generations:
        trial, output_type = Trial(pipe, args, kwargs), kwargs.get("output_type")
        jobs: list[Callable[[], Any]] = [
            functools.partial(_warm_up, pipe, trial, tried[0]),
            functools.partial(_dense, pipe, trial),
            *(functools.partial(_sparse, pipe, trial, options) for options in tried),
        ]
        with torch.compiler.set_stance("force_eager"):
            _, dense, *runs = (job() for job in with_progress(jobs, end="\n"))
        wanted = Frames(dense.output, output_type)
        for own in runs:
            own.speedup, own.psnr = dense.seconds / own.seconds, Frames(own.output, output_type).psnr(wanted)
        return Generations(trial.device_name(), _prompt(args, kwargs), dense, runs, output_type)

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


def _dense(pipe: Any, trial: Trial) -> Outcome:
    with suspended(models_of(pipe)), context.updated(override=context.all_dense):
        return Outcome("dense", *trial.timed(pipe))


def _sparse(pipe: Any, trial: Trial, options: dict[str, Any]) -> Outcome:
    aim, log = Aim(options), Log(Detail.DENSITY)
    with _enabled(pipe, options), context.updated(override=aim), context.observed_by(log):
        seconds, output = trial.timed(pipe)
    calls = log.calls
    asked = parse({key: options.get(key) for key in ("preset", *TARGETS)})
    return Outcome(aim.label(asked, calls), seconds, output, density=mean_density(calls), calls=calls)


def _prompt(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Image-to-video pipelines take the picture first."""
    for given in (kwargs.get("prompt"), *args):
        texts: Any = given if isinstance(given, (list, tuple)) else [given]
        if texts and all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    return ""
