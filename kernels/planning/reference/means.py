"""The means of full blocks, for the published methods."""

from torch import Tensor

from ...spec.pattern import block_means, to_slots
from ...spec.planning import Moments


def block_moments(
    x: Tensor,
    size: int,
    order: Tensor | None = None,
    valid: Tensor | None = None,
    squares: bool = False,
    copy: bool = False,
) -> Moments:
    """Of the tokens in `order`, over those that `valid` marks in their original order."""
    if order is not None:
        x, valid = to_slots(x, order), order >= 0 if valid is None else to_slots(valid, order)
    powers = block_means(x.float().square(), size, valid) if squares else None
    return Moments(block_means(x, size, valid), powers, x if copy else None)
