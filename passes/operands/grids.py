"""Reads the token grid off the patch convolution that the values come from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import SymInt, Tensor
from torch.fx import Node

from sparse_compile.kernels.spec.shapes import same

from ..graph import argument, name, value


class GridSource(NamedTuple):
    patches: Any  # the convolution's output
    earlier: Sequence[Any]  # what is concatenated in front of the patches
    dim: int  # of that concatenation


class _Origin(NamedTuple):
    tokens: Any
    patches: Node
    joined: Node  # the concatenation that gives this many tokens, or else the convolution
    position: int = 0  # of the patches in it


class Grids:
    """Of one graph. Each node inherits its inputs' grids, so that no attention has to search all that is before it."""

    def __init__(self) -> None:
        self._origins: dict[Node, list[_Origin]] = {}

    def find(self, values: Node) -> GridSource | None:
        pending = [values]
        while pending:
            if unknown := [x for x in pending[-1].all_input_nodes if x not in self._origins]:
                pending += unknown
            elif (node := pending.pop()) not in self._origins:
                self._origins[node] = self._inherit(node)
        found = next((x for x in self._origins[values] if same(x.tokens, value(values).shape[-2])), None)
        if found is None or found.joined is found.patches:
            return found and GridSource(found.patches, [], 0)
        parts, dim = _joined(found.joined)
        return GridSource(found.patches, list(parts[: found.position]), dim)

    def _inherit(self, node: Node) -> list[_Origin]:
        found, result = [], value(node)
        if name(node) in ("conv2d", "conv3d", "convolution") and result.dim() >= 4:
            found.append(_Origin(math.prod(result.shape[2:]), node, node))
        elif name(node) in ("cat", "concat"):
            parts, dim = _joined(node)
            for position, part in enumerate(parts):
                alone = [x for x in self._origins[part] if x.joined is x.patches and value(part).dim() == result.dim()]
                whole = [x for x in alone if same(x.tokens, value(part).shape[dim])]
                found += [_Origin(result.shape[dim], x.patches, node, position) for x in whole[:1]]
        found += [x for parent in node.all_input_nodes for x in self._origins[parent]]
        # For each count of tokens, a convolution goes before a concatenation, and then the latest wins.
        latest = {}
        for origin in sorted(found, key=lambda x: (x.joined is x.patches, x.joined, -x.position)):
            latest[origin.tokens.node.expr if isinstance(origin.tokens, SymInt) else origin.tokens] = origin
        return list(latest.values())


def _joined(node: Node) -> tuple[Sequence[Node], int]:
    parts = argument(node, 0, "tensors")
    return parts if isinstance(parts, (list, tuple)) else (), argument(node, 1, "dim", node.kwargs.get("axis", 0))


def read_grid(patches: Tensor, earlier: Sequence[Tensor], dim: int) -> list[Any]:
    """On tensors: the first token, frames, height and width."""
    return [sum(x.shape[dim] for x in earlier), *[1, *patches.shape[2:]][-3:]]
