"""The pass: finds every attention in a graph and its subgraphs, and rewrites those that can go sparse."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node

from sparse_compile.kernels.settings import Settings, parse
from sparse_compile.passes import fused_modules, graph, handwritten
from sparse_compile.passes.eager import decided_attention
from sparse_compile.passes.graph import name, value
from sparse_compile.passes.replace import replace_attention
from sparse_compile.passes.site import Attention, Site, matches, module_path

_ARGUMENTS = [field.name for field in dataclasses.fields(Attention)]
_OWN_BACKWARD = "it is inside an autograd.Function, whose own backward would not match a sparse forward"


@dataclasses.dataclass(frozen=True)
class Rewriter:
    settings: Settings
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()

    def run(self, module: GraphModule, example_inputs: Sequence[Any] = (), barred: str | None = None) -> list[Site]:
        """Rewrite in place, and return the sites in the order in which they run."""
        inputs = dict(zip(module.graph.find_nodes(op="placeholder"), example_inputs))
        sites, seen, barred = [], set(), barred or _running_inside_own_backward()
        for node in list(module.graph.nodes):
            child = getattr(module, str(node.target), None) if node.op == "get_attr" else None
            if isinstance(child, GraphModule) and node.target not in seen:
                seen.add(node.target)
                sites += self.run(child, (), barred or _own_backward(str(node.target)))
            elif not node._erased and (site := self._visit(node, inputs, barred or self.deselected(module_path(node)))):
                sites.append(site)
        if any(site.rewritten for site in sites):
            module.recompile()
        return sites

    def deselected(self, path: str) -> str | None:
        if self.include is not None and not matches(path, self.include):
            return "no glob of the option 'include' names its module"
        return "the option 'exclude' names its module" if matches(path, self.exclude) else None

    def _visit(self, node: Node, inputs: Mapping[Node, Any], barred: str | None) -> Site | None:
        operation = name(node)
        if operation == "decided_attention":  # sc.attention, which brings its own options
            options = {key: given for key, given in node.kwargs.items() if key not in _ARGUMENTS}
            return replace_attention(node, _bind(node), parse(graph.constant(options)), inputs)
        if operation == "scaled_dot_product_attention":
            return _dense(node, barred) if barred else self._sdpa(node, inputs)
        if operation.startswith("scaled_dot_product_") and not operation.endswith("backward"):
            return _dense(node, "it is one backend's own op: rewrite the graph before it is decomposed")
        if operation == "flex_attention":
            return _dense(node, "it is FlexAttention, which has its own pattern")
        if operation in fused_modules.NAMES:
            return _dense(node, barred) if barred else self._fused(node, inputs)
        if operation in ("softmax", "safe_softmax") and (found := handwritten.match(node)):
            reason = found if isinstance(found, str) else barred
            return _dense(node, reason) if reason else self._handwritten(found, inputs)  # type: ignore[arg-type]
        return None

    def _sdpa(self, node: Node, inputs: Mapping[Node, Any]) -> Site:
        if isinstance(value(node), Tensor):
            return replace_attention(node, _bind(node), self.settings, inputs)
        # A graph without shapes, as from symbolic_trace, decides on every call.
        options = {key: given for key, given in vars(self.settings).items() if given not in (None, ())}
        node.target, node.kwargs = decided_attention, {**node.kwargs, **options}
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
        if found.key_is_transposed:
            call.key, added = graph.inline(lambda key: key.transpose(-1, -2), [call.key], found.result)
        if isinstance(call.attn_mask, handwritten.Fill):
            call.attn_mask, more = graph.inline(handwritten.as_mask, tuple(call.attn_mask), found.result)
            added += more
        site = replace_attention(found.result, call, self.settings, inputs)
        graph.erase_unused(added + (found.inner if site.rewritten else []))
        return site


def _bind(node: Node) -> Attention:
    keywords = {key: given for key, given in node.kwargs.items() if key in _ARGUMENTS}
    return Attention(*node.args, **keywords)


def _dense(node: Node, reason: str) -> Site:
    return Site(module_path(node), False, reason)


def _own_backward(subgraph: str) -> str | None:
    return _OWN_BACKWARD if subgraph.startswith(("fwd_body", "bwd_body")) else None


def _running_inside_own_backward() -> str | None:
    """Dynamo calls a Function that it cannot trace, and compiles its forward apart: only the stack shows that."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        # The forward is a caller, or it is the frame whose variables Dynamo's `_compile` was given.
        function = frame.f_code.co_name
        variables: Any = (
            frame.f_locals
            if function == "forward"
            else frame.f_locals.get("locals")
            if function == "_compile"
            else None
        )
        for x in variables.values() if hasattr(variables, "values") else ():
            is_context = issubclass(type(x), BackwardCFunction)
            if is_context and any(x.needs_input_grad) and "Checkpoint" not in type(x).__name__:  # that reruns forward
                return _OWN_BACKWARD
    return None
