"""Orders tokens by content: describes each by a few numbers, then halves every run along its main direction."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...primitives.reference import zero_if_not_finite
from ...spec.pattern import cdiv
from ...spec.planning import SPLIT_ROUNDS, SUB_BLOCK, WINDOW, Description
from .features import describe_tokens


def content_order(
    q: Tensor, k: Tensor, valid: Tensor | None, classes: Tensor | None, description: Description
) -> Tensor:
    """`classes` sorts before content does."""
    features = describe_tokens(q, k, valid, description)
    batch, heads, length, _ = features.shape
    order = torch.arange(length, device=k.device).repeat(batch, heads, 1)
    windows = cdiv(length, WINDOW)
    levels = [torch.arange(2**level + 1, device=k.device) * windows // 2**level * WINDOW
              for level in range((windows - 1).bit_length())]  # fmt: skip
    widths = [cdiv(windows, 2**level) * WINDOW for level in range(len(levels))]
    size = WINDOW
    while size > SUB_BLOCK:
        levels.append(torch.arange(0, length + size, size, device=k.device))
        widths.append(size)
        size //= 2
    for bounds, width in zip(levels, widths):
        order = _sort_runs(features, classes, order, bounds.clamp(max=length), width)
    return order.int()


def _sort_runs(features: Tensor, classes: Tensor | None, order: Tensor, bounds: Tensor, width: int) -> Tensor:
    """Sort each run along the line between the means of its halves. Outliers barely move it."""
    length = order.shape[2]
    slots = bounds[:-1, None] + torch.arange(width, device=order.device)
    valid = slots < bounds[1:, None]
    tokens = order[:, :, slots.clamp(max=length - 1)]
    starts = torch.arange(order.shape[:2].numel(), device=order.device).view(*order.shape[:2], 1, 1) * length
    y = F.embedding(tokens + starts, features.flatten(0, 2)).mul_(valid[..., None])
    y.sub_(y.sum(3, keepdim=True) / valid.sum(1).clamp(min=1)[:, None, None]).mul_(valid[..., None])
    # It starts along the widest feature. The last three may be the position, whose axes would cut every layer alike.
    direction = F.one_hot(y[..., :-3].abs().sum(3, keepdim=True).argmax(4), y.shape[4]).to(y.dtype)
    for _ in range(SPLIT_ROUNDS):
        direction = F.normalize((direction @ y.mT).sign() @ y, dim=-1)
    along = zero_if_not_finite((direction @ y.mT)[..., 0, :])
    key = along / (4 * along.abs().amax(3, keepdim=True) + 1e-30)
    if classes is not None:
        key = key + classes.expand_as(order).gather(2, tokens.flatten(2)).view_as(key)
    tokens = tokens.gather(3, key.where(valid, torch.inf).argsort(dim=3, stable=True))
    places = slots.where(valid, length).flatten()
    return order.new_empty(*order.shape[:2], length + 1).index_copy_(2, places, tokens.flatten(2))[..., :length]
