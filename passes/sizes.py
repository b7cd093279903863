"""How large an attention is that a graph leaves dense, so that reports can count it among the calls."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from sparse_compile.kernels.runtime.timing import Work
from sparse_compile.kernels.spec.shapes import expression

from .graph import name, value
from .match import fused_modules, handwritten, kernel_ops

USUAL_HEAD_SIZE = 64  # a softmax does not show it
_SIZES = ("heads", "queries", "keys", "head_size")


def work_of(node: Node) -> Work | None:
    """Its sizes may be formulas in the graph's symbols. It is None where the node's arguments do not show them."""
    if value(node) is None or name(node) in fused_modules.NAMES:
        return None
    args, kwargs = value((node.args, node.kwargs))
    if meaning := kernel_ops.meaning_of(node):
        args, kwargs = (), vars(meaning.as_sdpa(meaning.read(node.target, args, kwargs)))
    named = [kwargs[key] for key in ("query", "key") if key in kwargs]
    tensors: Any = (value(node), None) if name(node) in handwritten.NAMES else (*args[: 2 - len(named)], *named, None)
    q, k = tensors[:2]
    if not all(isinstance(x, Tensor) and x.dim() > 1 and not x.is_nested for x in (q, q if k is None else k)):
        return None
    keys, head_size = (q.shape[-1], USUAL_HEAD_SIZE) if k is None else k.shape[-2:]
    heads, queries = sympy.prod(map(expression, q.shape[:-2])), expression(q.shape[-2])
    return Work(
        q.device, q.dtype, heads, queries, expression(keys), expression(head_size), kwargs.get("is_causal") is True
    )


def sizer(module: GraphModule) -> Callable[[Work | None, Sequence[Any]], Work | None]:
    """Returns a function that puts the sizes of one run's inputs into such formulas."""
    sources: dict[sympy.Symbol, tuple[int, int | None]] = {}  # the input that has each, and its dimension
    for place, x in enumerate(value(module.graph.find_nodes(op="placeholder"))):
        for dim, size in enumerate(x.shape) if isinstance(x, Tensor) else [(None, x)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                sources[size.node.expr] = place, dim

    def sized(work: Work | None, inputs: Sequence[Any]) -> Work | None:
        known = {symbol: inputs[i] if dim is None else inputs[i].shape[dim] for symbol, (i, dim) in sources.items()}
        sizes: Any = {name: sympy.sympify(getattr(work, name)).subs(known) for name in _SIZES if work}
        if work and all(x.is_number for x in sizes.values()):
            return work._replace(**{name: int(x) for name, x in sizes.items()})  # type: ignore[arg-type]
        return None

    return sized
