"""The order that `auto` puts tokens in: by content, as given, or in the grid's cubes, whichever suits each head.

Ordering by content follows Sparse VideoGen 2 and SparsePR.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..planning import Planner
from ..spec.pattern import token_flags
from ..spec.planning import ORDINARY, PADDING, PROTECTED, TRIAL_RUN, Description, Statistics
from ..spec.request import Request

# Twice the directions nearly double the sort's time. That pays in a generation, where one order serves many calls.
DIRECTIONS, DIRECTIONS_WITH_GRID = 8, 16


class Orders(NamedTuple):
    queries: Tensor
    keys: Tensor


def find_orders(request: Request, statistics: Statistics, real: Tensor | None, planner: Planner) -> Orders:
    """Self-attention shares one order, which keeps each token's own key on the diagonal."""
    q, k, tokens = request.q, request.k, request.k.shape[2]
    classes = _classes(request, tokens, real)

    def by_content(classes: Tensor | None, description: Description) -> Tensor:
        return planner.content_order(q, k, statistics, real, classes, description)

    if q.shape[2] != tokens:
        q_order = by_content(_classes(request, q.shape[2], None), Description("q", DIRECTIONS))
        k_order = by_content(classes, Description("k", DIRECTIONS))
        return Orders(q_order.clone(), k_order.clone()) if request.carries else Orders(q_order, k_order)
    grid, start = request.hints.grid, request.hints.grid_start
    if grid and start + math.prod(grid) <= tokens:
        content = by_content(classes, Description("qk", DIRECTIONS_WITH_GRID, grid, start))
        cubes = planner.cube_order(grid, start, k)
        if classes is not None:
            cubes = cubes[0, 0][classes[:, :, cubes[0, 0]].argsort(dim=2, stable=True)]
    else:
        content, cubes = by_content(classes, Description("qk", DIRECTIONS)), None
    given = None if classes is None else classes.argsort(dim=2, stable=True).int()
    order = planner.choose_order(q, k, real, content, given, cubes) if tokens >= TRIAL_RUN else content
    return Orders(order, order)


def _classes(request: Request, tokens: int, real: Tensor | None) -> Tensor | None:
    """Protected tokens gather at the front and padding at the back, so that each fills few blocks."""
    if not request.settings.protect and real is None:
        return None
    classes = torch.where(token_flags(request.settings.protect, tokens, request.q.device), PROTECTED, ORDINARY)
    return (classes if real is None else classes.where(real, PADDING)).to(torch.uint8)
