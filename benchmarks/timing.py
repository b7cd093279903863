"""Times rivals in turns, so that a card's changing clock treats them alike."""

import argparse
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

SLOW = 0.5  # seconds


def print_machine(device: str = "cuda") -> None:
    import triton

    name = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} {platform.machine()} cores"
    print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}", flush=True)


def milliseconds(calls: Mapping[str, Callable[[], Any]], turns: int = 6, seconds: float = 0.08) -> dict[str, float]:
    """Each call's median over `turns` turns of about `seconds`. Launch overhead counts where it is the limit."""

    def run(call: Callable[[], Any], repeats: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, call in calls.items():
        run(call, 1)  # compiles
        once = run(call, 1)  # writes the tape, which makes a short call several times slower
        repeats[name] = max(1, round(seconds / (once if once > SLOW else run(call, 2))))
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, lots = list(calls), random.Random(0)
    for turn in range(turns):  # a call inherits the heat of the one before, so its neighbours change
        order = order[::-1] if turn % 2 else lots.sample(order, len(order))
        for name in order:
            times[name].append(run(calls[name], repeats[name]))
    return {name: 1e3 * statistics.median(own) for name, own in times.items()}


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def print_ratios(title: str, times: Mapping[str, float]) -> None:
    """Every time, and the speed of each against the first."""
    first = next(iter(times.values()))
    print(f"{title}: " + ", ".join(f"{name} {ms:.2f} ms ({first / ms:.2f}x)" for name, ms in times.items()), flush=True)


def kernel_times(call: Callable[[], Any]) -> dict[str, float]:
    """Milliseconds on the GPU by kernel, in order of first launch. PyTorch's own kernels are added up."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(3):
            call()
        synchronize()
    times: dict[str, float] = {}
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.device_type == torch.autograd.DeviceType.CUDA:
            name = event.name.removeprefix("sparse_attn_") if event.name.startswith("sparse_attn_") else "other"
            times[name] = times.get(name, 0) + event.device_time / 3e3
    return times


def print_kernel_times(call: Callable[[], Any]) -> None:
    print("  by kernel, ms: " + ", ".join(f"{name} {ms:.3f}" for name, ms in kernel_times(call).items()), flush=True)


def dense_cudnn(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, **arguments)


def chosen_cases(description: str | None, cases: Sequence[Callable[..., Any]]) -> tuple[argparse.ArgumentParser, Any]:
    """A parser whose positional arguments name some of the cases, and the cases by name."""
    by_name = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="+", choices=list(by_name))
    return parser, by_name
