"""Compiles every kernel for a card that is not here, and prints each one's shared memory.

python tests/compile_for_card.py 86
"""

import contextlib
import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import sparse_compile as sc
from sparse_compile.kernels.runtime import dispatch


class AbsentCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


@contextlib.contextmanager
def compiling_for(capability):
    """Launches are compiled and collected instead of run."""
    compiled, run = [], JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        compiled.append(run(self, *args, warmup=True, **kwargs))

    triton.runtime.driver.set_active(AbsentCard(capability))
    with mock.patch.object(JITFunction, "run", compile_only):
        yield compiled


def launch(dim, backward=False, **options):
    x = torch.zeros(1, 2, 1024, dim, dtype=torch.bfloat16, requires_grad=backward)
    out = sc.attention(x, x, x, min_tokens=0, **options)
    if backward:
        out.sum().backward()


def launch_portable():
    for dim in (128, 256):  # causal: the backward pass must not gather through unset orders
        launch(dim, backward=True, is_causal=True, keep=0.5)
    launch(128, precision="int8", is_causal=True, keep=0.5)
    launch(128)
    launch(256)


def launch_hopper():
    launch(128, keep=0.5, precision="int8")
    launch(128, backward=True, is_causal=True, keep=0.5)
    launch(64, backward=True, preset="h3", attn_mask=torch.zeros(1024, 1024))


if __name__ == "__main__":
    capability, path = int(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "portable"
    with compiling_for(capability) as kernels, dispatch.only(path):
        launch_hopper() if path == "hopper" else launch_portable()
    print(json.dumps(sorted({(kernel.name, kernel.metadata.shared) for kernel in kernels})))
