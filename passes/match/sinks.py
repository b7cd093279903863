"""Reads a softmax with attention sinks: a column is joined to the logits before it, and cut from the weights after."""

from typing import Any, NamedTuple

from torch.fx import Node

from sparse_compile.kernels.spec.shapes import same

from ..graph import argument, constant, name, readers, value


class Sinks(NamedTuple):
    column: Node  # (..., queries, 1)
    logits: Node  # of the keys
    nodes: list[Node]  # from the joining to the cut, in order


def read(softmax: Node) -> Sinks | None:
    joined, shifting = _unshifted(argument(softmax, 0, "input"))
    if name(joined) not in ("cat", "concat", "concatenate") or not _is_last(joined, argument(joined, 1, "dim", 0)):
        return None
    parts, users = argument(joined, 0, "tensors"), readers(softmax)
    if len(parts) != 2 or len(users) != 1:
        return None
    for logits, column, kept in ((parts[0], parts[1], (0, -1)), (parts[1], parts[0], (1, None))):
        if value(column).dim() == value(joined).dim() and same(value(column).shape[-1], 1) and _cut(users[0]) == kept:
            return Sinks(column, logits, [joined, *shifting, softmax, users[0]])
    return None


def _unshifted(node: Node) -> tuple[Any, list[Node]]:
    """Looks through `x - x.max(-1, keepdim=True).values`, which changes no softmax. Returns x and those nodes."""
    if name(node) != "sub" or len(node.args) != 2 or node.kwargs:
        return node, []
    x: Any = node.args[0]
    largest: Any = node.args[1]
    if name(largest) in ("getattr", "getitem") and largest.args[1] in ("values", 0):
        picks = [user for user in largest.args[0].users if user is largest or not user.users]
        largest, wanted = largest.args[0], "max"
    else:
        picks, wanted = [], "amax"
    if name(largest) != wanted or argument(largest, 0, "input") is not x or not argument(largest, 2, "keepdim"):
        return node, []
    return (x, [largest, *picks, node]) if _is_last(x, argument(largest, 1, "dim")) else (node, [])


def _is_last(node: Node, dim: Any) -> bool:
    return any(dim in (last, [last], (last,)) for last in (-1, value(node).dim() - 1))


def _cut(node: Node) -> tuple[Any, Any] | None:
    """Returns the start and the stop of a slice of the last dimension alone."""
    if name(node) == "slice" and _is_last(node, argument(node, 1, "dim", 0)):
        part = slice(argument(node, 2, "start"), argument(node, 3, "end"), argument(node, 4, "step"))
    elif name(node) == "getitem" and isinstance(index := node.args[1], tuple) and isinstance(index[-1], slice):
        part = index[-1]
        if list(index[:-1]) not in ([...], [slice(None)] * (value(node).dim() - 1)):
            return None
    else:
        return None
    start, stop, step = (constant(x) for x in (part.start, part.stop, part.step))
    return (start or 0, None if stop == 2**63 - 1 else stop) if step in (None, 1) else None
