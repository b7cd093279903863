"""8 bits as the GPU kernels round to them, kept in floating point. It shows the error and gains no speed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...primitives.reference import exp_, sample_rows
from ...spec.pattern import padded
from ...spec.precision import FLIPS, ROUNDED_TILE, Precision, Values
from ...spec.problem import Problem


def rotation(like: Tensor) -> Tensor:
    """Returns the rows of an orthogonal matrix, one for each channel: a Hadamard matrix with some of them negated."""
    dim, matrix = like.shape[-1], like.new_ones(1, 1)
    while len(matrix) < padded(dim):
        matrix = torch.kron(like.new_tensor([[1, 1], [1, -1]]), matrix)
    signs = 1 - 2 * (FLIPS >> torch.arange(dim, device=like.device) % 32 & 1)
    return matrix[:dim] * signs[:, None] * len(matrix) ** -0.5


def _rounded(x: Tensor, dims: tuple[int, ...], precision: Precision) -> Tensor:
    x = x @ rotation(x) if precision.values else x
    unit = x.abs().amax(dims, keepdim=True).clamp(min=1e-15) / 127
    return (x / unit).round() * unit


def round_queries(problem: Problem, q: Tensor) -> Tensor:
    """Where both products are in 8 bits they come back rotated, as the keys do."""
    return _rounded(q, (-1,), problem.precision)


def _centred(problem: Problem, x: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a table (batch, key heads, blocks, size, dim) less the mean of `x`, with zeros for padding, and that."""
    batch, heads, length, _ = x.shape
    valid = problem.valid_keys
    centre = sample_rows(x, valid)[2].to(table.dtype)
    used = (table.new_ones((), dtype=torch.bool) if valid is None else valid).expand(batch, heads, length)
    used = F.pad(used, (0, -length % table.shape[3]))
    used = F.pad(used, (0, problem.summaries.k.shape[2] if problem.summaries else 0), value=True)
    used = F.pad(used, (0, table.shape[2:4].numel() - used.shape[2])).view(*table.shape[:4], 1)
    return (table - centre[:, :, None]).where(used, 0), centre.flatten(0, 2)


def round_keys(problem: Problem, table: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds a table of keys about their centre, which comes back flat."""
    table, centre = _centred(problem, problem.k, table)
    if problem.precision.values:  # the rotation multiplies in the inputs' type
        table = (table / 2).to(problem.k.dtype).to(table.dtype) * 2
    return _rounded(table, (3, 4), problem.precision), centre


def _in_type(x: Tensor, largest: Tensor, size: float, dtype: torch.dtype) -> Tensor:
    """Rounds `x` to a type in which `largest` is stored as `size`."""
    unit = largest.clamp(min=2.0**-100) / size
    return ((x / unit).to(dtype).to(x.dtype) if dtype.is_floating_point else (x / unit).round()) * unit


def round_values(problem: Problem, table: Tensor, values: Values) -> tuple[Tensor, Tensor]:
    """Does the same for a table of values."""
    table, centre = _centred(problem, problem.v, table)
    return _in_type(table, table.abs().amax((2, 3), keepdim=True), values.largest_value, values.dtype), centre


def round_weights(weights: Tensor, values: Values) -> Tensor:
    tiles = F.pad(weights, (0, -weights.shape[-1] % ROUNDED_TILE)).unflatten(-1, (-1, ROUNDED_TILE))
    rounded = _in_type(tiles, tiles.amax(-1, keepdim=True), values.largest_weight, values.dtype)
    return rounded.flatten(-2)[..., : weights.shape[-1]]


def weighted_in_8_bits(logits: Tensor, v: Tensor, centre: Tensor, values: Values) -> tuple[Tensor, Tensor]:
    """Does `weighted_values` for what `round_values` returns. The weights are summed before they are rounded."""
    row_max = logits.amax(-1, keepdim=True).clamp(min=-1e30)
    weights = exp_(logits.sub_(row_max))
    row_sum = weights.sum(-1, keepdim=True)
    return (round_weights(weights, values) @ v / row_sum + centre).where(row_sum != 0, 0), row_max + row_sum.log()
