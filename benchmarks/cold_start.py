"""The first call in a new process with empty caches: of `sc.attention`, or of a compiled DINOv2-small."""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.inputs import DINOV2, photograph
from benchmarks.timing import print_machine


def first_call(name: str, backend: str) -> float:
    """Seconds, with our import and the kernels' self-tests."""
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=os.path.join(cache, "triton"))
        from transformers import AutoModel

        model = AutoModel.from_pretrained(name, dtype=torch.bfloat16).cuda()
        image = photograph("astronaut", 192).to("cuda", torch.bfloat16)
        start = time.perf_counter()
        if backend == "sparse_attn":
            import sparse_compile  # noqa: F401
        torch.compile(model, backend=backend)(image).last_hidden_state.cpu()
        return time.perf_counter() - start


def first_attention() -> float:
    """Seconds, with the kernels' self-tests, at the size of Wan 1.3B."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        import sparse_compile as sc

        qkv = torch.randn(3, 1, 12, 32768, 128, dtype=torch.bfloat16, device="cuda")
        start = time.perf_counter()
        sc.attention(*qkv).sum().item()
        return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dinov2", nargs="?", const=DINOV2, help="time that model, by its name or folder")
    folder = parser.parse_args().dinov2
    print_machine()
    jobs = {name: functools.partial(first_call, folder, name) for name in ("inductor", "sparse_attn")}
    for name, job in jobs.items() if folder else [("sc.attention", first_attention)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{name}: {pool.submit(job).result():.1f} s", flush=True)
