"""SparseVLM (Zhang et al., 2024): drop the visual tokens that the text does not look at, and merge the best of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_compile.kernels import ops
from sparse_compile.scalars import python_numbers

__all__ = ["Pruned", "choose_raters", "prune", "scores"]

RECYCLED_TENTHS = 3  # of the pruned tokens, which are merged into a tenth as many, and one more


class Pruned(NamedTuple):
    tokens: Tensor  # (kept + merged, width): the kept tokens in their order, then the merged ones
    kept: Tensor  # the positions of the kept tokens, ascending


def scores(visual: Tensor, text: Tensor, kept: Tensor | None = None, scale: float | None = None) -> Tensor:
    """`scale * visual[kept] @ text'`, with no softmax and no gathered copy. It has no gradient.

    `visual` and `text` are (batch, tokens, width), of any width, and `kept` is (batch, count). The scale defaults to
    width ** -0.5, and an entry of `kept` that is out of range scores zero.
    """
    _check_tokens(visual, text, ("batch", "tokens", "width"))
    if kept is None:
        kept = torch.arange(visual.shape[1], device=visual.device).expand(len(visual), -1)
    if kept.dim() != 2 or len(kept) != len(visual) or kept.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"kept must be integers (batch, count), not {kept.dtype} {tuple(kept.shape)}")
    if not (visual.device == text.device == kept.device):
        raise ValueError("visual, text and kept must share a device")
    scale = visual.shape[2] ** -0.5 if scale is None else python_numbers(scale)
    return ops.token_scores(visual.detach()[:, None], text.detach()[:, None], kept[:, None], scale)[:, 0]


def choose_raters(visual: Tensor, text: Tensor) -> Tensor:
    """Bool (text tokens): those that the visual tokens attend to more than the average, in one sample."""
    _check_sample(visual, text)
    attention = scores(visual[None], text[None])[0].float().softmax(1).mean(0)
    return (attention > attention.mean()) | (attention == attention.max())


def prune(
    visual: Tensor, text: Tensor, count: int | None = None, *, attention: Tensor | None = None, recycle: bool = True
) -> Pruned:
    """Keep the `count` visual tokens that the raters attend to most. All tensors are one sample's.

    `attention` (text tokens, visual tokens) is a layer's own, and by default the softmax of `scores`. Without a
    count, as many are kept as the rank of the raters' rows.
    """
    _check_sample(visual, text)
    count = python_numbers(count)
    if count is not None and not (isinstance(count, int) and 0 < count <= len(visual)):
        raise ValueError(f"count must be an integer from 1 to the {len(visual)} visual tokens, not {count!r}")
    if attention is None:
        attention = scores(visual[None], text[None])[0].T.float().softmax(1)
    if attention.shape != (len(text), len(visual)):
        raise ValueError(f"attention must be {(len(text), len(visual))}, not {tuple(attention.shape)}")
    rated = attention[choose_raters(visual, text)].float()
    count = count or max(1, int(torch.linalg.matrix_rank(rated)))
    best_first = rated.mean(0).argsort(descending=True, stable=True)
    kept, pruned = best_first[:count].sort().values, best_first[count:]
    if not recycle or not len(pruned):
        return Pruned(visual[kept], kept)
    recycled = visual[pruned[: len(pruned) * RECYCLED_TENTHS // 10 + 1]]
    return Pruned(torch.cat([visual[kept], _merge(recycled, len(recycled) // 10 + 1)]), kept)


def _check_tokens(visual: Tensor, text: Tensor, dims: tuple[str, ...]) -> None:
    shapes = tuple(visual.shape), tuple(text.shape)
    has_dims = visual.dim() == text.dim() == len(dims)
    if not has_dims or visual.shape[:-2] != text.shape[:-2] or not 0 < visual.shape[-1] == text.shape[-1]:
        raise ValueError(f"visual and text must be ({', '.join(dims)}) alike, not {shapes[0]} and {shapes[1]}")
    if visual.dtype != text.dtype or not visual.is_floating_point():
        raise ValueError(f"visual and text must share a floating dtype, not {visual.dtype} and {text.dtype}")


def _check_sample(visual: Tensor, text: Tensor) -> None:
    _check_tokens(visual, text, ("tokens", "width"))
    if not len(visual) or not len(text):
        raise ValueError(f"rating needs visual and text tokens, and there are {len(visual)} and {len(text)}")


def _merge(tokens: Tensor, clusters: int) -> Tensor:
    """Density-peak clustering: centres are dense, and far from any denser token. Returns each cluster's mean."""
    x = tokens.float()
    distances = torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist") / x.shape[1] ** 0.5
    log_density = -distances.topk(min(len(x), clusters + 1), largest=False).values.square().mean(1)
    place = log_density.argsort(descending=True, stable=True).argsort()
    separation = distances.where(place < place[:, None], distances.max()).amin(1)
    centres = (log_density + separation.log()).topk(clusters).indices
    members = distances[centres].argmin(0).index_put((centres,), torch.arange(clusters, device=x.device))
    weights = (members == torch.arange(clusters, device=x.device)[:, None]).float()
    return (weights @ x / weights.sum(1, keepdim=True)).to(tokens.dtype)
