"""Replaces one attention in a graph by our op, or says why not."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from sparse_compile.kernels.methods import Settings, method_of
from sparse_compile.kernels.sdpa import decide, sharded
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.sdpa.lower import sparse_attention
from sparse_compile.kernels.spec.shapes import same

from . import graph
from .graph import value
from .operands import grids, mask_factors
from .operands.biases import is_bias
from .operands.grouped_heads import unrepeated
from .site import Site, module_path


def replace_attention(node: Node, call: Attention, settings: Settings, inputs: Mapping[Node, Any]) -> Site:
    """`node` computes `call`. `inputs` has the real values of the graph's inputs, where they are known."""
    module, result, mask = module_path(node), value(node), call.attn_mask
    fake = Attention(*value([call.query, call.key, call.value, mask]), *graph.constant(_scalars(call)))
    is_sharded = sharded.is_sharded(fake.query)
    factors = mask_factors.factor(mask, node) if mask is not None and result.dim() <= 4 and not is_sharded else None
    by_row = bool(factors.rules) if factors else mask is not None and decide.varies_by_row(fake.attn_mask)
    source = None
    if method_of(settings).needs_grid and not settings.grid and not settings.spans:
        source = grids.find_grid(call.value)
    grid = grids.read_grid(*value(tuple(source))) if source else ()

    reason = decide.reason_to_stay_dense(fake, result.dtype, settings, by_row, result.requires_grad, grid)
    if not reason and mask is not None and fake.attn_mask.is_floating_point() and is_bias(mask, inputs):
        reason = "its mask is an additive bias, not only zeros and -inf"
    shape = "" if fake.query.is_nested else decide.describe_shape(fake)
    if reason:
        return Site(module, False, reason, shape)

    constants = (fake.scale, fake.is_causal, result.dtype, decide.settings_text(settings, result.requires_grad))
    if is_sharded:  # DTensor's own tracing happens later, in AOTAutograd
        arguments = (call.query, call.key, call.value, mask, None, *constants, None, module)
        node.op, node.target, node.args = "call_function", sharded.sharded_attention, arguments
        node.kwargs = {"result_dims": sharded.sharded_dims(result)}  # later nodes were traced against SDPA's
    else:
        try:
            _insert_op(node, call, factors, source, constants)
        except GuardOnDataDependentSymNode:  # raised while tracing, before the graph is changed
            return Site(module, False, "its layout depends on a size that is computed from data", shape)
    return Site(module, True, None, shape, decide.length_condition(fake, settings))


def _scalars(call: Attention) -> list[Any]:
    return [getattr(call, field.name) for field in dataclasses.fields(call)[4:]]


def _insert_op(
    node: Node, call: Attention, factors: mask_factors.Factors | None, source: grids.GridSource | None, constants: Any
) -> None:
    key, val, repeats = unrepeated(call.key, call.value, node)
    result, module = value(node), module_path(node)

    def lowered(q: Tensor, k: Tensor, v: Tensor, mask: Any, parts: Any, grid: Any) -> Tensor:
        if repeats:
            k, v = (x.squeeze(2) if x.dim() == 5 else x for x in (k, v))
        rows = rules = None
        if parts:
            mask, rows, rules = mask_factors.assemble(*parts, q, k)  # type: ignore[call-arg]
        scale, is_causal, dtype, text = constants
        grid = grid and grids.read_grid(*grid)
        out = sparse_attention(q, k, v, mask, rules, scale, is_causal, dtype, text, grid, module)
        out = out if rows is None else torch.where(rows, out, torch.zeros_like(out))
        return out.flatten(0, 1) if out.dim() > result.dim() else out  # hand-written, with the heads in the batch

    mask, parts = (None, (factors.keys, factors.rows, factors.rules)) if factors else (call.attn_mask, None)
    out, _ = graph.inline(lowered, (call.query, key, val, mask, parts, source and tuple(source)), node)
    assert same(value(out).shape, result.shape)
    graph.replace(node, graph.laid_out_like(out, node))
    graph.erase_unused(repeats + (factors.visited if factors else []))
