"""Places in which every attention stays dense, because something other than our ops differentiates or batches it."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node

from sparse_compile.kernels import private
from sparse_compile.kernels.sdpa.decide import TRANSFORMED

from .graph import name, value

OWN_BACKWARD = "it is inside an autograd.Function, whose own backward would not match a sparse forward"


def around_graph(module: GraphModule) -> str | None:
    if private.is_transforming() or any(name(node) == "enter_dual_level" for node in module.graph.nodes):
        return TRANSFORMED
    # Dynamo calls a Function that it cannot trace, and compiles its forward apart: only the stack shows that.
    contexts = [x for x in _variables_of_forwards() if issubclass(type(x), BackwardCFunction)]
    # A checkpoint's backward runs our forward again, so it matches.
    trains = any(any(x.needs_input_grad) and "Checkpoint" not in type(x).__name__ for x in contexts)
    return OWN_BACKWARD if trains else None


def around_subgraph(attribute: str) -> str | None:
    return OWN_BACKWARD if attribute.startswith(("fwd_body", "bwd_body")) else None


def around_node(node: Node) -> str | None:
    tensors = [x for x in value([node, *node.all_input_nodes]) if isinstance(x, Tensor)]
    return TRANSFORMED if any(map(private.is_transformed, tensors)) else None


def _variables_of_forwards() -> Iterator[Any]:
    """Of every running `forward`, and of the frame that Dynamo is compiling, which has not started yet."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "forward":
            yield from frame.f_locals.values()
        elif frame.f_code.co_name == "_compile" and hasattr(variables := frame.f_locals.get("locals"), "values"):
            yield from variables.values()  # type: ignore[union-attr]
