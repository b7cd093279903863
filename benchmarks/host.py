"""The host's time for one call of `auto`: replayed, worked out in Python, and as a CUDA graph for its signature.

A graph fixes its addresses, so it copies q, k and v in and the output out, and it keeps its memory between calls.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import sparse_compile as sc
from benchmarks.timing import milliseconds, print_machine, print_ratios
from benchmarks.whole_call import bound, randn

OPTIONS = {"keep": 0.125, "min_tokens": 0}


def graphed(qkv: list[Tensor]) -> tuple[Callable[[], Tensor], int]:
    """The call, and the bytes that it holds."""
    torch.cuda.empty_cache()
    before, graph = torch.cuda.memory_reserved(), torch.cuda.CUDAGraph()
    static = [x.clone() for x in qkv]
    with torch.cuda.graph(graph):
        out = sc.attention(*static, replay=False, **OPTIONS)

    def call() -> Tensor:
        for target, x in zip(static, qkv):
            target.copy_(x)
        graph.replay()
        return out.clone()

    return call, torch.cuda.memory_reserved() - before


def launches(call: Callable[[], Tensor]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call().cpu()
    return sum(event.name.startswith("sparse_attn_") for event in profile.events())


if __name__ == "__main__":
    print_machine()
    for heads, tokens, dim in ((6, 16384, 64), (12, 16384, 128), (12, 32768, 128)):
        qkv = [randn(heads, tokens, dim) for _ in range(3)]
        calls = {
            "replay": bound(sc.attention, *qkv, **OPTIONS),
            "Python": bound(sc.attention, *qkv, replay=False, **OPTIONS),
            "Python, the few launches of sla": bound(sc.attention, *qkv, replay=False, preset="sla", **OPTIONS),
        }
        calls["replay"]()
        calls["graph"], held = graphed(qkv)
        print_ratios(f"{tokens:,} x {heads} x {dim}", milliseconds(calls, turns=4, seconds=0.04))
        print(f"  the graph holds {held / 2**20:.0f} MiB", flush=True)
    print({name: launches(call) for name, call in calls.items() if name != "graph"}, "of our kernels are launched")
