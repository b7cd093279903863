"""Runs a model dense and sparse, and measures what was gained and what it cost."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from sparse_compile.backend import sparse_attn
from sparse_compile.idle import Watch
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.records import record
from sparse_compile.options import parse_options
from sparse_compile.profiles import with_profile
from sparse_compile.reports.generations import compare_generations
from sparse_compile.reports.inspection import explain
from sparse_compile.reports.results import Comparison, Run
from sparse_compile.reports.sweeps import Aim, Progress, variants
from sparse_compile.reports.trial import Trial, relative_error
from sparse_compile.reports.ways import compiled_by
from sparse_compile.switch import is_pipeline


def compare(model: Callable[..., Any], **options: Any) -> Callable[..., Comparison]:
    """Returns a function that takes the model's inputs, and measures sparse against dense: time, memory and error.

    A model runs without gradients, under plain Inductor and under the backend, which resets Dynamo. A diffusers
    pipeline runs whole generations. The dense run is dense whatever made the model sparse, and the model is left as
    it was.

    Args:
        model: A module, a function or a pipeline.
        target_error, keep: A value, or a list of values to sweep.
        **options: The backend's others, or for a pipeline those of `enable`. Both take a `profile`.

    Example:
        >>> print(sc.compare(pipe, target_error=[0.05, 0.1])(prompt, num_inference_steps=20))
    """
    private.require("reports")
    merged, profile = with_profile(options, is_pipeline(model))
    tried = variants(merged | {"profile": profile} if profile else merged)
    if is_pipeline(model):
        return compare_generations(model, tried)
    parsed, model = [parse_options(variant) for variant in tried], private.unwrapped(model)

    @torch.no_grad()
    def run(*args: Any, **kwargs: Any) -> Comparison:
        trial, runs, sites = Trial(model, args, kwargs), list[Run](), []
        for variant, own in Progress("compare", len(tried)).over(zip(tried, parsed)):
            with context.updated(override=(aim := Aim(variant))):
                with record(verify=True) as log:  # without CUDA graphs, whose replays record nothing
                    sites.append(trial.call(explain(model, **variant)).sites)
                if not runs:  # only now has a run shown which parameters to restore
                    dense, want = _measure_dense(trial, model, own.inductor)
                with compiled_by(functools.partial(_sparse, variant), model, variant) as compiled:
                    found, got = _measure(trial, compiled)
            found.label, found.log = aim.label(own.rewriter.settings, log.calls), log
            found.speedup, found.error = dense.seconds / found.seconds, relative_error(got, want)
            runs.append(found)
        return Comparison(trial.device_name(), dense, runs, sites[0] or [])

    return run


def _sparse(options: dict[str, Any], graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    with context.observed_by(Watch()):  # no warning: a part may have no attention, and the comparison lists the reasons
        return sparse_attn(graph, example_inputs, options=options)


def _measure_dense(trial: Trial, model: Callable[..., Any], patches: dict[str, Any]) -> tuple[Run, list[Tensor]]:
    inductor = functools.partial(private.compile_fx().compile_fx, config_patches=patches)
    with compiled_by(inductor, model, None) as dense, context.updated(override=context.all_dense):
        with record(all_threads=True) as log:
            trial.call(dense)
        if any(call.sparse for call in log.calls):
            raise ValueError(
                "attention ran sparse on another thread during the dense run: compare needs it on this one"
            )
        return _measure(trial, dense)


def _measure(trial: Trial, model: Callable[..., Any]) -> tuple[Run, list[Tensor]]:
    outputs = trial.outputs(model)
    return Run("dense", trial.median_seconds(model), peak_memory=trial.peak_memory(model)), outputs
