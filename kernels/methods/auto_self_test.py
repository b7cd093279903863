"""A small problem that the planning kernels must solve before `auto` trusts them on a device."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.reference import blocks as reference
from ..planning import Planner
from ..spec.checks import SelfTestError, assert_near
from ..spec.masks import Mask
from ..spec.modifiers import capped
from ..spec.pattern import SUMMARY
from ..spec.precision import NATIVE
from ..spec.request import Plan, Request
from .base import Method

GRID = (8, 16, 16)
TOKENS = 2048
TARGET, KEEP, SOFTCAP = 0.05, 0.4, 10.0


def check_auto(method: Method, planner: Planner, like: Request, is_fine: bool) -> None:
    """Shuffled clusters, which only a working order and ranking can attend to sparsely and well.

    The request has the real one's options, so that both need the same compiled kernels. At this length only a plan
    that is carried gets the coarser scores of a long call. Attention runs on the CPU.
    """
    with torch.device("cpu"):
        generator, device = torch.Generator().manual_seed(0), like.q.device
        member = torch.randperm(TOKENS, generator=generator) % 8

        def clustered(dim: int) -> Tensor:
            centres = F.normalize(torch.randn(8, dim, generator=generator), dim=1)
            noise = 0.1 * dim**-0.5 * torch.randn(TOKENS, dim, generator=generator)
            return (centres[member] + noise).to(like.q.dtype)[None, None]

        k, v = clustered(like.k.shape[3]), clustered(like.v.shape[3])
        settings = dataclasses.replace(like.settings, keep=like.settings.keep and KEEP, protect=(), trains=None)
        hints, keys = like.hints._replace(grid=like.hints.grid and GRID, grid_start=0), k.to(device)
        bias, mask = torch.zeros(1, 1, 1, TOKENS), Mask()
        if like.mask.has_key_bias and like.mask.values is not None:
            bias = torch.rand(bias.shape, generator=generator).to(like.mask.values.dtype)
            mask = Mask.of(bias.to(device), None, None, False, TOKENS)
        request = Request(keys, keys, v.to(device), 8.0, mask, settings, hints=hints, carries=not is_fine)
        request.softcap = like.softcap and SOFTCAP
        request.target = None if like.target is None else torch.full((1,), TARGET).to(device)
        want = (capped(k.float() @ k.float().mT * 8.0, request.softcap) + bias).softmax(3) @ v.float()
        plan = _check(method.plan(request, planner), want)
        if like.carries and like.target is not None:
            errors = _check(method.plan(dataclasses.replace(request, carried=plan.carried), planner), want).errors
            if errors is None or not errors.max() < 2 * TARGET:
                raise SelfTestError("the check of a reused plan refused the inputs that it was made for")


def _check(plan: Plan, want: Tensor) -> Plan:
    device, problem = plan.problem.q.device, dataclasses.replace(plan.problem.to(want.device), precision=NATIVE)
    out, lse = torch.zeros_like(want, dtype=problem.q.dtype), want.new_zeros(want.shape[:3])
    is_sparse = (problem.blocks == SUMMARY).float().mean() >= 0.25
    if is_sparse:
        reference.forward(problem, out, lse)
    if plan.problem.shares is not None and problem.shares is not None:
        plan.problem.shares.copy_(problem.shares)
    assert plan.finish is not None
    plan = plan.finish(out := out.to(device), lse.to(device))
    if not is_sparse:
        raise SelfTestError("planning found no sparsity in clustered tokens")
    assert_near([out], [want], 0.1)
    return plan
