"""Runs a model dense and sparse, and measures what was gained and what it cost."""

import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels import private
from sparse_compile.kernels.methods import method_of
from sparse_compile.kernels.runtime.records import Call, record
from sparse_compile.kernels.spec.tables import format_table
from sparse_compile.options import parse_options
from sparse_compile.passes.site import Site
from sparse_compile.reports.inspection import explain, fresh_dynamo
from sparse_compile.reports.trial import Trial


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
        return [[site.module or "(top level)", site.reason or ""] for site in self.sites if not site.rewritten]

    def __str__(self) -> str:
        parts = [f"On {self.device}\n{format_table(self.RUN_HEADER, self.run_rows())}"]
        parts += [f"{run.label}\n{format_table(self.LAYER_HEADER, run.layer_rows())}" for run in self.runs if run.calls]
        if self.dense_rows():
            parts.append(format_table(("left dense", "reason"), self.dense_rows()))
        return "\n\n".join(parts)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """One self-contained page with the tables, the plots and the kept-block maps. It needs the `plot` extra."""
        from sparse_compile.reports.page import render

        page = render(self)
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)


def compare(model: Callable[..., Any], **options: Any) -> Callable[..., Comparison]:
    """A function that takes the model's inputs, and compares plain Inductor with the backend, without gradients.

    A list of values for `target_error` or `keep` is swept. It resets Dynamo.
    """
    swept = next((key for key in ("target_error", "keep") if isinstance(options.get(key), (list, tuple))), None)
    variants = [options | {swept: target} for target in options[swept]] if swept else [options]
    if not variants:
        raise ValueError(f"option {swept!r} is an empty list")
    parsed, model = [parse_options(variant) for variant in variants], private.unwrapped(model)

    @torch.no_grad()
    def run(*args: Any, **kwargs: Any) -> Comparison:
        trial = Trial(model, args, kwargs)
        sites = trial.call(explain(model, **variants[0])).sites
        with fresh_dynamo():
            dense, want = _measure(trial, "dense", torch.compile(model, options=parsed[0].inductor))
        runs = []
        for variant, (rewriter, _) in _with_progress(list(zip(variants, parsed))):
            with fresh_dynamo():
                compiled = torch.compile(model, backend="sparse_attn", options=variant)
                found, got = _measure(trial, method_of(rewriter.settings).label(rewriter.settings), compiled)
            with fresh_dynamo(), record(verify=True) as log:  # without CUDA graphs, whose replays record nothing
                trial.call(explain(model, **variant))
            found.speedup, found.error, found.calls = dense.seconds / found.seconds, _error(got, want), log.calls
            runs.append(found)
        return Comparison(torch.cuda.get_device_name(trial.gpu) if trial.gpu else "the CPU", dense, runs, sites)

    return run


def _measure(trial: Trial, label: str, model: Callable[..., Any]) -> tuple[Run, list[Tensor]]:
    if not (outputs := trial.outputs(model)):
        raise ValueError("the model returned no floating-point tensor to compare")
    return Run(label, trial.median_seconds(model), trial.peak_memory(model)), outputs


def _error(got: list[Tensor], want: list[Tensor]) -> float:
    """An infinity that both have, such as a masked logit, is no error."""
    lost = torch.stack([(a.double() - b.double()).where(a != b, 0).norm() for a, b in zip(got, want)]).norm()
    size = torch.stack([b.double().where(~b.isinf(), 0).norm() for b in want]).norm()
    return float(lost / size.clamp(min=1e-30))


def _with_progress(items: list[Any]) -> Any:
    """A bar on stderr for a sweep."""
    for done in range(len(items) + 1):
        if len(items) > 1:
            bar = f"\rsparse_compile.compare [{'#' * done}{'.' * (len(items) - done)}] {done}/{len(items)}"
            print(bar, end="\n" if done == len(items) else "", file=sys.stderr, flush=True)
        yield from items[done : done + 1]
