"""Places in which every attention stays dense, because something other than our ops differentiates or batches it."""

from torch import Tensor
from torch.fx import GraphModule, Node

from sparse_compile.kernels import private
from sparse_compile.kernels.spec.reasons import OwnBackward, Reason, Transformed

from .graph import name, value


def around_graph(module: GraphModule) -> Reason | None:
    if private.is_transforming() or any(name(node) == "enter_dual_level" for node in module.graph.nodes):
        return Transformed()
    contexts = private.running_functions()  # Dynamo calls a Function that it cannot trace, and compiles its forward
    # A checkpoint's backward runs our forward again, so it matches.
    trains = any(any(x.needs_input_grad) and not private.is_checkpoint(x) for x in contexts)
    return OwnBackward() if trains else None


def around_subgraph(attribute: str) -> Reason | None:
    return OwnBackward() if attribute.startswith(("fwd_body", "bwd_body")) else None


def around_node(node: Node) -> Reason | None:
    tensors = [x for x in value([node, *node.all_input_nodes]) if isinstance(x, Tensor)]
    return Transformed() if any(map(private.is_transformed, tensors)) else None
