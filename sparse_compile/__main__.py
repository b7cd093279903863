"""`python -m sparse_compile`: what a bug report needs."""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

import sparse_compile as sc
from sparse_compile.kernels.runtime import dispatch
from sparse_compile.reports.card import benchmark


def _version(package: str, distributions: Mapping[str, list[str]]) -> str:
    """Goes by the name that is imported, since Triton also installs as triton-windows and for ROCm."""
    names = dict.fromkeys(distributions.get(package, ()))
    versions = [importlib.metadata.version(name) + ("" if name == package else f" ({name})") for name in names]
    return ", ".join(versions) or "not installed"


def main(command: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser("python -m sparse_compile", description="Prints what a bug report needs.")
    parser.add_argument("--benchmark", action="store_true", help="also check and time the kernels against dense SDPA")
    arguments = parser.parse_args(command)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    print(f"Python: {platform.python_version()} on {platform.platform()}")
    print(f"sparse-compile: {sc.__version__}")
    distributions = importlib.metadata.packages_distributions()
    for package in ("torch", "triton", "transformers", "diffusers"):
        print(f"{package}: {_version(package, distributions)}")
    card = "none"
    if device == "cuda":
        capability = ".".join(map(str, torch.cuda.get_device_capability()))
        card = f"{torch.cuda.get_device_name()}, compute capability {capability}, CUDA {torch.version.cuda}"
    print(f"card: {card}", flush=True)

    # Using each kernel makes it test itself.
    q, k, v = (torch.randn(1, 2, 1000, 128, dtype=dtype, device=device, requires_grad=True) for _ in range(3))
    with sc.record() as log:
        out = sc.attention(q, k, v, min_tokens=0)
    out.sum().backward()
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double()).detach()
    error = float((out.detach() - want).norm() / want.norm())
    failures = {f"{path} kernels: {reason}" for (_, path, _), reason in dispatch.verdicts.items() if reason}
    passed = error < 0.05 and not failures
    print(f"kernel path: {log.calls[0].path or log.calls[0].reason}")
    print(f"self-test: {'passed' if passed else 'failed'}, error {error:.1e} against fp64", *sorted(failures), sep="\n")
    if arguments.benchmark:
        table, is_right = benchmark(device, dtype)
        print(f"\n{table}\nkernel errors: {'passed' if is_right else 'failed'}")
        passed &= is_right
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
