"""Replaces FlexAttention, whose `score_mod` and `mask_mod` are subgraphs."""

import operator
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from sparse_compile.kernels.sdpa import decide, flex
from sparse_compile.kernels.spec.settings import Settings

from .. import graph
from ..graph import value
from ..reasons import Decomposed, NoShapes, Reshaped
from ..replace import replace_results
from ..scope import Scope
from ..site import Site
from .flex_mods import MaskMod, factor_and_cap

MARK = "sparse_attn"  # among the `kernel_options` of a call that `enable` will take


def replace(node: Node, settings: Settings, scope: Scope, module: str) -> Site:
    arguments: Any = node.args
    q, k, v, score_mod, (*block_mask, mask_mod), scale, options, of_scores, of_mask = arguments
    if MARK in options:
        return Site(module, True)
    if value(node) is None:
        return Site(module, False, NoShapes())
    read = [(index, item) for index, item in graph.item_users(node) if item.users]
    if any("backward" in graph.name(user) for _, item in read for user in item.users):
        return Site(module, False, Decomposed("the graph reads what the op leaves for its own backward"))
    if scope.effects.is_reshaped([*node.users, *node.all_input_nodes], node):
        return Site(module, False, Reshaped())
    fields = [q, k, v, factor_and_cap(_subgraph(score_mod), value(of_scores)), block_mask, scale, options]
    call, visible = flex.Flex(*value(fields)), []
    mask, shape = MaskMod(_subgraph(mask_mod), call.prefers_rules), decide.describe_shape(call.as_sdpa())
    if not (reason := flex.reason_to_stay_dense(call, settings, bool(mask.clauses))) and call.is_masked:
        visible = _visible(mask, [q, k, *of_mask], node)
        reason = None if mask.clauses else flex.why_too_large(call, *value(visible))
    if reason:
        return Site(module, False, reason, shape)
    trains, reads_lse = graph.may_train(read[0][1]) if read else False, any(index == 1 for index, _ in read)

    def lower(fields: Any, visible: list[Tensor]) -> tuple[Tensor, ...]:
        return flex.sparse_flex(flex.Flex(*fields), visible, settings, reads_lse, module)

    site = Site(module, True, None, shape, decide.length_condition(call.as_sdpa(), settings))
    replace_results(node, lower, (fields, visible), trains, scope)
    return site


def _subgraph(node: Node) -> GraphModule:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _visible(mask: MaskMod, operands: list[Any], before: Node) -> list[Node]:
    """Traces the `vmap` away first, since its own nodes would hide every attention after them from the pass."""
    fakes: list[Any] = [x.detach() if isinstance(x, Tensor) else x for x in value(operands)]
    with fakes[0].fake_mode:
        plain = make_fx(lambda *tensors: mask.visible(*tensors))(*fakes)
    return graph.inline(plain, operands, before)[0]
