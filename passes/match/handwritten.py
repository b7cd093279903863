"""Recognises attention written as a product, a softmax and a product, and proves that our op would mean the same."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.spec.modifiers import Modifiers
from sparse_compile.kernels.spec.reasons import Nested, Reason
from sparse_compile.kernels.spec.shapes import same

from .. import graph
from ..effects import Effects
from ..graph import argument, constant, name, value
from ..operands.scalars import is_numpy_input
from ..reasons import Unprovable
from . import logits, products, sinks
from .logits import Fill

SOFTMAXES = ("softmax", "safe_softmax", "special_softmax")
NAMES = (*SOFTMAXES, "exp")

_UNPROVABLE = Unprovable("its logits or weights are changed by more than a scale and one mask")
_SUMS_CHANNELS = (*products.NAMES, "linear", "addmm", "conv1d", "conv2d", "conv3d", "convolution")


class Match(NamedTuple):
    call: Attention  # as the graph has it: `operands` makes it SDPA's
    key_is_transposed: bool
    result: Node  # the second product
    inner: list[Node]  # from the first product to the weights
    dtype: torch.dtype  # to compute in
    is_frozen: bool  # whether the weights are made without gradients
    power: tuple[Node, int] | None  # a further factor of the scale, and its exponent
    modifiers: Modifiers
    folded: tuple[str, ...] = ()  # the operands that are (batch x heads, tokens, dim) while the mask has heads apart
    heads: int = 1


def match(softmax: Node, effects: Effects) -> Match | Reason | None:
    """Returns the attention around a softmax, or the reason that it cannot be replaced, or None if this is no
    attention.
    """
    if not isinstance(weights := value(softmax), Tensor) or weights.dim() < 2:
        return None
    if name(softmax) == "exp":
        return Unprovable("its softmax is written out with exp") if _lies_between_products(softmax) else None
    if argument(softmax, 1, "dim") not in (-1, weights.dim() - 1):
        return None
    if weights.is_nested:
        return Nested() if _lies_between_products(softmax) else None
    sink = sinks.read(softmax)
    middle = sink.nodes if sink else [softmax]
    after, source = _weighted_sum(middle[-1]), sink.logits if sink else argument(softmax, 0, "input")
    if not after or not (scores := logits.read(source, middle[0], effects)):
        return _UNPROVABLE if _lies_between_products(softmax) else None
    inner, result = [*scores.nodes, *middle, *after[:-1]], after[-1]
    first, values = products.read(inner[0]), products.factors(result)[1]
    assert first is not None
    mask, power = scores.masking and scores.masking.mask, scores.scaling and scores.scaling.power
    mask_node = mask.condition if isinstance(mask, Fill) else mask
    reads = [(first.left, inner[0]), (first.right, inner[0]), (values, result)]
    reads += [(x, step.node) for x, step in ((mask_node, scores.masking), (power and power[0], scores.scaling)) if step]
    reads += [(sink.column, middle[0])] if sink else []
    if reason := _fallback_reason(inner, result, reads, effects):
        return reason

    call = Attention(
        first.left, first.right, values, mask, max(map(_dropout, after)), False, scores.scale * first.alpha
    )
    switches = effects.switches_gradients(inner[0], result)
    is_frozen = switches and not value(inner[-1]).requires_grad
    if switches and (sink or (not is_frozen and not _passes_gradients(inner, effects))):
        return Unprovable("a part of it runs without gradients")
    dtype = torch.promote_types(value(inner[0]).dtype, value(result).dtype)
    # q and k that were widened only for their product lose nothing in the op, which sums in fp32.
    if not power and all(_is_widened(x, value(result).dtype, inner[0], effects) for x in first[:2]):
        dtype = value(result).dtype if dtype == torch.float32 else dtype
    found = Match(
        call,
        first.is_transposed,
        result,
        inner,
        dtype,
        is_frozen,
        power,
        Modifiers(scores.softcap, sink and sink.column),
    )
    if all(same(value(node).shape, value(middle[-1]).shape) for node in (*scores.nodes, *after[:-1])):
        return found
    unfolded = None if sink else _with_heads_unfolded(found, value(mask_node))
    return unfolded or Unprovable("its mask or a view changes the shape of its logits")


def operands(found: Match) -> Attention:
    """Insert what makes SDPA's arguments of the match's, in front of its result."""
    call = Attention(**vars(found.call))

    def insert(function: Callable[..., Any], *arguments: Any) -> Any:
        return graph.inline(function, arguments, found.result)[0]

    if found.power:
        call.scale = insert(lambda scale, x, exponent: scale * x**exponent, call.scale, *found.power)
    if found.key_is_transposed:
        call.key = insert(Tensor.transpose, call.key, -1, -2)
    for operand in found.folded:
        setattr(call, operand, insert(torch.unflatten, getattr(call, operand), 0, (-1, found.heads)))
    for operand in ("query", "key", "attn_mask") if found.is_frozen else ():
        if isinstance(x := getattr(call, operand), Node) and value(x).requires_grad:
            setattr(call, operand, insert(Tensor.detach, x))
    if isinstance(fill := call.attn_mask, Fill):
        call.attn_mask = insert(torch.logical_not, fill.condition) if fill.hides_where_true else fill.condition
        if not fill.is_infinite:
            call.query, call.attn_mask = insert(_finitely_filled, call.query, call.attn_mask)
    return call


def _finitely_filled(q: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """A fully hidden row gets even weights, as under the most negative bias. They depend on neither q nor k."""
    bias = torch.full_like(visible, torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16).masked_fill(visible, 0)
    return q.masked_fill(~visible.any(-1, keepdim=True), 0), bias


def _fallback_reason(inner: list[Node], result: Node, reads: list[tuple[Any, Node]], effects: Effects) -> Reason | None:
    """The op reads each operand where the result is made, and nothing is left of the nodes in between."""
    own, inputs = {*inner, result}, [x for x, _ in reads]
    if own.intersection(inputs) or not all(own.issuperset(graph.readers(node)) for node in inner):
        return Unprovable("its weights or logits are returned or used elsewhere")
    if not all(own.issuperset(effects.of(node).written) for node in inner):
        return Unprovable("its logits or weights are written into another tensor")
    buffer = result.kwargs.get("out")
    if effects.of(result).written - {buffer} or (buffer and not same(value(buffer).shape, value(result).shape)):
        return Unprovable("its result is written into another tensor")
    if buffer in own:
        return Unprovable("its weights or logits are returned or used elsewhere")
    if any(effects.is_changed([x], reader, result) for x, reader in reads) or effects.is_reshaped(own, inner[0]):
        return Unprovable("its tensors are overwritten between the two products, or reshaped in place")
    if any(x.device != value(result).device for x in value([x for x in inputs if not is_numpy_input(x)])):
        return Unprovable("its tensors are on several devices")
    return None


def _passes_gradients(inner: list[Node], effects: Effects) -> bool:
    """Judges a chain with gradients switched on the way.

    An update in place under `no_grad` changes the numbers alone.
    """
    return value(inner[0]).requires_grad and not any(effects.of(node).written for node in inner)


def _is_widened(node: Node, dtype: torch.dtype, reader: Node, effects: Effects) -> bool:
    chain = [node]
    while value(node).dtype != dtype and len(chain) < graph.REACH and node.args:
        source: Any = node.args[0]
        is_view = isinstance(source, Node) and source in effects.of(node).shared and not effects.of(node).written
        is_view = is_view and getattr(value(source), "dtype", None) == value(node).dtype
        if not (is_view or name(node) in (*logits.CASTS, "reshape", "flatten")) or value(node).dtype != torch.float32:
            return False
        chain.append(node := source)
    if value(node).dtype != dtype:
        return False
    return len(chain) == 1 or not effects.is_changed(chain[:-1], chain[-2], reader)


def _with_heads_unfolded(found: Match, mask: Tensor | None) -> Match | None:
    """Handles `bmm` on (batch x heads, tokens, dim), with the logits viewed as (batch, heads, ...) for their mask."""
    shapes = [value(node).shape for node in found.inner]
    wide = max(shapes, key=len)
    if len(wide) != 4 or (mask is not None and mask.dim() == 3 and not same(mask.shape[0], 1)):
        return None
    flat = (wide[0] * wide[1], *wide[2:])
    folded = ("query", "key") * (len(shapes[0]) == 3) + ("value",) * (len(shapes[-1]) == 3)
    for node, before, shape in zip(found.inner, shapes[:1] + shapes, shapes):
        if not (same(shape, wide) or same(shape, flat)) or not (same(shape, before) or logits.folds_heads(node)):
            return None
    if not all(same(value(getattr(found.call, operand)).shape[:-2], flat[:1]) for operand in folded):
        return None
    return found._replace(folded=folded, heads=constant(wide[1]))


def _dropout(node: Node) -> float:
    if name(node) != "dropout":
        return 0.0
    active = argument(node, 2, "training", node.kwargs.get("train", True))
    return constant(argument(node, 1, "p", 0.5)) if active else 0.0


def _weighted_sum(softmax: Node) -> list[Node]:
    """Returns the nodes after the softmax, up to the product with the values. Empty if there is no such way."""

    def passes_on(node: Node) -> bool:
        return node is softmax or (bool(node.args) and (name(node) == "dropout" or logits.keeps_numbers(node)))

    ways: dict[Any, list[Node]] = {softmax: []}
    for node in graph.descendants(softmax, through=ways.__contains__):
        if (found := products.read(node)) and found.left in ways and found.is_transposed and found.alpha == 1:
            return [*ways[found.left], node]
        if node is not softmax and passes_on(node) and isinstance(node.args[0], Node) and node.args[0] in ways:
            ways[node] = [*ways[node.args[0]], node]
    return []


def _lies_between_products(softmax: Node) -> bool:
    """Says whether this looks like attention of some kind, which a report should list."""
    rows = value(softmax).shape[-2]

    def has_the_rows(node: Node) -> bool:
        return isinstance(x := value(node), Tensor) and x.dim() > 1 and any(same(n, rows) for n in x.shape[-2:])

    def leads_on(node: Node) -> bool:
        return has_the_rows(node) and name(node) not in _SUMS_CHANNELS

    def is_product(node: Node) -> bool:
        return name(node) in products.NAMES and len(products.factors(node)) > 1

    def mixes_activations(node: Node) -> bool:  # a router multiplies by a weight
        return is_product(node) and not any(isinstance(x, torch.nn.Parameter) for x in value(products.factors(node)))

    before = graph.ancestors(softmax, leads_on)
    return any(mixes_activations(x) and has_the_rows(x) for x in before) and any(
        map(is_product, graph.descendants(softmax, leads_on))
    )
