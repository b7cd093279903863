"""Triton attention kernels for every card."""

from torch import Tensor

from ...spec.problem import Problem
from . import backward, forward, forward_8bit

__all__ = ["attend", "backward", "forward", "forward_8bit"]


def attend(problem: Problem, out: Tensor, lse: Tensor) -> None:
    (forward if problem.precision.values is None else forward_8bit).forward(problem, out, lse)
