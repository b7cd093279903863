"""The published methods whose callers pass more than options: H3's history, and Veda's scores."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from sparse_compile.functional import block_sparse_attention, to_pattern
from sparse_compile.kernels import paths
from sparse_compile.kernels.limits import check_grid, check_tensors
from sparse_compile.kernels.masks import Mask
from sparse_compile.kernels.methods import top_k
from sparse_compile.kernels.methods.request import Request
from sparse_compile.kernels.methods.tiling import tile_count, tiled_spans
from sparse_compile.kernels.ops import on_device
from sparse_compile.kernels.pattern import SKIP, Problem, cdiv, to_slots, to_tokens
from sparse_compile.kernels.settings import parse
from sparse_compile.options import with_preset


@torch.compiler.disable
def h3_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    history: Tensor | None = None,
    *,
    scale: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Preset "h3" with its sticky bonus. Returns the output, and the `history` for this layer's next step."""
    request = _request(query, key, value, scale, with_preset("h3", options))
    request.memory = {}
    if history is not None:
        shape = (*query.shape[:2], cdiv(query.shape[2], request.settings.block_size[0]), top_k.STICKY_PICKS)
        if history.shape != shape or history.is_floating_point():
            raise ValueError(f"history must be integers {shape} here, not {history.dtype} {tuple(history.shape)}")
        request.memory["history"] = history
    with on_device(query):
        problem = paths.plan(request).problem
    return _attend(query, key, value, problem, scale), request.memory["history"]


@torch.compiler.disable
def veda_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scores: Tensor | None = None,
    *,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """Preset "veda" with a predictor's `scores` (batch, heads, tiles, tiles), over the tiles of all spans in order."""
    request = _request(query, key, value, scale, with_preset("veda", options))
    shape = (*query.shape[:2], *[sum(map(tile_count, request.settings.spans))] * 2)
    if scores is not None and scores.shape != shape:
        raise ValueError(f"scores has shape {tuple(scores.shape)}, and these spans need {shape}")
    request.scores = None if scores is None else scores.detach()
    with on_device(query):
        problem, order, _ = paths.plan(request)
    assert order is not None
    lengths = (order.view(-1, problem.block_size[1]) >= 0).sum(1)
    out = _attend(to_slots(query, order), to_slots(key, order), to_slots(value, order), problem, scale, lengths)
    return to_tokens(out, order, query.shape[2])


def _request(q: Tensor, k: Tensor, v: Tensor, scale: float | None, options: dict[str, Any]) -> Request:
    settings = parse(options)
    settings = dataclasses.replace(settings, spans=tiled_spans(settings))
    check_tensors(q, k, v)
    check_grid(q, k, settings)
    if not q.numel() or not k.numel():
        raise ValueError(f"there are no blocks to choose from in empty inputs: {tuple(q.shape)} and {tuple(k.shape)}")
    return Request(q.detach(), k.detach(), v.detach(), q.shape[3] ** -0.5 if scale is None else scale, Mask(), settings)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, scale: float | None, lengths: Tensor | None = None
) -> Tensor:
    pattern = to_pattern(problem.blocks != SKIP, problem.block_size)
    precision = "int8" if problem.int8 else None
    return block_sparse_attention(q, k, v, **pattern, block_lengths=lengths, scale=scale, precision=precision)
