"""Orders tokens by content: describes each by 16 numbers, then halves every run along its main direction."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.pattern import cdiv
from ...spec.planning import DIRECTIONS, GOLDEN, SAMPLES, SPLIT_ROUNDS, SUB_BLOCK, SUBSPACE_ROUNDS, WINDOW


def scatter(i: Tensor) -> Tensor:
    """Numbers in [0, 65536) that cover it evenly for any run of `i`, and follow no grid's period."""
    return i * GOLDEN % 65536


def zero_if_not_finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def sample(x: Tensor, real: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A fixed sample of each head's real tokens in fp32, as its mean and the rows less that mean."""
    tokens = scatter(torch.arange(SAMPLES, device=x.device)) * x.shape[2] // 65536
    rows = zero_if_not_finite(x[:, :, tokens].float())
    weights = torch.ones_like(rows[..., :1]) if real is None else real[:, :, tokens, None].float()
    mean = (rows * weights).sum(2, keepdim=True) / weights.sum(2, keepdim=True).clamp(min=1)
    return mean, (rows - mean) * weights


def content_order(q: Tensor, k: Tensor, real: Tensor | None, classes: Tensor | None, roles: str) -> Tensor:
    """An int32 permutation (batch, key heads, tokens) that brings together tokens that act alike.

    `roles` says what the tokens are: "q", "k", or "qk" for both at once. `classes` sorts before content does.
    """
    features = _describe_tokens(q, k, real, roles)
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


def _describe_tokens(q: Tensor, k: Tensor, real: Tensor | None, roles: str) -> Tensor:
    group = q.shape[1] // k.shape[1]
    real_queries = real if roles == "qk" else None
    key_mean, keys = sample(k, real)
    features = []
    if "k" in roles:  # softmax ignores the mean key but not the mean query, so the queries are not centred here
        members = [sample(q[:, member::group], real_queries) for member in range(group)]
        queries = torch.cat([(mean + rows)[:, :, i::group] for i, (mean, rows) in enumerate(members)], 2)
        as_key = (k.float() - key_mean) @ _directions(keys, queries)
        features.append(as_key if real is None else as_key.where(real[..., None], 0))
    if "q" in roles:
        query_mean, queries = sample(q[:, ::group], real_queries)
        features.append((q[:, ::group].float() - query_mean) @ _directions(queries, keys))
    return zero_if_not_finite(torch.cat(features, 3))


def _directions(own: Tensor, other: Tensor) -> Tensor:
    """Subspace iteration on the sampled logits: distances along the result are distances between logits."""
    entries = torch.arange(own.shape[3] * DIRECTIONS, device=own.device).view(-1, DIRECTIONS)
    w = scatter(entries * entries % 65521).float() / 65536 - 0.5
    for _ in range(SUBSPACE_ROUNDS):
        w = other.mT @ torch.linalg.qr(other @ F.normalize(own.mT @ (own @ w), dim=-2)).Q * SAMPLES**-0.5
    return w


def _sort_runs(features: Tensor, classes: Tensor | None, order: Tensor, bounds: Tensor, width: int) -> Tensor:
    """Sort each run along the line between the means of its halves. Outliers barely move it."""
    length = order.shape[2]
    slots = bounds[:-1, None] + torch.arange(width, device=order.device)
    real = slots < bounds[1:, None]
    tokens = order[:, :, slots.clamp(max=length - 1)]
    starts = torch.arange(order.shape[:2].numel(), device=order.device).view(*order.shape[:2], 1, 1) * length
    y = F.embedding(tokens + starts, features.flatten(0, 2)).mul_(real[..., None])
    y.sub_(y.sum(3, keepdim=True) / real.sum(1).clamp(min=1)[:, None, None]).mul_(real[..., None])
    direction = y.take_along_dim(y.norm(dim=4).argmax(3)[..., None, None], 3)  # the farthest token
    for _ in range(SPLIT_ROUNDS):
        direction = F.normalize((direction @ y.mT).sign() @ y, dim=-1)
    along = zero_if_not_finite((direction @ y.mT)[..., 0, :])
    key = along / (4 * along.abs().amax(3, keepdim=True) + 1e-30)
    if classes is not None:
        key = key + classes.expand_as(order).gather(2, tokens.flatten(2)).view_as(key)
    tokens = tokens.gather(3, key.where(real, torch.inf).argsort(dim=3, stable=True))
    places = slots.where(real, length).flatten()
    return order.new_empty(*order.shape[:2], length + 1).index_copy_(2, places, tokens.flatten(2))[..., :length]
