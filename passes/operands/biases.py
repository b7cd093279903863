"""Tells a float mask of zeros and -inf from a bias such as ALiBi.

This only decides which is faster. The kernels add any float mask exactly, and keep every block that it alters.
A bias for each key is the exception: `auto` puts it into its summaries.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from sparse_compile.kernels.methods import Settings, method_of
from sparse_compile.kernels.private import is_fake, unset_fake_temporarily
from sparse_compile.kernels.sdpa.decide import varies_by_row
from sparse_compile.kernels.spec.masks import HIDING_BIAS
from sparse_compile.kernels.spec.reasons import Bias

from .. import graph
from ..graph import name, value

BIAS = Bias("an additive bias, not only zeros and -inf")

_KEEPS_A_MASK = frozenset(
    "view view_as reshape reshape_as unsafe_view flatten unflatten expand expand_as broadcast_to squeeze unsqueeze "
    "transpose permute movedim t getattr getitem slice select narrow split chunk unbind alias detach contiguous to "
    "type_as bool float half bfloat16 "
    "zeros zeros_like new_zeros full full_like new_full tensor scalar_tensor lift_fresh_copy where masked_fill fill "
    "triu tril cat stack pad constant_pad_nd clone to_copy copy repeat repeat_interleave add iadd minimum".split()
)


def is_bias(mask: Node, settings: Settings, inputs: Mapping[Node, Any]) -> bool:
    """`inputs` has the real values of the graph's inputs, where they are known."""
    if method_of(settings).stands_for_dense and not varies_by_row(value(mask)):
        return False

    def is_float(node: Node) -> bool:
        return isinstance(x := value(node), Tensor) and x.is_floating_point()

    def hides_by_scaling(node: Node) -> bool:  # (1 - mask) * -10000, or log(mask)
        factors = [x for x in node.args if isinstance(x, (int, float))]
        return name(node) == "log" or (name(node) == "mul" and any(x <= HIDING_BIAS for x in factors))

    for node in graph.ancestors(mask, through=lambda node: is_float(node) and not hides_by_scaling(node)):
        if not is_float(node) or hides_by_scaling(node):
            continue
        if node.op in ("placeholder", "get_attr"):
            if _holds_a_bias(inputs.get(node)):
                return True
        elif name(node) not in _KEEPS_A_MASK:
            return True
    return False


def _holds_a_bias(x: Any) -> bool:
    if not isinstance(x, Tensor) or is_fake(x):
        return False
    with unset_fake_temporarily():
        rows = x[..., :: max(1, x.shape[-2] // 16), :] if x.dim() > 1 else x
        return bool(((rows != 0) & (rows > HIDING_BIAS)).any())
