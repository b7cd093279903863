"""Reads and edits FX graphs, whether Dynamo wrote them (Python calls) or export did (ATen ops)."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from sparse_compile.kernels.spec.shapes import concrete, outermost_first, same

VIEWS = frozenset(
    "view view_as reshape reshape_as unsafe_view flatten unflatten expand expand_as broadcast_to squeeze unsqueeze "
    "transpose permute movedim t getattr getitem slice select narrow split chunk unbind alias detach contiguous to "
    "type_as bool float half bfloat16".split()
)  # each may return its input's memory
_IN_PLACE_OPERATORS = frozenset("setitem iadd isub imul itruediv ifloordiv iand ior ixor".split())
_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")


def _raw_name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")


def name(node: Any) -> str:
    """The operation's name without its spelling: `a & b`, `a.__and__(b)` and `aten.__and__` are all "and"."""
    return _raw_name(node).strip("_") if isinstance(node, Node) else ""


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(keyword, default)


def value(x: Any) -> Any:
    """The fake values of a node, or of the nodes in a container."""
    return map_arg(x, lambda node: node.meta.get("example_value", node.meta.get("val")))


def constant(x: Any) -> Any:
    """Like `value`, with symbolic numbers fixed at today's values, which guards on them."""
    return concrete(value(x))


def is_in_place(node: Node) -> bool:
    raw = _raw_name(node)
    marked = raw.endswith("_") and not raw.endswith("__") and raw not in ("and_", "or_", "not_")
    return marked or name(node) in _IN_PLACE_OPERATORS or node.kwargs.get("inplace") is True


def _storage(node: Any) -> Any:
    while isinstance(node, Node) and node.args and (name(node) in VIEWS or is_in_place(node)):
        node = node.args[0]
    return node


def is_written(tensors: Iterable[Any], start: Node, end: Node, ignoring: Iterable[Node] = ()) -> bool:
    """Whether a node after `start` and before `end` may write to any of the tensors."""
    storages, ignored = {_storage(x) for x in tensors if isinstance(x, Node)}, set(ignoring)
    node = start.next
    while node is not end and node.op != "root":
        target = node.args[0] if node.args and is_in_place(node) else node.kwargs.get("out")
        if isinstance(target, Node) and node not in ignored and _storage(target) in storages:
            return True
        node = node.next
    return False


def readers(node: Node) -> list[Node]:
    """The users of a node that look at its numbers, not only at its shape and type."""
    return [user for user in node.users if name(user) not in ("size", "sym_size", "assert_tensor_metadata")]


def ancestors(node: Node, through: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """The node, then what it is computed from, nearest first."""
    queue, seen = [node], {node}
    for found in queue:
        yield found
        if through(found):
            fresh = [parent for parent in found.all_input_nodes if parent not in seen]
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


def laid_out_like(node: Node, model: Node) -> Node:
    """`node` with the strides of `model`, which later views were traced against. It copies only if they differ."""
    x, wanted = value((node, model))
    if all(same(x.shape[dim], 1) or same(x.stride(dim), wanted.stride(dim)) for dim in range(x.dim())):
        return node
    order = outermost_first(wanted.stride())
    back = [order.index(dim) for dim in range(x.dim())]
    return inline(lambda x: x.permute(order).contiguous().permute(back), [node], model)[0]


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
    """For a node that returns a tuple: the nodes that pick its items."""
    return [(user.args[1], user) for user in node.users if user.target is operator.getitem]  # type: ignore[misc]
