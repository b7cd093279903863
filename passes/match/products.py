"""Matrix products, however they are spelled."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from sparse_compile.kernels.spec.shapes import same

from ..graph import argument, constant, name, value

# The keywords of each one's two factors, and the position of the first.
_FACTORS = {"matmul": ("input", "other", 0), "bmm": ("input", "mat2", 0), "mm": ("input", "mat2", 0)}
_FACTORS |= {"baddbmm": ("batch1", "batch2", 1)}
NAMES = (*_FACTORS, "einsum")


class Product(NamedTuple):
    left: Node
    right: Node
    is_transposed: bool  # whether the right side is (inner, columns)
    alpha: float


def factors(node: Node) -> list[Any]:
    """Returns the factors of a node with one of the `NAMES`."""
    if name(node) == "einsum":
        return list(node.args[1] if isinstance(node.args[1], (list, tuple)) else node.args[1:])
    left, right, position = _FACTORS[name(node)]
    return [argument(node, position, left), argument(node, position + 1, right)]


def read(node: Any) -> Product | None:
    """Returns None for anything but a plain product of two matrices, or batches of them."""
    operation = name(node)
    if operation not in NAMES or len(sides := factors(node)) != 2:
        return None
    if not all(isinstance(x, Tensor) and x.dim() >= 2 for x in value(sides)):
        return None
    if operation == "baddbmm" and constant(node.kwargs.get("beta", 1)) != 0:
        return None
    transposed = _einsum_is_transposed(node) if operation == "einsum" else True
    return None if transposed is None else Product(*sides, transposed, constant(node.kwargs.get("alpha", 1)))  # type: ignore


def _einsum_is_transposed(node: Node) -> bool | None:
    """True for `...id,...dj->...ij`, False for `...id,...jd->...ij`, and None for any other equation."""
    inputs, _, result = str(node.args[0]).replace(" ", "").replace("...", "*").partition("->")
    if inputs.count(",") != 1 or len(result) < 2 or len(set(result)) != len(result):
        return None
    left, right = inputs.split(",")
    batch, row, column, inner = result[:-2], result[-2], result[-1], left[-1]
    if left != batch + row + inner or inner in result or "*" in (row, column, inner):
        return None
    transposed = {batch + inner + column: True, batch + column + inner: False}.get(right)
    a, b = value(factors(node))
    # Unlike matmul, einsum broadcasts the inner size, and can have `...` stand for other dimensions on each side.
    is_plain = same(a.shape[-1], b.shape[-2 if transposed else -1]) and (a.dim() == b.dim() or batch == "*")
    return transposed if is_plain else None
