"""The first call of a compiled DINOv2-small, in a new process with empty caches, against plain Inductor's."""

import argparse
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dinov2", default=DINOV2, help="the model's name or folder")
    folder = parser.parse_args().dinov2
    print_machine()
    for backend in ("inductor", "sparse_attn"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{backend}: {pool.submit(first_call, folder, backend).result():.1f} s", flush=True)
