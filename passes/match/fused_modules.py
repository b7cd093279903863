"""Opens the single nodes behind `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, which hide their SDPA."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from sparse_compile.kernels import private
from sparse_compile.kernels.spec.reasons import Nested, Reason, ReturnsWeights

from .. import graph
from ..graph import name, value

NAMES = ("multi_head_attention_forward", "native_multi_head_attention", "transformer_encoder_layer_fwd")

# torch 2.11 has no shape rule for the encoder layer, so with symbolic lengths Dynamo runs it outside every graph.
if not private.has_shape_rule("aten::_transformer_encoder_layer_fwd"):
    _SHAPE_RULES = torch.library.Library("aten", "IMPL", "Meta")  # the rule lasts as long as this does
    _SHAPE_RULES.impl("_transformer_encoder_layer_fwd", lambda src, *_, **__: src.new_empty(src.shape))


def expand(node: Node) -> tuple[Node, list[Node]] | Reason:
    """Insert the same computation with a visible SDPA in front of `node`. Returns its output and the new nodes."""
    functions: list[Callable[..., Any]] = [F.multi_head_attention_forward, native_attention, encoder_layer]
    function = functions[NAMES.index(name(node))]
    arguments = inspect.signature(function).bind(*node.args, **node.kwargs).arguments
    result = value(node)
    if function is not encoder_layer:
        items = graph.item_users(node)
        wanted = len(items) < len(node.users) or any(index != 0 and user.users for index, user in items)
        if wanted and arguments.get("need_weights", True):
            return ReturnsWeights()
        arguments["need_weights"], result = False, result[0]
    if result.is_nested:
        return Nested()
    for key, given in arguments.items():
        if isinstance(value(given), torch.SymFloat):
            arguments[key] = graph.constant(given)

    def run(*values: Any) -> Tensor:
        out = function(**dict(zip(arguments, values)))
        return out if isinstance(out, Tensor) else out[0]

    # The node may sit in an autocast region, which shows only in its result's type.
    casts = result.dtype != value(node.all_input_nodes[0]).dtype
    with torch.autocast(result.device.type, result.dtype if casts else None, enabled=casts):
        return graph.inline(run, list(arguments.values()), node)


def substitute(node: Node, out: Node) -> None:
    if isinstance(value(node), Tensor):
        graph.replace(node, out)
        return
    for index, user in graph.item_users(node):
        if index == 0:
            user.replace_all_uses_with(out)
        if not user.users:
            node.graph.erase_node(user)
    if node.users:  # the weights, which are None
        with node.graph.inserting_before(node):
            pair = node.graph.call_function(operator.getitem, ([(out, None)], 0))
        pair.meta.update(node.meta)
        node.replace_all_uses_with(pair)
    node.graph.erase_node(node)


def native_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Tensor:
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (
        F.linear(x, weight, bias).unflatten(2, (num_head, -1)).transpose(1, 2) for x, weight, bias in projections
    )
    if mask is not None:  # the fused op hides whatever is not zero; type 1 is key padding
        mask = (mask[:, None, None] if mask_type == 1 else mask) == 0
    return F.linear(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), proj_weight, proj_bias)


def encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = (qkv_weight, qkv_bias, proj_weight, proj_bias)
        return native_attention(x, x, x, embed_dim, num_heads, *weights, mask, mask_type=mask_type)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, ffn_weight_1, ffn_bias_1)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), ffn_weight_2, ffn_bias_2)

    for branch, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            src = src + branch(F.layer_norm(src, weight.shape, weight, bias, eps))
        else:
            src = F.layer_norm(src + branch(src), weight.shape, weight, bias, eps)
    return src
