"""The means of whole blocks, for the published methods."""

from torch import Tensor

from ...spec.pattern import block_means, to_slots
from ...spec.planning import Moments


def block_moments(
    x: Tensor,
    size: int,
    order: Tensor | None = None,
    real: Tensor | None = None,
    squares: bool = False,
    copy: bool = False,
) -> Moments:
    """Of the tokens in `order`, over those that `real` marks in their original order."""
    if order is not None:
        x, real = to_slots(x, order), order >= 0 if real is None else to_slots(real, order)
    powers = block_means(x.float().square(), size, real) if squares else None
    return Moments(block_means(x, size, real), powers, x if copy else None)
