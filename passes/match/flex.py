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
from ..replace import apart_from_later_writes
from ..scope import Scope
from ..site import Site


def replace(node: Node, settings: Settings, scope: Scope, module: str) -> Site:
    arguments: Any = node.args
    q, k, v, score_mod, (*block_mask, mask_mod), scale, options, _, buffers = arguments
    if value(node) is None:
        return Site(module, False, NoShapes())
    read = [(index, item) for index, item in graph.item_users(node) if item.users]
    if any("backward" in graph.name(user) for _, item in read for user in item.users):
        return Site(module, False, Decomposed("the graph reads what the op leaves for its own backward"))
    if scope.effects.is_reshaped([*node.users, *node.all_input_nodes], node):
        return Site(module, False, Reshaped())
    fields = [q, k, v, not _is_identity(_subgraph(score_mod)), block_mask, scale, options]
    call, mask = flex.Flex(*value(fields)), None
    if not (reason := flex.reason_to_stay_dense(call, settings)) and call.is_masked:
        allowed = _allowed_pairs(_subgraph(mask_mod), [q, k, *buffers], node)
        reason = flex.reason_to_stay_dense(call, settings, value(allowed))
        mask = graph.inline(lambda xs, pairs: flex.whole_mask(flex.Flex(*xs), pairs), (fields, allowed), node)[0]
    shape = decide.describe_shape(call.as_sdpa())
    if reason:
        return Site(module, False, reason, shape)
    trains, reads_lse = graph.may_train(read[0][1]) if read else False, any(index == 1 for index, _ in read)
    copies = [trains and bool(scope.effects.writers(item)) for _, item in read]

    def lowered(fields: Any, mask: Tensor | None) -> list[Tensor]:
        results = flex.sparse_flex(flex.Flex(*fields), mask, settings, reads_lse, module)
        return [results[index].clone() if copy else results[index] for (index, _), copy in zip(read, copies)]

    site = Site(module, True, None, shape, decide.length_condition(call.as_sdpa(value(mask)), settings))
    results, _ = graph.inline(lowered, (apart_from_later_writes(fields, node, scope) if trains else fields, mask), node)
    for new, (_, item) in [(graph.laid_out_like(new, x[1], node), x) for new, x in zip(results, read)]:
        graph.replace(item, new)
    graph.erase_unused([node, *node.users])
    return site


def _subgraph(node: Node) -> GraphModule:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _is_identity(score_mod: GraphModule) -> bool:
    score, *_ = score_mod.graph.find_nodes(op="placeholder")
    return list(score.users) == [output := score_mod.graph.output_node()] and output.all_input_nodes == [score]


def _allowed_pairs(mask_mod: GraphModule, operands: list[Any], before: Node) -> Node:
    """Traces the `vmap` away first, since its own nodes would hide every attention after them from the pass."""

    def evaluate(q: Tensor, k: Tensor, *buffers: Any) -> Tensor:
        return flex.allowed_pairs(lambda b, h, i, j: mask_mod(b, h, i, j, *buffers), q, k)

    fakes: list[Any] = [x.detach() if isinstance(x, Tensor) else x for x in value(operands)]
    with fakes[0].fake_mode:
        plain = make_fx(evaluate)(*fakes)
    return graph.inline(plain, operands, before)[0]
