"""The pass: finds every attention in a graph and its subgraphs, and rewrites those that can go sparse."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from sparse_compile.kernels import private
from sparse_compile.kernels.sdpa import libraries, lse
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.sdpa.eager import decided_attention, settings_of, trained_attention
from sparse_compile.kernels.spec.reasons import Excluded, NotIncluded, Reason, Transformed
from sparse_compile.kernels.spec.settings import Settings

from . import barriers, graph, sizes
from .effects import Effects
from .graph import name, value
from .match import flex, fused_modules, handwritten, kernel_ops
from .operands.grids import Grids
from .place import Place, moved
from .reasons import DataDependent, Decomposed, NoShapes, PassFault, SharedGraph
from .replace import replace_attention
from .scope import Scope
from .site import Site, matches

_ARGUMENTS = [field.name for field in dataclasses.fields(Attention)]
_SDPA = "scaled_dot_product_attention"
_OUR_OPS = ("sparse_attn::attention", "sparse_attn::block_sparse_attention")
_OUR_FUNCTIONS = (
    "decided_attention",
    "trained_attention",
    "attention_with_lse",
    "enabled_attention",
    "sharded_attention",
    "h3",
    "attend",
    "listed",
)


@dataclasses.dataclass(frozen=True)
class Rewriter:
    settings: Settings
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()

    def run(self, module: GraphModule, example_inputs: Sequence[Any] = (), place: Place | None = None) -> list[Site]:
        """Rewrite in place, and return the sites in the order in which they run."""
        inputs = dict(zip(module.graph.find_nodes(op="placeholder"), example_inputs))
        return _Visit(self, place or Place(), module, inputs, barriers.around_graph(module)).run()

    def deselected(self, path: str) -> Reason | None:
        if self.include is not None and not matches(path, self.include):
            return NotIncluded()
        return Excluded() if matches(path, self.exclude) else None


class _Visit:
    """To one graph. `barred` is the reason that all of its attention stays dense, if there is one."""

    def __init__(
        self,
        rewriter: Rewriter,
        place: Place,
        module: GraphModule,
        inputs: Mapping[Node, Any] | None,
        barred: Reason | None,
    ) -> None:
        """A subgraph has no `inputs`."""
        self.rewriter, self.place, self.module, self.barred = rewriter, place, module, barred
        self.scope = Scope(inputs or {}, Effects(module.graph), Grids())
        # A checkpoint runs again in the backward pass, where nothing knows the module.
        self.defers = place.follows and bool(place.prefix) and (inputs is not None or not torch.is_grad_enabled())

    def run(self) -> list[Site]:
        sites, seen = [], set()
        for node in list(self.module.graph.nodes):
            child = getattr(self.module, str(node.target), None) if node.op == "get_attr" else None
            if isinstance(child, GraphModule) and node.target not in seen:
                seen.add(node.target)
                barred = self.barred or barriers.around_subgraph(str(node.target))
                sites += _Visit(self.rewriter, self.place, child, None, barred).run()
            elif not node._erased and node.op.startswith("call") and (site := self._safely(node)):
                sites.append(site)
        if sites:
            self.module.recompile()
        return sites

    def _safely(self, node: Node) -> Site | None:
        """The model is valid, so whatever goes wrong here costs one attention its speed, and no more."""
        try:
            site = self._visit(node)
            return dataclasses.replace(site, work=sizes.work_of(node)) if site and site.reason else site
        except GuardOnDataDependentSymNode:
            return self._dense(node, DataDependent())
        except Exception as error:
            return self._dense(node, PassFault(type(error).__name__, " ".join(str(error).split())[:200]))

    def _visit(self, node: Node) -> Site | None:
        operation = name(node)
        if operation in handwritten.NAMES:
            found = handwritten.match(node, self.scope.effects)
            if isinstance(found, handwritten.Match):
                return self._barred(node) or self._handwritten(found)
            return self._dense(node, found) if found else None
        if operation == _SDPA:
            return self._barred(node) or self._sdpa(node, self.rewriter.settings)
        if operation in fused_modules.NAMES:
            return self._barred(node) or self._fused(node)
        if meaning := kernel_ops.meaning_of(node):
            with graph.tentatively(node):
                arguments = self.rewriter.settings, self.scope, self.place.path(node)
                return self._barred(node) or kernel_ops.replace(node, meaning, *arguments)
        if private.op_name(node.target) in _OUR_OPS or (
            operation in _OUR_FUNCTIONS and graph.home(node) == "sparse_compile"
        ):
            return self._ours(node)
        if operation == "flex_attention":
            with graph.tentatively(node):
                return self._barred(node) or flex.replace(
                    node, self.rewriter.settings, self.scope, self.place.path(node)
                )
        if operation.startswith("scaled_dot_product_") and not operation.endswith("backward"):
            return self._dense(node, Decomposed("it is one backend's own op"))
        reason = libraries.foreign_reason(node.target)
        return self._dense(node, reason) if reason else None

    def _barred(self, node: Node) -> Site | None:
        reason = barriers.around_node(node) or self.barred or self._deselected(self.place.path(node))
        return self._dense(node, reason) if reason else None

    def _deselected(self, path: str) -> Reason | None:
        if self.defers:
            self.place.deferred.add(path)
            return None
        reason = self.rewriter.deselected(path)
        others = (self.rewriter.deselected(moved(path, self.place.prefix, twin)) for twin in self.place.twins)
        return reason if all(bool(other) == bool(reason) for other in others) else SharedGraph()

    def _ours(self, node: Node) -> Site:
        """Its caller asked for it, with options of its own."""
        if node.target is lse.attention_with_lse and value(node) is not None:
            reason = lse.why_dense(*value(node.args), **value(node.kwargs))
            node.kwargs = {**node.kwargs, "module": self.place.path(node)}
            return Site(self.place.path(node), not reason, reason)
        if node.target not in (decided_attention, trained_attention) or not isinstance(value(node), Tensor):
            return Site(self.place.path(node), True)
        if barriers.around_node(node) or isinstance(self.barred, Transformed):
            return self._dense(node, Transformed())
        options = {key: given for key, given in node.kwargs.items() if key not in _ARGUMENTS}
        return self._sdpa(node, settings_of(graph.constant(options), node.target is trained_attention))

    def _sdpa(self, node: Node, settings: Settings) -> Site:
        if not isinstance(value(node), Tensor):  # a graph without shapes, as from symbolic_trace, decides on every call
            node.target, node.kwargs = decided_attention, {**node.kwargs, **settings.options()}
            return Site(self.place.path(node), True)
        call = Attention(*node.args, **{key: given for key, given in node.kwargs.items() if key in _ARGUMENTS})
        with graph.tentatively(node):
            return replace_attention(node, call, settings, self.scope, self.place.path(node))

    def _fused(self, node: Node) -> Site:
        with graph.tentatively(node):
            expanded = fused_modules.expand(node) if value(node) is not None else NoShapes()
            if isinstance(expanded, Reason):
                return self._dense(node, expanded)
            out, added = expanded
            site = self._sdpa(next(new for new in added if name(new) == _SDPA), self.rewriter.settings)
            if site.rewritten:
                fused_modules.substitute(node, out)
            return site

    def _handwritten(self, found: handwritten.Match) -> Site:
        with graph.tentatively(found.result):
            call, path = handwritten.operands(found), self.place.path(found.result)
            site = replace_attention(
                found.result, call, self.rewriter.settings, self.scope, path, found.dtype, found.modifiers
            )
        if site.rewritten:
            graph.erase_unused(found.inner)
        return site

    def _dense(self, node: Node, reason: Reason) -> Site:
        return Site(self.place.path(node), False, reason)
