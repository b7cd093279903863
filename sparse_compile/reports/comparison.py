"""Runs a model dense and sparse, and measures what was gained and what it cost."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from sparse_compile.backend import sparse_attn
from sparse_compile.eager.models import suspended
from sparse_compile.idle import Watch
from sparse_compile.integrations.diffusers.following import transformers_of
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.runtime.records import record
from sparse_compile.kernels.spec.tables import format_table
from sparse_compile.options import parse_options
from sparse_compile.passes.site import Site
from sparse_compile.reports.generations import compare_generations
from sparse_compile.reports.inspection import compiled_by, explain, under
from sparse_compile.reports.sweeps import Aim, variants, with_progress
from sparse_compile.reports.trial import Trial
from sparse_compile.switch import models_of


@dataclasses.dataclass
class Run:
    label: str
    seconds: float  # the median of one call
    peak_memory: int  # bytes allocated beyond the model and its inputs
    speedup: float = 1.0
    error: float = 0.0  # relative L2 of the floating-point outputs against dense
    calls: list[Call] = dataclasses.field(default_factory=list)

    def layer_rows(self) -> list[list[str]]:
        return [
            [call.module or "(top level)", f"{call.density:.3f}", f"{call.estimated_error:.4f}", f"{call.error:.4f}"]
            for call in self.calls
        ]


@dataclasses.dataclass
class Comparison:
    device: str
    dense: Run
    runs: list[Run]  # one for each target
    sites: list[Site]

    RUN_HEADER = ("run", "ms", "speed-up", "peak MiB", "output error")
    LAYER_HEADER = ("layer", "density", "estimated error", "true error")

    def run_rows(self) -> list[list[str]]:
        return [
            [r.label, f"{r.seconds * 1e3:.2f}", f"{r.speedup:.2f}x", f"{r.peak_memory / 2**20:.1f}", f"{r.error:.4f}"]
            for r in (self.dense, *self.runs)
        ]

    def dense_rows(self) -> list[list[str]]:
        return [
            [site.module or "(top level)", site.reason.with_remedy() if site.reason else ""]
            for site in self.sites
            if not site.rewritten
        ]

    def __str__(self) -> str:
        parts = [f"On {self.device}\n{format_table(self.RUN_HEADER, self.run_rows())}"]
        parts += [f"{run.label}\n{format_table(self.LAYER_HEADER, run.layer_rows())}" for run in self.runs if run.calls]
        if self.dense_rows():
            parts.append(format_table(("left dense", "reason"), self.dense_rows()))
        return "\n\n".join(parts)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Saves one self-contained page with the tables, the plots and the kept-block maps.

        It needs the `plot` extra.
        """
        from sparse_compile.reports import page

        page.save(page.of_model(self), path)


def compare(model: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Returns a function that takes the model's inputs, and measures sparse against dense: time, memory and error.

    A model runs without gradients, under plain Inductor and under the backend, which resets Dynamo. A diffusers
    pipeline runs whole generations. The dense run is dense whatever made the model sparse, and the model is left as
    it was.

    Args:
        model: A module, a function or a pipeline.
        target_error, keep: A value, or a list of values to sweep.
        **options: The backend's others, or for a pipeline those of `enable`.

    Example:
        >>> print(sc.compare(pipe, target_error=[0.05, 0.1])(prompt, num_inference_steps=20))
    """
    private.require("reports")
    tried = variants(options)
    if not isinstance(model, torch.nn.Module) and transformers_of(model):
        return compare_generations(model, tried)
    parsed, model = [parse_options(variant) for variant in tried], private.unwrapped(model)

    @torch.no_grad()
    def run(*args: Any, **kwargs: Any) -> Comparison:
        trial = Trial(model, args, kwargs)
        inductor = functools.partial(private.compile_fx().compile_fx, config_patches=parsed[0].inductor)
        with (
            suspended(models_of(model)),
            compiled_by(inductor, model) as compiled,
            context.updated(override=context.all_dense),
        ):
            _check_dense(trial, compiled)
            dense, want = _measure(trial, compiled)
        runs, reports = [], []
        for variant, own in with_progress(list(zip(tried, parsed))):
            with context.updated(override=(aim := Aim(variant))):
                with under(variant, model), compiled_by(functools.partial(_sparse, variant), model) as compiled:
                    found, got = _measure(trial, compiled)
                with record(verify=True) as log:  # without CUDA graphs, whose replays record nothing
                    reports.append(trial.call(explain(model, **variant)))
            found.label, found.calls = aim.label(own.rewriter.settings, log.calls), log.calls
            found.speedup, found.error = dense.seconds / found.seconds, _error(got, want)
            runs.append(found)
        return Comparison(trial.device_name(), dense, runs, reports[0].sites)

    return run


def _sparse(options: dict[str, Any], graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    with context.observed_by(Watch()):  # no warning: a part may have no attention, and the comparison lists the reasons
        return sparse_attn(graph, example_inputs, options=options)


def _check_dense(trial: Trial, model: Callable[..., Any]) -> None:
    with record(all_threads=True) as log:
        trial.call(model)
    if any(call.sparse for call in log.calls):
        raise ValueError("attention ran sparse on another thread during the dense run: compare needs it on this one")


def _measure(trial: Trial, model: Callable[..., Any]) -> tuple[Run, list[Tensor]]:
    if not (outputs := trial.outputs(model)):
        raise ValueError("the model returned no floating-point tensor to compare")
    return Run("dense", trial.median_seconds(model), trial.peak_memory(model)), outputs


def _error(got: list[Tensor], want: list[Tensor]) -> float:
    """An infinity that both have, such as a masked logit, is no error."""
    lost = torch.stack([(a.double() - b.double()).where(a != b, 0).norm() for a, b in zip(got, want)]).norm()
    size = torch.stack([b.double().where(~b.isinf(), 0).norm() for b in want]).norm()
    return float(lost / size.clamp(min=1e-30))
