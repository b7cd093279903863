"""Reads what happens to the logits between the first product and the softmax: casts, a scale, a softcap and a mask."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from sparse_compile.kernels.spec.masks import HIDING_BIAS
from sparse_compile.kernels.spec.shapes import same

from ..effects import Effects
from ..graph import REACH, argument, name, value
from ..operands.scalars import is_numpy_input, known_number
from . import products

MOST_STEPS = 12
CASTS = ("to", "to_copy", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone")


class Fill(NamedTuple):
    condition: Any
    hides_where_true: bool
    is_infinite: bool


class Step(NamedTuple):
    node: Node
    source: Any  # the logits before it
    factor: float = 1.0
    mask: Node | Fill | None = None
    power: tuple[Node, int] | None = None  # a factor that is known only when the graph runs, and its exponent
    is_tanh: bool = False


class Logits(NamedTuple):
    nodes: list[Node]  # from the product on
    scale: float
    masking: Step | None
    scaling: Step | None  # the one with a `power`
    softcap: float | None


def read(logits: Node, reader: Node, effects: Effects) -> Logits | None:
    """Returns None if they are more than a product, a scale, a softcap and then one mask."""
    if (found := _walk(logits, reader, effects, iter(range(REACH)))) is None:
        return None
    product, steps = found
    scale, masking, scaling, softcap = 1.0, None, None, None
    for step in reversed(steps):
        if step.is_tanh:  # c * tanh(s * x) is the softcap c on the scale c * s
            if softcap or scaling or scale <= 0:
                return None
            softcap = scale
        if step.mask is not None:
            # A scale applied after a mask scales the mask too, which only -inf survives.
            survives = scale == 1 or (scale > 0 and isinstance(step.mask, Fill) and step.mask.is_infinite)
            if masking or scaling or softcap or not survives:
                return None
            masking = step
        if step.power and scaling:
            return None
        scale, scaling = scale * step.factor, step if step.power else scaling
    return Logits([product, *(step.node for step in steps)], scale, masking, scaling, softcap)


def keeps_numbers(node: Node) -> bool:
    """Says whether it is a cast between floating types on one device, or a view of leading dimensions alone."""
    before, after = value(node.args[0]) if node.args else None, value(node)
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in (before, after)):
        return False
    return (name(node) in CASTS and before.device == after.device) or folds_heads(node)  # type: ignore[union-attr]


def folds_heads(node: Node) -> bool:
    if name(node) not in ("view", "reshape", "unsafe_view", "flatten", "unflatten") or not node.args:
        return False
    before, after = value((node.args[0], node))
    return same(before.shape[-2:], after.shape[-2:]) and before.dtype == after.dtype


def _walk(
    node: Any, reader: Node, effects: Effects, budget: Iterator[int], depth: int = 0
) -> tuple[Node, list[Step]] | None:
    """Back to the product. A sum has two ways to try, and all of them share one budget."""
    if not isinstance(value(node), Tensor) or depth > MOST_STEPS or next(budget, None) is None:
        return None
    if 1 < len(node.users) < REACH:  # after the statement `x.mul_(2)`, the graph goes on from `x`
        updates = [x for x in node.users if x < reader and x.args[:1] == (node,) and node in effects.of(x).written]
        node = max(updates, default=node)
    if products.read(node):
        return node, []
    for step in _readings(node, effects):
        if found := _walk(step.source, node, effects, budget, depth + 1):
            return found[0], [*found[1], step]
    return None


def _readings(node: Node, effects: Effects) -> Iterator[Step]:
    """Returns the ways in which a node may be one change to the logits."""
    operation, first = name(node), argument(node, 0, "input")
    if keeps_numbers(node):
        yield Step(node, first)
    elif operation == "tanh" and "out" not in node.kwargs:
        yield Step(node, first, is_tanh=True)
    elif operation in ("masked_fill", "where"):
        yield from _fill(node, effects)
    elif len(node.args) + len(node.kwargs) != 2 or (second := argument(node, 1, "other")) is None:
        return
    elif operation in ("div", "truediv", "itruediv"):
        yield from _scaled(node, first, second, -1, effects)
    else:
        for source, other in ((first, second), (second, first)):
            if operation in ("mul", "imul"):
                yield from _scaled(node, source, other, 1, effects)
            if operation in ("add", "iadd") and isinstance(value(other), Tensor) and value(other).is_floating_point():
                yield Step(node, source, mask=other)


def _scaled(node: Node, source: Any, factor: Any, exponent: int, effects: Effects) -> Iterator[Step]:
    if (number := known_number(factor, effects)) and math.isfinite(number):
        yield Step(node, source, number**exponent)
    elif number is None and is_numpy_input(factor):
        yield Step(node, source, power=(factor, exponent))


def _fill(node: Node, effects: Effects) -> Iterator[Step]:
    if name(node) == "masked_fill":
        ways = [(argument(node, 0, "input"), argument(node, 1, "mask"), argument(node, 2, "value"), True)]
    else:
        is_method = node.op == "call_method"
        condition, chosen = argument(node, int(is_method), "condition"), argument(node, int(not is_method), "input")
        other = argument(node, 2, "other")
        ways = [(chosen, condition, other, False), (other, condition, chosen, True)]
    for source, condition, fill, hides in ways:
        if (number := known_number(fill, effects)) is not None and number <= HIDING_BIAS:
            if value(condition).dtype == torch.bool:
                yield Step(node, source, mask=Fill(condition, hides, number == -math.inf))
