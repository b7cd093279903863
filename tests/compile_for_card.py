"""Compiles kernels for a card that is not here, and prints a line of JSON for each.

python tests/compile_for_card.py 86 portable default:128 padded:64
python tests/compile_for_card.py gfx1100 portable default:128

A line has the kernel's shared memory and its spills, in bytes, and counts its shuffles and its `mma.sync` by kind.
`loops` counts the machine instructions of each loop that multiplies matrices, of which LDL and STL are spills.
`--lower-only` stops where Triton hands over to LLVM, when the shared memory is known and a third of the time is spent.
"""

import argparse
import collections
import dataclasses
import json
import pathlib
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.amd import compiler as amd
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia

from sparse_compile.kernels.methods import method_of, parse
from sparse_compile.kernels.primitives import card
from sparse_compile.kernels.runtime import backward, dispatch, first_call, forward, reuse
from sparse_compile.kernels.spec.masks import Mask
from sparse_compile.kernels.spec.request import Hints, Request

TOKENS = 1024


class AbsentCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        if isinstance(self.capability, str):
            return GPUTarget("hip", self.capability, 64 if self.capability.startswith("gfx9") else 32)
        return GPUTarget("cuda", self.capability, 32)


def attend(
    dim,
    mask=None,
    softcap=None,
    trains=False,
    queries=TOKENS,
    heads=2,
    dtype=torch.bfloat16,
    grid_hint=None,
    reuses=False,
    **options,
):
    q, k = torch.zeros(1, heads, queries, dim, dtype=dtype), torch.zeros(1, 2, TOKENS, dim, dtype=dtype)
    settings = parse({"min_tokens": 0, "replay": False, **options})
    method = method_of(settings)
    settings = method.with_grid(method.for_training(settings) if trains else settings)
    request = Request(q, k, k, 0.1, mask or Mask(), settings, hints=Hints(grid_hint), softcap=softcap)
    out, lse, blocks, saved = forward.forward(request, "", None)
    if reuses:
        first = dispatch.completed(dataclasses.replace(request, carries=True))
        reuse.rehearse(first, lambda call: reuse.conclude(call, dispatch.solve(call, out, lse)[0], out, lse))
    if trains:
        backward.backward(request, blocks, saved, out, out, lse, lse)
    return request


def mask_of(rows, dtype):
    return Mask.of(torch.ones(1, 1, rows, TOKENS, dtype=dtype), None, None, False, TOKENS)


def rules():
    return Mask(None, torch.zeros(1, 1, 1, TOKENS, dtype=torch.int64), torch.zeros(1, 1, TOKENS, 2, dtype=torch.int64))


def presets(dim):
    """The only case in fp16: for tensors that are not on a card, `auto` would plan that in fp32."""
    request = attend(dim, dtype=torch.float16, preset="veda", grid=(4, 16, 16), precision="int8")
    index = torch.zeros(1, 2, 8, 2, dtype=torch.int32)
    dispatch.mark_index(request.q, index, index[..., 0], request.states(request.mask))
    dispatch.token_scores(request.q, request.k, index[..., 0], 1.0)


def fp32(dim):
    """The kernels for the heads that stay in fp32."""
    q = torch.zeros(1, 2, TOKENS, dim)
    problem, lse = Request(q, q, q, 0.1, Mask(), parse({})).whole(), q[..., 0].clone()
    dispatch.forward(dataclasses.replace(problem, active=torch.ones(1, 2, dtype=torch.bool)), q, lse)
    dispatch.backward(problem, q, q, lse, lse)


