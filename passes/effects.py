"""Which nodes share memory, and which write to it.

A graph of Python calls does not say. So a node is run again on fake tensors of its own: the schemas of the ops that it
reaches say what it writes, and the storages of its results say what it returns a view of.
"""

import bisect
import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from sparse_compile.kernels import private

from .graph import name, raw_name, value

_GRAD_SWITCHES = ("set_grad_enabled", "enter_inference_mode", "exit_inference_mode")


class Effect(NamedTuple):
    """What a node does to its input nodes."""

    shared: frozenset[Node] = frozenset()  # its result may be in their memory
    written: frozenset[Node] = frozenset()


class Effects:
    """Of one graph. A node is run when it first matters, and only once, so the work is linear in the graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._effects: dict[Node, Effect] = {}
        self._writers: dict[Node, list[Node]] = {}  # in order; nodes that share memory share one list

    def of(self, node: Node) -> Effect:
        if node not in self._effects:
            self._effects[node] = _observe(node, self._fake_mode)
        return self._effects[node]

    def writers(self, node: Node) -> list[Node]:
        """Returns every node that may write to this one's memory, in order."""
        if node not in self._writers:
            self._explore(node)
        return self._writers[node]

    def is_changed(self, tensors: Iterable[Any], start: Node, end: Node) -> bool:
        """Says whether reading any of the tensors at `end` may give something other than at `start`."""
        nodes = [x for x in tensors if isinstance(x, Node)]
        return self.is_reshaped(nodes, start) or any(_has_between(self.writers(x), start, end) for x in nodes)

    def is_reshaped(self, nodes: Iterable[Node], start: Node) -> bool:
        """Dynamo keeps one fake for a tensor, so after a later `transpose_` it has a shape that `start` never saw."""
        return any((last := self._last_reshaped.get(id(value(x)))) is not None and last > start for x in nodes)

    def switches_gradients(self, start: Node, end: Node) -> bool:
        """Says whether a `no_grad` block, or the like, begins or ends between the two."""
        return _has_between(self._grad_switches, start, end)

    @functools.cached_property
    def _grad_switches(self) -> list[Node]:
        return [node for node in self._graph.nodes if name(node) in _GRAD_SWITCHES]

    @functools.cached_property
    def _last_reshaped(self) -> dict[int, Node]:
        """By fake tensor."""
        return {id(value(x.args[0])): x for x in self._graph.nodes if x.args and _reshapes_in_place(raw_name(x))}

    @functools.cached_property
    def _inputs(self) -> dict[Any, list[Node]]:
        """By storage."""
        found = defaultdict(list)
        for node in self._graph.nodes:
            for storage in _storages(value(node)) if node.op in ("placeholder", "get_attr") else ():
                found[storage].append(node)
        return found

    @functools.cached_property
    def _fake_mode(self) -> Any:
        return private.new_fake_mode()

    def _explore(self, start: Node) -> None:
        members, seen, known = [start], {start}, {}
        writers: set[Node] = set()
        for member in members:
            near = [*self.of(member).shared, *(user for user in member.users if member in self.of(user).shared)]
            if member.op in ("placeholder", "get_attr"):
                near += [other for storage in _storages(value(member)) for other in self._inputs.pop(storage, ())]
            writers.update(user for user in member.users if member in self.of(user).written)
            for other in near:
                if other in self._writers:  # a node that the pass added has joined memory that was explored before
                    known[id(self._writers[other])] = self._writers[other]
                elif other not in seen:
                    seen.add(other)
                    members.append(other)
        is_same = len(known) == 1 and not writers
        self._writers |= dict.fromkeys(
            members, known.popitem()[1] if is_same else sorted(writers.union(*known.values()))
        )


def _has_between(nodes: list[Node], start: Node, end: Node) -> bool:
    first = bisect.bisect_right(nodes, start)
    return first < len(nodes) and nodes[first] < end


@functools.cache
def _reshapes_in_place(operation: str) -> bool:
    if not operation.endswith("_") or not private.is_op(op := getattr(torch.ops.aten, operation, None)):
        return False
    return any(torch.Tag.inplace_view in getattr(op, overload).tags for overload in op.overloads())  # type: ignore


def _tensors(x: Any) -> list[Tensor]:
    return [leaf for leaf in private.tree_leaves(x) if isinstance(leaf, Tensor)]


def _storages(x: Any) -> list[Any]:
    return [private.storage_of(t) for t in _tensors(x) if t.layout == torch.strided and not private.is_transformed(t)]


def _observe(node: Node, fake_mode: Any) -> Effect:
    inputs = frozenset(x for x in node.all_input_nodes if _tensors(value(x)))
    if not inputs or node.op == "output":
        return Effect()
    unknown = Effect(inputs, inputs)
    if node.op == "call_module" or any(value(x) is None and x.op == "get_attr" for x in node.all_input_nodes):
        return unknown  # it runs a module or a subgraph
    try:
        with private.without_modes(), fake_mode, torch.no_grad():
            return _run(node)
    except Exception:
        return unknown


def _run(node: Node) -> Effect:
    fresh = {x: map_aggregate(value(x), _stand_in) for x in node.all_input_nodes}
    owners = {storage: x for x, given in fresh.items() for storage in _storages(given)}
    args, kwargs = map_arg((node.args, node.kwargs), fresh.__getitem__)
    result = next(iter(_tensors(value(node))), None)
    # Products take mixed types only under autocast, which shows in nothing but the result's type.
    casts = result is not None and result.dtype in (torch.bfloat16, torch.float16)
    casts = casts and len({x.dtype for x in _tensors(list(fresh.values())) if x.is_floating_point()}) > 1
    region = torch.autocast(result.device.type, result.dtype) if casts else contextlib.nullcontext()  # type: ignore
    with region, _Writes() as writes:
        if node.op == "call_method":
            out = getattr(args[0], str(node.target))(*args[1:], **kwargs)
        else:
            out = node.target(*args, **kwargs)  # type: ignore[operator]
    return Effect(*(frozenset(owners[x] for x in found if x in owners) for found in (_storages(out), writes.storages)))


def _stand_in(x: Any) -> Any:
    """Makes a stand-in with today's sizes, so that running a node again can add no guard."""
    if not isinstance(x, Tensor):
        return private.example_of(x)
    if not x.dim() and (known := getattr(x, "constant", None)) is not None:  # it may be read as a number
        with private.unset_fake_temporarily():
            number = known.item()
        return torch.tensor(number, dtype=x.dtype, device=x.device)
    size, stride = ([private.example_of(n) for n in numbers] for numbers in (x.shape, x.stride()))
    return torch.empty_strided(size, stride, dtype=x.dtype, device=x.device)


class _Writes(private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.storages += _storages(private.written_by(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))
