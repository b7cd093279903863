"""The time that a call spends in self-attention, sparse or dense, from the profiler."""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from benchmarks.timing import synchronize

OPS = ("sparse_attn::attention", "aten::_scaled_dot_product_")


def attention_seconds(call: Callable[[], Any], on_gpu: bool) -> float:
    """On a GPU, the time of every kernel that those ops launch, planning included. On the CPU, the ops' own."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        call()
        synchronize()
    events = profile.profiler.kineto_results.events()  # `profile.events()` takes many times as long as a generation
    on_host = [event for event in events if event.device_type() == DeviceType.CPU and not event.linked_correlation_id()]
    edges: list[int] = []  # the start and the end of each outermost op
    for start, end in sorted((event.start_ns(), event.end_ns()) for event in on_host if _is_self_attention(event)):
        if not edges or start >= edges[-1]:
            edges += [start, end]
    if not edges:
        raise RuntimeError("the profile shows no self-attention: the model must call SDPA")
    if not on_gpu:
        return (sum(edges[1::2]) - sum(edges[::2])) / 1e9
    inside = {event.correlation_id() for event in on_host if bisect.bisect_right(edges, event.start_ns()) % 2} - {0}
    kernels = [event for event in events if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()]
    ours = [x for x in kernels if x.name().startswith("sparse_attn_") or x.linked_correlation_id() in inside]
    return sum(kernel.duration_ns() for kernel in ours) / 1e9


def _is_self_attention(event: Any) -> bool:
    return event.name().startswith(OPS) and event.shapes()[0][-2] == event.shapes()[1][-2]