# Between them, every option of every kernel is both on and off.
CASES = {
    "default": attend,
    "8_bits": lambda dim: attend(dim, precision="int8"),
    "native": lambda dim: attend(dim, precision="native"),
    "gridded": lambda dim: attend(dim, grid_hint=(4, 16, 16), reuses=True),
    "training": lambda dim: attend(dim, trains=True),
    "padded": lambda dim: attend(
        dim, mask_of(1, torch.bool), heads=4, grid_hint=(4, 15, 16), protect=[(960, 990)], precision="int8"
    ),
    "cross": lambda dim: attend(dim, queries=640, keep=0.5, protect=[(0, 8)]),
    "biased": lambda dim: attend(dim, mask_of(TOKENS, torch.float32)),
    "rules": lambda dim: attend(dim, rules(), keep=0.5),
    "causal_training": lambda dim: attend(dim, Mask(causal=True), trains=True, heads=4, keep=0.5),
    "biased_training": lambda dim: attend(dim, mask_of(TOKENS, torch.float32), trains=True, preset="h3"),
    "wide_training": lambda dim: attend(dim, trains=True, preset="sla", block_size=(128, 128)),
    "modified": lambda dim: attend(dim, mask_of(1, torch.bfloat16), 30.0, trains=True),
    "fp32": fp32,
    "presets": presets,
    "int8": lambda dim: attend(dim, preset="sla", precision="int8"),
    "bf16": lambda dim: attend(dim, preset="sla"),
}


def loops_of(file):
    """A loop is the instructions from a label to a branch back to it."""
    text = subprocess.run([triton.knobs.nvidia.nvdisasm.path, "-c", file], capture_output=True, text=True).stdout
    names, labels, loops = [], {}, []
    for label, name, target in re.findall(r"(?m)^(\.L\w+):|^\s+/\*\w+\*/\s+(?:@\S+ )?(\w+)(?:.*`\((\.L\w+))?", text):
        labels[label] = len(names)
        names += [name] if name else []
        if name == "BRA" and target and target in labels:
            loops.append(collections.Counter(names[labels[target] :]))
    # Code that lies after the kernel's end jumps back too.
    return [loop for loop in loops if "EXIT" not in loop and any(name.endswith("MMA") for name in loop)]


def described(kernel, folder):
    found = {"name": kernel.name, "shared": kernel.metadata.shared, "fuses": kernel.metadata.enable_fp_fusion}
    if cubin := kernel.asm.get("cubin"):
        (file := pathlib.Path(folder, "kernel.cubin")).write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file], text=True)
        products = re.findall(r"(m\d+n8k\d+)\.row\.col\.(?:satfinite\.)?(\w+)\.(\w+)", kernel.asm["ptx"])
        found["spilled"] = int(re.search(r"STACK:(\d+)", usage)[1])
        found["loops"] = loops_of(file) if "forward" in kernel.name else []
        found["shuffles"] = kernel.asm["ptx"].count("shfl.sync")
        found["products"] = collections.Counter(f"{shape} {inputs} to {sums}" for shape, sums, inputs in products)
    return found


def stop_before_llvm(cache):
    def name_only(backend, text, metadata, *_):
        metadata["name"] = re.search(r"@(sparse_attn_\w+)", text)[1]
        return ""

    triton.knobs.cache.dir = cache  # no real launch must find these
    nvidia.llvm.optimize_module = lambda *_, **__: None
    amd.HIPBackend.make_amdgcn, amd.HIPBackend.make_hsaco = name_only, lambda *_: b""
    nvidia.CUDABackend.make_ptx, nvidia.CUDABackend.make_cubin = name_only, lambda *_: b""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=lambda text: text if text.startswith("gfx") else int(text))
    parser.add_argument("backend", choices=["portable", "hopper"])
    parser.add_argument("cases", nargs="+", help=f"NAME:HEAD_SIZE, with a name from {', '.join(CASES)}")
    parser.add_argument("--lower-only", action="store_true")
    parser.add_argument("--only", default="", help="a pattern for the names of the kernels to compile")
    arguments, cache = parser.parse_args(), tempfile.TemporaryDirectory()
    capability, backend, cases = arguments.capability, arguments.backend, arguments.cases
    if arguments.lower_only:
        stop_before_llvm(cache.name)
    torch.version.hip = "any" if isinstance(capability, str) else None
    triton.runtime.driver.set_active(AbsentCard(capability))
    card.current = lambda: card.AMD if isinstance(capability, str) else card.CARDS.get(capability, card.GEFORCE)
    with dispatch.only(backend):
        compilers = first_call.warm_up(lambda: [CASES[name](int(dim)) for name, dim in (x.split(":") for x in cases)])
    kernels = [compile() for compile in compilers if re.search(arguments.only, compile.func.__self__.__name__)]
    for kernel in dict.fromkeys(kernels):
        print(json.dumps(described(kernel, cache.name)))
