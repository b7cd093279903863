"""Recognises attention written as a product, a softmax and a product."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.spec.masks import HIDING_BIAS
from sparse_compile.kernels.spec.shapes import same

from .. import graph
from ..graph import argument, constant, name, value

_CASTS = ("to", "to_copy", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone")
_PRODUCTS = ("matmul", "bmm", "mm", "einsum", "baddbmm")
_UNPROVABLE = "its logits are changed by more than a scale and one mask"


class Match(NamedTuple):
    call: Attention  # its key may still be transposed, and its mask may still be a `Fill`
    key_is_transposed: bool
    result: Node  # the second product
    inner: list[Node]  # from the first product to the weights
    folded: tuple[str, ...] = ()  # the operands that are (batch x heads, tokens, dim) while the mask has heads apart
    heads: int = 1


class Fill(NamedTuple):
    condition: Any
    hides_where_true: bool
    is_infinite: bool


def match(softmax: Node) -> Match | str | None:
    """The attention around a softmax, or the reason that it cannot be replaced, or None if this is no attention."""
    logits = argument(softmax, 0, "input")
    if not isinstance(weights := value(softmax), Tensor) or weights.dim() < 2:
        return None
    result, after = _weighted_sum(softmax)
    if result is None or argument(softmax, 1, "dim") not in (-1, weights.dim() - 1):
        return None
    if (found := _scores(logits)) is None:
        alike = graph.ancestors(softmax, through=lambda node: _has_matrices_like(node, weights))
        return _UNPROVABLE if any(name(x) in _PRODUCTS and _has_matrices_like(x, weights) for x in alike) else None
    product, before, scale, mask = found
    if scale is None:
        return _UNPROVABLE
    inner = [product, *reversed(before), softmax, *after]
    if any(len(graph.readers(node)) != 1 for node in inner):
        return "its weights or logits are returned or used elsewhere"
    query, key, transposed, alpha = _operands(product)  # type: ignore[misc]
    values, mask_node = _factors(result)[1], mask.condition if isinstance(mask, Fill) else mask
    if graph.is_written([query, key, values, mask_node], product, result, ignoring=inner):
        return "its inputs are overwritten between the two products"
    dropout = max((_dropout(node) for node in after), default=0.0)
    matched = Match(Attention(query, key, values, mask, dropout, False, scale * alpha), transposed, result, inner)
    if all(same(value(node).shape, weights.shape) for node in inner):
        return matched
    return _with_heads_unfolded(matched, value(mask_node)) or "its mask or a view changes the shape of its logits"


def _with_heads_unfolded(found: Match, mask: Tensor | None) -> Match | None:
    """For `bmm` on (batch x heads, tokens, dim), with the logits viewed as (batch, heads, ...) for their mask."""
    shapes = [value(node).shape for node in found.inner]
    wide = max(shapes, key=len)
    if len(wide) != 4 or (mask is not None and mask.dim() == 3 and not same(mask.shape[0], 1)):
        return None
    flat = (wide[0] * wide[1], *wide[2:])
    folded = ("query", "key") * (len(shapes[0]) == 3) + ("value",) * (len(shapes[-1]) == 3)
    for node, before, shape in zip(found.inner, shapes[:1] + shapes, shapes):
        if not (same(shape, wide) or same(shape, flat)) or not (same(shape, before) or _folds_heads(node)):
            return None
    if not all(same(value(getattr(found.call, operand)).shape[:-2], flat[:1]) for operand in folded):
        return None
    return found._replace(folded=folded, heads=constant(wide[1]))


def _has_matrices_like(node: Any, model: Tensor) -> bool:
    return isinstance(x := value(node), Tensor) and same(x.shape[-2:], model.shape[-2:])


def _folds_heads(node: Node) -> bool:
    """Whether a view changes the leading dimensions alone."""
    if name(node) not in ("view", "reshape", "unsafe_view", "flatten", "unflatten") or not node.args:
        return False
    return _has_matrices_like(node.args[0], value(node)) and value(node.args[0]).dtype == value(node).dtype


def as_mask(condition: Tensor, hides_where_true: bool, is_infinite: bool) -> Tensor:
    """On tensors. A finite fill gives a fully hidden row even weights, as the most negative bias does."""
    visible = ~condition if hides_where_true else condition
    if is_infinite:
        return visible
    return torch.full_like(visible, torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16).masked_fill(visible, 0)


def _factors(node: Node) -> Any:
    """The two tensors of a product."""
    if name(node) == "einsum":
        return node.args[1] if len(node.args) == 2 else node.args[1:]
    return node.args[1:3] if name(node) == "baddbmm" else node.args[:2]


def _einsum_is_transposed(node: Node) -> bool | None:
    """True for `...id,...dj->...ij`, False for `...id,...jd->...ij`, and None for any other equation."""
    inputs, _, result = str(node.args[0]).replace(" ", "").replace("...", "*").partition("->")
    if inputs.count(",") != 1 or len(result) < 2 or len(set(result)) != len(result):
        return None
    left, right = inputs.split(",")
    batch, row, column, inner = result[:-2], result[-2], result[-1], left[-1]
    if left != batch + row + inner or inner in result or "*" in (row, column, inner):
        return None
    return {batch + inner + column: True, batch + column + inner: False}.get(right)


def _operands(node: Any) -> tuple[Node, Node, bool, float] | None:
    """For a matrix product: both sides, whether the right is (inner, columns), and a factor."""
    operation = name(node)
    if operation not in _PRODUCTS or len(sides := _factors(node)) != 2:
        return None
    if not all(isinstance(x, Tensor) and x.dim() >= 2 for x in value(list(sides))):
        return None
    if operation == "baddbmm" and constant(node.kwargs.get("beta", 1)) != 0:
        return None
    transposed = _einsum_is_transposed(node) if operation == "einsum" else True
    return None if transposed is None else (sides[0], sides[1], transposed, constant(node.kwargs.get("alpha", 1)))


def _number(x: Any) -> float | None:
    if name(x) in ("tensor", "scalar_tensor") or (name(x) == "full" and not x.args[0]):
        x = x.args[name(x) == "full"]
    return constant(x) if isinstance(value(x), (int, float, torch.SymFloat)) else None


def _scores(node: Any) -> tuple[Node, list[Node], float | None, Any] | None:
    """Walk back to the first product. Returns it, the nodes passed, the scale (None if unprovable) and the mask."""
    passed: list[Node] = []
    scale: float | None = 1.0
    mask = None
    while not _operands(node):
        if not isinstance(node, Node) or not node.args or len(passed) > 8:
            return None
        passed.append(node)
        step = _step(node)
        if step is None:
            return None
        node, factor, found = step
        # A scale applied after a mask scales the mask too, which only -inf survives.
        scaled_mask = found is not None and scale != 1 and not (isinstance(found, Fill) and found.is_infinite)
        if factor is None or scale is None or scaled_mask or (found is not None and (mask is not None or scale <= 0)):
            scale = None
        else:
            scale, mask = scale * factor, mask if found is None else found
    return node, passed, scale, mask


def _step(node: Node) -> tuple[Any, float | None, Any] | None:
    """One change to the logits: its input, its factor (None if it is not a scale or a mask), and its mask."""
    operation, (first, *rest) = name(node), node.args
    if operation in _CASTS or _folds_heads(node):
        return first, 1.0 if value(node).is_floating_point() else None, None
    if operation in ("mul", "imul", "div", "truediv", "itruediv") and len(rest) == 1 and not node.kwargs:
        if "mul" in operation and not isinstance(value(first), Tensor):
            first, rest = rest[0], [first]
        number = _number(rest[0])
        return first, None if not number else number if "mul" in operation else 1 / number, None
    if operation in ("add", "iadd") and len(rest) == 1 and not node.kwargs:
        logits, bias = (first, rest[0]) if _scores(first) else (rest[0], first)
        is_mask = isinstance(value(bias), Tensor) and value(bias).is_floating_point()
        return logits, 1.0 if is_mask else None, bias if is_mask else None
    if operation in ("masked_fill", "where") and len(rest) == 2:
        if operation == "masked_fill" or node.op == "call_method":
            logits, condition, fill, hides = first, rest[0], rest[1], operation == "masked_fill"
        else:
            hides = _number(rest[0]) is not None
            logits, condition, fill = rest[hides], first, rest[not hides]
        number = _number(fill)
        if number is None or number > HIDING_BIAS:
            return logits, None, None
        return logits, 1.0, Fill(condition, hides, number == -math.inf)
    return (first, None, None) if operation in ("tanh", "sub", "clamp") else None


def _dropout(node: Node) -> float:
    if name(node) != "dropout":
        return 0.0
    active = argument(node, 2, "training", node.kwargs.get("train", True))
    return constant(argument(node, 1, "p", 0.5)) if active else 0.0


def _weighted_sum(node: Node) -> tuple[Node | None, list[Node]]:
    """Walk on from the softmax to the product with the values. Returns it and the nodes passed."""
    for user in graph.readers(node):
        if (found := _operands(user)) and found[0] is node and found[1] is not node and found[2:] == (True, 1):
            return user, []
        passes_on = name(user) in (*_CASTS, "dropout") or _folds_heads(user)
        if passes_on and user.args and user.args[0] is node and value(user).is_floating_point():
            result, passed = _weighted_sum(user)
            if result is not None:
                return result, [user, *passed]
    return None, []
