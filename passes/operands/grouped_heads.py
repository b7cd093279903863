"""Finds the keys and values from before `repeat_kv` copied them for every query head."""

from typing import Any

from torch.fx import Node

from sparse_compile.kernels.spec.shapes import same

from ..effects import Effects
from ..graph import argument, may_train, name, value


def unrepeated(query: Node, key: Node, val: Node, reader: Node, effects: Effects) -> tuple[Node, Node, list[Node]]:
    """Returns the two sources and the nodes that repeat them, or the inputs themselves.

    A source is (batch, key heads, tokens, dim), or has one more dimension of size 1 after the heads.
    """
    found = _source(key), _source(val)
    if not (found[0] and found[1]) or not same(value(found[0][-1]).shape[1], value(found[1][-1]).shape[1]):
        return key, val, []
    if value(query).dim() < 3 or same(value(query).shape[-3], 1):  # then the result has as many heads as the keys
        return key, val, []
    if not same(value(key).shape[1], value(val).shape[1]):
        return key, val, []
    for chain in found:
        cuts_gradients = may_train(chain[-1]) and effects.switches_gradients(chain[-2], reader)
        if cuts_gradients or effects.is_changed(chain, chain[-2], reader):
            return key, val, []
    return found[0][-1], found[1][-1], found[0][:-1] + found[1][:-1]


def _source(node: Any) -> list[Node]:
    """Returns the chain from `node` back to its source."""
    chain, shape = [node], value(node).shape
    if len(shape) != 4:
        return []

    def skip(*operations: str) -> bool:
        found = name(last := chain[-1]) in operations and bool(last.args)
        found = found and value(last.args[0]).dtype == value(last).dtype
        if found:
            chain.append(chain[-1].args[0])
        return found

    skip("contiguous")
    if name(last := chain[-1]) == "repeat_interleave":
        by_count = isinstance(value(argument(last, 1, "repeats")), int)
        return chain if by_count and argument(last, 2, "dim") in (1, -3) and skip("repeat_interleave") else []
    if not skip("reshape", "view", "flatten", "unsafe_view"):
        return []
    skip("contiguous", "clone")
    expanded = value(chain[-1]).shape
    if len(expanded) != 5 or not same(shape, (expanded[0], expanded[1] * expanded[2], *expanded[3:])):
        return []
    return chain if skip("expand") and same(value(chain[-1]).shape, (*expanded[:2], 1, *expanded[3:])) else []
