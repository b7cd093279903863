"""Takes a boolean mask that the graph computes apart into per-key and per-query factors, so it is never stored."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from sparse_compile.kernels.spec.shapes import same, with_rank

from ..effects import Effects
from ..graph import REACH, argument, name, value

LEAST, GREATEST = -(2**63), 2**63 - 1  # they stand for no bound
_SWAPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_CASTS = ("to", "to_copy", "bool", "contiguous", "clone", "alias", "expand", "broadcast_to")


@dataclasses.dataclass
class Factors:
    """The mask is the conjunction of all of these."""

    keys: list[tuple[Node, bool]] = dataclasses.field(default_factory=list)  # each with whether it is negated
    rows: list[tuple[Node, bool]] = dataclasses.field(default_factory=list)
    # (labels, relation, row numbers, offset): label <relation> number + offset. None stands for the positions.
    rules: list[tuple[Node | None, str, Node | None, Any]] = dataclasses.field(default_factory=list)
    visited: list[Node] = dataclasses.field(default_factory=list)  # the nodes that the factors replace


def factor(mask: Node, reader: Node, effects: Effects) -> Factors | None:
    """Returns None if some part needs the whole matrix, or changes before `reader` would have read it."""
    factors = Factors()
    if value(mask).dtype != torch.bool or not _collect(mask, False, factors) or not factors.visited:
        return None
    leaves = [term[0] for term in factors.keys + factors.rows] + [x for rule in factors.rules for x in rule[::2]]
    if any(isinstance(x, Tensor) and x.device != value(mask).device for x in value(leaves)):
        return None
    if any(effects.of(x).written or effects.is_changed([x], x, reader) for x in factors.visited):
        return None
    parts = set(factors.visited)
    reads = [(x, part) for part in parts for x in part.all_input_nodes if x not in parts]
    return None if any(effects.is_changed([x], part, reader) for x, part in reads) else factors


def assemble(keys: Any, rows: Any, rules: Any, q: Tensor, k: Tensor) -> tuple[Any, Any, Any]:
    """On tensors: the key mask, the row mask, and the labels and bounds of a `Mask`. Each may be None."""

    def conjunction(terms: Any) -> Tensor | None:
        parts = [~x if negated else x for x, negated in terms]
        return functools.reduce(torch.logical_and, parts) if parts else None

    labels, bounds = [], []
    for label, relation, number, offset in rules:
        label = torch.arange(k.shape[-2], device=k.device) if label is None else label
        number = torch.arange(q.shape[-2], device=q.device)[:, None] if number is None else number
        edge = _saturated_sum(with_rank(number.long(), 4), offset, {"lt": -1, "gt": 1}.get(relation, 0))
        labels.append(with_rank(label.long(), 4))
        bounds.append(torch.full_like(edge, LEAST) if relation in ("lt", "le") else edge)
        bounds.append(torch.full_like(edge, GREATEST) if relation in ("gt", "ge") else edge)
    packed = None
    if rules:
        packed = torch.cat(torch.broadcast_tensors(*labels), 2), torch.cat(torch.broadcast_tensors(*bounds), 3)
    return conjunction(keys), conjunction(rows), packed


def _saturated_sum(x: Tensor, offset: Any, step: int) -> Tensor:
    """A window of `sys.maxsize` must not wrap around. No position or length comes near the limit used here."""
    offset = torch.sym_max(torch.sym_min(offset, GREATEST // 2), LEAST // 2) + step
    if same(offset, 0):
        return x
    return x.clamp(LEAST - torch.sym_min(offset, 0), GREATEST - torch.sym_max(offset, 0)) + offset


def _is_flat(node: Any, dim: int) -> bool:
    x = value(node)
    return isinstance(x, Tensor) and (x.dim() < -dim or same(x.shape[dim], 1))


def _collect(node: Any, negated: bool, factors: Factors) -> bool:
    x, operation = value(node), name(node)
    if not isinstance(x, Tensor) or x.dtype != torch.bool:
        return False
    if _is_flat(node, -2) or _is_flat(node, -1):
        (factors.keys if _is_flat(node, -2) else factors.rows).append((node, negated))
        return True
    factors.visited.append(node)
    if len(factors.visited) > REACH or not node.args:
        return False
    first = value(node.args[0])
    if operation in _CASTS and isinstance(first, Tensor) and first.device == x.device:
        return _collect(node.args[0], negated, factors)
    if _only_adds_leading_dimensions(node):
        return _collect(node.args[0], negated, factors)
    if operation in ("invert", "logical_not", "bitwise_not"):
        return _collect(node.args[0], not negated, factors)
    if operation.removeprefix("logical_").removeprefix("bitwise_") == ("or" if negated else "and"):
        return len(node.args) == 2 and all(_collect(side, negated, factors) for side in node.args)
    if operation in ("tril", "triu") and name(node.args[0]) in ("ones", "new_ones"):
        factors.visited.append(node.args[0])  # type: ignore[arg-type]
        relation = "le" if operation == "tril" else "ge"
        factors.rules.append(
            (None, _NEGATED[relation] if negated else relation, None, argument(node, 1, "diagonal", 0))
        )
        return True
    if operation in _SWAPPED and len(node.args) == 2:
        return _compare(node.args[0], _NEGATED[operation] if negated else operation, node.args[1], factors)
    return False


def _only_adds_leading_dimensions(node: Node) -> bool:
    if name(node) not in ("unsqueeze", "getitem", "view", "reshape"):
        return False
    before, after = value(node.args[0]), value(node)
    if not isinstance(before, Tensor) or before.dim() > after.dim():
        return False
    if name(node) == "getitem" and any(isinstance(value(x), Tensor) for x in node.all_input_nodes[1:]):
        return False
    index = node.args[1] if name(node) == "getitem" else ()
    plain = all(i is None or i is ... or isinstance(i, slice) for i in (index if isinstance(index, tuple) else [index]))
    return plain and same(after.shape, (*[1] * (after.dim() - before.dim()), *before.shape))


def _compare(left: Any, relation: str, right: Any, factors: Factors, offset: Any = 0) -> bool:
    """Add the rule `left <relation> right + offset`."""
    if relation == "ne":
        return False
    if isinstance(value(right), (int, torch.SymInt)):
        return _compare_difference(left, relation, right, factors)
    tensors = value([left, right])
    if not all(isinstance(x, Tensor) and not x.is_floating_point() and not x.is_complex() for x in tensors):
        return False
    if _is_flat(left, -2) and _is_flat(right, -1):
        factors.rules.append((left, relation, right, offset))
    elif _is_flat(right, -2) and _is_flat(left, -1) and isinstance(offset, int):
        factors.rules.append((right, _SWAPPED[relation], left, -offset))
    else:
        return False
    return True


def _compare_difference(node: Any, relation: str, limit: Any, factors: Factors) -> bool:
    """Adds the rule `a - b <relation> limit`, or `abs(a - b)` under a limit: a sliding window."""
    if name(node) == "abs" and relation in ("lt", "le") and name(node.args[0]) == "sub" and isinstance(limit, int):
        factors.visited.append(node)
        sides = ((relation, limit), (_SWAPPED[relation], -limit))
        return all(_compare_difference(node.args[0], *side, factors) for side in sides)
    if name(node) != "sub" or len(node.args) != 2 or node.kwargs:
        return False
    if value(node).dtype not in (torch.int32, torch.int64) or not isinstance(value(node.args[1]), Tensor):
        return False
    if value(node).dtype == torch.int32 and not guard_or_false(abs(value(limit)) < 2**31):  # eager wraps that limit
        return False
    factors.visited.append(node)
    return _compare(node.args[0], relation, node.args[1], factors, limit)
