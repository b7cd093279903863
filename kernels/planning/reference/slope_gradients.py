"""Gradients through the slope. It was fitted to a sample, which stands for all the `fitted` keys, so they all share."""

import torch
from torch import Tensor

from ...primitives.reference import widened
from ...spec.pattern import block_means
from ...spec.problem import Problem
from ...spec.summaries import Clusters, clusters_of, slope_factor


def add_slope_gradients(
    problem: Problem, clusters: Clusters, fitted: Tensor | None, d_out: Tensor, shares: Tensor, dk: Tensor, dv: Tensor
) -> None:
    (q, k, v, d_out), block = map(widened, (problem.q, problem.k, problem.v, d_out)), problem.block_size[1]
    away = q - clusters.centres[:, :, clusters_of(torch.arange(q.shape[2], device=q.device), q.shape[2])]
    d_slope = (away.mT @ (d_out * shares[..., None])).unflatten(1, (-1, problem.group)).sum(2)
    d_slope *= slope_factor(problem.scale, k.shape[2], fitted)
    for gradient, x, factor in ((dk, v, d_slope.mT), (dv, k, d_slope)):
        x = x - block_means(x, block, fitted).repeat_interleave(block, 2)[:, :, : x.shape[2]]
        gradient += (x if fitted is None else x.where(fitted[..., None], 0)) @ factor
