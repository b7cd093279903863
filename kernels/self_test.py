"""Small problems that a kernel must solve before it is trusted on a device. The answers come from the CPU."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_compile.kernels.masks import Mask
from sparse_compile.kernels.methods import auto
from sparse_compile.kernels.methods.request import Request
from sparse_compile.kernels.pattern import SKIP, SUMMARY, WHOLE, Problem, block_means, cdiv
from sparse_compile.kernels.plain import attention as plain
from sparse_compile.kernels.plain.pool import summarise
from sparse_compile.kernels.settings import Settings

TOLERANCE = 0.03  # several times INT8's rounding, and far under the error of a wrong or ignored pattern


class SelfTestError(RuntimeError):
    pass


def check_attention(job: str, kernel: Callable[..., Any], like: Problem) -> None:
    """The test problem has the real one's options, so that both need the same compiled kernel."""
    with torch.device("cpu"):
        tokens, generator = 656, torch.Generator().manual_seed(0)
        q, k, v, d_out = (
            torch.randn(1, 2, tokens, x.shape[3], generator=generator).to(x.dtype)
            for x in (like.q, like.k, like.v, like.v)
        )
        mask = Mask(causal=like.mask.causal)
        states = mask.block_states(tokens, tokens, like.block_size, q.device)
        shape = (1, 2, *(cdiv(tokens, size) for size in like.block_size))
        dropped = (torch.rand(shape, generator=generator) < 0.5) & (states == WHOLE)
        blocks = states.expand(shape).masked_fill(dropped, SUMMARY if like.summaries else SKIP)
        order = None if like.q_order is None else torch.randperm(tokens, generator=generator).int()[None, None]
        summaries = summarise(k, v) if like.summaries else None
        problem = Problem(q, k, v, q.shape[3] ** -0.5, mask, blocks, like.block_size, order, summaries, like.int8)
        out, lse = _solve(plain.forward, problem)
        if job == "forward":
            _compare(_solve(kernel, _moved(problem, like.q.device)), (out, lse))
        else:
            tensors = (out, d_out, lse, torch.zeros_like(lse))
            got = kernel(_moved(problem, like.q.device), *(x.to(like.q.device) for x in tensors))
            _compare(got, plain.backward(problem, *tensors))


def check_steps(steps: Any, like: Request) -> None:
    (_check_planning if like.settings.preset == "auto" else _check_means)(steps, like)


def _check_planning(steps: Any, like: Request) -> None:
    """Shuffled clusters, which only a working order and ranking can attend to sparsely and well."""
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(0)
        cluster = torch.randperm(2048, generator=generator) % 8

        def clustered(dim: int) -> Tensor:
            centres = F.normalize(torch.randn(8, dim, generator=generator), dim=1)
            noise = 0.1 * dim**-0.5 * torch.randn(2048, dim, generator=generator)
            return (centres[cluster] + noise).to(like.q.dtype)[None, None]

        k, v = clustered(like.k.shape[3]), clustered(like.v.shape[3])
        settings = Settings(target_error=0.05, block_size=like.settings.block_size)
        on_device = (x.to(like.q.device) for x in (k, k, v))
        problem = _moved(auto.plan(Request(*on_device, 8.0, Mask(), settings), steps).problem, k.device)  # type: ignore
        if (problem.blocks == SUMMARY).float().mean() < 0.25:
            raise SelfTestError("planning found no sparsity in clustered tokens")
        want = F.scaled_dot_product_attention(k.float(), k.float(), v.float(), scale=8.0)
        _compare(_solve(plain.forward, problem)[:1], [want], tolerance=0.1)


def _check_means(steps: Any, like: Request) -> None:
    with torch.device("cpu"):
        x = torch.randn(1, 2, 300, like.q.shape[3], generator=torch.Generator().manual_seed(0)).to(like.q.dtype)
        size = like.settings.block_size[0]
        _compare(steps.means.block_moments(x.to(like.q.device), size)[:1], [block_means(x, size)])


def check_marking(mark_index: Callable[..., Tensor], device: torch.device) -> None:
    with torch.device("cpu"):
        index = torch.tensor([[[[2, 0], [-1, 3]]]], dtype=torch.int32)
        states = torch.full((1, 1, 1, 3), WHOLE, dtype=torch.uint8)
        _compare([mark_index(index.to(device), None, states.to(device))], [plain.mark_index(index, None, states)])


def check_token_scores(token_scores: Callable[..., Tensor], like: Tensor) -> None:
    with torch.device("cpu"):
        visual, text = torch.randn(2, 1, 1, 80, 96, generator=torch.Generator().manual_seed(0)).to(like.dtype)
        kept = torch.arange(79, 0, -2)[None, None]
        got = token_scores(*(x.to(like.device) for x in (visual, text, kept)), 1.0)
        _compare([got], [visual[:, :, kept[0, 0]].float() @ text.float().mT])


def _solve(forward: Callable[..., Any], problem: Problem) -> tuple[Tensor, Tensor]:
    out = problem.q.new_full((*problem.q.shape[:3], problem.v.shape[3]), torch.nan)
    lse = problem.q.new_full(problem.q.shape[:3], torch.nan, dtype=torch.float32)
    forward(problem, out, lse)
    return out, lse


def _moved(problem: Problem, device: torch.device) -> Problem:
    tensors: dict[str, Any] = {name: x.to(device) for name, x in vars(problem).items() if isinstance(x, Tensor)}
    summaries = problem.summaries and (problem.summaries[0].to(device), problem.summaries[1].to(device))
    return dataclasses.replace(problem, **tensors, summaries=summaries)


def _compare(got: Any, want: Any, tolerance: float = TOLERANCE) -> None:
    for found, expected in zip(got, want, strict=True):
        error = float((found.cpu().float() - expected.float()).norm() / expected.float().norm())
        if not error <= tolerance:
            raise SelfTestError(f"relative error {error:.3g} on a test problem, where {tolerance} is allowed")
