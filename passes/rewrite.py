"""The pass: finds every attention in a graph and its subgraphs, and rewrites those that can go sparse."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.sdpa.eager import decided_attention
from sparse_compile.kernels.spec.settings import Settings

from . import barriers, graph
from .graph import name, value
from .match import fused_modules, handwritten
from .replace import replace_attention
from .site import Site, matches, module_path

_ARGUMENTS = [field.name for field in dataclasses.fields(Attention)]
_SOFTMAXES = ("softmax", "safe_softmax")
_KNOWN = ("scaled_dot_product_attention", "decided_attention", *_SOFTMAXES, *fused_modules.NAMES)
_LOWERED = "it is one backend's own op: rewrite the graph before it is decomposed"


@dataclasses.dataclass(frozen=True)
class Rewriter:
    settings: Settings
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()

    def run(self, module: GraphModule, example_inputs: Sequence[Any] = ()) -> list[Site]:
        """Rewrite in place, and return the sites in the order in which they run."""
        inputs = dict(zip(module.graph.find_nodes(op="placeholder"), example_inputs))
        return self._walk(module, inputs, barriers.around_graph(module))

    def deselected(self, path: str) -> str | None:
        if self.include is not None and not matches(path, self.include):
            return "no glob of the option 'include' names its module"
        return "the option 'exclude' names its module" if matches(path, self.exclude) else None

    def _walk(self, module: GraphModule, inputs: Mapping[Node, Any], barred: str | None) -> list[Site]:
        """`barred` is the reason that all of this graph's attention stays dense, if there is one."""
        sites, seen = [], set()
        for node in list(module.graph.nodes):
            child = getattr(module, str(node.target), None) if node.op == "get_attr" else None
            if isinstance(child, GraphModule) and node.target not in seen:
                seen.add(node.target)
                sites += self._walk(child, {}, barred or barriers.around_subgraph(str(node.target)))
            elif not node._erased and (site := self._visit(node, inputs, barred)):
                sites.append(site)
        if any(site.rewritten for site in sites):
            module.recompile()
        return sites

    def _visit(self, node: Node, inputs: Mapping[Node, Any], barred: str | None) -> Site | None:
        operation = name(node)
        if operation == "flex_attention":
            return _dense(node, "it is FlexAttention, which has its own pattern")
        if operation not in _KNOWN:
            is_lowered = operation.startswith("scaled_dot_product_") and not operation.endswith("backward")
            return _dense(node, _LOWERED) if is_lowered else None
        barred = barriers.around_node(node) or barred or self.deselected(module_path(node))
        if operation == "decided_attention":  # sc.attention: its caller asked for it, with options of its own
            if barred == barriers.TRANSFORMED:
                return _dense(node, barred)
            options = {key: given for key, given in node.kwargs.items() if key not in _ARGUMENTS}
            return replace_attention(node, _bind(node), parse(graph.constant(options)), inputs)
        if operation in _SOFTMAXES:
            if not (found := handwritten.match(node)):
                return None
            reason = found if isinstance(found, str) else barred
            return _dense(node, reason) if reason else self._handwritten(found, inputs)  # type: ignore[arg-type]
        if barred:
            return _dense(node, barred)
        return self._fused(node, inputs) if operation in fused_modules.NAMES else self._sdpa(node, inputs)

    def _sdpa(self, node: Node, inputs: Mapping[Node, Any]) -> Site:
        if isinstance(value(node), Tensor):
            return replace_attention(node, _bind(node), self.settings, inputs)
        # A graph without shapes, as from symbolic_trace, decides on every call.
        node.target, node.kwargs = decided_attention, {**node.kwargs, **self.settings.options()}
        return Site(module_path(node), True)

    def _fused(self, node: Node, inputs: Mapping[Node, Any]) -> Site:
        expanded = fused_modules.expand(node) if value(node) is not None else "the graph has no shapes"
        if isinstance(expanded, str):
            return _dense(node, expanded)
        out, added = expanded
        site = self._sdpa(next(new for new in added if name(new) == "scaled_dot_product_attention"), inputs)
        if site.rewritten:
            fused_modules.substitute(node, out)
        else:
            graph.erase_unused(added)
        return site

    def _handwritten(self, found: handwritten.Match, inputs: Mapping[Node, Any]) -> Site:
        call = found.call
        added: list[Node] = []

        def insert(function: Callable[..., Tensor], *arguments: Any) -> Node:
            out, nodes = graph.inline(function, arguments, found.result)
            added.extend(nodes)
            return out

        if found.key_is_transposed:
            call.key = insert(Tensor.transpose, call.key, -1, -2)
        for operand in found.folded:
            setattr(call, operand, insert(torch.unflatten, getattr(call, operand), 0, (-1, found.heads)))
        if isinstance(call.attn_mask, handwritten.Fill):
            call.attn_mask = insert(handwritten.as_mask, *call.attn_mask)
        site = replace_attention(found.result, call, self.settings, inputs)
        graph.erase_unused(added + (found.inner if site.rewritten else []))
        return site


def _bind(node: Node) -> Attention:
    keywords = {key: given for key, given in node.kwargs.items() if key in _ARGUMENTS}
    return Attention(*node.args, **keywords)


def _dense(node: Node, reason: str) -> Site:
    return Site(module_path(node), False, reason)
