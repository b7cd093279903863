"""The backward pass for Hopper: five products for each pair of blocks, or seven where that is faster or must repeat."""

import torch
from torch import Tensor

from ...spec.problem import Problem
from ..portable import backward as portable
from . import dq_sums, forward
from .backward_dkv import key_gradients
from .backward_dq import query_gradient
from .stream import can_stream


def supports(problem: Problem) -> bool:
    return forward.supports(problem) and can_stream(problem.q)


def _is_fused(problem: Problem) -> bool:
    """With key blocks of 64, the atomic additions take longer than the two products that they save."""
    return not problem.deterministic and max(problem.head_sizes) == dq_sums.WIDTH.value and problem.block_size[1] == 128


def backward(problem: Problem, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor) -> list[Tensor]:
    if not can_stream(d_out):  # the gradient of a sum, for one, is a single expanded number
        d_out = d_out.clone(memory_format=torch.contiguous_format)
    stats = portable.row_statistics(problem, out, d_out, lse, d_lse)
    if not _is_fused(problem):
        return [query_gradient(problem, d_out, stats), *key_gradients(problem, d_out, stats, None)]
    sums = dq_sums.new_sums(stats)
    dk, dv = key_gradients(problem, d_out, stats, sums)
    return [dq_sums.finish(problem, sums), dk, dv]
