"""Checks and times the kernels against dense attention, on a user's own card."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_compile.functional import attention
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime.records import record
from sparse_compile.kernels.spec.checks import tolerance_in
from sparse_compile.kernels.spec.precision import PRECISIONS
from sparse_compile.kernels.spec.tables import format_table
from sparse_compile.patterns import block_sparse_attention
from sparse_compile.reports.trial import Trial

SIZES = {"cuda": (12, 32768, 128), "cpu": (1, 4096, 64)}  # heads, tokens and head size. On a GPU, Wan 1.3B's at 480p
BLOCK, KEEP = 128, 0.125


def benchmark(device: str, dtype: torch.dtype) -> tuple[str, bool]:
    """Returns the table, and whether every kernel that was checked was right."""
    heads, tokens, dim = SIZES[device]
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, heads, tokens, dim, generator=generator).to(device, dtype)
    draws = torch.rand(1, heads, tokens // BLOCK, tokens // BLOCK, generator=generator)
    index = draws.topk(round(KEEP * tokens / BLOCK)).indices.int().to(device)
    trial, rows, is_right = Trial(None, (q, k, v), {}), [], True

    F.scaled_dot_product_attention(q, k, v)
    dense = trial.median_seconds(F.scaled_dot_product_attention)
    rows.append(["dense SDPA", "", f"{1e3 * dense:.2f}", "1.00x", "", ""])
    for name, call, is_listed in _cases(index):
        with record() as log:
            out = call(q, k, v)
        seconds, error, precision = trial.median_seconds(call), "", log.calls[0].precision
        if is_listed:
            found = _kernel_error(out, q, k, v, index)
            error, is_right = f"{found:.1e}", is_right and found <= tolerance_in(PRECISIONS[precision])
        path = log.calls[0].path or f"dense: {log.calls[0].reason}"
        rows.append([name, path, f"{1e3 * seconds:.2f}", f"{dense / seconds:.2f}x", error, precision or ""])
    title = f"{tokens:,} tokens x {heads} heads x {dim} in {dtype} on {trial.device_name()}, random inputs"
    table = format_table(["call", "path", "ms", "speed-up", "kernel error", "precision"], rows)
    return f"{title}\n{table}", is_right


def _cases(index: Tensor) -> Iterator[tuple[str, Callable[..., Tensor], bool]]:
    """Yields each call, and whether it attends to the blocks of `index`, so that its exact result is known."""
    for suffix, precision in (("", None), (", INT8", "int8")):
        listed: Callable[..., Tensor] = functools.partial(block_sparse_attention, index=index, precision=precision)
        yield f"kernel alone, keep {KEEP}{suffix}", listed, True
    for keep in (KEEP, 2 * KEEP):
        yield f"whole auto call, keep {keep}", functools.partial(attention, keep=keep, min_tokens=0), False


def _kernel_error(out: Tensor, q: Tensor, k: Tensor, v: Tensor, index: Tensor) -> float:
    """Compares with fp64, on the last query block of each head."""
    tokens = (index[:, :, -1, :, None].long() * BLOCK + torch.arange(BLOCK, device=k.device)).flatten(2)[..., None]
    k, v = (x.take_along_dim(tokens, 2).double() for x in (k, v))
    want = private.sdpa(q[:, :, -BLOCK:].double(), k, v)
    return float((out[:, :, -BLOCK:] - want).norm() / want.norm())
