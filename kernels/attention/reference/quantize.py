"""INT8 as the GPU kernels round it, kept in floating point. It shows the error and gains no speed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...primitives.reference import sample_rows
from ...spec.problem import Problem


def _rounded(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    unit = x.abs().amax(dims, keepdim=True).clamp(min=1e-15) / 127
    return (x / unit).round() * unit


def round_queries(q: Tensor) -> Tensor:
    return _rounded(q, (-1,))


def round_keys(problem: Problem, table: Tensor) -> tuple[Tensor, Tensor]:
    """Round a table (batch, key heads, blocks, size, dim) of keys about their centre, which comes back flat."""
    batch, heads, length, _ = problem.k.shape
    valid = problem.valid_keys
    centre = sample_rows(problem.k, valid)[2].to(table.dtype)
    used = (table.new_ones((), dtype=torch.bool) if valid is None else valid).expand(batch, heads, length)
    used = F.pad(used, (0, -length % table.shape[3]))
    used = F.pad(used, (0, problem.summaries.k.shape[2] if problem.summaries else 0), value=True)
    used = F.pad(used, (0, table.shape[2:4].numel() - used.shape[2])).view(*table.shape[:4], 1)
    return _rounded((table - centre[:, :, None]).where(used, 0), (3, 4)), centre.flatten(0, 2)
