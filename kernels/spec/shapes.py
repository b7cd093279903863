"""Sizes and strides that may be symbolic."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_aggregate

T = TypeVar("T")
_PLAIN_TYPES = {torch.SymFloat: float, torch.SymInt: int, torch.SymBool: bool}


def cached_for_plain_sizes(function: Callable[..., T]) -> Callable[..., T]:
    """Caches a pure function that every eager call asks.

    Symbolic sizes have no hash, so with them it runs each time.
    """
    cached = functools.lru_cache(maxsize=256)(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        try:
            return cached(*arguments)
        except TypeError:
            pass
        return function(*arguments)

    return call


def same(a: Any, b: Any) -> bool:
    """Says whether two sizes or shapes are equal for every input. It adds no guard."""
    if type(a) is type(b) is int:
        return a == b
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))
    return statically_known_true(a == b)


def concrete(x: Any) -> Any:
    """Returns `x` with its symbolic numbers fixed at today's values, which guards on them."""
    return map_aggregate(x, lambda item: _PLAIN_TYPES[type(item)](item) if type(item) in _PLAIN_TYPES else item)


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def device_type(x: Tensor) -> str:
    """Returns `x.device.type`, which is slow."""
    return "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type


def with_rank(x: Tensor, rank: int) -> Tensor:
    while x.dim() < rank:
        x = x.unsqueeze(0)
    return x


def outermost_first(strides: tuple[Any, ...]) -> list[int]:
    """Returns the dimensions by falling stride, in an insertion sort that symbolic strides can go through.

    A broadcast dimension, whose stride is 0, is never overtaken.
    """
    order: list[int] = []
    for dim, stride in enumerate(strides):
        place = len(order)
        while place and not same(ahead := strides[order[place - 1]], 0) and ahead < stride:
            place -= 1
        order.insert(place, dim)
    return order
