"""The order that `auto` puts tokens in: by content, as given, or in the grid's cubes, whichever suits each head.

Ordering by content follows Sparse VideoGen 2 and SparsePR.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..planning import Planner
from ..spec.pattern import token_flags
from ..spec.planning import ORDINARY, PADDING, PROTECTED, TRIAL_RUN, Description
from ..spec.request import Request

# Twice the directions nearly double the sort's time. That pays in a generation, where one order serves many calls,
# and in a short call, which keeps a large share of its blocks.
DIRECTIONS, MORE_DIRECTIONS = 8, 16


def find_orders(request: Request, planner: Planner, is_fine: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the keys' order and the queries'. Self-attention has only one, which keeps its diagonal."""
    q, k, tokens, valid = request.q, request.k, request.k.shape[2], request.mask.valid_keys(request.k.shape[1])
    classes, grid, start = _classes(request, tokens, valid), request.hints.grid, request.hints.grid_start

    def by_content(classes: Tensor | None, *description: Any) -> Tensor:
        return planner.content_order(q, k, valid, classes, Description(*description)._replace(scale=request.scale))

    if q.shape[2] != tokens:
        orders = by_content(classes, "k", DIRECTIONS), by_content(_classes(request, q.shape[2], None), "q", DIRECTIONS)
        return (orders[0].clone(), orders[1].clone()) if request.carries else orders  # each is half of its storage
    if grid and start + math.prod(grid) <= tokens:
        content, cubes = (
            by_content(classes, "qk", MORE_DIRECTIONS, grid, start),
            planner.cube_order(grid, start, k),
        )
        if classes is not None:
            cubes = cubes[0, 0][classes[:, :, cubes[0, 0]].argsort(dim=2, stable=True)]
    else:
        content, cubes = by_content(classes, "qk", MORE_DIRECTIONS if is_fine else DIRECTIONS), None
    given = None if classes is None else classes.argsort(dim=2, stable=True).int()
    return planner.choose_order(q, k, valid, content, given, cubes) if tokens >= TRIAL_RUN else content, None


def _classes(request: Request, tokens: int, valid: Tensor | None) -> Tensor | None:
    """Protected tokens gather at the front and padding at the back, so that each fills few blocks."""
    if not request.settings.protect and valid is None:
        return None
    classes = torch.where(token_flags(request.settings.protect, tokens, request.q.device), PROTECTED, ORDINARY)
    return (classes if valid is None else classes.where(valid, PADDING)).to(torch.uint8)
