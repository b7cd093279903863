"""The published methods whose callers pass more than options: H3's history, and Veda's scores."""

from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels import ops
from sparse_compile.kernels.methods import method_of, parse
from sparse_compile.kernels.methods.h3 import H3, history_shape
from sparse_compile.kernels.methods.veda import Veda
from sparse_compile.kernels.sdpa.decide import settings_text
from sparse_compile.kernels.sdpa.eager import after_autocast, settings_of, trains
from sparse_compile.kernels.spec.limits import check_tensors
from sparse_compile.kernels.spec.shapes import concrete
from sparse_compile.options import with_preset
from sparse_compile.scalars import python_numbers


def h3_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    history: Tensor | None = None,
    *,
    scale: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Runs the preset "h3" with its sticky bonus. Returns the output, and the `history` for this layer's next step.

    Its options are `keep`, `protect`, `references`, `ref_keep`, `sticky_from`, `block_size` and `precision`.

    Example:
        >>> out, history = sc.h3_attention(query, key, value, history, keep=0.1)  # history starts as None
    """
    return _h3(query, key, value, history, python_numbers(scale), **with_preset(H3.name, python_numbers(options)))


def veda_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scores: Tensor | None = None,
    *,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """Runs the preset "veda" on a predictor's `scores` (batch, heads, tiles, tiles), for all spans' tiles in order.

    Its options are `keep`, `grid` and `grid_start` or `spans`, `ref_keep`, `protect` and `precision`.

    Example:
        >>> out = sc.veda_attention(query, key, value, scores, grid=(21, 30, 52), keep=0.125)
    """
    scores = None if scores is None else scores.detach()
    scale, options = python_numbers((scale, options))
    return _attend(query, key, value, scores, scale, **with_preset(Veda.name, options))[0]


@torch.compiler.allow_in_graph
def _h3(
    q: Tensor, k: Tensor, v: Tensor, history: Tensor | None, scale: float | None, **options: Any
) -> tuple[Tensor, Tensor]:
    if history is None and q.dim() == 4:
        history = q.new_full(history_shape(q, parse(concrete(options))), -1, dtype=torch.int32)
    out, saved = _attend(q, k, v, history, scale, **options)
    return out, saved.view_as(history)


@torch.compiler.allow_in_graph
def _attend(
    q: Tensor, k: Tensor, v: Tensor, prior: Tensor | None, scale: float | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """Returns the output, and what the method saves.

    The caller chose the method, so it runs at every length and step.
    """
    settings = settings_of(concrete(options) | {"min_tokens": 0}, is_trained=True)
    q, k, v = (x.to(after_autocast(x)) for x in (q, k, v))
    check_tensors(q, k, v)
    if not q.numel() or not k.numel():
        raise ValueError(f"there are no blocks to choose from in empty inputs: {tuple(q.shape)} and {tuple(k.shape)}")
    method = method_of(settings)
    method.check(q, k, method.with_grid(settings), prior)  # the op's fake trusts the shapes
    text = settings_text(settings, trains(q, k, v))
    out, _, _, saved = ops.attention(q, k, v, None, None, None, concrete(scale), False, text, None, "", prior)
    return out, saved
