"""Autoregressive video on a GPU: the newest frames of Wan at 480p attend to a cache, with no mask."""

import functools
from collections.abc import Callable

import torch

import sparse_compile as sc
from benchmarks.timing import dense_cudnn, milliseconds, print_kernel_times, print_machine, print_ratios
from benchmarks.workloads import video_like

FRAME, LONGEST = 30 * 52, (24, 32, 52)  # in tokens. The scene is made in whole cubes, and cut to length
# Heads, new frames, and frames in the cache with them. Self-Forcing's, and then around the default rule.
CASES = ((12, 3, 21), (12, 3, 12), (40, 3, 21), (40, 1, 21))
STEPS, LAYERS = 4, 8


def generation(attend: Callable[[], object]) -> None:
    """The steps that denoise one chunk, which share each layer's order."""
    steps = sc.Steps(STEPS, dense_steps=0)
    for index in range(STEPS):
        with steps.step(index):
            for _ in range(LAYERS):
                attend()


def main() -> None:
    print_machine()
    for heads, new, frames in CASES:
        q, k, v = (x[:, : frames * FRAME].transpose(1, 2) for x in video_like(LONGEST, heads))
        q = q[:, :, -new * FRAME :]
        sparse = functools.partial(sc.attention, q, k, v, keep=0.15, min_tokens=0)
        with sc.record() as log:
            sc.attention(q, k, v, keep=0.15)
        title = f"{q.shape[2]:,} queries on {k.shape[2]:,} keys x {heads}"
        calls = {"dense cuDNN": functools.partial(dense_cudnn, q, k, v), "keep 0.15": sparse}
        times = milliseconds(calls | {"in a generation": functools.partial(generation, sparse)})
        times["in a generation"] /= STEPS * LAYERS
        print_ratios(f"{title}, {'sparse' if log.calls[0].sparse else 'dense'} by default", times)
        print_kernel_times(sparse)


if __name__ == "__main__":
    with torch.no_grad():
        main()
