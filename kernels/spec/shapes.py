"""Sizes and strides that may be symbolic."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_aggregate


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal for every input. It adds no guard."""
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))
    return statically_known_true(a == b)


def concrete(x: Any) -> Any:
    """`x` with its symbolic numbers fixed at today's values, which guards on them."""
    kinds = {torch.SymFloat: float, torch.SymInt: int, torch.SymBool: bool}
    return map_aggregate(x, lambda item: kinds[type(item)](item) if type(item) in kinds else item)


def with_rank(x: Tensor, rank: int) -> Tensor:
    while x.dim() < rank:
        x = x.unsqueeze(0)
    return x


def outermost_first(strides: tuple[Any, ...]) -> list[int]:
    """The dimensions by falling stride, in an insertion sort that symbolic strides can go through.

    A broadcast dimension, whose stride is 0, is never overtaken.
    """
    order: list[int] = []
    for dim, stride in enumerate(strides):
        place = len(order)
        while place and not same(ahead := strides[order[place - 1]], 0) and ahead < stride:
            place -= 1
        order.insert(place, dim)
    return order
