"""Replaces the ops of attention kernels, such as flash-attn's, which return the output in a tuple."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Node

from sparse_compile.kernels import private
from sparse_compile.kernels.sdpa import decide, flash, libraries, lse
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.spec.reasons import Reason
from sparse_compile.kernels.spec.settings import Settings

from .. import graph
from ..graph import value
from ..operands.biases import BIAS, is_bias
from ..reasons import Decomposed, NoShapes, Reshaped
from ..replace import replace_results
from ..scope import Scope
from ..site import Site


class Meaning(NamedTuple):
    read: Callable[..., Any]  # (op, args, kwargs) to a call
    as_sdpa: Callable[[Any], Attention]
    reason_to_stay_dense: Callable[[Any, Settings, bool], Reason | None]
    lower: Callable[[Any, Settings, bool, str], tuple[Any, ...]]


def meaning_of(node: Node) -> Meaning | None:
    if libraries.is_flash(node.target):
        return Meaning(flash.Flash.of, flash.Flash.as_sdpa, flash.reason_to_stay_dense, flash.sparse_flash)
    if lse.is_fused(node.target):
        return Meaning(lse.Fused.of, lambda call: call.attention, lse.reason_to_stay_dense, lse.sparse_fused)
    return None


def replace(node: Node, meaning: Meaning, settings: Settings, scope: Scope, module: str) -> Site:
    if value(node) is None:
        return Site(module, False, NoShapes())
    items = graph.item_users(node)
    read = [(index, item) for index, item in items if item.users]
    is_joint = any("backward" in private.op_name(user.target) for _, item in read for user in item.users)
    if is_joint or len(items) < len(node.users) or any(index not in (0, 1) for index, _ in read):
        return Site(module, False, Decomposed("the graph reads what the op leaves for its own backward"))
    if scope.effects.is_reshaped([*node.users, *node.all_input_nodes], node):
        return Site(module, False, Reshaped())
    call, trains = meaning.read(node.target, *value((node.args, node.kwargs))), value(node)[0].requires_grad
    if reason := meaning.reason_to_stay_dense(call, settings, trains):
        return Site(module, False, reason)
    heads_first, operands = meaning.as_sdpa(call), (node.args, node.kwargs)
    masks = [x for x in node.all_input_nodes if value(x) is heads_first.attn_mask]
    if masks and is_bias(masks[0], settings, scope.inputs):
        return Site(module, False, BIAS)
    with_lse = any(index == 1 for index, _ in read)

    def lower(args: Any, kwargs: Any) -> tuple[Any, ...]:
        return meaning.lower(meaning.read(node.target, args, kwargs), settings, with_lse, module)

    site = Site(module, True, None, decide.describe_shape(heads_first), decide.length_condition(heads_first, settings))
    replace_results(node, lower, operands, trains, scope)
    return site
