"""Replaces one attention in a graph by our op, or says why not."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from sparse_compile.kernels.methods import Settings, method_of
from sparse_compile.kernels.sdpa import decide, sharded
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.sdpa.lower import sparse_attention
from sparse_compile.kernels.spec.modifiers import UNMODIFIED, Modifiers
from sparse_compile.kernels.spec.reasons import Nested, UnknownFeature
from sparse_compile.kernels.spec.shapes import same

from . import graph
from .graph import value
from .operands import grids, mask_factors
from .operands.biases import BIAS, is_bias
from .operands.grouped_heads import unrepeated
from .operands.scalars import known_number, with_scale_inside
from .reasons import Reshaped, TensorFlag, WideScores
from .scope import Scope
from .site import Site


def replace_attention(
    node: Node,
    call: Attention,
    settings: Settings,
    scope: Scope,
    module: str,
    dtype: torch.dtype | None = None,
    modifiers: Modifiers = UNMODIFIED,
) -> Site:
    """`node` computes `call`, in `dtype` where that is wider than its result's."""
    result, mask = value(node), call.attn_mask
    fake = Attention(*value([call.query, call.key, call.value, mask]), *_scalars(call, scope))
    if any(isinstance(x, Tensor) for x in (fake.dropout_p, fake.is_causal, fake.enable_gqa)):
        return Site(module, False, TensorFlag())
    if scope.effects.is_reshaped([node, *node.all_input_nodes], node):
        return Site(module, False, Reshaped())
    if fake.query.is_nested:
        return Site(module, False, Nested())
    is_sharded, dtype, factors = sharded.is_sharded(fake.query), dtype or result.dtype, None
    if mask is not None and result.dim() <= 4 and not is_sharded:
        factors = mask_factors.factor(mask, node, scope.effects)
    by_row = bool(factors.rules) if factors else mask is not None and decide.varies_by_row(fake.attn_mask)
    source = None
    if method_of(settings).needs_grid and not settings.grid and not settings.spans:
        source = scope.grids.find(call.value)
    grid = grids.read_grid(*value(tuple(source))) if source else ()

    reason = decide.reason_to_stay_dense(fake, result.dtype, settings, by_row, result.requires_grad, grid)
    if not reason and dtype != result.dtype and result.is_cuda:
        reason = WideScores()
    if not reason and mask is not None and fake.attn_mask.is_floating_point() and is_bias(mask, settings, scope.inputs):
        reason = BIAS
    if not reason and is_sharded and modifiers.are_used:
        reason = UnknownFeature("a softcap or sinks, on DTensors")
    if reason:
        return Site(module, False, reason, decide.describe_shape(fake))

    site = Site(module, True, None, decide.describe_shape(fake), decide.length_condition(fake, settings))
    if isinstance(fake.scale, Tensor):
        query, fake.scale = graph.inline(with_scale_inside, (call.query, call.scale), node)[0], None
        call = dataclasses.replace(call, query=query)
    text = decide.settings_text(decide.for_modifiers(settings, modifiers), result.requires_grad)
    constants = (fake.scale, fake.is_causal, dtype, text)
    replaced: list[Node] = []
    if is_sharded:
        out = _insert_sharded(node, call, (*constants, None, module))
    else:
        out, replaced = _insert_op(node, call, factors, source, (*constants, module), scope, modifiers)
    if (buffer := node.kwargs.get("out")) is not None:
        out = graph.inline(Tensor.copy_, (buffer, out), node)[0]
    graph.replace(node, out)
    graph.erase_unused(replaced)
    return site


def apart_from_later_writes(operands: Any, node: Node, scope: Scope) -> Any:
    """Copies each operand that is written after `node`. Our backward reads tensors that the model's did not."""

    def kept(x: Node) -> Node:
        writers = scope.effects.writers(x) if isinstance(value(x), Tensor) else []
        return graph.inline(torch.clone, [x], node)[0] if writers and writers[-1] > node else x

    return map_arg(operands, kept)


