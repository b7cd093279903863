"""Reads and edits FX graphs, whether Dynamo wrote them (Python calls) or export did (ATen ops)."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from sparse_compile.kernels import private
from sparse_compile.kernels.spec.shapes import concrete, outermost_first, same

REACH = 64  # nodes. A search from one attention goes no further, which keeps the pass linear in the graph

_KNOWN_HOMES = ("torch", "_operator", "operator", "builtins", "sparse_compile")
_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")


def raw_name(node: Node) -> str:
    """Empty for a user's own function or op, which may be called `softmax` and do anything."""
    if node.op != "call_function":
        return str(node.target) if node.op == "call_method" else ""
    if op := private.op_name(node.target):
        return op.partition("::")[2] if op.startswith(("aten::", "sparse_attn::")) else ""
    return getattr(node.target, "__name__", "") if home(node) in _KNOWN_HOMES else ""


def home(node: Node) -> str:
    """Returns the package that a node's function is from. Tensor's methods name none."""
    return (getattr(node.target, "__module__", None) or "torch").partition(".")[0]


def name(node: Any) -> str:
    """Returns the operation's name without its spelling: `a & b`, `a.__and__(b)` and `aten.__and__` are all "and"."""
    return raw_name(node).strip("_") if isinstance(node, Node) else ""


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(keyword, default)


def value(x: Any) -> Any:
    """Returns the fake values of a node, or of the nodes in a container."""
    return map_arg(x, lambda node: node.meta.get("example_value", node.meta.get("val")))


def constant(x: Any) -> Any:
    """Like `value`, with symbolic numbers fixed at today's values, which guards on them."""
    return concrete(value(x))


def may_train(node: Node) -> bool:
    """Says whether a tensor may need a gradient.

    Only Dynamo guards on that: an exported program runs with gradients or without.
    """
    return value(node).requires_grad or "example_value" not in node.meta


def readers(node: Node) -> list[Node]:
    """Returns the users of a node that look at its numbers, not only at its shape and type."""
    return [user for user in node.users if name(user) not in ("size", "sym_size", "assert_tensor_metadata")]


def ancestors(node: Node, through: Callable[[Node], bool]) -> Iterator[Node]:
    """Returns the node, then what it is computed from, nearest first and within `REACH`."""
    return _around(node, lambda x: x.all_input_nodes if through(x) else ())


def descendants(node: Node, through: Callable[[Node], bool]) -> Iterator[Node]:
    return _around(node, lambda x: x.users if through(x) else ())


def _around(node: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    queue, seen = [node], {node}
    for found in itertools.islice(queue, REACH):
        yield found
        fresh = [other for other in itertools.islice(neighbours(found), REACH) if other not in seen]
        seen.update(fresh)
        queue += fresh


def inline(function: Callable[..., Any], arguments: Any, before: Node) -> tuple[Any, list[Node]]:
    """Trace `function(*arguments)` to ATen ops and insert them. Returns its result and the new nodes."""
    inputs: dict[Node, None] = {}
    map_arg(arguments, inputs.setdefault)
    # A view of its own for each input: the tracer tells inputs apart by identity, and q may be k.
    fakes = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in value(list(inputs))]
    mode = next((x.fake_mode for x in fakes if hasattr(x, "fake_mode")), contextlib.nullcontext())

    def flat(*values: Any) -> Any:
        return function(*map_arg(arguments, dict(zip(inputs, values)).__getitem__))

    with mode:
        traced = make_fx(flat, pre_dispatch=True)(*fakes).graph
    traced.eliminate_dead_code()
    new = dict(zip(traced.find_nodes(op="placeholder"), inputs))
    key = "example_value" if "example_value" in before.meta else "val"
    added = []
    with before.graph.inserting_before(before):
        for node in traced.nodes:
            if node.op == "call_function":
                new[node] = copy = before.graph.node_copy(node, new.__getitem__)
                copy.meta = {item: before.meta[item] for item in _ORIGIN if item in before.meta}
                copy.meta[key] = node.meta.get("val")
                if isinstance(copy.meta[key], Tensor) and not copy.meta[key].is_inference():
                    trains = any(getattr(value(x), "requires_grad", False) for x in copy.all_input_nodes)
                    copy.meta[key].requires_grad_(trains and copy.meta[key].is_floating_point())
                added.append(copy)
    return map_arg(traced.output_node().args[0], new.__getitem__), added


@contextlib.contextmanager
def tentatively(before: Node) -> Iterator[None]:
    """Takes out again what the block inserts in front of the node, unless the block replaces that node."""
    last = before.prev
    try:
        yield
    finally:
        while not before._erased and before.prev is not last:
            before.graph.erase_node(before.prev)


def laid_out_like(node: Node, model: Node, before: Node | None = None) -> Node:
    """Returns `node` with the strides of `model`, which later views were traced against.

    It copies only if they differ.
    """
    x, wanted = value((node, model))
    if all(same(x.shape[dim], 1) or same(x.stride(dim), wanted.stride(dim)) for dim in range(x.dim())):
        return node
    order = outermost_first(wanted.stride())
    back = [order.index(dim) for dim in range(x.dim())]
    return inline(lambda x: x.permute(order).contiguous().permute(back), [node], before or model)[0]


def replace(old: Node, new: Node) -> None:
    """The new node takes the old one's name too, which an exported program's signature may hold."""
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    new.name = old.name


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase those of `nodes` that nothing reads any more. The graph is not functional, so only these are safe."""
    for node in sorted(set(nodes), reverse=True):
        if all(name(user) == "assert_tensor_metadata" for user in node.users) and not node._erased:
            for user in [*node.users, node]:
                node.graph.erase_node(user)


def item_users(node: Node) -> list[tuple[int, Node]]:
    """Lists the nodes that pick the items of a node's tuple."""
    return [(user.args[1], user) for user in node.users if user.target is operator.getitem]  # type: ignore[misc]
