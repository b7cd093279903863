"""PSNR against density and time, over whole generations of any diffusers pipeline.

python -m benchmarks.generation --pipeline Wan-AI/Wan2.1-T2V-1.3B-Diffusers --prompts "A fox runs through snow" \\
    --arguments '{"num_frames": 81, "num_inference_steps": 30}'
python -m benchmarks.generation --testbed weights.safetensors --scenes 0 4 8 12
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import pathlib
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import sparse_compile as sc
from benchmarks import cards
from benchmarks.timing import print_machine, synchronize
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.observers import Detail, Log

Sample = Callable[[], Tensor]  # one generation from its own seed: a batch of videos or images, in [0, 1]
Row = dict[str, Any]
COSTS = {"density": "density", "time": "whole time over dense", "attention_time": "attention's time over dense"}


def load(arguments: argparse.Namespace) -> tuple[Any, list[Sample]]:
    """The pipeline, and a sample for each prompt or scene with each seed."""
    if arguments.testbed:
        from benchmarks.testbed import model

        pipe, scenes, count = model.pipeline(arguments.testbed, arguments.device), arguments.scenes, arguments.videos
        subjects = [scenes[first : first + count] for first in range(0, len(scenes), count)]

        def generate(subject: Any, seed: int) -> Tensor:
            return (model.generate(pipe, subject, seed, **arguments.arguments) + 1) / 2

    else:
        from diffusers import DiffusionPipeline

        dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
        pipe = DiffusionPipeline.from_pretrained(arguments.pipeline, torch_dtype=dtype).to(arguments.device)
        subjects = arguments.prompts

        def generate(subject: Any, seed: int) -> Tensor:
            generator = torch.Generator().manual_seed(seed)
            return pipe(prompt=subject, generator=generator, output_type="pt", **arguments.arguments)[0]

    pipe.set_progress_bar_config(disable=True)
    return pipe, [functools.partial(generate, *case) for case in itertools.product(subjects, arguments.seeds)]


@contextlib.contextmanager
def sparse(pipe: Any, arguments: argparse.Namespace, dense_steps: float | None, target: float) -> Iterator[None]:
    switch, back = (sc.enable, sc.disable) if arguments.enable else (sc.compile_pipeline, sc.restore_pipeline)
    with contextlib.ExitStack() as stack:
        stack.callback(back, pipe)
        if arguments.enable or arguments.recompile:
            switch(pipe, dense_steps=dense_steps, target_error=target, **arguments.options)
        else:  # one graph serves every target
            switch(pipe, dense_steps=dense_steps, **arguments.options)
            stack.enter_context(context.updated(override=functools.partial(dataclasses.replace, target_error=target)))
        yield


@contextlib.contextmanager
def dense(pipe: Any, arguments: argparse.Namespace) -> Iterator[None]:
    """What a user has without us: the same blocks under plain Inductor, or with `--enable` the eager model."""
    blocks = []
    for name, model in pipe.components.items():
        if name.startswith(("transformer", "unet")) and model is not None and not arguments.enable:
            kinds = model._repeated_blocks or ()
            blocks += [module for module in model.modules() if type(module).__name__ in kinds] or [model]
    for block in blocks:
        block.compile()
    try:
        yield
    finally:
        for block in blocks:
            block._compiled_call_impl = None


def without_attention() -> contextlib.AbstractContextManager[Any]:
    """Self-attention returns its query. What a generation then takes is not attention's time."""
    sdpa = F.scaled_dot_product_attention

    def stub(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Tensor:
        return query if query.shape == value.shape else sdpa(query, key, value, *rest, **named)

    return mock.patch.object(F, "scaled_dot_product_attention", stub)


def clocked(sample: Sample) -> tuple[Tensor, float]:
    synchronize()
    start = time.perf_counter()
    video = sample()
    synchronize()
    return video, time.perf_counter() - start


def measure(samples: list[Sample], references: list[Tensor]) -> Row:
    """Each sample runs twice. The first run compiles and counts the density, and the second gives time and quality."""
    row: Row = {"psnr": [], "density": [], "seconds": []}
    for sample, reference in zip(samples, references):
        with context.observed_by(log := Log(Detail.DENSITY)):
            sample()
        row["density"].append(fmean([call.density for call in log.calls if not call.is_short] or [1]))
        video, seconds = clocked(sample)
        row["psnr"] += (
            -10 * (video.float().cpu() - reference).square().flatten(1).mean(1).clamp(min=1e-10).log10()
        ).tolist()
        row["seconds"].append(seconds)
    return row


def sweep(pipe: Any, samples: list[Sample], arguments: argparse.Namespace) -> Iterator[list[Row]]:
    """Yields all the rows whenever one is added. The first is dense."""
    with dense(pipe, arguments):
        samples[0]()
        references, times = zip(*map(clocked, samples))
        references = [video.float().cpu() for video in references]
        with without_attention():
            rest = min(clocked(samples[0])[1] for _ in range(2))
    rows = [{"dense_steps": None, "target_error": None, "density": 1, "seconds": fmean(times), "rest_seconds": rest}]
    print(f"dense: {fmean(times):.3f} s, and {rest:.3f} s without attention", flush=True)
    for dense_steps, target in itertools.product(arguments.dense_steps, arguments.target_error):
        with sparse(pipe, arguments, dense_steps, target):
            found = measure(samples, references)
        row = {"dense_steps": dense_steps, "target_error": target, "samples": found}
        row |= {key: fmean(each) for key, each in found.items()}
        row["time"], row["attention_time"] = (
            row["seconds"] / fmean(times),
            (row["seconds"] - rest) / (fmean(times) - rest),
        )
        print(describe(row), flush=True)
        yield (rows := [*rows, row])


def describe(row: Row) -> str:
    title = f"dense_steps {row['dense_steps']}, target_error {row['target_error']}"
    quality = f"{row['psnr']:.2f} dB (worst {min(row['samples']['psnr']):.2f}) at density {row['density']:.3f}"
    return f"{title}: {quality}, generation {1 / row['time']:.2f}x, attention {1 / row['attention_time']:.2f}x"


def curves(rows: list[Row]) -> dict[float, list[Row]]:
    """The sparse rows for each value of `dense_steps`, by rising PSNR."""
    ordered = sorted(rows[1:], key=lambda row: row["psnr"])
    return {row["dense_steps"]: [x for x in ordered if x["dense_steps"] == row["dense_steps"]] for row in rows[1:]}


def costs_at(psnr: float, curve: list[Row]) -> dict[str, float] | None:
    """Interpolated between two runs. None where no two lie either side."""
    for low, high in itertools.pairwise(curve):
        if low["psnr"] <= psnr < high["psnr"]:
            share = (psnr - low["psnr"]) / (high["psnr"] - low["psnr"])
            return {key: low[key] + share * (high[key] - low[key]) for key in COSTS}
    return None


def plot(rows: list[Row], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2))
    panels = figure.subplots(1, len(COSTS), sharey=True)
    for panel, (key, label) in zip(panels, COSTS.items()):
        for dense_steps, curve in curves(rows).items():
            panel.plot(*zip(*((row[key], row["psnr"]) for row in curve)), "o-", label=f"dense_steps={dense_steps}")
        panel.set(xlabel=label, xlim=(0, None))
    panels[0].set(ylabel="PSNR against dense, dB")
    panels[0].legend()
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main(command: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--pipeline", help="a diffusers pipeline's name or folder")
    source.add_argument("--testbed", type=pathlib.Path, help="weights from benchmarks.testbed.train")
    parser.add_argument("--prompts", nargs="+", help="for --pipeline")
    parser.add_argument("--scenes", type=int, nargs="+", default=[0, 4, 8, 12], help="for --testbed")
    parser.add_argument("--videos", type=int, default=4, help="of the testbed's scenes, that share a batch")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each prompt or scene runs with each")
    parser.add_argument("--arguments", type=json.loads, default={}, help="of each generation, as JSON")
    parser.add_argument("--target-error", type=float, nargs="+", default=[0.05, 0.18, 0.3, 0.5])
    parser.add_argument("--dense-steps", type=json.loads, nargs="+", default=[None], help="counts, or fractions")
    parser.add_argument("--options", type=json.loads, default={}, help="more for compile_pipeline, as JSON")
    parser.add_argument("--enable", action="store_true", help="use sc.enable, and compile nothing")
    parser.add_argument("--recompile", action="store_true", help="compile for each target, through the public API only")
    parser.add_argument("--psnr", type=float, nargs="+", default=[], help="also print the costs at these qualities")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--results", type=pathlib.Path, default="generation.json", help="the plot goes beside it")
    cards.add_option(parser)
    arguments = parser.parse_args(command)
    cards.run_as(arguments.as_card)
    if arguments.pipeline and not arguments.prompts:
        parser.error("--pipeline needs --prompts")
    if taken := arguments.options.keys() & {"keep", "preset", "target_error", "dense_steps"}:
        parser.error(f"this sweeps the default method's target, so --options cannot hold {', '.join(sorted(taken))}")

    if arguments.testbed:  # its three heads are too little work to go sparse on an H100 by default
        arguments.options = {"min_tokens": 4096} | arguments.options

    print_machine(arguments.device)
    for rows in sweep(*load(arguments), arguments):
        arguments.results.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    for (dense_steps, curve), psnr in itertools.product(curves(rows).items(), arguments.psnr):
        costs = costs_at(psnr, curve)
        found = ", ".join(f"{COSTS[key]} {cost:.3f}" for key, cost in costs.items()) if costs else "outside the sweep"
        print(f"dense_steps {dense_steps}, at {psnr} dB: {found}")
    plot(rows, arguments.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
