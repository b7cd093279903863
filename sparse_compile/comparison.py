"""Runs a model dense and sparse, and measures what was gained and what it cost."""

import copy
import dataclasses
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sparse_compile.inspection import explain, fresh_dynamo, uncompiled
from sparse_compile.kernels.records import Call, record
from sparse_compile.kernels.settings import Settings
from sparse_compile.options import parse_options
from sparse_compile.passes.site import Site
from sparse_compile.tables import format_table

TIMED_SECONDS = 1.0
FEWEST_RUNS, MOST_RUNS = 3, 20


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
        from sparse_compile.page import render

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
    parsed, model = [parse_options(variant) for variant in variants], uncompiled(model)

    @torch.no_grad()
    def run(*args: Any, **kwargs: Any) -> Comparison:
        trial = _Trial(model, args, kwargs)
        sites = trial.call(explain(model, **variants[0])).sites
        with fresh_dynamo():
            dense, want = trial.measure("dense", torch.compile(model, options=parsed[0].inductor))
        runs = []
        for variant, (rewriter, _) in _with_progress(list(zip(variants, parsed))):
            with fresh_dynamo():
                compiled = torch.compile(model, backend="sparse_attn", options=variant)
                found, got = trial.measure(_label(rewriter.settings), compiled)
            with fresh_dynamo(), record(verify=True) as log:  # without CUDA graphs, whose replays record nothing
                trial.call(explain(model, **variant))
            found.speedup, found.error, found.calls = dense.seconds / found.seconds, _error(got, want), log.calls
            runs.append(found)
        return Comparison(torch.cuda.get_device_name(trial.gpu) if trial.gpu else "the CPU", dense, runs, sites)

    return run


class _Trial:
    """Calls models on copies of the inputs, which a cache among them would otherwise change, and with one seed."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.inputs = args, kwargs
        tensors = itertools.chain(
            _tensors(self.inputs), model.parameters() if isinstance(model, torch.nn.Module) else ()
        )
        self.gpu = next((x.device for x in tensors if x.is_cuda), None)

    def fresh_inputs(self) -> Any:
        return copy.deepcopy(self.inputs, {id(x): x.detach().clone() for x in _tensors(self.inputs)})

    def call(self, model: Callable[..., Any], inputs: Any = None) -> Any:
        args, kwargs = inputs or self.fresh_inputs()
        with torch.random.fork_rng([self.gpu] if self.gpu else []):
            return model(*args, **kwargs)

    def measure(self, label: str, model: Callable[..., Any]) -> tuple[Run, list[Tensor]]:
        outputs = [x.cpu().clone() for x in _tensors(self.call(model)) if x.is_floating_point()]
        times: list[float] = []
        while len(times) < FEWEST_RUNS or (sum(times) < TIMED_SECONDS and len(times) < MOST_RUNS):
            times.append(self._seconds(model))
        return Run(label, statistics.median(times), self._peak_memory(model)), outputs

    def _seconds(self, model: Callable[..., Any]) -> float:
        args, kwargs = self.fresh_inputs()
        with torch.random.fork_rng([self.gpu] if self.gpu else []):
            start = self._now()
            model(*args, **kwargs)
            return self._now() - start

    def _now(self) -> float:
        if self.gpu:
            torch.cuda.synchronize(self.gpu)
        return time.perf_counter()

    def _peak_memory(self, model: Callable[..., Any]) -> int:
        inputs = self.fresh_inputs()
        if self.gpu:
            torch.cuda.reset_peak_memory_stats(self.gpu)
            before = torch.cuda.memory_allocated(self.gpu)
            self.call(model, inputs)
            return torch.cuda.max_memory_allocated(self.gpu) - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:  # the CPU allocator keeps no peak
            self.call(model, inputs)
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _tensors(tree: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            found += _tensors([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def _error(got: list[Tensor], want: list[Tensor]) -> float:
    if not want:
        raise ValueError("the model returned no floating-point tensor to compare")
    lost = torch.stack([(a.double() - b.double()).norm() for a, b in zip(got, want)]).norm()
    return float(lost / torch.stack([b.double().norm() for b in want]).norm().clamp(min=1e-30))


def _label(settings: Settings) -> str:
    amount = f"keep {settings.keep}" if settings.keep else f"target_error {settings.target_error}"
    return amount if settings.preset == "auto" else f"{settings.preset}, {amount}"


def _with_progress(items: list[Any]) -> Any:
    """A bar on stderr for a sweep."""
    for done in range(len(items) + 1):
        if len(items) > 1:
            bar = f"\rsparse_compile.compare [{'#' * done}{'.' * (len(items) - done)}] {done}/{len(items)}"
            print(bar, end="\n" if done == len(items) else "", file=sys.stderr, flush=True)
        yield from items[done : done + 1]
