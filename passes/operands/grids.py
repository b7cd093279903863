"""Reads the token grid off the patch convolution that the values come from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from sparse_compile.kernels.spec.shapes import same

from .. import graph
from ..graph import argument, name, value


class GridSource(NamedTuple):
    patches: Any  # the convolution's output
    earlier: Sequence[Any]  # what is concatenated in front of the patches
    dim: int  # of that concatenation


def find_grid(values: Node) -> GridSource | None:
    tokens, history = value(values).shape[-2], list(graph.ancestors(values))
    for patches in (node for node in history if name(node) in ("conv2d", "conv3d", "convolution")):
        shape = value(patches).shape
        if len(shape) < 4:
            continue
        count = math.prod(shape[2:])
        if same(count, tokens):
            return GridSource(patches, [], 0)
        for joined in (node for node in history if name(node) in ("cat", "concat")):
            parts, dim = argument(joined, 0, "tensors"), argument(joined, 1, "dim", 0)
            if not isinstance(parts, (list, tuple)) or not same(value(joined).shape[dim], tokens):
                continue
            for position, part in enumerate(parts):
                if same(value(part).shape[dim], count) and patches in graph.ancestors(part):
                    return GridSource(patches, list(parts[:position]), dim)
    return None


def read_grid(patches: Tensor, earlier: Sequence[Tensor], dim: int) -> list[Any]:
    """On tensors: the first token, frames, height and width."""
    return [sum(x.shape[dim] for x in earlier), *[1, *patches.shape[2:]][-3:]]
