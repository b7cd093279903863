"""Describes each token by its coordinates along the directions that move the logits most."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...primitives.reference import scatter, zero_if_not_finite
from ...spec.planning import MEMBERS, SUBSPACE_ROUNDS, WHITENING, Description, grid_variance
from .statistics import position_weights, sample_statistics


def describe_tokens(q: Tensor, k: Tensor, valid: Tensor | None, description: Description) -> Tensor:
    """(batch, key heads, tokens, features). A group's first query head speaks for it."""
    heads, group = k.shape[1], q.shape[1] // k.shape[1]
    statistics = sample_statistics(q, k, valid)
    members, keys = statistics.queries.unflatten(1, (heads, group))[:, :, :MEMBERS], statistics.keys
    sides = []
    if "k" in description.roles:  # softmax ignores the mean key but not the mean query, so the queries are not centred
        means = members[..., -1:, :]
        sides.append((k, keys, (members[..., :-1, :] + means.mT @ means).mean(2), valid))
    if "q" in description.roles:
        sides.append((q[:, ::group], members[:, :, 0], keys[..., :-1, :], None))

    parts, variance = [], keys.new_zeros(())
    for x, table, other, used in sides:
        basis = _directions(table[..., :-1, :], other, description.directions)
        variances = (basis * (table[..., :-1, :] @ basis)).sum(2, keepdim=True).abs()
        factors = (variances + 1e-6 * variances.amax(3, keepdim=True) + 1e-30) ** (-WHITENING / 2)
        basis, variance = basis * factors, variance + (variances * factors**2).sum(3, keepdim=True)
        part = zero_if_not_finite((x.float() - table[..., -1:, :]) @ basis)
        parts.append(part if used is None else part.where(used[..., None], 0))
    features = torch.cat(parts, 3)
    if grid := description.grid:
        axes = (torch.arange(size, device=k.device) - (size - 1) / 2 for size in grid)
        places = torch.stack(torch.meshgrid(*axes, indexing="ij"), 3).flatten(0, 2)
        places = F.pad(places, (0, 0, description.grid_start, k.shape[2] - description.grid_start - math.prod(grid)))
        weight = position_weights(q[:, ::group], k, valid, description)[..., None, None]
        features[..., -3:] = zero_if_not_finite(places * weight * (variance / grid_variance(grid)).sqrt())
    return features


def _directions(own: Tensor, other: Tensor, count: int) -> Tensor:
    """Subspace iteration on the logits, through the two sides' moments: distances along the result are logits."""
    own, other = own.double(), other.double()
    entries = torch.arange(own.shape[3] * count, device=own.device).view(-1, count)
    w = scatter(entries * entries % 65521).double() / 65536 - 0.5
    for _ in range(SUBSPACE_ROUNDS):
        a = F.normalize(own @ w, dim=2, eps=1e-300)
        gram = a.mT @ (w := other @ a)
        gram += torch.diag_embed(1e-9 * gram.diagonal(0, 2, 3) + 1e-300)
        w = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L.mT, w, upper=True, left=False)
    return zero_if_not_finite(w.float())
