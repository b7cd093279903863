"""What `tune` tunes, a pipeline or a model: how it runs under some options, and how good its output is."""

import itertools
import math
from typing import Any

from torch import Tensor, nn

from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.observers import Log
from sparse_compile.reports.frames import Frames
from sparse_compile.reports.sweeps import every_block
from sparse_compile.reports.trial import Trial, relative_error, tensors_in
from sparse_compile.reports.ways import enabled, traced, under

SCENE_MARGIN, SAMPLE_MARGIN = 2.0, 2.0  # dB. The second is divided by the samples, whose worst has that part in it
USUAL_CONTRAST, MOST_FOR_FLATNESS = 0.18, 8.0  # of white, and dB
MODEL_MARGIN = 1.0  # dB. One pass does not amplify an error as a generation does


class Pipeline:
    """It runs under `enable`, once for each setting."""

    measures_every = 7  # of the calls, since the run that is measured is also the one that is timed

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.trial, self.output_type = model, Trial(model, args, kwargs), kwargs.get("output_type")

    def run(self, options: dict[str, Any] | None, log: Log) -> tuple[float, Any]:
        """Returns the seconds and the output. With no options it is dense."""
        with enabled(self.model, options), context.observed_by(log):
            return self.trial.timed(self.model)

    def second_kernel(self) -> context.Override:
        """Leaves one call to SDPA, whose own first call is slow and would count in the dense run's time."""
        turns = itertools.count()
        return lambda settings: None if next(turns) == 1 else every_block(settings)

    def measure(self, dense: Any) -> str:
        return "latent PSNR" if Frames(dense, self.output_type).are_latents else "PSNR"

    def qualities(self, output: Any, dense: Any) -> list[float]:
        """Returns each sample's, in dB."""
        return Frames(output, self.output_type).psnr_by_sample(Frames(dense, self.output_type))

    def margin(self, samples: int, dense: Any) -> float:
        """A flat picture has a high PSNR at any setting, which other pictures would not reach."""
        frames = Frames(dense, self.output_type)
        flatness = 0.0 if frames.are_latents else decibels(frames.contrast() / USUAL_CONTRAST)
        return SCENE_MARGIN + SAMPLE_MARGIN / samples + min(max(flatness, 0.0), MOST_FOR_FLATNESS)


class Model:
    """It runs under `enable`. Where that finds no attention, it runs under the pass, without Inductor."""

    measures_every = 1

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.trial, self.is_traced = model, Trial(model, args, kwargs), not isinstance(model, nn.Module)

    def run(self, options: dict[str, Any] | None, log: Log) -> tuple[float, Any]:
        way: Any = traced if self.is_traced and options is not None else enabled
        with under(None, self.model), way(self.model, options) as model:
            with context.observed_by(log):
                outputs = self.trial.outputs(model)
            if options is not None and not self.is_traced and not log.calls:
                self.is_traced = True
            else:
                return self.trial.median_seconds(model), outputs
        return self.run(options, log)

    def second_kernel(self) -> context.Override:
        return every_block

    def measure(self, dense: list[Tensor]) -> str:
        return "error"

    def qualities(self, outputs: list[Tensor], dense: list[Tensor]) -> list[float]:
        """The samples are the first dimension, if the first input and all the outputs agree on it."""
        sizes = {x.shape[:1] for x in (*tensors_in(self.trial.inputs)[:1], *dense)}
        is_batch = len(sizes) == 1 and all(x.dim() > 1 and len(x) for x in dense)
        samples = zip(zip(*outputs), zip(*dense)) if is_batch else [(outputs, dense)]
        return [decibels(relative_error(got, want)) for got, want in samples]

    def margin(self, samples: int, dense: Any) -> float:
        return MODEL_MARGIN


def decibels(error: float) -> float:
    return math.inf if error == 0 else -20 * math.log10(error)