def replace_results(
    node: Node, lower: Callable[..., Sequence[Tensor]], operands: Any, trains: bool, scope: Scope
) -> None:
    """Replaces an op that returns a tuple by `lower(*operands)`, for those of its results that are read."""
    read = [(index, item) for index, item in graph.item_users(node) if item.users]
    copies = [trains and bool(scope.effects.writers(item)) for _, item in read]

    def lowered(*tensors: Any) -> list[Tensor]:
        results = lower(*tensors)
        return [results[index].clone() if copy else results[index] for (index, _), copy in zip(read, copies)]

    results, _ = graph.inline(lowered, apart_from_later_writes(operands, node, scope) if trains else operands, node)
    assert all(same(value(new).shape, value(item).shape) for new, (index, item) in zip(results, read) if index < 2)
    for new, item in [(graph.laid_out_like(new, item, node), item) for new, (_, item) in zip(results, read)]:
        graph.replace(item, new)
    graph.erase_unused([node, *node.users])


def _scalars(call: Attention, scope: Scope) -> list[Any]:
    given = [getattr(call, field.name) for field in dataclasses.fields(call)[4:]]
    numbers = [known_number(x, scope.effects) for x in given]
    return [graph.constant(x) if number is None else number for x, number in zip(given, numbers)]


def _insert_sharded(node: Node, call: Attention, constants: Any) -> Node:
    """DTensor's own tracing happens later, in AOTAutograd. Later nodes were traced against SDPA's placements."""
    assert value(node).dim() == 4 and value(node).dtype == constants[2]
    arguments = (call.query, call.key, call.value, call.attn_mask, None, *constants)
    with node.graph.inserting_before(node):
        out = node.graph.call_function(
            sharded.sharded_attention, arguments, {"result_dims": sharded.sharded_dims(value(node))}
        )
    out.meta.update(node.meta)
    return out


def _insert_op(
    node: Node,
    call: Attention,
    factors: mask_factors.Factors | None,
    source: grids.GridSource | None,
    constants: Any,
    scope: Scope,
    modifiers: Modifiers,
) -> tuple[Node, list[Node]]:
    """Returns the result, and the nodes that it no longer reads."""
    key, val, repeats = unrepeated(call.query, call.key, call.value, node, scope.effects)
    result = value(node)
    is_overwritten = graph.may_train(node) and bool(scope.effects.writers(node))

    def lowered(q: Tensor, k: Tensor, v: Tensor, mask: Any, parts: Any, sinks: Any, grid: Any) -> Tensor:
        if repeats:
            k, v = (x.squeeze(2) if x.dim() == 5 else x for x in (k, v))
        rows = rules = None
        if parts:
            mask, rows, rules = mask_factors.assemble(*parts, q, k)  # type: ignore[call-arg]
        scale, is_causal, dtype, text, module = constants
        grid = grid and grids.read_grid(*grid)
        out = sparse_attention(
            q, k, v, mask, rules, scale, is_causal, dtype, text, grid, module, modifiers=modifiers._replace(sinks=sinks)
        )
        out = out if rows is None else torch.where(rows, out, torch.zeros_like(out))
        out = out.to(result.dtype, copy=True) if is_overwritten or dtype != result.dtype else out
        return out.flatten(0, 1) if out.dim() > result.dim() else out  # hand-written, with the heads in the batch

    mask, parts = (None, (factors.keys, factors.rows, factors.rules)) if factors else (call.attn_mask, None)
    operands = (call.query, key, val, mask, parts, modifiers.sinks)
    if graph.may_train(node):
        operands = apart_from_later_writes(operands, node, scope)
    out, _ = graph.inline(lowered, (*operands, source and tuple(source)), node)
    assert same(value(out).shape, result.shape)
    return graph.laid_out_like(out, node), repeats + (factors.visited if factors else [])
