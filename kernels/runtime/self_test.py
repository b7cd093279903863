"""Small problems that a kernel must solve before it is trusted on a device. The answers come from the CPU."""

import torch
from torch import Tensor

from ..attention.reference.blocks import mark_index
from ..backends import Backend, load
from ..planning import Planner
from ..planning.reference import PLANNER as REFERENCE
from ..spec.checks import assert_near, tolerance_in
from ..spec.masks import Mask
from ..spec.pattern import FULL, NARROW, PARTIAL, SKIP, SUMMARY, cdiv
from ..spec.planning import Sloped
from ..spec.problem import Problem
from ..spec.summaries import Clusters

TOKENS = 656
SOFTCAP = 2.0  # low enough to bend these logits


def check_forward(backend: Backend, like: Problem) -> None:
    with torch.device("cpu"):
        problem = _problem(like)
        got, want = _solve(backend, problem.to(like.q.device)), _solve(load("plain"), problem)
        assert_near(got, want, tolerance_in(like.precision))


def check_backward(backend: Backend, like: Problem) -> None:
    with torch.device("cpu"):
        problem = _problem(like)
        out, lse = _solve(load("plain"), problem)[:2]
        tensors = (out, problem.v.flip(2), lse, torch.zeros_like(lse))
        got = backend.backward(problem.to(like.q.device), *(x.to(like.q.device) for x in tensors))
        assert_near(got, load("plain").backward(problem, *tensors))


def check_summary_gradients(planner: Planner, like: Problem) -> None:
    def gradients(planner: Planner, device: torch.device) -> list[Tensor]:
        found = [torch.zeros_like(x, device=device) for x in (problem.q, problem.k, problem.v)]
        rows = [x.to(device) for x in (out, problem.v.flip(2), lse, torch.zeros_like(lse))]
        moved = Clusters(*(x.to(device) for x in clusters))
        planner.add_summary_gradients(problem.to(device), moved, None, rows, found)
        return found

    with torch.device("cpu"):
        problem = _problem(like)
        clusters, (out, lse, *_) = (
            REFERENCE.summarise(problem, None, None, None).clusters,
            _solve(load("plain"), problem),
        )
        assert_near(gradients(planner, like.q.device), gradients(REFERENCE, out.device))


def check_marking(planner: Planner, device: torch.device) -> None:
    with torch.device("cpu"):
        index = torch.tensor([[[[2, 0], [-1, 3]]]], dtype=torch.int32)
        states = torch.full((1, 1, 1, 3), FULL, dtype=torch.uint8)
        assert_near([planner.mark_index(index.to(device), None, states.to(device))], [mark_index(index, None, states)])


def check_token_scores(planner: Planner, like: Tensor) -> None:
    with torch.device("cpu"):
        visual, text = torch.randn(2, 1, 1, 80, 96, generator=torch.Generator().manual_seed(0)).to(like.dtype)
        kept = torch.arange(79, 0, -2)[None, None]
        got = planner.token_scores(visual.to(like.device), text.to(like.device), kept.to(like.device), 1.0)
        assert_near([got], [visual[:, :, kept[0, 0]].float() @ text.float().mT])


def _problem(like: Problem) -> Problem:
    """It has the real one's options, so that both need the same compiled kernel."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 2, TOKENS, x.shape[3], generator=generator).to(x.dtype) for x in (like.q, like.k, like.v))
    mask = Mask(causal=like.mask.causal)
    states = mask.block_states(TOKENS, TOKENS, like.block_size, q.device)
    shape = (1, 2, *(cdiv(TOKENS, size) for size in like.block_size))
    dropped = (torch.rand(shape, generator=generator) < 0.5) & (states == FULL)
    blocks = states.expand(shape).masked_fill(dropped, SUMMARY if like.summaries else SKIP)
    order = None if like.q_order is None else torch.randperm(TOKENS, generator=generator).int()[None, None]
    problem = Problem(q, k, v, q.shape[3] ** -0.5, mask, blocks, like.block_size, order, precision=like.precision)
    problem.deterministic, problem.softcap = like.deterministic, like.softcap and SOFTCAP
    if like.summaries:
        problem.summaries = REFERENCE.summarise(problem, None, None, None if like.slope is None else Sloped()).summaries
    if like.narrow_blocks is not None:  # a PARTIAL block is half stood for
        problem.blocks = blocks.masked_fill(dropped.roll(1, 3) & (blocks == FULL), PARTIAL)
        halves = torch.arange(cdiv(TOKENS, NARROW)) % 2 == 1
        covered = problem.blocks.repeat_interleave(like.block_size[1] // NARROW, 3)[..., : len(halves)]
        problem.narrow_blocks = covered.masked_fill((covered == PARTIAL) & halves, SUMMARY)
    problem.active = None if like.active is None else torch.tensor([[False, True]])
    problem.shares = None if like.shares is None else torch.zeros(1, 2, TOKENS)
    return problem


def _solve(backend: Backend, problem: Problem) -> list[Tensor]:
    start = torch.nan if problem.active is None else 0
    out = problem.q.new_full((*problem.q.shape[:3], problem.v.shape[3]), start)
    lse = problem.q.new_full(problem.q.shape[:3], start, dtype=torch.float32)
    problem.shares = None if problem.shares is None else torch.full_like(lse, start)
    backend.forward(problem, out, lse)
    return [out, lse, *([] if problem.shares is None else [problem.shares])]
