"""The attention kernels on given patterns, beside dense SDPA, FlexAttention and any further peers."""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import sparse_compile as sc
from benchmarks import cards
from benchmarks.timing import dense_cudnn, milliseconds, print_machine
from benchmarks.workloads import WORKLOADS, Rivals, Workload, workload
from sparse_compile.kernels.runtime import dispatch
from sparse_compile.kernels.spec.tables import format_table


def ours(w: Workload) -> Rivals:
    leaves = [x.transpose(1, 2).detach().requires_grad_() for x in (w.q, w.k, w.v)]

    def run(path: str, **options: Any) -> Tensor:
        with dispatch.only(path):
            out = sc.block_sparse_attention(*leaves, w.index, block_size=(w.block_q, w.block_k), **options)
        return out.transpose(1, 2)

    best = dispatch.fastest(w.q)
    return {
        "ours": (functools.partial(run, best), leaves),
        "ours, int8": (functools.partial(run, best, precision="int8"), None),
        "ours, deterministic": (functools.partial(run, best, deterministic=True), leaves),
        "ours, portable": (functools.partial(run, "portable"), None),
        "ours, portable, int8": (functools.partial(run, "portable", precision="int8"), None),
        "dense cuDNN": (lambda: dense_cudnn(*leaves).transpose(1, 2), None),
    }


def flex(w: Workload) -> Rivals:
    blocks = w.q.shape[1] // w.block_k
    index = F.pad(w.index, (0, blocks - w.index.shape[3]))
    counts = torch.full_like(index[..., 0], w.index.shape[3])
    mask = BlockMask.from_kv_blocks(counts * 0, index * 0, counts, index, BLOCK_SIZE=(w.block_q, w.block_k))
    trains = w.block_k == 128  # its backward tiles do not divide smaller blocks
    tensors = [x.transpose(1, 2).contiguous().requires_grad_(trains) for x in (w.q, w.k, w.v)]
    options = None if trains else {"BLOCK_M": w.block_q, "BLOCK_N": w.block_k, "num_warps": 4}
    run = functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, kernel_options=options)
    return {"flex": (lambda: run(*tensors).transpose(1, 2), tensors if trains else None)}


def load_peers(path: str) -> Callable[[Workload], Rivals]:
    spec = importlib.util.spec_from_file_location("peers", path)
    if spec is None or spec.loader is None:
        raise SystemExit(f"{path} is not a Python file")
    sys.modules["peers"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.peers


def error(w: Workload, out: Tensor) -> float:
    """Against fp64, on one query block of each head."""
    rows = slice(5 * w.block_q, 6 * w.block_q)
    keys = (w.index[0, :, 5, :, None] * w.block_k + torch.arange(w.block_k, device="cuda")).flatten(1)
    k, v = (x[0].transpose(0, 1).take_along_dim(keys[..., None], 1).double() for x in (w.k, w.v))
    want = F.scaled_dot_product_attention(w.q[0, rows].transpose(0, 1).double(), k, v)
    return float((out[0, rows].detach().transpose(0, 1) - want).norm() / want.norm())


def gradients(out: Tensor, leaves: list[Tensor]) -> Callable[[], Any]:
    """The output's gradient has the output's own layout, so no rival needs to copy it."""
    return functools.partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)


def report(w: Workload, rivals: Rivals) -> None:
    forward = milliseconds({name: call for name, (call, _) in rivals.items()})
    outs = {name: call() for name, (call, _) in rivals.items()}
    backward = milliseconds({name: gradients(outs[name], leaves) for name, (_, leaves) in rivals.items() if leaves})

    def cells(times: dict[str, float], name: str, flops: float) -> list[str]:
        if name not in times:
            return [""] * 3
        rate = "" if name.startswith("dense") else f"{flops / times[name] / 1e9:.0f}"
        return [f"{times[name]:.3f}", rate, f"{times[name] / times['ours']:.3f}x"]

    rows = [
        [name, "" if name.startswith("dense") else f"{error(w, outs[name]):.1e}"]
        + cells(forward, name, w.flops)
        + cells(backward, name, 2.5 * w.flops)
        for name in rivals
    ]
    header = ["", "error", "forward ms", "TFLOP/s", "ours is", "backward ms", "TFLOP/s", "ours is"]
    print(format_table(header, rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--patterns", nargs="+", choices=["local", "random"], default=["local", "random"])
    parser.add_argument("--peers", nargs="+", default=[], help="Python files that give more rivals, as vendors.py does")
    cards.add_option(parser)
    arguments = parser.parse_args()
    cards.run_as(arguments.as_card)
    sources: list[Any] = [ours, flex, *map(load_peers, arguments.peers)]
    torch._functorch.config.donated_buffer = False  # one graph's backward runs many times
    print_machine()
    for name in arguments.workloads:
        for pattern in arguments.patterns:
            torch.manual_seed(0)
            w = workload(name, pattern)
            print(f"\n{name}, {pattern}")
            report(w, {name: rival for source in sources for name, rival in source(w).items()})


if __name__ == "__main__":
    main()
